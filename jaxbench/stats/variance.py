"""Splits the variance of a row's log ratio into noise and between-process variance.

The model is a one-way analysis of variance with random effects: a value is the true log ratio, plus
an offset that lasts for one process, plus noise. More samples reduce the effect of the noise, but
only more processes reduce that of the offsets.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from jaxbench.stats.verdicts import MAX_HALF_WIDTH, Interval

MAX_TRIM_FRACTION = 0.2  # The fraction of the values that is trimmed from each tail, at most.
MIN_PROCESS_COUNT = 3
# The values of a row are grouped into at least this many segments of consecutive values. Segments
# grow with the value count, so that noise lasting several values is not taken as independent.
SEGMENT_COUNT = 64


@dataclass(frozen=True)
class VarianceComponents:
    """The trimmed mean of a row's values, and the terms of its variance."""

    mean: float
    process_count: int
    noise_variance: float  # the part of the variance of `mean` that is due to noise
    noise_degrees_of_freedom: float
    # The variance of a process's value: as observed, and as expected from the noise alone.
    observed_variance: float
    expected_variance: float
    offset_weight: float  # converts the variance of the offsets to a variance of `mean`

    def compute_interval(self, alpha: float, min_process_variance: float) -> Interval:
        """Return Student's t interval at the error rate `alpha`.

        The interval uses the row's own between-process variance, with Satterthwaite's degrees of
        freedom. It is widened if `min_process_variance`, which other rows show, gives a wider one.
        """
        noise_variance, noise_degrees = self.noise_variance, self.noise_degrees_of_freedom
        own_variance = self.offset_weight * max(0, self.observed_variance - self.expected_variance)
        variance = noise_variance + own_variance
        noise_fraction = noise_variance / variance if variance else 1
        degrees = 1 / (
            noise_fraction**2 / noise_degrees + (1 - noise_fraction) ** 2 / (self.process_count - 1)
        )
        noise_quantile = compute_t_quantile(noise_degrees, alpha)
        min_variance = noise_variance + self.offset_weight * min_process_variance
        half_width = max(
            compute_t_quantile(degrees, alpha) * math.sqrt(variance),
            noise_quantile * math.sqrt(min_variance),
        )
        noise_term = noise_quantile * math.sqrt(noise_variance)
        return Interval(
            self.mean,
            min(half_width, MAX_HALF_WIDTH),
            self.process_count,
            standard_error=math.sqrt(max(variance, min_variance)),
            half_width_terms=(noise_term, math.sqrt(max(0, half_width**2 - noise_term**2))),
        )


def estimate_components(values_by_process: Sequence[Sequence[float]]) -> VarianceComponents | None:
    """Return the variance components, or None if there are too few processes or values.

    The variances are those of the segment means of the winsorized values, scaled to apply to the
    trimmed mean.
    """
    sorted_values = sorted(value for values in values_by_process for value in values)
    value_count, process_count = len(sorted_values), len(values_by_process)
    if process_count < MIN_PROCESS_COUNT or value_count < 2 * process_count:
        return None
    trim_count = int(MAX_TRIM_FRACTION * value_count)
    kept_values = sorted_values[trim_count : value_count - trim_count]
    low, high = kept_values[0], kept_values[-1]
    segment_size = max(1, value_count // max(SEGMENT_COUNT, 4 * process_count))
    groups = [
        _compute_segment_means([min(max(value, low), high) for value in values], segment_size)
        for values in values_by_process
    ]
    count = sum(map(len, groups))
    overall_mean = math.fsum(map(math.fsum, groups)) / count
    kept_fraction = (len(kept_values) - 1) / (value_count - 1)
    scale = value_count / len(kept_values) / kept_fraction
    within_square_sum, between_square_sum = 0.0, 0.0
    for segment_means in groups:
        mean = statistics.fmean(segment_means)
        within_square_sum += scale * math.fsum((value - mean) ** 2 for value in segment_means)
        between_square_sum += scale * len(segment_means) * (mean - overall_mean) ** 2
    within_variance = within_square_sum / (count - process_count)
    offset_weight = sum(len(segment_means) ** 2 for segment_means in groups) / count**2
    segments_per_process = count * (1 - offset_weight) / (process_count - 1)
    return VarianceComponents(
        statistics.fmean(kept_values),
        process_count,
        within_variance / count,
        min(count - process_count, (value_count - process_count) * kept_fraction),
        between_square_sum / (process_count - 1) / segments_per_process,
        within_variance / segments_per_process,
        offset_weight,
    )


def _compute_segment_means(values: list[float], segment_size: int) -> list[float]:
    segment_count = max(1, len(values) // segment_size)
    bounds = [len(values) * index // segment_count for index in range(segment_count + 1)]
    return [statistics.fmean(values[start:end]) for start, end in pairwise(bounds)]


def estimate_process_variance(rows: Sequence[VarianceComponents]) -> float:
    """Return the median between-process variance of `rows`, or 0 if there are none."""
    from scipy.special import chdtri  # Deferred because the import is slow.

    # The median of an observed variance is below its mean, by the factor of a chi-squared variable.
    # The median of a few rows is uncertain, so it counts only beyond what noise could explain.
    variances = [
        row.observed_variance * (row.process_count - 1) / float(chdtri(row.process_count - 1, 0.5))
        - row.expected_variance * (1 + 2 / math.sqrt(len(rows)))
        for row in rows
    ]
    return max(0, statistics.median(variances or [0]))


def compute_t_quantile(degrees_of_freedom: float, alpha: float) -> float:
    """Return the half-width, in standard errors, of a two-sided Student's t interval."""
    from scipy.special import stdtrit

    return -float(stdtrit(degrees_of_freedom, alpha / 2))
