"""Tests of outlier removal and of concurrent worker slots."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import run_jaxbench
from saved_results import run_json_report, save_results

from jaxbench.results.rows import DISTURBED_NOTE, Row, RowDetails
from jaxbench.stats.samples import estimate_value, find_outliers

pytestmark = pytest.mark.all_cores

requires_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")

BUSY_WAIT_SOURCE = """
import itertools


def busy_wait(seconds):
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        pass


def single_outlier():
    call_counter = itertools.count()
    return jb.Case(lambda: busy_wait(1 if next(call_counter) == 130 else 0.001), jit=False)


jb.register(single_outlier)
jb.register(lambda: jb.Case(jnp.sort, np.arange(20_000, dtype=np.float32)[::-1]), name="sort")
"""
# Runs the command line as if the machine had four cores, so that `run` uses two worker slots.
WORKER_SLOTS_SCRIPT = """
from functools import partialmethod
from jaxbench.cli.main import main
from jaxbench.engine.runner import Runner

Runner.choose_slot_count = partialmethod(Runner.choose_slot_count, cores_per_slot=1)
main()
"""
GRID_SOURCE = """
import psutil


def list_other_workers():
    workers = psutil.Process().parent().children()
    return [
        worker
        for worker in workers
        if worker.pid != os.getpid() and "boot.py" in str(worker.cmdline())
    ]


def assert_other_workers_suspended():
    assert all(worker.status() in ("stopped", "zombie") for worker in list_other_workers())


@jb.register
@jb.args_product(n=range(8))
def grid(n):
    open(f"slot-{os.getpid()}", "w").close()
    while n == 0 and sum(name.startswith("slot") for name in os.listdir()) < 2:
        time.sleep(0.01)  # Otherwise one worker might finish every case before the other starts.
    if n == 5 and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    if n % 2:
        return jb.Case(assert_other_workers_suspended, jit=False, allow="cached")
    x = np.arange(1, 2 + n, dtype=np.float32)
    return jb.Case(jnp.cumsum, x, expect=lambda: time.sleep(0.5) or x.cumsum() + (n == 6))
"""


def parse_rows(result):
    return {row["name"]: row for row in json.loads(result.stdout)["benchmarks"]}


def test_single_outlier_is_excluded_and_jitted_row_has_program_digest(bench):
    rows = parse_rows(run_jaxbench("run", bench(BUSY_WAIT_SOURCE), "--benchmark_format=json"))
    # If the 1 s outlier were included, the mean would exceed 10 ms.
    assert rows["single_outlier"]["real_time"] < 5e6
    assert rows["sort"]["jaxbench"]["program"] and not rows["single_outlier"]["jaxbench"]["program"]


def test_row_on_contended_core_is_marked_disturbed(bench):
    core = min(os.sched_getaffinity(0))

    def pin_to_core():
        os.sched_setaffinity(0, [core])

    load_processes = [
        subprocess.Popen([sys.executable, "-c", "while 1: 0"], preexec_fn=pin_to_core)
        for _ in "abc"
    ]
    try:
        bench_file = bench(
            "jb.register(lambda: jb.Case(sum, range(2 * 10**6), jit=False), name='f')"
        )
        result = run_jaxbench("run", bench_file, "--benchmark_format=json", preexec_fn=pin_to_core)
    finally:
        for process in load_processes:
            process.kill(), process.wait()
    assert DISTURBED_NOTE in parse_rows(result)["f"]["jaxbench"]["notes"]


@requires_two_cores
def test_worker_slots_prepare_concurrently_and_time_exclusively(bench, tmp_path):
    flags = ["run", bench(GRID_SOURCE), "--benchmark_min_time=0.01s", "--benchmark_out=run.json"]
    result = subprocess.run(
        [sys.executable, "-c", WORKER_SLOTS_SCRIPT, *flags], cwd=tmp_path, capture_output=True
    )
    rows = json.loads((tmp_path / "run.json").read_text())["benchmarks"]
    assert [row["name"] for row in rows if not row["real_time"]] == ["grid/n:6"], result.stdout
    assert len({row["jaxbench"]["process"] for row in rows[:2]}) == 2
    printed_names = [line.split()[0].decode() for line in result.stdout.splitlines()[3:]]
    assert printed_names == [f"grid/n:{n}" for n in range(8)]


@pytest.mark.parametrize("seed", range(10))
def test_only_samples_that_lacked_core_are_outliers(seed):
    rng = np.random.default_rng(seed)
    starved_fractions = rng.choice([0, 0.25]) + rng.uniform(0, 0.15, 40)
    starved_fractions[outlier_index := rng.integers(40)] += 0.4
    assert np.flatnonzero(find_outliers(starved_fractions)).tolist() == [outlier_index]
    assert all(find_outliers(starved_fractions + 0.5))
    assert estimate_value([9000, 100]) == estimate_value([9000, 100, 99]) == 100


def test_saved_machine_state_does_not_excuse_ratio(tmp_path):
    def save_run(name, time_ns, handoff_ns, mhz):
        details = RowDetails(handoff_ns=handoff_ns, program=name, check="passed")
        row = Row("f", time_ns, 2 * time_ns, 1, counters={"gpu_sm_mhz": mhz}, details=details)
        return save_results(tmp_path / name, [row])

    paths = save_run("a", 100, [200, 210], 1900), save_run("b", 255, [600, 620], 1400)
    comparison = run_json_report("compare", *paths)
    [row] = comparison["rows"]
    assert (row["verdict"], row["program_changed"]) == ("unconfirmed", True)
    assert "machine_changed" not in row and comparison["geomean"] == pytest.approx(2.55)
    text = run_jaxbench("compare", *paths, "--format=commit").stdout
    # Version 0.4 put such a change in parentheses.
    old_text = text.replace("2.55× slower?", "(2.55× slower?)")
    assert old_text != text
    assert run_json_report("compare", "-", input=old_text)["geomean"] == pytest.approx(2.55)
