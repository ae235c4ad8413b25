"""The `tune` command finds the best values of the given axes."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from jaxbench.commands.options import CommandResult, MeasurementOptions, finalize_result
from jaxbench.commands.tune.candidates import group_candidates
from jaxbench.commands.tune.layout import serialize_tuning
from jaxbench.commands.tune.policy import TuningPolicy
from jaxbench.commands.tune.results import evaluate_group
from jaxbench.commands.tune.winners import WinnersFile
from jaxbench.engine.budget import Budget
from jaxbench.engine.process import ForkServer
from jaxbench.engine.resume import load_saved_record
from jaxbench.engine.runner import Job, ProgressCallback, Runner, ignore_progress
from jaxbench.errors import UsageError
from jaxbench.results.origin import Origin, hash_file
from jaxbench.results.record import Record
from jaxbench.results.rows import COMPILE_METRICS
from jaxbench.sides.side import Side
from jaxbench.sides.targets import NameFilter, find_target
from jaxbench.stats.verdicts import DEFAULT_TOLERANCE

# The options that must be equal when a run is resumed or its shards are merged.
_CONDITION_OPTIONS = ("over", "metric", "better", "tolerance", "benchmark_filter")


@dataclass(frozen=True, kw_only=True)
class TuneOptions(MeasurementOptions):
    target: str
    over: Sequence[str]  # the names of the axes to tune
    better: str | None = None
    tolerance: float = DEFAULT_TOLERANCE
    budget: float | None = None
    winners: WinnersFile | None = None  # the file to which the search is checkpointed
    shard: Sequence[int] = ()
    resume: bool = False


def run_tuning(
    options: TuneOptions, on_progress: ProgressCallback = ignore_progress
) -> CommandResult[Record]:
    budget, name_filter = Budget(options.budget), NameFilter(options.benchmark_filter)
    if not options.over or not all(options.over):
        raise UsageError("name the axes to tune, as in --over bq,bk")
    if options.metric in COMPILE_METRICS:
        raise UsageError(
            f"tune cannot use --metric {options.metric}, because it compiles on all cores "
            "concurrently; choose another metric"
        )
    winners = options.winners
    destination = winners.destination if winners else None
    if options.resume and (not destination or destination.is_stream):
        raise UsageError("--resume needs --save FILE, where the search is saved")
    previous_record = (
        load_saved_record(destination.path) if destination and options.resume else None
    )
    options = options.inherit_allocator(previous_record)
    bench_file = find_target(options.target)
    launch_config = options.build_launch_config(bench_file, [options.target], bench_file.parent)
    conditions = {f"--{name}": getattr(options, name) for name in _CONDITION_OPTIONS}
    conditions |= launch_config.conditions | {"--no-check": not options.check}
    conditions["the bench file"] = hash_file(bench_file)
    record = Record([""], [], options.metric, options.tolerance, options.better)
    record.tuned_axes = [*options.over]
    record.origin = Origin(conditions, list(options.shard or (1, 1)))
    with closing(ForkServer(launch_config, [Side()], False)) as fork_server:
        check_and_limits = options.check, options.timeout, budget
        job = Job(
            [[launch_config]],
            name_filter,
            *check_and_limits,
            fork_server,
            previous_record,
            on_progress,
            options.outputs,
        )
        runner = Runner(job, record)
        if winners and not winners.destination.is_stream:
            runner.save_record = partial(save_search, record, winners)
        policy = TuningPolicy(runner, winners.earlier_winners if winners else [])
        stop_error = runner.run_policy(policy.search_candidates)
    return finalize_result(runner, stop_error, options.budget, "the bench file")


def save_search(record: Record, winners: WinnersFile) -> None:
    winners.save_search(
        serialize_tuning(record, list(map(evaluate_group, group_candidates(record))), [])
    )
