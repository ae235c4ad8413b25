"""Check jaxbench's results for a transformer's training step in NNX, Linen and Equinox.

  steps    time a default `run` and a hand-written loop in separate processes, --turns times each
  explain  make the MLP of one block three times as wide, and check that `explain` ranks it first

Run this script on an otherwise idle machine. Both parts together take about six minutes.
"""

import argparse
from statistics import median

from measuring import CASES_DIRECTORY, ROOT, Report, run_timed_report

BENCH_FILE = "model_steps.py"


def run_report(*args: str) -> Report:
    return run_timed_report(args, CASES_DIRECTORY, PYTHONPATH=str(ROOT / "examples"))


def measure_steps(repeat_count: int) -> None:
    """Compare the step times that `run` reports with those of a hand-written loop."""
    for library in ("nnx", "linen", "equinox"):
        flags = [f"--benchmark_filter=^step/library:{library}", "--benchmark_format=json"]
        times_ms = []
        for _ in range(repeat_count):
            rows = run_report("-m", "jaxbench", "run", BENCH_FILE, *flags)["benchmarks"]
            times_ms.append(
                [row["real_time"] / 1e6 for row in (*rows, run_report(BENCH_FILE, library))]
            )
        library_jit_ms, jaxbench_jit_ms, manual_ms = map(median, zip(*times_ms, strict=True))
        print(
            f"{library}: hand-written loop {manual_ms:.1f} ms; "
            f"with the library's jit {library_jit_ms:.1f} ms ({library_jit_ms / manual_ms:.3f}); "
            f"with jaxbench's jit {jaxbench_jit_ms:.1f} ms ({jaxbench_jit_ms / manual_ms:.3f})",
            flush=True,
        )


def check_explain(repeat_count: int) -> None:
    """Print whether `explain` ranks the widened block first."""
    flags = ["--benchmark_filter=^planted", "--format=json"]
    for case in run_report("-m", "jaxbench", "explain", BENCH_FILE, *flags)["cases"]:
        top_layer, wide_index = case["layers"][0], case["name"].rpartition(":")[2]
        print(
            f"{case['name']}: {'detected' if wide_index in top_layer['name'] else 'MISSED'}, "
            f"{top_layer['name']} at line {top_layer['line']} "
            f"takes {top_layer['ns'] / case['device_ns']:.0%}; "
            f"{case['attributed_share']:.1%} attributed"
        )


if __name__ == "__main__":
    parts = {"steps": measure_steps, "explain": check_explain}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    for part in options.only or parts:
        parts[part](options.turns)
