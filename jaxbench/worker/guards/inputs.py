"""Fingerprints a case's arguments, to determine whether two variants have the same inputs."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbench.define.labels import to_dtype
from jaxbench.worker.guards.accuracy import compute_accuracy
from jaxbench.worker.guards.arrays import hash_tree, is_float, list_arrays, to_numpy
from jaxbench.worker.guards.tolerance import Tolerance, get_dtype_tolerance
from jaxbench.worker.x64 import is_narrowable

_SAMPLE_SIZE = 64  # the maximum number of elements that are sampled from each array


@dataclass(frozen=True)
class InputFingerprint:
    """Digests and sampled values of a case's arguments."""

    digest: str  # covers all values and dtypes
    non_float_digest: str  # covers everything except floating-point values and dtypes
    # The dtype and the sampled values of each floating-point array.
    float_samples: list[tuple[str, list[float]]]
    has_arrays: bool

    def is_equivalent_to(self, other: "InputFingerprint") -> bool:
        """Return whether the inputs are equal, or are the same values in different precisions.

        If the precisions differ, only the sampled floating-point values are compared.
        """
        if self.digest == other.digest:
            return True
        dtypes = [
            [dtype for dtype, _ in fingerprint.float_samples] for fingerprint in (self, other)
        ]
        if self.non_float_digest != other.non_float_digest or dtypes[0] == dtypes[1]:
            return False
        for (dtype, values), (other_dtype, other_values) in zip(
            self.float_samples, other.float_samples, strict=True
        ):
            tolerance = Tolerance(get_dtype_tolerance(map(jnp.dtype, (dtype, other_dtype))))
            if compute_accuracy(
                [("", np.array(values))], [np.array(other_values)], tolerance
            ).problem:
                return False
        return True


def compute_fingerprint(args: Any) -> InputFingerprint:
    # A side may pass the same integers in 32 or in 64 bits.
    leaves = [
        leaf.astype(f"{leaf.dtype.kind}4") if is_narrowable(leaf) else leaf
        for leaf in jax.tree.leaves(args)
    ]
    non_float_parts = [
        f"{leaf.shape}" if is_float(leaf) else leaf for leaf in leaves if to_dtype(leaf) is None
    ]
    float_samples = [
        (str(leaf.dtype), _sample_values(to_numpy(leaf))) for leaf in leaves if is_float(leaf)
    ]
    return InputFingerprint(
        hash_tree(leaves), hash_tree(non_float_parts), float_samples, bool(list_arrays(leaves))
    )


def _sample_values(array: np.ndarray) -> list[float]:
    """Return evenly spaced elements of `array`, each as a real and an imaginary part."""
    indices = np.linspace(0, array.size - 1, min(array.size, _SAMPLE_SIZE), dtype=int)
    return array.flat[indices].astype(np.complex128).view(np.float64).tolist()
