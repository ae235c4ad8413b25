"""Tests that a case's time depends neither on the command nor on the cases before it."""

import json
import platform
import time

import pytest
from conftest import run_jaxbench
from saved_results import run_json_report

from jaxbench.cli import terminal
from jaxbench.formats.stored import serialize_paired_record
from jaxbench.protocol import CaseMetadata
from jaxbench.results.origin import Origin
from jaxbench.results.record import CaseRecord, Record, Trial

LEFTOVERS_SOURCE = """
import threading
import google_benchmark as gb


def require_clean_process():
    assert jax.sharding.get_mesh().empty and not jax.config.jax_debug_nans
    assert "poller" not in [thread.name for thread in threading.enumerate()]


def leave_settings():
    jax.set_mesh(jax.make_mesh((1,), ("x",)))
    jax.config.update("jax_debug_nans", True)


def leave_thread():
    threading.Thread(target=time.sleep, args=[99], name="poller", daemon=True).start()


SETUPS = {"settings": leave_settings, "thread": leave_thread, "nothing": int}


@jb.register
@jb.args_product(leaves=SETUPS)
def case(leaves):
    require_clean_process()
    leaves()
    return jb.Case(int, jit=False)


@gb.register
def plain_settings(state):
    leave_settings()
    while state:
        pass


@gb.register
def plain_clean(state):
    require_clean_process()
    while state:
        pass


class SlowToFree(np.ndarray):
    def __del__(self):
        time.sleep(0.03 if self.flags.owndata and self.size > 1 and self[0] == 1 else 0)


def set_first(x):
    x[0] = 1
    return x


@jb.register
def donated():
    return jb.Case(set_first, np.zeros(1 << 16).view(SlowToFree), jit=False, donate=0)
"""
ALLOCATING_SOURCE = """
import resource

KEPT_ARRAYS = []


def evaluate(x):
    initial_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    output = ((x * 2 + 1) * (x - 1) + (x + 3) * (x - 2)).sum()
    if x.dtype == np.float32 and len(x) == 200_000:
        with open("faults", "a") as log:
            print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial_count, file=log)
    return output


@jb.register
def fragments_heap():
    np.ones(3_000_000)  # raises the mmap threshold, so that the next arrays are in the heap
    arrays = [np.ones(2_000_000), np.ones(2_000_000)]
    KEPT_ARRAYS.append(max(arrays, key=lambda array: array.ctypes.data))
    return jb.Case(int, jit=False)


@jb.register
@jb.args_product(size=[1_000_000, 200_000])
def polynomial(size):
    x = np.random.default_rng(0).random(size, np.float32)
    return jb.Case(evaluate, x, jit=False, expect=lambda: evaluate(x.astype(float)))
"""
SLOW_START_SOURCE = """
import itertools
import google_benchmark as gb


@gb.register
@gb.option.arg(0)
@gb.option.arg(40)
@gb.option.arg_name("slow")
@gb.option.use_manual_time()
def starts(state):
    for call_index in itertools.takewhile(lambda _: state, itertools.count()):
        time.sleep(0.001)
        state.set_iteration_time(0.009 if call_index < state.range(0) else 0.003)


@gb.register
@gb.option.arg(0)
@gb.option.arg(40)
@gb.option.arg_name("slow")
@gb.option.use_manual_time()
@gb.option.iterations(1)
def costly_setup(state):
    with open("setups", "a") as log:
        print(os.getpid(), state.range(0), file=log)
    time.sleep(0.02)
    while state:
        state.set_iteration_time(0.001 + state.range(0) / 1e4)
"""


def test_case_leaves_no_settings_or_threads_and_freeing_donated_copy_is_untimed(bench):
    flags = "--benchmark_format=json", "--benchmark_min_time=3x", "--no-check"
    result = run_jaxbench("run", bench(LEFTOVERS_SOURCE), *flags)
    rows = {row["name"]: row for row in json.loads(result.stdout)["benchmarks"]}
    assert result.returncode == 0, result.stderr
    settings_id, thread_id, last_id = (
        rows[f"case/leaves:{name}"]["jaxbench"]["process"]
        for name in ("settings", "thread", "nothing")
    )
    assert settings_id == thread_id != last_id
    assert rows["donated"]["real_time"] < 1e7


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tests glibc's malloc")
@pytest.mark.parametrize(
    ("arguments", "has_page_faults"),
    [(["run"], True), (["tune", "--over=size"], True), (["run", "--allocator=steady"], False)],
)
def test_checks_and_other_cases_do_not_hide_page_faults(
    bench, tmp_path, arguments, has_page_faults
):
    result = run_jaxbench(*arguments, bench(ALLOCATING_SOURCE), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    fault_counts = sorted(map(int, (tmp_path / "faults").read_text().split()))
    assert (fault_counts[len(fault_counts) // 2] > 100) == has_page_faults


def test_ab_excludes_slow_start_and_repeats_costly_setup_few_times(bench, tmp_path):
    sides = "--before=axis:slow=0", "--after=axis:slow=40"
    result = run_jaxbench("ab", bench(SLOW_START_SOURCE), *sides, "--format=json", cwd=tmp_path)
    slow_start_row, setup_row = json.loads(result.stdout)["rows"]
    assert (slow_start_row["verdict"], slow_start_row["after_ns"]) == ("same", pytest.approx(3e6))
    assert "after: warmup" in slow_start_row["note"]
    assert (setup_row["verdict"], setup_row["ratio"]) == ("slower", pytest.approx(5))
    setups = (tmp_path / "setups").read_text().splitlines()
    assert max(map(setups.count, setups)) <= 12


def test_run_excludes_slow_start_that_each_invocation_repeats(bench):
    flags = "--benchmark_format=json", "--benchmark_filter=starts/slow:40"
    [row] = json.loads(run_jaxbench("run", bench(SLOW_START_SOURCE), *flags).stdout)["benchmarks"]
    assert row["real_time"] == pytest.approx(3e6) and "warmup" in row["jaxbench"]["notes"][0]


def test_tune_ranks_negative_counters_of_identical_calls(bench):
    bench_file = bench("""
        @jb.register
        @jb.args_product(loglik=[-100, -25, -50])
        def f(loglik):
            return jb.Case(jnp.negative, np.float32([1]), counters={"loglik": loglik})
    """)
    flags = "--over=loglik", "--metric=loglik", "--better=higher"
    [group] = run_json_report("tune", bench_file, *flags)["groups"]
    assert [(candidate["value"], candidate["verdict"]) for candidate in group["candidates"]] == [
        (-25, "best"),
        (-50, "slower"),
        (-100, "slower"),
    ]


def save_record(tmp_path, case, metric, better=None):
    """Save a paired record with the one `case`, and return the file's path."""
    origin = Origin({}, is_finished=True)
    record = Record(["a", "b"], [], metric, better=better, cases=[case], origin=origin)
    (path := tmp_path / "ab.json").write_text(
        json.dumps({"paired": serialize_paired_record(record)})
    )
    return path


@pytest.mark.parametrize(("after", "verdict"), [(-25, "faster"), (5, "faster"), (-200, "slower")])
def test_negative_counter_has_verdict_without_ratio(tmp_path, after, verdict):
    trials = [Trial({"real_time": [[1], [1]], "loglik": [[-100], [after]]})] * 6
    case = CaseRecord("f", "f", {}, [CaseMetadata(), CaseMetadata()], trials)
    [row] = run_json_report("compare", save_record(tmp_path, case, "loglik", "higher"))["rows"]
    assert (row["verdict"], row["after"], row["ratio"]) == (verdict, after, None)


def test_single_compilation_is_shown_as_unconfirmed_and_fails_gate(tmp_path):
    case = CaseRecord("f", "f", {}, [CaseMetadata(compile_ns=ns) for ns in (98e9, 2e9)])
    path = save_record(tmp_path, case, "compile_time")
    result = run_jaxbench("compare", path, "--fail-above=10", "--format=json")
    [row] = json.loads(result.stdout)["rows"]
    assert (row["verdict"], row["before"], row["after"]) == ("unconfirmed", 98, 2)
    assert result.returncode == 1 and "not reached" in result.stderr


def test_row_with_rate_but_no_trial_is_not_reached(tmp_path):
    case = CaseRecord("f", "f", {}, [CaseMetadata(work={"items_per_second": 1})] * 2)
    [row] = run_json_report("compare", save_record(tmp_path, case, "real_time"))["rows"]
    assert "not reached" in row["note"]


def test_status_is_printed_when_standard_error_is_not_terminal(monkeypatch, capfd):
    monkeypatch.setattr(terminal, "STATUS_INTERVAL_SECONDS", 0.01)
    with terminal.Progress() as progress:
        progress.show_status(0, "compiling f")
        deadline = time.monotonic() + 10
        while "compiling f" not in capfd.readouterr().err:
            assert time.monotonic() < deadline
            time.sleep(0.02)
