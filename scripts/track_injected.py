"""Compare `track` with Apache Otava on 60 commits with injected changes, under varying load.

Otava receives the times from `jaxbench run` at every commit, under the same machine conditions as
`track`, and runs at several p-value thresholds. A drift (a gradual change over several commits)
counts as detected if Otava finds an increase at any of those commits.

apache-otava pins NumPy, so install it with `pip install --target DIR apache-otava` and pass
--otava DIR. The script takes about 20 minutes.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from measuring import CASES_DIRECTORY, commit_all, run_background_load, run_git, run_timed_report

COMMIT_COUNT, COMMITS_PER_STAGE = 60, 15
# The machine conditions of each stage, which is a range of COMMITS_PER_STAGE consecutive commits.
STAGE_CONDITIONS = ("one core", "all cores", "busy", "one core")
OTAVA_SCRIPT = """
import json, sys
from otava.analysis import compute_change_points
series, max_pvalue = json.load(sys.stdin)
changes = {
    name: compute_change_points(times, max_pvalue=max_pvalue)[0] for name, times in series.items()
}
points = [(name, point.index, point.stats) for name in changes for point in changes[name]]
print(json.dumps(
    [[name, int(index), stats.mean_2 / stats.mean_1] for name, index, stats in points]
))
"""


class InjectedChange(NamedTuple):
    """A change in a kernel's work at each commit from `first_index` to `last_index` inclusive."""

    kernel: str
    first_index: int
    last_index: int
    added_iterations: int  # Added by each commit in the range. The initial count is 100.

    @property
    def case_name(self) -> str:
        return f"loop/of:{self.kernel}"


def plan_changes(seed: int) -> list[InjectedChange]:
    """Return three step changes and one drift over ten commits, each in a different kernel."""
    rng = random.Random(seed)
    *kernels, drifting_kernel = rng.sample(["matmul", "sine", "softmax", "roll", "norm"], 4)
    steps = zip(kernels, rng.sample(range(5, COMMIT_COUNT - 5), 3), (3, 10, -20), strict=True)
    drift_start = rng.randrange(5, COMMIT_COUNT - 15)
    return [
        *(
            InjectedChange(kernel, index, index, added_iterations)
            for kernel, index, added_iterations in steps
        ),
        InjectedChange(drifting_kernel, drift_start, drift_start + 9, 1),
    ]


def create_history(directory: Path, injected_changes: list[InjectedChange]) -> list[str]:
    """Create the repository in `directory`, and return its commit hashes, oldest first."""
    run_git(directory, "init", "--quiet")
    shutil.copy(CASES_DIRECTORY / "tracked.py", directory)
    commits = []
    for index in range(COMMIT_COUNT):
        applied_counts = {
            change: max(0, min(index, change.last_index) - change.first_index + 1)
            for change in injected_changes
        }
        iteration_counts = {
            change.kernel: 100 + change.added_iterations * count
            for change, count in applied_counts.items()
        }
        (directory / "work.json").write_text(json.dumps(iteration_counts | {"commit": index}))
        commits.append(commit_all(directory, f"Commit {index}"))
    return commits


def get_stage_conditions(stage_index: int) -> tuple[list[str], AbstractContextManager[None]]:
    """Return the jaxbench flags and the background load context for `stage_index`."""
    flags = ["--cores=1"] if STAGE_CONDITIONS[stage_index] == "one core" else []
    return flags, run_background_load() if STAGE_CONDITIONS[
        stage_index
    ] == "busy" else nullcontext()


def format_error_counts(
    injected_changes: list[InjectedChange], detections: list[tuple[str, int, int, float]]
) -> str:
    """Format the numbers of missed changes and of false alarms.

    Each item of `detections` is (case name, first commit index, last commit index, ratio).
    """

    def matches_change(
        change: InjectedChange, case_name: str, first_index: int, last_index: int, ratio: float
    ) -> bool:
        """Return whether a detection matches `change` in case, direction and commit range.

        A step must be located at exactly its commit. A drift needs only an overlapping range.
        """
        overlaps = first_index <= change.last_index and change.first_index <= last_index
        is_located = overlaps and (
            change.first_index < change.last_index or first_index == last_index
        )
        return (
            case_name == change.case_name
            and is_located
            and (ratio > 1) == (change.added_iterations > 0)
        )

    miss_count = sum(
        not any(matches_change(change, *detection) for detection in detections)
        for change in injected_changes
    )
    false_alarm_count = sum(
        not any(matches_change(change, *detection) for change in injected_changes)
        for detection in detections
    )
    return f"{miss_count} missed, {false_alarm_count} false alarms"


def evaluate_track(
    directory: Path,
    store_directory: Path,
    commits: list[str],
    injected_changes: list[InjectedChange],
) -> None:
    """Run `track` on each stage, and print the detected changes, misses and false alarms."""
    start = time.monotonic()
    for stage_index in range(len(STAGE_CONDITIONS)):
        flags, load_context = get_stage_conditions(stage_index)
        endpoints = (
            commits[max(0, stage_index * COMMITS_PER_STAGE - 1)],
            commits[(stage_index + 1) * COMMITS_PER_STAGE - 1],
        )
        command = [
            "-m",
            "jaxbench",
            "track",
            "tracked.py",
            "..".join(endpoints),
            f"--store={store_directory}",
        ]
        with load_context:
            subprocess.run(
                [sys.executable, *command, "--every=4", *flags], cwd=directory, check=True
            )
    seconds = time.monotonic() - start
    report = run_timed_report(
        ["-m", "jaxbench", "history", str(store_directory), "--format=json"], directory
    )
    detections = []
    for change in report["changes"]:
        before_index, last_index = (
            commits.index(change[key].removeprefix("git:")) for key in ("before", "last")
        )
        detections.append((change["name"], before_index + 1, last_index, change["ratio"]))
        bounds = f"{change['ratio_low']:.3f} to {change['ratio_high']:.3f}"
        print(
            f"  {change['name']}: {change['kind']} at {before_index + 1}..{last_index}, "
            f"{change['ratio']:.3f} ({bounds})"
        )
    summary = f"{len(report['points'])} commits measured in {seconds:.0f} s"
    print(f"track: {format_error_counts(injected_changes, detections)}; {summary}", flush=True)


def evaluate_otava(
    directory: Path,
    commits: list[str],
    injected_changes: list[InjectedChange],
    otava_directory: str,
) -> None:
    """Time every commit, and print Otava's misses and false alarms at each p-value threshold."""
    series: dict[str, list[float]] = {}
    for index, commit_hash in enumerate(commits):
        flags, load_context = get_stage_conditions(index // COMMITS_PER_STAGE)
        run_git(directory, "checkout", "--quiet", commit_hash)
        with load_context:
            run_args = ["-m", "jaxbench", "run", "tracked.py", "--benchmark_format=json", *flags]
            for row in run_timed_report(run_args, directory)["benchmarks"]:
                series.setdefault(row["name"], []).append(row["real_time"])
    for max_pvalue in (0.01, 0.001, 1e-4, 1e-6, 1e-9):
        output = subprocess.check_output(
            [sys.executable, "-c", OTAVA_SCRIPT],
            input=json.dumps([series, max_pvalue]).encode(),
            env=os.environ | {"PYTHONPATH": otava_directory},
        )
        detections = [(name, index, index, ratio) for name, index, ratio in json.loads(output)]
        print(
            f"Otava at p = {max_pvalue:g}{' (its default)' if max_pvalue == 0.001 else ''}:",
            format_error_counts(injected_changes, detections),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--otava", metavar="DIR")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", type=Path, help="a directory to keep the store in")
    options = parser.parse_args()
    print(*(changes := plan_changes(options.seed)), sep="\n", flush=True)
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        tempfile.TemporaryDirectory() as temp_store,
    ):
        commits = create_history(Path(temp_directory), changes)
        evaluate_track(
            Path(temp_directory), (options.store or Path(temp_store)).absolute(), commits, changes
        )
        if options.otava:
            evaluate_otava(Path(temp_directory), commits, changes, options.otava)
