"""Interrupts the main thread periodically, for work that does not check a deadline itself."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def set_repeating_alarm(
    delay_seconds: float, interval_seconds: float, handler: Callable[..., None]
) -> Iterator[None]:
    """Call the SIGALRM `handler` after `delay_seconds`, and then once per `interval_seconds`."""
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, delay_seconds, interval_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
