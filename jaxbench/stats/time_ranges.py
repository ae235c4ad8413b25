"""Arithmetic on time ranges."""

import math
from collections.abc import Iterable, Sequence

DOMINANT_FRACTION = 0.85  # a layer or a source line with this fraction of a time represents it

TimeRange = tuple[float, float]  # (start, end)


def allocate_durations(
    time_ranges: Sequence[TimeRange], is_background: Sequence[bool]
) -> list[float]:
    """Divide the union of `time_ranges` among the ranges, and return each range's duration.

    Overlapping time is divided equally. A background range, such as a loop that encloses other
    ranges, gets only the time during which no foreground range is active.
    """
    events = sorted(
        (timestamp, is_end, index)
        for index, time_range in enumerate(time_ranges)
        for is_end, timestamp in enumerate(time_range)
    )
    # Index 0 is for foreground ranges and index 1 for background ranges. `cumulative_durations` is
    # the duration that a range would have been allocated if it had been active from the start.
    active_counts, cumulative_durations, previous_timestamp = [0, 0], [0.0, 0.0], 0.0
    durations = [0.0] * len(time_ranges)
    for timestamp, is_end, index in events:
        if any(active_counts):
            category_index = 0 if active_counts[0] else 1
            cumulative_durations[category_index] += (
                timestamp - previous_timestamp
            ) / active_counts[category_index]
        category_index, previous_timestamp = int(is_background[index]), timestamp
        active_counts[category_index] += -1 if is_end else 1
        durations[index] += (
            cumulative_durations[category_index]
            if is_end
            else -cumulative_durations[category_index]
        )
    return durations


def compute_union_duration(time_ranges: Iterable[TimeRange]) -> float:
    """Return the total duration of the union of `time_ranges`."""
    duration, max_end = 0.0, -math.inf
    for start, end in sorted(time_ranges):
        duration += max(0, end - max(start, max_end))
        max_end = max(max_end, end)
    return duration
