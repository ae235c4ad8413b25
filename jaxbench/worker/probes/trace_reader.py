"""Parses an XLA profile into a `Trace`. It needs no device, so it also reads recorded profiles."""

import bisect
import re
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from jaxbench.worker.probes.trace import Event, Trace

CALL_ANNOTATION, PAUSE_ANNOTATION = "jaxbench: call", "jaxbench: paused"
# A trace with at least this many launches or GPU events is assumed to be truncated. The profiler's
# CUPTI collector retains at most 2**21 launches and 2**21 activities, some of which never appear in
# the profile.
MAX_GPU_EVENTS = 1_800_000
_CPU_COPY = re.compile(r"[HD]2[HD] Dispatch|.*::LinearizeInto")
_GPU_TRANSFER = re.compile(r"Memcpy(H2D|D2H)|Copy(HostToDevice|DeviceToHost)")
_TPU_OPERATION = re.compile(r"%(\S+) = ")


class EventsDropped(Exception):
    """The profiler dropped some of the device's events."""


def read_trace(profile: Any, is_cpu: bool) -> Trace:
    """Return the events of the calls in `profile` whose wall times are in the interquartile range.

    `is_cpu` says whether the calls ran on the CPU backend. It cannot be inferred, because on a
    machine with a GPU a CPU profile also has device planes.
    """
    trace, host_events = Trace(), []
    for plane in (plane for plane in profile.planes if not plane.name.startswith("/device:")):
        host_events += [raw_event for line in plane.lines for raw_event in line.events]
    host_events.sort(key=lambda raw_event: raw_event.start_ns)
    events_by_kind = {
        CALL_ANNOTATION: trace.calls,
        PAUSE_ANNOTATION: trace.pauses,
        "DevicePut": trace.uploads,
    }
    events_by_kind |= {"DevicePutWithSharding": trace.uploads, "PjitFunction": trace.dispatches}
    other_events = []
    for raw_event in host_events:
        if (kind := raw_event.name.partition("(")[0]) in events_by_kind:
            events_by_kind[kind].append(_convert_event(raw_event))
        else:
            other_events.append(raw_event)
    if is_cpu:
        _read_cpu_events(other_events, trace)
    else:
        _read_device_events(profile.planes, other_events, trace)
    _keep_typical_calls(trace)
    return trace


def _read_cpu_events(host_events: Iterable[Any], trace: Trace) -> None:
    """Add the CPU backend's operations and copies in `host_events` to `trace`."""
    started_events_by_name: dict[str, deque[Event]] = defaultdict(deque)
    for raw_event in host_events:
        event = _convert_event(raw_event)
        if _CPU_COPY.match(event.name):
            trace.copies.append(event._replace(name="copy between host and device"))
        elif (
            started_events := event.name.startswith("end: ")
            and started_events_by_name[event.name[5:]]
        ):
            # An operation that delegates to other threads returns early. Its "end: " event marks
            # when it finishes.
            trace.operations.append(started_events.popleft()._replace(end=event.start))
        elif (origin := _get_origin(_read_stats(raw_event)))[1]:
            started_events_by_name[event.name].append(event._replace(origin=origin))
    trace.operations += [
        event for started_events in started_events_by_name.values() for event in started_events
    ]


def _read_device_events(planes: Iterable[Any], host_events: Iterable[Any], trace: Trace) -> None:
    """Add the GPU or TPU events to `trace`. Raise EventsDropped if any are missing."""
    launches = {
        correlation_id: _convert_event(raw_event)
        for raw_event in host_events
        if (correlation_id := _read_stats(raw_event).get("correlation_id"))
    }
    unmatched_launches, kernel_names = dict(launches), set()
    for plane in (plane for plane in planes if plane.name.startswith("/device:")):
        lines = list(plane.lines)
        if plane.name.startswith("/device:TPU"):
            trace.operations += _iter_tpu_operations({line.name: line for line in lines})
        # Read only the stream lines, because a GPU's other lines summarize them.
        for raw_event in (
            raw_event
            for line in lines
            if line.name.startswith("Stream")
            for raw_event in line.events
        ):
            stats = _read_stats(raw_event)
            unmatched_launches.pop(device_correlation_id := stats.get("correlation_id"), None)
            events = trace.copies if _GPU_TRANSFER.match(raw_event.name) else trace.operations
            events.append(
                _convert_kernel_event(raw_event, stats, launches.get(device_correlation_id))
            )
            kernel_names.add(raw_event.name)
    # A kernel was lost if its launch has no device event. A launch has the name of its kernel or
    # contains "LaunchKernel". Other driver calls need not have a device event.
    unmatched_names = {
        launch.name for launch in unmatched_launches.values() if not launch.name.startswith("Mem")
    }
    has_lost_kernels = kernel_names and any(
        name in kernel_names or "LaunchKernel" in name for name in unmatched_names
    )
    if (
        has_lost_kernels
        or max(len(launches), len(trace.operations + trace.copies)) >= MAX_GPU_EVENTS
    ):
        raise EventsDropped


def _convert_kernel_event(raw_event: Any, stats: dict[str, Any], launch: Event | None) -> Event:
    """Return the Event of a GPU kernel. `launch` is the host event that launched it, if known."""
    # The device's clock differs from the host's by microseconds, so use the time of the launch.
    host_time = launch.start if launch else raw_event.start_ns + raw_event.duration_ns / 2
    module, operation = _get_origin(stats)
    if operation.startswith("command_buffer"):  # a CUDA graph hides its operations' names
        operation = ""
    return _convert_event(raw_event)._replace(
        name=operation or raw_event.name, host_time=host_time, origin=(module, operation)
    )


def _iter_tpu_operations(lines: dict[str, Any]) -> Iterator[Event]:
    """Yield the TPU operations, each with the name of its HLO module.

    `lines` holds the lines of the TPU's plane, by name. An operation's event has its HLO text as
    its name, and occurs during its module's event on the "XLA Modules" line.
    """
    modules = (
        sorted(map(_convert_event, lines["XLA Modules"].events)) if "XLA Modules" in lines else []
    )
    for event in map(_convert_event, lines["XLA Ops"].events if "XLA Ops" in lines else ()):
        midpoint = (event.start + event.end) / 2
        index = bisect.bisect(modules, midpoint, key=lambda module: module.start)
        module = modules[index - 1].name.partition("(")[0] if index else ""
        name = match[1] if (match := _TPU_OPERATION.match(event.name)) else event.name
        yield event._replace(name=name, host_time=midpoint, origin=(module, name))


def _convert_event(raw_event: Any) -> Event:
    return Event(
        raw_event.start_ns,
        raw_event.start_ns + raw_event.duration_ns,
        raw_event.name,
        raw_event.start_ns,
    )


def _read_stats(raw_event: Any) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # emitted for JAX's own iterator type
        return dict(raw_event.stats)


def _get_origin(stats: dict[str, Any]) -> tuple[str, str]:
    """Return the HLO module name and the operation name, each "" if `stats` lacks it."""
    return stats.get("hlo_module", ""), stats.get("hlo_op", "")


def _keep_typical_calls(trace: Trace) -> None:
    """Remove from `trace` the fastest and slowest quarters of the calls, and events during pauses.

    The profiler's startup distorts the time of the first call, and machine noise distorts the times
    of other calls.
    """
    call_starts = [call.start for call in trace.calls]
    pause_boundaries = [boundary for pause in trace.pauses for boundary in (pause.start, pause.end)]

    def find_call_index(event: Event) -> int:
        return max(0, bisect.bisect(call_starts, event.host_time) - 1)

    def is_timed(event: Event) -> bool:
        return bisect.bisect(pause_boundaries, event.host_time) % 2 == 0

    durations = [call.end - call.start for call in trace.calls]
    for pause in trace.pauses:
        durations[find_call_index(pause)] -= pause.end - pause.start
    ranked_indices = sorted(range(len(call_starts)), key=durations.__getitem__)
    quarter_count = (len(call_starts) + 1) // 4
    typical_indices = set(ranked_indices[quarter_count : len(ranked_indices) - quarter_count])
    event_groups = trace.operations, trace.copies, trace.uploads, trace.dispatches
    for events in event_groups:
        events[:] = filter(is_timed, events)
    for events in (*event_groups, trace.calls, trace.pauses):
        events[:] = [event for event in events if find_call_index(event) in typical_indices]
