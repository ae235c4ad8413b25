"""Copies each file when a process first opens it, so that data that is never read is not copied.

Until then the copy is a sparse placeholder on which this process holds a lease. Linux suspends any
`open` of a leased file, from Python, native code or a child process, until the holder releases the
lease. If no lease is available, the file is copied immediately.
"""

import fcntl
import os
import resource
import signal
import stat
import struct
import sys
import threading
from contextlib import suppress
from pathlib import Path

from jaxbench.errors import UsageError
from jaxbench.text import format_quantity, print_message

MAX_COPIED_BYTES = 16 << 30  # per side; copy-on-write clones do not count
PROGRESS_INTERVAL_BYTES = 256 << 20
RESERVED_DESCRIPTORS = 256  # file descriptors reserved for sockets and pipes, not for leases
_CHUNK_BYTES = 1 << 20
_F_SETOWN_EX, _F_OWNER_TID, _FICLONE = 15, 0, 0x40049409


class LazyCopier:
    """Creates and fills the placeholder files of one side. `label` names the side in messages."""

    def __init__(self, label: str) -> None:
        self._label, self._copied_bytes = label, 0
        self._copy_count = self._late_copy_count = self._prefetch_depth = 0
        self._last_source = Path()
        self._sources: dict[int, Path] = {}  # keyed by the placeholder's file descriptor
        self._error: UsageError | None = None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def add_file(self, source: Path, target: Path) -> None:
        """Create `target` as a placeholder for `source`, or copy it now if no lease is available.

        Raise UsageError if an immediate copy fails.
        """
        source_stat = source.stat()
        descriptor = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        os.fchmod(descriptor, stat.S_IMODE(source_stat.st_mode))
        os.ftruncate(descriptor, source_stat.st_size)
        os.utime(descriptor, ns=(source_stat.st_atime_ns, source_stat.st_mtime_ns))
        with self._lock:
            if self._acquire_lease(descriptor):
                self._sources[descriptor] = source
                return
            try:
                self._copy_content(source, descriptor)
            except UsageError:
                target.unlink()
                raise
            finally:
                os.close(descriptor)

    def get_copy_counts(self) -> tuple[int, int]:
        """Return the number of copies that an `open` triggered, and how many of them were late.

        A copy is late if the kernel's lease timeout expired before it finished, so the opening
        process may have read a partial file. Wait for any copy in progress first. Raise UsageError
        if a copy has failed.
        """
        with self._lock:
            if self._error:
                raise self._error
            return self._copy_count, self._late_copy_count

    def prefetch_nearby_files(self) -> None:
        """Fill the placeholders whose sources are under the directory of the last opened file.

        The first call uses the file's parent directory, and each later call goes one level higher.
        """
        with self._lock:
            parents = self._last_source.parents
            directory = parents[min(self._prefetch_depth, len(parents) - 1)]
            self._prefetch_depth += 1
            for descriptor, source in list(self._sources.items()):
                if source.is_relative_to(directory) and not self._error:
                    self._fill_placeholder(self._sources.pop(descriptor), descriptor)

    def close(self) -> None:
        """Release the leases and stop the thread. No process may open a placeholder afterwards."""
        with self._lock:
            thread, self._thread = self._thread, None
            while self._sources:
                os.close(self._sources.popitem()[0])
            if thread and thread.ident:
                signal.pthread_kill(thread.ident, signal.SIGRTMIN)

    def _acquire_lease(self, descriptor: int) -> bool:
        """Try to take a write lease on `descriptor`, and return whether that succeeded."""
        if sys.platform != "linux":
            return False
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if descriptor + RESERVED_DESCRIPTORS > hard_limit:
            return False
        if descriptor + RESERVED_DESCRIPTORS > soft_limit:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._thread = self._thread or self._start_thread()
        with suppress(OSError):
            owner = struct.pack("ii", _F_OWNER_TID, self._thread.native_id)
            fcntl.fcntl(descriptor, _F_SETOWN_EX, owner)
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGRTMIN)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            return True
        return False

    def _start_thread(self) -> threading.Thread:
        thread = threading.Thread(
            target=self._handle_lease_breaks, name="jaxbench-copier", daemon=True
        )
        # The thread inherits this signal mask, so lease signals stay queued until it calls
        # `sigwaitinfo`.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        return thread

    def _handle_lease_breaks(self) -> None:
        """Fill each placeholder that a process opens, until `close` is called."""
        while True:
            # Python does not expose si_fd, but si_status has the same offset on 64-bit Linux.
            descriptor = signal.sigwaitinfo([signal.SIGRTMIN]).si_status
            with self._lock:
                if not self._thread:
                    return
                if source := self._sources.pop(descriptor, None):
                    self._copy_count, self._last_source = self._copy_count + 1, source
                    self._late_copy_count += not self._fill_placeholder(source, descriptor)

    def _fill_placeholder(self, source: Path, descriptor: int) -> bool:
        """Copy `source` to `descriptor`, release the lease, and close `descriptor`.

        Return whether a process was still blocked in `open` when the copy finished. If the copy
        fails, return False, and store the first such error for `get_copy_counts` to raise.
        """
        try:
            self._copy_content(source, descriptor)
            return "BREAKING" in Path(f"/proc/self/fdinfo/{descriptor}").read_text()
        except (UsageError, OSError) as error:
            self._error = self._error or UsageError(str(error))
            return False
        finally:
            with suppress(OSError):  # a lease that has timed out is already gone
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            os.close(descriptor)

    def _copy_content(self, source: Path, descriptor: int) -> None:
        error_prefix = f"cannot copy {source} for {self._label}"
        try:
            with source.open("rb") as reader, open(descriptor, "wb", closefd=False) as writer:
                source_stat, placeholder_stat = os.fstat(reader.fileno()), os.fstat(descriptor)
                writer.truncate(source_stat.st_size)
                if not _clone_file(reader.fileno(), descriptor):
                    if self._copied_bytes + source_stat.st_size > MAX_COPIED_BYTES:
                        raise UsageError(
                            f"{error_prefix}: the limit for one side is {MAX_COPIED_BYTES >> 30} "
                            "GiB. Open the file by an absolute path outside the repository or, "
                            "if its file system supports copy-on-write clones, set TMPDIR to a "
                            "directory on that file system"
                        )
                    while chunk := reader.read(_CHUNK_BYTES):
                        self._record_copied_bytes(writer.write(chunk), source, source_stat.st_size)
            os.utime(descriptor, ns=(placeholder_stat.st_atime_ns, placeholder_stat.st_mtime_ns))
        except OSError as error:
            raise UsageError(
                f"{error_prefix}: {error.strerror}; set TMPDIR to change the destination directory"
            ) from None

    def _record_copied_bytes(self, byte_count: int, source: Path, source_bytes: int) -> None:
        """Add `byte_count` to the total, and print progress every PROGRESS_INTERVAL_BYTES."""
        self._copied_bytes += byte_count
        if self._copied_bytes % PROGRESS_INTERVAL_BYTES < byte_count:
            total_text = format_quantity(self._copied_bytes, "B")
            print_message(
                f"copying {source.name} ({format_quantity(source_bytes, 'B')}) for {self._label}: "
                f"{total_text} so far"
            )


def _clone_file(source_descriptor: int, target_descriptor: int) -> bool:
    """Clone a file copy-on-write, as Btrfs and XFS can, and return whether that succeeded."""
    with suppress(OSError):
        if sys.platform == "linux":
            fcntl.ioctl(target_descriptor, _FICLONE, source_descriptor)
            return True
    return False
