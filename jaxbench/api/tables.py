"""Convert the result of the `run` command to the result objects of the Python API."""

from collections.abc import Sequence
from statistics import median

from jaxbench.analysis.metrics import make_metric
from jaxbench.api.results import Measurement, Results
from jaxbench.commands.run.command import TableRun
from jaxbench.report.document import Document, Table, TableLine
from jaxbench.results.rows import Row, RowDetails, select_shown_counters
from jaxbench.text import format_count, format_quantity


def build_results(table_run: TableRun) -> Results:
    context, repetitions = table_run.record.contexts[0]["jaxbench"], table_run.options.repetitions
    method_note = (
        f"{f'Median and range over {repetitions} processes' if repetitions > 1 else 'One process'}"
        f" on {context['device']['kind']}, {format_count(context['threads']['cores'], 'core')}, "
        f"jax {context['versions']['jax']}."
    )

    def build_document(title: str, rows_per_case: Sequence[list[Row]]) -> Document:
        return Document(title, notes=[method_note], tables=[_build_table(rows_per_case)], width=100)

    measurements, errors, skipped = {}, {}, {}
    for case in table_run.record.cases:
        if failed_row := next((row for row in case.rows if row.error is not None), None):
            errors[case.name] = str(failed_row.error)
        elif untimed_row := next((row for row in case.rows if row.real_ns is None), None):
            skipped[case.name] = str(untimed_row.skip)
        else:
            json_text = table_run.format_rows(
                "json", table_run.aggregator.list_case_rows(case.name, for_display=False)
            )
            measurements[case.name] = _build_measurement(
                build_document(case.name, [case.rows]), json_text, case.rows
            )
    full_document = build_document(
        format_count(len(table_run.record.cases), "case"),
        [case.rows for case in table_run.record.cases],
    )
    return Results(
        full_document,
        table_run.format_rows("json", table_run.aggregator.list_rows()),
        measurements,
        errors,
        skipped,
    )


def _build_measurement(document: Document, json_text: str, rows: list[Row]) -> Measurement:
    """Return the `Measurement` of one case from its `rows`, of which there is one per process."""
    process_ns, cpu_ns = [row.real_ns or 0 for row in rows], median(row.cpu_ns or 0 for row in rows)
    counters = {key: median(row.counters.get(key, 0) for row in rows) for key in rows[0].counters}
    notes = list(dict.fromkeys(note for row in rows for note in row.notes))
    is_checked = (rows[0].details or RowDetails()).check == "passed"
    statistics = median(process_ns), cpu_ns, process_ns, counters
    return Measurement(document, json_text, rows[0].name, *statistics, is_checked, notes)


def _format_cells(rows: list[Row]) -> tuple[dict[str, str], str]:
    """Return `(cells_by_column, note)` for the case whose repetitions are `rows`."""
    for row in (row for row in rows if row.real_ns is None):
        return {"output": "skipped" if row.error is None else "failed"}, row.error or row.skip or ""
    measurement = _build_measurement(Document(""), "", rows)
    range_bounds = (
        format_quantity(aggregate(measurement.process_ns), "ns") for aggregate in (min, max)
    )
    cells = {
        "time": format_quantity(measurement.real_ns, "ns"),
        **({"range": " – ".join(range_bounds)} if len(rows) > 1 else {}),
        "CPU": format_quantity(measurement.cpu_ns, "ns"),
        **{
            key: format_quantity(measurement.counters[key], make_metric(key).unit)
            for key in select_shown_counters(measurement.counters)
        },
        "output": "checked" if measurement.is_checked else "unchecked",
    }
    return cells, "; ".join(measurement.notes)


def _build_table(rows_per_case: Sequence[list[Row]]) -> Table:
    cells_by_case = {rows[0].name: _format_cells(rows) for rows in rows_per_case}
    value_columns = dict.fromkeys(
        column for cells, _ in cells_by_case.values() for column in cells if column != "output"
    )
    columns = [*value_columns, "output"]
    lines = [
        TableLine([name, *(cells.get(column, "-") for column in columns)], note=note)
        for name, (cells, note) in cells_by_case.items()
    ]
    return Table("One call", ["case", *columns], "<" + ">" * len(columns), lines)
