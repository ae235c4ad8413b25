"""Compare the accuracy of `jaxbench ab` with that of a pair of pytest-benchmark runs.

Both sides run identical code, so the error of a ratio is max(ratio, 1 / ratio) - 1. The tools run
alternately, with the same suite of 12 kernels and the same wall time. Every second comparison runs
under background load. Run this script on an otherwise idle machine. It takes about six minutes.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from calibrate_ab import KERNEL_NAMES
from measuring import (
    ALARM_VERDICTS,
    count_verdicts,
    create_repository,
    run_background_load,
    run_timed_report,
)

SELECTION_ARGS = ["mixed_tests.py", "-k", " or ".join(KERNEL_NAMES)]
STATISTICS = ("min", "median", "mean")


def run_pytest_benchmark(directory: Path, max_time: float) -> list[dict[str, float]]:
    """Run the suite with pytest-benchmark, and return the statistics of each test."""
    flags = ["-q", f"--benchmark-max-time={max_time}", "--benchmark-json=saved.json"]
    command = [sys.executable, "-m", "pytest", *SELECTION_ARGS, *flags, "--benchmark-disable-gc"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return [
        row["stats"] for row in json.loads((directory / "saved.json").read_text())["benchmarks"]
    ]


def calibrate_max_time(directory: Path, target_seconds: float) -> float:
    """Return the --benchmark-max-time at which one run takes about `target_seconds`."""

    def time_run(max_time: float) -> float:
        start = time.monotonic()
        run_pytest_benchmark(directory, max_time)
        return time.monotonic() - start

    _ = time_run(0.001)  # Discard the first run as a warm-up.
    overhead_seconds = time_run(0.001)
    initial_max_time = target_seconds / len(KERNEL_NAMES)
    return (
        initial_max_time
        * (target_seconds - overhead_seconds)
        / (time_run(initial_max_time) - overhead_seconds)
    )


def compare_tools(budget_seconds: float, comparison_count: int) -> None:
    """Run `comparison_count` comparisons with each tool, and print the errors of their ratios."""
    errors_by_load: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    seconds_by_tool, alarm_count = defaultdict(list), 0
    with create_repository({}, {}) as directory:
        max_time = calibrate_max_time(directory, budget_seconds / 2)
        # The tolerance is so small that no row converges before the budget is exhausted.
        ab_args = [
            "ab",
            SELECTION_ARGS[0],
            "--before=git:HEAD",
            f"--budget={budget_seconds}",
            "--tolerance=0.001",
        ]
        ab_args = ["-m", "jaxbench", *ab_args, "--format=json", "--", *SELECTION_ARGS[1:]]
        for comparison_index in range(comparison_count):
            with run_background_load() if comparison_index % 2 else nullcontext():
                report, start = run_timed_report(ab_args, directory), time.monotonic()
                before, after = (run_pytest_benchmark(directory, max_time) for _ in range(2))
            seconds_by_tool["jaxbench"].append(report["wall"])
            seconds_by_tool["pytest-benchmark"].append(time.monotonic() - start)
            alarm_count += bool(count_verdicts(report["rows"], *ALARM_VERDICTS))
            ratios_by_method = {"jaxbench": [row["ratio"] for row in report["rows"]]}
            for method in STATISTICS:
                ratios_by_method[method] = [
                    after_stats[method] / before_stats[method]
                    for before_stats, after_stats in zip(before, after, strict=True)
                ]
            for machine_load in ("all", "busy" if comparison_index % 2 else "idle"):
                for method, method_ratios in ratios_by_method.items():
                    errors_by_load[machine_load][method] += (
                        math.expm1(abs(math.log(ratio))) for ratio in method_ratios
                    )
    print(
        ", ".join(
            f"{tool} took {np.median(durations):.1f} s"
            for tool, durations in seconds_by_tool.items()
        )
    )
    print(f"{alarm_count} of {comparison_count} of jaxbench's comparisons have a false alarm")
    for machine_load, errors_by_method in errors_by_load.items():
        p90_errors = {
            method: np.quantile(method_errors, 0.9)
            for method, method_errors in errors_by_method.items()
        }
        improvement = min(p90_errors[method] for method in STATISTICS) / p90_errors["jaxbench"]
        summary = ", ".join(f"{method} {error:.1%}" for method, error in p90_errors.items())
        print(
            f"{machine_load}, 90th percentile: {summary}; "
            f"jaxbench's error is {improvement:.1f}x less than pytest-benchmark's lowest"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=20)
    parser.add_argument("--comparisons", type=int, default=8)
    options = parser.parse_args()
    compare_tools(options.budget, options.comparisons)
