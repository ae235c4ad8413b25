"""Decides which working-tree files may be copied into the checkout of a `git:` side.

Untracked files are copied only after the side fails, or after another side uses an untracked file
that the checkout lacks. An earlier copy could replace a file that the side's own code generates,
such as a cached plan, and hide the effect of a code change.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from jaxbench.errors import UsageError
from jaxbench.results.origin import hash_file
from jaxbench.sides.git import read_submodule_commits, run_git
from jaxbench.sides.overlay import PathPair, is_environment

# Files that match are compiled from the working tree's source, so a revision must build its own.
_BUILD_ARTIFACT = re.compile(r"\.(so[.\d]*|dylib|pyd|pyc|o|a|cubin|fatbin|ptx)$")


def iter_untracked_paths(
    tree: Path, checkout: Path, includes_tracked_data: bool
) -> Iterator[PathPair]:
    """Yield (source, target) for each untracked or ignored path in `tree` and its submodules.

    `target` is the corresponding path in `checkout`. If `includes_tracked_data` is true, also yield
    the tracked non-Python files, which may have been committed after the revision in `checkout`.
    """
    names = run_git(tree, "ls-files", "-z", "--others", "--directory").split("\0")
    if includes_tracked_data:
        tracked_names = run_git(tree, "ls-files", "-z").split("\0")
        names += [
            name for name in tracked_names if not name.endswith(".py") and (tree / name).is_file()
        ]
    yield from ((tree / name, checkout / name) for name in filter(None, names))
    for path in read_submodule_commits(checkout):
        if (tree / path / ".git").exists() and (checkout / path / ".git").exists():
            yield from iter_untracked_paths(tree / path, checkout / path, includes_tracked_data)


def is_eligible_for_copy(tree: Path, source: Path, target: Path) -> bool:
    """Return whether the working tree's `source` may be copied to `target` in a checkout.

    A build artifact may be copied only if its real path is outside the repository at `tree`.
    """
    if _BUILD_ARTIFACT.search(source.name) and not source.is_dir():
        return not source.resolve().is_relative_to(tree)
    # A module that has become a package, or the reverse, must not shadow the revision's version.
    if source.suffix == ".py":
        return not (target.with_suffix("") / "__init__.py").exists()
    return not ((source / "__init__.py").exists() and Path(f"{target}.py").exists())


def is_untracked_file_missing(tree: Path, checkout: Path, used_files: Iterable[str]) -> bool:
    """Return whether `checkout` lacks one of `used_files` that is untracked in `tree`.

    `used_files` are the relative paths of the files that any side has used. A Python file counts
    only if git ignores it, because a new module is part of the change that is being measured.
    Return True if git cannot classify the paths.
    """
    missing_names = [
        name for name in used_files if (tree / name).is_file() and not (checkout / name).exists()
    ]
    with suppress(UsageError):  # git fails if a path is inside a submodule or behind a symlink
        git_args = ["ls-files", "-z", "--others", "--", *missing_names]
        untracked_names = run_git(tree, *git_args).split("\0") if missing_names else []
        unignored_output = (
            run_git(tree, git_args[0], "--exclude-standard", *git_args[1:])
            if untracked_names
            else ""
        )
        return any(
            name and not (name.endswith(".py") and name in unignored_output.split("\0"))
            for name in untracked_names
        )
    return True


def find_shadowed_file(tree: Path, checkout: Path, source: Path, is_copy: bool) -> Path | None:
    """Return the relative path of the file in `checkout` that `source` shadows, or None.

    `source` is a file in the working tree `tree` that the side loaded. It shadows the file at the
    same relative path in `checkout` if that file is missing or has different content. Files in a
    virtual or conda environment are exempt.

    `is_copy` means that the side loaded a WorktreeOverlay's copy of `source`. In that case,
    `source` must be a non-empty duplicate of a tracked file in `tree`, with the same name and
    content, such as a copy in a build directory. It shadows that tracked file if `checkout` has a
    different version of it.
    """
    parents_in_tree = (parent for parent in source.parents if parent.parent.is_relative_to(tree))
    if any(map(is_environment, parents_in_tree)):
        return None
    digest, names = hash_file(source), [str(source.relative_to(tree))]
    if is_copy:
        tracked_names = run_git(tree, "ls-files", "-z").split("\0") if source.stat().st_size else []
        same_name_files = (name for name in tracked_names if name.rpartition("/")[2] == source.name)
        names = [
            name
            for name in same_name_files
            if hash_file(tree / name) == digest and (checkout / name).is_file()
        ]
    return next((Path(name) for name in names if hash_file(checkout / name) != digest), None)
