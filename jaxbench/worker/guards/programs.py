"""Analyzes traced programs for constant folding, purity, donation and matmul precision."""

import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxbench.worker.guards import jaxprs
from jaxbench.worker.guards.monitoring import MAX_LITERAL_ELEMENTS, Program
from jaxbench.worker.guards.tolerance import get_dtype_tolerance, get_precision_tolerance

_MATMUL_PRIMITIVES = {"dot_general", "conv_general_dilated", "ragged_dot", "ragged_dot_general"}
# Mosaic GPU's matmuls and cuDNN's LSTM, which have no `precision` parameter.
_MATMUL_PRIMITIVES |= {"wgmma", "wgmma_ref", "tcgen05_mma", "rnn_fwd", "rnn_bwd"}
_PRECISIONS = ("full", "tf32", "bf16")  # from most to least precise
_EXPENSIVE_PRIMITIVE = re.compile(
    r"reduce_|arg(max|min)|cum|dot|conv_|sort|fft|scatter|top_k|scan|while"
)
# The modules whose primitives lower to XLA's own operations, or to JAX's library calls.
_XLA_PRIMITIVE_MODULES = re.compile(
    r"jax\.experimental\.sparse|jax\._src\.(lax|ad_\w+|core|custom_derivatives|dispatch|pjit|prng"
    r"|random|shard_map|state|interpreters)\b"
)
_HLO_OPCODE = re.compile(r" = .*? ([a-z][\w-]*)\(")
_TRIVIAL_OPCODES = {
    "parameter",
    "constant",
    "copy",
    "tuple",
    "bitcast",
    "broadcast",
    "fusion",
    "call",
}
_COMPUTE_INTENSIVE_OPCODES = {
    "dot",
    "custom-call",
    "while",
    "convolution",
    "fft",
    "sort",
    "reduce-window",
    "cholesky",
}
_COMPUTE_INTENSIVE_OPCODES |= {"triangular-solve", "ragged-dot", "scatter", "select-and-scatter"}
_DATA_MOVEMENT_PRIMITIVES = {
    "transpose",
    "reshape",
    "slice",
    "squeeze",
    "copy",
    "broadcast_in_dim",
    "concatenate",
}
# Constant folding of an expensive operation is significant if it has at least this many elements.
MIN_FOLDED_ELEMENTS = 1000


def is_foldable(program: Program) -> bool:
    """Return whether `program` captures arrays and reads no argument other than Python scalars.

    XLA may evaluate such a program at compile time. Only captured arrays with more than
    MAX_LITERAL_ELEMENTS elements count. Return False if `program` has no jaxpr.
    """
    if program.jaxpr is None:
        return False
    body = jaxprs.unwrap_jaxpr(program.jaxpr)
    read_var_ids = {id(var) for eqn in body.eqns for var in eqn.invars}
    for var in body.invars:
        is_python_scalar = not var.aval.shape and getattr(var.aval, "weak_type", False)
        if id(var) in read_var_ids and not is_python_scalar:
            return False
    return any(np.size(constant) > MAX_LITERAL_ELEMENTS for constant in iter_constants(program))


def classify_folding(program: Program, flops: float) -> Literal["all", "most", ""]:
    """Return how much of the work of `program` XLA removed by constant folding.

    The result is "all", "most", or "" for little or none. It is also "" if `program` has no jaxpr.
    `flops` is the declared FLOP count of one call, or 0 if none is declared.
    """
    if program.jaxpr is None:
        return ""
    live_eqns, used_input_mask = jaxprs.analyze_liveness(program.jaxpr)
    constant_eqn_ids = set(map(id, jaxprs.iter_constant_equations(program.jaxpr)))
    expensive_eqns = [
        eqn
        for eqn in live_eqns
        if id(eqn) in constant_eqn_ids and _EXPENSIVE_PRIMITIVE.match(eqn.primitive.name)
    ]
    max_constant_size = max(map(jaxprs.get_equation_size, expensive_eqns), default=0)
    if max_constant_size < MIN_FOLDED_ELEMENTS and not flops:
        return ""
    hlo_text = program.executable.as_text()
    shapes = re.findall(r"\w\[([\d,]+)\]", hlo_text)
    max_array_size = max((math.prod(map(int, shape.split(","))) for shape in shapes), default=1)
    opcodes = _HLO_OPCODE.findall(hlo_text)
    is_trivial = _TRIVIAL_OPCODES.issuperset(opcodes) and not any(used_input_mask)
    # An opcode that is not compute-intensive does only a few FLOPs for each element, which bounds
    # the FLOP count of a program that has no compute-intensive opcode.
    is_below_declared_flops = (
        _COMPUTE_INTENSIVE_OPCODES.isdisjoint(opcodes)
        and flops > 10 * len(opcodes) * max_array_size
    )
    if not is_trivial and not is_below_declared_flops and 10 * max_array_size > max_constant_size:
        return ""
    return (
        "all" if max_constant_size >= MIN_FOLDED_ELEMENTS and not any(used_input_mask) else "most"
    )


def list_used_inputs(program: Program) -> list[Any]:
    """Return the abstract value of each argument that the outputs of `program` depend on.

    Captured arrays are an implementation choice of the kernel, so they are included only if no
    floating-point array argument is used, and only if their size exceeds MAX_LITERAL_ELEMENTS.
    """
    input_vars = jaxprs.unwrap_jaxpr(program.jaxpr).invars
    used_input_mask = jaxprs.analyze_liveness(program.jaxpr)[1]
    inputs = [var.aval for var, is_used in zip(input_vars, used_input_mask, strict=True) if is_used]
    inputs = [aval for aval in inputs if hasattr(aval, "dtype")]
    if not any(aval.shape and jnp.issubdtype(aval.dtype, jnp.inexact) for aval in inputs):
        inputs += [
            constant
            for constant in iter_constants(program)
            if np.size(constant) > MAX_LITERAL_ELEMENTS
        ]
    return inputs


def is_cast(program: Program) -> bool:
    """Return whether `program` only moves values and converts their dtype."""
    return collect_primitive_names(program) - _DATA_MOVEMENT_PRIMITIVES == {"convert_element_type"}


def collect_primitive_names(program: Program) -> set[str]:
    """Return the names of the primitives in `program` and its nested jaxprs, except for `jit`."""
    return {eqn.primitive.name for eqn in jaxprs.iter_equations(program.jaxpr)} - {"jit", "pjit"}


def is_pure(program: Program) -> bool:
    """Return whether `program` runs only XLA code, so equal inputs give equal work and outputs.

    A Pallas kernel with `interpret=True` counts as XLA code. Return False if `program` has effects
    or has no jaxpr.
    """
    return program.jaxpr is not None and not program.jaxpr.effects and not has_foreign_code(program)


def has_foreign_code(program: Program) -> bool:
    """Return whether `program` may run code that neither XLA generates nor JAX's core calls.

    Any unknown primitive counts, such as a callback, a foreign call or a compiled Pallas kernel.
    """

    def is_foreign(jaxpr: Any) -> bool:
        return any(
            eqn.primitive not in xla_primitives or any(map(is_foreign, jaxprs.iter_subjaxprs(eqn)))
            for eqn in jaxprs.unwrap_jaxpr(jaxpr).eqns
            if eqn.params.get("interpret") is not True
        )

    xla_primitives = _collect_xla_primitives(len(sys.modules))
    return program.jaxpr is None or is_foreign(program.jaxpr)


@lru_cache(1)
def _collect_xla_primitives(module_count: int) -> set[Any]:
    """Return the primitives of _XLA_PRIMITIVE_MODULES. `module_count` is only the cache key."""
    modules = [
        module for name, module in list(sys.modules.items()) if _XLA_PRIMITIVE_MODULES.match(name)
    ]
    primitive_type = type(jax.lax.add_p)
    return {
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, primitive_type)
    }


def find_narrowing(programs: Sequence[Program]) -> float:
    """Return the tolerance of the coarsest precision to which `programs` round wider arrays."""

    def get_tolerance(variables: Sequence[Any]) -> list[float]:
        arrays = (var.aval for var in variables if getattr(var.aval, "shape", ()))
        return [value for aval in arrays if (value := get_dtype_tolerance([aval.dtype]))]

    narrowing = 0.0
    for program in (program for program in programs if program.jaxpr is not None):
        for eqn in jaxprs.iter_equations(program.jaxpr):
            if "mantissa_bits" in eqn.params:
                narrowing = max(narrowing, get_precision_tolerance(eqn.params["mantissa_bits"]))
            elif "new_dtype" in eqn.params or "preferred_element_type" in eqn.params:
                input_tolerance = min(get_tolerance(eqn.invars), default=math.inf)
                output_tolerances = get_tolerance(eqn.outvars)
                narrowing = max(
                    [narrowing, *(value for value in output_tolerances if value > input_tolerance)]
                )
    return narrowing


def is_interpreted(program: Program) -> bool:
    """Return whether `program` contains a Pallas kernel in interpret mode."""
    equations = () if program.jaxpr is None else jaxprs.iter_equations(program.jaxpr)
    return any(eqn.params.get("interpret") for eqn in equations)


def is_donation_dropped(program: Program) -> bool:
    """Return whether a nested jit donates an argument of `program`, but the outer jit does not.

    JAX ignores the donation of a nested jit. Return False if the outer jit donates any argument.
    """
    body = jaxprs.unwrap_jaxpr(program.jaxpr)
    argument_ids = set(map(id, body.invars))
    return not program.donates and any(
        is_donated and id(var) in argument_ids
        for eqn in body.eqns
        for var, is_donated in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
    )


def get_matmul_platform() -> str:
    """Return the platform whose default matmul precision applies to the current device.

    Return "cpu", which has full precision, for a GPU on which TF32 is disabled or unavailable, such
    as a T4.
    """
    device = jax.devices()[0]
    has_tf32 = not re.match(r"[3-7]\.", str(getattr(device, "compute_capability", "")))
    is_tf32_disabled = not has_tf32 or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
    return "cpu" if device.platform == "gpu" and is_tf32_disabled else device.platform


def find_matmul_precision(programs: Sequence[Program], platform: str) -> str | None:
    """Return the lowest precision of the matmuls in `programs`, or None if there are none."""
    precisions = [
        classify_precision(eqn.params.get("precision"), _get_operand_dtype(eqn), platform)
        for program in programs
        if program.jaxpr is not None
        for eqn in jaxprs.iter_equations(program.jaxpr)
        if eqn.primitive.name in _MATMUL_PRIMITIVES
    ]
    # An ahead-of-time compiled function has no jaxpr, so assume the default precision for any
    # matmul in its HLO text.
    hlo_texts = (program.executable.as_text() for program in programs if program.jaxpr is None)
    if any(re.search(r" dot\(|cublas", text) for text in hlo_texts):
        precisions.append(classify_precision(None, np.float32, platform))
    return max(precisions, key=_PRECISIONS.index, default=None)


def _get_operand_dtype(eqn: Any) -> Any:
    """Return the dtype to which the matmul `eqn` promotes its operands, as in `int8 @ float32`."""
    # A Mosaic GPU matmul takes its accumulator first.
    operands = eqn.invars[1:3] if "mma" in eqn.primitive.name else eqn.invars[:2]
    dtypes = [var.aval.dtype for var in operands]
    return max(dtypes, key=lambda dtype: (jnp.issubdtype(dtype, jnp.inexact), dtype.itemsize))


def classify_precision(requested_precision: Any, dtype: Any, platform: str) -> str:
    """Return "full", "tf32" or "bf16": the effective precision of a matmul on `platform`.

    The result is always "full" if `dtype` is neither float32 nor complex64.
    """
    if dtype not in (np.float32, np.complex64):
        return "full"
    lhs_precision = (
        requested_precision[0] if isinstance(requested_precision, tuple) else requested_precision
    )
    precision_name = getattr(lhs_precision, "name", "DEFAULT")
    if precision_name == "HIGHEST" or re.match(r"F32|F64|.*_X\d", precision_name):
        return "full"
    if precision_name in ("DEFAULT", "HIGH"):
        return {"cpu": "full", "gpu": "tf32"}.get(platform, "bf16")
    return "tf32" if precision_name.startswith(("TF32", "F16")) else "bf16"


def iter_constants(program: Program) -> Iterator[Any]:
    """Yield the captured constants and the literals of `program`, including nested jaxprs."""
    for jaxpr in jaxprs.iter_jaxprs(program.jaxpr):
        yield from getattr(jaxpr, "consts", ())
        for eqn in jaxprs.unwrap_jaxpr(jaxpr).eqns:
            yield from (var.val for var in eqn.invars if hasattr(var, "val"))
