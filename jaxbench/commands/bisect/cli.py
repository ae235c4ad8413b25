"""`jaxbench bisect` searches for the commit or release at which a case regressed."""

from jaxbench.cli.measurement_flags import add_side_flags, parse_measurement_flags
from jaxbench.cli.parser import Parser, parse_positive_float
from jaxbench.cli.reporting import ReportOutput, add_metric_flags, add_output_flags
from jaxbench.commands.bisect.command import BisectOptions, run_bisection
from jaxbench.formats.destination import Destination
from jaxbench.report.render_markdown import render_markdown
from jaxbench.text import print_message

_GOOD_HELP = "git:REV or pip:NAME==VERSION; repeat the flag to add settings for both endpoints"
_BAD_HELP = "a later SIDE, as for --good (default: git:HEAD, or the installed release)"
_STEP_BUDGET_HELP = (
    f"the time limit for an inconclusive comparison (default {BisectOptions.step_budget})"
)


def bisect(parser: Parser, argv: list[str]) -> int:
    parser.add_option("--good", _GOOD_HELP, "SIDE", action="append", required=True)
    parser.add_option("--bad", _BAD_HELP, "SIDE", action="append")
    parser.add_option("--step-budget", _STEP_BUDGET_HELP, "SECONDS", type=parse_positive_float)
    parser.add_option("--restart", "discard the saved steps of an interrupted bisection")
    add_side_flags(parser)
    add_output_flags(parser, default_format="markdown")
    add_metric_flags(parser)
    flags = parse_measurement_flags(parser, argv)
    output, command = ReportOutput(flags, [flags.target]), ["jaxbench", "ab", *argv]
    diff_destination = Destination(flags.hlo_diff) if flags.hlo_diff else None
    report = run_bisection(
        parser.build_options(flags, BisectOptions, command=command, outputs=output.paths)
    )
    if output.format == "markdown":
        output.write(render_markdown(report.to_document()) + report.format_diff_markdown())
    else:
        output.write_report(report.to_document, report.to_json)
    if diff_destination:
        diff_destination.write(report.diff)
    print_message(report.title)
    return int(report.result.culprit is None)
