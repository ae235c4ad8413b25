"""Derives the error tolerance of a case from its inputs and the platform.

A kernel cannot raise the tolerance by computing in a lower precision than its inputs and the
platform's defaults justify.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

# For float64, float32, float16 or TF32, and bfloat16. A narrower type gets its epsilon.
_TOLERANCE_BY_MANTISSA_BITS = {52: 1e-10, 23: 5e-5, 10: 4e-3, 7: 2e-2}
_MANTISSA_BITS_BY_PRECISION = {"tf32": 10, "bf16": 7}
# An input array's dtype affects the tolerance only if that dtype's element count is at least
# MIN_DTYPE_FRACTION of all floating-point input elements or of the output size, whichever is
# smaller. The output size counts as at least MIN_OUTPUT_SIZE.
MIN_DTYPE_FRACTION, MIN_OUTPUT_SIZE = 0.1, 256


@dataclass(frozen=True)
class Tolerance:
    """The bounds from which the allowed error of each output array is resolved."""

    minimum: float = 0  # the lower bound for every floating-point output
    # The upper bound on the tolerance that an output gets from its own dtype. The reference's dtype
    # can raise this bound.
    coarsest_output: float = 0
    declared: float | None = None  # the `tolerance` of the Case, which overrides both bounds
    # The tolerance of the coarsest precision to which the kernel itself rounds wider values.
    narrowing: float = 0
    is_opaque: bool = False  # the kernel runs code without a jaxpr, which may also narrow values

    def resolve_for_dtypes(self, actual_dtype: Any, expected_dtype: Any) -> float:
        """Return the allowed error for an output of `actual_dtype` against `expected_dtype`.

        An output that is not floating-point must be exact, even if a tolerance is declared.
        """
        if not (output_tolerance := get_dtype_tolerance([actual_dtype])):
            return 0
        if self.declared is not None:
            return self.declared
        return max(
            self.minimum,
            min(output_tolerance, max(self.coarsest_output, get_dtype_tolerance([expected_dtype]))),
        )

    def allows_deviations(self, actual_dtype: Any, expected_dtype: Any) -> bool:
        """Return whether an output may also differ by what the problem's conditioning explains.

        That would hide the error of a kernel that narrows its values, and would exceed a declared
        tolerance.
        """
        if not get_dtype_tolerance([actual_dtype]):
            return self.narrowing <= self.minimum
        allowed_error = self.resolve_for_dtypes(actual_dtype, expected_dtype)
        return self.declared is None and self.narrowing <= allowed_error

    def combine_with_baseline(self, baseline: "Tolerance") -> "Tolerance":
        """Return the tolerance for a comparison with the output of a kernel that has `baseline`.

        The coarser bounds apply. A precision to which both kernels round belongs to the problem.
        """
        declared_values = [
            value for value in (self.declared, baseline.declared) if value is not None
        ]
        return Tolerance(
            max(self.minimum, baseline.minimum, _cap_tolerance(self.narrowing, baseline.narrowing)),
            max(self.coarsest_output, baseline.coarsest_output),
            max(declared_values, default=None),
            0 if self.narrowing == baseline.narrowing else max(self.narrowing, baseline.narrowing),
            self.is_opaque,
        )


def get_precision_tolerance(mantissa_bits: int) -> float:
    return _TOLERANCE_BY_MANTISSA_BITS.get(mantissa_bits, 2.0**-mantissa_bits)


def get_dtype_tolerance(dtypes: Iterable[Any]) -> float:
    """Return the tolerance of the least precise of `dtypes`, or 0 if none is floating-point."""
    float_infos = [jnp.finfo(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    return max((get_precision_tolerance(info.nmant) for info in float_infos), default=0)


def get_matmul_tolerance(precision: str | None) -> float:
    """Return the tolerance of a float32 matmul with `precision`, or 0 for full precision."""
    mantissa_bits = _MANTISSA_BITS_BY_PRECISION.get(precision or "")
    return get_precision_tolerance(mantissa_bits) if mantissa_bits else 0


def _cap_tolerance(*tolerances: float) -> float:
    """Return the least of `tolerances` and that of bfloat16.

    Values that are narrower, such as quantized weights, are exact, and are widened before use.
    """
    return min(*tolerances, get_dtype_tolerance([jnp.bfloat16]))


def derive_tolerance(
    inputs: Sequence[Any],
    output_size: int,
    axis_dtypes: Iterable[Any],
    matmul_precisions: Sequence[str | None],
) -> Tolerance:
    """Return the tolerance for an output that depends on the arrays in `inputs`.

    `output_size` is the element count of the largest output array. `axis_dtypes` are the dtypes
    among the case's axis values. `matmul_precisions` holds the precision that the kernel uses and
    the platform's default precision, and the more precise of the two applies.
    """
    element_counts: Counter[Any] = Counter()
    for array in (
        array for array in inputs if array.shape and jnp.issubdtype(array.dtype, jnp.inexact)
    ):
        element_counts[array.dtype] += math.prod(array.shape)
    min_count = MIN_DTYPE_FRACTION * min(element_counts.total(), max(output_size, MIN_OUTPUT_SIZE))
    dominant_dtypes = [dtype for dtype, count in element_counts.items() if count >= min_count]
    input_tolerance = _cap_tolerance(get_dtype_tolerance(dominant_dtypes))
    matmul_tolerance = min(map(get_matmul_tolerance, matmul_precisions))
    output_dtypes = dominant_dtypes or [
        jnp.float32,
        *axis_dtypes,
        *{scalar.dtype for scalar in inputs},
    ]
    return Tolerance(max(input_tolerance, matmul_tolerance), get_dtype_tolerance(output_dtypes))
