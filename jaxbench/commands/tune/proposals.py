"""Chooses the order in which tuning candidates are evaluated, since the budget may expire."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxbench.analysis.grids import parse_size
from jaxbench.commands.tune.candidates import CandidateGroup
from jaxbench.commands.tune.surrogate import select_next_points

MAX_NEIGHBOR_GROUPS = 3

# One group's entry in the JSON report of `tune`, with the keys "family", "axes" and "best".
GroupResult = Mapping[str, Any]


class Proposer:
    """A source of candidates for `group`, guided by similar groups and by a surrogate model.

    A group holds the candidates that differ only in the tuned axes. `prior_results` are the results
    of groups that were tuned earlier.
    """

    def __init__(self, group: CandidateGroup, prior_results: Iterable[GroupResult]) -> None:
        self._group, self._names = group, list(group.cases)
        self._indices_by_name = {name: index for index, name in enumerate(self._names)}
        columns, self._ordered_axis_mask = [], []
        for axis in group.record.tuned_axes:
            labels = [case.axes[axis] for case in group.cases.values()]
            sizes = {label: parse_size(label) for label in labels}
            self._ordered_axis_mask.append(None not in sizes.values())
            sorted_labels = sorted(sizes, key=lambda label: sizes[label] or 0)
            columns.append(
                list(
                    map(
                        {label: rank for rank, label in enumerate(sorted_labels)}.__getitem__,
                        labels,
                    )
                )
            )
        self._points = np.array(columns).T
        family_results = [
            result
            for result in prior_results
            if result["family"] == group.family and result["best"]
        ]
        nearest_results = sorted(
            family_results, key=lambda result: _compute_distance(result["axes"], group.axes)
        )
        best_settings = [result["best"] for result in nearest_results[:MAX_NEIGHBOR_GROUPS]]
        neighbor_best_names = (
            name for name in self._names if group.get_tuned_axes(name) in best_settings
        )
        self._initial_names = [self._names[0], *neighbor_best_names]

    def propose_candidates(self, count: int) -> list[str]:
        """Return the names of the unevaluated candidates to run next.

        The list starts with the group's first candidate and the candidates whose settings were best
        in the most similar groups. Each of these is included if it is unevaluated, even if the list
        then exceeds `count`. The surrogate model selects further names, up to a total of `count`.
        """
        group, unevaluated_names = self._group, dict.fromkeys(self._group.list_unevaluated_names())
        initial_names = list(
            dict.fromkeys(name for name in self._initial_names if name in unevaluated_names)
        )
        log_costs = {name: score.log_cost for name, score in group.rank_candidates().items()}
        log_costs |= dict.fromkeys(group.find_rejections(), math.inf)
        canonical_names = {name: group.get_canonical_name(name) for name in self._names}
        costs_by_index = {
            self._indices_by_name[name]: log_costs[canonical_name]
            for name, canonical_name in canonical_names.items()
            if canonical_name in log_costs
        }
        eligible_indices = [
            self._indices_by_name[name] for name in unevaluated_names if name not in initial_names
        ]
        count = max(0, count - len(initial_names))
        chosen_indices = select_next_points(
            self._points, self._ordered_axis_mask, costs_by_index, eligible_indices, count
        )
        return [*initial_names, *(self._names[index] for index in chosen_indices)]


def _compute_distance(left_axes: Mapping[str, str], right_axes: Mapping[str, str]) -> float:
    """Return the distance between two groups, as a sum over their axes.

    An axis contributes the absolute log ratio of its labels if both are positive sizes. Otherwise
    it contributes 1 if the labels differ, and 0 if they are equal.
    """

    def compute_axis_distance(axis: str) -> float:
        left_size, right_size = (
            parse_size(axes.get(axis, "")) or 0 for axes in (left_axes, right_axes)
        )
        return (
            abs(math.log(left_size / right_size))
            if left_size > 0 < right_size
            else left_axes.get(axis) != right_axes.get(axis)
        )

    return sum(map(compute_axis_distance, left_axes.keys() | right_axes.keys()))
