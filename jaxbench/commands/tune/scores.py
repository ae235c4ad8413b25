"""Rank tuning candidates that were timed in batches, with one process per batch.

A batch provides cost samples for each of its candidates, and a lower cost is better. Only ratios
within a batch are used, because the machine's state may change between batches.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from jaxbench.stats.samples import MIN_ROBUST_SAMPLES, estimate_value
from jaxbench.stats.verdicts import Interval, classify_interval

Costs = Mapping[str, Sequence[float]]  # The cost samples of one batch, by candidate name.

# Standard deviations of a log cost: between processes, and for a sample that may be an outlier.
PROCESS_STDDEV, UNRELIABLE_STDDEV = 0.02, 0.15
# Caps a squared standardized residual, so that one outlier batch does not inflate every error.
MAX_SQUARED_RESIDUAL = 16


class Score(NamedTuple):
    """A candidate's estimated log cost, with its standard error."""

    log_cost: float
    standard_error: float

    def compare_with(self, baseline: "Score") -> Interval:
        """Return the log cost ratio to `baseline`, with an interval of two standard errors."""
        standard_error = math.hypot(self.standard_error, baseline.standard_error)
        return Interval(self.log_cost - baseline.log_cost, 2 * standard_error)


def score_batch(batch: Costs) -> dict[str, Score]:
    """Return each candidate's score, based on its median cost in `batch`."""
    median_costs = {name: estimate_value(costs) for name, costs in batch.items()}
    well_sampled_names = [name for name, costs in batch.items() if len(costs) >= MIN_ROBUST_SAMPLES]
    deviations = [
        abs(math.log(cost / median_costs[name]))
        for name in well_sampled_names
        for cost in batch[name]
    ]
    pooled_stddev = 1.5 * float(np.quantile(deviations, 0.6)) if deviations else 0

    def estimate_standard_error(sample_count: int) -> float:
        stddev = (
            1.25 * pooled_stddev
            if sample_count >= MIN_ROBUST_SAMPLES
            else max(pooled_stddev, UNRELIABLE_STDDEV)
        )
        return math.hypot(PROCESS_STDDEV, stddev / math.sqrt(sample_count))

    return {
        name: Score(math.log(median_costs[name]), estimate_standard_error(len(batch[name])))
        for name in batch
    }


def find_eliminated_candidates(batch: Costs, tolerance: float) -> set[str]:
    """Return the candidates in `batch` that are slower than the best, even in their best sample."""
    scores = score_batch(batch)
    best_score = min(scores.values())
    return {
        name
        for name, score in scores.items()
        if classify_interval(*score.compare_with(best_score).bounds, tolerance) == "slower"
        and math.log(min(batch[name]) / (1 + tolerance)) > best_score.log_cost
    }


def fit_scores(
    batches: Sequence[Costs], unreliable_names: Sequence[Set[str]] = ()
) -> dict[str, Score]:
    """Return each candidate's score across `batches`, best first.

    Each observed log cost is modelled as the candidate's log cost plus an offset for the batch.
    `unreliable_names` holds, for each batch, the candidates that the machine may have slowed more
    than the others. Standard errors are inflated if the batches disagree by more than the variance
    of their samples explains.
    """
    observations_by_name = defaultdict(list)
    for batch_index, batch in enumerate(batches):
        for name, score in score_batch(batch).items() if batch else ():
            standard_error = (
                UNRELIABLE_STDDEV
                if unreliable_names and name in unreliable_names[batch_index]
                else score.standard_error
            )
            observations_by_name[name].append((batch_index, score.log_cost, standard_error**-2))
    # A weak prior of 0 on each offset makes the fit solvable even if batches share no candidate.
    matrix, right_hand_side = np.eye(len(batches)), np.zeros(len(batches))
    for observations in (
        observations for observations in observations_by_name.values() if len(observations) > 1
    ):
        batch_indices, log_costs, weights = map(np.array, zip(*observations, strict=True))
        matrix[np.ix_(batch_indices, batch_indices)] += np.diag(weights) - np.outer(
            weights, weights
        ) / sum(weights)
        right_hand_side[batch_indices] += weights * (
            log_costs - np.average(log_costs, weights=weights)
        )
    offsets, scores, squared_residuals = np.linalg.solve(matrix, right_hand_side), {}, []
    for name, observations in observations_by_name.items():
        total_weight = sum(weight for _, _, weight in observations)
        mean = (
            sum(weight * (log_cost - offsets[index]) for index, log_cost, weight in observations)
            / total_weight
        )
        scores[name] = Score(float(mean), total_weight**-0.5)
        squared_residuals += [
            min(MAX_SQUARED_RESIDUAL, weight * (log_cost - offsets[index] - mean) ** 2)
            for index, log_cost, weight in observations
        ]
    degrees_of_freedom = len(squared_residuals) - len(scores) - len(batches) + 1
    inflation_factor = (
        math.sqrt(max(1, sum(squared_residuals) / degrees_of_freedom))
        if degrees_of_freedom > 2
        else 1
    )
    sorted_scores = sorted(scores.items(), key=lambda item: item[1])
    return {
        name: Score(log_cost, min(inflation_factor * standard_error, UNRELIABLE_STDDEV))
        for name, (log_cost, standard_error) in sorted_scores
    }


def find_possibly_better_candidates(scores: Mapping[str, Score], tolerance: float) -> list[str]:
    """Return the candidates that may be better than the first of `scores` by `tolerance / 2`.

    The most likely candidate is first.
    """
    (_, best_score), *other_scores = scores.items()
    intervals = {name: score.compare_with(best_score) for name, score in other_scores}
    distances = {
        name: (interval.log_ratio + tolerance / 2) / (interval.half_width or 1)
        for name, interval in intervals.items()
    }
    return sorted((name for name in distances if distances[name] < 1), key=distances.__getitem__)
