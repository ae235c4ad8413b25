"""Detects the changes that a variant makes to its process outside its own modules.

Such a change, called a patch, would affect any other variant in the process. Two variants may
therefore share a process only if their patches are equal, and neither has stored user code in an
object that both use.
"""

import builtins
import gc
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from jaxbench.worker.load.process_state import (
    list_unshareable_resources,
    read_environment,
    read_jax_config,
)
from jaxbench.worker.load.redirect import is_user_file, is_user_module

# Maps each patch's location to a description of the new value. The description is None if the patch
# always prevents process sharing, as user code or a running thread does.
Patches = dict[str, str | None]
_HARNESS_MODULE_PREFIXES = ("jaxbench.worker", "_pytest")
# The environment is tracked separately, and `inspect.modulesbyfile` is a cache keyed by file name.
_IGNORED_NAMESPACE_LABELS = ("posix.environ", "inspect.modulesbyfile")
_MISSING = object()
_SCALAR_TYPES = (bool, int, float, str, bytes, type(None))


class PatchTracker:
    """Detects monkeypatching by comparing namespaces with earlier snapshots.

    It covers each installed module, and the classes, dicts and objects at the module's top level.
    The owner of a namespace is the module, class, dict or object that it belongs to, and its label
    is the owner's dotted name.
    """

    def __init__(self) -> None:
        self._seen_module_names = {"__main__", "pynvml"}
        # Maps `id(owner)` to the label, the owner, its live namespace and the namespace's snapshot.
        self._snapshots: dict[int, tuple[str, Any, Mapping[Any, Any], dict[Any, Any]]] = {}
        self._import_patches: Patches = {}
        self._initial_environment: dict[str, str] = {}
        self._initial_config: dict[str, Any] = {}
        self.is_tracking = False
        self._case_snapshots: list[tuple[Mapping[Any, Any], dict[Any, Any]]] = []
        self._load_patches: Patches | None = None  # those before the first case
        self._latest_patches: Patches = {}

    def snapshot_new_modules(self) -> None:
        """Snapshot the namespaces of the installed modules imported since the last call."""
        for name in sys.modules.keys() - self._seen_module_names:
            self._seen_module_names.add(name)
            module, is_harness_module = sys.modules[name], name.startswith(_HARNESS_MODULE_PREFIXES)
            if not isinstance(module, ModuleType) or is_user_module(name) or is_harness_module:
                continue
            for label, owner, namespace in _iter_namespaces(name, module, vars(module)):
                is_ignored = owner is sys.modules or label in _IGNORED_NAMESPACE_LABELS
                if id(owner) not in self._snapshots and not is_ignored:
                    self._snapshots[id(owner)] = label, owner, namespace, dict(namespace)

    def start_tracking(self) -> None:
        """Snapshot the current state as the baseline for `find_patches`.

        Also wrap `__import__`, to snapshot each installed module as soon as user code imports it.
        """
        self.is_tracking, self._initial_config = True, read_jax_config()
        self._initial_environment, original_import = read_environment(), builtins.__import__

        def import_and_snapshot(name: str, globals: Any = None, *args: Any, **kwargs: Any) -> Any:
            module_count, module = len(sys.modules), original_import(name, globals, *args, **kwargs)
            if len(sys.modules) != module_count and (
                importer_file := (globals or {}).get("__file__")
            ):
                if is_user_file(importer_file):
                    self.snapshot_new_modules()
                elif is_user_module(getattr(module, "__name__", "")):
                    self._import_patches[f"a module that an installed module imports ({name})"] = (
                        None
                    )
            return module

        builtins.__import__ = import_and_snapshot  # type: ignore[assignment]
        self.snapshot_new_modules()
        # Refresh any snapshots that were taken earlier, in the fork server.
        for _, _, namespace, snapshot in self._snapshots.values():
            if not _is_unchanged(namespace, snapshot):
                snapshot.update(namespace)

    def find_patches(self) -> Patches:
        """Return the changes to process-wide state since `start_tracking`.

        The result covers the snapshotted namespaces, JAX's settings, the environment variables, and
        the resources from `list_unshareable_resources`.
        """
        patches = self._import_patches | dict.fromkeys(list_unshareable_resources())
        config = read_jax_config()
        patches |= {
            key: repr(config[key])
            for key, old_value in self._initial_config.items()
            if config[key] != old_value
        }
        for name, _ in read_environment().items() ^ self._initial_environment.items():
            patches[f"the environment variable {name}"] = repr(os.environ.get(name))
        for label, _, namespace, snapshot in self._snapshots.values():
            if not _is_unchanged(namespace, snapshot):
                patches.update(_diff_namespace(label, dict(namespace), snapshot))
        self._latest_patches = patches
        return patches

    def begin_case(self, user_modules: Iterable[Any], function_globals: dict[str, Any]) -> None:
        """Snapshot the user's global namespaces, for `has_case_changed_state`.

        A bench file without `main()` is no longer among `user_modules`, so its globals are
        `function_globals`, those of the family's function.
        """
        if self._load_patches is None:
            self._load_patches = self.find_patches()
        all_globals = [vars(module) for module in user_modules if isinstance(module, ModuleType)]
        if function_globals.get("__name__") == "__main__":
            all_globals.append(function_globals)
        self._case_snapshots = [
            (namespace, dict(namespace))
            for module_globals in all_globals
            for label, _, namespace in _iter_namespaces("", None, module_globals)
            if not label.endswith("__")
        ]

    def has_case_changed_state(self) -> bool:
        """Return whether the case assigned a global of the user, or any case has added a patch.

        The patches are those of the latest `find_patches`. JAX's settings do not count.
        """
        new_patches = self._latest_patches.items() - (self._load_patches or {}).items()
        return any(key not in self._initial_config for key, _ in new_patches) or any(
            snapshot.get(key, _MISSING) is not value
            for namespace, snapshot in self._case_snapshots
            for key, value in list(namespace.items())
            if type(value) is not ModuleType and not (type(key) is str and key.endswith("__"))
        )


def _is_unchanged(namespace: Mapping[Any, Any], snapshot: dict[Any, Any]) -> bool:
    # The comparison raises if a changed value is an array, which has no single truth value.
    with suppress(Exception):
        return namespace == snapshot
    return False


def _iter_namespaces(
    module_name: str, module: ModuleType | None, module_globals: dict[str, Any]
) -> Iterator[tuple[str, Any, Mapping[Any, Any]]]:
    """Yield the label, owner and namespace of `module` and of its top-level dicts and objects."""
    yield module_name, module, module_globals
    for key, value in list(module_globals.items()):
        value_type = type(value)  # `isinstance` would trigger the loading of a lazy object.
        if value_type is dict:
            yield f"{module_name}.{key}", value, value
        elif value_type.__dictoffset__ and not issubclass(value_type, FunctionType | ModuleType):
            with suppress(AttributeError, TypeError):
                yield f"{module_name}.{key}", value, object.__getattribute__(value, "__dict__")


def _diff_namespace(
    label: str, namespace: dict[Any, Any], snapshot: dict[Any, Any]
) -> Iterator[Any]:
    """Yield a `Patches` item for each value in `namespace` that differs from `snapshot`.

    Deleted keys, modules, docstrings, `tempdir` and pytest's own patches are ignored. So is a
    private value that was None or False, unless it is now user code. A new key counts only if it is
    a string and its value is user code, or if the key is public and its value is a scalar.
    """
    for key, value in namespace.items():
        old_value = snapshot.get(key, _MISSING)
        if old_value is value or type(value) is ModuleType or key in ("__doc__", "tempdir"):
            continue
        if "_pytest" in sys.modules and _is_pytest_patch(label, key, value):
            continue
        is_private = not isinstance(key, str) or key.startswith("_") or "._" in label
        if old_value is _MISSING:
            if isinstance(key, str) and _is_user_code(value):
                yield f"{label}.{key}", None
            elif not is_private and type(value) in _SCALAR_TYPES:
                yield f"{label}.{key}", repr(value)
        elif callable(old_value) or _is_user_code(value):
            is_library_function = isinstance(value, FunctionType) and not _is_user_code(value)
            yield f"{label}.{key}", value.__qualname__ if is_library_function else None
        # A private value that was None or False is assumed to be lazily initialized.
        elif not (is_private and (old_value is None or old_value is False)):
            is_scalar_or_tuple = isinstance(value, (*_SCALAR_TYPES, tuple))
            yield f"{label}.{key}", repr(value) if is_scalar_or_tuple else type(value).__name__


def _is_pytest_patch(label: str, key: Any, value: Any) -> bool:
    """Return whether `key` in the namespace `label` is one of pytest's own patches.

    pytest installs them to capture warnings, and to hook exceptions and the debugger.
    """
    if label == "warnings":
        return key in ("filters", "_showwarnmsg_impl")
    module_name = (
        getattr(getattr(value, "func", value), "__module__", "") if callable(value) else ""
    )
    return label in ("sys", "threading", "pdb") and str(module_name).startswith("_pytest")


def _is_user_code(value: Any, max_depth: int = 3) -> bool:
    """Return whether `value` is user code, or wraps user code within `max_depth` references.

    User code is a function or class that the user defined, or an instance of such a class.
    """
    if isinstance(value, FunctionType):
        if is_user_file(value.__code__.co_filename):
            return True
        referents = gc.get_referents(*value.__closure__ or ())
    else:
        module_name = (value if isinstance(value, type) else type(value)).__module__
        if module_name == "__main__" or is_user_module(module_name):
            return True
        referents = [] if isinstance(value, type) else gc.get_referents(value)
    return max_depth > 0 and any(
        _is_user_code(referent, max_depth - 1) for referent in referents if callable(referent)
    )
