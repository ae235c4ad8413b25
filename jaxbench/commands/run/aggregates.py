"""Compute google_benchmark's aggregate rows over repetitions that ran in different processes."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from jaxbench.results.rows import Row


def _compute_coefficient_of_variation(values: Sequence[float]) -> float:
    mean = statistics.fmean(values)
    return statistics.stdev(values) / mean if mean else 0.0


_STATISTICS: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "stddev": statistics.stdev,
    "cv": _compute_coefficient_of_variation,
}


def compute_aggregates(rows: Sequence[Row]) -> list[Row]:
    """Return the mean, median, stddev and cv rows for the repetitions of one case.

    Return an empty list if `rows` has fewer than two repetitions, or if any has no time.
    """
    if len(rows) < 2 or any(row.real_ns is None for row in rows):
        return []
    return [
        replace(_combine_rows(rows, statistic), aggregate=name, iterations=len(rows))
        for name, statistic in _STATISTICS.items()
    ]


def combine_complexity_fits(fits: Sequence[tuple[Row, Row]]) -> list[Row]:
    """Average `fits`, a (BigO, RMS) pair of rows per process, into one BigO and one RMS row.

    Only the fits with the most common complexity class are used. A least-squares coefficient is
    linear in the times, so the mean of the coefficients equals one fit to the pooled times.
    """
    complexity = statistics.mode(big_o_row.big_o for big_o_row, _ in fits)
    matching_fits = [fit for fit in fits if fit[0].big_o == complexity]
    return [_combine_rows(rows, statistics.fmean) for rows in zip(*matching_fits, strict=True)]


def _combine_rows(rows: Sequence[Row], statistic: Callable[[Sequence[float]], float]) -> Row:
    """Return a row whose times and counters are the result of `statistic` over `rows`."""

    def apply_statistic(values: list[float | None]) -> float:
        """Return `statistic` of `values`, or NaN if any value is missing or not finite."""
        finite_values = [value for value in values if value is not None and math.isfinite(value)]
        return statistic(finite_values) if len(finite_values) == len(values) else math.nan

    first_row = rows[0]
    return replace(
        first_row,
        real_ns=apply_statistic([row.real_ns for row in rows]),
        cpu_ns=apply_statistic([row.cpu_ns for row in rows]),
        counters={
            name: apply_statistic([row.counters.get(name) for row in rows])
            for name in first_row.counters
        },
        label=first_row.label if all(row.label == first_row.label for row in rows) else "",
        details=first_row.details and replace(first_row.details, process=None, samples_ns=[]),
    )
