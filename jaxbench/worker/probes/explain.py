"""Breaks down one case's time and memory for `jaxbench explain`."""

import math
from pathlib import Path
from typing import Any

from jaxbench.protocol import Explain, Explained, Open
from jaxbench.system.files import replace_file
from jaxbench.text import MAX_LISTED_ITEMS
from jaxbench.worker.prepared_case import PreparedCase
from jaxbench.worker.probes import memory, passes
from jaxbench.worker.probes.attribution import attribute_device_time
from jaxbench.worker.timer import Timer
from jaxbench.worker.warm_up import warm_up_case


def explain_case(prepared: PreparedCase, probes: passes.Probes, request: Explain) -> Explained:
    """Profile the `prepared` case, and return its entry in the JSON of `explain`."""
    explanation = probes.run_in_loop(
        prepared, lambda timer: _profile_call(prepared, timer, request)
    )
    one_time_seconds = {**prepared.metadata.stage_seconds, "upload": prepared.upload_seconds}
    ceiling_fractions, bound = probes.compute_roofline(
        prepared, explanation["wall_ns"], explanation["device_ns"]
    )
    call_ns = explanation["device_ns"] or explanation["wall_ns"]
    rates = {
        name: work_per_call * 1e9 / call_ns
        for name, work_per_call in prepared.metadata.work.items()
    }
    counters = prepared.compute_counters(call_ns)
    rates |= {name: value for name, value in counters.items() if math.isfinite(value)}
    explanation["check"] = prepared.metadata.check
    explanation["once_ns"] = {stage: seconds * 1e9 for stage, seconds in one_time_seconds.items()}
    explanation["counters"] = rates | ceiling_fractions | probes.measure_backward_time(prepared)
    return Explained(explanation | {"bound": bound, "notes": prepared.metadata.notes})


def _profile_call(prepared: PreparedCase, timer: Timer, request: Explain) -> dict[str, Any]:
    """Return the time and memory breakdown of a typical call, and write any requested files."""
    activity = warm_up_case(prepared, timer, Open())
    wall_ns, call_count = request.wall_ns, passes.choose_pass_call_count(timer)
    output_directory = Path(request.trace_directory) if request.trace_directory else None
    trace = passes.record_corrected_trace(prepared, timer, call_count, wall_ns, output_directory)
    if activity.programs:
        passes.require_device_events(trace, activity)
    if request.hlo_file and activity.programs:
        hlo_texts = (program.executable.as_text() for program in activity.programs)
        replace_file(Path(request.hlo_file), "\n".join(hlo_texts))
    memory_analysis = memory.get_memory_analysis(activity.programs)
    return {
        "wall_ns": wall_ns,
        "device_ns": trace.device_ns or None,
        "parts_ns": trace.split_wall_time(wall_ns),
        **attribute_device_time(trace.sum_time_by_origin(), activity.programs),
        "operations": trace.rank_operations()[:MAX_LISTED_ITEMS],
        "bytes": memory_analysis | {"peak": memory.measure_peak_bytes(timer, activity.programs)},
    }
