"""The `explain` command breaks down the time and memory of each case."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxbench.commands.explain.policy import explain_cases
from jaxbench.commands.options import CommandResult, MeasurementOptions
from jaxbench.engine.runner import Job, ProgressCallback, Runner
from jaxbench.errors import UsageError
from jaxbench.results.record import Record
from jaxbench.sides.targets import NameFilter, find_target

# Attributing operations to the user's source lines needs more than JAX's limit of ten traceback
# frames, which library frames alone would reach.
_SOURCE_LOCATION_ENVIRONMENT = {"JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "-1"}


@dataclass(frozen=True, kw_only=True)
class ExplainOptions(MeasurementOptions):
    target: str
    hlo: str | None = None  # the output directory for the compiled programs
    trace: str | None = None  # the output directory for the profiler traces


def profile_cases(
    options: ExplainOptions, on_progress: ProgressCallback
) -> CommandResult[dict[str, Any]]:
    """Profile the selected cases, and return the `context` and `cases` of the JSON report."""
    bench_file, name_filter = find_target(options.target), NameFilter(options.benchmark_filter)
    launch_config = options.build_launch_config(bench_file, [options.target], bench_file.parent)
    launch_configs = [
        replace(launch_config, env={**launch_config.env, **_SOURCE_LOCATION_ENVIRONMENT})
    ]
    job = Job(
        [launch_configs], name_filter, options.check, options.timeout, on_progress=on_progress
    )
    job = replace(job, output_files=options.outputs)
    hlo_directory = _create_directory(options.hlo)
    trace_directory = _create_directory(options.trace)
    cases: list[dict[str, Any]] = []
    with Runner(job, Record([""])) as runner:
        runner.select_tasks()
        stop_error = runner.run_policy(
            lambda: explain_cases(runner, hlo_directory, trace_directory, cases)
        )
    if stop_error and not cases:
        raise stop_error
    return CommandResult(
        {"context": runner.record.contexts[0]["jaxbench"], "cases": cases}, stop_error
    )


def _create_directory(path: str | None) -> Path | None:
    """Create the directory `path` and return its absolute path, or None if `path` is None."""
    if path is None:
        return None
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create the directory {path}: {error.strerror}") from None
    return Path(path).absolute()
