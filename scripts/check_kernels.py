"""Count the correct kernels that the checks reject, and the buggy kernels that they accept.

Each family in tests/ordinary_kernels has the implementations first, second and buggy. `run` checks
all three against the family's reference. `ab` then compares second, and buggy, with first, without
the reference. The script prints each unexpected outcome, and then the counts.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from measuring import ROOT, Report, run_timed_report

KERNEL_DIRECTORY = ROOT / "tests" / "ordinary_kernels"
UNCHECKED_PRELUDE = """
import jaxbench
jaxbench.Case = lambda *args, expect, Case=jaxbench.Case, **options: Case(*args, **options)
"""


def run_jaxbench(*arguments: Any) -> Report:
    return run_timed_report(["-m", "jaxbench", *map(str, arguments)], Path.cwd())


def collect_run_outcomes(bench_file: Path) -> list[tuple[str, bool, str, str]]:
    """Return the name, whether the kernel is buggy, the outcome and the message of each row."""
    outcomes = []
    report = run_jaxbench("run", bench_file, "--benchmark_dry_run", "--benchmark_format=json")
    for row in report["benchmarks"]:
        error, details = row.get("error_message"), row["jaxbench"]
        outcome = "rejected" if error else details["check"].replace("passed", "accepted")
        message = error or " ".join(details["notes"])
        outcomes.append((row["name"], "buggy" in row["name"], outcome, message))
    return outcomes


def collect_ab_outcomes(bench_file: Path) -> list[tuple[str, bool, str, str]]:
    """Like `collect_run_outcomes`, for comparisons without a reference."""
    outcomes = []
    with tempfile.TemporaryDirectory() as directory:
        unchecked_file = Path(directory, "bench.py")
        unchecked_file.write_text(UNCHECKED_PRELUDE + bench_file.read_text())
        for impl in ("second", "buggy"):
            sides = "--before=axis:impl=first", f"--after=axis:impl={impl}"
            report = run_jaxbench("ab", unchecked_file, *sides, "--tolerance=1e5", "--format=json")
            for row in (row for row in report["rows"] if "pass:backward" not in row["name"]):
                outcome = "unchecked" if row.get("unverified") else "accepted"
                if row["verdict"] in ("differs", "wrong", "failed"):
                    outcome = "rejected"
                outcomes.append(
                    (f"{row['name']}/{impl}", impl == "buggy", outcome, row.get("note"))
                )
    return outcomes


if __name__ == "__main__":
    collectors = {"run": collect_run_outcomes, "ab": collect_ab_outcomes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files", nargs="*", type=Path, default=sorted(KERNEL_DIRECTORY.glob("*.py"))
    )
    parser.add_argument("--only", choices=collectors)
    options = parser.parse_args()
    counts: Counter[tuple[str, str, str]] = Counter()
    for command in [options.only] if options.only else collectors:
        for file in options.files:
            for name, is_buggy, outcome, message in collectors[command](file):
                counts[command, "buggy" if is_buggy else "correct", outcome] += 1
                if outcome != ("rejected" if is_buggy else "accepted"):
                    print(f"{command} {name}: {outcome}. {message or ''}", flush=True)
    for key, count in sorted(counts.items()):
        print(*key, count, sep="\t")
