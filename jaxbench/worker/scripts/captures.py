"""Keeps the calls and statements of a script, within limits, and names their rows."""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxbench.define.case import Case, Skip
from jaxbench.define.scope import Scope, get_meshes
from jaxbench.protocol import SCRIPT_ROW, CaseDescriptor
from jaxbench.text import format_quantity
from jaxbench.worker.guards.arrays import is_array, is_mutable_array
from jaxbench.worker.loop import copy_leaf
from jaxbench.worker.scripts.bindings import Bindings
from jaxbench.worker.scripts.frames import find_user_frame
from jaxbench.worker.scripts.signatures import Signature, choose_axes, format_label
from jaxbench.worker.trees import map_leaves

# A family keeps its first variants and its last one, which in a sweep is usually the largest.
MAX_FUNCTION_ROWS, MAX_STATEMENT_ROWS = 5, 20
MAX_HOST_BYTES, MAX_DEVICE_FRACTION = 2 << 30, 0.25  # of all captured arrays together


@dataclass(eq=False)
class Capture:
    """One call or statement. `make_case` takes the capture, after the script has ended."""

    signature: Signature
    bindings: Bindings
    make_case: Callable[["Capture"], Case]
    values: list[Any]  # the inputs to keep intact: a call's arguments, or `bindings.values`
    key: str = ""  # the `capture_key` that an earlier run has given it
    scope: Scope = field(default_factory=Scope)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    donated_indices: list[int] = field(default_factory=list)  # into `values`
    skip_reason: str = ""
    bytes_by_id: dict[int, int] = field(default_factory=dict)  # of the arrays in `values`

    def list_values(self) -> list[Any]:
        """Return `values`, with None for each container whose items are values of their own."""
        container_ids = self.bindings.container_ids if self.values is self.bindings.values else ()
        return [None if id(value) in container_ids else value for value in self.values]

    def copy_leaves(self, is_copied: Callable[[Any], bool], copies_all: bool = False) -> None:
        """Copy the leaves that `is_copied` selects. `copies_all` rebuilds every value's nodes."""
        memo: dict[int, Any] = {}
        for index, value in enumerate(self.list_values()):
            if copies_all or any(map(is_copied, _list_leaves(value))):
                self.values[index] = map_leaves(
                    lambda leaf: (
                        jax.block_until_ready(copy_leaf(leaf)) if is_copied(leaf) else leaf
                    ),
                    value,
                    memo,
                )

    def skip_for_error(self, error: BaseException) -> None:
        self.skip_reason = f"the script's own call ended with {type(error).__name__}"

    def build_case(self) -> Case:
        if self.skip_reason:
            raise Skip(self.skip_reason)
        self.bindings.restore()  # in case the script has cleared JAX's caches
        return self.make_case(self)


@dataclass(eq=False)
class CaptureFamily:
    """The variants of one function or statement."""

    name: str
    max_row_count: int
    captures: list[Capture] = field(default_factory=list)
    # The signature of every variant so far, kept or not, by `Signature.shape_digest`.
    signatures: dict[str, list[Signature]] = field(default_factory=lambda: defaultdict(list))

    @property
    def variant_count(self) -> int:
        return sum(map(len, self.signatures.values()))

    def build_key(self, signature: Signature, properties: list[Any]) -> str:
        """Return what identifies a variant in every run: its shapes, and what its row's name shows.

        Other properties, such as seeds, may differ between runs, so the order of calls decides.
        """
        digest = signature.shape_digest
        matches = [id(item) for item in self.signatures[digest] if item.matches(properties)]
        return json.dumps([self.name, digest, properties, matches.index(id(signature))])


class CaptureStore:
    """The captures of one run. If `required_keys` is set, no other capture is kept."""

    def __init__(self, required_keys: set[str] | None) -> None:
        self.families: dict[Hashable, CaptureFamily] = {}
        self.missing_keys = required_keys
        self.shared_captures: list[Capture] = []  # whose arrays the script may still donate
        self._names = {SCRIPT_ROW}

    def get_family(
        self, key: Hashable, name: str, max_row_count: int, fn: Any = None
    ) -> CaptureFamily:
        """Return the family `key`, which is created if it is new.

        If `name` is taken or is that of a lambda, use the name of a variable that holds `fn`.
        """
        if key not in self.families:
            if fn is not None and (name in self._names or name == "<lambda>"):
                name = next(_iter_variable_names(fn), name)
            stem = name = name if fn is None else format_label(name) or "function"
            suffix = 1
            while name in self._names:
                name = f"{stem}#{(suffix := suffix + 1)}"
            self._names.add(name)
            self.families[key] = CaptureFamily(name, max_row_count)
        return self.families[key]

    def add_variant(self, family: CaptureFamily, signature: Signature) -> str | None:
        """Return the known key of `signature` or "", if it is to be captured. Else return None."""
        similar_signatures = family.signatures[digest := signature.shape_digest]
        if signature in similar_signatures:
            return None
        similar_signatures.append(signature)
        if self.missing_keys is None:
            return ""
        for key in self.missing_keys:
            name, key_digest, properties, _ = json.loads(key)
            is_similar = (name, key_digest) == (family.name, digest) and signature.matches(
                properties
            )
            if is_similar and key == family.build_key(signature, properties):
                return key
        return None

    def add_capture(self, family: CaptureFamily, capture: Capture) -> None:
        """Keep `capture` with JAX's present settings, or mark it as skipped if it is too large."""
        capture.scope = Scope(dict(jax.config.values), *get_meshes())
        if len(family.captures) == family.max_row_count:
            dropped_capture = family.captures.pop()
            self.shared_captures = [
                item for item in self.shared_captures if item is not dropped_capture
            ]
        family.captures.append(capture)
        if self.missing_keys is not None:
            self.missing_keys.discard(capture.key)
        leaves = (leaf for value in capture.list_values() for leaf in _list_leaves(value))
        capture.bytes_by_id = {
            id(leaf): leaf.size * leaf.dtype.itemsize for leaf in leaves if is_array(leaf)
        }
        if self._sum_bytes() > (max_bytes := _get_max_bytes()):
            capture.values.clear()
            capture.bytes_by_id.clear()
            capture.skip_reason = (
                f"its inputs would exceed the limit of {format_quantity(max_bytes, 'B')} for all "
                "captured arrays; use smaller inputs, or write a bench file"
            )
        else:
            # The call or the script may update a model or a NumPy array in place.
            capture.copy_leaves(_is_mutable_leaf, capture.values is not capture.bindings.values)
            self.shared_captures.append(capture)

    def copy_shared_arrays(self) -> None:
        """Give each capture its own device arrays, because the script is about to donate some."""
        for capture in self.shared_captures:
            capture.copy_leaves(lambda leaf: isinstance(leaf, jax.Array) and not leaf.is_deleted())
        self.shared_captures = []

    def iter_rows(
        self, names_by_key: Mapping[str, str]
    ) -> Iterator[tuple[CaseDescriptor, Capture]]:
        """Yield each row. A capture in `names_by_key` keeps its name from an earlier run."""
        for family in self.families.values():
            all_axes, shown_keys = choose_axes([capture.signature for capture in family.captures])
            for capture, axes in zip(family.captures, all_axes, strict=True):
                properties = [(*key, capture.signature.properties.get(key)) for key in shown_keys]
                key = capture.key or family.build_key(capture.signature, properties)
                name = family.name + "".join(f"/{axis}:{label}" for axis, label in axes.items())
                name = names_by_key.get(key, name)
                yield CaseDescriptor(name, family.name, axes, capture_key=key), capture

    def _sum_bytes(self) -> int:
        captures = (capture for family in self.families.values() for capture in family.captures)
        return sum(
            dict(item for capture in captures for item in capture.bytes_by_id.items()).values()
        )


def _list_leaves(value: Any) -> list[Any]:
    try:
        return jax.tree.leaves(value)
    except (TypeError, ValueError):  # a dict with unsortable keys
        return []


def _is_mutable_leaf(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) or is_mutable_array(leaf)


def _get_max_bytes() -> float:
    if jax.default_backend() == "cpu":
        return MAX_HOST_BYTES
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in jax.local_devices()]
    return MAX_DEVICE_FRACTION * sum(limits) or MAX_HOST_BYTES


def _iter_variable_names(value: Any) -> Iterator[str]:
    if frame := find_user_frame(sys._getframe()):
        for variables in (frame.f_globals, frame.f_locals):
            yield from (name for name, item in list(variables.items()) if item is value)
