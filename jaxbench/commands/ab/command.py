"""The `ab` command times two versions against each other."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from jaxbench.analysis.metrics import make_metric
from jaxbench.analysis.thresholds import Thresholds
from jaxbench.commands.ab.policy import SCRIPT_RUNS_MESSAGE, PairedPolicy
from jaxbench.commands.options import CommandResult, ComparisonOptions, finalize_result
from jaxbench.engine.budget import Budget
from jaxbench.engine.process import ForkServer
from jaxbench.engine.resume import load_saved_record
from jaxbench.engine.runner import Job, ProgressCallback, Runner, ignore_progress
from jaxbench.errors import UsageError
from jaxbench.formats.destination import Destination
from jaxbench.formats.stored import serialize_paired_record
from jaxbench.redaction import redact_arguments, redact_patterns
from jaxbench.report.render_json import render_json
from jaxbench.results.origin import Origin, hash_file
from jaxbench.results.record import SIDES, Record
from jaxbench.results.rows import BACKWARD_ROW_METRICS
from jaxbench.sides.git import run_git
from jaxbench.sides.launch import LaunchConfig
from jaxbench.sides.resolve import SideSources, resolve_sides
from jaxbench.sides.saved import apply_saved_environment
from jaxbench.sides.side import parse_side
from jaxbench.sides.targets import NameFilter
from jaxbench.system.directories import create_temporary_directory, prune_cache
from jaxbench.text import print_message

# The options that must be equal when a run is resumed or its shards are merged.
_CONDITION_OPTIONS = ("metric", "better", "tolerance", "build", "same_bench", "benchmark_filter")


@dataclass(frozen=True, kw_only=True)
class AbOptions(ComparisonOptions):
    # Each side is one version of the code, given as specs such as `git:REV` or `env:NAME=VALUE`.
    before: Sequence[str] = ()
    after: Sequence[str] = ()
    budget: float | None = None
    save: str | None = None  # the file to which the record is checkpointed
    shard: Sequence[int] = ()
    resume: bool = False


def time_sides(
    options: AbOptions,
    thresholds: Thresholds | None = None,
    on_progress: ProgressCallback = ignore_progress,
) -> CommandResult[Record]:
    """Time the two sides, and return the record.

    A case is not considered converged while its confidence interval contains the limit that
    `thresholds` sets for the case.
    """
    budget, name_filter = Budget(options.budget), NameFilter(options.benchmark_filter)
    sides = [
        apply_saved_environment(parse_side(specs)) for specs in (options.before, options.after)
    ]
    destination = Destination(options.save) if options.save else None
    if options.resume and (not destination or destination.is_stream):
        raise UsageError("--resume needs --save FILE, where the run is saved")
    previous_record = (
        load_saved_record(destination.path) if destination and options.resume else None
    )
    base_config = options.inherit_allocator(previous_record).build_base_config()
    labels, command = [side.label for side in sides], redact_arguments(options.command)
    record = Record(labels, command, options.metric, options.tolerance, options.better)
    with ExitStack() as stack:
        # Start the fork server first, so that it imports JAX while the sides are checked out.
        fork_server = stack.enter_context(
            closing(ForkServer(base_config, sides, bool(options.build)))
        )
        prune_cache()
        sources = SideSources(options.target, options.same_bench, options.build)
        needs_checkout_or_install = any(side.git or side.pip for side in sides)
        with (
            budget.enforce_deadline("the sides were being built")
            if needs_checkout_or_install
            else nullcontext()
        ):
            temporary_directory = stack.enter_context(create_temporary_directory())
            launch_configs = resolve_sides(
                sides, sources, base_config, temporary_directory, record.notes
            )
        record.origin = _build_origin(options, launch_configs)
        check_and_limits = options.check, options.timeout, budget
        job = Job(
            [launch_configs],
            name_filter,
            *check_and_limits,
            fork_server,
            previous_record,
            on_progress,
            options.outputs,
        )
        if thresholds:
            replaced_axes = base_config.axes.keys() | sides[0].axis.keys()
            job = replace(
                job,
                on_listed=partial(
                    thresholds.require_pattern_matches, overridden_axes=replaced_axes
                ),
            )
        runner = stack.enter_context(Runner(job, record))
        if destination and not destination.is_stream:
            runner.save_record = lambda: destination.write(
                render_json({"paired": serialize_paired_record(record)})
            )
        if runner.has_script:
            print_message(SCRIPT_RUNS_MESSAGE)
        policy = PairedPolicy(
            runner,
            partial(_compute_log_threshold, options, thresholds),
            has_backward_rows=options.metric in BACKWARD_ROW_METRICS,
        )
        stop_error = runner.run_policy(policy.measure_tasks)
    return finalize_result(runner, stop_error, options.budget, "the sides")


def _build_origin(options: AbOptions, launch_configs: Sequence[LaunchConfig]) -> Origin:
    """Return this run's shard, and the conditions that must match to resume or merge the run."""
    conditions = {f"--{name}": getattr(options, name) for name in _CONDITION_OPTIONS}
    conditions["--build"] = options.build and redact_patterns(options.build)
    conditions["--same-bench"] = conditions.pop("--same_bench")
    conditions |= launch_configs[0].conditions | {"--no-check": not options.check}
    for side_name, launch_config in zip(SIDES, launch_configs, strict=True):
        conditions[f"--{side_name}"] = launch_config.side.label
        conditions[f"{side_name}'s bench file"] = hash_file(launch_config.file)
        if launch_config.side.git:
            conditions[f"{side_name}'s commit"] = run_git(launch_config.root, "rev-parse", "HEAD")
    return Origin(conditions, list(options.shard or (1, 1)))


def _compute_log_threshold(
    options: AbOptions, thresholds: Thresholds | None, case_name: str
) -> float:
    """Return the threshold for `case_name` as a log ratio, or infinity if `thresholds` is None.

    The log ratio is negated if higher values of the metric are better.
    """
    sign = -1 if make_metric(options.metric, better=options.better).higher_is_better else 1
    return sign * math.log1p(thresholds.get_limit(case_name)) if thresholds else math.inf
