"""Define the verdicts, and classify a confidence interval for the ratio after / before."""

import math
from dataclasses import dataclass
from typing import Literal

Verdict = Literal[
    "wrong", "failed", "differs", "slower", "faster", "same", "inconclusive", "unconfirmed",
    "added", "removed", "skipped",
]  # fmt: skip

DEFAULT_TOLERANCE = 0.02
ALPHA = 0.05  # the probability that any interval of a report misses its true ratio
MAX_HALF_WIDTH = math.log(1e6)  # a wider interval could overflow a float
# The verdicts for which a row's ratio, if any, is valid. The geometric mean excludes all others.
COMPARABLE_VERDICTS = frozenset({"slower", "faster", "same", "inconclusive", "unconfirmed"})
FAILURE_VERDICTS = frozenset({"wrong", "failed", "differs"})


@dataclass(frozen=True)
class Interval:
    """An estimate of a log ratio, with its confidence interval."""

    log_ratio: float
    half_width: float | None  # None if there are too few rounds for an interval.
    round_count: int = 0
    uses_totals: bool = False  # True if the estimate is based on total times instead of medians.
    standard_error: float = 0
    # The parts of the half-width, which add in quadrature, from noise and from between-process
    # variance. None if the estimate cannot separate them.
    half_width_terms: tuple[float, float] | None = None

    @property
    def bounds(self) -> tuple[float | None, float | None]:
        """The lower and upper bounds of the ratio itself, or (None, None) without an interval."""
        if self.half_width is None:
            return None, None
        return (
            math.exp(self.log_ratio - self.half_width),
            math.exp(self.log_ratio + self.half_width),
        )


def classify_interval(
    low: float | None, high: float | None, tolerance: float, higher_is_better: bool = False
) -> Verdict:
    """Return the verdict for the ratio interval [`low`, `high`], or "unconfirmed" without bounds.

    Every command takes its verdicts from this function. `tolerance` is a fraction, such as 0.02.
    """
    if low is None or high is None:
        return "unconfirmed"
    if 1 - tolerance <= low and high <= 1 + tolerance:
        return "same"
    if low > 1 or high < 1:
        return "faster" if (low > 1) == higher_is_better else "slower"
    return "inconclusive"
