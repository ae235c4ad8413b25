"""Detect steps in a series of absolute values, with the `ruptures` library."""

import math
from itertools import pairwise

import numpy as np

from jaxbench.errors import UsageError

MIN_SEGMENT_RUNS = 3  # The number of runs required on each side of a step.
PENALTY_FACTOR = 6  # The penalty for a step is this factor times log(total_value_count).
MIN_NOISE_STDDEV = 0.005
# The smallest reported step, in standard deviations of the noise. A smaller step may be a temporary
# change in the machine's speed, which can last for several runs. A value that differs from its
# local median by more than this many standard deviations is also treated as an outlier.
MIN_STEP_STDDEVS = 3


def detect_steps(
    log_values: np.ndarray, tolerance: float, total_value_count: int
) -> list[tuple[int, float]]:
    """Return the first index after each step in `log_values`, paired with the step's log ratio.

    A step must exceed both the fraction `tolerance` and `MIN_STEP_STDDEVS` standard deviations of
    the noise. `total_value_count` is the number of values in the series of all cases, and sets the
    penalty for a step. Raise `UsageError` if `ruptures` is not installed.
    """
    try:
        from ruptures import KernelCPD
    except ImportError:
        raise UsageError(
            "detecting steps in saved runs requires the ruptures package, which has no release "
            "for this Python version; use Python 3.13"
        ) from None
    if len(log_values) < 2 * MIN_SEGMENT_RUNS:
        return []
    noise_stddev = max(MIN_NOISE_STDDEV, 1.05 * float(np.median(abs(np.diff(log_values)))))
    padded_values = np.r_[np.median(log_values[:3]), log_values, np.median(log_values[-3:])]
    local_medians = np.median([padded_values[:-2], log_values, padded_values[2:]], axis=0)
    # Replace each isolated outlier with its local median.
    filtered_values = np.where(
        abs(log_values - local_medians) > MIN_STEP_STDDEVS * noise_stddev, local_medians, log_values
    )
    detector = KernelCPD(min_size=MIN_SEGMENT_RUNS).fit(
        (filtered_values - filtered_values.mean()) / noise_stddev
    )
    segment_ends = detector.predict(pen=PENALTY_FACTOR * math.log(total_value_count))
    levels = [
        float(np.median(log_values[start:end])) for start, end in pairwise([0, *segment_ends])
    ]
    steps = zip(
        map(int, segment_ends), (after - before for before, after in pairwise(levels)), strict=False
    )
    min_log_ratio = max(math.log1p(tolerance), MIN_STEP_STDDEVS * noise_stddev)
    return [(index, log_ratio) for index, log_ratio in steps if abs(log_ratio) > min_log_ratio]
