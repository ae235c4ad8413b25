"""Compute confidence intervals for the ratio of two runs that were made at different times."""

import math
from collections.abc import Sequence

from jaxbench.stats.verdicts import ALPHA, MAX_HALF_WIDTH, Interval

# The variance between the processes of one run understates the drift in machine speed between two
# runs, so each interval is widened by this fraction. scripts/drift_between_runs.py measures it.
DRIFT_ALLOWANCE = 0.10


def compute_ratio_intervals(
    rows: Sequence[tuple[Sequence[float], Sequence[float]]],
    drift_allowance: float = DRIFT_ALLOWANCE,
) -> list[Interval]:
    """Return simultaneous confidence intervals for after / before, one for each of `rows`.

    A row is a pair of before and after values, with one positive value per process. Its interval
    has no bounds if a side has fewer than two values. Otherwise it is Welch's interval on the
    logarithms, with the Bonferroni correction, widened by `drift_allowance`.
    """
    statistics_by_index = {
        index: _compute_welch_statistics(before, after)
        for index, (before, after) in enumerate(rows)
        if len(before) > 1 and len(after) > 1
    }
    intervals = [Interval(0, None)] * len(rows)
    if not statistics_by_index:
        return intervals
    # The import is deferred because it is slow, and most comparisons have no intervals.
    from scipy.special import stdtrit

    tail_probability = ALPHA / 2 / len(statistics_by_index)
    quantiles = (
        -stdtrit(
            [degrees_of_freedom for _, _, degrees_of_freedom in statistics_by_index.values()],
            tail_probability,
        )
    ).tolist()
    for (index, (log_ratio, standard_error, _)), quantile in zip(
        statistics_by_index.items(), quantiles, strict=True
    ):
        half_width = min(
            quantile * standard_error + math.log1p(drift_allowance), abs(log_ratio) + MAX_HALF_WIDTH
        )
        intervals[index] = Interval(log_ratio, half_width)
    return intervals


def _compute_welch_statistics(
    before: Sequence[float], after: Sequence[float]
) -> tuple[float, float, float]:
    """Return (log ratio, standard error, degrees of freedom) for the geometric means' ratio."""
    (before_mean, before_variance), (after_mean, after_variance) = (
        _compute_log_mean(before),
        _compute_log_mean(after),
    )
    variance = before_variance + after_variance
    degrees_of_freedom = min(len(before), len(after)) - 1.0
    # Use Welch's degrees of freedom only if the sides have equally many values. With unequal
    # counts, they are far too high when the side with fewer values has a low variance by chance.
    if variance > 0 and len(before) == len(after):
        degrees_of_freedom *= variance**2 / (before_variance**2 + after_variance**2)
    return after_mean - before_mean, math.sqrt(variance), degrees_of_freedom


def _compute_log_mean(values: Sequence[float]) -> tuple[float, float]:
    """Return the mean of the logarithms of `values`, and the variance of that mean."""
    log_values = list(map(math.log, values))
    mean = math.fsum(log_values) / len(log_values)
    return mean, math.fsum((log_value - mean) ** 2 for log_value in log_values) / (
        len(log_values) - 1
    ) / len(log_values)
