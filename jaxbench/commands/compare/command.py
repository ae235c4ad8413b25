"""Compares saved or pasted results."""

import gc
from collections.abc import Sequence

from jaxbench.analysis.compare_paired import compare_paired_run
from jaxbench.analysis.compare_runs import compare_runs
from jaxbench.analysis.comparison import Comparison
from jaxbench.analysis.metrics import find_metric
from jaxbench.commands.compare.pasted import convert_pasted_report
from jaxbench.formats.read import (
    describe_source,
    read_comparison,
    read_sides,
)
from jaxbench.formats.read_commit import PastedReport
from jaxbench.results.record import Record
from jaxbench.stats.verdicts import DEFAULT_TOLERANCE


def compare_files(
    paths: Sequence[str], metric: str | None, better: str | None, tolerance: float | None
) -> Comparison:
    """Compare two runs, or the two sides in one file, and return the comparison.

    For a file that `ab` saved, `metric`, `better` and `tolerance` default to its saved values.
    """
    # The cyclic garbage collector would take a third of the time of a large report, and is not
    # needed because rows contain no reference cycles.
    gc.disable()
    results = read_comparison(paths[0]) if len(paths) == 1 else read_sides(*paths)
    if isinstance(results, Record):
        return compare_paired_run(results, metric, better, tolerance)
    source_names = [describe_source(path) for path in paths]
    if isinstance(results, PastedReport):
        return convert_pasted_report(results, source_names[0], metric)
    labels = (
        (source_names[0], source_names[1])
        if len(paths) > 1
        else (f"{source_names[0]}: before", "after")
    )
    selected_metric = find_metric(metric or "real_time", results, better)
    tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
    files = paths if len(paths) > 1 and "-" not in paths else ()
    return compare_runs(results[0], results[1], labels, selected_metric, tolerance, files)
