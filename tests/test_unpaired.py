"""Tests of verdicts, unpaired confidence intervals and dispersion statistics."""

import numpy as np
import pytest
from scipy import stats

from jaxbench.commands.rank.dispersion import compute_dispersion
from jaxbench.stats.unpaired import compute_ratio_intervals
from jaxbench.stats.verdicts import classify_interval


@pytest.mark.parametrize(
    ("low", "high", "time_verdict", "rate_verdict"),
    [
        (1.005, 1.015, "same", "same"),
        (0.98, 1.02, "same", "same"),
        (1.01, 1.5, "slower", "faster"),
        (0.5, 0.99, "faster", "slower"),
        (0.9, 1.0, "inconclusive", "inconclusive"),
        (None, None, "unconfirmed", "unconfirmed"),
    ],
)
def test_interval_determines_time_and_rate_verdicts(low, high, time_verdict, rate_verdict):
    assert (classify_interval(low, high, 0.02), classify_interval(low, high, 0.02, True)) == (
        time_verdict,
        rate_verdict,
    )


def test_interval_is_welch_with_bonferroni_correction_and_drift_allowance():
    before, after = [10, 11, 12, 10.5], [20, 25, 19, 30]
    welch_result = stats.ttest_ind(np.log(after), np.log(before), equal_var=False)
    low, high = np.exp(welch_result.confidence_interval(1 - 0.05 / 3))
    *intervals, single_sample_interval = compute_ratio_intervals(
        [(before, after)] * 3 + [([1], [2, 3])], drift_allowance=0.1
    )
    assert intervals[0].bounds == pytest.approx((low / 1.1, high * 1.1))
    assert single_sample_interval.bounds == (None, None)


@pytest.mark.parametrize("sample_counts", [(3, 3), (5, 5), (2, 10)])
@pytest.mark.parametrize("noise", ["normal", "heavy-tailed"])
def test_intervals_have_95_percent_simultaneous_coverage(sample_counts, noise):
    rng = np.random.default_rng(0)

    def draw_samples(sample_count):
        shape = (24, sample_count)
        log_times = rng.normal(size=shape) if noise == "normal" else rng.standard_t(2, shape)
        return np.exp(0.1 * log_times).tolist()

    simulations = [
        compute_ratio_intervals(list(zip(*map(draw_samples, sample_counts), strict=True)), 0)
        for _ in range(400)
    ]
    miss_count = sum(
        any(abs(interval.log_ratio) > interval.half_width for interval in intervals)
        for intervals in simulations
    )
    assert miss_count <= 28


def test_dispersion_omits_statistics_with_too_few_samples():
    samples = list(range(200, 0, -1))
    assert compute_dispersion(samples) == pytest.approx(
        (np.std(samples, ddof=1) / 100.5, 100.5, 198)
    )
    assert compute_dispersion(samples[:99])[1:] == (151, None)
    assert compute_dispersion(samples[:4]) == (None, None, None)
