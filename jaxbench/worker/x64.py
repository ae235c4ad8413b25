"""Enables JAX's 64-bit mode for the cases that need it, and only for those cases."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import jax
import numpy as np

from jaxbench.define.labels import to_dtype
from jaxbench.worker.failure import Misdeclared, WrongOutput
from jaxbench.worker.guards.arrays import list_arrays

T = TypeVar("T")

_TRUNCATION_PATTERN = r"Explicitly requested dtype .* truncated"
_X64_FLOAT_DTYPES = ("float64", "complex128")
_X64_DTYPES = (*_X64_FLOAT_DTYPES, "int64", "uint64")


def is_enabled() -> bool:
    return jax.config.values["jax_enable_x64"]


def enable_mode_if(condition: bool) -> Any:
    """Return a context manager that enables 64-bit mode, or a no-op if `condition` is false."""
    if not condition:
        return nullcontext()
    if hasattr(jax, "enable_x64"):
        return jax.enable_x64(True)
    from jax.experimental import enable_x64  # type: ignore[attr-defined]

    return enable_x64(True)


def retry_on_truncation(fn: Callable[[], T]) -> T:
    """Return `fn()`, retrying in 64-bit mode if JAX would truncate a requested dtype to 32 bits."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", _TRUNCATION_PATTERN)
        try:
            return fn()
        except UserWarning as warning:
            if not re.match(_TRUNCATION_PATTERN, str(warning)):
                raise
    with enable_mode_if(True):
        return fn()


def allow_truncation() -> None:
    """Make the enclosing `retry_on_truncation` keep 32-bit mode."""
    warnings.filterwarnings("ignore", _TRUNCATION_PATTERN)


def has_64_bit_axis_value(axis_values: Iterable[Any]) -> bool:
    """Return whether any of `axis_values` is a 64-bit dtype or the name of such a dtype."""
    return any(
        str(value if isinstance(value, str) else to_dtype(value)) in _X64_DTYPES
        for value in axis_values
    )


def needs_64_bits(args: Any) -> bool:
    """Return whether `args` has an array whose values 32 bits cannot hold.

    NumPy scalars count only if `args` has no other arrays.
    """
    return any(
        str(array.dtype) in _X64_DTYPES and not is_narrowable(array)
        for array in _list_typed_arrays(args)
    )


def is_narrowable(leaf: Any) -> bool:
    """Return whether `leaf` holds 64-bit NumPy integers that JAX would narrow without loss."""
    if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype not in (np.int64, np.uint64):
        return False
    limits = np.iinfo(f"{leaf.dtype.kind}4")
    return bool(limits.min <= leaf.min(initial=0) and leaf.max(initial=0) <= limits.max)


@contextmanager
def explain_overflow(args: Any) -> Iterator[None]:
    """Add a remedy to an error that the narrowing of the integers in `args` may have caused."""
    try:
        yield
    except (WrongOutput, OverflowError) as error:
        if is_enabled() or not any(map(is_narrowable, _list_typed_arrays(args))):
            raise
        message = f"{error} (JAX narrows 64-bit integer arguments; if they overflow, set x64=True)"
        if isinstance(error, WrongOutput):
            raise WrongOutput(message, error.max_error) from None
        raise Misdeclared(message) from None


def require_no_promotion(args: Any, output: Any) -> None:
    """Raise `Misdeclared` if `output` has 64-bit floats but `args` has only narrower floats.

    Only the device arrays in `output` count, and `args` must have at least one float array.

    Call this only if 64-bit mode was enabled because of the dtypes in `args`, not on request.
    """
    input_dtypes = _collect_dtype_names(args)
    has_narrow_floats = input_dtypes.isdisjoint(_X64_FLOAT_DTYPES) and any(
        "float" in name for name in input_dtypes
    )
    device_arrays = [leaf for leaf in jax.tree.leaves(output) if isinstance(leaf, jax.Array)]
    if has_narrow_floats and not _collect_dtype_names(device_arrays).isdisjoint(_X64_FLOAT_DTYPES):
        raise Misdeclared(
            "an integer argument that needs 64 bits enabled 64-bit mode, which promoted narrower "
            "floats to a float64 output; pass int32, or set x64=True if the promotion is intended"
        )


def _collect_dtype_names(tree: Any) -> set[str]:
    return {str(array.dtype) for array in _list_typed_arrays(tree)}


def _list_typed_arrays(tree: Any) -> list[Any]:
    """Return the arrays in `tree` whose dtypes matter.

    NumPy scalars count only if `tree` has no other arrays, because a scalar such as `np.sqrt(64)`
    is usually 64-bit by accident.
    """
    arrays = list_arrays(tree)
    return [array for array in arrays if not isinstance(array, np.generic)] or arrays
