"""Collects the rows of `run` by case, and computes their aggregates."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxbench.commands.run.aggregates import combine_complexity_fits, compute_aggregates
from jaxbench.protocol import CaseDescriptor, TableRow
from jaxbench.redaction import redact_message
from jaxbench.results.record import CaseRecord
from jaxbench.results.rows import MAX_CALL_TIME_COUNT, NS_PER_UNIT, ROW_KEYS, Row, RowDetails


@dataclass(frozen=True)
class RepetitionOptions:
    """The values of the repetition flags. A family's own options override them."""

    repetition_count: int = 1
    report_aggregates_only: bool = False
    display_aggregates_only: bool = False
    dry_run: bool = False


class ResultAggregator:
    """A collector for the result rows of `cases`.

    `grid` describes the cases of all shards, and `cases` holds those of this shard. The family and
    instance indices of a row refer to `grid`.
    """

    def __init__(
        self,
        grid: Sequence[CaseDescriptor],
        cases: Sequence[CaseRecord],
        options: RepetitionOptions,
    ) -> None:
        self._descriptors = {descriptor.name: descriptor for descriptor in grid}
        self._options = options
        self.cases = {case.name: case for case in cases}
        # Maps each case name to (family index, instance index).
        self._case_indices: dict[str, tuple[int, int]] = {}
        names_by_family: dict[str, list[str]] = defaultdict(list)
        family_indices: dict[str, int] = {}
        for descriptor in grid:
            family_index = family_indices.setdefault(descriptor.family, len(family_indices))
            self._case_indices[descriptor.name] = (
                family_index,
                len(names_by_family[descriptor.family]),
            )
            names_by_family[descriptor.family].append(descriptor.name)
        for case in cases:  # the cases of a resumed run already have rows
            if self._descriptors[case.name].fits_complexity:
                # A complexity fit needs all cases of its family from one process. Discard the rows
                # of any repetition that was interrupted before its fit.
                fit_count = len(
                    self._list_fits(names_by_family[self._descriptors[case.name].family][-1])
                )
                case.trials = [
                    trial
                    for trial in case.trials
                    if all(row.aggregate or row.repetition_index < fit_count for row in trial.rows)
                ]

    def get_repetition_count(self, name: str) -> int:
        return (
            1
            if self._options.dry_run
            else self._descriptors[name].repetitions or self._options.repetition_count
        )

    def count_remaining_repetitions(self, name: str) -> int:
        """Return the number of repetitions left for the case `name`; 0 after a failure or skip."""
        rows = self._list_repetition_rows(name)
        return (
            0 if rows and rows[-1].real_ns is None else self.get_repetition_count(name) - len(rows)
        )

    def build_rows(self, name: str, reply: TableRow, process_id: str) -> list[Row]:
        """Convert `reply` to the rows of the next repetition of the case `name`.

        `process_id` identifies the worker process that timed the case.
        """
        descriptor, metadata, (json_row, *json_fit_rows) = (
            self._descriptors[name],
            reply.metadata,
            reply.rows or [{}],
        )
        fault_kind = metadata.fault.kind if metadata.fault else None
        counters = {key: value for key, value in json_row.items() if key not in ROW_KEYS} | {
            f"counter_{key}" if key in ROW_KEYS else key: value
            for key, value in reply.counters.items()
        }
        if metadata.compile_ns and not descriptor.is_test:
            counters |= metadata.compile_counters
            reply.counter_units.update(dict.fromkeys(metadata.compile_counters, "s"))
        details = RowDetails(
            descriptor.family,
            descriptor.axes,
            process_id,
            "wrong" if fault_kind == "wrong" else metadata.check,
            metadata.x64,
            metadata.matmul_precision,
            _subsample_times(reply.call_times_ns),
            metadata.notes,
            reply.counter_units,
            [key for key in (*reply.binary_counters, "peak_bytes") if key in counters],
            fault_kind,
            metadata.output_types,
            metadata.program,
            metadata.backward_program,
        )
        error_message = metadata.error if metadata.fault else json_row.get("error_message")
        max_error = metadata.fault.max_error if metadata.fault else metadata.max_error
        accuracy_counters = {} if max_error is None else {"max_error": max_error}
        row = Row(
            name,
            counters=accuracy_counters,
            error=error_message and redact_message(error_message),
            skip=metadata.skip and redact_message(metadata.skip),
            repetition_index=len(self._list_repetition_rows(name)),
            repetitions=self.get_repetition_count(name),
            family_index=self._case_indices[name][0],
            instance_index=self._case_indices[name][1],
            details=details,
        )
        if row.error is None and row.skip is None:
            row = replace(
                _replace_times(row, json_row, "real_time", "cpu_time"),
                iterations=json_row["iterations"],
                counters=dict(sorted((counters | accuracy_counters).items())),
                label=redact_message(json_row.get("label", ""), is_source_code=True),
            )
        return [row, *_build_fit_rows(row, descriptor, *json_fit_rows)] if json_fit_rows else [row]

    def list_case_rows(self, name: str, for_display: bool) -> list[Row]:
        """Return the repetition rows and the aggregate rows of the case `name`.

        If there are aggregates, `report_aggregates_only` omits the repetition rows, and so does
        `display_aggregates_only` if `for_display` is set. For the last case of a family, the result
        also includes the family's complexity fit, if any.
        """
        descriptor = self._descriptors[name]
        rows = self._list_repetition_rows(name)
        options = self._options
        report_aggregates_only = descriptor.report_aggregates_only
        display_aggregates_only = descriptor.display_aggregates_only
        if report_aggregates_only is None and display_aggregates_only is None:
            report_aggregates_only = options.report_aggregates_only
            display_aggregates_only = options.display_aggregates_only
        aggregate_rows, fits = compute_aggregates(rows), self._list_fits(name)
        if aggregate_rows and (report_aggregates_only or (for_display and display_aggregates_only)):
            rows = []
        return rows + aggregate_rows + (combine_complexity_fits(fits) if fits else [])

    def list_rows(self, for_display: bool = False) -> list[Row]:
        return [row for name in self.cases for row in self.list_case_rows(name, for_display)]

    def _list_repetition_rows(self, name: str) -> list[Row]:
        return [row for row in self.cases[name].rows if not row.aggregate]

    def _list_fits(self, name: str) -> list[tuple[Row, Row]]:
        """Return the (BigO, RMS) rows of each complexity fit stored with the case `name`."""
        rows = self.cases[name].rows
        rows_by_kind = ([row for row in rows if row.aggregate == kind] for kind in ("BigO", "RMS"))
        return list(zip(*rows_by_kind, strict=False))  # type: ignore[arg-type]


def _subsample_times(call_times_ns: Sequence[float]) -> list[int]:
    """Return at most MAX_CALL_TIME_COUNT evenly spaced items of `call_times_ns`, rounded."""
    count = min(len(call_times_ns), MAX_CALL_TIME_COUNT)
    return [round(call_times_ns[index * len(call_times_ns) // count]) for index in range(count)]


def _replace_times(row: Row, json_row: dict[str, Any], real_key: str, cpu_key: str) -> Row:
    """Return a copy of `row` with the times that `json_row` has under `real_key` and `cpu_key`."""
    unit = json_row["time_unit"]
    ns_per_unit = NS_PER_UNIT[unit]
    return replace(
        row,
        real_ns=json_row[real_key] * ns_per_unit,
        cpu_ns=json_row[cpu_key] * ns_per_unit,
        time_unit=unit,
    )


def _build_fit_rows(
    last_row: Row, descriptor: CaseDescriptor, big_o: Any, rms: Any
) -> tuple[Row, Row]:
    """Return the BigO and RMS rows of a complexity fit, from google_benchmark's JSON rows.

    `last_row` and `descriptor` belong to the last case of the family.
    """
    # google_benchmark names these rows after the family and its options, without the arguments.
    option_parts = [
        part for part in descriptor.name[len(descriptor.family) :].split("/") if _is_option(part)
    ]
    name = "/".join([descriptor.family, *option_parts])
    row = Row(name, repetitions=last_row.repetitions, family_index=last_row.family_index)
    coefficient_row = _replace_times(row, big_o, "real_coefficient", "cpu_coefficient")
    return (
        replace(coefficient_row, aggregate="BigO", big_o=big_o["big_o"]),
        replace(row, aggregate="RMS", real_ns=rms["rms"], cpu_ns=rms["rms"]),
    )


def _is_option(name_part: str) -> bool:
    """Return whether `name_part` of a case name is a family option instead of an argument."""
    return name_part.endswith("_time") or name_part.startswith(("min_", "iterations:", "repeats:"))
