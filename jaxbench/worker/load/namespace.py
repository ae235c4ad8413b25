"""Keeps a separate copy of the user's modules for each variant in a process.

Installed packages are shared. A variant's namespace is active whenever that variant runs, so a
module that it imports later, during tracing or inside a call, is also private to that variant.
"""

import os
import random
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.load.redirect import is_user_module

_PER_VARIANT_ENVIRONMENT_VARIABLES = ("PYTHONPATH", "PWD")


class SharedCodeError(Misdeclared):
    """A variant's call ran another variant's code, for example through a shared registry."""


@dataclass(frozen=True)
class _Namespace:
    """The interpreter state that belongs to one variant."""

    modules: dict[str, Any]
    path: list[str]
    meta_path: list[Any]
    argv: list[str]
    cwd: Path
    environment: dict[str, str]  # The `_PER_VARIANT_ENVIRONMENT_VARIABLES` that are set.
    # The states of the global `random` and NumPy generators, which a bench file may have seeded.
    random_states: Any = None


class Namespaces:
    """The namespaces of all variants in this process, of which one is active."""

    def __init__(self) -> None:
        self.active_index = -1  # The index of the active variant, or -1 before the first request.
        self._shared_module_names = set(sys.modules) - {"__main__"}
        self._saved_namespaces: dict[int, _Namespace] = {}
        self._bench_globals: dict[int, list[dict[str, Any]]] = {}  # By variant index.
        self._initial_namespace = replace(self._capture_namespace(), random_states=None)

    def switch_to_variant(self, variant_index: int) -> None:
        """Save the active variant's namespace, and activate the namespace of `variant_index`."""
        if self.active_index not in (variant_index, -1):
            self._saved_namespaces[self.active_index] = old_namespace = self._capture_namespace()
            namespace = self._saved_namespaces.get(variant_index, self._initial_namespace)
            for name in old_namespace.modules:
                del sys.modules[name]
            sys.modules.update(namespace.modules)
            sys.path[:], sys.meta_path[:], sys.argv = (
                namespace.path,
                namespace.meta_path,
                namespace.argv,
            )
            os.chdir(namespace.cwd)
            for name in _PER_VARIANT_ENVIRONMENT_VARIABLES:
                os.environ.pop(name, None)
            os.environ.update(namespace.environment)
            if namespace.random_states:
                random.setstate(namespace.random_states[0])
            if namespace.random_states and namespace.random_states[1]:
                sys.modules["numpy.random"].set_state(namespace.random_states[1])
        self.active_index = variant_index

    def list_user_modules(self) -> list[Any]:
        return list(self._capture_namespace().modules.values())

    def record_bench_globals(self, bench_globals: Iterable[dict[str, Any]]) -> None:
        """Attribute `bench_globals` to the active variant, even after its bench file returns."""
        self._bench_globals[self.active_index] = list(
            {id(item): item for item in bench_globals}.values()
        )

    def collect_foreign_globals(self) -> set[int]:
        """Return the `id` of each dict of globals that belongs only to an inactive variant."""

        def collect_ids(index: int, modules: Iterable[Any]) -> set[int]:
            module_globals = [vars(module) for module in modules if type(module) is ModuleType]
            return set(map(id, [*module_globals, *self._bench_globals.get(index, ())]))

        return {
            globals_id
            for index, namespace in self._saved_namespaces.items()
            if index != self.active_index
            for globals_id in collect_ids(index, namespace.modules.values())
        } - collect_ids(self.active_index, self.list_user_modules())

    def _capture_namespace(self) -> _Namespace:
        """Return the active variant's interpreter state, and update `_shared_module_names`."""
        saved_namespace = self._saved_namespaces.get(self.active_index)
        # If the number of modules is unchanged, assume that nothing was imported since the last
        # capture.
        if saved_namespace and len(sys.modules) == len(self._shared_module_names) + len(
            saved_namespace.modules
        ):
            module_names = {name for name in saved_namespace.modules if name in sys.modules}
        else:
            unshared_names = sys.modules.keys() - self._shared_module_names
            module_names = {
                name for name in unshared_names if name == "__main__" or is_user_module(name)
            }
            self._shared_module_names = sys.modules.keys() - module_names
        modules = {name: sys.modules[name] for name in module_names}
        environment = {
            name: os.environ[name]
            for name in _PER_VARIANT_ENVIRONMENT_VARIABLES
            if name in os.environ
        }
        numpy_random = sys.modules.get("numpy.random")
        random_states = random.getstate(), numpy_random and numpy_random.get_state(legacy=False)
        import_state = modules, sys.path[:], sys.meta_path[:]
        return _Namespace(*import_state, sys.argv, Path.cwd(), environment, random_states)


@contextmanager
def record_calls(globals_ids: Collection[int], function_names: list[str]) -> Iterator[None]:
    """Append to `function_names` each function that this thread calls in `globals_ids`."""

    def record_call(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and id(frame.f_globals) in globals_ids:
            function_names.append(frame.f_code.co_name)

    previous_profiler = sys.getprofile()
    sys.setprofile(record_call)
    try:
        yield
    finally:
        sys.setprofile(previous_profiler)
