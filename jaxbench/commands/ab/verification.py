"""Verifies that a `saved:` side reproduces the run that it was restored from.

A saved run stores digests of each case's program and inputs. The restored side must compute the
same digests.
"""

import statistics
from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path

from jaxbench.analysis.cases import group_rows_by_case
from jaxbench.analysis.metrics import BACKWARD_TIME, WALL_TIME
from jaxbench.commands.ab.validation import ValidationPass
from jaxbench.engine.runner import Runner
from jaxbench.engine.selection import Task
from jaxbench.engine.worker_group import WorkerFaultError, WorkerGroup
from jaxbench.formats.read import read_run
from jaxbench.protocol import BACKWARD_DIGEST_KEY, Prepare
from jaxbench.redaction import redact_arguments
from jaxbench.sides.launch import LaunchConfig
from jaxbench.sides.snapshot import RestoreError, load_snapshot
from jaxbench.text import format_list

RECHECK_PROCESS_COUNT = 4  # a digest mismatch is an error only if this many processes reproduce it
# The keys of `CaseMetadata.digests` that together determine the work of a call.
_WORK_DIGEST_KEYS = {"program", "arguments", "captured values", "is_pure"}


class SavedSide:
    """A verifier for one variant that was restored from a saved run."""

    def __init__(self, launch_config: LaunchConfig, runner: Runner) -> None:
        assert launch_config.side.saved and launch_config.overlay
        self._launch_config = launch_config
        self._overlay = launch_config.overlay
        self._runner = runner
        self._snapshot = load_snapshot(launch_config.side.saved)[0]
        cases = group_rows_by_case(read_run(launch_config.side.saved))
        self._timed_cases = {name: case for name, case in cases.items() if not case.fault}
        options = self._snapshot.options
        # The digests are comparable only if the side's environment, device and arguments are those
        # of the saved run. Otherwise the programs may legitimately differ.
        self._is_comparable = launch_config.side.is_as_saved and (
            (options["device"], options["file_argv"])
            == (launch_config.device, redact_arguments(launch_config.argv))
        )
        saved_axes = dict(options["axis"])
        self._has_same_grid = not launch_config.side.axis and saved_axes == launch_config.axes
        # The (case name, digest key) of each digest that changes between preparations of the case.
        self._unstable_digests: set[tuple[str, str]] = set()

    def copy_unverifiable_inputs(self) -> None:
        """Copy all unchanged files into the checkout if a selected case lacks a work digest.

        Without all digests, a missing input file would go undetected. Instead of copying, raise
        RestoreError if the side is comparable and a changed input cannot be restored.
        """
        selected_names = filter(self._runner.job.name_filter.matches, self._timed_cases)
        if all(
            self._snapshot.cases.get(name, {}).keys() >= _WORK_DIGEST_KEYS
            for name in selected_names
        ):
            return
        if self._is_comparable and (changes := self._snapshot.list_unrestorable_changes()):
            raise self.make_error(changes[0])
        self._overlay.copy_missing_files()

    def verify_cases(self, validation: ValidationPass) -> None:
        """Raise RestoreError if the results of `validation` differ from the saved run.

        A missing file may cause the difference. If more files can be copied into the checkout, copy
        them and return instead; the caller then repeats the validation. Do nothing if the side is
        not comparable with the saved run.
        """
        if not self._is_comparable:
            return
        if reason := self._describe_missing_case():
            return self._copy_files_or_raise(reason)
        mismatched_tasks = [
            task for task in validation.results if self._list_stable_differences(task)
        ]
        for attempt_index in range(RECHECK_PROCESS_COUNT):
            # Memoized data may depend on earlier cases that the filter now excludes, so the last
            # attempt prepares those cases too.
            is_last_attempt = attempt_index == RECHECK_PROCESS_COUNT - 1
            is_filtered = sum(not task.is_backward for task in self._runner.tasks) < len(
                self._snapshot.cases
            )
            predecessors = deque(self._snapshot.cases if is_last_attempt and is_filtered else ())
            recompute_digests = partial(self._recompute_digests, validation, predecessors)
            # Forked workers share a hash seed, so they cannot reveal a digest that depends on the
            # seed. Only the first attempt, which resolves most mismatches, therefore uses forks.
            self._runner.run_pass(mismatched_tasks, recompute_digests, may_fork=not attempt_index)
            mismatched_tasks = [
                task for task in mismatched_tasks if self._list_stable_differences(task)
            ]
            if not mismatched_tasks or self._overlay.copy_missing_files():
                return
        keys = " and ".join(self._list_stable_differences(mismatched_tasks[0]))
        raise self.make_error(
            f"{mismatched_tasks[0].case.name} differs from the saved run in its {keys}"
        )

    def is_verified(self, task: Task) -> bool:
        """Return whether the saved digests cover all the work of the case and were reproduced."""
        metadata = task.case.metadata[self._launch_config.variant_index]
        saved_digests = self._snapshot.cases.get(self._get_case_name(task), {})
        return (
            bool(metadata and metadata.digests.items() >= saved_digests.items())
            and saved_digests.keys() >= _WORK_DIGEST_KEYS
            and (BACKWARD_DIGEST_KEY in saved_digests or not self._times_backward_pass(task))
        )

    def get_saved_ns(self, task: Task) -> float | None:
        """Return the median wall time of the row's pass in the saved run.

        Return None if the saved run has no time for the case, or is not comparable.
        """
        case = self._timed_cases.get(self._get_case_name(task)) if self._is_comparable else None
        metric = BACKWARD_TIME if self._times_backward_pass(task) else WALL_TIME
        times_ns = case.compute_values(metric) if case else []
        return statistics.median(times_ns) if times_ns else None

    def make_error(self, reason: str) -> RestoreError:
        """Return a RestoreError for `reason` that lists the changed inputs as possible causes."""
        config, overlay = self._launch_config, self._overlay
        assert config.revision
        reason = reason.replace(str(config.root), config.revision.tree.rstrip("/"))
        result_files = {
            Path(side_config.side.saved).resolve()
            for side_config in self._runner.job.configs_by_file[0]
            if side_config.side.saved
        }
        changed_paths = [
            path for path in dict.fromkeys(overlay.ineligible_paths) if path not in result_files
        ]
        changed_paths.sort(key=lambda path: path.name not in reason)
        causes = [
            change for change in self._snapshot.list_unrestorable_changes() if change != reason
        ]
        causes += [
            f"{path} is newer than that run, and no copy was saved" for path in changed_paths
        ]
        causes += overlay.omissions
        return RestoreError(
            f"cannot restore {config.side.saved}: {reason}. "
            + (f"Possible causes: {format_list(causes, 3, '; ')}. " if causes else "")
            + "Undo the change to the input of that run, or save that run again"
        )

    def _copy_files_or_raise(self, reason: str) -> None:
        if not self._overlay.copy_missing_files():
            raise self.make_error(reason)

    def _times_backward_pass(self, task: Task) -> bool:
        return task.is_backward or self._runner.record.metric == BACKWARD_TIME.name

    def _get_case_name(self, task: Task) -> str:
        return task.case_names.get(self._launch_config.variant_index, task.case.name)

    def _describe_missing_case(self) -> str | None:
        """Describe the first case that the saved run timed, but that is now absent or has a fault.

        Return None if there is no such case. Only cases that match the filter are considered. An
        absent case counts only if the axes are those of the saved run. A fault counts only if its
        kind is "raised" or "skipped", or "wrong" if the saved run checked outputs.
        """
        variant_index, runner = self._launch_config.variant_index, self._runner
        metadata_by_name = {
            self._get_case_name(task): task.case.metadata[variant_index]
            for task in runner.grid_tasks
        }
        fault_kinds = ("raised", "skipped", *(["wrong"] if self._snapshot.options["check"] else []))
        for name in filter(runner.job.name_filter.matches, self._timed_cases):
            if not (metadata := metadata_by_name.get(name)) and self._has_same_grid:
                return f"the restored bench file has no case {name}"
            if metadata and metadata.fault and metadata.fault.kind in fault_kinds:
                return (
                    f"{name} was timed in the saved run, but now reports: {metadata.fault.message}"
                )
        return None

    def _list_stable_differences(self, task: Task) -> list[str]:
        """Return the keys of the deterministic digests that differ from the saved digests."""
        metadata = task.case.metadata[self._launch_config.variant_index]
        name = self._get_case_name(task)
        digests = metadata.digests if metadata else {}
        saved_digests = self._snapshot.cases.get(name, {})
        keys = [key for key, value in saved_digests.items() if digests.get(key, value) != value]
        return [key for key in keys if (name, key) not in self._unstable_digests]

    def _recompute_digests(
        self,
        validation: ValidationPass,
        predecessors: deque[str],
        worker_group: WorkerGroup,
        task: Task,
    ) -> None:
        """Prepare the case twice, and mark each digest that changes as unstable.

        This detects unseeded random values, and random generators that several cases share.
        `predecessors` is a queue of the saved run's case names. The cases that precede `task` in
        the queue are removed and prepared first.
        """
        variant_index, name = self._launch_config.variant_index, self._get_case_name(task)
        while name in predecessors and (earlier_name := predecessors.popleft()) != name:
            with suppress(WorkerFaultError):
                worker_group.send_request(variant_index, Prepare(earlier_name, None))
        expected_digests = task.get_metadata(variant_index).digests
        request = Prepare(
            name, validation.results[task].cache_directories[variant_index], computes_digests=True
        )
        for _ in range(2):
            digests = worker_group.send_request(variant_index, request).metadata.digests
            self._unstable_digests |= {
                (name, key) for key, _ in digests.items() ^ expected_digests.items()
            }


def mark_unverified_cases(sides: list[SavedSide], tasks: list[Task]) -> None:
    """Clear `is_identical` for each of `tasks` that one of `sides` has not verified.

    If both sides are saved runs, also set `saved_ratio` of each such task to the ratio of its saved
    times, or to None if either time is unavailable.
    """
    for task in (task for task in tasks if not all(side.is_verified(task) for side in sides)):
        task.case.is_identical = False
        before_ns, after_ns = [side.get_saved_ns(task) for side in sides] if sides[1:] else (0, 0)
        task.case.saved_ratio = after_ns / before_ns if before_ns and after_ns else None
