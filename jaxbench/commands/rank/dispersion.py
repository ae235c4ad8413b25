"""Dispersion statistics for the times of individual calls."""

import math
from collections.abc import Sequence
from typing import NamedTuple

MIN_CALLS_FOR_MEDIAN = 5
MIN_CALLS_FOR_P99 = 100


class Dispersion(NamedTuple):
    """Statistics of call times.

    Every field is None with fewer than `MIN_CALLS_FOR_MEDIAN` calls. `p99` also requires
    `MIN_CALLS_FOR_P99` calls, and `relative_stddev` requires a positive mean.
    """

    relative_stddev: float | None = None  # The standard deviation divided by the mean.
    median: float | None = None
    p99: float | None = None


def compute_dispersion(call_times: Sequence[float]) -> Dispersion:
    if len(call_times) < MIN_CALLS_FOR_MEDIAN:
        return Dispersion()
    sorted_times, call_count = sorted(call_times), len(call_times)
    mean = math.fsum(sorted_times) / call_count
    stddev = math.dist(sorted_times, [mean] * call_count) / math.sqrt(call_count - 1)
    return Dispersion(
        stddev / mean if mean > 0 else None,
        (sorted_times[call_count // 2] + sorted_times[(call_count - 1) // 2]) / 2,
        sorted_times[math.ceil(call_count * 99 / 100) - 1]
        if call_count >= MIN_CALLS_FOR_P99
        else None,
    )
