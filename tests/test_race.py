"""Seeded simulations of how `tune` scores, eliminates and selects candidates."""

import math

import numpy as np
import pytest

from jaxbench.commands.tune.scores import (
    find_eliminated_candidates,
    find_possibly_better_candidates,
    fit_scores,
)
from jaxbench.commands.tune.surrogate import select_next_points

parametrize_seed = pytest.mark.parametrize("seed", range(10))


@parametrize_seed
def test_scores_are_independent_of_per_batch_machine_speed(seed):
    rng = np.random.default_rng(seed)
    true_costs = dict(zip("abcdefghi", rng.permutation(1.1 ** np.arange(9)), strict=True))
    batches = []
    for names in ("abcd", "aefg", "ahi", "bei"):
        slowdown = rng.uniform(1, 3)
        batches.append(
            {name: true_costs[name] * slowdown * rng.lognormal(0, 0.01, 5) for name in names}
        )
    scores = fit_scores(batches)
    assert list(scores) == sorted(true_costs, key=true_costs.get)
    assert (
        np.ptp([scores[name].log_cost - math.log(true_costs[name]) for name in true_costs]) < 0.04
    )
    assert find_possibly_better_candidates(scores, 0.02) == []


@parametrize_seed
def test_only_candidates_slower_by_more_than_noise_are_eliminated(seed):
    rng = np.random.default_rng(seed)
    batch = {
        index: list(cost * rng.lognormal(0, 0.02, 5)) for index, cost in enumerate([1, 1.02, 1.4])
    }
    batch[1][0] *= 9
    assert find_eliminated_candidates(
        batch | {"single_sample": [1.3], "much_slower": [2]}, 0.02
    ) == {
        2,
        "much_slower",
    }
    assert "single_sample" in find_possibly_better_candidates(
        fit_scores([batch | {"single_sample": [1.2]}]), 0.02
    )


@parametrize_seed
def test_surrogate_finds_near_minimum_cost_by_measuring_5_percent_of_grid_with_failures(seed):
    rng = np.random.default_rng(seed)
    points = np.indices((12, 12, 4, 4)).reshape(4, -1).T
    costs = (((points[:, :2] - rng.integers(2, 10, 2)) / 8) ** 2).sum(1)
    costs += 0.3 * (points[:, 2] != rng.integers(4)) + rng.uniform(0, 0.02, len(points))
    costs[points[:, 0] == 11] = math.inf
    measured_costs = {}
    while len(measured_costs) < len(points) / 20:
        untried_indices = [index for index in range(len(points)) if index not in measured_costs]
        chosen_indices = select_next_points(
            points, [True, True, False, True], measured_costs, untried_indices, 8
        )
        assert len(set(chosen_indices) - measured_costs.keys()) == 8
        measured_costs |= {index: costs[index] for index in chosen_indices}
    assert min(measured_costs.values()) < costs.min() + 0.015
