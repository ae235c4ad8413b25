"""Synchronize the user's modules in a worker with those in the API caller's process.

Pickle refers to a module by name, so the worker imports the module from disk. That copy may differ
from the one in the caller's memory.
"""

import dis
import enum
import importlib
import inspect
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from jaxbench.paths import LARGE_FILE_BYTES
from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.guards.arrays import hash_tree, is_array
from jaxbench.worker.load.redirect import is_user_file, is_user_module

# MAX_NESTING_DEPTH limits the traversal of nested containers, objects and function wrappers.
# A container with more than MAX_CONTAINER_ITEMS items is not sent to the worker.
MAX_NESTING_DEPTH, MAX_CONTAINER_ITEMS = 6, 10_000
_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None))
_CONTAINER_TYPES = (tuple, list, set, frozenset, dict)


@dataclass(frozen=True)
class ModuleState:
    """The state of a user module in the calling process."""

    code_fingerprints: dict[str, Any]  # keyed by function name
    literal_values: dict[str, Any]  # the attributes that are scalars or containers of scalars
    # The next two fields are filled only if a user module's file may have changed since the process
    # started. On systems other than Linux the start time is unknown, so they are always filled.
    attribute_fingerprints: dict[str, Any]  # keyed by attribute name
    arrays: dict[str, Any]  # the attributes that are arrays of at most LARGE_FILE_BYTES


def capture_user_modules() -> dict[str, ModuleState]:
    """Return the state of each imported user module except `__main__`, keyed by module name.

    A module from a custom loader, such as pytest's, is excluded because the loader may have
    rewritten its code.
    """
    modules, start_time, may_be_edited = {}, _get_process_start_time(), False
    for name, module in list(sys.modules.items()):
        loader = getattr(module, "__dict__", {}).get("__loader__")
        if type(loader) is SourceFileLoader and name != "__main__" and is_user_file(loader.path):
            modules[name], file = module, Path(loader.path)
            may_be_edited |= file.exists() and file.stat().st_ctime > start_time
    module_states = {}
    for name, module in modules.items():
        attributes = _get_attributes(module)
        literal_values = {
            key: value for key, value in attributes.items() if _is_literal_value(value)
        }
        arrays = {
            key: value
            for key, value in attributes.items()
            if is_array(value) and value.nbytes <= LARGE_FILE_BYTES
        }
        fingerprints_and_arrays = (
            (_get_attribute_fingerprints(module), arrays) if may_be_edited else ({}, {})
        )
        module_states[name] = ModuleState(
            _get_code_fingerprints(module), literal_values, *fingerprints_and_arrays
        )
    return module_states


def sync_modules(caller_modules: dict[str, ModuleState], pickled_data: bytes) -> None:
    """Copy the literal values and arrays of `caller_modules` into this process's modules.

    `pickled_data` is the pickle of the cases, which is searched for the names of modules to import.
    An array is copied only if its fingerprint differs. A literal value is copied if its repr
    differs, unless it is a mutable global whose name starts with an underscore.

    Raise `Misdeclared` if a function's code differs, as it does after an edit on disk. If the
    caller sent attribute fingerprints, also raise for any other differing attribute that is neither
    copied nor a mutable global. An attribute that only one process has is ignored.
    """
    loaded_code_repr = repr(
        [
            caller_modules[name].code_fingerprints
            for name in caller_modules.keys() & sys.modules.keys()
        ]
    ).encode()
    # A function may import a module only when it is called, which would bypass the checks below.
    # If a file may have been edited, import each user module whose name occurs in `pickled_data` or
    # in the code of a loaded user module.
    for name, caller_module in caller_modules.items():
        if caller_module.attribute_fingerprints and any(
            name.rpartition(".")[2].encode() in content
            for content in (pickled_data, loaded_code_repr)
        ):
            importlib.import_module(name)
    for name in caller_modules.keys() & sys.modules.keys():
        module, caller_module = sys.modules[name], caller_modules[name]
        mutable_globals = _find_mutable_globals(module)
        differing_attributes = (
            _list_differing_keys(
                _get_attribute_fingerprints(module), caller_module.attribute_fingerprints
            )
            if caller_module.attribute_fingerprints
            else []
        )
        vars(module).update(
            {
                key: caller_module.arrays[key]
                for key in differing_attributes
                if key in caller_module.arrays
            }
        )
        unsynced_names = _list_differing_keys(
            _get_code_fingerprints(module), caller_module.code_fingerprints
        )
        unsynced_names += [
            key
            for key in differing_attributes
            if key not in {*mutable_globals, *caller_module.literal_values, *caller_module.arrays}
        ]
        if unsynced_names:
            raise Misdeclared(
                f"{name}.{unsynced_names[0]} has been edited since it was imported, or differs at "
                f"each import; reload {name} after an edit, or else make {unsynced_names[0]} "
                "deterministic, so that the worker times the same code"
            )
        for key, value in caller_module.literal_values.items():
            is_private_state = key in mutable_globals and key.startswith("_")
            if not is_private_state and repr(vars(module).get(key, value)) != repr(value):
                setattr(module, key, value)


def _get_process_start_time() -> float:
    """Return the Unix time at which this process started, or 0 on systems other than Linux."""
    if sys.platform != "linux":
        return 0
    start_ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return (
        time.time()
        - time.clock_gettime(time.CLOCK_BOOTTIME)
        + start_ticks / os.sysconf("SC_CLK_TCK")
    )


def _list_differing_keys(worker_values: dict[str, Any], caller_values: dict[str, Any]) -> list[str]:
    """Return the keys that are in both dicts and have different values."""
    return [
        name
        for name in worker_values
        if caller_values.get(name, worker_values[name]) != worker_values[name]
    ]


def _get_attributes(owner: Any) -> dict[str, Any]:
    """Return the attributes of `owner` whose names do not start with two underscores."""
    return {key: value for key, value in vars(owner).items() if not key.startswith("__")}


def _is_literal_value(value: Any, remaining_depth: int = MAX_NESTING_DEPTH) -> bool:
    """Return whether `value` is a scalar, or a built-in container whose items are literal values.

    Return False for a container that exceeds MAX_CONTAINER_ITEMS or `remaining_depth`.
    """
    if (
        type(value) not in _CONTAINER_TYPES
        or not remaining_depth
        or len(value) > MAX_CONTAINER_ITEMS
    ):
        return type(value) in _SCALAR_TYPES
    items = value.items() if type(value) is dict else value
    return all(_is_literal_value(item, remaining_depth - 1) for item in items)


def _iter_functions(module: ModuleType) -> Iterator[tuple[str, FunctionType]]:
    """Yield `(name, function)` for each function and method that `module` defines."""
    attributes = _get_attributes(module)
    for name, owner in list(attributes.items()):
        if issubclass(type(owner), type) and owner.__module__ == module.__name__:
            attributes |= {f"{name}.{key}": value for key, value in vars(owner).items()}
    for name, value in attributes.items():
        fn = _unwrap_function(value)
        if type(fn) is FunctionType and fn.__globals__ is vars(module):
            yield name, fn


def _unwrap_function(value: Any) -> Any:
    """Return the function inside the decorators or descriptors of `value`, or else `value`."""
    # `inspect.unwrap` is unsuitable: it would follow the endless chain of `__wrapped__` attributes
    # of an object whose `__getattr__` generates any attribute.
    for _ in range(MAX_NESTING_DEPTH):
        if issubclass(type(value), staticmethod | classmethod | property):
            value = getattr(value, "fget", None) or value.__func__
        value = inspect.getattr_static(value, "__wrapped__", value)
    return value


def _get_code_fingerprints(module: ModuleType) -> dict[str, Any]:
    return {name: _compute_fingerprint(fn.__code__) for name, fn in _iter_functions(module)}


def _find_mutable_globals(module: ModuleType) -> set[str]:
    """Return the names of the globals that calls to the functions of `module` may modify.

    These are the globals that a function assigns, and the empty containers, which may be caches.
    """
    instructions = (
        instruction for _, fn in _iter_functions(module) for instruction in dis.get_instructions(fn)
    )
    empty_container_names = {
        key
        for key, value in _get_attributes(module).items()
        if issubclass(type(value), _CONTAINER_TYPES) and not value
    }
    return {
        instruction.argval for instruction in instructions if instruction.opname == "STORE_GLOBAL"
    } | empty_container_names


def _get_attribute_fingerprints(module: ModuleType) -> dict[str, Any]:
    return {name: _compute_fingerprint(value) for name, value in _get_attributes(module).items()}


def _compute_fingerprint(value: Any, remaining_depth: int = MAX_NESTING_DEPTH) -> Any:
    """Return a representation of `value` that can be compared across processes."""
    value_type = type(value)
    if value_type is CodeType:
        return value.co_code, value.co_names, list(map(_compute_fingerprint, value.co_consts))
    if issubclass(value_type, (*_SCALAR_TYPES, enum.Enum)):
        return repr(value)
    if issubclass(value_type, set | frozenset):
        return sorted(repr(_compute_fingerprint(item, remaining_depth)) for item in value)
    if is_array(value):
        return hash_tree(value)
    components = _list_components(value) if remaining_depth else []
    name = (
        value.__qualname__
        if issubclass(value_type, type) or value_type is FunctionType
        else value_type.__name__
    )
    if (
        not components
        and not issubclass(value_type, Iterator | ModuleType)
        and " at 0x" not in repr(value)
    ):
        name = repr(value)  # The repr identifies a value such as a range, a path or a built-in.
    return name, [_compute_fingerprint(component, remaining_depth - 1) for component in components]


def _list_components(value: Any) -> list[Any]:
    """Return the objects nested in `value` that are part of its fingerprint."""
    value_type = type(value)
    if issubclass(value_type, tuple | list | dict):
        return (
            [element for item in value.items() for element in item]
            if issubclass(value_type, dict)
            else [*value]
        )
    if value_type is partial:
        return [value.func, value.args, value.keywords]
    if value_type is FunctionType and is_user_file(value.__code__.co_filename):
        closure_values = inspect.getclosurevars(value).nonlocals
        return [value.__code__, value.__defaults__, value.__kwdefaults__, closure_values]
    if (wrapped_value := _unwrap_function(value)) is not value:
        return [wrapped_value]
    is_user_defined = is_user_module(
        (value if issubclass(value_type, type) else value_type).__module__
    )
    if not is_user_defined and not value_type.__name__.endswith("Namespace"):
        return []
    slots = [getattr(value, name, None) for name in getattr(value_type, "__slots__", ())]
    return [slots, _get_attributes(value) if hasattr(value, "__dict__") else None]
