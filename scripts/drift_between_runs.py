"""Measure the drift between runs of identical code, and the false alarms it causes in `compare`.

    python scripts/drift_between_runs.py

`compare` widens each confidence interval by DRIFT_ALLOWANCE (in jaxbench/stats/unpaired.py) to
allow for a change in the machine's speed. The required allowance of a pair of runs is the smallest
value at which every interval contains a ratio of 1. DRIFT_ALLOWANCE should be at least the
95th percentile of the required allowances.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from itertools import combinations, pairwise
from pathlib import Path

from scipy.stats import mannwhitneyu

from jaxbench.analysis.cases import group_rows_by_case
from jaxbench.analysis.compare_runs import compare_runs
from jaxbench.analysis.comparison import Comparison
from jaxbench.formats.read import read_run
from jaxbench.results.rows import Run
from jaxbench.stats.unpaired import DRIFT_ALLOWANCE

CASES_DIRECTORY = Path(__file__).parent / "cases"
PLAIN_COMMAND = [str(CASES_DIRECTORY / "mixed_plain.py")]
JAXBENCH_COMMAND = ["-m", "jaxbench", "run", str(CASES_DIRECTORY / "mixed.py")]


class CachingRunner:
    """Runs benchmark commands, and caches their results in a directory."""

    def __init__(self, directory: Path, flags: list[str]) -> None:
        self._directory, self._flags = directory, flags

    def load_or_run(
        self, run_name: str, command: list[str], repetition_count: int, slowed_names: list[str]
    ) -> Run:
        """Return the cached run `run_name`, running `command` first if it is not cached.

        The cases in `slowed_names` do three times their normal work.
        """
        path = self._directory / f"{run_name}.json"
        if not path.exists():
            start, partial_path = time.monotonic(), path.with_suffix(".part")
            flags = [
                f"--benchmark_repetitions={repetition_count}",
                f"--benchmark_out={partial_path}",
            ]
            result = subprocess.run(
                [sys.executable, *command, *flags, *self._flags],
                env=os.environ | {"JAXBENCH_PLANT": json.dumps(dict.fromkeys(slowed_names, 3))},
                capture_output=True,
                text=True,
            )
            if result.returncode:
                sys.exit(result.stderr)
            partial_path.rename(path)
            print(f"{run_name}: {time.monotonic() - start:.0f} s", file=sys.stderr)
        return read_run(str(path))


def count_alarms(comparison: Comparison) -> int:
    """Return the number of rows whose verdict is `faster` or `slower`."""
    return comparison.verdict_counts.get("faster", 0) + comparison.verdict_counts.get("slower", 0)


def compute_required_allowance(comparison: Comparison) -> float:
    """Return the smallest drift allowance at which every interval in `comparison` contains 1."""
    bounds = [
        (row.ratio_low, row.ratio_high)
        for row in comparison.rows
        if row.ratio_low and row.ratio_high
    ]
    return max(0, max(max(low, 1 / high) for low, high in bounds) * (1 + DRIFT_ALLOWANCE) - 1)


def check_plain_pair(runner: CachingRunner) -> bool:
    """Return whether two plain google_benchmark runs compare without a false alarm."""
    pair = [runner.load_or_run(f"plain{index}", PLAIN_COMMAND, 9, []) for index in range(2)]
    times = [
        [[row.real_ns for row in case.rows] for case in group_rows_by_case(run).values()]
        for run in pair
    ]
    significant_count = sum(
        mannwhitneyu(before_times, after_times).pvalue < 0.05
        for before_times, after_times in zip(*times, strict=True)
    )
    alarm_count = count_alarms(compare_runs(pair[0], pair[1]))
    print(
        f"Two plain runs: {alarm_count} of {len(times[0])} rows faster or slower "
        f"(a U test at 0.05 finds {significant_count})"
    )
    return alarm_count == 0


def check_identical_runs(runs: list[Run]) -> bool:
    """Return whether at most 10% of the consecutive pairs of `runs` have a false alarm."""
    alarm_rates = []
    for title, pairs in (("Consecutive", pairwise(runs)), ("All", combinations(runs, 2))):
        comparisons = [compare_runs(before, after) for before, after in pairs]
        alarm_count = sum(count_alarms(comparison) > 0 for comparison in comparisons)
        allowances = sorted(map(compute_required_allowance, comparisons))
        print(
            f"{title} pairs of jaxbench runs: an alarm in {alarm_count} of {len(allowances)} "
            f"at an allowance of {DRIFT_ALLOWANCE:.0%}, "
            f"and in {sum(allowance > 0 for allowance in allowances)} with no allowance. "
            f"95% of the pairs need at most "
            f"{allowances[math.ceil(0.95 * len(allowances)) - 1]:.1%}, "
            f"and the maximum is {allowances[-1]:.1%}"
        )
        alarm_rates.append(alarm_count / len(allowances))
    return alarm_rates[0] <= 2 / 20


def check_injected_slowdown(runner: CachingRunner, before: Run, repetition_count: int) -> bool:
    """Return whether `compare` detects every 3x slowdown, injected into every third case."""
    slowed_names = list(group_rows_by_case(before))[::3]
    comparison = compare_runs(
        before, runner.load_or_run("injected", JAXBENCH_COMMAND, repetition_count, slowed_names)
    )
    rows = [row for row in comparison.rows if row.name in slowed_names]
    detected_count = sum(row.verdict == "slower" for row in rows)
    print(f"Injected 3x slowdowns: {detected_count} of {len(rows)} are slower")
    for row in rows:
        interval = f"{row.ratio_low:.2f} to {row.ratio_high:.2f}"
        print(f"  {row.name:16}{row.ratio:6.2f}  ({interval})  {row.verdict}")
    return detected_count == len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=21)
    parser.add_argument("--repetitions", type=int, default=5, help="processes in each run")
    parser.add_argument("--min-time", default="0.02s", help="for each case in each process")
    parser.add_argument("--filter", default=".", help="a regex for the cases")
    parser.add_argument(
        "--keep", type=Path, help="a directory to save the runs in, or to resume from"
    )
    options = parser.parse_args()
    if min(options.runs, options.repetitions) < 2:
        parser.error(
            "--runs and --repetitions must be 2 or more; "
            f"got --runs={options.runs}, --repetitions={options.repetitions}"
        )
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = options.keep or Path(temp_directory)
        directory.mkdir(parents=True, exist_ok=True)
        flags = [f"--benchmark_min_time={options.min_time}", f"--benchmark_filter={options.filter}"]
        runner = CachingRunner(directory, flags)
        check_results = [check_plain_pair(runner)]
        runs = [
            runner.load_or_run(f"run{run_index}", JAXBENCH_COMMAND, options.repetitions, [])
            for run_index in range(options.runs)
        ]
        check_results += [
            check_identical_runs(runs),
            check_injected_slowdown(runner, runs[-1], options.repetitions),
        ]
    sys.exit(not all(check_results))


if __name__ == "__main__":
    main()
