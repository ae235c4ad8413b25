"""Decides how far each run of a script must go, and counts the runs."""

import shutil
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from jaxbench.engine.budget import Budget
from jaxbench.engine.process import DEFAULT_TIMEOUT_SECONDS
from jaxbench.engine.selection import Task
from jaxbench.engine.worker_group import WorkerGroup
from jaxbench.protocol import SCRIPT_ROW, CaptureOptions, Loaded
from jaxbench.sides.launch import LaunchConfig, LaunchConfigs
from jaxbench.sides.scripts import read_script
from jaxbench.text import format_count


class ScriptRuns:
    """The runs of those targets in `configs_by_file` that are scripts."""

    def __init__(
        self,
        configs_by_file: Sequence[LaunchConfigs],
        directory: Path,
        timeout: float | None,
        budget: Budget,
    ) -> None:
        files = {config.file for configs in configs_by_file for config in configs}
        self._sources = {file: source for file in files if (source := read_script(file))}
        self._directory, self._budget = directory, budget
        self.timeout = timeout or DEFAULT_TIMEOUT_SECONDS
        self._keys: dict[tuple[Path, int], dict[str, str]] = {}  # by file and variant index
        self._run_count = self._partial_run_count = 0

    def has_script(self, launch_configs: LaunchConfigs) -> bool:
        return any(config.file in self._sources for config in launch_configs)

    def mark_bench_file(self, file: Path) -> None:
        del self._sources[file]

    def build_options(
        self,
        worker_group: WorkerGroup,
        config: LaunchConfig,
        tasks: Sequence[Task] | None,
    ) -> CaptureOptions | None:
        """Return the options for a run that captures `tasks`, or every row if that is None."""
        if not (script := self._sources.get(config.file)):
            return None
        keys, index, timeout = None, config.variant_index, self.timeout
        if tasks is None:  # leave half of --budget for the calls that the scripts have made
            budget_seconds = self._budget.get_remaining_seconds() / len(worker_group.workers)
            timeout = min(timeout, max(budget_seconds / 2, 1e-3))
        else:
            names = (task.case_names[index] for task in tasks if index in task.case_names)
            keys = {name: self._keys[config.file, index][name] for name in names}
        if not index:
            self._run_count += 1
            self._partial_run_count += keys is not None and SCRIPT_ROW not in keys
        directory = self._directory / f"files-{uuid.uuid4().hex}"
        worker_group.cleanup_stack.callback(partial(shutil.rmtree, directory, ignore_errors=True))
        return CaptureOptions(
            str(directory), timeout, keys, keys is not None, script.source, script.cell_lines
        )

    def record_rows(self, config: LaunchConfig, reply: Loaded) -> None:
        self._keys[config.file, config.variant_index] = {
            case.name: case.capture_key for case in reply.cases
        }

    def list_notes(self) -> list[str]:
        """Return a note that says how often each side has run its script, if it has one."""
        if not self._sources:
            return []
        note = f"Each side ran the script {format_count(self._run_count, 'time')}"
        if self._partial_run_count:
            note += f", {self._partial_run_count} of them only up to the calls that were timed"
        return [f"{note}."]
