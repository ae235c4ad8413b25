"""Time `jaxbench compare` against google/benchmark's tools/compare.py, and on large inputs.

Usage: python scripts/speed_of_compare.py path/to/benchmark/tools/compare.py
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

COMPARE_COMMAND = [sys.executable, "-m", "jaxbench", "compare"]


class CommandCost(NamedTuple):
    """The wall time and peak resident memory of a command."""

    seconds: float
    peak_mib: float


def measure_command(command: list[str], expected_status: int = 0) -> CommandCost:
    """Run `command`, and return its cost. Exit if its exit status is not `expected_status`."""
    # Let both tools cache bytecode, as they would after a normal installation.
    environment = {
        name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"
    }
    start = time.perf_counter()
    devnull = subprocess.DEVNULL
    with subprocess.Popen(command, stdout=devnull, stderr=devnull, env=environment) as process:
        _, wait_status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(wait_status) != expected_status:
        sys.exit(
            f"expected exit status {expected_status}, "
            f"got {os.waitstatus_to_exitcode(wait_status)}: "
            f"{' '.join(command)}"
        )
    return CommandCost(time.perf_counter() - start, usage.ru_maxrss / 1024)


def write_result_pair(directory: Path, row_count: int, input_format: str) -> list[str]:
    """Write before and after files of `row_count` rows each, and return their paths.

    Rows are written one at a time to keep this process small, because the peak memory reported for
    a child process is at least that of its parent.
    """
    paths = [directory / f"{side}.{input_format}" for side in ("before", "after")]
    for seed, path in enumerate(paths):
        rng = random.Random(seed)
        with path.open("w") as file:
            file.write(
                {
                    "json": '{"context": {}, "benchmarks": [\n',
                    "csv": "name,iterations,real_time,cpu_time,time_unit\n",
                    "txt": "Benchmark Time CPU Iterations\n",
                }[input_format]
            )
            for index in range(row_count):
                name = f"kernel{index // 64}/m:{2 ** (index % 8)}/n:{2 ** (index // 8 % 8)}"
                time_ns = round(rng.uniform(1e3, 2e3), 2)
                row = {"name": name, "run_name": name, "run_type": "iteration", "iterations": 100}
                row |= {
                    "real_time": time_ns,
                    "cpu_time": time_ns,
                    "time_unit": "ns",
                    "repetition_index": 0,
                }
                terminator = ",\n" if index + 1 < row_count else "]}\n"
                file.write(
                    {
                        "json": json.dumps(row, indent=2) + terminator,
                        "csv": f'"{name}",100,{time_ns},{time_ns},ns\n',
                        "txt": f"{name} {time_ns} ns {time_ns} ns 100\n",
                    }[input_format]
                )
    return list(map(str, paths))


def measure_small_pair(directory: Path, upstream_script: str) -> bool:
    """Time `compare` and `upstream_script` on 64 rows, and return whether `compare` is fast enough.

    `compare` must be at least three times as fast, and must not import a package that is slow to
    import, such as JAX or NumPy.
    """
    paths = write_result_pair(directory, 64, "json")
    importtime_command = [sys.executable, "-X", "importtime", *COMPARE_COMMAND[1:], *paths]
    import_log = subprocess.run(
        importtime_command, capture_output=True, text=True, check=True
    ).stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    slow_imports = imported_modules & {"jax", "jaxlib", "numpy", "scipy", "jinja2", "rich"}
    print("Slow-to-import packages that were imported:", ", ".join(sorted(slow_imports)) or "none")
    commands = [*COMPARE_COMMAND, *paths], [sys.executable, upstream_script, "benchmarks", *paths]
    seconds_by_round = [
        [measure_command(command).seconds for command in commands] for _ in range(8)
    ][1:]
    jaxbench_seconds, upstream_seconds = map(median, zip(*seconds_by_round, strict=True))
    print(
        f"64 rows: {jaxbench_seconds:.3f} s against {upstream_seconds:.3f} s, "
        f"{upstream_seconds / jaxbench_seconds:.1f}x faster"
    )
    return not slow_imports and upstream_seconds >= 3 * jaxbench_seconds


def measure_large_pairs(directory: Path, row_count: int) -> bool:
    """Return whether the cost of `compare` grows about linearly with the row count in each format.

    From `row_count // 10` to `row_count` rows, time and peak memory must each grow by a factor of
    less than 15.
    """
    print(f"\n{'':18}{row_count // 10:>12,} rows{row_count:>14,} rows   growth")
    is_linear = True
    output_formats = ("console", "markdown", "json", "html")
    for input_format, output_format in [
        *(("json", format_name) for format_name in output_formats),
        ("csv", "json"),
        ("txt", "json"),
    ]:
        small_cost, large_cost = (
            measure_command(
                [
                    *COMPARE_COMMAND,
                    *write_result_pair(directory, pair_row_count, input_format),
                    "--format",
                    output_format,
                ]
            )
            for pair_row_count in (row_count // 10, row_count)
        )
        growth_factors = [
            large_value / small_value
            for small_value, large_value in zip(small_cost, large_cost, strict=True)
        ]
        cost_columns = "".join(
            f"{cost.seconds:8.2f} s {cost.peak_mib:4.0f} MiB" for cost in (small_cost, large_cost)
        )
        print(
            f"{input_format:4} -> {output_format:8}{cost_columns}   "
            f"{growth_factors[0]:.1f}x time, {growth_factors[1]:.1f}x memory"
        )
        is_linear &= max(growth_factors) < 15
    return is_linear


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("compare_py", help="google/benchmark's tools/compare.py")
    parser.add_argument("--rows", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        check_results = [
            measure_small_pair(directory, options.compare_py),
            measure_large_pairs(directory, options.rows),
        ]
        with (oversized_path := directory / "huge.json").open("wb") as file:
            file.truncate(2**32)
        rejection_cost = measure_command([*COMPARE_COMMAND, str(oversized_path)], expected_status=2)
        print(f"\nA 4 GiB file is rejected in {rejection_cost.seconds:.2f} s")
    sys.exit(not all(check_results))


if __name__ == "__main__":
    main()
