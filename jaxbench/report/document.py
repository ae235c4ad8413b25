"""Defines a format-independent report of text, tables and charts. No string contains markup."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from jaxbench.text import format_quantity

Highlight = Literal["", "good", "bad", "failed"]
NamedValues = tuple[str, Mapping[str, float | None]]  # a case's name, and its values by key

MAX_ROOFLINE_POINTS = 2000  # per series
_MAX_UTILIZATION = 1e12  # a roofline chart omits points above this, or below its inverse


class TableLine(NamedTuple):
    """One row of a `Table`."""

    cells: list[str]
    sort_keys: list[float | None] | None = None  # one per cell; None sorts by the cell's text
    note: str = ""
    highlight: Highlight = ""
    category: str = ""  # the value that the HTML table's filter menu matches
    is_collapsible: bool = False  # the row reports no change, so a renderer may collapse it
    group: str = ""  # the subheading under which the row is listed
    abbreviation: str = ""  # replaces the last cell if the console table is too wide
    speedup_bar: tuple[float, ...] = ()  # (), (speedup,) or (speedup, lower bound, upper bound)


@dataclass(frozen=True)
class Table:
    """A table whose rows may be grouped under subheadings."""

    title: str
    columns: list[str]
    alignments: str  # "<" or ">" for each column
    lines: list[TableLine]
    group_title: str = ""  # the heading of the group column; empty if the lines have no groups
    is_collapsed: bool = False
    primary_column: int = -1  # the index of the column that a narrow HTML page shows first

    def insert_group_column(self) -> "Table":
        """Return a copy with the groups as the first column, for formats without subheadings.

        Return this table if it has no groups.
        """
        if not self.group_title:
            return self
        lines = [
            line._replace(
                cells=[line.group, *line.cells],
                sort_keys=line.sort_keys and [None, *line.sort_keys],
            )
            for line in self.lines
        ]
        columns = [self.group_title, *self.columns]
        return replace(self, columns=columns, alignments="<" + self.alignments, lines=lines)


class MatrixCell(NamedTuple):
    """One cell of a `Matrix`."""

    text: str
    speedup: float | None = None  # determines the colour in a heat map
    highlight: Highlight = ""
    tooltip: str = ""


@dataclass(frozen=True)
class Matrix:
    """Results indexed by two axes. The HTML report renders a matrix as a heat map."""

    title: str
    caption: str
    corner_label: str  # the text of the top left cell
    columns: list[str]
    rows: list[tuple[str, list[MatrixCell]]]  # each row's label and cells


@dataclass(frozen=True)
class LineChart:
    """A chart of values against problem size. Only the HTML report renders it."""

    title: str
    axis: str  # the name of the size axis
    unit: str  # the unit of the values
    series: dict[str, list[tuple[float, float]]]  # (size, value) points by series name


class RooflinePoint(NamedTuple):
    """A case on the roofline chart, with its fractions of peak bandwidth and of peak FLOP/s."""

    name: str
    memory_utilization: float
    compute_utilization: float


@dataclass(frozen=True)
class Document:
    """A complete report, which each renderer converts to its output format."""

    title: str
    warnings: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    summary: list[tuple[str, str]] = field(default_factory=list)  # (label, text) pairs
    notes: list[str] = field(default_factory=list)
    command: str = ""
    matrices: list[Matrix] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    line_charts: list[LineChart] = field(default_factory=list)
    roofline: dict[str, list[RooflinePoint]] = field(default_factory=dict)  # by series; HTML only
    series_data: dict[str, Any] | None = None  # the input of templates/series.js
    width: int = 72  # the line width of console output; the default fits a commit message


def build_values_table(title: str, cases: Iterable[NamedValues], units: Mapping[str, str]) -> Table:
    """Return a table with one line per case, and one column per key of `units`."""
    lines = []
    for name, values_by_key in cases:
        values = list(map(values_by_key.get, units))
        lines.append(
            TableLine([name, *map(format_quantity, values, units.values())], [None, *values])
        )
    return Table(title, ["case", *units], "<" + ">" * len(units), lines)


def drop_empty_tables(*tables: Table) -> list[Table]:
    return [table for table in tables if table.lines]


def select_roofline_points(cases: Iterable[NamedValues]) -> list[RooflinePoint]:
    """Return a point for each case whose memory and compute utilization are both in range.

    A case has both counters only if it declares bytes and FLOPs. Return at most
    `MAX_ROOFLINE_POINTS` points.
    """
    points = []
    for name, counters in cases:
        utilizations = counters.get("memory_share") or 0, counters.get("compute_share") or 0
        if all(1 / _MAX_UTILIZATION < value < _MAX_UTILIZATION for value in utilizations):
            points.append(RooflinePoint(name, *utilizations))
    return points[:MAX_ROOFLINE_POINTS]
