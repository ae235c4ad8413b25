"""Implements the policy of `ab`: sample in steps, until no row can gain a verdict.

A row has one trial (a sequence of interleaved samples) in each of its rounds, and each round has
its own processes. A step adds rounds to some rows, and extends the trials of others. A row is
pending until it fails, its confidence interval is precise enough, its calls are confirmed to be
identical, or it would take too long.
"""

import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from jaxbench.commands.ab.open_trial import OpenTrial
from jaxbench.commands.ab.planning import MEAN_ROW_SECONDS, RowState
from jaxbench.commands.ab.rounds import RoundRequest, RoundRunner
from jaxbench.commands.ab.sharing import are_ratios_inconsistent
from jaxbench.commands.ab.trials import MIN_SAMPLING_SECONDS, compute_log_ratio
from jaxbench.commands.ab.validation import ValidationPass
from jaxbench.commands.ab.verification import SavedSide, mark_unverified_cases
from jaxbench.engine.budget import BudgetExceededError
from jaxbench.engine.runner import LoadError, Runner
from jaxbench.engine.selection import Task
from jaxbench.stats.paired import (
    ALPHA_FRACTION,
    compute_median_log_ratio,
    estimate_row_components,
    preload_scipy,
)
from jaxbench.stats.variance import VarianceComponents, estimate_process_variance
from jaxbench.stats.verdicts import ALPHA
from jaxbench.system import clock

# The maximum number of additional rounds in separate processes, for a row whose ratio in a shared
# process is inconsistent with its ratio in separate processes.
CROSS_CHECK_ROUNDS = 2
# Calls that appear identical are treated as different if two rounds show this absolute log ratio.
MAX_IDENTICAL_LOG_RATIO = 0.1
CLOSING_TIME_FRACTION = 0.04  # of an explicit budget, for closing the open trials
SCRIPT_RUNS_MESSAGE = (
    "each side runs the script once per round, in a private copy of this directory: 4 or more "
    "times, until the rows are decided"
)


class PairedPolicy:
    """A policy that measures each row in rounds of paired trials.

    `get_log_threshold` takes a row's name, and returns a log ratio that the row's confidence
    interval must exclude before the row converges. A row also needs `min_round_count` rounds.
    With `has_backward_rows`, each declared backward pass is measured as an additional row.
    """

    def __init__(
        self,
        runner: Runner,
        get_log_threshold: Callable[[str], float],
        min_round_count: int = 0,
        has_backward_rows: bool = False,
    ) -> None:
        self._has_backward_rows = has_backward_rows
        self._runner, self._record = runner, runner.record
        self._get_log_threshold, self._min_round_count = get_log_threshold, min_round_count
        self._states: dict[Task, RowState] = {}  # of the pending rows that are worth more time
        self._components: dict[Task, VarianceComponents | None] = {}
        preload_scipy()

    def measure_tasks(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Validate and then time the selected rows.

        `should_stop` is called before each step, and ends the measurement if it returns True.
        """
        runner = self._runner
        with suppress(BudgetExceededError):
            if not self._run_validation():
                return
            self._rounds = RoundRunner(runner, self._validation, self._report_progress)
            self._tasks_to_cross_check = [
                task for task in self._list_pending_tasks() if task.case.is_shared
            ]
            try:
                self._run_steps(should_stop)
            finally:
                self._update_round_count()
                self._record.notes += runner.scripts.list_notes()

    def _run_validation(self) -> bool:
        """Select the tasks and run the validation pass. Return whether any task is to be timed."""
        runner, original_warnings = self._runner, list(self._record.warnings)
        saved_sides = {
            config.variant_index: SavedSide(config, runner)
            for config in runner.job.configs_by_file[0]
            if config.side.saved
        }
        for side in saved_sides.values():
            side.copy_unverifiable_inputs()
        try:
            runner.select_tasks()
        except LoadError as error:
            if error.fault.kind == "raised" and error.fault.variant_index in saved_sides:
                raise saved_sides[error.fault.variant_index].make_error(error.reason) from None
            raise
        overlay_update_count = runner.count_overlay_updates()
        self._add_backward_tasks()  # of a resumed run
        if self._record.origin.is_finished or not self._list_pending_tasks():
            return False
        self._validation = ValidationPass(runner, self._has_backward_rows)
        try:
            self._validation.validate_tasks(self._list_pending_tasks())
        finally:  # if the budget expires, the new rows are reported as not reached
            backward_tasks = self._add_backward_tasks()
        if backward_tasks := list(filter(self._is_pending, backward_tasks)):
            self._validation.validate_tasks(backward_tasks)
        runner.copy_used_files()
        if runner.count_overlay_updates() == overlay_update_count:
            for side in saved_sides.values():
                side.verify_cases(self._validation)
        if runner.count_overlay_updates() == overlay_update_count:
            mark_unverified_cases([*saved_sides.values()], [*self._validation.results])
            self._record.warnings += runner.list_omission_warnings()
            return True
        self._record.warnings = original_warnings
        return self._run_validation()  # restart, because the copied files may change the cases

    def _add_backward_tasks(self) -> list[Task]:
        return self._runner.add_backward_tasks() if self._has_backward_rows else []

    def _run_steps(self, should_stop: Callable[[], bool]) -> None:
        """Run steps until no row is worth more time, and close all trials."""
        self._update_states()
        while self._states and self._get_remaining_seconds() > 0 and not should_stop():
            self._run_step()
            self._verify_shared_ratios()
            self._update_states()
            self._runner.save_checkpoint()
        discard_count = self._rounds.discard_count
        self._rounds.close_trials(self._runner.tasks)
        if self._rounds.discard_count > discard_count:  # a post-loop check must be repeated
            self._run_steps(should_stop)

    def _run_step(self) -> None:
        """Add the rounds that rows need, and extend the trials of the rows nearest a verdict."""
        predictions = {task: state.predict_seconds() for task, state in self._states.items()}
        has_budget = self._runner.job.budget.is_explicit
        self._predicted_end_time = clock.read_time() + sum(
            seconds if has_budget else min(seconds, self._states[task].time_limit_seconds)
            for task, seconds in predictions.items()
        )
        median_seconds = statistics.median(predictions.values())
        # New rounds have a fixed cost, so far rows join them unless the budget is too short.
        has_time = sum(predictions.values()) < self._get_remaining_seconds()
        requests, seconds_by_trial = {}, dict[OpenTrial, float]()
        for task, state in self._states.items():
            is_near = predictions[task] <= median_seconds
            round_count = self._count_missing_rounds(task)
            if round_count and (is_near or has_time or state.estimate.half_width is None):
                requests[task] = RoundRequest(round_count, self._plan_new_trial(task, round_count))
            elif is_near:
                seconds_by_trial |= self._plan_extensions(task)
        if self._runner.has_script and requests:  # every run of a script serves all of its calls
            round_count = max(request.round_count for request in requests.values())
            for task in (task for task in self._states if not task.is_whole_script):
                requests[task] = RoundRequest(round_count, self._plan_new_trial(task, round_count))
        self._rounds.add_rounds(requests)
        scale = min(1, self._get_remaining_seconds() / (sum(seconds_by_trial.values()) or 1))
        # Visit one group at a time, because switching between processes evicts the CPU's caches.
        trials = sorted(seconds_by_trial, key=lambda trial: trial.worker_group.created_at)
        if scale > 0:
            self._rounds.extend_trials({trial: scale * seconds_by_trial[trial] for trial in trials})

    def _count_missing_rounds(self, task: Task) -> int:
        state = self._states[task]
        if task.case.is_identical or len(task.case_names) == 1:
            return 1
        if state.is_converged:
            return self._min_round_count - state.round_count
        missing_count = state.count_missing_rounds()
        if missing_count or self._rounds.open_trials[task]:
            return missing_count
        return state.count_growth_rounds()

    def _choose_added_seconds(self, task: Task) -> float:
        """Return the sampling time to add in this step, which ends near the row's time limit."""
        state = self._states[task]
        seconds = task.sampled_seconds * (state.choose_time_growth() - 1)
        if self._runner.job.budget.is_explicit:
            return seconds
        return min(
            seconds, max(state.min_round_seconds, state.time_limit_seconds - task.spent_seconds)
        )

    def _plan_new_trial(self, task: Task, added_count: int) -> float:
        """Return the sampling time in seconds of each of `added_count` new trials."""
        state = self._states[task]
        seconds = task.sampled_seconds / (state.round_count or 1)
        if not self._rounds.open_trials[task] and not state.count_missing_rounds():
            seconds = self._choose_added_seconds(task) / added_count  # in place of extensions
        is_metric_sampled = self._validation.results[task].is_metric_sampled
        return max(seconds if is_metric_sampled else 0, self._get_min_seconds(task))

    def _plan_extensions(self, task: Task) -> dict[OpenTrial, float]:
        """Return the seconds to add to the open trials of `task`, so that they are equally long."""
        trials = self._rounds.open_trials[task]
        added_seconds = self._choose_added_seconds(task)
        seconds = (added_seconds + sum(trial.sampled_seconds for trial in trials)) / len(trials)
        return {
            trial: seconds - trial.sampled_seconds
            for trial in trials
            if seconds > trial.sampled_seconds
        }

    def _get_min_seconds(self, task: Task) -> float:
        all_traits = self._validation.results[task].traits
        return MIN_SAMPLING_SECONDS[any(traits.may_be_stateful for traits in all_traits)]

    def _update_states(self) -> None:
        """Apply the stopping criteria to the pending rows, and close the trials of the others."""
        record, rounds = self._record, self._rounds
        self._update_round_count()
        tasks = self._list_pending_tasks()
        for task in tasks:
            self._components[task] = estimate_row_components(
                task.case.get_paired_samples(record.metric)
            )
        variances = {
            is_shared: estimate_process_variance(
                [
                    components
                    for task, components in self._components.items()
                    if components and task.case.is_shared == is_shared
                ]
            )
            for is_shared in (True, False)
        }
        for task in tasks:
            task.case.process_variance = variances[task.case.is_shared]
        states = {task: self._apply_stopping_criteria(task) for task in tasks}
        finished_tasks = [task for task in self._runner.tasks if not self._is_pending(task)]
        rounds.close_trials(finished_tasks)
        for task in filter(self._is_pending, finished_tasks):  # a fault discarded its trials
            self._components[task] = None
            states[task] = self._build_state(task)
        tasks = self._list_pending_tasks()
        unused_seconds = MEAN_ROW_SECONDS * len(self._runner.tasks) - sum(
            task.spent_seconds for task in finished_tasks
        )
        states = {
            task: replace(states[task], spare_seconds=unused_seconds / len(tasks)) for task in tasks
        }
        self._states = {
            task: state
            for task, state in states.items()
            if self._runner.job.budget.is_explicit or not state.is_undecidable()
        }

    def _build_state(self, task: Task) -> RowState:
        record, case = self._record, task.case
        result = self._validation.results[task]
        call_seconds = sum(reply.call_ns for reply in result.open_replies.values()) / 1e9
        if task.is_whole_script:  # each round is one sample, which was taken while loading
            task.spent_seconds = task.sampled_seconds = len(case.trials) * call_seconds
            task.overhead_seconds = 0
        return RowState(
            case.estimate_ratio(record.metric, record.tested_row_count, case.alpha_fraction),
            len(case.trials),
            case.alpha_fraction * ALPHA / record.tested_row_count,
            round(record.tested_row_count * ALPHA_FRACTION / case.alpha_fraction),
            record.tolerance,
            self._get_log_threshold(case.name),
            result.is_metric_sampled and not self._components.get(task),
            task.spent_seconds,
            task.sampled_seconds,
            task.overhead_seconds + call_seconds,
        )

    def _apply_stopping_criteria(self, task: Task) -> RowState:
        case, state = task.case, self._build_state(task)
        rounds = case.get_paired_samples(self._record.metric)
        if case.is_identical and rounds:
            # Identical calls are still timed, in case a difference was not detected.
            log_ratios = [compute_median_log_ratio(zip(*pair, strict=True)) for pair in rounds]
            case.stopped_early = max(min(log_ratios), -max(log_ratios)) < MAX_IDENTICAL_LOG_RATIO
            case.is_identical = case.stopped_early or len(rounds) < 2
        elif state.is_converged:
            case.stopped_early = state.round_count >= self._min_round_count
        return state

    def _verify_shared_ratios(self) -> None:
        """Disable process sharing for each row whose time ratio depends on sharing.

        Each row is checked once, when it has at least two trials in a shared process. An
        inconsistent row is first timed again in separate processes, for up to CROSS_CHECK_ROUNDS
        rounds.
        """

        def has_inconsistent_ratios(task: Task) -> bool:
            shared_log_ratios = list(map(compute_log_ratio, task.case.trials))
            return task.case.is_shared and are_ratios_inconsistent(
                shared_log_ratios, self._validation.results[task].separate_log_ratios
            )

        tasks = [task for task in self._tasks_to_cross_check if len(task.case.trials) > 1]
        self._tasks_to_cross_check = [
            task for task in self._tasks_to_cross_check if len(task.case.trials) <= 1
        ]
        for _ in range(CROSS_CHECK_ROUNDS):
            tasks = list(filter(has_inconsistent_ratios, tasks))
            self._rounds.measure_separate_ratios(tasks, MIN_SAMPLING_SECONDS[False])
        tasks = list(filter(has_inconsistent_ratios, tasks))
        self._rounds.close_trials(tasks)
        for task in tasks:
            task.disable_sharing("sharing a process changes the time ratio of the sides")

    def _update_round_count(self) -> None:
        counts = (len(case.trials) for case in self._record.cases)
        self._record.round_count = max(self._record.round_count, *counts, 0)

    def _report_progress(self, task: Task) -> None:
        budget = self._runner.job.budget
        elapsed_seconds = budget.get_elapsed_seconds()
        remaining_seconds = max(
            0, min(self._predicted_end_time - clock.read_time(), budget.get_remaining_seconds())
        )
        status = f"{len(self._states)} pending: {task.case.name}"
        self._runner.job.on_progress(
            elapsed_seconds / (elapsed_seconds + remaining_seconds), status
        )

    def _is_pending(self, task: Task) -> bool:
        return task.case.is_pending(self._record.metric)

    def _list_pending_tasks(self) -> list[Task]:
        return list(filter(self._is_pending, self._runner.tasks))

    def _get_remaining_seconds(self) -> float:
        """Return the time that an explicit budget leaves for sampling, or else infinity."""
        budget = self._runner.job.budget
        return budget.get_remaining_seconds() - CLOSING_TIME_FRACTION * budget.get_elapsed_seconds()
