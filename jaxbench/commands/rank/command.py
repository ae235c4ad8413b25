"""Ranks the cases of a saved or pasted run."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxbench.analysis.cases import group_rows_by_case
from jaxbench.analysis.grids import parse_grid_point
from jaxbench.analysis.metrics import find_metric
from jaxbench.commands.rank.ranking import Ranking, rank_cases
from jaxbench.errors import UsageError
from jaxbench.formats.read import describe_source, read_run
from jaxbench.sides.targets import NameFilter
from jaxbench.stats.verdicts import DEFAULT_TOLERANCE


@dataclass(frozen=True)
class RankOptions:
    """The options of `rank`. Each field has the name of its flag."""

    results: str  # the path of the results file, or - for standard input
    benchmark_filter: str = ""
    by: Sequence[str] = ()  # the axes whose values are the variants
    metric: str = "real_time"
    better: str | None = None
    all: bool = False  # whether to rank all cases as one group
    baseline: str | None = None
    rival: str | None = None  # the only variant to compare with `baseline`
    tolerance: float = DEFAULT_TOLERANCE


def rank_results(options: RankOptions) -> Ranking:
    name_filter = NameFilter(options.benchmark_filter)
    run, label = read_run(options.results), describe_source(options.results)
    cases = [case for case in group_rows_by_case(run).values() if name_filter.matches(case.name)]
    if not cases:
        raise UsageError(f"no case in {label} matches {options.benchmark_filter or '.'!r}")
    axes = list(dict.fromkeys(axis.strip() for text in options.by for axis in text.split(",")))
    if not axes and any("impl" in parse_grid_point(case.name, case.details).axes for case in cases):
        axes = ["impl"]
    metric = find_metric(options.metric, [run], options.better)
    variant_axes, variant_names = None if options.all else axes, (options.baseline, options.rival)
    ranking = rank_cases(cases, label, variant_axes, metric, *variant_names, options.tolerance)
    ranking.warnings.extend(f"The run {note}." for note in run.notes)
    return ranking
