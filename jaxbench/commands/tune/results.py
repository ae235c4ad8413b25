"""Compute a tuning group's result: the best candidate, and each candidate's cost relative to it."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal, NamedTuple

from jaxbench.commands.tune.candidates import CandidateGroup, Rejection
from jaxbench.commands.tune.scores import score_batch
from jaxbench.results.record import Batch, Trial
from jaxbench.stats.paired import compute_interval
from jaxbench.stats.samples import estimate_value
from jaxbench.stats.verdicts import ALPHA, Interval, classify_interval

_VERDICTS: dict[str, Literal["tie", "slower"]] = {"same": "tie", "slower": "slower"}


class CandidateResult(NamedTuple):
    """The comparison of one candidate with the best candidate."""

    name: str
    verdict: Literal["best", "tie", "slower", "inconclusive"]
    value: float  # The value of the metric.
    ratio: float  # The candidate's cost divided by the best candidate's cost.
    ratio_low: float | None = None
    ratio_high: float | None = None


@dataclass(frozen=True)
class TuningResult:
    """The ranked and the rejected candidates of one group."""

    group: CandidateGroup
    candidates: list[CandidateResult]  # Sorted best first.
    rejections: dict[str, Rejection]
    confirmation_rounds: int  # The number of batches from `find_confirmation_batches`.

    @property
    def best(self) -> CandidateResult | None:
        return self.candidates[0] if self.candidates else None

    @property
    def tried_count(self) -> int:
        return len(self.candidates) + len(self.rejections)

    @property
    def runner_up(self) -> CandidateResult | None:
        """The next non-duplicate candidate after `best`, preferring one with an interval."""
        distinct_candidates = [
            candidate
            for candidate in self.candidates[1:]
            if self.group.get_canonical_name(candidate.name) == candidate.name
        ]
        return min(
            distinct_candidates, key=lambda candidate: candidate.ratio_low is None, default=None
        )

    @property
    def default_candidate(self) -> CandidateResult | None:
        """The candidate with the first value of each axis, or None if it is not ranked."""
        return next(
            (
                candidate
                for candidate in self.candidates
                if candidate.name == next(iter(self.group.cases))
            ),
            None,
        )

    @property
    def has_intervals(self) -> bool:
        """Whether there is a winner, and the runner-up, if any, has an interval."""
        return bool(self.best) and (not self.runner_up or self.runner_up.ratio_low is not None)

    @property
    def is_confirmed(self) -> bool:
        """Whether the winner `has_intervals`, and every other candidate ties or is slower."""
        return self.has_intervals and all(
            candidate.verdict != "inconclusive" for candidate in self.candidates
        )

    @property
    def has_failed(self) -> bool:
        """Whether there is no best candidate. False if "skipped" is the only kind of rejection."""
        is_skipped = {rejection.kind for rejection in self.rejections.values()} == {"skipped"}
        return not self.best and not is_skipped


def find_confirmation_batches(group: CandidateGroup) -> dict[Batch, dict[str, Trial]]:
    """Return the latest consecutive batches of `group` that have the same incumbent.

    The incumbent is the best candidate at the start of a batch, so these batches ran after it was
    selected. Return no batches if the last batch has no incumbent, or if the incumbent has been
    rejected.
    """
    batches = group.batches
    if (
        not batches
        or not (incumbent := [*batches][-1].incumbent)
        or incumbent in group.find_rejections()
    ):
        return {}
    latest_batches = takewhile(lambda batch: batch.incumbent == incumbent, reversed(batches))
    return {batch: batches[batch] for batch in latest_batches}


def evaluate_group(group: CandidateGroup) -> TuningResult:
    """Select the best candidate of `group`, and compare the other ranked candidates with it.

    The best candidate is the incumbent of the confirmation batches if there are any, and otherwise
    the candidate with the best score.
    """
    scores = group.rank_candidates()
    rejections = group.find_rejections()
    confirmation_batches = find_confirmation_batches(group)
    if not scores:
        return TuningResult(group, [], rejections, 0)
    best_name = next((batch.incumbent for batch in confirmation_batches), next(iter(scores)))
    best_trials = [
        trials[best_name] for trials in confirmation_batches.values() if best_name in trials
    ]
    best_value = _estimate_metric(group, best_name, best_trials)
    intervals = _estimate_cost_ratios(group, best_name, confirmation_batches.values())

    def evaluate_candidate(name: str) -> CandidateResult:
        if name == best_name:
            return CandidateResult(name, "best", best_value, 1)
        if (canonical_name := group.get_canonical_name(name)) == best_name:
            return CandidateResult(name, "tie", best_value, 1, 1, 1)
        # The interval of the scores is not reported, because those samples selected the winner.
        score_interval = scores[canonical_name].compare_with(scores[best_name])
        interval = intervals.get(canonical_name, replace(score_interval, half_width=None))
        # Machine noise does not affect a counter that is not a speed.
        half_width = score_interval.half_width if group.metric.is_speed else 0
        tested_interval = (
            replace(interval, half_width=half_width) if interval.half_width is None else interval
        )
        verdict = classify_interval(*tested_interval.bounds, group.record.tolerance)
        ratio = math.exp(interval.log_ratio)
        value = best_value * group.metric.to_cost(ratio)
        if not group.metric.is_speed or not best_value:
            value = _estimate_metric(group, canonical_name)
        return CandidateResult(
            name, _VERDICTS.get(verdict, "inconclusive"), value, ratio, *interval.bounds
        )

    names = (
        name
        for name in group.cases
        if name not in rejections and group.get_canonical_name(name) in scores
    )
    candidates = sorted(
        map(evaluate_candidate, names),
        key=lambda candidate: (candidate.verdict != "best", candidate.ratio),
    )
    return TuningResult(group, candidates, rejections, len(confirmation_batches))


def _estimate_metric(group: CandidateGroup, name: str, trials: Sequence[Trial] = ()) -> float:
    """Return the median value of candidate `name` over `trials`, by default over all trials."""
    return statistics.median(
        estimate_value(group.get_values(name, trial))
        for trial in trials or group.cases[name].trials
    )


def _estimate_cost_ratios(
    group: CandidateGroup, best_name: str, batches: Iterable[dict[str, Trial]]
) -> dict[str, Interval]:
    """Estimate each candidate's log cost ratio to `best_name`, keyed by candidate name.

    Only the `batches` that contain both the candidate and `best_name` are used.
    """
    log_ratios_by_name: dict[str, list[float]] = {}
    for scores in (
        score_batch(group.compute_costs(trials)) for trials in batches if best_name in trials
    ):
        for name in scores.keys() - {best_name}:
            log_ratios_by_name.setdefault(name, []).append(
                scores[name].log_cost - scores[best_name].log_cost
            )
    return {
        name: compute_interval(log_ratios, ALPHA / len(log_ratios_by_name))
        for name, log_ratios in log_ratios_by_name.items()
    }
