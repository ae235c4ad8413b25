"""Adds private copies of the files that a side's checkout lacks, such as data that git ignores."""

import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jaxbench.errors import UsageError
from jaxbench.sides.lazy_copy import LazyCopier
from jaxbench.system.directories import TEMPORARY_MARKER

MAX_OVERLAY_PATHS = 100_000
# The maximum number of times that `copy_missing_files` copies only the paths that an error names.
# Each update of the checkout restarts the workers.
MAX_PARTIAL_UPDATES = 4
_TOOL_DIRECTORY = re.compile(
    r"__pycache__|node_modules|bazel-.*|\.(git|tox|nox|(mypy|pytest|ruff|jax)_cache)"
)
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")

PathPair = tuple[Path, Path]  # a source path, and its target path in the checkout


@dataclass(frozen=True, slots=True)
class _OverlayEntry:
    """A path to create at `target`: a directory, a file of `size` bytes, or a symlink.

    It is a symlink if `link_target` is set, and a directory if `link_target` and `size` are None.
    """

    source: Path
    target: Path
    size: int | None = None
    link_target: Path | None = None


class WorktreeOverlay:
    """Copies files into a checkout. The symlinks that it creates point only to the side's copies.

    `label` names the side in messages. `roots` maps each of the user's directories to the side's
    copy of it. `list_missing` returns the (source, target) pairs that `copy_missing_files` may
    copy. `is_eligible(source, target)` filters those pairs and their descendants.
    """

    def __init__(
        self,
        label: str,
        roots: Mapping[Path, Path],
        list_missing: Callable[[], Iterable[PathPair]],
        is_eligible: Callable[[Path, Path], bool],
    ) -> None:
        self._roots = sorted(roots.items(), reverse=True)  # nested roots precede their parents
        self._list_missing, self._is_eligible = list_missing, is_eligible
        self.copier = LazyCopier(label)
        # The source of each copied file, and of each helper file that a worker may copy, by target.
        self.sources: dict[Path, Path] = {}
        self.omissions: list[str] = []  # messages about paths that were not copied
        self.ineligible_paths: list[Path] = []  # missing paths that `is_eligible` rejected
        # `is_complete` means that all missing paths have been tried. `update_count` counts the
        # calls of `copy_missing_files` that added a path.
        self.is_complete, self.update_count = False, 0

    def copy_missing_files(self, error_message: str = "") -> bool:
        """Copy missing paths into the checkout, and return whether any path was added.

        Copy only the paths whose names, without suffixes, occur in `error_message`, so that the
        side can still generate its other files itself. Copy all missing paths if that adds nothing,
        or after MAX_PARTIAL_UPDATES updates. Every call after that returns False.
        """
        if self.is_complete:
            return False
        pairs, words = list(self._list_missing()), set(re.findall(r"[\w-]+", error_message))
        named_pairs = [
            pair for pair in pairs if pair[0].name.lstrip(".").partition(".")[0] in words
        ]
        if self.update_count >= MAX_PARTIAL_UPDATES or not self.add_paths(named_pairs):
            self.is_complete = True
            if not self.add_paths(pairs):
                return False
        self.update_count += 1
        return True

    def add_paths(self, pairs: Iterable[PathPair]) -> bool:
        """Add the eligible `pairs` whose targets are missing. Return whether there were any."""
        return self._add_paths(pairs, self._is_eligible)

    def replace_external_links(self, checkout: Path) -> None:
        """Replace each symlink that points outside `checkout` with a copy of its target.

        If the target is in one of `roots`, the symlink is redirected to the side's copy instead.
        A symlink to any other target is kept if that target is neither a file nor a directory.
        """
        pairs = []
        for parent, directories, files in os.walk(checkout):
            directories[:] = [name for name in directories if name != ".git"]
            for link in filter(Path.is_symlink, map(Path(parent).joinpath, directories + files)):
                source = Path(os.path.realpath(link))
                is_copyable = source.is_file() or source.is_dir() or self._map_path(source)
                if is_copyable and not source.is_relative_to(checkout):
                    link.unlink()
                    pairs.append((source, link))
        self._add_paths(pairs, lambda source, target: True)

    def _add_paths(
        self, pairs: Iterable[PathPair], is_eligible: Callable[[Path, Path], bool]
    ) -> bool:
        """Add the file or directory tree of each of `pairs`. Return whether anything was added.

        If MAX_OVERLAY_PATHS is exceeded, some trees are omitted entirely. The trees are walked
        round-robin, so the omitted trees are the largest.
        """
        entries: list[_OverlayEntry] = []
        walks = deque(
            (pair[0], self._iter_entries(*pair, is_eligible, ()), list[_OverlayEntry]())
            for pair in pairs
        )
        path_count = 0
        while walks and path_count <= MAX_OVERLAY_PATHS:
            _, walk, walked_entries = walks[0]
            if entry := next(walk, None):
                walked_entries.append(entry)
                path_count += 1
                walks.rotate(-1)
            else:
                entries += walks.popleft()[2]
        reason = f"was not copied, since a side gets at most {MAX_OVERLAY_PATHS:,} files"
        omissions = [f"{source} {reason}" for source, _, _ in walks]
        self.omissions = list(dict.fromkeys(self.omissions + omissions))
        # Create the largest files first. Each placeholder needs a file descriptor, and once none is
        # left, the remaining files are copied immediately.
        for entry in sorted(entries, key=lambda entry: -(entry.size or 0)):
            with suppress(FileNotFoundError, FileExistsError, NotADirectoryError):
                # The source may have been deleted, or the side may already have a file there.
                self._create_path(entry)
        return bool(entries)

    def _iter_entries(
        self,
        source: Path,
        target: Path,
        is_eligible: Callable[[Path, Path], bool],
        ancestors: tuple[Path, ...],
    ) -> Iterator[_OverlayEntry]:
        """Yield the entries to create in order to copy `source` to `target`, recursively.

        `ancestors` holds the real paths of the enclosing directories, to detect symlink cycles.
        """
        with suppress(OSError):  # `source` is unreadable, or has been deleted
            can_skip_realpath = ancestors and not source.is_symlink()
            real_path = (
                ancestors[-1] / source.name if can_skip_realpath else Path(os.path.realpath(source))
            )
            is_present = os.path.lexists(target)
            if not is_eligible(source, target):
                self.ineligible_paths += [] if is_present else [source]
                return
            if (mapped_path := self._map_path(real_path)) not in (None, target):
                if not is_present:
                    yield _OverlayEntry(real_path, target, link_target=mapped_path)
            elif stat.S_ISREG((source_stat := real_path.stat()).st_mode):
                if not is_present and os.access(real_path, os.R_OK):
                    yield _OverlayEntry(real_path, target, source_stat.st_size)
            elif (
                stat.S_ISDIR(source_stat.st_mode)
                and real_path not in ancestors
                and not _is_tool_directory(real_path)
            ):
                if not is_present:
                    yield _OverlayEntry(real_path, target)
                if not is_present or target.is_dir():
                    for child in source.iterdir():
                        yield from self._iter_entries(
                            child, target / child.name, is_eligible, (*ancestors, real_path)
                        )

    def _map_path(self, path: Path) -> Path | None:
        """Return the path of the side's copy of `path`, or None if `path` is outside every root."""
        text = f"{path}/"  # comparing strings is far faster than `is_relative_to`
        for root, root_copy in self._roots:
            if text.startswith(prefix := f"{root}/".replace("//", "/")):
                return root_copy / text.removeprefix(prefix)
        return None

    def _create_path(self, entry: _OverlayEntry) -> None:
        if not entry.target.parent.is_dir():
            entry.target.parent.mkdir(parents=True)
        if entry.link_target:
            entry.target.symlink_to(entry.link_target)
        elif entry.size is None:
            entry.target.mkdir(exist_ok=True)
        else:
            try:
                self.copier.add_file(entry.source, entry.target)
                self.sources[entry.target] = entry.source
            # The failure is only recorded, because the side may not need the file.
            except UsageError as error:
                self.omissions.append(str(error))


def is_environment(directory: Path) -> bool:
    """Return whether `directory` is a virtual environment or a conda environment."""
    return any(os.path.lexists(directory / name) for name in _ENVIRONMENT_MARKERS)


def _is_tool_directory(directory: Path) -> bool:
    """Return whether `directory` belongs to a tool, such as a cache or a virtual environment."""
    is_temporary = os.path.lexists(directory / TEMPORARY_MARKER)
    return (
        is_temporary or is_environment(directory) or bool(_TOOL_DIRECTORY.fullmatch(directory.name))
    )
