"""Compute a call's utilization of the machine's roofline ceilings, and identify its bottleneck."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

# Dispatching a call to another thread and waiting for it can take up to this multiple of
# `Ceilings.dispatch_ns`.
MAX_DISPATCH_FACTOR = 12
# If only one of the memory and compute utilizations is known, it must reach this value to identify
# the bottleneck.
MIN_CONCLUSIVE_UTILIZATION = 0.05


@dataclass(frozen=True)
class Ceilings:
    """The measured performance limits of a machine."""

    dispatch_ns: float  # The time of a trivial call.
    bandwidths: Sequence[Sequence[float]]  # Pairs of (bytes accessed by a copy, bytes per second).
    flops_per_second: float | None

    def interpolate_bandwidth(self, byte_count: float) -> float:
        """Return the bandwidth for a call that accesses `byte_count` bytes.

        The bandwidth depends on `byte_count` because a small working set may fit in a cache.
        """
        if byte_count <= self.bandwidths[0][0]:
            return self.bandwidths[0][1]
        for (start_bytes, start_rate), (end_bytes, end_rate) in pairwise(self.bandwidths):
            if byte_count <= end_bytes:
                return start_rate * (end_rate / start_rate) ** (
                    math.log(byte_count / start_bytes) / math.log(end_bytes / start_bytes)
                )
        return self.bandwidths[-1][1]


def compute_roofline(
    ceilings: Ceilings,
    byte_count: float | None,
    flop_count: float | None,
    wall_ns: float,
    device_ns: float | None = None,
    is_cold: bool = False,
) -> tuple[dict[str, float], str | None]:
    """Return counters for the memory and compute utilization, where known, and the bottleneck.

    The bottleneck is "dispatch", "memory" or "compute", or None if it cannot be determined.
    Utilization is relative to `device_ns` if given, and otherwise to `wall_ns`. `is_cold` means
    that the inputs are not in a cache, so the bandwidth of the largest working set applies.
    """
    min_time_ns = {}
    if byte_count:
        min_time_ns["memory"] = (
            1e9 * byte_count / ceilings.interpolate_bandwidth(math.inf if is_cold else byte_count)
        )
    if flop_count and ceilings.flops_per_second:
        min_time_ns["compute"] = 1e9 * flop_count / ceilings.flops_per_second
    utilizations = {
        resource: time_ns / (device_ns or wall_ns) for resource, time_ns in min_time_ns.items()
    }
    counters = {f"{resource}_share": utilization for resource, utilization in utilizations.items()}
    if not utilizations:
        return counters, None
    bottleneck = max(utilizations, key=utilizations.__getitem__)
    if device_ns:
        is_dispatch_bound = device_ns < wall_ns / 2
    else:
        is_short_call = wall_ns < MAX_DISPATCH_FACTOR * ceilings.dispatch_ns
        is_dispatch_bound = is_short_call and min_time_ns[bottleneck] < ceilings.dispatch_ns
    if is_dispatch_bound:
        return counters, "dispatch"
    return (
        counters,
        bottleneck
        if len(utilizations) == 2 or utilizations[bottleneck] >= MIN_CONCLUSIVE_UTILIZATION
        else None,
    )
