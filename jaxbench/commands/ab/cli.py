"""`jaxbench ab` times two versions in interleaved samples, and reports the comparison."""

import argparse

from jaxbench.analysis.compare_paired import compare_paired_run
from jaxbench.cli import measurement_flags, reporting
from jaxbench.cli.parser import Parser, parse_positive_float
from jaxbench.cli.saving import make_default_save_path, try_final_save
from jaxbench.cli.terminal import Progress
from jaxbench.commands.ab.command import AbOptions, time_sides
from jaxbench.errors import UsageError
from jaxbench.formats.destination import Destination
from jaxbench.report.comparison_layout import serialize_comparison
from jaxbench.report.program_changes import diff_programs
from jaxbench.report.render_json import render_json
from jaxbench.sides.targets import get_target_directory

SIDE_HELP = (
    "git:REV, saved:FILE, python:PATH, pip:REQUIREMENT, env:NAME=VALUE, file:PATH or "
    "axis:NAME=VALUE; repeat the flag to combine them (default: the working tree)"
)


def ab(parser: Parser, argv: list[str]) -> int:
    parser.add_option("--before", SIDE_HELP, "SIDE", action="append")
    parser.add_option("--after", "same syntax as --before", "SIDE", action="append")
    parser.add_option(
        "--budget", "a limit on the total wall time", "SECONDS", type=parse_positive_float
    )
    parser.add_option(
        "--save", "the file for the raw samples (default: in the cache directory)", "FILE"
    )
    measurement_flags.add_side_flags(parser)
    measurement_flags.add_shard_flags(parser, "--save")
    reporting.add_output_flags(parser, is_comparison=True)
    reporting.add_metric_flags(parser)
    reporting.add_gate_flags(parser)
    flags = measurement_flags.parse_measurement_flags(parser, argv)
    parsed_specs = (spec.partition(":") for spec in (flags.before or []) + (flags.after or []))
    input_files = [name for kind, _, name in parsed_specs if kind in ("saved", "file")]
    output = reporting.ReportOutput(flags, [flags.target, *input_files])
    if flags.resume and flags.hlo_diff:
        raise UsageError(
            "--hlo-diff cannot be used with --resume: the compiled programs are not saved"
        )
    command = ["jaxbench", "ab", *argv]
    options = parser.build_options(flags, AbOptions, command=command, outputs=output.paths)
    return time_and_report(options, flags, output)


def time_and_report(
    options: AbOptions, flags: argparse.Namespace, output: reporting.ReportOutput
) -> int:
    """Time the two sides, save the record, write the report, and return the exit status."""
    destination = Destination(options.save or make_default_save_path("ab"))
    thresholds = reporting.resolve_thresholds(flags, get_target_directory(options.target))
    diff_destination = Destination(flags.hlo_diff) if getattr(flags, "hlo_diff", None) else None
    with Progress() as progress:
        result = time_sides(options, thresholds, progress.show_status)
    comparison = compare_paired_run(result.value)
    stop_error = try_final_save(
        lambda: destination.write(render_json(serialize_comparison(comparison))),
        f"to show this report again: jaxbench compare {destination.path}",
        bool(options.save),
        result.stop_error,
    )
    exit_status = reporting.report_comparison(comparison, thresholds, output, was_measured=True)
    if diff_destination:
        diff_destination.write(
            "".join(diff_programs(case.name, case.hlo_texts) for case in result.value.cases)
        )
    if stop_error:
        raise stop_error
    return exit_status
