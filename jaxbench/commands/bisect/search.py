"""Searches a history for the first bad point.

A point is a commit or a package version. It is bad if it shows the symptom, which is the regression
found between the two ends of the history.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from jaxbench.analysis.compare_paired import compare_paired_run
from jaxbench.commands.bisect import symptoms
from jaxbench.commands.bisect.comparator import ComparisonRequest, PointComparator
from jaxbench.commands.bisect.state import (
    BisectionResult,
    BisectionState,
    BisectionStep,
    PointComparison,
    StepVerdict,
    Symptom,
)
from jaxbench.errors import UsageError
from jaxbench.results.record import Record
from jaxbench.sides.history import History
from jaxbench.text import print_message

STRICT_TIME_FACTOR = 3  # multiplies the time limit of a point that is measured again


class BisectionSearch:
    """A bisection of `history` that stores its progress in `state`.

    `step_seconds` is the time limit of one comparison. `on_step` is called with each point after
    that point is classified.
    """

    def __init__(
        self,
        history: History,
        comparator: PointComparator,
        state: BisectionState,
        step_seconds: float,
        on_step: Callable[[str], None],
    ) -> None:
        self._history, self._comparator, self._state = history, comparator, state
        self._step_seconds, self._on_step = step_seconds, on_step
        self._remeasured_points: set[str] = set()

    def find_first_bad_point(self) -> BisectionResult:
        """Search for the first bad point, and confirm it against the last good point."""
        good_end, bad_end = self._history.good, self._history.bad
        if not self._state.symptom:
            end_comparison = self._compare_ends()
            if not self._state.symptom:
                return BisectionResult("no difference", end_comparison, good_end, bad_end)
        points = self._history.list_points(good_end, bad_end)
        if points[0] != good_end and self._classify_point(points[0]) == "bad":
            raise UsageError(
                f"{self._history.shorten_point(points[0])}, the merge base of --good and --bad, is "
                "already bad, so the good branch has a fix that the bad one lacks. "
                "Pass an older commit as --good."
            )
        while True:
            last_good_point, *skipped_points, first_bad_point = self._locate_change(
                points if points[0] == good_end else [good_end, *points]
            )
            if self._remeasure_points(
                [point for point in skipped_points if self._state.steps[point].ratio]
            ):
                continue
            comparison, is_confirmed = self._confirm_change(last_good_point, first_bad_point)
            if is_confirmed:
                return BisectionResult(
                    "hidden" if skipped_points else "confirmed",
                    comparison,
                    last_good_point,
                    first_bad_point,
                    skipped_points,
                )
            if not self._remeasure_points([last_good_point, first_bad_point]):
                return BisectionResult(
                    "unconfirmed", comparison, last_good_point, first_bad_point, skipped_points
                )

    @property
    def _symptom(self) -> Symptom:
        assert self._state.symptom
        return self._state.symptom

    def _compare_ends(self) -> PointComparison:
        """Compare the bad end of the history with the good end, and return the comparison.

        If there are symptoms, store the first symptom and the step of the bad end in the state.
        """
        history, state = self._history, self._state
        print_message(
            f"comparing {history.shorten_point(history.bad)} with "
            f"{history.shorten_point(history.good)}"
        )
        request = ComparisonRequest(None, symptoms.has_clear_symptom, self._step_seconds)
        comparison = self._comparator.compare_points(history.good, history.bad, request)
        if fault := comparison.load_fault:
            end_symptoms = [Symptom("unloadable", error=fault.message, cause=fault.cause)]
        elif not (end_symptoms := symptoms.find_symptoms(comparison.record)):
            return comparison
        state.symptom = end_symptoms[0]
        state.other_cases = [symptom.case for symptom in end_symptoms[1:]]
        state.end_ratios = {
            row.name: [row.ratio, row.ratio_low, row.ratio_high, row.verdict]
            for row in ([] if fault else compare_paired_run(comparison.record).rows)
        }
        step = BisectionStep("bad", end_symptoms[0].error, pairs=comparison.record.round_count)
        if end_symptoms[0].kind == "slower":
            case = next(
                case for case in comparison.record.cases if case.name == end_symptoms[0].case
            )
            step = symptoms.add_ratio_to_step(
                step, comparison.record, symptoms.estimate_cost_ratio(comparison.record, case)
            )
        state.steps[history.bad] = step
        self._on_step(history.bad)
        return comparison

    def _locate_change(self, points: list[str]) -> list[str]:
        """Return the last good point, any skipped points, and the first bad point.

        If the first bad point of `points` is a merge, also search the first merged branch whose tip
        is not good and that can be searched.
        """
        narrowed_points = self._narrow_range(points)
        *_, predecessor, merge = narrowed_points
        for parent in self._history.list_parents(merge):
            if parent in points or self._classify_point(parent) == "good":
                continue
            with suppress(_UnsearchableBranchError):
                return self._locate_change_in_branch(
                    narrowed_points[0], self._list_branch_points(predecessor, parent), merge
                )
        return narrowed_points

    def _list_branch_points(self, predecessor: str, tip: str) -> list[str]:
        """Return the points from the merge base of `predecessor` and `tip` up to `tip`.

        Raise _UnsearchableBranchError if there is no merge base, or if the merge base is bad.
        """
        try:
            branch_points = self._history.list_points(predecessor, tip)
        except UsageError:  # the histories are unrelated, as in a subtree merge
            raise _UnsearchableBranchError from None
        if self._classify_point(branch_points[0]) == "bad":
            raise _UnsearchableBranchError
        return branch_points

    def _locate_change_in_branch(
        self, last_good_point: str, branch_points: list[str], merge: str
    ) -> list[str]:
        """Search `branch_points` and then `merge`. The result is as in `_locate_change`.

        If the first of `branch_points` is not good, the search starts at `last_good_point`.
        """
        points = [
            *[last_good_point] * (self._classify_point(branch_points[0]) != "good"),
            *branch_points,
            merge,
        ]
        narrowed_points = self._narrow_range(points)
        return narrowed_points if narrowed_points[-1] == merge else self._locate_change(points)

    def _narrow_range(self, points: list[str]) -> list[str]:
        """Bisect `points` until only skipped points lie between a good point and a bad point.

        `points` must start with a good point and end with a bad point. Return the remaining range.
        """
        steps = self._state.steps
        while True:
            verdicts = [
                "good",
                *(steps[point].place if point in steps else None for point in points[1:]),
            ]
            bad_index = verdicts.index("bad")
            good_index = max(index for index in range(bad_index) if verdicts[index] == "good")
            points = points[good_index : bad_index + 1]
            untested_ranges = [
                list(group)
                for is_untested, group in groupby(points[1:], lambda point: point not in steps)
                if is_untested
            ]
            if not untested_ranges:
                return points
            print_message(f"{len(points) - 1} {self._history.noun}s left")
            # Test the middle of the longest untested range. This avoids the neighbors of a skipped
            # point, which are likely to be untestable too.
            longest_range = max(untested_ranges, key=len)
            self._classify_point(longest_range[len(longest_range) // 2])

    def _classify_point(self, point: str) -> StepVerdict:
        """Return "good", "bad" or "skipped" for `point`. Measure it unless a result is stored."""
        if point == self._history.good:
            return "good"
        if point not in self._state.steps:
            self._state.steps[point] = step = self._measure_point(
                point, point in self._remeasured_points
            )
            if step.is_partial:
                self._symptom.gap /= 2
            self._on_step(point)
        return self._state.steps[point].place

    def _measure_point(self, point: str, is_strict: bool) -> BisectionStep:
        """Compare `point` with the good end, and return its step; "skipped" if it does not build.

        `is_strict` selects a stricter criterion and a longer time limit.
        """
        try:
            self._comparator.prepare_point(point)
        except UsageError as error:
            return BisectionStep("skipped", str(error), may_change=point.startswith("pip:"))
        symptom = self._symptom
        time_limit_seconds = self._step_seconds * (STRICT_TIME_FACTOR if is_strict else 1)
        request = ComparisonRequest(
            symptom.case,
            lambda record: (
                symptoms.classify_point(PointComparison(record), symptom, is_strict) is not None
            ),
            time_limit_seconds,
            log_threshold=self._comparator.cost_sign * symptom.gap / 2
            if symptom.kind == "slower"
            else math.inf,
        )
        comparison = self._comparator.compare_points(self._history.good, point, request)
        record = comparison.record
        if not (step := symptoms.classify_point(comparison, symptom, is_strict)):
            step = BisectionStep("skipped", "inconclusive: increase --step-budget", may_change=True)
            cost_interval = symptoms.estimate_cost_ratio(record, record.cases[0], is_strict)
            if symptom.kind == "slower" and symptoms.is_slower(record, cost_interval):
                step = symptoms.PARTIAL_STEP  # it is not good, although its size is uncertain
            step = symptoms.add_ratio_to_step(step, record, cost_interval)
            if symptom.kind == "failed":  # the comparison ended without the failure
                step = BisectionStep("good")
        return replace(step, pairs=record.round_count, is_strict=is_strict)

    def _remeasure_points(self, points: list[str]) -> bool:
        """Measure `points` again in strict mode, and return whether any point was measured.

        Omit the ends of the history, points without a stored step, and points that were already
        measured in strict mode.
        """
        steps = self._state.steps
        eligible_points = [
            point for point in points if point in steps and point != self._history.bad
        ]
        eligible_points = [
            point
            for point in eligible_points
            if not steps[point].is_strict and point not in self._remeasured_points
        ]
        for point in eligible_points:
            print_message(
                f"measuring {self._history.shorten_point(point)} again, with a longer time limit"
            )
            del steps[point]
            self._remeasured_points.add(point)
            self._classify_point(point)
        return bool(eligible_points)

    def _confirm_change(self, before_point: str, after_point: str) -> tuple[PointComparison, bool]:
        """Compare the two points. Return the comparison, and whether it shows the symptom.

        New samples are taken, because the samples that selected these points are biased.
        """
        symptom, shorten_point = self._symptom, self._history.shorten_point
        print_message(
            f"confirming {shorten_point(after_point)} against {shorten_point(before_point)}"
        )

        def is_conclusive(record: Record) -> bool:
            if symptom.kind != "slower":
                return (
                    symptoms.classify_point(PointComparison(record), symptom, is_strict=True)
                    is not None
                )
            return symptoms.has_clear_symptom(record)

        comparison = self._comparator.compare_points(
            before_point,
            after_point,
            ComparisonRequest(symptom.case, is_conclusive, self._step_seconds),
        )
        if symptom.kind == "slower":
            return comparison, any(
                new_symptom.kind == "slower"
                for new_symptom in symptoms.find_symptoms(comparison.record)
            )
        step = symptoms.classify_point(comparison, symptom, is_strict=True)
        return comparison, step is not None and step.place == "bad"


class _UnsearchableBranchError(Exception):
    """The merged branch cannot be searched, so the merge commit is reported instead."""
