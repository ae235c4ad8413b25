"""Converts an output's leaves to one form on the host, in which a sparse array stays sparse."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxbench.worker.guards.arrays import is_float, is_sparse, iter_chunks, to_numpy

# The largest values of an array count as a mask's fill values, such as -1e9, if their magnitude is
# at least _MIN_MASK_MAGNITUDE, and at least _MIN_MASK_RATIO times that of every other value. There
# must be at least two of them, and the other values must not all be zero.
_MIN_MASK_MAGNITUDE, _MIN_MASK_RATIO = 1e4, 1e3


@dataclass(frozen=True)
class HostArray:
    """A dense array, or the entries of a sparse array."""

    values: np.ndarray
    shape: tuple[int, ...]
    # The sorted, distinct row-major indices of `values`. None for a dense array.
    indices: np.ndarray | None = None
    # How far each of `values` moves when the inputs move by the tolerance. None if not measured.
    deviations: np.ndarray | None = None
    is_rounding_noise: bool = False  # the values are about as large as their own rounding errors

    def align_to(self, indices: np.ndarray | None) -> "HostArray":
        """Return the entries at the row-major `indices`, or the dense array if that is None."""
        if indices is self.indices:
            return self

        def select_entries(values: np.ndarray) -> np.ndarray:
            if indices is None:
                np.put(
                    dense := np.zeros(self.shape, values.dtype), self.list_nonzero_indices(), values
                )
                return dense
            if self.indices is None:
                return values.flat[indices]
            positions = np.searchsorted(self.indices, indices)
            positions[np.append(self.indices, -1)[positions] != indices] = len(values)
            return np.append(values, np.zeros(1, values.dtype))[positions]

        deviations = None if self.deviations is None else select_entries(self.deviations)
        return replace(
            self, values=select_entries(self.values), indices=indices, deviations=deviations
        )

    def list_nonzero_indices(self) -> np.ndarray:
        """Return the row-major indices of all entries that may be nonzero."""
        return np.flatnonzero(self.values) if self.indices is None else self.indices

    @cached_property
    def _statistics(self) -> tuple[float, float]:
        """The root mean square and the maximum magnitude of `values`, excluding mask fill values.

        Including a fill value such as -1e9 would make every relative error negligible.
        """
        rms, max_magnitude, value_count = _compute_rms(self.values, math.inf)
        while max_magnitude >= _MIN_MASK_MAGNITUDE:
            remaining_rms, remaining_max, remaining_count = _compute_rms(
                self.values, max_magnitude / math.sqrt(_MIN_MASK_RATIO)
            )
            if (
                not remaining_rms
                or remaining_count > value_count - 2
                or remaining_max * _MIN_MASK_RATIO > max_magnitude
            ):
                break
            rms, max_magnitude, value_count = remaining_rms, remaining_max, remaining_count
        return rms, max_magnitude

    @property
    def typical_magnitude(self) -> float:
        return self._statistics[0] if is_numeric(self.values) else 0

    @cached_property
    def typical_deviation(self) -> float:
        """The mean of `deviations`, or 0 unless the values are floats."""
        if self.deviations is None or not is_float(self.values):
            return 0
        return self.average_magnitudes(self.deviations)

    def average_magnitudes(self, array: np.ndarray) -> float:
        """Return the mean magnitude of `array`, where `values` are finite and no mask's fill."""
        total, count = 0.0, 0
        for values, chunk in zip(iter_chunks(self.values), iter_chunks(array), strict=True):
            mask = np.abs(to_double_precision(values)) <= self._statistics[1]
            total += np.abs(to_double_precision(chunk[mask])).sum()
            count += int(mask.sum())
        return total / max(1, count)


def to_host_array(leaf: Any) -> HostArray:
    """Return `leaf` on the host. Duplicate entries of a sparse array are summed."""
    if isinstance(leaf, HostArray):
        return leaf
    entries = _list_entries(leaf) if is_sparse(leaf) else None
    if entries is None:
        values = to_numpy(leaf.todense() if is_sparse(leaf) else leaf)
        return HostArray(values, values.shape)
    data, *coordinates = (array.ravel() for array in np.broadcast_arrays(*entries))
    # JAX pads a sparse array with entries whose indices are out of bounds.
    is_in_bounds = np.ones(len(data), bool)
    for axis_indices, length in zip(coordinates, leaf.shape, strict=True):
        is_in_bounds &= (-length <= axis_indices) & (axis_indices < length)
    flat_indices = np.ravel_multi_index(
        [axis_indices[is_in_bounds] for axis_indices in coordinates], leaf.shape, "wrap"
    )
    indices, positions = np.unique(flat_indices, return_inverse=True)
    np.add.at(values := np.zeros(len(indices), data.dtype), positions, data[is_in_bounds])
    return HostArray(values, tuple(leaf.shape), indices)


def _list_entries(sparse: Any) -> list[np.ndarray] | None:
    """Return the data of `sparse`, and its indices along each axis, which broadcast together.

    Return None if `sparse` is empty, or its format is not one of SciPy or JAX.
    """
    if not sparse.shape or not math.prod(sparse.shape):
        return None
    if hasattr(sparse, "tocoo"):
        matrix = sparse.tocoo()
        return [matrix.data, *(getattr(matrix, "coords", None) or (matrix.row, matrix.col))]
    if not type(sparse).__module__.startswith("jax."):
        return None
    data = np.asarray(sparse.data)
    if hasattr(sparse, "row"):
        return [data, np.asarray(sparse.row), np.asarray(sparse.col)]
    indices, batch_count = np.asarray(sparse.indices), getattr(sparse, "n_batch", 0)
    if hasattr(sparse, "indptr"):
        entry_indices = np.arange(data.shape[batch_count])
        major_indices = np.apply_along_axis(
            np.searchsorted, -1, np.asarray(sparse.indptr)[..., 1:], entry_indices, "right"
        )
        sparse_indices = [major_indices, indices][:: -1 if type(sparse).__name__ == "CSC" else 1]
    else:
        sparse_indices = list(np.moveaxis(indices, -1, 0))
    dense_shape = data.shape[batch_count + 1 :]
    grid = np.indices((*sparse.shape[:batch_count], 1, *dense_shape), sparse=True)
    return [
        data,
        *grid[:batch_count],
        *(array.reshape(array.shape + (1,) * len(dense_shape)) for array in sparse_indices),
        *grid[batch_count + 1 :],
    ]


def is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind not in "OSUMm" and array.dtype.names is None


def to_double_precision(values: np.ndarray) -> np.ndarray:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64, copy=False)


def _compute_rms(values: np.ndarray, limit: float) -> tuple[float, float, int]:
    """Return the root mean square, maximum and count of the magnitudes that are below `limit`."""
    running_rms, max_magnitude, value_count = 0.0, 0.0, 0
    for chunk in iter_chunks(values):
        magnitudes = np.abs(to_double_precision(chunk))
        if not magnitudes.max() < limit:
            magnitudes = magnitudes[magnitudes < limit]
        value_count += magnitudes.size
        # Divide by `chunk_max` before squaring, because the squares could overflow.
        if chunk_max := float(magnitudes.max(initial=0)):
            mean_square = np.square(magnitudes / chunk_max).sum() / values.size
            running_rms = math.hypot(running_rms, chunk_max * math.sqrt(mean_square))
            max_magnitude = max(max_magnitude, chunk_max)
    return running_rms * math.sqrt(values.size / max(1, value_count)), max_magnitude, value_count
