"""Tests of change detection on simulated time ratios between commits, and on absolute times."""

import math

import numpy as np
import pytest

from jaxbench.commands.history.change_points import detect_steps
from jaxbench.stats.chain import Chain, LinkArrays

parametrize_seeds = pytest.mark.parametrize("seed", range(10))


def simulate_links(log_times, rng, noise_scale=0.007, round_count=12, has_distant_links=True):
    """Return noisy links (paired runs of two commits) for commits with the true `log_times`.

    Each commit is linked to its parent. If `has_distant_links` is true, it is also linked to its
    predecessor in a Fenwick tree, as in `track`.
    """
    pairs = {(index - 1, index) for index in range(1, len(log_times))}
    pairs |= {
        (index - (index & -index), index) for index in range(1, len(log_times)) if has_distant_links
    }
    before, after = np.array(sorted(pairs)).T
    noise = (
        noise_scale
        * rng.choice([1, 1, 2], len(before))
        * rng.standard_t(5, (round_count, len(before)))
    )
    log_ratios = log_times[after] - log_times[before] + noise / 1.3
    standard_errors = log_ratios.std(0, ddof=1) / math.sqrt(round_count)
    return LinkArrays(
        before,
        after,
        log_ratios.mean(0),
        standard_errors,
        np.full(len(before), round_count),
        0 * before,
    )


def fit_chain(links):
    return Chain(links, 0.02, 0.035 / 1000, 0.015 / 12)


@parametrize_seeds
def test_steps_are_distinguished_from_overlapping_drift(seed):
    increments = np.zeros(60)
    increments[20:30], increments[[7, 25, 50]] = 0.01, [0.06, -0.2, 0.1]
    chain = fit_chain(simulate_links(increments.cumsum(), np.random.default_rng(seed)))
    steps = {change.first: change for change in chain.changes if change.kind == "step"}
    [drift] = (change for change in chain.changes if change.kind == "creep")
    assert steps.keys() == {7, 25, 50}
    assert all(
        abs(change.log_ratio - increments[index]) < change.half_width
        for index, change in steps.items()
    )
    assert abs(drift.first - 20) + abs(drift.last - 29) <= 6
    assert abs(drift.log_ratio - 0.09) < drift.half_width
    total_log_ratio, half_width = chain.estimate_total_change(10, 0.001)
    assert abs(total_log_ratio - increments[11:].sum()) < half_width < 0.05


def test_step_below_single_link_significance_is_classified_as_step():
    links = simulate_links(np.where(np.arange(2000) < 999, 0, 0.1), np.random.default_rng(0), 0.01)
    changes = Chain(links, 0.02, 1e-30, 1e-4).changes
    assert [(change.kind, change.first) for change in changes] == [("step", 999)]


def test_at_most_one_of_240_unchanged_cases_has_false_alarm():
    rng, alarm_count = np.random.default_rng(0), 0
    for noise_scale in np.geomspace(0.003, 0.3, 240):  # Equivalent to 20 stores of 12 cases.
        alarm_count += bool(
            fit_chain(simulate_links(np.zeros(60), rng, noise_scale, round_count=6)).changes
        )
    assert alarm_count <= 1


def test_distant_links_limit_accumulated_error():
    rng, constant_log_times = np.random.default_rng(0), np.zeros(1000)
    distant_chain, adjacent_chain = (
        fit_chain(simulate_links(constant_log_times, rng, has_distant_links=has_distant_links))
        for has_distant_links in (True, False)
    )
    assert (
        abs(distant_chain.cumulative_log_ratios).max() < 0.02
        and distant_chain.estimate_total_change(0, 0.05)[1] < 0.02
    )
    assert adjacent_chain.estimate_total_change(0, 0.05)[1] > 0.15


def test_step_with_machine_dependent_size_is_classified_as_one_step():
    log_times = np.where(np.arange(40) < 13, 0, -0.2)
    links = simulate_links(log_times, np.random.default_rng(0))
    links.log_ratio[(links.before < 13) & (links.after > 13)] -= 0.3
    links.machine_id[links.after > 13] = 1
    assert [(change.kind, change.first) for change in fit_chain(links).changes] == [("step", 13)]


def test_no_change_is_reported_between_unlinked_commits():
    links = LinkArrays(*map(np.array, ([0, 5], [1, 6], [0.0, 0.5], [0.0, 0.001], [2, 12], [0, 0])))
    chain = fit_chain(links)
    assert chain.unlinked_indices.tolist() == [5] and [
        (change.before, change.last) for change in chain.changes
    ] == [(5, 6)]


@parametrize_seeds
def test_change_points_ignore_noise_and_isolated_outliers(seed):
    log_times = np.random.default_rng(seed).normal(11, 0.02, 80)
    log_times[[0, 17, 60, 79]] += 1
    assert detect_steps(log_times, 0.02, 800) == []
    log_times[40:] += 0.2
    [(index, step_size)] = detect_steps(log_times, 0.02, 800)
    assert index == 40 and step_size == pytest.approx(0.2, abs=0.03)
