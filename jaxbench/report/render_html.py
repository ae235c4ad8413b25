"""Renders a document as a self-contained HTML file that needs no network access."""

from collections.abc import Callable
from typing import Any, TypeVar

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from jaxbench.report.document import Document, TableLine
from jaxbench.report.plot import (
    SATURATION_FACTOR,
    build_line_plot,
    build_roofline_plot,
    compute_cell_colour,
)
from jaxbench.text import escape_unprintable

T = TypeVar("T")

# These limits reduce the load time of a very large report. They remove no rows from its tables.
ROWS_PER_PAGE = 500
MAX_DRAWN_ELEMENTS = 20_000  # the cells of all matrices, or the markers of all charts
MAX_EXPANDED_PLOTS = 12  # a section with more plots is initially collapsed
MAX_LABELLED_POINTS = 40  # the number of numbered and listed points per roofline series


def render_html(document: Document) -> str:
    environment = Environment(
        loader=PackageLoader("jaxbench.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
    )
    environment.filters["insert_word_breaks"] = _insert_word_breaks
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    # The constants 20 and 30 are the fixed costs of a matrix and of a line chart.
    matrices = _select_within_budget(
        document.matrices,
        MAX_DRAWN_ELEMENTS,
        lambda matrix: len(matrix.rows) * len(matrix.columns) + 20,
    )
    charts = _select_within_budget(
        document.line_charts,
        MAX_DRAWN_ELEMENTS,
        lambda chart: sum(map(len, chart.series.values())) + 30,
    )
    return environment.get_template("report.html").render(
        document=document,
        matrices=matrices,
        plots=list(filter(None, map(build_line_plot, charts))),
        roofline=build_roofline_plot(document.roofline),
        omitted_chart_count=len(document.matrices)
        + len(document.line_charts)
        - len(matrices)
        - len(charts),
        tables=[(table, list(map(_serialize_line, table.lines))) for table in document.tables],
        compute_cell_colour=compute_cell_colour,
        saturation_factor=SATURATION_FACTOR,
        rows_per_page=ROWS_PER_PAGE,
        max_expanded_plots=MAX_EXPANDED_PLOTS,
        max_labelled_points=MAX_LABELLED_POINTS,
    )


def _insert_word_breaks(text: str) -> Markup:
    """Insert <wbr> after each "/", so that a name wraps between axes and not inside a number."""
    return Markup("/<wbr>").join(escape_unprintable(text).split("/"))


def _select_within_budget(items: list[T], budget: int, get_cost: Callable[[T], int]) -> list[T]:
    """Return `items` in order, skipping each item whose cost exceeds the remaining `budget`."""
    selected_items = []
    for item in items:
        if (cost := get_cost(item)) <= budget:
            selected_items.append(item)
            budget -= cost
    return selected_items


def _serialize_line(line: TableLine) -> list[Any]:
    """Return `line` as the array that templates/report.js unpacks."""

    def round_numbers(numbers: Any) -> Any:
        return numbers and [number and float(f"{number:.6g}") for number in numbers]

    cells = list(map(escape_unprintable, line.cells))
    text_fields = (
        escape_unprintable(line.note),
        line.highlight,
        line.category,
        escape_unprintable(line.group),
    )
    return [cells, round_numbers(line.sort_keys), *text_fields, round_numbers(line.speedup_bar)]
