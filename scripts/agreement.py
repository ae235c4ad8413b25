"""Compare the times that `run`, `ab`, `tune`, `explain` and a hand-written loop give one case.

In each repetition, the five methods time the cases of cases/varied.py in random order. The script
prints each method's median over the repetitions, relative to the hand-written loop's, and then
the same for the minima, which vary less on a machine whose speed changes. The exit
status is 1 if the highest and the lowest median of a case differ by more than 15%. One repetition
takes about 90 s.
"""

import argparse
import random
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from statistics import median

from measuring import CASES_DIRECTORY, Report, run_timed_report

sys.path.append(str(CASES_DIRECTORY))
from varied import FACTORIES

MAX_SPREAD = 1.15
METHODS = ("hand", "run", "ab", "tune", "explain")


def measure_times(method: str, names: list[str]) -> dict[str, float]:
    """Return the nanoseconds per call of each case in `names`, according to `method`."""

    def run_command(*flags: str, suffix: str = "") -> Report:
        name_filter = f"--benchmark_filter=^({'|'.join(map(re.escape, names))})\\b{suffix}"
        command = ["-m", "jaxbench", method, "varied.py", name_filter, *flags]
        return run_timed_report(command, CASES_DIRECTORY)

    if method == "hand":
        return {
            name: run_timed_report(["varied.py", name], CASES_DIRECTORY)["ns"] for name in names
        }
    if method == "run":
        rows = run_command("--benchmark_format=json", suffix="/copy:0")["benchmarks"]
        return {row["jaxbench"]["family"]: row["real_time"] for row in rows}
    if method == "ab":
        sides = "--before=axis:copy=0", "--after=axis:copy=1"
        rows = run_command(*sides, "--tolerance=100", "--format=json")["rows"]
        return {row["name"]: row["before_ns"] for row in rows}
    if method == "tune":
        groups = run_command("--over=copy", "--format=json")["groups"]
        return {group["family"]: group["value"] for group in groups}
    cases = run_command("--format=json", suffix="/copy:0")["cases"]
    return {case["name"].partition("/")[0]: case["wall_ns"] for case in cases}


def print_table(
    times: dict[tuple[str, str], list[float]], summarize: Callable[[list[float]], float]
) -> float:
    """Print the result of `summarize` for each case and method, and return the largest spread."""
    print(
        f"{summarize.__name__:16}{'by hand':>12}",
        *(f"{name:>7}" for name in (*METHODS[1:], "spread")),
        "range by hand",
    )
    spreads = []
    for case_name in [name for name in FACTORIES if (name, "hand") in times]:
        hand_ns, *other_ns = values = [summarize(times[case_name, name]) for name in METHODS]
        spreads.append(max(values) / min(values))
        ratios = (f"{ratio:7.2f}" for ratio in (*(ns / hand_ns for ns in other_ns), spreads[-1]))
        hand_range = max(times[case_name, "hand"]) / min(times[case_name, "hand"])
        print(f"{case_name:16}{hand_ns / 1e3:9.1f} µs", *ratios, f"{hand_range:7.2f}")
    return max(spreads)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--only", action="append", choices=FACTORIES)
    options = parser.parse_args()
    case_names = options.only or list(FACTORIES)
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(options.repeats):
        for method_name in random.sample(METHODS, len(METHODS)):
            for case_name, time_ns in measure_times(method_name, case_names).items():
                times[case_name, method_name].append(time_ns)
    max_spread = print_table(times, median)
    print_table(times, min)
    sys.exit(max_spread > MAX_SPREAD)
