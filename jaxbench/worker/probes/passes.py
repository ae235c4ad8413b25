"""Runs the probes, which measure metrics other than wall time, such as device time and memory.

A probe makes its own series of calls, called a pass, so that it cannot affect the wall time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxbench.protocol import Open, ProbeConfig
from jaxbench.stats.roofline import compute_roofline
from jaxbench.stats.samples import (
    DEFAULT_TRIAL_SECONDS,
    MIN_ROBUST_SAMPLES,
    SAMPLE_NS,
    estimate_value,
)
from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.gbench.registry import PlainFamily
from jaxbench.worker.gbench.state import PlainLoop, copy_to_library_state, split_counters
from jaxbench.worker.guards.arrays import is_float, list_arrays
from jaxbench.worker.guards.monitoring import Activity
from jaxbench.worker.guards.tolerance import get_dtype_tolerance
from jaxbench.worker.prepared_case import PreparedCase
from jaxbench.worker.probes import cold, gpu_health, memory
from jaxbench.worker.probes.ceilings import CeilingStore
from jaxbench.worker.probes.loops import sample_probe_loop
from jaxbench.worker.probes.trace import Trace
from jaxbench.worker.probes.tracing import trace_calls
from jaxbench.worker.timer import Timer
from jaxbench.worker.warm_up import warm_up_case

T = TypeVar("T")
Counters = dict[str, float]

MAX_TRACED_CALLS = 200
# On a CPU, if the traced device time exceeds MAX_TRACING_SLOWDOWN times the wall time, up to
# MAX_SINGLE_CALL_TRACES calls are traced individually.
MAX_TRACING_SLOWDOWN, MAX_SINGLE_CALL_TRACES = 1.3, 7
# A case gets a note if it achieves more than this multiple of a ceiling. The limit exceeds 1,
# because a kernel that only reads can exceed the bandwidth of a copy.
MAX_CEILING_FRACTION = 1.5
_BOUND_NOTES = {
    "dispatch": "dispatch-bound: most of the time is spent outside the kernel",
    "memory": "memory-bound: bandwidth is the nearer ceiling",
    "compute": "compute-bound: FLOP/s is the nearer ceiling",
}


def is_tracing_cheap() -> bool:
    return jax.default_backend() == "cpu"


class Probes:
    """Opens a case's timed loop, and takes the measurements that `config` requests.

    `worker_count` is the number of jaxbench processes on each GPU.
    """

    def __init__(self, config: ProbeConfig, worker_count: int) -> None:
        self._config, self.metric, self.is_cold = config, config.metric, config.cold
        self._worker_count = worker_count
        # On a GPU, samples are not traced. Each profiler session initializes and finalizes CUPTI,
        # which is reported to crash during initialization and finalization.
        self.traces_samples = config.metric == "device_ns" and is_tracing_cheap()

    @property
    def is_metric_sampled(self) -> bool:
        """Whether `metric` is measured with each sample, instead of once when the loop closes."""
        return self.metric in ("real_time", "cpu_time", "backward_ns") or self.traces_samples

    @cached_property
    def _ceiling_store(self) -> CeilingStore:
        return CeilingStore(self._config.ceilings_directory, self._config.min_ceiling_timestamp)

    def run_in_loop(
        self, prepared: PreparedCase, callback: Callable[[Timer], T], library_state: Any = None
    ) -> T:
        """Open the case's loop, and return the result of calling `callback` with the loop's timer.

        `library_state` is google_benchmark's own `State`, if that library is timing the case. This
        method releases `prepared.first_result`. For a plain benchmark, it also stores the
        benchmark's counters in `prepared`.
        """
        timer, plain_loop = self._create_loop(prepared, library_state)
        if not plain_loop:
            return callback(timer)
        result = plain_loop.run_callback(callback)
        _store_counters(prepared, plain_loop)
        if library_state is not None:
            copy_to_library_state(plain_loop.state, library_state)
        return result

    @contextmanager
    def open_persistent_loop(self, prepared: PreparedCase) -> Iterator[Timer]:
        """Like `run_in_loop`, but yield the timer. A plain benchmark runs on its own thread."""
        timer, plain_loop = self._create_loop(prepared)
        if not plain_loop:
            yield timer
            return
        with plain_loop.open_on_thread():
            yield timer
        _store_counters(prepared, plain_loop)

    def _create_loop(
        self, prepared: PreparedCase, library_state: Any = None
    ) -> tuple[Timer, PlainLoop | None]:
        entry, prepared.first_result = prepared.entry, None
        timer = self._create_timer(bool(entry.get_option("use_manual_time")), library_state)
        if prepared.loop:
            timer.run_iterations = partial(prepared.loop.run_iterations, timer)
            return timer, None
        assert isinstance(entry.family, PlainFamily)
        # google_benchmark's own loop never exceeds a benchmark's fixed iteration count, so the
        # limit is needed only without `library_state`.
        max_iterations = entry.get_option("iterations") if library_state is None else None
        return timer, PlainLoop(entry.family, entry.args, max_iterations, timer)

    def _create_timer(self, uses_manual_time: bool = False, library_state: Any = None) -> Timer:
        timer = Timer(uses_manual_time, library_state)
        if self.is_cold:
            timer.pauses_every_call = True
            timer.pause_contexts.append(cold.flush_on_exit)
        return timer

    def start_health_monitor(self, prepared: PreparedCase) -> Callable[[int], Counters]:
        """Start monitoring the GPUs, and return a function that finishes the monitoring.

        That function takes `Close.idle_process_count`, returns the health counters, and adds any
        notes to the case.
        """
        loop = prepared.loop
        monitor = gpu_health.start_gpu_monitor(loop and loop.rows[0], self._worker_count)

        def finish_monitoring(idle_process_count: int) -> Counters:
            counters, notes = monitor.finish(idle_process_count) if monitor else ({}, [])
            for note in notes:
                prepared.metadata.add_note(note)
            return counters

        return finish_monitoring

    def measure_counters(self, prepared: PreparedCase, wall_ns: float) -> Counters:
        """Return the counters of the requested probes, and add any notes to the case."""
        config, counters = self._config, {}

        def run_passes(timer: Timer) -> None:
            activity = warm_up_case(prepared, timer, Open())
            if config.device_time:
                call_count = choose_pass_call_count(timer)
                counters.update(
                    _measure_device_time(prepared, timer, call_count, activity, wall_ns)
                )
            if (
                config.memory
                and (peak_bytes := memory.measure_peak_bytes(timer, activity.programs)) is not None
            ):
                counters["peak_bytes"] = peak_bytes

        if config.device_time or config.memory or config.roofline:
            self.run_in_loop(prepared, run_passes)
        counters |= self.measure_backward_time(prepared)
        if config.roofline:
            ceiling_fractions, bound = self.compute_roofline(
                prepared, wall_ns, counters.get("device_ns")
            )
            counters |= ceiling_fractions
            if bound:
                prepared.metadata.add_note(_BOUND_NOTES[bound])
        return counters

    def measure_sample_metric(
        self, prepared: PreparedCase, timer: Timer, activity: Activity
    ) -> Counters:
        """Measure `metric` if it needs a short pass after each sample. Otherwise return {}."""
        if self.traces_samples:
            call_count = choose_pass_call_count(timer, SAMPLE_NS / 1e9, min_calls=1)
            return _measure_device_time(prepared, timer, call_count, activity, timer.real_ns)
        if self.metric == "backward_ns":
            return self.measure_backward_time(prepared, SAMPLE_NS / 1e9)
        return {}

    def measure_backward_time(
        self, prepared: PreparedCase, seconds: float = DEFAULT_TRIAL_SECONDS
    ) -> Counters:
        """Time the backward pass for about `seconds`, and return the "backward_ns" counter.

        Return {} if the case has no backward pass.
        """
        if prepared.gradient_loop is None:
            return {}
        samples = sample_probe_loop(prepared.gradient_loop, self._create_timer(), seconds)
        return {"backward_ns": estimate_value(samples)}

    def compute_roofline(
        self, prepared: PreparedCase, wall_ns: float, device_ns: float | None
    ) -> tuple[Counters, str | None]:
        """Return the fraction of each ceiling that the case achieves, and its bottleneck.

        The bottleneck is a key of _BOUND_NOTES. Return ({}, None) if the case declares neither
        bytes nor FLOPs.
        """
        metadata = prepared.metadata
        byte_count = metadata.work.get("bytes_per_second")
        flops = metadata.work.get("flops_per_second")
        if not byte_count and not flops:
            return {}, None
        dtype = _select_matmul_dtype(prepared) if flops else None
        ceilings = self._ceiling_store.get_ceilings(dtype, metadata.matmul_precision)
        ceiling_fractions, bound = compute_roofline(
            ceilings, byte_count, flops, wall_ns, device_ns, self.is_cold
        )
        if max(ceiling_fractions.values()) > MAX_CEILING_FRACTION:
            metadata.add_note("past a ceiling: check the declared work, or --remeasure-ceilings")
        return ceiling_fractions, bound


def _store_counters(prepared: PreparedCase, plain_loop: PlainLoop) -> None:
    counters = split_counters(plain_loop.state)
    prepared.metadata.work, prepared.inverted_work, prepared.counters = counters


def choose_pass_call_count(
    timer: Timer, seconds: float = DEFAULT_TRIAL_SECONDS, min_calls: int = MIN_ROBUST_SAMPLES
) -> int:
    """Return the number of calls that take about `seconds`.

    The result is clamped between `min_calls` and MAX_TRACED_CALLS.
    """
    return min(
        MAX_TRACED_CALLS, max(min_calls, round(seconds * 1e9 / timer.elapsed_ns_per_iteration))
    )


def _measure_device_time(
    prepared: PreparedCase, timer: Timer, call_count: int, activity: Activity, wall_ns: float
) -> Counters:
    """Trace `call_count` calls, and return the "device_ns" counter.

    Return {} and add a note if the call uses no device, and either declares transfers or has an
    `impl` axis, whose values may include a host implementation. Otherwise, raise Misdeclared if the
    trace has no device events.
    """
    trace = record_corrected_trace(prepared, timer, call_count, wall_ns)
    case = prepared.case
    is_transfer = case and (case.host or "transfer" in case.allow)
    may_be_host_code = is_transfer or "impl" in prepared.entry.descriptor.axes
    if may_be_host_code and not activity.programs and not trace.device_ns:
        prepared.metadata.add_note("host: it runs nothing on the device, so it has no device time")
        return {}
    require_device_events(trace, activity)
    return {"device_ns": trace.device_ns}


def record_corrected_trace(
    prepared: PreparedCase,
    timer: Timer,
    call_count: int,
    wall_ns: float,
    output_directory: Path | None = None,
) -> Trace:
    """Trace `call_count` calls, and return the trace.

    On a CPU, the profiler uses the same cores and heap as the calls, which slows them. If the
    device time then exceeds MAX_TRACING_SLOWDOWN times `wall_ns`, the time of an untraced call, a
    trace of several calls is replaced by the median of several single-call traces. The trace is
    then scaled so that its device time does not exceed `wall_ns`.

    The profiler's files are copied to `output_directory`, if that is set.
    """
    trace = trace_calls(timer, call_count, output_directory)
    if jax.default_backend() != "cpu":
        return trace
    if trace.device_ns > MAX_TRACING_SLOWDOWN * wall_ns and call_count > 1:
        # The profiler's records fragment the heap, so later calls page-fault on their buffers
        # again. Use the median of several single-call traces instead.
        single_call_traces = []
        for _ in range(min(call_count, MAX_SINGLE_CALL_TRACES)):
            timer.take_sample(2)
            single_call_traces.append(trace_calls(timer, 1))
        trace = sorted(single_call_traces, key=lambda single_trace: single_trace.device_ns)[
            len(single_call_traces) // 2
        ]
    # Tracing adds microseconds to each operation, which is significant for many tiny operations.
    if trace.device_ns > wall_ns:
        if trace.device_ns > 2 * wall_ns:
            note = "scaled: tracing slowed the operations, so they are scaled to wall time"
            prepared.metadata.add_note(note)
        trace.scale = wall_ns / trace.device_ns
    return trace


def require_device_events(trace: Trace, activity: Activity) -> None:
    if not trace.device_ns:
        cause = "the call's programs run no operations, or another profiler is attached"
        raise Misdeclared(
            "the profiler's trace has no device events, so there is no device time: "
            + (cause if activity.programs else "the call runs no JAX program")
        )


def _select_matmul_dtype(prepared: PreparedCase) -> Any:
    """Return the least precise floating-point dtype of the array arguments, or else float32.

    Integer dtypes are ignored, because they have no matmul ceiling.
    """
    arrays = list_arrays(prepared.loop.rows[0]) if prepared.loop else []
    float_dtypes = [array.dtype for array in arrays if array.ndim and is_float(array)]
    return max(
        float_dtypes, key=lambda dtype: get_dtype_tolerance([dtype]), default=jnp.dtype("float32")
    )
