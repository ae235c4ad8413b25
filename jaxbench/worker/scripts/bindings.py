"""Records the state that a function reads, because a script may change that state later."""

import dis
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, ClassVar

from jaxbench.worker.load.redirect import is_user_module
from jaxbench.worker.scripts.frames import is_user_source

# A larger list or dict is restored as a whole, and the state behind its items is not recorded.
MAX_CONTAINER_ITEMS = 200
MAX_VALUES = 10_000


class Bindings:
    """The variables, items and attributes that are reachable from `roots`, with their values.

    `roots` maps a name to a value. `names` are further roots, which are variables in `namespace`.
    The search follows the user's functions, lists, dicts and objects.
    """

    _on_replaced: ClassVar[Callable[[], None]] = lambda: None  # from the latest `restore`

    def __init__(
        self,
        roots: Mapping[str, Any],
        namespace: dict[str, Any] = {},  # noqa: B006
        names: list[str] = [],  # noqa: B006
    ) -> None:
        # These have one item per value. A value may be replaced with a copy before `restore`.
        self.paths: list[str] = []
        self.values: list[Any] = []
        self._setters: list[Callable[[Any], None] | None] = []
        self.container_ids: set[int] = set()  # of the values whose contents are restored in place
        self._containers: list[tuple[Any, Any]] = []  # each list or dict, and a copy of it
        self._visited_keys: set[object] = set()
        self._queue = deque[tuple[str, Any, bool]]()
        for name, value in roots.items():
            self._add_value(name, value)
        self._add_globals(namespace, names)
        while self._queue and len(self.values) < MAX_VALUES:
            path, value, is_owned = self._queue.popleft()
            if id(value) not in self._visited_keys:
                self._visited_keys.add(id(value))
                self._add_children(path, value, is_owned)

    def restore(self, on_replaced: Callable[[], None] = lambda: None) -> None:
        """Assign the recorded values. `on_replaced` is called when others are restored next."""
        Bindings._on_replaced()
        Bindings._on_replaced = on_replaced
        for container, contents in self._containers:
            container.clear()
            (container.extend if type(container) is list else container.update)(contents)
        for setter, value in zip(self._setters, self.values, strict=True):
            if setter:
                setter(value)

    def _add_value(
        self,
        path: str,
        value: Any,
        setter: Callable[[Any], None] | None = None,
        is_owned: bool = True,
    ) -> None:
        """Record `value`. Unless `is_owned`, a library holds it, so its contents are skipped."""
        self.paths.append(path)
        self.values.append(value)
        self._setters.append(setter)
        self._queue.append((path, value, is_owned))

    def _add_globals(self, namespace: dict[str, Any], names: list[str]) -> None:
        for name in names:
            if name in namespace and (key := (name, id(namespace))) not in self._visited_keys:
                self._visited_keys.add(key)
                self._add_value(name, namespace[name], partial(namespace.__setitem__, name))

    def _add_children(self, path: str, value: Any, is_owned: bool) -> None:
        if type(value) is FunctionType:
            self._add_function(value)
        elif type(value) is MethodType:
            self._add_value("self", value.__self__)
        elif isinstance(value, partial):
            for name, item in {"bound": value.args, **value.keywords}.items():
                self._add_value(name, item)
        elif type(value) is tuple:
            self._queue.extend((path, item, is_owned) for item in value[:MAX_CONTAINER_ITEMS])
        elif isinstance(value, type) and _is_user_class(value):
            self._queue.extend((path, item, False) for item in vars(value).values())
        elif is_owned and type(value) in (list, dict):
            self._add_container(path, value, value)
        elif is_owned and _is_user_class(type(value)) and hasattr(value, "__dict__"):
            self._add_container(path, value, vars(value))
            self._queue.extend((path, base, False) for base in type(value).__mro__)
        self._queue.extend((path, fn, True) for fn in list_wrapped_functions(value)[1:2])

    def _add_function(self, fn: FunctionType) -> None:
        code = fn.__code__
        if is_user := is_user_source(code.co_filename):
            self._add_globals(fn.__globals__, _list_global_names(code))
            parameters = reversed(code.co_varnames[: code.co_argcount])
            for name, value in zip(parameters, reversed(fn.__defaults__ or ()), strict=False):
                self._add_value(name, value)
        # The closure of a transformation, such as `grad`, holds its options.
        for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            setter = partial(setattr, cell, "cell_contents") if is_user else None
            with suppress(ValueError):  # the cell is empty
                self._add_value(name, cell.cell_contents, setter, is_user)

    def _add_container(self, path: str, owner: Any, container: Any) -> None:
        self.container_ids.add(id(owner))
        self._containers.append((container, container.copy()))
        if len(container) > MAX_CONTAINER_ITEMS:
            return self._add_value(f"len({path})", len(container))
        for key, item in enumerate(container) if type(container) is list else container.items():
            self._add_value(f"{path}.{key}", item, partial(container.__setitem__, key))


def _is_user_class(cls: type) -> bool:
    module_name = getattr(cls, "__module__", "")
    return (
        cls in (Namespace, SimpleNamespace)
        or module_name == "__main__"
        or is_user_module(module_name)
    )


@cache
def _list_global_names(code: CodeType) -> list[str]:
    """Return the globals that `code` and the functions that it defines read."""
    names = [item.argval for item in dis.get_instructions(code) if item.opname == "LOAD_GLOBAL"]
    nested_codes = (constant for constant in code.co_consts if type(constant) is CodeType)
    return names + [name for nested in nested_codes for name in _list_global_names(nested)]


def list_wrapped_functions(fn: Any) -> list[Any]:
    """Return `fn`, the function that it wraps, and so on, such as `[vmap(f), f]`."""
    functions: list[Any] = []
    while callable(fn) and all(fn is not outer_fn for outer_fn in functions):
        functions.append(fn)
        if isinstance(fn, partial):
            fn = fn.func
        else:
            fn = fn.__func__ if type(fn) is MethodType else getattr(fn, "__wrapped__", None)
    return functions
