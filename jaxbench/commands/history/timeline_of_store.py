"""Build a timeline from the entries of a store."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np

from jaxbench.analysis.comparison import ComparisonRow
from jaxbench.analysis.metrics import Metric, make_metric
from jaxbench.commands.history.timeline import (
    CaseSeries,
    Timeline,
    TimelineChange,
    TimelinePoint,
    convert_log_to_ratio,
    list_changes_since,
)
from jaxbench.formats.store import SHORT_HASH_LENGTH, CaseValues, Link, Store, StoreEntry
from jaxbench.stats.chain import Chain, LevelChange, LinkArrays
from jaxbench.stats.verdicts import ALPHA, classify_interval
from jaxbench.text import format_count, format_list

_UNIT_RATIO_FIELDS: dict[str, Any] = {"ratio": 1, "ratio_low": 1, "ratio_high": 1}
# The fraction of the error rate that is allocated to step tests. Drift tests use the remainder.
STEP_ALPHA_FRACTION = 0.7

# Takes the points and the commit history, and returns the index of the point from which total
# changes are computed.
SinceIndexFinder = Callable[[list[TimelinePoint], list[str]], int]


def build_store_timeline(
    store: Store, tolerance: float, find_since_index: SinceIndexFinder, tip: str = ""
) -> Timeline:
    """Return the timeline of `tip`, a short hash, and its ancestors in `store`.

    If `tip` is empty, the most recently measured branch tip is used.
    """
    entries, history, warnings = _select_branch_entries(store.entries, tip)
    metric = make_metric(entries[-1].metric, better=entries[-1].better or None)
    history_indices = {commit: index for index, commit in enumerate(history)}
    # Represent each commit by its first entry without a failure, or else by its last entry.
    entries_by_commit = {entry.commit: entry for entry in entries}
    entries_by_commit |= {entry.commit: entry for entry in reversed(entries) if not entry.failure}
    point_entries = sorted(
        entries_by_commit.values(),
        key=lambda entry: history_indices[entry.commit[:SHORT_HASH_LENGTH]],
    )
    points = [
        _build_point(entry, history_indices[entry.commit[:SHORT_HASH_LENGTH]])
        for entry in point_entries
    ]
    point_indices = {entry.commit: index for index, entry in enumerate(point_entries)}
    machine_ids = {
        machine: machine_id
        for machine_id, machine in enumerate({str(entry.machine) for entry in entries})
    }
    link_machine_ids = {
        link: machine_ids[str(entry.machine)] for entry in entries for link in entry.links
    }
    link_machine_ids = {
        link: machine_id
        for link, machine_id in link_machine_ids.items()
        if {link.before, link.after} <= point_indices.keys()
    }
    notes = [
        f"{link.after[:SHORT_HASH_LENGTH]} changes the library versions ({link.versions}), so its "
        "ratios are omitted."
        for link in link_machine_ids
        if link.versions and point_indices[link.after] - point_indices[link.before] == 1
    ]
    link_machine_ids = {
        link: machine_id
        for link, machine_id in link_machine_ids.items()
        if not link.versions and point_indices[link.before] < point_indices[link.after]
    }
    since_index = find_since_index(points, history)
    builder = _SeriesBuilder(
        point_entries, link_machine_ids, point_indices, metric, tolerance, since_index
    )
    all_series, changes = [], []
    for series, case_changes in builder:
        all_series.append(series)
        changes += case_changes
    if unlinked_indices := Counter(
        index for series in all_series for index in series.unlinked_indices if index > since_index
    ):
        labels_text = format_list([points[index].label for index in sorted(unlinked_indices)], 3)
        warnings.append(
            f"Some cases have no ratio across {labels_text}, so their totals omit any change there."
        )
    title, changes = entries[-1].target, list_changes_since(changes, metric, since_index)
    notes = list(dict.fromkeys(notes))
    return Timeline(
        title, metric, tolerance, points, since_index, all_series, changes, True, warnings, notes
    )


def build_commit_history(entries: Sequence[StoreEntry], tip: str = "") -> list[str]:
    """Return the short hashes of `tip` and its ancestors in `entries`, oldest first.

    If `tip` is empty, the most recently measured branch tip is used.
    """
    parents: dict[str, str] = {}
    for entry in entries:
        parents.update(zip(entry.line[1:], entry.line, strict=False))
    stored_commits = [entry.commit[:SHORT_HASH_LENGTH] for entry in reversed(entries)]
    ancestors: set[str] = set()
    for commit in stored_commits:
        while (commit := parents.get(commit, "")) and commit not in ancestors:
            ancestors.add(commit)
    history = {
        tip
        or next(
            (commit for commit in stored_commits if commit not in ancestors), stored_commits[0]
        ): None
    }
    while (parent := parents.get(next(reversed(history)))) and parent not in history:
        history[parent] = None
    return list(history)[::-1]


def _select_branch_entries(
    entries: Sequence[StoreEntry], tip: str
) -> tuple[list[StoreEntry], list[str], list[str]]:
    """Return the entries to report, their commit history, and warnings about omitted entries.

    An entry is reported if its commit is `tip` or an ancestor, and its metric options equal those
    of `tip`'s entry. If `tip` has no entry, the options of the first entry apply.
    """
    reference_entry = next(
        (entry for entry in entries if entry.commit[:SHORT_HASH_LENGTH] == tip), entries[0]
    )
    compatible_entries = [
        entry for entry in entries if entry.metric_options == reference_entry.metric_options
    ]
    history = build_commit_history(compatible_entries, tip)
    branch_commits = set(history)
    warnings = []
    if incompatible_count := len(entries) - len(compatible_entries):
        warnings.append(
            "Omitted because of a different --metric, --better or --cold: "
            f"{format_count(incompatible_count, 'file')}."
        )
    omitted_commits = list(
        dict.fromkeys(
            commit
            for entry in compatible_entries
            if (commit := entry.commit[:SHORT_HASH_LENGTH]) not in branch_commits
        )
    )
    if omitted_commits and not tip:
        labels_text = format_list(omitted_commits, 3)
        warnings.append(
            f"Omitted commits that are not ancestors of {history[-1]}: {labels_text}. "
            "--until selects a branch."
        )
    return (
        [
            entry
            for entry in compatible_entries
            if entry.commit[:SHORT_HASH_LENGTH] in branch_commits
        ],
        history,
        warnings,
    )


def _build_point(entry: StoreEntry, history_index: int) -> TimelinePoint:
    point_fields = entry.subject, entry.date[:10], "; ".join(entry.machine.values()), history_index
    return TimelinePoint(
        f"git:{entry.commit}",
        entry.commit[:SHORT_HASH_LENGTH],
        *point_fields,
        entry.failure,
        entry.command,
    )


class _SeriesBuilder:
    """An iterable of each case's series and changes.

    `entries` has one entry per timeline point, and `point_indices` maps each commit hash to its
    index. `link_machine_ids` maps each link to the ID of the machine type that measured it.
    """

    def __init__(
        self,
        entries: list[StoreEntry],
        link_machine_ids: dict[Link, int],
        point_indices: dict[str, int],
        metric: Metric,
        tolerance: float,
        since_index: int,
    ) -> None:
        self._metric, self._tolerance, self._since_index = metric, tolerance, since_index
        self._last_index = max(
            (index for index, entry in enumerate(entries) if not entry.failure), default=0
        )
        self._entries, self._faults = entries, entries[self._last_index].problems
        self._case_ids: dict[str, int] = {}
        self._get_case_ids = cache(self._assign_case_ids)
        self._get_case_ids(entries[self._last_index].values.names + tuple(self._faults))
        endpoints = [
            (point_indices[link.before], point_indices[link.after]) for link in link_machine_ids
        ]
        link_keys = [
            (*pair, machine_id)
            for pair, machine_id in zip(endpoints, link_machine_ids.values(), strict=True)
        ]
        ratio_rows = self._concatenate_tables(
            [link.ratios for link in link_machine_ids], link_keys, 7
        )
        value_rows = self._concatenate_tables(
            [entry.values for entry in entries], [(index,) for index in range(len(entries))], 3
        )
        self._step_alpha = (
            STEP_ALPHA_FRACTION * ALPHA / max(1, int(ratio_rows[:, 4:6].any(axis=1).sum()))
        )
        self._ratios_by_case, self._values_by_case = (
            self._split_by_case(ratio_rows),
            self._split_by_case(value_rows),
        )
        self._output_mismatches = {
            (name, *pair)
            for link, pair in zip(link_machine_ids, endpoints, strict=True)
            for name in link.differing
        }

    def __iter__(self) -> Iterator[tuple[CaseSeries, list[TimelineChange]]]:
        for name, ratio_rows, value_rows in zip(
            self._case_ids, self._ratios_by_case, self._values_by_case, strict=True
        ):
            values_by_index = dict(
                zip(value_rows[:, 0].astype(int).tolist(), value_rows[:, 1].tolist(), strict=True)
            )
            total_change = ComparisonRow(name, "added", after=values_by_index.get(self._last_index))
            if len(ratio_rows):
                series, level_changes = self._fit_series(total_change, ratio_rows, values_by_index)
            else:
                last_row = value_rows[-1:, :].T
                series = CaseSeries(
                    total_change, last_row[0].astype(int), 0 * last_row[0], last_row[1]
                )
                level_changes = []
            if self._since_index >= self._last_index:  # There are no later points to compare.
                series = replace(
                    series, total_change=replace(total_change, verdict="same", **_UNIT_RATIO_FIELDS)
                )
            if name in self._faults:
                verdict, message = self._faults[name]
                note = f"since {self._find_first_failing_commit(name)}: {message}"
                total_change = ComparisonRow(name, verdict, note=note)  # type: ignore[arg-type]
            elif self._last_index not in values_by_index:
                total_change = replace(series.total_change, verdict="removed")
            else:
                total_change = series.total_change
            yield (
                replace(series, total_change=total_change),
                [self._build_change(name, level_change) for level_change in level_changes],
            )

    def _find_first_failing_commit(self, name: str) -> str:
        """Return the short hash of the earliest commit since which case `name` always has a fault.

        Commits that do not build or load are ignored.
        """
        runnable_entries = (entry for entry in reversed(self._entries) if not entry.failure)
        *_, earliest_entry = takewhile(lambda entry: name in entry.problems, runnable_entries)
        return earliest_entry.commit[:SHORT_HASH_LENGTH]

    def _fit_series(
        self, total_change: ComparisonRow, ratio_rows: np.ndarray, values_by_index: dict[int, float]
    ) -> tuple[CaseSeries, list[LevelChange]]:
        """Fit a `Chain` to one case's `ratio_rows`, and return its series and level changes.

        The columns of `ratio_rows` are the before index, after index, machine ID, log ratio,
        standard error and round count. The returned series holds `total_change`, updated with the
        fitted ratio and verdict if any linked commit follows `self._since_index`.
        """
        alpha = ALPHA / len(self._case_ids)
        (before, after, machine_ids), (log_ratio, standard_errors, round_counts) = (
            ratio_rows.T[:3].astype(int),
            ratio_rows.T[3:],
        )
        links = LinkArrays(before, after, log_ratio, standard_errors, round_counts, machine_ids)
        chain = Chain(links, self._tolerance, self._step_alpha, (1 - STEP_ALPHA_FRACTION) * alpha)
        if chain.commit_indices[-1] > self._since_index:
            log_ratio, half_width = chain.estimate_total_change(self._since_index, alpha)
            low, high = (
                convert_log_to_ratio(log_ratio - half_width),
                convert_log_to_ratio(log_ratio + half_width),
            )
            verdict = classify_interval(low, high, self._tolerance, self._metric.higher_is_better)
            ratio_fields = {
                "ratio": convert_log_to_ratio(log_ratio),
                "ratio_low": low,
                "ratio_high": high,
            }
            total_change = replace(total_change, verdict=verdict, **ratio_fields)  # type: ignore[arg-type]
        values = np.array(
            [values_by_index.get(index, np.nan) for index in chain.commit_indices.tolist()]
        )
        return CaseSeries(
            total_change,
            chain.commit_indices,
            chain.cumulative_log_ratios,
            values,
            chain.unlinked_indices.tolist(),
        ), chain.changes

    def _build_change(self, name: str, level_change: LevelChange) -> TimelineChange:
        is_worse = (level_change.log_ratio > 0) != self._metric.higher_is_better
        output_differs = (name, level_change.before, level_change.last) in self._output_mismatches
        return TimelineChange(
            name, level_change, "slower" if is_worse else "faster", output_differs=output_differs
        )

    def _assign_case_ids(self, names: tuple[str, ...]) -> np.ndarray:
        """Return the integer ID of each of `names`, assigning the next ID to each new name."""
        return np.array([self._case_ids.setdefault(name, len(self._case_ids)) for name in names])

    def _concatenate_tables(
        self, tables: list[CaseValues], keys: Sequence[tuple[int, ...]], column_count: int
    ) -> np.ndarray:
        """Concatenate `tables`, and prefix each row with its case ID and its table's key.

        `keys` has one tuple per table. `column_count` is the width of the result, which is needed
        if `tables` is empty.
        """
        arrays = [
            np.column_stack(
                [self._get_case_ids(table.names), np.tile(key, (len(table.names), 1)), table.rows]
            )
            for table, key in zip(tables, keys, strict=True)
        ]
        return np.concatenate([np.zeros((0, column_count)), *arrays])

    def _split_by_case(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split `rows` into one array per case ID, and drop the ID column."""
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        end_indices = np.searchsorted(rows[:, 0], np.arange(len(self._case_ids)), "right")
        return np.split(rows[:, 1:], end_indices)[:-1]
