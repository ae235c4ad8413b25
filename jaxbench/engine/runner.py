"""Defines the runner, which selects the cases and runs them in new worker processes.

Each command has a policy, which decides what to measure next and calls the runner. The runner
handles worker restarts, timeouts, shards, resuming and checkpoints for all policies.
"""

import sys
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from jaxbench.define.pytest_targets import is_pytest_target
from jaxbench.engine.budget import Budget, BudgetExceededError
from jaxbench.engine.process import DEFAULT_TIMEOUT_SECONDS, ForkServer, Worker, spawn_worker
from jaxbench.engine.provenance import Provenance
from jaxbench.engine.resume import ResumeError, restore_cases, restore_measurements
from jaxbench.engine.scripts import ScriptRuns
from jaxbench.engine.selection import Task, select_grid_tasks
from jaxbench.engine.threads import can_randomize_cores
from jaxbench.engine.worker_group import (
    CheckoutChangedError,
    SetupConcurrency,
    SetupConflictError,
    WorkerFaultError,
    WorkerGroup,
)
from jaxbench.errors import UsageError
from jaxbench.formats.destination import DestinationConflictError
from jaxbench.protocol import CaseDescriptor, CodeScanned, Fault, Load, ScanCode, Start
from jaxbench.results.origin import VISIBLE_DEVICE_VARIABLES
from jaxbench.results.record import SIDES, Record
from jaxbench.sides.launch import LaunchConfigs
from jaxbench.sides.snapshot import RestoreError
from jaxbench.sides.snapshot_writer import SnapshotWriter
from jaxbench.sides.targets import NameFilter
from jaxbench.sides.untracked import is_untracked_file_missing
from jaxbench.system import clock
from jaxbench.system.devices import list_jax_plugins
from jaxbench.system.directories import create_temporary_directory
from jaxbench.text import format_list, print_message

PYTEST_TIMEOUT_SECONDS = 900  # a test is set up, compiled and timed in a single request
COMPILED_CALL_TIMEOUT_SECONDS = 10
TIMEOUT_FACTOR = 10  # a request may take this many times its expected duration, plus the timeout
# Worker slots compile concurrently. Each takes time to start, and holds its cases in memory.
MAX_COMPILING_CORES, MIN_TASKS_PER_SLOT = 8, 4
MIN_HANG_SECONDS = 3  # if the budget expires, a shorter wait is not reported as a timeout
_PLATFORM_ENVIRONMENT_VARIABLES = ("JAX_PLATFORMS", "JAX_PLATFORM_NAME", *VISIBLE_DEVICE_VARIABLES)
# Process sharing requires a worker to detect all code and libraries that a side has loaded, which
# is possible only on Linux.
CAN_SHARE_PROCESS = sys.platform == "linux"

TaskHandler = Callable[[WorkerGroup, Task], None]
ProgressCallback = Callable[[float, str], None]


def ignore_progress(fraction: float, status: str) -> None:
    pass


class LoadError(UsageError):
    """A variant's bench file failed to load, or its JAX backend failed to start.

    `reason` is the message of `fault`, preceded by `prefix` unless the fault is a usage error.
    """

    def __init__(self, fault: Fault, launch_configs: LaunchConfigs, prefix: str) -> None:
        self.fault = fault
        self.reason = fault.message if fault.kind == "refused" else prefix + fault.message
        super().__init__(
            f"{SIDES[fault.variant_index]}: {self.reason}"
            if len(launch_configs) > 1
            else self.reason
        )


@dataclass(frozen=True)
class Job:
    """The inputs of a `Runner`."""

    # For each bench file, the launch config of each variant.
    configs_by_file: Sequence[LaunchConfigs]
    name_filter: NameFilter
    check: bool = True  # check and compare the outputs
    timeout: float | None = None  # in seconds, per request
    budget: Budget = field(default_factory=Budget)
    fork_server: ForkServer | None = None
    resumed_record: Record | None = None
    on_progress: ProgressCallback = ignore_progress
    output_files: Sequence[str] = ()  # the files that the results will be written to
    snapshot_writer: SnapshotWriter | None = None  # saves the code that is measured
    # Receives the names of all cases, before `name_filter` is applied.
    on_listed: Callable[[list[str]], None] = lambda names: None


class Runner(ExitStack):
    """The executor of `job`. Closing it kills its workers and deletes its temporary directory.

    `record` is updated incrementally, so that an interruption loses no completed results.
    """

    def __init__(self, job: Job, record: Record) -> None:
        super().__init__()
        self.job, self.record = job, record
        self.temporary_directory = self.enter_context(create_temporary_directory())
        self.grid_tasks: list[Task] = []  # the tasks of all shards
        self.tasks: list[Task] = []  # the tasks of this shard
        self.save_record: Callable[[], None] = lambda: None
        self.backend: dict[str, Any] = {}  # as described by the first variant that starts
        self.is_cpu = False
        first_configs = job.configs_by_file[0]
        self.has_same_interpreter = all(
            config.interpreter == first_configs[0].interpreter for config in first_configs
        )
        self._fork_server = job.fork_server
        self._provenance = Provenance(record, job.output_files, job.snapshot_writer)
        self._loaded_group: WorkerGroup | None = (
            None  # from `load_bench_files`, until a pass uses it
        )
        self._described_files: set[Path] = set()
        self._pytest_targets = set(
            filter(is_pytest_target, (configs[0].file for configs in job.configs_by_file))
        )
        self.scripts = ScriptRuns(
            job.configs_by_file, self.temporary_directory, job.timeout, job.budget
        )
        self._next_checkpoint_time, self.setup_concurrency = 0.0, SetupConcurrency()
        self._on_spawned: Callable[[Worker], None] = lambda worker: None
        self.retried_tasks: set[Task] = set()  # see `claim_retry`
        self._conflicted_tasks: set[Task] = set()  # see `try_task`
        self._deferred_tasks: list[Task] | None = None  # None unless several slots are running

    @property
    def has_script(self) -> bool:
        """Whether a target is a script. Each run of it is timed, so it needs the whole machine."""
        return any(map(self.scripts.has_script, self.job.configs_by_file))

    def load_bench_files(self) -> list[tuple[LaunchConfigs, dict[int, list[CaseDescriptor]]]]:
        """Load each bench file, and return its launch configs and its cases by variant index.

        The workers of the first file are kept for the next pass.
        """
        loaded_files = []
        for configs in reversed(self.job.configs_by_file):  # so that the first file stays loaded
            if self._loaded_group:
                self._loaded_group.close()
            self._loaded_group, replies = self._load_group(
                configs, None, is_shared=False, is_first_pass=True
            )
            for config in configs:
                self.scripts.record_rows(config, replies[config.variant_index])
            loaded_files.append((configs, {index: reply.cases for index, reply in replies.items()}))
        return loaded_files[::-1]

    def select_tasks(self) -> None:
        """Load the bench files, select the tasks, and restore the results of a resumed run."""
        loaded_files = self.load_bench_files()
        self.job.on_listed(
            [
                case.name
                for _, cases_by_variant in loaded_files
                for cases in cases_by_variant.values()
                for case in cases
            ]
        )
        self.grid_tasks = select_grid_tasks(loaded_files, self.job.name_filter, self.record)
        self.tasks = [
            task for task in self.grid_tasks if task.case.name in self.record.origin.positions
        ]
        if resumed_record := self.job.resumed_record:
            source_roots = {
                config.variant_index: (
                    config.root,
                    Path(config.revision.tree) if config.revision else config.root,
                )
                for config in self.job.configs_by_file[0]
            }
            restore_measurements(resumed_record, self.record, source_roots)
            self._provenance.pin_resumed_code()

    def add_backward_tasks(self) -> list[Task]:
        """Add a task after each one whose variants all have a backward pass. Return the new tasks.

        Only a prepared or resumed case is known to have one. A case that has failed or whose
        outputs differ gets no further task.
        """
        tasks, new_tasks, names = [], [], {task.case.name for task in self.tasks}
        for task in self.tasks:
            tasks.append(task)
            is_valid = not (
                task.is_backward or task.has_failed or task.case.output_status == "differ"
            )
            if is_valid and task.case.has_backward_pass:
                backward_task = task.derive_backward_task()
                if backward_task.case.name not in names:
                    tasks.append(backward_task)
                    new_tasks.append(backward_task)
        if self.job.resumed_record:
            restore_cases(self.job.resumed_record, (task.case for task in new_tasks))
        self.tasks, self.record.cases = tasks, [task.case for task in tasks]
        return new_tasks

    def copy_used_files(self) -> None:
        """Copy the working tree's untracked files into the checkouts that need them.

        A `git:` side needs them if its checkout lacks an untracked file that any side has used.
        """
        used_files = {
            name for fingerprints in self.record.fingerprints for name in fingerprints
        } | self._provenance.unhashed_files
        for config in (config for config in self.job.configs_by_file[0] if not config.side.saved):
            if not config.overlay or not config.revision or config.overlay.is_complete:
                continue
            if is_untracked_file_missing(Path(config.revision.tree), config.root, used_files):
                config.overlay.copy_missing_files()

    def count_overlay_updates(self) -> int:
        """Return the number of times that missing files were added to the sides' checkouts."""
        return sum(
            config.overlay.update_count for config in self.job.configs_by_file[0] if config.overlay
        )

    def list_omission_warnings(self) -> list[str]:
        """Return a warning for each side for which some missing files could not be copied."""
        omissions_by_side = {
            config.side.label: config.overlay.omissions
            for config in self.job.configs_by_file[0]
            if config.overlay
        }
        return [
            f"For {side}, {format_list(omissions, 2, '; ')}."
            for side, omissions in omissions_by_side.items()
            if omissions
        ]

    def start_backend(self) -> None:
        """Start JAX in the workers that loaded the first bench file, and set `self.backend`."""
        assert self._loaded_group
        self._start_group(self._loaded_group, include_description=True)

    def choose_slot_count(self, task_count: int, cores_per_slot: int = 2) -> int:
        """Return the number of worker groups that should compile `task_count` tasks concurrently.

        One XLA compilation uses almost two cores. Concurrent compilations on one GPU would disturb
        each other's autotuning, and anywhere they would change the compile time.
        """
        if not self.backend and self._loaded_group:
            self.start_backend()
        if not self.is_cpu or self.record.measures_compilation or self.has_script:
            return 1
        core_count = min(self.backend["threads"]["cores"], MAX_COMPILING_CORES)
        return max(1, min(core_count // cores_per_slot, task_count // MIN_TASKS_PER_SLOT))

    def claim_retry(self, task: Task, faults: Sequence[Fault]) -> bool:
        """Return whether `task`, which failed while other cases ran, gets its one retry alone.

        The other cases may have exhausted the memory, or used the same file.
        """
        kinds = ("killed", "raised")
        if task in self.retried_tasks or all(fault.kind not in kinds for fault in faults):
            return False
        self.retried_tasks.add(task)
        return True

    def defer_task(self, task: Task, faults: Sequence[Fault]) -> bool:
        """Return whether the failed `task` will run again alone, at the end of the current pass."""
        if self._deferred_tasks is None or not self.claim_retry(task, faults):
            return False
        self._deferred_tasks.append(task)
        return True

    def run_pass(
        self,
        tasks: Sequence[Task],
        handle_task: TaskHandler,
        *,
        is_shared: bool = False,
        is_first_pass: bool = True,
        slot_count: int = 1,
        may_fork: bool = True,
        on_spawned: Callable[[Worker], None] = lambda worker: None,
    ) -> None:
        """Call `handle_task` for each task, in a worker group that is replaced if it fails.

        All `tasks` must have the same launch configs. `slot_count` worker groups take tasks from
        one queue concurrently; see also `defer_task`. `is_shared` puts all variants of a group in
        one process. `may_fork` allows the use of the fork server, and `on_spawned` is called with
        each worker.

        `is_first_pass` is False for a pass that repeats validated cases. Such a pass does not track
        monkeypatches or copy missing files after a failure, and it describes the backend only if
        the metric is compile time.
        """
        queue, self._on_spawned = deque(tasks), on_spawned
        for worker in self._loaded_group.workers.values() if self._loaded_group else ():
            on_spawned(worker)

        def drain_queue() -> None:
            while queue:
                with closing(
                    self._acquire_group(
                        tasks[0].launch_configs, [*queue], is_shared, is_first_pass, may_fork
                    )
                ) as worker_group:
                    self._start_group(
                        worker_group,
                        include_description=is_first_pass or self.record.measures_compilation,
                    )
                    last_task = None
                    while worker_group.is_usable and (task := _pop_task(queue)):
                        if last_task and not self._reset_group(worker_group, last_task, task):
                            queue.appendleft(task)
                            break
                        last_task = task
                        if not self.try_task(worker_group, task, handle_task):
                            queue.appendleft(task)

        if slot_count == 1:
            return drain_queue()
        self._deferred_tasks = deferred_tasks = list[Task]()
        with ThreadPoolExecutor(slot_count) as pool:
            try:
                for future in as_completed([pool.submit(drain_queue) for _ in range(slot_count)]):
                    future.result()
            except BaseException:
                self.job.budget.cancel()
                raise
        self._deferred_tasks = None
        self.run_pass(deferred_tasks, handle_task, is_shared=is_shared, on_spawned=on_spawned)

    def start_group(self, tasks: Sequence[Task], is_shared: bool) -> WorkerGroup:
        """Return a new, started worker group for `tasks`, which have been validated."""
        worker_group = self._load_group(
            tasks[0].launch_configs, tasks, is_shared, is_first_pass=False
        )[0]
        self._start_group(worker_group, include_description=False)
        return worker_group

    def try_task(self, worker_group: WorkerGroup, task: Task, handle_task: TaskHandler) -> bool:
        """Call `handle_task`. Return False if it must be repeated in another worker group."""
        try:
            self._run_task(worker_group, task, handle_task)
        except SetupConflictError:
            # Retry with one setup at a time.
            worker_group.is_usable = self.setup_concurrency.is_allowed = False
            self._conflicted_tasks.add(task)
            return False
        except CheckoutChangedError:
            worker_group.is_usable = False
            return False
        # If the serial retry failed too, concurrency was not the cause.
        self.setup_concurrency.is_allowed |= task in self._conflicted_tasks and task.has_failed
        return True

    def run_policy(self, policy: Callable[[], None]) -> BaseException | None:
        """Call `policy`, close the runner, and return the exception that interrupted it, if any.

        The exception is returned so that the caller can report the partial results first.
        ResumeError, DestinationConflictError, RestoreError and unexpected exceptions propagate.
        """
        try:
            policy()
        except (ResumeError, DestinationConflictError, RestoreError):
            raise
        except (KeyboardInterrupt, UsageError, OSError) as error:
            return error
        finally:
            self._record_elapsed_time()
            self.close()
        return None

    def scan_code(self, worker_group: WorkerGroup) -> dict[int, CodeScanned]:
        """Record the code that each variant loaded since the last scan, and return the scans.

        Return an empty dictionary if `worker_group` is unusable or the scan fails.
        """
        with suppress(WorkerFaultError):  # the next request reports the fault
            if worker_group.is_usable:
                request = ScanCode(
                    not self.has_same_interpreter, hashes_referenced_files=not self.record.is_paired
                )
                scans = worker_group.send_requests(
                    dict.fromkeys(worker_group.workers, request), True
                )
                for config in worker_group.launch_configs:
                    self._provenance.record_code(config, scans[config.variant_index])
                return scans
        return {}

    def save_checkpoint(self) -> None:
        """Save the record, unless saving now would make checkpoints exceed 2% of the run time."""
        if (start_time := clock.read_time()) >= self._next_checkpoint_time:
            self._record_elapsed_time()
            try:
                self.save_record()
            except UsageError as error:  # not fatal, because the record is saved again at the end
                print_message(str(error))
            self._next_checkpoint_time = start_time + 50 * (clock.read_time() - start_time)

    def get_timeout(
        self, launch_configs: LaunchConfigs, expected_seconds: float = 0, is_compiled: bool = False
    ) -> float:
        """Return the timeout in seconds of a request that should take `expected_seconds`.

        `is_compiled` means that the request only makes one call of a compiled function.
        """
        is_pytest = launch_configs[0].file in self._pytest_targets
        default_seconds = PYTEST_TIMEOUT_SECONDS if is_pytest else DEFAULT_TIMEOUT_SECONDS
        default_seconds = COMPILED_CALL_TIMEOUT_SECONDS if is_compiled else default_seconds
        return (self.job.timeout or default_seconds) + TIMEOUT_FACTOR * expected_seconds

    def get_cache_directory(self, name: str) -> str | None:
        """Return the path of the compilation cache `name`, or None if no cache is to be used.

        A cache is used only on the CPU, by commands that repeat cases in new processes, and not if
        the metric is compile time. On a GPU, a cache would preserve one random autotuning outcome
        per variant, and every round would then confirm a difference that is due to chance.
        A worker never uses the user's cache.
        """
        uses_cache = self.is_cpu and self.record.has_rounds and not self.record.measures_compilation
        return str(self.temporary_directory / name) if uses_cache and not self.has_script else None

    def _record_elapsed_time(self) -> None:
        if not self.record.origin.is_finished:
            resumed_seconds = (
                self.job.resumed_record.elapsed_seconds if self.job.resumed_record else 0
            )
            self.record.elapsed_seconds = round(
                resumed_seconds + self.job.budget.get_elapsed_seconds(), 1
            )

    def _reset_group(self, worker_group: WorkerGroup, last_task: Task, next_task: Task) -> bool:
        """Undo the effects of `last_task`, and return whether the group may run `next_task`."""
        is_clean = worker_group.reset_workers(
            worker_group.is_first_pass or not self.get_cache_directory("")
        )
        # The complexity fit of `run` needs all cases of its family from one process.
        has_fit = last_task.descriptor.fits_complexity and not self.record.has_rounds
        is_same_fit = has_fit and last_task.case.family == next_task.case.family
        return worker_group.is_usable and (is_clean or is_same_fit)

    def _run_task(self, worker_group: WorkerGroup, task: Task, handle_task: TaskHandler) -> None:
        """Call `handle_task`, and record any worker fault as a failure of `task`.

        If the budget expires after an unusually long wait, also record a timeout before re-raising.
        """
        try:
            handle_task(worker_group, task)
        except WorkerFaultError as error:
            if not self.defer_task(task, error.faults):
                record_failure(task, error.faults)
        except BudgetExceededError as budget_error:
            if (
                budget_error.waited_seconds
                > MIN_HANG_SECONDS + TIMEOUT_FACTOR * task.overhead_seconds
                and not self.job.budget.is_cancelled
            ):
                message = (
                    f"timed out: no reply in the last {budget_error.waited_seconds:.0f} s of "
                    "--budget; increase --budget if the case needs longer"
                )
                record_failure(
                    task, [Fault("timed_out", message, budget_error.variant_index, "timeout")]
                )
            raise

    def _acquire_group(
        self,
        launch_configs: LaunchConfigs,
        tasks: Sequence[Task],
        is_shared: bool,
        is_first_pass: bool,
        may_fork: bool,
    ) -> WorkerGroup:
        """Return the group loaded by `load_bench_files` if it matches, or else a new group."""
        worker_group, self._loaded_group = self._loaded_group, None
        if worker_group and worker_group.launch_configs is launch_configs and not is_shared:
            return worker_group
        if worker_group:
            worker_group.close()
        return self._load_group(launch_configs, tasks, is_shared, is_first_pass, may_fork)[0]

    def _load_group(
        self,
        launch_configs: LaunchConfigs,
        tasks: Sequence[Task] | None,
        is_shared: bool,
        is_first_pass: bool,
        may_fork: bool = True,
    ) -> tuple[WorkerGroup, dict[int, Any]]:
        """Spawn workers and load the bench file. Return the group and its `Loaded` replies.

        A script runs only as far as `tasks` require, or to its end if that is None.
        """
        job, marker_file, is_script = self.job, None, self.scripts.has_script(launch_configs)
        # A script may configure JAX before it imports it, and its time includes that import.
        fork_server = self._fork_server if may_fork and not is_script else None
        if is_shared:
            (marker_file := self.temporary_directory / f"running-{uuid.uuid4().hex}").write_bytes(
                b"\xff" * 4
            )
        worker_group = WorkerGroup(
            launch_configs,
            marker_file,
            self.get_timeout(launch_configs),
            job.budget,
            self.setup_concurrency,
            is_first_pass,
        )
        self.callback(worker_group.close)
        worker_group.spawn_workers(
            partial(fork_server.fork_worker, budget=job.budget) if fork_server else spawn_worker
        )
        for worker in worker_group.workers.values():
            self._on_spawned(worker)
        tracks_patches = is_first_pass and len(launch_configs) > 1 and CAN_SHARE_PROCESS
        timeout = max(job.timeout or 0, DEFAULT_TIMEOUT_SECONDS)
        timeout += self.scripts.timeout if is_script else 0  # a worker stops its script itself
        requests = {
            config.variant_index: Load(
                config.script,
                self.get_cache_directory(f"load-{config.variant_index}"),
                tracks_patches,
                self.scripts.build_options(worker_group, config, tasks),
            )
            for config in launch_configs
        }
        # A bench file may compile as it loads, and concurrent autotuning on one GPU is unreliable.
        is_concurrent = len(launch_configs) > 1 and self._is_known_cpu_backend(launch_configs)
        try:
            return worker_group, worker_group.send_requests(
                requests, is_concurrent and not is_script, timeout
            )
        except CheckoutChangedError:
            worker_group.close()
        except WorkerFaultError as error:
            worker_group.close()
            if any(fault.kind == "unforkable" for fault in error.faults):
                self._fork_server = None
            elif indices := [
                fault.variant_index for fault in error.faults if fault.kind == "bench_file"
            ]:
                self.scripts.mark_bench_file(launch_configs[indices[0]].file)
            else:
                prefix = f"{launch_configs[error.faults[0].variant_index].file} does not load: "
                raise LoadError(error.faults[0], launch_configs, prefix) from None
        return self._load_group(launch_configs, tasks, is_shared, is_first_pass, may_fork)

    def _is_known_cpu_backend(self, launch_configs: LaunchConfigs) -> bool:
        """Return whether the backend is certain to be the CPU, without starting it."""
        return (
            self.is_cpu
            if self.backend
            else launch_configs[0].device == "cpu" or not list_jax_plugins()
        )

    def _start_group(self, worker_group: WorkerGroup, include_description: bool) -> None:
        """Start JAX in the workers of `worker_group`, unless it has already been started.

        If `include_description` is set, also record each variant's context, once per bench file.
        """
        if worker_group.startup_seconds:
            return
        if self.record.has_rounds:
            self._provenance.require_unedited_code()
        first_config = worker_group.launch_configs[0]
        marker_file = str(worker_group.marker_file) if worker_group.marker_file else None
        process_count = len(set(worker_group.workers.values()))
        request = Start(
            first_config.device,
            first_config.probe_config,
            process_count,
            marker_file,
            include_description,
            bool(self.record.tuned_axes),
        )
        variant_indices = [0] if worker_group.is_shared else sorted(worker_group.workers)
        try:
            replies = worker_group.send_requests(
                dict.fromkeys(variant_indices, request), True, DEFAULT_TIMEOUT_SECONDS
            )
        except WorkerFaultError as error:
            raise LoadError(
                error.faults[0], worker_group.launch_configs, "JAX does not start: "
            ) from None
        worker_group.startup_seconds = clock.read_time() - worker_group.created_at
        if include_description and first_config.file not in self._described_files:
            platforms = [replies[index].backend["device"]["platform"] for index in variant_indices]
            _require_same_platform(worker_group.launch_configs, platforms)
            self._described_files.add(first_config.file)
            self.backend = self.backend or replies[0].backend
            self.is_cpu = {self.backend["device"]["platform"], *platforms} == {"cpu"}
            for config in worker_group.launch_configs:
                backend = replies[config.variant_index].backend
                self._provenance.record_context(config, worker_group.launch_configs, backend)
        core_count = self.backend["threads"]["cores"]
        worker_group.randomizes_cores = (
            process_count > 1 and self.is_cpu and can_randomize_cores(core_count)
        )


def _require_same_platform(launch_configs: LaunchConfigs, platforms: Sequence[str]) -> None:
    """Raise UsageError if `platforms` differ, unless a side selects its platform explicitly."""
    environment_variable_names = {
        name for config in launch_configs for name in (*config.side.env, *config.side.unset)
    }
    if len(set(platforms)) > 1 and environment_variable_names.isdisjoint(
        _PLATFORM_ENVIRONMENT_VARIABLES
    ):
        before_description, after_description = (
            f"{config.side.label} on the {platform}"
            for config, platform in zip(launch_configs, platforms, strict=True)
        )
        raise UsageError(
            f"JAX runs {before_description}, but {after_description}. Install the same JAX plugin "
            "for both sides, or add --device cpu. If the difference is intended, add "
            "env:JAX_PLATFORMS=cpu to the side that runs on the CPU."
        )


def record_failure(task: Task, faults: Sequence[Fault]) -> None:
    """Store each of `faults` in the metadata of the variant that it belongs to."""
    for fault in faults:
        metadata = task.get_metadata(fault.variant_index)
        metadata.fault, metadata.check = fault, "wrong" if fault.kind == "wrong" else metadata.check
        if fault.kind == "wrong":
            metadata.max_error = fault.max_error


def _pop_task(queue: deque[Task]) -> Task | None:
    """Remove and return the first task, or None if `queue` is empty. This is thread-safe."""
    with suppress(IndexError):
        return queue.popleft()
    return None
