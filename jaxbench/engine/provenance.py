"""Records how the samples were produced: the environment and the loaded code of each variant."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxbench import __version__
from jaxbench.engine.resume import require_resumable
from jaxbench.errors import UsageError
from jaxbench.formats.destination import DestinationConflictError
from jaxbench.paths import is_native_library
from jaxbench.protocol import CodeScanned
from jaxbench.redaction import redact_patterns, redact_variable
from jaxbench.results.origin import (
    PACKAGE_PREFIX,
    describe_code_differences,
    describe_differences,
    get_backend_properties,
    hash_file,
    hash_file_once,
)
from jaxbench.results.record import BENCH_FILE_KEY, Record
from jaxbench.results.rows import FORMAT_VERSION
from jaxbench.sides.definitions import hash_definitions
from jaxbench.sides.git import run_git
from jaxbench.sides.launch import LaunchConfig
from jaxbench.sides.snapshot import RestoreError, get_file_stamp, load_snapshot
from jaxbench.sides.snapshot_writer import SnapshotWriter
from jaxbench.sides.targets import PACKAGE_DIRECTORY, get_project_directory, get_target_directory
from jaxbench.sides.untracked import find_shadowed_file


class Provenance:
    """A recorder of contexts and code digests, which also detects code that changes during a run.

    A context describes the machine, versions and settings of one variant. `output_files` are the
    files that the results will be written to, and must not be inputs of the benchmark.
    """

    def __init__(
        self, record: Record, output_files: Sequence[str], snapshot_writer: SnapshotWriter | None
    ) -> None:
        self._snapshot_writer = snapshot_writer
        self._output_paths = {Path(name).expanduser().resolve() for name in output_files}
        self._record, self._started_at = record, time.time()
        # The modification time of each code file; 0 for a user's Python file that was edited
        # between the start of the run and its first scan.
        self._mtimes: dict[Path, float] = {}
        self._resumed_fingerprints: list[dict[str, str]] = []
        # Large files that user code refers to, named like the keys of `Record.fingerprints`.
        self.unhashed_files: set[str] = set()

    def pin_resumed_code(self) -> None:
        """Require all later scans to match the code digests that are now in the record."""
        record = self._record
        self._resumed_fingerprints = list(
            map(record.get_stable_fingerprints, range(len(record.labels)))
        )

    def record_context(
        self, launch_config: LaunchConfig, launch_configs: Sequence[LaunchConfig], backend: Any
    ) -> None:
        """Store the context of one variant. On a resumed run, require an unchanged backend."""
        context = self._record.contexts[launch_config.variant_index]
        jaxbench_context = _build_context(launch_config, backend)
        if len(launch_configs) > 1:
            environment_variable_names = {
                name for config in launch_configs for name in (*config.side.env, *config.side.unset)
            }
            environment_variables = {
                name: launch_config.interpreter[1].get(name)
                for name in environment_variable_names - set(jaxbench_context["settings"])
            }
            jaxbench_context["env"] = {
                name: value and redact_variable(name, value)
                for name, value in sorted(environment_variables.items())
            }
            jaxbench_context["axis"] = launch_config.side.axis
            jaxbench_context["definitions"] = hash_definitions(launch_config.file)
        if self._resumed_fingerprints and "jaxbench" in context:
            require_resumable(
                describe_differences(
                    get_backend_properties(context),
                    get_backend_properties({"jaxbench": jaxbench_context}),
                )
            )
        context.setdefault("jaxbench", jaxbench_context)

    def record_code(self, launch_config: LaunchConfig, scan: CodeScanned) -> None:
        """Add the files and packages in `scan` to the record and to the snapshot, if any.

        Raise an exception if an input is also an output file, if a side loaded a file that does not
        belong to its revision or saved run, or if the code of a resumed run has changed.
        """
        record, bench_file = self._record, launch_config.file.resolve()
        fingerprints = {
            PACKAGE_PREFIX + name: version for name, version in scan.package_versions.items()
        }
        tree = Path(launch_config.revision.tree) if launch_config.revision else launch_config.root
        digests_by_opened_path = {
            Path(name): digest or _hash_large_file(launch_config, Path(name).resolve())
            for name, digest in (scan.data_digests | scan.source_digests).items()
        }
        if not bench_file.is_dir():
            digests_by_opened_path[launch_config.file] = hash_file(bench_file)
        digests_by_resolved_path = {
            path.resolve(): digest for path, digest in digests_by_opened_path.items()
        }
        code_files = {Path(name).resolve() for name in scan.source_digests} | (
            {bench_file} & digests_by_resolved_path.keys()
        )
        copy_sources = (
            launch_config.overlay.sources
            if launch_config.overlay and not launch_config.side.saved
            else {}
        )

        def locate_file(path: Path) -> tuple[Path | None, str]:
            """Return the checkout or tree containing `path` (or None), and its fingerprint key."""
            path = copy_sources.get(path, path)
            root = next(filter(path.is_relative_to, (launch_config.root, tree)), None)
            is_external = launch_config.revision and not root
            return root, str(path) if is_external else os.path.relpath(
                path, root or launch_config.root
            )

        self.unhashed_files.update(
            locate_file(Path(name).resolve())[1] for name in scan.unhashed_files
        )
        for path, digest in digests_by_resolved_path.items():
            if copy_sources.get(path, path) in self._output_paths:
                raise DestinationConflictError(
                    f"{path} is an input of the benchmark, and would be overwritten; choose "
                    "another output file"
                )
            root, name = locate_file(path)
            fingerprints[BENCH_FILE_KEY if path == bench_file and record.is_paired else name] = (
                digest
            )
            is_from_working_tree = root == tree != launch_config.root
            if launch_config.side.saved:
                self._require_saved_content(launch_config, path, digest)
            elif is_from_working_tree and path in code_files:
                _require_revision_code(
                    launch_config, tree, tree / name, is_copy=path in copy_sources
                )
            if (
                is_from_working_tree
                and name not in record.overlay_files[launch_config.variant_index]
            ):
                record.overlay_files[launch_config.variant_index].append(name)
        for path in code_files:
            mtime = _get_mtime(path)
            if is_native_library(path) and mtime > self._started_at:
                continue  # the benchmark builds this library, possibly in every process
            is_user_file = locate_file(path)[0] or path.is_relative_to(
                get_target_directory(bench_file)
            )
            is_edited = path.suffix == ".py" and self._started_at < mtime <= time.time()
            self._mtimes.setdefault(path, 0 if is_edited and is_user_file else mtime)
        if self._snapshot_writer:
            self._snapshot_writer.add_files(
                digests_by_opened_path, (path for path in code_files if self._mtimes.get(path) == 0)
            )
            self._snapshot_writer.add_variable_names(scan.environment_variable_names)
            module_files = filter(None, scan.module_files.values())
            external_files = (
                name for name in module_files if not name.startswith(f"{PACKAGE_DIRECTORY}/")
            )
            self._snapshot_writer.add_installed_files(
                name for name in external_files if "-packages/" in name
            )
        for written_file in scan.written_files:
            record.fingerprints[launch_config.variant_index].pop(
                locate_file(Path(written_file).resolve())[1], None
            )
        if self._resumed_fingerprints:
            require_resumable(
                describe_code_differences(
                    self._resumed_fingerprints[launch_config.variant_index], fingerprints
                )
            )
        for name, fingerprint in fingerprints.items():
            record.fingerprints[launch_config.variant_index].setdefault(name, fingerprint)

    def require_unedited_code(self) -> None:
        """Raise UsageError if a loaded code file was edited, because new workers would load it.

        A deleted file is not an error.
        """
        # Iterate over a copy, because another worker slot may add entries concurrently.
        for path, mtime in list(self._mtimes.items()):
            if _get_mtime(path) not in (mtime, -1):
                raise UsageError(
                    f"{path} was edited during the run, so the run was stopped; run it again"
                )

    def _require_saved_content(self, launch_config: LaunchConfig, path: Path, digest: str) -> None:
        """Raise RestoreError if a `saved:` side read a changed file outside its checkout."""
        if not launch_config.side.saved or path.is_relative_to(launch_config.root):
            return
        if not path.exists() or (changed_at := path.stat().st_ctime) > self._started_at:
            return  # the side generated this file
        snapshot = load_snapshot(launch_config.side.saved)[0]
        if str(path) in snapshot.files:
            has_changed = snapshot.files[str(path)] != digest
        else:
            has_changed = 0 < snapshot.started_at <= changed_at
        if has_changed:
            raise RestoreError(
                f"cannot restore {launch_config.side.saved}: {path} has changed since that "
                "run, and is opened by an absolute path. Open the file relative to __file__, and "
                "save the runs again"
            )


def _hash_large_file(launch_config: LaunchConfig, path: Path) -> str:
    """Return the digest of `path`. For an unmodified copy, reuse the digest of its source."""
    source = launch_config.overlay.sources.get(path) if launch_config.overlay else None
    is_unmodified = source and get_file_stamp(str(source)) == get_file_stamp(str(path))
    return hash_file_once(source if source and is_unmodified else path)


def _require_revision_code(
    launch_config: LaunchConfig, tree: Path, source: Path, is_copy: bool
) -> None:
    """Raise RestoreError if `source`, from the working tree `tree`, shadows code of the revision.

    `is_copy` is set if the side loaded a copy of `source` that was added to its checkout.
    """
    if shadowed_code := find_shadowed_file(tree, launch_config.root, source, is_copy):
        raise RestoreError(
            f"{launch_config.side.label} loaded the working tree's {source} in place of its own "
            f"{shadowed_code}. Load the file by a path relative to __file__, or add --build if "
            "the file is a build output"
        )


def _get_mtime(path: Path) -> float:
    """Return the modification time of `path`, or -1 if it does not exist."""
    return path.stat().st_mtime if path.exists() else -1


def _build_context(launch_config: LaunchConfig, backend: dict[str, Any]) -> dict[str, Any]:
    """Return the "jaxbench" object of a context, from a worker's description of its `backend`."""
    if backend["device"]["platform"] == "gpu":
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            # Older bindings return bytes.
            backend["versions"]["nvidia_driver"] = os.fsdecode(pynvml.nvmlSystemGetDriverVersion())
    settings = backend["settings"]
    settings |= {
        name: redact_patterns(value) for name, value in settings.items() if type(value) is str
    }
    directory = (
        launch_config.root if launch_config.revision else get_project_directory(launch_config.file)
    )
    git_state = None
    with suppress(UsageError):
        revision = run_git(directory, "rev-parse", "HEAD")
        git_status = run_git(directory, "status", "-s", "-uno")
        # A `git:` checkout is never reported as dirty: only jaxbench and the build modify it.
        git_state = {"revision": revision, "dirty": bool(git_status) and not launch_config.side.git}
    run_fields = {"version": __version__, "targets": list(launch_config.targets), **backend}
    return {
        "format_version": FORMAT_VERSION,
        **run_fields,
        "controls": launch_config.noise_controls,
        "git": git_state,
    }
