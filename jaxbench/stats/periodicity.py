"""Detect recurring slow calls in the times of consecutive calls.

Noise only adds time, and does not depend on the call index. A delay that occurs at the same offset
in every period is therefore a cost of the benchmarked function.
"""

import math
from collections.abc import Sequence

import numpy as np

# Consecutive calls are watched for WATCH_SECONDS by default. If some are much slower than others
# but no period has been found, the watch grows by up to MAX_SECONDS_FACTOR, and to MAX_CALLS calls,
# or proportionally more of fast calls.
WATCH_SECONDS, MAX_SECONDS_FACTOR, MAX_CALLS = 0.6, 10, 350
MIN_PERIOD_COUNT, MIN_EXCESS_FRACTION, MAX_P_VALUE = 3, 0.03, 0.03
MIN_REPORTED_FRACTION = 0.1  # slow calls are reported if they add this fraction of the time
# A spike is a call that takes over SPIKE_FACTOR times the lower quartile of the call times. A burst
# is a sequence of consecutive spikes.
SPIKE_FACTOR, BURSTS_PER_PERIOD = 2.5, 8
# Every period below this limit is tested, if it occurs at least MIN_PERIOD_COUNT times. A longer
# period must also be the distance between two of the slowest calls.
_EXHAUSTIVE_PERIOD_LIMIT = 64


def find_period(
    call_times: Sequence[float], min_excess_fraction: float = MIN_EXCESS_FRACTION
) -> int:
    """Return the period of `call_times` as a number of calls, or 0 if the times are not periodic.

    For each candidate period, take the minimum time at each offset, which removes noise. The mean
    and the median of those minima must differ by more than `min_excess_fraction` of the median, and
    the pattern must be unlikely to occur by chance. Among the periods whose difference is within
    10% of the largest, return the shortest.
    """
    times = np.asarray(call_times, float)
    slowest_indices = np.argsort(times)[-6:]
    distances = np.abs(slowest_indices[:, None] - slowest_indices).ravel().tolist()
    max_period = len(times) // MIN_PERIOD_COUNT
    periods = sorted(
        period
        for period in {*range(_EXHAUSTIVE_PERIOD_LIMIT), *distances}
        if 1 < period <= max_period
    )
    excess_by_period = {}
    for period in periods:
        period_count = len(times) // period
        min_times = times[: period_count * period].reshape(period_count, period).min(0)
        if (median_time := np.sort(min_times)[(period - 1) // 2]) <= 0:
            continue
        # Compute the probability that a given offset has a slow call in every period by chance.
        slow_count = int(np.count_nonzero(times >= min_times.max()))
        probability = math.prod((slow_count - i) / (len(times) - i) for i in range(period_count))
        excess_fraction = abs(min_times.mean() / median_time - 1)
        if (
            excess_fraction > min_excess_fraction
            and probability * period * len(periods) < MAX_P_VALUE
        ):
            excess_by_period[period] = excess_fraction
    return min(
        (
            period
            for period in excess_by_period
            if excess_by_period[period] > 0.9 * max(excess_by_period.values())
        ),
        default=0,
    )


def compute_spike_fraction(call_times: Sequence[float], starved_ns: float = 0) -> float:
    """Return the excess time of the spikes, as a fraction of the sum of `call_times`.

    A spike's excess time is its time minus the lower quartile. `starved_ns`, the time spent waiting
    for a CPU core, is subtracted from the total excess time.
    """
    times = np.asarray(call_times, float)
    excess_time = (times - np.quantile(times, 0.25))[_find_spikes(times)].sum()
    return (excess_time - starved_ns) / (times.sum() or 1)


def estimate_effective_period(call_times: Sequence[float], starved_ns: float) -> int:
    """Return a number of consecutive calls that includes about `BURSTS_PER_PERIOD` bursts.

    This number substitutes for a period when spikes occur at irregular intervals. Return 0 if there
    are too few bursts, or if they add too little time after `starved_ns` is subtracted. The result
    is at most the length of `call_times`. That length is returned regardless of bursts if each
    quarter has at least 3 calls, and the 10th percentile of the last quarter is over twice the 90th
    percentile of the first.
    """
    quarter_length = len(call_times) // 4
    if quarter_length > 2 and np.quantile(call_times[-quarter_length:], 0.1) > 2 * np.quantile(
        call_times[:quarter_length], 0.9
    ):
        return len(call_times)  # The calls have become permanently slower.
    is_spike = _find_spikes(np.asarray(call_times, float))
    burst_count = int(np.count_nonzero(is_spike[1:] & ~is_spike[:-1]))
    if (
        burst_count <= MIN_PERIOD_COUNT
        or compute_spike_fraction(call_times, starved_ns) < MIN_REPORTED_FRACTION
    ):
        return 0
    return min(len(call_times), BURSTS_PER_PERIOD * len(call_times) // burst_count)


def count_slow_start_calls(call_times: Sequence[float], min_slow_ns: float) -> int:
    """Return the length of the prefix in which calls above `min_slow_ns` most outnumber others."""
    balances = np.cumsum(np.where(np.asarray(call_times) > min_slow_ns, 1, -1))
    return int(np.r_[0, balances].argmax())


def _find_spikes(times: np.ndarray) -> np.ndarray:
    """Return a boolean mask of the `times` that exceed `SPIKE_FACTOR` times the lower quartile."""
    return times > SPIKE_FACTOR * np.quantile(times, 0.25)
