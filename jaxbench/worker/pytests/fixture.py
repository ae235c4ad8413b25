"""Implements the `benchmark` fixture, whose calls are the iterations of a plain benchmark's loop.

A run is one execution of the test function. A waiter is a function that takes a call's output and
blocks until the call's device work has finished.
"""

import gc
import inspect
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager, nullcontext, suppress
from contextvars import copy_context
from functools import partial
from io import IOBase
from itertools import count
from time import perf_counter_ns
from typing import Any

import jax
import numpy as np

from jaxbench.stats.samples import MIN_ROBUST_SAMPLES, SLOW_CALL_NS
from jaxbench.worker import allocator
from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.guards.monitoring import monitor_activity
from jaxbench.worker.guards.mutation import InputSnapshot
from jaxbench.worker.guards.post_loop_checks import WORK_CHANGE_FACTOR, WORK_CHANGE_MARGIN_NS
from jaxbench.worker.loop import Waiter, select_waiter
from jaxbench.worker.timer import MAX_UNTIMED_NS

# `benchmark(fn)` makes up to MAX_MONITORED_CALLS calls before the timed loop, and one call after
# it. It stops making such calls once a call takes longer than SLOW_CALL_NS. The first call may
# compile, so its threshold is MAX_UNTIMED_NS.
MAX_MONITORED_CALLS = 5
# On a CPU, a program on a smaller array would run immediately, not after the queued programs.
_SYNC_ARRAY_SIZE = 4096


class IterationDispatcher:
    """Distributes the timed loop's iterations over as many runs of the test as they require."""

    def __init__(self, state: Any) -> None:
        self.state, self.run_count, self.is_finished = state, 0, False
        # True if each run must make exactly the calls that the test requests.
        self.uses_exact_count = False
        # True if the current run has made more calls than the test requested.
        self.has_made_extra_calls = False
        # True from the call of `benchmark` until it returns. Stays True if the call raises.
        self.is_inside_fixture = False
        self.waiter: Waiter | None = None
        # True if an iteration has begun, but the timer is paused until the next run makes its call.
        self._has_deferred_iteration = False
        self._deferred_at_ns = 0

    def prepare_retry(self) -> bool:
        """Switch to exact call counts after a failure, and return whether to rerun the test.

        Rerun only if the failed run made more calls than the test requested, and exact call counts
        were not yet in use. Extra calls can cause the failure, because a test may count its calls
        or have a limited number of inputs.
        """
        should_retry = self.has_made_extra_calls and not self.uses_exact_count
        self.has_made_extra_calls = False
        self.uses_exact_count = True
        return should_retry

    def register_loop(self, run_loop: Callable[[Iterable[Any]], None]) -> None:
        """Let the timer call `run_loop` directly, so that all variants can run on one thread."""
        context = copy_context()
        self.state.timer.run_on_caller_thread = lambda iterations: context.run(run_loop, iterations)

    def begin_iteration(self, iterations_per_run: int = 1) -> bool:
        """Resume the deferred iteration or start a new one. Return False if the loop has finished.

        The time between two runs of the test is amortized over `iterations_per_run`.
        """
        if self._has_deferred_iteration:
            self._has_deferred_iteration = False
            self.state.timer.min_elapsed_ns_per_iteration = (
                perf_counter_ns() - self._deferred_at_ns
            ) / iterations_per_run
            self.state.resume_timing()
        else:
            self.is_finished = not self.state
        return not self.is_finished

    def end_run(self) -> None:
        """Pause the timer at the end of a run, by beginning another iteration and deferring it.

        Do nothing if an iteration is already deferred, or if the loop has finished.
        """
        if not self._has_deferred_iteration and not self.is_finished and self.begin_iteration():
            self.defer_iteration()

    def defer_iteration(self) -> None:
        """Pause the timer, and leave the current iteration to the next run of the test."""
        if self.state.timer.is_timing:
            self.state.pause_timing()
        self._has_deferred_iteration, self._deferred_at_ns = True, perf_counter_ns()

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        is_timing = self.state.timer.is_timing
        if is_timing:
            self.state.pause_timing()
        yield
        if is_timing:
            self.state.resume_timing()


class Benchmark:
    """A replacement for pytest-benchmark's fixture object, with the same public members."""

    enabled, disabled, skipped = True, False, False
    times_whole_test = False  # True for a test that has a benchmark mark, and no fixture.

    def __init__(self, dispatcher: IterationDispatcher, node: Any) -> None:
        self._dispatcher, self._is_used, self._monitored_call_ns = dispatcher, False, 1
        callspec = getattr(node, "callspec", None)
        marker = node.get_closest_marker("benchmark") or node.get_closest_marker(
            "codspeed_benchmark"
        )
        options, self._node = marker.kwargs if marker else {}, node
        self._disables_gc = options.get("disable_gc", node.config.option.benchmark_disable_gc)
        self.name, self.fullname = node.name, node.nodeid
        self.group = options.get("group")
        self.params, self.param = callspec and callspec.params, callspec and callspec.id
        self.extra_info: dict[str, Any] = {}
        dispatcher.state.counters = _ExtraInfoCounters(self)

    def __call__(self, function_to_benchmark: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        fn, state = function_to_benchmark, self._begin_run().state
        with _reject_sorting(call := partial(fn, *args, **kwargs)):
            result = self._configure_waiter(call, MAX_MONITORED_CALLS)
        waiter = self._dispatcher.waiter

        def run_loop(iterations: Iterable[Any]) -> None:
            if waiter:
                for _ in iterations:
                    waiter(fn(*args, **kwargs))
            else:
                for _ in iterations:
                    fn(*args, **kwargs)

        self._dispatcher.register_loop(run_loop)
        run_loop(iter(state.__bool__, False))
        self._dispatcher.is_finished = True
        # Call `fn` again if it is fast, so that the test's assertions check a result like those of
        # the timed calls. The result of the first call may differ from later results.
        result = fn(*args, **kwargs) if state.timer.real_ns < SLOW_CALL_NS else result
        self._dispatcher.is_inside_fixture = False
        return result

    def pedantic(
        self,
        target: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        setup: Callable[[], Any] | None = None,
        teardown: Callable[..., Any] | None = None,
        rounds: int = 1,
        warmup_rounds: int = 0,
        iterations: int = 1,
    ) -> Any:
        """Time `target` like pytest-benchmark's `pedantic`, and return the last call's result.

        One run of the test normally makes as many calls as the timer needs. If `target` cannot be
        called more often than `rounds`, `warmup_rounds` and `iterations` specify, the test is rerun
        instead, and each run makes exactly the specified calls.
        """
        if min(rounds, iterations, warmup_rounds + 1) < 1 or (setup and iterations > 1):
            raise ValueError(
                "pedantic requires rounds >= 1, warmup_rounds >= 0 and iterations >= 1 (exactly 1 "
                f"with setup); got rounds={rounds}, warmup_rounds={warmup_rounds}, "
                f"iterations={iterations}"
            )
        dispatcher = self._begin_run()
        # pytest-benchmark makes one additional call if `iterations` is greater than 1.
        requested_count = (warmup_rounds + rounds) * iterations + (iterations > 1)
        # If the test requests a single call, `target` may work only once.
        dispatcher.uses_exact_count |= requested_count == 1 and not setup

        def call_target(
            invoke: Callable[..., Any] = lambda fn: fn(), ends_round: bool = True
        ) -> Any:
            """Call `target` once through `invoke`, wait for its work, and return its result.

            `setup` runs before the call, and `teardown` after it if `ends_round` is true. Neither
            is timed.
            """
            call_args, call_kwargs = args, kwargs or {}
            if setup:
                with dispatcher.pause_timer():
                    call_args, call_kwargs = jax.block_until_ready(setup()) or (
                        call_args,
                        call_kwargs,
                    )
            result = invoke(lambda: target(*call_args, **call_kwargs))
            if dispatcher.waiter:
                dispatcher.waiter(result)
            if teardown and ends_round:
                with dispatcher.pause_timer():
                    teardown(*call_args, **call_kwargs)
            return result

        def run_loop(timer_iterations: Iterable[Any]) -> None:
            for call_number, _ in enumerate(timer_iterations, 1):
                call_target(ends_round=call_number % iterations == 0)

        if not dispatcher.uses_exact_count and not setup:
            # A teardown may restore the input, and must follow every call.
            with (
                nullcontext()
                if teardown
                else _reject_sorting(partial(target, *args, **kwargs or {}))
            ):
                result = call_target(lambda fn: self._configure_waiter(fn, 1), iterations == 1)
            dispatcher.has_made_extra_calls = True
            if not _can_make_extra_calls(
                lambda call_number: call_target(ends_round=call_number % iterations == 0),
                requested_count,
            ):
                # This failure makes the plugin rerun the test with exact call counts.
                raise Misdeclared(
                    f"pedantic's target must be called exactly {requested_count} times per run"
                )
        if not dispatcher.uses_exact_count:
            dispatcher.register_loop(run_loop)
        for call_index in range(requested_count) if dispatcher.uses_exact_count else count():
            dispatcher.has_made_extra_calls = call_index >= requested_count
            ends_round = (call_index + 1) % iterations == 0 or call_index + 1 == requested_count
            # The first call of a run is untimed, unless it is the only call of a rerun. Calls after
            # the end of the timed loop are also untimed.
            if not call_index and dispatcher.run_count == 1:
                result = call_target(lambda fn: self._configure_waiter(fn, 1), ends_round)
            elif (not call_index and requested_count > 1) or not dispatcher.begin_iteration(
                max(1, requested_count - 1)
            ):
                if dispatcher.is_finished and not dispatcher.uses_exact_count and call_index:
                    dispatcher.has_made_extra_calls = True
                    break
                result = call_target(ends_round=ends_round)
            else:
                try:
                    result = call_target(ends_round=ends_round)
                except Exception:
                    dispatcher.defer_iteration()
                    raise
        if dispatcher.uses_exact_count:
            dispatcher.end_run()
        dispatcher.is_inside_fixture = False
        return result

    @property
    def stats(self) -> "_Metadata | None":
        timer = self._dispatcher.state.timer
        call_ns = timer.real_ns if timer.total_iterations else self._monitored_call_ns
        stats = _Stats(call_ns / 1e9, max(1, timer.total_iterations))
        return _Metadata(self, stats) if self._is_used else None

    def weave(self, *args: Any, **kwargs: Any) -> None:
        raise Misdeclared("benchmark.weave is not supported; pass the function to benchmark")

    patch = weave

    def _begin_run(self) -> IterationDispatcher:
        if self._is_used:
            raise Misdeclared(
                "a test can use the benchmark fixture only once; split the test in two"
            )
        self._is_used = self._dispatcher.is_inside_fixture = True
        self._dispatcher.run_count += 1
        if self._disables_gc and gc.isenabled():
            gc.disable()
            self._node.addfinalizer(gc.enable)
        return self._dispatcher

    def _configure_waiter(self, call: Callable[[], Any], max_call_count: int) -> Any:
        """Set the dispatcher's waiter, so that it waits for all device work that `call` starts.

        Make up to `max_call_count` monitored calls, and return the last call's result. If work is
        still running once a result is ready, the waiter waits for the whole device instead of the
        result.
        """
        for call_index in range(max_call_count):
            start_ns = perf_counter_ns()
            with monitor_activity() as activity:
                _require_eager_result(result := call())
                if waiter := select_waiter(result):
                    waiter(result)
                pending_arrays = activity.list_pending_outputs()
                self._monitored_call_ns = perf_counter_ns() - start_ns
            # Repeat a fast call, because a short unawaited program may have finished by chance.
            is_slow = self._monitored_call_ns > (SLOW_CALL_NS if call_index else MAX_UNTIMED_NS)
            if pending_arrays or is_slow or len(activity.programs) <= bool(waiter):
                break
        devices = {device for array in pending_arrays for device in array.devices()}
        # A whole test returns nothing to wait for, and its work may have finished by chance.
        if self.times_whole_test and activity.programs:
            devices = devices or {jax.local_devices()[0]}
        self._dispatcher.waiter = _make_device_waiter(devices) if devices else waiter
        jax.block_until_ready(pending_arrays)
        return result


def _require_eager_result(result: Any) -> None:
    """Raise Misdeclared if `result` holds an object that does its work only when it is consumed."""
    lazy_types = Iterator, AsyncIterator, Coroutine
    for leaf in jax.tree.leaves(result, is_leaf=lambda node: isinstance(node, lazy_types)):
        if isinstance(leaf, lazy_types) and not isinstance(leaf, IOBase):
            if isinstance(leaf, Coroutine):
                leaf.close()  # Prevents the warning that it was never awaited.
            raise Misdeclared(
                f"the function returns a lazy {type(leaf).__name__} object, whose work would not "
                "be timed; consume it in the function, as in benchmark(lambda: list(fn(x)))"
            )


@contextmanager
def _reject_sorting(call: partial[Any]) -> Iterator[None]:
    """Raise Misdeclared if the calls in this context sort an array or a list of `call` in place."""
    snapshot = InputSnapshot(call, {}, is_traced=False)
    inputs = [*call.args, *call.keywords.values(), getattr(call.func, "__self__", None)]
    with suppress(TypeError, ValueError):  # `call.func` is not a Python function.
        variables = inspect.getclosurevars(call.func)
        inputs += [*variables.nonlocals.values(), *variables.globals.values()]
    lists = [(value, value.copy()) for value in inputs if type(value) is list]
    yield
    thresholds = allocator.read_thresholds()
    if snapshot.find_sorted_input(call) or any(_is_sorted_by(call, *pair) for pair in lists):
        raise Misdeclared(
            "the call sorts its input in place, so later calls get sorted input; sort a copy, or "
            "pass benchmark.pedantic a setup that returns a fresh input"
        )
    del snapshot, lists
    allocator.restore_thresholds(thresholds)  # Freeing the copies must not speed up the call.


def _is_sorted_by(call: Callable[[], Any], items: list[Any], original_items: list[Any]) -> bool:
    """Return whether `items` has been reordered, in a way that repeating `call` does not change."""
    ids, original_ids = list(map(id, items)), list(map(id, original_items))
    if ids == original_ids or sorted(ids) != sorted(original_ids):
        return False
    call()
    return ids == list(map(id, items))


def _can_make_extra_calls(call: Callable[[int], Any], requested_count: int) -> bool:
    """Return whether calls beyond `requested_count` are not much faster than the requested calls.

    Much faster calls indicate that the function has no work left to do. `call` takes the 1-based
    call number, and call 1 has already been made. Also return False if the requested calls would
    take longer than `MAX_UNTIMED_NS`.
    """
    call_times_ns: list[int] = []
    for call_number in range(2, requested_count + MIN_ROBUST_SAMPLES + 1):
        start_ns = perf_counter_ns()
        call(call_number)
        call_times_ns.append(perf_counter_ns() - start_ns)
        if min(call_times_ns) * requested_count > MAX_UNTIMED_NS and len(call_times_ns) > 1:
            return False
    requested_call_ns = min(call_times_ns[:-MIN_ROBUST_SAMPLES])
    extra_call_ns = min(call_times_ns[-MIN_ROBUST_SAMPLES:])
    return requested_call_ns < WORK_CHANGE_FACTOR * extra_call_ns + WORK_CHANGE_MARGIN_NS


def _make_device_waiter(devices: set[Any]) -> Waiter:
    """Return a waiter for all queued work on `devices`, including work with inaccessible outputs.

    A device runs programs in order, so the waiter queues a small program and waits for its result.
    """
    sync_arrays = [
        jax.device_put(np.ones(_SYNC_ARRAY_SIZE, np.float32), device) for device in devices
    ]
    negate = jax.jit(jax.lax.neg)

    def wait_for_devices(output: Any) -> None:
        for array in sync_arrays:
            negate(array).block_until_ready()

    wait_for_devices(None)
    return wait_for_devices


class _ExtraInfoCounters(Mapping[str, float]):
    """A live view of the numbers in `extra_info`, which a test may change after its calls."""

    def __init__(self, benchmark: Benchmark) -> None:
        self._benchmark = benchmark

    def __iter__(self) -> Iterator[str]:
        return (
            key for key, value in self._benchmark.extra_info.items() if type(value) in (int, float)
        )

    def __getitem__(self, key: str) -> float:
        return self._benchmark.extra_info[key]

    def __len__(self) -> int:
        return len(list(iter(self)))


class _Stats(dict[str, Any]):
    """The value of `benchmark.stats.stats`. All statistics derive from the latest sample."""

    def __init__(self, mean_seconds: float, call_count: int) -> None:
        time_names = ("min", "max", "mean", "median", "q1", "q3", "ld15iqr", "hd15iqr")
        super().__init__(dict.fromkeys(time_names, mean_seconds))
        self.update(stddev=0, iqr=0, iqr_outliers=0, stddev_outliers=0, outliers="0;0")
        self.update(rounds=call_count, total=mean_seconds * call_count)
        self.update(ops=1 / mean_seconds if mean_seconds else 0)
        vars(self).update(self, data=[mean_seconds], sorted_data=[mean_seconds])

    def as_dict(self) -> dict[str, Any]:
        return dict(self)


class _Metadata(dict[str, Any]):
    """The value of `benchmark.stats`, whose items are also its attributes."""

    def __init__(self, benchmark: Benchmark, stats: _Stats) -> None:
        names = ("group", "name", "fullname", "params", "param", "extra_info")
        self._fields: dict[str, Any] = {name: getattr(benchmark, name) for name in names} | {
            "options": {}
        }
        super().__init__(vars(stats) | self._fields, stats=stats, iterations=1, has_error=False)
        vars(self).update(self)

    def as_dict(
        self,
        include_data: bool = True,
        flat: bool = False,
        stats: bool = True,
        cprofile: Any = None,
    ) -> dict[str, Any]:
        values = (
            self["stats"] | {"iterations": 1} | ({"data": self["data"]} if include_data else {})
        )
        return self._fields | ({} if not stats else values if flat else {"stats": values})
