"""Select the next grid points to evaluate, with a Gaussian process fitted to the observed costs."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

LENGTH_SCALE, CATEGORICAL_CORRELATION, NOISE_VARIANCE = 0.4, 0.3, 0.03
ADDITIVE_VARIANCE_FRACTION = 0.5  # The weight of the additive kernel against the product kernel.
# The lower confidence bound is this many standard deviations below the posterior mean.
EXPLORATION_STDDEVS = 1.5
MAX_OBSERVED_POINTS, MAX_CANDIDATE_POINTS = 400, 4000


def select_next_points(
    points: NDArray[np.int_],
    is_ordered: Sequence[bool],
    log_costs: Mapping[int, float],
    untried_indices: Sequence[int],
    point_count: int,
) -> list[int]:
    """Return up to `point_count` of `untried_indices`, chosen by their lower confidence bound.

    Each row of `points` holds a point's index on every axis. `is_ordered` states for each axis
    whether it is ordinal or categorical. `log_costs` maps the row index of each evaluated point to
    its log cost, which is infinite if the point failed.
    """
    rng, axis_scales = np.random.default_rng(len(log_costs)), np.maximum(points.max(0), 1)
    observed_indices = sorted(log_costs, key=log_costs.__getitem__)
    if len(observed_indices) > MAX_OBSERVED_POINTS:
        sampled_indices = rng.choice(
            observed_indices[MAX_OBSERVED_POINTS // 2 :], MAX_OBSERVED_POINTS // 2, replace=False
        )
        observed_indices = [*observed_indices[: MAX_OBSERVED_POINTS // 2], *sampled_indices]
    candidate_indices = rng.permutation(untried_indices)
    if observed_indices and len(candidate_indices) > MAX_CANDIDATE_POINTS:
        # Keep the points that differ from the best point on one axis, plus a random sample.
        is_neighbour = (points[candidate_indices] != points[observed_indices[0]]).sum(1) <= 1
        candidate_indices = candidate_indices[np.argsort(~is_neighbour, kind="stable")]
    point_indices = np.array([*observed_indices, *candidate_indices[:MAX_CANDIDATE_POINTS]], int)
    coordinates = points[point_indices] / axis_scales

    def compute_covariances(index: int) -> NDArray[np.float64]:
        """Return the prior covariance of `coordinates[index]` with every row of `coordinates`."""
        distances = np.abs(coordinates - coordinates[index]) * 3**0.5 / LENGTH_SCALE
        axis_kernels = np.where(
            is_ordered,
            (1 + distances) * np.exp(-distances),
            CATEGORICAL_CORRELATION ** (distances > 0),
        )
        return ADDITIVE_VARIANCE_FRACTION * axis_kernels.mean(1) + (
            1 - ADDITIVE_VARIANCE_FRACTION
        ) * axis_kernels.prod(1)

    targets = _transform_costs(np.array([log_costs[index] for index in observed_indices]))
    means, variances = np.zeros(len(point_indices)), np.ones(len(point_indices))
    cholesky_rows = np.zeros((len(observed_indices) + point_count, len(point_indices)))
    is_available, selected_indices = np.arange(len(point_indices)) >= len(observed_indices), []
    for step in range(min(len(observed_indices) + point_count, len(point_indices))):
        index = step
        if step >= len(observed_indices):
            lower_bounds = means - EXPLORATION_STDDEVS * np.sqrt(np.maximum(variances, 0))
            index = int(np.argmin(np.where(is_available, lower_bounds, np.inf)))
            is_available[index] = False
            selected_indices.append(int(point_indices[index]))
        # Perform one step of the Cholesky factorization. The cost of a selected point is assumed
        # to equal its posterior mean, so only observed points update `means`.
        stddev = np.sqrt(variances[index] + NOISE_VARIANCE)
        cholesky_rows[step] = (
            compute_covariances(index) - cholesky_rows[:step, index] @ cholesky_rows[:step]
        ) / stddev
        if step < len(observed_indices):
            means += cholesky_rows[step] * (targets[step] - means[index]) / stddev
        variances -= cholesky_rows[step] ** 2
    return selected_indices


def _transform_costs(log_costs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return `log_costs` standardized, after a transform that enlarges differences near the best.

    An infinite cost (a failed point) is replaced by the upper quartile of the finite costs.
    """
    if not (is_finite := np.isfinite(log_costs)).any():
        return np.ones(len(log_costs))
    differences = log_costs - log_costs.min()
    transformed_costs = np.log(
        0.2 + np.where(is_finite, differences, np.quantile(differences[is_finite], 0.75))
    )
    return (transformed_costs - transformed_costs.mean()) / (transformed_costs.std() or 1)
