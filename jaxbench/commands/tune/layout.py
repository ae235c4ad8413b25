"""Builds the report of `tune`, as a document and as JSON."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from jaxbench.analysis.grids import parse_size
from jaxbench.analysis.metrics import MAX_ERROR, TIME_TITLES, make_metric
from jaxbench.commands.tune.results import CandidateResult, TuningResult
from jaxbench.commands.tune.winners import select_earlier_winners
from jaxbench.formats.stored import serialize_search_record
from jaxbench.report.document import (
    Document,
    Highlight,
    Matrix,
    MatrixCell,
    Table,
    TableLine,
    drop_empty_tables,
)
from jaxbench.results.record import Record, is_unbounded_ratio
from jaxbench.stats.samples import estimate_value
from jaxbench.text import (
    MAX_LISTED_ITEMS,
    MAX_TABLE_ROWS,
    format_count,
    format_list,
    format_number,
    format_percent,
    format_quantity,
    format_ratio,
    join_notes,
)

_PROBE_COUNTERS = ("device_ns", "peak_bytes", "backward_ns", "memory_share", "compute_share")
_REJECTION_LABELS = {"raised": "failed", "misdeclared": "refused", "timed_out": "timed out"}


def serialize_tuning(
    record: Record, results: Sequence[TuningResult], earlier_winners: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """Return the report's JSON.

    Keep each entry of `earlier_winners` unless `results` has a confirmed winner for its group.
    """
    context = record.contexts[0].get("jaxbench")
    machine = (
        {"device": context["device"]["kind"], "jax": context["versions"]["jax"]} if context else {}
    )
    groups = [_serialize_group(result, machine) for result in results]
    retained_winners = select_earlier_winners(groups, earlier_winners)
    header = {"over": record.tuned_axes, "metric": record.metric, **machine}
    return header | {
        "groups": groups,
        "earlier": retained_winners,
        "search": serialize_search_record(record),
    }


def _serialize_group(result: TuningResult, machine: dict[str, str]) -> dict[str, Any]:
    group, best = result.group, result.best

    def serialize_candidate(candidate: CandidateResult | None) -> dict[str, Any] | None:
        if not candidate:
            return None
        statistics = {"value": candidate.value, "ratio": candidate.ratio}
        statistics |= {"ratio_low": candidate.ratio_low, "ratio_high": candidate.ratio_high}  # type: ignore[dict-item]
        counters = {"counters": _get_counters(result, candidate.name)}
        return (
            {"axes": group.get_tuned_axes(candidate.name), "verdict": candidate.verdict}
            | statistics
            | counters
        )

    best_metadata = best and group.cases[best.name].candidate_metadata
    return {
        "family": group.family,
        "axes": group.axes,
        **machine,
        "best": best and group.get_tuned_axes(best.name),
        "values": best_metadata
        and {axis: best_metadata.axis_values[axis] for axis in group.record.tuned_axes},
        "value": best and best.value,
        "is_confirmed": result.is_confirmed,
        "ties": [
            group.get_tuned_axes(candidate.name)
            for candidate in result.candidates
            if candidate.verdict == "tie"
        ],
        "runner_up": serialize_candidate(result.runner_up),
        "first": serialize_candidate(result.default_candidate),
        "rejected": [
            {"axes": group.get_tuned_axes(name), **rejection._asdict()}
            for name, rejection in result.rejections.items()
        ],
        "tried": result.tried_count,
        "total": len(group.cases),
        "candidates": list(map(serialize_candidate, result.candidates)),
    }


def build_tuning_document(record: Record, results: Sequence[TuningResult]) -> Document:
    metric = make_metric(record.metric, better=record.better)
    context = record.contexts[0].get("jaxbench")
    summary = _summarize_group(results[0]) if len(results) == 1 else []
    tried_count = sum(result.tried_count for result in results)
    candidate_count = sum(len(result.group.cases) for result in results)
    rejection_counts = Counter(
        _get_rejection_label(rejection.kind)
        for result in results
        for rejection in result.rejections.values()
    )
    duplicate_count = sum(
        result.group.get_canonical_name(name) != name
        for result in results
        for name in result.group.cases
    )
    details = [f"{count:,} {label}" for label, count in rejection_counts.items()]
    details += [f"{duplicate_count:,} identical to another"] if duplicate_count else []
    tried_text = (
        f"{tried_count:,} of {format_count(candidate_count, 'candidate')} "
        f"in {record.elapsed_seconds:.0f} s"
    )
    summary.append(("Tried", join_notes(tried_text, ", ".join(details))))
    if context:
        summary.append(
            (
                "Device",
                f"{context['device']['kind']}, {format_count(context['threads']['cores'], 'core')}",
            )
        )
        summary.append(("JAX", context["versions"]["jax"]))
    ratio_definition = "best / candidate" if metric.higher_is_better else "candidate / best"
    notes = [
        f"Ratios are of {metric.title}, {ratio_definition}. Intervals come from new processes, run "
        "after the best was chosen, and have 95% simultaneous confidence within a group. A tie is "
        f"shown to be within {format_percent(record.tolerance)} of the best."
    ]
    tables = [_build_winners_table(results)] if len(results) > 1 else []
    return Document(
        title=(
            f"{context['targets'][0] if context else 'A shard'}, "
            f"tuned over {', '.join(record.tuned_axes)}"
        ),
        warnings=record.warnings + _collect_warnings(record, results),
        summary=summary,
        notes=notes,
        matrices=[
            _build_heatmap(result)
            for result in results
            if len(record.tuned_axes) == 2 and result.best
        ],
        tables=drop_empty_tables(
            *tables, _build_top_candidates_table(results), _build_rejections_table(results)
        ),
        width=88,
    )


def explain_missing_winner(result: TuningResult) -> str:
    """Return why `result` has no winner. Cite one rejection, preferably an "unverified" one."""
    for name, rejection in sorted(
        result.rejections.items(), key=lambda item: item[1].kind != "unverified"
    ):
        return f"no candidate is valid ({result.group.format_label(name)}: {rejection.cause})"
    return "no candidate was measured"


def _get_rejection_label(kind: str) -> str:
    return _REJECTION_LABELS.get(kind, kind)


def _get_counters(result: TuningResult, name: str) -> dict[str, float]:
    """Return the counters of candidate `name` from its latest trial."""
    trial = result.group.cases[result.group.get_canonical_name(name)].trials[-1]
    return {
        key: estimate_value(values)
        for key, [values] in trial.samples.items()
        if key not in TIME_TITLES
    }


def _collect_warnings(record: Record, results: Sequence[TuningResult]) -> list[str]:
    def is_unverified(result: TuningResult) -> bool:
        """Return whether no candidate has a check, and no two outputs have been compared."""
        candidates = [
            case.candidate_metadata
            for case in result.group.cases.values()
            if case.candidate_metadata
        ]
        return (
            not any(candidate.is_checked for candidate in candidates)
            and sum(bool(candidate.equivalence_class) for candidate in candidates) < 2
        )

    remedy = "raise --budget" if record.origin.is_finished else "continue with --resume"
    results_by_template = {
        "No winner: {}.": [result for result in results if result.has_failed],
        f"Not confirmed on independent samples: {{}}; {remedy}.": [
            result for result in results if result.best and not result.has_intervals
        ],
        "Not confirmed, because some candidates are too close or too noisy for a verdict: {}; "
        "use an idle machine, or raise --tolerance.": [
            result for result in results if result.has_intervals and not result.is_confirmed
        ],
        "The outputs of {} are unverified; return a Case with expect= or check=.": [
            result for result in results if result.best and is_unverified(result)
        ],
    }
    names_by_template = {
        template: [result.group.name for result in affected_results]
        for template, affected_results in results_by_template.items()
        if affected_results
    }
    return [template.format(format_list(names)) for template, names in names_by_template.items()]


def _format_ratio_and_interval(candidate: CandidateResult | None) -> str:
    return (
        f"{_format_candidate_ratio(candidate)} ({_format_interval(candidate)})".removesuffix(" (-)")
        if candidate
        else "-"
    )


def _format_candidate_ratio(
    candidate: CandidateResult, ratio_formatter: Callable[[float], str] = format_ratio
) -> str:
    """Format the ratio of `candidate` to the best; "∞" if one is 0, or their signs differ."""
    return "∞" if is_unbounded_ratio(candidate.ratio) else ratio_formatter(candidate.ratio)


def _format_interval(candidate: CandidateResult) -> str:
    if _format_candidate_ratio(candidate) == "∞":
        return "-"
    if candidate.ratio_low == candidate.ratio_high:
        return "exact" if candidate.ratio_low else "-"
    return f"{format_ratio(candidate.ratio_low)}–{format_ratio(candidate.ratio_high)}"


def _format_names(result: TuningResult, verdict: str) -> str:
    """List the candidates that have `verdict`."""
    return format_list(
        [
            result.group.format_label(candidate.name)
            for candidate in result.candidates
            if candidate.verdict == verdict
        ],
    )


def _summarize_group(result: TuningResult) -> list[tuple[str, str]]:
    group, best, metric = result.group, result.best, result.group.metric
    if not best:
        return [("Case", group.name), ("Best", explain_missing_winner(result))]
    summary = [
        ("Case", group.name),
        ("Best", f"{group.format_label(best.name)}, {format_quantity(best.value, metric.unit)}"),
    ]
    for title, candidate in (
        ("Runner-up", result.runner_up),
        ("First values", result.default_candidate),
    ):
        if candidate and candidate != best:
            summary.append(
                (
                    title,
                    f"{group.format_label(candidate.name)}, ratio "
                    f"{_format_ratio_and_interval(candidate)}",
                )
            )
    summary.append(("Ties", _format_names(result, "tie") or "none"))
    if inconclusive_text := _format_names(result, "inconclusive"):
        summary.append(("Inconclusive", inconclusive_text))
    return summary


def _build_winners_table(results: Sequence[TuningResult]) -> Table:
    def build_line(result: TuningResult) -> TableLine:
        group, best = result.group, result.best
        if not best:
            highlight: Highlight = "failed" if result.has_failed else ""
            return TableLine(
                [group.name, "-", "-", "-", "-"],
                note=explain_missing_winner(result),
                highlight=highlight,
            )
        alternatives = result.runner_up, result.default_candidate
        cells = [
            group.name,
            group.format_label(best.name),
            format_quantity(best.value, group.metric.unit),
        ]
        sort_keys = [
            None,
            None,
            best.value,
            *(candidate and candidate.ratio for candidate in alternatives),
        ]
        return TableLine(
            [*cells, *map(_format_ratio_and_interval, alternatives)],
            sort_keys,
            (ties_text := _format_names(result, "tie")) and f"ties: {ties_text}",
        )

    columns = ["case", "best", results[0].group.metric.title, "runner-up", "first values"]
    return Table("Winners", columns, "<<>>>", list(map(build_line, results)), primary_column=1)


def _build_heatmap(result: TuningResult) -> Matrix:
    """Return a matrix of each candidate's ratio to the best. Requires exactly two tuned axes."""
    group, (row_axis, column_axis) = result.group, result.group.record.tuned_axes
    cells_by_name = {
        name: MatrixCell(
            _get_rejection_label(rejection.kind), highlight="failed", tooltip=rejection.cause
        )
        for name, rejection in result.rejections.items()
    }
    for candidate in result.candidates:
        marker = {"best": "*", "tie": "=", "inconclusive": "?"}.get(candidate.verdict, "")
        tooltip = format_quantity(candidate.value, group.metric.unit)
        cells_by_name[candidate.name] = MatrixCell(
            marker + _format_candidate_ratio(candidate, format_number),
            1 / candidate.ratio,
            "good" if candidate.verdict in ("best", "tie") else "",
            tooltip,
        )
    cells = {
        (case.axes[row_axis], case.axes[column_axis]): cells_by_name.get(name)
        for name, case in group.cases.items()
    }
    row_labels, column_labels = (
        sorted(dict.fromkeys(labels), key=lambda label: parse_size(label) or 0)
        for labels in zip(*cells, strict=True)
    )
    matrix_rows = [
        (row_label, [cells.get((row_label, label)) or MatrixCell("·") for label in column_labels])
        for row_label in row_labels
    ]
    caption = "* is the best, = a tie, and ? inconclusive." + (
        " · was not tried." if len(cells_by_name) < len(row_labels) * len(column_labels) else ""
    )
    return Matrix(
        f"{group.name}: ratio to the best",
        caption,
        f"{row_axis} \\ {column_axis}",
        column_labels,
        matrix_rows,
    )


def _build_top_candidates_table(results: Sequence[TuningResult]) -> Table:
    """Return a table of each group's `MAX_LISTED_ITEMS` best candidates.

    Also include each group's `default_candidate`, which has the first value of every tuned axis.
    """
    entries = [
        (result, candidate, _get_counters(result, candidate.name))
        for result in results
        for rank, candidate in enumerate(result.candidates)
        if rank < MAX_LISTED_ITEMS or candidate == result.default_candidate
    ]
    metric = results[0].group.metric if results else make_metric("real_time")
    counter_names = [
        name
        for name in (*_PROBE_COUNTERS, MAX_ERROR.name)
        if name != metric.name and any(counters.get(name) for *_, counters in entries)
    ]
    lines = []
    for result, candidate, counters in entries:
        group, values = result.group, list(map(counters.get, counter_names))
        verdict = metric.change_labels[1] if candidate.verdict == "slower" else candidate.verdict
        cells = [group.format_label(candidate.name), format_quantity(candidate.value, metric.unit)]
        cells += [_format_candidate_ratio(candidate), _format_interval(candidate)]
        cells += map(format_quantity, values, (make_metric(name).unit for name in counter_names))
        sort_keys = [None, candidate.value, candidate.ratio, candidate.ratio_low, *values, None]
        metadata = group.cases[candidate.name].metadata[0]
        canonical_name = group.get_canonical_name(candidate.name)
        note = (
            f"the same call as {group.format_label(canonical_name)}"
            if canonical_name != candidate.name
            else ""
        )
        note = join_notes(note, *(metadata.notes if metadata and candidate == result.best else ()))
        highlight: Highlight = "good" if candidate.verdict == "best" else ""
        lines.append(
            TableLine([*cells, verdict], sort_keys, note, highlight, verdict, group=group.name)
        )
    columns = ["setting", metric.title, "ratio", "interval", *counter_names, "verdict"]
    return Table(
        "Leaders", columns, f"<{'>' * (len(columns) - 2)}<", lines, "case", primary_column=2
    )


def _build_rejections_table(results: Sequence[TuningResult]) -> Table:
    lines = []
    for result in results:
        labels_by_rejection = defaultdict(list)
        for name, rejection in result.rejections.items():
            labels_by_rejection[rejection].append(result.group.format_label(name))
        for (kind, cause), labels in list(labels_by_rejection.items())[:MAX_TABLE_ROWS]:
            highlight: Highlight = "" if kind == "skipped" else "failed"
            cells = [format_list(labels, 2), _get_rejection_label(kind)]
            lines.append(
                TableLine(
                    cells,
                    None,
                    cause,
                    highlight,
                    _get_rejection_label(kind),
                    group=result.group.name,
                )
            )
        if omitted_count := sum(map(len, list(labels_by_rejection.values())[MAX_TABLE_ROWS:])):
            lines.append(
                TableLine([f"{omitted_count:,} more, in the JSON", "-"], group=result.group.name)
            )
    return Table("Rejected", ["setting", "why"], "<<", lines, "case")
