"""Builds the report of a bisection, as a document for a bug report and as JSON."""

import math
import platform
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from jaxbench.analysis.compare_paired import compare_paired_run
from jaxbench.analysis.comparison import Comparison, ComparisonRow
from jaxbench.commands.bisect.state import BisectionResult, BisectionState, BisectionStep
from jaxbench.report.comparison_layout import build_comparison_table, serialize_comparison_row
from jaxbench.report.document import Document, Table, TableLine, drop_empty_tables
from jaxbench.report.program_changes import compare_operation_counts, diff_programs
from jaxbench.text import (
    MAX_TEXT_LENGTH,
    format_count,
    format_list,
    format_number,
    format_quantity,
    format_ratio,
)

MAX_DIFF_LINES = 80
_SYMPTOM_DESCRIPTIONS = {
    "slower": "became slower",
    "wrong": "became wrong",
    "differs": "changed its output",
    "failed": "began to fail",
    "unloadable": "stopped loading",
}


def format_ratio_with_interval(result: BisectionStep | ComparisonRow) -> str:
    low, high = result.ratio_low, result.ratio_high
    return format_ratio(result.ratio) + (
        f" ({format_number(low)}–{format_number(high)})" if low and high else ""
    )


@dataclass(frozen=True)
class BisectionReport:
    """A finished bisection, with methods that convert it to each output format."""

    state: BisectionState
    result: BisectionResult
    point_noun: str  # "commit" or "release"
    shorten_point: Callable[[str], str]  # returns a point's short label
    describe_point: Callable[[str], str]  # returns the text that follows a point in the summary
    command: str  # a command line that compares `result.last_good` with `result.first_bad`

    @cached_property
    def _comparison(self) -> Comparison:
        return compare_paired_run(self.result.comparison.record)

    @cached_property
    def diff(self) -> str:
        """The unified diff of the two points' compiled programs, or "" if there is no symptom."""
        symptom = self.state.symptom
        return diff_programs(symptom.case, self.result.comparison.hlo_texts) if symptom else ""

    @property
    def title(self) -> str:
        result, symptom = self.result, self.state.symptom
        good_label, bad_label = (
            self.shorten_point(result.last_good),
            self.shorten_point(result.first_bad),
        )
        if not symptom:
            return (
                f"Nothing to bisect: no case is shown to be worse in {bad_label} than "
                f"in {good_label}"
            )
        description = f"{symptom.case or 'The bench file'} {_SYMPTOM_DESCRIPTIONS[symptom.kind]}"
        if result.status == "confirmed":
            return f"{description} in {bad_label}"
        if result.status == "hidden":
            return f"{description} in {bad_label}, or in a skipped {self.point_noun} just before it"
        return f"{description}, but no single {self.point_noun} is confirmed as the cause"

    def to_document(self) -> Document:
        comparison = self._comparison
        side_labels = [
            self.shorten_point(self.result.last_good),
            self.shorten_point(self.result.first_bad),
        ]
        metric, tolerance = comparison.metric, comparison.tolerance
        measurement_table = build_comparison_table(
            "Measurement", side_labels, comparison.rows, metric, tolerance
        )
        return Document(
            title=self.title,
            warnings=self._collect_warnings(),
            differences=[
                f"{name}: {before} → {after}"
                for name, before, after in comparison.differences
                if not name.startswith("git")
            ],
            summary=self._build_summary(),
            notes=[*self._collect_notes(), "To reproduce:"],
            command=self.command,
            tables=drop_empty_tables(
                measurement_table,
                self._build_ends_table(),
                self._build_operations_table(),
                self._build_steps_table(),
            ),
        )

    def format_diff_markdown(self) -> str:
        """Return `diff`, truncated, as a collapsed Markdown section. Return "" if it is empty."""
        if not (lines := [line[:MAX_TEXT_LENGTH] for line in self.diff.splitlines()]):
            return ""
        title = "Diff of the compiled program"
        if len(lines) > MAX_DIFF_LINES:
            title += f": {MAX_DIFF_LINES} of {len(lines):,} lines (--hlo-diff FILE saves all)"
        text = "\n".join(lines[:MAX_DIFF_LINES])
        fence = "``" + max(re.findall("`+", text), key=len, default="`")
        code_block = f"{fence}diff\n{text}\n{fence}"
        return f"\n<details><summary>{title}</summary>\n\n{code_block}\n\n</details>\n"

    def to_json(self) -> dict[str, Any]:
        result, symptom, comparison = self.result, self.state.symptom, self._comparison
        is_time = comparison.metric.unit == "ns"
        return {
            "culprit": result.culprit,
            "status": result.status,
            "last_good": result.last_good,
            "first_bad": result.first_bad if symptom else None,
            "skipped_between": result.skipped_points,
            "case": (symptom and symptom.case) or None,
            "symptom": symptom and symptom.kind,
            "other_cases": self.state.other_cases,
            "command": self.command,
            "warnings": self._collect_warnings(),
            "notes": self._collect_notes(),
            "differences": [difference._asdict() for difference in comparison.differences],
            "rows": [serialize_comparison_row(row, is_time) for row in comparison.rows],
            "steps": [
                {"side": point, **asdict(step)} for point, step in self.state.reported_steps.items()
            ],
            "ends": [
                dict(
                    zip(
                        ("name", "ratio", "ratio_low", "ratio_high", "verdict"),
                        (name, *fields),
                        strict=True,
                    )
                )
                for name, fields in self.state.end_ratios.items()
            ],
            "contexts": result.comparison.record.contexts,
            "operations": compare_operation_counts(result.comparison.hlo_texts) if symptom else {},
            "hlo_diff": self.diff,
        }

    def _collect_warnings(self) -> list[str]:
        result, warnings = self.result, []
        if result.skipped_points:
            skipped_labels = list(map(self.shorten_point, result.skipped_points))
            warnings.append(
                f"{format_count(len(skipped_labels), self.point_noun)} between the last good "
                "and the first bad could not be classified, and may contain the cause: "
                f"{format_list(skipped_labels)}."
            )
        if result.status == "unconfirmed":
            warnings.append(
                f"The search ended at {self.shorten_point(result.first_bad)}, but a direct "
                "comparison with its predecessor does not show the change. The change may be "
                "spread over many small steps, or the machine may be too noisy: try --cores 1 or a "
                "larger --step-budget."
            )
        if result.status == "no difference" and "inconclusive" in self._comparison.verdict_counts:
            warnings.append("Some rows are inconclusive: try --cores 1 or a larger --step-budget.")
        return warnings + self._comparison.warnings

    def _build_summary(self) -> list[tuple[str, str]]:
        result, symptom, record = self.result, self.state.symptom, self.result.comparison.record
        summary = []
        if symptom:
            for label, point in ("First bad", result.first_bad), ("Last good", result.last_good):
                summary.append((label, f"{point} {self.describe_point(point)}".strip()))
        if symptom and symptom.kind != "slower":
            summary.append(("Error", self.state.steps[result.first_bad].reason))
        elif symptom and self._comparison.rows and (row := self._comparison.rows[0]).ratio:
            metric = self._comparison.metric
            values = " → ".join(
                format_quantity(value, metric.unit) for value in (row.before, row.after)
            )
            summary.append(
                ("Ratio", f"{format_ratio_with_interval(row)} in {metric.title}, {values}")
            )
        if symptom and len(result.comparison.hlo_texts) > 1 and all(result.comparison.hlo_texts):
            summary.append(("Compiled program", "changed" if self.diff else "identical"))
        machine_details = [platform.platform()]
        if context := record.contexts[1].get("jaxbench"):
            versions = {**context["versions"], "jaxbench": context["version"]}
            summary.append(
                ("Versions", ", ".join(f"{name} {version}" for name, version in versions.items()))
            )
            machine_details[:0] = [
                context["device"]["kind"],
                format_count(context["threads"]["cores"], "core"),
            ]
        return [*summary, ("Machine", ", ".join(machine_details))]

    def _collect_notes(self) -> list[str]:
        notes, rows = list(self.result.comparison.record.notes), self._comparison.rows
        endpoint_step = next(iter(self.state.steps.values()), None)
        first_bad_ratio = rows[0].ratio if rows else None
        total_ratio = endpoint_step.ratio if endpoint_step and self.result.culprit else None
        if (
            first_bad_ratio
            and total_ratio
            and math.log(first_bad_ratio) / math.log(total_ratio) < 2 / 3
        ):
            notes.append(
                f"This {self.point_noun} explains only a part of the ratio of "
                f"{format_ratio(total_ratio)} between the endpoints. To find the remaining change, "
                f"bisect the {self.point_noun}s before and after it."
            )
        if self.point_noun == "release" and self.state.symptom:
            notes.append(
                "Yanked releases, pre-releases and releases for other Python versions are excluded."
            )
        if other_cases := format_list(self.state.other_cases):
            notes.append(f"Also worse at the bad endpoint, but not bisected: {other_cases}.")
        return notes

    def _build_operations_table(self) -> Table:
        changes = (
            compare_operation_counts(self.result.comparison.hlo_texts) if self.state.symptom else {}
        )
        lines = [
            TableLine([name, str(before), str(after)]) for name, (before, after) in changes.items()
        ]
        columns = ["operation", "before", "after"]
        return Table("Changes in the compiled program", columns, "<>>", lines)

    def _build_ends_table(self) -> Table:
        lines = [
            TableLine(
                [name, format_ratio_with_interval(BisectionStep("bad", "", *ratios)), verdict]
            )
            for name, (*ratios, verdict) in self.state.end_ratios.items()
            if len(self.state.end_ratios) > 1
        ]
        return Table("Every case, between the ends", ["case", "ratio", "verdict"], "<><", lines)

    def _build_steps_table(self) -> Table:
        lines = []
        for point, step in self.state.reported_steps.items():
            cells = [
                self.shorten_point(point),
                format_ratio_with_interval(step),
                str(step.pairs),
                step.place,
            ]
            lines.append(TableLine(cells, note=step.reason))
        columns = [self.point_noun, "ratio", "rounds", "place"]
        return Table("Steps, against the good end", columns, "<>><", lines, is_collapsed=True)
