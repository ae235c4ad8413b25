"""Extend cloudpickle to preserve JAX devices, shardings, jitted functions and pytree types."""

import dataclasses
import inspect
import io
import marshal
import pickle
import sys
from contextlib import suppress
from types import CodeType
from typing import Any

import cloudpickle
import jax
import numpy as np

from jaxbench.errors import UsageError
from jaxbench.worker.loop import JIT_FUNCTION_TYPE


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.main_classes: list[type] = []  # the pickled classes that `__main__` defines
        self.jitted_functions: list[Any] = []  # the pickled results of `jax.jit`

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            self.main_classes.append(value)
            return _add_fields_to_reduction(value, super().reducer_override(value))
        # Use marshal for code objects: cloudpickle drops their file names, which `explain` shows.
        if type(value) is CodeType:
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, jax.Device):
            return _get_device, (value.platform, value.id)
        if type(value) is jax.custom_vjp:  # its `__new__` has a required argument
            return object.__new__, (jax.custom_vjp,), vars(value)
        is_array = isinstance(value, jax.Array) and type(value).__name__ == "ArrayImpl"
        if is_array and len(value.sharding.device_set) > 1:
            return jax.device_put, (np.asarray(value), value.sharding)
        if type(value) is not JIT_FUNCTION_TYPE:
            return super().reducer_override(value)
        self.jitted_functions.append(value)
        module_name, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
        if module_name != "__main__" and getattr(sys.modules.get(module_name), name, None) is value:
            return name
        # Add `vars(value)`, because `trace` and `lower` need attributes that pickling omits.
        reduction = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return *reduction[:2], (reduction[2], vars(value)), None, None, _restore_jitted_function


def _add_fields_to_reduction(cls: type, reduction: Any) -> Any:
    """Return a version of `reduction` that defines the fields of `cls` when it creates the class.

    cloudpickle adds a dataclass's fields after it creates the class. By then, a base class such as
    Equinox's or Flax's has registered the class as a pytree without fields. Return `reduction`
    unchanged unless `cls` is a pytree dataclass with a metaclass or an `__init_subclass__` hook.
    """
    has_creation_hook = any("__init_subclass__" in vars(base) for base in cls.__mro__[1:-1])
    has_creation_hook |= type(cls) is not type
    if not has_creation_hook or not isinstance(reduction, tuple) or _list_data_fields(cls) is None:
        return reduction
    declared_fields = [
        field for field in dataclasses.fields(cls) if field.name in inspect.get_annotations(cls)
    ]
    field_specs = [(field.name, field.init, dict(field.metadata)) for field in declared_fields]
    return _create_class_with_fields, (*reduction[:2], field_specs), *reduction[2:]


def _create_class_with_fields(
    create_class: Any, args: tuple[Any, ...], field_specs: list[Any]
) -> type:
    """Call `create_class(*args)`, adding a field per `(name, init, metadata)` in `field_specs`."""
    metaclass, name, bases, namespace, *extra_args = args
    namespace = namespace | {
        "__annotations__": {field_spec[0]: object for field_spec in field_specs}
    }
    for field_name, init, metadata in field_specs:
        namespace[field_name] = dataclasses.field(init=init, metadata=metadata, kw_only=True)
    return create_class(metaclass, name, bases, namespace, *extra_args)


def _get_device(platform: str, device_id: int) -> Any:
    return {device.id: device for device in jax.devices(platform)}[device_id]


def _restore_jitted_function(fn: Any, state: tuple[Any, dict[str, Any]]) -> None:
    fn.__setstate__(state[0])
    vars(fn).update(state[1])


def _list_data_fields(cls: type) -> list[str] | None:
    """Return the names of the non-static fields of `cls`, a dataclass registered as a pytree.

    JAX does not expose the registration, so the names are found by flattening a dummy instance.
    Return None if that fails, if `cls` is not such a dataclass, or if it defines `tree_flatten`.
    """
    if not dataclasses.is_dataclass(cls) or hasattr(cls, "tree_flatten"):
        return None
    with suppress(Exception):  # A custom flatten function may reject the dummy values.
        instance = object.__new__(cls)
        for field in dataclasses.fields(cls):
            object.__setattr__(instance, field.name, 0)
        return [path[0].name for path, _ in jax.tree_util.tree_leaves_with_path(instance)]
    return None


def serialize_value(value: Any) -> bytes:
    """Return a pickle of `value`, and of the pytree registrations of its `__main__` classes."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
        pickler.dump([(cls, _list_data_fields(cls)) for cls in pickler.main_classes])
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"the function and its arguments cannot be sent to another process ({error}). "
            "Remove references to unpicklable objects such as open files and locks, or write a "
            "bench file."
        ) from error
    return file.getvalue()


def list_jitted_functions(value: Any) -> list[Any]:
    """Return the results of `jax.jit` that pickling `value` reaches, except JAX's own functions."""
    pickler = _Pickler(io.BytesIO())
    with suppress(Exception):  # `serialize_value` reports this for any value that a worker needs
        pickler.dump(value)
    return [
        fn
        for fn in pickler.jitted_functions
        if not str(getattr(fn, "__module__", "")).startswith("jax.")
    ]


def deserialize_value(data: bytes) -> Any:
    """Return the value that `serialize_value` pickled, and register its `__main__` pytree types."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    with jax.enable_x64(True):  # Otherwise, 64-bit arrays are truncated to 32 bits.
        value = unpickler.load()
    for cls, data_fields in unpickler.load():
        with suppress(ValueError):  # Raised if a base class has already registered `cls`.
            if data_fields is not None:
                static_fields = [
                    field.name
                    for field in dataclasses.fields(cls)
                    if field.init and field.name not in data_fields
                ]
                jax.tree_util.register_dataclass(cls, data_fields, static_fields)
            elif hasattr(cls, "tree_flatten"):
                jax.tree_util.register_pytree_node_class(cls)
    return value
