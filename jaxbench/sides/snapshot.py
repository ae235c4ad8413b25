"""Defines the cached snapshot of a run, from which a `saved:` side is restored and verified."""

import json
import os
import sys
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from jaxbench.errors import UsageError
from jaxbench.formats.read import read_run
from jaxbench.redaction import is_performance_setting
from jaxbench.results.origin import hash_file_once, hash_json
from jaxbench.system.directories import get_cache_directory

METADATA_FILE_NAME = "about.json"


@dataclass
class RunSnapshot:
    """The files, environment and case digests of a run. All paths are absolute.

    A file's stamp is its size and modification time, as `get_file_stamp` returns them.
    """

    benches: list[str]  # the paths of the bench files
    options: dict[str, Any]  # the options that select the cases and control their measurement
    cwd: str = field(default_factory=os.getcwd)
    python: str = sys.executable
    # The Unix time at which the run started. A file with an earlier ctime is unchanged since then.
    started_at: float = 0
    files: dict[str, str] = field(default_factory=dict)  # the digest of each user file
    executables: list[str] = field(default_factory=list)  # the stored files that are executable
    # The target of each symlink through which a path in `files` was opened.
    links: dict[str, str] = field(default_factory=dict)
    installed: dict[str, str] = field(default_factory=dict)  # the stamp of each installed module
    # The stamp of each data file that the code names by an absolute path.
    external_files: dict[str, str] = field(default_factory=dict)
    # Digests of the environment variable names that the code reads or quotes.
    variable_name_digests: list[str] = field(default_factory=list)
    # The environment variables whose values are safe to store.
    variables: dict[str, str] = field(default_factory=dict)
    # Salted digests of the values of the environment variables that may be secret.
    variable_digests: dict[str, str] = field(default_factory=dict)
    # The `CaseMetadata.digests` of each case.
    cases: dict[str, dict[str, str]] = field(default_factory=dict)
    edited: list[str] = field(default_factory=list)  # files that were edited during the run

    def select_env_variables(self) -> dict[str, str]:
        """Return the current environment variables that may affect the run.

        These are the performance settings, such as XLA_FLAGS, and the variables whose names the
        code reads or quotes.
        """
        name_digests = set(self.variable_name_digests)
        return {
            name: value
            for name, value in os.environ.items()
            if is_performance_setting(name) or hash_json(name) in name_digests
        }

    def hash_value(self, value: str | None) -> str:
        """Return the salted digest of an environment variable's `value`, for `variable_digests`."""
        return hash_json([self.started_at, value])

    def list_unrestorable_changes(self) -> list[str]:
        """Describe the inputs that have changed since the run, and that no copy can restore."""
        variable_changes = [
            f"the variable {name} has changed, and its old value was not stored because it may be "
            "a secret"
            for name, value_digest in self.variable_digests.items()
            if self.hash_value(os.environ.get(name)) != value_digest
        ]
        return variable_changes + [
            f"{name} has changed, and the code names it by an absolute path"
            for name, stamp in self.external_files.items()
            if get_file_stamp(name) != stamp
        ]


class RestoreError(UsageError):
    """A side cannot run with its own code and data, so no result may be reported or saved."""


@cache
def load_snapshot(results_file: str) -> tuple[RunSnapshot, dict[str, bytes]]:
    """Return the snapshot of the run in `results_file`, and its stored file contents by path.

    Raise RestoreError if the run's code cannot be restored.
    """

    def make_error(reason: str) -> RestoreError:
        return RestoreError(f"cannot restore the code of {results_file}: {reason}")

    context = read_run(results_file).context.get("jaxbench", {})
    if cause := context.get("snapshot_error"):
        raise make_error(
            f"the cache could not store it when that run was saved ({cause}); save the run again"
        )
    if not isinstance(snapshot_name := context.get("snapshot"), str) or not snapshot_name.isalnum():
        raise make_error(
            "only the JSON of jaxbench run, from version 0.3 on, identifies the measured code, "
            "and only if the run was not killed or merged; save a new run, or use jaxbench ab "
            "with a git: side"
        )
    archive_file = get_cache_directory() / "sources" / f"{snapshot_name}.zip"
    try:
        with zipfile.ZipFile(archive_file) as archive:
            snapshot = RunSnapshot(**json.loads(archive.read(METADATA_FILE_NAME)))
            member_names = set(archive.namelist())
            contents = {
                path: archive.read(hash_json(path))
                for path in snapshot.files
                if hash_json(path) in member_names
            }
        os.utime(archive_file)
    except (OSError, zipfile.BadZipFile):
        raise make_error(
            f"its snapshot is not in {archive_file.parent}. A snapshot is stored only on the "
            "machine that measured the run, until the cache evicts it; use jaxbench ab with a "
            "git: side"
        ) from None
    for path in snapshot.edited:
        raise make_error(f"{path} was edited during that run; save the run again")
    for path in sorted(snapshot.files.keys() - contents.keys()):
        if hash_file_once(Path(path)) != snapshot.files[path]:
            raise make_error(
                f"{path} has changed, and was too large to store or may contain secrets; restore "
                "that file, or save the run again"
            )
    return snapshot, contents


def require_same_packages(snapshot: RunSnapshot, results_file: str) -> None:
    """Raise UsageError if an installed module that the run imported has changed since."""
    changed_files = [
        name for name, stamp in snapshot.installed.items() if get_file_stamp(name) != stamp
    ]
    if packages := {name.rpartition("-packages/")[2].partition("/")[0] for name in changed_files}:
        raise UsageError(
            f"cannot restore the packages of {results_file}: {', '.join(sorted(packages))} "
            f"changed after that run. Run jaxbench ab with saved:{results_file}, and add a pip: "
            "or python: spec with the original versions to that side"
        )


def get_file_stamp(path: str) -> str:
    """Return the size and modification time of the file at `path` as text, or "missing"."""
    with suppress(OSError):
        file_stat = Path(path).stat()
        return f"{file_stat.st_size} {file_stat.st_mtime_ns}"
    return "missing"
