"""`jaxbench track` measures commits against each other, and saves the ratios in a store."""

import shlex

from jaxbench.cli import measurement_flags, reporting
from jaxbench.cli.parser import Parser, parse_positive_float, parse_positive_int
from jaxbench.commands.track.command import TrackOptions, add_commits
from jaxbench.text import format_count, print_message

_EVERY_HELP = "measure each Nth commit first (default: all of up to 16, or else the square root)"


def track(parser: Parser, argv: list[str]) -> int:
    parser.add_option("--store", "the directory of the history", "DIR", required=True)
    parser.add_option("--every", _EVERY_HELP, "N", type=parse_positive_int)
    help_text = "the time limit for an inconclusive comparison (default: as in ab)"
    parser.add_option("--step-budget", help_text, "SECONDS", type=parse_positive_float)
    measurement_flags.add_side_flags(parser, has_hlo_diff=False)
    parser.add_argument(
        "revisions", nargs="?", metavar="A..B", help="the commits, including A (default: HEAD)"
    )
    reporting.add_metric_flags(parser)
    flags = measurement_flags.parse_measurement_flags(parser, argv)
    added_entries = add_commits(parser.build_options(flags, TrackOptions))
    summary = (
        f"{format_count(len({entry.commit for entry in added_entries}), 'commit')} added"
        if added_entries
        else "nothing new"
    )
    print_message(f"{summary}; for the report: {shlex.join(['jaxbench', 'history', flags.store])}")
    return 0
