"""Implements `--resume`: loads the saved record, and checks that it matches the current run."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from jaxbench.errors import UsageError
from jaxbench.formats.journal import Journal
from jaxbench.formats.read import read_record
from jaxbench.results.origin import (
    PACKAGE_PREFIX,
    describe_code_differences,
    describe_differences,
    hash_file,
)
from jaxbench.results.record import CaseRecord, Record, find_mismatches
from jaxbench.text import print_message


class ResumeError(UsageError):
    """The saved run does not match the current run, so nothing more may be measured or saved."""


def load_saved_record(path: Path) -> Record | None:
    """Read the journal of `path`, or else `path`. Return None if both are missing or empty."""
    for source in (Journal(path).path, path):
        if source.exists() and source.stat().st_size:
            try:
                return read_record(str(source))
            except UsageError as error:
                message = f"cannot resume: {error}. Omit --resume to start again."
                raise UsageError(message) from None
    return None


def restore_measurements(
    saved_record: Record, record: Record, source_roots: Mapping[int, tuple[Path, Path]]
) -> None:
    """Move the measurements in `saved_record` into `record`, whose cases are not yet measured.

    If the saved run is unfinished, omit the cases and rows that have a "killed" fault. Raise
    `UsageError` if the records differ in command, shard, conditions, case selection or code.

    `source_roots` maps a variant index to two directories: the variant's root directory, and the
    working tree from which its `overlay_files` are copied.
    """
    if saved_record.command_name != record.command_name or not saved_record.origin.total:
        command = record.command_name if record.has_rounds else "run --benchmark_out"
        raise UsageError(f"cannot resume: the file was not saved by jaxbench {command}")
    shard_flags = ({"--shard": run.origin.shard_name} for run in (saved_record, record))
    require_resumable(describe_differences(*shard_flags) + find_mismatches(saved_record, record))
    for variant_index, (root, working_tree) in source_roots.items():
        saved_fingerprints = saved_record.get_stable_fingerprints(variant_index)
        overlay_files = saved_record.overlay_files[variant_index]
        file_names = (name for name in saved_fingerprints if not name.startswith(PACKAGE_PREFIX))
        current_fingerprints = {
            name: hash_file((working_tree if name in overlay_files else root) / name)
            for name in file_names
        }
        require_resumable(describe_code_differences(saved_fingerprints, current_fingerprints))
    record.contexts = saved_record.contexts
    record.fingerprints = saved_record.fingerprints
    record.overlay_files = saved_record.overlay_files
    record.round_count = saved_record.round_count
    record.elapsed_seconds = saved_record.elapsed_seconds
    record.origin.is_finished = saved_record.origin.is_finished
    status = "is complete" if saved_record.origin.is_finished else "is being resumed"
    print_message(f"the saved run {status}")
    restore_cases(saved_record, record.cases)


def restore_cases(saved_record: Record, cases: Iterable[CaseRecord]) -> None:
    """Move the measurements of each of `cases` from `saved_record` into that case."""
    saved_cases = {case.name: case for case in saved_record.cases}
    for case in cases:
        if not (saved_case := saved_cases.get(case.name)):
            continue
        if not saved_record.origin.is_finished:
            # The signal that interrupted the run may have killed the worker before the parent. The
            # case did not cause that "killed" fault, so measure the case again.
            if "killed" in (
                metadata.fault.kind
                for metadata in saved_case.metadata
                if metadata and metadata.fault
            ):
                continue
            saved_case.trials = [
                trial
                for trial in saved_case.trials
                if not any(row.details and row.details.fault == "killed" for row in trial.rows)
            ]
        vars(case).update(vars(saved_case))


def require_resumable(differences: list[str]) -> None:
    """Raise `ResumeError` if there are any `differences` between the saved and the current run."""
    if differences:
        raise ResumeError(
            f"cannot resume: the saved and the current run differ in {'; '.join(differences)}. "
            "Restore the conditions of the saved run, or omit --resume to start again."
        )
