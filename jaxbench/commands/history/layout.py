"""Builds the report of `history`, as a document and as JSON."""

from collections import Counter
from typing import Any

import numpy as np

from jaxbench.analysis.comparison import ComparisonRow, GateResult
from jaxbench.analysis.suggestions import build_filter_regex, rewrite_command
from jaxbench.commands.history.timeline import (
    CaseSeries,
    Timeline,
    TimelineChange,
    convert_log_to_ratio,
)
from jaxbench.report.document import Document, Highlight, Table, TableLine, drop_empty_tables
from jaxbench.results.record import ZERO_SUBSTITUTE, is_unbounded_ratio
from jaxbench.stats.verdicts import FAILURE_VERDICTS
from jaxbench.text import (
    MAX_TABLE_ROWS,
    escape_unprintable,
    format_count,
    format_quantity,
    format_ratio,
    join_notes,
)

# The HTML report stores log ratios and log values as integer multiples of these resolutions.
LOG_RESOLUTION = 5e-4


def build_timeline_document(
    timeline: Timeline, gate: GateResult | None, include_charts: bool
) -> Document:
    """Build the report. The chart data is large, so it is computed only if `include_charts`."""
    tables = (
        _build_changes_table(timeline),
        _build_failed_cases_table(timeline),
        _build_machine_changes_table(timeline),
        _build_failed_commits_table(timeline),
    )
    return Document(
        f"History of {timeline.title}",
        timeline.warnings,
        summary=_build_summary(timeline) + ([("Gate", gate.message)] if gate else []),
        notes=[_describe_method(timeline), *timeline.notes],
        tables=drop_empty_tables(*tables, _build_totals_table(timeline)),
        series_data=_encode_series_data(timeline) if include_charts else None,
        width=100,
    )


def serialize_timeline(timeline: Timeline, gate: GateResult | None) -> dict[str, Any]:
    points = timeline.points

    def serialize_change(change: TimelineChange) -> dict[str, Any]:
        level_change, (low, high) = change.level_change, change.bounds
        return {
            **{"name": change.name, "kind": level_change.kind, "verdict": change.verdict},
            **{key: points[getattr(level_change, key)].side for key in ("before", "first", "last")},
            "commits": points[level_change.last].history_index
            - points[level_change.before].history_index,
            **_serialize_ratio(convert_log_to_ratio(level_change.log_ratio), low, high),
            **{"note": _format_note(change), "command": _suggest_bisect_command(timeline, change)},
        }

    def serialize_case(total_change: ComparisonRow) -> dict[str, Any]:
        fields = {
            "name": total_change.name,
            "verdict": total_change.verdict,
            "value": total_change.after,
        }
        return (
            fields
            | _serialize_ratio(total_change.ratio, total_change.ratio_low, total_change.ratio_high)
            | {"note": total_change.note}
        )

    point_keys = "side", "label", "subject", "date", "machine", "failure"
    return {
        "metric": timeline.metric.name,
        "tolerance": timeline.tolerance,
        "since": points[timeline.since_index].side,
        "gate": gate and gate.to_json(),
        "warnings": timeline.warnings,
        "notes": timeline.notes,
        "changes": list(map(serialize_change, timeline.changes)),
        "machine_changes": [
            {
                "first": points[change.point_index].side,
                "before": change.before,
                "after": change.after,
            }
            for change in timeline.machine_changes
        ],
        "cases": [serialize_case(series.total_change) for series in _sort_series(timeline)],
        "points": [{key: getattr(point, key) for key in point_keys} for point in points],
    }


def _build_summary(timeline: Timeline) -> list[tuple[str, str]]:
    first_point, last_point = timeline.points[timeline.since_index], timeline.points[-1]
    measured_count = sum(not point.failure for point in timeline.points[timeline.since_index :])
    range_text = (
        f"{first_point.label} ({first_point.date}) to {last_point.label} ({last_point.date})"
    )
    if timeline.is_paired:
        range_text = (
            f"{measured_count:,} measured of "
            f"{last_point.history_index - first_point.history_index + 1:,}, "
            f"from {range_text}"
        )
    else:
        range_text = f"{measured_count:,}, from {range_text}"
    change_counts = Counter(
        (_describe_direction(timeline, change.level_change.log_ratio), change.level_change.kind)
        for change in timeline.changes
    )
    changes_text = ", ".join(
        format_count(count, " ".join(kind)) for kind, count in change_counts.items()
    )
    verdict_counts = Counter(series.total_change.verdict for series in timeline.series)
    problem_counts = (
        f"{count:,} {verdict}"
        for verdict, count in verdict_counts.items()
        if verdict in (*FAILURE_VERDICTS, "removed", "skipped")
    )
    machine = next((point.machine for point in reversed(timeline.points) if point.machine), "-")
    machine_note = (
        f"after {format_count(len(timeline.machine_changes), 'change')}"
        if timeline.machine_changes
        else ""
    )
    return [
        ("Changes", changes_text or "none found"),
        ("Commits" if timeline.is_paired else "Runs", range_text),
        (
            "Cases",
            join_notes(f"{len(timeline.series):,}, by {timeline.metric.title}", *problem_counts),
        ),
        ("Machine", join_notes(machine, machine_note)),
    ]


def _describe_method(timeline: Timeline) -> str:
    if timeline.is_paired:
        return (
            "Each ratio is after / before, from commits that were timed interleaved on one "
            "machine. The intervals of the changes have 95% simultaneous confidence over the store."
        )
    return (
        "These runs were timed separately, so a step may be caused by the machine, and is "
        "unconfirmed. Use jaxbench track for confirmed ratios."
    )


def _is_worse(timeline: Timeline, log_ratio: float) -> bool:
    return (log_ratio > 0) != timeline.metric.higher_is_better


def _describe_direction(timeline: Timeline, log_ratio: float) -> str:
    """Return the metric's word for the direction of `log_ratio`, such as "faster" or "slower"."""
    return timeline.metric.change_labels[_is_worse(timeline, log_ratio)]


def _choose_highlight(timeline: Timeline, log_ratio: float) -> Highlight:
    return "bad" if _is_worse(timeline, log_ratio) else "good"


def _serialize_ratio(*values: float | None) -> dict[str, float | None]:
    """Return `values`, a ratio and its two bounds, as JSON fields.

    All three fields are None if the ratio satisfies `is_unbounded_ratio`. Such a ratio
    indicates a counter that changes to or from 0, because `ZERO_SUBSTITUTE` replaces the 0.
    """
    has_zero = values[0] and is_unbounded_ratio(values[0])
    keys = "ratio", "ratio_low", "ratio_high"
    return dict.fromkeys(keys) if has_zero else dict(zip(keys, values, strict=True))


def _format_ratio_cells(ratio: float | None, low: float | None, high: float | None) -> list[str]:
    if ratio and _serialize_ratio(ratio, low, high)["ratio"] is None:
        return ["from 0" if ratio > 1 else "to 0", "-"]
    return [
        format_ratio(ratio),
        "-" if low is None else f"{format_ratio(low)}–{format_ratio(high)}",
    ]


def _format_note(change: TimelineChange) -> str:
    return join_notes(change.note, "its output changes here too" if change.output_differs else "")


def _suggest_bisect_command(timeline: Timeline, change: TimelineChange) -> str:
    """Return a `bisect` command that locates `change`.

    Return "" unless `change` is a step that spans unmeasured commits, and its last point has a
    stored `bisect_command`.
    """
    start_point = timeline.points[change.level_change.before]
    end_point = timeline.points[change.level_change.last]
    unmeasured_count = (
        end_point.history_index
        - start_point.history_index
        - (change.level_change.last - change.level_change.before)
    )
    if change.level_change.kind != "step" or not unmeasured_count or not end_point.bisect_command:
        return ""
    is_improvement = not _is_worse(timeline, change.level_change.log_ratio)
    added_flags = [f"--good=git:{start_point.label}", f"--bad=git:{end_point.label}"]
    added_flags.append(f"--benchmark_filter={build_filter_regex([change.name])}")
    removed_flags = ["--benchmark_filter"]
    # Without --no-check, bisect would search for the output change instead of the step.
    if change.output_differs and "--no-check" not in end_point.bisect_command:
        added_flags.append("--no-check")
    if is_improvement:  # bisect searches for a regression, so invert the direction
        added_flags.append(f"--better={'lower' if timeline.metric.higher_is_better else 'higher'}")
        removed_flags.append("--better")
    return rewrite_command(end_point.bisect_command, added_flags, removed_flags, "--restart")


def _build_changes_table(timeline: Timeline) -> Table:
    lines, points = [], timeline.points
    for change in timeline.changes:
        level_change, ratio = (
            change.level_change,
            convert_log_to_ratio(change.level_change.log_ratio),
        )
        start_point, end_point = points[level_change.before], points[level_change.last]
        commit_count = end_point.history_index - start_point.history_index
        location = end_point.label
        note = join_notes(f"{end_point.date} {end_point.subject}".strip(), _format_note(change))
        if commit_count > 1:
            location = f"{start_point.label}..{end_point.label}"
            preposition = "over" if level_change.kind == "creep" else "in one of"
            point_noun = "commit" if timeline.is_paired else "run"
            range_text = f"{preposition} {format_count(commit_count, point_noun)}"
            note = join_notes(
                f"{range_text} up to {end_point.date}",
                _format_note(change),
                _suggest_bisect_command(timeline, change),
            )
        description = f"{_describe_direction(timeline, level_change.log_ratio)} {level_change.kind}"
        description += "" if timeline.is_paired else ", unconfirmed"
        cells = [change.name, location, *_format_ratio_cells(ratio, *change.bounds), description]
        sort_keys = [None, end_point.history_index, ratio, change.bounds[0], None]
        lines.append(
            TableLine(
                cells,
                sort_keys,
                note,
                _choose_highlight(timeline, level_change.log_ratio),
                level_change.kind,
            )
        )
    columns = ["case", "commit" if timeline.is_paired else "run", "ratio", "interval", "change"]
    return Table("Changes, the worst first", columns, "<<>><", lines)


def _build_failed_cases_table(timeline: Timeline) -> Table:
    total_changes = (
        series.total_change
        for series in timeline.series
        if series.total_change.verdict in FAILURE_VERDICTS
    )
    lines = [
        TableLine(
            [total_change.name, total_change.verdict], note=total_change.note, highlight="failed"
        )
        for total_change in total_changes
    ]
    return Table("Currently failing", ["case", "verdict"], "<<", lines)


def _build_events_table(title: str, columns: list[str], lines: list[TableLine]) -> Table:
    """Return a table of the last `MAX_TABLE_ROWS` of `lines`, in reverse order."""
    title_suffix = (
        f" (the latest {MAX_TABLE_ROWS} of {len(lines):,})" if len(lines) > MAX_TABLE_ROWS else ""
    )
    return Table(
        title + title_suffix,
        columns,
        "<" * len(columns),
        lines[::-1][:MAX_TABLE_ROWS],
        is_collapsed=True,
    )


def _build_machine_changes_table(timeline: Timeline) -> Table:
    events = ((timeline.points[change.point_index], change) for change in timeline.machine_changes)
    lines = [
        TableLine([point.label, point.date], note=f"{change.before} → {change.after}")
        for point, change in events
    ]
    return _build_events_table("Changes of machine or versions", ["from", "date"], lines)


def _build_failed_commits_table(timeline: Timeline) -> Table:
    failed_points = (point for point in timeline.points[timeline.since_index :] if point.failure)
    lines = [
        TableLine([point.label, point.date], note=join_notes(point.subject, point.failure))
        for point in failed_points
    ]
    return _build_events_table("Commits that do not run", ["commit", "date"], lines)


def _sort_series(timeline: Timeline) -> list[CaseSeries]:
    """Return all series, sorted from the worst total change to the best.

    Series with a detected change precede all series without one.
    """
    changed_names = {change.name for change in timeline.changes}

    def get_sort_key(series: CaseSeries) -> tuple[bool, float]:
        return (
            series.total_change.name not in changed_names,
            -timeline.metric.to_cost(series.total_change.ratio or 1),
        )

    return sorted(timeline.series, key=get_sort_key)


def _build_totals_table(timeline: Timeline) -> Table:
    lines = []
    verdict_labels = dict(zip(("faster", "slower"), timeline.metric.change_labels, strict=True))
    highlights: dict[str, Highlight] = {"faster": "good", "slower": "bad"}
    for total_change in (series.total_change for series in _sort_series(timeline)):
        verdict = verdict_labels.get(total_change.verdict, total_change.verdict)
        ratio_cells = _format_ratio_cells(
            total_change.ratio, total_change.ratio_low, total_change.ratio_high
        )
        cells = [
            total_change.name,
            format_quantity(total_change.after, timeline.metric.unit),
            *ratio_cells,
            verdict,
        ]
        sort_keys = [None, total_change.after, total_change.ratio, total_change.ratio_low, None]
        lines.append(
            TableLine(cells, sort_keys, "", highlights.get(total_change.verdict, ""), verdict)
        )
    title = f"In all, since {timeline.points[timeline.since_index].label}"
    return Table(
        title, ["case", "latest", "ratio", "interval", "verdict"], "<>>><", lines, is_collapsed=True
    )


def _encode_series_data(timeline: Timeline) -> dict[str, Any]:
    """Return the input of templates/series.js.

    Each series is delta-encoded as integers, which keeps a page with a million points small.
    """

    def encode_deltas(numbers: np.ndarray) -> list[int]:
        return np.diff(numbers.round().astype(int), prepend=0).tolist()

    change_ranges: dict[str, list[Any]] = {}
    for change in timeline.changes:
        change_range = (
            change.level_change.before,
            change.level_change.last,
            _choose_highlight(timeline, change.level_change.log_ratio),
        )
        change_ranges.setdefault(change.name, []).append(change_range)
    cases = []
    for series in (series for series in _sort_series(timeline) if len(series.point_indices)):
        # A missing or zero value is encoded as 0. Adding 1e6 keeps other encoded values above 0.
        log_values = (
            np.log(np.where(series.values > ZERO_SUBSTITUTE, series.values, np.nan))
            / LOG_RESOLUTION
        )
        arrays = (
            series.point_indices,
            series.cumulative_log_ratios / LOG_RESOLUTION,
            np.nan_to_num(log_values + 1e6),
        )
        name = series.total_change.name
        cases.append(
            [
                escape_unprintable(name),
                *map(encode_deltas, arrays),
                change_ranges.get(name, []),
                series.unlinked_indices,
            ]
        )
    machine_indices = {
        name: index
        for index, name in enumerate(dict.fromkeys(point.machine for point in timeline.points))
    }
    points = [
        [
            point.history_index,
            escape_unprintable(point.label),
            point.date,
            escape_unprintable(point.subject),
            machine_indices[point.machine],
        ]
        for point in timeline.points
    ]
    return {
        **{
            "resolutions": [LOG_RESOLUTION, LOG_RESOLUTION],
            "unit": timeline.metric.unit,
            "cases": cases,
        },
        **{"points": points, "machines": list(map(escape_unprintable, machine_indices))},
        "machineChanges": [change.point_index for change in timeline.machine_changes],
    }
