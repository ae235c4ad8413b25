"""Define the flags that the report commands share, write reports, and compute exit statuses."""

import argparse
import shutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxbench.analysis.compare_paired import require_metric
from jaxbench.analysis.comparison import Comparison
from jaxbench.analysis.gate import evaluate_gate
from jaxbench.analysis.thresholds import Thresholds, load_project_thresholds
from jaxbench.cli.parser import Parser, parse_percent, parse_positive_int
from jaxbench.cli.terminal import should_use_color
from jaxbench.errors import UsageError
from jaxbench.formats.destination import Destination, check_output_paths
from jaxbench.output import write_output
from jaxbench.report.comparison_layout import build_comparison_document, serialize_comparison
from jaxbench.report.document import Document
from jaxbench.report.render_commit import render_commit
from jaxbench.report.render_console import render_console
from jaxbench.report.render_json import render_json
from jaxbench.report.render_markdown import render_markdown
from jaxbench.report.shortening import render_within_limit
from jaxbench.stats.verdicts import DEFAULT_TOLERANCE
from jaxbench.text import print_message

RESULTS_HELP = "JSON, CSV or a console table; - for standard input"
_FORMAT_BY_SUFFIX = {".md": "markdown", ".json": "json", ".html": "html", ".htm": "html"}


def add_output_flags(
    parser: Parser, default_format: str = "console", is_comparison: bool = False
) -> None:
    """Add the report flags. `is_comparison` adds `commit` to the choices of --format."""
    formats, color_modes = ["console", "markdown", "json", "html"], ["auto", "always", "never"]
    if is_comparison:
        formats.append("commit")
    parser.set_defaults(default_format=default_format, color="auto")
    parser.begin_group("the report")
    parser.add_option(
        "--format",
        f"default: by the file extension of --out, or else {default_format}",
        choices=formats,
    )
    parser.add_option("--out", "write the report here", "FILE")
    parser.add_option(
        "--max-bytes",
        "shorten Markdown to this size, as for a pull request comment",
        "N",
        type=parse_positive_int,
    )
    parser.add_option("--color", "default: on a terminal", choices=color_modes)


def add_metric_flags(parser: Parser) -> None:
    help_text = "the direction of improvement (default: higher for a rate, or else lower)"
    parser.add_option("--metric", "real_time (default), cpu_time or a counter", "NAME")
    parser.add_option("--better", help_text, choices=["higher", "lower"])
    help_text = f"the largest change that counts as no change (default {DEFAULT_TOLERANCE * 100:g})"
    parser.add_option("--tolerance", help_text, "PERCENT", type=parse_percent)


def add_gate_flags(parser: Parser) -> None:
    help_text = "exit with 1 if a row is worse by more than this, failed, or is missing"
    parser.add_option("--fail-above", help_text, "PERCENT", type=parse_percent)
    parser.add_option(
        "--trust-ratio", "apply --fail-above to the ratio of a row that has no interval"
    )
    help_text = "require, or ignore, the thresholds in pyproject.toml (default: apply if present)"
    parser.add_option("--gate", help_text, action=argparse.BooleanOptionalAction)


def resolve_thresholds(flags: argparse.Namespace, *directories: Path) -> Thresholds | None:
    """Return the thresholds of --fail-above, or else those of pyproject.toml.

    The search for pyproject.toml starts from `directories`, and then from the current directory.
    Without --fail-above, return None if --no-gate is given or no thresholds are found. Raise
    UsageError instead if --gate is given and no thresholds are found.
    """
    if flags.fail_above is not None:
        return Thresholds(flags.fail_above, trust_ratio=flags.trust_ratio)
    if flags.gate is False:
        return None
    if thresholds := load_project_thresholds(*directories, Path.cwd()):
        return replace(thresholds, trust_ratio=flags.trust_ratio, is_explicit=bool(flags.gate))
    if flags.gate:
        raise UsageError(
            "--gate found no thresholds: add a setting such as fail-above = 10 under "
            "[tool.jaxbench] in pyproject.toml"
        )
    return None


class ReportOutput:
    """The destination and format of a report.

    Construct it before measuring, so that an invalid output path fails early. An output path must
    not be one of `input_paths`.
    """

    def __init__(self, flags: argparse.Namespace, input_paths: Iterable[str] = ()) -> None:
        attribute_by_flag = {"--out": "out", "--save": "save", "--hlo-diff": "hlo_diff"}
        path_by_flag = {
            flag: getattr(flags, name, None) for flag, name in attribute_by_flag.items()
        }
        check_output_paths(path_by_flag, input_paths)
        self.paths = list(filter(None, path_by_flag.values()))  # every file that the command writes
        output_path = None if flags.out == "-" else flags.out
        self._file = None if output_path is None else Destination(output_path)
        self._color = flags.color
        suffix_format = _FORMAT_BY_SUFFIX.get(Path(output_path or "").suffix.lower())
        self.format = flags.format or suffix_format or flags.default_format
        self._max_bytes = flags.max_bytes or sys.maxsize
        if flags.max_bytes and self.format != "markdown":
            raise UsageError(f"--max-bytes requires --format markdown; got {self.format}")

    def write_report(
        self, build_document: Callable[[], Document], build_json: Callable[[], dict[str, Any]]
    ) -> None:
        """Write the report, calling only the builder that the format needs."""
        self.write(
            render_json(build_json())
            if self.format == "json"
            else self._render_document(build_document())
        )

    def write(self, text: str) -> None:
        if self._file:
            self._file.write(text)
        else:
            sys.stdout.flush()
            # Use a buffered stream, because a raw write to a pipe may be partial.
            with open(sys.stdout.fileno(), "w", encoding="utf-8", closefd=False) as stdout:
                write_output(stdout, text)

    def _render_document(self, document: Document) -> str:
        if self.format == "html":
            from jaxbench.report.render_html import render_html  # Jinja2 is slow to import.

            return render_html(document)
        if self.format == "markdown":
            return render_within_limit(document, render_markdown, self._max_bytes)
        is_terminal = not self._file and sys.stdout.isatty()
        use_color = self._color == "always" or (
            self._color == "auto" and should_use_color(is_terminal)
        )
        width = max(shutil.get_terminal_size().columns, document.width)
        return render_console(document, use_color, width if use_color and is_terminal else None)


def report_comparison(
    comparison: Comparison,
    thresholds: Thresholds | None,
    output: ReportOutput,
    was_measured: bool = False,
) -> int:
    """Check `comparison` against `thresholds`, write the report, and return the exit status.

    The status is 1 if the check fails. It is also 1 if a row failed and `was_measured` is True,
    which means that this command ran the cases. Raise UsageError if the check is inconclusive.
    Omit a check that passed if a row is "unconfirmed" and `thresholds.trust_ratio` is False,
    because that row has no confidence interval.
    """
    if comparison.record:
        require_metric(comparison.record, comparison.metric.name)
    gate = thresholds and evaluate_gate(comparison, thresholds)
    lacks_intervals = (
        thresholds and not thresholds.trust_ratio and "unconfirmed" in comparison.verdict_counts
    )
    if gate and gate.passed and lacks_intervals:
        gate = None
        print_message("the project's gate is not applied: it needs intervals")
    gated_comparison = replace(comparison, gate=gate) if gate else comparison
    if output.format == "commit":
        output.write(render_commit(gated_comparison))
    else:
        output.write_report(
            lambda: build_comparison_document(gated_comparison),
            lambda: serialize_comparison(gated_comparison),
        )
    if gate:
        if not gate.is_conclusive:
            raise UsageError(gate.message)
        print_message(gate.message)
    return int(bool((gate and not gate.passed) or (was_measured and comparison.failed_rows)))
