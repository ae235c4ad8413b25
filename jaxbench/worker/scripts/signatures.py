"""Describes the inputs of a call, to tell its variants apart and to explain a recompilation."""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxbench.results.origin import hash_json
from jaxbench.worker.guards.arrays import is_array, list_leaves_with_paths
from jaxbench.worker.scripts.bindings import Bindings, list_wrapped_functions

_PLAIN_TYPES = bool | int | float | complex | str | None | np.dtype
MAX_LABEL_LENGTH = 40


@dataclass
class Signature:
    """The properties of a call's inputs on which its program can depend."""

    # Maps (path, property) to a text, such as ("x['w']", "shape") to "(3, 4)".
    properties: dict[tuple[str, str], str] = field(default_factory=dict)
    # What JAX compares beyond `properties`, by name: tree structures and static objects.
    structures: dict[str, Any] = field(default_factory=dict)

    @property
    def shape_digest(self) -> str:
        """A digest that is equal in each run of a script, even if its seeds or paths are not."""
        return hash_json([text for (_, kind), text in self.properties.items() if kind == "shape"])

    def matches(self, properties: Iterable[Sequence[str | None]]) -> bool:
        """Return whether this signature has each (path, property, text) in `properties`."""
        return all(self.properties.get((path, kind)) == text for path, kind, text in properties)  # type: ignore[arg-type]

    def add_value(self, name: str, value: Any, is_traced: Callable[[Any], bool]) -> None:
        """Describe the leaves of `value`. A traced Python scalar is described only by its type."""
        try:
            leaves = list_leaves_with_paths(value)
        except (TypeError, ValueError):  # a dict with unsortable keys
            return
        if all(isinstance(leaf, _PLAIN_TYPES) and not is_traced(leaf) for _, leaf in leaves):
            self.properties[name, "value"] = re.sub(r" at 0x\w+", "", str(value))
            return
        for path, leaf in leaves:
            if is_array(leaf) or is_traced(leaf):
                self._add_array(name + path, leaf)
            elif not isinstance(leaf, ModuleType):
                self.properties[name + path, "value"] = _describe_object(leaf)

    def add_bindings(self, bindings: Bindings) -> "Signature":
        """Return a copy that also describes the values of `bindings`."""
        signature = Signature({**self.properties}, {**self.structures})
        for path, value in zip(bindings.paths, bindings.values, strict=True):
            while path in signature.structures:
                path += "_"
            signature.structures[path] = list_code_objects(value)
            if id(value) not in bindings.container_ids:
                signature.add_value(path, value, lambda leaf: False)
        return signature

    def describe_change(self, new: "Signature") -> str:
        """Return the first difference from this signature to `new`, or "" if there is none."""
        for key in self.properties | new.properties:
            (path, kind), old_text, new_text = (
                key,
                self.properties.get(key),
                new.properties.get(key),
            )
            if old_text and new_text and old_text != new_text:
                return f"the {kind} of {path} changed from {old_text[:80]} to {new_text[:80]}"
        for name, structure in self.structures.items():
            if new.structures.get(name) != structure:
                return f"the structure or a static part of {name} changed, or is a new object"
        return "the arguments changed" if self.properties != new.properties else ""

    def _add_array(self, path: str, leaf: Any) -> None:
        is_weak = getattr(leaf, "weak_type", not is_array(leaf))
        dtype = leaf.dtype if is_array(leaf) else jax.dtypes.canonicalize_dtype(type(leaf))
        self.properties[path, "shape"] = str(getattr(leaf, "shape", ()))
        self.properties[path, "dtype"] = f"{'weak_' if is_weak else ''}{dtype}"
        is_committed = getattr(leaf, "_committed", False)
        self.properties[path, "sharding"] = str(leaf.sharding) if is_committed else "uncommitted"


def list_parameter_names(fn: Any, count: int) -> list[str]:
    """Return the names of the first `count` parameters; one without a name is like "arg2"."""
    names = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(fn).parameters.values()
        names = [item.name for item in parameters if item.kind <= item.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"arg{index}" for index in range(len(names), count))][:count]


def list_code_objects(fn: Any) -> tuple[Any, ...]:
    """Return what is equal for two functions that one `def` and the same transformations made."""
    return tuple(
        function.__code__ if type(function) is FunctionType else type(function).__qualname__
        for function in list_wrapped_functions(fn)
    )


def get_function_name(fn: Any) -> str:
    functions = list_wrapped_functions(fn)
    names = (getattr(function, "__name__", None) for function in functions)
    return next((name for name in names if isinstance(name, str)), type(functions[-1]).__name__)


def format_label(text: str, punctuation: str = ".,+-") -> str:
    """Return `text` without the characters that delimit the parts of a case's name."""
    text = re.sub(r"\s+", "_", re.sub(r"\s*([^\w\s])\s*", r"\1", text.strip()))
    return re.sub(rf"[^\w{re.escape(punctuation)}]", "", re.sub("[/:]", "_", text))[
        :MAX_LABEL_LENGTH
    ]


def choose_axes(
    signatures: Sequence[Signature],
) -> tuple[list[dict[str, str]], list[tuple[str, str]]]:
    """Return axes that tell `signatures` apart, and the properties that the axes show.

    Each property is used if it separates more of the signatures.
    """
    used_keys = []
    all_axes: list[dict[str, str]] = [{} for _ in signatures]

    def add_axis(name: str, labels: Iterable[str]) -> bool:
        new_axes = [axes | {name: label} for axes, label in zip(all_axes, labels, strict=True)]
        if len({*map(str, new_axes)}) > len({*map(str, all_axes)}) and name not in all_axes[0]:
            all_axes[:] = new_axes
        return all_axes == new_axes

    keys = dict.fromkeys(key for signature in signatures for key in signature.properties)
    for path, kind in sorted(keys, key=lambda key: key[1] != "shape"):
        texts = [signature.properties.get((path, kind), "none") for signature in signatures]
        if len(set(texts)) > 1:
            if kind == "shape":
                texts = ["x".join(re.findall(r"\w+", text)) or "scalar" for text in texts]
            name = path if kind == "value" else f"{path}_{kind}" if kind in all_axes[0] else kind
            if add_axis(format_label(name), (format_label(text) or "none" for text in texts)):
                used_keys.append((path, kind))
    add_axis("call", map(str, range(1, len(signatures) + 1)))
    return all_axes, used_keys


def _describe_object(value: Any) -> str:
    if isinstance(value, _PLAIN_TYPES):
        return str(value)
    return get_function_name(value) if callable(value) else type(value).__name__
