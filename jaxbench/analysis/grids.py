"""Parse the axes in case names, and arrange cases into two-axis slices and one-axis sweeps."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from jaxbench.results.rows import RowDetails

T = TypeVar("T")


class GridPoint(NamedTuple):
    """A case's family and its label on each axis."""

    family: str
    axes: Mapping[str, str]

    def format_name_without(self, *excluded_axes: str) -> str:
        """Return the case name without `excluded_axes`, as a key for grouping cases."""
        return self.family + "".join(
            f"/{label}" if axis.startswith("#") else f"/{axis}:{label}"
            for axis, label in self.axes.items()
            if axis not in excluded_axes
        )


def parse_grid_point(name: str, details: RowDetails | None = None) -> GridPoint:
    """Return the grid point that `details` records, or else parse it from the case's `name`.

    Unnamed axes, as in `BM_copy/8/64`, are named by their position: #1, #2 and so on. A clock
    suffix such as /real_time is not an axis.
    """
    if details and details.family and details.axes:
        return GridPoint(details.family, details.axes)
    family, *components = name.split("/")
    axes: dict[str, str] = {}
    for index, component in enumerate(components, 1):
        axis, _, label = component.partition(":")
        if axis and label and not label.startswith(":") and axis not in axes:
            axes[axis] = label
        elif component not in ("real_time", "process_time", "manual_time"):
            axes[f"#{index}"] = component
    return GridPoint(family, axes)


def format_axis_title(axis: str) -> str:
    return f"arg{axis[1:]}" if axis.startswith("#") else axis


def parse_size(label: str) -> float | None:
    """Return the finite numeric value of `label`, or None if it has none.

    The value of a shape such as 8x512 is its element count.
    """
    try:
        size = math.prod(map(float, label.split("x")))
    except ValueError:
        return None
    return size if math.isfinite(size) else None


@dataclass(frozen=True)
class GridSlice(Generic[T]):
    """Cases that differ in only two axes, keyed by (row label, column label)."""

    name: str
    row_axis: str
    column_axis: str
    row_labels: list[str]
    column_labels: list[str]
    cells: dict[tuple[str, str], T]


@dataclass(frozen=True)
class AxisSweep(Generic[T]):
    """Cases that differ in only one numeric axis, in ascending order of that axis."""

    name: str
    axis: str
    points: list[tuple[str, T]]  # Pairs of (axis label, item).


class FamilyGrid(Generic[T]):
    """Cases with the same family name and the same axis names.

    Each of `members` pairs a case's grid point with an arbitrary item, such as its comparison row.
    """

    def __init__(self, members: list[tuple[GridPoint, T]]) -> None:
        self.members = members
        self.name, axes = members[0][0]
        labels_by_axis = {
            axis: dict.fromkeys(grid_point.axes[axis] for grid_point, _ in members) for axis in axes
        }
        self._label_counts = {
            axis: len(labels) for axis, labels in labels_by_axis.items() if len(labels) > 1
        }
        # The axes that vary and have only numeric labels, in descending order of label count.
        self.numeric_axes = sorted(
            (
                axis
                for axis in self._label_counts
                if all(parse_size(label) is not None for label in labels_by_axis[axis])
            ),
            key=lambda axis: -self._label_counts[axis],
        )

    def iter_slices(self) -> Iterator[GridSlice[T]]:
        """Yield a slice over two varying axes for each combination of the remaining axes.

        Numeric axes are preferred. A slice is omitted if half or more of its cells are empty, if
        two cases have the same cell, or if it has only one row or column.
        """
        slice_axes = [
            *self.numeric_axes,
            *(axis for axis in self._label_counts if axis not in self.numeric_axes),
        ][:2]
        if len(slice_axes) < 2:
            return
        row_axis, column_axis = (axis for axis in self._label_counts if axis in slice_axes)
        for name, members in self._group_members(row_axis, column_axis).items():
            cells = {
                (grid_point.axes[row_axis], grid_point.axes[column_axis]): item
                for grid_point, item in members
            }
            row_labels = self._sort_labels(row_axis, (row_label for row_label, _ in cells))
            column_labels = self._sort_labels(
                column_axis, (column_label for _, column_label in cells)
            )
            is_dense = len(members) == len(cells) > len(row_labels) * len(column_labels) / 2
            if is_dense and len(row_labels) > 1 and len(column_labels) > 1:
                yield GridSlice(
                    name,
                    format_axis_title(row_axis),
                    format_axis_title(column_axis),
                    row_labels,
                    column_labels,
                    cells,
                )

    def iter_sweeps(self, axes: Iterable[str]) -> Iterator[AxisSweep[T]]:
        """Yield a sweep along each of `axes` for each combination of the remaining axes."""
        for axis in axes:
            for name, members in self._group_members(axis).items():
                points = [(grid_point.axes[axis], item) for grid_point, item in members]
                points.sort(key=lambda point: parse_size(point[0]) or 0)
                yield AxisSweep(name, format_axis_title(axis), points)

    def _group_members(self, *axes: str) -> dict[str, list[tuple[GridPoint, T]]]:
        """Group the members that differ only in `axes`, keyed by their name without those axes."""
        groups: dict[str, list[tuple[GridPoint, T]]] = {}
        for member in self.members:
            groups.setdefault(member[0].format_name_without(*axes), []).append(member)
        return groups

    def _sort_labels(self, axis: str, labels: Iterable[str]) -> list[str]:
        """Return the unique `labels`, sorted if `axis` is numeric and otherwise in input order."""
        unique_labels = list(dict.fromkeys(labels))
        return (
            sorted(unique_labels, key=lambda label: parse_size(label) or 0)
            if axis in self.numeric_axes
            else unique_labels
        )


def build_family_grids(members: Iterable[tuple[GridPoint, T]]) -> list[FamilyGrid[T]]:
    """Group `members` by family and axis names, omitting groups that have only one case."""
    groups: dict[tuple[str, ...], list[tuple[GridPoint, T]]] = {}
    for grid_point, item in members:
        groups.setdefault((grid_point.family, *grid_point.axes), []).append((grid_point, item))
    return [FamilyGrid(group) for group in groups.values() if len(group) > 1]
