"""Keeps the writes of a script's Python code away from the files outside its private directory."""

import atexit
import builtins
import errno
import os
import shutil
import sys
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

from jaxbench.worker.scripts.frames import is_user_source

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_SESSION_MODULE, _STATEMENT_MODULE = "jaxbench.worker.session", "jaxbench.worker.scripts.cases"


class WriteGuard:
    """Replaces Python's file functions for the rest of the process, to protect what `root` lacks.

    A write to an existing file goes to a private file, a removal is refused, and a new path is
    recorded for `delete_created_paths`.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._redirected_paths: dict[str, str] = {}
        self._created_paths: set[str] = set()
        # Libraries share their downloads and font lists through the cache directory.
        cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        self._exempt_prefixes = f"{root}/", f"{cache_directory.resolve()}/", "/dev/", "/proc/"
        tracked_open: Any = builtins.open
        self._open_file = tracked_open.__wrapped__
        tracked_open.__wrapped__ = self._guard_open
        guards: dict[Callable[..., Any], list[str]] = {
            self._guard_os_open: ["open"],
            self._guard_stat: ["stat"],
            self._guard_update: ["chmod", "utime", "truncate"],
            partial(self._guard_creation, 0): ["mkdir"],
            partial(self._guard_creation, 1): ["symlink", "link"],
            self._guard_rename: ["rename", "replace"],
            self._guard_removal: ["remove", "unlink", "rmdir", "rmtree"],
        }
        for guard, names in guards.items():
            for name in names:
                _replace_function(shutil if name == "rmtree" else os, name, guard)
        atexit.register(self.delete_created_paths)  # after the handlers that the script registers

    def delete_created_paths(self) -> None:
        for path in map(Path, list(self._created_paths)):
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            self._created_paths.discard(str(path))

    def _is_protected(self, real_path: str) -> bool:
        """Return whether the script is the caller, and neither owns nor has created `real_path`."""
        paths = real_path, *map(str, Path(real_path).parents)
        is_own = real_path.startswith(self._exempt_prefixes) or self._created_paths & {*paths}
        return not is_own and _is_called_by_script()

    def _map_file(self, file: Any, is_write: bool = False, keeps_content: bool = True) -> Any:
        """Return the path to use in place of `file`."""
        if isinstance(file, int) or not (self._redirected_paths or is_write):
            return file
        path = os.path.realpath(os.fsdecode(file))
        if is_write and path not in self._redirected_paths and self._is_protected(path):
            if not os.path.lexists(path):
                self._created_paths.add(path)
            elif Path(path).is_file():
                self._copy_file(
                    path if keeps_content else os.devnull,
                    private_path := str(self._root / uuid.uuid4().hex),
                )
                self._redirected_paths[path] = private_path
        return self._redirected_paths.get(path, file)

    def _copy_file(self, source: Any, target: str) -> None:
        with self._open_file(source, "rb") as reader, self._open_file(target, "wb") as writer:
            shutil.copyfileobj(reader, writer)

    def _guard_open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_write = not {*"wax+"}.isdisjoint(mode)
        path = self._map_file(file, is_write, keeps_content="w" not in mode)
        return self._open_file(path, mode, *args, **kwargs)

    def _guard_os_open(
        self, open_path: Any, path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        path = self._map_file(path, bool(flags & _WRITE_FLAGS), not flags & os.O_TRUNC)
        return open_path(path, flags, *args, **kwargs)

    def _guard_stat(self, stat: Any, path: Any, **kwargs: Any) -> Any:
        return stat(self._map_file(path), **kwargs)

    def _guard_update(self, update: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return update(self._map_file(path, is_write=True), *args, **kwargs)

    def _guard_creation(self, path_index: int, create: Any, *args: Any, **kwargs: Any) -> None:
        create(*args, **kwargs)
        path = _resolve_parent(
            args[path_index] if args[path_index:] else kwargs.get("dst") or kwargs["path"]
        )
        if self._is_protected(path):
            self._created_paths.add(path)

    def _guard_rename(self, rename: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        self._require_own_path(src)
        is_protected = self._is_protected(path := _resolve_parent(dst))
        if is_protected and Path(path).is_file() and not Path(path).is_symlink():
            self._copy_file(src, self._map_file(path, is_write=True, keeps_content=False))
            return Path(src).unlink()
        self._require_own_path(dst)
        rename(src, dst, **kwargs)
        if is_protected:
            self._created_paths.add(path)

    def _guard_removal(self, remove: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        self._require_own_path(os.path.realpath(path) if remove.__name__ == "rmtree" else path)
        remove(path, *args, **kwargs)

    def _require_own_path(self, path: Any) -> None:
        if self._is_protected(real_path := _resolve_parent(path)) and os.path.lexists(real_path):
            message = (
                "jaxbench does not let a script delete or move what existed before it ran; remove "
                "it yourself, or use a path relative to the working directory"
            )
            raise PermissionError(errno.EACCES, message, real_path)


def _replace_function(module: Any, name: str, guard: Callable[..., Any]) -> None:
    original = getattr(module, name)

    @wraps(original)
    def call_guard(*args: Any, **kwargs: Any) -> Any:
        # `shutil.rmtree` passes descriptors, after its own argument has been checked.
        if any(kwargs.get(key) is not None for key in ("dir_fd", "src_dir_fd", "dst_dir_fd")):
            return original(*args, **kwargs)
        return guard(original, *args, **kwargs)

    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in functions:
            functions.add(call_guard)
    setattr(module, name, call_guard)


def _is_called_by_script() -> bool:
    """Return False if the worker's own code is serving a request, such as by saving an output."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module_name = frame.f_globals.get("__name__")
        if module_name == _STATEMENT_MODULE or is_user_source(frame.f_code.co_filename):
            return True
        if module_name == _SESSION_MODULE:
            return False
    return True


def _resolve_parent(path: Any) -> str:
    """Return the real path of the directory entry `path`, which may itself be a link."""
    path = Path(os.fsdecode(path)).absolute()
    return str(path.resolve() if path.name == ".." else path.parent.resolve() / path.name)
