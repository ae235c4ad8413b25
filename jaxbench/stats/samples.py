"""Defines the outlier rule, and the estimator that turns the samples of a trial into one value."""

import statistics
from collections.abc import Sequence

DEFAULT_TRIAL_SECONDS = 0.07  # for a case that is timed alone, and for a probe
MIN_TRIAL_SECONDS = 0.01  # for a variant that is compared with others
SAMPLE_NS = 1e6  # the target duration of a sample
# An extra call costs little below FAST_CALL_NS, and is avoided if possible above SLOW_CALL_NS.
FAST_CALL_NS, SLOW_CALL_NS = 5e6, 2e7
MIN_ROBUST_SAMPLES = 3  # with this many samples, one delayed sample cannot determine the median
# A thread is starved while it waits for a core. Some calls are always starved for a fraction of
# their time, because their threads wake each other, so the first limit is relative to that.
MAX_EXTRA_STARVED_FRACTION, MAX_STARVED_FRACTION = 0.2, 0.45


def find_outliers(starved_fractions: Sequence[float]) -> list[bool]:
    """Return whether each sample of one variant is an outlier, given its starved fraction.

    The rule ignores the times, so it cannot remove a cost of the benchmarked function.
    """
    limit = min(
        MAX_STARVED_FRACTION, min(starved_fractions, default=0) + MAX_EXTRA_STARVED_FRACTION
    )
    return [fraction > limit for fraction in starved_fractions]


def estimate_value(samples: Sequence[float]) -> float:
    """Return the median of `samples`; for an even count the lower one, as delays only add time."""
    return statistics.median_low(samples)
