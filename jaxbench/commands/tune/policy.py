"""Implements the policy of `tune`, which finds the best candidate of each group in three phases.

A group holds the candidates that differ only in the tuned axes. Screening checks and briefly times
each candidate. Racing times the best candidate again with its challengers, which are the candidates
that may be better. Confirmation times the resulting best candidate, the incumbent, for a fixed
number of rounds, to compute confidence intervals.
"""

import math
import random
import re
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from jaxbench.commands.tune.batch import CandidateBatch
from jaxbench.commands.tune.candidates import CandidateGroup, group_candidates
from jaxbench.commands.tune.proposals import GroupResult, Proposer
from jaxbench.commands.tune.results import find_confirmation_batches
from jaxbench.commands.tune.scores import find_possibly_better_candidates
from jaxbench.commands.tune.validator import CandidateValidator
from jaxbench.engine.budget import BudgetExceededError
from jaxbench.engine.runner import Runner, record_failure
from jaxbench.engine.selection import Task
from jaxbench.engine.timing_lock import TimingLock
from jaxbench.engine.worker_group import WorkerGroup
from jaxbench.errors import UsageError
from jaxbench.protocol import Fault
from jaxbench.results.record import Batch, Trial
from jaxbench.stats.paired import preload_scipy
from jaxbench.system import clock
from jaxbench.text import print_message

# The number of candidates per screening batch. A search with a finite budget uses half as many,
# because the results of each batch determine the next proposals.
BATCH_SIZE = 16
# Racing continues while there are challengers, until it has run MIN_RACING_BATCHES batches and has
# taken RACING_TIME_FRACTION of the screening time.
MIN_RACING_BATCHES, RACING_TIME_FRACTION = 4, 0.3
MAX_CONFIRMATION_CHALLENGERS = 3  # in addition to the group's first candidate
# Confirmation runs as many rounds as fit in CONFIRMATION_SECONDS (less if the budget is short),
# clamped to the (min, max) range. It runs the minimum if no candidate is expected to tie.
CONFIRMATION_ROUND_RANGE, CONFIRMATION_SECONDS = (6, 10), 3
MAX_INCUMBENTS = 3  # the maximum number of candidates that are confirmed in one group
# Screening and then racing each get this fraction of what remains of an explicit budget.
PHASE_BUDGET_FRACTION = 0.6
# How XLA, Python and the CUDA libraries report a failed allocation.
_ALLOCATION_ERROR = re.compile(
    r"RESOURCE_EXHAUSTED|MemoryError|out.of.memory|ALLOC\w*.FAILED", re.I
)


class TuningRound(NamedTuple):
    """The candidates to race next in one group."""

    names: list[str]
    incumbent: str = ""  # the candidate to confirm; "" in a racing round
    batch_count: int = 1  # the number of batches that remain to be run


class TuningPolicy:
    """A policy that finds the best candidate of each group."""

    def __init__(self, runner: Runner, prior_results: Sequence[GroupResult]) -> None:
        """Initialize the policy. `prior_results`, from earlier searches, guide the proposals."""
        self._runner, self._record, self._prior_results = runner, runner.record, list(prior_results)
        self._budget = runner.job.budget
        self._lock = threading.Lock()
        self._planned_round_counts: dict[tuple[str, str], int] = {}  # by group and incumbent
        self._max_batch_sizes: dict[CandidateGroup, int] = {}  # lowered when memory runs out
        self._loaded_modules: dict[str, None] = {}  # an ordered set, for the fork server to preload
        preload_scipy()

    def search_candidates(self) -> None:
        """Screen all groups, and then race and confirm their candidates until all are done."""
        runner = self._runner
        with suppress(BudgetExceededError):
            runner.select_tasks()
            if self._record.origin.is_finished or not runner.tasks:
                return
            if any(task.descriptor.is_test for task in runner.tasks):
                raise UsageError(
                    "tune takes a bench file, not pytest tests, because pytest runs only one test "
                    "at a time"
                )
            runner.start_backend()
            self._tasks = {task.case.name: task for task in runner.tasks}
            self._groups = group_candidates(self._record)
            deadline = self._compute_phase_deadline()
            for index, group in enumerate(self._groups):
                self._screen_group(
                    group,
                    clock.read_time()
                    + (deadline - clock.read_time()) / (len(self._groups) - index),
                )
            self._racing_deadline = self._compute_phase_deadline()
            while rounds := {
                group: next_round
                for group in self._groups
                if (next_round := self._plan_next_round(group))
            }:
                self._run_rounds(rounds)

    def _compute_phase_deadline(self) -> float:
        return clock.read_time() + PHASE_BUDGET_FRACTION * self._budget.get_remaining_seconds()

    def _choose_slot_count(self, candidate_count: int) -> int:
        """Return the number of concurrent batches. Forked workers start fast, so use every core."""
        return self._runner.choose_slot_count(candidate_count, cores_per_slot=1)

    def _list_retried_names(self, names: Sequence[str]) -> list[str]:
        """Return the `names` that ran out of memory once, so that no batch may run beside them."""
        return [name for name in names if self._tasks[name] in self._runner.retried_tasks]

    def _screen_group(self, group: CandidateGroup, deadline: float) -> None:
        """Check and time each candidate of `group` once, or as many as `deadline` allows."""
        validator = CandidateValidator(
            group, self._runner.temporary_directory, self._runner.job.check
        )
        proposer = Proposer(group, self._prior_results) if deadline < math.inf else None
        batch_size = BATCH_SIZE // 2 if proposer else BATCH_SIZE
        is_finished = any(not batch.is_screening for batch in group.batches)
        while not is_finished and (unevaluated_names := group.list_unevaluated_names()):
            missing_output_names = [
                name
                for name in validator.list_missing_outputs()
                if not self._tasks[name].get_metadata(0).fault
            ]
            retry_names = self._list_retried_names(missing_output_names or unevaluated_names)[:1]
            if not (names := retry_names or missing_output_names):
                candidate_count = batch_size * self._choose_slot_count(len(unevaluated_names))
                names = (
                    proposer.propose_candidates(candidate_count)
                    if proposer
                    else unevaluated_names[:candidate_count]
                )
            slot_count = 1 if missing_output_names else self._choose_slot_count(len(names))
            self._screen_candidates(group, deque(names), validator, slot_count, deadline)
            is_finished = clock.read_time() > deadline
        if best_name := next(iter(group.rank_candidates()), None):
            group_result = {
                "family": group.family,
                "axes": group.axes,
                "best": group.get_tuned_axes(best_name),
            }
            self._prior_results.append(group_result)

    def _screen_candidates(
        self,
        group: CandidateGroup,
        queue: deque[str],
        validator: CandidateValidator,
        slot_count: int,
        deadline: float,
    ) -> None:
        """Run `slot_count` concurrent screening batches, which take candidates from `queue`."""
        # The best candidates so far run in every batch, as the baseline for the other candidates.
        # A candidate that has run out of memory is screened only alone.
        best_names = group.list_unbeaten_names(group.rank_candidates())
        excluded_names = {*queue, *self._list_retried_names(best_names)}
        baseline_names = [name for name in best_names if name not in excluded_names]
        if self._list_retried_names(queue):
            baseline_names = []
        scheduled_count = len(group.cases) - len(group.list_unevaluated_names()) + len(queue)
        total_count = len(group.cases)

        def add_candidates(group: CandidateGroup, batch: CandidateBatch) -> None:
            for name in baseline_names:
                batch.add_candidate(name)
            while batch.has_capacity and (clock.read_time() < deadline or len(batch.names) < 2):
                with self._lock:
                    if not queue:
                        return
                    name = queue.popleft()
                tried_count = scheduled_count - len(queue)
                self._report_progress(
                    group, 0.7 * tried_count / total_count, f"{tried_count}/{total_count} {name}"
                )
                batch.add_candidate(name, validator.validate_candidate)

        self._run_batches(
            [group] * slot_count,
            add_candidates,
            lambda _: Batch(group.name, is_screening=True),
            slot_count,
        )

    def _plan_next_round(self, group: CandidateGroup) -> TuningRound | None:
        """Return the next racing or confirmation round, or None if `group` is done."""
        if len(scores := group.rank_candidates()) < 2 or self._max_batch_sizes.get(group) == 1:
            return None
        best_name, *other_names = scores
        if confirmation_batches := find_confirmation_batches(group):
            *_, (first_batch, first_trials) = confirmation_batches.items()
            incumbent = first_batch.incumbent
            if (
                missing_count := self._plan_confirmation_round_count(group, incumbent)
                - len(confirmation_batches)
            ) > 0:
                return TuningRound(
                    [name for name in first_trials if name in scores],
                    incumbent,
                    missing_count,
                )
            log_cost_gap = scores[incumbent].log_cost - scores[best_name].log_cost
            past_incumbents = {batch.incumbent for batch in group.batches} - {""}
            is_final_incumbent = (
                best_name in past_incumbents or len(past_incumbents) >= MAX_INCUMBENTS
            )
            if log_cost_gap <= self._record.tolerance / 2 or is_final_incumbent:
                return None
        elif not any(batch.incumbent for batch in group.batches):
            races = [batch for batch in group.batches if not batch.is_screening]
            racing_seconds = sum(batch.elapsed_seconds for batch in races)
            screening_seconds = (
                sum(batch.elapsed_seconds for batch in group.batches) - racing_seconds
            )
            has_time = clock.read_time() < self._racing_deadline and (
                len(races) < MIN_RACING_BATCHES
                or racing_seconds < RACING_TIME_FRACTION * screening_seconds
            )
            unbeaten_names = group.list_unbeaten_names(scores)[1:]
            challenger_names = list(
                dict.fromkeys(
                    unbeaten_names + find_possibly_better_candidates(scores, self._record.tolerance)
                )
            )
            if challenger_names and (has_time or not races):
                return TuningRound(
                    [best_name, *challenger_names][: BATCH_SIZE // 2],
                    batch_count=MIN_RACING_BATCHES,
                )
        challenger_names = find_possibly_better_candidates(scores, -2 * self._record.tolerance)
        challenger_names = [name for name in other_names if name in challenger_names][
            :MAX_CONFIRMATION_CHALLENGERS
        ]
        names = dict.fromkeys([best_name, other_names[0], *challenger_names, group.default_name])
        return TuningRound(
            [name for name in names if name in scores],
            best_name,
            self._plan_confirmation_round_count(group, best_name),
        )

    def _plan_confirmation_round_count(self, group: CandidateGroup, incumbent: str) -> int:
        """Return the number of rounds that confirm `incumbent`.

        The count is computed once per incumbent and then cached, because a count that depends on
        the results of these rounds would invalidate the confidence intervals.
        """
        last_batch, last_trials = group.batches.popitem()
        (min_rounds, max_rounds), slot_count = (
            CONFIRMATION_ROUND_RANGE,
            self._choose_slot_count(BATCH_SIZE // 2),
        )
        available_seconds = min(
            CONFIRMATION_SECONDS, self._budget.get_remaining_seconds() / 2 / len(self._groups)
        )
        # The size of a confirmation batch, relative to the size of the last batch.
        size_ratio = min(1, (MAX_CONFIRMATION_CHALLENGERS + 1) / len(last_trials))
        seconds_per_round = max(last_batch.elapsed_seconds, 0.01) * size_ratio / slot_count
        round_count = min(
            max_rounds,
            max(
                min_rounds,
                slot_count * int(available_seconds / seconds_per_round / slot_count),
            ),
        )
        # Use fewer rounds if no candidate is expected to tie with the incumbent.
        if not find_possibly_better_candidates(
            group.rank_candidates(), -2 * self._record.tolerance
        ):
            round_count = min_rounds
        return self._planned_round_counts.setdefault((group.name, incumbent), round_count)

    def _run_rounds(self, rounds: dict[CandidateGroup, TuningRound]) -> None:
        """Run the planned round of each group in `rounds`."""

        def add_candidates(group: CandidateGroup, batch: CandidateBatch) -> None:
            stage = "confirming" if rounds[group].incumbent else "racing the best candidates"
            self._report_progress(
                group, 0.85 if rounds[group].incumbent else 0.7, f"{stage}: {group.name}"
            )
            names = sorted(rounds[group].names, key=lambda name: name != rounds[group].incumbent)
            names = names[: self._max_batch_sizes.get(group)]
            for name in random.sample(names, len(names)):
                if batch.is_usable:
                    batch.add_candidate(name)

        names = [name for group_round in rounds.values() for name in group_round.names]
        slot_count = (
            1
            if self._list_retried_names(names)
            else self._choose_slot_count(BATCH_SIZE * len(rounds))
        )
        # Run at most two batches of a group at once. Candidates are dropped only between rounds,
        # so more concurrent batches would leave too few opportunities to drop them.
        batches_per_group = min(2, math.ceil(slot_count / len(rounds)))
        groups = [
            group
            for group in rounds
            for _ in range(min(batches_per_group, rounds[group].batch_count))
        ]
        self._run_batches(
            groups,
            add_candidates,
            lambda group: Batch(group.name, incumbent=rounds[group].incumbent),
            slot_count,
        )

    def _run_batches(
        self,
        groups: list[CandidateGroup],
        add_candidates: Callable[[CandidateGroup, CandidateBatch], None],
        describe_batch: Callable[[CandidateGroup], Batch],
        slot_count: int,
    ) -> None:
        """Run one batch per item of `groups`, with at most `slot_count` batches at once.

        `add_candidates` fills a batch, and `describe_batch` returns its conditions. No process
        runs two batches of the same group.
        """
        runner, timing_lock = self._runner, TimingLock()
        # The runner schedules tasks, so each batch gets a copy of a task as a placeholder.
        groups_by_task = {replace(self._tasks[next(iter(group.cases))]): group for group in groups}

        def run_batch(worker_group: WorkerGroup, placeholder_task: Task) -> None:
            group = groups_by_task[placeholder_task]
            batch = CandidateBatch(runner, worker_group, timing_lock, group, self._tasks)
            try:
                trials = batch.run_batch(
                    lambda: add_candidates(group, batch), describe_batch(group)
                )
            except BudgetExceededError:
                # Omit `waited_seconds`, so that the placeholder's case is not marked as timed out.
                raise BudgetExceededError from None
            scans = runner.scan_code(worker_group)
            with self._lock:
                self._record_batch(group, batch, trials, describe_batch(group).is_screening)
                self._loaded_modules.update(dict.fromkeys(scans[0].module_files if scans else ()))
            worker_group.is_usable &= groups.count(group) == 1

        slot_count = min(slot_count, len(groups))
        runner.run_pass(
            [*groups_by_task],
            run_batch,
            is_shared=True,
            is_first_pass=describe_batch(groups[0]).is_screening,
            slot_count=slot_count,
            on_spawned=timing_lock.register_worker,
        )
        if runner.job.fork_server:
            runner.job.fork_server.set_preload_modules(list(self._loaded_modules))
        self._loaded_modules.clear()

    def _record_batch(
        self,
        group: CandidateGroup,
        batch: CandidateBatch,
        trials: dict[str, Trial],
        is_screening: bool,
    ) -> None:
        """Record the `trials` of `batch`, and the faults of the candidates that get no retry.

        A candidate that runs out of memory is rejected only if it does so again, alone.
        """
        has_metric = trials or any(case.trials for case in self._record.cases)
        if not has_metric and sum(fault.kind == "refused" for fault in batch.faults.values()) > 1:
            raise UsageError(
                f"no candidate has {self._record.metric}; pass --metric a metric that the "
                "candidates report"
            )
        is_retry, batch_size = self._list_retried_names([*batch.names.values()]), len(batch.names)
        has_exceeded_memory = False
        for name, fault in batch.faults.items():
            if _is_out_of_memory(fault) and not (is_retry and batch_size == 1):
                self._runner.retried_tasks.add(self._tasks[name])
                has_exceeded_memory = True
            else:
                record_failure(self._tasks[name], [fault])
        if has_exceeded_memory and not is_screening:
            # Every candidate fitted in screening, so repeat the round, with fewer the second time.
            trials = {}
            if is_retry:
                self._max_batch_sizes[group] = math.ceil(batch_size / 2)
            if is_retry and batch_size == 2:
                print_message(
                    f"{group.name}: two candidates do not fit in memory together, so the winner "
                    "is not confirmed"
                )
        batch_index = len(group.batches)
        for name, trial in trials.items():
            assert trial.batch
            trial.batch.index = batch_index
            group.cases[name].trials.append(trial)
        self._runner.save_checkpoint()

    def _report_progress(self, group: CandidateGroup, fraction: float, status: str) -> None:
        """Call the job's progress callback with `status`.

        Screening is the first 70% of the progress. A `fraction` below 0.7 is the progress within
        `group`, and is rescaled to cover all groups.
        """
        budget, group_index = self._budget, self._groups.index(group)
        fraction = (
            0.7 * (group_index + fraction / 0.7) / len(self._groups) if fraction < 0.7 else fraction
        )
        budget_fraction = budget.get_elapsed_seconds() / (
            budget.get_elapsed_seconds() + budget.get_remaining_seconds()
        )
        self._runner.job.on_progress(max(fraction, budget_fraction), status)


def _is_out_of_memory(fault: Fault) -> bool:
    """Return whether `fault` may result from memory that other candidates hold."""
    return fault.kind == "killed" or (
        fault.kind == "raised" and bool(_ALLOCATION_ERROR.search(fault.message))
    )
