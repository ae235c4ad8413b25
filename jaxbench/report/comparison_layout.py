"""Builds the report of a comparison, as a document and as JSON."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from jaxbench.analysis.comparison import Comparison, ComparisonRow, ValuePair
from jaxbench.analysis.grids import GridSlice, parse_size
from jaxbench.analysis.metrics import MAX_ERROR, Metric, make_metric
from jaxbench.formats.stored import serialize_paired_record
from jaxbench.report.document import (
    Document,
    Highlight,
    LineChart,
    Matrix,
    MatrixCell,
    Table,
    TableLine,
    select_roofline_points,
)
from jaxbench.results.record import SIDES
from jaxbench.stats.verdicts import FAILURE_VERDICTS, Verdict
from jaxbench.text import (
    format_count,
    format_list,
    format_number,
    format_percent,
    format_quantity,
    format_ratio,
)

_HIGHLIGHTS: dict[str, Highlight] = {
    "faster": "good",
    "slower": "bad",
    **dict.fromkeys(FAILURE_VERDICTS, "failed"),
}


def build_comparison_document(comparison: Comparison) -> Document:
    rows, metric = comparison.rows, comparison.metric
    tables = [build_comparison_table("Cases", SIDES, rows, metric, comparison.tolerance)]
    if detailed_rows := [row for row in rows if _has_details(row)]:
        tables.append(_build_details_table(detailed_rows))
    grids = (grid for family in comparison.families for grid in family.iter_slices())
    return Document(
        title=f"{comparison.before_label} → {comparison.after_label}",
        warnings=_collect_warnings(comparison),
        differences=[
            f"{name}: {_shorten_hash(before)} → {_shorten_hash(after)}"
            for name, before, after in comparison.differences
        ],
        summary=_build_summary(comparison),
        notes=_collect_notes(comparison),
        command=comparison.command,
        matrices=[build_speedup_matrix(grid, f"{grid.name}: speed-up", metric) for grid in grids],
        tables=tables,
        line_charts=list(_build_line_charts(comparison)),
        roofline={
            side: select_roofline_points(
                (row.name, _get_counters(row, index)) for row in detailed_rows
            )
            for index, side in enumerate(SIDES)
        },
    )


def serialize_comparison(comparison: Comparison) -> dict[str, Any]:
    is_time = comparison.metric.unit == "ns"
    fields: dict[str, Any] = {
        "before": comparison.before_label,
        "after": comparison.after_label,
        "metric": comparison.metric.name,
        "higher_is_better": comparison.metric.higher_is_better,
        "tolerance": comparison.tolerance,
        **{label.lower(): text for label, text in comparison.environment.items()},
        "geomean": comparison.geomean,
        "counts": comparison.verdict_counts,
        "warnings": _collect_warnings(comparison),
        "differences": [difference._asdict() for difference in comparison.differences],
        "notes": _collect_notes(comparison),
        "command": comparison.command or None,
        "rows": [serialize_comparison_row(row, is_time) for row in comparison.rows],
    }
    if comparison.record:
        fields["paired"] = serialize_paired_record(comparison.record)
    return fields | ({"gate": comparison.gate.to_json()} if comparison.gate else {})


def serialize_comparison_row(row: ComparisonRow, is_time: bool = True) -> dict[str, Any]:
    """Return the JSON of `row`. `is_time` is whether its values are in nanoseconds."""
    fields: dict[str, Any] = {
        "name": row.name,
        "before_ns": row.before if is_time else None,
        "after_ns": row.after if is_time else None,
        "ratio": row.ratio,
        "ratio_low": row.ratio_low,
        "ratio_high": row.ratio_high,
        "verdict": row.verdict,
    }
    if not is_time:
        fields |= {"before": row.before, "after": row.after}
    if row.note:
        fields["note"] = row.note
    if row.is_unverified and row.comparable_ratio:
        fields["unverified"] = True
    if row.compile_ns != (None, None):
        fields["before_compile_ns"], fields["after_compile_ns"] = row.compile_ns
    if row.program_changed is not None:
        fields["program_changed"] = row.program_changed
    if row.shared_process is not None:
        fields["shared_process"] = row.shared_process
    if row.counters:
        fields["counters"] = {
            name: {"before": before, "after": after}
            for name, (before, after) in row.counters.items()
        }
    return fields


def build_speedup_matrix(grid: GridSlice[ComparisonRow], title: str, metric: Metric) -> Matrix:
    rows = [row for row in grid.cells.values() if row.comparable_ratio]
    unconfirmed_names = {row.name for row in rows if row.verdict in ("unconfirmed", "inconclusive")}
    caption = "Above 1 is {}, and below 1 {}.".format(*metric.change_labels)
    if unconfirmed_names and len(unconfirmed_names) == len(rows):
        caption += " None is confirmed."
        unconfirmed_names.clear()
    elif unconfirmed_names:
        caption += " ? marks what is not confirmed."

    def build_cell(row: ComparisonRow | None) -> MatrixCell:
        if row is None:
            return MatrixCell("")
        highlight = _HIGHLIGHTS.get(row.verdict, "")
        if not row.comparable_ratio:
            return MatrixCell(row.verdict, highlight=highlight, tooltip=f"{row.name} {row.note}")
        speedup = 1 / metric.to_cost(row.comparable_ratio)
        text = f"{speedup:.2f}" if 0.1 <= speedup < 10 else format_number(speedup)
        tooltip = f"{row.name}: {_format_pair((row.before, row.after), metric.unit)}, {row.verdict}"
        return MatrixCell(
            f"{text}?" if row.name in unconfirmed_names else text, speedup, highlight, tooltip
        )

    matrix_rows = [
        (
            row_label,
            [build_cell(grid.cells.get((row_label, label))) for label in grid.column_labels],
        )
        for row_label in grid.row_labels
    ]
    corner_label = f"{grid.row_axis} \\ {grid.column_axis}"
    return Matrix(title, caption, corner_label, grid.column_labels, matrix_rows)


def build_comparison_table(
    title: str,
    side_labels: Sequence[str],
    rows: list[ComparisonRow],
    metric: Metric,
    tolerance: float,
) -> Table:
    has_intervals = any(row.ratio_low is not None for row in rows)
    has_error_column = any(map(has_max_error_changed, rows))

    def build_line(row: ComparisonRow) -> TableLine:
        ratio, low, high = row.ratio, row.ratio_low, row.ratio_high
        cells = [
            row.name,
            format_quantity(row.before, metric.unit),
            format_quantity(row.after, metric.unit),
        ]
        cells.append(format_ratio(ratio))
        sort_keys = [None, row.before, row.after, ratio]
        if has_intervals:
            interval = "exact" if low == high == 1 else f"{format_ratio(low)}–{format_ratio(high)}"
            cells.append(interval if ratio and low and high else "-")
            sort_keys.append(low if ratio else None)
        if has_error_column:
            max_error = _get_counters(row, 1).get(MAX_ERROR.name)
            cells.append(format_quantity(max_error, MAX_ERROR.unit))
            sort_keys.append(max_error)
        ratio = row.comparable_ratio
        speedup_bounds = (
            sorted(1 / metric.to_cost(bound) for bound in (low, high)) if low and high else []
        )
        verdict = _format_verdict(row, metric, tolerance)
        is_within_tolerance = ratio is not None and abs(ratio - 1) <= tolerance
        return TableLine(
            [*cells, verdict],
            [*sort_keys, _compute_verdict_sort_key(row, metric)],
            row.note,
            _HIGHLIGHTS.get(row.verdict, ""),
            row.verdict,
            is_collapsible=row.verdict == "same"
            or (is_within_tolerance and row.verdict not in _HIGHLIGHTS),
            abbreviation=f"{format_factor(ratio, metric)}?" if ratio and ":" in verdict else "",
            speedup_bar=(1 / metric.to_cost(ratio), *speedup_bounds) if ratio else (),
        )

    value_columns = (
        [*side_labels, "ratio", "interval"] if has_intervals else [*side_labels, "ratio"]
    )
    if has_error_column:
        value_columns.append(MAX_ERROR.name)
    alignments = "<" + ">" * len(value_columns) + "<"
    return Table(
        title, ["case", *value_columns, "verdict"], alignments, list(map(build_line, rows))
    )


def _compute_verdict_sort_key(row: ComparisonRow, metric: Metric) -> float:
    """Return a key that sorts from confirmed improvements to confirmed regressions.

    Rows without a comparable ratio sort last, unless the ratio is missing because a counter is 0.
    """
    log_cost = math.log(metric.to_cost(row.comparable_ratio or 1))
    verdict_ranks = {"faster": -2, "same": 0, "slower": 2}
    if row.comparable_ratio or row.has_zero_value:
        return verdict_ranks.get(row.verdict, math.copysign(1, log_cost)) + math.atan(log_cost) / 4
    return 3 + get_args(Verdict).index(row.verdict)


def has_max_error_changed(row: ComparisonRow) -> bool:
    """Return whether the two sides' `max_error` counters differ by more than a factor of 2."""
    before, after = (error or 0 for error in row.counters.get(MAX_ERROR.name, (0, 0)))
    return max(before, after) > 2 * min(before, after)


def _collect_notes(comparison: Comparison) -> list[str]:
    gate, notes = comparison.gate, list(comparison.notes)
    if gate and gate.passed:
        notes.insert(0, f"{gate.message}.")
    if comparison.command:
        paired_text, unpaired_text = "the pending rows", "the pending rows, run a paired comparison"
        if "saved:" in comparison.command and ";" not in comparison.command:
            unpaired_text = "the pending rows, add --confirm, or run"
        notes.append(f"To get verdicts for {paired_text if comparison.record else unpaired_text}:")
    return notes


def _collect_warnings(comparison: Comparison) -> list[str]:
    gate, warnings = comparison.gate, list(comparison.warnings)
    if gate and not gate.passed:
        warnings.insert(0, f"{gate.message}.")
    if failed_rows := comparison.failed_rows:
        failed_names_text = format_list([f"{row.name} ({row.verdict})" for row in failed_rows], 3)
        warnings.append(f"Left out of the geometric mean: {failed_names_text}.")
    if unawaited_names := [row.name for row in comparison.rows if row.has_unawaited_work]:
        warnings.append(
            f"Unwaited, so the time excludes some work: {format_list(unawaited_names, 3)}."
        )
    if not comparison.has_values:
        warnings.append("No row has a value to compare on both sides.")
    if (metric := comparison.metric).is_direction_inferred:
        direction, opposite_direction = (
            ("higher", "lower") if metric.higher_is_better else ("lower", "higher")
        )
        assumption = f"A {direction} {metric.name} is assumed to be better"
        warnings.append(f"{assumption}; if not, add --better {opposite_direction}.")
    return warnings


def _build_summary(comparison: Comparison) -> list[tuple[str, str]]:
    metric, tolerance, rows = comparison.metric, comparison.tolerance, comparison.comparable_rows
    verdict_counts = ", ".join(
        f"{count:,} {verdict}" for verdict, count in comparison.verdict_counts.items()
    )
    direction = "higher" if metric.higher_is_better else "lower"
    summary = [
        *comparison.environment.items(),
        ("Ratio", f"{metric.title}, after / before; {direction} is better"),
        ("Verdicts", f"{format_count(len(comparison.rows), 'row')}: {verdict_counts}"),
    ]
    if unconfirmed_ratios := [row.ratio or 1 for row in rows if row.verdict == "unconfirmed"]:
        changed_costs = [
            metric.to_cost(ratio) for ratio in unconfirmed_ratios if abs(ratio - 1) > tolerance
        ]
        better_count, (better_label, worse_label) = (
            sum(cost < 1 for cost in changed_costs),
            metric.change_labels,
        )
        changed_text = (
            f"{better_count:,} look {better_label}, "
            f"{len(changed_costs) - better_count:,} {worse_label}"
        )
        unchanged_text = (
            f"{len(unconfirmed_ratios) - len(changed_costs):,} within {format_percent(tolerance)}"
        )
        summary.append(("Unconfirmed", f"{changed_text}, {unchanged_text}"))
    program_rows = [row for row in comparison.rows if row.program_changed is not None]
    if program_rows and not comparison.record:
        changed_names = [row.name for row in program_rows if row.program_changed]
        names_text = (
            f": {format_list(changed_names, 3)}"
            if 0 < len(changed_names) < len(program_rows)
            else ""
        )
        count_text = f"{len(changed_names):,} of {format_count(len(program_rows), 'row')}"
        summary.append(("Program changed", f"in {count_text}{names_text}"))
    if geomean := comparison.geomean:
        details = f"{format_factor(geomean, metric)}, over {format_count(len(rows), 'row')}"
        if unverified_count := sum(row.is_unverified for row in rows):
            details += f"; output unverified in {unverified_count:,}"
        summary.append(("Geometric mean", f"{format_ratio(geomean)} ({details})"))
    return summary + list(_summarize_extremes(rows, metric) if len(rows) > 1 else ())


def _summarize_extremes(rows: list[ComparisonRow], metric: Metric) -> Iterator[tuple[str, str]]:
    """Yield (label, text) summary items for the best and the worst of `rows`.

    `rows` must be sorted best first. "Best" is the first confirmed improvement, and "Worst" the
    last confirmed regression. If either does not exist and the row at that end of `rows` is
    unconfirmed, yield that row as "Lowest ratio" or "Highest ratio" instead.
    """
    for label, verdict, ordered_rows in ("Best", "faster", rows), ("Worst", "slower", rows[::-1]):
        row = next((row for row in ordered_rows if row.verdict == verdict), None)
        if not row and ordered_rows[0].verdict == "unconfirmed":
            is_lowest = (label == "Best") != metric.higher_is_better
            label, row = f"{'Lowest' if is_lowest else 'Highest'} ratio", ordered_rows[0]
        if row and row.ratio:
            caveats = {
                "unconfirmed": row.verdict == "unconfirmed",
                "output unverified": row.is_unverified,
                "unwaited": row.has_unawaited_work,
            }
            details = ", ".join([format_factor(row.ratio, metric), *filter(caveats.get, caveats)])
            yield label, f"{format_ratio(row.ratio)} {row.name} ({details})"


def _shorten_hash(text: str) -> str:
    return text[:12] if re.fullmatch("[0-9a-f]{40,64}", text) else text


def format_factor(ratio: float, metric: Metric) -> str:
    """Format `ratio` as a factor and a direction, such as "1.25× faster".

    Return "level" if the factor rounds to 1.000.
    """
    cost = metric.to_cost(ratio)
    factor = max(cost, 1 / cost)
    if factor < 1.0005:
        return "level"
    factor_text = format_ratio(factor) if factor < 1.01 else format_number(factor)
    return f"{factor_text}× {metric.change_labels[cost > 1]}"


def _format_verdict(row: ComparisonRow, metric: Metric, tolerance: float) -> str:
    if row.ratio and row.verdict in ("faster", "slower"):
        return format_factor(row.ratio, metric)
    if row.ratio and row.verdict == "unconfirmed" and abs(row.ratio - 1) > tolerance:
        return f"unconfirmed: {format_factor(row.ratio, metric)}"
    if row.verdict in ("faster", "slower"):
        return metric.change_labels[row.verdict == "slower"]
    return row.verdict


def _format_pair(pair: ValuePair, unit: str) -> str:
    return (
        "-" if pair == (None, None) else " → ".join(format_quantity(value, unit) for value in pair)
    )


def _get_counters(row: ComparisonRow, side_index: int) -> dict[str, float | None]:
    return {key: pair[side_index] for key, pair in row.counters.items()}


def _has_details(row: ComparisonRow) -> bool:
    return row.compile_ns != (None, None) or row.program_changed is not None or bool(row.counters)


def _build_details_table(rows: list[ComparisonRow]) -> Table:
    """Return a table of the compile times, counters and program changes in `rows`."""
    units = {"compile time": "ns"} if any(row.compile_ns != (None, None) for row in rows) else {}
    for key in dict.fromkeys(key for row in rows for key in row.counters):
        units[key] = make_metric(key).unit
    has_programs = any(row.program_changed is not None for row in rows)
    lines = []
    for row in rows:
        pairs_by_key = {"compile time": row.compile_ns} | row.counters
        pairs = [pairs_by_key.get(key, (None, None)) for key in units]
        cells = [row.name, *map(_format_pair, pairs, units.values())]
        sort_keys = [None, *(after for _, after in pairs)]
        if has_programs:
            cells.append({True: "yes", False: "no", None: "unknown"}[row.program_changed])
            sort_keys.append(None)
        lines.append(TableLine(cells, sort_keys))
    value_columns = [*units, "program changed"] if has_programs else list(units)
    alignments = "<" + ">" * len(value_columns)
    return Table(
        "Details, before → after", ["case", *value_columns], alignments, lines, is_collapsed=True
    )


def _build_line_charts(comparison: Comparison) -> Iterator[LineChart]:
    for family in comparison.families:
        for sweep in family.iter_sweeps(family.numeric_axes[:1]):
            valid_points = (
                (label, row) for label, row in sweep.points if row.verdict not in FAILURE_VERDICTS
            )
            points = [(parse_size(label) or 0, row) for label, row in valid_points]
            series = {
                "before": [(size, row.before) for size, row in points if row.before],
                "after": [(size, row.after) for size, row in points if row.after],
            }
            if len(points) > 2:
                yield LineChart(sweep.name, sweep.axis, comparison.metric.unit, series)
