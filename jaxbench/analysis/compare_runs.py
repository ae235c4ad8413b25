"""Compare two saved runs, and produce rows with ratios, confidence intervals and verdicts."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import geometric_mean, median
from typing import Any

from jaxbench.analysis.cases import CaseRows, group_rows_by_case, strip_clock_suffixes
from jaxbench.analysis.comparison import (
    Comparison,
    ComparisonRow,
    ValuePair,
    build_fault_fields,
    build_note_fields,
)
from jaxbench.analysis.differences import (
    describe_environment,
    find_context_differences,
    find_precision_differences,
)
from jaxbench.analysis.grids import parse_grid_point
from jaxbench.analysis.metrics import COMPILE_TIME, MAX_ERROR, WALL_TIME, Metric, make_metric
from jaxbench.analysis.suggestions import (
    build_analysis_flags,
    build_filter_regex,
    get_flag_value,
    list_case_names,
    rewrite_command,
)
from jaxbench.formats.read_tables import TRUNCATION_NOTE
from jaxbench.results.rows import BACKWARD_SUFFIX, Run
from jaxbench.stats.unpaired import DRIFT_ALLOWANCE, compute_ratio_intervals
from jaxbench.stats.verdicts import ALPHA, DEFAULT_TOLERANCE, classify_interval
from jaxbench.text import MAX_LINE_WIDTH, format_percent

CaseMatch = tuple[str, CaseRows | None, CaseRows | None]  # (name, before, after)
# A suggested `ab` command lists at most MAX_FILTERED_NAMES cases in its filter. If the bench file
# is unknown, the filter is omitted when the command would exceed the width of a commit message.
MAX_FILTERED_NAMES = 1000
_CLOCK_SUFFIX_REGEX = r"(/\w+_time)*"  # Matches the suffixes that other tools append to a name.
_MAX_VALUE = 1e60  # Above this, or below its inverse, a ratio or its bounds may overflow.


def compare_runs(
    before: Run,
    after: Run,
    labels: tuple[str, str] = ("before", "after"),
    metric: Metric = WALL_TIME,
    tolerance: float = DEFAULT_TOLERANCE,
    paths: Sequence[str] = (),
) -> Comparison:
    """Return the comparison of `after` with `before`.

    `paths` holds the file path of each run, for the suggested `ab` command. It is empty unless each
    run comes from exactly one file.
    """
    matches = list(_match_cases(group_rows_by_case(before), group_rows_by_case(after)))
    if metric.name == WALL_TIME.name:
        matches = list(_add_backward_matches(matches))
    rows = compare_matched_cases(matches, metric, tolerance)
    rows = [
        _add_program_change(row, *match[1:], metric)
        for row, match in zip(rows, matches, strict=True)
    ]
    timed_pairs = [
        (before_case, after_case)
        for (_, before_case, after_case), row in zip(matches, rows, strict=True)
        if before_case and after_case and row.ratio
    ]
    detail_pairs = [
        (before_case.details, after_case.details)
        for before_case, after_case in timed_pairs
        if before_case.details and after_case.details
    ]
    differences = find_context_differences(before.context, after.context)
    runs = {"before": before, "after": after}
    rerun_names = list_case_names(
        row.name for row in rows if row.verdict in ("unconfirmed", "inconclusive")
    )
    before_selection, after_selection = _read_selection(before), _read_selection(after)
    analysis_arguments = [
        argument for item in build_analysis_flags(metric, tolerance).items() for argument in item
    ]
    is_filtered = any(
        flag.startswith(("--benchmark_filter", "--axis"))
        for flag in after_selection.get("flags", ())
    )
    side_arguments = _build_side_arguments(before, after, paths)
    return Comparison(
        rows,
        *labels,
        metric=metric,
        tolerance=tolerance,
        warnings=[f"The {side} run {note}." for side, run in runs.items() for note in run.notes],
        differences=differences + find_precision_differences(detail_pairs),
        notes=build_method_notes(rows, metric),
        command=_build_rerun_command(before, after, rerun_names, side_arguments, analysis_arguments)
        if rerun_names
        else "",
        is_after_truncated=TRUNCATION_NOTE in after.notes,
        environment=describe_environment(before.context, after.context),
        definitions=_pair_definitions(before_selection, after_selection),
        has_all_cases=not is_filtered if after_selection else None,
    )


def compare_matched_cases(
    matches: Sequence[CaseMatch], metric: Metric, tolerance: float, use_mean: bool = False
) -> list[ComparisonRow]:
    """Return a comparison row for each of `matches`.

    With `use_mean`, the value of each side is its arithmetic mean, as in a ranking.
    """
    value_pairs = [_compute_side_values(before, after, metric) for _, before, after in matches]
    in_range_pairs = [
        (before_values, after_values) if _are_in_range(before_values + after_values) else ((), ())
        for before_values, after_values in value_pairs
    ]
    intervals = compute_ratio_intervals(in_range_pairs)
    rows = []
    for (name, before, after), (before_values, after_values), interval in zip(
        matches, value_pairs, intervals, strict=True
    ):
        fields: dict[str, Any] = {
            "before": _compute_average(before_values),
            "after": _compute_average(after_values),
        }
        if before_values and after_values and _are_in_range(before_values + after_values):
            if use_mean and before and after:
                fields = {
                    "before": before.compute_mean(metric),
                    "after": after.compute_mean(metric),
                }
            low, high = interval.bounds
            if metric.name == MAX_ERROR.name:  # Machine noise does not affect numerical error.
                low = min(after_values) / max(before_values)
                high = max(after_values) / min(before_values)
            verdict = classify_interval(low, high, tolerance, metric.higher_is_better)
            ratio = fields["after"] / fields["before"]
            row = ComparisonRow(
                name, verdict, **fields, ratio=ratio, ratio_low=low, ratio_high=high
            )
        else:
            verdict_fields = _classify_without_ratio(
                before, after, before_values, after_values, metric
            )
            row = ComparisonRow(name, **fields, **verdict_fields)
        rows.append(_add_details(row, before, after, metric))
    return rows


def build_method_notes(rows: Sequence[ComparisonRow], metric: Metric) -> list[str]:
    """Return the report notes that explain the intervals of `rows`, or their absence."""
    notes = []
    if any(row.verdict == "unconfirmed" for row in rows):
        notes.append(
            "Unconfirmed: the results show only one process per side, so a change cannot be "
            "distinguished from the noise between runs."
        )
    if any(row.ratio_low is not None for row in rows) and metric.name != MAX_ERROR.name:
        notes.append(
            f"Intervals are taken across processes, at {format_percent(1 - ALPHA)} for all "
            "rows at once, "
            f"and widened by {format_percent(DRIFT_ALLOWANCE)} for drift between the runs."
        )
    return notes


def _match_cases(before: dict[str, CaseRows], after: dict[str, CaseRows]) -> Iterator[CaseMatch]:
    """Yield (name, before case, after case) for every case, with None for a missing side.

    Cases match if their names are equal. Otherwise they match if their names differ only in a
    clock suffix and the match is unique.
    """
    before_name_counts = Counter(strip_clock_suffixes(name) for name in before if name not in after)
    after_names: dict[str, list[str]] = {}
    for name in after:
        if name not in before:
            after_names.setdefault(strip_clock_suffixes(name), []).append(name)
    unmatched_cases = dict(after)
    for name, case in before.items():
        after_name = name
        if (
            name not in after
            and before_name_counts[base_name := strip_clock_suffixes(name)]
            == len(after_names.get(base_name, ()))
            == 1
        ):
            after_name = after_names[base_name][0]
            name = name if base_name in before and base_name != name else base_name
        yield name, case, unmatched_cases.pop(after_name, None)
    yield from ((name, None, case) for name, case in unmatched_cases.items())


def _add_backward_matches(matches: Sequence[CaseMatch]) -> Iterator[CaseMatch]:
    """Yield each of `matches`, and then a match of its backward pass if both sides timed one."""
    for name, *cases in matches:
        yield name, cases[0], cases[1]
        before, after = (case and case.derive_backward_case() for case in cases)
        if before and after:
            yield name + BACKWARD_SUFFIX, before, after


def _compute_side_values(
    before: CaseRows | None, after: CaseRows | None, metric: Metric
) -> tuple[list[float], list[float]]:
    """Return `compute_values` for each side, or [] for a side that is missing or has a fault."""
    # If either side has only aggregates, use means on both, to avoid comparing mean with median.
    use_mean = any(case and not case.rows for case in (before, after))
    before_values, after_values = (
        case.compute_values(metric, use_mean) if case and not case.fault else []
        for case in (before, after)
    )
    return before_values, after_values


def _are_in_range(values: list[float]) -> bool:
    return all(1 / _MAX_VALUE < value < _MAX_VALUE for value in values)


def _compute_average(values: list[float]) -> float | None:
    """Return the geometric mean of `values`, or None if `values` is empty.

    Return the median instead if any value is zero, negative or extreme.
    """
    if len(values) < 2:
        return values[0] if values else None
    return geometric_mean(values) if _are_in_range(values) else median(values)


def _classify_without_ratio(
    before: CaseRows | None,
    after: CaseRows | None,
    before_values: list[float],
    after_values: list[float],
    metric: Metric,
) -> dict[str, Any]:
    """Return the verdict and related `ComparisonRow` fields for a case that has no ratio."""
    if any(faults := [case.fault if case else None for case in (before, after)]):
        return build_fault_fields(*faults)
    if not before or not after:
        return {"verdict": "removed" if before else "added"}
    if not before_values or not after_values:
        missing_side = "after" if before_values else "before" if after_values else "both sides"
        return {"verdict": "skipped", "note": f"{missing_side}: no value for {metric.name}"}
    if metric.may_be_zero and all(
        not any(values) or _are_in_range(values) for values in (before_values, after_values)
    ):
        is_better = any(after_values) == metric.higher_is_better
        return {
            "verdict": "same"
            if any(before_values) == any(after_values)
            else "faster"
            if is_better
            else "slower"
        }
    return {"verdict": "inconclusive", "note": "no ratio: a value is zero, negative or extreme"}


def _add_details(
    row: ComparisonRow, before: CaseRows | None, after: CaseRows | None, metric: Metric
) -> ComparisonRow:
    """Return a copy of `row` with each side's notes, and any details that jaxbench recorded."""
    cases_by_side = {"before": before, "after": after}
    detailed_cases = {side: case for side, case in cases_by_side.items() if case and case.details}
    notes_by_side = [case.notes if case else None for case in (before, after)]
    if any(notes_by_side):
        row = replace(row, **build_note_fields(row.note, *notes_by_side))
    if not detailed_cases:
        return row

    def compute_medians(counter: Metric, scale: float = 1) -> ValuePair:
        before_values, after_values = (
            case.compute_values(counter) if case else [] for case in (before, after)
        )
        return (
            median(before_values) * scale if before_values else None,
            median(after_values) * scale if after_values else None,
        )

    counters = {
        name: make_metric(
            name, first_row.details.counter_units.get(name, "") if first_row.details else ""
        )
        for case in detailed_cases.values()
        for first_row in case.rows[:1]
        for name in first_row.counters
    }
    return replace(
        row,
        is_unverified=any(case.is_unchecked for case in detailed_cases.values()),
        grid_point=parse_grid_point(row.name, next(iter(detailed_cases.values())).details),
        compile_ns=compute_medians(COMPILE_TIME, scale=1e9),
        counters={
            name: compute_medians(counter)
            for name, counter in counters.items()
            # Omit rates, which are redundant with the time, durations and the compared metric.
            if counter.unit not in ("/s", "s") and name != metric.name
        },
    )


def _add_program_change(
    row: ComparisonRow, before: CaseRows | None, after: CaseRows | None, metric: Metric
) -> ComparisonRow:
    """Return `row` with `program_changed` set, if it has a ratio and both digests are known."""
    digests = [
        case and case.details and metric.get_program(case.details) for case in (before, after)
    ]
    is_known = row.ratio and all(digests)
    return replace(row, program_changed=digests[0] != digests[1]) if is_known else row


def _read_selection(run: Run) -> dict[str, Any]:
    """Return the bench files and flags that selected the cases of `run`.

    Return an empty dict unless `run` has a valid "selection" entry, which only jaxbench writes.
    """
    match (run.context.get("jaxbench") or {}).get("selection"):
        case {"flags": [*flags], "files": [*files]} if all(type(flag) is str for flag in flags):
            required_keys = {"target", "definitions", "families"}
            if all(type(file) is dict and file.keys() >= required_keys for file in files):
                return {"flags": flags, "files": files}
    return {}


def _pair_definitions(before: dict[str, Any], after: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Return the definitions of each bench file in the selections `before` and `after`, in pairs.

    The pairs show whether an edit to a bench file removed a case. Return an empty list if either
    selection is empty, or if their flags or file counts differ, which could also remove a case.
    """
    if (
        not before
        or not after
        or before["flags"] != after["flags"]
        or len(before["files"]) != len(after["files"])
    ):
        return []
    file_pairs = zip(before["files"], after["files"], strict=True)
    return [
        (dict(before_file["definitions"]), dict(after_file["definitions"]))
        for before_file, after_file in file_pairs
    ]


def _build_side_arguments(before: Run, after: Run, paths: Sequence[str]) -> list[str]:
    """Return the --before and --after arguments with which `ab` would compare the two runs."""
    before_context, after_context = (run.context.get("jaxbench") or {} for run in (before, after))
    if paths and before_context.get("snapshot") and after_context.get("snapshot"):
        return ["--before", f"saved:{paths[0]}", "--after", f"saved:{paths[1]}"]
    before_git, after_git = (
        git_state if isinstance(git_state := context.get("git"), dict) else {}
        for context in (before_context, after_context)
    )
    # A revision identifies a side's code only if the working tree was clean.
    before_revision = (
        str(before_git["revision"])[:12]
        if before_git.get("revision") and not before_git.get("dirty")
        else "REV"
    )
    arguments = ["--before", f"git:{before_revision}"]
    if (
        after_git.get("revision")
        and not after_git.get("dirty")
        and after_git["revision"] != before_git.get("revision")
    ):
        arguments += ["--after", f"git:{str(after_git['revision'])[:12]}"]
    return arguments


def _build_rerun_command(
    before: Run,
    after: Run,
    case_names: list[str],
    side_arguments: list[str],
    analysis_arguments: list[str],
) -> str:
    """Return a shell command line that runs `ab` once per bench file to measure `case_names`.

    `side_arguments` holds --before and --after, and `analysis_arguments` holds --metric, --better
    and --tolerance where needed.
    """
    before_context, after_context = (run.context.get("jaxbench") or {} for run in (before, after))
    targets = after_context.get("targets") or before_context.get("targets")
    selection = _read_selection(after)
    target = str(targets[0]) if isinstance(targets, list) and targets else ""
    target = target or str(after.context.get("executable"))
    if not targets and not target.endswith(".py"):
        # The bench file is unknown, so return a command with a BENCH_FILE placeholder. Omit the
        # filter if the command would not fit the width of the report.
        family_regex = "|".join(
            {f"^{re.escape(name.partition('/')[0])}": None for name in case_names}
        )
        template = ["jaxbench", "ab", "BENCH_FILE", *side_arguments, *analysis_arguments]
        filtered_command = rewrite_command(template, [f"--benchmark_filter={family_regex}"], [], "")
        return (
            filtered_command
            if len(f"    {filtered_command}") <= MAX_LINE_WIDTH
            else rewrite_command(template, [], [], "")
        )
    names_by_target = {target: case_names}
    if len(files := selection.get("files", ())) > 1:
        names_by_target = {
            str(file["target"]): [
                name for name in case_names if name.partition("/")[0] in file["families"]
            ]
            for file in files
        }
    flags, commands = selection.get("flags", []), []
    includes_all_cases = (
        selection and len(case_names) == len(group_rows_by_case(after)) and len(files) == 1
    )
    for target, names in (item for item in names_by_target.items() if item[1]):
        filter_regex = get_flag_value(flags, "--benchmark_filter", "")
        if not includes_all_cases and len(names) <= MAX_FILTERED_NAMES:
            filter_regex = (
                build_filter_regex(names)
                if after_context
                else build_filter_regex([*map(strip_clock_suffixes, names)], _CLOCK_SUFFIX_REGEX)
            )
        added_arguments = (
            [*analysis_arguments, f"--benchmark_filter={filter_regex}"]
            if filter_regex
            else analysis_arguments
        )
        command = ["jaxbench", "ab", target, *side_arguments, *flags]
        commands.append(rewrite_command(command, added_arguments, ["--benchmark_filter"], ""))
    return "; ".join(commands)
