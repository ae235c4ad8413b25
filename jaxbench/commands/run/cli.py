"""`jaxbench run` times cases and prints the results, incrementally in the console format."""

import sys
from collections import defaultdict
from typing import Any

from jaxbench.cli.parser import Parser
from jaxbench.cli.terminal import Progress, should_use_color
from jaxbench.commands.run.command import RunOptions, TableRun, list_cases, time_cases
from jaxbench.commands.run.flags import parse_run_flags
from jaxbench.formats.write_console import ConsoleTable, format_context
from jaxbench.output import write_stderr, write_stdout
from jaxbench.results.rows import Row


def run(parser: Parser, argv: list[str], **overrides: Any) -> int:
    """Run the command, and return its exit status.

    `overrides` are fields of `RunOptions` that a notebook sets to run its exported cases.
    """
    flags = parse_run_flags(parser, argv)
    writes_json = flags.format == "json" or (flags.out and flags.out_format in (None, "json"))
    options = parser.build_options(
        flags, RunOptions, keeps_code=bool(writes_json and not overrides), **overrides
    )
    if flags.list_tests:
        write_stdout("".join(f"{name}\n" for name in list_cases(options)))
        return 0
    use_color = should_use_color(sys.stdout.isatty()) if flags.color is None else flags.color
    with Progress() as progress:
        printer = _TablePrinter(flags.format == "console", use_color, progress)
        result = time_cases(options, printer.print_case, progress.show_status)
    table_run = result.value
    rows = [row for case in table_run.record.cases for row in case.rows]
    if not table_run.was_complete:
        for name in table_run.aggregator.cases:
            printer.print_case(table_run, name)
        if flags.format == "csv":
            write_stderr(format_context(table_run.build_run([]).context))
        if flags.format != "console":
            write_stdout(
                table_run.format_rows(
                    flags.format, table_run.aggregator.list_rows(for_display=True)
                )
            )
        _print_notes(rows)
    if result.stop_error:
        raise result.stop_error
    return int(any(row.error is not None for row in rows))


class _TablePrinter:
    """An incremental printer of the console table."""

    def __init__(self, is_enabled: bool, use_color: bool, progress: Progress) -> None:
        self._is_enabled, self._use_color, self._progress = is_enabled, use_color, progress
        self._console: ConsoleTable | None = None
        self._printed_names: set[str] = set()

    def print_case(self, table_run: TableRun, name: str) -> None:
        """Print the rows of the case `name`, unless printing is disabled or they were printed.

        Before the first case, write the description of the machine to standard error.
        """
        aggregator = table_run.aggregator
        if (
            not self._is_enabled
            or name in self._printed_names
            or not (rows := aggregator.list_case_rows(name, True))
        ):
            return
        self._printed_names.add(name)
        with self._progress.hide_bar():
            if not self._console:
                write_stderr(format_context(table_run.build_run([]).context))
                has_aggregates = any(
                    aggregator.get_repetition_count(name) > 1 for name in aggregator.cases
                )
                name_width = max(map(len, aggregator.cases)) + (
                    len("_stddev") if has_aggregates else 0
                )
                self._console = ConsoleTable(
                    name_width, self._use_color, table_run.options.counters_tabular
                )
            write_stdout(self._console.format_rows(rows))


def _print_notes(rows: list[Row]) -> None:
    """Write each distinct note in `rows` to standard error. A row's error is the note "failed".

    Each line names the first case that has the note, and counts the other cases.
    """
    cases_by_note: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        for note in row.details.notes if row.details else ():
            cases_by_note[note][row.name] = None
        if row.error is not None:
            cases_by_note["failed"][row.name] = None
    for note, (first_name, *remaining_names) in cases_by_note.items():
        suffix = f" and {len(remaining_names)} more" if remaining_names else ""
        write_stderr(f"note: {first_name}{suffix}: {note}\n")
