"""Traverses pytrees whose nodes are mutable objects, such as models.

The same object may occur at several paths of a tree, such as a layer with tied weights.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import FrozenInstanceError
from typing import Any

import jax

_is_mutable_by_type: dict[type, bool] = {}


def flatten_one_level(node: Any) -> tuple[list[Any], Any]:
    """Return the direct children of `node` and its treedef. For a leaf, the list is `[node]`."""
    return jax.tree.flatten(node, lambda subtree: subtree is not node)


def is_leaf(value: Any) -> bool:
    return jax.tree_util.all_leaves([value])


def iter_nodes(tree: Any) -> Iterator[Any]:
    """Yield the non-leaf nodes of `tree` in pre-order."""
    if not is_leaf(tree):
        yield tree
        for child in flatten_one_level(tree)[0]:
            yield from iter_nodes(child)


def is_mutable(node: Any) -> bool:
    """Return whether a call could update `node` in place.

    Tuples and None are immutable. Libraries freeze their classes in many ways, so any other node is
    tested by setting an attribute on a copy: it is immutable if that raises `FrozenInstanceError`.
    A node without instance attributes counts as mutable. The result is cached by type.
    """
    if (node_type := type(node)) not in _is_mutable_by_type:
        _is_mutable_by_type[node_type] = not isinstance(node, tuple | None)
        children, treedef = flatten_one_level(node)
        for name, value in list(getattr(node, "__dict__", {}).items())[:1]:
            with suppress(Exception):
                try:
                    setattr(treedef.unflatten(children), name, value)
                except FrozenInstanceError:
                    _is_mutable_by_type[node_type] = False
    return _is_mutable_by_type[node_type]


def is_mutable_object(node: Any) -> bool:
    """Return whether the identity of `node` matters: it is mutable, and not a list or a dict."""
    return is_mutable(node) and not isinstance(node, list | dict)


def list_leaves(tree: Any) -> list[Any]:
    """Return the leaves of `tree` in `map_leaves` order, visiting each mutable object once."""
    leaves: list[Any] = []

    def record_leaf(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(record_leaf, tree)
    return leaves


def map_leaves(fn: Callable[[Any], Any], tree: Any, memo: dict[int, Any] | None = None) -> Any:
    """Apply `fn` to the leaves of `tree` like `jax.tree.map`, but preserve aliasing.

    A mutable object that occurs several times is mapped once, and the result is reused. Pass the
    same `memo` dict to several calls to preserve aliasing between their trees.
    """
    if is_leaf(tree):
        return fn(tree)
    memo = {} if memo is None else memo
    if id(tree) in memo:
        return memo[id(tree)][1]
    children, treedef = flatten_one_level(tree)
    mapped_tree = treedef.unflatten([map_leaves(fn, child, memo) for child in children])
    if is_mutable_object(tree):
        memo[id(tree)] = tree, mapped_tree  # Keep `tree` alive, so that its id is not reused.
    return mapped_tree
