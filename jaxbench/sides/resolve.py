"""Resolves a side to a launch configuration, with any checkout, build or install that it needs."""

import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from jaxbench.define.pytest_targets import is_pytest_target
from jaxbench.errors import UsageError
from jaxbench.protocol import Revision
from jaxbench.sides import git
from jaxbench.sides.build import run_build
from jaxbench.sides.environments import ensure_environment, read_environment_notes
from jaxbench.sides.launch import LaunchConfig
from jaxbench.sides.overlay import PathPair, WorktreeOverlay
from jaxbench.sides.saved import find_common_directory, restore_saved_side
from jaxbench.sides.scripts import SCRIPT_SUFFIXES
from jaxbench.sides.side import Side, resolve_interpreter
from jaxbench.sides.targets import find_target, get_project_directory, get_target_directory
from jaxbench.sides.untracked import is_eligible_for_copy, iter_untracked_paths

_USES_FIXTURE = re.compile(rb"(def \w+\([^)]*\b|mark\.)(codspeed_)?benchmark(_weave)?\b")


@dataclass(frozen=True)
class SideSources:
    """The TARGET, `--same-bench` and `--build` options, which determine the code of every side."""

    target: str
    same_bench: bool = False
    build_command: str | None = None

    def require_git_side(self, uses_git: bool) -> None:
        """Raise UsageError if `--build` or `--same-bench` is set but `uses_git` is false."""
        if not uses_git and (self.build_command or self.same_bench):
            raise UsageError(
                f"--{'build' if self.build_command else 'same-bench'} needs a git: side"
            )


def resolve_sides(
    sides: Sequence[Side],
    sources: SideSources,
    base_config: LaunchConfig,
    temporary_directory: Path,
    notes: list[str],
) -> list[LaunchConfig]:
    """Return a launch configuration for each of `sides`, and append any report notes to `notes`.

    `base_config` has the settings that are common to the sides, and its `file` is ignored.
    Checkouts are created in `temporary_directory`.
    """
    uses_git = any(side.git for side in sides)
    sources.require_git_side(uses_git)
    if sides[0].axis.keys() != sides[1].axis.keys():
        axis = min(sides[0].axis.keys() ^ sides[1].axis.keys())
        raise UsageError(f"both sides need an axis:{axis}=VALUE, or their rows would not match")
    if conflicting_axes := base_config.axes.keys() & sides[0].axis.keys():
        raise UsageError(
            f"--axis and an axis: side both set {min(conflicting_axes)}; remove one of them"
        )
    saved_sides = [side for side in sides if side.saved]
    tree = (
        find_common_directory(saved_sides, get_project_directory(Path(sources.target).resolve()))
        if saved_sides
        else base_config.root
    )
    launch_configs: list[LaunchConfig] = []
    for index, side in enumerate(sides):
        side_directory = temporary_directory / f"side-{index}"
        side_config = replace(base_config, variant_index=index, root=tree)
        checkout = side_directory if uses_git and not side.saved else None
        baseline_python = launch_configs[0].python if launch_configs else None
        launch_config = resolve_side(side, sources, side_config, checkout, notes, baseline_python)
        launch_configs.append(
            restore_saved_side(launch_config, tree, side_directory) if side.saved else launch_config
        )
    return launch_configs


def resolve_side(
    side: Side,
    sources: SideSources,
    base_config: LaunchConfig,
    checkout: Path | None,
    notes: list[str],
    baseline_python: str | None = None,
) -> LaunchConfig:
    """Return the launch configuration of `side`, and append any report notes to `notes`.

    `checkout` is the directory in which to check out the code. It is None for a `saved:` side, and
    if no side has a `git:` spec. A `pip:` side prefers the CUDA version of `baseline_python`.
    """
    target = side.file or sources.target
    # A file that exists only in the revision is located later, in the checkout.
    is_missing_locally = (
        (side.git or side.saved) and target.endswith(SCRIPT_SUFFIXES) and not Path(target).exists()
    )
    file = Path(target).absolute() if is_missing_locally else find_target(target)
    python = resolve_interpreter(side)
    if side.pip:
        requirements = [*side.pip, "pytest"] if is_pytest_target(file) else side.pip
        python = ensure_environment(python, requirements, base_config.device, baseline_python)
        notes += [f"{side.label} {note}" for note in read_environment_notes(python)]
    launch_config = replace(base_config, file=file, targets=[target], side=side, python=python)
    return (
        _prepare_checkout(launch_config, side, sources, checkout, notes)
        if checkout
        else launch_config
    )


def _list_bench_files(target: Path) -> list[Path]:
    """Return `target` if it is a file, or else its conftest.py files and benchmark test files.

    A benchmark test file uses a benchmark fixture or mark. Other files are excluded, because a
    directory `target` may be the whole project.
    """
    if not target.is_dir():
        return [target]
    files = (file for file in map(target.joinpath, git.list_python_files(target)) if file.is_file())
    return [
        file
        for file in files
        if file.name == "conftest.py" or _USES_FIXTURE.search(file.read_bytes())
    ]


def _prepare_checkout(
    launch_config: LaunchConfig, side: Side, sources: SideSources, checkout: Path, notes: list[str]
) -> LaunchConfig:
    """Check out and build `side` in `checkout`, and return `launch_config` updated to run there.

    A working-tree side without `--build` needs no checkout, and runs in place.
    """
    tree = git.find_repository(get_project_directory(launch_config.file), Path.cwd())
    revision = Revision(str(tree), str(tree), git.list_worktrees(tree))
    omissions = []
    if side.git:
        omissions = git.check_out_commit(tree, git.resolve_commit(tree, side.git), checkout)
    elif sources.build_command:
        git.copy_working_tree(tree, checkout)
    else:
        revision = replace(revision, source_directories=git.find_checkout_import_roots(tree))
        return replace(launch_config, root=tree, revision=revision)

    cwd = Path.cwd()
    roots = {tree: checkout} | ({} if cwd.is_relative_to(tree) else {cwd: Path(f"{checkout}-cwd")})

    def map_to_checkout(path: Path) -> Path:
        real_path = path.resolve()
        return (
            checkout / real_path.relative_to(tree) if real_path.is_relative_to(tree) else real_path
        )

    def list_missing() -> Iterator[PathPair]:
        yield from iter_untracked_paths(
            tree,
            checkout,
            includes_tracked_data=copied_bench_directory is not None and not omissions,
        )
        if not cwd.is_relative_to(tree):
            yield from ((child, roots[cwd] / child.name) for child in cwd.iterdir())

    overlay = WorktreeOverlay(side.label, roots, list_missing, partial(is_eligible_for_copy, tree))
    overlay.replace_external_links(checkout)
    file, copied_bench_directory = map_to_checkout(launch_config.file), None
    if file.is_relative_to(checkout) and (sources.same_bench or not file.exists()):
        if not launch_config.file.exists():
            raise UsageError(
                f"{launch_config.file} is neither in the working tree nor in {side.label}"
            )
        if not file.exists():
            notes.append(f"{side.label} has no {file.name}, so it runs the working tree's.")
        for source in _list_bench_files(launch_config.file):
            copied_file = file / source.relative_to(launch_config.file)
            copied_file.parent.mkdir(parents=True, exist_ok=True)
            copied_file.unlink(missing_ok=True)  # `shutil.copy` would write through a symlink
            shutil.copy(source, copied_file)
        copied_bench_directory = str(
            bench_directory := get_target_directory(launch_config.file.resolve())
        )
        # Only register `helper_files` here. The worker copies a helper file when it imports it.
        helper_files = {
            map_to_checkout(helper): helper
            for helper in map(bench_directory.joinpath, git.list_python_files(bench_directory))
        }
        overlay.sources |= {
            target: source for target, source in helper_files.items() if not target.exists()
        }
    side_cwd = roots.get(cwd) or map_to_checkout(cwd)
    side_cwd.mkdir(parents=True, exist_ok=True)
    if sources.build_command:
        python = run_build(
            sources.build_command, checkout, side.label, launch_config.python, side.env
        )
        launch_config = replace(launch_config, python=python)
    import_roots = git.find_checkout_import_roots(checkout)
    revision = replace(
        revision,
        checkout=str(checkout),
        helper_directory=copied_bench_directory,
        source_directories=import_roots,
    )
    launch_config = replace(
        launch_config, file=file, root=checkout, cwd=side_cwd, revision=revision
    )
    return replace(launch_config, overlay=overlay, checkout_omissions=omissions)
