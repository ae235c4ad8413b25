"""Measures how a problem amplifies rounding, and compares an output with that allowance.

The reference is evaluated again on inputs that have moved by up to the tolerance. The distance that
each of its values then moves is that value's deviation. An output within the deviations is about
the exact answer to such inputs, which is what a numerically stable kernel promises. This covers
discontinuities too, such as a tie in rounding or in `argmax`.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxbench.worker.guards.accuracy import Accuracy, compute_accuracy
from jaxbench.worker.guards.arrays import is_float, iter_chunks
from jaxbench.worker.guards.host_arrays import (
    HostArray,
    is_numeric,
    to_double_precision,
    to_host_array,
)
from jaxbench.worker.guards.tolerance import Tolerance

LeafTransform = Callable[[Any], Any]
# Returns the leaves of an output, for inputs to whose leaves a transform has been applied.
Evaluator = Callable[[LeafTransform], list[Any]]

# Odd constants of multiplicative hashing. Each gives the inputs one pseudorandom direction.
DIRECTION_SEEDS = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
# Values are rounding noise if they are at most this many times as large as their rounding errors.
_MAX_NOISE_RATIO = 8
# In units of the tolerance. Equal steps would let rounding errors cancel like exact changes.
_STEPS = 1, -0.6


def measure_deviations(
    leaves: list[Any], evaluate: Evaluator, tolerance: Tolerance
) -> list[HostArray]:
    """Return the result `leaves` of `evaluate` as host arrays with their deviations.

    They have none if `evaluate` does not reproduce `leaves`, as when it draws random numbers.
    """
    arrays = _copy_to_host(leaves)
    # The user's code may raise or warn for moved inputs, such as a probability above 1.
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        is_reproducible = False
        with suppress(Exception):
            repeated_leaves = [("", leaf) for leaf in evaluate(lambda leaf: leaf)]
            is_reproducible = not compute_accuracy(repeated_leaves, arrays, tolerance).problem
        if not is_reproducible:
            return arrays
        deviations, errors = ([np.zeros(array.values.shape) for array in arrays] for _ in range(2))
        # Each direction is taken both ways, so that a value at a discontinuity crosses it.
        for seed in DIRECTION_SEEDS:
            with suppress(Exception):
                forward_leaves, backward_leaves = (
                    _copy_to_host(evaluate(partial(move_leaf, step * tolerance.minimum, seed)))
                    for step in _STEPS
                )
                for operands in zip(
                    arrays, forward_leaves, backward_leaves, deviations, errors, strict=True
                ):
                    _record_distances(*operands)
    return [
        replace(array, deviations=deviation, is_rounding_noise=_is_rounding_noise(array, error))
        if is_numeric(array.values)
        else array
        for array, deviation, error in zip(arrays, deviations, errors, strict=True)
    ]


def _copy_to_host(leaves: list[Any]) -> list[HostArray]:
    """Copy `leaves`, because the next call may overwrite a NumPy output buffer."""
    return [replace(array, values=array.values.copy()) for array in map(to_host_array, leaves)]


def _record_distances(
    array: HostArray,
    forward: HostArray,
    backward: HostArray,
    deviations: np.ndarray,
    errors: np.ndarray,
) -> None:
    """Update the maxima `deviations` and `errors` of `array`, from a move and its opposite.

    The exact changes of the two moves cancel, so their weighted mean shows the rounding error.
    Distances that are not finite are ignored.
    """
    if not array.shape == forward.shape == backward.shape or not is_numeric(array.values):
        return
    moved_arrays = (moved.align_to(array.indices).values for moved in (forward, backward))
    chunks = map(iter_chunks, (deviations, errors, array.values, *moved_arrays))
    for deviation_chunk, error_chunk, values, *moved_chunks in zip(*chunks, strict=True):
        changes = np.array(list(map(to_double_precision, moved_chunks))) - to_double_precision(
            values
        )
        changes[~np.isfinite(changes)] = 0
        np.maximum(deviation_chunk, np.abs(changes).max(0), out=deviation_chunk)
        np.maximum(
            error_chunk, np.abs(np.average(changes, 0, np.abs(_STEPS[::-1]))), out=error_chunk
        )


def _is_rounding_noise(array: HostArray, errors: np.ndarray) -> bool:
    if not is_float(array.values):
        return False
    error, magnitude = map(array.average_magnitudes, (errors, array.values))
    return bool(_MAX_NOISE_RATIO * error >= magnitude)


def compute_conditioned_accuracy(
    actual: list[tuple[str, Any]],
    expected: list[HostArray],
    tolerance: Tolerance,
    evaluate: Evaluator,
) -> Accuracy:
    """Like `compute_accuracy`, for an `expected` with deviations. `evaluate` computes `actual`.

    Two arrays that hold only rounding noise are not compared. An array gets the allowance of the
    deviations only if `tolerance` grants it, and its values were not rounded to a narrower type.
    """
    if len(actual) != len(expected):
        return compute_accuracy(actual, expected, tolerance)
    outputs = [to_host_array(leaf) for _, leaf in actual]
    if any(reference.is_rounding_noise for reference in expected):
        outputs = measure_deviations(outputs, evaluate, tolerance)
    compared_leaves, references = [], []
    for (path, leaf), output, reference in zip(actual, outputs, expected, strict=True):
        if (
            reference.is_rounding_noise
            and output.is_rounding_noise
            and _are_alike(output, reference)
        ):
            continue
        is_granted = tolerance.allows_deviations(output.values.dtype, reference.values.dtype)
        is_narrowed = tolerance.is_opaque and _is_rounded(output.values) > _is_rounded(
            reference.values
        )
        if not is_granted or is_narrowed:
            reference = replace(reference, deviations=None)
        compared_leaves.append((path, leaf if isinstance(leaf, jax.Array) else output))
        references.append(reference)
    return compute_accuracy(compared_leaves, references, tolerance)


def _are_alike(output: HostArray, reference: HostArray) -> bool:
    """Return whether the arrays have one shape, and only finite values."""
    return output.shape == reference.shape and all(
        np.isfinite(array.values).all() for array in (output, reference)
    )


def _is_rounded(values: np.ndarray) -> bool:
    """Return whether `values` are float32 or float64, and the low half of each mantissa is zero.

    This shows a narrower type in code that has no jaxpr, such as NumPy or a foreign call.
    """
    if values.dtype not in (np.float32, np.float64):
        return False
    mask = (1 << np.finfo(values.dtype).nmant // 2) - 1
    return not any(
        (chunk.view(f"u{values.itemsize}") & mask).any() for chunk in iter_chunks(values)
    )


def move_leaf(step: float, seed: int, leaf: Any) -> Any:
    """Return `leaf` with each float multiplied by a pseudorandom factor within `step` of 1.

    The factor is a function of the value's magnitude, which preserves ties, symmetry and zeros.
    Scalars and arrays of whole numbers, such as masks, are exact, and are returned unchanged.
    """
    if hasattr(leaf, "tocoo"):
        matrix = leaf.tocoo(copy=True)
        matrix.data = move_leaf(step, seed, matrix.data)
        return matrix.asformat(leaf.format)
    if not is_float(leaf) or not leaf.ndim:
        return leaf
    moved_array, is_whole = np.array(leaf, order="C"), True
    for chunk in iter_chunks(moved_array):
        values = to_double_precision(chunk)
        is_whole = is_whole and np.array_equal(values, values.round(), equal_nan=True)
        bits = np.abs(values).view(np.uint64)
        hashes = (bits ^ bits >> np.uint64(32)) * np.uint64(seed)
        chunk[:] = values * (1 + step * (hashes.view(np.int64) / 2.0**63))
    if is_whole:
        return leaf
    if isinstance(leaf, jax.Array):  # Another placement would compile the kernel again.
        is_committed = getattr(leaf, "committed", True)
        return jax.device_put(moved_array, leaf.sharding if is_committed else None)
    np.copyto(copy := leaf.copy("K"), moved_array)  # keeps the memory order and any subclass
    return copy
