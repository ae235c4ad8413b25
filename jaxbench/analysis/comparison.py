"""The data model of a before/after report, independent of how its rows were measured."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import geometric_mean
from typing import Any, NamedTuple, get_args

from jaxbench.analysis.cases import CaseFault
from jaxbench.analysis.differences import Difference
from jaxbench.analysis.grids import FamilyGrid, GridPoint, build_family_grids, parse_grid_point
from jaxbench.analysis.metrics import WALL_TIME, Metric
from jaxbench.results.record import SIDES, Record
from jaxbench.results.rows import UNWAITED_TAG
from jaxbench.sides.definitions import is_redefined
from jaxbench.stats.verdicts import (
    COMPARABLE_VERDICTS,
    DEFAULT_TOLERANCE,
    FAILURE_VERDICTS,
    Verdict,
)
from jaxbench.text import join_notes

ValuePair = tuple[float | None, float | None]  # (before, after)
_SEVERITY_ORDER = ("wrong", "failed", "skipped")  # The most severe verdict is first.


class GateResult(NamedTuple):
    """The result of checking a comparison against its thresholds."""

    passed: bool
    message: str
    # False if the gate fails only because a row's `saved_ratio` exceeds its limit, and no digest
    # verifies that the new measurement used the same inputs as the saved runs.
    is_conclusive: bool = True

    def to_json(self) -> dict[str, Any]:
        return {"passed": self.passed, "message": self.message}


@dataclass(frozen=True, slots=True)
class ComparisonRow:
    """The comparison of one case. `before` and `after` are in the unit of the compared metric."""

    name: str
    verdict: Verdict
    before: float | None = None
    after: float | None = None
    ratio: float | None = None  # Always after / before, even if higher is better.
    ratio_low: float | None = None
    ratio_high: float | None = None
    note: str = ""  # An error, a skip reason, or the remedy for an inconclusive verdict.
    has_only_before_failure: bool = False  # A fixed case, which is not a gate failure.
    is_only_after_skipped: bool = False
    is_unverified: bool = False  # No check or comparison has verified the output.
    has_unawaited_work: bool = False  # A side's loop does not wait for its results.
    grid_point: GridPoint | None = None  # If None, the axes are parsed from `name`.
    compile_ns: ValuePair = (None, None)
    program_changed: bool | None = None  # Whether the compiled programs differ. None if unknown.
    shared_process: bool | None = None  # Whether both sides ran in one process. None if unpaired.
    saved_ratio: float | None = None  # See `CaseRecord.saved_ratio`.
    # The other counters, by name. `make_metric` infers the unit of each from its name.
    counters: dict[str, ValuePair] = field(default_factory=dict)

    @property
    def comparable_ratio(self) -> float | None:
        """`ratio` if the verdict is one of `COMPARABLE_VERDICTS`, and otherwise None."""
        return self.ratio if self.verdict in COMPARABLE_VERDICTS else None

    @property
    def is_missing_after(self) -> bool:
        """Whether the case was removed, or only its after side was skipped or has no value."""
        is_counter_missing = (
            self.verdict == "skipped" and self.before is not None and self.after is None
        )
        return self.verdict == "removed" or self.is_only_after_skipped or is_counter_missing

    @property
    def has_zero_value(self) -> bool:
        """Whether the row is slower, faster or same without a ratio, because a value is zero."""
        return self.ratio is None and self.verdict in ("slower", "faster", "same")


def build_fault_fields(before: CaseFault | None, after: CaseFault | None) -> dict[str, Any]:
    """Return the `ComparisonRow` fields for the faults `before` and `after`.

    At least one fault must not be None. The verdict is that of the more severe fault.
    """
    faults = {side: fault for side, fault in zip(SIDES, (before, after), strict=True) if fault}
    verdict = min((kind for kind, _ in faults.values()), key=_SEVERITY_ORDER.index)
    note = "; ".join(f"{side}: {message}" for side, (_, message) in faults.items())
    if after and before == after:
        note = f"both sides: {after[1]}"
    is_fixed = verdict != "skipped" and not after
    fields = {"verdict": verdict, "note": note, "has_only_before_failure": is_fixed}
    return fields | {"is_only_after_skipped": verdict == "skipped" and not before}


def build_note_fields(
    leading_note: str, before: list[str] | None, after: list[str] | None
) -> dict[str, Any]:
    """Return the `ComparisonRow` fields that combine `leading_note` with the notes of each side."""
    all_notes = (*(before or ()), *(after or ()))
    return {
        "note": join_notes(leading_note, *merge_notes(before, after)),
        "has_unawaited_work": any(note.startswith(UNWAITED_TAG) for note in all_notes),
    }


def merge_notes(before: list[str] | None, after: list[str] | None) -> list[str]:
    """Return the distinct notes of two sides, each of which is None if its notes are unknown.

    A note is prefixed with its side if the other side is known not to have it.
    """
    notes_by_side = {
        side: notes for side, notes in zip(SIDES, (before, after), strict=True) if notes is not None
    }
    merged_notes = (
        note
        if all(note in other_notes for other_notes in notes_by_side.values())
        else f"{side}: {note}"
        for side, notes in notes_by_side.items()
        for note in notes
    )
    return list(dict.fromkeys(merged_notes))


@dataclass(frozen=True)
class Comparison:
    """The rows of a before/after report, with their settings, warnings and notes."""

    rows: list[ComparisonRow]
    before_label: str = "before"
    after_label: str = "after"
    metric: Metric = WALL_TIME
    tolerance: float = DEFAULT_TOLERANCE  # A fraction, not a percentage.
    warnings: list[str] = field(default_factory=list)  # Highlighted at the top of the report.
    differences: list[Difference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # The measurement method and its limitations.
    command: str = ""  # A command that measures the inconclusive and unconfirmed rows again.
    is_after_truncated: bool = False  # The after run was interrupted, or its file is truncated.
    # The before and after definitions of each bench file. They show whether an edit to the bench
    # file removed a case.
    definitions: Sequence[tuple[Mapping[str, str], Mapping[str, str]]] = ()
    has_all_cases: bool | None = None  # Whether `rows` covers every case. None if unknown.
    environment: dict[str, str] = field(default_factory=dict)  # The device and library versions.
    gate: GateResult | None = None
    record: Record | None = None  # None unless the run was paired.

    @cached_property
    def verdict_counts(self) -> dict[Verdict, int]:
        counts = Counter(row.verdict for row in self.rows)
        return {verdict: counts[verdict] for verdict in get_args(Verdict) if counts[verdict]}

    @cached_property
    def comparable_rows(self) -> list[ComparisonRow]:
        """The rows that have a `comparable_ratio`, best first."""
        rows = [row for row in self.rows if row.comparable_ratio]
        return sorted(rows, key=lambda row: self.metric.to_cost(row.ratio or 1))

    def is_redefined(self, row: ComparisonRow) -> bool:
        """Return whether the definition of `row`'s family differs between the sides."""
        family = (row.grid_point or parse_grid_point(row.name)).family
        definition_pairs = [
            pair for pair in self.definitions if family in pair[0]
        ] or self.definitions
        return any(is_redefined(family, *pair) for pair in definition_pairs)

    @property
    def has_values(self) -> bool:
        """Whether any row has comparable values on both sides."""
        return bool(self.comparable_rows) or any(row.has_zero_value for row in self.rows)

    @cached_property
    def geomean(self) -> float | None:
        """The geometric mean of the ratios of `comparable_rows`, or None if there are none."""
        ratios = [row.ratio or 1 for row in self.comparable_rows]
        return geometric_mean(ratios) if ratios else None

    @cached_property
    def failed_rows(self) -> list[ComparisonRow]:
        return [row for row in self.rows if row.verdict in FAILURE_VERDICTS]

    @cached_property
    def families(self) -> list[FamilyGrid[ComparisonRow]]:
        return build_family_grids(
            (row.grid_point or parse_grid_point(row.name), row) for row in self.rows
        )
