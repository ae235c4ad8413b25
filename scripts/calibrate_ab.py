"""Measure the error rate of `jaxbench ab` on 12 of the kernels in cases/kernels.py.

  alarms    count false alarms (`faster` or `slower`) on equally fast code (at most 14 minutes)
  baseline  count the false alarms of plain google_benchmark on identical code, in the same budget
  gains     check that `ab` still detects two real speedups that noise reduction could mask

--way selects the process mode: the two sides share a process, or run in separate processes.

Every second comparison runs under background load. In half of the jaxbench comparisons, the two
programs differ by a constant but do the same work. The baseline uses real time, repetitions, random
interleaving and U tests. Run this script on an otherwise idle machine.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from measuring import (
    ALARM_VERDICTS,
    CASES_DIRECTORY,
    JaxbenchVersion,
    Report,
    count_verdicts,
    create_repository,
    prepare_versions,
    run_background_load,
    run_timed_report,
)
from scipy.stats import mannwhitneyu

KERNEL_NAMES = [
    *("add_64", "solve_12", "tanh_32k", "softmax_128", "fft_8k", "scan_1k"),
    *("qr_64", "dot_192", "gelu_512k", "attention_384", "sort_16k", "dot_768"),
]
FILTER_FLAG = f"--benchmark_filter=^({'|'.join(KERNEL_NAMES)})"
# Two edits to kernels.py that produce different programs with equal work and equal outputs.
LOW_LIMIT_EDIT, HIGH_LIMIT_EDIT = ({"kernels.py": f"LIMIT = {limit}"} for limit in (1000.0, 2000.0))
BUDGET_SECONDS = {"shared": 15.0, "separate": 25.0}
# Sides with different environment variables cannot share a process.
SIDE_FLAGS = {"shared": [], "separate": ["--before=env:SIDE=a", "--after=env:SIDE=b"]}
ALPHA = 0.05
# Nine repetitions per side can reach p = 0.0004, well below the threshold of 0.004 that Holm's
# correction sets for 12 rows.
REPETITION_COUNT = 9


@dataclass(frozen=True)
class Calibration:
    """Runs the measurements with `version`, and caches their reports in `directory`."""

    version: JaxbenchVersion
    directory: Path

    def _load_or_measure(
        self, report_name: str, run_measurement: Callable[[], Report], machine_load: str = "idle"
    ) -> Report:
        """Return the cached report `report_name`, calling `run_measurement` first if it is missing.

        The measurement runs under background load if `machine_load` is "busy".
        """
        path = self.directory / f"{report_name}.json"
        if not path.exists():
            with run_background_load() if machine_load == "busy" else nullcontext():
                path.write_text(json.dumps(run_measurement()))
        return json.loads(path.read_text())

    def measure_false_alarms(
        self, process_mode: str, budget_seconds: float, comparison_count: int
    ) -> bool:
        """Print the false alarm rate, and return whether enough rows ran in `process_mode`.

        At least 90% must do so. The threshold is below 100% because `ab` uses separate processes
        for a row if sharing a process might be unsafe.
        """
        args = [
            "mixed.py",
            FILTER_FLAG,
            "--before=git:HEAD",
            *SIDE_FLAGS[process_mode],
            f"--budget={budget_seconds}",
        ]
        reports_by_condition: dict[str, list[Report]] = defaultdict(list)
        for comparison_index in range(comparison_count):
            machine_load = _get_machine_load(comparison_index)
            programs_differ = comparison_index % 4 < 2
            with create_repository(
                LOW_LIMIT_EDIT, HIGH_LIMIT_EDIT if programs_differ else {}
            ) as directory:
                run_ab = partial(self.version.run_ab, directory, *args)
                report = self._load_or_measure(
                    f"{process_mode}-{budget_seconds:g}-{comparison_index}", run_ab, machine_load
                )
            reports_by_condition[
                f"{machine_load}, {'different' if programs_differ else 'identical'} programs"
            ].append(report)
            for row in report["rows"]:
                if row["verdict"] in ALARM_VERDICTS:
                    print(
                        f"alarm in {process_mode} comparison {comparison_index}: {row}", flush=True
                    )
        print(f"ab, {process_mode}, at most {budget_seconds:g} s:")
        all_reports = [report for group in reports_by_condition.values() for report in group]
        for title, reports in (reports_by_condition | {"all": all_reports}).items():
            print(f"  {title}: {_describe_ab(reports)}")
        is_shared_by_row = [
            row.get("shared_process") for report in all_reports for row in report["rows"]
        ]
        intended_count = is_shared_by_row.count(process_mode == "shared")
        print(
            f"  {intended_count} of {len(is_shared_by_row)} rows ran in the intended mode",
            flush=True,
        )
        return intended_count >= 0.9 * len(is_shared_by_row)

    def measure_baseline(self, budget_seconds: float, comparison_count: int) -> None:
        """Print the false alarm rate of plain google_benchmark, at `budget_seconds` per pair."""
        # Each side gets half of `budget_seconds`, minus 2 s of startup.
        # A repetition takes about 1.5 * `min_time_seconds`.
        min_time_seconds = max(budget_seconds / 2 - 2, 0.1) / (
            len(KERNEL_NAMES) * REPETITION_COUNT * 1.5
        )
        args = [
            *("mixed_plain.py", FILTER_FLAG, "--benchmark_format=json"),
            *(
                f"--benchmark_repetitions={REPETITION_COUNT}",
                f"--benchmark_min_time={min_time_seconds:.4f}s",
            ),
            "--benchmark_enable_random_interleaving=true",
        ]
        pairs_by_load: dict[str, list[list[Report]]] = defaultdict(list)
        with create_repository(LOW_LIMIT_EDIT, {}) as directory:
            run_baseline = partial(run_timed_report, args, directory)
            for comparison_index in range(comparison_count):
                report_names = [
                    f"plain-{budget_seconds:g}-{comparison_index}{side}" for side in "ab"
                ]
                machine_load = _get_machine_load(comparison_index)
                pairs_by_load[machine_load].append(
                    [
                        self._load_or_measure(report_name, run_baseline, machine_load)
                        for report_name in report_names
                    ]
                )
        print(f"google_benchmark, {budget_seconds:g} s:")
        all_pairs = [pair for group in pairs_by_load.values() for pair in group]
        for title, pairs in (pairs_by_load | {"all": all_pairs}).items():
            print(f"  {title}: {_describe_baseline(pairs)}", flush=True)

    def measure_speedups(self) -> None:
        """Print the ratio and verdict that `ab` reports for each speedup in cases/gains.py."""
        for speedup_source in ("thread", "allocation"):
            sides = ["--before=axis:impl=old", "--after=axis:impl=new"]
            run_ab = partial(
                self.version.run_ab,
                CASES_DIRECTORY,
                "gains.py",
                f"--benchmark_filter={speedup_source}",
                *sides,
            )
            report = self._load_or_measure(speedup_source, run_ab)
            [row] = report["rows"]
            print(f"{row['name']}: {row['ratio']:.2f}, {row['verdict']}, in {report['wall']:.0f} s")


def _get_machine_load(comparison_index: int) -> str:
    return "busy" if comparison_index % 2 else "idle"


def _describe_ab(reports: list[Report]) -> str:
    rows = [row for report in reports for row in report["rows"]]
    return (
        "alarms in "
        f"{sum(count_verdicts(report['rows'], *ALARM_VERDICTS) > 0 for report in reports)} of "
        f"{len(reports)}; of {len(rows)} rows, "
        f"{sum(row['ratio_low'] is not None for row in rows)} with intervals, "
        f"{count_verdicts(rows, 'inconclusive')} inconclusive, "
        f"{sum(bool(row.get('program_changed')) for row in rows)} with changed programs; "
        + _format_error_and_time(
            [row["ratio"] for row in rows if row["ratio"]], [report["wall"] for report in reports]
        )
    )


def _describe_baseline(pairs: list[list[Report]]) -> str:
    test_results = [run_u_tests(*pair).values() for pair in pairs]
    min_p_values = np.array(
        [min(p_value for _, p_value in case_results) for case_results in test_results]
    )
    ratios = [ratio for case_results in test_results for ratio, _ in case_results]
    # Holm's method rejects at least one of n hypotheses if and only if min(p) <= ALPHA / n.
    return (
        f"alarms in {sum(min_p_values <= ALPHA / len(KERNEL_NAMES))} of {len(pairs)} "
        f"with Holm's correction, {sum(min_p_values <= ALPHA)} without; "
        + _format_error_and_time(
            ratios, [before["wall"] + after["wall"] for before, after in pairs]
        )
    )


def run_u_tests(before: Report, after: Report) -> dict[str, tuple[float, float]]:
    """Return (ratio of medians, U test p-value) for each case, by name.

    The ratio of medians is used because it has a smaller error than the ratio of means.
    """
    times: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for side_index, run in enumerate((before, after)):
        for row in run["benchmarks"]:
            if row["run_type"] == "iteration":
                times[row["name"]][side_index].append(row["real_time"])
    return {
        name: (
            float(np.median(after_times) / np.median(before_times)),
            mannwhitneyu(before_times, after_times).pvalue,
        )
        for name, (before_times, after_times) in times.items()
    }


def _format_error_and_time(ratios: list[float], seconds: list[float]) -> str:
    """Format the 90th percentile of the distance of `ratios` from 1, and the mean of `seconds`."""
    error = np.quantile(np.abs(np.array(ratios) - 1), 0.9) if ratios else np.nan
    return f"90th-percentile error {error:.2%}, in {np.mean(seconds):.1f} s"


def main() -> None:
    parts = ["alarms", "baseline", "gains"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--way", action="append", choices=BUDGET_SECONDS)
    parser.add_argument(
        "--comparisons", type=int, help="the count for each --way (default: 20, or 5 for baseline)"
    )
    parser.add_argument("--budget", type=float, help="seconds (default: 15 shared, 25 separate)")
    parser.add_argument(
        "--keep", type=Path, help="a directory to save the runs in, or to resume from"
    )
    options = parser.parse_args()
    selected_parts = options.only or parts
    budget_by_mode = {
        process_mode: options.budget or BUDGET_SECONDS[process_mode]
        for process_mode in options.way or BUDGET_SECONDS
    }
    used_intended_mode = True
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        prepare_versions(with_release=False) as [version],
    ):
        calibration = Calibration(version, options.keep or Path(temp_directory))
        calibration.directory.mkdir(parents=True, exist_ok=True)
        for process_mode, budget_seconds in budget_by_mode.items():
            if "alarms" in selected_parts:
                used_intended_mode &= calibration.measure_false_alarms(
                    process_mode, budget_seconds, options.comparisons or 20
                )
            if "baseline" in selected_parts:
                calibration.measure_baseline(budget_seconds, options.comparisons or 5)
        if "gains" in selected_parts:
            calibration.measure_speedups()
    if not used_intended_mode:
        sys.exit("over 10% of the rows did not run in the process mode that --way selects")


if __name__ == "__main__":
    main()
