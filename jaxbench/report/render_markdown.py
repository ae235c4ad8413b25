"""Renders a document as GitHub Flavored Markdown, for a pull request."""

import re
from collections.abc import Iterable, Iterator

from jaxbench.report.document import Document, Matrix, MatrixCell, Table, TableLine
from jaxbench.text import escape_unprintable, format_count

# An underscore inside a word is not markup, so it stays unescaped to keep the source readable.
_MARKUP = re.compile(r"[\\`*\[\]|~$#&<>@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)")
_REPLACEMENTS = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "<span>@</span>"}


def render_markdown(document: Document) -> str:
    sections = [
        f"### {_escape_text(document.title)}",
        *(f"> **Warning:** {_escape_text(warning)}" for warning in document.warnings),
        "\n".join(f"> - **Differs:** {_escape_text(text)}" for text in document.differences),
        "\n".join(
            f"- **{_escape_text(label)}:** {_escape_text(text)}" for label, text in document.summary
        ),
        *map(_escape_text, document.notes),
        f"    {escape_unprintable(document.command)}" if document.command else "",
        *map(_render_matrix, document.matrices),
        *(
            section
            for table in document.tables
            for section in _render_table(table.insert_group_column())
        ),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _escape_text(text: str) -> str:
    return _MARKUP.sub(
        lambda match: _REPLACEMENTS.get(match[0], "\\" + match[0]), escape_unprintable(text)
    )


def _render_cell(item: MatrixCell | TableLine, text: str) -> str:
    """Escape `text`. Make it bold if `item` is highlighted, unless it is empty or only dashes."""
    return f"**{_escape_text(text)}**" if item.highlight and text.strip("-") else _escape_text(text)


def _render_grid(columns: list[str], alignments: str, rows: Iterable[list[str]]) -> str:
    """Return a Markdown table. The cells in `rows` must already be escaped."""
    header_rows = [
        list(map(_escape_text, columns)),
        [":--" if alignment == "<" else "--:" for alignment in alignments],
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in (*header_rows, *rows))


def _render_matrix(matrix: Matrix) -> str:
    rows = (
        [_escape_text(label), *(_render_cell(cell, cell.text) for cell in cells)]
        for label, cells in matrix.rows
    )
    columns = [matrix.corner_label, *matrix.columns]
    grid = _render_grid(columns, ">" * len(columns), rows)
    return f"#### {_escape_text(matrix.title)}\n\n{_escape_text(matrix.caption)}\n\n{grid}"


def _render_table(table: Table) -> Iterator[str]:
    """Yield the heading, the visible rows, and the collapsed rows in a <details> element."""
    yield f"#### {_escape_text(table.title)}"
    visible_lines = [
        line for line in table.lines if not (line.is_collapsible or table.is_collapsed)
    ]
    collapsed_lines = [line for line in table.lines if line.is_collapsible or table.is_collapsed]
    if visible_lines:
        yield _render_lines(table, visible_lines)
    if collapsed_lines:
        summary = format_count(len(collapsed_lines), "row") + (
            "" if table.is_collapsed else " with no change shown"
        )
        yield (
            f"<details><summary>{summary}</summary>\n\n"
            f"{_render_lines(table, collapsed_lines)}\n\n</details>"
        )


def _render_lines(table: Table, lines: list[TableLine]) -> str:
    rows = [
        [*map(_escape_text, line.cells[:-1]), _render_cell(line, line.cells[-1])] for line in lines
    ]
    if not any(line.note for line in lines):
        return _render_grid(table.columns, table.alignments, rows)
    rows_with_notes = (
        [*row, _escape_text(line.note)] for row, line in zip(rows, lines, strict=True)
    )
    return _render_grid([*table.columns, "note"], table.alignments + "<", rows_with_notes)
