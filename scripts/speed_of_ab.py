"""Measure the time that `jaxbench ab` takes to reach its verdicts, in this checkout and in 0.4.0.

  grid        the programs of all 24 loops change, and a third of the loops do 4% more work
  family      four of the loops do twice the work, and the other programs are unchanged
  single      one loop does 4% more work
  slow        three loops take half a second a call, and one of them does 20% more work
  ode         three diffrax solves take seconds to trace, and one does 20% more (needs diffrax)
  separate25  8 of 24 plain cases busy-wait for 25% of each call, in separate processes, for 45 s
  separate5   the same with 5%, on one core, for 90 s
  random      three equally fast cases have a speed that is drawn in each process, for 12 s
  rows60      the programs of 60 small loops change, but not their work
  rows240     the same with 240 loops
  memory      the same with 24 loops, whose inputs together exceed this machine's memory

Both versions run on the same repository, and every run starts with an empty cache. Run this script
on an otherwise idle machine. Arguments after -- are passed to ab.
"""

import argparse
import json
import os
import runpy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from calibrate_ab import ALPHA, run_u_tests
from measuring import (
    ALARM_VERDICTS,
    CASES_DIRECTORY,
    JaxbenchVersion,
    Report,
    count_verdicts,
    create_repository,
    prepare_versions,
    run_background_load,
    run_git,
    run_timed_report,
)

RELEASE_COMMIT = "9929918"  # version 0.4.0
PEER_REPETITION_COUNT = 12
# These sizes replace those of loops.py, on which the scheduling of `ab` was developed.
SIZES = {
    "newton": [3072, 40960, 163840, 655360],
    "stencil": [32, 80, 192, 352],
    "gather": [768, 5120, 20480, 98304],
    "power": [96, 320, 640, 1152],
    "spectral": [24, 192, 1024, 6144],
    "triangular": [12, 48, 128, 384],
}
LOOP_NAMES = [f"{family}/n:{n}" for family, sizes in SIZES.items() for n in sizes]
KERNEL_NAMES = list(runpy.run_path(str(CASES_DIRECTORY / "kernels.py"))["KERNELS"])
SINGLE_CASE = "gather/n:20480"


@dataclass(frozen=True)
class SlowdownScenario:
    """An injected slowdown: the affected cases, the arguments of `ab`, and the file edits."""

    slowed_names: Sequence[str]
    args: Sequence[str]
    committed_edits: dict[str, str]  # Maps a file name to the text to append.
    uncommitted_edits: dict[str, str]


def make_iteration_scenario(
    slowed_names: Sequence[str],
    factor: float,
    *args: str,
    counts: Mapping[str, int] = {},
    changes_all_programs: bool = True,
    file_name: str = "loops.py",
) -> SlowdownScenario:
    """Return a scenario in which an uncommitted edit adds loop iterations to `slowed_names`.

    The edit multiplies their iteration counts, which are `counts` or else 50, by `factor`. `args`
    are passed to `ab`.
    """
    new_counts = {**counts, **{name: round(factor * counts.get(name, 50)) for name in slowed_names}}
    new_source = (
        f"ITERATION_COUNTS = {new_counts}" + "\nINITIAL_SCALE = 0.25" * changes_all_programs
    )
    new_sizes = f"SIZES = {{step: {SIZES}[step.__name__] for step in SIZES}}"
    return SlowdownScenario(
        slowed_names,
        [*args, "--before=git:HEAD"],
        {"loops.py": f"{new_sizes}\nITERATION_COUNTS = {counts}"},
        {file_name: new_source},
    )


def make_busy_wait_scenario(wait_fraction: float, *flags: str) -> SlowdownScenario:
    """Return a scenario in which a third of the kernels busy-wait on the after side."""
    slowed_names = KERNEL_NAMES[::3]
    sides = [
        f"--{side}=env:JAXBENCH_WAIT={json.dumps(dict.fromkeys(slowed_names, fraction))}"
        for side, fraction in (("before", 0.0), ("after", wait_fraction))
    ]
    return SlowdownScenario(slowed_names, ["mixed_plain.py", *sides, *flags], {}, {})


def make_size_scenario(row_count: int, length: int = 4096) -> SlowdownScenario:
    indices = ",".join(map(str, range(row_count)))
    return make_iteration_scenario(
        [], 1, "sized.py", f"--axis=index={indices}", f"--axis=length={length}"
    )


def build_filter_flag(*names: str) -> str:
    return f"--benchmark_filter=^({'|'.join(names)})$"


SLOW_COUNTS = {"newton/n:655360": 8000, "stencil/n:352": 3500, "gather/n:98304": 3000}
MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
SCENARIOS = {
    "grid": make_iteration_scenario(LOOP_NAMES[1::3], 1.04, "looped.py"),
    "family": make_iteration_scenario(LOOP_NAMES[4:8], 2, "looped.py", changes_all_programs=False),
    "single": make_iteration_scenario(
        [SINGLE_CASE], 1.04, "looped.py", build_filter_flag(SINGLE_CASE)
    ),
    "slow": make_iteration_scenario(
        ["stencil/n:352"], 1.2, "looped.py", build_filter_flag(*SLOW_COUNTS), counts=SLOW_COUNTS
    ),
    "ode": make_iteration_scenario(
        ["solve/solver:Dopri5"], 1.2, "ode_solves.py", file_name="ode_solves.py"
    ),
    "separate25": make_busy_wait_scenario(0.25, "--budget=45"),
    "separate5": make_busy_wait_scenario(0.05, "--cores=1", "--budget=90"),
    "random": SlowdownScenario([], ["random_speed.py", "--budget=12"], {}, {}),
    "rows60": make_size_scenario(60),
    "rows240": make_size_scenario(240),
    "memory": make_size_scenario(24, MEMORY_BYTES // 4 // 22),
}


def describe_report(report: Report, slowed_names: Sequence[str]) -> str:
    rows = report["rows"]
    slowed_rows = [row for row in rows if row["name"].removesuffix("/real_time") in slowed_names]
    unchanged_rows = [row for row in rows if row not in slowed_rows]
    false_alarm_count = count_verdicts(unchanged_rows, *ALARM_VERDICTS)
    false_alarm_count += count_verdicts(slowed_rows, "faster")
    found_count = count_verdicts(slowed_rows, "slower")
    text = (
        f"{report['wall']:.1f} s, {found_count + count_verdicts(unchanged_rows, 'same')} of "
        f"{len(rows)} decided correctly, {found_count} of {len(slowed_rows)} slowdowns found, "
        f"{count_verdicts(rows, 'inconclusive')} inconclusive, {false_alarm_count} false alarms"
    )
    if len(rows) == 1:
        text += f"; {rows[0]['verdict']}, ratio {rows[0]['ratio'] or 0:.4f}"
    return text


def measure_peer(directory: Path, slowed_names: Sequence[str], seconds: float) -> str:
    """Compare the grid's revisions with google_benchmark in about `seconds`, and describe it."""
    # Each side gets half of the time, minus its setup. A repetition takes about 1.2 * min_time.
    min_time = max(1, seconds / 2 - 5) / (len(LOOP_NAMES) * PEER_REPETITION_COUNT * 1.2)
    args = [
        *("looped_plain.py", "--benchmark_format=json", f"--benchmark_min_time={min_time:.4f}s"),
        f"--benchmark_repetitions={PEER_REPETITION_COUNT}",
        "--benchmark_enable_random_interleaving=true",
    ]
    run_git(directory, "stash")
    before = run_timed_report(args, directory)
    run_git(directory, "stash", "pop")
    after = run_timed_report(args, directory)
    results = sorted(run_u_tests(before, after).items(), key=lambda item: item[1][1])
    found_count = false_alarm_count = 0
    for rank, (name, (ratio, p_value)) in enumerate(results):
        if p_value > ALPHA / (len(results) - rank):  # Holm's correction
            break
        is_correct = name.removesuffix("/real_time") in slowed_names and ratio > 1
        found_count += is_correct
        false_alarm_count += not is_correct
    return (
        f"{before['wall'] + after['wall']:.1f} s, {found_count} of {len(slowed_names)} slowdowns "
        f"found, {false_alarm_count} false alarms"
    )


def measure_scenario(
    scenario_name: str, versions: list[JaxbenchVersion], options: argparse.Namespace
) -> None:
    """Run `ab` on the scenario with each of `versions`, and print the results."""
    scenario = SCENARIOS[scenario_name]
    has_budget = any(arg.startswith("--budget") for arg in scenario.args)
    with create_repository(scenario.committed_edits, scenario.uncommitted_edits) as directory:
        for _ in range(options.repeats):
            flags, reports = list(options.flags), []
            for version in versions:
                reports.append(report := version.run_ab(directory, *scenario.args, *flags))
                description = describe_report(report, scenario.slowed_names)
                print(f"{scenario_name}, {version.name}: {description}", flush=True)
                if options.release_factor and not has_budget:
                    flags.append(f"--budget={options.release_factor * report['wall']:.1f}")
            if scenario_name == "grid" and options.peer:
                description = measure_peer(directory, scenario.slowed_names, reports[0]["wall"])
                print(f"grid, google_benchmark: {description}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", action="append", choices=SCENARIOS)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--load", action="store_true", help="run under background load")
    parser.add_argument("--peer", action="store_true", help="also run google_benchmark on the grid")
    parser.add_argument("--skip-old", action="store_true", help="run only this checkout")
    parser.add_argument("--release", default=RELEASE_COMMIT, help="the commit to compare with")
    parser.add_argument(
        "--release-factor",
        type=float,
        default=2.5,
        help="the release's --budget, as a multiple of this checkout's time; 0 for its default",
    )
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_args()
    with (
        prepare_versions(not arguments.skip_old, arguments.release) as jaxbench_versions,
        run_background_load() if arguments.load else nullcontext(),
    ):
        for name in arguments.only or SCENARIOS:
            measure_scenario(name, jaxbench_versions, arguments)
