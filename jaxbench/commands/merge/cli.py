"""Parses the flags of `merge`, and writes the merged results."""

from jaxbench.analysis.compare_paired import compare_paired_run
from jaxbench.cli import reporting
from jaxbench.cli.parser import Parser
from jaxbench.commands.merge.shards import merge_shards
from jaxbench.errors import UsageError
from jaxbench.formats.read import describe_source, read_record, read_winners
from jaxbench.formats.stored import convert_to_run
from jaxbench.formats.write_json import format_json


def merge(parser: Parser, argv: list[str]) -> int:
    parser.add_option("files", "each shard's JSON, in any order", "FILE", nargs="+")
    reporting.add_output_flags(parser, default_format="json", is_comparison=True)
    reporting.add_gate_flags(parser)
    flags = parser.parse_flags(argv)
    output = reporting.ReportOutput(flags, input_paths=flags.files)
    merged_record = merge_shards(
        [(describe_source(path), read_record(path)) for path in flags.files]
    )
    if merged_record.tuned_axes:
        from jaxbench.commands.tune.cli import report_search

        winners = [group for path in flags.files if path != "-" for group in read_winners(path)]
        return report_search(merged_record, winners, output)
    if merged_record.is_paired:
        thresholds = reporting.resolve_thresholds(flags, merged_record.bench_directory)
        return reporting.report_comparison(compare_paired_run(merged_record), thresholds, output)
    if output.format != "json" or flags.fail_above is not None or flags.gate:
        raise UsageError(
            "the shards of jaxbench run contain no verdicts, so merge accepts only --format json, "
            "without --fail-above or --gate; pass the merged JSON to jaxbench compare or rank"
        )
    output.write(format_json(convert_to_run(merged_record)))
    return 0
