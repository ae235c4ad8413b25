"""Checks and times one batch of tuning candidates in one process.

The timing is a race in the statistical sense: a candidate gets no further samples once it is
significantly worse than the best candidate.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace

from jaxbench.commands.tune.candidates import CandidateGroup
from jaxbench.commands.tune.scores import find_eliminated_candidates
from jaxbench.engine import threads
from jaxbench.engine.runner import TIMEOUT_FACTOR, Runner
from jaxbench.engine.sampler import Sampler
from jaxbench.engine.selection import Task
from jaxbench.engine.timing_lock import TimingLock
from jaxbench.engine.worker_group import WorkerFaultError, WorkerGroup
from jaxbench.protocol import Fault, Prepare, Ready
from jaxbench.results.origin import hash_json
from jaxbench.results.record import Batch, Trial
from jaxbench.stats.samples import MIN_ROBUST_SAMPLES, MIN_TRIAL_SECONDS
from jaxbench.system import clock

# A batch with at least two open loops accepts no more candidates once the inputs reach this size.
MAX_INPUT_BYTES = 512 << 20
RACING_SECONDS = 0.04  # per candidate that is not eliminated, in a batch after screening

# Takes the worker group, variant index, name and reply of a candidate that has made its first
# call, and returns whether to time the candidate.
ValidateCandidate = Callable[[WorkerGroup, int, str, Ready], bool]


class CandidateBatch:
    """A batch in progress. Each candidate is one variant, and all share one worker process."""

    def __init__(
        self,
        runner: Runner,
        worker_group: WorkerGroup,
        timing_lock: TimingLock,
        group: CandidateGroup,
        tasks: Mapping[str, Task],
    ):
        self._runner, self._worker_group, self._timing_lock = runner, worker_group, timing_lock
        self._group, self._tasks, self._worker = group, tasks, worker_group.workers[0]
        # With two samples, no candidate is eliminated because one call was delayed.
        self._sampler = Sampler(runner, worker_group, min_sample_count=2, runs_probes=True)
        self._start_time, self._input_bytes = clock.read_time(), 0
        self.names: dict[int, str] = {}  # by variant index
        self.faults: dict[str, Fault] = {}

    @property
    def is_usable(self) -> bool:
        return self._worker_group.is_usable

    @property
    def has_capacity(self) -> bool:
        """Whether another candidate can be added."""
        is_within_limit = self._input_bytes < MAX_INPUT_BYTES or len(self._sampler.call_ns) < 2
        return self.is_usable and is_within_limit

    def run_batch(self, add_candidates: Callable[[], None], batch: Batch) -> dict[str, Trial]:
        """Call `add_candidates`, race the candidates, and return their trials in `batch`, by name.

        Return no trials if the process has ended. `self.faults` then holds the cause.
        """
        try:
            with ExitStack() as lock_stack, self._sampler:
                add_candidates()
                # The lock is held until the loops have closed.
                lock_stack.enter_context(self._timing_lock.suspend_others(self._worker))
                self._run_race(MIN_TRIAL_SECONDS if batch.is_screening else RACING_SECONDS)
        except WorkerFaultError as error:
            self._record_faults(error)
        self._worker_group.remove_added_variants()
        batch.elapsed_seconds = round(clock.read_time() - self._start_time, 2)
        return self._build_trials(batch) if self.is_usable else {}

    def add_candidate(self, name: str, validate_candidate: ValidateCandidate | None = None) -> None:
        """Prepare the candidate `name`, and open its loop so that it takes part in the race.

        The loop is not opened if the candidate fails, or if `validate_candidate` returns False.
        `validate_candidate` is None for a candidate that was validated in an earlier batch.
        """
        runner, worker_group = self._runner, self._worker_group
        index = worker_group.add_variant() if self.names else 0
        self.names[index] = name
        request = Prepare(
            name,
            runner.get_cache_directory(f"cache-{hash_json(self._group.name)}"),
            runner.job.check,
            is_validation=bool(validate_candidate),
            is_repeat=not validate_candidate,
            waits_for_lock=True,
            is_candidate=True,
            reference_directory=str(runner.temporary_directory),
        )
        # A candidate may be many times slower than the fastest one without hanging.
        expected_seconds = TIMEOUT_FACTOR * min(self._sampler.call_ns.values(), default=0) / 1e9
        call_timeout = expected_seconds and runner.get_timeout(
            worker_group.launch_configs, expected_seconds, is_compiled=True
        )
        try:
            ready_reply = self._timing_lock.prepare_case(worker_group, index, request, call_timeout)
            self._input_bytes += ready_reply.input_bytes
            if not validate_candidate or validate_candidate(worker_group, index, name, ready_reply):
                with self._timing_lock.suspend_others(self._worker):
                    self._open_loop(index, self._tasks[name])
        except WorkerFaultError as error:
            self._record_faults(error)

    def _open_loop(self, index: int, task: Task) -> None:
        sampler = self._sampler
        if any(sampler.busy_threads.values()):
            self._worker_group.wait_for_idle_threads()
        sampler.open_loops([index], patterns={index: task.patterns[0]} if task.patterns else {})
        sampler.busy_threads[index] = threads.find_busy_threads(self._worker)
        sampler.watch_calls()
        task.patterns = {0: sampler.patterns[index]} if index in sampler.patterns else {}

    def _run_race(self, seconds: float) -> None:
        while self.is_usable:
            try:
                return self._sampler.run_trial(
                    seconds, self._eliminate_candidates, sample_count=MIN_ROBUST_SAMPLES
                )
            except WorkerFaultError as error:
                self._record_faults(error)

    def _eliminate_candidates(self) -> bool:
        """Deactivate the candidates that are significantly worse, and return whether to stop."""
        sampler, group = self._sampler, self._group
        indices = {self.names[index]: index for index in sampler.active_indices}
        costs = group.compute_costs(
            {name: sampler.build_trial([indices[name]]) for name in indices}
        )
        if not all(costs.values()):
            return True  # the metric is a counter that is read when the loops close
        for name in find_eliminated_candidates(costs, group.record.tolerance):
            sampler.active_indices.remove(indices[name])
        sample_count = min(len(sampler.list_samples(index)) for index in sampler.active_indices)
        return len(sampler.active_indices) == 1 and sample_count >= MIN_ROBUST_SAMPLES

    def _record_faults(self, error: WorkerFaultError) -> None:
        for fault in error.faults:
            self.faults.setdefault(self.names[fault.variant_index], replace(fault, variant_index=0))
            self._sampler.active_indices.discard(fault.variant_index)

    def _build_trials(self, batch: Batch) -> dict[str, Trial]:
        """Update each raced candidate's metadata, and return the trials that have the metric.

        Record a "refused" fault for each other raced candidate.
        """
        sampler, trials = self._sampler, {}
        for index, reply in sampler.close_replies.items():
            if (name := self.names[index]) in self.faults:
                continue
            metadata = self._tasks[name].get_metadata(0)
            metadata.work = reply.metadata.work
            for note in reply.metadata.notes:
                metadata.add_note(note)
            if metadata.max_error is not None:
                reply.counters["max_error"] = metadata.max_error
            trial = replace(sampler.build_trial([index]), batch=batch)
            if self._group.get_values(name, trial):
                trials[name] = trial
                batch.disturbed_names += [name] * sampler.is_disturbed(index)
            else:
                message = f"the candidate has no value for --metric {self._group.record.metric}"
                self.faults[name] = Fault("refused", message)
        return trials
