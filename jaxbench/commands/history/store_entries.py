"""Build store entries and links from paired records whose labels are commit hashes.

An entry holds the measurements of one commit, and a link holds the ratios between two commits.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxbench.analysis.compare_paired import compute_side_medians, get_case_fault, require_metric
from jaxbench.analysis.differences import describe_environment
from jaxbench.formats.store import CaseValues, Link, StoreEntry
from jaxbench.results.origin import PACKAGE_PREFIX
from jaxbench.results.record import Record

# The context keys that describe the measured code instead of the machine. An entry omits them.
_CODE_CONTEXT_KEYS = ("git", "definitions", "targets", "snapshot")


def build_link(record: Record) -> Link:
    """Return the link between the commits of `record`.

    The link has a ratio for each case that has an interval and has no fault on either side.
    """
    ratios = {}
    for case in (
        case
        for case in record.cases
        if all(metadata and not metadata.fault for metadata in case.metadata)
    ):
        if (estimate := case.estimate_ratio(record.metric, 1, 1)).half_width is not None:
            ratios[case.name] = estimate.log_ratio, estimate.standard_error, estimate.round_count
    mismatched_names = [case.name for case in record.cases if case.output_status == "differ"]
    before_versions, after_versions = (
        _describe_side_machine(record, side_index).get("Versions") for side_index in (0, 1)
    )
    version_change = (
        f"{before_versions} → {after_versions}"
        if before_versions and after_versions and before_versions != after_versions
        else ""
    )
    return Link(
        record.labels[0],
        record.labels[1],
        CaseValues.from_mapping(ratios, 3),
        mismatched_names,
        version_change,
    )


def populate_entry(entry: StoreEntry, records: Sequence[Record]) -> StoreEntry:
    """Return a copy of `entry` with its commit's values, faults and machine from `records`."""
    values: dict[str, float] = {}
    faults: dict[str, list[str]] = {}
    for record in reversed(records):  # Reversed so that the first record takes precedence.
        require_metric(record, record.metric)
        side_index = int(record.labels[1] == entry.commit)
        for case in record.cases:
            if (metadata := case.metadata[side_index]) and (fault := get_case_fault(metadata)):
                faults[case.name] = list(fault)
            elif (median := compute_side_medians(case, record.metric)[side_index]) is not None:
                values[case.name] = median
    values = {
        name: value for name, value in values.items() if name not in faults and math.isfinite(value)
    }
    jaxbench_context = record.contexts[side_index].get("jaxbench", {})
    context = {
        key: value for key, value in jaxbench_context.items() if key not in _CODE_CONTEXT_KEYS
    }
    fields = {
        "machine": _describe_side_machine(record, side_index),
        "context": context,
        "problems": faults,
    }
    return replace(entry, values=CaseValues.from_mapping(values, 1), **fields)  # type: ignore[arg-type]


def find_untimed_cases(records: Sequence[Record], entry: StoreEntry) -> set[str]:
    """Return the names of the commit's cases that have neither a value nor a fault in `entry`.

    These cases were not timed because they failed at the other commit of the pair.
    """
    commit_cases = (
        case
        for record in records
        for case in record.cases
        if case.metadata[record.labels[1] == entry.commit]
    )
    return {case.name for case in commit_cases}.difference(entry.values.names, entry.problems)


def _describe_side_machine(record: Record, side_index: int) -> dict[str, str]:
    """Return `describe_machine` for one side, without versions if JAX is the measured code."""
    description = describe_machine(record.contexts[side_index])
    # In the JAX repository, the JAX version belongs to the measured code instead of the machine.
    is_jax_installed = (
        f"{PACKAGE_PREFIX}jax" in record.fingerprints[side_index]
        or not record.fingerprints[side_index]
    )
    return description if is_jax_installed else {"Device": description.get("Device", "")}


def describe_machine(context: Mapping[str, Any]) -> dict[str, str]:
    """Return the device and versions in `context`, which can affect times without a code change.

    The host name is omitted because it differs in every CI job.
    """
    description = describe_environment(context)
    if not context.get("jaxbench"):
        device_kind = context.get("device") if "Versions" not in description else None
        caches = context.get("caches")
        last_level_cache = caches[-1] if isinstance(caches, list) and caches else None
        cache_bytes = last_level_cache.get("size") if isinstance(last_level_cache, dict) else None
        cache_text = f"{cache_bytes / 2**20:g} MiB cache" if type(cache_bytes) is int else None
        parts = filter(
            None,
            (
                device_kind,
                description.get("Device"),
                None if "Versions" in description else cache_text,
            ),
        )
        description["Device"] = ", ".join(map(str, parts))
    return {label: text for label, text in description.items() if text}
