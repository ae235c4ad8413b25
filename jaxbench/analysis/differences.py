"""Find the differences between the measurement conditions of two runs."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxbench.protocol import CaseMetadata
from jaxbench.results.rows import RowDetails
from jaxbench.text import format_count

# The top-level context keys that are compared. The date, load average and clock rate are omitted
# because they differ between any two runs.
_MACHINE_KEYS = (
    *("device", "host_name", "num_cpus", "cpu_scaling_enabled"),
    *("library_build_type", "library_version"),
)
_VERSION_KEYS = ("jax", "jaxlib", "runtime", "nvidia_driver")
_IGNORED_KEYS = {"format_version", "targets", "origin", "shards"}
_IGNORED_KEYS |= {"selection", "snapshot", "snapshot_error", "definitions"}


class Difference(NamedTuple):
    """A condition that differs between two runs. The field names are keys of the JSON report."""

    what: str  # The name of the condition, package or file.
    before: str
    after: str


def find_context_differences(
    before: Mapping[str, Any], after: Mapping[str, Any]
) -> list[Difference]:
    """Return the differences between the contexts `before` and `after`.

    The "jaxbench" sections are compared only if both contexts have one. A JAX setting or a
    top-level key is compared only if both contexts record it.
    """
    conditions = []
    if before.get("jaxbench") and after.get("jaxbench"):
        before_values = _flatten_context(before["jaxbench"])
        after_values = _flatten_context(after["jaxbench"])
        conditions += [
            (key, before_values.get(key), after_values.get(key))
            for key in before_values | after_values
            if (key in before_values and key in after_values) or not key.startswith("settings.jax_")
        ]
    conditions += [
        (key, before[key], after[key]) for key in _MACHINE_KEYS if key in before and key in after
    ]
    formatted_conditions = (
        Difference(key, _format_value(before_value), _format_value(after_value))
        for key, before_value, after_value in conditions
    )
    return [condition for condition in formatted_conditions if condition.before != condition.after]


def describe_environment(*contexts: Mapping[str, Any]) -> dict[str, str]:
    """Return the "Device" and "Versions" text for `contexts`, joining different values with →."""
    environments = list(map(_describe_context, contexts))
    labels = dict.fromkeys(label for environment in environments for label in environment)
    values_by_label = {
        label: [environment.get(label, "not recorded") for environment in environments]
        for label in labels
    }
    return {label: " → ".join(dict.fromkeys(values)) for label, values in values_by_label.items()}


def _describe_context(context: Mapping[str, Any]) -> dict[str, str]:
    """Return the "Device" and "Versions" text for `context`, omitting what it does not record."""
    conditions = _flatten_context(context.get("jaxbench") or {})
    if "device.kind" in conditions:
        component_names = (name for name in _VERSION_KEYS if f"versions.{name}" in conditions)
        cores_suffix = (
            f", {format_count(core_count, 'core')}"
            if type(core_count := conditions.get("threads.cores")) is int
            else ""
        )
        device = (
            f"{conditions['device.kind']}"
            f"{cores_suffix if conditions.get('device.platform') == 'cpu' else ''}"
        )
        return {
            "Device": device,
            "Versions": ", ".join(
                f"{name} {conditions[f'versions.{name}']}" for name in component_names
            ),
        }
    if match := re.fullmatch(r"\w+ \((.*)\), cores: (\d+), (jax .*)", str(context.get("device"))):
        return {
            "Device": f"{match[1]}, {format_count(int(match[2]), 'core')}",
            "Versions": match[3],
        }
    return (
        {"Device": format_count(core_count, "CPU")}
        if type(core_count := context.get("num_cpus")) is int
        else {}
    )


def find_precision_differences(
    pairs: Iterable[tuple[RowDetails | CaseMetadata, RowDetails | CaseMetadata]],
) -> list[Difference]:
    """Return each distinct change of precision in the (before, after) `pairs`, with its row count.

    The 64-bit mode, the matmul precision and the output dtypes are compared. Changes are counted
    per case because each case can set its own precision.
    """
    change_counts: Counter[tuple[str, Any, Any]] = Counter()
    for before, after in pairs:
        if before.x64 != after.x64:
            change_counts["64-bit mode", before.x64, after.x64] += 1
        for setting, before_value, after_value in (
            ("matmul precision", before.matmul_precision, after.matmul_precision),
            ("output dtype", before.output_types, after.output_types),
        ):
            if before_value and after_value and before_value != after_value:
                change_counts[setting, before_value, after_value] += 1
    return [
        Difference(
            f"{setting} ({format_count(row_count, 'row')})",
            _format_value(before_value),
            _format_value(after_value),
        )
        for (setting, before_value, after_value), row_count in change_counts.items()
    ]


def _flatten_context(jaxbench_context: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten one level of `jaxbench_context` into dotted keys, omitting `_IGNORED_KEYS`."""
    conditions: dict[str, Any] = {}
    for key, value in jaxbench_context.items():
        if isinstance(value, dict) and key not in _IGNORED_KEYS:
            conditions |= {
                f"{key}.{nested_key}": nested_value for nested_key, nested_value in value.items()
            }
        elif key not in _IGNORED_KEYS:
            conditions["jaxbench" if key == "version" else key] = value
    return conditions


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "unset"
    return "unset" if value in (None, "") else str(value)
