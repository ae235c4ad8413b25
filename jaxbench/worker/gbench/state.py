"""Replaces google_benchmark's `State`, so that a `Timer` controls a benchmark's loop.

The loop is inside the benchmark function, so the function and the code that requests iterations
run on different threads.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from itertools import chain, repeat
from queue import SimpleQueue
from time import perf_counter_ns
from typing import Any, TypeVar

from jaxbench.worker.failure import Misdeclared, ReportedError, exit_if_forked_child
from jaxbench.worker.gbench.registry import PlainFamily
from jaxbench.worker.timer import MAX_UNTIMED_NS, Iterations, Timer

T = TypeVar("T")


class State:
    """The interface that google_benchmark's `State` offers to a benchmark function."""

    thread_index, threads, error_occurred = 0, 1, False

    def __init__(self, name: str, args: Sequence[int], timer: Timer) -> None:
        self.name, self._args, self.timer = name, args, timer
        self.items_processed = self.bytes_processed = self.complexity_n = 0
        self.counters: dict[str, Any] = {}
        self.label = ""
        self.get_iteration_count = lambda: timer.total_iterations
        self.pause_timing, self.resume_timing = timer.pause_timing, timer.resume_timing
        self.set_iteration_time = timer.set_iteration_time

    @property
    def iterations(self) -> int:
        return self.get_iteration_count()

    @property
    def keep_running(self) -> bool:
        return bool(self)

    def range(self, pos: int = 0) -> int:
        return self._args[pos]

    def set_label(self, label: str) -> None:
        self.label = label

    def skip_with_error(self, message: str) -> None:
        raise ReportedError(message)


class PlainLoop:
    """One run of the benchmark function of `family`, whose iterations are requested via `timer`.

    `max_iterations` is the fixed iteration count of the benchmark, if any. The function may have
    inputs for only that many iterations. Whenever it reaches that count and more iterations are
    requested, the timer is paused and the function is called again.
    """

    state: State  # of the latest call of the function

    def __init__(
        self, family: PlainFamily, args: Sequence[int], max_iterations: int | None, timer: Timer
    ) -> None:
        self._family, self._args, self._timer = family, args, timer
        self._requests: SimpleQueue[Iterations | None] = SimpleQueue()
        self._replies: SimpleQueue[BaseException | None] = SimpleQueue()
        self._failure: BaseException | None = None
        self._iterations = chain.from_iterable(self._iter_requests())
        self._limiter = (
            _IterationLimiter(self._iterations, max_iterations, timer) if max_iterations else None
        )
        timer.run_iterations = self._run_iterations

    def run_callback(self, callback: Callable[[Timer], T]) -> T:
        """Run `callback(timer)` on a second thread while the loop is open, and return its result.

        The function runs on the calling thread, because it may rely on that thread's JAX contexts.
        """

        def run_in_open_loop() -> T:
            with self._wait_for_setup():
                return callback(self._timer)

        with ThreadPoolExecutor(1, "jaxbench") as pool:
            future = pool.submit(copy_context().run, run_in_open_loop)
            self._run_function()
        result = future.result()
        self._raise_late_failure()
        return result

    @contextmanager
    def open_on_thread(self) -> Iterator[None]:
        """Run the function on a new thread, and keep its loop open until the context exits."""
        thread = threading.Thread(
            target=copy_context().run, args=[self._run_function], name="jaxbench", daemon=True
        )
        thread.start()
        with self._wait_for_setup():
            yield
        thread.join()
        self._raise_late_failure()

    @contextmanager
    def _wait_for_setup(self) -> Iterator[None]:
        """Wait until the function has reached its loop. End the loop when the context exits."""
        try:
            self._run_iterations(())
            yield
        finally:
            self._requests.put(None)

    def _run_iterations(self, iterations: Iterations) -> None:
        self._requests.put(iterations)
        if error := self._replies.get():
            raise error

    def _iter_requests(self) -> Iterator[Iterations]:
        while (iterations := self._requests.get()) is not None:
            yield iterations
            self._replies.put(None)
        yield repeat(False)

    def _create_state(self) -> State:
        # A new subclass can use the iterator's `__next__` as `__bool__`, so that `while state` runs
        # no Python code during a sample.
        limiter = self._limiter
        next_iteration = (limiter.begin_invocation() if limiter else self._iterations).__next__
        state_type = type("State", (State,), {"__bool__": next_iteration})
        self.state = state_type(self._family.name, self._args, self._timer)
        if limiter:
            self.state.get_iteration_count = lambda: limiter.iteration_count
        return self.state

    def _run_function(self) -> None:
        try:
            self._family.fn(self._create_state())
            while self._limiter and self._limiter.is_between_invocations:
                self._family.fn(self._create_state())
        except BaseException as error:
            self._failure = error
        exit_if_forked_child(self._failure)
        early_return_error = Misdeclared(
            "the benchmark returned before its `while state:` loop ended; run the loop until "
            "`state` is false"
        )
        self._replies.put(self._failure or early_return_error)

    def _raise_late_failure(self) -> None:
        """Raise the function's exception if it occurred after the loop, where no request saw it."""
        if self._failure and not self._replies.empty():
            raise self._failure


class _IterationLimiter:
    """Splits iterations over several invocations of a benchmark with a fixed iteration count."""

    def __init__(self, iterations: Iterator[bool], max_iterations: int, timer: Timer) -> None:
        self._iterations, self._max_iterations, self._timer = iterations, max_iterations, timer
        self.iteration_count, self.is_between_invocations = 0, False

    def begin_invocation(self) -> Iterator[bool]:
        """Return the values of `bool(state)` for the next invocation of the benchmark function."""
        is_resumed = self.is_between_invocations
        self.is_between_invocations = False
        self.iteration_count = 0
        return self._generate_iterations(is_resumed, perf_counter_ns())

    def _generate_iterations(self, is_resumed: bool, invoked_at_ns: int) -> Iterator[bool]:
        """Yield True for each iteration of one invocation, and then False indefinitely.

        `is_resumed` means that the previous invocation ended with the timer paused and with one
        requested iteration still to run.
        """
        iterations, timer, max_iterations = self._iterations, self._timer, self._max_iterations
        timer.min_elapsed_ns_per_iteration = (perf_counter_ns() - invoked_at_ns) / max_iterations
        if is_resumed:
            timer.resume_timing()
        is_requested = is_resumed or next(iterations)
        while is_requested and self.iteration_count < max_iterations:
            self.iteration_count += 1
            yield True
            is_requested = next(iterations)
        if is_requested:
            timer.pause_timing()
            self.is_between_invocations = True
        elif (max_iterations - self.iteration_count) * timer.real_ns < MAX_UNTIMED_NS:
            # Code after the loop may assume that the fixed iteration count was reached.
            yield from repeat(True, max_iterations - self.iteration_count)
            self.iteration_count = max_iterations
        yield from repeat(False)


def copy_to_library_state(state: State, library_state: Any) -> None:
    """Copy the counters, totals and label that the benchmark set on `state` to `library_state`."""
    for name, value in state.counters.items():
        library_state.counters[name] = value
    for name in ("items_processed", "bytes_processed", "complexity_n"):
        if getattr(state, name):
            setattr(library_state, name, getattr(state, name))
    library_state.set_label(state.label)


def split_counters(state: State) -> tuple[dict[str, float], dict[str, float], dict[str, float]]:
    """Split the counters of `state` into rates, inverted rates and other counters.

    A rate is reported as work per second, and an inverted rate as seconds per unit of work. For
    both, the returned dict holds the amount of work in one call. The third dict holds the values of
    the other counters, as they are reported. Non-finite counters, and inverted counters whose value
    is 0, are omitted.
    """
    totals = {"items_per_second": state.items_processed, "bytes_per_second": state.bytes_processed}
    work = {name: total / state.iterations for name, total in totals.items() if total}
    inverted_work: dict[str, float] = {}
    counter_values: dict[str, float] = {}
    for name, raw_value in state.counters.items():
        if type(raw_value).__name__ != "Counter":
            counter_values |= {name: float(raw_value)} if math.isfinite(raw_value) else {}
            continue
        # Import lazily, because a pytest suite's interpreter may lack google_benchmark.
        from google_benchmark import Counter

        counter, value = raw_value, raw_value.value
        if counter.flags & Counter.kIsIterationInvariant:
            value *= state.iterations
        if counter.flags & Counter.kAvgIterations:
            value /= state.iterations
        is_inverted = counter.flags & Counter.kInvert
        if not math.isfinite(value) or (is_inverted and not value):
            continue
        if counter.flags & Counter.kIsRate:
            (inverted_work if is_inverted else work)[name] = value / state.iterations
        else:
            counter_values[name] = 1 / value if is_inverted else value
    return work, inverted_work, counter_values
