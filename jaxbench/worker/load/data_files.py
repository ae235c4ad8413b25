"""Records the data files that the user's code reads, because they are inputs like its source."""

import _io
import builtins
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import source_from_cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

from jaxbench.paths import SYSTEM_DIRECTORIES
from jaxbench.worker.load.redirect import is_harness_file, is_user_file

_CACHE_FILE_SUFFIXES = ("-cache", "-atime", ".lockfile")  # Files of JAX's compilation cache.
# Libraries read these formats in native code, which bypasses `open`. A file with one of these
# suffixes therefore counts as an input if its path is a global or a function constant of a user
# module.
_NATIVE_FORMAT_SUFFIXES = {
    ".h5",
    ".hdf5",
    ".nc",
    ".parquet",
    ".arrow",
    ".feather",
    ".safetensors",
    ".csv",
    ".bin",
}
_NATIVE_FORMAT_SUFFIXES |= {".db", ".sqlite", ".dat", ".pt", ".onnx"}


class DataFileTracker:
    """A record of the files that are opened through `open`."""

    def __init__(self) -> None:
        self._read_paths: set[str] = set()
        self.written_paths: set[str] = set()
        self.source_paths: set[str] = set()  # Python files that were read as source or bytecode.

    def start_tracking(self) -> None:
        """Replace `open` with a wrapper that records each file.

        An audit hook is not used, because it would slow down every `id()` call and thus all JAX
        tracing.
        """
        tracked_open: Any = _TrackedOpen(io.open, self._record_open)
        builtins.open = io.open = _io.open = tracked_open  # importlib and runpy use `_io.open`.

    def collect_new_files(self, module_names: list[str]) -> tuple[set[str], set[str]]:
        """Return the data files read since the last call, and those that `module_names` refer to.

        A module refers to an existing file if the path has a suffix in `_NATIVE_FORMAT_SUFFIXES`
        and is a global or a function constant of the module. A relative path is tried in both the
        working directory and the module's directory. Both sets omit files that this process has
        written.
        """
        referenced_paths: set[str] = set()
        for module_globals in (
            vars(sys.modules[name]) for name in module_names if name in sys.modules
        ):
            directories = [Path.cwd(), Path(module_globals.get("__file__") or "").parent]
            file_names = {
                text
                for text in _iter_strings(module_globals)
                if text[text.rfind(".") :] in _NATIVE_FORMAT_SUFFIXES
            }
            paths = (str(directory / name) for directory in directories for name in file_names)
            referenced_paths.update(map(os.path.abspath, filter(os.path.isfile, paths)))
        read_paths, self._read_paths = self._read_paths - self.written_paths, set()
        return read_paths, referenced_paths - self.written_paths

    def _record_open(self, file: Any, mode: str) -> None:
        path = os.path.abspath(os.fsdecode(file))  # noqa: PTH100 - Path.resolve is much slower.
        if path.startswith(SYSTEM_DIRECTORIES) or path.endswith(_CACHE_FILE_SUFFIXES):
            return
        if "r" not in mode:
            self.written_paths.add(path)
        elif (
            path not in self._read_paths
            and is_user_file(path)
            and _is_called_by_user(sys._getframe(2))
        ):
            path = source_from_cache(path) if path.endswith(".pyc") else path
            (self.source_paths if path.endswith(".py") else self._read_paths).add(path)


class _TrackedOpen:
    """A wrapper of `open` that reports each opened file to `on_open`.

    This is a class because a Python function, unlike the built-in `open`, would become a bound
    method in any class that stores `open` as an attribute.
    """

    def __init__(
        self, original_open: Callable[..., Any], on_open: Callable[[Any, str], None]
    ) -> None:
        self.__wrapped__, self._on_open, self.__name__ = original_open, on_open, "open"

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        stream = self.__wrapped__(file, mode, *args, **kwargs)
        # Recording fails for a file descriptor (TypeError), a deleted working directory (OSError),
        # and bytecode without a source file (ValueError).
        with suppress(TypeError, OSError, ValueError):
            self._on_open(file, mode)
        return stream


def _is_called_by_user(frame: FrameType | None) -> bool:
    """Return whether `frame` runs on behalf of the user's code and not of jaxbench.

    Search from `frame` through its callers, and return False if jaxbench's code comes before any
    user code. Return True if the stack has neither.
    """
    while frame and not is_user_file(file := frame.f_code.co_filename):
        if is_harness_file(file):
            return False
        frame = frame.f_back
    return True


def _iter_strings(module_globals: dict[str, Any]) -> Iterator[str]:
    """Yield the strings and paths in `module_globals` and in the constants of its functions."""

    def iter_constants(code: CodeType) -> Iterator[Any]:
        for constant in code.co_consts:
            yield from iter_constants(constant) if type(constant) is CodeType else [constant]

    for value in list(module_globals.values()):
        is_module_function = type(value) is FunctionType and value.__globals__ is module_globals
        for constant in iter_constants(value.__code__) if is_module_function else [value]:
            if issubclass(type(constant), str | Path):
                yield str(constant)
