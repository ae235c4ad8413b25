"""Restores the code that a `saved:FILE` run measured into a directory that acts as a checkout."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from jaxbench.define.pytest_targets import is_pytest_target
from jaxbench.errors import UsageError
from jaxbench.protocol import Revision
from jaxbench.redaction import is_secret_name
from jaxbench.sides.git import find_repository, list_python_files
from jaxbench.sides.launch import LaunchConfig
from jaxbench.sides.overlay import PathPair, WorktreeOverlay
from jaxbench.sides.side import Side
from jaxbench.sides.snapshot import RunSnapshot, load_snapshot, require_same_packages
from jaxbench.sides.targets import get_target_directory

_CHANGED_MODULE_STUB = "raise ModuleNotFoundError(f'{__file__} is newer than the saved run')\n"


def apply_saved_environment(side: Side) -> Side:
    """Return `side` with its saved run's interpreter and environment variables.

    The specs of `side` take precedence over the saved values. A variable that may affect the run is
    unset if the saved run did not have it, unless its name suggests a secret. A side without
    `saved:` is returned unchanged.

    Raise UsageError if an installed package has changed and `side` has no python: or pip: spec.
    """
    if not side.saved:
        return side
    snapshot = load_snapshot(side.saved)[0]
    is_as_saved = not (side.python or side.pip or side.env)
    if not side.python and not side.pip:
        require_same_packages(snapshot, side.saved)
        side = replace(side, python=None if snapshot.python == sys.executable else snapshot.python)
    env = {
        name: value for name, value in snapshot.variables.items() if os.environ.get(name) != value
    }
    defined_names = {*snapshot.variables, *snapshot.variable_digests, *side.env}
    unset_names = [
        name
        for name in snapshot.select_env_variables()
        if name not in defined_names and not is_secret_name(name)
    ]
    return replace(side, env=env | side.env, unset=sorted(unset_names), is_as_saved=is_as_saved)


def find_common_directory(sides: Sequence[Side], *extra_directories: Path) -> Path:
    """Return the deepest directory that contains `extra_directories` and all saved sides' files.

    The directory also contains each saved run's symlink targets, working directory and repository.
    With one root for all sides, the same file has the same relative path on each side.
    """
    directories = list(extra_directories)
    for snapshot in (load_snapshot(side.saved)[0] for side in sides if side.saved):
        directories += [Path(name).parent for name in (*snapshot.files, *snapshot.links)]
        directories += [*map(Path, snapshot.links.values()), *_list_project_directories(snapshot)]
    return Path(os.path.commonpath(directories))


def restore_saved_side(launch_config: LaunchConfig, tree: Path, checkout: Path) -> LaunchConfig:
    """Restore the saved side's files into `checkout`, and return a configuration that runs there.

    `tree` is the result of `find_common_directory`. A file's path in `checkout` is its original
    path relative to `tree`.
    """
    assert launch_config.side.saved
    snapshot, contents = load_snapshot(launch_config.side.saved)
    matching_bench_files = [
        name for name in snapshot.benches if Path(name).resolve() == launch_config.file.resolve()
    ]
    if not matching_bench_files and len(snapshot.benches) > 1:
        raise UsageError(
            f"{launch_config.side.saved} ran several bench files, and {launch_config.file} is not "
            "one of them; give one of those files as the TARGET"
        )

    def map_to_checkout(path: str | Path) -> Path:
        return checkout / Path(path).relative_to(tree)

    roots = {
        directory: map_to_checkout(directory) for directory in _list_project_directories(snapshot)
    }
    list_missing = partial(_list_children, roots.items())
    is_eligible = partial(_is_unchanged_since, snapshot.started_at)
    overlay = WorktreeOverlay(launch_config.side.label, roots, list_missing, is_eligible)
    for directory in (
        *roots.values(),
        *(map_to_checkout(name).parent for name in (*snapshot.files, *snapshot.links)),
    ):
        directory.mkdir(parents=True, exist_ok=True)
    for name in snapshot.files:
        if name in contents:
            map_to_checkout(name).write_bytes(contents[name])
            map_to_checkout(name).chmod(0o755 if name in snapshot.executables else 0o644)
        else:  # the content is not stored, but `load_snapshot` has verified the file's digest
            overlay.copier.add_file(Path(name), map_to_checkout(name))
            overlay.sources[map_to_checkout(name)] = Path(name)
    for name, target in snapshot.links.items():
        map_to_checkout(name).symlink_to(map_to_checkout(target))
    _add_python_files(overlay, roots)
    # A package that was imported through a symlink is found under the name of the symlink.
    paths = [
        *map(map_to_checkout, snapshot.files),
        *(map_to_checkout(link) / "__init__.py" for link in snapshot.links),
    ]
    packages = (path.parent for path in paths if path.name == "__init__.py" and path.exists())
    import_roots = {
        str(package.parent) for package in packages if not (package.parent / "__init__.py").exists()
    }
    revision = Revision(str(tree), str(checkout), [], saved_roots=sorted(import_roots))
    file = map_to_checkout((matching_bench_files or snapshot.benches)[0])
    cwd = map_to_checkout(snapshot.cwd)
    return replace(
        launch_config, file=file, root=checkout, cwd=cwd, revision=revision, overlay=overlay
    )


def _add_python_files(overlay: WorktreeOverlay, roots: dict[Path, Path]) -> None:
    """Add the project's Python files to `overlay`. `roots` maps directories to their copies.

    Without these files, a child process could import the working tree's modules through an editable
    install. A package or top-level module that has changed since the run is replaced with a stub
    that raises ModuleNotFoundError. Test modules and conftest.py files get no stub.
    """
    for root, root_copy in roots.items():
        with suppress(UsageError):  # `root` is not in a repository
            overlay.add_paths((root / name, root_copy / name) for name in list_python_files(root))
        import_roots = {root, root / "src", *map(Path, sys.path)}
        for path in (path for path in overlay.ineligible_paths if path.is_relative_to(root)):
            is_module = path.parent in import_roots and not is_pytest_target(path)
            if path.name == "__init__.py" or (is_module and path.name != "conftest.py"):
                (target := root_copy / path.relative_to(root)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                target.write_text(_CHANGED_MODULE_STUB)


def _list_project_directories(snapshot: RunSnapshot) -> set[Path]:
    """Return the run's working directory, and the repository or directory of each bench file."""
    directories = {Path(snapshot.cwd)}
    for directory in map(get_target_directory, snapshot.benches):
        with suppress(UsageError):
            directory = find_repository(directory)
        directories.add(directory)
    return directories


def _list_children(roots: Iterable[PathPair]) -> Iterator[PathPair]:
    """Yield a (source, target) pair for each entry of each source directory in `roots`."""
    for source, target in roots:
        with suppress(OSError):  # `source` has been deleted, or is unreadable
            yield from ((child, target / child.name) for child in source.iterdir())


def _is_unchanged_since(timestamp: float, source: Path, target: Path) -> bool:
    """Return whether `source` is unchanged since `timestamp`.

    If `source` is a symlink, both the link and the path that it resolves to must be unchanged. A
    directory counts as unchanged, because its files are checked individually. `target` is unused,
    but WorktreeOverlay passes it.
    """
    if source.is_symlink() and source.lstat().st_ctime >= timestamp:
        return False
    return source.is_dir() or source.stat().st_ctime < timestamp
