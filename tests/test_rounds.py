"""Tests of `ab` with identical calls, forked processes and concurrent validation."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from conftest import run_jaxbench, write_bench
from simulation import Failure, SimulatedCase, Simulation

from jaxbench.analysis.compare_paired import compare_paired_run
from jaxbench.formats.stored import serialize_paired_record
from jaxbench.protocol import Prepare
from jaxbench.report.render_json import render_json
from jaxbench.sides.side import Side

pytestmark = pytest.mark.all_cores

CALLS_SOURCE = """
X = np.random.default_rng(0).standard_normal(4096, np.float32)
PAGES = np.ones(300_000)


def iterate_sine(x):
    return jax.lax.fori_loop(0, 100, lambda _, y: jnp.sin(y), x)


def make_allocator(new):
    # If several buffers are freed together, the allocator returns their memory to the operating
    # system, so every call allocates new pages. The allocator reuses a single buffer's memory.
    return lambda: len([PAGES.copy() for _ in range(8 if new else 1)])


def jit_with_option(new):
    options = {"xla_cpu_enable_fast_min_max": new}
    return jax.jit(lambda x: jnp.maximum(iterate_sine(x), 0), compiler_options=options)


def register_family(name, factory):
    jb.register(jb.args_product(new=[False, True])(factory), name=name)


def make_case(*args, **options):
    return jb.Case(*args, compare=lambda out: (), **options)


register_family("unchanged", lambda new: jb.Case(lambda x: iterate_sine(x), X, items=1 + new))
register_family("constant", lambda new: make_case(lambda x: iterate_sine(x) + (X + new), X))
register_family("option", lambda new: jb.Case(jit_with_option(new), X))
register_family("input", lambda new: jb.Case(iterate_sine, X + new))
register_family("aliased", lambda new: jb.Case(jnp.add, (x := jnp.asarray(X)), x + 0 if new else x))
register_family(
    "cycled", lambda new: make_case(lambda x, n: x * (n and 2 + new), X, jb.Cycle(0, 1), static=1)
)
register_family("uploaded", lambda new: jb.Case(iterate_sine, X, host=0))
register_family(
    "wrapped", lambda new: jb.Case(lambda x, f=jax.jit(iterate_sine): f(x), X, jit=False)
)
register_family("new_pages", lambda new: make_case(make_allocator(new), jit=False))
"""
AB_FLAGS = ["--before=axis:new=0", "--after=axis:new=1", "--tolerance=300", "--format=json"]
# Runs the command line without timed rounds, for tests of what the validation pass detects.
VALIDATION_SCRIPT = """
from functools import partialmethod
from jaxbench.cli.main import main
from jaxbench.commands.ab import validation
from jaxbench.commands.ab.policy import PairedPolicy

validation.MAX_SECONDS_FACTOR = 0.5  # no case here is periodic, so watch the calls only briefly
PairedPolicy.measure_tasks = partialmethod(PairedPolicy.measure_tasks, lambda: True)
main()
"""


def run_validation(*args):
    """Run only the validation pass of `ab`, and return the parsed report."""
    command = [sys.executable, "-c", VALIDATION_SCRIPT, "ab", "--format=json", *args]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def calls_report(tmp_path_factory):
    bench_file = write_bench(tmp_path_factory.mktemp("calls") / "bench.py", CALLS_SOURCE)
    report = run_validation(bench_file, *AB_FLAGS)
    assert {row["verdict"] for row in report["rows"]} == {"inconclusive"}, report["rows"]
    return report


def test_only_unchanged_call_is_detected_as_identical(calls_report):
    cases = calls_report["paired"]["cases"]
    assert [case["name"] for case in cases if case["is_identical"]] == ["unchanged"]


def test_side_that_allocates_new_pages_is_timed_in_separate_process(calls_report):
    rows = calls_report["rows"]
    assert [row["name"] for row in rows if not row["shared_process"]] == ["new_pages"]
    assert any("causes page faults" in note for note in calls_report["notes"])


def test_only_row_with_identical_calls_and_equal_times_gets_zero_width_interval():
    cases = [
        SimulatedCase(is_identical=True),
        SimulatedCase(),
        SimulatedCase((2e6, 3e6), is_identical=True),  # a difference that validation missed
    ]
    cases = [replace(case, draw_time_factor=lambda rng: rng.uniform(1, 1.01)) for case in cases]
    record = Simulation(cases, condition="noiseless").run_ab()
    rows = compare_paired_run(record).rows
    assert [row.verdict for row in rows] == ["same", "same", "slower"]
    assert [row.ratio_low == row.ratio_high for row in rows] == [True, False, False]
    assert [len(case.trials) == 1 for case in record.cases] == [True, False, False]
    assert [case.is_identical for case in record.cases] == [True, False, False]


def test_identical_call_with_different_item_count_has_different_rate(tmp_path):
    case = SimulatedCase(is_identical=True, item_counts=(1, 2))
    record, saved_path = Simulation([case], condition="noiseless").run_ab(), tmp_path / "ab.json"
    assert record.cases[0].is_identical
    saved_path.write_text(render_json({"paired": serialize_paired_record(record)}))
    result = run_jaxbench("compare", saved_path, "--metric=items_per_second", "--format=json")
    assert json.loads(result.stdout)["rows"][0]["ratio"] == pytest.approx(2)


def test_default_sides_share_process_and_interval_has_nonzero_width():
    case = SimulatedCase(is_identical=True, draw_time_factor=lambda rng: rng.uniform(1, 1.01))
    record = Simulation([case], condition="noiseless").run_ab(sides=[Side(), Side()])
    [row] = compare_paired_run(record).rows
    assert row.shared_process and row.ratio_low < row.ratio_high


def test_global_state_change_without_monkeypatch_prevents_process_sharing(bench):
    # Validation cannot detect this setting, so only the time ratio shows the effect of sharing.
    body = """
        import decimal
        {}
        sleep = lambda: time.sleep(0.01 if decimal.getcontext().prec == 99 else 0.001)
        jb.register(lambda: jb.Case(sleep, jit=False), name="f")
    """
    old_file = bench(body.format(""), "old.py")
    new_file = bench(body.format("decimal.getcontext().prec = 99"))
    result = run_jaxbench(
        "ab", new_file, f"--before=file:{old_file}", "--tolerance=100", "--format=json"
    )
    [row] = json.loads(result.stdout)["rows"]
    assert (row["verdict"], row["shared_process"]) == ("slower", False)


def test_sides_have_separate_random_state_and_share_process_despite_imports(bench):
    bench_file = bench("""
        import random
        np.random.seed(0)
        random.seed(0)

        @jb.register
        @jb.args_product(new=[False, True])
        def f(new):
            if new:
                import polars, scipy.special, tempfile
                tempfile.gettempdir()
            return jb.Case(int, jit=False, counters={"draw": np.random.rand() + random.random()})
    """)
    report = json.loads(run_jaxbench("ab", bench_file, *AB_FLAGS).stdout)
    draws = [trial["draw"] for trial in report["paired"]["cases"][0]["visits"]]
    assert draws == [[[0.5488135039273248 + 0.8444218515250481]] * 2] * len(draws)
    assert report["rows"][0]["shared_process"], report["notes"]


def test_bench_file_sets_affinity_before_numpy_is_imported(tmp_path):
    header = "import os, sys\nos.sched_setaffinity(0, {min(os.sched_getaffinity(0))})\n"
    body = """
        is_imported = "numpy" in sys.modules
        import jaxbench as jb
        jb.register(lambda: jb.Case(int, jit=False), name=f"imported_{is_imported}")
    """
    [row] = run_validation(write_bench(tmp_path / "bench.py", body, header))["rows"]
    assert (row["name"], row["verdict"]) == ("imported_False", "inconclusive")


def test_concurrent_worker_slots_give_every_row_expected_verdict():
    cases = [SimulatedCase(outputs=("a", "a"))] * 12
    cases[5] = SimulatedCase(failure=Failure("crashed", side_index=1))
    cases[7] = SimulatedCase(outputs=("a", "b"))
    simulation = Simulation(cases, condition="noiseless", core_count=16)
    rows = compare_paired_run(simulation.run_ab()).rows
    expected_verdicts = {5: "failed", 7: "differs"}
    assert [row.verdict for row in rows] == [expected_verdicts.get(n, "same") for n in range(12)]
    assert "after: the process crashed" in rows[5].note
    assert len({event.pid for event in simulation.list_events(Prepare)[:6]}) == 6


def test_case_whose_setup_cannot_run_concurrently_gets_verdict_same():
    cases = [
        SimulatedCase(failure=Failure("raised", side_index=None, needs_overlap=True)),
        SimulatedCase(failure=Failure("raised")),
    ]
    simulation = Simulation(cases, condition="noiseless")
    rows = compare_paired_run(simulation.run_ab()).rows
    assert [row.verdict for row in rows] == ["same", "failed"]
    assert simulation.failure_counts["f/n:0"] == 1
