"""Guards that run after the timed loop, to verify that its calls did the same work as the first."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, repeat
from typing import Any

import jax
import numpy as np

from jaxbench.stats.periodicity import MAX_CALLS, MAX_SECONDS_FACTOR, WATCH_SECONDS
from jaxbench.stats.samples import FAST_CALL_NS, SLOW_CALL_NS
from jaxbench.worker import x64
from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.guards.arrays import (
    hash_tree,
    is_array,
    is_finite,
    is_float,
    list_arrays,
    perturb_leaf,
)
from jaxbench.worker.guards.monitoring import monitor_activity
from jaxbench.worker.loop import Loop, copy_arguments, is_jitted, wait_for_arguments
from jaxbench.worker.prepared_case import PreparedCase

# One call is much slower than another if its time exceeds WORK_CHANGE_FACTOR times the other's plus
# WORK_CHANGE_MARGIN_NS. CONFIRMATION_COUNT consecutive comparisons must agree.
WORK_CHANGE_FACTOR, WORK_CHANGE_MARGIN_NS, CONFIRMATION_COUNT = 1.5, 5e4, 7
# The first call may have filled a cache if it took this many times as long as later calls.
CACHE_FILL_FACTOR = 10
_POST_LOOP_TEMPLATE = (
    "after the timed calls, {} (the call must write every value of its output, and take any state "
    "that it modifies as an argument)"
)

# A function that times one call on the given arguments. It returns the time in nanoseconds and the
# arguments of the next call.
TimedStep = Callable[[list[Any]], tuple[float, list[Any]]]


def run_post_loop_checks(prepared: PreparedCase, call_ns: float, is_repeat: bool = False) -> None:
    """Raise Misdeclared or WrongOutput if the timed calls differ from the checked first call.

    `call_ns` is the measured time of one call. `is_repeat` means that an earlier process has
    already run these checks. The checks for caching and for captured state are then skipped. If
    `call_ns` is also at least FAST_CALL_NS, so is every other check that calls the kernel.
    """
    loop, is_fast = prepared.loop, call_ns < FAST_CALL_NS
    # Programs run in submission order, so waiting for a new program also waits for any pending
    # work, which would otherwise slow the next case.
    if prepared.has_unawaited_work:
        jax.jit(abs)(np.ones(1 << 16, np.float32)).block_until_ready()
    if not loop:
        return
    has_state = loop.carry or loop.original_arguments
    state = loop.carried_output, [loop.rows[0][position] for position in loop.original_arguments]
    # A kernel may take different code paths for infinities and NaNs, which changes its time.
    if prepared.has_finite_initial_state and not is_finite(state):
        raise Misdeclared(
            "the carried values reached infinity or NaN; keep them bounded (jb.Cycle can "
            "alternate a factor with its inverse), or use donate= for a fresh copy in each call"
        )
    if is_repeat and not is_fast:
        return
    with x64.enable_mode_if(loop.uses_x64):
        if is_fast and not is_repeat and not is_jitted(loop.call) and not has_state:
            _require_no_cache(prepared, loop, call_ns)
        if prepared.first_output_digest and (is_fast or not prepared.is_pure):
            _recheck_output(prepared, loop)
        if has_state:
            _require_constant_work(loop)
        if prepared.effects.restore_captures and not is_repeat:
            _require_constant_work_with_captures(loop, prepared.effects.restore_captures, call_ns)


def _recheck_output(prepared: PreparedCase, loop: Loop) -> None:
    """Call the kernel again, and compare its output with the first call's.

    If they differ, set `output_varies` in the metadata, and apply any `expect` or `check` to the
    output for each of the case's argument lists.
    """
    if hash_tree(loop.compute_output(0)) != prepared.first_output_digest:
        prepared.metadata.output_varies = True
        for row_index in range(len(loop.rows)) if prepared.checker else ():
            assert prepared.checker
            prepared.checker.check_row(row_index, _POST_LOOP_TEMPLATE)


def _require_no_cache(prepared: PreparedCase, loop: Loop, call_ns: float) -> None:
    """Raise Misdeclared if later calls return a cached result, unless the case allows it."""
    assert prepared.case
    if "cached" in prepared.case.allow:
        return
    args = copy_arguments(loop.rows[0], loop.donate)
    argument_ids = set(map(id, list_arrays(args)))
    with monitor_activity() as activity:
        previous_leaves = jax.tree.leaves(jax.block_until_ready(loop.call(*args)))
    # Before JAX 0.10, `activity` may miss a jitted function that was called before monitoring.
    is_activity_reliable = activity.is_monitored and (
        activity.programs or jax.__version_info__ >= (0, 10)
    )
    is_cached = (
        is_activity_reliable
        and prepared.effects.operand_types
        and argument_ids.isdisjoint(activity.operand_ids)
    )
    was_first_slower = (
        prepared.effects.duration_ns > CACHE_FILL_FACTOR * call_ns + WORK_CHANGE_MARGIN_NS
    )
    is_cached = is_cached or _is_result_reused(loop, previous_leaves, was_first_slower)
    if is_cached or (was_first_slower and prepared.runs_on_host and _is_input_ignored(loop)):
        raise Misdeclared(
            "later calls return the first call's result from a cache; remove the cache, or use "
            'donate= for fresh arguments. To time the cache lookup, set allow="cached"'
        )


def _is_result_reused(loop: Loop, previous_leaves: list[Any], was_first_slower: bool) -> bool:
    """Return whether a new call returns the objects in `previous_leaves` without writing to them.

    Leaves that are not arrays are considered only if `was_first_slower`, which means that the first
    call was much slower than later calls. Interned objects and aliases of arguments are ignored.
    """

    def is_result(leaf: Any) -> bool:
        is_interned = isinstance(leaf, bool | np.bool_ | str) or (type(leaf) is int and leaf <= 256)
        # Python reuses interned objects even without a cache. Any other non-array value may be a
        # constant that the call returns after its work, so it counts only if `was_first_slower`.
        return (
            not is_interned
            and (was_first_slower or is_array(leaf))
            and not _is_argument_alias(leaf, loop)
        )

    results = list(filter(is_result, jax.tree.leaves(loop.compute_output(0))))
    if not results or not set(map(id, results)) <= set(map(id, previous_leaves)):
        return False
    buffers = [leaf for leaf in results if isinstance(leaf, np.ndarray) and leaf.flags.writeable]
    backups = [array.copy() for array in buffers]
    for array in buffers:
        array[...] = perturb_leaf(array)
    perturbed_digest = hash_tree(buffers)
    loop.compute_output(0)
    is_untouched = hash_tree(buffers) == perturbed_digest
    # The call may write only part of each buffer, so restore the original values.
    for array, backup in zip(buffers, backups, strict=True):
        array[...] = backup
    return is_untouched


def _is_argument_alias(leaf: Any, loop: Loop) -> bool:
    """Return whether `leaf` is one of the call's arguments, or may share memory with one."""
    arguments = jax.tree.leaves(loop.rows[0])
    host_arrays = [
        argument
        for argument in arguments
        if isinstance(argument, np.ndarray) and isinstance(leaf, np.ndarray)
    ]
    return any(argument is leaf for argument in arguments) or any(
        np.may_share_memory(leaf, array) for array in host_arrays
    )


def _is_input_ignored(loop: Loop) -> bool:
    """Return whether perturbing the floating-point inputs leaves the output unchanged.

    Only floating-point outputs are compared. Return False if each of them has a single repeated
    value, or if there are no floating-point inputs.
    """
    float_outputs = [array for array in list_arrays(loop.compute_output(0)) if is_float(array)]
    has_distinct_values = any(array.size and array.min() != array.max() for array in float_outputs)
    if not has_distinct_values or not any(map(is_float, list_arrays(loop.rows[0]))):
        return False
    output_digest = hash_tree(float_outputs)
    # An exception means that the call read the perturbed values.
    with suppress(Exception), np.errstate(all="ignore"):
        perturbed_args = jax.tree.map(
            lambda leaf: perturb_leaf(leaf) if is_float(leaf) else leaf, loop.rows[0]
        )
        return (
            hash_tree(list(filter(is_float, list_arrays(loop.call(*perturbed_args)))))
            == output_digest
        )
    return False


def _require_constant_work_with_captures(
    loop: Loop, restore_captures: Callable[[], None], call_ns: float
) -> None:
    """Raise Misdeclared if changes to a captured array make later calls much faster.

    Captured state is not an argument, so it cannot be copied as in `_require_constant_work`.
    Instead, `restore_captures` resets the captured arrays before each call, and that call's time is
    compared with twice `call_ns`, which is the time of a call in the timed loop.
    """

    def time_first_call() -> float:
        restore_captures()
        return _time_step(loop, list(loop.rows[0]))[0]

    has_work_changed = False
    with suppress(Exception):
        has_work_changed = all(
            _is_much_slower(time_first_call(), 2 * call_ns) for _ in range(CONFIRMATION_COUNT)
        )
    if has_work_changed:
        raise Misdeclared(
            "the call modifies a captured array, and later calls then do far less work; pass "
            "that array as the first argument, and declare donate=0 for a fresh copy in each call"
        )


def _require_constant_work(loop: Loop) -> None:
    """Raise Misdeclared if a call's time differs consistently between initial and current state.

    The state is the carried or mutated arguments. For example, a solver that has converged does
    less work in each call.
    """
    current_args = loop.apply_carry(list(loop.rows[0]), loop.carried_output)
    time_change = ""
    with suppress(Exception):  # the function may reject calls that are out of order
        time_change = _describe_work_change(
            partial(_time_fastest_step, loop), loop.get_initial_arguments(0), current_args
        )
    if time_change:
        position = min((*loop.carry, *loop.original_arguments))
        raise Misdeclared(
            f"after the timed loop has updated argument {position}, a call takes {time_change}, "
            f"so its work has changed; declare donate={position} for a fresh copy in each call"
        )


def _describe_work_change(
    time_step: TimedStep, initial_args: list[Any], current_args: list[Any]
) -> str:
    """Describe how a call's time on `current_args` differs from its time on `initial_args`.

    Return "" if there is no consistent difference. Also return "" if the call on `initial_args` is
    slower, but an equally slow call recurs in the calls that start from `current_args`.
    """
    initial_ns, current_ns = time_step(initial_args)[0], time_step(current_args)[0]
    if _is_much_slower(current_ns, initial_ns):
        if all(
            islice(
                map(
                    _is_much_slower,
                    _iter_call_times(time_step, current_args),
                    _iter_call_times(time_step, initial_args),
                ),
                CONFIRMATION_COUNT,
            )
        ):
            return f"{current_ns / initial_ns:.1f} times as long as the first call"
    elif _is_much_slower(initial_ns, current_ns):
        initial_times = (time_step(args)[0] for args in repeat(initial_args))
        is_faster = all(
            islice(
                map(_is_much_slower, initial_times, _iter_call_times(time_step, current_args)),
                CONFIRMATION_COUNT,
            )
        )
        if is_faster and not _has_recurring_slow_call(
            time_step, current_args, initial_ns := min(initial_ns, time_step(initial_args)[0])
        ):
            return f"{current_ns / initial_ns:.1%} of the first call's time"
    return ""


def _has_recurring_slow_call(time_step: TimedStep, args: list[Any], slow_ns: float) -> bool:
    """Return whether any successive call, starting from `args`, takes about `slow_ns` or more.

    For example, a function may recompute part of its state periodically. The search has the same
    limits as the watch.
    """
    deadline = time.monotonic() + MAX_SECONDS_FACTOR * WATCH_SECONDS
    for _ in range(MAX_CALLS):
        call_ns, next_args = time_step(args)
        # Repeat a slow call with the same `args`, to rule out an external delay.
        if not _is_much_slower(slow_ns, call_ns) and not any(
            _is_much_slower(slow_ns, time_step(args)[0]) for _ in range(CONFIRMATION_COUNT)
        ):
            return True
        if time.monotonic() > deadline:
            break
        args = next_args
    return False


def _is_much_slower(call_ns: float, baseline_ns: float) -> bool:
    return call_ns > WORK_CHANGE_FACTOR * baseline_ns + WORK_CHANGE_MARGIN_NS


def _iter_call_times(time_step: TimedStep, args: list[Any]) -> Iterator[float]:
    """Yield the nanoseconds of successive calls, starting from `args`."""
    while True:
        call_ns, args = time_step(args)
        yield call_ns


def _time_fastest_step(loop: Loop, args: list[Any]) -> tuple[float, list[Any]]:
    """Repeat `_time_step` on `args`, and return the minimum time and the next call's arguments."""
    call_ns, next_args = _time_step(loop, args)
    call_times = [call_ns]
    while len(call_times) < CONFIRMATION_COUNT and sum(call_times) < SLOW_CALL_NS:
        call_times.append(_time_step(loop, args)[0])
    return min(call_times), next_args


def _time_step(loop: Loop, args: list[Any]) -> tuple[float, list[Any]]:
    """Time one call on `args`, and return its nanoseconds and the next call's arguments.

    The arguments that the call modifies are copied first, so `args` is unchanged.
    """
    copied_args = copy_arguments(args, loop.modified_positions)
    start_ns = time.perf_counter_ns()
    output = loop.call(*copied_args)
    if loop.waiter:
        loop.waiter(output)
    wait_for_arguments(copied_args, loop.awaited_positions)
    call_ns = time.perf_counter_ns() - start_ns
    for position in loop.donate:
        copied_args[position] = args[position]
    return call_ns, loop.apply_carry(copied_args, output)
