"""Checks the gradients of a declared backward pass."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbench.worker.failure import WrongOutput
from jaxbench.worker.guards.conditioning import DIRECTION_SEEDS, move_leaf
from jaxbench.worker.guards.host_arrays import to_double_precision
from jaxbench.worker.guards.jaxprs import iter_subjaxprs, unwrap_jaxpr
from jaxbench.worker.guards.tolerance import Tolerance
from jaxbench.worker.load.redirect import is_user_file
from jaxbench.worker.probes.backward import BackwardPass

# A gradient is wrong if its error is this many times the uncertainty of the finite differences.
_MIN_ERROR_FACTOR = 10
_CUSTOM_RULE_PRIMITIVES = ("custom_vjp_call", "custom_jvp_call")


def require_consistent_gradients(
    backward_pass: BackwardPass, gradients: list[Any], tolerance: Tolerance
) -> None:
    """Raise WrongOutput if the user's derivative rule disagrees with the forward function.

    JAX's own rules are trusted. Nothing is checked if the function also calls `stop_gradient`,
    which makes the gradient differ deliberately.
    """
    if not _depends_on_user_rule(backward_pass):
        return
    step = max(tolerance.minimum, tolerance.narrowing) ** 0.5
    for position in sorted({position for position, _ in backward_pass.locations}):
        with np.errstate(all="ignore"):
            measurements = [
                _compare_with_differences(backward_pass, gradients, position, step, seed)
                for seed in DIRECTION_SEEDS
            ]
            error, uncertainty, magnitude = np.linalg.norm(measurements, axis=0)
        # A piecewise constant function, such as rounding, has no useful exact gradient.
        if magnitude and error > _MIN_ERROR_FACTOR * uncertainty:
            raise WrongOutput(
                f"the gradient for argument {position} differs from finite differences of the "
                f"function by about {error / magnitude:.2g} of their size; correct its custom_vjp "
                'or custom_jvp rule, or set allow="gradient" if the rule differs deliberately'
            )


def _compare_with_differences(
    backward_pass: BackwardPass, gradients: list[Any], position: int, step: float, seed: int
) -> tuple[float, float, float]:
    """Compare `gradients` with a central difference in one direction of the argument at `position`.

    Return the error of the change that the gradients predict, the uncertainty of the measured
    change, and its magnitude. The uncertainty is what doubling `step` changes, plus rounding.
    """

    def evaluate(signed_step: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        inputs = backward_pass.copy_inputs(partial(move_leaf, signed_step, seed), position)
        weighted_inputs = _multiply_arrays(inputs, gradients)
        outputs = backward_pass.run_forward(inputs)
        weighted_outputs = _multiply_arrays(outputs, backward_pass.cotangents)
        epsilons = [np.full(output.size, float(jnp.finfo(output.dtype).eps)) for output in outputs]
        return weighted_inputs, weighted_outputs, np.concatenate(epsilons)

    (predicted, measured, epsilons), (opposite_predicted, opposite_measured, _) = map(
        evaluate, (step, -step)
    )
    change = measured - opposite_measured
    coarse_change = (evaluate(2 * step)[1] - evaluate(-2 * step)[1]) / 2
    return (
        change.sum() - (predicted - opposite_predicted).sum(),
        float(np.linalg.norm(change - coarse_change) + np.linalg.norm(epsilons * measured)),
        float(np.linalg.norm(change)),
    )


def _multiply_arrays(arrays: list[Any], weights: list[Any]) -> np.ndarray:
    """Return the real parts of the elementwise products, concatenated."""
    products = (
        to_double_precision(np.asarray(array)) * to_double_precision(np.asarray(weight))
        for array, weight in zip(arrays, weights, strict=True)
    )
    return np.concatenate([product.real.ravel() for product in products])


def _depends_on_user_rule(backward_pass: BackwardPass) -> bool:
    """Return whether there is a user's derivative rule, and no `stop_gradient` outside it."""

    def iter_differentiated_equations(jaxpr: Any) -> Iterator[Any]:
        for eqn in unwrap_jaxpr(jaxpr).eqns:
            yield eqn
            if not eqn.primitive.name.startswith(_CUSTOM_RULE_PRIMITIVES):
                for subjaxpr in iter_subjaxprs(eqn):
                    yield from iter_differentiated_equations(subjaxpr)

    def is_user_rule(eqn: Any) -> bool:
        if not eqn.primitive.name.startswith(_CUSTOM_RULE_PRIMITIVES):
            return False
        debug_info = unwrap_jaxpr(next(iter_subjaxprs(eqn))).debug_info
        source = re.search(r" at (.*):\d+$", getattr(debug_info, "func_src_info", None) or "")
        return not source or is_user_file(source[1])

    with suppress(Exception):  # eager code may depend on values, or wait for them
        jaxpr = jax.make_jaxpr(backward_pass.run_forward)(backward_pass.inputs)
        eqns = list(iter_differentiated_equations(jaxpr))
        return any(map(is_user_rule, eqns)) and all(
            eqn.primitive.name != "stop_gradient" for eqn in eqns
        )
    return False
