"""Build a comparison from the record of a paired run."""

import math
import statistics
from collections import Counter
from dataclasses import replace

from jaxbench.analysis.cases import CaseFault
from jaxbench.analysis.comparison import (
    Comparison,
    ComparisonRow,
    build_fault_fields,
    build_note_fields,
    merge_notes,
)
from jaxbench.analysis.differences import (
    Difference,
    describe_environment,
    find_context_differences,
    find_precision_differences,
)
from jaxbench.analysis.grids import GridPoint
from jaxbench.analysis.metrics import COMPILE_TIME, MAX_ERROR, Metric, make_metric
from jaxbench.analysis.suggestions import (
    ANALYSIS_FLAGS,
    build_analysis_flags,
    build_filter_regex,
    get_flag_value,
    list_case_names,
    rewrite_command,
)
from jaxbench.errors import UsageError, suggest_choice
from jaxbench.protocol import SCRIPT_ROW, CaseMetadata
from jaxbench.results.origin import PACKAGE_PREFIX, strip_package_size
from jaxbench.results.record import CaseRecord, Record
from jaxbench.results.rows import (
    BACKWARD_ROW_METRICS,
    BACKWARD_SUFFIX,
    COMPILE_METRICS,
    select_shown_counters,
)
from jaxbench.stats.paired import compute_min_rounds, estimate_side_values, predict_required_rounds
from jaxbench.stats.samples import estimate_value
from jaxbench.stats.verdicts import Interval, classify_interval
from jaxbench.text import MAX_LISTED_ITEMS, format_count, format_list, format_ratio, join_notes

# A stateful function may have a periodic cost, so the verdict "same" requires at least this many
# consecutive calls to have been monitored.
MIN_CALLS_FOR_SAME_VERDICT = 50
# A suggested budget is at most this multiple of the elapsed time, unless the previous --budget
# requires more. A row with too few monitored calls requests this multiple of the completed rounds,
# and a report states no larger prediction.
MAX_BUDGET_GROWTH_FACTOR = 5
MAX_MACHINE_DRIFT_RATIO = 2  # Two saved runs of the same work rarely differ by a larger ratio.
_CHANGE_VERDICTS = ("differs", "added", "removed", "failed", "wrong")
_MISSING_FILE_CAUSES = ("FileNotFoundError", "OSError", "NotBuilt")
_TIME_METRIC_NAMES = ("real_time", "cpu_time", "compile_time")


def compare_paired_run(
    record: Record,
    metric_name: str | None = None,
    better: str | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Return a comparison with a verdict for each case of `record`.

    `metric_name`, `better` ("higher" or "lower") and `tolerance` default to the values in `record`.
    """
    metric = make_metric(metric_name or record.metric, better=better or record.better)
    tolerance = record.tolerance if tolerance is None else tolerance
    rows, required_rounds, script_notes = [], {}, list[str]()
    for case in record.cases:
        is_backward = case.has_backward_pass and case.name.endswith(BACKWARD_SUFFIX)
        if is_backward and metric.name not in BACKWARD_ROW_METRICS:
            continue
        if case.name == SCRIPT_ROW:  # its findings are too long for the row's cell
            script_notes = merge_notes(*_list_notes_by_side(case))
            case = replace(
                case, metadata=[item and replace(item, notes=[]) for item in case.metadata]
            )
        row, estimate = _compare_case(case, record.tested_row_count, metric, tolerance)
        if row.verdict == "same" and row.saved_ratio and _is_beyond_machine_drift(row.saved_ratio):
            reason = (
                f"the saved times have a ratio of {format_ratio(row.saved_ratio)}, and no digest "
                "shows that all inputs were restored"
            )
            row = replace(row, verdict="inconclusive", note=join_notes(reason, row.note))
        elif row.verdict == "same" and (call_count := _find_insufficient_call_count(case, metric)):
            required_rounds[case.name] = len(case.trials) * MAX_BUDGET_GROWTH_FACTOR
            remedy = (
                "the function may be stateful, and made only "
                f"{format_count(call_count, 'consecutive call')}: "
                f"raise {'--budget' if record.command else 'budget'}"
            )
            row = replace(row, verdict="inconclusive", note=join_notes(remedy, row.note))
        elif row.verdict == "inconclusive":
            required_rounds[case.name] = round_count = predict_required_rounds(
                estimate, tolerance, record.tested_row_count
            )
            remedy = _format_remedy(row, estimate, round_count, is_cli=bool(record.command))
            row = replace(row, note=join_notes(remedy, row.note))
        elif row.verdict == "unconfirmed":
            required_rounds[case.name] = compute_min_rounds(record.tested_row_count)
        rows.append(row)
    differences, flags = _find_differences(record), build_analysis_flags(metric, tolerance)
    before_definitions, after_definitions = (
        context.get("jaxbench", {}).get("definitions", {}) for context in record.contexts
    )
    return Comparison(
        rows,
        record.labels[0],
        record.labels[1],
        metric=metric,
        tolerance=tolerance,
        warnings=[*record.warnings, *_build_warnings(record, rows, differences)],
        differences=differences,
        notes=[*script_notes, *record.notes, *_build_method_notes(record, rows)],
        command=_build_rerun_command(record, required_rounds, flags)
        if required_rounds and record.command
        else "",
        is_after_truncated=not record.origin.is_finished,
        environment=describe_environment(*record.contexts),
        definitions=[(before_definitions, after_definitions)],
        has_all_cases=_has_all_cases(record),
        record=record,
    )


def require_metric(record: Record, metric_name: str) -> None:
    """Raise `UsageError` if `record` has measurements, but none of `metric_name`."""
    available_names = {
        name for case in record.cases for trial in case.trials for name in trial.samples
    }
    for metadata in (metadata for case in record.cases for metadata in case.metadata if metadata):
        available_names |= {*metadata.work, *[MAX_ERROR.name] * (metadata.max_error is not None)}
    if "real_time" in available_names and metric_name not in available_names:
        raise UsageError(
            f"the cases have no counter {metric_name!r}."
            f"{suggest_choice(metric_name, sorted(available_names))}"
        )


def _is_beyond_machine_drift(saved_ratio: float) -> bool:
    return max(saved_ratio, 1 / saved_ratio) > MAX_MACHINE_DRIFT_RATIO


def _has_all_cases(record: Record) -> bool:
    """Return whether no filter, axis override or shard restricted the cases of `record`."""
    filters = map(record.origin.conditions.get, ("--benchmark_filter", "--axis"))
    return (
        not any(filters)
        and not record.is_shard
        and not any("axis:" in label for label in record.labels)
    )


def _find_insufficient_call_count(case: CaseRecord, metric: Metric) -> int:
    """Return the number of monitored calls if it is too low to detect a periodic cost, else 0.

    Also return 0 if `metric` is neither a time in ns nor a rate, or if both sides make an identical
    call.
    """
    call_count = min(
        (
            metadata.watched_calls
            for metadata in case.metadata
            if metadata and metadata.watched_calls
        ),
        default=0,
    )
    is_timed = metric.unit in ("ns", "/s") and not case.is_same_call(metric.name)
    return call_count if is_timed and call_count < MIN_CALLS_FOR_SAME_VERDICT else 0


def _list_notes_by_side(case: CaseRecord) -> list[list[str] | None]:
    return [item.notes if item and not item.fault else None for item in case.metadata]


def _compare_case(
    case: CaseRecord, row_count: int, metric: Metric, tolerance: float
) -> tuple[ComparisonRow, Interval]:
    """Return the comparison row for `case`, and the estimate of its log ratio.

    `row_count` is the number of rows in the multiple-comparison correction.
    """
    before, after = (metadata or CaseMetadata() for metadata in case.metadata)
    program_digests = metric.get_program(before), metric.get_program(after)
    counter_names = {
        name: None
        for trial in case.trials
        for name in trial.samples
        if name not in _TIME_METRIC_NAMES
    }
    counters = {
        name: compute_side_medians(case, name) for name in select_shown_counters(counter_names)
    }
    if (max_errors := (before.max_error, after.max_error)) != (None, None):
        counters[MAX_ERROR.name] = max_errors
    counters.pop(metric.name, None)
    is_checked = before.check == after.check == "passed"
    row = ComparisonRow(
        case.name,
        "inconclusive",
        *compute_side_medians(case, metric.name),
        **build_note_fields(case.note, *_list_notes_by_side(case)),
        is_unverified=not case.output_status and (bool(case.note) or not is_checked),
        grid_point=GridPoint(case.family, case.axes) if case.axes else None,
        compile_ns=(before.compile_ns, after.compile_ns),
        program_changed=program_digests[0] != program_digests[1] if all(program_digests) else None,
        shared_process=case.is_shared,
        saved_ratio=case.saved_ratio
        if metric.is_speed and metric.name not in COMPILE_METRICS
        else None,
        counters=counters,
    )
    estimate = Interval(0, None, 0)
    if any(faults := [get_case_fault(before), get_case_fault(after)]):
        if before.error or after.error:
            row = replace(row, before=None, after=None)
        row = replace(row, **build_fault_fields(*faults))
        # Do not report the case as fixed if the before side failed only because its checkout
        # lacks a file.
        is_file_missing = before.fault and before.fault.cause in _MISSING_FILE_CAUSES
        return replace(row, has_only_before_failure=False) if is_file_missing else row, estimate
    if not all(case.metadata):
        return replace(row, verdict="added" if case.metadata[1] else "removed", note=""), estimate
    if case.output_status == "differ":
        row = replace(row, verdict="differs")
    if not (rounds := case.get_paired_samples(metric.name)):
        if case.output_status == "differ":
            return row, estimate
        if case.trials:
            return replace(row, verdict="skipped", note=f"no {metric.name}"), estimate
        if metric.name == COMPILE_TIME.name and before.compile_ns and after.compile_ns:
            values = {"before": before.compile_ns / 1e9, "after": after.compile_ns / 1e9}
            row = replace(row, **values, ratio=after.compile_ns / before.compile_ns)  # type: ignore[arg-type]
            note = join_notes("from one compilation of each side", row.note)
            row = replace(row, verdict="unconfirmed", note=note)
        return row, estimate
    estimate = case.estimate_ratio(metric.name, row_count, case.alpha_fraction)
    ratio, (low, high) = math.exp(estimate.log_ratio), estimate.bounds
    if low is not None and case.output_status != "differ":
        row = replace(row, verdict=classify_interval(low, high, tolerance, metric.higher_is_better))
    if min(row.before or 0, row.after or 0) <= 0:
        return row, estimate
    before_value, after_value = estimate_side_values(rounds, estimate)
    row = replace(row, before=before_value, after=after_value)
    if estimate.uses_totals:
        row = replace(row, note=join_notes("by total time: some calls are much slower", row.note))
    return replace(row, ratio=ratio, ratio_low=low, ratio_high=high), estimate


def get_case_fault(metadata: CaseMetadata) -> CaseFault | None:
    """Return the verdict and message of a skipped, wrong or failed case, or else None."""
    if metadata.skip is not None:
        return "skipped", metadata.skip
    if metadata.error is not None:
        return "wrong" if metadata.check == "wrong" else "failed", metadata.error
    return None


def compute_side_medians(case: CaseRecord, metric_name: str) -> tuple[float | None, float | None]:
    """Return each side's median over its trials, or None for a side without samples."""

    def compute_median(side_index: int) -> float | None:
        medians = [
            estimate_value(samples[side_index])
            for samples in case.get_samples(metric_name)
            if samples[side_index]
        ]
        return statistics.median(medians) if medians else None

    return compute_median(0), compute_median(1)


def _format_remedy(
    row: ComparisonRow, estimate: Interval, required_round_count: int, is_cli: bool
) -> str:
    """Return a note that explains why `row` is inconclusive and how to obtain a verdict.

    The note names command-line flags if `is_cli` is true, and API parameters otherwise.
    """
    budget_option, tolerance_option = (
        ("--budget", "--tolerance ") if is_cli else ("budget", "same_within=")
    )
    if not estimate.round_count:
        return f"not reached: raise {budget_option}"
    if row.ratio is None and estimate.half_width is not None:
        return "no ratio: the metric is zero in some rounds; choose another metric"
    if row.ratio_low is None or row.ratio_high is None:
        return (
            f"had {estimate.round_count} of the {required_round_count} rounds that it needs: "
            f"raise {budget_option}"
        )
    tolerance_percent = math.ceil(100 * max(1 - row.ratio_low, row.ratio_high - 1))
    factor = math.ceil(required_round_count / estimate.round_count)
    time_text = (
        f"about {factor} times as long" if factor <= MAX_BUDGET_GROWTH_FACTOR else "far longer"
    )
    tolerance_hint = (
        f", or {tolerance_option}{tolerance_percent}" if tolerance_percent <= 50 else ""
    )
    return f"needs {time_text} (had {estimate.round_count} rounds){tolerance_hint}"


def _find_differences(record: Record) -> list[Difference]:
    """Return the differences between the sides in context, precision, packages and loaded files."""
    differences = [
        difference
        for difference in find_context_differences(*record.contexts)
        # A package that is missing on one side is relevant only if the other side loads it, and
        # `record.fingerprints` covers loaded packages.
        if not (difference.what.startswith("versions.") and "unset" in difference[1:])
    ]
    metadata_pairs = (case.metadata for case in record.cases)
    differences += find_precision_differences(
        (before, after) for before, after in metadata_pairs if before and after
    )
    reported_keys = {key.removeprefix("versions.") for key, _, _ in differences}
    before_fingerprints, after_fingerprints = record.fingerprints
    file_differences = []
    for key in sorted(before_fingerprints.keys() | after_fingerprints.keys()):
        before, after = (
            before_fingerprints.get(key, "not loaded"),
            after_fingerprints.get(key, "not loaded"),
        )
        if before == after:
            continue
        if not key.startswith(PACKAGE_PREFIX):
            file_differences.append(Difference(key, before, after))
        elif (
            key in before_fingerprints
            and key in after_fingerprints
            and key.removeprefix(PACKAGE_PREFIX) not in reported_keys
        ):
            before, after = strip_package_size(before), strip_package_size(after)
            after += ", different code" if before == after else ""
            differences.append(Difference(key, before, after))
    if len(file_differences) > MAX_LISTED_ITEMS:
        omitted_count = len(file_differences) - MAX_LISTED_ITEMS
        file_differences[MAX_LISTED_ITEMS:] = [Difference(f"{omitted_count} more files", "…", "…")]
    return differences + file_differences


def _build_warnings(
    record: Record, rows: list[ComparisonRow], differences: list[Difference]
) -> list[str]:
    """Return warnings for an interrupted run, files from the working tree, and identical sides."""
    warnings = [] if record.origin.is_finished else ["Interrupted: these results are incomplete."]
    for label, overlaid_files in zip(record.labels, record.overlay_files, strict=True):
        warnings += [f"{label} loaded {name} from the working tree." for name in overlaid_files]
    # A different commit is irrelevant unless it changes code that the cases load.
    relevant_differences = [
        difference for difference in differences if not difference.what.startswith("git")
    ]
    is_changed = any(row.program_changed or row.verdict in _CHANGE_VERDICTS for row in rows)
    # A --build command may install code that is missing from `record.fingerprints`.
    has_build_differences = record.origin.conditions.get("--build") and differences
    if (
        all(record.fingerprints)
        and not relevant_differences
        and not is_changed
        and not has_build_differences
    ):
        warnings.append(
            "NOTHING DIFFERS between the sides: they loaded identical code and data, and compiled "
            "identical programs under the same settings. So this shows only the machine's noise."
        )
    return warnings


def _build_method_notes(record: Record, rows: list[ComparisonRow]) -> list[str]:
    """Return the report notes that describe how `record` was measured and checked."""
    jaxbench_context = record.contexts[1].get("jaxbench")
    if not jaxbench_context:
        return []
    notes = []
    if record.is_shard:
        shard_size_text = f"{len(record.cases)} of {format_count(record.origin.total, 'row')}"
        notes.append(f"Shard {record.origin.shard_name}: {shard_size_text}.")
    notes.append(
        f"{format_count(record.round_count, 'round')} of fresh processes in "
        f"{record.elapsed_seconds:.0f} s, with the "
        f"{jaxbench_context['controls']['allocator']} allocator."
    )
    if any(row.ratio_low for row in rows):
        notes[-1] += " Intervals hold at 95% for all rows at once."
    notes += _describe_process_sharing([case for case in record.cases if all(case.metadata)])
    if changed_mask := [row.program_changed for row in rows if row.program_changed is not None]:
        change_count_text = f"{sum(changed_mask)} of {format_count(len(changed_mask), 'row')}"
        notes.append(f"The compiled program changed in {change_count_text}.")
    timed_cases = [case for case in record.cases if case.get_paired_samples("real_time")]
    checked_mask = [
        all(metadata and metadata.check == "passed" for metadata in case.metadata)
        for case in timed_cases
    ]
    unchecked_cases = [
        case for is_checked, case in zip(checked_mask, timed_cases, strict=True) if not is_checked
    ]
    status_counts = {
        "passed their check": sum(checked_mask),
        "equal on both sides": sum(case.output_status == "equal" for case in timed_cases),
        "unchecked": sum(not case.output_status for case in unchecked_cases),
    }
    if summary := ", ".join(
        f"{count} {status}" for status, count in status_counts.items() if count
    ):
        notes.append(f"Outputs: {summary}.")
    return notes


def _describe_process_sharing(cases: list[CaseRecord]) -> list[str]:
    """Return notes that state whether the sides shared a process and, if not, the reasons.

    A second note counts the `cases` that stopped early and make an identical call on both sides.
    """
    shared_count = sum(case.is_shared for case in cases)
    reasons = Counter(case.separation_reason for case in cases if case.separation_reason)
    separate_names = [case.name for case in cases if case.separation_reason]
    mode_texts = ["in one process"] if shared_count else []
    if reasons or not shared_count:
        suffix = f", since {format_list([reason for reason, _ in reasons.most_common()], 2, '; ')}"
        mode_texts.append(f"in separate processes{suffix if reasons else ''}")
    if len(mode_texts) > 1:
        mode_texts = [
            f"{mode_texts[0]} for {format_count(shared_count, 'row')}",
            f"for {format_list(separate_names)} {mode_texts[1]}",
        ]
    notes = [f"The sides ran {', and '.join(mode_texts)}."]
    if identical_count := sum(case.is_identical and case.stopped_early for case in cases):
        notes.append(
            f"In {format_count(identical_count, 'row')} both sides run only the same program on "
            "equal inputs, so the ratio is exactly 1."
        )
    return notes


def _build_rerun_command(
    record: Record, required_rounds: dict[str, int], flags: dict[str, str]
) -> str:
    """Return the command of `record`, restricted to the inconclusive cases and with a new budget.

    `required_rounds` maps each inconclusive case to its required round count, and the budget is
    based on the median count. `flags` holds the flags to add and their values. This function adds
    `--budget` to it, and also `--benchmark_filter` unless every case is inconclusive.
    """
    growth_factor = statistics.median(
        required_rounds[case.name] / max(1, len(case.trials))
        for case in record.cases
        if case.name in required_rounds
    )
    # A different filter would reassign cases to shards, so the rerun uses a single machine.
    shard_count = int(get_flag_value(record.command, "--shard", "1/1").rpartition("/")[2])
    elapsed_seconds = record.elapsed_seconds * max(
        1, shard_count * len(required_rounds) / max(len(record.cases), record.origin.total)
    )
    previous_budget_seconds = float(get_flag_value(record.command, "--budget", "0"))
    budget_seconds = max(
        min(MAX_BUDGET_GROWTH_FACTOR, max(1.5, growth_factor)) * elapsed_seconds,
        1.5 * previous_budget_seconds,
    )
    flags["--budget"] = str(10 * math.ceil(budget_seconds / 10))
    if len(required_rounds) < max(len(record.cases), record.origin.total):
        flags["--benchmark_filter"] = build_filter_regex(list_case_names(required_rounds))
    added_arguments = [f"{flag}={value}" for flag, value in flags.items()]
    return rewrite_command(
        record.command, added_arguments, [*flags, *ANALYSIS_FLAGS, "--save", "--shard"], "--resume"
    )
