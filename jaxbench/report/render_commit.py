"""Renders a comparison for a commit message. `results/read_commit.py` parses this format."""

import math
import textwrap
from collections.abc import Iterator

from jaxbench.analysis.comparison import Comparison, ComparisonRow
from jaxbench.report.comparison_layout import format_factor, has_max_error_changed
from jaxbench.report.render_console import align_columns
from jaxbench.text import (
    MAX_LINE_WIDTH,
    MAX_TABLE_ROWS,
    escape_unprintable,
    format_count,
    format_list,
    format_number,
    format_quantity,
)

_REPORTED_DIFFERENCE_PREFIXES = (
    "settings.",
    "env.",
    "threads.",
    "controls.",
    "output dtype",
    "matmul",
    "64-bit",
)
_VERDICT_MARKERS = {"same": "=", "inconclusive": "?", "unconfirmed": "?"}


def render_commit(comparison: Comparison) -> str:
    header = [
        line
        for text in _generate_header_sentences(comparison)
        for line in textwrap.wrap(escape_unprintable(text), MAX_LINE_WIDTH, break_on_hyphens=False)
    ]
    body = _render_matrix(comparison) or _render_table(comparison)
    # git treats a line that starts with # as a comment, so indent such a line.
    return "".join(
        f"{' ' * line.startswith('#')}{line.rstrip()}\n" for line in (*header, "", *body)
    )


def _generate_header_sentences(comparison: Comparison) -> Iterator[str]:
    metric, rows = comparison.metric, comparison.rows
    direction = "higher" if metric.higher_is_better else "lower"
    yield f"Measured: {metric.title}, where {direction} is better."
    environment = dict.fromkeys(("Device", "Versions"), "not recorded") | comparison.environment
    yield from (f"{label}: {text}." for label, text in environment.items())
    for name, before, after in comparison.differences:
        if name.startswith(_REPORTED_DIFFERENCE_PREFIXES):
            yield f"Differs: {name}, {before} → {after}."
    verdict_counts = ", ".join(
        f"{count:,} {verdict}" for verdict, count in comparison.verdict_counts.items()
    )
    yield f"Verdicts: {verdict_counts}."
    if comparison.geomean and len(rows) > 1:
        yield f"Geometric mean: {format_factor(comparison.geomean, metric)}."
    if error_pairs := [row.counters["max_error"] for row in rows if has_max_error_changed(row)]:
        before, after = (
            format_quantity(max(pair[side_index] or 0 for pair in error_pairs), "error")
            for side_index in (0, 1)
        )
        count_text = format_count(len(error_pairs), "row")
        yield f"max_error changed in {count_text}, at most: {before} → {after}."
    if unverified_count := sum(row.is_unverified for row in comparison.comparable_rows):
        yield f"Output unverified: {format_count(unverified_count, 'row')}."
    if unawaited_names := [row.name for row in rows if row.has_unawaited_work]:
        names_text = format_list(unawaited_names)
        yield f"Unwaited, so the time excludes some work: {names_text}."
    if comparison.is_after_truncated:
        yield "Incomplete: the after run is truncated."


def _render_table(comparison: Comparison) -> list[str]:
    unit = comparison.metric.unit
    rows = [["case", "before", "after", "change"]]
    for row in comparison.rows:
        values = format_quantity(row.before, unit), format_quantity(row.after, unit)
        rows.append([escape_unprintable(row.name), *values, _format_change(row, comparison)])
    value_lines = align_columns([row[1:] for row in rows], ">><")
    name_width = MAX_LINE_WIDTH - max(map(len, value_lines)) - 2
    name_width = max((len(row[0]) for row in rows if len(row[0]) <= name_width), default=0)
    padded_names = align_columns(
        [[row[0] if len(row[0]) <= name_width else ""] for row in rows], "<"
    )
    lines = []
    for (name, *_), padded_name, value_line in zip(rows, padded_names, value_lines, strict=True):
        if len(name) > name_width:
            lines.append(name)
        lines.append(f"{padded_name}  {value_line}")
    if "unconfirmed" in comparison.verdict_counts:
        lines += ["", "? marks what is not confirmed."]
    return lines


def _format_change(row: ComparisonRow, comparison: Comparison) -> str:
    if not row.ratio:
        return row.verdict
    text = format_factor(row.ratio, comparison.metric)
    if row.ratio_high and (half_width_percent := 100 * (row.ratio_high / row.ratio - 1)):
        text += f" ±{math.ceil(10 * half_width_percent) / 10:g}%"
    if row.verdict not in ("faster", "slower"):
        text += "?" if row.verdict == "unconfirmed" else f", {row.verdict}"
    return text


def _render_matrix(comparison: Comparison) -> list[str]:
    """Return the lines of a speed-up matrix.

    Return [] unless all of these conditions hold:

    - There are more than `MAX_TABLE_ROWS` rows, and they form a single two-dimensional grid.
    - The parser can reconstruct each case name from the name pattern and the two axis labels.
    - No case name contains a space or an unprintable character.
    - No line exceeds `MAX_LINE_WIDTH`.
    """
    rows, metric = comparison.rows, comparison.metric
    grids = [grid for family in comparison.families for grid in family.iter_slices()]
    if len(rows) <= MAX_TABLE_ROWS or len(grids) != 1 or len(grids[0].cells) < len(rows):
        return []
    [grid], split_names = grids, [row.name.split("/") for row in rows]
    name_pattern = "/".join(
        segments[0] if len(set(segments)) == 1 else segments[0][: segments[0].find(":") + 1] + "*"
        for segments in zip(*split_names, strict=False)
    )
    expected_names = {
        labels: name_pattern.replace("*", labels[0], 1).replace("*", labels[1], 1)
        for labels in grid.cells
    }
    if any(
        expected_names[labels] != row.name or not _is_single_word(row.name)
        for labels, row in grid.cells.items()
    ):
        return []
    is_unconfirmed = all(row.verdict == "unconfirmed" for row in comparison.comparable_rows)

    def format_cell(row: ComparisonRow | None) -> str:
        if not row or not row.comparable_ratio:
            return row.verdict if row else "-"
        marker = "" if is_unconfirmed else _VERDICT_MARKERS.get(row.verdict, "")
        return format_number(1 / metric.to_cost(row.comparable_ratio)) + marker

    cells = [[f"{grid.row_axis}\\{grid.column_axis}", *grid.column_labels]]
    for row_label in grid.row_labels:
        cells.append(
            [
                row_label,
                *(format_cell(grid.cells.get((row_label, label))) for label in grid.column_labels),
            ]
        )
    lines = align_columns(cells, ">" * len(cells[0]))
    better_label, worse_label = metric.change_labels
    legend = "None is confirmed." if is_unconfirmed else "= marks same, and ? inconclusive."
    caption = [
        f"Speed-ups of {name_pattern}",
        f"Above 1 is {better_label}, and below 1 {worse_label}. {legend}",
    ]
    return [*caption, *lines] if max(map(len, lines + caption)) <= MAX_LINE_WIDTH else []


def _is_single_word(name: str) -> bool:
    return name.isprintable() and " " not in name
