"""Measure the search time of `tune`, and verify its winners with hand-written timing loops.

  winners  search three kernels of 60 settings each, with background load in every second search
  peer     search the same kernels with tune-jax, in its fastest configuration
  large    search 2,000 settings under --budget, then simulate jaxbench's search, Optuna and random
           search on the measured times

The script requires tune-jax and optuna. Run it on an otherwise idle machine. All parts together
take about an hour.
"""

import argparse
import json
import math
import random
import sys
from collections import defaultdict
from contextlib import nullcontext
from functools import cache
from statistics import fmean, median

import numpy as np
from measuring import CASES_DIRECTORY, Report, run_background_load, run_timed_report

from jaxbench.commands.tune.surrogate import select_next_points

sys.path.append(str(CASES_DIRECTORY))
from tunable import KERNELS

SMALL_KERNELS = ("attention", "matmul", "pallas_sums")
# To find the true best setting, the top settings are timed for ROUND_COUNT rounds in each of
# PROCESS_COUNT processes. There are at most MAX_TOP_SETTINGS top settings, and their estimated
# times are below MAX_TOP_TIME_RATIO * the lowest estimate.
MAX_TOP_TIME_RATIO, MAX_TOP_SETTINGS, PROCESS_COUNT, ROUND_COUNT = 1.4, 6, 8, 20
Setting = tuple[int, ...]  # One value for each axis of a kernel's search space.


def run_without_jaxbench(kernel_name: str, *args: object) -> Report:
    """Run cases/tunable_elsewhere.py on `kernel_name` with `args`, and return its JSON output."""
    return run_timed_report(
        ["tunable_elsewhere.py", kernel_name, *map(str, args)],
        CASES_DIRECTORY,
    )


def time_settings(
    kernel_name: str, round_count: int, settings: list[Setting]
) -> dict[Setting, float]:
    """Return the median time of each of `settings` in a hand-written loop, in nanoseconds."""
    setting_dicts = [
        dict(zip(KERNELS[kernel_name].space, setting, strict=True)) for setting in settings
    ]
    return dict(
        zip(
            settings,
            run_without_jaxbench(kernel_name, round_count, json.dumps(setting_dicts))["result"],
            strict=True,
        )
    )


@cache
def estimate_times(kernel_name: str) -> dict[Setting, float]:
    """Return the time in nanoseconds of every correct setting of `kernel_name`, from 3 rounds."""
    settings = KERNELS[kernel_name].list_correct_settings()
    random.shuffle(settings)
    batches = (
        time_settings(kernel_name, 3, settings[start : start + 250])
        for start in range(0, len(settings), 250)
    )
    return {setting: time_ns for batch in batches for setting, time_ns in batch.items()}


def measure_regrets(
    kernel_name: str, winning_settings: list[Setting], max_top_settings: int = MAX_TOP_SETTINGS
) -> list[float]:
    """Return the regret of each of `winning_settings`: its relative slowdown from the best setting.

    The winners are timed together with up to `max_top_settings` settings that have the lowest
    estimated times, all below MAX_TOP_TIME_RATIO * the lowest estimate. A setting's time is the
    geometric mean of its median times in PROCESS_COUNT processes. A setting with incorrect output
    has infinite regret.
    """
    estimated_ns = estimate_times(kernel_name)
    top_settings = [
        setting
        for setting in sorted(estimated_ns, key=estimated_ns.__getitem__)
        if estimated_ns[setting] < MAX_TOP_TIME_RATIO * min(estimated_ns.values())
    ]
    correct_winners = filter(estimated_ns.__contains__, winning_settings)
    settings = list(dict.fromkeys([*top_settings[:max_top_settings], *correct_winners]))
    log_times = defaultdict(list)
    for _ in range(PROCESS_COUNT):
        for setting, time_ns in time_settings(kernel_name, ROUND_COUNT, settings).items():
            log_times[setting].append(math.log(time_ns))
    mean_log_times = {
        setting: fmean(setting_log_times) for setting, setting_log_times in log_times.items()
    }
    slowdowns = sorted(
        math.expm1(mean_log_time - min(mean_log_times.values()))
        for mean_log_time in mean_log_times.values()
    )
    print(
        f"{kernel_name}: the next best settings are slower by",
        ", ".join(f"{slowdown:.1%}" for slowdown in slowdowns[1:4]),
    )
    return [
        math.expm1(mean_log_times.get(winner, math.inf) - min(mean_log_times.values()))
        for winner in winning_settings
    ]


def run_search(kernel_name: str, *flags: str) -> tuple[Setting, Report]:
    """Run `jaxbench tune` on `kernel_name`, and return the winning setting and the report."""
    search_flags = [
        f"--over={','.join(KERNELS[kernel_name].space)}",
        f"--benchmark_filter=^{kernel_name}/",
    ]
    report = run_timed_report(
        ["-m", "jaxbench", "tune", "tunable.py", *search_flags, *flags, "--format=json"],
        CASES_DIRECTORY,
    )
    return tuple(report["groups"][0]["values"].values()), report


def measure_winners(search_count: int, kernel_names: list[str]) -> None:
    """Print the regret and wall time of repeated searches, with and without background load."""
    results_by_kernel = defaultdict(list)
    for search_index in range(search_count):
        kernel_name, is_busy = kernel_names[search_index % len(kernel_names)], search_index % 2
        with run_background_load() if is_busy else nullcontext():
            results_by_kernel[kernel_name].append((*run_search(kernel_name), is_busy))
    for kernel_name, results in results_by_kernel.items():
        print(kernel_name, "winners:", *(winner for winner, _, _ in results))
        regrets = measure_regrets(kernel_name, [winner for winner, _, _ in results])
        idle_seconds, busy_seconds = (
            [report["wall"] for _, report, had_load in results if had_load == expected_load]
            for expected_load in (0, 1)
        )
        print(
            f"{kernel_name}: {sum(regret <= 0.02 for regret in regrets)} "
            f"of {len(results)} within 2%, "
            f"maximum regret {max(regrets):.1%}; {median(idle_seconds):.1f} s idle, "
            f"{median(busy_seconds or [0]):.1f} s busy",
            flush=True,
        )


def compare_with_tune_jax(search_count: int, kernel_names: list[str]) -> None:
    """Print both tools' search times, and whether tune-jax's winner produces correct output."""
    for kernel_name in kernel_names:
        pairs = [
            (*run_search(kernel_name), run_without_jaxbench(kernel_name, 0))
            for _ in range(max(1, search_count // len(kernel_names)))
        ]
        winners, *all_reports = zip(*pairs, strict=True)
        own_seconds, peer_seconds = (
            [report["wall"] for report in reports] for reports in all_reports
        )
        ratios = [peer / own for own, peer in zip(own_seconds, peer_seconds, strict=True)]
        correct_settings = KERNELS[kernel_name].list_correct_settings()
        correct_count = sum(
            tuple(peer["result"].values()) in correct_settings for *_, peer in pairs
        )
        regrets = measure_regrets(kernel_name, list(winners))
        print(
            f"{kernel_name}: {median(own_seconds):.1f} s against {median(peer_seconds):.1f} s; "
            f"ratios {', '.join(f'{ratio:.2f}' for ratio in ratios)}; "
            f"maximum regret {max(regrets):.1%}; "
            f"{sum(report['groups'][0]['is_confirmed'] for report in all_reports[0])} confirmed; "
            f"{correct_count} of tune-jax's {len(pairs)} winners are correct",
            flush=True,
        )


def measure_large_space(search_count: int, kernel_names: list[str]) -> None:
    """Print the regret of `tune` on the kernel `large`, then that of three simulated searches.

    A simulated search looks up previously measured times instead of running the kernel.
    """
    results = [run_search("large", "--budget=25") for _ in range(3)]
    regrets = measure_regrets("large", [winner for winner, _ in results], 12)
    for (_, report), regret in zip(results, regrets, strict=True):
        print(
            f"large: {report['groups'][0]['tried']} tried in {report['wall']:.1f} s, "
            f"regret {regret:.1%}"
        )
    times = estimate_times("large")
    for replay_search in (replay_jaxbench, replay_optuna, replay_random):
        times_by_seed = [replay_search(times, seed) for seed in range(20)]
        regrets_by_trial_count = [
            [
                min(tried_times[:trial_count]) / min(times.values()) - 1
                for tried_times in times_by_seed
            ]
            for trial_count in (48, 96)
        ]
        print(
            replay_search.__name__,
            "regret after 48 and 96 settings:",
            *(f"{fmean(seed_regrets):.1%}" for seed_regrets in regrets_by_trial_count),
        )


def replay_jaxbench(times: dict[Setting, float], seed: int) -> list[float]:
    """Return the times of the settings that jaxbench's surrogate model tries, in order."""
    settings = random.Random(seed).sample(sorted(times), len(times))
    points = np.array([np.unique(axis, return_inverse=True)[1] for axis in np.array(settings).T]).T
    costs: dict[int, float] = {}
    while len(costs) < 96:
        untried_indices = [index for index in range(len(settings)) if index not in costs]
        for index in select_next_points(
            points, [True] * points.shape[1], costs, untried_indices, 16
        ):
            costs[index] = math.log(times[settings[index]])
    return list(map(math.exp, costs.values()))


def replay_optuna(times: dict[Setting, float], seed: int) -> list[float]:
    """Return the times of the distinct settings that Optuna's TPE sampler tries, in order."""
    import optuna

    optuna.logging.disable_default_handler()
    sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)
    study, axes = optuna.create_study(sampler=sampler), KERNELS["large"].space
    tried_times: dict[Setting, float] = {}  # A repeated setting does not count as a trial.
    while len(tried_times) < 96 and len(study.trials) < 400:
        trials = [study.ask() for _ in range(16)]
        settings = [
            tuple(
                values[trial.suggest_int(axis, 0, len(values) - 1)] for axis, values in axes.items()
            )
            for trial in trials
        ]
        for trial, setting in zip(trials, settings, strict=True):
            study.tell(trial, math.log(tried_times.setdefault(setting, times[setting])))
    return list(tried_times.values())


def replay_random(times: dict[Setting, float], seed: int) -> list[float]:
    """Return the times of 96 settings that are sampled at random."""
    return random.Random(seed).sample(list(times.values()), 96)


if __name__ == "__main__":
    parts = {
        "winners": measure_winners,
        "peer": compare_with_tune_jax,
        "large": measure_large_space,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--kernel", action="append", choices=[*SMALL_KERNELS, "scan", "pallas"])
    parser.add_argument("--searches", type=int, default=20)
    options = parser.parse_args()
    for part in options.only or parts:
        parts[part](options.searches, options.kernel or list(SMALL_KERNELS))
