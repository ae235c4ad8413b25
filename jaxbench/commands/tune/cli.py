"""`jaxbench tune` searches for the best values of the given axes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from jaxbench.cli import measurement_flags, reporting
from jaxbench.cli.parser import Parser, parse_positive_float
from jaxbench.cli.saving import make_default_save_path, try_final_save
from jaxbench.cli.terminal import Progress
from jaxbench.commands.tune.candidates import group_candidates
from jaxbench.commands.tune.command import TuneOptions, run_tuning, save_search
from jaxbench.commands.tune.layout import build_tuning_document, serialize_tuning
from jaxbench.commands.tune.results import evaluate_group
from jaxbench.commands.tune.winners import WinnersFile
from jaxbench.errors import UsageError
from jaxbench.formats.destination import Destination
from jaxbench.results.record import Record


def tune(parser: Parser, argv: list[str]) -> int:
    parser.add_option("target", "a bench file, or a bundled suite", "TARGET")
    parser.add_option(
        "--over", "the axes whose values are the candidates", "AXIS,AXIS", action="append"
    )
    help_text = "a limit on the total wall time; the likeliest candidates are then tried first"
    parser.add_option("--budget", help_text, "SECONDS", type=parse_positive_float)
    parser.add_option("--save", "the JSON for jb.tuned (default: in the cache directory)", "FILE")
    measurement_flags.add_measurement_flags(parser)
    measurement_flags.add_shard_flags(parser, "--save")
    reporting.add_output_flags(parser)
    reporting.add_metric_flags(parser)
    flags = measurement_flags.parse_measurement_flags(parser, argv)
    output = reporting.ReportOutput(flags, [flags.target])
    tuned_axes = [
        *dict.fromkeys(axis.strip() for text in flags.over or () for axis in text.split(","))
    ]
    if flags.resume and not flags.save:
        raise UsageError("--resume needs --save FILE, where the search is saved")
    winners = WinnersFile(Destination(flags.save or make_default_save_path("tune")))
    options = parser.build_options(
        flags, TuneOptions, over=tuned_axes, winners=winners, outputs=output.paths
    )
    with Progress() as progress:
        result = run_tuning(options, progress.show_status)
    save_winners = partial(save_search, result.value, winners)
    stop_error = try_final_save(
        save_winners, f"saved for jb.tuned: {winners.destination.path}", True, result.stop_error
    )
    exit_status = report_search(result.value, winners.earlier_winners, output)
    if stop_error:
        raise stop_error
    return exit_status


def report_search(
    record: Record, previous_winners: Sequence[dict[str, Any]], output: reporting.ReportOutput
) -> int:
    """Write the tuning report for `record`, and return the exit status.

    `previous_winners` are the results of earlier searches, which a JSON report retains.
    """
    if output.format == "commit":
        raise UsageError(
            "--format commit is for comparisons; "
            "use console, markdown, json or html for tuning results"
        )
    tuning_results = list(map(evaluate_group, group_candidates(record)))
    output.write_report(
        lambda: build_tuning_document(record, tuning_results),
        lambda: serialize_tuning(record, tuning_results, previous_winners),
    )
    return int(any(result.has_failed for result in tuning_results))
