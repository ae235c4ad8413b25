"""Define families of cases, and the grids of named axes that parameterize them."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from jaxbench.define.case import Case
from jaxbench.define.labels import format_label, is_default_label, parse_axis_value
from jaxbench.errors import UsageError

MAX_CASES = 1_000_000

Factory = TypeVar("Factory", bound=Callable[..., Case])
Point = dict[str, tuple[str, Any]]  # maps each axis to (label, value)
Factor = list[Point]  # the values of one axis, or of several axes that vary together


@dataclass(frozen=True)
class Grid:
    """The Cartesian product of `factors`, in which the first factor varies fastest."""

    factors: tuple[Factor, ...] = ()

    @property
    def axes(self) -> list[str]:
        return [axis for factor in self.factors for axis in factor[0]]

    def list_categorical_labels(self, axis: str) -> list[str]:
        """Return the labels of `axis` if each value is a string or has a custom label, else []."""
        values_by_label = dict(
            point[axis] for factor in self.factors for point in factor if axis in point
        )
        is_categorical = all(
            isinstance(value, str) or not is_default_label(label, value)
            for label, value in values_by_label.items()
        )
        return list(values_by_label) if is_categorical else []

    def list_points(self) -> list[Point]:
        """Return every combination of axis values. Raise UsageError if there are over MAX_CASES."""
        if (case_count := math.prod(map(len, self.factors))) > MAX_CASES:
            raise UsageError(
                f"a grid of {case_count:,} cases exceeds the limit of {MAX_CASES:,}; "
                "use fewer axis values"
            )
        points: list[Point] = [{}]
        for factor in self.factors:
            points = [inner_point | outer_point for outer_point in factor for inner_point in points]
        return points

    def override_axes(self, overrides: Mapping[str, Sequence[str]]) -> "Grid":
        """Return a copy with the values of each axis in `overrides` parsed from its strings."""
        factors = list(self.factors)
        for index, factor in enumerate(factors):
            for axis in filter(overrides.__contains__, factor[0]):
                values_by_label = dict(point[axis] for point in factor)
                new_values = [
                    parse_axis_value(axis, text, values_by_label) for text in overrides[axis]
                ]
                new_points = (
                    point | {axis: value} for point in factors[index] for value in new_values
                )
                factors[index] = list(
                    {format_case_name("", point): point for point in new_points}.values()
                )
        return Grid(tuple(factors))


@dataclass(frozen=True)
class Family:
    """A named function that builds a `Case` for each point of its grid."""

    name: str
    factory: Callable[..., Case]

    @property
    def grid(self) -> Grid:
        return _get_grid(self.factory)


# The registered families, in registration order. A worker also appends the benchmarks that a file
# registers directly with google_benchmark.
FAMILIES: list[Any] = []


def format_case_name(family: str, point: Point) -> str:
    return family + "".join(f"/{axis}:{label}" for axis, (label, _) in point.items())


@overload
def register(factory: Factory, *, name: str | None = None) -> Factory: ...
@overload
def register(*, name: str | None = None) -> Callable[[Factory], Factory]: ...
def register(factory: Any = None, *, name: str | None = None) -> Any:
    """Register `factory`, which takes one argument per axis and returns a Case, as a family.

    Use it as a decorator, with or without arguments. `name` defaults to the name of `factory`.
    """
    if factory is None:
        return lambda factory: register(factory, name=name)
    if not callable(factory):
        raise TypeError(
            f"register takes a function, got {type(factory).__name__}; "
            "to name a family, write register(name=...)"
        )
    FAMILIES.append(Family(name or factory.__name__, factory))
    return factory


def args_product(**axes: Iterable[Any]) -> Callable[[Factory], Factory]:
    """Return a decorator that adds every combination of the values of `axes` to a family.

    Each keyword argument is an iterable of values, or a dict from custom label to value.
    """
    factors = [
        [{axis: pair} for pair in _label_values(axis, values)] for axis, values in axes.items()
    ]
    return _make_grid_decorator(factors)


def args_rows(rows: Iterable[Mapping[str, Any]]) -> Callable[[Factory], Factory]:
    """Return a decorator that adds exactly `rows` to a family: one axis-to-value dict per case."""
    rows = list(rows)
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise ValueError("args_rows takes a list of one or more dicts from axis name to value")
    for row in rows:
        if row.keys() != rows[0].keys():
            raise ValueError(
                f"the row {row} does not have the first row's axes, {list(rows[0])}; "
                "give every row of args_rows the same keys"
            )
    return _make_grid_decorator(
        [[{axis: _label_row_value(axis, row[axis]) for axis in rows[0]} for row in rows]]
    )


def _label_row_value(axis: str, value: Any) -> tuple[str, Any]:
    """Return `(label, value)` for one axis of a row, given a value or a `{label: value}` dict."""
    if not isinstance(value, Mapping):
        return format_label(value), value
    if len(value) != 1:
        raise ValueError(
            f"in a row, the axis {axis} takes one value or one {{label: value}}; "
            f"got a dict of {len(value)} items"
        )
    return _label_values(axis, value)[0]


def _label_values(axis: str, values: Iterable[Any]) -> list[tuple[str, Any]]:
    """Return a `(label, value)` pair for each of the `values` of `axis`."""
    if isinstance(values, Mapping):
        pairs = [(format_label(label), value) for label, value in values.items()]
    elif isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"the axis {axis} takes a list of values, as in {axis}=[{values!r}]")
    else:
        pairs = [(format_label(value), value) for value in values]
        if isinstance(values, set | frozenset):  # A set's order varies between processes.
            pairs.sort(key=lambda pair: (len(pair[0]), pair[0]))
    if not pairs:
        raise ValueError(f"the axis {axis} has no values; give it at least one")
    return pairs


def _get_grid(factory: Callable[..., Case]) -> Grid:
    return getattr(factory, "_jaxbench_grid", Grid())


def _make_grid_decorator(factors: list[Factor]) -> Callable[[Factory], Factory]:
    """Return a decorator that prepends `factors` to the grid of a family's function."""

    def attach_grid(factory: Factory) -> Factory:
        # Decorators are applied from the bottom up, but a case name lists the axes from the top
        # decorator down.
        grid = Grid((*factors, *_get_grid(factory).factors))
        if len(set(grid.axes)) < len(grid.axes):
            raise ValueError(
                f"an axis is given twice among {', '.join(grid.axes)}; "
                "define each axis in only one args_product or args_rows"
            )
        inspect.signature(factory).bind_partial(**dict.fromkeys(grid.axes))
        factory._jaxbench_grid = grid  # type: ignore[attr-defined]
        return factory

    return attach_grid
