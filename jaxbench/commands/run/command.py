"""The `run` command times each selected case of the given bench files."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from jaxbench.commands.options import CommandResult, MeasurementOptions
from jaxbench.commands.run.aggregator import RepetitionOptions, ResultAggregator
from jaxbench.commands.run.policy import RowSettings, TablePolicy
from jaxbench.engine.resume import load_saved_record
from jaxbench.engine.runner import Job, ProgressCallback, Runner, ignore_progress
from jaxbench.errors import UsageError
from jaxbench.formats.destination import Destination, check_output_paths
from jaxbench.formats.journal import Journal
from jaxbench.formats.stored import convert_to_run
from jaxbench.formats.write_console import format_console_table
from jaxbench.formats.write_csv import format_csv
from jaxbench.formats.write_json import format_json
from jaxbench.protocol import BeginTable, Open
from jaxbench.redaction import redact_arguments
from jaxbench.results.origin import PACKAGE_PREFIX, Origin, hash_file
from jaxbench.results.record import Record
from jaxbench.results.rows import Row, Run
from jaxbench.sides.definitions import hash_definitions
from jaxbench.sides.snapshot import RunSnapshot
from jaxbench.sides.snapshot_writer import SnapshotWriter
from jaxbench.sides.targets import NameFilter, find_target, get_target_directory
from jaxbench.stats.samples import DEFAULT_TRIAL_SECONDS
from jaxbench.text import print_message

DEFAULT_MIN_TIME = f"{DEFAULT_TRIAL_SECONDS}s"
# The options that are saved with a code snapshot, so that `compare --confirm` can reuse them.
_SNAPSHOT_OPTIONS = "benchmark_filter axis device cores allocator cold check file_argv"
# The options that are forwarded to google_benchmark. They must also be equal when a run is resumed
# or its shards are merged.
_GOOGLE_BENCHMARK_OPTIONS = ("min_time", "min_warmup_time", "time_unit", "dry_run")


@dataclass(frozen=True, kw_only=True)
class RunOptions(MeasurementOptions):
    """The options of `run`. google_benchmark's flags appear without the `benchmark_` prefix."""

    targets: Sequence[str]
    min_time: str = DEFAULT_MIN_TIME
    min_warmup_time: float = 0
    repetitions: int = 1
    time_unit: str = "ns"
    dry_run: bool = False
    enable_random_interleaving: bool = False
    report_aggregates_only: bool = False
    display_aggregates_only: bool = False
    counters_tabular: bool = False
    context: Sequence[tuple[str, str]] = ()
    out: str | None = None
    out_format: str = "json"
    v: int = 0  # google_benchmark's verbosity
    shard: Sequence[int] = ()
    resume: bool = False
    keeps_code: bool = False  # whether to cache the code, for `ab --before saved:FILE`


@dataclass(frozen=True)
class TableRun:
    """The options and results of one `run` command, which may still be in progress."""

    options: RunOptions
    record: Record
    aggregator: ResultAggregator
    was_complete: bool  # whether the resumed run had already finished
    selection: dict[str, Any]  # the flags and bench files that selected the cases

    def build_run(self, rows: list[Row] | None) -> Run:
        """Return a `Run` with `rows`, or with the record's rows if `rows` is None.

        The context includes `record.origin`, which resuming and merging need, only with
        --benchmark_out or --shard.
        """
        options, run = self.options, convert_to_run(self.record, rows)
        context = run.context if options.out or options.shard else self.record.contexts[0]
        if "device" in context.get("jaxbench", ()):
            context["jaxbench"].setdefault("selection", self.selection)
        return replace(run, context=context | dict(options.context))

    def format_rows(self, format: str, rows: list[Row]) -> str:
        if format == "console":
            return format_console_table(self.build_run(rows), self.options.counters_tabular)
        return (format_json if format == "json" else format_csv)(self.build_run(rows))


def list_cases(options: RunOptions) -> list[str]:
    """Return the names of the selected cases, without timing them."""
    with _create_runner(options, None, ignore_progress) as runner:
        runner.select_tasks()
    return [task.case.name for task in runner.tasks]


def time_cases(
    options: RunOptions,
    on_case: Callable[[TableRun, str], None] = lambda table_run, name: None,
    on_progress: ProgressCallback = ignore_progress,
) -> CommandResult[TableRun]:
    """Time the selected cases, save the results to `options.out` if it is set, and return them.

    Call `on_case(table_run, case_name)` for each case once all of its repetitions have finished.
    """
    check_output_paths(
        {"--benchmark_out": options.out}, map(str, map(find_target, options.targets))
    )
    destination = Destination(options.out) if options.out else None
    journal = Journal(destination.path) if destination and not destination.is_stream else None
    if options.resume and not journal:
        raise UsageError("--resume needs --benchmark_out=FILE, where the run is saved")
    if journal and not options.resume and journal.path.exists():
        print_message("replacing an unfinished run, which --resume would continue")
    previous_record = (
        load_saved_record(destination.path) if destination and options.resume else None
    )
    options = options.inherit_allocator(previous_record)
    with _create_runner(options, previous_record, on_progress) as runner:
        record = runner.record
        if runner.has_script:
            run_count = "once" if options.repetitions == 1 else f"{options.repetitions} times"
            print_message(f"running the script {run_count}, in a private copy of this directory")
        runner.select_tasks()
        is_complete = record.origin.is_finished and journal and not journal.path.exists()
        repetition_options = RepetitionOptions(
            options.repetitions,
            options.report_aggregates_only,
            options.display_aggregates_only,
            options.dry_run,
        )
        aggregator = ResultAggregator(
            [task.descriptor for task in runner.grid_tasks], record.cases, repetition_options
        )
        table_run = TableRun(
            options, record, aggregator, bool(is_complete), _describe_selection(options, runner)
        )
        if is_complete:
            return CommandResult(table_run)
        if not record.cases:
            print_message(f"shard {record.origin.shard_name} holds none of the cases")

        unreported_names = deque(aggregator.cases)

        def record_rows(name: str, rows: list[Row]) -> None:
            try:
                if journal and rows:
                    journal.append_rows(
                        rows, len(record.fingerprints[0]), partial(table_run.build_run, None)
                    )
            # A warning suffices: the final save writes these rows, and its failure fails the run.
            except UsageError as error:
                print_message(str(error))
            # Concurrent workers may finish in any order, but cases are reported in grid order.
            while unreported_names and not aggregator.count_remaining_repetitions(
                unreported_names[0]
            ):
                on_case(table_run, unreported_names.popleft())

        for name in aggregator.cases:
            record_rows(name, [])
        if destination and journal:
            runner.save_record = partial(_save_results, table_run, destination, is_final=False)
        stop_error = runner.run_policy(_create_policy(runner, table_run, record_rows).measure_tasks)
    if stop_error and not record.contexts[0]:
        raise stop_error
    record.origin.is_finished = not any(
        map(aggregator.count_remaining_repetitions, aggregator.cases)
    )
    if runner.job.snapshot_writer and "jaxbench" in record.contexts[0]:
        _save_code_snapshot(
            runner.job.snapshot_writer, record, runner.job.configs_by_file[0][0].root
        )
    try:
        if destination:
            _save_results(table_run, destination, is_final=True)
    except UsageError as error:
        return CommandResult(table_run, error)
    if journal and record.origin.is_finished:
        journal.remove()
    elif journal and journal.path.exists():
        print_message("the same command with --resume continues this run")
    return CommandResult(table_run, stop_error)


def _create_runner(
    options: RunOptions, previous_record: Record | None, on_progress: ProgressCallback
) -> Runner:
    files = list(dict.fromkeys(map(find_target, options.targets)))
    # Source paths are recorded relative to `root`, so that they are the same on every machine.
    root = get_target_directory(files[0].resolve())
    configs_per_file = [
        [options.build_launch_config(file, options.targets, root)] for file in files
    ]
    option_names = (*_GOOGLE_BENCHMARK_OPTIONS, "repetitions", "report_aggregates_only")
    conditions = {f"--benchmark_{name}": getattr(options, name) for name in option_names}
    conditions |= configs_per_file[0][0].conditions | {"--no-check": not options.check}
    conditions |= {file.name: hash_file(file) for file in files}
    name_filter = NameFilter(options.benchmark_filter)
    job = Job(
        configs_per_file,
        name_filter,
        options.check,
        options.timeout,
        resumed_record=previous_record,
    )
    snapshot_writer = (
        SnapshotWriter(_create_snapshot(options, files)) if options.keeps_code else None
    )
    job = replace(
        job,
        snapshot_writer=snapshot_writer,
        on_progress=on_progress,
        output_files=[options.out] if options.out else [],
    )
    return Runner(job, Record([""], origin=Origin(conditions, list(options.shard or (1, 1)))))


def _create_snapshot(options: RunOptions, files: list[Path]) -> RunSnapshot:
    bench_paths = [str(file.parent.resolve() / file.name) for file in files]
    saved_options = {name: getattr(options, name) for name in _SNAPSHOT_OPTIONS.split()}
    saved_options["file_argv"] = redact_arguments(options.file_argv)
    return RunSnapshot(bench_paths, saved_options, started_at=time.time())


def _save_code_snapshot(snapshot_writer: SnapshotWriter, record: Record, root: Path) -> None:
    """Save the measured code in the cache, and store the snapshot's name in the record's context.

    The file paths come from `record` and are relative to `root`. They include the files that only
    an earlier part of a resumed run loaded.
    """
    code_digests = (
        item for item in record.fingerprints[0].items() if not item[0].startswith(PACKAGE_PREFIX)
    )
    context = record.contexts[0]["jaxbench"]
    context.pop("snapshot_error", None)
    try:
        snapshot_writer.add_files(
            {(root / name).resolve(): digest for name, digest in code_digests}
        )
        context["snapshot"] = snapshot_writer.save()
    except (OSError, UsageError) as error:  # A failed snapshot must not discard the results.
        cause = getattr(error, "strerror", None) or str(error)
        context |= {"snapshot": None, "snapshot_error": cause}
        print_message(
            f"cannot save this run's code in the cache ({cause}), so --confirm will not restore it"
        )


def _describe_selection(options: RunOptions, runner: Runner) -> dict[str, Any]:
    """Return the selection flags, and each bench file's target, definition digests and families."""
    file_descriptions = []
    for file, target in {find_target(target): target for target in options.targets}.items():
        families = dict.fromkeys(
            task.case.family for task in runner.grid_tasks if task.launch_configs[0].file == file
        )
        file_descriptions.append(
            {"target": target, "definitions": hash_definitions(file), "families": list(families)}
        )
    return {"flags": options.flags, "files": file_descriptions}


def _create_policy(
    runner: Runner, table_run: TableRun, on_rows: Callable[[str, list[Row]], None]
) -> TablePolicy:
    options = table_run.options
    flags = [
        f"--benchmark_{name}={getattr(options, name)}".lower() for name in _GOOGLE_BENCHMARK_OPTIONS
    ]
    has_fixed_iterations = options.min_time.endswith("x")
    flags.append(f"--v={options.v}")
    begin_request = BeginTable(
        [], flags, options.dry_run, not has_fixed_iterations and not options.dry_run
    )
    seconds = 0 if has_fixed_iterations else float(options.min_time[:-1])
    iteration_count = int(options.min_time[:-1]) if has_fixed_iterations else 0
    open_request = Open(options.min_warmup_time, options.dry_run, records_call_times=True)
    settings = RowSettings(
        seconds, 1 if options.dry_run else iteration_count, open_request, options.time_unit
    )
    should_shuffle = options.enable_random_interleaving
    return TablePolicy(
        runner, table_run.aggregator, begin_request, settings, should_shuffle, on_rows
    )


def _save_results(table_run: TableRun, destination: Destination, is_final: bool) -> None:
    """Write the rows of `table_run` to `destination` if any was timed or the shard is finished.

    Otherwise, write the failed and skipped rows only if there are any, `is_final` is True, and they
    would not replace an existing file.
    """
    rows = table_run.aggregator.list_rows()
    # Always write a finished shard. Otherwise, an earlier run's file would remain at `destination`
    # and be merged with the new shards.
    is_finished_shard = table_run.options.shard and table_run.record.origin.is_finished
    can_save_failures = (
        is_final and rows and (destination.is_stream or not destination.path.exists())
    )
    if any(row.real_ns is not None for row in rows) or is_finished_shard or can_save_failures:
        destination.write(table_run.format_rows(table_run.options.out_format, rows))
    elif is_final and destination.path.exists():
        print_message(f"nothing was measured, so {destination.path} is unchanged")
