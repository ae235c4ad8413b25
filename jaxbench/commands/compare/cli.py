"""Parses the flags of `compare`, and writes its report."""

from argparse import Namespace

from jaxbench.cli import reporting
from jaxbench.cli.parser import Parser, parse_positive_float
from jaxbench.commands.compare.command import compare_files

_SINGLE_FILE_HELP = "Without AFTER: a file that ab saved, or a commit message with both sides"


def compare(parser: Parser, argv: list[str]) -> int:
    parser.add_option("before", f"{reporting.RESULTS_HELP}. {_SINGLE_FILE_HELP}", "BEFORE")
    parser.add_option("after", "same formats as BEFORE", "AFTER", nargs="?")
    parser.add_option(
        "--confirm", "get verdicts by timing the two runs' code interleaved, as ab does"
    )
    parser.add_option(
        "--budget", "a limit on the wall time of --confirm", "SECONDS", type=parse_positive_float
    )
    reporting.add_output_flags(parser, is_comparison=True)
    reporting.add_metric_flags(parser)
    reporting.add_gate_flags(parser)
    flags = parser.parse_flags(argv)
    if flags.before == flags.after == "-":
        parser.error("only one side can come from standard input, but BEFORE and AFTER are both -")
    paths = [path for path in (flags.before, flags.after) if path is not None]
    output = reporting.ReportOutput(flags, input_paths=paths)
    if flags.confirm:
        return _confirm_comparison(parser, flags, paths, output)
    if flags.budget:
        parser.error("--budget requires --confirm")
    comparison = compare_files(paths, flags.metric, flags.better, flags.tolerance)
    project_directories = [comparison.record.bench_directory] if comparison.record else []
    return reporting.report_comparison(
        comparison, reporting.resolve_thresholds(flags, *project_directories), output
    )


def _confirm_comparison(
    parser: Parser, flags: Namespace, paths: list[str], output: reporting.ReportOutput
) -> int:
    """Time the code of the two saved runs at `paths` as `ab` does, and return the exit status."""
    # Imported lazily, so that `compare` starts faster without --confirm.
    from jaxbench.commands.ab.cli import time_and_report
    from jaxbench.commands.ab.command import AbOptions
    from jaxbench.commands.compare.confirm import build_confirmation_options

    options = parser.build_options(
        flags, AbOptions, outputs=output.paths, **build_confirmation_options(paths)
    )
    return time_and_report(options, flags, output)
