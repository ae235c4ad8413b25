"""Checks out copies of a repository's revisions, without writing to the repository."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from itertools import chain
from pathlib import Path

from jaxbench.errors import UsageError
from jaxbench.paths import find_import_roots
from jaxbench.results.origin import hash_file

# Git sets these variables when it runs a hook. They are removed for each git command, which would
# otherwise operate on the user's index instead of the checkout's.
_REPOSITORY_ENV_VARIABLES = (
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "GIT_WORK_TREE",
    "GIT_COMMON_DIR",
    "GIT_PREFIX",
)
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\s+oid sha256:(\w{64})\s+size \d+\s*")
MAX_LFS_POINTER_BYTES = 1024


def run_git(directory: Path, *args: str) -> str:
    """Run git with `args` in `directory`, and return its stdout. Raise UsageError if it fails."""
    env = {
        name: value for name, value in os.environ.items() if name not in _REPOSITORY_ENV_VARIABLES
    }
    env["GIT_LFS_SKIP_SMUDGE"] = "1"  # the checkout has no remote to fetch LFS objects from
    # The git directory of a removed submodule refers to a working tree that no longer exists, so
    # override the working tree if `directory` is a git directory.
    is_git_directory = (directory / "objects").is_dir() and (directory / "HEAD").is_file()
    location_flags = (
        [f"--git-dir={directory}", f"--work-tree={directory}"] if is_git_directory else []
    )
    command = ["git", "--no-optional-locks", "-C", str(directory), *location_flags, *args]
    try:
        result = subprocess.run(command, capture_output=True, env=env)
    except OSError as error:
        raise UsageError(f"cannot run git: {error.strerror}") from None
    if result.returncode:
        raise UsageError(f"git {args[0]}: {os.fsdecode(result.stderr).strip()}")
    return os.fsdecode(result.stdout).rstrip("\n")


def find_repository(*directories: Path) -> Path:
    """Return the repository root of the first of `directories` that is in a repository."""
    for directory in directories:
        try:
            return Path(run_git(directory, "rev-parse", "--show-toplevel")).resolve()
        except UsageError as error:
            last_error = error
    raise UsageError(
        f"a git: side needs a repository, but {directories[0]} is not inside one ({last_error})"
    )


def list_worktrees(tree: Path) -> list[str]:
    """Return the paths of all git worktrees of the repository at `tree`.

    The project may be installed from any of these worktrees.
    """
    lines = run_git(tree, "worktree", "list", "--porcelain").splitlines()
    return [str(Path(line[9:]).resolve()) for line in lines if line.startswith("worktree ")]


def resolve_commit(tree: Path, revision: str) -> str:
    """Return the full hash of the commit `revision` in the repository at `tree`."""
    try:
        # Resolve in two steps, because ^{commit} would become part of a search such as :/text.
        object_id = run_git(tree, "rev-parse", "--verify", "--end-of-options", revision)
        return run_git(tree, "rev-parse", "--verify", f"{object_id}^{{commit}}")
    except UsageError:
        raise UsageError(
            f"git:{revision} names no commit in {tree}; check the name, or run git fetch"
        ) from None


def check_out_commit(
    tree: Path, commit: str, destination: Path, original_root: Path | None = None
) -> list[str]:
    """Check out `commit` of the repository at `tree` into `destination`.

    Submodules and LFS files are included. Return a message for each one that is unavailable.
    `original_root` is the directory in the user's working tree that corresponds to `destination`,
    and defaults to `tree`.
    """
    object_format = run_git(tree, "rev-parse", "--show-object-format")
    destination.mkdir(parents=True, exist_ok=True)
    run_git(destination, "init", "--quiet", f"--object-format={object_format}", ".")
    common_directory = tree / run_git(tree, "rev-parse", "--git-common-dir")
    # An alternates file makes every commit available without copying objects, even in a shallow
    # clone or a stash.
    (destination / ".git/objects/info/alternates").write_text(
        f"{(common_directory / 'objects').resolve()}\n"
    )
    if (common_directory / "shallow").exists():
        shutil.copy(common_directory / "shallow", destination / ".git")
    run_git(
        destination, "-c", f"core.hooksPath={os.devnull}", "checkout", "--quiet", "--detach", commit
    )
    if missing_files := run_git(destination, "ls-files", "--deleted").splitlines():
        raise UsageError(
            f"this partial clone has not fetched {missing_files[0]} at {commit[:12]}; "
            f"`git archive {commit[:12]} > /dev/null` fetches that commit's files"
        )
    original_root = original_root or tree
    for name in _read_index_entries(destination, "120000"):  # the file mode of a symlink
        _retarget_external_link(destination / name, destination, original_root / name)
    omissions = _resolve_lfs_pointers(destination, common_directory, original_root)
    for path, submodule_commit in read_submodule_commits(destination).items():
        if source := _find_submodule_repository(submodule_commit, tree / path, common_directory):
            omissions += check_out_commit(
                source, submodule_commit, destination / path, original_root / path
            )
        else:
            omissions.append(
                f"the submodule {path} is empty, because its commit {submodule_commit[:12]} is "
                "not available locally: initialise the submodule, and run git fetch in it"
            )
    return omissions


def read_submodule_commits(directory: Path) -> dict[str, str]:
    """Return the commit that the index records for each submodule, by path."""
    return _read_index_entries(directory, "160000")


def list_python_files(directory: Path) -> list[str]:
    """Return the relative paths of the .py files under `directory`.

    Files that git ignores and files in site-packages or dist-packages are excluded.
    """
    output = run_git(
        directory, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.py"
    )
    return [name for name in output.split("\0") if name and "-packages/" not in name]


def find_checkout_import_roots(directory: Path) -> dict[str, list[str]]:
    return find_import_roots(list_python_files(directory))


def _read_index_entries(directory: Path, mode: str) -> dict[str, str]:
    """Return the object ID of each index entry that has the file mode `mode`, by path."""
    records = run_git(directory, "ls-files", "--stage", "-z").split("\0")
    entries = (entry.split("\t", 1) for entry in records if entry.startswith(mode))
    return {path: fields.split()[1] for fields, path in entries}


def _retarget_external_link(link: Path, root: Path, original_link: Path) -> None:
    """If `link` points outside `root`, resolve its target relative to `original_link` instead.

    `original_link` is the corresponding path in the user's working tree.
    """
    target = link.readlink() if link.is_symlink() else Path()
    if not Path(os.path.normpath(link.parent / target)).is_relative_to(root):
        link.unlink()
        link.symlink_to(os.path.normpath(original_link.parent / target))


def _find_submodule_repository(
    commit: str, submodule_directory: Path, common_directory: Path
) -> Path | None:
    """Return the submodule repository that has `commit`, or None.

    The search includes submodules that have been moved or removed.
    """
    git_directories = (file.parent for file in (common_directory / "modules").rglob("HEAD"))
    for source in chain(
        [submodule_directory] if (submodule_directory / ".git").exists() else [], git_directories
    ):
        with suppress(UsageError):
            if source is submodule_directory or (source / "objects").is_dir():
                run_git(source, "cat-file", "-e", f"{commit}^{{commit}}")
                return source
    return None


def _resolve_lfs_pointers(checkout: Path, common_directory: Path, original_root: Path) -> list[str]:
    """Replace the LFS pointers in `checkout` with local copies of their content.

    The content comes from the LFS store in `common_directory`, or from an identical file under
    `original_root`. A pointer whose content is unavailable is deleted. Return a message for each
    deleted pointer.
    """
    omissions = []
    for name in filter(None, run_git(checkout, "ls-files", "-z", ":(attr:filter=lfs)").split("\0")):
        file = checkout / name
        is_small = file.is_file() and file.stat().st_size < MAX_LFS_POINTER_BYTES
        if not is_small or not (pointer := _LFS_POINTER.fullmatch(file.read_bytes())):
            continue
        file.unlink()
        oid = pointer[1].decode()
        if (object_file := common_directory / "lfs/objects" / oid[:2] / oid[2:4] / oid).is_file():
            shutil.copy(object_file, file)
        elif hash_file(original_root / name, len(oid)) == oid:
            shutil.copy(original_root / name, file)
        else:
            omissions.append(
                f"{name} is in Git LFS, and that version is not available locally: run git lfs "
                "fetch --all"
            )
    return omissions


def copy_working_tree(tree: Path, destination: Path) -> None:
    """Copy the files of `tree` that git does not ignore, so a build can run in `destination`."""
    check_out_commit(tree, resolve_commit(tree, "HEAD"), destination)
    output = run_git(tree, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in filter(
        None, {*output.split("\0"), *run_git(destination, "ls-files", "-z").split("\0")}
    ):
        source, target = tree / name, destination / name
        if target.is_file() or target.is_symlink():
            target.unlink()
        if source.is_file() or source.is_symlink():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, target, follow_symlinks=False)
            _retarget_external_link(target, destination, source)
        elif (source / ".git").exists():
            shutil.rmtree(target, ignore_errors=True)
            copy_working_tree(source, target)
