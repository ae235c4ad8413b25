"""Tests that failures preserve the finished rows and leave no process running."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from conftest import assert_terminated, run_jaxbench

pytestmark = pytest.mark.all_cores

FAILING_BENCH = """
import ctypes
import google_benchmark as gb


def register_case(name, fn):
    jb.register(lambda: jb.Case(fn, jit=False), name=name)


@gb.register
def prints_output(state):
    print("from Python {")
    ctypes.CDLL(None).printf(b"from C [")
    while state:
        pass
    state.counters["nan"], state.counters["inf"] = float("nan"), float("inf")
    state.set_label('"\\x01\\n')


register_case("raises", lambda: 1 / 0)


def raise_value_error():
    raise ValueError("the real cause")


@jb.register
def callback():
    return jb.Case(lambda x: jax.pure_callback(raise_value_error, x), np.ones(3, np.float32))


def break_device():
    jax.device_put = lambda *args, **kwargs: 1 / 0
    raise RuntimeError("cuSolver internal error")


register_case("breaks_device", break_device)
register_case("after_broken_device", lambda: jax.device_put(1))
register_case("exits", lambda: sys.exit(0))
register_case("segfault", lambda: ctypes.string_at(0))
register_case("after_crash", int)
register_case("killed", lambda: os.kill(os.getpid(), signal.SIGKILL))
register_case("hangs", lambda: time.sleep(999))
register_case("last", int)
"""


def parse_strict_rows(text):
    """Return the rows of the JSON `text`. Fail the test if it contains NaN or Infinity."""
    return json.loads(text, parse_constant=pytest.fail)["benchmarks"]


def test_failing_case_does_not_stop_other_cases(bench):
    flags = ["--benchmark_format=json", "--benchmark_min_time=5x", "--timeout", 3]
    result = run_jaxbench("run", bench(FAILING_BENCH), *flags)
    rows = {row["name"]: row for row in parse_strict_rows(result.stdout)}
    assert result.returncode == 1
    assert [name for name, row in rows.items() if row["real_time"]] == [
        "prints_output",
        "after_broken_device",
        "after_crash",
        "last",
    ]
    causes = {"raises": "ZeroDivisionError", "exits": "SystemExit", "segfault": "SIGSEGV"}
    for name, cause in (causes | {"killed": "SIGKILL", "hangs": "timed out after 3 s"}).items():
        assert cause in rows[name]["error_message"]
    assert rows["callback"]["error_message"].endswith("callback: ValueError: the real cause")
    assert result.stderr.count("ValueError: the real cause") == 1
    assert "in raise_value_error" in result.stderr and ", in _serve_requests" not in result.stderr
    # google_benchmark's compare.py requires these keys in every row.
    assert all(row.keys() >= {"real_time", "cpu_time", "time_unit"} for row in rows.values())
    assert (rows["prints_output"]["nan"], rows["prints_output"]["inf"]) == (None, None)
    assert "from Python {" in result.stderr
    assert "from C [" in result.stderr


def test_run_without_measurements_leaves_existing_output_file_unchanged(bench, tmp_path):
    output_path = tmp_path / "out.json"
    output_path.write_text("earlier")
    result = run_jaxbench(
        "run", bench(FAILING_BENCH), "--benchmark_filter=raises", f"--benchmark_out={output_path}"
    )
    assert (result.returncode, output_path.read_text()) == (1, "earlier")
    assert "ERROR OCCURRED: 'ZeroDivisionError" in result.stdout


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_finished_rows_are_saved_and_workers_terminate_after_signal(bench, tmp_path, signal_number):
    output_path = tmp_path / "out.json"
    flags = ["--benchmark_filter=after_crash|hangs", f"--benchmark_out={output_path}"]
    command = [sys.executable, "-m", "jaxbench", "run", bench(FAILING_BENCH), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as parent:
        # Rows are streamed, so the "after_crash" row is printed while the next case hangs.
        next(line for line in parent.stdout if line.startswith("after_crash"))
        # Before SIGKILL, wait for `output_path`. Until it exists, the row is only in the journal.
        while signal_number == signal.SIGKILL and not output_path.exists():
            assert parent.poll() is None
        workers = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(signal_number)
    assert parent.returncode in (128 + signal_number, -signal.SIGKILL)
    assert [row["name"] for row in parse_strict_rows(output_path.read_text())] == ["after_crash"]
    gate_result = run_jaxbench(
        "compare", output_path, output_path, "--fail-above=5", "--trust-ratio"
    )
    assert (gate_result.returncode, "truncated" in gate_result.stderr) == (1, True)
    assert workers
    assert_terminated(workers)


def test_outlier_is_measured_again(bench):
    bench_path = bench("""
        calls = iter(range(10**9))
        # The third call is the first timed call. It takes 1 s, which exceeds the minimum time, so
        # it would be the only timed call if the outlier were not detected.
        sleep_with_outlier = lambda: time.sleep(1 if next(calls) == 2 else 0.03)
        jb.register(lambda: jb.Case(sleep_with_outlier, jit=False), name="outlier")
    """)
    [row] = parse_strict_rows(run_jaxbench("run", bench_path, "--benchmark_format=json").stdout)
    assert 0.03e9 < row["real_time"] < 0.3e9


def test_backend_abort_exits_2(bench):
    env = os.environ | {"XLA_FLAGS": "--xla_no_such_flag"}
    result = run_jaxbench("run", bench(FAILING_BENCH), env=env)
    assert result.returncode == 2
    assert "JAX does not start" in result.stderr
