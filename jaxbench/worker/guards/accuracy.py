"""Computes an output's `max_error` against a reference, and locates the largest error."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxbench.worker.guards.arrays import is_float, iter_chunks
from jaxbench.worker.guards.host_arrays import (
    HostArray,
    is_numeric,
    to_double_precision,
    to_host_array,
)
from jaxbench.worker.guards.tolerance import Tolerance

_MIN_ERROR = 2.0**-64  # reported for unequal integers that convert to the same float


@dataclass(frozen=True)
class Accuracy:
    """The result of comparing an output with its reference."""

    # None if the array counts or shapes differ, or if a NaN, an infinity or a non-numeric value is
    # mismatched.
    max_error: float | None
    # Describes the mismatch. It is empty if the output is within the tolerance.
    problem: str = ""
    is_tolerable: bool = False  # whether a larger tolerance, still below 1, would accept the output

    @property
    def message(self) -> str:
        """`problem`, followed by a suggested tolerance if a tolerance below 1 would suffice."""
        if not self.max_error or not self.is_tolerable:
            return self.problem
        power_of_ten = 10.0 ** math.floor(math.log10(self.max_error))
        sufficient_tolerance = power_of_ten * math.ceil(1.05 * self.max_error / power_of_ten)
        remedy = (
            f"; if that error is acceptable, declare tolerance={sufficient_tolerance:.1g}"
            if sufficient_tolerance < 1
            else ""
        )
        return self.problem + remedy


def compute_accuracy(
    actual: list[tuple[str, Any]], expected: list[Any], tolerance: Tolerance
) -> Accuracy:
    """Compare the (path, leaf) pairs in `actual` with `expected`, and return the worst accuracy.

    A leaf of `expected` that is a `HostArray` with deviations allows those on top of `tolerance`.
    """
    if len(actual) != len(expected):
        return Accuracy(None, f"{len(actual)} arrays, expected {len(expected)}")
    accuracies = []
    for (path, leaf), reference in zip(actual, expected, strict=True):
        accuracy = _compute_array_accuracy(leaf, to_host_array(reference), tolerance)
        needs_path = accuracy.problem and path
        accuracies.append(
            replace(accuracy, problem=f"in output{path}, {accuracy.problem}")
            if needs_path
            else accuracy
        )
    return select_worst_accuracy(accuracies)


def select_worst_accuracy(accuracies: Iterable[Accuracy]) -> Accuracy:
    """Return the most severe of `accuracies`, with `max_error` set to their maximum.

    `max_error` stays None if it is None in the most severe result.
    """

    def get_severity(accuracy: Accuracy) -> tuple[bool, bool, float]:
        error = math.inf if accuracy.max_error is None else accuracy.max_error
        return bool(accuracy.problem), not accuracy.is_tolerable, error

    all_accuracies = list(accuracies)
    worst_accuracy = max(all_accuracies, key=get_severity, default=Accuracy(0))
    if worst_accuracy.max_error is None:
        return worst_accuracy
    return replace(
        worst_accuracy,
        max_error=max((accuracy.max_error or 0 for accuracy in all_accuracies), default=0),
    )


def _compute_array_accuracy(leaf: Any, reference: HostArray, tolerance: Tolerance) -> Accuracy:
    output = to_host_array(leaf)
    if output.shape != reference.shape:
        return Accuracy(None, f"shape {output.shape}, expected {reference.shape}")
    if reference.indices is not None:
        reference = reference.align_to(np.union1d(output.list_nonzero_indices(), reference.indices))
    actual, expected = output.align_to(reference.indices).values, reference.values
    allowed_error = tolerance.resolve_for_dtypes(actual.dtype, expected.dtype)
    max_error, mismatch_count, chunk_start = 0.0, 0, 0
    worst_mismatch = 0.0, 0  # the error and the flat index
    for actual_chunk, expected_chunk, deviations in zip(
        iter_chunks(actual), iter_chunks(expected), iter_allowed_deviations(reference), strict=True
    ):
        if (unequal_mask := actual_chunk != expected_chunk).any():
            errors = _compute_relative_errors(
                actual_chunk, expected_chunk, unequal_mask, reference.typical_magnitude
            )
            max_error = max(max_error, float(errors.max()))
            mismatch_mask = errors > allowed_error
            if deviations is not None:
                values = to_double_precision(expected_chunk)
                with np.errstate(all="ignore"):
                    limits = (
                        allowed_error * (abs(values) + reference.typical_magnitude) + deviations
                    )
                    differences = abs(to_double_precision(actual_chunk) - values)
                mismatch_mask &= ~((differences <= limits) & np.isfinite(limits) & (deviations > 0))
            if mismatch_mask.any():
                mismatch_count += int(np.count_nonzero(mismatch_mask))
                chunk_index = int(np.where(mismatch_mask, errors, 0).argmax())
                if errors[chunk_index] > worst_mismatch[0]:
                    worst_mismatch = errors[chunk_index], chunk_start + chunk_index
        chunk_start += len(actual_chunk)
    if not mismatch_count:
        return Accuracy(max_error if max_error < math.inf else 1)
    position = worst_mismatch[1]
    flat_index = position if reference.indices is None else reference.indices[position]
    index = list(map(int, np.unravel_index(flat_index, output.shape)))
    is_low_precision = (
        actual.dtype != expected.dtype
        and is_float(actual)
        and actual.itemsize < min(4, expected.itemsize)
    )
    return Accuracy(
        max_error if max_error < math.inf else None,
        f"{_describe_location(leaf, index)}got {actual.flat[position]!s}"
        f"{f' in {actual.dtype}' if is_low_precision else ''}, "
        f"expected {expected.flat[position]!s} (max_error {max_error:.3g}; {mismatch_count} of "
        f"{actual.size} values exceed the tolerance of {allowed_error:g})",
        is_tolerable=is_float(actual) and max_error < 1,
    )


def iter_allowed_deviations(reference: HostArray) -> Iterator[np.ndarray | None]:
    """Yield the absolute error that conditioning allows in each chunk of `reference`, or None.

    A float is allowed at least its array's mean deviation, because its own may be small by chance.
    """
    if reference.deviations is None:
        return (None for _ in iter_chunks(reference.values))
    return (
        np.maximum(chunk, reference.typical_deviation)
        for chunk in iter_chunks(reference.deviations)
    )


def _describe_location(leaf: Any, index: list[int]) -> str:
    """Return a prefix that names `index`, and the device that holds it if `leaf` has several."""
    location = f"at {index} " if index else ""
    shards = leaf.addressable_shards if isinstance(leaf, jax.Array) else []
    for shard in shards if len(shards) > 1 else ():
        axis_ranges = (
            range(length)[part] for length, part in zip(leaf.shape, shard.index, strict=True)
        )
        if not shard.replica_id and all(map(range.__contains__, axis_ranges, index)):
            return f"{location}on device {shard.device.id} "
    return location


def _compute_relative_errors(
    actual: np.ndarray, expected: np.ndarray, unequal_mask: np.ndarray, typical_magnitude: float
) -> np.ndarray:
    """Return each element's error, relative to `abs(expected) + typical_magnitude`.

    `typical_magnitude` is added because the rounding error of a sum scales with its terms, even if
    the terms cancel and `expected` is nearly zero. The error is 0 outside `unequal_mask` and where
    both values are NaN. It is infinite for a mismatched NaN, infinity or non-numeric value.
    """
    if not is_numeric(actual) or not is_numeric(expected):
        return np.where(unequal_mask, math.inf, 0)
    actual_wide, expected_wide = to_double_precision(actual), to_double_precision(expected)
    scales = np.abs(expected_wide) + typical_magnitude
    with np.errstate(all="ignore"):
        errors = np.maximum(np.abs(actual_wide - expected_wide) / scales, _MIN_ERROR)
    errors[~unequal_mask] = 0
    if (nan_mask := np.isnan(errors)).any():
        errors[nan_mask] = np.where(np.isnan(actual_wide) & np.isnan(expected_wide), 0, math.inf)[
            nan_mask
        ]
    return errors
