"""Measures this process's CPU time, and how long its threads waited for a core (Linux only)."""

import os
import resource
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple


class CoreUsage(NamedTuple):
    """The process's use of the CPU during an interval."""

    wall_ns: int
    cpu_ns: int  # the CPU time of all threads
    # The time that threads waited in the run queue, limited to the time during which the available
    # cores were not running this process. The limit excludes waiting for the process's own threads.
    starved_ns: int


def get_page_fault_count() -> int:
    """Return the number of minor page faults that this process has had."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class CoreMeter(ExitStack):
    """A context manager that measures CoreUsage, and closes its `schedstat` files on exit.

    The run-queue wait time covers only the threads that exist at construction.
    """

    def __init__(self) -> None:
        super().__init__()
        self._threads: list[tuple[int, int]] = []  # (`schedstat` descriptor, CPU clock ID)
        self._core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
        for file in Path("/proc/self/task").glob("*/schedstat"):
            with suppress(OSError):
                self.callback(os.close, descriptor := os.open(file, os.O_RDONLY))
                # Linux derives a thread's CPU clock ID from its thread ID with this formula.
                # Reading that clock adds a running thread's latest CPU time to the process's CPU
                # clock.
                self._threads.append((descriptor, ~int(file.parent.name) << 3 | 6))
        self._last_reading = self._read_clocks()

    def restart(self) -> CoreUsage:
        """Return the usage since construction or the last restart, and start a new interval."""
        previous_reading, self._last_reading = self._last_reading, self._read_clocks()
        wall_ns, cpu_ns, waited_ns = (
            max(0, current - previous)
            for previous, current in zip(previous_reading, self._last_reading, strict=True)
        )
        return CoreUsage(
            wall_ns or 1, cpu_ns, max(0, min(waited_ns, self._core_count * wall_ns - cpu_ns))
        )

    def _read_clocks(self) -> tuple[int, int, int]:
        """Return the cumulative wall time, CPU time and run-queue wait time, in nanoseconds."""
        waited_ns = 0
        for descriptor, clock_id in self._threads:
            with suppress(OSError):  # the thread has exited
                time.clock_gettime_ns(clock_id)
                waited_ns += int(os.pread(descriptor, 99, 0).split()[1])
        return time.perf_counter_ns(), time.process_time_ns(), waited_ns
