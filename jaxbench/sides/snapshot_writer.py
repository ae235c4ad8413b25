"""Collects the files and environment variables that a run uses, and saves them in the cache."""

import hashlib
import json
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from jaxbench.paths import LARGE_FILE_BYTES, SYSTEM_DIRECTORIES, is_native_library
from jaxbench.redaction import contains_secret, is_secret_name, is_storable_variable
from jaxbench.results.origin import hash_json
from jaxbench.sides.snapshot import METADATA_FILE_NAME, RunSnapshot, get_file_stamp
from jaxbench.system.directories import create_temporary_directory, get_cache_directory, prune_cache

MAX_SCANNED_BYTES = 1 << 20  # the contents of larger files are not scanned for secrets
# Files with these suffixes are normally read with Python's `open`, which the worker tracks. If the
# source names such a file but never opens it, the file is not an input. It is not stored, because
# it may hold credentials.
_PYTHON_READ_SUFFIXES = (".py", ".json", ".txt", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".md")
_STRING_LITERAL = re.compile(r"""["']([^"'\n]{1,300})["']""")
_FILE_NAME = re.compile(r"(?<!\S)[\w./-]*\w\.\w+(?!\S)")


class SnapshotWriter:
    """Builds a RunSnapshot during a run, and saves it.

    Each file is read as soon as it is added, because the user may edit it during the run.
    """

    def __init__(self, snapshot: RunSnapshot) -> None:
        self._snapshot, self._contents = snapshot, dict[str, bytes]()
        self._seen_paths: set[Path] = set()
        # Files that the run generated, which may change or disappear.
        self._generated_paths: set[str] = set()
        self._env_variable_names: set[str] = set()
        # The total size of the files that are stored only because a string literal names them.
        self._referenced_bytes = 0

    def add_files(
        self, loaded_digests: Mapping[Path, str], edited_paths: Iterable[Path] = ()
    ) -> None:
        """Store the files in `loaded_digests`, which maps each opened path to its digest at load.

        A file is recorded as edited during the run if it is in `edited_paths`, or if its stored
        digest differs from the loaded digest and the run did not generate the file.
        """
        snapshot = self._snapshot
        snapshot.edited += map(str, edited_paths)
        for path, loaded_digest in loaded_digests.items():
            real_path = self._resolve_path(path)
            if real_path not in snapshot.files and Path(real_path).is_file():
                self._store_file(Path(real_path), loaded_digest)
            if (
                snapshot.files.get(real_path) != loaded_digest
                and real_path not in self._generated_paths
            ):
                snapshot.edited.append(real_path)

    def add_installed_files(self, files: Iterable[str]) -> None:
        """Record the size and modification time of each installed module file in `files`."""
        self._snapshot.installed |= {name: get_file_stamp(name) for name in files}

    def add_variable_names(self, names: Iterable[str]) -> None:
        """Record `names` as possible names of environment variables that the code reads."""
        self._env_variable_names.update(names)

    def add_case(self, name: str, digests: Mapping[str, str]) -> None:
        """Record the `digests` of one repetition of the case `name`.

        Only digests that are equal in all repetitions are retained.
        """
        previous_digests = self._snapshot.cases.setdefault(name, dict(digests))
        self._snapshot.cases[name] = dict(sorted(previous_digests.items() & digests.items()))

    def save(self) -> str:
        """Write the snapshot to the cache, prune the cache, and return the snapshot's name.

        Raise OSError if the cache is not writable.
        """
        snapshot = self._snapshot
        # The names include every quoted word in the source. Most of those words are not environment
        # variables, and any of them may be a secret, so store only their digests.
        snapshot.variable_name_digests = sorted(map(hash_json, self._env_variable_names))
        for name, value in snapshot.select_env_variables().items():
            if is_storable_variable(name, value):
                snapshot.variables[name] = value
            else:
                snapshot.variable_digests[name] = snapshot.hash_value(value)
        snapshot.executables = [name for name in self._contents if os.access(name, os.X_OK)]
        name = hash_json(asdict(snapshot))
        (directory := get_cache_directory() / "sources").mkdir(0o700, exist_ok=True)
        with create_temporary_directory(directory) as temporary_directory:
            with zipfile.ZipFile(temporary_directory / name, "w") as archive:
                archive.writestr(METADATA_FILE_NAME, json.dumps(asdict(snapshot)))
                for path, content in self._contents.items():
                    archive.writestr(hash_json(path), content)
            (temporary_directory / name).replace(directory / f"{name}.zip")
        prune_cache()
        return name

    def _resolve_path(self, path: Path) -> str:
        """Return the real path of `path`, and record the symlinks among its components."""
        for prefix in (
            candidate for candidate in (*path.parents, path) if candidate not in self._seen_paths
        ):
            self._seen_paths.add(prefix)
            if prefix.is_symlink():
                link = Path(os.path.realpath(prefix.parent), prefix.name)
                self._snapshot.links[str(link)] = os.path.realpath(link)
        return os.path.realpath(path)

    def _store_file(self, path: Path, loaded_digest: str) -> None:
        """Record the digest of `path`, and store its content unless it is large or secret.

        A file is large if it exceeds LARGE_FILE_BYTES. Such a file is not read, and `loaded_digest`
        is recorded for it. For a Python file that is read, also record the environment variables
        and files that its string literals may name.

        A non-Python file that changed during the run counts as generated if it is a native library,
        is large or is secret. A generated file is neither recorded nor stored, with one exception:
        a native library under the working directory or a bench file's directory, if it is neither
        large nor secret.
        """
        snapshot, path_text, file_stat = self._snapshot, str(path), path.stat()
        content = path.read_bytes() if file_stat.st_size <= LARGE_FILE_BYTES else None
        should_store = content is not None and not self._is_secret_file(path, content)
        is_written_during_run = file_stat.st_ctime >= snapshot.started_at and path.suffix != ".py"
        if is_written_during_run and (is_native_library(path) or not should_store):
            self._generated_paths.add(path_text)
            project_directories = [snapshot.cwd, *map(os.path.dirname, snapshot.benches)]
            if not should_store or not any(map(path.is_relative_to, project_directories)):
                return
        snapshot.files[path_text] = loaded_digest if content is None else _hash_content(content)
        if content is not None and should_store:
            self._contents[path_text] = content
        if content is not None and path.suffix == ".py":
            source = content.decode(errors="replace")
            self.add_variable_names(re.findall(r"""["'](\w+)["']""", source))
            self._store_referenced_files(path, source)

    def _store_referenced_files(self, source_path: Path, source: str) -> None:
        """Store the files that the string literals in `source`, the text of `source_path`, name.

        Native code may read these files, and its reads are not tracked.
        """
        literals = _STRING_LITERAL.findall(source)
        for name in {name for literal in literals for name in _FILE_NAME.findall(literal)}:
            for path in {Path(self._snapshot.cwd, name), source_path.parent / name}:
                with suppress(OSError):
                    self._store_referenced_file(path, is_absolute=name.startswith("/"))

    def _store_referenced_file(self, path: Path, is_absolute: bool) -> None:
        """Add `path`, which a string literal names, to the snapshot if the file predates the run.

        Skip files in SYSTEM_DIRECTORIES and files with a suffix in _PYTHON_READ_SUFFIXES. If the
        literal is an absolute path (`is_absolute`), record only the size and modification time.
        Otherwise store the content, unless it is secret or the total size of the referenced files
        would exceed LARGE_FILE_BYTES.
        """
        snapshot, file_stat = self._snapshot, path.stat()
        is_existing_file = path.is_file() and file_stat.st_ctime < snapshot.started_at
        if (
            not is_existing_file
            or path.suffix in _PYTHON_READ_SUFFIXES
            or str(path).startswith(SYSTEM_DIRECTORIES)
        ):
            return
        if is_absolute:
            snapshot.external_files[str(path)] = get_file_stamp(str(path))
        elif self._referenced_bytes + file_stat.st_size <= LARGE_FILE_BYTES:
            real_path, content = self._resolve_path(path), path.read_bytes()
            if real_path not in snapshot.files and not self._is_secret_file(path, content):
                snapshot.files[real_path], self._contents[real_path] = (
                    _hash_content(content),
                    content,
                )
                self._referenced_bytes += len(content)

    def _is_secret_file(self, path: Path, content: bytes) -> bool:
        """Return whether the permissions, name or `content` of `path` suggest that it is secret.

        The permissions suggest a secret if group or other users can read the first bench file but
        cannot read `path`.
        """
        is_code = path.suffix == ".py"
        if self._is_bench_public and not path.stat().st_mode & 0o044:
            return True
        if not is_code and (path.name.startswith(".env") or path.suffix in (".env", ".pem")):
            return True
        if not is_code and b"\0" not in content and is_secret_name(path.stem.lstrip(".")):
            return True
        return len(content) <= MAX_SCANNED_BYTES and contains_secret(os.fsdecode(content), is_code)

    @cached_property
    def _is_bench_public(self) -> bool:
        """Whether group or other users can read the first bench file."""
        return bool(Path(self._snapshot.benches[0]).stat().st_mode & 0o044)


def _hash_content(content: bytes) -> str:
    """Return the digest that `hash_file` would return for a file that holds `content`."""
    return hashlib.sha256(content).hexdigest()[:8]
