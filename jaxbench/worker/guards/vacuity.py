"""Decides whether a reference is vacuous, which means that a trivial kernel would match it."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxbench.worker.guards.accuracy import compute_accuracy, iter_allowed_deviations
from jaxbench.worker.guards.arrays import is_float, iter_chunks, to_numpy
from jaxbench.worker.guards.host_arrays import HostArray, to_double_precision
from jaxbench.worker.guards.tolerance import Tolerance


def describe_vacuous_reference(
    outputs: Sequence[Any],
    references: Sequence[HostArray],
    tolerance: Tolerance,
    has_inputs: bool,
    inputs: Sequence[Any] = (),
) -> str:
    """Return why most values of `references` cannot show that `outputs` are wrong, or else "".

    `has_inputs` is whether the call has array arguments, and `inputs` are those that a trivial
    kernel could return.
    """
    input_index = _InputIndex(inputs)

    def describe_array(output: Any, reference: HostArray) -> str:
        values = reference.values
        if isinstance(output, np.ndarray) and np.may_share_memory(output, values):
            return "the reference and the output are the same buffer, so they cannot differ"
        if has_inputs and _is_zero_or_nonfinite(values):
            return "the reference is all zeros, or not finite, so a kernel that does nothing passes"
        if reference.is_rounding_noise:
            return "the reference holds little more than rounding error"
        if not is_float(values) and reference.deviations is not None and reference.deviations.all():
            return "the reference is decided by ties, which rounding can break either way"
        if not is_float(values) or reference.indices is not None:
            return ""
        output_dtype = getattr(output, "dtype", values.dtype)
        if _accepts_constant(reference, tolerance.resolve_for_dtypes(output_dtype, values.dtype)):
            return "the reference varies by less than the allowed error, so a constant passes"
        if input_index.has_close_array(reference, tolerance):
            return (
                "the reference is within the tolerance of an input, so returning that input passes"
            )
        return ""

    value_counts: Counter[str] = Counter()
    for output, reference in zip(outputs, references, strict=True):
        if reference.values.size:
            value_counts[describe_array(output, reference)] += reference.values.size
    if not value_counts:
        return "there is nothing to compare"
    informative_count = value_counts.pop("", 0)
    return value_counts.most_common()[0][0] if value_counts.total() > informative_count else ""


def is_true_for_all(condition: Callable[[np.ndarray], np.ndarray], array: np.ndarray) -> bool:
    return all(condition(chunk).all() for chunk in iter_chunks(array))


def _is_zero_or_nonfinite(array: np.ndarray) -> bool:
    """Return whether `array` holds only zeros, infinities and NaNs.

    Return False for a single integer or boolean, because zero is a plausible index or flag.
    """
    if is_float(array):
        return is_true_for_all(lambda chunk: (chunk == 0) | ~np.isfinite(chunk), array)
    return array.size > 1 and array.dtype.kind in "iub" and is_true_for_all(np.logical_not, array)


def _accepts_constant(reference: HostArray, allowed_error: float) -> bool:
    """Return whether zero passes for all of `reference`, or one value passes for unequal values."""
    lower_bounds, upper_bounds, has_spread = np.full(2, -math.inf), np.full(2, math.inf), False
    chunks = map(to_double_precision, iter_chunks(reference.values))
    for values, deviations in zip(chunks, iter_allowed_deviations(reference), strict=True):
        if not np.isfinite(values).all():
            return False
        limits = allowed_error * (np.abs(values) + reference.typical_magnitude)
        limits += 0 if deviations is None else deviations
        parts = np.stack([values.real, values.imag])
        lower_bounds = np.maximum(lower_bounds, (parts - limits).max(1))
        upper_bounds = np.minimum(upper_bounds, (parts + limits).min(1))
        if (lower_bounds > upper_bounds).any():
            return False
        has_spread = has_spread or bool((values != reference.values.flat[0]).any())
    return has_spread or bool((lower_bounds < 0).all() and (upper_bounds > 0).all())


class _InputIndex:
    """Finds the floating-point inputs that are close to an array, without reading each of them."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        self._inputs_by_shape = defaultdict(list)
        for array in filter(is_float, inputs):
            self._inputs_by_shape[array.shape].append(array)
        # The first and last values of the inputs of each shape, which are sorted by the first.
        self._ends_by_shape: dict[tuple[int, ...], np.ndarray] = {}

    def has_close_array(self, reference: HostArray, tolerance: Tolerance) -> bool:
        """Return whether an input passes for `reference`, but `reference` is not a copy of it."""
        if not (inputs := self._inputs_by_shape.get(reference.shape)):
            return False
        if reference.shape not in self._ends_by_shape:
            inputs.sort(key=lambda array: _sample_ends(array)[0])
            self._ends_by_shape[reference.shape] = np.stack(list(map(_sample_ends, inputs)), 1)
        (firsts, lasts), ends = self._ends_by_shape[reference.shape], _sample_ends(reference.values)
        max_error = max(tolerance.minimum, tolerance.coarsest_output, tolerance.declared or 0)
        limits = max_error * (abs(ends) + reference.typical_magnitude)
        start = firsts.searchsorted(ends[0] - limits[0])
        stop = firsts.searchsorted(ends[0] + limits[0], "right")
        for input_position in start + np.flatnonzero(abs(lasts[start:stop] - ends[1]) <= limits[1]):
            values, expected = to_numpy(inputs[input_position]), reference.values
            if values.dtype.kind == "c" and expected.dtype.kind != "c":
                continue
            if not compute_accuracy([("", values)], [expected], tolerance).problem:
                return not _is_copy(values, expected)
        return False


def _sample_ends(array: Any) -> np.ndarray:
    """Return the real parts of the first and the last value of `array`, or 0 if not finite."""
    return np.nan_to_num(
        to_double_precision(to_numpy(array).flat[[0, -1]]).real, posinf=0, neginf=0
    )


def _is_copy(values: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether `expected` is `values`, apart from the rounding of a cast."""
    with np.errstate(all="ignore"):
        return all(
            np.array_equal(chunk.astype(expected.dtype).astype(chunk.dtype), expected_chunk)
            for chunk, expected_chunk in zip(*map(iter_chunks, (values, expected)), strict=True)
        )
