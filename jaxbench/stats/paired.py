"""Compute a confidence interval for a ratio, from paired samples in several rounds.

A round is one process, or one process for each side. The intervals assume that both sides have the
same kind of noise, so that the log ratios are symmetrically distributed. Their distribution may be
heavy-tailed, and the speed of a process may be multimodal.
"""

import importlib
import math
import statistics
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace

from jaxbench.stats.variance import (
    MAX_TRIM_FRACTION,
    VarianceComponents,
    compute_t_quantile,
    estimate_components,
)
from jaxbench.stats.verdicts import ALPHA, MAX_HALF_WIDTH, Interval

# The fraction of a row's error rate that one interval uses. The rest covers the repeated analyses.
# `is_converged` can stop a row on a small change only while the half-width shrinks from the
# tolerance to half of it, and the repetition in that range multiplies the error rate by about 4.
ALPHA_FRACTION = 0.25

# The before and after samples of one round, paired by index.
PairedSamples = tuple[Sequence[float], Sequence[float]]


def compute_min_rounds(row_count: int, alpha_fraction: float = ALPHA_FRACTION) -> int:
    """Return the minimum number of rounds for a confidence interval.

    The interval's error rate is `alpha_fraction * ALPHA / row_count`, where `row_count` is the
    number of comparisons in the Bonferroni correction.
    """
    round_count = 4
    while _compute_false_agreement_probability(round_count, 0) > alpha_fraction * ALPHA / row_count:
        round_count += 1
    return round_count


def estimate_ratio(
    rounds: Sequence[PairedSamples],
    row_count: int,
    alpha_fraction: float = ALPHA_FRACTION,
    process_variance: float | None = None,
) -> Interval:
    """Estimate after / before from `rounds`, with a confidence interval.

    The interval's error rate is `alpha_fraction * ALPHA / row_count`, where `row_count` is the
    number of comparisons in the Bonferroni correction. `process_variance` is the between-process
    variance that the other rows show. If it is None, the interval uses one value per round.

    The log ratios of sample pairs are trimmed, which makes them robust to interruptions.
    That also ignores a kernel's occasional slow calls, so a second estimate is computed from
    total times. That estimate is returned instead if the two intervals do not overlap.
    """
    alpha = alpha_fraction * ALPHA / row_count
    median_log_ratios = [compute_median_log_ratio(zip(*samples, strict=True)) for samples in rounds]
    total_log_ratios = [math.log(sum(after) / sum(before)) for before, after in rounds]
    if process_variance is not None and (components := estimate_row_components(rounds)):
        # The second test can only remove changes, so it need not cover the repeated analyses.
        estimate = _require_agreement(
            components.compute_interval(alpha, process_variance),
            compute_interval(median_log_ratios, alpha / ALPHA_FRACTION),
        )
    else:
        estimate = compute_interval(median_log_ratios, alpha)
    if estimate.half_width is None:
        return estimate
    total_estimate = compute_interval(total_log_ratios, alpha)
    gaps = [log_ratio - estimate.log_ratio for log_ratio in total_log_ratios]
    if total_estimate.half_width is None:
        # Withhold the interval while more rounds could still show that the totals differ.
        is_doubtful = max(min(gaps), -max(gaps)) > 2 * estimate.half_width + 1e-9
        return Interval(estimate.log_ratio, None, len(rounds)) if is_doubtful else estimate
    difference = abs(total_estimate.log_ratio - estimate.log_ratio)
    if difference > estimate.half_width + total_estimate.half_width:
        return replace(total_estimate, uses_totals=True)
    return estimate


def estimate_row_components(rounds: Sequence[PairedSamples]) -> VarianceComponents | None:
    """Return the variance components of the log ratios of the pairs in `rounds`."""
    return estimate_components(
        [
            [math.log(after / before) for before, after in zip(*samples, strict=True)]
            for samples in rounds
        ]
    )


def _require_agreement(estimate: Interval, round_estimate: Interval) -> Interval:
    """Widen `estimate` to include a ratio of 1, unless `round_estimate` excludes that ratio too.

    A few processes can agree by chance on a difference that is drawn once in each of them. An
    interval from one value per round holds for any between-process variance.
    """
    margin = math.copysign(1, estimate.log_ratio) * round_estimate.log_ratio
    if round_estimate.half_width is not None and margin > round_estimate.half_width:
        return estimate
    return replace(estimate, half_width=max(estimate.half_width or 0, abs(estimate.log_ratio)))


def compute_median_log_ratio(pairs: Iterable[Sequence[float]]) -> float:
    """Return the median of log(after / before) over the (before, after) `pairs`."""
    return statistics.median(math.log(after / before) for before, after in pairs)


def estimate_side_values(
    rounds: Sequence[PairedSamples], interval: Interval
) -> tuple[float, float]:
    """Return the before and after values whose ratio is that of `interval`.

    They are centered on the median of the rounds' geometric means.
    """
    statistic = statistics.fmean if interval.uses_totals else statistics.median
    center = statistics.median(
        math.sqrt(statistic(before) * statistic(after)) for before, after in rounds
    )
    factor = math.exp(interval.log_ratio / 2)
    return center / factor, center * factor


def compute_interval(log_ratios: Sequence[float], alpha: float) -> Interval:
    """Return the trimmed mean of `log_ratios`, with its interval at the error rate `alpha`.

    The interval is Student's t interval on a trimmed mean (Tukey and McLaughlin).
    Return the median without an interval if there are fewer than 4 values or too few for `alpha`,
    or if `alpha` is 0.
    """
    round_count = len(log_ratios)
    if round_count < 4 or not alpha or _compute_false_agreement_probability(round_count, 0) > alpha:
        return Interval(statistics.median(log_ratios), None, round_count)
    trim_count = int(MAX_TRIM_FRACTION * round_count)
    while trim_count and _compute_false_agreement_probability(round_count, trim_count) > alpha / 2:
        trim_count -= 1
    trimmed_values = sorted(log_ratios)[trim_count : round_count - trim_count]
    winsorized_values = (
        [trimmed_values[0]] * trim_count + trimmed_values + [trimmed_values[-1]] * trim_count
    )
    mean = statistics.fmean(winsorized_values)
    sum_of_squares = math.fsum((value - mean) ** 2 for value in winsorized_values)
    standard_error = math.sqrt(sum_of_squares / (len(trimmed_values) * (len(trimmed_values) - 1)))
    half_width = compute_t_quantile(len(trimmed_values) - 1, alpha) * standard_error
    return Interval(
        statistics.fmean(trimmed_values),
        min(half_width, MAX_HALF_WIDTH),
        round_count,
        standard_error=standard_error,
    )


def compute_target_half_width(
    log_ratio: float, tolerance: float, log_limit: float = math.inf
) -> float:
    """Return the half-width below which an interval around `log_ratio` is precise enough.

    The interval must lie inside `tolerance`, or exclude a ratio of 1 and be no wider than the
    larger of `tolerance` and half of the change. It must also exclude the log ratio `log_limit`.
    """
    magnitude, log_tolerance = abs(log_ratio), math.log1p(tolerance)
    change_half_width = min(magnitude, max(log_tolerance, magnitude / 2))
    return min(max(log_tolerance - magnitude, change_half_width), abs(log_ratio - log_limit))


def is_converged(estimate: Interval, tolerance: float, log_limit: float = math.inf) -> bool:
    """Return whether `estimate` is precise enough to stop sampling."""
    target_half_width = compute_target_half_width(estimate.log_ratio, tolerance, log_limit)
    half_width = estimate.half_width
    return half_width is not None and (half_width < target_half_width or not half_width)


def predict_required_rounds(estimate: Interval, tolerance: float, row_count: int) -> int:
    """Predict the total rounds that a verdict requires, if the ratio and variance stay constant."""
    if estimate.half_width is None:
        return max(compute_min_rounds(row_count), estimate.round_count + 1)
    magnitude = abs(estimate.log_ratio)
    target_half_width = max(magnitude, math.log1p(tolerance) - magnitude, 1e-4)
    return max(
        estimate.round_count + 1,
        math.ceil(estimate.round_count * (estimate.half_width / target_half_width) ** 2),
    )


def _compute_false_agreement_probability(round_count: int, trim_count: int) -> float:
    """Return an upper bound on the probability that all untrimmed rounds have the same false ratio.

    This can happen if each process randomly runs in a fast or a slow mode, and the t interval is
    then narrow and wrong. In one round, the probability that a given side is in the fast mode while
    the other side is in the slow mode is at most 1/4. `trim_count` rounds are trimmed from each
    tail.
    """
    return 2 * math.exp(
        math.log(math.comb(round_count, trim_count)) - (round_count - trim_count) * math.log(4)
    )


def preload_scipy() -> None:
    """Import `scipy.special` in a background thread, concurrently with the workers' startup."""
    threading.Thread(target=importlib.import_module, args=["scipy.special"]).start()
