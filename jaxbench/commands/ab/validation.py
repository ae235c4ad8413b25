"""Defines the validation pass, which runs each case before timing, with one process per variant.

The pass compiles on all cores, checks the outputs, and runs the guards against misleading
measurements. It also determines whether the variants can share a process without hiding a
difference between them.
"""

import compileall
import math
import shutil
import uuid
from dataclasses import dataclass

from jaxbench.commands.ab.sharing import find_separation_reason
from jaxbench.commands.ab.trials import (
    MAX_SAMPLING_SECONDS,
    MIN_SAMPLING_SECONDS,
    compute_log_ratio,
    sample_pairs,
)
from jaxbench.engine.runner import Runner, record_failure
from jaxbench.engine.sampler import Sampler
from jaxbench.engine.selection import Task
from jaxbench.engine.worker_group import WorkerFaultError, WorkerGroup
from jaxbench.protocol import (
    CallTraits,
    CompareOutput,
    Opened,
    Prepare,
    Ready,
    SaveOutput,
)
from jaxbench.results.rows import COMPILE_METRICS
from jaxbench.stats.paired import ALPHA_FRACTION
from jaxbench.stats.periodicity import MAX_SECONDS_FACTOR, WATCH_SECONDS
from jaxbench.stats.samples import MIN_TRIAL_SECONDS

# The time for watching the stateful calls of all rows: by default, and as a fraction of --budget.
TOTAL_WATCH_SECONDS, WATCH_BUDGET_FRACTION = 35, 1 / 5


@dataclass(frozen=True)
class ValidationResult:
    """The results of the validation pass for one task. Dictionaries are keyed by variant index."""

    cache_directories: dict[int, str | None]
    open_replies: dict[int, Opened]
    has_busy_threads: bool  # the call of some variant leaves threads busy-waiting
    separate_log_ratios: list[float]  # of wall time, measured in separate processes
    changes_process: bool  # see `Closed.changes_process`
    is_metric_sampled: bool  # each sample has a value of the metric, and not only each process

    @property
    def traits(self) -> list[CallTraits]:
        return [reply.traits for _, reply in sorted(self.open_replies.items()) if reply.traits]

    def matches_programs(self, open_replies: dict[int, Opened]) -> bool:
        """Return whether each open loop runs the same programs as in the validation pass."""
        return all(
            reply.program_signature == self.open_replies[index].program_signature
            for index, reply in open_replies.items()
        )


class ValidationPass:
    """A pass that compiles and checks tasks, and stores their results in `results`."""

    def __init__(self, runner: Runner, has_backward_rows: bool) -> None:
        self._runner, self._has_backward_rows = runner, has_backward_rows
        runner.start_backend()
        self.results: dict[Task, ValidationResult] = {}
        self._cache_ids: dict[tuple[str, ...], str] = {}  # by the values of `Task.case_names`
        self._busy_waiting_families: set[str] = set()
        self._modules_by_variant: dict[int, dict[str, None]] = {}
        # Concurrent compilations on one GPU would disturb each other's autotuning.
        has_cores = runner.is_cpu and runner.backend["threads"]["cores"] > 1
        self.allows_concurrency = has_cores and not runner.record.measures_compilation

    def validate_tasks(self, tasks: list[Task]) -> None:
        """Validate `tasks`, and record each failure in the metadata of its case.

        Then confirm any output mismatch, and prepare later workers to load faster.
        """
        runner, budget = self._runner, self._runner.job.budget
        self._watch_seconds = min(
            MAX_SECONDS_FACTOR * WATCH_SECONDS,
            max(WATCH_SECONDS, TOTAL_WATCH_SECONDS / len(tasks)),
        )
        if (remaining_seconds := budget.get_remaining_seconds()) < math.inf:
            self._watch_seconds = WATCH_BUDGET_FRACTION * remaining_seconds / len(tasks)
        slot_count = runner.choose_slot_count(len(tasks))
        # Processes that cannot be forked are slow to start, so these count as the first round.
        self._is_first_round = slot_count == 1 and (
            runner.has_script or not runner.has_same_interpreter
        )
        runner.run_pass(tasks, self._validate_task, slot_count=slot_count)
        mismatched_tasks = [
            task for task in tasks if task.case.output_status == "differ" and task in self.results
        ]
        runner.run_pass(mismatched_tasks, self._confirm_mismatch)
        self._reduce_load_time()

    def _reduce_load_time(self) -> None:
        """Preload installed modules and byte-compile checkouts, so later workers load faster."""
        runner = self._runner
        # Do not preload if a variant changes settings or applies monkeypatches, because it may have
        # to do so before an installed module is imported.
        can_preload = not any(
            traits.patches for result in self.results.values() for traits in result.traits
        )
        if runner.job.fork_server and self._modules_by_variant and can_preload:
            first_modules, *other_modules = self._modules_by_variant.values()
            runner.job.fork_server.set_preload_modules(
                [
                    name
                    for name in first_modules
                    if all(name in modules for modules in other_modules)
                ]
            )
        for config in runner.job.configs_by_file[0]:
            if config.revision and config.revision.checkout != config.revision.tree:
                for name in (
                    path
                    for path in runner.record.fingerprints[config.variant_index]
                    if path[0] != "/"
                ):
                    compileall.compile_file(config.root / name, quiet=2)

    def _validate_task(self, worker_group: WorkerGroup, task: Task) -> None:
        runner = self._runner
        runner.job.on_progress(0, f"compiling and checking {task.case.name}")
        try:
            self._run_variants(worker_group, task)
        except WorkerFaultError as error:
            if runner.defer_task(task, error.faults):
                return
            for index, reply in error.replies.items():
                if isinstance(reply, Ready):
                    task.get_metadata(index).max_error = reply.max_error
            record_failure(task, error.faults)
            # A case that one variant skips is still checked and timed in the other variants.
            if all(fault.kind == "skipped" for fault in error.faults):
                task.case_names = {
                    index: name
                    for index, name in task.case_names.items()
                    if not task.get_metadata(index).fault
                }
                if task.case_names:
                    self._run_variants(worker_group, task)
        for variant_index, scan in runner.scan_code(worker_group).items():
            self._modules_by_variant.setdefault(variant_index, {}).update(
                dict.fromkeys(scan.module_files)
            )

    def _run_variants(self, worker_group: WorkerGroup, task: Task) -> None:
        """Run each variant of `task`, compare the outputs, and decide on process sharing."""
        runner, case = self._runner, task.case
        # Two pools of busy-waiting threads on the same cores can be 100 times slower.
        is_concurrent = self.allows_concurrency and case.family not in self._busy_waiting_families
        # Each attempt has an empty cache, because it provides the reported compile time. A backward
        # row reuses the cache of its case, because it measures its compile time after its loop.
        cache_key = tuple(task.case_names.values())
        if not task.is_backward or cache_key not in self._cache_ids:
            self._cache_ids[cache_key] = uuid.uuid4().hex
        cache_directories = {
            index: runner.get_cache_directory(f"cache-{self._cache_ids[cache_key]}-{index}")
            for index in task.case_names
        }
        requests = {
            index: task.build_request(
                index,
                cache_directories[index],
                check=runner.job.check,
                is_validation=True,
                computes_digests=bool(task.launch_configs[index].side.saved),
            )
            for index in task.case_names
        }
        ready_replies = worker_group.send_requests(requests, is_concurrent)
        for index, ready_reply in ready_replies.items():  # reported even if the budget expires next
            task.get_metadata(index).set_compile_time(ready_reply.metadata.stage_seconds)
        replies = ready_replies.values()
        has_outputs = len(replies) > 1 and all(reply.has_output for reply in replies)
        should_compare = (
            runner.job.check
            and has_outputs
            and not all(reply.is_fully_checked for reply in replies)
        )
        max_errors = self._compare_outputs(worker_group, task) if should_compare else {}
        # Each variant may pass its own check although the reference differs between the variants.
        reference_digests = {reply.reference_digest for reply in replies if reply.reference_digest}
        if not should_compare and len({reply.inputs_digest for reply in replies}) < len(
            reference_digests
        ):
            case.note = "the sides have equal inputs, but different references"

        # A resumed row may hold an `alpha_fraction` that another jaxbench release saved.
        case.alpha_fraction = ALPHA_FRACTION
        if self._has_backward_rows and all(reply.metadata.backward_program for reply in replies):
            # The row count is fixed before any setup, so the two passes split one row's error rate.
            case.alpha_fraction /= 2
        sampler = self._sample_variants(worker_group, task, is_concurrent)
        busy_flags = list(map(bool, sampler.busy_threads.values()))
        # Compare again if the output changed during the loop in only some variants. If it changed
        # in all variants, as random numbers do, the outputs are not comparable, because the
        # variants have made different numbers of calls.
        if (
            case.output_status == "equal"
            and len({task.get_metadata(index).output_varies for index in cache_directories}) > 1
        ):
            max_errors = self._compare_outputs(worker_group, task)
        for index, max_error in max_errors.items():
            if task.get_metadata(index).max_error is None or case.output_status == "differ":
                task.get_metadata(index).max_error = max_error
        if any(busy_flags):
            self._busy_waiting_families.add(case.family)
        trial = sampler.build_trial(sorted(task.case_names))
        is_paired = len(task.case_names) > 1
        has_pairs = is_paired and "real_time" in trial.samples
        close_replies = sampler.close_replies.values()
        counter_names = {name for reply in close_replies for name in reply.counters}
        self.results[task] = result = ValidationResult(
            cache_directories,
            sampler.open_replies,
            any(busy_flags),
            [compute_log_ratio(trial)] if has_pairs else [],
            any(reply.changes_process for reply in close_replies),
            runner.record.metric not in {*counter_names, *COMPILE_METRICS, "max_error"},
        )
        # A script has measured its whole run and its compilations while it loaded.
        is_recorded = task.is_whole_script or (
            runner.has_script and runner.record.measures_compilation
        )
        is_round = self._is_first_round and (result.is_metric_sampled or is_recorded)
        if is_round and has_pairs and not case.trials:
            for name in COMPILE_METRICS:
                trial.samples[name] = [
                    [task.get_metadata(i).compile_counters[name]] for i in (0, 1)
                ]
            case.trials.append(trial)
        case.hlo_texts = [traits.hlo for traits in result.traits]
        if is_paired and (case.is_shared or not case.separation_reason):
            case.separation_reason = find_separation_reason(
                task, runner.has_same_interpreter, result.traits, busy_flags
            )
            case.is_shared = not case.separation_reason
            identities = {traits.identity for traits in result.traits}
            # Sides with the same label are an A/A test of the machine's noise, so they are timed in
            # full even if their calls are identical.
            may_be_identical = case.is_shared and len(set(runner.record.labels)) > 1
            case.is_identical = may_be_identical and len(identities) == 1 and None not in identities
            case.is_identical = case.is_same_call(runner.record.metric)

    def _sample_variants(
        self, worker_group: WorkerGroup, task: Task, is_concurrent: bool
    ) -> Sampler:
        """Watch the prepared variants, and time them briefly if they may share a process."""
        sampler = Sampler(self._runner, worker_group, is_paired=True)
        try:
            with sampler:
                sampler.open_loops(task.case_names, is_concurrent=is_concurrent)
                worker_group.wait_for_idle_threads()
                sampler.probe_busy_threads()
                # XLA programs use all cores, so concurrent programs would delay each other.
                uses_cores = any(sampler.busy_threads.values()) or any(
                    reply.traits and reply.traits.hlo for reply in sampler.open_replies.values()
                )
                sampler.watch_calls(self._watch_seconds, is_concurrent and not uses_cores)
                task.patterns = sampler.patterns
                # For slow calls, the pair from `probe_busy_threads` suffices.
                is_slow = max(sampler.call_ns.values()) > MAX_SAMPLING_SECONDS * 1e9
                if len(task.case_names) > 1 and not is_slow:
                    if self._is_first_round:
                        sample_pairs(sampler, MIN_SAMPLING_SECONDS[True])
                    elif self._runner.has_same_interpreter:
                        sample_pairs(sampler, 2 * MIN_TRIAL_SECONDS)
        finally:
            for index, reply in sampler.close_replies.items():
                task.case.metadata[index] = reply.metadata
        return sampler

    def _compare_outputs(self, worker_group: WorkerGroup, task: Task) -> dict[int, float | None]:
        """Compare each variant's output with the first variant's, and record the verdict.

        Record the worst verdict if there are several. Return the maximum error of each variant, by
        index, or an empty dictionary if the verdict is that the outputs could not be compared.
        """
        (first_index, *other_indices), directory = (
            sorted(task.case_names),
            self._get_output_directory(task),
        )
        # Conditioning costs further calls, so it is measured only if the plain tolerance fails.
        for measures_deviations in (False, True):
            shutil.rmtree(directory, ignore_errors=True)
            worker_group.send_request(first_index, SaveOutput(directory, measures_deviations))
            replies = worker_group.send_requests(
                dict.fromkeys(other_indices, CompareOutput(directory))
            )
            if all(reply.verdict != "differ" for reply in replies.values()):
                break
        worst_reply = min(
            replies.values(), key=lambda reply: ("differ", "", "equal").index(reply.verdict)
        )
        task.case.output_status, task.case.note = worst_reply.verdict, worst_reply.note
        if worst_reply.verdict != "differ":
            shutil.rmtree(directory)
        max_errors = {index: reply.max_error for index, reply in replies.items()}
        return {first_index: 0.0, **max_errors} if worst_reply.verdict else {}

    def _confirm_mismatch(self, worker_group: WorkerGroup, task: Task) -> None:
        """Rerun the first variant, and discard the mismatch if its output is nondeterministic."""
        first_index, directory = min(task.case_names), self._get_output_directory(task)
        worker_group.send_request(
            first_index,
            Prepare(
                task.case_names[first_index],
                self.results[task].cache_directories[first_index],
                True,
                True,
            ),
        )
        if worker_group.send_request(first_index, CompareOutput(directory)).verdict != "equal":
            task.case.output_status = ""
            task.case.note = "outputs not compared: they change from run to run"
            for index in task.case_names:
                task.get_metadata(index).max_error = None
        shutil.rmtree(directory)

    def _get_output_directory(self, task: Task) -> str:
        return str(self._runner.temporary_directory / f"output-{id(task)}")
