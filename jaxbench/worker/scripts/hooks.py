"""Contexts that hook an import and the output of the process that runs a script."""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch


@contextmanager
def call_after_import(name: str, callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` once the module `name` is imported, which a script may configure first."""

    class Finder:
        def find_spec(self, module_name: str, *_: Any) -> Any:
            if module_name != name:
                return None
            with patch.object(
                sys, "meta_path", [item for item in sys.meta_path if item is not self]
            ):
                spec: Any = importlib.util.find_spec(name)
            if spec:
                exec_module = spec.loader.exec_module

                def exec_and_notify(module: ModuleType) -> None:
                    exec_module(module)
                    callback()

                spec.loader.exec_module = exec_and_notify
            return spec

    if name in sys.modules:
        callback()
    sys.meta_path.insert(0, finder := Finder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


@contextmanager
def discard_output() -> Iterator[None]:
    """Discard standard output and standard error, which an earlier run has already shown."""
    saved_descriptors = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with Path(os.devnull).open("wb") as devnull:
        for descriptor in saved_descriptors:
            os.dup2(devnull.fileno(), descriptor)
    try:
        yield
    finally:
        sys.__stdout__.flush()  # type: ignore[union-attr]
        for descriptor, saved_descriptor in saved_descriptors.items():
            os.dup2(saved_descriptor, descriptor)
            os.close(saved_descriptor)
