"""Prepares a validated case in a worker group, samples it any number of times, and closes it."""

from jaxbench.commands.ab.trials import MAX_SAMPLING_SECONDS, sample_pairs
from jaxbench.commands.ab.validation import ValidationResult
from jaxbench.engine.runner import Runner
from jaxbench.engine.sampler import Sampler
from jaxbench.engine.selection import Task
from jaxbench.engine.worker_group import WorkerFaultError, WorkerGroup
from jaxbench.protocol import Fault, Open
from jaxbench.results.record import Trial
from jaxbench.stats.samples import MIN_ROBUST_SAMPLES
from jaxbench.system import clock


class OpenTrial:
    """The loops of `task` in `worker_group`. Their samples accumulate in `trial`."""

    def __init__(
        self, runner: Runner, worker_group: WorkerGroup, task: Task, validation: ValidationResult
    ) -> None:
        self._runner, self._validation = runner, validation
        self.worker_group, self.task = worker_group, task
        self.trial, self.sampled_seconds = Trial(), 0.0
        # The counters of the probes are displayed but not tested, so a few trials suffice.
        runs_probes = len(task.case.trials) < MIN_ROBUST_SAMPLES
        self.sampler = Sampler(runner, worker_group, is_paired=True, runs_probes=runs_probes)

    def open_loops(self, allows_concurrency: bool, is_persistent: bool) -> None:
        """Prepare the variants, and open their loops."""
        task, worker_group, validation = self.task, self.worker_group, self._validation
        is_concurrent = allows_concurrency and not validation.has_busy_threads
        requests = {
            index: task.build_request(
                index, directory, check=self._runner.job.check, is_repeat=True
            )
            for index, directory in validation.cache_directories.items()
        }
        worker_group.send_requests(requests, is_concurrent)
        request = Open(
            is_persistent=is_persistent,
            verifies_isolation=worker_group.is_shared and not task.case.trials,
        )
        self.sampler.open_loops(task.case_names, request, task.patterns, is_concurrent)
        # A persistent plain benchmark runs on another thread, without the main thread's contexts.
        may_change_program = worker_group.is_shared or (is_persistent and task.descriptor.is_plain)
        if may_change_program and not validation.matches_programs(self.sampler.open_replies):
            message = f"the program of {task.case.name} changed after validation"
            raise WorkerFaultError([Fault("misdeclared", message)])
        if validation.has_busy_threads:
            self._wait_for_other_families()
            if worker_group.randomizes_cores:
                self.sampler.probe_busy_threads()

    def add_samples(self, seconds: float) -> None:
        """Sample for about `seconds`, and for at least one pair."""
        self._wait_for_other_families()
        end_time = clock.read_time() + seconds
        while True:
            # The samples of a very long trial grow with it, which bounds the size of the record.
            max_seconds = max(MAX_SAMPLING_SECONDS, self.sampled_seconds / 10)
            start_time = clock.read_time()
            sample_pairs(
                self.sampler, min(end_time - start_time, max_seconds), self._validation.traits
            )
            self._store_samples()
            self.sampled_seconds += (elapsed_seconds := clock.read_time() - start_time)
            self.task.sampled_seconds += elapsed_seconds
            if clock.read_time() + elapsed_seconds / 2 >= end_time:
                return

    def close_loops(self, idle_process_count: int) -> None:
        """Close the loops, and record their notes and counters."""
        task, sampler = self.task, self.sampler
        sampler.close_loops(idle_process_count=idle_process_count)
        is_first = not task.case.trials or task.case.trials[0] is self.trial
        for index, reply in sampler.close_replies.items():
            for note in reply.metadata.notes:
                task.get_metadata(index).add_note(note)
            # Trials reuse the compilation cache of the validation pass, unless they measure it.
            is_measured = self._runner.record.measures_compilation
            metadata = reply.metadata if is_measured else task.get_metadata(index)
            # The compile time of a program that was compiled ahead of time is unknown, not 0.
            is_known = metadata.compile_ns or not task.get_metadata(index).program
            # A script's row has the compile time of the script's own call, which may well be 0.
            if (is_measured or is_first) and (is_known or task.descriptor.capture_key):
                reply.counters.update(metadata.compile_counters)
        sampler.clear_samples()
        self._store_samples()

    def _wait_for_other_families(self) -> None:
        """Wait for the busy-waiting threads of earlier calls, unless the case uses them too."""
        family = self.task.case.family if self._validation.has_busy_threads else ""
        if not family or self.worker_group.busy_waiting_family not in ("", family):
            self.worker_group.wait_for_idle_threads()
        self.worker_group.busy_waiting_family = family

    def _store_samples(self) -> None:
        self.trial.add_samples(self.sampler.build_trial(range(len(self.task.launch_configs))))
