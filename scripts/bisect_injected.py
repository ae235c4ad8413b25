"""Measure how reliably and quickly `jaxbench bisect` finds an injected 30% slowdown in 32 commits.

Each attempt creates a new repository, with the first bad commit at a random index and two commits
that fail to import. One of the two is the first commit that the search tests, unless that commit is
the first bad commit or its parent. This checkout and version 0.1 search the repository in
alternating order, each with an empty cache. Run this script on an otherwise idle machine. Arguments
after -- are passed to bisect.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from measuring import (
    JaxbenchVersion,
    commit_all,
    order_versions,
    prepare_versions,
    print_speedup,
    run_git,
)

COMMIT_COUNT = 32
KERNEL_TEMPLATE = """\
import jax
import jax.numpy as jnp

REVISION = {revision}


def find_fixed_point(x):
    return jax.lax.fori_loop(0, {iteration_count}, lambda _, y: 0.5 * jnp.tanh(y) + x, x)
"""
BENCH_SOURCE = """\
import numpy as np
from kernel import find_fixed_point

import jaxbench as jb


@jb.register
def solve():
    x = np.random.default_rng(0).standard_normal(8192, np.float32)
    check = lambda y: np.allclose(y, np.tanh(y) / 2 + x, atol=1e-5)
    return jb.Case(find_fixed_point, x, check=check)
"""


class BisectAttempt(NamedTuple):
    """Whether a bisection found and confirmed the first bad commit, and its wall time."""

    is_correct: bool
    seconds: float


def create_history(
    directory: Path, first_bad_index: int, unloadable_indices: list[int]
) -> list[str]:
    """Create the repository in `directory`, and return its commit hashes, oldest first.

    The kernel does 30% more work from `first_bad_index` on, and fails to import at
    `unloadable_indices`.
    """
    run_git(directory, "init", "--quiet")
    (directory / "bench.py").write_text(BENCH_SOURCE)
    commit_hashes = []
    for index in range(COMMIT_COUNT):
        kernel_source = KERNEL_TEMPLATE.format(
            revision=index, iteration_count=130 if index >= first_bad_index else 100
        )
        (directory / "kernel.py").write_text(
            "import missing_module\n" * (index in unloadable_indices) + kernel_source
        )
        commit_hashes.append(commit_all(directory, f"Revision {index}"))
    return commit_hashes


def run_bisect(
    version: JaxbenchVersion,
    directory: Path,
    commit_hashes: list[str],
    first_bad_index: int,
    flags: list[str],
) -> BisectAttempt:
    """Bisect the repository in `directory` with `version`, and print and return the outcome."""
    endpoint_flags = ["--good", f"git:{commit_hashes[0]}", "--bad", f"git:{commit_hashes[-1]}"]
    report = version.run_command(directory, "bisect", "bench.py", *endpoint_flags, *flags)
    is_correct = (report["culprit"], report["status"]) == (
        f"git:{commit_hashes[first_bad_index]}",
        "confirmed",
    )
    step_results, row = [step["place"] for step in report["steps"]], report["rows"][0]
    print(
        f"  {version.name}: {'found' if is_correct else 'MISSED'} in {report['wall']:.1f} s, "
        f"{len(step_results)} steps, {step_results.count('skipped')} skipped, "
        f"pairs {[step['pairs'] for step in report['steps']]}, ratio {row['ratio'] or 0:.3f}",
        flush=True,
    )
    if not is_correct:
        print(report["stderr"])
    return BisectAttempt(is_correct, report["wall"])


def run_attempt(
    seed: int, jaxbench_versions: list[JaxbenchVersion], flags: list[str]
) -> dict[JaxbenchVersion, BisectAttempt]:
    """Generate a history from `seed`, and bisect it with each of `jaxbench_versions`."""
    rng = random.Random(seed)
    first_bad_index = rng.randrange(1, COMMIT_COUNT)
    eligible_indices = [
        index
        for index in range(1, COMMIT_COUNT - 1)
        if index not in (first_bad_index - 1, first_bad_index)
    ]
    rng.shuffle(eligible_indices)
    # Prefer the middle commit, which the search tests first.
    unloadable_indices = sorted(eligible_indices, key=lambda index: index != COMMIT_COUNT // 2)[:2]
    print(
        f"seed {seed}: first bad commit {first_bad_index}, unloadable {unloadable_indices}",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as temp_directory:
        commit_hashes = create_history(Path(temp_directory), first_bad_index, unloadable_indices)
        outcomes = {
            version: run_bisect(
                version, Path(temp_directory), commit_hashes, first_bad_index, flags
            )
            for version in order_versions(jaxbench_versions, seed)
        }
    print_speedup("  time", {version: outcome.seconds for version, outcome in outcomes.items()})
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--skip-old", action="store_true", help="run only this checkout")
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.tries)
    with prepare_versions(with_release=not options.skip_old) as jaxbench_versions:
        attempts = [run_attempt(seed, jaxbench_versions, options.flags) for seed in seeds]
    for version in jaxbench_versions:
        successes, times = zip(*(attempt[version] for attempt in attempts), strict=True)
        print(
            f"{version.name}: {sum(successes)} of {len(successes)} found, "
            f"in {min(times):.0f} to {max(times):.0f} s"
        )
    print_speedup(
        "median",
        {
            version: median(attempt[version].seconds for attempt in attempts)
            for version in jaxbench_versions
        },
    )
    sys.exit(not all(attempt[jaxbench_versions[0]].is_correct for attempt in attempts))
