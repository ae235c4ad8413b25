"""Kill the process groups that a command starts, even if the command itself is killed."""

import os
import signal
import subprocess
import threading
from contextlib import suppress
from typing import Any

# The reaper is a shell process that reads lines of process group ids from a pipe. When this process
# exits, the pipe closes, and the reaper kills the groups on the last line that it read. The reaper
# runs in a background subshell, so it is not a child of this process.
_REAPER_SCRIPT = """
exec 3<&0
(while read -r line; do groups=$line; done; for id in $groups; do kill -s KILL -- -$id; done) <&3 &
"""
_lock = threading.RLock()
_group_ids: set[int] = set()
_write_fd: int | None = None


def register_group(group_id: int) -> None:
    """Register the process group `group_id` to be killed when this process exits."""
    global _write_fd
    with _lock:
        if _write_fd is None:
            read_fd, _write_fd = os.pipe()
            detached_options: Any = {
                "stdout": subprocess.DEVNULL,
                "stderr": subprocess.DEVNULL,
                "cwd": "/",
            }
            subprocess.run(
                ["/bin/sh", "-c", _REAPER_SCRIPT],
                stdin=read_fd,
                start_new_session=True,
                **detached_options,
            )
            os.close(read_fd)
        _group_ids.add(group_id)
        _send_group_ids()


def unregister_group(group_id: int) -> None:
    """Unregister `group_id`. Call this once the group has exited, because its id may be reused."""
    with _lock:
        _group_ids.discard(group_id)
        _send_group_ids()


def run_command(command: Any, stdin: str = "", **options: Any) -> subprocess.CompletedProcess[str]:
    """Run `command` in a new process group, and return the result.

    `stdin` is the input text, and `options` are passed to `subprocess.Popen`. Any process that
    remains in the group after `command` exits is killed.
    """
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, text=True, process_group=0, **options
    ) as process:
        try:
            register_group(process.pid)
            stdout, stderr = process.communicate(stdin)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            unregister_group(process.pid)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def _send_group_ids() -> None:
    if _write_fd is not None:
        with suppress(BrokenPipeError):
            os.write(_write_fd, " ".join(map(str, _group_ids)).encode() + b"\n")
