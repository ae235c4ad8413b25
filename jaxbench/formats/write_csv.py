"""Formats a run as google_benchmark's CSV."""

import csv
import io

from jaxbench.results.rows import NS_PER_UNIT, Row, Run

_COLUMNS = (
    *("name", "iterations", "real_time", "cpu_time", "time_unit", "bytes_per_second"),
    *("items_per_second", "label", "error_occurred", "error_message"),
)


def format_csv(run: Run) -> str:
    counter_names = sorted({name for row in run.rows for name in row.counters}.difference(_COLUMNS))
    columns = [*_COLUMNS, *counter_names]
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_escape_formula, columns))
    for cells in map(_build_cells, run.rows):
        writer.writerow(_escape_formula(cells.get(column)) for column in columns)
    return buffer.getvalue()


def _escape_formula(cell: object) -> object:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def _build_cells(row: Row) -> dict[str, object]:
    if row.real_ns is None or row.cpu_ns is None:
        has_failed = row.error is not None
        message = row.error if has_failed else row.skip
        return {
            "name": row.name,
            "error_occurred": str(has_failed).lower(),
            "error_message": message,
        }
    scale = 1 if row.is_fraction else NS_PER_UNIT[row.time_unit]
    return {
        **row.counters,
        "name": row.full_name,
        "iterations": row.iterations or None,
        "real_time": row.real_ns / scale,
        "cpu_time": row.cpu_ns / scale,
        "time_unit": None if row.is_fraction else row.big_o or row.time_unit,
        "label": " ".join(filter(None, [row.label, *(row.details.notes if row.details else [])])),
    }
