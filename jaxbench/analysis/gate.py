"""Check a comparison against its regression thresholds."""

import math

from jaxbench.analysis.comparison import Comparison, ComparisonRow, GateResult
from jaxbench.analysis.metrics import Metric
from jaxbench.analysis.thresholds import Thresholds
from jaxbench.errors import UsageError
from jaxbench.stats.verdicts import COMPARABLE_VERDICTS
from jaxbench.text import format_count, format_list, format_percent, join_notes


def evaluate_gate(comparison: Comparison, thresholds: Thresholds) -> GateResult:
    """Return whether `comparison` passes `thresholds`, with a message that gives the reasons.

    The gate fails if a row exceeds its limit, has a failure verdict, was not measured, or is
    missing on the after side. Two kinds of row are exempt: one that failed only on the before side,
    and a missing one whose definition in the bench file changed. The gate also fails if the after
    run is truncated, or if no row has values on both sides. The latter is allowed in a shard,
    unless a row failed only on the before side. If there is no other failure but a row's
    `saved_ratio` exceeds its limit, the gate fails with `is_conclusive` set to False.

    Raise `UsageError` if the user requested the gate and a row is unconfirmed, unless
    `thresholds.trust_ratio` is set. Also raise it if a pattern matches no case of an unfiltered
    run. If `comparison.has_all_cases` is None, patterns are checked only if the user requested the
    gate.
    """
    rows, unconfirmed_count = comparison.rows, comparison.verdict_counts.get("unconfirmed", 0)
    lacks_intervals = unconfirmed_count and not thresholds.trust_ratio
    if lacks_intervals and thresholds.is_explicit and not comparison.record:
        raise UsageError(
            f"{'the gate' if thresholds.file else '--fail-above'} needs intervals, and the results "
            f"give none for {format_count(unconfirmed_count, 'row')}. "
            "Use jaxbench ab, or the JSON of jaxbench run --benchmark_repetitions=5 for both "
            "sides, or add --trust-ratio to use the ratio without an interval."
        )
    # `has_all_cases` is None for results from other tools, which do not record a filter.
    if comparison.has_all_cases or (comparison.has_all_cases is None and thresholds.is_explicit):
        thresholds.require_pattern_matches([row.name for row in rows])
    names_by_status: dict[str, list[str]] = {
        "over": [],
        "unproven": [],
        "undecided": [],
        "within": [],
    }
    rows_without_ratio = [
        row for row in rows if row.verdict in COMPARABLE_VERDICTS and not row.ratio
    ]
    for row in [*rows_without_ratio, *reversed(comparison.comparable_rows)]:
        status = _classify_row(row, comparison.metric, thresholds)
        limit_suffix = f" by over {format_percent(thresholds.get_limit(row.name))}"
        names_by_status[status].append(
            row.name + (limit_suffix if status == "over" and thresholds.file else "")
        )
    fixed_names = [row.name for row in rows if row.has_only_before_failure]
    failed_names = [row.name for row in comparison.failed_rows if not row.has_only_before_failure]
    unmeasured_names = [
        row.name
        for row in rows
        if (row.verdict == "inconclusive" and not row.ratio and row.after is None)
        or (row.verdict == "unconfirmed" and lacks_intervals and comparison.record)
    ]
    is_redefined_by_name = {
        row.name: comparison.is_redefined(row) for row in rows if row.is_missing_after
    }
    redefined_names = [name for name in is_redefined_by_name if is_redefined_by_name[name]]
    missing_names = [name for name in is_redefined_by_name if not is_redefined_by_name[name]]
    reasons = _format_categories(
        {
            "past the limit": names_by_status["over"],
            "past the limit, though undecided": names_by_status["unproven"],
            "failed or incorrect": failed_names,
            "not reached": unmeasured_names,
            "missing or skipped on the after side": missing_names,
        }
    )
    if comparison.is_after_truncated:
        reasons.append("the after run is truncated")
    may_be_empty_shard = comparison.record and comparison.record.is_shard and not fixed_names
    if not comparison.has_values and not may_be_empty_shard:
        reasons.append("no row was timed on both sides")
    notes = _format_categories(
        {
            "removed or skipped by a change to the bench file": redefined_names,
            "not evaluated, since the before side failed": fixed_names,
        }
    )
    if names_by_status["undecided"]:
        notes.append(f"{format_count(len(names_by_status['undecided']), 'row')} undecided")
    unverified_names = [
        row.name for row in rows if (row.saved_ratio or 0) > 1 + thresholds.get_limit(row.name)
    ]
    if unverified_names and not reasons:
        [reason] = _format_categories(
            {"past the limit in the saved runs but not when restored": unverified_names}
        )
        remedy = "no digest shows that all inputs were restored, so use ab with a git: side"
        return GateResult(
            False, join_notes(f"{thresholds.title} is undecided: {reason}", remedy), False
        )
    outcome = "failed: " + "; ".join(reasons) if reasons else "passed"
    return GateResult(not reasons, join_notes(f"{thresholds.title} {outcome}", *notes))


def _classify_row(row: ComparisonRow, metric: Metric, thresholds: Thresholds) -> str:
    """Classify `row` against its limit in `thresholds`.

    Return "over" if the entire interval exceeds the limit, "unproven" if only the point estimate
    does and the row is not unconfirmed, "within" if the entire interval is within the limit, and
    "undecided" otherwise. With `thresholds.trust_ratio`, the point estimate replaces a missing
    interval. A row without a ratio is classified by its verdict and by which of its values is zero.
    """
    max_ratio = 1 + thresholds.get_limit(row.name)
    if not row.ratio:
        if row.verdict == "slower" and max_ratio < math.inf:
            return "over"
        if row.before == 0 and row.after and not metric.higher_is_better and max_ratio < math.inf:
            return "unproven" if metric.may_be_zero else "undecided"
        return "within" if row.has_zero_value else "undecided"
    bounds = [row.ratio_low, row.ratio_high]
    if row.ratio_low is None and thresholds.trust_ratio:
        bounds = [row.ratio]
    cost_bounds = [metric.to_cost(bound) for bound in bounds if bound]
    if cost_bounds and min(cost_bounds) > max_ratio:
        return "over"
    if metric.to_cost(row.ratio) > max_ratio and row.verdict != "unconfirmed":
        return "unproven"
    return "within" if cost_bounds and max(cost_bounds) <= max_ratio else "undecided"


def _format_categories(names_by_category: dict[str, list[str]]) -> list[str]:
    """Return a phrase such as "2 rows not reached (a, b)" for each category that has names."""
    return [
        f"{format_count(len(names), 'row')} {category} ({format_list(names)})"
        for category, names in names_by_category.items()
        if names
    ]
