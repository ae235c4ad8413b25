"""Computes device time from a trace of JAX's profiler.

Device time is the time during which at least one operation runs on the device: a kernel, library
call, copy or memset. Overlapping operations count once, and gaps between operations do not count.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from jaxbench.stats.time_ranges import allocate_durations, compute_union_duration

_CONTROL_FLOW = re.compile(r"(while|conditional|call)\b")


class Event(NamedTuple):
    """A named interval in a trace. Times are in nanoseconds."""

    start: float
    end: float
    name: str
    # The event's time on the host's clock, which determines the call or pause that it belongs to.
    host_time: float
    origin: tuple[str, str] = ("", "")  # the HLO module name and the operation name


@dataclass
class Trace:
    """The profiler events of the calls whose wall times are in the interquartile range."""

    operations: list[Event] = field(default_factory=list)
    copies: list[Event] = field(default_factory=list)  # transfers between host and device
    uploads: list[Event] = field(default_factory=list)  # `device_put` calls on the host
    dispatches: list[Event] = field(default_factory=list)  # jitted calls on the host
    calls: list[Event] = field(default_factory=list)
    pauses: list[Event] = field(default_factory=list)
    # A factor for every duration, which corrects for the profiler's overhead.
    scale: float = 1

    @property
    def device_ns(self) -> float:
        """The device time per call, in nanoseconds."""
        return self._compute_ns_per_call(self.operations, self.copies)

    def split_wall_time(self, wall_ns: float) -> dict[str, float]:
        """Split `wall_ns` into nanoseconds of "compute", "transfer", "dispatch" and "host" time.

        `wall_ns` is the time of a call without tracing. Tracing slows the host, so the dispatch and
        host times are scaled to make the four parts sum to `wall_ns`. The compute and transfer
        times are scaled down only if they exceed `wall_ns`.
        """
        event_groups = self.operations, self.copies, self.uploads, self.dispatches, self.calls
        compute_ns, _, device_ns, device_and_dispatch_ns, traced_call_ns = (
            self._compute_ns_per_call(*event_groups[: index + 1]) for index in range(5)
        )
        traced_call_ns = max(
            device_and_dispatch_ns, traced_call_ns - self._compute_ns_per_call(self.pauses)
        )
        scale = min(1, wall_ns / device_ns) if device_ns else 1
        off_device_ns = wall_ns - device_ns * scale
        dispatch_ns = (
            off_device_ns * (device_and_dispatch_ns - device_ns) / (traced_call_ns - device_ns)
            if traced_call_ns > device_ns
            else 0
        )
        return {
            "compute": compute_ns * scale,
            "transfer": (device_ns - compute_ns) * scale,
            "dispatch": dispatch_ns,
            "host": off_device_ns - dispatch_ns,
        }

    def rank_operations(self) -> list[tuple[str, float, float]]:
        """Return (name, nanoseconds per call, runs per call) for each operation, slowest first.

        A control-flow operation is omitted if the trace has the operations inside it.
        """
        events = sorted(self.operations + self.copies, key=lambda event: (event.start, -event.end))
        events_by_name = defaultdict(list)
        for event, next_event in zip_longest(events, events[1:]):
            if not (
                _CONTROL_FLOW.match(event.name) and next_event and next_event.start < event.end
            ):
                events_by_name[event.name].append(event)
        ns_by_name = Counter(
            {
                name: self._compute_ns_per_call(occurrences)
                for name, occurrences in events_by_name.items()
            }
        )
        return [
            (name, ns, len(events_by_name[name]) / len(self.calls))
            for name, ns in ns_by_name.most_common()
        ]

    def sum_time_by_origin(self) -> dict[tuple[str, str], float]:
        """Split `device_ns` by (HLO module name, operation name)."""
        events = self.operations + self.copies
        control_flow_mask = [bool(_CONTROL_FLOW.match(event.name)) for event in events]
        ns_by_origin: dict[tuple[str, str], float] = defaultdict(float)
        for event, ns in zip(
            events,
            allocate_durations([event[:2] for event in events], control_flow_mask),
            strict=True,
        ):
            ns_by_origin[event.origin] += self.scale * ns / len(self.calls)
        return ns_by_origin

    def _compute_ns_per_call(self, *groups: Iterable[Event]) -> float:
        """Return the scaled nanoseconds per call during which any event in `groups` is running."""
        intervals = ((event.start, event.end) for group in groups for event in group)
        return self.scale * compute_union_duration(intervals) / len(self.calls)
