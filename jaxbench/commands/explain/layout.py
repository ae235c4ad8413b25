"""Builds the report of `explain`: a breakdown of each case's time and memory."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from jaxbench.analysis.metrics import make_metric
from jaxbench.report.document import (
    Document,
    Highlight,
    Table,
    TableLine,
    build_values_table,
    drop_empty_tables,
    select_roofline_points,
)
from jaxbench.stats.time_ranges import DOMINANT_FRACTION
from jaxbench.text import MAX_LISTED_ITEMS, format_count, format_quantity

JsonObject = Mapping[str, Any]

MAX_LABEL_LENGTH = 44
_COUNTER_TITLES = {
    "flops_per_second": "FLOP/s",
    "compute_share": "of peak",
    "bytes_per_second": "bytes/s",
    "memory_share": "of copy",
    "backward_ns": "backward",
}
_NOTES = [
    "Compute is the device's operations; transfer is copying between host and device inside the "
    "call; dispatch is JAX launching programs; host is the remaining time: Python overhead and "
    "thread wake-up latency.",
    "Peak is the maximum memory that one call uses in addition to its inputs. The other sizes come "
    "from XLA's buffer assignment.",
]


def build_explanation_document(
    title: str, context: JsonObject, cases: Sequence[JsonObject]
) -> Document:
    timed_cases = [case for case in cases if "wall_ns" in case]
    device = f"{context['device']['kind']}, {format_count(context['threads']['cores'], 'core')}"
    tables = drop_empty_tables(
        _build_attribution_table("By layer", timed_cases, "layers", "name"),
        _build_attribution_table("By source line", timed_cases, "lines", "code"),
        _build_breakdown_table(cases),
        _build_utilization_table(timed_cases),
        _build_operations_table(timed_cases),
        _build_quantities_table("Once, before the loop", timed_cases, "once_ns", "ns"),
        _build_quantities_table("Memory", timed_cases, "bytes", "B"),
    )
    failure_count = sum("error" in case for case in cases)
    case_summaries = [
        (
            case["name"],
            f"{format_quantity(case['wall_ns'], 'ns')}, "
            f"{_describe_bottleneck(case)}{_describe_hotspot(case)}",
        )
        for case in (timed_cases if len(timed_cases) <= MAX_LISTED_ITEMS else ())
    ]
    return Document(
        title=f"{title}, explained",
        warnings=[f"{format_count(failure_count, 'case')} failed."] if failure_count else [],
        summary=[*case_summaries, ("Device", device), ("JAX", context["versions"]["jax"])],
        notes=_NOTES,
        tables=tables,
        roofline={
            "cases": select_roofline_points(
                (case["name"], case["counters"]) for case in timed_cases
            )
        },
        width=120,
    )


def _describe_bottleneck(case: JsonObject) -> str:
    """Return the resource that limits `case`, if known, and the largest part of its wall time."""
    component_ns = case["parts_ns"]
    largest_component = max(component_ns, key=component_ns.__getitem__)
    text = f"{component_ns[largest_component] / case['wall_ns']:.0%} {largest_component}"
    return f"bound by {case['bound']}; {text}" if case["bound"] else text


def _describe_hotspot(case: JsonObject) -> str:
    """Return a sentence that names the most expensive top-level layer, and at most one sublayer.

    To find the sublayer, descend repeatedly to the most expensive child. Descend only while that
    child takes over half of its parent's time, or the parent takes over `DOMINANT_FRACTION`
    of the device time.

    If `case` has no named scope, name the most expensive source line instead. Return "" if less
    than half of the device time is attributed to source code.
    """
    if case["attributed_share"] < 0.5:
        return ""

    def describe_entry(entry: JsonObject) -> str:
        percentage, location = f"{entry['ns'] / case['device_ns']:.0%}", _format_location(entry)
        return (
            f"{percentage} in {entry['name']} ({location})"
            if "name" in entry
            else f"{percentage} at {location}"
        )

    if not _has_layers(case):
        return f". Of the device time, {describe_entry(max(case['lines'], key=itemgetter('ns')))}"
    top_layer = inner_layer = case["layers"][0]
    for layer in case["layers"][1:]:
        should_descend = (
            layer["ns"] > inner_layer["ns"] / 2
            or inner_layer["ns"] > DOMINANT_FRACTION * case["device_ns"]
        )
        if layer["depth"] <= inner_layer["depth"] or not should_descend:
            break
        inner_layer = layer
    return f". Of the device time, {describe_entry(top_layer)}" + (
        f", {describe_entry(inner_layer)}" if inner_layer != top_layer else ""
    )


def _has_layers(case: JsonObject) -> bool:
    """Return whether `case` has a layer that is a named scope.

    The other entries, such as "function()" for operations outside any scope, end with ")".
    """
    return any(not layer["name"].endswith(")") for layer in case["layers"])


def _format_location(entry: JsonObject) -> str:
    """Return "DIRECTORY/FILE:LINE" for a layer or source line, or "-" if the file is unknown."""
    return f"{'/'.join(entry['file'].split('/')[-2:])}:{entry['line']}" if entry["file"] else "-"


def _build_attribution_table(
    title: str, cases: Sequence[JsonObject], entries_key: str, label_key: str
) -> Table:
    """Return a table of the device time per layer or per source line.

    `entries_key` is "layers" or "lines". `label_key` selects each entry's text in the first column.
    """
    has_entries = _has_layers if entries_key == "layers" else itemgetter("attributed_share")
    entries = [(case, entry) for case in filter(has_entries, cases) for entry in case[entries_key]]
    passes = ["forward", "backward"] if any(entry["backward_ns"] for _, entry in entries) else []
    lines = []
    for case, entry in entries:
        fraction = entry["ns"] / case["device_ns"]
        pass_times = [entry[f"{pass_name}_ns"] or None for pass_name in passes]
        depth = entry.get("depth", 0)
        label = "· " * depth + entry[label_key].split("/", depth)[-1]
        label = f"{label[: MAX_LABEL_LENGTH - 1]}…" if len(label) > MAX_LABEL_LENGTH else label
        cells = [
            label,
            f"{fraction:.0%}",
            *(format_quantity(time_ns, "ns") for time_ns in (entry["ns"], *pass_times)),
        ]
        sort_keys = [None, fraction, entry["ns"], *pass_times, None]
        lines.append(TableLine([*cells, _format_location(entry)], sort_keys, group=case["name"]))
    columns = ["layer" if entries_key == "layers" else "code", "of device", "time", *passes, "line"]
    return Table(title, columns, f"<{'>' * (len(passes) + 2)}<", lines, "case", primary_column=1)


def _build_breakdown_table(cases: Sequence[JsonObject]) -> Table:
    """Return a table that splits the wall time of one call into its components."""
    components = ["compute", "transfer", "dispatch", "host"]
    lines = []
    for case in cases:
        if "wall_ns" not in case:
            status = "failed" if "error" in case else "skipped"
            note, cells = case.get("error") or case["skip"], [case["name"], *["-"] * 6, status]
            highlight: Highlight = "failed" if "error" in case else ""
            lines.append(TableLine(cells, note=note, highlight=highlight, category=status))
            continue
        times = [
            case["wall_ns"],
            case["device_ns"],
            *(case["parts_ns"][name] or None for name in components),
        ]
        largest_component = max(components, key=case["parts_ns"].__getitem__)
        cells = [
            case["name"],
            *(format_quantity(time, "ns") for time in times),
            _describe_bottleneck(case),
        ]
        lines.append(
            TableLine(
                cells, [None, *times, None], "; ".join(case["notes"]), category=largest_component
            )
        )
    return Table("One call", ["case", "wall", "device", *components, "answer"], "<>>>>>><", lines)


def _build_operations_table(cases: Sequence[JsonObject]) -> Table:
    lines = [
        TableLine(
            [
                name[:80],
                format_quantity(time_ns, "ns"),
                f"{time_ns / case['device_ns']:.0%}",
                f"{run_count:g}",
            ],
            [None, time_ns, time_ns / case["device_ns"], run_count],
            group=case["name"],
        )
        for case in cases
        for name, time_ns, run_count in case["operations"]
        if case["device_ns"]
    ]
    columns = ["operation", "time", "of device", "runs"]
    return Table("Top operations", columns, "<>>>", lines, group_title="case", primary_column=2)


def _build_quantities_table(title: str, cases: Sequence[JsonObject], key: str, unit: str) -> Table:
    """Return a table with one line per case, and one column per item of `case[key]`.

    The values are in `unit`. A value of 0 is shown as missing.
    """
    case_values = [
        (case["name"], {name: value for name, value in case[key].items() if value})
        for case in cases
    ]
    return build_values_table(
        title, case_values, {name: unit for case in cases for name in case[key]}
    )


def _build_utilization_table(cases: Sequence[JsonObject]) -> Table:
    """Return a table of the counters in `_COUNTER_TITLES`, and each case's limiting resource.

    Omit the cases that have none of these counters.
    """
    cases = [case for case in cases if case["counters"].keys() & _COUNTER_TITLES]
    keys = [key for key in _COUNTER_TITLES if any(key in case["counters"] for case in cases)]
    lines = []
    for case in cases:
        values = list(map(case["counters"].get, keys))
        units = (make_metric(key).unit.removesuffix("/s") for key in keys)
        cells = [case["name"], *map(format_quantity, values, units), case["bound"] or "-"]
        lines.append(TableLine(cells, [None, *values, None], category=case["bound"] or ""))
    columns = ["case", *(_COUNTER_TITLES[key] for key in keys), "bound by"]
    return Table("Against the ceilings", columns, "<" + ">" * len(keys) + "<", lines)
