"""Run the checks that need a GPU, and write figures.md and runs.tar.gz to an output directory.

The script needs jaxbench's dependencies, but no installed jaxbench. The checks are grouped into
parts, which --only selects, and the most informative parts run first. Each part has a timeout of
280 s, and a failure ends only the current part. Use --device cpu to test the script without a GPU.
The exit status is 1 if a result misses its target.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PROBED_BENCH = ROOT / "scripts" / "cases" / "probed.py"
SUITES = ("linalg", "sparse", "reduce", "create")
PARTS = ("device_time", "tiny_kernels", "paired", "suites", "probes", "pallas", "replay")
PART_TIMEOUT_SECONDS, TERMINATE_TIMEOUT_SECONDS = 280, 10
# Array sizes whose kernels take at least about 10 µs on a GPU, or 100 µs on a CPU.
SIZES = {"gpu": [2**22, 2**24, 2**26], "cpu": [2**13, 2**15, 2**17]}
NEW_SVD_ALGORITHM = {"gpu": "jacobi", "cpu": "divide_and_conquer"}
PROFILER_SESSION_COUNT = 40

RowsByName = dict[str, dict[str, Any]]


class GpuChecks:
    """Runs the checks, and records their results in a Markdown table."""

    def __init__(self, device: str, output_directory: Path, temp_directory: Path) -> None:
        self.device = device
        self.output_directory = output_directory
        self.temp_directory = temp_directory
        # On a CPU, timings are stable to within a few percent only on a single core.
        self.core_flags = ["--cores=1"] if device == "cpu" else []
        self.table_lines = ["| Part | Check | Figure | Target |", "|---|---|---|---|"]
        self.has_missed_target = False

    def run_part(self, part: str) -> None:
        """Run the method `check_<part>`, record any exception, and archive the raw results."""
        self.part, self.part_start_time = part, time.monotonic()
        try:
            getattr(self, f"check_{part}")()
        except Exception as error:
            self.record_result(
                "The part raises no exception", f"{type(error).__name__}: {error}", False
            )
        seconds = time.monotonic() - self.part_start_time
        self.record_result("The part takes under five minutes", f"{seconds:.0f} s", seconds < 300)
        shutil.make_archive(str(self.output_directory / "runs"), "gztar", self.temp_directory)

    def record_result(self, description: str, summary: str, is_met: bool) -> None:
        """Append a row to the table, print the row, and rewrite figures.md.

        `description` states the target, `summary` is the measured result, and `is_met` is whether
        the result meets the target.
        """
        summary = " ".join(summary.split()).replace("|", "\\|")
        self.table_lines.append(
            f"| {self.part} | {description} | {summary} | {'met' if is_met else 'MISSED'} |"
        )
        self.has_missed_target |= not is_met
        print(self.table_lines[-1], flush=True)
        (self.output_directory / "figures.md").write_text(
            "\n".join([*self.table_lines, ""]), encoding="utf-8"
        )

    def start_command(
        self, run_name: str, arguments: Sequence[Any], **env: str
    ) -> subprocess.Popen[bytes]:
        """Start jaxbench with `arguments` and the extra variables `env`, and return the process.

        Standard output goes to `<run_name>.json` in the temporary directory, and standard error to
        `<run_name>.log`.
        """
        python_paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        env = {**os.environ, **env, "PYTHONPATH": os.pathsep.join(python_paths)}
        format_flag = "--benchmark_format=json" if arguments[0] == "run" else "--format=json"
        command = [sys.executable, "-m", "jaxbench", *map(str, arguments), format_flag]
        path = self.temp_directory / f"{run_name}.json"
        with path.open("w") as stdout_file, path.with_suffix(".log").open("w") as log_file:
            return subprocess.Popen(command, stdout=stdout_file, stderr=log_file, env=env)

    def wait_for_report(self, run_name: str, process: subprocess.Popen[bytes]) -> dict[str, Any]:
        """Wait for `process`, and return its JSON report.

        At the part's timeout, record a missed target and terminate the process, which then reports
        the rows measured so far. If there is no report, raise RuntimeError with the last line of
        the log.
        """
        try:
            process.wait(max(0, self.part_start_time + PART_TIMEOUT_SECONDS - time.monotonic()))
        except subprocess.TimeoutExpired:
            self.record_result(f"`{run_name}` finishes before the timeout", "terminated", False)
            process.terminate()
            try:
                process.wait(TERMINATE_TIMEOUT_SECONDS)
            finally:
                process.kill()
        path = self.temp_directory / f"{run_name}.json"
        if not (text := path.read_text()):
            raise RuntimeError(path.with_suffix(".log").read_text().strip().rpartition("\n")[2])
        return json.loads(text)

    def run_command(self, run_name: str, command: str, *args: Any, **env: str) -> dict[str, Any]:
        """Run the jaxbench `command` on the selected device, and return its JSON report."""
        arguments = [command, f"--device={self.device}", *args]
        return self.wait_for_report(run_name, self.start_command(run_name, arguments, **env))

    def measure_rows(self, run_name: str, command: str, *args: Any, **env: str) -> RowsByName:
        """Run `command`, record each row that has an error, and return the rows by name.

        If a case has several repetitions, its row is the median aggregate.
        """
        report = self.run_command(run_name, command, *args, **env)
        rows = report.get("rows") or report["benchmarks"]
        for row in (row for row in rows if "error_message" in row):
            self.record_result(f"{row['name']} runs", row["error_message"], False)
        selected_rows = (row for row in rows if row.get("aggregate_name", "median") == "median")
        return {row.get("run_name", row["name"]): row for row in selected_rows}

    def check_device_time(self) -> None:
        """Compare a kernel's device time with the wall time that it adds to a chain of kernels."""
        sizes = SIZES[self.device]
        flags = [f"--axis=size={','.join(map(str, [1, *sizes]))}", "--benchmark_filter=chained"]
        flags += ["--device-time", "--benchmark_repetitions=5", *self.core_flags]
        # XLA disables CUDA graphs while profiling, so disable them for the wall time as well.
        xla_flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_enable_command_buffer=".strip()
        rows = self.measure_rows("device_time", "run", PROBED_BENCH, *flags, XLA_FLAGS=xla_flags)

        def compute_ns_per_kernel(metric: str, size: int) -> float:
            """Return the increase in `metric` per kernel, between chains of 8 and 40 kernels."""
            short_chain_ns, long_chain_ns = (
                rows[f"chained/links:{kernel_count}/size:{size}"][metric]
                for kernel_count in (8, 40)
            )
            return (long_chain_ns - short_chain_ns) / 32

        # Wall time includes the gap between kernel launches. Measure the gap with size 1.
        launch_gap_ns = max(
            0, compute_ns_per_kernel("real_time", 1) - compute_ns_per_kernel("device_ns", 1)
        )
        for size in sizes:
            device_ns = compute_ns_per_kernel("device_ns", size)
            wall_ns = compute_ns_per_kernel("real_time", size) - launch_gap_ns
            summary = f"{device_ns / 1e3:.1f} µs against {wall_ns / 1e3:.1f} µs"
            description = "Device time within 5% of the wall time per chained kernel"
            self.record_result(description, summary, abs(device_ns / wall_ns - 1) <= 0.05)
        trivial_row = rows["chained/links:1/size:1"]
        device_fraction = trivial_row["device_ns"] / trivial_row["real_time"]
        self.record_result(
            "A trivial kernel's device time is under half of its wall time",
            f"{device_fraction:.0%}",
            device_fraction < 0.5,
        )

    def check_tiny_kernels(self) -> None:
        """Check the device time of tiny kernels, which clock skew and profiling affect most."""
        flags = [PROBED_BENCH, "--benchmark_filter=^tiny", "--device-time"]
        baseline_ns, donated_ns = (
            row["device_ns"] for row in self.measure_rows("tiny", "run", *flags).values()
        )
        cold_ns = self.measure_rows("tiny_cold", "run", *flags, "--cold")["tiny/donate:0"][
            "device_ns"
        ]
        # Cold caches make a CPU operation many times slower, so the limit is higher on a CPU. If
        # the device time included the cache flush, which takes milliseconds, the ratio would still
        # exceed `max_cold_ratio`.
        max_cold_ratio = 3 if self.device == "gpu" else 100
        for description, device_ns, max_ratio in (
            ("`donate=`", donated_ns, 1.5),
            ("`--cold`", cold_ns, max_cold_ratio),
        ):
            summary = f"{device_ns / 1e3:.2f} µs against {baseline_ns / 1e3:.2f} µs"
            is_met = 0.6 < device_ns / baseline_ns < max_ratio
            self.record_result(
                f"With {description}, device time covers only the tiny kernel", summary, is_met
            )
        device_ns = self.measure_rows("tiny_cpu", "run", *flags, "--device=cpu")["tiny/donate:0"][
            "device_ns"
        ]
        self.record_result(
            "`--device cpu` has a device time", f"{device_ns / 1e3:.2f} µs", device_ns > 0
        )
        sizes = ",".join(str(4096 + index) for index in range(PROFILER_SESSION_COUNT))
        flags = [PROBED_BENCH, "--benchmark_filter=^chained/links:8/", f"--axis=size={sizes}"]
        rows = self.measure_rows(
            "sessions", "run", *flags, "--device-time", *self.core_flags
        ).values()
        device_times = [row["device_ns"] for row in rows if "device_ns" in row]
        drift = statistics.median(device_times[-10:]) / statistics.median(device_times[:10])
        process_count = len({row["jaxbench"]["process"] for row in rows})
        summary = (
            f"{len(device_times)} of {PROFILER_SESSION_COUNT}, in {process_count} process; "
            f"last 10 / first 10 = {drift:.2f}"
        )
        is_met = (
            len(device_times) == PROFILER_SESSION_COUNT and process_count == 1 and 0.7 < drift < 1.4
        )
        self.record_result("Repeated profiler sessions", summary, is_met)

    def check_paired(self) -> None:
        """Check that `ab` reports no change for identical code, and detects 2% more work."""
        size = 2**22 if self.device == "gpu" else 2**12
        flags = [
            PROBED_BENCH,
            f"--axis=size={size}",
            "--tolerance=1",
            "--budget=55",
            *self.core_flags,
        ]
        sides = ["--before=axis:steps=100", "--after=axis:steps=102"]
        for metric in ("device_ns", "real_time"):
            metric_flags = [*flags, f"--metric={metric}"]
            rows = self.measure_rows(
                f"same_{metric}", "ab", *metric_flags, "--benchmark_filter=chained"
            ).values()
            verdicts = [row["verdict"] for row in rows]
            has_no_alarm = set(verdicts) <= {"same", "inconclusive"} and all(
                row["ratio_low"] for row in rows
            )
            self.record_result(
                f"No false alarm on identical code, by {metric}", ", ".join(verdicts), has_no_alarm
            )
            [row] = self.measure_rows(f"injected_{metric}", "ab", *metric_flags, *sides).values()
            process_mode = "one process" if row["shared_process"] else "two processes"
            summary = f"{row['ratio'] or 0:.3f}, {row['verdict']}, in {process_mode}"
            self.record_result(
                f"2% more work is detected by {metric}", summary, row["verdict"] == "slower"
            )

    def check_suites(self) -> None:
        """Check the outputs of the bundled suites, concurrently on a GPU.

        Timings are not used here, and compilation accounts for most of the run time.
        """
        processes, env = {}, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        # The reference implementations run on the host, so divide its cores among the suites.
        if self.device == "gpu":
            thread_count = str(max(1, len(os.sched_getaffinity(0)) // len(SUITES)))
            env |= dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), thread_count)
        for suite in SUITES:
            arguments = ["run", suite, "--benchmark_dry_run", f"--device={self.device}"]
            processes[suite] = self.start_command(suite, arguments, **env)
            # On a CPU, run one suite at a time: busy-waiting BLAS threads compete for the cores.
            if self.device == "cpu":
                self.wait_for_report(suite, processes[suite])
        summaries = {
            suite: self._summarize_suite(suite, process) for suite, process in processes.items()
        }
        for suite, summary in summaries.items():
            self.record_result(
                f"The {suite} suite passes", summary, processes[suite].returncode == 0
            )

    def _summarize_suite(self, suite: str, process: subprocess.Popen[bytes]) -> str:
        """Wait for `process`, and return its pass and failure counts, or its error message."""
        try:
            rows = self.wait_for_report(suite, process)["benchmarks"]
        except (RuntimeError, ValueError, subprocess.TimeoutExpired) as error:
            return str(error)
        failures = [
            f"{row['name']}: {row['error_message']}" for row in rows if "error_message" in row
        ]
        passed_count = sum(row["jaxbench"]["check"] == "passed" for row in rows)
        return (
            f"{passed_count} passed, {len(failures)} failed"
            f"{''.join(f'; {failure}' for failure in failures[:2])}"
        )

    def check_probes(self) -> None:
        """Check the device-time, roofline, memory and cold-cache probes against expected values."""
        flags = ["--device-time", "--benchmark_min_time=0.5s", "--roofline"]
        extra_flags = [f"--axis=n={8192 if self.device == 'gpu' else 2048}", "--remeasure-ceilings"]
        extra_flags += ["--benchmark_filter=matmul|temporary|after_it", "--memory"]
        matmul_row, temporary_row, next_row = self.measure_rows(
            "probes", "run", PROBED_BENCH, *extra_flags, *flags
        ).values()
        filter_flag = "--benchmark_filter=^copy/n:8192/source:row_major/impl:jax"
        [copy_row] = self.measure_rows("copy", "run", "create", filter_flag, *flags).values()
        ratio = matmul_row["device_ns"] / matmul_row["real_time"]
        summary = f"{ratio:.0%} of {matmul_row['real_time'] / 1e6:.1f} ms"
        self.record_result(
            "A long kernel's device time within 10% of wall time", summary, 0.9 < ratio < 1.1
        )
        for kernel_name, ceiling_fraction in (
            ("matmul", matmul_row["compute_share"]),
            ("copy", copy_row["memory_share"]),
        ):
            self.record_result(
                f"A {kernel_name} at 80–105% of its ceiling",
                f"{ceiling_fraction:.0%}",
                0.8 <= ceiling_fraction <= 1.05,
            )
        temporary_peak_mib = temporary_row["peak_bytes"] / 2**20
        next_peak_mib = next_row["peak_bytes"] / 2**20
        summary = f"{temporary_peak_mib:.0f} MiB, then {next_peak_mib:.0f} MiB"
        self.record_result(
            "A 256 MiB temporary counts toward the peak memory of its case only",
            summary,
            temporary_peak_mib > 250 and next_peak_mib < 8,
        )
        flags = [str(PROBED_BENCH), "--benchmark_filter=cache_sized", "--device-time"]
        warm_ns = self.measure_rows("warm", "run", *flags)["cache_sized"]["device_ns"]
        cold_ns = self.measure_rows("cold", "run", *flags, "--cold")["cache_sized"]["device_ns"]
        self.record_result(
            "`--cold` slows a cache-sized kernel",
            f"{cold_ns / warm_ns:.2f}×",
            cold_ns > 1.1 * warm_ns,
        )

    def check_pallas(self) -> None:
        """Check that `tune` confirms a correct Pallas setting and rejects the incorrect ones."""
        flags = [
            "--over=rows,columns",
            "--metric=device_ns",
            f"--save={self.temp_directory}/tuned.json",
        ]
        [group] = self.run_command("pallas", "tune", PROBED_BENCH, *flags)["groups"]
        rejections = [
            (candidate["axes"]["columns"], candidate["kind"]) for candidate in group["rejected"]
        ]
        summary = f"{group['best']}; {len(rejections)} of {group['total']} rejected"
        is_met = group["is_confirmed"] and rejections.count(("2048", "wrong")) == 3
        self.record_result("`tune` confirms a correct setting of a Pallas kernel", summary, is_met)

    def check_replay(self) -> None:
        """Compare two SVD algorithms on the bundled grid.

        On a CPU, skip the largest matrices, whose calls take more than a second.
        """
        new_algorithm, on_gpu = NEW_SVD_ALGORITHM[self.device], self.device == "gpu"
        name_pattern = "^svd_algorithm/" if on_gpu else "^svd_algorithm/(?!.*(500|1000))"
        flags = ["--before=axis:impl=qr", f"--after=axis:impl={new_algorithm}"]
        report = self.run_command(
            "svd", "ab", "linalg", *flags, f"--benchmark_filter={name_pattern}"
        )
        rows, seconds = report["rows"], time.monotonic() - self.part_start_time
        interval_count = sum(row["ratio_low"] is not None for row in rows)
        conclusive_count = sum(row["verdict"] in ("faster", "slower", "same") for row in rows)
        summary = f"{conclusive_count} of {len(rows)} rows conclusive in {seconds:.0f} s"
        self.record_result(
            f"The SVD grid, QR against {new_algorithm}", summary, interval_count == len(rows)
        )
        summary = (
            f"{report['geomean'] or 0:.3f}, and {rows[-1]['ratio'] or 0:.3f} at the largest size"
        )
        self.record_result(
            "The geometric mean of the SVD ratios is below 1",
            summary,
            0 < (report["geomean"] or 0) < 1,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--only", action="append", choices=PARTS)
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temp_name:
        checks = GpuChecks(options.device, options.output_directory, Path(temp_name))
        for part in options.only or PARTS:
            checks.run_part(part)
    sys.exit(checks.has_missed_target)
