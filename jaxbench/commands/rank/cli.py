"""Parses the flags of `rank`, and writes its report."""

from jaxbench.cli import reporting
from jaxbench.cli.parser import Parser
from jaxbench.commands.rank.command import RankOptions, rank_results
from jaxbench.commands.rank.layout import build_ranking_document, serialize_ranking

_BY_HELP = "the axis whose values are the variants (default impl), or family; repeat it for several"


def rank(parser: Parser, argv: list[str]) -> int:
    parser.add_option("results", reporting.RESULTS_HELP, "RESULTS")
    add_exclusive_flag = parser.add_mutually_exclusive_group().add_argument
    add_exclusive_flag("--by", metavar="AXIS", action="append", help=_BY_HELP)
    add_exclusive_flag("--all", action="store_true", help="rank all cases as one group")
    parser.add_option("--benchmark_filter --filter", "cases to rank; -REGEX to exclude", "REGEX")
    parser.add_option("--baseline", "default: each family's first variant", "NAME")
    parser.add_option("--rival", "compare only this variant with the baseline", "NAME")
    reporting.add_metric_flags(parser)
    reporting.add_output_flags(parser)
    flags = parser.parse_flags(argv)
    output = reporting.ReportOutput(flags, input_paths=[flags.results])
    ranking = rank_results(parser.build_options(flags, RankOptions))
    output.write_report(lambda: build_ranking_document(ranking), lambda: serialize_ranking(ranking))
    return 0
