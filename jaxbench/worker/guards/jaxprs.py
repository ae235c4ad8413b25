"""Traverses and analyzes jaxprs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

_CALL_PRIMITIVES = (
    "jit",
    "pjit",
    "checkpoint",
    "remat",
    "remat2",
    "closed_call",
    "custom_jvp_call",
)


def unwrap_jaxpr(jaxpr: Any) -> Any:
    """Return the jaxpr inside a ClosedJaxpr, or any other value unchanged."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def iter_jaxprs(jaxpr: Any) -> Iterator[Any]:
    """Yield `jaxpr` and every jaxpr that is nested in it."""
    yield jaxpr
    for eqn in unwrap_jaxpr(jaxpr).eqns:
        for subjaxpr in iter_subjaxprs(eqn):
            yield from iter_jaxprs(subjaxpr)


def iter_subjaxprs(eqn: Any) -> Iterator[Any]:
    """Yield the jaxprs among the parameters of `eqn`."""
    params = jax.tree.leaves(list(eqn.params.values()))
    return (param for param in params if hasattr(unwrap_jaxpr(param), "eqns"))


def iter_equations(jaxpr: Any) -> Iterator[Any]:
    """Yield the equations of `jaxpr` and of every jaxpr that is nested in it."""
    return (eqn for subjaxpr in iter_jaxprs(jaxpr) for eqn in unwrap_jaxpr(subjaxpr).eqns)


def _get_callee(eqn: Any) -> Any:
    """Return the nested jaxpr of a call equation such as `jit`, or None for any other `eqn`.

    Also return None if `eqn` and the nested jaxpr have different numbers of inputs.
    """
    callee = eqn.primitive.name in _CALL_PRIMITIVES and eqn.params.get(
        "jaxpr", eqn.params.get("call_jaxpr")
    )
    return callee if callee and len(unwrap_jaxpr(callee).invars) == len(eqn.invars) else None


def analyze_liveness(
    jaxpr: Any, output_mask: Sequence[bool] | None = None
) -> tuple[list[Any], list[bool]]:
    """Return the equations that the outputs depend on, and a mask of the inputs that they use.

    `output_mask` selects the outputs, and defaults to all of them. An equation with effects is
    always included. A call equation is replaced by the live equations of its callee.
    """
    body, live_eqns = unwrap_jaxpr(jaxpr), []
    live_var_ids = {
        id(var) for index, var in enumerate(body.outvars) if not output_mask or output_mask[index]
    }
    for eqn in reversed(body.eqns):
        live_outputs = [id(var) in live_var_ids for var in eqn.outvars]
        if not any(live_outputs) and not eqn.effects:
            continue
        inlined_eqns, used_inputs = [eqn], [True] * len(eqn.invars)
        if callee := _get_callee(eqn):
            inlined_eqns, used_inputs = analyze_liveness(callee, live_outputs)
        live_eqns += inlined_eqns
        live_var_ids.update(
            id(var) for var, is_used in zip(eqn.invars, used_inputs, strict=True) if is_used
        )
    return live_eqns, [id(var) in live_var_ids for var in body.invars]


def iter_constant_equations(
    jaxpr: Any, varying_mask: Sequence[bool] | None = None
) -> Iterator[Any]:
    """Yield the equations of `jaxpr` that depend on no varying input.

    `varying_mask` marks the inputs that vary, and defaults to all of them. A call equation is
    replaced by the constant equations of its callee.
    """
    body = unwrap_jaxpr(jaxpr)
    varying_var_ids = {
        id(var)
        for index, var in enumerate(body.invars)
        if varying_mask is None or varying_mask[index]
    }
    for eqn in body.eqns:
        varying_inputs = [id(var) in varying_var_ids for var in eqn.invars]
        if callee := _get_callee(eqn):
            yield from iter_constant_equations(callee, varying_inputs)
        elif not any(varying_inputs):
            yield eqn
        if any(varying_inputs):
            varying_var_ids.update(map(id, eqn.outvars))


def get_equation_size(eqn: Any) -> int:
    """Return the number of elements in the largest operand or result of `eqn`."""
    shapes = (getattr(var.aval, "shape", ()) for var in (*eqn.invars, *eqn.outvars))
    return max(map(math.prod, shapes), default=0)


def estimate_work(eqns: Iterable[Any]) -> int:
    """Return the sum of the sizes of `eqns`, in elements, as an estimate of their cost."""
    return sum(map(get_equation_size, eqns))


def has_dead_backward_pass(jaxpr: Any) -> bool:
    """Return whether `jaxpr` computes gradients, but no output depends on any of them."""

    def iter_backward_equations(jaxpr: Any, is_in_backward_pass: bool) -> Iterator[Any]:
        for eqn in unwrap_jaxpr(jaxpr).eqns:
            is_backward = is_in_backward_pass or "transpose(jvp(" in str(eqn.source_info.name_stack)
            if callee := _get_callee(eqn):
                yield from iter_backward_equations(callee, is_backward)
            elif is_backward:
                yield eqn

    backward_eqn_ids = set(map(id, iter_backward_equations(jaxpr, False)))
    return bool(backward_eqn_ids) and backward_eqn_ids.isdisjoint(
        map(id, analyze_liveness(jaxpr)[0])
    )
