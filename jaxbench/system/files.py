"""Lock and atomically replace files that several processes may write concurrently."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxbench.output import write_output


def get_temporary_path(path: Path) -> Path:
    """Return a unique path in the same directory as `path`.

    The name contains a UUID, because a process id is not unique across containers.
    """
    return path.with_name(f".jaxbench-{uuid.uuid4().hex}.tmp")


def replace_file(path: Path, text: str) -> None:
    """Atomically replace `path` with `text`, with secrets redacted, and keep its permissions."""
    temporary_path = get_temporary_path(path)
    try:
        with temporary_path.open("x", encoding="utf-8") as stream:
            with suppress(FileNotFoundError):
                shutil.copymode(path, temporary_path)
            write_output(stream, text)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock for `path`, on file systems that support locks.

    The lock is on a sibling file, because `replace_file` changes the inode of `path`.
    """
    lock_path = path.with_name(f".{path.name}.lock")
    while True:
        with lock_path.open("a") as stream:
            with suppress(OSError):
                fcntl.flock(stream, fcntl.LOCK_EX)
            # Retry if the lock's previous holder unlinked `lock_path` while `flock` was waiting.
            if is_same_file(stream.fileno(), lock_path):
                try:
                    yield
                finally:
                    lock_path.unlink(missing_ok=True)
                return


def is_same_file(descriptor: int, path: Path) -> bool:
    """Return whether `path` still names the file that `descriptor` has open."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
