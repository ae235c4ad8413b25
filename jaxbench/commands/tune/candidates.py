"""Group the candidates of a tuning search, and determine which candidates are correct."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jaxbench.analysis.grids import GridPoint
from jaxbench.analysis.metrics import TIME_TITLES, Metric, make_metric
from jaxbench.commands.tune.scores import Costs, Score, fit_scores
from jaxbench.results.record import (
    Batch,
    CaseRecord,
    Record,
    Trial,
    group_trials_by_batch,
    make_positive,
)
from jaxbench.stats.samples import MIN_ROBUST_SAMPLES, estimate_value
from jaxbench.text import format_count, join_notes

# An equivalence class is a set of candidates with equal outputs. If no candidate passed a check,
# a class with at least this fraction of the candidates is presumed correct.
SUPERMAJORITY_FRACTION = 0.75
_UNVERIFIED_REMEDY = "pass expect= or check= to Case, with inputs on which a wrong output fails it"


class Rejection(NamedTuple):
    """The reason why a candidate is excluded from the ranking."""

    kind: str  # A `Fault.kind`, "differs" or "unverified".
    cause: str  # The message for the report.


@dataclass(eq=False)
class CandidateGroup:
    """Cases that differ only in the tuned axes. Each case is a candidate."""

    name: str
    family: str
    axes: dict[str, str]  # The label of each axis that is not tuned.
    cases: dict[str, CaseRecord]
    record: Record

    @property
    def batches(self) -> dict[Batch, dict[str, Trial]]:
        """The trials of each batch by candidate name, oldest batch first."""
        return group_trials_by_batch(self.cases.values())

    @property
    def metric(self) -> Metric:
        return make_metric(self.record.metric, better=self.record.better)

    @property
    def default_name(self) -> str:
        """The canonical name of the default candidate, which has the first value of each axis."""
        return self.get_canonical_name(next(iter(self.cases)))

    def get_tuned_axes(self, name: str) -> dict[str, str]:
        """Return the label of each tuned axis for the candidate `name`."""
        return {axis: self.cases[name].axes[axis] for axis in self.record.tuned_axes}

    def format_label(self, name: str) -> str:
        return "/".join(f"{axis}:{label}" for axis, label in self.get_tuned_axes(name).items())

    def get_canonical_name(self, name: str) -> str:
        """Return the name of the candidate that `name` duplicates, or else `name` itself."""
        metadata = self.cases[name].candidate_metadata
        return (metadata and metadata.duplicate_of) or name

    def list_unevaluated_names(self) -> list[str]:
        """Return the candidates that have not been timed, have no fault and are not duplicates."""
        tried_names = {name for name, case in self.cases.items() if case.trials} | {
            *self._find_faults()
        }
        return [
            name
            for name in self.cases
            if name not in tried_names and self.get_canonical_name(name) == name
        ]

    def get_values(self, name: str, trial: Trial) -> list[float]:
        """Return the values of the metric in `trial`, which belongs to the candidate `name`."""
        return next(iter(self.cases[name].get_trial_samples(trial, self.record.metric)), [])

    def compute_costs(self, trials: Mapping[str, Trial]) -> Costs:
        """Return the metric's values in `trials` as positive costs, for which lower is better."""
        metric, costs = self.metric, {}
        for name, trial in trials.items():
            values = self.get_values(name, trial)
            if len(values) == 1 and metric.name not in TIME_TITLES:  # a counter needs one reading
                values = values * MIN_ROBUST_SAMPLES
            costs[name] = [metric.to_cost(make_positive(value)) for value in values]
        return costs

    def rank_candidates(self) -> dict[str, Score]:
        """Return the scores of unrejected candidates, best first, with ties broken by wall time."""
        batches, rejections = self.batches, self.find_rejections()
        costs = [
            self.compute_costs({name: trials[name] for name in trials if name not in rejections})
            for trials in batches.values()
        ]
        scores = fit_scores(costs, [set(batch.disturbed_names) for batch in batches])

        def get_sort_key(name: str) -> tuple[float, float]:
            [wall_times_ns] = self.cases[name].trials[-1].samples["real_time"]
            return round(scores[name].log_cost, 4), estimate_value(wall_times_ns)

        return {name: scores[name] for name in sorted(scores, key=get_sort_key)}

    def list_unbeaten_names(self, ranked_names: Collection[str]) -> list[str]:
        """Return the `ranked_names` that never shared a batch with a candidate ranked above them.

        Their rank is not reliable, because the machine's speed differs between batches.
        """
        ranks, beaten_names = {name: rank for rank, name in enumerate(ranked_names)}, set[str]()
        for trials in self.batches.values():
            beaten_names.update(sorted(ranks.keys() & trials, key=ranks.__getitem__)[1:])
        return [name for name in ranks if name not in beaten_names]

    def find_rejections(self) -> dict[str, Rejection]:
        """Return the rejection of each candidate with a fault or an unaccepted output, by name.

        A duplicate is also rejected if the candidate that it duplicates is rejected.
        """
        rejections = self._find_output_mismatches() | self._find_faults()
        canonical_names = {name: self.get_canonical_name(name) for name in self.cases}
        return {
            name: rejections.get(name) or rejections[canonical_name]
            for name, canonical_name in canonical_names.items()
            if name in rejections or canonical_name in rejections
        }

    def build_equivalence_classes(self) -> dict[str, list[CaseRecord]]:
        """Group the candidates with equal outputs, keyed by the name of a representative."""
        classes = defaultdict(list)
        for case in self.cases.values():
            if case.candidate_metadata and case.candidate_metadata.equivalence_class:
                classes[case.candidate_metadata.equivalence_class].append(case)
        return classes

    def _find_faults(self) -> dict[str, Rejection]:
        faults = (
            (name, case.metadata[0] and case.metadata[0].fault) for name, case in self.cases.items()
        )
        return {name: Rejection(fault.kind, fault.message) for name, fault in faults if fault}

    def _find_output_mismatches(self) -> dict[str, Rejection]:
        """Return a rejection for each candidate outside the accepted equivalence classes.

        A class is accepted if any member passed a check. If no class has such a member,
        `_select_majority_classes` selects the accepted class.
        """
        classes = list(self.build_equivalence_classes().values())
        accepted_classes = [
            members
            for members in classes
            if any(
                case.candidate_metadata and case.candidate_metadata.is_checked for case in members
            )
        ]
        accepted_classes = accepted_classes or _select_majority_classes(classes)
        rejected_cases = [
            case
            for members in classes
            if not any(members is accepted_class for accepted_class in accepted_classes)
            for case in members
        ]
        uncompared_cases = [case for case in rejected_cases if case.note and not case.output_status]
        if not accepted_classes:
            cause = next((case.note for case in uncompared_cases + rejected_cases if case.note), "")
            if not uncompared_cases:
                cause = f"cannot determine which of {len(classes)} outputs is correct ({cause})"
            return {
                case.name: Rejection("unverified", f"{cause}; {_UNVERIFIED_REMEDY}")
                for case in rejected_cases
            }
        count_text = format_count(sum(map(len, accepted_classes)), "candidate")
        cause = (
            f"its output differs from that of {count_text}, including "
            f"{self.format_label(accepted_classes[0][0].name)}"
        )
        rejections = {
            case.name: Rejection("differs", join_notes(cause, case.note)) for case in rejected_cases
        }
        return rejections | {
            case.name: Rejection("unverified", f"{case.note}; {_UNVERIFIED_REMEDY}")
            for case in uncompared_cases
        }


def _select_majority_classes(classes: list[list[CaseRecord]]) -> list[list[CaseRecord]]:
    """Return a list of the one equivalence class that is presumed correct, or an empty list.

    If `classes` has only one class, that class is returned. Otherwise the largest class must have
    several members. It must also either contain at least `SUPERMAJORITY_FRACTION` of the
    candidates, or be larger than every other class and precede all other classes with several
    members.

    A simple majority is not enough, because incorrect candidates that omit the same trailing
    elements also have equal outputs.
    """
    multi_member_classes = [members for members in classes if len(members) > 1]
    if len(classes) == 1 or not multi_member_classes:
        return classes if len(classes) == 1 else []
    largest_class = max(multi_member_classes, key=len)
    has_supermajority = len(largest_class) >= SUPERMAJORITY_FRACTION * sum(map(len, classes))
    is_first_largest = all(
        len(multi_member_classes[0]) > len(members) for members in multi_member_classes[1:]
    )
    return [largest_class] if is_first_largest or has_supermajority else []


def group_candidates(record: Record) -> list[CandidateGroup]:
    """Group the cases of `record` by family and by the labels of the axes that are not tuned."""
    groups: dict[str, CandidateGroup] = {}
    for case in record.cases:
        name = GridPoint(case.family, case.axes).format_name_without(*record.tuned_axes)
        if name not in groups:
            axes = {
                axis: label for axis, label in case.axes.items() if axis not in record.tuned_axes
            }
            groups[name] = CandidateGroup(name, case.family, axes, {}, record)
        groups[name].cases[case.name] = case
    return list(groups.values())
