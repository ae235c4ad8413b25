"""Group the rows of a run by case."""

import math
import re
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

from jaxbench.analysis.metrics import BACKWARD_TIME, Metric
from jaxbench.results.rows import BACKWARD_AXES, BACKWARD_SUFFIX, Row, RowDetails, Run

_CLOCK_SUFFIX_PATTERN = re.compile(r"/(?:real|process)_time(?=/|$)")

CaseFault = tuple[Literal["wrong", "failed", "skipped"], str]  # (verdict, message)


@dataclass(frozen=True, slots=True)
class CaseRows:
    """The result rows of one case."""

    name: str
    rows: list[Row]  # One row per repetition.
    aggregates: dict[str, Row]  # The "mean" and "median" rows, where present.

    @property
    def details(self) -> RowDetails | None:
        return (self.rows or list(self.aggregates.values()))[0].details

    @property
    def notes(self) -> list[str]:
        rows = self.rows or self.aggregates.values()
        return list(dict.fromkeys(note for row in rows for note in row.notes))

    @property
    def is_unchecked(self) -> bool:
        """Whether the output is recorded as unchecked. Only jaxbench's JSON format records this."""
        return self.details is not None and self.details.check == "unchecked"

    @property
    def fault(self) -> CaseFault | None:
        """The reason why the case has no comparable time, or None.

        The case has a fault if any repetition is wrong, has an error, or has a negative or
        non-finite time. The case is skipped only if every repetition is skipped.
        """
        rows = self.rows or list(self.aggregates.values())
        for row in rows:
            if row.details and row.details.check == "wrong":
                return "wrong", row.error or "the output is wrong"
        for row in rows:
            if row.error is not None:
                return "failed", row.error or "an error occurred"
        if all(row.skip is not None for row in rows):
            return "skipped", rows[0].skip or "no reason given"
        for row in rows:
            if row.skip is None and not 0 <= (row.real_ns or 0) < math.inf:
                return "failed", f"real_time is {row.real_ns}, which is negative or not finite"
        return None

    def derive_backward_case(self) -> "CaseRows | None":
        """Return a case whose wall time is `backward_ns`, or None if there is no valid value."""
        if self.fault or not self.compute_values(BACKWARD_TIME):
            return None

        def derive_row(row: Row) -> Row:
            details = row.details and replace(
                row.details,
                axes=row.details.axes | BACKWARD_AXES,
                program=row.details.backward_program,
                notes=[],
            )
            return Row(name, BACKWARD_TIME.get_value(row), details=details)

        name = self.name + BACKWARD_SUFFIX
        aggregates = {kind: derive_row(row) for kind, row in self.aggregates.items()}
        return CaseRows(name, list(map(derive_row, self.rows)), aggregates)

    def compute_values(self, metric: Metric, use_mean: bool = False) -> list[float]:
        """Return the median of the finite values of `metric` for each process that has any.

        With `use_mean`, or if the case has only aggregate rows, return only the result of
        `compute_mean`, or an empty list if that is None.
        """
        if use_mean or not self.rows:
            return [] if (mean := self.compute_mean(metric)) is None else [mean]
        values_by_process: dict[str | None, list[float]] = {}
        for row in self.rows:
            if (value := metric.get_value(row)) is not None and math.isfinite(value):
                process_id = row.details.process if row.details else None
                values_by_process.setdefault(process_id, []).append(value)
        return [median(values) for values in values_by_process.values()]

    def compute_mean(self, metric: Metric) -> float | None:
        """Return the mean of the finite values of `metric`, or None if there are none.

        If the case has only aggregate rows, return the value of the mean row, or else of the median
        row.
        """
        rows = self.rows or [self.aggregates.get("mean") or self.aggregates["median"]]
        values = [
            value
            for row in rows
            if (value := metric.get_value(row)) is not None and math.isfinite(value)
        ]
        return sum(values) / len(values) if values else None


def group_rows_by_case(run: Run) -> dict[str, CaseRows]:
    """Return the rows of `run` by case name, omitting aggregates other than mean and median."""
    cases: dict[str, CaseRows] = {}
    for row in run.rows:
        if row.aggregate not in (None, "mean", "median"):
            continue
        case = cases.setdefault(row.name, CaseRows(row.name, [], {}))
        if row.aggregate:
            case.aggregates[row.aggregate] = row
        else:
            case.rows.append(row)
    return cases


def strip_clock_suffixes(name: str) -> str:
    """Return `name` without /real_time and /process_time.

    These suffixes only identify the clock that determined the iteration count.
    """
    return _CLOCK_SUFFIX_PATTERN.sub("", name)
