"""Seeded simulations of complete paired comparisons, including early stopping."""

import math

import numpy as np
import pytest

from jaxbench.stats.paired import (
    compute_min_rounds,
    estimate_ratio,
    is_converged,
    predict_required_rounds,
)

# Each model draws the noise of each process, as log(time in that process / typical time).
NOISE_MODELS = {
    "normal": lambda rng, shape: rng.normal(0, 0.02, shape),
    "heavy-tailed": lambda rng, shape: 0.01 * rng.standard_t(1.5, shape).clip(-500, 500),
    "skewed": lambda rng, shape: 0.02 * rng.lognormal(0, 1.2, shape),
    "bimodal": lambda rng, shape: 0.4 * (rng.random(shape) < 0.5) + rng.normal(0, 0.002, shape),
    "rare mode": lambda rng, shape: 1.0 * (rng.random(shape) < 0.15) + rng.normal(0, 0.005, shape),
}


def make_sample_pairs(log_ratios):
    """Return one (before, after) pair of single-sample lists for each value in `log_ratios`."""
    return [([1.0], [math.exp(log_ratio)]) for log_ratio in log_ratios]


def simulate_row(log_ratios, row_count):
    """Apply the stopping criterion of `ab` to one row, and return the row's final estimate.

    `log_ratios` has one value for each round. `row_count` is the number of rows in the comparison.
    """
    pairs = make_sample_pairs(log_ratios)
    for round_count in range(compute_min_rounds(row_count), len(pairs) + 1):
        if is_converged(ratio_estimate := estimate_ratio(pairs[:round_count], row_count), 0.02):
            return ratio_estimate
    return estimate_ratio(pairs, row_count)


@pytest.mark.parametrize("noise", NOISE_MODELS)
@pytest.mark.parametrize(
    ("row_count", "pair_count", "simulation_count"),
    [(1, 4, 1500), (1, 14, 600), (24, 6, 300), (64, 9, 100), (8, 14, 200), (4, 40, 200)],
)
def test_intervals_have_95_percent_simultaneous_coverage(
    noise, row_count, pair_count, simulation_count
):
    rng = np.random.default_rng(1)
    miss_count = 0
    for _ in range(simulation_count):
        true_log_ratios = rng.choice([0, 0, 0.03, -0.7], row_count)
        before_noise, after_noise = NOISE_MODELS[noise](rng, (2, row_count, pair_count))
        estimates = [
            simulate_row(log_ratios, row_count)
            for log_ratios in after_noise - before_noise + true_log_ratios[:, None]
        ]
        miss_count += any(
            abs(row_estimate.log_ratio - true_log_ratio) > row_estimate.half_width
            for row_estimate, true_log_ratio in zip(estimates, true_log_ratios, strict=True)
        )
    assert miss_count / simulation_count <= 0.05 + math.sqrt(0.05 * 0.95 / simulation_count)


def test_interval_stays_narrow_despite_one_outlier_pair():
    log_ratios = [*np.random.default_rng(0).normal(0.05, 0.01, 13), -2.0]
    low, high = estimate_ratio(make_sample_pairs(log_ratios), 24).bounds
    assert 1.02 < low < 1.05 < high < 1.08


def test_too_few_pairs_give_no_interval():
    ratio_estimate = estimate_ratio(make_sample_pairs([1.0, 1.01, 0.99, 1.0, 1.0]), 64)
    assert (ratio_estimate.bounds, ratio_estimate.log_ratio) == ((None, None), pytest.approx(1))
    assert predict_required_rounds(ratio_estimate, 0.02, 64) == compute_min_rounds(64) == 7


def test_ratio_of_periodically_slow_kernel_is_estimated_from_total_times():
    rng = np.random.default_rng(0)
    pairs = [
        (rng.normal(1, 0.01, 20), rng.normal(1, 0.01, 20) * ([1, 1, 1, 5] * 5)) for _ in range(8)
    ]
    ratio_estimate = estimate_ratio(pairs, 1)
    assert ratio_estimate.uses_totals
    assert ratio_estimate.bounds[0] < 2 < ratio_estimate.bounds[1]


def test_row_does_not_converge_while_interval_contains_gate_limit():
    ratio_estimate = estimate_ratio(
        make_sample_pairs(np.random.default_rng(0).normal(0.3, 0.02, 10)),
        1,
    )
    assert is_converged(ratio_estimate, 0.02, log_limit=0.1)
    assert not is_converged(ratio_estimate, 0.02, log_limit=0.3)
