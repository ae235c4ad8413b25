"""Converts a `Case` to a jitted function with on-device arguments, and makes its first call.

A row is one tuple of positional arguments. A case has several rows only if an argument is a
`Cycle`. A model is an argument that contains a mutable object, such as a neural network module.
"""

import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbench.define.case import Case
from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.guards.arrays import (
    is_array,
    is_mutable_array,
    list_arrays,
    list_leaves_with_paths,
)
from jaxbench.worker.guards.monitoring import (
    Activity,
    Program,
    clear_compilations,
    compile_program,
    ignore_compilations,
    monitor_activity,
    monitor_compilations,
)
from jaxbench.worker.guards.mutation import (
    InputSnapshot,
    has_changed_leaves,
    require_gradients_used,
)
from jaxbench.worker.guards.programs import is_donation_dropped
from jaxbench.worker.lifting import (
    InPlaceUpdateError,
    LiftedFunction,
    can_benefit_from_lifting,
    is_direct_replacement,
    wrap_with_update_check,
)
from jaxbench.worker.loop import (
    JIT_FUNCTION_TYPE,
    CallResult,
    collect_call_result,
    copy_arguments,
    has_device_arrays,
    is_jax_jit,
    is_jitted,
    is_library_jit,
    wait_for_arguments,
)
from jaxbench.worker.probes.cores import get_page_fault_count
from jaxbench.worker.trees import is_mutable_object, iter_nodes, map_leaves

# A function that blocks until the parent sends `Proceed`. Its argument is True if the call has
# already been compiled.
WaitForParent = Callable[[bool], None]


@dataclass(frozen=True)
class CallEffects:
    """The side effects and the cost of a case's first call."""

    # Maps the position of each argument that the call updated in place to its original value.
    original_arguments: dict[int, Any] = field(default_factory=dict)
    # The positions of the arguments in which the call stored new device arrays.
    replaced_positions: tuple[int, ...] = ()
    # Restores the arrays that the function captures and the call modified. None if there are none.
    restore_captures: Callable[[], None] | None = None
    # The shape and dtype of each argument array that was passed to a program.
    operand_types: list[Any] = field(default_factory=list)
    duration_ns: float = 0  # Excludes compilation.
    # True if the case has a single row, and this call uploaded no array to the device.
    is_representative: bool = False
    page_fault_count: int = 0


@dataclass(frozen=True)
class Call:
    """A function and the argument rows to call it with."""

    fn: Callable[..., Any]
    rows: list[tuple[Any, ...]]
    donate: tuple[int, ...]  # The positions of the donated arguments.
    carry: tuple[int, ...]  # The positions of the arguments that the previous output replaces.
    upload_seconds: float
    is_on_device: bool  # Whether NumPy arguments were moved to the device.
    lifted: LiftedFunction | None = None
    # The case's own model arguments by position, if `rows` holds copies of them.
    original_models: dict[int, Any] = field(default_factory=dict)
    effects: CallEffects = field(default_factory=CallEffects)


class _NotInPlaceError(Exception):
    """The call did not update its carried models in place, so `carry` must use its output."""


class FirstCall(NamedTuple):
    """A `Call` that has run once, with its results."""

    call: Call
    raw_output: Any  # The return value of `call.fn`.
    result: CallResult
    activity: Activity


def list_traced_arguments(case: Case) -> list[Any]:
    """Return the non-static arguments of all rows of `case`."""
    return [
        arg for row in case.rows for position, arg in enumerate(row) if position not in case.static
    ]


def run_first_call(case: Case, wait_for_parent: WaitForParent | None = None) -> FirstCall:
    """Build a `Call` for `case`, run it once, and return the call with its results.

    If jaxbench applies the jit, retry with a `LiftedFunction` if `jax.jit` would drop an in-place
    update, or if the call fails and `can_benefit_from_lifting` is true. `Misdeclared` is never
    retried. A function that runs without a jit keeps its NumPy arguments on the host, unless its
    first call uses JAX and `case.allow` does not include "transfer".

    With `wait_for_parent`, compile a `jax.jit` function ahead of time, and call `wait_for_parent`
    both before and after the first call.
    """
    if case.is_captured:
        call = Call(case.fn, case.rows, case.donate, (), 0, is_on_device=True)
        call = call if is_jax_jit(case.fn) else _copy_models(case, call)
        return _attempt_call(case, call, wait_for_parent)
    if case.jit and not is_jitted(case.fn):
        try:
            return _attempt_call(case, make_call(case, True), wait_for_parent)
        except Exception as error:
            is_liftable = isinstance(error, InPlaceUpdateError) or can_benefit_from_lifting(case)
            if isinstance(error, Misdeclared) or not is_liftable:
                raise
        clear_compilations()
        return _attempt_call(case, make_call(case, True, uses_lifting=True), wait_for_parent)
    if not is_jitted(case.fn) and _has_numpy_arguments(case):
        # Host code must keep its NumPy arguments, so try those first. The function is eager JAX
        # code if it uses the device, or if it raises AttributeError for an attribute that only JAX
        # arrays have. In both cases, the arguments are uploaded below.
        with suppress(AttributeError):
            host_call = _attempt_call(case, make_call(case, False), wait_for_parent)
            activity = host_call.activity
            uses_device = (
                activity.programs or activity.uploads or has_device_arrays(host_call.raw_output)
            )
            if not uses_device or "transfer" in case.allow:
                return host_call
    try:
        return _attempt_call(case, make_call(case, True), wait_for_parent)
    except _NotInPlaceError:
        return _attempt_call(
            case, replace(make_call(case, True), carry=case.carry), wait_for_parent
        )


def _attempt_call(case: Case, call: Call, wait_for_parent: WaitForParent | None) -> FirstCall:
    """Run `call` on its first row, and return the results with the call's side effects.

    Raise `Misdeclared` if the call donates or mutates its inputs in a way that would invalidate the
    timing.
    """
    consumed_positions, is_traced = call.donate + call.carry, type(call.fn) is JIT_FUNCTION_TYPE
    args = copy_arguments(call.rows[0], consumed_positions)
    input_leaves = {
        position: jax.tree.leaves(arg)
        for position, arg in enumerate(args)
        if position not in case.static
    }
    reused_args = {
        position: args[position] for position in input_leaves if position not in consumed_positions
    }
    python_fn = (
        getattr(case.fn, "__wrapped__", case.fn) if type(case.fn) is JIT_FUNCTION_TYPE else case.fn
    )
    snapshot, input_arrays = InputSnapshot(python_fn, reused_args, is_traced), list_arrays(args)
    # Lower before monitoring starts, because tracing and lowering may run programs that are not
    # part of the call.
    if is_traced and not jax.config.values["jax_disable_jit"]:
        lowered = call.fn.lower(*args)  # type: ignore[attr-defined]
        if wait_for_parent:
            lowered.compile()
    with (
        _wait_before_and_after(wait_for_parent, is_traced),
        monitor_compilations() as compilations,
        monitor_activity() as activity,
    ):
        page_fault_count, start_ns = -get_page_fault_count(), time.perf_counter_ns()
        output = jax.block_until_ready(call.fn(*args))
        duration_ns = time.perf_counter_ns() - start_ns
        page_fault_count += get_page_fault_count()
        replaced_positions = tuple(
            position
            for position, old_leaves in input_leaves.items()
            if _has_replaced_arrays(args[position], old_leaves)
        )
        wait_for_arguments(args, replaced_positions)
    if isinstance(call.fn, jax.stages.Compiled):  # Calls of a `Compiled` cannot be monitored.
        activity.programs[:] = [Program("compiled", None, call.fn)]
    elif not activity.is_monitored and is_jax_jit(call.fn):
        activity.programs[:] = [compile_program(call.fn, call.rows[0])]
    if call.carry and not call.lifted:
        _require_carried_structure(call, output)
    _require_donated_as_declared(case, call, args)
    if case.carry and not call.carry and not replaced_positions:
        raise _NotInPlaceError
    if call.fn is not case.fn and any(map(is_donation_dropped, activity.programs)):
        raise Misdeclared(
            "the function calls a jit that donates an argument, but donation has no effect inside "
            "the Case's own jit; declare that argument in donate= or carry="
        )

    result = collect_call_result(output, call.rows[0], args, replaced_positions, call.lifted)

    def repeat_call() -> Any:
        return jax.block_until_ready(call.fn(*copy_arguments(call.rows[0], consumed_positions)))

    if not case.is_captured:
        with ignore_compilations():
            if is_traced:
                row = case.rows[0] if call.lifted else call.rows[0]
                snapshot.require_no_dead_update(
                    row, list(input_leaves) if is_jitted(case.fn) else []
                )
            if len(activity.programs) == 1 and activity.programs[0].jaxpr is not None:
                require_gradients_used(list_traced_arguments(case), activity.programs[0].jaxpr)
            snapshot.require_no_sorting(repeat_call)
    operand_types = [
        jax.ShapeDtypeStruct(array.shape, array.dtype)
        for array in input_arrays
        if id(array) in activity.operand_ids
    ]
    duration_ns -= round(1e9 * sum(compilations.sum_seconds_by_stage().values()))
    is_representative = not activity.uploads and len(call.rows) == 1
    original_arguments = {
        position: call.original_models.get(position, old_arg)
        for position, old_arg in snapshot.find_changed_arguments().items()
    }
    effects = CallEffects(
        original_arguments,
        replaced_positions,
        snapshot.make_capture_restorer(),
        operand_types,
        duration_ns,
        is_representative,
        page_fault_count,
    )
    return FirstCall(replace(call, effects=effects, original_models={}), output, result, activity)


def _has_replaced_arrays(arg: Any, old_leaves: list[Any]) -> bool:
    """Return whether `arg` has device arrays, and its leaves are no longer `old_leaves`.

    An argument that contains a `jax.Ref` always counts, because the call may have written to it.
    """
    is_on_device = has_device_arrays(arg) or _has_jax_refs(old_leaves)
    return is_on_device and has_changed_leaves(arg, old_leaves)


@contextmanager
def _wait_before_and_after(
    wait_for_parent: WaitForParent | None, is_compiled: bool
) -> Iterator[None]:
    """Call `wait_for_parent`, if it is set, when the context is entered and when it exits."""
    if wait_for_parent:
        wait_for_parent(is_compiled)
    try:
        yield
    finally:
        if wait_for_parent:
            wait_for_parent(is_compiled)


def _has_numpy_arguments(case: Case) -> bool:
    """Return whether the first row has numeric NumPy data outside `static` and `host` arguments."""
    device_args = [
        arg for position, arg in enumerate(case.rows[0]) if position not in case.static + case.host
    ]
    return any(map(_is_numeric_numpy_array, jax.tree.leaves(device_args)))


def make_call(case: Case, moves_to_device: bool, uses_lifting: bool = False) -> Call:
    """Build the `Call` for `case` without running it.

    With `moves_to_device`, upload the NumPy arguments that are not in `static` or `host` to the
    device. With `uses_lifting`, convert the function to a `LiftedFunction` before jitting it.
    """
    fn, donate = case.fn, case.donate
    rows = [_misalign_host_arguments(case, row) for row in case.rows]
    start_time, memo = time.perf_counter(), dict[int, Any]()
    if moves_to_device:
        rows = jax.block_until_ready([_upload_row(case, row, memo) for row in rows])
    upload_seconds = (
        time.perf_counter() - start_time if moves_to_device and _has_numpy_arguments(case) else 0
    )
    if is_library_jit(fn):
        return _copy_models(
            case, Call(fn, rows, donate, case.carry, upload_seconds, moves_to_device)
        )
    lifted = LiftedFunction(case, rows) if uses_lifting else None
    # Jitting `fn` again would discard its own static and donated arguments.
    if is_jax_jit(fn) and not (case.donate or case.carry or case.static):
        donate = _find_donated_positions(fn, rows[0])
    elif case.jit:
        fn, rows = (lifted.fn, lifted.rows) if lifted else (wrap_with_update_check(case), rows)
        donated_positions = [
            position
            for position in case.donate + case.carry
            if not _has_jax_refs(rows[0][position])
        ]
        # Without `keep_unused`, JAX would drop a donated buffer that is only written to.
        fn = jax.jit(
            fn,
            static_argnums=case.static,
            donate_argnums=donated_positions,
            keep_unused=bool(donated_positions),
        )
    if is_jax_jit(fn) and jax.device_count() > 1:
        rows = [_apply_input_shardings(case, fn, row) for row in rows]
    return Call(fn, rows, donate, case.carry, upload_seconds, moves_to_device, lifted)


def _copy_models(case: Case, call: Call) -> Call:
    """Return `call` with copies of its model arguments, and the originals in `original_models`.

    A library's jit wrapper may donate a model's buffers when it updates the model.
    """
    first_row = call.rows[0]
    traced_positions = (
        position for position in range(len(first_row)) if position not in case.static
    )
    model_positions = [
        position
        for position in traced_positions
        if any(map(is_mutable_object, iter_nodes(first_row[position])))
    ]
    copies = copy_arguments(first_row, model_positions)
    rows = [
        tuple(
            copies[position] if arg is first_row[position] else arg
            for position, arg in enumerate(row)
        )
        for row in call.rows
    ]
    # If every carried argument is a model, assume that the call updates the models in place, so
    # that its output need not be passed to the next call.
    carry = () if set(call.carry) <= set(model_positions) else call.carry
    return replace(
        call,
        rows=rows,
        carry=carry,
        original_models={position: first_row[position] for position in model_positions},
    )


def _has_jax_refs(arg: Any) -> bool:
    return any(map(is_mutable_array, jax.tree.leaves(arg)))


def _apply_input_shardings(case: Case, fn: Any, row: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return `row` with its single-device arrays moved to the shardings that `fn` expects.

    Otherwise JAX would reshard those arrays in every call. An array is moved only if its expected
    sharding has several devices. Nothing is moved if the shardings cannot be matched to arguments.
    """
    compiled = fn if isinstance(fn, jax.stages.Compiled) else fn.lower(*row).compile()
    positions = [position for position in range(len(row)) if position not in case.static]
    expected_shardings, new_row = compiled.input_shardings[0], list(row)
    # `input_shardings` omits the arguments that `fn` itself declares static.
    if len(expected_shardings) != len(positions):
        positions = [position for position in positions if has_device_arrays(row[position])]

    def shard_leaf(leaf: Any, sharding: Any) -> Any:
        is_on_one_device = isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) == 1
        expects_many_devices = sharding is not None and len(sharding.device_set) > 1
        return jax.device_put(leaf, sharding) if is_on_one_device and expects_many_devices else leaf

    if len(expected_shardings) == len(positions):
        for position, shardings in zip(positions, expected_shardings, strict=True):
            new_row[position] = jax.tree.map(shard_leaf, row[position], shardings)
    return tuple(new_row)


def _require_carried_structure(call: Call, output: Any) -> None:
    """Raise `Misdeclared` unless `output` starts with new values for the carried arguments."""

    def describe_structure(tree: Any) -> dict[str, Any]:
        # Only a jitted function needs fixed shapes.
        leaves = list_leaves_with_paths(tree)
        return {path: is_jitted(call.fn) and getattr(leaf, "shape", ()) for path, leaf in leaves}

    def format_structure(tree: Any) -> str:
        types = jax.tree.map(
            lambda leaf: (
                f"{leaf.dtype}{list(leaf.shape)}" if is_array(leaf) else type(leaf).__name__
            ),
            tree,
        )
        return textwrap.shorten(str(types).replace("'", ""), 200)

    row = call.rows[0]
    is_entire_output = len(call.carry) == 1 and is_direct_replacement(output, row[call.carry[0]])
    values = [output] if is_entire_output or not isinstance(output, tuple | list) else output
    for position, value in zip_longest(call.carry, values[: len(call.carry)]):
        if list_arrays(row[position]) and describe_structure(value) != describe_structure(
            row[position]
        ):
            raise Misdeclared(
                f"carry={position} replaces argument {position}, which is "
                f"{format_structure(row[position])}, but the output is {format_structure(output)}; "
                "return the new values of the carried arguments first"
            )


def _require_donated_as_declared(case: Case, call: Call, args: list[Any]) -> None:
    """Raise `Misdeclared` unless `call`, which has run on `args`, donated as `case` declares.

    Donating an argument that is in neither `call.donate` nor `case.carry` is always an error. A
    declared argument that was not donated is an error only if jaxbench applied the jit, and the
    argument has no `jax.Ref`.
    """
    for position, arg in enumerate(args):
        deleted_flags = [
            leaf.is_deleted() for leaf in jax.tree.leaves(arg) if isinstance(leaf, jax.Array)
        ]
        if any(deleted_flags) and position not in call.donate + case.carry:
            raise Misdeclared(
                f"the call donates argument {position}; declare donate={position} to pass a new "
                f"copy to each call, or carry={position} to pass each output to the next call"
            )
        uses_harness_donation = call.fn is not case.fn and not _has_jax_refs(arg)
        if (
            uses_harness_donation
            and position in case.donate + case.carry
            and not any(deleted_flags)
        ):
            raise Misdeclared(
                f"argument {position} cannot be donated: donate= and carry= require a device "
                "array, and an output with the same shape and dtype"
            )


def _is_numeric_numpy_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm"


def _upload_row(case: Case, row: tuple[Any, ...], memo: dict[int, Any]) -> tuple[Any, ...]:
    """Return `row` with numeric NumPy arrays on the device, except in static and host arguments.

    Arrays that are already on a device keep their placement and sharding. `memo` is passed to
    `map_leaves`, so that a model that occurs in several rows remains one object.
    """

    def upload_argument(arg: Any) -> Any:
        # A jitted `case.fn` may declare an integer static, so keep the integer on the host.
        if isinstance(arg, np.integer) and is_jitted(case.fn):
            return arg
        return map_leaves(
            lambda leaf: jax.device_put(leaf) if _is_numeric_numpy_array(leaf) else leaf, arg, memo
        )

    host_positions = case.static + case.host
    return tuple(
        arg if position in host_positions else upload_argument(arg)
        for position, arg in enumerate(row)
    )


def _misalign_host_arguments(case: Case, row: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        jax.tree.map(_misalign_array, arg) if position in case.host else arg
        for position, arg in enumerate(row)
    )


def _misalign_array(array: Any) -> Any:
    """Return `array`, or a misaligned copy if its data starts on a 64-byte boundary.

    On a CPU, JAX uses an aligned array without copying it. Transferring a `host=` argument must
    copy the data in every process, regardless of the address that the allocator chose. Only
    numeric, C-contiguous NumPy arrays are misaligned.
    """
    is_contiguous_ndarray = (
        type(array) is np.ndarray and _is_numeric_numpy_array(array) and array.flags.c_contiguous
    )
    if not is_contiguous_ndarray or array.ctypes.data % 64:
        return array
    buffer = np.empty(array.nbytes + 64, np.uint8)
    misaligned_copy = np.ndarray(
        array.shape, array.dtype, buffer, offset=(16 - buffer.ctypes.data) % 64
    )
    misaligned_copy[...] = array
    return misaligned_copy


def _find_donated_positions(fn: Any, args: tuple[Any, ...]) -> tuple[int, ...]:
    """Return the positions in `args` that the jitted `fn` donates.

    If `fn` donates some arguments and also has static arguments, return all positions.
    """
    stage = fn if isinstance(fn, jax.stages.Compiled) else fn.trace(*args)
    if not any(info.donated for info in jax.tree.leaves(stage.args_info)):
        return ()
    dynamic_args = stage.args_info[0]
    if len(dynamic_args) < len(args):  # JAX omits static arguments, so the positions are unknown.
        return tuple(range(len(args)))
    return tuple(
        position
        for position, arg in enumerate(dynamic_args)
        if any(info.donated for info in jax.tree.leaves(arg))
    )
