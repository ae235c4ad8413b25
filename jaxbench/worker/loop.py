"""Runs the timed loop of a `Case`, which does the same work as a correct hand-written loop."""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from types import FunctionType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbench.worker import x64
from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.guards.arrays import dereference_leaf, is_array, is_mutable_array
from jaxbench.worker.guards.poison import BufferSpec, poison_new_memory
from jaxbench.worker.lifting import ArgumentList, LiftedFunction, is_direct_replacement
from jaxbench.worker.timer import Iterations, Timer
from jaxbench.worker.trees import map_leaves

# Donated arguments are copied, and their outputs freed, in batches of this many bytes. Smaller
# batches need more timer pauses, each of which costs about a microsecond. In larger batches, the
# copies are evicted from the CPU cache before they are used.
_COPY_BATCH_BYTES = 256 * 1024

Waiter = Callable[[Any], Any]  # Takes the output of a call, and blocks until it is computed.
JIT_FUNCTION_TYPE = type(jax.jit(abs))  # A library's jit wrapper has a different type.


class CallResult(NamedTuple):
    """The values that one call computed."""

    return_value: Any
    # The arguments whose device arrays the call replaced, by position.
    updated_arguments: dict[int, Any]

    @property
    def has_return_value_and_updates(self) -> bool:
        return self.return_value is not None and bool(self.updated_arguments)

    @property
    def output(self) -> Any:
        """The return value, or the updated arguments if the function returned None."""
        if self.return_value is not None or not self.updated_arguments:
            return self.return_value
        models = tuple(self.updated_arguments.values())
        return models if len(models) > 1 else models[0]


def collect_call_result(
    output: Any,
    row: ArgumentList,
    args: ArgumentList,
    replaced_positions: Sequence[int],
    lifted: LiftedFunction | None,
) -> CallResult:
    """Wait for a call's `output`, and return a result that later calls cannot modify.

    `args` is the copy of `row` that the call received, and `replaced_positions` are the arguments
    in which the call stored new device arrays. If `lifted` is set, the values are unflattened.
    """
    jax.block_until_ready(output)
    return_value, updated_arguments = (
        lifted.unflatten_output(output, row) if lifted else (output, {})
    )
    for position in replaced_positions:
        updated_arguments[position] = (
            lifted.unflatten_argument(position, args) if lifted else args[position]
        )
    return CallResult(
        return_value, jax.block_until_ready(map_leaves(dereference_leaf, updated_arguments))
    )


def is_jax_jit(fn: Any) -> bool:
    """Return whether `fn` comes directly from `jax.jit` or from ahead-of-time compilation."""
    return isinstance(fn, JIT_FUNCTION_TYPE | jax.stages.Compiled)


def is_library_jit(fn: Any) -> bool:
    """Return whether `fn` is a library's jit wrapper, such as the result of `nnx.jit`.

    A wrapper is recognized by its `lower` method, because it offers no other introspection.
    """
    if isinstance(fn, partial):
        return is_library_jit(fn.func)
    # A library may return an ordinary function that binds some arguments of its jit wrapper. That
    # function counts only if the wrapper's own package defines it.
    if isinstance(fn, FunctionType):
        wrapped_fn = getattr(fn, "__wrapped__", None)
        module_name = fn.__globals__.get("__name__", "")
        packages = {
            module.partition(".")[0]
            for module in (module_name, getattr(type(wrapped_fn), "__module__", ""))
        }
        return len(packages) == 1 and is_library_jit(wrapped_fn)
    return callable(fn) and not is_jax_jit(fn) and callable(getattr(type(fn), "lower", None))


def is_jitted(fn: Any) -> bool:
    return is_jax_jit(fn) or is_library_jit(fn)


def has_device_arrays(tree: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))


def select_waiter(output: Any) -> Waiter | None:
    """Return the fastest function that waits for every array of a value structured like `output`.

    Return None if `output` has no device arrays.
    """
    if not has_device_arrays(output):
        return None
    if isinstance(output, jax.Array):
        return type(output).block_until_ready
    if not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(output)):
        return jax.block_until_ready
    if isinstance(output, tuple | list) and all(isinstance(item, jax.Array) for item in output):
        return _wait_for_items
    return _wait_for_leaves


def require_waitable_output(output: Any, must_have_leaves: bool) -> None:
    """Raise `Misdeclared` if waiting for the leaves of `output` would miss the call's work.

    A leaf must not be an iterator, or a non-callable object with device arrays in its attributes.
    With `must_have_leaves`, an empty output is also an error.
    """
    leaves = jax.tree.leaves(output)
    if not leaves and must_have_leaves:
        raise Misdeclared(
            "the function returns nothing to wait for; return the arrays that it computes"
        )
    for leaf in leaves:
        if hasattr(leaf, "__next__") or (
            not is_array(leaf) and _has_nested_arrays(leaf, max_depth=3)
        ):
            raise Misdeclared(
                f"the output holds a {type(leaf).__name__}, which is not a pytree, so its arrays "
                "cannot be waited for; return the arrays in a tuple or a dict"
            )


def _has_nested_arrays(value: Any, max_depth: int) -> bool:
    """Return whether `value` has a device array within `max_depth` levels of attributes.

    The attributes of a callable are not searched.
    """
    if is_array(value) or not max_depth or callable(value):
        return isinstance(value, jax.Array)
    slot_values = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    attribute_leaves = jax.tree.leaves([slot_values, list(getattr(value, "__dict__", {}).values())])
    return any(_has_nested_arrays(leaf, max_depth - 1) for leaf in attribute_leaves)


def _wait_for_items(output: Any) -> None:
    for array in output:
        array.block_until_ready()


def _wait_for_leaves(output: Any) -> None:
    for array in jax.tree_util.tree_leaves(output):
        array.block_until_ready()


def wait_for_arguments(args: Sequence[Any], positions: Sequence[int]) -> None:
    """Block until all arrays in the arguments at `positions` are ready."""
    for leaf in jax.tree_util.tree_leaves([args[position] for position in positions]):
        # The only public way to wait for a `jax.Ref` is to read it, which would add a program to
        # the call. Use its private buffer where that exists.
        if is_mutable_array(leaf):
            buffer = getattr(getattr(leaf, "_refs", None), "_buf", None)
            leaf = leaf[...] if buffer is None else buffer
        if isinstance(leaf, jax.Array):
            leaf.block_until_ready()


def copy_arguments(args: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    """Return `args` with the arguments at `positions` copied. Block until the copies are ready."""
    copies = map_leaves(copy_leaf, {position: args[position] for position in positions})
    new_args = [copies.get(position, arg) for position, arg in enumerate(args)]
    wait_for_arguments(new_args, positions)
    return new_args


def copy_leaf(leaf: Any) -> Any:
    if is_mutable_array(leaf):
        return jax.new_ref(leaf[...])
    if isinstance(leaf, np.ndarray):
        # Keep the memory order. Otherwise LAPACK would copy the array again, in the timed call.
        return leaf.copy("K")
    return leaf.copy() if is_array(leaf) else leaf


def _are_arrays_identical(left: Any, right: Any) -> bool:
    """Return whether `left` and `right` are device arrays with equal type, placement and bytes.

    Return False for an extended dtype, such as that of a PRNG key.
    """
    if not isinstance(left, jax.Array) or not isinstance(right, jax.Array):
        return False
    # Not every JAX version has all of these attributes.
    attribute_names = ("aval", "sharding", "committed", "format")
    attributes = [
        [getattr(array, name, None) for name in attribute_names] for array in (left, right)
    ]
    if attributes[0] != attributes[1] or jax.dtypes.issubdtype(left.dtype, jax.dtypes.extended):
        return False
    left_bytes, right_bytes = (np.asarray(array).ravel().view(np.uint8) for array in (left, right))
    return np.array_equal(left_bytes, right_bytes)


@dataclass
class Loop:
    """A function, its arguments, and the state that persists from one timed call to the next."""

    call: Callable[..., Any]
    # The arguments of successive calls. There is a single row unless an argument is a `Cycle`.
    rows: list[tuple[Any, ...]]
    waiter: Waiter | None
    uses_x64: bool
    donate: tuple[int, ...] = ()  # The positions of the donated arguments.
    carry: tuple[int, ...] = ()  # The positions of the arguments that the previous output replaces.
    carried_output: Any = None  # The latest output, if `carry` is not empty.
    # Maps the position of each argument that a call updates in place to its original value in the
    # first row.
    original_arguments: dict[int, Any] = field(default_factory=dict)
    # The positions of the arguments in which a call stores new device arrays.
    replaced_positions: tuple[int, ...] = ()
    # The `replaced_positions` that may not be ready when the output is ready.
    awaited_positions: tuple[int, ...] = ()
    lifted: LiftedFunction | None = None
    output_bytes: int = 0
    # The buffers of an output, if code other than XLA's may leave part of them unwritten.
    poisoned_outputs: list[BufferSpec] = field(default_factory=list)

    def __post_init__(self) -> None:
        # Start at the second row, because the case's first call has already used the first row.
        self._get_next_row = cycle([list(row) for row in self.rows[1:] + self.rows[:1]]).__next__
        self._copied_rows: list[list[Any]] = []
        self._used_values: list[Any] = []  # donated copies and their outputs, until the next pause

    def run_iterations(self, timer: Timer, iterations: Iterations) -> None:
        """Make one call for each item of `iterations`, and wait for each call's output."""
        call, args, waiter = self.call, self.rows[0], self.waiter
        with x64.enable_mode_if(self.uses_x64):
            if self.donate or self.carry or self.awaited_positions or len(self.rows) > 1:
                self._run_with_changing_arguments(timer, iterations)
            elif waiter is None:
                for _ in iterations:
                    call(*args)
            else:
                for _ in iterations:
                    waiter(call(*args))

    def compute_output(self, row_index: int) -> Any:
        """Return the output of one call on row `row_index`, without changing the loop's state."""
        return self.compute_result(row_index).output

    def compute_result(
        self, row_index: int, transform: Callable[[Any], Any] | None = None
    ) -> CallResult:
        """Return the result of one call on row `row_index`, without changing the loop's state.

        `transform` is first applied to each leaf of the arguments. Memory that the call allocates
        is poisoned if `poisoned_outputs` is set.
        """
        with x64.enable_mode_if(self.uses_x64):
            initial_args = self.get_initial_arguments(row_index)
            initial_args = map_leaves(transform, initial_args) if transform else initial_args
            args = copy_arguments(initial_args, self.modified_positions)
            with poison_new_memory(self.poisoned_outputs):
                output = jax.block_until_ready(self.call(*args))
            return collect_call_result(
                output, initial_args, args, self.replaced_positions, self.lifted
            )

    @property
    def modified_positions(self) -> tuple[int, ...]:
        """The positions of the arguments that a call donates, carries or updates in place."""
        return (*self.donate, *self.carry, *self.original_arguments)

    def get_initial_arguments(self, row_index: int) -> list[Any]:
        """Return the arguments of row `row_index` as they were before any in-place update."""
        first_row, indexed_args = self.rows[0], enumerate(self.rows[row_index])
        return [
            self.original_arguments.get(position, arg) if arg is first_row[position] else arg
            for position, arg in indexed_args
        ]

    def restore_buffers(self) -> None:
        """Write the original values back to the NumPy arrays that calls have updated in place."""
        for position, original_arg in self.original_arguments.items():
            for leaf, original_leaf in zip(
                *map(jax.tree.leaves, (self.rows[0][position], original_arg)), strict=False
            ):
                is_buffer = type(leaf) is type(original_leaf) is np.ndarray and leaf.flags.writeable
                if is_buffer and leaf.shape == original_leaf.shape:
                    leaf[...] = original_leaf

    def apply_carry(self, args: list[Any], output: Any) -> list[Any]:
        """Replace the carried arguments in `args` with the values in `output`; return `args`."""
        values = (
            [output] if self._is_entire_output_carried(output) else output if self.carry else []
        )
        for position, value in zip(self.carry, values, strict=False):
            args[position] = value
        return args

    def _is_entire_output_carried(self, output: Any) -> bool:
        return len(self.carry) == 1 and is_direct_replacement(output, self.rows[0][self.carry[0]])

    def share_inputs(self, other_loop: "Loop | None") -> bool:
        """Replace this loop's device arrays with those of `other_loop`, if all are identical.

        Return whether the arrays were replaced. They are kept if either loop stores new arrays in
        its arguments, or if this loop passes a container of device arrays to a function that is not
        jitted. Host arrays are never replaced, because a call can modify them.
        """
        if other_loop is None or self.replaced_positions or other_loop.replaced_positions:
            return False
        arrays, other_arrays = (
            list({id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.Array)}.values())
            for leaves in map(jax.tree.leaves, (self.rows, other_loop.rows))
        )
        # Eager code may modify a container of arrays, so it must receive the case's original
        # container. Replacing the arrays would create a new container.
        containers = [arg for row in self.rows for arg in row if not isinstance(arg, jax.Array)]
        if not is_jitted(self.call) and has_device_arrays(containers):
            return False
        if (
            not arrays
            or len(arrays) != len(other_arrays)
            or not all(map(_are_arrays_identical, arrays, other_arrays))
        ):
            return False
        replacements_by_id = dict(zip(map(id, arrays), other_arrays, strict=True))

        def replace_arrays(arg: Any) -> Any:
            has_arrays = any(id(leaf) in replacements_by_id for leaf in jax.tree.leaves(arg))
            return (
                map_leaves(lambda leaf: replacements_by_id.get(id(leaf), leaf), arg)
                if has_arrays
                else arg
            )

        self.rows = [tuple(map(replace_arrays, row)) for row in self.rows]
        self.__post_init__()
        return True

    def _run_with_changing_arguments(self, timer: Timer, iterations: Iterations) -> None:
        """Run `iterations` for a case whose arguments are donated, carried, updated or cycled."""
        call, waiter, carry, output = self.call, self.waiter, self.carry, self.carried_output
        carries_entire_output = self._is_entire_output_carried(output)
        awaited_positions, donate, used_values = (
            self.awaited_positions,
            self.donate,
            self._used_values,
        )
        get_next_args = self._make_argument_copier(timer) if donate else self._get_next_row
        for _ in iterations:
            args = get_next_args()
            if carries_entire_output:
                args[carry[0]] = output
            elif carry:
                for position, value in zip(carry, output, strict=False):
                    args[position] = value
            output = call(*args)
            if waiter:
                waiter(output)
            if awaited_positions:
                wait_for_arguments(args, awaited_positions)
            if donate:  # Freeing the harness's copy, which may now be the output, is not timed.
                used_values.append((args, output))
                del args
                output = output if carry else None
        self.carried_output = output if carry else None

    def _make_argument_copier(self, timer: Timer) -> Callable[[], list[Any]]:
        """Return a function that returns the next row with new copies of its donated arguments.

        The copies are made and freed in batches, while `timer` is paused.
        """
        donated_leaves = jax.tree.leaves([self.rows[0][position] for position in self.donate])
        donated_bytes = sum(
            leaf.size * leaf.dtype.itemsize
            for leaf in donated_leaves
            if is_array(leaf) or is_mutable_array(leaf)
        )
        # Each array costs at least a page, which also limits the batch size for tiny arrays.
        call_bytes = max(donated_bytes, self.output_bytes, mmap.PAGESIZE)
        batch_size = max(1, _COPY_BATCH_BYTES // call_bytes)
        copied_rows = self._copied_rows

        def get_next_args() -> list[Any]:
            if not copied_rows:
                timer.pause_timing()
                self._used_values.clear()
                copied_rows.extend(
                    copy_arguments(self._get_next_row(), self.donate) for _ in range(batch_size)
                )
                copied_rows.reverse()
                timer.resume_timing()
            return copied_rows.pop()

        return get_next_args
