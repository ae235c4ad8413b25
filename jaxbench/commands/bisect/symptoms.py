"""Identify the symptom that a bisection searches for, and test whether a point has that symptom.

A symptom is a slowdown, a failure, or a wrong or changed output. A point is a commit or a release
in the searched history.
"""

import math
from dataclasses import replace
from typing import Literal

from jaxbench.analysis.metrics import make_metric
from jaxbench.commands.bisect.state import BisectionStep, PointComparison, Symptom
from jaxbench.results.record import CaseRecord, Record
from jaxbench.stats.paired import ALPHA_FRACTION, compute_min_rounds
from jaxbench.stats.verdicts import Interval, classify_interval

_SEVERITY_ORDER = ("wrong", "differs", "failed", "slower")  # The most severe symptom is first.
# The number of rounds without a crash that is required to classify a point as good, keyed by
# `is_strict`. One round is not enough, because a crash may be intermittent.
MIN_CRASH_FREE_ROUNDS = {False: 2, True: 6}
STRICT_ALPHA_FRACTION = 0.15
PARTIAL_STEP = BisectionStep("bad", "has only a part of the slowdown", is_partial=True)


def get_cost_sign(record: Record) -> int:
    """Return the factor, 1 or -1, that converts between a log ratio and a log cost ratio."""
    return -1 if make_metric(record.metric, better=record.better).higher_is_better else 1


def estimate_cost_ratio(record: Record, case: CaseRecord, is_strict: bool = True) -> Interval:
    """Estimate the log cost ratio of `case`, which is positive for a regression.

    `is_strict` selects a lower error rate.
    """
    alpha_fraction = STRICT_ALPHA_FRACTION if is_strict else ALPHA_FRACTION
    estimate = case.estimate_ratio(record.metric, record.tested_row_count, alpha_fraction)
    return replace(estimate, log_ratio=estimate.log_ratio * get_cost_sign(record))


def has_intervals(record: Record) -> bool:
    """Return whether every case with the highest trial count has a confidence interval.

    The other cases are no longer being timed. An interval counts only once it has enough rounds to
    exclude a ratio of 1, since a slow case exceeds any time limit before that.
    """
    max_trial_count = max(len(case.trials) for case in record.cases)
    alpha_fraction = STRICT_ALPHA_FRACTION / ALPHA_FRACTION  # see `estimate_ratio`
    if max_trial_count < compute_min_rounds(record.tested_row_count, alpha_fraction):
        return False
    active_cases = (case for case in record.cases if len(case.trials) == max_trial_count)
    return all(estimate_cost_ratio(record, case).half_width is not None for case in active_cases)


def is_slower(record: Record, cost_interval: Interval) -> bool:
    return classify_interval(*cost_interval.bounds, record.tolerance) == "slower"


def find_symptoms(record: Record) -> list[Symptom]:
    """Return the symptom of each case that regressed and has no fault on the before side.

    Symptoms are sorted by severity, and then by the size of the slowdown, largest first.
    """
    symptoms = []
    for case in _list_comparable_cases(record):
        if symptom := _find_failure_symptom(case):
            symptoms.append(symptom)
        elif is_slower(record, cost_interval := estimate_cost_ratio(record, case)):
            symptoms.append(Symptom("slower", case.name, gap=cost_interval.log_ratio))
    return sorted(symptoms, key=lambda symptom: (_SEVERITY_ORDER.index(symptom.kind), -symptom.gap))


def has_clear_symptom(record: Record) -> bool:
    """Return whether a case fails, or the largest slowdown is known to within half of its size."""
    cases = _list_comparable_cases(record)
    intervals = (estimate_cost_ratio(record, case) for case in cases)
    largest = max(intervals, key=lambda interval: interval.log_ratio, default=Interval(0, None))
    is_precise = is_slower(record, largest) and 2 * (largest.half_width or 0) <= largest.log_ratio
    return is_precise or any(map(_find_failure_symptom, cases))


def _list_comparable_cases(record: Record) -> list[CaseRecord]:
    return [
        case
        for case in record.cases
        if (before := case.metadata[0]) and case.metadata[1] and not before.fault
    ]


def _find_failure_symptom(case: CaseRecord) -> Symptom | None:
    """Return the "wrong", "failed" or "differs" symptom of the after side of `case`, or None."""
    before, after = case.metadata
    if after and after.fault and after.error is not None:
        # A guard failure is not a regression if the before side's JAX release cannot run the guard.
        if after.fault.kind == "misdeclared" and before and not before.is_guarded:
            return None
        kind: Literal["wrong", "failed"] = "wrong" if after.check == "wrong" else "failed"
        return Symptom(kind, case.name, after.error, after.fault.cause)
    return Symptom("differs", case.name, case.note) if case.output_status == "differ" else None


def classify_point(
    comparison: PointComparison, symptom: Symptom, is_strict: bool
) -> BisectionStep | None:
    """Classify the after side of `comparison` as good, bad or skipped with respect to `symptom`.

    Return None if more rounds are required. `is_strict` requires more evidence: more rounds without
    a crash, or a lower error rate for a slowdown.
    """
    if load_fault := comparison.load_fault:
        matches_symptom = symptom.kind == "unloadable" and load_fault.cause == symptom.cause
        return BisectionStep(
            "bad" if matches_symptom else "skipped", f"does not load: {load_fault.message}"
        )
    if symptom.kind == "unloadable":
        return BisectionStep("good")
    # Skip the point if a file of the good revision is missing from it. The point would otherwise be
    # timed with the working tree's copy of that file.
    good_revision_files = (
        comparison.record.fingerprints[0].keys() - comparison.record.overlay_files[0]
    )
    if missing_files := good_revision_files.intersection(comparison.record.overlay_files[1]):
        return BisectionStep("skipped", f"has no {min(missing_files)}")
    [case] = comparison.record.cases
    before, after = case.metadata
    if not after or after.skip is not None:
        return BisectionStep(
            "skipped", f"skips the case: {after.skip}" if after else "has no such case"
        )
    if not before or (before.error is not None and before.check != "wrong"):
        reason = f"the good side failed: {before and before.error}"
        return BisectionStep("skipped", reason, may_change=True)
    if failure := _find_failure_symptom(case):
        matches_symptom = failure.kind == symptom.kind
        if symptom.kind == "failed":
            matches_symptom = matches_symptom and failure.cause == symptom.cause
        # A different failure makes the point skipped, with one exception: in a search for a crash,
        # a point with a wrong or changed output did not crash, so it is good.
        if matches_symptom or symptom.kind != "failed" or failure.kind == "failed":
            return BisectionStep("bad" if matches_symptom else "skipped", failure.error)
        return BisectionStep("good", failure.error)
    if not case.trials:
        return None
    if symptom.kind == "slower":
        return classify_slowdown(comparison.record, symptom.gap, is_strict)
    if symptom.kind == "failed":
        return (
            BisectionStep("good") if len(case.trials) >= MIN_CRASH_FREE_ROUNDS[is_strict] else None
        )
    is_correct = (
        after.check == "passed" if symptom.kind == "wrong" else case.output_status == "equal"
    )
    is_correct = is_correct or before.check == after.check == "passed"
    return (
        BisectionStep("good")
        if is_correct
        else BisectionStep("skipped", case.note or "the case has no check")
    )


def classify_slowdown(record: Record, log_slowdown: float, is_strict: bool) -> BisectionStep | None:
    """Classify the after side of `record` in a search for a slowdown of size `log_slowdown`.

    The point is compared with half of the slowdown, which takes far fewer rounds than showing that
    two points are equally fast. Return None if more rounds are required. `is_strict` selects a
    lower error rate.
    """
    cost_interval = estimate_cost_ratio(record, record.cases[0], is_strict)
    centered_interval = replace(cost_interval, log_ratio=cost_interval.log_ratio - log_slowdown / 2)
    verdict = classify_interval(*centered_interval.bounds, -math.expm1(-log_slowdown / 8))
    step = {"faster": BisectionStep("good"), "slower": BisectionStep("bad"), "same": PARTIAL_STEP}
    return add_ratio_to_step(step[verdict], record, cost_interval) if verdict in step else None


def add_ratio_to_step(
    step: BisectionStep, record: Record, cost_estimate: Interval
) -> BisectionStep:
    """Return a copy of `step` with the after / before ratio and bounds from `cost_estimate`."""
    estimate = replace(cost_estimate, log_ratio=cost_estimate.log_ratio * get_cost_sign(record))
    low, high = estimate.bounds
    ratio = math.exp(estimate.log_ratio) if estimate.round_count else None
    return replace(step, ratio=ratio, ratio_low=low, ratio_high=high)
