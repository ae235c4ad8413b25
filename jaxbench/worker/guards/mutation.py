"""Detects calls that mutate their inputs and thereby change the work of later calls."""

from collections.abc import Callable, Sequence
from operator import is_not
from typing import Any

import jax
import numpy as np

from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.guards.arrays import is_array, is_mutable_array, iter_chunks, perturb_leaf
from jaxbench.worker.guards.captures import list_array_accessors, list_captured_leaves
from jaxbench.worker.guards.jaxprs import analyze_liveness, estimate_work, has_dead_backward_pass
from jaxbench.worker.loop import copy_leaf
from jaxbench.worker.trees import is_mutable, iter_nodes, map_leaves

# The maximum fraction of a function's work that may be dead code, keyed by whether the dead code
# contains a matmul. The limit is lower with a matmul, which suggests a dead backward pass instead
# of a minor update, such as a running mean.
MAX_DEAD_WORK_FRACTION = {True: 0.1, False: 0.4}
_DEAD_UPDATE_MESSAGE = (
    "the function updates an object in place, and jit eliminates the update as dead code, so "
    "only part of the function would be timed; pass that object as an argument if it is "
    "captured. Then pass fn without jax.jit, or use the library's own jit, such as nnx.jit"
)


class InputSnapshot:
    """The state of a call's arguments and captured values before the call."""

    def __init__(self, fn: Any, args: dict[int, Any], is_traced: bool) -> None:
        """Record the values that `fn` captures, and the arguments in `args`.

        `args` is keyed by position, and excludes static, donated and carried arguments. If
        `is_traced`, the call is jitted, so neither the contents of NumPy arrays nor the accessors
        of captured variables are recorded.
        """
        self._fn, self._args, self._captured_leaves = fn, args, list_captured_leaves(fn)
        self._leaves_by_position = {
            position: jax.tree.leaves(arg) for position, arg in args.items()
        }
        labelled_leaves = {id(leaf): ("a captured array", leaf) for leaf in self._captured_leaves}
        for position, leaves in self._leaves_by_position.items():
            labelled_leaves |= {
                id(leaf): (f"argument {position}", leaf) for leaf in leaves if is_array(leaf)
            }
        buffers = (
            []
            if is_traced
            else [
                labelled_leaf
                for labelled_leaf in labelled_leaves.values()
                if _is_writable_numeric_array(labelled_leaf[1])
            ]
        )
        self._original_args = map_leaves(
            lambda leaf: copy_leaf(leaf) if is_mutable_array(leaf) else leaf, args
        )
        # (label, array, copy of the array) for each writable NumPy array.
        self._buffers = [(label, array, array.copy("K")) for label, array in buffers]
        # (getter, setter, original array) for each captured variable that holds an array.
        self._accessors = (
            []
            if is_traced
            else [(*accessor, accessor[0]()) for accessor in list_array_accessors(fn)]
        )

    def make_capture_restorer(self) -> Callable[[], None] | None:
        """Return a function that restores the captured arrays, or None if the call changed none."""
        written_buffers = [
            (array, original_array)
            for label, array, original_array in self._list_written_buffers()
            if not label.startswith("argument")
        ]
        replaced_arrays = [
            (setter, original_array)
            for getter, setter, original_array in self._accessors
            if getter() is not original_array
        ]

        def restore_captures() -> None:
            for array, original_array in written_buffers:
                array[...] = original_array
            for setter, original_array in replaced_arrays:
                setter(original_array.copy())

        return restore_captures if written_buffers or replaced_arrays else None

    def find_changed_arguments(self) -> dict[int, Any]:
        """Return the original value of each argument that the call modified, by position.

        An argument that contains a `jax.Ref` always counts as modified.
        """
        originals_by_id = {
            id(array): original for _, array, original in self._list_written_buffers()
        }
        changed_args = {
            position: self._original_args[position]
            for position, leaves in self._leaves_by_position.items()
            if has_changed_leaves(self._args[position], leaves)
            or any(id(leaf) in originals_by_id for leaf in leaves)
        }
        return map_leaves(lambda leaf: originals_by_id.get(id(leaf), leaf), changed_args)

    def require_no_sorting(self, call: Callable[[], Any]) -> None:
        """Raise Misdeclared if `call` sorts an input in place, so that later calls do less work.

        Other mutations are detected after the timed loop, if they change the time per call.
        """
        if label := self.find_sorted_input(call):
            position = label.rpartition(" ")[2] if label.startswith("argument") else None
            raise Misdeclared(
                f"the call reorders {label} in place, so later calls get sorted input; "
                f"{'' if position else 'pass that array as the first argument, and '}declare "
                f"donate={position or 0} for a fresh copy in each call"
            )

    def find_sorted_input(self, call: Callable[[], Any]) -> str | None:
        """Return the label of an array that `call` has sorted in place, or None.

        If an array has been reordered, this repeats `call` up to twice.
        """
        for label, array, original_array in self._list_written_buffers():
            # Reordering preserves the sum of the bytes, so a different sum rules out sorting.
            if _sum_bytes(array) != _sum_bytes(original_array):
                continue
            reordered_array = array.copy("K")
            call()
            # Sorting is idempotent. If `array` has changed again, `call` shuffles or rotates it.
            if not _is_bitwise_equal(array, reordered_array):
                continue
            array[...] = perturb_leaf(original_array)
            call()
            # If the result does not depend on the contents of `array`, it is an output buffer that
            # was initialized as a copy of the input.
            if not _is_bitwise_equal(array, reordered_array):
                return label
        return None

    def _list_written_buffers(self) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """Return (label, array, original copy) for each NumPy array that the call has modified."""
        return [
            (label, array, original_array)
            for label, array, original_array in self._buffers
            if not _is_bitwise_equal(array, original_array)
        ]

    def require_no_dead_update(self, args: Sequence[Any], positions: Sequence[int]) -> None:
        """Raise Misdeclared if jit would eliminate a significant in-place update as dead code.

        An update is a result that the function stores in a captured object, or in the item of
        `args` at one of `positions`. It is significant if it replaces a captured array, or if its
        work exceeds MAX_DEAD_WORK_FRACTION.
        """
        captured_leaves_after = list_captured_leaves(self._fn)
        has_leaked_tracer = any(map(_is_tracer, captured_leaves_after))
        mutable_positions = [
            position for position in positions if any(map(is_mutable, iter_nodes(args[position])))
        ]
        is_array_replaced_by_tracer = has_leaked_tracer and _count_concrete_arrays(
            captured_leaves_after
        ) < _count_concrete_arrays(self._captured_leaves)
        if is_array_replaced_by_tracer or (
            (mutable_positions or has_leaked_tracer)
            and _has_dead_updates(self._fn, args, mutable_positions)
        ):
            raise Misdeclared(_DEAD_UPDATE_MESSAGE)


def require_gradients_used(args: Sequence[Any], jaxpr: Any) -> None:
    """Raise Misdeclared if `args` has a mutable object and the backward pass is dead code.

    A dead backward pass is the only evidence of an eliminated update inside a nested jit.
    """
    if any(map(is_mutable, iter_nodes(tuple(args)))) and has_dead_backward_pass(jaxpr):
        raise Misdeclared(
            "no output depends on the gradients that the function computes. Perhaps "
            f"{_DEAD_UPDATE_MESSAGE}"
        )


def has_changed_leaves(arg: Any, old_leaves: Sequence[Any]) -> bool:
    """Return whether the leaves of `arg` differ from `old_leaves` by identity.

    A `jax.Ref` always counts as changed, because any call may have written to it.
    """
    leaves = jax.tree.leaves(arg)
    is_updated = len(leaves) != len(old_leaves) or any(map(is_not, leaves, old_leaves))
    return is_updated or any(map(is_mutable_array, leaves))


def _has_dead_updates(fn: Any, args: Sequence[Any], positions: list[int]) -> bool:
    """Return whether the dead code in `fn` exceeds MAX_DEAD_WORK_FRACTION of its work.

    Dead code here computes values that `fn` does not return, but stores in captured objects or in
    the items of `args` at `positions`. Return False if tracing `fn` fails.
    """
    leaves, structure = jax.tree.flatten([args[position] for position in positions])
    output_counts, original_captures = [], {id(leaf): leaf for leaf in list_captured_leaves(fn)}

    def call_with_updates(arrays: list[Any]) -> list[Any]:
        """Call `fn`, and return its traced outputs followed by the tracers that it stored."""
        array_iterator, call_args = iter(arrays), list(args)
        traced_leaves = [next(array_iterator) if is_array(leaf) else leaf for leaf in leaves]
        containers = jax.tree.unflatten(structure, traced_leaves)
        for position, container in zip(positions, containers, strict=True):
            call_args[position] = container
        outputs = list(filter(_is_tracer, jax.tree.leaves(fn(*call_args))))
        output_counts.append(len(outputs))
        new_captures = [
            leaf for leaf in list_captured_leaves(fn) if id(leaf) not in original_captures
        ]
        return outputs + list(filter(_is_tracer, jax.tree.leaves(containers) + new_captures))

    try:
        jaxpr = jax.make_jaxpr(call_with_updates)(list(filter(is_array, leaves)))
    except Exception:  # for example, an argument is static in the function's own jit
        return False
    returned_mask = [index < output_counts[0] for index in range(len(jaxpr.out_avals))]
    all_eqns = analyze_liveness(jaxpr)[0]
    live_eqn_ids = set(map(id, analyze_liveness(jaxpr, returned_mask)[0]))
    dead_eqns = [eqn for eqn in all_eqns if id(eqn) not in live_eqn_ids]
    has_matmul = any(eqn.primitive.name.startswith(("dot", "conv_")) for eqn in dead_eqns)
    return estimate_work(dead_eqns) > MAX_DEAD_WORK_FRACTION[has_matmul] * estimate_work(all_eqns)


def _is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _count_concrete_arrays(leaves: list[Any]) -> int:
    return sum(is_array(leaf) and not _is_tracer(leaf) for leaf in leaves)


def _is_writable_numeric_array(leaf: Any) -> bool:
    return type(leaf) is np.ndarray and leaf.flags.writeable and leaf.dtype.kind not in "OSUMm"


def _sum_bytes(array: np.ndarray) -> int:
    return sum(int(chunk.view(np.uint8).sum(dtype=np.uint64)) for chunk in iter_chunks(array))


def _is_bitwise_equal(left: np.ndarray, right: np.ndarray) -> bool:
    """Return whether `left` and `right` have the same bytes.

    Comparing values would fail for NaNs, which an uninitialized buffer may contain.
    """
    chunk_pairs = zip(iter_chunks(left), iter_chunks(right), strict=True)
    return all(
        np.array_equal(left_chunk.view(np.uint8), right_chunk.view(np.uint8))
        for left_chunk, right_chunk in chunk_pairs
    )
