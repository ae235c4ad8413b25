"""Attributes a call's device time to the user's model layers and source lines."""

import linecache
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxbench.stats.time_ranges import DOMINANT_FRACTION
from jaxbench.worker.guards.jaxprs import unwrap_jaxpr
from jaxbench.worker.guards.monitoring import Program
from jaxbench.worker.load.redirect import is_user_file
from jaxbench.worker.probes.hlo_sources import Frame, OperationSource, build_source_resolver

TimesBySource = dict[OperationSource, float]  # in nanoseconds

# A layer gets its own row if it takes at least this fraction of the device time. A source line
# needs a third of this fraction.
MIN_ROW_FRACTION = 0.03
REMAINDER_LABEL, UNATTRIBUTED_LABEL = "(the rest)", "(not attributed)"


def attribute_device_time(
    operation_times: Mapping[tuple[str, str], float], programs: Sequence[Program]
) -> Any:
    """Return the `attributed_share`, `layers` and `lines` entries of the JSON of `explain`.

    `operation_times` maps (HLO module name, operation name) to nanoseconds.
    """
    resolvers = _build_source_resolvers(programs)
    times: TimesBySource = defaultdict(float)
    for (module, operation), ns in operation_times.items():
        eager_source = OperationSource((module.removeprefix("jit_"),) if module else ())
        times[resolvers[module](operation) if module in resolvers else eager_source] += ns
    total_ns = sum(times.values())
    min_ns = MIN_ROW_FRACTION * total_ns
    return {
        "attributed_share": total_ns
        and sum(ns for source, ns in times.items() if source.frames) / total_ns,
        "layers": list(_iter_layer_rows(_strip_root_scope(times), 0, min_ns)),
        "lines": _build_line_rows(times, min_ns / 3),
    }


def _build_source_resolvers(
    programs: Sequence[Program],
) -> dict[str, Callable[[str], OperationSource]]:
    """Return, for each HLO module name, a function that maps an operation name to its source.

    If there are several `programs`, those not defined in a user file are omitted. JAX compiles a
    built-in program once for all call sites, so its metadata does not identify the calling line. A
    module name that several executables use is omitted as ambiguous.
    """
    hlo_texts_by_module = defaultdict(list)
    for program in {id(program.executable): program for program in programs}.values():
        file = getattr(
            getattr(unwrap_jaxpr(program.jaxpr), "debug_info", None), "func_filename", None
        )
        if len(programs) == 1 or is_user_file(file or __file__):
            hlo_text = program.executable.as_text()
            hlo_texts_by_module[re.split(r"[\s,]", hlo_text, maxsplit=2)[1]].append(hlo_text)
    return {
        module: build_source_resolver(hlo_texts[0])
        for module, hlo_texts in hlo_texts_by_module.items()
        if len(hlo_texts) == 1
    }


def _strip_root_scope(times: TimesBySource) -> TimesBySource:
    """Return `times` without any scope that encloses all others, such as the model's root."""
    root_scopes = {source.scopes[0] for source in times if source.scopes}
    if len(root_scopes) != 1 or all(len(source.scopes) < 2 for source in times):
        return times
    stripped_times: TimesBySource = defaultdict(float)
    for source, ns in times.items():
        stripped_times[replace(source, scopes=source.scopes[1:])] += ns
    return _strip_root_scope(stripped_times)


def _group_times(
    times: TimesBySource, key: Callable[[OperationSource], Any]
) -> dict[Any, TimesBySource]:
    """Group `times` by `key`, in descending order of total time."""
    groups: dict[Any, TimesBySource] = defaultdict(dict)
    for source, ns in times.items():
        groups[key(source)][source] = ns
    return dict(sorted(groups.items(), key=lambda group: -sum(group[1].values())))


def _iter_layer_rows(times: TimesBySource, depth: int, min_ns: float) -> Iterator[dict[str, Any]]:
    """Yield a row for each layer at `depth` that takes at least `min_ns`, then its sublayers' rows.

    At depth 0, operations outside every layer are grouped by their function, and a final row sums
    the layers that take less than `min_ns`.
    """

    def get_layer_name(source: OperationSource) -> str | None:
        if len(source.scopes) > depth:
            return "/".join(source.scopes[: depth + 1])
        if depth:
            return None
        return (
            f"{source.frames[-1].function.rpartition('>.')[2]}()"
            if source.frames
            else UNATTRIBUTED_LABEL
        )

    remainder: TimesBySource = {}
    for name, layer_times in _group_times(times, get_layer_name).items():
        if name is None or sum(layer_times.values()) < min_ns:
            remainder |= layer_times
        else:
            yield {
                "name": name,
                "depth": depth,
                **_summarize_times(layer_times, _find_representative_frame(layer_times)),
            }
            yield from _iter_layer_rows(layer_times, depth + 1, min_ns)
    if remainder and not depth:
        yield {"name": REMAINDER_LABEL, "depth": 0, **_summarize_times(remainder, None)}


def _find_representative_frame(times: TimesBySource) -> Frame | None:
    """Return the innermost frame that has at least DOMINANT_FRACTION of the total of `times`.

    If no frame does, return the frame with the most time. Return None if there are no frames.
    """
    ns_by_stack: dict[tuple[Frame, ...], float] = defaultdict(float)
    for source, ns in times.items():
        for length in range(1, len(source.frames) + 1):
            ns_by_stack[source.frames[:length]] += ns
    dominant_stacks = [
        prefix
        for prefix, ns in ns_by_stack.items()
        if ns >= DOMINANT_FRACTION * sum(times.values())
    ]
    stack = (
        max(dominant_stacks, key=len)
        if dominant_stacks
        else max(ns_by_stack, key=ns_by_stack.__getitem__, default=())
    )
    return stack[-1] if stack else None


def _build_line_rows(times: TimesBySource, min_ns: float) -> list[dict[str, Any]]:
    """Return a row for each source line that takes at least `min_ns`, and one for the remainder."""
    rows, remainder = [], TimesBySource()
    for frame, line_times in _group_times(
        times, lambda source: source.frames[-1] if source.frames else None
    ).items():
        if sum(line_times.values()) < min_ns:
            remainder |= line_times
        else:
            code = (
                linecache.getline(frame.file, frame.line).strip() if frame else UNATTRIBUTED_LABEL
            )
            rows.append({"code": code, **_summarize_times(line_times, frame)})
    return (
        [*rows, {"code": REMAINDER_LABEL, **_summarize_times(remainder, None)}]
        if remainder
        else rows
    )


def _summarize_times(times: TimesBySource, frame: Frame | None) -> dict[str, Any]:
    """Return a row's fields: the location of `frame`, and the total, forward and backward times."""
    ns_by_direction = {
        f"{direction}_ns": sum(ns for source, ns in times.items() if source.direction == direction)
        for direction in ("forward", "backward")
    }
    file = frame and Path(frame.file)
    file = file.relative_to(Path.cwd()) if file and file.is_relative_to(Path.cwd()) else file
    location = {"file": file and str(file), "line": frame and frame.line}
    return {**location, "ns": sum(times.values()), **ns_by_direction}
