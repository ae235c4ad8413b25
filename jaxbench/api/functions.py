"""Implement `jb.measure`, `jb.compare`, `jb.run`, `jb.explain` and `jb.tune`."""

import linecache
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from jaxbench.analysis.compare_paired import compare_paired_run, require_metric
from jaxbench.analysis.comparison import ComparisonRow
from jaxbench.analysis.metrics import MAX_ERROR
from jaxbench.api.bench_export import EXPORTED_BENCH_PATH, export_cases, list_latest_families
from jaxbench.api.results import Explanation, Measurement, Outcome, Results, Tuned
from jaxbench.api.tables import build_results
from jaxbench.commands.ab.command import AbOptions, time_sides
from jaxbench.commands.explain.command import ExplainOptions, profile_cases
from jaxbench.commands.explain.layout import build_explanation_document
from jaxbench.commands.run.command import DEFAULT_MIN_TIME, RunOptions, time_cases
from jaxbench.commands.tune.candidates import group_candidates
from jaxbench.commands.tune.command import TuneOptions, run_tuning
from jaxbench.commands.tune.layout import (
    build_tuning_document,
    explain_missing_winner,
    serialize_tuning,
)
from jaxbench.commands.tune.results import evaluate_group
from jaxbench.define.case import Case
from jaxbench.define.grid import Family, args_product, format_case_name
from jaxbench.engine.runner import ignore_progress
from jaxbench.errors import CaseError, UsageError, suggest_choice
from jaxbench.formats.stored import serialize_paired_record
from jaxbench.report.comparison_layout import build_comparison_document
from jaxbench.report.document import Document
from jaxbench.report.render_json import render_json
from jaxbench.stats.verdicts import DEFAULT_TOLERANCE
from jaxbench.text import join_notes

Timeable = Callable[..., Any] | Case

# The options that enable a measurement in addition to wall time.
_PROBE_OPTIONS = ("device_time", "memory", "roofline")
_COMMAND_OPTIONS = ("cores", "timeout", "cold", *_PROBE_OPTIONS)


def measure(
    fn: Timeable,
    *args: Any,
    name: str | None = None,
    repetitions: int = 3,
    min_time: float | None = None,
    device: str | None = None,
    **options: Any,
) -> Measurement:
    """Time `fn(*args)` in `repetitions` new processes, and return the measurement.

    `fn` may be a `Case`, which supplies its own arguments. `name` labels the result, `min_time` is
    the minimum timed duration per process in seconds, and `device` is "cpu" or "gpu". `options`
    accepts the parameters of `Case`, and cores, timeout, device_time, memory, roofline and cold.

    Raise CaseError if `fn` fails, is skipped or returns a wrong output.
    """
    flags, case = _pop_command_options(options), _build_case(fn, args, options)
    with export_cases(name or _get_function_name(case), {"only": case}, device) as command_options:
        results = _time_cases(repetitions, min_time, command_options | flags)
    for case_name, cause in (results.errors | results.skipped).items():
        raise CaseError(f"{case_name}: {cause}")
    [measurement] = results.cases.values()
    return measurement


def run(
    filter: str = "",
    *,
    repetitions: int = 1,
    min_time: float | None = None,
    device: str | None = None,
    **options: Any,
) -> Results:
    """Time the registered cases whose names match the regex `filter`, and return the results.

    A failed case is listed in the results and does not raise. `options` accepts cores, timeout,
    device_time, memory, roofline and cold. The other parameters are the same as for `measure`.
    """
    flags = _pop_command_options(options) | {"benchmark_filter": filter}
    for unknown_option in options:
        raise TypeError(
            f"run has no option {unknown_option}.{suggest_choice(unknown_option, _COMMAND_OPTIONS)}"
        )
    with export_cases("", {}, device, list_latest_families()) as command_options:
        return _time_cases(repetitions, min_time, command_options | flags)


def explain(
    fn: Timeable, *args: Any, name: str | None = None, device: str | None = None, **options: Any
) -> Explanation:
    """Profile `fn(*args)`, and return a breakdown of its time and memory.

    The parameters and exceptions have the same meaning as for `measure`.
    """
    flags, case = _pop_command_options(options), _build_case(fn, args, options)
    with export_cases(name or _get_function_name(case), {"only": case}, device) as command_options:
        report_data = profile_cases(
            ExplainOptions(target=EXPORTED_BENCH_PATH, **command_options, **flags), ignore_progress
        ).get_or_raise()
    [case_data] = report_data["cases"]
    if cause := case_data.get("error") or case_data.get("skip"):
        raise CaseError(f"{case_data['name']}: {cause}")
    for line in case_data["lines"]:  # Workers cannot read the source of notebook cells.
        line["code"] = line["code"] or linecache.getline(line["file"], line["line"]).strip()
    document = build_explanation_document(case_data["name"], **report_data)
    return Explanation(document, render_json(report_data), case_data)


def compare(
    before: Timeable,
    after: Timeable,
    *args: Any,
    name: str | None = None,
    budget: float | None = None,
    same_within: float | None = None,
    metric: str = "real_time",
    device: str | None = None,
    **options: Any,
) -> Outcome:
    """Time `before(*args)` against `after(*args)` as `jaxbench ab` does, and return the outcome.

    `budget` limits the total wall time, in seconds. `same_within` is the largest change in `metric`
    that counts as no change, in percent (the --tolerance of `ab`). `name`, `device` and `options`
    are the same as for `measure`.
    """
    flags = _pop_command_options(options) | {"metric": metric, "budget": budget}
    cases = {
        "before": _build_case(before, args, options),
        "after": _build_case(after, args, options),
    }
    labels = [_get_function_name(case) for case in cases.values()]
    tolerance = (
        DEFAULT_TOLERANCE
        if same_within is None
        else _require_non_negative("same_within", same_within) / 100
    )
    with export_cases(name or labels[1], cases, device) as command_options:
        command_options |= {side: [f"axis:impl={side}"] for side in cases}
        command_options |= flags | {"tolerance": tolerance}
        record = time_sides(AbOptions(target=EXPORTED_BENCH_PATH, **command_options)).get_or_raise()
    require_metric(record, metric)
    comparison = compare_paired_run(record := replace(record, labels=labels))
    differences = [
        difference for difference in comparison.differences if difference.what != "axis.impl"
    ]
    document = build_comparison_document(replace(comparison, differences=differences))
    tables = document.tables if any(map(flags.get, _PROBE_OPTIONS)) else document.tables[:1]
    document = replace(
        document,
        warnings=record.warnings,
        summary=list(comparison.environment.items()),
        tables=tables,
    )
    json_text = render_json({"paired": serialize_paired_record(record)})
    outcome, *backward_outcomes = (
        _build_outcome(row, document, json_text) for row in comparison.rows
    )
    for backward in backward_outcomes:
        note = f"backward pass: {backward.verdict}" if backward.verdict != "same" else ""
        outcome = replace(outcome, note=join_notes(note, outcome.note), backward=backward)
    return outcome


def _build_outcome(row: ComparisonRow, document: Document, json_text: str) -> Outcome:
    ratio = row.comparable_ratio
    ratio_bounds = (row.ratio_low, row.ratio_high) if ratio else (None, None)
    times_ns, max_error = (row.before, row.after), row.counters.get(MAX_ERROR.name, (None, None))[1]
    statistics = (*times_ns, ratio, *ratio_bounds)
    return Outcome(
        document,
        json_text,
        row.name,
        row.verdict,
        *statistics,
        row.note,
        max_error,
        {**row.counters},
    )


def tune(
    fn: Callable[..., Any],
    *args: Any,
    over: Mapping[str, Iterable[Any]],
    name: str | None = None,
    budget: float | None = None,
    metric: str = "real_time",
    device: str | None = None,
    **options: Any,
) -> Tuned:
    """Search for the keyword arguments `setting` that optimize `fn(*args, **setting)`.

    `over` maps each keyword to its candidate values, and every combination is a candidate setting.
    The other parameters are the same as for `compare`. Return the best setting with its ties and
    the rejected settings, or raise CaseError if no setting has a correct output.
    """
    flags: dict[str, Any] = _pop_command_options(options) | {"metric": metric, "budget": budget}
    name = name or _get_function_name(Case(fn, *args, **options))

    @args_product(**over)
    def build_case(**setting: Any) -> Case:
        return Case(partial(fn, **setting), *args, **options)

    family = Family(name, build_case)
    with export_cases("", {}, device, [family]) as command_options:
        record = run_tuning(
            TuneOptions(target=EXPORTED_BENCH_PATH, over=list(over), **command_options, **flags)
        ).get_or_raise()
    [tuning_result] = tuning_results = list(map(evaluate_group, group_candidates(record)))
    if not tuning_result.best:
        raise CaseError(f"{name}: {explain_missing_winner(tuning_result)}")
    points_by_name = {format_case_name(name, point): point for point in family.grid.list_points()}
    settings_by_name = {
        case_name: {axis: value for axis, (_, value) in point.items()}
        for case_name, point in points_by_name.items()
    }
    ties = [
        settings_by_name[candidate.name]
        for candidate in tuning_result.candidates
        if candidate.verdict == "tie"
    ]
    rejections = [
        (settings_by_name[case_name], rejection.cause)
        for case_name, rejection in tuning_result.rejections.items()
    ]
    report_data = serialize_tuning(record, tuning_results, [])
    document = build_tuning_document(record, tuning_results)
    result_fields = (
        settings_by_name[tuning_result.best.name],
        ties,
        rejections,
        report_data["groups"][0],
    )
    return Tuned(
        replace(document, title=f"{name}, tuned"), render_json(report_data), *result_fields
    )


def _pop_command_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the `_COMMAND_OPTIONS` from `options` and return them. The remainder is for `Case`."""
    return {name: options.pop(name) for name in _COMMAND_OPTIONS if name in options}


def _time_cases(
    repetitions: int, min_time: float | None, command_options: dict[str, Any]
) -> Results:
    min_time_text = (
        DEFAULT_MIN_TIME if min_time is None else f"{_require_non_negative('min_time', min_time)}s"
    )
    options = RunOptions(
        targets=[EXPORTED_BENCH_PATH],
        repetitions=repetitions,
        min_time=min_time_text,
        **command_options,
    )
    return build_results(time_cases(options).get_or_raise())


def _require_non_negative(option: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise UsageError(f"{option} must be a finite number of 0 or more, not {value!r}")
    return value


def _build_case(fn: Timeable, args: tuple[Any, ...], options: dict[str, Any]) -> Case:
    if not isinstance(fn, Case):
        return Case(fn, *args, **options)
    if args or options:
        raise TypeError(
            "a Case already has its arguments and options; pass them to Case() instead "
            f"(got {len(args)} extra argument(s) and the options {list(options)})"
        )
    return fn


def _get_function_name(case: Case) -> str:
    fn = getattr(case.fn, "func", case.fn)  # A `partial` has no `__name__`.
    return getattr(fn, "__name__", type(fn).__name__).strip("<>")
