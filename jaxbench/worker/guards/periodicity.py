"""Times many consecutive calls, because a stateful function may be slow only in some of them."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

from jaxbench.protocol import CallPattern, CaseMetadata
from jaxbench.stats import periodicity
from jaxbench.stats.periodicity import MAX_SECONDS_FACTOR, MIN_REPORTED_FRACTION
from jaxbench.stats.samples import SAMPLE_NS, SLOW_CALL_NS, estimate_value
from jaxbench.worker.probes.cores import CoreMeter
from jaxbench.worker.timer import Timer

UNEVEN_NOTE = "uneven: some calls are far slower than the rest, so the time is a mean over many"
SLOW_START_NOTE = "warmup: the calls have a slow start, which is not included in the time"
# The watch aims for TARGET_CALLS calls. Slow calls reduce the count, down to MIN_CALLS, and fast
# calls increase it, up to MAX_FAST_CALLS.
MIN_CALLS, TARGET_CALLS, MAX_FAST_CALLS = 12, 105, 5000


def watch_calls(timer: Timer, metadata: CaseMetadata, seconds: float) -> CallPattern:
    """Time single calls, return their pattern, and add its notes to `metadata`.

    The watch aims to take at most `seconds`. It may take MAX_SECONDS_FACTOR times as long if all
    calls are slow, or if some are much slower than the others. If the calls are too slow for
    MIN_CALLS of them to fit in half of that time, the result describes a single call.
    """
    with CoreMeter() as meter:
        watch = _Watch(timer, meter, seconds)
        pattern = watch.find_pattern()
    metadata.watched_calls = pattern.iteration_count
    if pattern.is_uneven:
        metadata.add_note(UNEVEN_NOTE)
    if not watch.own_times_ns:
        return pattern
    steady_ns = estimate_value(watch.own_times_ns[-len(watch.own_times_ns) // 4 :])
    min_slow_ns = (1 + MIN_REPORTED_FRACTION) * steady_ns
    if not (slow_count := periodicity.count_slow_start_calls(watch.own_times_ns, min_slow_ns)):
        return pattern
    slow_ns = estimate_value(watch.own_times_ns[:slow_count])
    # The machine's speed varies by less than SPIKE_FACTOR, so a larger factor is the function's.
    is_own_cost = slow_ns > periodicity.SPIKE_FACTOR * steady_ns and not pattern.period_iterations
    if is_own_cost and slow_count * slow_ns > SLOW_CALL_NS:
        metadata.add_note(SLOW_START_NOTE)
        pattern = watch.build_pattern(0, False, slow_count)
    slow_count += timer.total_iterations - pattern.iteration_count  # the calls before the watch
    return replace(pattern, slow_start_iterations=slow_count, min_slow_ns=min_slow_ns)


class _Watch:
    """The times of consecutive calls. `own_times_ns` excludes long waits for a core."""

    def __init__(self, timer: Timer, meter: CoreMeter, seconds: float) -> None:
        self._timer, self._meter, self._seconds = timer, meter, seconds
        self._deadline = time.monotonic() + MAX_SECONDS_FACTOR * seconds
        self._times_ns: list[tuple[float, float, float]] = []  # (wall, CPU, elapsed) for each call
        self.own_times_ns: list[float] = []
        self._unattributed_starved_ns = 0.0

    def find_pattern(self) -> CallPattern:
        timer, seconds = self._timer, self._seconds
        warm_up_ns = timer.elapsed_ns_per_iteration
        max_call_ns = MAX_SECONDS_FACTOR * seconds / 2 / MIN_CALLS * 1e9
        # The warm-up call may have been one of the recurring slow calls, so time a second call,
        # unless the warm-up call was too slow to repeat.
        if warm_up_ns < 2 * max_call_ns:
            timer.time_each_call(self._record_calls(1), reads_cpu_time=True)
        if (call_ns := min(warm_up_ns, timer.elapsed_ns_per_iteration)) > max_call_ns:
            return CallPattern(1, timer.real_ns, timer.cpu_ns, timer.elapsed_ns_per_iteration)
        fitting_count = int(seconds * 1e9 / call_ns)
        call_count = planned_count = max(
            MIN_CALLS,
            min(TARGET_CALLS, fitting_count),
            min(MAX_FAST_CALLS, fitting_count // MAX_SECONDS_FACTOR),
        )
        while True:
            timer.time_each_call(self._record_calls(call_count), reads_cpu_time=True)
            wall_times_ns, call_count = [times[0] for times in self._times_ns], planned_count // 3
            if period := periodicity.find_period(wall_times_ns):
                is_uneven = bool(periodicity.find_period(self.own_times_ns, MIN_REPORTED_FRACTION))
                return self.build_pattern(period, is_uneven, len(wall_times_ns) % period)
            spike_fraction = periodicity.compute_spike_fraction(wall_times_ns)
            if (
                spike_fraction < periodicity.MIN_EXCESS_FRACTION
                or len(wall_times_ns) >= periodicity.MAX_CALLS * planned_count / TARGET_CALLS
                or time.monotonic() > self._deadline
            ):
                starved_ns = self._unattributed_starved_ns + self._meter.restart().starved_ns
                period = periodicity.estimate_effective_period(self.own_times_ns, starved_ns)
                return self.build_pattern(period, bool(period))

    def _record_calls(self, call_count: int) -> Iterator[None]:
        """Yield `call_count` times or until the deadline, and record the times of each call."""
        timer, min_ns = self._timer, self._timer.real_ns
        for _ in range(call_count):
            yield
            self._times_ns.append((timer.real_ns, timer.cpu_ns, timer.elapsed_ns_per_iteration))
            # Reading the meter after a fast call would delay the next call.
            is_long = timer.elapsed_ns_per_iteration > SAMPLE_NS and not timer.uses_manual_time
            starved_ns = self._meter.restart().starved_ns if is_long else 0
            min_ns = min(min_ns, timer.real_ns)
            self.own_times_ns.append(max(min_ns, timer.real_ns - starved_ns))
            self._unattributed_starved_ns += starved_ns - (timer.real_ns - self.own_times_ns[-1])
            if time.monotonic() > self._deadline:
                return

    def build_pattern(self, period: int, is_uneven: bool, start_index: int = 0) -> CallPattern:
        """Return a pattern whose means cover the calls from `start_index` onwards."""
        columns = list(zip(*self._times_ns[start_index:], strict=True))
        real_ns, cpu_ns, elapsed_ns = map(statistics.fmean, columns)
        pattern = CallPattern(len(self._times_ns), real_ns, cpu_ns, elapsed_ns, period, is_uneven)
        return replace(pattern, call_times_ns=list(columns[0])) if period else pattern
