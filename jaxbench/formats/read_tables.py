"""Provides common functions for parsing text that contains several tables and other content."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from jaxbench.errors import UsageError
from jaxbench.results.rows import Row, Run

TRUNCATION_NOTE = "is truncated; only its complete rows were read"
_FIT_SUFFIXES = ("BigO", "RMS")

# A heading is "before" or "after" at the start of a line, optionally preceded by punctuation or a
# list number. A caption is either word anywhere in a line, if a colon follows within 40 characters.
_HEADING = re.compile(r"^[^\w\n]*+_*+(?:\d\. )?(before|after)(?![^\W_]|[./-]\w)", re.I | re.M)
_CAPTION = re.compile(r"(?<![\w/.-])(before|after)\b(?=[^:\n]{0,40}:)", re.I)


class ParsedRun(NamedTuple):
    """One table parsed from a text, and the information that identifies its side."""

    preamble: str  # the text between the previous table and this table
    run: Run
    side: str | None = None  # set if the table's columns identify the side


def detect_side(preamble: str) -> str | None:
    """Return the side, "before" or "after", that `preamble` names, or None if it names neither.

    If `preamble` has several headings or several captions, use the last one.
    """
    captions = _CAPTION.findall(preamble)
    # Without line breaks, the first word of `preamble` may be unrelated, so prefer a caption.
    labels = (_HEADING.findall(preamble) or captions) if "\n" in preamble else captions
    labels = labels or _HEADING.findall(preamble)
    return labels[-1].lower() if labels else None


def join_tables(tables: list[ParsedRun], source: str) -> Run:
    """Join `tables` with distinct cases, such as those of several bench files, into one run.

    Raise `UsageError`, naming `source`, if a row name occurs in two tables.
    """
    seen_names: set[str] = set()
    context: dict[str, Any] = {}
    for table in tables:
        names = dict.fromkeys(row.full_name for row in table.run.rows)
        if duplicate_name := next((name for name in names if name in seen_names), None):
            if {table.side or detect_side(table.preamble) for table in tables} >= {
                "before",
                "after",
            }:
                raise UsageError(
                    f'{source} contains a "Before" and an "After" table, but one run is expected. '
                    "To compare the tables, give that file alone to jaxbench compare."
                )
            raise UsageError(
                f"{source} contains several tables that reuse the name {duplicate_name!r}, so the "
                "row is ambiguous. Keep one table for each side."
            )
        seen_names.update(names)
        context = table.run.context | context
    rows = [row for table in tables for row in table.run.rows]
    return Run(
        context, rows, list(dict.fromkeys(note for table in tables for note in table.run.notes))
    )


def mark_aggregates(rows: list[Row]) -> list[Row]:
    """Return `rows` with `aggregate` set, for formats that mark aggregates only by a name suffix.

    A suffix is ambiguous, because a case may be named `norm_RMS` or `column_mean`. A complexity fit
    is a `_BigO` and an `_RMS` row that both lack an iteration count. Other aggregates require both
    of these conditions:

    - The `_stddev` row has the iteration count of the `_mean` row, or 0. Alternatively, the
      iteration count of the `_mean` row equals the case's number of repetitions, and exceeds 1.
    - The row itself has the iteration count of the `_mean` row, or 0.
    """
    iteration_counts = {row.name: row.iterations for row in rows if not row.aggregate}
    repetition_counts = Counter(row.name for row in rows)

    def mark_row(row: Row) -> Row:
        base_name, _, suffix = row.name.rpartition("_")
        if row.aggregate or not base_name or not suffix.isalnum():
            return row
        mean_iterations = iteration_counts.get(f"{base_name}_mean")
        has_aggregates = mean_iterations is not None and iteration_counts.get(
            f"{base_name}_stddev"
        ) in (mean_iterations, 0)
        has_aggregates = has_aggregates or mean_iterations == repetition_counts[base_name] > 1
        is_fit = suffix in _FIT_SUFFIXES and all(
            iteration_counts.get(f"{base_name}_{fit_suffix}") == 0 for fit_suffix in _FIT_SUFFIXES
        )
        if is_fit or (has_aggregates and row.iterations in (mean_iterations, 0)):
            return replace(row, name=base_name, aggregate=suffix)
        return row

    return [mark_row(row) for row in rows]


def get_line_number(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1
