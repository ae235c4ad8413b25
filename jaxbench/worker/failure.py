"""The exceptions that prevent a case from being timed, and their conversion to a `Fault`."""

import concurrent
import os
import re
import sys
import traceback
from functools import partial
from pathlib import Path

from jaxbench.define.case import Skip
from jaxbench.errors import UsageError
from jaxbench.output import write_stderr
from jaxbench.protocol import Fault, FaultKind
from jaxbench.redaction import redact_message
from jaxbench.system.devices import is_backend_started

MAX_MESSAGE_LENGTH = 600
_HARNESS_DIRECTORY = str(Path(__file__).parent.parent)
_THREAD_POOL_DIRECTORY = str(Path(concurrent.__file__).parent)
# XLA reports an exception in a callback as text, which starts with the whole Python stack.
_EMBEDDED_FRAME = re.compile(r'^  File "(.*)", line \d+.*\n(?:    .*\n)*', re.MULTILINE)
_TRACEBACK_HEADER = "Traceback (most recent call last):\n"


# The names of the next three classes are saved in result files, as the `cause` of a fault.
class Misdeclared(Exception):
    """Timing the case would measure something other than what the case declares."""


class WrongOutput(Exception):
    """The case's output failed its check."""

    def __init__(self, message: str, max_error: float | None = None) -> None:
        super().__init__(message)
        self.max_error = max_error


class ReportedError(Exception):
    """A plain benchmark called `state.skip_with_error`, or pytest reported a failure."""


class ForkUnsupportedError(Exception):
    """The bench file must run before JAX is imported, so a forked worker cannot load it."""


class BenchFileError(Exception):
    """A file that looked like a script has registered benchmarks, through another module."""


_FAULT_KINDS: dict[type[Exception], FaultKind] = {
    Skip: "skipped",
    Misdeclared: "misdeclared",
    ReportedError: "raised",
    UsageError: "refused",
    ForkUnsupportedError: "unforkable",
    BenchFileError: "bench_file",
}


_worker_pid = os.getpid()


def record_worker_pid() -> None:
    """Record this process as the worker, for `exit_if_forked_child`."""
    global _worker_pid
    _worker_pid = os.getpid()


def exit_if_forked_child(error: BaseException | None = None) -> None:
    """Exit if this process is a child that the benchmark forked, so that it serves no requests.

    `error` is the exception that the child raised, if any. It determines the exit status.
    """
    if os.getpid() == _worker_pid:
        return
    exit_status = error.code if isinstance(error, SystemExit) else error
    if error and not isinstance(error, SystemExit):
        write_stderr(_format_traceback(error))
    sys.stdout.flush()
    os._exit(exit_status if isinstance(exit_status, int) else int(exit_status is not None))


def make_fault(error: BaseException, variant_index: int = 0) -> Fault:
    """Convert `error` to the `Fault` that the worker sends to the parent.

    In a child process that the benchmark forked, exit instead of returning.
    """
    exit_if_forked_child(error)
    # The parent also redacts messages, but only this process can read the environment
    # variables that the benchmark has set.
    cause, error_text = type(error).__name__, redact_message(str(error))
    build_fault = partial(
        Fault, variant_index=variant_index, cause=cause, ends_process=_is_runtime_broken()
    )
    if isinstance(error, WrongOutput):
        return build_fault("wrong", f"wrong output: {error_text}", max_error=error.max_error)
    for error_type, kind in _FAULT_KINDS.items():
        if isinstance(error, error_type):
            return build_fault(kind, error_text or kind)
    error_text = _EMBEDDED_FRAME.sub("", error_text).replace(_TRACEBACK_HEADER, "")
    message = " ".join(f"{cause}: {error_text}".split())
    message = (
        message if len(message) <= MAX_MESSAGE_LENGTH else message[:MAX_MESSAGE_LENGTH] + "..."
    )
    return build_fault("raised", message, traceback=_format_traceback(error))


def _is_runtime_broken() -> bool:
    """Return whether an earlier error would also fail the next case in this process.

    After some CUDA errors, whose messages vary by library, every call on that device fails.
    """
    if not is_backend_started():
        return False
    import jax
    import numpy as np

    try:
        for device in jax.local_devices():
            jax.device_get(jax.device_put(np.zeros(1, np.float32), device))
    except Exception:
        return True
    return False


def _format_traceback(error: BaseException) -> str:
    """Return the traceback of `error` with secrets redacted, and without the harness's frames."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not _is_harness_file(frame.filename)
    ]
    summary = _EMBEDDED_FRAME.sub(
        lambda match: "" if _is_harness_file(match[1]) or "/jax/_src/" in match[1] else match[0],
        "".join(traceback.format_exception_only(type(error), error)),
    )
    frames_text = "".join(traceback.format_list(frames))
    return redact_message(frames_text, is_source_code=True) + redact_message(summary)


def _is_harness_file(filename: str) -> bool:
    """Return whether `filename` belongs to jaxbench, pytest, the thread pool or a frozen module."""
    prefixes = _HARNESS_DIRECTORY, _THREAD_POOL_DIRECTORY, "<frozen"
    return filename.startswith(prefixes) or bool({"_pytest", "pluggy"} & {*Path(filename).parts})
