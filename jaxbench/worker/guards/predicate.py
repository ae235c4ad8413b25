"""Applies a case's `check`, and tests whether it would reject a wrong output."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxbench.worker.failure import Misdeclared, WrongOutput
from jaxbench.worker.guards.arrays import is_array, is_float, list_arrays, perturb_leaf

Predicate = Callable[[Any], Any]


def require_accepted(output: Any, check: Predicate) -> bool:
    """Raise WrongOutput unless `check` accepts `output`.

    Return True if `check` returned booleans, and False if it returned None, as a `check` that only
    asserts does. Raise Misdeclared if it returned any other value.
    """
    try:
        result = check(output)
        result_leaves = jax.tree.leaves(list(result) if isinstance(result, Iterator) else result)
    except AssertionError as error:
        raise WrongOutput(" ".join(str(error).split())[:400] or "an assertion failed") from None
    if not all(np.asarray(leaf).dtype == bool for leaf in result_leaves):
        raise Misdeclared(f"check must return True or False, or assert; it returned {result!r:.40}")
    if not all(map(np.all, result_leaves)):
        raise WrongOutput("the check returned False")
    return bool(result_leaves)


def is_sensitive_to_values(
    output: Any, check: Predicate, returns_boolean: bool, has_inputs: bool
) -> bool:
    """Return whether `check` rejects a copy of `output` that has wrong values.

    If the call has array arguments (`has_inputs`) and `output` has floating-point arrays, `check`
    must also reject an output in which the floating-point arrays are zero. If no leaf of `output`
    can be perturbed, return True if `check` returns booleans or rejects an arbitrary object.
    `returns_boolean` is the result of `require_accepted`.

    Raise Misdeclared if `check` returns None and accepts every corrupted output that is tried.
    """

    def is_rejected(transform: Predicate, error_type: type[Exception] = Exception) -> bool:
        """Apply `transform` to each leaf, and return whether the check raises `error_type`."""
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                require_accepted(jax.tree.map(transform, output), check)
        except Exception as error:
            return isinstance(error, error_type)
        return False

    perturbations: list[Predicate] = [
        partial(perturb_leaf, scale=scale) for scale in (1, 1e-3, 1e6)
    ]
    # Try perturbing only the floating-point leaves first, because integer leaves may be indices
    # into those leaves.
    if any(map(is_float, list_arrays(output))):
        perturbations.insert(0, lambda leaf: perturb_leaf(leaf) if is_float(leaf) else leaf)
    if any(map(is_rejected, perturbations)):
        return not (has_inputs and any(map(is_float, list_arrays(output)))) or is_rejected(
            _zero_floats
        )
    if not list_arrays(output) and all(
        perturb_leaf(leaf) is leaf for leaf in jax.tree.leaves(output)
    ):
        # No leaf of `output` can be perturbed, so `check` cannot be tested with wrong values.
        if returns_boolean or is_rejected(lambda _: object()):
            return True
    # Require WrongOutput here, because a `check` that lacks its `return` statement may still raise
    # another exception for an unexpected shape.
    elif returns_boolean or any(
        is_rejected(transform, WrongOutput) for transform in _CORRUPTING_TRANSFORMS
    ):
        return False
    raise Misdeclared(
        "check returns nothing and accepts a corrupted output, so it cannot detect a wrong "
        "output; check must return True or False, or assert"
    )


def _zero_floats(leaf: Any) -> Any:
    """Return zeros for a floating-point `leaf`, like the output of a kernel that does nothing."""
    return perturb_leaf(leaf, scale=0) if is_float(leaf) else leaf


# Each function corrupts a leaf in one way: no elements, an extra axis, a wrong dtype, or NaNs.
_CORRUPTING_TRANSFORMS = (
    lambda leaf: leaf[:0],
    lambda leaf: np.full((*leaf.shape, 1), np.nan) if is_array(leaf) else np.nan,
    lambda leaf: np.zeros(leaf.shape, np.int8) if is_array(leaf) else leaf,
    lambda leaf: leaf * np.nan if is_float(leaf) else leaf,
)
