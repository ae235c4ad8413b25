"""Estimate one case's value at each commit, from log ratios between pairs of commits.

A link is one measured log ratio, and a level is the fitted log value at a commit. A step is an
abrupt change, which is detected from the links between adjacent commits. The steps are then
subtracted, and the residual is fitted by weighted least squares. In that fit, links between distant
commits prevent errors from accumulating. A drift is a gradual change in the residual.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse, special
from scipy.sparse.linalg import splu

from jaxbench.stats.variance import MAX_TRIM_FRACTION
from jaxbench.stats.verdicts import MAX_HALF_WIDTH, classify_interval

# Incidental differences between two commits, such as memory layout, cause a bias that is equal in
# every round. The variance between rounds does not show this bias, so errors have a minimum.
MIN_STANDARD_ERROR = 0.002
# The standard errors for a constraint that the fit must satisfy, and for a negligible constraint.
EXACT_STANDARD_ERROR, UNINFORMATIVE_STANDARD_ERROR = 1e-5, 10
# A step's size depends on the machine, so a link that crosses a step gets a fraction of the step's
# size as an additional standard error. The first fraction applies if the link and the step were
# measured on the same machine type, and the second applies otherwise.
SAME_MACHINE_STEP_UNCERTAINTY, CROSS_MACHINE_STEP_UNCERTAINTY = 0.05, 0.5
MIN_DRIFT_FACTOR = 1.5  # A drift's log ratio must exceed this factor times log(1 + tolerance).
# Trimming the flat ends of a drift must retain at least this fraction of its log ratio.
MIN_RETAINED_DRIFT_FRACTION = 0.65
MAX_SEARCHED_SEGMENTS = 50


class LinkArrays(NamedTuple):
    """Parallel arrays with one element per link. Commits are identified by timeline index."""

    before: np.ndarray  # The index of the earlier commit.
    after: np.ndarray  # The index of the later commit.
    log_ratio: np.ndarray
    standard_error: np.ndarray
    round_count: np.ndarray
    machine_id: np.ndarray  # An integer that identifies the machine type.

    @property
    def is_exact(self) -> np.ndarray:
        """A mask of the links whose ratio is exactly 1 with no error, as for identical calls."""
        return (self.standard_error == 0) & (self.log_ratio == 0)


class LevelChange(NamedTuple):
    """A step or a drift in a series. A drift has the kind "creep"."""

    kind: Literal["step", "creep"]
    before: int  # The index of the last commit before the change.
    first: int  # The index of the first measured commit after `before`.
    last: int  # The index of the commit at which the change is complete.
    log_ratio: float
    half_width: float | None  # The half-width of the confidence interval of `log_ratio`.


def merge_links(links: LinkArrays) -> tuple[LinkArrays, np.ndarray]:
    """Merge the `links` between the same two commits, weighting each by its round count.

    Return the merged links and the degrees of freedom of their standard errors.
    """
    stride = int(links.after.max()) + 1
    pair_keys, first_indices, pair_indices = np.unique(
        links.before * stride + links.after, True, True
    )
    round_counts = np.bincount(pair_indices, links.round_count)
    weights = links.round_count / round_counts[pair_indices]
    variance_terms = (weights * links.standard_error) ** 2 + 1e-30
    link_degrees_of_freedom = np.maximum(
        1, links.round_count - 2 * np.floor(MAX_TRIM_FRACTION * links.round_count) - 1
    )
    variances = np.bincount(pair_indices, variance_terms)
    # This is the Welch-Satterthwaite equation.
    degrees_of_freedom = variances**2 / np.bincount(
        pair_indices, variance_terms**2 / link_degrees_of_freedom
    )
    standard_errors = np.sqrt(np.bincount(pair_indices, (weights * links.standard_error) ** 2))
    log_ratios = np.bincount(pair_indices, weights * links.log_ratio)
    return LinkArrays(
        pair_keys // stride,
        pair_keys % stride,
        log_ratios,
        standard_errors,
        round_counts,
        links.machine_id[first_indices],
    ), degrees_of_freedom


def compute_half_widths(
    standard_errors: np.ndarray, degrees_of_freedom: np.ndarray, alpha: float
) -> np.ndarray:
    """Return the half-widths of Student's t intervals at the error rate `alpha`.

    No half-width is less than that of a normal interval with `MIN_STANDARD_ERROR`.
    """
    t_half_widths = -special.stdtrit(degrees_of_freedom, alpha / 2) * standard_errors
    return np.maximum(t_half_widths, -special.ndtri(alpha / 2) * MIN_STANDARD_ERROR)


def find_changes(log_ratios: np.ndarray, half_widths: np.ndarray, tolerance: float) -> np.ndarray:
    """Return a mask of the intervals whose verdict is "faster" or "slower"."""
    lows, highs = (
        np.exp(log_ratios + sign * np.minimum(half_widths, MAX_HALF_WIDTH)).tolist()
        for sign in (-1, 1)
    )
    verdicts = (classify_interval(*bounds, tolerance) for bounds in zip(lows, highs, strict=True))
    return np.array([verdict in ("faster", "slower") for verdict in verdicts], bool)


class Chain:
    """The fitted log levels of one case at each linked commit, with the case's steps and drifts.

    `tolerance` is that of `classify_interval`. `step_alpha` is the error rate
    for testing one link for a step. `drift_alpha` is the error rate for all drift tests together.
    """

    def __init__(self, links: LinkArrays, tolerance: float, step_alpha: float, drift_alpha: float):
        links, degrees_of_freedom = merge_links(links)
        self.commit_indices = np.union1d(links.before, links.after)
        before, after = (np.searchsorted(self.commit_indices, endpoints) for endpoints in links[:2])
        commit_count = len(self.commit_indices)
        is_exact = links.is_exact
        standard_errors = _clamp_standard_errors(links)

        # A t interval is slow to compute, and at least as wide as this normal interval.
        min_half_widths = -special.ndtri(step_alpha / 2) * standard_errors
        candidate_link_indices = np.flatnonzero(
            (after - before == 1) & (abs(links.log_ratio) > min_half_widths)
        )
        half_widths = compute_half_widths(
            standard_errors[candidate_link_indices],
            degrees_of_freedom[candidate_link_indices],
            step_alpha,
        )
        is_step = find_changes(links.log_ratio[candidate_link_indices], half_widths, tolerance)
        step_link_indices, half_widths = candidate_link_indices[is_step], half_widths[is_step]
        self.changes = [
            self._make_change(
                "step",
                before[link_index],
                after[link_index],
                links.log_ratio[link_index],
                half_width,
            )
            for link_index, half_width in zip(step_link_indices, half_widths, strict=True)
        ]

        # The fit assumes normal errors, so scale each standard error until its normal 99% interval
        # equals its Student's t interval.
        standard_errors = compute_half_widths(
            standard_errors, degrees_of_freedom, 0.01
        ) / -special.ndtri(0.005)
        (step_offsets, self._step_variances), variances = (
            np.zeros((2, commit_count)),
            standard_errors**2,
        )
        step_offsets[after[step_link_indices]], self._step_variances[after[step_link_indices]] = (
            links.log_ratio[step_link_indices],
            variances[step_link_indices],
        )
        for step_link_index in step_link_indices:
            crosses_step = (before <= before[step_link_index]) & (after >= after[step_link_index])
            is_same_machine = links.machine_id[crosses_step] == links.machine_id[step_link_index]
            uncertainty = links.log_ratio[step_link_index] * np.where(
                is_same_machine, SAME_MACHINE_STEP_UNCERTAINTY, CROSS_MACHINE_STEP_UNCERTAINTY
            )
            variances[crosses_step] += standard_errors[step_link_index] ** 2 + uncertainty**2
        step_offsets = step_offsets.cumsum()
        standard_errors = np.where(is_exact, EXACT_STANDARD_ERROR, np.sqrt(variances))
        standard_errors[step_link_indices] = EXACT_STANDARD_ERROR
        residual_levels = self._fit_levels(
            before,
            after,
            links.log_ratio - (step_offsets[after] - step_offsets[before]),
            standard_errors,
        )
        self.cumulative_log_ratios = residual_levels + step_offsets

        # Any pair of commits may be tested for a drift, so divide `drift_alpha` among all pairs.
        self._drift_critical_value = -special.ndtri(drift_alpha / commit_count / (commit_count - 1))
        self.changes += self._find_drifts(residual_levels, tolerance)

    def estimate_total_change(self, since_index: int, alpha: float) -> tuple[float, float]:
        """Return the log ratio of the total change, and its half-width at the error rate `alpha`.

        The change starts at the last linked commit at or before `since_index`, or at the first
        linked commit if there is none. It ends at the last linked commit.
        """
        start, end = max(0, int(np.searchsorted(self.commit_indices, since_index, "right")) - 1), -1
        variance = self._compute_variance(start, end) + self._step_variances[start + 1 :].sum()
        half_width = -special.ndtri(alpha / 2) * math.sqrt(variance)
        return float(self.cumulative_log_ratios[end] - self.cumulative_log_ratios[start]), float(
            half_width
        )

    def _fit_levels(
        self,
        before: np.ndarray,
        after: np.ndarray,
        log_ratios: np.ndarray,
        standard_errors: np.ndarray,
    ) -> np.ndarray:
        """Return the log level of each commit, fitted to `log_ratios` by weighted least squares.

        `before` and `after` hold each link's endpoints, as indices into `self.commit_indices`. If
        no link spans the gap between two adjacent commits, their levels are assumed equal, and the
        later commit is recorded in `self.unlinked_indices`. The factorized matrix is kept for
        `_solve_system`.
        """
        commit_count = len(self.commit_indices)
        crossing_counts = (
            np.bincount(before, None, commit_count) - np.bincount(after, None, commit_count)
        ).cumsum()[:-1]
        self.unlinked_indices = self.commit_indices[1:][crossing_counts == 0]
        adjacent_starts = np.arange(commit_count - 1)
        before, after = np.r_[before, adjacent_starts], np.r_[after, adjacent_starts + 1]
        weights = (
            np.r_[
                standard_errors,
                np.where(crossing_counts, UNINFORMATIVE_STANDARD_ERROR, EXACT_STANDARD_ERROR),
            ]
            ** -2.0
        )
        row_indices, column_indices = (
            np.r_[before, after, before, after],
            np.r_[before, after, after, before],
        )
        matrix = sparse.csc_array(
            (np.r_[weights, weights, -weights, -weights], (row_indices, column_indices))
        )
        self._solver = splu(matrix[1:, 1:], "MMD_AT_PLUS_A", diag_pivot_thresh=0)
        weighted_log_ratios = weights * np.r_[log_ratios, np.zeros(commit_count - 1)]
        return self._solve_system(
            np.bincount(after, weighted_log_ratios, commit_count)
            - np.bincount(before, weighted_log_ratios, commit_count)
        )

    def _solve_system(self, right_hand_side: np.ndarray) -> np.ndarray:
        """Solve the normal equations, with the level of the first commit fixed at 0."""
        return np.r_[0, self._solver.solve(right_hand_side[1:])]

    def _compute_variance(self, start: int, end: int) -> float:
        """Return the variance of the difference between the fitted levels at `end` and `start`."""
        contrast = np.zeros(len(self.commit_indices))
        contrast[end] += 1
        contrast[start] -= 1
        return max(0, float(contrast @ self._solve_system(contrast)))

    def _find_drifts(
        self, cumulative_log_ratios: np.ndarray, tolerance: float
    ) -> Iterator[LevelChange]:
        """Yield the changes in `cumulative_log_ratios` whose verdict is "faster" or "slower".

        Test the largest increase or decrease, then search the segments before and after it, up to
        `MAX_SEARCHED_SEGMENTS` segments in total. A change between two adjacent commits is yielded
        as a step.
        """
        min_log_ratio = MIN_DRIFT_FACTOR * math.log1p(tolerance)
        padded_levels = np.r_[
            cumulative_log_ratios[0], cumulative_log_ratios, cumulative_log_ratios[-1]
        ]
        # The median filter prevents a single noisy commit from becoming an endpoint.
        smoothed_levels = np.median(
            [padded_levels[:-2], cumulative_log_ratios, padded_levels[2:]], axis=0
        )
        segments = [(0, len(cumulative_log_ratios) - 1)]
        for _ in range(MAX_SEARCHED_SEGMENTS):
            if not segments:
                return
            low, high = segments.pop(0)
            segment_levels = smoothed_levels[low : high + 1]
            if np.ptp(segment_levels) <= min_log_ratio:
                continue
            increasing_levels = (
                segment_levels
                if segment_levels.argmax() > segment_levels.argmin()
                else -segment_levels
            )
            start, end = (
                low + offset
                for offset in _find_steepest_range(
                    increasing_levels, self.commit_indices[low : high + 1]
                )
            )
            log_ratio = cumulative_log_ratios[end] - cumulative_log_ratios[start]
            half_width = self._drift_critical_value * math.sqrt(self._compute_variance(start, end))
            [is_changed] = find_changes(np.r_[log_ratio], np.r_[half_width], tolerance)
            if is_changed and abs(log_ratio) > min_log_ratio:
                yield self._make_change(
                    "creep" if end - start > 1 else "step", start, end, log_ratio, half_width
                )
            segments += [(low, start), (end, high)]

    def _make_change(
        self,
        kind: Literal["step", "creep"],
        start: int,
        end: int,
        log_ratio: float,
        half_width: float,
    ) -> LevelChange:
        """Return the change from `start` to `end`, which are indices into `self.commit_indices`."""
        before_index, first_index, last_index = self.commit_indices[
            [start, start + 1, end]
        ].tolist()
        return LevelChange(
            kind, before_index, first_index, last_index, float(log_ratio), float(half_width)
        )


def _clamp_standard_errors(links: LinkArrays) -> np.ndarray:
    """Return the standard errors of `links`, each raised to a minimum for its round count.

    The minimum assumes the median standard deviation per round of the inexact links. Without it, a
    few rounds with similar ratios by chance would understate the standard error of their link.
    """
    round_stddevs = (links.standard_error * np.sqrt(links.round_count))[~links.is_exact]
    median_stddev = np.median(round_stddevs) if len(round_stddevs) else 0
    return np.maximum(links.standard_error, median_stddev / np.sqrt(links.round_count))


def _find_steepest_range(levels: np.ndarray, commit_indices: np.ndarray) -> tuple[int, int]:
    """Return the start and end indices of the increase from the minimum to the maximum of `levels`.

    Leading and trailing segments with less than half the mean slope are trimmed repeatedly, as long
    as `MIN_RETAINED_DRIFT_FRACTION` of the increase remains. Slopes are per commit, and
    `commit_indices` holds the commit of each level.
    """
    start, end, total_increase = int(levels.argmin()), int(levels.argmax()), np.ptp(levels)
    while True:
        slope = (levels[end] - levels[start]) / (commit_indices[end] - commit_indices[start])
        detrended_levels = (levels - slope / 2 * commit_indices)[start : end + 1]
        end_offset = int((detrended_levels - np.minimum.accumulate(detrended_levels)).argmax())
        bounds = start + int(detrended_levels[: end_offset + 1].argmin()), start + end_offset
        if (
            bounds == (start, end)
            or levels[bounds[1]] - levels[bounds[0]] < MIN_RETAINED_DRIFT_FRACTION * total_increase
        ):
            return start, end
        start, end = bounds
