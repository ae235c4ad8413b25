"""Runs each layer of a model in a `jax.named_scope`, so that profiles identify the layers.

A scope's name is the layer's path in its parent layer, or else the layer's class name.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import is_
from typing import Any

import jax

from jaxbench.worker.guards.arrays import list_arrays
from jaxbench.worker.trees import iter_nodes

# Distinguishes this module's scopes from the scope that a model library adds for a layer's class.
LAYER_SCOPE_PREFIX = "~"


@contextmanager
def annotate_layers(tree: Any) -> Iterator[None]:
    """Run each layer of `tree` in a named scope until the context exits.

    A layer is a callable pytree node that contains arrays. The `__call__` of its class is patched,
    because JAX transforms rebuild the instance but keep the class.
    """
    nodes = (node for node in iter_nodes(tree) if callable(node) and not isinstance(node, partial))
    classes = {type(node) for node in nodes if list_arrays(node)}
    original_calls = {cls: inspect.getattr_static(cls, "__call__") for cls in classes}
    layer_stack: list[Any] = []

    def wrap_in_scope(original_call: Any) -> Any:
        def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                # A call through `super()` finds `self` on top of the stack, and needs no scope.
                if not layer_stack or layer_stack[-1] is not self:
                    path = layer_stack and _format_layer_path(self, layer_stack[-1])
                    stack.enter_context(
                        jax.named_scope(LAYER_SCOPE_PREFIX + (path or type(self).__name__))
                    )
                layer_stack.append(self)
                stack.callback(layer_stack.pop)
                return original_call.__get__(self, type(self))(*args, **kwargs)

        return __call__

    with ExitStack() as cleanup:
        for cls, original_call in original_calls.items():
            if "__call__" in vars(cls):
                cleanup.callback(type.__setattr__, cls, "__call__", original_call)
            else:
                cleanup.callback(type.__delattr__, cls, "__call__")
            type.__setattr__(cls, "__call__", wrap_in_scope(original_call))
        yield


def _format_layer_path(layer: Any, parent: Any) -> str:
    """Return the path of `layer` in `parent`, such as `blocks[0]`, or "" if `parent` lacks it."""
    layer_arrays = list_arrays(layer)

    def is_target_layer(node: Any) -> bool:
        """Return whether `node` is `layer`, or a rebuilt instance that holds the same arrays."""
        if node is layer or node is parent or type(node) is not type(layer):
            return node is layer
        node_arrays = list_arrays(node)
        return len(node_arrays) == len(layer_arrays) > 0 and all(
            map(is_, node_arrays, layer_arrays)
        )

    paths = (
        path
        for path, node in jax.tree_util.tree_leaves_with_path(parent, is_target_layer)
        if is_target_layer(node)
    )
    keys = (getattr(key, "name", None) or str(key) for key in next(paths, ()))
    parts = (f"[{key}]" if key.isdigit() else key if key[0] == "[" else f".{key}" for key in keys)
    return "".join(parts).lstrip(".").replace("/", "|")
