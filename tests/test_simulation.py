"""Tests of the policies of `ab`, `run` and `tune`, over seeded runs with simulated workers."""

import gc
import math
import random
import statistics
from collections import Counter
from dataclasses import replace
from itertools import cycle, groupby

import numpy as np
import pytest
from simulation import AVAILABLE_BYTES, Failure, SimulatedCase, Simulation

from jaxbench.analysis.compare_paired import compare_paired_run
from jaxbench.commands.ab.planning import ROW_LIMIT_SECONDS
from jaxbench.commands.bisect.symptoms import find_symptoms
from jaxbench.commands.tune.candidates import group_candidates
from jaxbench.commands.tune.results import evaluate_group
from jaxbench.protocol import CaseMetadata, Close, Open, Prepare, TakeSamples
from jaxbench.results.record import Batch, CaseRecord, Record, Trial
from jaxbench.results.rows import DISTURBED_NOTE
from jaxbench.stats.chain import Chain, LinkArrays
from jaxbench.stats.paired import compute_min_rounds
from jaxbench.stats.verdicts import ALPHA, DEFAULT_TOLERANCE, classify_interval

# Slow calls need few samples, and so keep a simulated run short.
CALL_NS, SLOW_CALL_NS = 1e7, 5e7
CANDIDATE_FACTORS = (1, 1.01, 1.06, 1.15, 2)


def draw_lognormal_factor(rng):
    return rng.lognormvariate(0, 0.05)


TIME_FACTOR_MODELS = (lambda rng: 1, draw_lognormal_factor, lambda rng: rng.choice([1, 1.2]))


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Keep the garbage collector from traversing the imported modules in thousands of runs."""
    gc.freeze()
    yield
    gc.unfreeze()


def make_pair(ratio=1, call_ns=CALL_NS, **options):
    return SimulatedCase((call_ns, call_ns * ratio), **options)


def make_candidates(factors, call_ns=CALL_NS):
    return [SimulatedCase((call_ns * factor,)) for factor in factors]


def list_verdicts(record):
    return [row.verdict for row in compare_paired_run(record).rows]


def test_same_seed_gives_same_requests_with_concurrent_slots():
    def list_requests(seed):
        simulation = Simulation([make_pair()] * 8, seed, core_count=4)
        simulation.run_ab(budget=8)
        return [(type(event.request), *event[1:]) for event in simulation.events]

    assert list_requests(0) == list_requests(0) != list_requests(1)


# ab


@pytest.mark.parametrize("condition", ["quiet", "busy"])
@pytest.mark.parametrize(
    ("is_shared", "call_ns", "seed_count"), [(True, CALL_NS, 180), (False, SLOW_CALL_NS, 60)]
)
def test_ab_on_equal_code_has_at_most_5_percent_false_positives(
    is_shared, call_ns, seed_count, condition
):
    false_positive_count = 0
    for seed, model in zip(range(seed_count), cycle(TIME_FACTOR_MODELS)):
        case = make_pair(1, call_ns, can_share_process=is_shared, draw_time_factor=model)
        record = Simulation([case], f"{condition} {seed}", condition).run_ab()
        [row] = compare_paired_run(record).rows
        assert row.ratio_low < row.ratio_high
        assert is_shared or not row.shared_process
        false_positive_count += row.verdict in ("faster", "slower")
    assert false_positive_count <= ALPHA * seed_count


@pytest.mark.parametrize(("is_shared", "ratio"), [(True, 1.2), (True, 1 / 1.2), (False, 1.5)])
def test_ab_detects_change(is_shared, ratio):
    case = make_pair(ratio, can_share_process=is_shared)
    verdicts = Counter(list_verdicts(Simulation([case], seed).run_ab())[0] for seed in range(20))
    assert verdicts["slower" if ratio > 1 else "faster"] >= 18
    assert not verdicts["faster" if ratio > 1 else "slower"]


def test_ab_stops_clear_rows_early_and_continues_noisy_row():
    noisy_case = make_pair(draw_time_factor=draw_lognormal_factor)
    record = Simulation([make_pair(), make_pair(2), noisy_case], 0, "noiseless").run_ab(budget=20)
    assert list_verdicts(record)[:2] == ["same", "slower"]
    assert [case.stopped_early for case in record.cases] == [True, True, False]
    same_count, slower_count, noisy_count = (len(case.trials) for case in record.cases)
    assert (same_count, slower_count) == (3, compute_min_rounds(3, 1)) and noisy_count > 10


@pytest.mark.parametrize("budget", [1, 4])
def test_ab_uses_budget_without_exceeding_it(budget):
    case = make_pair(draw_time_factor=lambda rng: rng.lognormvariate(0, 0.1))
    for seed in range(10):
        simulation = Simulation([case, case], seed, "busy")
        assert "failed" not in list_verdicts(simulation.run_ab(budget))
        assert 0.6 * budget < simulation.time <= budget


@pytest.mark.parametrize("budget", [None, 20])
def test_ab_reports_hang_as_timeout_of_its_side(budget):
    case = make_pair(failure=Failure("hang", TakeSamples, side_index=1))
    simulation = Simulation([case], 0, "noiseless")
    before, after = simulation.run_ab(budget).cases[0].metadata
    assert (before.fault, after.fault.kind) == (None, "timed_out")
    assert simulation.time <= (budget or 125)


def test_ab_excludes_slow_start_from_every_round():
    simulation = Simulation([make_pair(slow_start_calls=10)], 0, "noiseless")
    [row] = compare_paired_run(simulation.run_ab()).rows
    assert (row.verdict, row.before, row.after) == ("same", *[pytest.approx(CALL_NS)] * 2)


def test_ab_separates_sides_if_sharing_hides_slowdown():
    case = make_pair(3, shared_times_ns=(CALL_NS, CALL_NS))
    [row] = compare_paired_run(Simulation([case], 0, "noiseless").run_ab()).rows
    assert (row.verdict, row.shared_process, row.ratio) == ("slower", False, pytest.approx(3))


def test_ab_prepares_each_case_once_per_process_and_extends_its_trials():
    simulation = Simulation([make_pair(setup_seconds=2), make_pair(1.1, setup_seconds=2)], 1)
    record = simulation.run_ab()
    assert list_verdicts(record) == ["same", "slower"]
    for case in record.cases:
        open_events = simulation.list_events(Open, case.name)
        persistent_pids = {event.pid for event in open_events if event.request.is_persistent}
        setup_counts = Counter(event.pid for event in simulation.list_events(Prepare, case.name))
        assert [setup_counts[pid] for pid in persistent_pids] == [2] * len(case.trials)
    pids = [event.pid for event in simulation.list_events(TakeSamples, "f/n:0")]
    assert len(list(groupby(pids))) > len(set(pids))  # it returned to an earlier process


def test_ab_trial_length_is_independent_of_setup_time():
    def count_first_samples(setup_seconds):
        cases = [make_pair(call_ns=1e6, setup_seconds=setup_seconds)]
        record = Simulation(cases, 0, "noiseless").run_ab(budget=40)
        return len(record.cases[0].trials[0].samples["real_time"][0])

    assert count_first_samples(0.01) == count_first_samples(4) > 10


@pytest.mark.parametrize("condition", ["quiet", "busy"])
def test_ab_on_grid_finds_4_percent_slowdowns_beside_rows_with_random_speed(condition):
    bimodal_case = make_pair(1, SLOW_CALL_NS, draw_time_factor=TIME_FACTOR_MODELS[2])
    cases = [make_pair(1.04), make_pair(), make_pair(), bimodal_case] * 2
    verdicts = [list_verdicts(Simulation(cases, seed, condition).run_ab()) for seed in range(5)]
    slowed_verdicts = Counter(verdict for row in verdicts for verdict in row[::4])
    assert slowed_verdicts["slower"] >= 7 and set(slowed_verdicts) <= {"slower", "inconclusive"}
    assert (
        sum(verdict in ("faster", "slower") for row in verdicts for verdict in row)
        == (slowed_verdicts["slower"])
    )


def test_ab_stops_undecidable_row_before_its_time_limit_and_reports_its_interval():
    case = make_pair(draw_time_factor=lambda rng: rng.lognormvariate(0, 0.3))
    simulation = Simulation([case], 0, "noiseless")
    [row] = compare_paired_run(simulation.run_ab()).rows
    assert row.verdict == "inconclusive" and row.ratio_low < 1 < row.ratio_high
    assert simulation.time < ROW_LIMIT_SECONDS


def test_ab_time_is_linear_in_row_count():
    def measure_seconds(row_count):
        simulation = Simulation([make_pair()] * row_count, 0, "noiseless")
        assert set(list_verdicts(simulation.run_ab())) == {"same"}
        return simulation.time

    assert measure_seconds(240) / measure_seconds(24) == pytest.approx(10, rel=0.15)


@pytest.mark.parametrize("input_gib", [1, 4, 12])
def test_ab_prepares_cases_again_if_their_inputs_exceed_memory(input_gib):
    cases = [make_pair(1 + index % 2, input_bytes=input_gib << 30) for index in range(20)]
    simulation = Simulation(cases, 0, "noiseless")
    assert list_verdicts(simulation.run_ab()) == ["same", "slower"] * 10
    assert simulation.peak_bytes < AVAILABLE_BYTES * (0.6 if input_gib < 12 else 0.8)
    is_persistent = any(event.request.is_persistent for event in simulation.list_events(Open))
    assert is_persistent == (input_gib < 12)


@pytest.mark.parametrize("kind", ["killed", "raised", "crashed"])
def test_fault_in_persistent_worker_affects_no_other_row(kind):
    failure = Failure(kind, TakeSamples, max_count=1, needs_persistent_loop=True)
    simulation = Simulation([make_pair(2), make_pair(failure=failure), make_pair()], 0, "noiseless")
    expected_verdict = "failed" if kind == "crashed" else "same"
    assert list_verdicts(simulation.run_ab()) == ["slower", expected_verdict, "same"]
    assert simulation.failure_counts == {"f/n:1": 1} and simulation.process_count == 0


def test_post_loop_fault_of_undecided_persistent_row_is_not_lost():
    failure = Failure("raised", Close, min_time=1)  # after the validation pass
    case = make_pair(failure=failure, draw_time_factor=lambda rng: rng.lognormvariate(0, 0.3))
    assert list_verdicts(Simulation([case], 0, "noiseless").run_ab()) == ["failed"]


def test_ab_reports_pending_row_count_and_remaining_time():
    simulation = Simulation([make_pair(), make_pair(2)], 0, "noiseless")
    simulation.run_ab()
    fractions, statuses = zip(*simulation.progress_reports, strict=True)
    assert {"2 pending: f/n:0", "1 pending: f/n:1"} <= set(statuses)
    assert 0 == fractions[0] < fractions[-1] <= 1


# run


def delay_two_of_three_samples(sample_index):
    return 2e7 * bool(sample_index % 3)


@pytest.mark.parametrize("condition", ["quiet", "busy"])
def test_run_gives_true_time_despite_outliers(condition):
    case = SimulatedCase((CALL_NS,), get_delay_ns=delay_two_of_three_samples)
    rows = [Simulation([case], seed, condition).run_table(0.03)[0] for seed in range(700)]
    ratios = [row.real_ns / CALL_NS for row in rows if DISTURBED_NOTE not in row.details.notes]
    assert len(ratios) > len(rows) / 2
    # The recorded variance between processes remains, but a delayed sample has a ratio of 3.
    assert statistics.median(ratios) == pytest.approx(1, abs=0.1)
    assert statistics.quantiles(ratios, n=20)[-1] < 2


@pytest.mark.parametrize(
    "options",
    [
        {"get_delay_ns": delay_two_of_three_samples},
        {"get_delay_ns": lambda index: 2e7 * (index == 1), "is_delay_starved": False},
        {"first_call_delay_ns": 2e7},
        {"slow_start_calls": 20},
    ],
    ids=["starved", "undetected_outlier", "late_first_call", "slow_start"],
)
def test_run_gives_exact_time_without_recorded_noise(options):
    [row] = Simulation([SimulatedCase((CALL_NS,), **options)], 0, "noiseless").run_table()
    assert (row.real_ns, row.details.notes) == (pytest.approx(CALL_NS), [])


def test_run_marks_permanently_starved_row_as_disturbed_after_bounded_retries():
    case = SimulatedCase((1e6,), get_delay_ns=lambda index: 1e6)
    simulation = Simulation([case, SimulatedCase((1e6,))], 0, "noiseless")
    rows = simulation.run_table(0.1)
    assert [row.details.notes for row in rows] == [[DISTURBED_NOTE], []]
    starved_seconds, normal_seconds = (row.iterations * row.real_ns / 1e9 for row in rows)
    assert starved_seconds == pytest.approx(0.3, abs=0.03)
    assert normal_seconds == pytest.approx(0.1, abs=0.01)


# Failures


def run_command(simulation, command):
    """Run `command`, and return the names of the cases that failed."""
    if command == "ab":
        rows = compare_paired_run(simulation.run_ab(tolerance=3)).rows
        assert {row.verdict for row in rows} <= {"same", "failed"}
        return [row.name for row in rows if row.verdict == "failed"]
    if command == "run":
        rows = simulation.run_table()
        assert len(rows) == len(simulation.cases)
        return [row.name for row in rows if row.error]
    result = simulation.run_tuning()
    assert result.tried_count == len(simulation.cases)
    return list(result.rejections)


def simulate_failure(failure):
    """Return a simulation with two worker slots, in which the case f/n:2 has `failure`."""
    cases = [SimulatedCase((CALL_NS * (1 + index),) * 2) for index in range(8)]
    cases[2] = replace(cases[2], failure=failure)
    return Simulation(cases, 0, "noiseless", core_count=4)


@pytest.mark.parametrize(("command", "side_count"), [("run", 1), ("ab", 2), ("tune", 1)])
def test_killed_case_is_retried_once_alone_and_then_fails(command, side_count):
    simulation = simulate_failure(Failure("killed"))
    assert run_command(simulation, command) == ["f/n:2"]
    process_counts = [event.process_count for event in simulation.list_events(Prepare, "f/n:2")]
    assert process_counts == [2 * side_count] * side_count + [side_count] * side_count


@pytest.mark.parametrize("request_type", [Prepare, TakeSamples])
@pytest.mark.parametrize("command", ["run", "ab", "tune"])
def test_case_that_is_killed_once_does_not_fail(command, request_type):
    simulation = simulate_failure(Failure("killed", request_type, max_count=1))
    assert run_command(simulation, command) == []
    assert simulation.failure_counts == {"f/n:2": 1}


@pytest.mark.parametrize("kind", ["crashed", "hang"])
@pytest.mark.parametrize("command", ["run", "ab", "tune"])
def test_crash_or_hang_fails_only_its_case_without_retry(command, kind):
    simulation = simulate_failure(Failure(kind, TakeSamples))
    assert run_command(simulation, command) == ["f/n:2"]
    assert simulation.failure_counts == {"f/n:2": 1}
    assert simulation.process_count == 0


@pytest.mark.parametrize("command", ["run", "ab"])
def test_worker_is_replaced_only_after_case_that_leaves_state(command):
    cases = [make_pair(), make_pair(leaves_state=True), make_pair()]
    simulation = Simulation(cases, 0, "noiseless")
    assert run_command(simulation, command) == []
    first_pids, leaking_pids, last_pids = (
        {event.pid for event in simulation.list_events(Prepare, name)} for name in simulation.cases
    )
    assert first_pids & leaking_pids and leaking_pids.isdisjoint(last_pids)


# tune


@pytest.mark.parametrize(("condition", "min_rate"), [("quiet", 0.95), ("busy", 0.9)])
def test_tune_selects_near_best_winner_and_reports_consistent_verdicts(condition, min_rate):
    near_best_count, verdicts, seed_count = 0, Counter(), 25
    for seed in range(seed_count):
        factors = random.Random(seed).sample(CANDIDATE_FACTORS, len(CANDIDATE_FACTORS))
        simulation = Simulation(make_candidates(factors), seed, condition)
        result = simulation.run_tuning()
        near_best_count += simulation.cases[result.best.name].times_ns[0] <= 1.02 * CALL_NS
        assert min(len(loop.samples) for loop in simulation.loops) >= 2
        for candidate in result.candidates[1:]:
            verdicts[candidate.verdict] += 1
            if candidate.ratio_low is not None:
                verdict = classify_interval(*candidate[-2:], DEFAULT_TOLERANCE)
                assert (candidate.verdict == "tie") == (verdict == "same")
            assert not (result.is_confirmed and candidate.verdict == "inconclusive")
    assert near_best_count >= min_rate * seed_count
    assert verdicts["inconclusive"] and verdicts["slower"]


@pytest.mark.parametrize(
    ("time_factor_stddev", "expected_verdict"), [(0.001, "tie"), (0.05, "inconclusive")]
)
def test_tune_confirms_tie_only_if_interval_is_within_tolerance(
    time_factor_stddev, expected_verdict
):
    case = make_pair(draw_time_factor=lambda rng: rng.lognormvariate(0, time_factor_stddev))
    result = Simulation([case, case], 0, "noiseless").run_tuning()
    assert result.runner_up.verdict == expected_verdict
    assert result.has_intervals and result.is_confirmed == (expected_verdict == "tie")


@pytest.mark.parametrize("call_ns", [2e6, 5e7])
@pytest.mark.parametrize("delayed_call", ["first_call", 0, 1])
def test_tune_keeps_best_candidate_despite_one_delayed_call(delayed_call, call_ns):
    for best_index in (0, 3):
        delays_ns = [max(2e7, call_ns)]  # one delay in the whole search

        def get_delay_ns(sample_index, delays_ns=delays_ns):
            return delays_ns.pop() if delays_ns and sample_index == delayed_call else 0

        best_case = SimulatedCase(
            (call_ns,),
            get_delay_ns=get_delay_ns,
            is_delay_starved=False,
            first_call_delay_ns=2e7 * (delayed_call == "first_call"),
        )
        cases = make_candidates([1.05, 1.1, 1.2], call_ns)
        cases.insert(best_index, best_case)
        simulation = Simulation(cases, best_index, "noiseless")
        assert simulation.run_tuning().best.name == f"f/n:{best_index}"
        assert min(len(loop.samples) for loop in simulation.loops) >= 2


@pytest.mark.parametrize(("memory_fraction", "has_intervals"), [(0.4, True), (0.6, False)])
def test_tune_rejects_only_candidate_that_exceeds_memory_alone(memory_fraction, has_intervals):
    cases = [
        replace(case, device_memory_fraction=memory_fraction)
        for case in make_candidates([2, 1.6, 1.5, 0.5, 1.4, 1])
    ]
    cases[3] = replace(cases[3], device_memory_fraction=1.1)
    result = Simulation(cases, 0, "noiseless").run_tuning()
    assert (list(result.rejections), result.tried_count) == (["f/n:3"], 6)
    assert (result.best.name, result.has_intervals) == ("f/n:5", has_intervals)


def test_best_candidates_of_batches_without_common_candidate_are_unbeaten():
    cases = [CaseRecord(f"f/n:{n}", "f", {"n": n}, [CaseMetadata()]) for n in "0123"]

    def add_batch(batch_index, times_by_index):
        batch = Batch("f", batch_index)
        for index, time_ns in times_by_index.items():
            cases[index].trials.append(Trial({"real_time": [[time_ns] * 3]}, batch))
        [group] = group_candidates(Record([""], cases=cases, tuned_axes=["n"]))
        return group.list_unbeaten_names(group.rank_candidates())

    assert add_batch(0, {0: 10, 1: 12}) == ["f/n:0"]
    assert set(add_batch(1, {2: 18, 3: 16})) == {"f/n:0", "f/n:3"}  # on a slower machine
    assert add_batch(2, {0: 10, 3: 8}) == ["f/n:3"]


# All commands


@pytest.mark.parametrize(("ratio", "expected_verdict"), [(1.015, "slower"), (1.005, "same")])
def test_ratio_gets_same_verdict_from_ab_bisect_tune_and_history(ratio, expected_verdict):
    log_ratios = math.log(ratio) + 0.017 * np.linspace(-1, 1, 14)
    times_ns = (1e6 * np.exp(log_ratios)).tolist()
    trials = [Trial({"real_time": [[1e6] * 3, [time_ns] * 3]}) for time_ns in times_ns]
    paired_case = CaseRecord("f", "f", {}, [CaseMetadata(), CaseMetadata()], trials)
    paired_record = Record(["old", "new"], cases=[paired_case])
    [row] = compare_paired_run(paired_record).rows
    assert (row.ratio_low, row.ratio_high) == pytest.approx((ratio - 0.01, ratio + 0.01), abs=0.003)

    cases = [CaseRecord(f"f/n:{n}", "f", {"n": n}, [CaseMetadata()]) for n in "01"]
    for index, trial in enumerate(trials):
        batch = Batch("f", index, incumbent="f/n:0")
        for case, samples in zip(cases, trial.samples["real_time"], strict=True):
            case.trials.append(Trial({"real_time": [samples]}, batch))
    [group] = group_candidates(Record([""], cases=cases, tuned_axes=["n"]))

    interval = paired_case.estimate_ratio("real_time", 1, paired_case.alpha_fraction)
    link = 0, 1, interval.log_ratio, interval.standard_error, len(trials), 0
    chain = Chain(LinkArrays(*(np.array([value]) for value in link)), 0.02, ALPHA, ALPHA)
    verdicts = {
        "ab": row.verdict,
        "bisect": next((symptom.kind for symptom in find_symptoms(paired_record)), "same"),
        "tune": evaluate_group(group).runner_up.verdict.replace("tie", "same"),
        "history": "slower" if any(change.log_ratio > 0 for change in chain.changes) else "same",
    }
    assert verdicts == dict.fromkeys(verdicts, expected_verdict)
