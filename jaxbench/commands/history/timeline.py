"""The data model of the `history` report."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxbench.analysis.comparison import Comparison, ComparisonRow, GateResult
from jaxbench.analysis.gate import evaluate_gate
from jaxbench.analysis.metrics import Metric
from jaxbench.analysis.thresholds import Thresholds
from jaxbench.errors import UsageError
from jaxbench.stats.chain import LevelChange
from jaxbench.stats.verdicts import Verdict


@dataclass(frozen=True)
class TimelinePoint:
    """A commit in a store, or a saved run."""

    side: str  # The point as a value of --before or --after: "git:HASH" or "saved:FILE".
    label: str  # The short hash, or the name of the saved run.
    # The commit's subject line. For a saved run of a clean working tree, "at commit HASH".
    subject: str
    date: str  # YYYY-MM-DD
    machine: str  # The device and library versions.
    history_index: int  # The index among all commits, including those that were not measured.
    failure: str = ""  # Why the commit does not build or load, or empty if it does.
    # A `bisect` command for the same measurement conditions, without --good and --bad.
    bisect_command: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TimelineChange:
    """A step or a drift in one case. The indices in `level_change` refer to `Timeline.points`."""

    name: str
    level_change: LevelChange
    verdict: Verdict
    note: str = ""
    output_differs: bool = False  # The case's output changes between the same two points.

    @property
    def bounds(self) -> tuple[float, float] | tuple[None, None]:
        """The lower and upper bounds of the ratio, or (None, None) without an interval."""
        log_ratio, half_width = self.level_change.log_ratio, self.level_change.half_width
        return (
            (None, None)
            if half_width is None
            else (
                convert_log_to_ratio(log_ratio - half_width),
                convert_log_to_ratio(log_ratio + half_width),
            )
        )


@dataclass(frozen=True)
class CaseSeries:
    """The values of one case over a timeline."""

    total_change: ComparisonRow  # The change since `Timeline.since_index`.
    point_indices: np.ndarray  # The index in `Timeline.points` of each value.
    cumulative_log_ratios: np.ndarray  # Log ratios relative to the first point of the series.
    values: np.ndarray  # Absolute values, with NaN for a missing value.
    # The indices of the points whose ratio to the preceding point is unknown, because no paired run
    # spans the two points.
    unlinked_indices: list[int] = field(default_factory=list)


class MachineChange(NamedTuple):
    """A change of device or library versions at a timeline point."""

    point_index: int
    before: str
    after: str


@dataclass(frozen=True)
class Timeline:
    """A sequence of measured points, with the series and detected changes of every case."""

    title: str
    metric: Metric
    tolerance: float
    points: list[TimelinePoint]
    since_index: int  # The index of the point from which total changes are computed.
    series: list[CaseSeries]
    changes: list[TimelineChange]  # Sorted worst first.
    is_paired: bool  # True for a store of paired runs, and False for saved runs.
    warnings: list[str]
    notes: list[str]

    @property
    def machine_changes(self) -> list[MachineChange]:
        """The changes of device or library versions after `since_index`."""
        machines = [
            (index, point.machine) for index, point in enumerate(self.points) if point.machine
        ]
        transitions = ((index, before, after) for (_, before), (index, after) in pairwise(machines))
        return [
            MachineChange(*transition)
            for transition in transitions
            if transition[1] != transition[2] and transition[0] > self.since_index
        ]

    def check_thresholds(self, thresholds: Thresholds) -> GateResult:
        """Return the result of checking each case's total change against `thresholds`.

        Removed and skipped cases are ignored. The gate fails if the last point does not build or
        load. Raise `UsageError` for a timeline of saved runs, unless `thresholds.trust_ratio` is
        set.
        """
        if (last_point := self.points[-1]).failure:
            return GateResult(
                False,
                f"{thresholds.title} failed: {last_point.label} does not run: {last_point.failure}",
            )
        if not self.is_paired and not thresholds.trust_ratio:
            raise UsageError(
                f"{thresholds.title} needs intervals, and a history of saved runs has none; "
                "add --trust-ratio"
            )
        # Cases are added and removed over time, so a removed or skipped case is not a failure.
        rows = [
            series.total_change
            for series in self.series
            if series.total_change.verdict not in ("removed", "skipped")
        ]
        comparison = Comparison(
            rows, metric=self.metric, tolerance=self.tolerance, has_all_cases=False
        )
        return evaluate_gate(comparison, thresholds)


def list_changes_since(
    changes: list[TimelineChange], metric: Metric, since_index: int
) -> list[TimelineChange]:
    """Return the `changes` that end after `since_index`, sorted worst first."""
    sign = 1 if metric.higher_is_better else -1
    recent_changes = (change for change in changes if change.level_change.last > since_index)
    return sorted(recent_changes, key=lambda change: sign * change.level_change.log_ratio)


def convert_log_to_ratio(log_ratio: float) -> float:
    """Return exp(`log_ratio`), with the exponent clamped to prevent overflow and underflow."""
    return math.exp(min(300, max(-300, log_ratio)))
