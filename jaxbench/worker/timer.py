"""Times the iterations of an open loop, which belongs to a `Case` or to a plain benchmark."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import chain, repeat
from time import perf_counter_ns, process_time_ns
from typing import Any

from jaxbench.results.rows import MAX_CALL_TIME_COUNT
from jaxbench.stats.samples import MIN_TRIAL_SECONDS

# The time limit of calls that a benchmark needs for its own purposes, outside the timed loop.
MAX_UNTIMED_NS = 5e8
# For calls of at least MIN_IN_LOOP_CALL_NS, reading the clock around each call adds under 1%.
MIN_IN_LOOP_CALL_NS = 1e5

ContextFactory = Callable[[], AbstractContextManager[Any]]
Iterations = Iterable[bool]  # A loop makes one call for each item.


class Timer:
    """A timer for the calls that `run_iterations` makes.

    The owner of the loop must assign `run_iterations`. With `uses_manual_time`, a sample's time is
    the sum of the values passed to `set_iteration_time`. If `library_state`, google_benchmark's own
    `State`, is set, pauses and manual times are also forwarded to it.
    """

    run_iterations: Callable[[Iterations], None]
    # An alternative to `run_iterations` that makes the calls on the caller's thread.
    run_on_caller_thread: Callable[[Iterations], None] | None = None

    def __init__(self, uses_manual_time: bool = False, library_state: Any = None) -> None:
        self.uses_manual_time, self._library_state = uses_manual_time, library_state
        self.is_timing = self.pauses_every_call = False
        self.pause_contexts: list[ContextFactory] = []  # Entered for the duration of each pause.
        self.total_iterations, self.total_elapsed_ns = 0, 0.0
        # Times per iteration in the latest sample. Only the elapsed time includes pauses.
        self.real_ns = self.cpu_ns = self.elapsed_ns_per_iteration = 1.0
        # A lower bound for `elapsed_ns_per_iteration`. If a benchmark repeats its setup after a
        # fixed number of iterations, this is the setup time divided by that number. The bound is
        # needed because not every sample includes a setup.
        self.min_elapsed_ns_per_iteration = 1.0
        self.total_paused_cpu_ns = 0.0
        self._pause_stack = ExitStack()
        self._paused_ns = self._paused_cpu_ns = self._manual_ns = 0.0

    def take_sample(self, iteration_count: int) -> float:
        """Time `iteration_count` iterations together, and return the nanoseconds per iteration."""
        self.run_iterations(chain.from_iterable(self._time_iterations(iteration_count)))
        return self.real_ns

    def time_each_call(
        self,
        iterations: Iterable[Any],
        call_context: ContextFactory = nullcontext,
        reads_cpu_time: bool = False,
    ) -> list[float]:
        """Make one call per item of `iterations`, and return each call's time in nanoseconds.

        Each call runs inside `call_context()`. `cpu_ns` is updated only with `reads_cpu_time`.
        """
        call_times_ns = []

        def iter_samples() -> Iterator[Iterations]:
            for _ in iterations:
                with call_context():
                    yield from self._time_iterations(1, reads_cpu_time)
                call_times_ns.append(self.real_ns)

        self.run_iterations(chain.from_iterable(iter_samples()))
        return call_times_ns

    def time_fast_calls(self) -> list[float]:
        """Return the times of up to MAX_CALL_TIME_COUNT individual calls, from a separate loop.

        Return an empty list if the calls are slow enough to be timed individually inside samples.
        """
        if self.elapsed_ns_per_iteration >= MIN_IN_LOOP_CALL_NS:
            return []
        call_count = int(MIN_TRIAL_SECONDS * 1e9 / self.elapsed_ns_per_iteration)
        return self.time_each_call(range(min(call_count, MAX_CALL_TIME_COUNT)))

    def _time_iterations(
        self, iteration_count: int, reads_cpu_time: bool = True
    ) -> Iterator[Iterations]:
        """Yield one iterable of `iteration_count` items, and time the loop that consumes it.

        The clock is read when the loop requests the first item and after the last item, so only the
        loop itself is timed.
        """
        self._paused_ns = self._paused_cpu_ns = self._manual_ns = 0
        iterations = repeat(True, iteration_count)
        iterations_with_pauses = map(self._pause_before_iteration, iterations)
        self.is_timing = True
        cpu_start_ns = process_time_ns() if reads_cpu_time else 0
        start_ns = perf_counter_ns()
        yield iterations_with_pauses if self.pauses_every_call else iterations
        elapsed_ns = perf_counter_ns() - start_ns
        if reads_cpu_time:
            self.cpu_ns = (process_time_ns() - cpu_start_ns - self._paused_cpu_ns) / iteration_count
        self.is_timing = False
        self.total_iterations += iteration_count
        self.total_paused_cpu_ns += self._paused_cpu_ns
        self.elapsed_ns_per_iteration = max(
            self.min_elapsed_ns_per_iteration, elapsed_ns / iteration_count
        )
        self.total_elapsed_ns += self.elapsed_ns_per_iteration * iteration_count
        measured_ns = self._manual_ns if self.uses_manual_time else elapsed_ns - self._paused_ns
        self.real_ns = measured_ns / iteration_count

    def _pause_before_iteration(self, iteration: bool) -> bool:
        """Pause and resume the timer to run `pause_contexts`, and return `iteration` unchanged."""
        self.pause_timing()
        self.resume_timing()
        return iteration

    def pause_timing(self) -> None:
        self._paused_ns -= perf_counter_ns()
        if self._library_state is not None:
            self._library_state.pause_timing()
        self._paused_cpu_ns -= process_time_ns()
        self.is_timing = False
        for make_context in self.pause_contexts:
            self._pause_stack.enter_context(make_context())

    def resume_timing(self) -> None:
        self._pause_stack.close()
        self.is_timing = True
        self._paused_cpu_ns += process_time_ns()
        if self._library_state is not None:
            self._library_state.resume_timing()
        self._paused_ns += perf_counter_ns()

    def set_iteration_time(self, seconds: float) -> None:
        self._manual_ns += seconds * 1e9
        if self._library_state is not None:
            self._library_state.set_iteration_time(seconds)
