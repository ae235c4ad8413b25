"""`jaxbench explain` reports a breakdown of each case's time and memory."""

from jaxbench.cli.measurement_flags import (
    TARGET_HELP,
    add_measurement_flags,
    parse_measurement_flags,
)
from jaxbench.cli.parser import Parser
from jaxbench.cli.reporting import ReportOutput, add_output_flags
from jaxbench.cli.terminal import Progress
from jaxbench.commands.explain.command import ExplainOptions, profile_cases
from jaxbench.commands.explain.layout import build_explanation_document
from jaxbench.text import print_message


def explain(parser: Parser, argv: list[str]) -> int:
    parser.add_option("target", TARGET_HELP, "TARGET")
    parser.add_option("--hlo", "save each case's compiled programs", "DIR")
    parser.add_option("--trace", "save traces for Perfetto and XProf", "DIR")
    add_measurement_flags(parser)
    add_output_flags(parser)
    flags = parse_measurement_flags(parser, argv)
    output = ReportOutput(flags, [flags.target])
    options = parser.build_options(flags, ExplainOptions, outputs=output.paths)
    with Progress() as progress:
        result = profile_cases(options, progress.show_status)
    output.write_report(
        lambda: build_explanation_document(flags.target, **result.value), lambda: result.value
    )
    if result.stop_error:
        raise result.stop_error
    if flags.trace:
        print_message(f"XProf opens {flags.trace}, and Perfetto each .trace.json.gz in it")
    return int(any("error" in case for case in result.value["cases"]))
