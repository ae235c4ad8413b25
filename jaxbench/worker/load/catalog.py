"""Lists the cases and plain benchmarks of the loaded file, in registration order."""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxbench.define.grid import FAMILIES, Family, format_case_name
from jaxbench.define.pytest_names import CaseName
from jaxbench.errors import UsageError, suggest_choice
from jaxbench.protocol import CaseDescriptor
from jaxbench.worker.gbench.registry import PlainFamily, list_instances


@dataclass(eq=False, kw_only=True)
class PytestCase(PlainFamily):
    """One pytest test with one set of parameters. `fn` runs the test."""

    case_name: CaseName


@dataclass(frozen=True, eq=False)
class CatalogEntry:
    """One case: its descriptor, its family, and the arguments that select it in that family."""

    descriptor: CaseDescriptor
    family: Family | PlainFamily
    axis_values: dict[str, Any] = field(default_factory=dict)  # Passed to a `Family`'s factory.
    args: Sequence[int] = ()  # A plain benchmark reads these through `state.range`.

    @property
    def function_globals(self) -> dict[str, Any]:
        """The globals of the family's function, or an empty dict if it has none."""
        function = self.family.factory if isinstance(self.family, Family) else self.family.fn
        return getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})

    def get_option(self, name: str) -> Any:
        """Return the google_benchmark option `name`, or None if it is unset or this is a `Case`."""
        return self.family.get_option(name) if isinstance(self.family, PlainFamily) else None


def list_entries(
    axis_overrides: Mapping[str, Sequence[str]], side_axes: Sequence[str]
) -> list[CatalogEntry]:
    """Return the registered cases, with the `--axis` values in `axis_overrides` applied.

    `side_axes` are the overridden axes whose value selects one side of a comparison.
    """
    if tests := [family for family in FAMILIES if isinstance(family, PytestCase)]:
        return _list_test_entries(tests, axis_overrides)
    instances = list_instances(axis_overrides)
    name_counts: Counter[str] = Counter()
    entries: list[CatalogEntry] = []
    for family in _select_families(axis_overrides, side_axes):
        if isinstance(family, PlainFamily):
            entries += _iter_plain_entries(family, instances[family], name_counts)
        elif not family.name.startswith("DISABLED_"):  # google_benchmark also skips this prefix.
            entries += _iter_grid_entries(family, axis_overrides)
    for name, case_count in Counter(entry.descriptor.name for entry in entries).items():
        if case_count > 1:
            raise UsageError(
                f"{case_count} cases are named {name}; rename a family, drop the repeated value, "
                "or give the axis a dict from label to value"
            )
    return entries


def _select_families(
    axis_overrides: Mapping[str, Sequence[str]], side_axes: Sequence[str]
) -> list[Any]:
    """Return the registered families, except those that do not declare the selected side.

    Each axis in `side_axes` has one label in `axis_overrides`. A family is excluded if it has named
    labels for that axis and the selected label is not among them. Its factory would otherwise take
    its `else` branch, and time a different implementation. Raise `UsageError` if this excludes
    every family that has the axis.
    """
    families = list(FAMILIES)
    for axis in side_axes:
        [selected_label] = axis_overrides[axis]
        labels_by_id = {
            id(family): family.grid.list_categorical_labels(axis)
            for family in families
            if isinstance(family, Family)
        }
        excluded_ids = {
            family_id
            for family_id, labels in labels_by_id.items()
            if labels and selected_label not in labels
        }
        families = [family for family in families if id(family) not in excluded_ids]
        if excluded_ids and not any(
            isinstance(family, Family) and axis in family.grid.axes for family in families
        ):
            valid_labels = [label for labels in labels_by_id.values() for label in labels]
            raise UsageError(
                "no family has "
                f"{axis}:{selected_label}.{suggest_choice(selected_label, valid_labels)}"
            )
    return families


def _list_test_entries(
    tests: list[PytestCase], axis_overrides: Mapping[str, Sequence[str]]
) -> list[CatalogEntry]:
    """Return entries for the `tests` whose parameters match `axis_overrides`.

    An override can only select among existing parameters, so an unknown label raises `UsageError`.
    An override does not apply to a test that lacks its axis.
    """
    for axis, selected_labels in axis_overrides.items():
        valid_labels = [test.case_name.axes[axis] for test in tests if axis in test.case_name.axes]
        for label in (
            label for label in selected_labels if valid_labels and label not in valid_labels
        ):
            raise UsageError(f"no test has {axis}:{label}.{suggest_choice(label, valid_labels)}")
    return [
        CatalogEntry(CaseDescriptor(test.case_name.name, *test.case_name, is_test=True), test)
        for test in tests
        if all(
            label in axis_overrides.get(axis, [label])
            for axis, label in test.case_name.axes.items()
        )
    ]


def _iter_grid_entries(
    family: Family, axis_overrides: Mapping[str, Sequence[str]]
) -> Iterator[CatalogEntry]:
    for point in family.grid.override_axes(axis_overrides).list_points():
        labels = {axis: label for axis, (label, _) in point.items()}
        axis_values = {axis: value for axis, (_, value) in point.items()}
        yield CatalogEntry(
            CaseDescriptor(format_case_name(family.name, point), family.name, labels),
            family,
            axis_values,
        )


def _iter_plain_entries(
    family: PlainFamily, instances: list[tuple[str, list[int]]], name_counts: Counter[str]
) -> Iterator[CatalogEntry]:
    """Yield an entry for each (name, arguments) pair in `instances`, and update `name_counts`."""
    for name, args in instances:
        # google_benchmark allows duplicate names. Add a number to each duplicate, because tools
        # that read the results would treat rows with equal names as repetitions.
        name_counts[name] += 1
        descriptor = CaseDescriptor(
            name if name_counts[name] == 1 else f"{name}#{name_counts[name]}",
            family.name,
            {axis: str(arg) for axis, arg in zip(family.axes, args, strict=False) if axis},
            repetitions=family.get_option("repetitions"),
            report_aggregates_only=family.get_option("report_aggregates_only"),
            display_aggregates_only=family.get_option("display_aggregates_only"),
            min_seconds=family.get_option("min_time", 0) + family.get_option("min_warmup_time", 0),
            fits_complexity=family.get_option("complexity") is not None,
            is_plain=True,
        )
        yield CatalogEntry(descriptor, family, args=args)
