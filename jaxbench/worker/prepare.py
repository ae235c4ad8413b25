"""Sets up a case, compiles it and checks its output, once, before the case is timed."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxbench.define.case import Case
from jaxbench.define.grid import Family
from jaxbench.protocol import CaseMetadata, Prepare
from jaxbench.worker import allocator, backend, x64
from jaxbench.worker.call import (
    FirstCall,
    WaitForParent,
    list_traced_arguments,
    run_first_call,
)
from jaxbench.worker.cleanup import apply_scope
from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.guards import arrays, programs
from jaxbench.worker.guards.check import compute_reference
from jaxbench.worker.guards.digests import hash_arguments, hash_programs
from jaxbench.worker.guards.first_checks import check_first_output, set_up_checks
from jaxbench.worker.guards.inputs import compute_fingerprint
from jaxbench.worker.guards.monitoring import Program, monitor_compilations
from jaxbench.worker.guards.poison import list_buffer_specs
from jaxbench.worker.load.catalog import CatalogEntry
from jaxbench.worker.loop import (
    Loop,
    has_device_arrays,
    require_waitable_output,
    select_waiter,
)
from jaxbench.worker.prepared_case import PreparedCase
from jaxbench.worker.probes.backward import BackwardPass
from jaxbench.worker.probes.layers import annotate_layers


def prepare_entry(
    entry: CatalogEntry, request: Prepare, wait_for_parent: WaitForParent | None = None
) -> PreparedCase:
    """Set up, compile and check the case in `entry`, and return it ready to be timed.

    A plain benchmark skips these steps. `wait_for_parent`, if set, is called before and after the
    case's first call.
    """
    if not isinstance(entry.family, Family):
        return PreparedCase(entry, CaseMetadata(x64=x64.is_enabled()))
    with (
        backend.use_compilation_cache(request.cache_directory),
        x64.enable_mode_if(x64.has_64_bit_axis_value(entry.axis_values.values())),
    ):
        return x64.retry_on_truncation(
            partial(_prepare_case, entry, entry.family, request, wait_for_parent)
        )


def _prepare_case(
    entry: CatalogEntry, family: Family, request: Prepare, wait_for_parent: WaitForParent | None
) -> PreparedCase:
    """Build the `Case` with the factory of `family`, make its first call, and check the output."""
    case = family.factory(**entry.axis_values)
    malloc_thresholds = allocator.read_thresholds()
    if not isinstance(case, Case):
        raise Misdeclared(f"{family.name} must return a jb.Case, not {type(case).__name__}")
    apply_scope(case.scope)
    if case.is_captured:
        x64.allow_truncation()
    argument_values = case.inputs
    if request.is_candidate:
        argument_values = list(filter(arrays.is_operand, jax.tree.leaves(argument_values)))
    input_fingerprint = compute_fingerprint(argument_values) if request.is_validation else None
    arguments_digest = hash_arguments(argument_values) if request.computes_digests else ""
    is_x64_requested = x64.is_enabled() or case.x64
    uses_x64 = is_x64_requested or (
        not case.is_captured and x64.needs_64_bits(list_traced_arguments(case))
    )
    checks_first_output = request.check and not request.is_repeat
    with x64.enable_mode_if(uses_x64), x64.explain_overflow(list_traced_arguments(case)):
        expected_output = (
            compute_reference(case, case.rows[0], request.reference_directory)
            if checks_first_output
            else None
        )
        models = (case.fn, case.rows[0]) if request.annotates_layers else ()
        with (
            nullcontext() if entry.descriptor.capture_key else backend.isolate_compilation(request),
            monitor_compilations() as compilations,
            annotate_layers(models),
        ):
            first_call = run_first_call(case, wait_for_parent)
        call = first_call.call
        output = first_call.result.output
        activity = first_call.activity
        if not case.is_captured:
            require_waitable_output(output, must_have_leaves=bool(case.jit or activity.programs))
        if uses_x64 and not is_x64_requested:
            x64.require_no_promotion(list_traced_arguments(case), output)
        loop = _build_loop(first_call, uses_x64)
        prepared = PreparedCase(
            entry,
            _build_metadata(case, output, activity.programs, uses_x64),
            dict(case.counters),
            case=case,
            loop=loop,
            input_fingerprint=input_fingerprint,
            first_programs=activity.programs,
            effects=call.effects,
            upload_seconds=call.upload_seconds,
            malloc_thresholds=malloc_thresholds,
        )
        prepared.metadata.set_compile_time(
            case.stage_seconds or compilations.sum_seconds_by_stage()
        )
        if request.computes_digests:
            digests = hash_programs(activity.programs) | {"arguments": arguments_digest}
            prepared.metadata.digests = digests | ({"is_pure": "yes"} if prepared.is_pure else {})
        if request.is_validation and expected_output is not None and not request.is_candidate:
            prepared.reference_digest = arrays.hash_tree(expected_output)
        state_args = [
            call.rows[0][position] for position in (*call.carry, *loop.original_arguments)
        ]
        prepared.has_finite_initial_state = bool(state_args) and arrays.is_finite(state_args)
        uses_jax = call.is_on_device or activity.programs or activity.uploads
        prepared.runs_on_host = activity.is_monitored and not uses_jax
        if request.check and not (request.is_repeat and prepared.is_pure):
            set_up_checks(prepared, case, call, output, request)
        if case.grad:
            prepared.backward_pass = BackwardPass(case, loop)
        prepared.first_result = first_call.result
        if checks_first_output:
            check_first_output(prepared, expected_output)
    return prepared


def _build_loop(first_call: FirstCall, uses_x64: bool) -> Loop:
    call, output, effects = first_call.call, first_call.raw_output, first_call.call.effects
    loop = Loop(call.fn, call.rows, select_waiter(output), uses_x64, call.donate, call.carry)
    loop.carried_output, loop.lifted = output if call.carry else None, call.lifted
    if call.donate:
        loop.output_bytes = sum(array.nbytes for array in arrays.list_arrays(output))
    first_programs = first_call.activity.programs
    is_on_host = any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(output))
    if is_on_host or not first_programs or any(map(programs.has_foreign_code, first_programs)):
        loop.poisoned_outputs = list_buffer_specs(arrays.list_arrays(output))
    loop.original_arguments = effects.original_arguments
    loop.replaced_positions = effects.replaced_positions
    # All outputs of one program become ready together. If the call runs one program and returns
    # device arrays, waiting for `output` therefore also waits for the replaced arguments.
    if len(first_call.activity.programs) != 1 or not has_device_arrays(output):
        loop.awaited_positions = effects.replaced_positions
    return loop


def _build_metadata(
    case: Case, output: Any, first_programs: list[Program], uses_x64: bool
) -> CaseMetadata:
    float_dtypes = sorted(
        {str(array.dtype) for array in arrays.list_arrays(output) if arrays.is_float(array)}
    )
    return CaseMetadata(
        x64=uses_x64,
        matmul_precision=programs.find_matmul_precision(
            first_programs, programs.get_matmul_platform()
        ),
        output_types=", ".join(float_dtypes) or None,
        work=case.work,
    )
