"""Rank variants of the same computation from best to worst."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from jaxbench.analysis.cases import CaseFault, CaseRows
from jaxbench.analysis.compare_runs import compare_matched_cases
from jaxbench.analysis.comparison import ComparisonRow
from jaxbench.analysis.grids import (
    FamilyGrid,
    GridPoint,
    build_family_grids,
    format_axis_title,
    parse_grid_point,
)
from jaxbench.analysis.metrics import WALL_TIME, Metric
from jaxbench.commands.rank.dispersion import Dispersion, compute_dispersion
from jaxbench.errors import UsageError, suggest_choice
from jaxbench.stats.verdicts import DEFAULT_TOLERANCE, classify_interval

_OUTCOMES = ("better", "level", "worse")  # "level" means equal within the tolerance.


@dataclass(frozen=True, slots=True)
class RankedVariant:
    """One variant of a ranking group, with its statistics."""

    label: str
    case: CaseRows
    fault: CaseFault | None
    mean_ns: float | None = None  # None if and only if `fault` is set.
    score: float = 0  # The mean of the ranking metric, or 0 if `fault` is set.
    dispersion: Dispersion = Dispersion()  # noqa: RUF009 (immutable)
    call_count: int = 0  # The number of call times from which `dispersion` was computed.


@dataclass(frozen=True)
class RankingGroup:
    """Variants that are ranked against each other."""

    name: str
    grid_point: GridPoint
    variants: dict[str, RankedVariant]  # Keyed by label, in the order of the results.
    metric: Metric
    tolerance: float
    is_comparable: bool  # True if the variants are known to perform the same computation.

    @property
    def ranked_variants(self) -> list[RankedVariant]:
        """The variants from best to worst, followed by those that have a fault."""
        sign = -1 if self.metric.higher_is_better else 1
        return sorted(
            self.variants.values(), key=lambda variant: (bool(variant.fault), sign * variant.score)
        )

    @cached_property
    def best_variants(self) -> list[RankedVariant]:
        """The variants within `tolerance` of the best score. Empty unless `is_comparable`."""
        timed_variants = (
            [variant for variant in self.ranked_variants if not variant.fault]
            if self.is_comparable
            else []
        )
        return [
            variant
            for variant in timed_variants
            if self._is_tied(variant.score, timed_variants[0].score)
        ]

    @property
    def winner(self) -> RankedVariant | None:
        """The best variant, or None if there is a tie or no variant is ranked."""
        return self.best_variants[0] if len(self.best_variants) == 1 else None

    def _is_tied(self, score: float, best_score: float) -> bool:
        return (
            classify_ratio(score / best_score, self.tolerance) == "level"
            if best_score
            else not score
        )


@dataclass(frozen=True)
class BaselineComparison:
    """The comparison of one variant with the baseline, with one row per group."""

    variant: str
    baseline: str
    rows: list[ComparisonRow]  # Worst first. Each ratio is variant / baseline.
    outcome_counts: dict[str, int]  # The number of rows with each of `_OUTCOMES`.


class Crossover(NamedTuple):
    """A change of the best variant between two sizes. The field names are JSON report keys."""

    name: str  # The case name without `axis`.
    axis: str
    last_size: str  # The label of `axis` just before the change.
    last_winner: str  # The best variant at `last_size`.
    next_size: str  # The label of `axis` just after the change.
    next_winner: str  # The best variant at `next_size`. Tied variants are joined with " or ".


@dataclass(frozen=True)
class Ranking:
    """The ranked groups of one run, with their baseline comparisons and crossovers."""

    label: str
    axis: str | None  # The axis that distinguishes the variants, or a comma-separated list of axes.
    metric: Metric
    tolerance: float
    groups: list[RankingGroup]
    families: list[FamilyGrid[RankingGroup]]
    baseline_comparisons: list[BaselineComparison]
    crossovers: list[Crossover]
    warnings: list[str]


def rank_cases(
    cases: list[CaseRows],
    label: str,
    axes: Sequence[str] | None,
    metric: Metric = WALL_TIME,
    baseline: str | None = None,
    selected_variant: str | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
) -> Ranking:
    """Rank each group of `cases` that differ only in `axes`, which may include "family".

    If `axes` is None, all cases form one group. If it is empty, the cases are listed without a
    winner, unless `baseline` or `selected_variant` is given, in which case they form one group.

    `label` names the run. `baseline` is the label of the variant with which the others are
    compared. `selected_variant` restricts those comparisons to the variant with that label.
    """
    is_comparable = axes is None or bool(axes or baseline or selected_variant)
    groups = []
    for grid_point, group_cases in _group_cases(cases, axes, is_comparable):
        variants = {name: _build_variant(name, case, metric) for name, case in group_cases.items()}
        groups.append(
            RankingGroup(
                grid_point.format_name_without(),
                grid_point,
                variants,
                metric,
                tolerance,
                is_comparable,
            )
        )
    axis, warnings = ", ".join(axes or ()) or None, []
    if omitted_count := len(cases) - sum(len(group.variants) for group in groups):
        warnings.append(
            f"Omitted {omitted_count:,} of {len(cases):,} cases that have no {axis} axis."
        )
    if not is_comparable:
        warnings.append(
            "No winner: with no impl axis, these may be different problems. Name the variants with "
            "--by AXIS or --by family, or rank them all with --all."
        )
    families = build_family_grids((group.grid_point, group) for group in groups)
    needs_baseline = is_comparable and (len(groups) > 1 or baseline or selected_variant)
    comparisons = (
        _compare_with_baseline(groups, baseline, selected_variant, metric, tolerance)
        if needs_baseline
        else []
    )
    crossovers = [crossover for family in families for crossover in _find_crossovers(family)]
    return Ranking(
        label, axis, metric, tolerance, groups, families, comparisons, crossovers, warnings
    )


def classify_ratio(cost_ratio: float, tolerance: float) -> str:
    """Return "level" if `cost_ratio` is within `tolerance` of 1, and else "worse" or "better"."""
    verdict = classify_interval(cost_ratio, cost_ratio, tolerance)
    return {"same": "level", "slower": "worse", "faster": "better"}[verdict]


def _group_cases(
    cases: list[CaseRows], axes: Sequence[str] | None, is_comparable: bool
) -> list[tuple[GridPoint, dict[str, CaseRows]]]:
    """Group the `cases` that differ only in `axes`, omitting any case that lacks one of `axes`.

    Return each group's grid point and its cases by variant label. If `axes` is None or empty and
    `is_comparable` is true, all cases form one group. Raise `UsageError` for an axis that no case
    has.
    """
    if not axes and is_comparable:
        return [(GridPoint("all", {}), {case.name: case for case in cases})]
    grid_points = [parse_grid_point(case.name, case.details) for case in cases]
    keys_by_title = {
        format_axis_title(key): key for grid_point in grid_points for key in grid_point.axes
    }
    for axis in (axis for axis in axes or () if axis not in keys_by_title and axis != "family"):
        raise UsageError(
            f"no case has an axis {axis!r}.{suggest_choice(axis, [*keys_by_title, 'family'])}"
        )
    # The empty key represents the family.
    axis_keys = [keys_by_title.get(axis, "") for axis in axes or ["family"]]
    groups: dict[str, tuple[GridPoint, dict[str, CaseRows]]] = {}
    for case, (family, case_axes) in zip(cases, grid_points, strict=True):
        if all(key in case_axes for key in axis_keys if key):
            group_axes = {key: label for key, label in case_axes.items() if key not in axis_keys}
            grid_point = GridPoint("*" if "" in axis_keys else family, group_axes)
            cases_by_label = groups.setdefault(grid_point.format_name_without(), (grid_point, {}))[
                1
            ]
            label = "/".join(case_axes.get(key, family) for key in axis_keys)
            # A label repeats if a case was also timed with another clock; use the full name then.
            cases_by_label[label if axes and label not in cases_by_label else case.name] = case
    return list(groups.values())


def _build_variant(label: str, case: CaseRows, metric: Metric) -> RankedVariant:
    fault, mean_ns, score = case.fault, case.compute_mean(WALL_TIME), case.compute_mean(metric)
    if fault or not mean_ns or mean_ns < 1e-60:
        return RankedVariant(label, case, fault or ("skipped", "the wall time is zero"))
    if score is None:
        return RankedVariant(label, case, ("skipped", f"no value for {metric.name}"))
    call_times_ns = [
        time_ns for row in case.rows if row.details for time_ns in row.details.samples_ns
    ]
    return RankedVariant(
        label, case, None, mean_ns, score, compute_dispersion(call_times_ns), len(call_times_ns)
    )


def _compare_with_baseline(
    groups: list[RankingGroup],
    baseline: str | None,
    selected_variant: str | None,
    metric: Metric,
    tolerance: float,
) -> list[BaselineComparison]:
    """Compare each variant, or only `selected_variant`, with `baseline` across `groups`."""
    labels = dict.fromkeys(label for group in groups for label in group.variants)
    for label in (baseline, selected_variant):
        if label is not None and label not in labels:
            raise UsageError(
                f"there is no variant {label!r} for --baseline or "
                f"--rival.{suggest_choice(label, labels)}"
            )
    # A family's default baseline is its first variant with a time, other than `selected_variant`.
    default_baselines: dict[str, str] = {}
    for group in groups:
        for label in group.variants:
            if label != selected_variant and group.variants[label].mean_ns:
                default_baselines.setdefault(group.grid_point.family, label)
    pairings = [
        (group, label, baseline_label)
        for group in groups
        if (baseline_label := baseline or default_baselines.get(group.grid_point.family, ""))
        in group.variants
        for label in group.variants
        if label != baseline_label and selected_variant in (None, label)
    ]
    if not pairings and (baseline or selected_variant):
        raise UsageError(
            f"no group contains both {selected_variant or baseline!r} and another variant to "
            "compare it with; change --baseline or --rival"
        )
    matches = [
        (group.name, group.variants[baseline_label].case, group.variants[label].case)
        for group, label, baseline_label in pairings
    ]
    comparison_rows = compare_matched_cases(matches, metric, tolerance, use_mean=True)
    rows_by_labels: dict[tuple[str, str], list[ComparisonRow]] = {}
    for (group, label, baseline_label), row in zip(pairings, comparison_rows, strict=True):
        faults = [(name, group.variants[name].fault) for name in (baseline_label, label)]
        note = "; ".join(f"{name}: {fault[1]}" for name, fault in faults if fault)
        rows_by_labels.setdefault((label, baseline_label), []).append(
            replace(row, grid_point=group.grid_point, note=note)
        )
    comparisons = []
    for (label, baseline_label), rows in rows_by_labels.items():
        rows.sort(key=lambda row: -metric.to_cost(row.ratio) if row.ratio else 0)
        outcomes = [
            classify_ratio(metric.to_cost(row.ratio), tolerance) for row in rows if row.ratio
        ]
        comparisons.append(
            BaselineComparison(
                label,
                baseline_label,
                rows,
                {outcome: outcomes.count(outcome) for outcome in _OUTCOMES},
            )
        )
    return comparisons


def _find_crossovers(family: FamilyGrid[RankingGroup]) -> Iterator[Crossover]:
    """Yield each change of the best variant along the numeric axes of `family`."""
    for sweep in family.iter_sweeps(family.numeric_axes):
        best_label, previous_size = None, ""
        for size, group in sweep.points:
            # Keep `best_label` while it is tied for best. Otherwise noise would add crossovers.
            if (winner := group.winner) and winner.label != best_label:
                if best_label:
                    yield Crossover(
                        sweep.name, sweep.axis, previous_size, best_label, size, winner.label
                    )
                best_label = winner.label
            elif (
                best_label
                and group.best_variants
                and all(variant.label != best_label for variant in group.best_variants)
            ):
                tied_labels = " or ".join(variant.label for variant in group.best_variants)
                yield Crossover(
                    sweep.name, sweep.axis, previous_size, best_label, size, tied_labels
                )
                best_label = None
            previous_size = size if group.best_variants else previous_size
