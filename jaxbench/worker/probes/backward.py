"""Builds a separate timed loop for a Case's backward pass."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbench.define.case import Case
from jaxbench.worker import x64
from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.guards.arrays import is_float
from jaxbench.worker.loop import Loop, copy_leaf, is_library_jit, select_waiter
from jaxbench.worker.trees import list_leaves, map_leaves


class BackwardPass:
    """The backward pass of a case, whose forward pass runs once here to compute the residuals."""

    def __init__(self, case: Case, forward_loop: Loop) -> None:
        self._forward_loop, lifted = forward_loop, forward_loop.lifted
        fn = lifted.fn if lifted else case.fn
        self._fn = (
            jax.jit(fn, static_argnums=case.static) if case.jit and not is_library_jit(fn) else fn
        )
        self._args = forward_loop.get_initial_arguments(0)
        positions = range(len(self._args)) if case.grad is True else case.grad or ()
        self._grad_args = {
            position: self._args[position] for position in positions if position not in case.static
        }
        # The differentiated arrays, and the argument position and pytree path of each.
        self.inputs = list(filter(is_float, list_leaves(self._grad_args)))
        locations_by_id = {
            id(leaf): (key_path[0].key, jax.tree_util.keystr(key_path[1:]))
            for key_path, leaf in jax.tree_util.tree_leaves_with_path(self._grad_args)
        }
        self.locations = [locations_by_id.get(id(leaf), (0, "")) for leaf in self.inputs]
        outputs, pullback = jax.vjp(self.run_forward, self.copy_inputs(lambda leaf: leaf))
        if not self.inputs or not outputs:
            raise Misdeclared(
                "grad= needs a floating-point array argument and a floating-point output; got "
                f"{len(self.inputs)} such inputs and {len(outputs)} such outputs"
            )
        # The cotangents are random, because all ones would give a zero gradient for functions such
        # as softmax.
        rng = np.random.default_rng(0)
        self.cotangents = [
            jax.device_put(rng.standard_normal(output.shape).astype(output.dtype), output.sharding)
            for output in outputs
        ]
        structure = jax.tree.structure(pullback)
        backward = jax.jit(lambda residuals, seeds: jax.tree.unflatten(structure, residuals)(seeds))
        device_args = _list_residuals(pullback), self.cotangents
        waiter = select_waiter(jax.block_until_ready(backward(*device_args)))
        self.loop = Loop(backward, [device_args], waiter, x64.is_enabled())

    def copy_inputs(self, transform: Callable[..., Any], position: int | None = None) -> list[Any]:
        """Return `inputs` for one call, with `transform` applied to the argument at `position`.

        None selects every argument. Arrays that the call may donate are copied.
        """
        inputs = []
        for array, (input_position, _) in zip(self.inputs, self.locations, strict=True):
            array = transform(array) if position in (None, input_position) else array
            is_modified = input_position in self._forward_loop.modified_positions
            inputs.append(copy_leaf(array) if is_modified else array)
        return inputs

    def run_forward(self, inputs: list[Any]) -> list[jax.Array]:
        """Return the floating-point outputs, with `inputs` as the differentiated arrays."""
        iterator, loop = iter(inputs), self._forward_loop
        modified_args = {position: self._args[position] for position in loop.modified_positions}
        new_args = map_leaves(copy_leaf, modified_args)
        new_args |= map_leaves(
            lambda leaf: next(iterator) if is_float(leaf) else leaf,
            {position: new_args.get(position, arg) for position, arg in self._grad_args.items()},
        )
        args = [new_args.get(position, arg) for position, arg in enumerate(self._args)]
        output = self._fn(*args)
        output = loop.lifted.unflatten_output(output, args)[0] if loop.lifted else output
        return list(filter(is_float, jax.tree.leaves(output)))

    def list_gradients(
        self, transform: Callable[[Any], Any] | None = None
    ) -> list[tuple[str, Any]]:
        """Return a (path, gradient) pair for each of `inputs`, with `transform` applied."""
        residuals = self.loop.rows[0][0]
        if transform:
            residuals = _list_residuals(jax.vjp(self.run_forward, self.copy_inputs(transform))[1])
        [gradients] = self.loop.call(residuals, self.cotangents)
        return [
            (f"'s gradient for argument {position}{path}", gradient)
            for (position, path), gradient in zip(self.locations, gradients, strict=True)
        ]


def _list_residuals(pullback: Any) -> list[jax.Array]:
    return [
        residual if isinstance(residual, jax.Array) else jax.device_put(residual)
        for residual in jax.tree.leaves(pullback)
    ]
