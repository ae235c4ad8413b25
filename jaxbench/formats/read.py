"""Reads saved or pasted results in any supported format, ignoring the surrounding text."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from jaxbench.errors import UsageError
from jaxbench.formats.read_benchstat import parse_benchstat
from jaxbench.formats.read_commit import PastedReport, parse_commit_report
from jaxbench.formats.read_console import TABLE_HEADER, parse_console_tables
from jaxbench.formats.read_csv import parse_csv
from jaxbench.formats.read_json import parse_json
from jaxbench.formats.read_tables import ParsedRun, detect_side, join_tables
from jaxbench.formats.stored import convert_to_record, parse_paired_record, parse_search_record
from jaxbench.results.record import SIDES, Record
from jaxbench.results.rows import Run

MAX_INPUT_BYTES = 512 * 2**20
# The keys of a group, in the JSON of `tune`, that are needed to look up its best candidate.
WINNER_KEYS = ("family", "axes", "device", "jax", "best", "values", "is_confirmed")

# ANSI escape sequences, including colour codes whose ESC a log has replaced with visible text.
_ANSI_ESCAPE = re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]|\(B)|(?:\^\[|␛|←)\[[0-9;]*m")
_TABLE_START = re.compile(rf'"benchmarks": *\[|"?name"?[,;\t]"?iterations|{TABLE_HEADER.pattern}')


def describe_source(path: str) -> str:
    return "standard input" if path == "-" else path


def read_run(path: str) -> Run:
    """Read a single run from `path`, or from standard input if `path` is `-`."""
    with _add_source_to_errors(path):
        tables = _parse_tables(_read_normalized_text(path))
    return join_tables(tables, describe_source(path))


def read_sides(before_path: str, after_path: str) -> tuple[Run, Run]:
    """Read the before run and the after run.

    If a file's columns identify both sides, as in benchstat's output, use only the matching side.
    """
    runs = []
    for side, path in zip(SIDES, (before_path, after_path), strict=True):
        with _add_source_to_errors(path):
            tables = _parse_tables(_read_normalized_text(path))
        side_tables = [table for table in tables if table.side in (None, side)]
        runs.append(join_tables(side_tables or tables, describe_source(path)))
    return runs[0], runs[1]


def read_comparison(path: str) -> tuple[Run, Run] | Record | PastedReport:
    """Read a file that contains both sides of a comparison.

    Return a `Record` for the JSON of `ab`, a `PastedReport` for a commit message, and otherwise
    the before run and the after run.
    """
    source = describe_source(path)
    with _add_source_to_errors(path):
        text = _read_normalized_text(path)
        if (comparison := parse_paired_record(text) or parse_commit_report(text)) is not None:
            return comparison
        tables = _parse_tables(text)
    tables_by_side: dict[str | None, list[ParsedRun]] = {}
    side = None
    for table in tables:
        side = table.side or detect_side(table.preamble) or side
        tables_by_side.setdefault(side, []).append(table)
    if tables_by_side.keys() != {"before", "after"}:
        table_count = sum(map(len, tables_by_side.values()))
        description = (
            "only one table"
            if table_count == 1
            else f"{table_count} tables without before and after labels"
        )
        raise UsageError(
            f'{source} contains {description}. Pass two files, or put "Before:" above one table '
            'and "After:" above the other.'
        )
    return (
        join_tables(tables_by_side["before"], f'the "Before" part of {source}'),
        join_tables(tables_by_side["after"], f'the "After" part of {source}'),
    )


def read_record(path: str) -> Record:
    """Read the JSON that `run`, `ab` or `tune` saved.

    Accept a run without rows, because a shard may have no cases.
    """
    with _add_source_to_errors(path):
        text = _read_normalized_text(path)
        if (record := parse_paired_record(text) or parse_search_record(text)) is not None:
            return record
        if not (tables := parse_json(text, allow_empty=True)):
            raise UsageError("it is not the JSON of jaxbench run, ab or tune")
        if len(tables) > 1:
            raise UsageError(f"it contains {len(tables)} runs; save each run in a separate file")
        return convert_to_record(tables[0].run)


def read_winners(path: str) -> list[dict[str, Any]]:
    """Return the `WINNER_KEYS` of each group in a file that `tune` saved.

    The groups of the latest search precede the groups of earlier searches.
    """
    with _add_source_to_errors(path):
        try:
            content = json.loads(_read_normalized_text(path))
            groups = [*content["groups"], *content.get("earlier", [])]
            return [{key: group[key] for key in WINNER_KEYS} for group in groups]
        except (KeyError, TypeError, ValueError):
            raise UsageError("it is not the complete JSON of jaxbench tune") from None


@contextmanager
def _add_source_to_errors(path: str) -> Iterator[None]:
    """Prefix the message of any `UsageError` with "cannot read PATH: "."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"cannot read {describe_source(path)}: {error}") from None


def _read_normalized_text(path: str) -> str:
    """Read `path`, normalize its whitespace, and remove ANSI escapes and log prefixes."""
    text = _read_text(path)
    for substring, replacement in (
        ("\r\n", "\n"),
        ("\r", "\n"),
        ("\xa0", " "),
        ("\ufeff", ""),
        ("\u200b", ""),
    ):
        text = text.replace(substring, replacement)
    return _strip_log_prefix(_ANSI_ESCAPE.sub("", text))


def _parse_tables(text: str) -> list[ParsedRun]:
    """Return the tables in `text`, in the first format that matches. Raise if there are none."""
    tables = parse_json(text) or parse_csv(text) or parse_benchstat(text)
    if tables or (not parse_commit_report(text) and (tables := parse_console_tables(text))):
        return tables
    raise UsageError(_explain_missing_results(text))


def _read_text(path: str) -> str:
    """Read `path`, or standard input if `path` is `-`, and decode it in the detected encoding."""
    size_error = UsageError(f"it is larger than the limit of {MAX_INPUT_BYTES >> 20} MiB")
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
        elif (file := Path(path).expanduser()).stat().st_size > MAX_INPUT_BYTES:
            raise size_error
        else:
            with file.open("rb") as stream:
                data = stream.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise UsageError(error.strerror) from None
    if len(data) > MAX_INPUT_BYTES:
        raise size_error
    encodings = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_32", "cp1252"]
    if (charset_match := from_bytes(data, cp_isolation=encodings, threshold=10).best()) is None:
        raise UsageError("it is not text in UTF-8, UTF-16, UTF-32 or Windows-1252")
    return str(charset_match)


def _strip_log_prefix(text: str) -> str:
    """Remove a log or quotation prefix, such as a timestamp or "> ", from each line of `text`.

    The prefix is the text before the first table on that table's first line. Return `text`
    unchanged if the prefix is blank, exceeds 200 characters or contains "{", or if the following
    line has no matching prefix.
    """
    if not (table_start := _TABLE_START.search(text)):
        return text
    prefix = text[text.rfind("\n", 0, table_start.start()) + 1 : table_start.start()]
    if not prefix.strip() or len(prefix) > 200 or "{" in prefix:
        return text
    # Numbers in the prefix, such as a timestamp, and their padding vary between lines.
    parts = (
        r"\d++" if token.isdigit() else re.escape(token) for token in re.findall(r"\d+|\S", prefix)
    )
    pattern = re.compile("^" + "".join(rf"[ \t]*+{part}" for part in parts) + r"[ \t]?", re.M)
    next_line_start = text.find("\n", table_start.end()) + 1
    return (
        pattern.sub("", text) if next_line_start and pattern.match(text, next_line_start) else text
    )


def _explain_missing_results(text: str) -> str:
    """Return the error message for a `text` in which no parser found a table."""
    if not text.strip():
        return "it is empty"
    if '"search"' in text:
        return "it is the output of jaxbench tune; use jaxbench merge to render its report"
    if '"geomean"' in text or parse_commit_report(text):
        return "it is a comparison, not a run; pass it to jaxbench compare as the only file"
    if _TABLE_START.search(text):
        return "its table has no complete row"
    return "it contains no google_benchmark results as JSON, CSV or a console table"
