"""Checks output files for write access before a measurement, and replaces them atomically."""

import fcntl
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

from jaxbench.errors import UsageError
from jaxbench.output import write_output
from jaxbench.system.files import get_temporary_path, lock_file, replace_file

_SOURCE_SUFFIXES = {
    ".py",
    ".pyi",
    ".pyx",
    ".ipynb",
    ".toml",
    ".cfg",
    ".yml",
    ".yaml",
    ".sh",
    ".sbatch",
}
_SOURCE_SUFFIXES |= {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".rs"}
_DESCRIPTOR_PATH = re.compile(r"(?:/dev|/proc/(?P<pid>\d+)(?:/task/\d+)?)/fd/(?P<number>\d+)")


class DestinationConflictError(UsageError):
    """An output path names a file that must not be overwritten, so no results may be saved."""


def check_output_paths(outputs: Mapping[str, str | None], inputs: Iterable[str] = ()) -> None:
    """Raise if an output would overwrite an input, another output, source code or binary data.

    `outputs` maps each flag to its path, and `inputs` contains the input paths. Standard output and
    other streams are not checked.
    """
    reserved_paths = {f"the input {name}": Path(name).expanduser() for name in inputs}
    for flag, name in outputs.items():
        path = Path(name or "-").expanduser()
        if name in (None, "-") or _is_stream(path):
            continue
        for description, reserved_path in reserved_paths.items():
            is_same_file = path.exists() and reserved_path.exists() and path.samefile(reserved_path)
            if is_same_file or path.resolve() == reserved_path.resolve():
                raise DestinationConflictError(
                    f"{flag} would overwrite {description}; choose another path"
                )
        if path.exists() and (_is_source(path.resolve()) or _is_binary(path)):
            raise DestinationConflictError(
                f"{flag} would overwrite {name}, which is a source file or a binary file; "
                "choose another path"
            )
        reserved_paths[f"the output of {flag}"] = path


def _is_source(path: Path) -> bool:
    return path.suffix in _SOURCE_SUFFIXES or path.stem in (
        "README",
        "CHANGELOG",
        "LICENSE",
        "Makefile",
    )


def _is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(1024)
    # UTF-16 text also contains NUL bytes, but starts with a byte order mark.
    return b"\0" in header and not header.startswith((b"\xff\xfe", b"\xfe\xff"))


def _match_descriptor_path(path: Path) -> re.Match[str] | None:
    """Follow symlinks from `path`, and return the first match of `_DESCRIPTOR_PATH`, or None.

    For example, /dev/stdout links to the path of a file descriptor.
    """
    visited_paths = set()
    while (path := Path(os.path.realpath(path.parent), path.name)) not in visited_paths:
        if (match := _DESCRIPTOR_PATH.fullmatch(str(path))) or not path.is_symlink():
            return match
        visited_paths.add(path)
        path = path.parent / path.readlink()
    return None


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or a descriptor (even of a regular file)."""
    return bool(_match_descriptor_path(path)) or (path.exists() and not path.is_file())


class Destination:
    """An output file or stream.

    A file is replaced atomically. A stream is appended to, and receives only the final result.
    """

    def __init__(self, path: str | Path) -> None:
        expanded_path = Path(path).expanduser()
        self.is_stream = _is_stream(expanded_path)
        self.path = expanded_path if self.is_stream else Path(os.path.realpath(expanded_path))
        match = _match_descriptor_path(expanded_path)
        is_inherited = match and match["pid"] in (None, str(os.getpid()))
        # Write through an inherited descriptor directly. Reopening its path would create a file
        # offset that is independent of the shell's offset.
        self._descriptor = int(match["number"]) if match and is_inherited else None
        if expanded_path.is_dir():
            raise UsageError(f"cannot write {path}: it is a directory")
        with _translate_errors(path):
            if self._descriptor is not None:
                is_writable = fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            else:
                is_writable = not expanded_path.exists() or os.access(expanded_path, os.W_OK)
            if not is_writable:
                raise UsageError(f"cannot write {path}: permission denied")
            if not self.is_stream:
                (temporary_path := get_temporary_path(self.path)).touch()
                temporary_path.unlink()

    def write(self, text: str) -> None:
        with _translate_errors(self.path):
            if not self.is_stream:
                return replace_file(self.path, text)
            if self._descriptor is None:
                stream = self.path.open("a", encoding="utf-8")
            else:
                stream = os.fdopen(os.dup(self._descriptor), "w", encoding="utf-8")
            with stream:
                write_output(stream, text)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold an exclusive lock on the file, for a read-modify-write. A stream is not locked."""
        with (
            _translate_errors(self.path),
            nullcontext() if self.is_stream else lock_file(self.path),
        ):
            yield


@contextmanager
def _translate_errors(path: str | Path) -> Iterator[None]:
    """Convert an `OSError` to a `UsageError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
