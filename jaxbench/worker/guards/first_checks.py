"""Derives the tolerance of a case, and checks its output and its gradients before it is timed."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbench.define.case import Case
from jaxbench.define.labels import to_dtype
from jaxbench.protocol import Prepare
from jaxbench.worker.call import Call
from jaxbench.worker.guards import arrays, programs
from jaxbench.worker.guards.check import OutputChecker
from jaxbench.worker.guards.gradients import require_consistent_gradients
from jaxbench.worker.guards.replicas import require_equal_replicas
from jaxbench.worker.guards.tolerance import Tolerance, derive_tolerance, get_matmul_tolerance
from jaxbench.worker.loop import JIT_FUNCTION_TYPE
from jaxbench.worker.prepared_case import PreparedCase
from jaxbench.worker.probes.backward import BackwardPass

_POISONED_TEMPLATE = (
    "in a second call, whose memory was filled with NaN or -1, {} (the call must write every value "
    "of its output)"
)


def check_first_output(prepared: PreparedCase, expected: Any) -> None:
    """Raise WrongOutput if the first output or a gradient is wrong, and note unchecked NaNs."""
    checker, loop, result = prepared.checker, prepared.loop, prepared.first_result
    assert loop and result
    require_equal_replicas(result.output, prepared.tolerance)
    if checker:
        checker.check_all_rows(result.output, expected)
    elif arrays.has_nan(result.output):
        prepared.metadata.add_note("nan: the output holds NaN")
    # The first call's memory is not poisoned, because that would slow its compilation.
    if loop.poisoned_outputs and prepared.first_output_digest and not prepared.runs_on_host:
        prepared.first_result = loop.compute_result(0)
        if (
            checker
            and arrays.hash_tree(prepared.first_result.output) != prepared.first_output_digest
        ):
            checker.check_row(0, _POISONED_TEMPLATE)
    if prepared.backward_pass:
        _check_gradients(prepared, prepared.backward_pass)


def _check_gradients(prepared: PreparedCase, backward_pass: BackwardPass) -> None:
    assert prepared.case
    gradients = backward_pass.list_gradients()
    for path, gradient in gradients:
        require_equal_replicas(gradient, prepared.tolerance, path)
        if not arrays.is_finite(gradient):
            prepared.metadata.add_note(f"nan: the output{path} holds NaN or infinity")
            return
    if prepared.checker and "gradient" not in prepared.case.allow:
        leaves = [gradient for _, gradient in gradients]
        require_consistent_gradients(backward_pass, leaves, prepared.tolerance)


def set_up_checks(
    prepared: PreparedCase, case: Case, call: Call, output: Any, request: Prepare
) -> None:
    """Set the `tolerance` of `prepared`, and its `checker` and `first_output_digest` if needed."""
    prepared.tolerance = replace(_infer_tolerance(prepared, call, output), declared=case.tolerance)
    if case.expect or case.check:
        original_arguments = call.effects.original_arguments
        assert prepared.loop
        if call.lifted:
            row = prepared.loop.get_initial_arguments(0)
            original_arguments = {
                position: call.lifted.unflatten_argument(position, row)
                for position in original_arguments
            }
        prepared.checker = OutputChecker(
            case,
            prepared.loop,
            prepared.tolerance,
            prepared.metadata,
            original_arguments,
            request.reference_directory,
        )
    if prepared.checker or request.is_validation:
        prepared.first_output_digest = arrays.hash_tree(output)


def _infer_tolerance(prepared: PreparedCase, call: Call, output: Any) -> Tolerance:
    """Return the tolerance with which `output` is compared with the expected output.

    It depends on the dtypes of the inputs and of the axis values, on the matmul precision, and on
    the size of the largest output array.
    """
    first_programs, platform = prepared.first_programs, programs.get_matmul_platform()
    argument_leaves = map(arrays.dereference_leaf, jax.tree.leaves(call.rows[0]))
    inputs = [leaf for leaf in argument_leaves if arrays.is_array(leaf) or hasattr(leaf, "tocoo")]
    has_one_program = len(first_programs) == 1 and first_programs[0].jaxpr is not None
    if has_one_program and (type(call.fn) is JIT_FUNCTION_TYPE or call.effects.operand_types):
        inputs = programs.list_used_inputs(first_programs[0])
    elif any(jnp.issubdtype(operand.dtype, jnp.inexact) for operand in call.effects.operand_types):
        inputs = call.effects.operand_types
    axis_dtypes = [
        dtype for dtype in map(to_dtype, prepared.entry.axis_values.values()) if dtype is not None
    ]
    matmul_precisions = (
        prepared.metadata.matmul_precision,
        programs.classify_precision(None, np.float32, platform),
    )
    max_output_size = max((array.size for array in arrays.list_arrays(output)), default=0)
    tolerance = derive_tolerance(inputs, max_output_size, axis_dtypes, matmul_precisions)
    narrowing = max(
        programs.find_narrowing(first_programs), get_matmul_tolerance(matmul_precisions[0])
    )
    is_opaque = bool(prepared.loop and prepared.loop.poisoned_outputs)
    tolerance = replace(tolerance, narrowing=narrowing, is_opaque=is_opaque)
    # A program that only converts dtypes may have the full rounding error of its output dtype.
    is_cast = has_one_program and programs.is_cast(first_programs[0])
    return replace(tolerance, coarsest_output=1) if is_cast else tolerance
