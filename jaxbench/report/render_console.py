"""Renders a document as text. Without colour, the text is suitable for a commit message."""

import textwrap
import unicodedata
from collections.abc import Iterator

from jaxbench.report.document import Document, Matrix, Table
from jaxbench.text import escape_unprintable

# "good" is blue and "bad" is yellow, which colour-blind readers can distinguish.
_ANSI_STYLES = {"good": "1;34", "bad": "1;33", "failed": "1;7;31", "title": "1", "warning": "1;31"}
_COLUMN_GAP = "  "


def render_console(document: Document, use_colour: bool = False, width: int | None = None) -> str:
    page = _ConsolePage(width or document.width, use_colour)
    note_lines = [line for note in document.notes for line in page.wrap_text(note)]
    if document.command:
        note_lines.append(f"    {escape_unprintable(document.command)}")
    sections = [
        page.wrap_text(document.title, style="title"),
        [
            line
            for text in document.warnings
            for line in page.wrap_text(text, "WARNING: ", "warning")
        ],
        [
            line
            for text in document.differences
            for line in page.wrap_text(text, "Differs: ", "bad")
        ],
        page.render_summary(document.summary),
        note_lines,
        *(list(page.render_matrix(matrix)) for matrix in document.matrices),
        *(list(page.render_table(table)) for table in document.tables),
    ]
    return "\n\n".join("\n".join(map(str.rstrip, lines)) for lines in sections if lines) + "\n"


class _ConsolePage:
    """A renderer that converts the parts of a document to lines of at most `width` columns.

    A single word or table cell is never split, so a long one can make its line exceed `width`.
    """

    def __init__(self, width: int, use_colour: bool) -> None:
        self.width, self.use_colour = width, use_colour

    def apply_style(self, text: str, style: str) -> str:
        return f"\x1b[{_ANSI_STYLES[style]}m{text}\x1b[0m" if self.use_colour and style else text

    def wrap_text(self, text: str, prefix: str = "", style: str = "") -> list[str]:
        """Wrap `text` into lines. Start the first line with `prefix`, and indent the others."""
        lines = [prefix + escape_unprintable(text)]
        if len(lines[0]) > self.width:
            lines = textwrap.wrap(
                escape_unprintable(text),
                self.width,
                initial_indent=prefix,
                subsequent_indent=" " * len(prefix),
                break_long_words=False,
                break_on_hyphens=False,
            )
        return [self.apply_style(line, style) for line in lines]

    def render_summary(self, items: list[tuple[str, str]]) -> list[str]:
        label_width = max((len(label) for label, _ in items), default=0) + 2
        padded_items = (
            (f"{escape_unprintable(label)}:".ljust(label_width), text) for label, text in items
        )
        return [line for prefix, text in padded_items for line in self.wrap_text(text, prefix)]

    def render_matrix(self, matrix: Matrix) -> Iterator[str]:
        yield from self.wrap_text(matrix.title, style="title")
        yield from self.wrap_text(matrix.caption)
        rows = [[matrix.corner_label, *matrix.columns]]
        rows += [[label, *(cell.text for cell in cells)] for label, cells in matrix.rows]
        rows = [list(map(escape_unprintable, row)) for row in rows]
        styles: list[list[str]] = [[""] * len(rows[0])]
        styles += [["", *(cell.highlight for cell in cells)] for _, cells in matrix.rows]
        widths = _measure_columns(rows)
        for chunk_index, columns in enumerate(_split_columns(widths, self.width - widths[0])):
            if chunk_index:
                yield ""
            for row, row_styles in zip(rows, styles, strict=True):
                cells = (
                    self.apply_style(
                        _pad_text(row[column], widths[column], ">"), row_styles[column]
                    )
                    for column in (0, *columns)
                )
                yield _COLUMN_GAP.join(cells)

    def render_table(self, table: Table) -> Iterator[str]:
        """Yield the lines of `table`.

        If the table exceeds `width`, replace the last cell of each line with its `abbreviation`, if
        any. If the columns after the first leave fewer than 8 characters for the names, split them
        into several tables, each of which repeats the first column.
        """
        indent = _COLUMN_GAP if table.group_title else ""
        rows = [table.columns, *(line.cells for line in table.lines)]
        rows = [list(map(escape_unprintable, row)) for row in rows]
        title, widths = table.title, _measure_columns(rows)
        if sum(widths) + len(_COLUMN_GAP) * (len(widths) - 1) > self.width:
            for row, abbreviation in zip(
                rows[1:], (line.abbreviation for line in table.lines), strict=True
            ):
                if abbreviation:
                    row[-1], title = abbreviation, f"{table.title} (? marks what is unconfirmed)"
            widths = _measure_columns(rows)
        yield from self.wrap_text(title, style="title")
        for chunk_index, columns in enumerate(_split_columns(widths, self.width - 8)):
            if chunk_index:
                yield ""
            name_width = (
                self.width
                - len(indent)
                - sum(widths[column] + len(_COLUMN_GAP) for column in columns)
            )
            # A name wider than `name_width` goes on a separate line. If at least 20% of the names
            # are too wide, shrink the column to the width of its header.
            fitting_name_widths = [
                width for row in rows if (width := _measure_width(row[0])) <= name_width
            ]
            name_width = (
                max(fitting_name_widths)
                if len(fitting_name_widths) > 0.8 * len(rows)
                else _measure_width(rows[0][0])
            )
            group = ""
            for row, line in zip(rows, (None, *table.lines), strict=True):
                if line and table.group_title and line.group != group:
                    group = line.group
                    yield from self.wrap_text(group, style="title")
                name = row[0]
                if _measure_width(name) > name_width:
                    yield indent + name
                    name = ""
                value_cells = [
                    _pad_text(row[column], widths[column], table.alignments[column])
                    for column in columns
                ]
                text = _COLUMN_GAP.join([_pad_text(name, name_width, "<"), *value_cells]).rstrip()
                yield indent + self.apply_style(text, line.highlight if line else "")
                if line and line.note and chunk_index == 0:
                    yield from self.wrap_text(line.note, indent + "    ")


def align_columns(rows: list[list[str]], alignments: str) -> list[str]:
    """Return one line of padded cells per row. `alignments` has "<" or ">" for each column."""
    widths = _measure_columns(rows)
    return [_COLUMN_GAP.join(map(_pad_text, row, widths, alignments)) for row in rows]


def _measure_width(text: str) -> int:
    """Return the terminal width of `text`. A wide East Asian character takes two columns."""
    if text.isascii():
        return len(text)
    return len(text) + sum(
        char > "\u10ff" and unicodedata.east_asian_width(char) in "WF" for char in text
    )


def _pad_text(text: str, width: int, alignment: str) -> str:
    padding = " " * (width - _measure_width(text))
    return text + padding if alignment == "<" else padding + text


def _measure_columns(rows: list[list[str]]) -> list[int]:
    return [max(map(_measure_width, column)) for column in zip(*rows, strict=True)]


def _split_columns(widths: list[int], max_width: int) -> list[list[int]]:
    """Split the indices of all columns but the first into chunks that each fit `max_width`.

    A column that alone exceeds `max_width` forms its own chunk.
    """
    chunks: list[list[int]] = [[]]
    chunk_width = 0
    for index, width in enumerate(widths[1:], 1):
        chunk_width += width + len(_COLUMN_GAP)
        if chunk_width > max_width and chunks[-1]:
            chunks.append([])
            chunk_width = width + len(_COLUMN_GAP)
        chunks[-1].append(index)
    return chunks
