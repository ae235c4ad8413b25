"""Describes a jitted call as the script wrote it, and builds the case that repeats it."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxbench.define.case import Case
from jaxbench.worker.loop import is_library_jit
from jaxbench.worker.scripts.captures import Capture
from jaxbench.worker.scripts.cases import CapturedCase
from jaxbench.worker.scripts.frames import iter_library_frames
from jaxbench.worker.scripts.signatures import (
    Signature,
    list_parameter_names,
)
from jaxbench.worker.trees import is_mutable_object, iter_nodes


@dataclass
class JitState:
    """What is known about `jitted`, the result of `jax.jit` or `jax.pmap` with `options`."""

    wrapper: Any  # the stand-in that the script holds
    jitted: Any
    options: dict[str, Any]
    is_new: bool = True  # no call has been inspected
    name: str = ""  # of the family of its latest inspected call


@dataclass
class JitCall:
    """A call as the script wrote it: of a jitted function, or of a library's wrapper around one."""

    fn: Any
    wrapper: Any  # the object that the script holds
    arguments: dict[int | str, Any]  # by position, and then by keyword
    static_keys: set[int | str]
    traced_ids: set[int]  # of the leaves that reach JAX's jit as traced arguments


def list_option(options: dict[str, Any], name: str) -> list[Any]:
    value = options.get(name)
    return [] if value is None else [value] if np.isscalar(value) else list(value)


def has_donated_arrays(options: dict[str, Any], args: tuple[Any, ...]) -> bool:
    """Return whether a call may donate an array. Equinox always donates a possibly empty tree."""
    return bool(list_option(options, "donate_argnames")) or any(
        not -len(args) <= position < len(args) or jax.tree.leaves(args[position])
        for position in list_option(options, "donate_argnums")
    )


def find_outermost_call(state: JitState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> JitCall:
    """Return the call of `state.jitted`, or of a library's jit around it, such as `nnx.jit`."""
    options, fn, wrapper = state.options, state.jitted, state.wrapper
    arguments = _index_arguments(args, kwargs)
    static_keys = {
        *list_option(options, "static_argnames"),
        *(
            position % len(args) if args and position < 0 else position
            for name in ("static_argnums", "static_broadcasted_argnums")
            for position in list_option(options, name)
        ),
    }
    # JAX accepts a static argument by position or by name, however it was declared.
    for position, name in enumerate(list_parameter_names(fn, len(arguments))):
        if position in static_keys or name in static_keys:
            static_keys |= {position, name}
    static_keys &= arguments.keys()
    traced_leaves = jax.tree.leaves([arguments[key] for key in arguments.keys() - static_keys])
    traced_ids = set(map(id, traced_leaves))
    call = JitCall(
        fn,
        fn if isinstance(fn, jax.stages.Compiled) else wrapper,
        arguments,
        static_keys,
        traced_ids,
    )
    for frame in iter_library_frames(sys._getframe()):
        if frame.f_code.co_name == "__call__":
            owner, args, kwargs = map(frame.f_locals.get, ("self", "args", "kwargs"))  # type: ignore[assignment]
            is_wrapper = owner is not wrapper and is_library_jit(owner)
            if is_wrapper and type(args) is tuple and type(kwargs) is dict:
                call = JitCall(owner, owner, _index_arguments(args, kwargs), set(), traced_ids)
    return call


def _index_arguments(args: Iterable[Any], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def describe_call(call: JitCall) -> Signature:
    signature, names = Signature(), list_parameter_names(call.fn, len(call.arguments))
    for key, value in call.arguments.items():
        name, is_static = key if isinstance(key, str) else names[key], key in call.static_keys
        signature.add_value(
            name,
            value,
            lambda leaf: not is_static and id(leaf) in call.traced_ids and np.isscalar(leaf),  # noqa: B023
        )
        signature.structures[name] = value if is_static else jax.tree.structure(value)
    for name in ("jax_enable_x64", "jax_default_matmul_precision"):
        signature.properties[name, "value"] = str(getattr(jax.config, name))
    return signature


def build_call_case(
    fn: Any, keys: list[int | str], static_values: dict[int | str, Any], capture: Capture
) -> Case:
    """Return the case that calls `fn` with the arguments `keys`, as the script did."""
    traced_keys = [key for key in keys if key not in static_values]
    arguments = dict(zip(traced_keys, capture.values, strict=True)) | static_values
    donated_keys = [
        traced_keys[index]
        for index in capture.donated_indices
        # A library's jit stores new arrays in a model that it has donated.
        if not (
            is_library_jit(fn) and any(map(is_mutable_object, iter_nodes(capture.values[index])))
        )
    ]
    keywords = [key for key in keys if isinstance(key, str)]
    split_index = len(keys) - len(keywords)

    def call_with_keywords(*args: Any) -> Any:
        return fn(*args[:split_index], **dict(zip(keywords, args[split_index:], strict=False)))

    return CapturedCase(
        call_with_keywords if keywords else fn,
        *map(arguments.get, keys),
        static=map(keys.index, static_values),
        donate=map(keys.index, donated_keys),
        variables=capture.bindings.values,
        scope=capture.scope,
        stage_seconds=capture.stage_seconds,
    )
