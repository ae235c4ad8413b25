"""Provide a monotonic clock that excludes the time for which Ctrl-Z suspended the process."""

import signal
import threading
import time

_lock = threading.RLock()
_previous_time, _suspended_seconds = time.monotonic(), 0.0


def read_time() -> float:
    """Return the monotonic time in seconds, minus the time spent suspended.

    Call this often: if SIGCONT has arrived, the entire interval since the previous call counts as
    suspended. The process must block SIGCONT, so that the signal stays pending until this function
    polls for it. A signal handler would run too late.
    """
    global _previous_time, _suspended_seconds
    with _lock:
        current_time = time.monotonic()
        if signal.SIGCONT in signal.sigpending():
            signal.sigwait([signal.SIGCONT])
            current_time = time.monotonic()
            _suspended_seconds += current_time - _previous_time
        _previous_time = current_time
        return current_time - _suspended_seconds
