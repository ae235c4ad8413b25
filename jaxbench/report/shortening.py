"""Limits the size of a rendered report by omitting its least important content."""

from collections.abc import Callable
from dataclasses import replace

from jaxbench.errors import UsageError
from jaxbench.report.document import Document, Table, TableLine
from jaxbench.text import MAX_TEXT_LENGTH, format_count


def render_within_limit(
    document: Document, render: Callable[[Document], str], max_bytes: int
) -> str:
    """Return `render(document)`, with fewer rows and details if it would exceed `max_bytes`.

    Raise `UsageError` if the report exceeds `max_bytes` even with no rows.
    """
    text = render(document)
    max_rows = max((len(table.lines) for table in document.tables), default=0)
    max_rows = min(max_rows, max_bytes // 20)
    while len(text.encode()) > max_bytes:
        if max_rows < 0:
            raise UsageError(
                f"not even the report's summary fits in --max-bytes {max_bytes}; raise the limit"
            )
        text = render(_shorten_document(document, max_rows))
        max_rows = max_rows * 3 // 4 if max_rows else -1
    return text


def _shorten_document(document: Document, max_rows: int) -> Document:
    """Return `document` with at most `max_rows` rows per table, truncated text and no matrices.

    The limits on warnings, differences, notes and the command also scale with `max_rows`.
    """
    tables = [_limit_rows(table, max_rows) for table in document.tables]
    omitted_count = sum(len(table.lines) for table in document.tables[:1]) - max_rows
    omitted_text = (
        f"{format_count(omitted_count, 'row')} and some details"
        if omitted_count > 0
        else "some details"
    )
    return replace(
        document,
        title=_truncate_text(document.title),
        warnings=list(map(_truncate_text, document.warnings[: max_rows + 3])),
        differences=list(map(_truncate_text, document.differences[:max_rows])),
        summary=[(label, _truncate_text(text)) for label, text in document.summary],
        notes=[
            *map(_truncate_text, document.notes[: max_rows + 3]),
            f"Left out, to fit: {omitted_text}.",
        ],
        command=document.command if len(document.command) < 10 * max_rows else "",
        matrices=[],
        tables=[table for table in tables if table.lines],
    )


def _limit_rows(table: Table, max_rows: int) -> Table:
    """Return `table` with at most `max_rows` lines, in their original order.

    Select failures first, then regressions, improvements, other non-collapsible lines, and the
    rest. Within each class, prefer larger changes. Also truncate long cells and notes.
    """

    def compute_priority(line: TableLine) -> tuple[int, bool, float]:
        change = (
            abs(line.speedup_bar[0] - 1) / min(1, line.speedup_bar[0])
            if line.speedup_bar and line.speedup_bar[0] > 0
            else 0
        )
        return ("", "good", "bad", "failed").index(line.highlight), not line.is_collapsible, change

    ranked_items = sorted(
        enumerate(table.lines), key=lambda item: compute_priority(item[1]), reverse=True
    )
    kept_lines = (line for _, line in sorted(ranked_items[:max_rows], key=lambda item: item[0]))
    lines = [
        line._replace(cells=list(map(_truncate_text, line.cells)), note=_truncate_text(line.note))
        for line in kept_lines
    ]
    return replace(table, lines=lines)


def _truncate_text(text: str) -> str:
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:MAX_TEXT_LENGTH]}…"
