"""Manage the size-limited cache, and temporary directories that are deleted even after a crash."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxbench.errors import UsageError

# The entry limit of each cache subdirectory. The least recently used entries are evicted first.
MAX_CACHE_ENTRIES = {
    "runs": 200,
    "sources": 200,
    "environments": 16,
    "bisections": 100,
    "ceilings": 100,
}
MAX_CACHE_BYTES = 1 << 30  # per cache subdirectory
# A cache entry that is a directory is not evicted until this long after its last use, because
# another command may still be running in it.
MIN_EVICTION_AGE_SECONDS = 6 * 3600
# TEMPORARY_MARKER is the file that identifies a directory from `create_temporary_directory`.
_TEMPORARY_PREFIX, TEMPORARY_MARKER = "jaxbench-", ".locked-while-in-use"


def get_cache_directory() -> Path:
    """Create and return the cache directory.

    If the user's cache directory is unavailable or read-only, use `get_fallback_cache_directory()`.
    """
    with suppress(OSError, RuntimeError):
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxbench"
        directory.mkdir(parents=True, exist_ok=True)
        if os.access(directory, os.W_OK):
            return directory
    directory = get_fallback_cache_directory()
    directory.mkdir(0o700, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():
        raise UsageError(
            f"the home cache directory is not writable, and {directory} belongs to another user; "
            "set XDG_CACHE_HOME"
        )
    return directory


def get_fallback_cache_directory() -> Path:
    return Path(tempfile.gettempdir()) / f"jaxbench.cache.{os.getuid()}"


def prune_cache() -> None:
    """Evict the least recently used cache entries that exceed the count or size limit.

    Always keep the most recently used entry of each subdirectory, and any directory that was used
    in the last MIN_EVICTION_AGE_SECONDS.
    """
    for subdirectory, max_entries in MAX_CACHE_ENTRIES.items():
        with suppress(OSError):  # Another command may be pruning concurrently.
            directory, total_bytes = get_cache_directory() / subdirectory, 0
            _remove_stale_directories(directory)
            entries = [
                (path.stat(), path)
                for path in directory.iterdir()
                if not path.name.startswith(_TEMPORARY_PREFIX)
            ]
            entries.sort(key=lambda entry: -entry[0].st_mtime)
            for index, (stat_result, path) in enumerate(entries):
                total_bytes += stat_result.st_size
                if not index or (index < max_entries and total_bytes <= MAX_CACHE_BYTES):
                    continue
                if not path.is_dir():
                    path.unlink()
                elif time.time() - stat_result.st_mtime > MIN_EVICTION_AGE_SECONDS:
                    # Rename first, so that no other command reads a partly deleted entry.
                    with create_temporary_directory(directory) as deletion_directory:
                        path.rename(deletion_directory / path.name)


@contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a new directory in `parent` that is locked while in use and deleted on exit.

    `parent` defaults to the system's temporary directory. Its stale directories are deleted first.
    """
    _remove_stale_directories(parent or Path(tempfile.gettempdir()))
    with (
        tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=parent) as directory,
        _try_lock_directory(Path(directory)),
    ):
        (Path(directory) / TEMPORARY_MARKER).touch()
        yield Path(directory).resolve()


def _remove_stale_directories(parent: Path) -> None:
    """Delete this user's temporary directories in `parent` that no process has locked."""
    for directory in parent.glob(f"{_TEMPORARY_PREFIX}*"):
        with suppress(OSError):
            if directory.lstat().st_uid == os.getuid() and (directory / TEMPORARY_MARKER).exists():
                with _try_lock_directory(directory) as is_acquired:
                    if is_acquired:
                        shutil.rmtree(directory)


@contextmanager
def _try_lock_directory(directory: Path) -> Iterator[bool]:
    """Try to lock `directory` without blocking, and yield whether the lock was acquired.

    Yield False also on a file system that does not support locks. The kernel releases the lock when
    the process that holds it exits.
    """
    descriptor, is_acquired = os.open(directory, os.O_RDONLY), False
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_acquired = True
        yield is_acquired
    finally:
        os.close(descriptor)
