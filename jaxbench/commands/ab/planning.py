"""Decides what a pending row of `ab` needs next: more rounds, longer trials, or nothing more."""

import math
from dataclasses import dataclass

from jaxbench.stats.paired import compute_min_rounds, compute_target_half_width, is_converged
from jaxbench.stats.variance import MIN_PROCESS_COUNT, compute_t_quantile
from jaxbench.stats.verdicts import Interval

ROUND_GROWTH = 1.3
# A new round is preferred to longer trials if its setup takes at most this fraction of a trial.
# The key is whether between-process variance dominates the noise.
MAX_SETUP_FRACTIONS = {False: 0.4, True: 1}
# The bounds of the factor by which one step multiplies a row's sampling time.
MIN_TIME_GROWTH, MAX_TIME_GROWTH = 1.2, 2.5
# Without --budget, a row's time limit is the largest of ROW_LIMIT_SECONDS, the time of
# ROW_LIMIT_ROUNDS of its shortest rounds, and its share of the time that the decided rows have left
# unused, out of MEAN_ROW_SECONDS for each row. A row that may fail the gate gets a multiple.
ROW_LIMIT_SECONDS, ROW_LIMIT_ROUNDS, MEAN_ROW_SECONDS, GATE_TIME_FACTOR = 12, 12, 5, 3
# A prediction can stop a row once it has been sampled for this fraction of its time limit.
MIN_SAMPLED_FRACTION = 0.2


@dataclass(frozen=True)
class RowState:
    """The estimate of a pending row, its stopping criteria, and the time that it has taken."""

    estimate: Interval
    round_count: int
    alpha: float  # the error rate of `estimate`
    row_count: int
    tolerance: float
    log_limit: float  # the gate's threshold, which the interval must exclude
    lacks_samples: bool  # longer trials would allow a first estimate of the noise
    spent_seconds: float
    sampled_seconds: float  # the part of `spent_seconds` that longer trials would multiply
    min_round_seconds: float  # the time to prepare the case and to take one pair of samples
    spare_seconds: float = 0  # its share of the time that the decided rows have left unused

    @property
    def target_half_width(self) -> float:
        return compute_target_half_width(self.estimate.log_ratio, self.tolerance, self.log_limit)

    @property
    def max_target_half_width(self) -> float:
        """The largest half-width that could give a verdict, since the ratio is still uncertain."""
        return max(abs(self.estimate.log_ratio), math.log1p(self.tolerance), 1e-9)

    @property
    def asymptotic_half_width(self) -> float:
        """The half-width that the standard error would give with unlimited degrees of freedom."""
        return compute_t_quantile(math.inf, self.alpha) * self.estimate.standard_error

    @property
    def time_limit_seconds(self) -> float:
        seconds = max(
            ROW_LIMIT_SECONDS, ROW_LIMIT_ROUNDS * self.min_round_seconds, self.spare_seconds
        )
        gate_distance = abs(self.estimate.log_ratio - self.log_limit)
        return seconds * (
            GATE_TIME_FACTOR if gate_distance < (self.estimate.half_width or 0) else 1
        )

    @property
    def is_converged(self) -> bool:
        return is_converged(self.estimate, self.tolerance, self.log_limit)

    @property
    def lacks_rounds_for_change(self) -> bool:
        """Whether a change is likely, and needs more rounds, which no longer trial can replace."""
        is_likely_change = abs(self.estimate.log_ratio) > self.asymptotic_half_width
        return is_likely_change and self.round_count < compute_min_rounds(self.row_count, 1)

    def predict_seconds(self) -> float:
        """Predict the remaining time until the row converges, if its ratio stays constant."""
        return max(self.min_round_seconds, self._predict_seconds(self.target_half_width))

    def is_undecidable(self) -> bool:
        """Return whether the row has reached its time limit, or is predicted to exceed it."""
        limit_seconds = self.time_limit_seconds
        is_slow = self._predict_seconds(self.max_target_half_width) > limit_seconds
        if self.estimate.half_width is None and self.round_count < compute_min_rounds(
            self.row_count
        ):
            return False
        if self.lacks_rounds_for_change:
            return False
        return self.spent_seconds > limit_seconds or (
            is_slow and self.sampled_seconds > MIN_SAMPLED_FRACTION * limit_seconds
        )

    def count_missing_rounds(self) -> int:
        """Return the number of rounds to add, which is 0 if longer trials help more."""
        estimate, round_count = self.estimate, self.round_count
        if round_count < MIN_PROCESS_COUNT:
            return MIN_PROCESS_COUNT - round_count
        if self.lacks_samples:
            return 0
        if estimate.half_width is None:
            return max(1, compute_min_rounds(self.row_count) - round_count)
        noise_term, process_term = estimate.half_width_terms or (0, math.inf)
        if self.lacks_rounds_for_change:
            return compute_min_rounds(self.row_count, 1) - round_count
        # While the noise is far above the target, much of the apparent between-process variance is
        # noise too, so it must exceed the noise by more.
        is_dominant = process_term > noise_term * max(1, noise_term / self.max_target_half_width)
        max_setup_seconds = self.sampled_seconds / round_count * MAX_SETUP_FRACTIONS[is_dominant]
        if not estimate.half_width_terms or (
            process_term and self.min_round_seconds < max_setup_seconds
        ):
            return self.count_growth_rounds()
        return 0

    def count_growth_rounds(self) -> int:
        """Return the number of rounds that multiplies the row's round count by ROUND_GROWTH."""
        return math.ceil(ROUND_GROWTH * self.round_count) - self.round_count

    def choose_time_growth(self) -> float:
        """Return the factor by which to multiply the row's sampling time."""
        # This is the square root of the predicted factor, because steps cost less than overshoot.
        growth = (self.estimate.half_width or math.inf) / max(self.target_half_width, 1e-9)
        return min(MAX_TIME_GROWTH, max(MIN_TIME_GROWTH, growth))

    def _predict_seconds(self, target_half_width: float) -> float:
        """Return the remaining time until the half-width is `target_half_width`."""
        growth = (self.asymptotic_half_width / max(target_half_width, 1e-9)) ** 2
        seconds = self.spent_seconds if self.count_missing_rounds() else self.sampled_seconds
        return seconds * max(0, growth - 1)
