"""Builds the report of a ranking, as a document and as JSON."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jaxbench.analysis.compare_runs import build_method_notes
from jaxbench.analysis.grids import build_family_grids, parse_size
from jaxbench.analysis.metrics import MAX_ERROR, WALL_TIME, Metric, make_metric
from jaxbench.commands.rank.dispersion import MIN_CALLS_FOR_MEDIAN, MIN_CALLS_FOR_P99
from jaxbench.commands.rank.ranking import (
    BaselineComparison,
    RankedVariant,
    Ranking,
    RankingGroup,
    classify_ratio,
)
from jaxbench.report.comparison_layout import build_comparison_table, build_speedup_matrix
from jaxbench.report.document import (
    Document,
    Highlight,
    LineChart,
    Table,
    TableLine,
    build_values_table,
    drop_empty_tables,
    select_roofline_points,
)
from jaxbench.results.rows import UNWAITED_TAG
from jaxbench.text import format_count, format_number, format_percent, format_quantity

_PROBE_COUNTERS = (
    "device_ns",
    "backward_ns",
    "peak_bytes",
    "memory_share",
    "compute_share",
    "gpu_sm_mhz",
)
_KEY_BY_COLUMN = {"calls/s": "calls_per_second", "mean": "mean_ns", "deviation": "deviation"}
_KEY_BY_COLUMN |= {"median": "median_ns", "99th %": "p99_ns"}
_HIGHLIGHTS: dict[str, Highlight] = {
    "fastest": "good",
    "best": "good",
    "wrong": "failed",
    "failed": "failed",
}


def build_ranking_document(ranking: Ranking) -> Document:
    variants = [variant for group in ranking.groups for variant in group.ranked_variants]
    notes = build_method_notes(
        [row for comparison in ranking.baseline_comparisons for row in comparison.rows],
        ranking.metric,
    ) or ["The order follows the means in this run; close variants may swap in another run."]
    if any(variant.mean_ns and variant.dispersion.p99 is None for variant in variants):
        notes.append(
            "Deviation and median need the times of "
            f"{MIN_CALLS_FOR_MEDIAN} single calls, and the 99th percentile needs "
            f"{MIN_CALLS_FOR_P99}. Only the JSON of jaxbench run contains these times."
        )
    tables = drop_empty_tables(_build_variants_table(ranking), _build_skipped_table(variants))
    if probed_cases := [
        (variant.case.name, variant_counters)
        for variant in variants
        if (variant_counters := _get_counters(variant)).keys() & _PROBE_COUNTERS
    ]:
        keys = [
            key for key in _PROBE_COUNTERS if any(key in counters for _, counters in probed_cases)
        ]
        units = {key: make_metric(key).unit for key in keys}
        tables.append(build_values_table("Beside wall time", probed_cases, units))
    tables += [
        _build_baseline_table(comparison, ranking) for comparison in ranking.baseline_comparisons
    ]
    if ranking.crossovers:
        tables.append(_build_crossover_table(ranking))
    return Document(
        title=f"{ranking.label}, ranked" + (f" by {ranking.axis}" if ranking.axis else ""),
        warnings=_collect_warnings(ranking),
        summary=_build_summary(ranking),
        notes=notes,
        matrices=[
            build_speedup_matrix(
                grid, f"{grid.name}: speed-up of {_format_title(comparison)}", ranking.metric
            )
            for comparison in ranking.baseline_comparisons
            for family in build_family_grids(
                (row.grid_point, row) for row in comparison.rows if row.grid_point
            )
            for grid in family.iter_slices()
        ],
        tables=tables,
        line_charts=list(_build_line_charts(ranking)),
        roofline={
            "cases": select_roofline_points(
                (variant.case.name, _get_counters(variant))
                for variant in variants
                if not variant.fault
            )
        },
        width=100,
    )


def serialize_ranking(ranking: Ranking) -> dict[str, Any]:
    return {
        "source": ranking.label,
        "by": ranking.axis,
        "metric": ranking.metric.name,
        "tolerance": ranking.tolerance,
        "warnings": _collect_warnings(ranking),
        "groups": [
            {
                "name": group.name,
                "winner": group.winner and group.winner.label,
                "rows": [_serialize_variant(group, variant) for variant in group.ranked_variants],
            }
            for group in ranking.groups
        ],
        "against_baseline": [
            _serialize_baseline_comparison(comparison, ranking.metric, ranking.tolerance)
            for comparison in ranking.baseline_comparisons
        ],
        "crossovers": [crossover._asdict() for crossover in ranking.crossovers],
    }


def _serialize_baseline_comparison(
    comparison: BaselineComparison, metric: Metric, tolerance: float
) -> dict[str, Any]:
    suffix = "ns" if metric.unit == "ns" else "value"
    rows = [
        {
            "name": row.name,
            f"baseline_{suffix}": row.before,
            f"rival_{suffix}": row.after,
            "ratio": row.ratio,
            "ratio_low": row.ratio_low,
            "ratio_high": row.ratio_high,
            "standing": row.ratio and classify_ratio(metric.to_cost(row.ratio), tolerance),
            "verdict": row.verdict,
        }
        for row in comparison.rows
    ]
    return {
        "rival": comparison.variant,
        "baseline": comparison.baseline,
        **comparison.outcome_counts,
        "rows": rows,
    }


def _serialize_variant(group: RankingGroup, variant: RankedVariant) -> dict[str, Any]:
    mean_ns = variant.mean_ns
    best_ns = group.best_variants[0].mean_ns if group.best_variants else None
    return {
        "rival": variant.label,
        "name": variant.case.name,
        "status": variant.fault[0] if variant.fault else "timed",
        "standing": _classify_variant(group, variant),
        "note": variant.fault[1] if variant.fault else "; ".join(variant.case.notes) or None,
        "calls_per_second": mean_ns and 1e9 / mean_ns,
        "mean_ns": mean_ns,
        "deviation": variant.dispersion.relative_stddev,
        "median_ns": variant.dispersion.median,
        "p99_ns": variant.dispersion.p99,
        "samples": variant.call_count,
        "times_slower": mean_ns / best_ns if mean_ns and best_ns else None,
        "added_ns": mean_ns - best_ns if mean_ns and best_ns else None,
        "counters": _get_counters(variant),
    }


def _classify_variant(group: RankingGroup, variant: RankedVariant) -> str | None:
    """Return the value of the JSON key "standing" for `variant`, or None if it is not ranked.

    The value is "fastest" for the winner of `group`, "level" for a variant that is tied for first,
    and "slower" otherwise. If the metric is not a speed, "best" and "worse" replace "fastest" and
    "slower".
    """
    if variant.fault or not group.is_comparable:
        return None
    best_label, worse_label = ("fastest", "slower") if group.metric.is_speed else ("best", "worse")
    is_tied_for_best = any(variant is best_variant for best_variant in group.best_variants)
    return best_label if variant is group.winner else "level" if is_tied_for_best else worse_label


def _get_counters(variant: RankedVariant) -> dict[str, float | None]:
    """Return the mean of each counter of `variant` that is a probe counter or `max_error`."""
    counters = variant.case.rows[0].counters if variant.case.rows else {}
    keys = (*_PROBE_COUNTERS, MAX_ERROR.name)
    return {key: variant.case.compute_mean(make_metric(key)) for key in keys if key in counters}


def _format_title(comparison: BaselineComparison) -> str:
    return f"{comparison.variant} against {comparison.baseline}"


def _collect_warnings(ranking: Ranking) -> list[str]:
    faults = (variant.fault for group in ranking.groups for variant in group.variants.values())
    if failure_count := sum(1 for fault in faults if fault and fault[0] != "skipped"):
        return [
            *ranking.warnings,
            f"Not ranked: {format_count(failure_count, 'failed or wrong case')}.",
        ]
    return ranking.warnings


def _build_summary(ranking: Ranking) -> list[tuple[str, str]]:
    ranked_groups = [group for group in ranking.groups if group.is_comparable]
    win_counts = Counter(
        map(_describe_winner, (group for group in ranked_groups if group.best_variants))
    ).most_common()
    winners_text = ", ".join(label for label, _ in win_counts) or "none"
    if len(ranked_groups) > 1:
        winners_text = ", ".join(f"{label} in {count:,}" for label, count in win_counts) or "none"
        winners_text += f" (of {len(ranked_groups):,} groups)"
    title = "Fastest" if ranking.metric == WALL_TIME else f"Best {ranking.metric.title}"
    summary = [(title, winners_text)] if ranked_groups else []
    for comparison in ranking.baseline_comparisons:
        text = ", ".join(
            f"{label} in {count:,}" for label, count in comparison.outcome_counts.items()
        )
        confirmed_count = sum(
            row.verdict in ("faster", "slower", "same") for row in comparison.rows
        )
        summary.append(
            (_format_title(comparison), f"{text}; {confirmed_count or 'none'} confirmed")
        )
    if ranking.baseline_comparisons or any(len(group.best_variants) > 1 for group in ranked_groups):
        summary.append(("Level means", f"within {format_percent(ranking.tolerance)}"))
    return summary


def _describe_winner(group: RankingGroup) -> str:
    """Return the winner's label with any caveats, or the labels of the tied variants."""
    if not (winner := group.winner):
        return f"level ({', '.join(sorted(variant.label for variant in group.best_variants))})"
    caveats = ["output unverified"] if winner.case.is_unchecked else []
    caveats += [UNWAITED_TAG for note in winner.case.notes if note.startswith(UNWAITED_TAG)]
    return f"{winner.label} ({', '.join(caveats)})" if caveats else winner.label


def _build_variants_table(ranking: Ranking) -> Table:
    metric = ranking.metric
    entries = [
        (group, variant)
        for group in ranking.groups
        for variant in group.ranked_variants
        if not _is_skipped(variant)
    ]
    units = {"calls/s": "", "mean": "ns", "deviation": "share", "median": "ns", "99th %": "ns"}
    if metric != WALL_TIME:
        units = {"mean": "ns", metric.title: metric.unit}
    if any(MAX_ERROR.name in _get_counters(variant) for _, variant in entries):
        units[MAX_ERROR.name] = MAX_ERROR.unit
    lines = []
    for group, variant in entries:
        fields = _serialize_variant(group, variant)
        values_by_column = {title: fields[key] for title, key in _KEY_BY_COLUMN.items()} | fields[
            "counters"
        ]
        values_by_column[metric.title] = None if variant.fault else variant.score
        values = [values_by_column.get(title) for title in units]
        status = variant.fault[0] if variant.fault else fields["standing"] or ""
        relative_cells = [status, ""]
        # The cost ratio to the best variant (above 1 is worse), and the difference in score.
        deltas: list[float | None] = [None, None]
        if fields["standing"] and (best_score := group.best_variants[0].score) and variant.score:
            deltas = [metric.to_cost(variant.score / best_score), variant.score - best_score]
        if status in ("slower", "worse") and deltas[0] and deltas[1]:
            difference = f"{'+' if deltas[1] > 0 else ''}{format_quantity(deltas[1], metric.unit)}"
            relative_cells = [f"{format_number(deltas[0])}× {status}", difference]
        cells = [variant.label, *map(format_quantity, values, units.values()), *relative_cells]
        note, highlight = fields["note"] or "", _HIGHLIGHTS.get(status, "")
        lines.append(
            TableLine(cells, [None, *values, *deltas], note, highlight, status, group=group.name)
        )
    columns = ["rival", *units, "relative", "added"]
    alignments = "<" + ">" * (len(columns) - 1)
    return Table(
        "Rivals", columns, alignments, lines, "case" if ranking.axis else "", primary_column=-2
    )


def _is_skipped(variant: RankedVariant) -> bool:
    return variant.fault is not None and variant.fault[0] == "skipped"


def _build_skipped_table(variants: list[RankedVariant]) -> Table:
    counts = Counter(
        (variant.label, variant.fault[1])
        for variant in variants
        if variant.fault and _is_skipped(variant)
    )
    lines = [
        TableLine([label, f"{count:,}"], [None, count], reason)
        for (label, reason), count in counts.items()
    ]
    return Table("Skipped", ["rival", "cases"], "<>", lines, is_collapsed=True)


def _build_baseline_table(comparison: BaselineComparison, ranking: Ranking) -> Table:
    title = f"{_format_title(comparison)}, worst first"
    side_labels = [comparison.baseline, comparison.variant]
    table = build_comparison_table(
        title, side_labels, comparison.rows, ranking.metric, ranking.tolerance
    )
    return replace(
        table,
        lines=[line._replace(is_collapsible=False) for line in table.lines],
        is_collapsed=True,
    )


def _build_crossover_table(ranking: Ranking) -> Table:
    lines = [
        TableLine(
            [name, f"{old_winner} at {axis}:{last_value}", f"{new_winner} at {axis}:{next_value}"]
        )
        for name, axis, last_value, old_winner, next_value, new_winner in ranking.crossovers
    ]
    return Table("Where the winner changes", ["case", "from", "to"], "<<<", lines)


def _build_line_charts(ranking: Ranking) -> Iterator[LineChart]:
    for family in ranking.families if ranking.axis else ():
        labels = sorted({label for _, group in family.members for label in group.variants})
        for sweep in family.iter_sweeps(family.numeric_axes[:1]):
            if len(sweep.points) < 3:
                continue
            series: dict[str, list[tuple[float, float]]] = {label: [] for label in labels}
            for size, group in sweep.points:
                for label, variant in group.variants.items():
                    if variant.mean_ns:
                        series[label].append((parse_size(size) or 0, variant.mean_ns))
            yield LineChart(sweep.name, sweep.axis, "ns", series)
