"""Parses google_benchmark's CSV, including files that a spreadsheet has saved again."""

import csv
import io
import math
import re
from collections.abc import Callable
from itertools import pairwise

from jaxbench.errors import UsageError
from jaxbench.formats.read_tables import (
    TRUNCATION_NOTE,
    ParsedRun,
    get_line_number,
    mark_aggregates,
)
from jaxbench.results.rows import NS_PER_UNIT, Row, Run

_TIME_COLUMN_PATTERN = re.compile(
    r'([,;\t|]) *+"? *+(?:real|cpu)[_ ]time *+"? *+(?=[,;\t|]|$)', re.I | re.M
)
_TEXT_COLUMNS = ("name", "time_unit", "label", "error_occurred", "error_message", "")
_TIME_COLUMNS = ("iterations", "real_time", "cpu_time")
_STANDARD_COLUMNS = (*_TEXT_COLUMNS, *_TIME_COLUMNS, "bytes_per_second", "items_per_second")
# The apostrophe that prevents a spreadsheet from evaluating text as a formula.
_FORMULA_ESCAPE = re.compile(r"^'(?=[=+\-@])")
_NUMBER_PATTERNS = {  # keyed by decimal mark
    mark: re.compile(
        rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{separator} '\u202f\u2019]\d{{3}})+|\d*)(?:[{mark}]\d*)?"
        r"(?<=[\d.,])(?:e[-+]?\d+)?|nan|inf)",
        re.I,
    )
    for mark, separator in (".,", ",.")
}

CsvRecord = dict[str, str]  # one line's cells, by column name


def parse_csv(text: str) -> list[ParsedRun]:
    """Return each CSV table in `text` that has at least one row."""
    headers = _find_headers(text)
    tables, preamble = [], text[: headers[0][0]] if headers else ""
    for (start, delimiter), (stop, _) in pairwise([*headers, (len(text), "")]):
        try:
            run, trailing_text = _parse_table(text[start:stop], delimiter)
        except csv.Error as error:
            raise UsageError(
                f"the CSV table at line {get_line_number(text, start)} is invalid: {error}"
            ) from None
        if run.rows:
            tables.append(ParsedRun(preamble, run))
        preamble = trailing_text
    return tables


def _find_headers(text: str) -> list[tuple[int, str]]:
    """Return the start offset and the delimiter of each header line."""
    headers, offset = [], 0
    while match := _TIME_COLUMN_PATTERN.search(text, offset):
        start = text.rfind("\n", 0, match.start()) + 1
        offset = text.find("\n", match.end()) + 1 or len(text)
        if re.search(r"\bname\b", text[start:offset], re.I):
            headers.append((start, match[1]))
    return headers


def _parse_table(text: str, delimiter: str) -> tuple[Run, str]:
    """Return the table at the start of `text`, and the text after its last row."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    columns = [_normalize_column_name(cell.strip()) for cell in next(reader)]
    for required_column in ("name", "real_time"):
        if required_column not in columns:
            raise UsageError(f"its CSV has no {required_column} column")
    if duplicate_column := next(
        (name for name in columns if name and columns.count(name) > 1), None
    ):
        raise UsageError(f"its CSV has several {duplicate_column} columns; keep one")
    # Early versions of google_benchmark write no time_unit column. The first five column names
    # identify their files.
    if "time_unit" not in columns and columns[:5] != ["name", *_TIME_COLUMNS, "bytes_per_second"]:
        raise UsageError("its CSV has no time_unit column")
    records: list[CsvRecord] = []
    trailing_lines: list[str] = []
    notes, expected_cell_count = [], 0
    newline_count, unterminated_line = text.count("\n"), text.rpartition("\n")[2]
    for cells in reader:
        record = dict(zip(columns, map(str.strip, cells), strict=False))
        has_missing_cells = len(cells) < expected_cell_count and not _is_failed_or_skipped(record)
        starts_like_row = (
            unterminated_line.startswith('"') or record.get("iterations", "").isdigit()
        )
        if reader.line_num > newline_count and has_missing_cells and starts_like_row:
            notes.append(TRUNCATION_NOTE)
            break
        if _is_row(record, columns):
            records.append(record)
            trailing_lines.clear()
            expected_cell_count = (
                expected_cell_count if _is_failed_or_skipped(record) else len(cells)
            )
        else:
            trailing_lines.append(" ".join(cells))
    parse_number = _make_number_parser(records)
    rows = mark_aggregates([_parse_row(record, parse_number) for record in records])
    return Run({}, rows, notes), "\n".join(trailing_lines) + "\n"


def _normalize_column_name(title: str) -> str:
    """Return the standard column name for `title`, such as "real_time" for "Real Time".

    Any other `title` is a counter's name, and is returned without its formula escape.
    """
    normalized_name = title.lower().replace(" ", "_")
    return (
        normalized_name if normalized_name in _STANDARD_COLUMNS else _FORMULA_ESCAPE.sub("", title)
    )


def _is_failed_or_skipped(record: CsvRecord) -> bool:
    error_flag = record.get("error_occurred", "").lower()
    return error_flag == "true" or (error_flag != "" and not record.get("real_time"))


def _is_row(record: CsvRecord, columns: list[str]) -> bool:
    """Return whether `record` is a result row, and not a log line that contains delimiters."""
    if not record.get("name"):
        return False
    if record.get("time_unit") in NS_PER_UNIT:
        return True
    if record.get("error_occurred", "").lower() in ("true", "false"):
        return True
    times = [record.get(key, "") for key in ("real_time", "cpu_time") if key in columns]
    has_numeric_times = all(
        any(pattern.fullmatch(time) for pattern in _NUMBER_PATTERNS.values()) for time in times
    )
    return has_numeric_times and ("time_unit" in record or "time_unit" not in columns)


def _make_number_parser(records: list[CsvRecord]) -> Callable[[str], float]:
    """Return a number parser for the decimal mark that is consistent with all `records`.

    The parser returns NaN for a cell that is not a number. Raise `UsageError` if a number contains
    a comma, and `records` do not determine a unique decimal mark.
    """
    cell_locations = {
        cell: (record["name"], key)
        for record in records
        for key, cell in record.items()
        if cell and key not in _TEXT_COLUMNS
    }
    numbers_by_mark = {
        mark: set(filter(pattern.fullmatch, cell_locations))
        for mark, pattern in _NUMBER_PATTERNS.items()
    }
    numbers = numbers_by_mark["."] | numbers_by_mark[","]
    consistent_marks = [mark for mark in numbers_by_mark if numbers_by_mark[mark] == numbers]
    cell_with_comma = min((cell for cell in numbers if "," in cell), default=None)
    if cell_with_comma and len(consistent_marks) != 1:
        name, key = cell_locations[cell_with_comma]
        raise UsageError(
            f"the comma in {cell_with_comma!r} ({key} of {name}) could mark decimals or thousands. "
            "Save the numbers with a decimal point and no separators."
        )
    decimal_mark = consistent_marks[0] if consistent_marks else "."
    translation = str.maketrans(dict.fromkeys(".,' \u202f\u2019", "") | {decimal_mark: "."})

    def parse_number(cell: str) -> float:
        try:
            return (
                float(cell.translate(translation))
                if cell in numbers_by_mark[decimal_mark]
                else math.nan
            )
        except ValueError:
            return math.nan

    return parse_number


def _parse_row(record: CsvRecord, parse_number: Callable[[str], float]) -> Row:
    name, label, message = (
        _FORMULA_ESCAPE.sub("", record.get(key, "")) for key in ("name", "label", "error_message")
    )
    if _is_failed_or_skipped(record):
        is_skipped = record["error_occurred"].lower() in ("false", "0")
        return Row(name, skip=message) if is_skipped else Row(name, error=message)
    unit = record.get("time_unit", "ns")
    base_name, _, suffix = name.rpartition("_")
    is_aggregate = unit not in NS_PER_UNIT  # a case always has a time unit
    if is_aggregate and suffix not in ("BigO", "RMS") and (unit or suffix != "cv"):
        raise UsageError(f"the time_unit of {name}, {unit!r}, is not ns, us, ms or s")
    real_time, cpu_time = (parse_number(record.get(key, "")) for key in ("real_time", "cpu_time"))
    if math.isnan(real_time) and "nan" not in record.get("real_time", "").lower():
        raise UsageError(f"the real_time of {name}, {record.get('real_time')!r}, is not a number")
    scale = NS_PER_UNIT.get(unit, 1)
    iterations = parse_number(record.get("iterations", ""))
    return Row(
        name=base_name if is_aggregate else name,
        real_ns=real_time * scale,
        cpu_ns=cpu_time * scale,
        iterations=int(iterations) if math.isfinite(iterations) else 0,
        time_unit=unit if unit in NS_PER_UNIT else "ns",
        counters={
            key: value
            for key, cell in record.items()
            if cell and key not in _TEXT_COLUMNS and key not in _TIME_COLUMNS
            if not math.isnan(value := parse_number(cell))
        },
        label=label,
        aggregate=suffix if is_aggregate else None,
        big_o=unit if is_aggregate and suffix == "BigO" else None,
    )
