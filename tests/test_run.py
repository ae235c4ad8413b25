"""Tests of the flags and output formats of `jaxbench run`."""

import csv
import json
import os
import pty
import re
import statistics
import subprocess
import sys

import google_benchmark
import jax
import pytest
from conftest import run_jaxbench, write_bench

pytestmark = pytest.mark.all_cores

BENCH_SOURCE = """
@jb.register
@jb.args_product(n=[4, 8])
def add(n):
    counters = {"pid": os.getpid(), "cores": len(os.sched_getaffinity(0)), "argv": len(sys.argv)}
    return jb.Case(jnp.add, np.ones(n, np.float32), 1.0, items=n, counters=counters)


jb.register(lambda: jb.Case(abs, 1, jit=False), name="=SUM(1,2)")

if __name__ == "__main__":
    jb.main()
"""
PLAIN_SOURCE = """
import google_benchmark as gb

X = np.ones(100, np.float32)


@gb.register
@gb.option.range(8, 512)
@gb.option.arg_name("n")
@gb.option.complexity(gb.oN)
@gb.option.use_manual_time()
@gb.option.iterations(3)
def linear(state):
    while state:
        state.set_iteration_time(state.range(0) * 1e-6)
    state.complexity_n = state.range(0)


@gb.register(name="named")
@gb.option.unit(gb.kMillisecond)
@gb.option.repetitions(2)
@gb.option.measure_process_cpu_time()
def paused(state):
    while state:
        state.pause_timing()
        time.sleep(0.001)
        state.resume_timing()
        time.sleep(0.001)
    state.items_processed = 7 * state.iterations
    state.counters["per_iteration"] = gb.Counter(2 * state.iterations, gb.Counter.kAvgIterations)
    state.counters["threads"] = 5
    state.set_label(state.name + os.environ["FROM_MAIN"])


@gb.register
@gb.option.iterations(3)
def input_pool(state):
    inputs = [1, 2, 3]
    while state:
        inputs.pop()


def register_loop(name, call):
    def benchmark(state):
        while state:
            call().block_until_ready()

    gb.register(benchmark, name=name)


DEVICE_X, jit_sine = jnp.asarray(X), jax.jit(jnp.sin)
register_loop("clean", lambda: jit_sine(DEVICE_X) * 2.5)
register_loop("transfers", lambda: jit_sine(X))
register_loop("compiles", lambda: jax.jit(lambda x: x + 1)(DEVICE_X))
register_loop("constants", jax.jit(lambda: DEVICE_X * DEVICE_X))
gb.register(lambda state: state.skip_with_error("custom reason"), name="reported_error")
gb.register(lambda state: None, name="no_loop")

if __name__ == "__main__":
    os.environ["FROM_MAIN"] = "!"
    gb.main()
"""
MIN_TIME_FLAG = "--benchmark_min_time=0.01s"


@pytest.fixture(scope="module")
def bench_file(tmp_path_factory):
    return write_bench(tmp_path_factory.mktemp("run") / "bench.py", BENCH_SOURCE)


@pytest.fixture(scope="module")
def repeated_run(bench_file):
    """Run with three repetitions, and return the `CompletedProcess` and the saved JSON text."""
    output_path = bench_file.with_name("out.json")
    flags = [
        *("--benchmark_repetitions=3", "--benchmark_enable_random_interleaving", MIN_TIME_FLAG),
        *("--benchmark_display_aggregates_only=true", "--benchmark_time_unit=us"),
        *(
            "--benchmark_context=author=me",
            f"--benchmark_out={output_path}",
            "--cores",
            "1",
            "--",
            "a",
            "--b",
        ),
    ]
    env = os.environ | {"MY_SECRET": "hunter2", "XLA_FLAGS": "--xla_cpu_enable_fast_math=false"}
    result = subprocess.run(
        [sys.executable, bench_file, *flags], capture_output=True, text=True, env=env
    )
    assert result.returncode == 0, result.stderr
    return result, output_path.read_text()


def test_repetitions_run_in_separate_processes_and_are_aggregated(repeated_run):
    rows = [
        row for row in json.loads(repeated_run[1])["benchmarks"] if row["run_name"] == "add/n:4"
    ]
    repetitions, aggregates = rows[:3], {row["aggregate_name"]: row for row in rows[3:]}
    assert len({row["pid"] for row in repetitions}) == 3
    assert len({row["jaxbench"]["process"] for row in repetitions}) == 3
    assert [row["repetition_index"] for row in repetitions] == [0, 1, 2]
    times = [row["real_time"] for row in repetitions]
    mean, stddev = statistics.fmean(times), statistics.stdev(times)
    expected_times = {
        "mean": mean,
        "median": sorted(times)[1],
        "stddev": stddev,
        "cv": stddev / mean,
    }
    assert {name: row["real_time"] for name, row in aggregates.items()} == pytest.approx(
        expected_times
    )
    assert {(row["cores"], row["argv"], row["time_unit"]) for row in repetitions} == {(1, 3, "us")}


def test_console_table_matches_google_benchmark_layout(repeated_run):
    separator, header, _, *lines = repeated_run[0].stdout.splitlines()
    assert set(separator) == {"-"}
    assert header.split()[:4] == ["Benchmark", "Time", "CPU", "Iterations"]
    assert {line.split()[0].rpartition("_")[2] for line in lines} == {
        "mean",
        "median",
        "stddev",
        "cv",
    }
    assert len(lines) == 12


def test_context_records_performance_settings_and_omits_secrets(repeated_run):
    context = json.loads(repeated_run[1])["context"]
    jaxbench_context = context["jaxbench"]
    assert (
        context["author"],
        jaxbench_context["format_version"],
        jaxbench_context["threads"]["cores"],
    ) == ("me", 1, 1)
    assert jaxbench_context["versions"]["jax"] == jax.__version__
    assert jaxbench_context["device"]["platform"] == jax.default_backend()
    assert jaxbench_context["settings"]["XLA_FLAGS"] == "--xla_cpu_enable_fast_math=false"
    assert "hunter2" not in repeated_run[1]


def test_csv_is_printed_and_console_table_is_saved(bench_file, tmp_path):
    output_path = tmp_path / "table.txt"
    flags = [
        "--benchmark_format=csv",
        f"--benchmark_out={output_path}",
        "--benchmark_out_format=console",
    ]
    env = os.environ | {"BENCHMARK_MIN_TIME": "7x"}
    result = run_jaxbench("run", bench_file, *flags, "--benchmark_counters_tabular", env=env)
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert [(row["name"], row["iterations"]) for row in rows] == [
        *[("add/n:4", "7"), ("add/n:8", "7"), ("'=SUM(1,2)", "7")]
    ]
    assert float(rows[1]["items_per_second"]) == pytest.approx(8e9 / float(rows[1]["real_time"]))
    assert "Iterations       argv compile_time" in output_path.read_text()


def test_help_lists_every_google_benchmark_flag():
    code = "import google_benchmark; google_benchmark.main(['x', '--help'])"
    library_help = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout
    flags = re.findall(r"\[(--\w+)=", library_help)
    jaxbench_help = run_jaxbench("run", "--help").stdout
    assert len(flags) > 15, google_benchmark.__version__
    assert [flag for flag in flags if flag not in jaxbench_help] == []


def test_progress_bar_is_written_to_terminal(bench_file):
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, bench_file, "--benchmark_dry_run"]
    env = os.environ | {"TERM": "xterm"}
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=slave_fd, env=env, text=True)
    assert " left 1/3 add/n:4" in os.read(master_fd, 1 << 16).decode()
    assert "left" not in result.stdout


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_device_gpu_exits_with_2_without_gpu(bench_file):
    result = run_jaxbench("run", bench_file, "--device", "gpu")
    assert (result.returncode, result.stdout) == (2, "")
    assert "needs a GPU" in result.stderr


@pytest.fixture(scope="module")
def plain_file(bench_file):
    """Return the path of a bench file that uses only google_benchmark's API."""
    return write_bench(bench_file.with_name("plain.py"), PLAIN_SOURCE)


@pytest.fixture(scope="module")
def plain_rows(plain_file):
    result = run_jaxbench("run", plain_file, "--benchmark_format=json", MIN_TIME_FLAG)
    assert result.returncode == 1
    return json.loads(result.stdout)["benchmarks"]


def test_plain_file_names_match_google_benchmark(plain_file, plain_rows):
    command = [sys.executable, plain_file, "--benchmark_format=json", MIN_TIME_FLAG]
    library_rows = json.loads(subprocess.run(command, capture_output=True).stdout)["benchmarks"]
    assert [row["name"] for row in plain_rows] == [row["name"] for row in library_rows]


def test_plain_file_keeps_options_and_counters(plain_rows):
    rows = {row["name"]: row for row in plain_rows}
    assert rows["linear/n:64/iterations:3/manual_time"]["real_time"] == pytest.approx(64_000)
    assert rows["linear/iterations:3/manual_time_BigO"]["real_coefficient"] == pytest.approx(1000)
    named_row = rows["named/repeats:2/process_time"]
    assert (named_row["time_unit"], named_row["label"], named_row["per_iteration"]) == (
        "ms",
        "named!",
        2,
    )
    assert named_row["items_per_second"] == pytest.approx(7000 / named_row["real_time"])
    assert named_row["counter_threads"] == 5
    assert rows["input_pool/iterations:3"]["iterations"] == 3
    assert rows["reported_error"]["error_message"] == "custom reason"
    assert "while state" in rows["no_loop"]["error_message"]


@pytest.mark.parametrize("name", ["clean", "transfers", "compiles", "constants"])
def test_guard_violation_in_plain_benchmark_adds_note(plain_rows, name):
    [row] = [row for row in plain_rows if row["name"] == name]
    tags = [note.partition(":")[0] for note in row["jaxbench"]["notes"]]
    # Other processes can delay enough calls of a few microseconds to cause these two notes.
    assert set(tags) - {"disturbed", "uneven"} == {name} - {"clean"}
    assert row["real_time"] > 0


def test_axis_flag_overrides_named_axis_of_plain_file(plain_file):
    flags = ["--axis", "n=3,5", "--benchmark_filter=linear", "--benchmark_list_tests"]
    names = run_jaxbench("run", plain_file, *flags).stdout.split()
    assert names == [f"linear/n:{n}/iterations:3/manual_time" for n in (3, 5)]


def test_memory_does_not_grow_with_case_count(bench):
    bench_file = bench("""
        import psutil

        @jb.register
        @jb.args_product(i=range(200))
        def grid(i):
            x, rss = np.ones((1000, 1000 + i), np.float32), psutil.Process().memory_info().rss
            return jb.Case(jnp.tanh, x, expect=lambda: np.tanh(x), counters={"mib": rss / 2**20})
    """)
    result = run_jaxbench("run", bench_file, "--benchmark_dry_run", "--benchmark_format=json")
    rss_mib = [row["mib"] for row in json.loads(result.stdout)["benchmarks"]]
    assert max(rss_mib) < rss_mib[0] + 200
