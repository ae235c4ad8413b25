"""Converts a function of models to a pure function of arrays, so that `jax.jit` can compile it.

A model is a pytree argument, such as a neural network module. `jax.jit` rejects a model that
contains functions or other non-array leaves, and drops any in-place update of a model. The
conversion, called lifting, replaces each model with a list of its arrays, and adds every updated
array to the outputs.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Number
from operator import eq
from typing import Any

import jax

from jaxbench.define.case import Case
from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.guards.arrays import is_array, is_mutable_array
from jaxbench.worker.guards.captures import list_captured_leaves
from jaxbench.worker.trees import is_leaf, is_mutable, is_mutable_object, iter_nodes, map_leaves

ArgumentList = Sequence[Any]  # the arguments of one call; an item of `Case.rows`


class InPlaceUpdateError(Exception):
    """A traced function stored a result in an argument, and did not return that result."""


@dataclass(frozen=True)
class _Slot:
    """A placeholder for the array at `[position][index]` of the flattened arguments or outputs.

    `position` refers to the outputs if `is_output` is true, and otherwise to the arguments. An
    `index` of -1 refers to the entire value at `position`.
    """

    is_output: bool
    position: int
    index: int


def is_direct_replacement(output: Any, arg: Any) -> bool:
    """Return whether the entire `output` is the next value of the carried argument `arg`.

    Return False if `output` is a tuple or list with a different pytree structure than `arg`.
    The next value is then `output[0]`.
    """
    has_same_structure = eq(jax.tree.structure(output), jax.tree.structure(arg))
    return not isinstance(output, tuple | list) or has_same_structure


def can_benefit_from_lifting(case: Case) -> bool:
    """Return whether lifting `case` could succeed where `jax.jit` has failed.

    This requires a container argument that has a non-array leaf or a mutable object.
    """
    args = [case.rows[0][position] for position in _find_container_positions(case)]
    has_static_leaves = not all(map(_is_array_or_ref, jax.tree.leaves(args)))
    return has_static_leaves or any(
        is_mutable_object(node) for arg in args for node in iter_nodes(arg)
    )


def wrap_with_update_check(case: Case) -> Callable[..., Any]:
    """Return `case.fn`, wrapped to raise `InPlaceUpdateError` if `jax.jit` would drop an update.

    Wrap only if a traced argument contains a mutable pytree node, or if `case.fn` is a pytree
    container. Otherwise return `case.fn` itself.
    """
    mutable_positions = [
        position
        for position in _find_container_positions(case)
        if any(map(is_mutable, iter_nodes(case.rows[0][position])))
    ]

    # Do not rename `noticing`. This wrapper is jitted, and if `case.fn` has no `__name__`, the
    # wrapper's name appears in the compiled program and therefore in saved digests.
    @_copy_function_metadata(case.fn)
    def noticing(*args: Any) -> Any:
        input_leaves = jax.tree.leaves(args)
        output = case.fn(*args)
        input_and_output_ids = set(map(id, input_leaves + jax.tree.leaves(output)))
        current_leaves = jax.tree.leaves([args[position] for position in mutable_positions])
        if any(
            isinstance(leaf, jax.core.Tracer) and id(leaf) not in input_and_output_ids
            for leaf in current_leaves
        ):
            raise InPlaceUpdateError
        return output

    # Also wrap a `case.fn` that is a pytree container: it may hold arrays, which JAX cannot hash.
    return noticing if mutable_positions or not is_leaf(case.fn) else case.fn


class LiftedFunction:
    """A case's function in pure form (`fn`), with its flattened arguments (`rows`).

    In `rows`, each container argument is a list of its arrays. `fn` returns one item for each
    carried argument, followed by a list of all other output arrays. Templates record the original
    structures: a template is a pytree in which each array is replaced by a `_Slot`.
    """

    def __init__(self, case: Case, rows: Sequence[ArgumentList]) -> None:
        self._case, self._container_positions = case, _find_container_positions(case)
        (self._argument_templates, _), *later_rows = flattened_rows = list(
            map(self._flatten_row, rows)
        )
        if any(
            jax.tree.flatten(templates) != jax.tree.flatten(self._argument_templates)
            for templates, _ in later_rows
        ):
            raise Misdeclared(
                "in a Case with a model argument, a Cycle's values may differ only in their "
                "arrays; give all values the same structure and the same non-array leaves"
            )
        self.rows = [row for _, row in flattened_rows]
        self._output_template: Any = None  # Set when `fn` is traced.
        self.fn = _copy_function_metadata(case.fn)(lambda *flat: self._call_flattened(flat))

    def unflatten_output(
        self, output: ArgumentList, row: ArgumentList
    ) -> tuple[Any, dict[int, Any]]:
        """Return the original function's return value, and its updated arguments by position.

        `output` is the result of calling `fn` on the flattened `row`.
        """
        return _fill_slots(self._output_template, row, output)

    def unflatten_argument(self, position: int, row: ArgumentList) -> Any:
        """Return the argument at `position` of the flattened `row`, in its original structure."""
        return _fill_slots(self._argument_templates, row, ()).get(position, row[position])

    def _flatten_row(self, row: ArgumentList) -> tuple[dict[int, Any], tuple[Any, ...]]:
        """Return the templates of the containers in `row` by position, and the flattened row."""
        arrays_by_position: dict[int, list[Any]] = {
            position: [] for position in self._container_positions
        }
        memo: dict[int, Any] = {}

        def replace_with_slot(position: int, leaf: Any) -> Any:
            if not _is_array_or_ref(leaf):
                _require_no_arrays(leaf, position)
                return leaf
            arrays_by_position[position].append(leaf)
            return _Slot(False, position, len(arrays_by_position[position]) - 1)

        templates = {
            position: map_leaves(
                functools.partial(replace_with_slot, position), row[position], memo
            )
            for position in arrays_by_position
        }
        return templates, tuple(
            arrays_by_position.get(position, arg) for position, arg in enumerate(row)
        )

    def _call_flattened(self, flat_args: ArgumentList) -> tuple[Any, ...]:
        """Call the case's function on the unflattened `flat_args`, and return flattened outputs."""
        case, containers = self._case, _fill_slots(self._argument_templates, flat_args, ())
        result = case.fn(*(containers.get(position, arg) for position, arg in enumerate(flat_args)))
        slots_by_array_id = {
            id(array): _Slot(False, position, index)
            for position in containers
            for index, array in enumerate(flat_args[position])
        }
        updated_containers = {
            position: container
            for position, container in containers.items()
            if any(
                is_array(leaf) and id(leaf) not in slots_by_array_id
                for leaf in jax.tree.leaves(container)
            )
        }
        carried_values = self._collect_carried_values(result, updated_containers, flat_args)
        for carry_index, carried_value in enumerate(carried_values):
            if case.carry[carry_index] in containers:
                slots_by_array_id |= {
                    id(array): _Slot(True, carry_index, index)
                    for index, array in enumerate(carried_value)
                }
            else:
                slots_by_array_id[id(carried_value)] = _Slot(True, carry_index, -1)
        uncarried_arrays: list[Any] = []

        def replace_with_slot(leaf: Any) -> Any:
            if is_array(leaf) and id(leaf) not in slots_by_array_id:
                slots_by_array_id[id(leaf)] = _Slot(
                    True, len(carried_values), len(uncarried_arrays)
                )
                uncarried_arrays.append(leaf)
            return slots_by_array_id.get(id(leaf), leaf)

        self._output_template = map_leaves(replace_with_slot, (result, updated_containers))
        return *carried_values, uncarried_arrays

    def _collect_carried_values(
        self, result: Any, updated_containers: dict[int, Any], flat_args: ArgumentList
    ) -> list[Any]:
        """Return the new value of each carried argument, flattened as it is in `flat_args`.

        A carried argument in `updated_containers` takes its updated value. The other carried
        arguments take the values in `result`, in order.
        """
        case = self._case
        returned_positions = [
            position for position in case.carry if position not in updated_containers
        ]
        carries_entire_result = len(returned_positions) == 1 and is_direct_replacement(
            result, case.rows[0][returned_positions[0]]
        )
        returned_values = (
            [result] if carries_entire_result or not isinstance(result, tuple | list) else result
        )
        new_values = (
            dict(zip(returned_positions, returned_values, strict=False)) | updated_containers
        )
        carried_values = []
        for position in case.carry:
            old_leaves = jax.tree.leaves(
                self._argument_templates.get(position, flat_args[position])
            )
            if len(old_leaves) != len(new_leaves := jax.tree.leaves(new_values.get(position))):
                raise Misdeclared(
                    f"carry={position} needs a new value with that argument's {len(old_leaves)} "
                    f"pytree leaves, but got {len(new_leaves)}; update the argument in place, or "
                    "return its new value as the first output"
                )
            leaves_by_slot = dict(zip(map(_get_slot_key, old_leaves), new_leaves, strict=True))
            array_count = len(flat_args[position]) if position in self._argument_templates else None
            carried_value = (
                new_values[position]
                if array_count is None
                else [leaves_by_slot[position, index] for index in range(array_count)]
            )
            carried_values.append(carried_value)
        return carried_values


def _get_slot_key(leaf: Any) -> tuple[int, int] | None:
    return (leaf.position, leaf.index) if isinstance(leaf, _Slot) else None


def _fill_slots(template: Any, arguments: ArgumentList, outputs: ArgumentList) -> Any:
    """Return `template` with each `_Slot` replaced by its array in `arguments` or `outputs`."""

    def fill_slot(leaf: Any) -> Any:
        if not isinstance(leaf, _Slot):
            return leaf
        source = (outputs if leaf.is_output else arguments)[leaf.position]
        return source if leaf.index < 0 else source[leaf.index]

    return map_leaves(fill_slot, template)


def _find_container_positions(case: Case) -> list[int]:
    """Return the positions of the traced arguments that are neither an array nor a number."""
    traced_args = (
        (position, arg) for position, arg in enumerate(case.rows[0]) if position not in case.static
    )
    return [
        position
        for position, arg in traced_args
        if not (is_leaf(arg) and (_is_array_or_ref(arg) or isinstance(arg, Number)))
    ]


def _is_array_or_ref(leaf: Any) -> bool:
    return is_array(leaf) or is_mutable_array(leaf)


def _require_no_arrays(leaf: Any, position: int) -> None:
    """Raise `Misdeclared` if `leaf`, a non-array leaf of argument `position`, contains arrays."""
    attribute_values = [] if callable(leaf) else list(getattr(leaf, "__dict__", {}).values())
    if any(map(is_array, list_captured_leaves([leaf, attribute_values]))):
        raise Misdeclared(
            f"argument {position} holds arrays in a {type(leaf).__name__}, which is not a pytree, "
            "so XLA would treat them as constants; register that class as a pytree, or pass the "
            "arrays as arguments"
        )


def _copy_function_metadata(fn: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that copies the name and signature of `fn` to a wrapper.

    JAX uses the name for the compiled program, and the parameter names in its error messages.
    """
    return functools.wraps(fn, updated=())
