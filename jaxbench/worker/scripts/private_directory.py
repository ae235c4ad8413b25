"""Gives each run of a script its own copy of the directories that it works in."""

import os
import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path

# Beyond these limits, the copy has links instead of files and directories.
MAX_COPIED_PATHS, MAX_COPIED_BYTES = 1000, 64 << 20


def get_private_path(root: Path, path: Path) -> Path:
    return root / path.relative_to("/")


def copy_directories(root: Path, directories: list[Path]) -> None:
    """Copy each of `directories` to its private path, breadth first.

    Their ancestors get links to their other entries, so that a path with `..` works.
    """
    for directory in directories:
        get_private_path(root, directory).mkdir(parents=True, exist_ok=True)
    parents = [parent for directory in directories for parent in directory.parents]
    queue, path_count, byte_count = deque(dict.fromkeys([*directories, *parents])), 0, 0
    while queue:
        parent, sources = queue.popleft(), list[Path]()
        with suppress(OSError):  # `parent` is unreadable
            sources = sorted(parent.iterdir())
        is_copied_parent = any(map(parent.is_relative_to, directories))
        for source in sources:
            with suppress(OSError):  # `source` is unreadable, or was deleted
                if os.path.lexists(target := get_private_path(root, source)):
                    continue
                path_count += is_copied_parent
                is_copied = (
                    is_copied_parent and path_count <= MAX_COPIED_PATHS and not source.is_symlink()
                )
                if is_copied and source.is_dir() and not _is_tool_directory(source, root):
                    target.mkdir()
                    queue.append(source)
                elif (
                    is_copied
                    and source.is_file()
                    and byte_count + (size := source.stat().st_size) <= MAX_COPIED_BYTES
                ):
                    byte_count += size
                    shutil.copy2(source, target)
                else:
                    target.symlink_to(source)


def _is_tool_directory(directory: Path, root: Path) -> bool:
    is_environment = (directory / "pyvenv.cfg").exists()
    return directory.name.startswith(".") or is_environment or root.is_relative_to(directory)
