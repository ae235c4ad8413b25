"""Tests of periodically slow calls and of google_benchmark options in `run`, `ab` and `explain`."""

import json

import numpy as np
import pytest
from conftest import run_jaxbench
from saved_results import run_json_report

from jaxbench.formats.stored import parse_paired_record, serialize_paired_record
from jaxbench.protocol import CaseMetadata
from jaxbench.results.origin import Origin
from jaxbench.results.record import CaseRecord, Record, Trial
from jaxbench.stats.periodicity import estimate_effective_period, find_period
from jaxbench.stats.samples import MIN_ROBUST_SAMPLES

# `plain` reports manual time, which machine load cannot affect. `periodic_flush` uses real time.
PERIODIC_SOURCE = """
import itertools
import google_benchmark as gb


@jb.register
@jb.args_product(new=[0, 1])
def periodic_flush(new):
    call_counter = itertools.count(1)

    def fn():
        deadline = time.perf_counter() + (0.041 if new and next(call_counter) % 40 == 0 else 0.001)
        while time.perf_counter() < deadline:
            pass

    return jb.Case(fn, jit=False, items=1)


@gb.register
@gb.option.arg(0)
@gb.option.arg(1)
@gb.option.arg_name("new")
@gb.option.use_manual_time()
def plain(state):
    call_counter = itertools.count(1)
    while state:
        time.sleep(0.001)
        state.set_iteration_time(0.2 if state.range(0) and next(call_counter) % 7 == 0 else 0.02)
"""
PLAIN_SOURCE = """
import google_benchmark as gb


@gb.register
@gb.option.iterations(2)
def two_inputs(state):
    inputs = [time.sleep(0.02), None]
    while state:
        inputs.pop()
    assert not inputs and state.iterations == 2


@gb.register
@gb.option.use_manual_time()
def inverted(state):
    while state:
        state.set_iteration_time(0.008)
    flags = gb.Counter.kIsIterationInvariantRate | gb.Counter.kInvert
    state.counters["per_row"] = gb.Counter(4, flags)
    state.counters["reciprocal"] = gb.Counter(5, gb.Counter.kInvert)
"""


def test_run_reports_mean_including_periodic_slow_calls(bench):
    result = run_jaxbench(
        "run", bench(PERIODIC_SOURCE), "--benchmark_min_time=0.01s", "--benchmark_format=json"
    )
    rows = {row["name"]: row for row in json.loads(result.stdout)["benchmarks"]}
    case_row, plain_row = rows["periodic_flush/new:1"], rows["plain/new:1/manual_time"]
    assert case_row["real_time"] >= 2e6 and "uneven" in case_row["jaxbench"]["notes"][0]
    assert case_row["items_per_second"] == pytest.approx(1e9 / case_row["real_time"])
    assert max(case_row["jaxbench"]["samples_ns"]) >= 41e6
    assert plain_row["real_time"] == pytest.approx((6 * 2e7 + 2e8) / 7)
    assert not rows["plain/new:0/manual_time"]["jaxbench"]["notes"]


def test_ab_reports_ratio_of_means_for_periodically_slow_calls(bench):
    flags = ["--before=axis:new=0", "--after=axis:new=1", "--fail-above=20", "--format=json"]
    result = run_jaxbench("ab", bench(PERIODIC_SOURCE), *flags)
    case_row, plain_row = json.loads(result.stdout)["rows"]
    assert (result.returncode, plain_row["verdict"]) == (1, "slower")
    assert plain_row["ratio"] == pytest.approx((6 + 10) / 7, rel=1e-5)
    assert case_row["after_ns"] > 1.8e6 and "after: uneven" in case_row["note"]


@pytest.mark.parametrize(
    ("call_count", "verdict"), [(9, "inconclusive"), (99, "same"), (None, "same")]
)
def test_stateful_call_is_inconclusive_with_few_monitored_calls(tmp_path, call_count, verdict):
    metadata = [CaseMetadata(watched_calls=call_count), CaseMetadata(watched_calls=call_count)]
    case = CaseRecord("f", "f", {}, metadata, [Trial({"real_time": [[5e8], [5e8]]})] * 8)
    record = Record(["a", "b"], origin=Origin({}, is_finished=True), cases=[case])
    (tmp_path / "ab.json").write_text(json.dumps({"paired": serialize_paired_record(record)}))
    assert run_json_report("compare", tmp_path / "ab.json")["rows"][0]["verdict"] == verdict


def test_fixed_iterations_and_inverted_counters_work_in_run_ab_and_explain(bench):
    bench_file = bench(PLAIN_SOURCE)
    run_rows = json.loads(run_jaxbench("run", bench_file, "--benchmark_format=json").stdout)[
        "benchmarks"
    ]
    fixed_row, inverted_row = run_json_report("ab", bench_file, "--tolerance=900")["rows"]
    # Both times exclude the 20 ms setup.
    assert 0 < fixed_row["after_ns"] < 5e6 and 0 < run_rows[0]["real_time"] < 5e6
    for name, expected in {"per_row": 0.002, "reciprocal": 0.2}.items():
        assert (
            run_rows[1][name] == pytest.approx(expected) == inverted_row["counters"][name]["after"]
        )
    [explained_case] = run_json_report("explain", bench_file, "--benchmark_filter=two_inputs")[
        "cases"
    ]
    assert "error" not in explained_case


def draw_call_times(rng, call_count):
    """Return `call_count` call times near 1, of which about 2% are outliers near 5."""
    return rng.lognormal(0, 0.05, call_count) + 4 * (rng.random(call_count) < 0.02)


@pytest.mark.parametrize("seed", range(20))
def test_period_is_detected_despite_outliers(seed):
    rng = np.random.default_rng(seed)
    period = int(rng.integers(2, 100))
    call_times = draw_call_times(rng, max(100, 4 * period))
    call_times[rng.integers(period) :: period] += period * rng.uniform(0.2, 3)
    assert find_period(call_times) % period == 0 < find_period(call_times)


def test_random_outliers_are_rarely_detected_as_periodic():
    rng = np.random.default_rng(0)
    assert sum(bool(find_period(draw_call_times(rng, 105))) for _ in range(200)) <= 4


def test_aperiodic_slow_calls_give_effective_period_unless_caused_by_scheduler_delay():
    call_times = 1 + 20 * (np.random.default_rng(0).random(300) < 0.05)
    assert estimate_effective_period(call_times, starved_ns=0) > 100
    assert estimate_effective_period(call_times, starved_ns=call_times.sum() - 300) == 0


def test_round_takes_one_pair_if_period_is_long(bench):
    bench_path = bench("""
        import itertools

        @jb.register
        @jb.args_product(side=[0])
        def periodic(side):
            counter = itertools.count()
            return jb.Case(lambda: time.sleep(0.002 if next(counter) % 10 else 0.2), jit=False)
    """)
    saved_path = bench_path.with_name("saved.json")
    sides = ["--before=axis:side=0", "--after=axis:side=1"]
    result = run_jaxbench("ab", bench_path, *sides, "--tolerance=900", "--save", saved_path)
    assert "uneven" in result.stdout, result.stderr
    [case] = parse_paired_record(saved_path.read_text()).cases
    # A trial may be extended, or repeat a disturbed sample.
    assert min(len(trial.samples["real_time"][0]) for trial in case.trials) < MIN_ROBUST_SAMPLES
