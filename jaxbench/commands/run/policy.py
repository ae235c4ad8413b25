"""Implements the policy of `run`: run each repetition in new processes, and time cases serially."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import groupby

from jaxbench.commands.run.aggregator import ResultAggregator
from jaxbench.engine.process import DEFAULT_TIMEOUT_SECONDS
from jaxbench.engine.runner import Runner
from jaxbench.engine.sampler import Sampler
from jaxbench.engine.selection import Task
from jaxbench.engine.timing_lock import TimingLock
from jaxbench.engine.worker_group import WorkerFaultError, WorkerGroup
from jaxbench.protocol import BeginTable, CaseMetadata, NextRow, Open, Prepare, TableRow
from jaxbench.results.record import Trial
from jaxbench.results.rows import DISTURBED_NOTE, NS_PER_UNIT, Row
from jaxbench.stats.samples import estimate_value


@dataclass(frozen=True)
class RowSettings:
    """How to time each row that google_benchmark does not time itself."""

    seconds: float
    iteration_count: int  # an exact count, or 0 to run for `seconds`
    open_request: Open
    time_unit: str


@dataclass
class TablePolicy:
    """A policy that times the remaining repetitions of each case, and adds rows to `aggregator`."""

    runner: Runner
    aggregator: ResultAggregator
    table_request: BeginTable  # a template, whose `names` are set for each worker
    settings: RowSettings
    should_shuffle: bool
    on_rows: Callable[[str, list[Row]], None]  # receives a case's name and its new rows

    def measure_tasks(self) -> None:
        self._total_count = self._remaining_count = sum(
            map(self.aggregator.count_remaining_repetitions, self.aggregator.cases)
        )
        while pending_tasks := [
            task
            for task in self.runner.tasks
            if self.aggregator.count_remaining_repetitions(task.case.name)
        ]:
            for _, file_tasks in groupby(pending_tasks, lambda task: task.launch_configs[0].file):
                self._run_pass((_shuffle_tasks if self.should_shuffle else list)(file_tasks))

    def _run_pass(self, tasks: list[Task]) -> None:
        """Time one repetition of each of `tasks`, which all belong to one bench file."""
        self._timing_lock = TimingLock()
        self._pending_tasks, self._started_group_ids = dict.fromkeys(tasks), set[str]()
        # Only a `Case` separates its setup from its timing, so only a `Case` can share the machine.
        has_loops = any(task.descriptor.is_plain or task.descriptor.is_test for task in tasks)
        self._slot_count = 1 if has_loops else self.runner.choose_slot_count(len(tasks))
        self.runner.run_pass(
            tasks,
            self._run_repetition,
            slot_count=self._slot_count,
            on_spawned=self._timing_lock.register_worker,
        )

    def _run_repetition(self, worker_group: WorkerGroup, task: Task) -> None:
        runner, worker, trial = self.runner, worker_group.workers[0], Trial()
        try:
            self._begin_table(worker_group)
            if task.descriptor.is_plain:
                seconds = self.settings.seconds + self.settings.open_request.extra_seconds
                timeout = runner.get_timeout(
                    task.launch_configs, seconds + task.descriptor.min_seconds
                )
                reply = worker_group.send_request(0, NextRow(), timeout)
            else:
                trial, reply = self._time_case(worker_group, task)
        except WorkerFaultError as error:
            reply = TableRow([], CaseMetadata(error.faults[0]))
            worker_group.is_usable &= (
                not task.descriptor.is_plain and worker_group.group_id in self._started_group_ids
            )
            if runner.defer_task(task, error.faults):
                return
        if reply.metadata.fault and reply.metadata.fault.ends_process:
            worker_group.is_usable = False
        with self._timing_lock.suspend_others(worker):
            del self._pending_tasks[task]
            self._record_row(worker_group, task, trial, reply)
        if not self._pending_tasks:
            worker.shutdown()

    def _begin_table(self, worker_group: WorkerGroup) -> None:
        """Send `BeginTable` once per worker group, and record the machine context."""
        if worker_group.group_id in self._started_group_ids:
            return
        plain_names = [
            task.case.name for task in list(self._pending_tasks) if task.descriptor.is_plain
        ]
        machine_context = worker_group.send_request(
            0, replace(self.table_request, names=plain_names), DEFAULT_TIMEOUT_SECONDS
        ).context
        with self._timing_lock.suspend_others(worker_group.workers[0]):
            self._started_group_ids.add(worker_group.group_id)
            contexts, file = self.runner.record.contexts, worker_group.launch_configs[0].file
            contexts[0] = machine_context | {"executable": str(file)} | contexts[0]

    def _time_case(self, worker_group: WorkerGroup, task: Task) -> tuple[Trial, TableRow]:
        """Prepare and sample a `Case` or a test, and return the trial with its row."""
        job, settings = self.runner.job, self.settings
        request = Prepare(
            task.case.name,
            None,
            job.check,
            waits_for_lock=self._slot_count > 1,
            computes_digests=bool(job.snapshot_writer),
        )
        self._timing_lock.prepare_case(worker_group, 0, request)
        with (
            self._timing_lock.suspend_others(worker_group.workers[0]),
            Sampler(self.runner, worker_group, runs_probes=True) as sampler,
        ):
            sampler.open_loops([0], settings.open_request)
            if settings.iteration_count and sampler.active_indices:
                sampler.take_samples([(0, 0, settings.iteration_count)])
            else:
                sampler.watch_calls()
                sampler.run_trial(settings.seconds)
        return sampler.build_trial([0]), self._build_row(sampler)

    def _build_row(self, sampler: Sampler) -> TableRow:
        samples, closed, unit = (
            sampler.list_samples(0),
            sampler.close_replies[0],
            self.settings.time_unit,
        )
        counters = dict(closed.counters)
        times_ns = {
            metric: estimate_value(sampler.list_values(0, metric))
            if samples
            else counters.pop(metric)
            for metric in ("real_time", "cpu_time")
        }
        row = {metric: time_ns / NS_PER_UNIT[unit] for metric, time_ns in times_ns.items()} | {
            "iterations": sum(sample.iteration_count for sample in samples) or 1,
            "time_unit": unit,
            "label": "host" if closed.runs_on_host else "x64" if closed.metadata.x64 else "",
        }
        rates = {
            name: work * 1e9 / times_ns["real_time"] for name, work in closed.metadata.work.items()
        }
        if samples and sampler.is_disturbed(0) and not self.settings.iteration_count:
            closed.metadata.add_note(DISTURBED_NOTE)
        call_times_ns = (
            [call_ns for sample in samples for call_ns in sample.call_times_ns]
            or (sampler.patterns and sampler.patterns[0].call_times_ns)
            or sampler.open_replies[0].call_times_ns
        )
        units = dict.fromkeys(rates, "/s")
        return TableRow(
            [row],
            closed.metadata,
            counters | rates,
            call_times_ns,
            units,
            ["bytes_per_second"],
        )

    def _record_row(
        self, worker_group: WorkerGroup, task: Task, trial: Trial, reply: TableRow
    ) -> None:
        runner, name = self.runner, task.case.name
        runner.scan_code(worker_group)
        if runner.job.snapshot_writer:
            runner.job.snapshot_writer.add_case(name, reply.metadata.digests)
        previous_remaining_count = self.aggregator.count_remaining_repetitions(name)
        trial.rows = self.aggregator.build_rows(name, reply, worker_group.group_id)
        task.case.trials.append(trial)
        self._remaining_count -= (
            previous_remaining_count - self.aggregator.count_remaining_repetitions(name)
        )
        runner.record.origin.is_finished = not self._remaining_count
        self.on_rows(name, trial.rows)
        runner.save_checkpoint()
        done_count = self._total_count - self._remaining_count
        runner.job.on_progress(
            done_count / self._total_count, f"{done_count}/{self._total_count} {name}"
        )


def _shuffle_tasks(tasks: Iterable[Task]) -> list[Task]:
    """Return `tasks` in random order, but keep each family with a complexity fit contiguous."""
    grouped_tasks = groupby(
        tasks, lambda task: task.case.family if task.descriptor.fits_complexity else task
    )
    groups = [list(group) for _, group in grouped_tasks]
    random.shuffle(groups)
    return [task for group in groups for task in group]
