"""Tracks and enforces the time budget of a measurement."""

import math
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from jaxbench.errors import UsageError
from jaxbench.system import clock
from jaxbench.system.alarm import set_repeating_alarm

# A budget expires REPORT_RESERVE_SECONDS early, to leave time for writing the report.
# `enforce_deadline` checks the deadline every POLL_INTERVAL_SECONDS.
REPORT_RESERVE_SECONDS, POLL_INTERVAL_SECONDS = 0.3, 0.1


class BudgetExceededError(Exception):
    """The budget expired while the parent was waiting for a reply.

    `waited_seconds` is the duration of that wait, and `variant_index` is the running variant.
    """

    def __init__(self, waited_seconds: float = 0) -> None:
        self.waited_seconds, self.variant_index = waited_seconds, 0


class Budget:
    """A hard time limit of `seconds`, which starts at construction.

    If `seconds` is None, there is no hard limit, and each policy applies its default time limit.
    """

    def __init__(self, seconds: float | None = None) -> None:
        self._start_time = clock.read_time()
        self.is_explicit, self.is_cancelled = seconds is not None, False
        self._deadline = self._start_time + (seconds or math.inf) - REPORT_RESERVE_SECONDS

    def get_elapsed_seconds(self) -> float:
        return clock.read_time() - self._start_time

    def get_remaining_seconds(self) -> float:
        """Return the time until the hard limit, or infinity if there is no hard limit."""
        return self._deadline - clock.read_time()

    def cancel(self) -> None:
        """Expire the budget, which ends every wait for a worker on any thread."""
        self._deadline, self.is_cancelled = 0, True

    @contextmanager
    def enforce_deadline(self, activity: str) -> Iterator[None]:
        """Raise UsageError, naming `activity`, if the budget expires inside the context.

        Use this for work that does not check the deadline itself. Call it on the main thread,
        because it installs a SIGALRM handler.
        """

        def check_deadline(*_: object) -> None:
            if self.get_remaining_seconds() <= 0:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise UsageError(f"--budget expired while {activity}; increase --budget")

        with set_repeating_alarm(POLL_INTERVAL_SECONDS, POLL_INTERVAL_SECONDS, check_deadline):
            yield
