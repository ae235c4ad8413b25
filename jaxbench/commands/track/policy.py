"""Implements the policy of `track`: choose the next commit, and the commits to compare it with.

The store holds an entry for each measured commit. A link is the stored result of a paired
comparison of two commits. Two commits are neighbors if no commit between them has a valid entry.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from jaxbench.commands.bisect.comparator import ComparisonRequest, PointComparator
from jaxbench.commands.history.store_entries import build_link, find_untimed_cases, populate_entry
from jaxbench.errors import UsageError
from jaxbench.formats.store import SHORT_HASH_LENGTH, Link, Store, StoreEntry
from jaxbench.results.record import Record
from jaxbench.stats.chain import (
    MIN_STANDARD_ERROR,
    LinkArrays,
    compute_half_widths,
    find_changes,
    merge_links,
)
from jaxbench.text import format_list, print_message

MAX_EXHAUSTIVE_COMMITS = 16  # by default, every commit of a range up to this length is measured
MAX_NEIGHBOR_ATTEMPTS = 3  # stored commits tried in each direction, to find one that still runs
# If this many commits fail before any commit runs, the cause is assumed to be the setup (the
# command or the environment) instead of the commits.
MAX_INITIAL_FAILURES = 8
# Each entry lists its ancestors back to the ANCESTRY_ENTRY_COUNT-th earlier stored commit, so that
# the commit order can be recovered if some entry files are lost. If no earlier commit is stored,
# the entry lists up to MAX_ANCESTORS ancestors.
ANCESTRY_ENTRY_COUNT, MAX_ANCESTORS = 8, 1000
# A case may have changed if it is faster or slower with an interval of this many standard errors.
CHANGE_STANDARD_ERRORS = 2.5
# A change is confirmed if it is significant at CONFIRMATION_ALPHA, which is small because a large
# store makes many tests. An unconfirmed change is measured again up to MAX_CONFIRMATIONS times.
CONFIRMATION_ALPHA, MAX_CONFIRMATIONS = 1e-7, 3
MAX_KEPT_CHECKOUTS = 8


@dataclass(frozen=True)
class TrackingPlan:
    """The commit range to track, and the measurement settings."""

    commits: list[str]  # full hashes from the root commit on; each is the parent of the next
    start_index: int  # the range is `commits[start_index:]`
    stride: int | None  # the value of --every: measure every Nth commit before bisecting
    tolerance: float
    comparison_seconds: float | None  # the time limit of one comparison; None for the default


class Tracker:
    """A policy that adds the commits of `plan` to `store`.

    A commit is identified by its index in `plan.commits`. `create_entry` returns an empty entry for
    a commit hash. The next step is derived from the store, so a concurrent or restarted job
    continues the work.
    """

    def __init__(
        self,
        store: Store,
        comparator: PointComparator,
        plan: TrackingPlan,
        create_entry: Callable[[str], StoreEntry],
    ) -> None:
        self._store = store
        self._comparator = comparator
        self._plan = plan
        self._create_entry = create_entry
        self._commits, self._command = plan.commits, create_entry(plan.commits[-1]).command
        self._commit_indices = {commit: index for index, commit in enumerate(plan.commits)}
        # The error of each commit that this invocation has tried; "" if the commit runs.
        self._run_errors: dict[int, str] = {}
        self._pending_failures: dict[int, StoreEntry] = {}  # not stored until some commit has run
        self._attempted_pairs: set[tuple[int, int]] = set()
        self.added_entries: list[StoreEntry] = []

    def track_commits(self) -> None:
        """Measure commits until no step remains.

        First add commits at intervals of the stride. Then compare the neighbors that have no link,
        and bisect between the neighbors whose results may differ.
        """
        while True:
            self._reload_store()
            if (index := self._find_next_stride_index()) is not None:
                self._add_commit(index, is_anchored=True)
            elif pair := next(self._iter_unlinked_pairs(), None):
                self._link_commits(*pair)
            elif (index := self._find_next_midpoint()) is not None:
                self._add_commit(index, is_anchored=False)
            else:
                break
            self._record_failures()
            self._comparator.prune_checkouts(MAX_KEPT_CHECKOUTS)
        if self._pending_failures:
            raise self._make_setup_error()
        failed_indices = sorted(
            self._tried_indices - self._valid_entries.keys() - self._run_errors.keys()
        )
        if failed_hashes := [
            self._commits[index][:SHORT_HASH_LENGTH]
            for index in failed_indices
            if index >= self._plan.start_index
        ]:
            print_message(
                f"recorded as not running: {format_list(failed_hashes, 3)}; delete the store "
                "files of these commits to retry them"
            )

    def _reload_store(self) -> None:
        self._store.refresh()
        indices = self._commit_indices
        entries = [entry for entry in self._store.entries if entry.commit in indices]
        # Ignore a failure that another command recorded, because the commit may run with the
        # filter or build step of the current command.
        entries = [
            entry for entry in entries if not entry.failure or entry.command == self._command
        ]
        self._tried_indices = {
            indices[entry.commit] for entry in entries
        } | self._pending_failures.keys()
        self._valid_entries = {
            indices[entry.commit]: entry for entry in reversed(entries) if not entry.failure
        }
        self._links: dict[tuple[int, int], list[Link]] = {}
        for link in (link for entry in entries for link in entry.links):
            pair = indices.get(link.before, -1), indices.get(link.after, -1)
            self._links.setdefault(pair, []).append(link)

    def _find_next_stride_index(self) -> int | None:
        """Return the oldest commit that must be added to leave no gap longer than the stride.

        Both ends of the range are required. If an end fails, the following commits toward the
        middle are required until one runs. Return None if no commit is required.
        """
        start_index, end_index = self._plan.start_index, len(self._commits) - 1
        commit_count = end_index - start_index + 1
        stride = self._plan.stride or (
            1 if commit_count <= MAX_EXHAUSTIVE_COMMITS else math.isqrt(commit_count)
        )
        tried_indices = sorted(index for index in self._tried_indices if index >= start_index)
        if tried_indices[:1] != [start_index]:
            return start_index
        for left_index, right_index in pairwise([*tried_indices, end_index + 1]):
            if right_index - left_index > stride or (
                right_index > end_index and left_index < end_index
            ):
                return min(left_index + stride, end_index)
        valid_indices = [index for index in tried_indices if index in self._valid_entries] or [
            end_index + 1
        ]
        outer_indices = (
            *range(start_index, valid_indices[0]),
            *range(end_index, valid_indices[-1], -1),
        )
        return next((index for index in outer_indices if index not in self._tried_indices), None)

    def _iter_neighbor_pairs(self) -> Iterator[tuple[int, int]]:
        """Return the pairs of neighboring commits in the range, oldest first."""
        return pairwise(
            sorted(index for index in self._valid_entries if index >= self._plan.start_index)
        )

    def _iter_unlinked_pairs(self) -> Iterator[tuple[int, int]]:
        """Return the pairs of neighbors that have no link, and that this job has not attempted.

        A link is missing if two jobs added the commits concurrently.
        """
        return (
            pair
            for pair in self._iter_neighbor_pairs()
            if pair not in self._links and pair not in self._attempted_pairs
        )

    def _find_next_midpoint(self) -> int | None:
        """Return the untried commit nearest the midpoint of two neighbors, or else None.

        Use the oldest neighbors that may differ and have an untried commit between them.
        """
        for left_index, right_index in self._iter_neighbor_pairs():
            if (
                untried_indices := self._list_untried_commits(left_index, right_index)
            ) and self._has_possible_change(left_index, right_index):
                return min(
                    untried_indices, key=lambda index: abs(2 * index - left_index - right_index)
                )
        return None

    def _has_possible_change(self, left_index: int, right_index: int) -> bool:
        """Return whether any case may have changed between two commits.

        Also return True if both commits used the same case selection but timed different cases. A
        case that only one commit timed may have changed at a commit in between.
        """
        left_entry, right_entry = self._valid_entries[left_index], self._valid_entries[right_index]
        has_same_selection = left_entry.selection_arguments == right_entry.selection_arguments
        has_different_cases = has_same_selection and {*left_entry.values.names} != {
            *right_entry.values.names
        }
        return has_different_cases or bool(
            self._find_changed_cases(self._links.get((left_index, right_index), []))
        )

    def _list_untried_commits(self, left_index: int, right_index: int) -> list[int]:
        """Return the untried commits between two commits.

        Return an empty list if `left_index` precedes the range.
        """
        is_in_range = left_index >= self._plan.start_index
        return (
            [
                index
                for index in range(left_index + 1, right_index)
                if index not in self._tried_indices
            ]
            if is_in_range
            else []
        )

    def _find_changed_cases(self, links: Sequence[Link]) -> dict[str, bool]:
        """Return the cases that may have changed according to `links`.

        The result maps each case name to whether the change is confirmed.
        """
        names = [name for link in links for name in link.ratios.names]
        if not names:
            return {}
        names, case_indices = (array.tolist() for array in np.unique(names, return_inverse=True))
        columns = np.concatenate([link.ratios.rows for link in links]).T
        # `merge_links` pools by commit pair. To pool by case, pass (0, case index) as the pair.
        zeros = np.zeros(len(case_indices), int)
        pooled_links, degrees_of_freedom = merge_links(
            LinkArrays(zeros, np.array(case_indices), columns[0], columns[1], columns[2], zeros)
        )
        magnitude = abs(pooled_links.log_ratio)
        standard_errors = np.maximum(pooled_links.standard_error, MIN_STANDARD_ERROR)
        is_changed = find_changes(
            pooled_links.log_ratio, CHANGE_STANDARD_ERRORS * standard_errors, self._plan.tolerance
        )
        is_confirmed = magnitude > compute_half_widths(
            pooled_links.standard_error, degrees_of_freedom, CONFIRMATION_ALPHA
        )
        return {names[index]: bool(is_confirmed[index]) for index in np.flatnonzero(is_changed)}

    def _add_commit(self, index: int, is_anchored: bool) -> None:
        """Compare the commit `index` with its neighbors, and store its entry.

        If `is_anchored` is set, also compare it with its anchor, if the anchor runs and precedes
        the earlier neighbor. If the commit does not run, add a pending failure instead.
        """
        entry = self._create_entry(self._commits[index])
        earlier_indices = sorted(
            (stored_index for stored_index in self._valid_entries if stored_index < index),
            reverse=True,
        )
        later_indices = sorted(
            stored_index for stored_index in self._valid_entries if stored_index > index
        )
        if run_error := self._get_run_error(index):
            self._pending_failures[index] = self._attach_ancestry(
                replace(entry, failure=run_error), index
            )
            # Test whether a stored commit runs. If so, the setup is not the cause, and
            # `_record_failures` stores this failure.
            self._find_runnable_commit(earlier_indices + later_indices)
            return
        left_index = self._find_runnable_commit(earlier_indices)
        right_index = self._find_runnable_commit(later_indices)
        self._tried_indices.add(index)
        runs = [] if left_index is None else self._compare_with_confirmation(left_index, index)
        runs += [] if right_index is None else self._compare_with_confirmation(index, right_index)
        runs = runs or [self._measure_absolute_times(index)]
        # The anchor is a distant earlier commit. It is chosen like a parent in a Fenwick tree, so
        # that a short path of links connects any two commits.
        anchor_index = (
            earlier_indices[(len(earlier_indices) & -len(earlier_indices)) - 1]
            if earlier_indices and is_anchored
            else None
        )
        if (
            anchor_index is not None
            and left_index is not None
            and anchor_index < left_index
            and not self._get_run_error(anchor_index)
        ):
            runs.append(self._compare_commits(anchor_index, index))
        entry = populate_entry(entry, runs)
        runs += self._compare_restored_cases(entry, index, earlier_indices, runs)
        if untimed_names := find_untimed_cases(runs, populate_entry(entry, runs)):
            runs.append(self._measure_absolute_times(index, sorted(untimed_names)))
        links = [link for link in map(build_link, runs) if link.before != link.after]
        self._store_entry(
            self._attach_ancestry(replace(populate_entry(entry, runs), links=links), index)
        )

    def _measure_absolute_times(self, index: int, names: Sequence[str] = ()) -> Record:
        """Compare the commit `index` with itself, which yields times but no link.

        `names` selects the cases as in `_compare_commits`.
        """
        return self._compare_commits(index, index, names, lambda run: run.round_count > 1)

    def _compare_restored_cases(
        self, entry: StoreEntry, index: int, earlier_indices: list[int], runs: list[Record]
    ) -> list[Record]:
        """Compare the cases that have no link to the previous commit with older commits.

        These cases failed or were absent at the previous commit. Each is compared with the latest
        of `earlier_indices` that timed it. `runs` are the comparisons made so far for the commit
        `index`, and `entry` holds their results. Return the new runs.
        """
        links = [link for link in map(build_link, runs[:1]) if link.after == entry.commit]
        unlinked_names, new_runs = find_untimed_cases(runs, entry).union(entry.values.names), []
        unlinked_names.difference_update(*(link.ratios.names for link in links))
        for earlier_index in earlier_indices[1:]:
            if unlinked_names and (
                names := unlinked_names.intersection(
                    self._valid_entries[earlier_index].values.names
                )
            ):
                unlinked_names -= names
                new_runs += (
                    []
                    if self._get_run_error(earlier_index)
                    else self._compare_with_confirmation(earlier_index, index, sorted(names))
                )
        return new_runs

    def _link_commits(self, left_index: int, right_index: int) -> None:
        """Compare the commits `left_index` and `right_index`, if both run, and store the links."""
        self._attempted_pairs.add((left_index, right_index))
        if not self._get_run_error(left_index) and not self._get_run_error(right_index):
            runs = self._compare_with_confirmation(left_index, right_index)
            entry = populate_entry(self._create_entry(self._commits[right_index]), runs)
            self._store_entry(
                self._attach_ancestry(
                    replace(entry, links=list(map(build_link, runs))), right_index
                )
            )

    def _compare_with_confirmation(
        self, before_index: int, after_index: int, names: Sequence[str] = ()
    ) -> list[Record]:
        """Compare the commits `before_index` and `after_index`, and return the runs.

        If no commit can be added between them, measure the unconfirmed changes again, up to
        MAX_CONFIRMATIONS times. `names` selects the cases as in `_compare_commits`.
        """
        self._attempted_pairs.add((before_index, after_index))
        runs = [self._compare_commits(before_index, after_index, names)]
        while (
            not self._list_untried_commits(before_index, after_index)
            and len(runs) <= MAX_CONFIRMATIONS
        ):
            changes = self._find_changed_cases(list(map(build_link, runs)))
            if not (
                unconfirmed_names := [
                    name for name, is_confirmed in changes.items() if not is_confirmed
                ]
            ):
                break
            runs.append(self._compare_commits(before_index, after_index, unconfirmed_names))
        return runs

    def _compare_commits(
        self,
        before_index: int,
        after_index: int,
        names: Sequence[str] = (),
        is_conclusive: Callable[[Record], bool] = lambda run: False,
    ) -> Record:
        """Return a paired run of the cases `names`. If `names` is empty, run all selected cases."""
        sides = f"git:{self._commits[before_index]}", f"git:{self._commits[after_index]}"
        comparison = self._comparator.compare_points(
            *sides, ComparisonRequest(names or None, is_conclusive, self._plan.comparison_seconds)
        )
        if comparison.load_fault:
            raise UsageError(
                f"{sides[1]} loaded earlier, but now fails to load: {comparison.load_fault.message}"
            )
        comparison.record.labels = [self._commits[before_index], self._commits[after_index]]
        return comparison.record

    def _find_runnable_commit(self, indices: list[int]) -> int | None:
        """Return the first commit that runs among the first MAX_NEIGHBOR_ATTEMPTS `indices`."""
        return next(
            (index for index in indices[:MAX_NEIGHBOR_ATTEMPTS] if not self._get_run_error(index)),
            None,
        )

    def _get_run_error(self, index: int) -> str:
        """Return why the commit `index` does not run, or "" if it runs. The result is cached."""
        if index not in self._run_errors:
            self._run_errors[index] = self._comparator.find_run_error(f"git:{self._commits[index]}")
            if self._run_errors[index] and index in self._valid_entries:
                print_message(
                    f"{self._commits[index][:SHORT_HASH_LENGTH]} no longer runs: "
                    f"{self._run_errors[index]}"
                )
        return self._run_errors[index]

    def _attach_ancestry(self, entry: StoreEntry, index: int) -> StoreEntry:
        """Return a copy of `entry` that lists the consecutive commits around the commit `index`.

        The list spans the commits of the entry's links and the nearby stored commits. The store
        derives the order of its commits from these lists.
        """
        stored_indices = self._tried_indices - self._pending_failures.keys()
        earlier_indices = sorted(
            stored_index for stored_index in stored_indices if stored_index < index
        )[-ANCESTRY_ENTRY_COUNT:]
        first_index = earlier_indices[0] if earlier_indices else max(0, index - MAX_ANCESTORS)
        last_index = min(
            (stored_index for stored_index in stored_indices if stored_index > index), default=index
        )
        linked_indices = [
            self._commit_indices[commit]
            for link in entry.links
            for commit in (link.before, link.after)
        ]
        commits = self._commits[
            min(first_index, index, *linked_indices) : max(last_index, index, *linked_indices) + 1
        ]
        return replace(entry, line=[commit[:SHORT_HASH_LENGTH] for commit in commits])

    def _record_failures(self) -> None:
        """Store the pending failures once any commit has run.

        Until then the setup may be the cause, so nothing is stored. Raise UsageError if
        MAX_INITIAL_FAILURES commits have failed and none has run.
        """
        if "" in self._run_errors.values():
            while self._pending_failures:
                self._store_entry(self._pending_failures.pop(min(self._pending_failures)))
        elif len(self._pending_failures) >= MAX_INITIAL_FAILURES:
            raise self._make_setup_error()

    def _make_setup_error(self) -> UsageError:
        last_entry = self._pending_failures[max(self._pending_failures)]
        return UsageError(
            "no commit that was tried runs, so none is recorded. Check the command and the "
            "environment. "
            f"{last_entry.commit[:SHORT_HASH_LENGTH]}: "
            f"{last_entry.failure}"
        )

    def _store_entry(self, entry: StoreEntry) -> None:
        self._store.write_entry(entry)
        self.added_entries.append(entry)
        pairs = [(link.before, link.after) for link in entry.links]
        changes = self._find_changed_cases(
            [link for link in entry.links if (link.before, link.after) == pairs[0]]
        )
        summary = (
            f"does not run: {entry.failure}"
            if entry.failure
            else _summarize_entry(entry, len(changes))
        )
        print_message(f"{entry.commit[:SHORT_HASH_LENGTH]} {summary}")


def _summarize_entry(entry: StoreEntry, changed_count: int) -> str:
    failed_count = sum(verdict != "skipped" for verdict, _ in entry.problems.values())
    counts = {
        "timed": len(entry.values.names),
        "may have changed": changed_count,
        "failed": failed_count,
    }
    return "added: " + (
        ", ".join(f"{count} {label}" for label, count in counts.items() if count) or "no times"
    )
