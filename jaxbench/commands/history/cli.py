"""`jaxbench history` reports step changes and drift in a store or in saved runs."""

from pathlib import Path

from jaxbench.cli import reporting
from jaxbench.cli.parser import Parser
from jaxbench.commands.history.command import read_timeline
from jaxbench.commands.history.layout import build_timeline_document, serialize_timeline
from jaxbench.formats.store import VERSION_KEY
from jaxbench.stats.verdicts import DEFAULT_TOLERANCE
from jaxbench.text import print_message


def history(parser: Parser, argv: list[str]) -> int:
    parser.add_option("directory", "the --store of track, or a directory of saved runs", "DIR")
    parser.add_option("--since", "start at this revision or run (default: the first)", "REV")
    parser.add_option(
        "--until", "report up to this revision (default: the last measured branch tip)", "REV"
    )
    reporting.add_output_flags(parser)
    reporting.add_metric_flags(parser)
    reporting.add_gate_flags(parser)
    flags = parser.parse_flags(argv)
    output = reporting.ReportOutput(flags, _find_overwritten_inputs(flags.out, flags.directory))
    # The thresholds in pyproject.toml are meant for a single change, whereas `history` checks the
    # total of many changes. Apply them only if --gate is given.
    flags.gate = bool(flags.gate)
    thresholds = reporting.resolve_thresholds(flags)
    tolerance = DEFAULT_TOLERANCE if flags.tolerance is None else flags.tolerance
    timeline = read_timeline(
        flags.directory, flags.since, flags.until, flags.metric, flags.better, tolerance
    )
    gate = timeline.check_thresholds(thresholds) if thresholds else None
    output.write_report(
        lambda: build_timeline_document(timeline, gate, include_charts=output.format == "html"),
        lambda: serialize_timeline(timeline, gate),
    )
    if gate:
        print_message(gate.message)
    return int(bool(gate and not gate.passed))


def _find_overwritten_inputs(output_path: str | None, input_directory: str) -> list[str]:
    """Return `[output_path]` if it is a result file in `input_directory`, or else [].

    An earlier report is not an input, and may be overwritten.
    """
    path = Path(output_path or "").expanduser()
    if not path.is_file() or not path.resolve().is_relative_to(
        Path(input_directory).expanduser().resolve()
    ):
        return []
    content = path.read_bytes() if path.suffix == ".json" else b""
    return [str(path)] if VERSION_KEY.encode() in content or b'"benchmarks"' in content else []
