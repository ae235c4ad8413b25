"""Compare `jaxbench run` with plain google_benchmark and a hand-written loop.

The script also times the bundled suites, and measures how time and memory grow with the case count.
On the SVD grid, both tools get the same minimum time per case, 0.07 s. Run this script on an
otherwise idle machine. All parts together take about 15 minutes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from measuring import CASES_DIRECTORY, prepare_versions

MIN_TIME_FLAG = "--benchmark_min_time=0.07s"
RELEASE_COMMIT = "9929918"  # Version 0.4.0.
RUN_ARGS = ["-m", "jaxbench", "run"]
GRID_BENCH = """
import jax.numpy as jnp, numpy as np, jaxbench as jb
@jb.register
@jb.args_product(i=range({cases}))
def grid(i):
    x = np.ones((1000, 1000 + i), np.float32)
    return jb.Case(jnp.tanh, x, expect=lambda: np.tanh(x))
"""


@dataclass(frozen=True)
class BenchmarkProcessResult:
    """The wall time, peak memory and JSON output of a benchmark command."""

    seconds: float
    peak_mib: float  # The peak resident memory of the largest process.
    json_text: str

    @property
    def real_times(self) -> dict[str, float]:
        """The real time of each row that was timed, by row name."""
        rows = json.loads(self.json_text)["benchmarks"]
        return {row["name"]: row["real_time"] for row in rows if row["iterations"]}


def run_python(*args: str | Path, cwd: Path | None = None) -> BenchmarkProcessResult:
    """Run Python with `args` and JSON output, and return the result. Exit if the command fails."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, args), "--benchmark_format=json"]
    env = os.environ | ({"PYTHONPATH": str(cwd)} if cwd else {})
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=cwd, env=env) as process:
        assert process.stdout
        json_text = process.stdout.read()
        _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit(f"command failed with wait status {wait_status}: {' '.join(command)}")
    return BenchmarkProcessResult(time.perf_counter() - start, usage.ru_maxrss / 1024, json_text)


def measure_svd_grid(repeat_count: int) -> None:
    """Compare the wall time and run-to-run deviation on the SVD grid, also with a release."""
    runs: dict[str, list[BenchmarkProcessResult]] = defaultdict(list)
    with prepare_versions(with_release=True, release_commit=RELEASE_COMMIT) as versions:
        for _ in range(repeat_count):
            runs["google_benchmark"].append(
                run_python(CASES_DIRECTORY / "svd_plain.py", MIN_TIME_FLAG)
            )
            for version in versions:
                args = "bench_linalg.py", "--benchmark_filter=^svd/", MIN_TIME_FLAG
                runs[version.name].append(run_python(*args, cwd=version.directory))
    median_seconds = {
        tool: statistics.median(run.seconds for run in tool_runs)
        for tool, tool_runs in runs.items()
    }
    for tool, tool_runs in runs.items():
        stddev_percent = 100 * np.log([list(run.real_times.values()) for run in tool_runs]).std(
            axis=0, ddof=1
        )
        print(
            f"SVD grid, {tool}: {median_seconds[tool]:.1f} s; "
            f"a row's deviation over {repeat_count} runs: "
            f"median {np.median(stddev_percent):.1f}%, "
            f"90th percentile {np.quantile(stddev_percent, 0.9):.1f}%"
        )


def measure_overhead(repeat_count: int) -> None:
    """Compare the time of a trivial call under jaxbench and in a hand-written loop."""
    times = list(run_python(*RUN_ARGS, CASES_DIRECTORY / "trivial.py").real_times.values())
    jaxbench_times, manual_times = times[::2], times[1::2]
    ratio = statistics.median(
        jaxbench_ns / manual_ns
        for jaxbench_ns, manual_ns in zip(jaxbench_times, manual_times, strict=True)
    )
    print(
        f"trivial call: {statistics.median(jaxbench_times):.0f} ns, in a hand-written loop "
        f"{statistics.median(manual_times):.0f} ns; median ratio {ratio:.3f}"
    )


def measure_suites(repeat_count: int) -> None:
    """Print the wall time and peak memory of each bundled suite."""
    for suite in ("linalg", "sparse", "reduce", "create"):
        run = run_python(*RUN_ARGS, suite)
        print(
            f"{suite}: {len(run.real_times)} cases in {run.seconds:.0f} s, {run.peak_mib:.0f} MiB"
        )


def measure_scaling(repeat_count: int) -> None:
    """Print how peak memory, listing time and filtering time grow with the number of cases."""
    with tempfile.TemporaryDirectory() as directory:

        def run_grid(case_count: int, *flags: str) -> BenchmarkProcessResult:
            bench_path = Path(directory) / "grid.py"
            bench_path.write_text(GRID_BENCH.format(cases=case_count))
            return run_python(*RUN_ARGS, bench_path, *flags)

        for case_count in (20, 400):
            print(
                f"memory, {case_count} cases: "
                f"{run_grid(case_count, '--benchmark_dry_run').peak_mib:.0f} MiB"
            )
        for operation, flag in (("listing", "list_tests"), ("filtering", "filter=i:0$")):
            small_grid_seconds, large_grid_seconds = (
                min(
                    run_grid(case_count, f"--benchmark_{flag}").seconds for _ in range(repeat_count)
                )
                for case_count in (1, 10_000)
            )
            print(
                f"{operation}: {small_grid_seconds:.2f} s for 1 case, "
                f"{large_grid_seconds:.2f} s for 10,000"
            )


if __name__ == "__main__":
    parts = {
        "svd": measure_svd_grid,
        "overhead": measure_overhead,
        "suites": measure_suites,
        "scaling": measure_scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--repeats", type=int, default=4)
    options = parser.parse_args()
    for part in options.only or parts:
        parts[part](options.repeats)
