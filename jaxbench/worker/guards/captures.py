"""Finds the values that a function captures through closures, globals, defaults and attributes."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import jax

from jaxbench.worker.guards.arrays import is_array
from jaxbench.worker.load.redirect import is_user_file, is_user_module

_CELL_ATTRIBUTE = "cell_contents"


def list_captured_leaves(fn: Any) -> list[Any]:
    """Return the distinct pytree leaves that `fn` captures, through up to four references.

    Python integers, floats and strings are omitted. The search does not follow references from the
    functions and objects of installed libraries.
    """
    return list({id(leaf): leaf for leaf in _iter_reachable_leaves(fn, depth=4)}.values())


def list_array_accessors(fn: Any) -> list[tuple[Callable[[], Any], Callable[[Any], None]]]:
    """Return a (getter, setter) pair for each captured array variable, item or attribute."""
    containers: list[tuple[Any, list[Any]]] = []
    accessors: list[Any] = []
    for owner in (leaf for leaf in list_captured_leaves(fn) if not is_array(leaf)):
        if isinstance(owner, FunctionType) and is_user_file(owner.__code__.co_filename):
            cells = filter(_is_array_cell, owner.__closure__ or ())
            accessors += [
                (partial(getattr, cell, _CELL_ATTRIBUTE), partial(setattr, cell, _CELL_ATTRIBUTE))
                for cell in cells
            ]
            containers.append((owner.__globals__, list(owner.__code__.co_names)))
        elif _is_user_object(owner):
            containers.append((vars(owner), list(vars(owner))))
        containers += [
            (child, list(child)) for child in _list_children(owner) if type(child) is dict
        ]
        containers += [
            (child, list(range(len(child))))
            for child in _list_children(owner)
            if type(child) is list
        ]
    for container, keys in containers:
        array_keys = (
            key
            for key in keys
            if (type(container) is list or key in container) and is_array(container[key])
        )
        accessors += [
            (partial(_get_item, container, key), partial(container.__setitem__, key))
            for key in array_keys
        ]
    return accessors


def _get_item(container: Any, key: Any) -> Any:
    """Return `container[key]`, or None if there is no such item."""
    with suppress(LookupError):
        return container[key]


def _is_array_cell(cell: CellType) -> bool:
    with suppress(ValueError):  # the cell is empty
        return is_array(cell.cell_contents)
    return False


def _iter_reachable_leaves(value: Any, depth: int) -> Iterator[Any]:
    """Yield the leaves of `value`, and those reachable from them through up to `depth` references.

    Python integers, floats and strings are omitted.
    """
    leaves = []
    with suppress(Exception):  # flattening fails on a dict with unsortable keys, for example
        leaves = jax.tree.leaves(value)
    for leaf in leaves:
        if not isinstance(leaf, int | float | str):
            yield leaf
            for child in _list_children(leaf) if depth else ():
                yield from _iter_reachable_leaves(child, depth - 1)


def _list_children(value: Any) -> list[Any]:
    """Return the values that a partial, a method, or a user's function or object refers to."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType):
        if not is_user_file(value.__code__.co_filename):
            return []
        global_names = [name for name in value.__code__.co_names if name in value.__globals__]
        children = [
            value.__defaults__,
            value.__kwdefaults__,
            *map(value.__globals__.get, global_names),
        ]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the cell is empty
                children.append(cell.cell_contents)
        return children
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if inspect.isbuiltin(value):
        return [value.__self__]
    return list(vars(value).values()) if _is_user_object(value) else []


def _is_user_object(value: Any) -> bool:
    """Return whether `value` is an instance of a user-defined class, and has a `__dict__`."""
    module_name = getattr(type(value), "__module__", "")  # a type of old jaxlib has none
    is_user_class = not isinstance(value, ModuleType) and (
        module_name == "__main__" or is_user_module(module_name)
    )
    return is_user_class and hasattr(value, "__dict__")
