"""Runs the trials of `ab`, each in a worker group of its own round.

A persistent trial stays open in the worker pool, so that it can be extended without a new setup.
Any other trial is prepared, sampled and closed at once, in a group that runs one case at a time.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

from jaxbench.commands.ab.open_trial import OpenTrial
from jaxbench.commands.ab.trials import compute_log_ratio
from jaxbench.commands.ab.validation import ValidationPass
from jaxbench.engine.runner import MIN_TASKS_PER_SLOT, LoadError, Runner
from jaxbench.engine.selection import Task
from jaxbench.engine.worker_group import WorkerFaultError, WorkerGroup
from jaxbench.engine.worker_pool import WorkerPool
from jaxbench.results.record import Trial
from jaxbench.system import clock

# An open plain benchmark has a thread, and the cost of a sample grows with the thread count.
MAX_PERSISTENT_PLAIN_CASES = 32


class RoundRequest(NamedTuple):
    round_count: int
    trial_seconds: float  # the sampling time in each round


class RoundRunner:
    """Starts, extends and closes the trials of validated tasks.

    `on_trial` is called before a task is prepared or sampled.
    """

    def __init__(
        self, runner: Runner, validation: ValidationPass, on_trial: Callable[[Task], None]
    ) -> None:
        self._runner, self._validation, self._on_trial = runner, validation, on_trial
        self._pool = pool = WorkerPool(runner)
        self._memory_fractions = {
            task: pool.compute_memory_fraction(result.open_replies.values())
            for task, result in validation.results.items()
        }
        pool.reserved_fraction = max(self._memory_fractions.values(), default=0)
        self._persistent_tasks = set(filter(self._may_persist, validation.results))
        self.open_trials: dict[Task, list[OpenTrial]] = defaultdict(list)
        self.discard_count = 0  # the number of times that a fault has discarded a task's trials

    def add_rounds(self, requests: Mapping[Task, RoundRequest]) -> None:
        """Add the requested trials to each task, as persistent trials where possible."""
        for is_shared in (True, False):
            tasks = [task for task in requests if task.case.is_shared == is_shared]
            expected_counts = {
                task: len(task.case.trials) + requests[task].round_count for task in tasks
            }
            self.extend_trials(
                {
                    open_trial: requests[open_trial.task].trial_seconds
                    for open_trial in self._open_persistent_trials(tasks, requests, is_shared)
                }
            )
            for _ in range(max((requests[task].round_count for task in tasks), default=0)):
                missing_tasks = [
                    task
                    for task in tasks
                    if len(task.case.trials) < expected_counts[task]
                    and task.case.is_shared == is_shared
                    and task.case.is_pending(self._runner.record.metric)
                ]
                self._run_single_trials(missing_tasks, requests, is_shared)

    def extend_trials(self, seconds_by_trial: Mapping[OpenTrial, float]) -> None:
        """Sample each open trial for its number of seconds, in the given order."""

        def extend_trial(open_trial: OpenTrial, seconds: float) -> None:
            is_new = not open_trial.trial.samples
            try:
                open_trial.add_samples(seconds)
            finally:  # an interruption loses no samples
                if is_new and open_trial.trial.samples:
                    open_trial.task.case.trials.append(open_trial.trial)

        for open_trial, seconds in seconds_by_trial.items():
            if open_trial in self.open_trials[open_trial.task]:
                handler = partial(extend_trial, open_trial, seconds)
                self._run_in_pool(open_trial.worker_group, open_trial.task, handler)

    def close_trials(self, tasks: Collection[Task]) -> None:
        """Close the open trials of `tasks`, and every worker group that then has no open trial."""

        def close_trial(open_trial: OpenTrial) -> None:
            open_trial.close_loops(self._pool.count_other_processes(open_trial.worker_group))
            self.open_trials[open_trial.task].remove(open_trial)

        # The first trial of every task comes first, because it provides the counters.
        while open_trials := [
            self.open_trials[task][0] for task in tasks if self.open_trials[task]
        ]:
            for open_trial in open_trials:
                if open_trial in self.open_trials[open_trial.task]:
                    handler = partial(close_trial, open_trial)
                    self._run_in_pool(open_trial.worker_group, open_trial.task, handler)
        self._pool.close_unused_groups(trial.worker_group for trial in self._list_open_trials())

    def measure_separate_ratios(self, tasks: list[Task], seconds: float) -> None:
        """Add a value to the `separate_log_ratios` of each of `tasks`, and record no trial."""

        def measure_ratio(worker_group: WorkerGroup, task: Task) -> None:
            log_ratio = compute_log_ratio(self._run_trial(worker_group, task, seconds))
            self._validation.results[task].separate_log_ratios.append(log_ratio)

        self._runner.run_pass(tasks, measure_ratio, is_first_pass=False)

    def _may_persist(self, task: Task) -> bool:
        """Return whether the case can stay prepared without affecting a measurement."""
        result = self._validation.results[task]
        depends_on_heap = any(traits.has_page_faults for traits in result.traits)
        is_alone = len(self._validation.results) == 1
        return (
            result.is_metric_sampled
            and not task.is_whole_script
            and not task.descriptor.is_test  # pytest runs one test at a time
            and not task.launch_configs[0].probe_config.memory
            and (is_alone or not (result.changes_process or depends_on_heap))
        )

    def _list_open_trials(self) -> list[OpenTrial]:
        return [trial for trials in list(self.open_trials.values()) for trial in trials]

    def _open_persistent_trials(
        self, tasks: list[Task], requests: Mapping[Task, RoundRequest], is_shared: bool
    ) -> list[OpenTrial]:
        """Open as many of the requested trials as fit in memory, in new groups, and return them."""
        runner, pool, results = self._runner, self._pool, self._validation.results
        # A process runs a script anyway, so it also gives a trial of the whole script.
        script_counts = {task: requests[task].round_count for task in tasks if task.is_whole_script}
        tasks = [task for task in tasks if task in self._persistent_tasks]
        excess_tasks = [task for task in tasks if task.descriptor.is_plain]
        tasks = [task for task in tasks if task not in excess_tasks[MAX_PERSISTENT_PLAIN_CASES:]]
        if not (tasks := [task for task in tasks if pool.has_memory(self._memory_fractions[task])]):
            return []
        queue = [task for task in tasks for _ in range(requests[task].round_count)]
        group_count = max(
            *(requests[task].round_count for task in tasks),
            min(pool.count_slots(), len(queue) // MIN_TASKS_PER_SLOT) if is_shared else 1,
        )
        # A process needs no more memory to start than it needed to validate any one case.
        startup_fraction = min(self._memory_fractions.values())
        while not pool.has_memory(group_count * startup_fraction):
            group_count -= 1
        tasks_by_index = [list(dict.fromkeys(queue[i::group_count])) for i in range(group_count)]
        groups: dict[int, WorkerGroup] = {}
        previous_trials, start_time = set(self._list_open_trials()), clock.read_time()
        previous_seconds = {task: task.spent_seconds for task in tasks}

        def open_trial(worker_group: WorkerGroup, task: Task) -> None:
            new_trial = OpenTrial(runner, worker_group, task, results[task])
            new_trial.open_loops(self._validation.allows_concurrency, is_persistent=True)
            self.open_trials[task].append(new_trial)
            pool.update_memory(worker_group, new_trial.sampler.open_replies.values())

        def open_trials(index: int, has_busy_threads: bool) -> None:
            worker_group = groups[index]
            for task in tasks_by_index[index]:
                if (
                    results[task].has_busy_threads == has_busy_threads
                    and task in self._persistent_tasks
                    and worker_group.is_usable
                    and pool.reserve_memory(worker_group, self._memory_fractions[task])
                ):
                    self._run_in_pool(worker_group, task, partial(open_trial, worker_group, task))

        def start_group(index: int) -> None:
            script_tasks = [task for task, count in script_counts.items() if index < count]
            self._on_trial(tasks_by_index[index][0])
            try:
                groups[index] = runner.start_group(script_tasks + tasks_by_index[index], is_shared)
            except LoadError:  # the single trials report the error, unless concurrency caused it
                self._persistent_tasks.difference_update(tasks_by_index[index])
            else:
                pool.add_group(groups[index])
                for task in filter(lambda task: not task.has_failed, script_tasks):
                    runner.try_task(groups[index], task, self._add_script_trial)
                open_trials(index, has_busy_threads=False)
                if runner.has_script:  # the budget may expire during the next run of the script
                    trials = self._list_open_trials()
                    self.extend_trials({item: 0 for item in trials if not item.trial.samples})

        pool.run_concurrently([partial(start_group, index) for index in range(group_count)])
        # Two pools of busy-waiting threads on the same cores can be 100 times slower.
        for index in groups:
            open_trials(index, has_busy_threads=True)
        # Divide the wall time among the tasks, whose own times overlap and omit the startup.
        own_seconds = {task: task.spent_seconds - previous_seconds[task] for task in tasks}
        factor = (clock.read_time() - start_time) / (math.fsum(own_seconds.values()) or 1)
        for task, seconds in own_seconds.items():
            task.spent_seconds += (factor - 1) * seconds
            task.overhead_seconds = factor * seconds / requests[task].round_count
        new_trials = [trial for trial in self._list_open_trials() if trial not in previous_trials]
        group_order, task_order = (
            {item: index for index, item in enumerate(items)} for items in (groups.values(), tasks)
        )
        return sorted(
            new_trials, key=lambda trial: (group_order[trial.worker_group], task_order[trial.task])
        )

    def _add_script_trial(self, worker_group: WorkerGroup, task: Task) -> None:
        task.case.trials.append(self._run_trial(worker_group, task, 0))

    def _run_in_pool(
        self, worker_group: WorkerGroup, task: Task, action: Callable[[], None]
    ) -> None:
        """Run `action` while `task` is the active case of `worker_group`, and handle any fault."""

        def run_action(worker_group: WorkerGroup, task: Task) -> None:
            try:
                with worker_group.activate_case(task.case.name):
                    action()
            except WorkerFaultError as error:
                self._persistent_tasks.discard(task)
                discarded_trials, self.open_trials[task] = self.open_trials[task], []
                # A crash or a hang is the case's own fault. Any other fault may be due to the
                # other cases or to the thread of a persistent loop, so retry in single trials.
                if any(fault.kind in ("crashed", "timed_out") for fault in error.faults):
                    raise
                if any(fault.kind == "killed" for fault in error.faults):
                    self._persistent_tasks.clear()  # the pool may have exhausted the memory
                    self.open_trials.clear()
                else:
                    discarded_ids = {id(open_trial.trial) for open_trial in discarded_trials}
                    case, self.discard_count = task.case, self.discard_count + 1
                    case.stopped_early = False
                    case.trials = [item for item in case.trials if id(item) not in discarded_ids]

        start_time = clock.read_time()
        self._on_trial(task)
        self._runner.try_task(worker_group, task, run_action)
        task.spent_seconds += clock.read_time() - start_time
        if not worker_group.is_usable:
            for trials in list(self.open_trials.values()):
                for open_trial in [item for item in trials if item.worker_group is worker_group]:
                    trials.remove(open_trial)

    def _run_single_trials(
        self, tasks: list[Task], requests: Mapping[Task, RoundRequest], is_shared: bool
    ) -> None:
        """Add one closed trial to each of `tasks`. If sharing a process fails, disable sharing."""

        def add_trial(worker_group: WorkerGroup, task: Task) -> None:
            self._on_trial(task)
            start_time = clock.read_time() - worker_group.startup_seconds / len(tasks)
            sampled_seconds = task.sampled_seconds
            try:
                task.case.trials.append(
                    self._run_trial(worker_group, task, requests[task].trial_seconds)
                )
            except WorkerFaultError as error:
                # If a fault did not end a shared process, sharing may be its cause.
                if not is_shared or any(fault.ends_process for fault in error.faults):
                    raise
                task.disable_sharing(
                    error.faults[0].message
                    if error.faults[0].cause == "SharedCodeError"
                    else "a side fails or changes its program in a shared process"
                )
            task.spent_seconds += (seconds := clock.read_time() - start_time)
            task.overhead_seconds = seconds - (task.sampled_seconds - sampled_seconds)
            self._runner.save_checkpoint()

        self._pool.close_unused_groups(trial.worker_group for trial in self._list_open_trials())
        try:
            self._runner.run_pass(tasks, add_trial, is_shared=is_shared, is_first_pass=False)
        except LoadError:
            if not is_shared:
                raise
            for task in (task for task in tasks if not task.has_failed):
                task.disable_sharing("loading both sides into one process failed")

    def _run_trial(self, worker_group: WorkerGroup, task: Task, seconds: float) -> Trial:
        open_trial = OpenTrial(self._runner, worker_group, task, self._validation.results[task])
        try:
            open_trial.open_loops(self._validation.allows_concurrency, is_persistent=False)
            open_trial.add_samples(seconds)
        except WorkerFaultError as error:
            open_trial.sampler.close_loops(error)  # raises the faults
        open_trial.close_loops(self._pool.count_other_processes(worker_group))
        return open_trial.trial
