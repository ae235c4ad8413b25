"""Measure the cost of the checks and guards, by comparison with version 0.2.0, which had fewer.

  svd     the 64-case SVD grid under `run`
  suites  each bundled suite under `run`, once
  memory  `ab` on an output of 500 MB, with and without checks (this checkout only)

The two versions run alternately. Run this script on an otherwise idle machine.
"""

import argparse
import subprocess
import sys
from contextlib import suppress
from statistics import median

import psutil
from measuring import (
    CASES_DIRECTORY,
    ROOT,
    JaxbenchVersion,
    order_versions,
    prepare_versions,
    run_timed_report,
)

BASELINE_COMMIT = "c3ec1de"  # Version 0.2.0.


def compare_versions(
    title: str, jaxbench_versions: list[JaxbenchVersion], repetitions: range, *args: str
) -> None:
    """Time `jaxbench run` with `args` under both versions, and print the median ratio.

    Each version runs once for each index in `repetitions`. Version 0.2.0 runs first at odd indices.
    """
    seconds_by_version: dict[JaxbenchVersion, list[float]] = {
        version: [] for version in jaxbench_versions
    }
    for version in (
        version
        for repetition in repetitions
        for version in order_versions(jaxbench_versions, repetition)
    ):
        command = ["-m", "jaxbench", "run", *args, "--benchmark_format=json"]
        report = run_timed_report(command, version.directory)
        if failed_names := [row["name"] for row in report["benchmarks"] if "error_message" in row]:
            sys.exit(f"these cases failed under {version.name}: {failed_names}")
        seconds_by_version[version].append(report["wall"])
    new_times, old_times = seconds_by_version.values()
    ratio = median(
        new_seconds / old_seconds
        for new_seconds, old_seconds in zip(new_times, old_times, strict=True)
    )
    print(
        f"{title}: {median(new_times):.1f} s against {median(old_times):.1f} s, {ratio:.3f}",
        flush=True,
    )


def measure_svd_grid(jaxbench_versions: list[JaxbenchVersion], repeat_count: int) -> None:
    """Compare the wall time of both versions on the SVD grid."""
    compare_versions(
        "SVD grid", jaxbench_versions, range(repeat_count), "linalg", "--benchmark_filter=^svd/"
    )


def measure_suites(jaxbench_versions: list[JaxbenchVersion], repeat_count: int) -> None:
    """Compare the wall time of both versions on each bundled suite."""
    for repetition, suite in enumerate(("linalg", "sparse", "reduce", "create")):
        compare_versions(suite, jaxbench_versions, range(repetition, repetition + 1), suite)


def measure_memory(jaxbench_versions: list[JaxbenchVersion], repeat_count: int) -> None:
    """Print the peak total memory of the workers of `ab`, with and without checks."""
    for flags in ([], ["--no-check"]):
        command = [
            sys.executable,
            "-m",
            "jaxbench",
            "ab",
            str(CASES_DIRECTORY / "large.py"),
            *flags,
        ]
        peak_bytes = 0
        with psutil.Popen(
            [*command, "--tolerance=50"], cwd=ROOT, stdout=subprocess.DEVNULL
        ) as process:
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak_bytes = max(
                        peak_bytes,
                        sum(child.memory_info().rss for child in process.children(recursive=True)),
                    )
                    process.wait(0.005)
        print(f"{' '.join(flags) or 'with checks'}: peak worker memory {peak_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    parts = {"svd": measure_svd_grid, "suites": measure_suites, "memory": measure_memory}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--repeats", type=int, default=6)
    options = parser.parse_args()
    with prepare_versions(with_release=True, release_commit=BASELINE_COMMIT) as jaxbench_versions:
        for part in options.only or parts:
            parts[part](jaxbench_versions, options.repeats)
