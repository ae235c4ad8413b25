"""The `track` command measures commits against each other and stores the ratios."""

import shlex
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from jaxbench.commands.bisect.command import create_point_comparator
from jaxbench.commands.history.timeline_of_store import build_commit_history
from jaxbench.commands.options import ComparisonOptions
from jaxbench.commands.track.policy import Tracker, TrackingPlan
from jaxbench.errors import UsageError
from jaxbench.formats.destination import Destination
from jaxbench.formats.store import SHORT_HASH_LENGTH, Store, StoreEntry
from jaxbench.redaction import redact_arguments
from jaxbench.results.origin import describe_differences
from jaxbench.sides.git import find_repository, resolve_commit, run_git
from jaxbench.sides.history import CommitHistory, list_first_parent_commits, warn_if_uncommitted
from jaxbench.sides.targets import get_target_directory
from jaxbench.text import print_message


@dataclass(frozen=True, kw_only=True)
class TrackOptions(ComparisonOptions):
    store: str  # the directory that holds the results
    revisions: str = "HEAD"  # one revision, or a range A..B that includes A
    every: int | None = None  # the distance between the commits that are measured first
    step_budget: float | None = None  # the time limit for an inconclusive comparison, in seconds


def add_commits(options: TrackOptions) -> list[StoreEntry]:
    """Measure the commits of `options.revisions`, and return the entries added to the store."""
    repository = find_repository(get_target_directory(options.target), Path.cwd())
    commits, start_index = list_first_parent_commits(repository, options.revisions)
    create_entry = partial(_create_empty_entry, options, repository)
    store = Store(Path(options.store).expanduser())
    store.refresh()
    for file, cause in store.read_errors.items():
        print_message(f"{file} is corrupt, and is skipped: {cause}")
    _require_compatible_store(store, create_entry(commits[-1]), commits, repository)
    if options.revisions == "HEAD":
        warn_if_uncommitted(repository)
    store.directory.mkdir(parents=True, exist_ok=True)
    # Fail before measuring if the store's directory is not writable.
    Destination(store.directory / "entry")
    history = CommitHistory(f"git:{commits[start_index]}", f"git:{commits[-1]}", [], repository)
    tracking_plan = TrackingPlan(
        commits, start_index, options.every, options.tolerance, options.step_budget
    )
    with create_point_comparator(history, options) as comparator:
        tracker = Tracker(store, comparator, tracking_plan, create_entry)
        try:
            tracker.track_commits()
        except KeyboardInterrupt:
            print_message("the same command continues from the last commit that was added")
            raise
    return tracker.added_entries


def _require_compatible_store(
    store: Store, new_entry: StoreEntry, commits: list[str], repository: Path
) -> None:
    """Raise UsageError if `new_entry` cannot be added to `store`.

    That is the case if the metric options differ, or if `repository` is a shallow clone and no
    stored commit is in `commits`, the first-parent history to measure. A different case selection
    or a divergent history causes a warning instead.
    """
    if not store.entries:
        return
    if differences := describe_differences(
        store.entries[0].metric_options, new_entry.metric_options
    ):
        raise UsageError(
            f"the store was measured with another {differences[0]}; "
            "use the store's setting, or pass a different --store"
        )
    if (stored_selection := store.entries[-1].selection_arguments) != new_entry.selection_arguments:
        print_message(
            f"the store's commits were measured with {shlex.join(stored_selection)}, "
            "and are not measured again"
        )
    tip = build_commit_history(store.entries)[-1]
    if commits[-1] == resolve_commit(repository, "HEAD") and tip not in {
        commit[:SHORT_HASH_LENGTH] for commit in commits
    }:
        print_message(
            f"the store's history ends at {tip}, which is not in the history of HEAD; "
            "history --until HEAD excludes it"
        )
    if {entry.commit for entry in store.entries}.isdisjoint(commits):
        if run_git(repository, "rev-parse", "--is-shallow-repository") == "true":
            raise UsageError(
                "this shallow clone has none of the store's commits; run git fetch --unshallow"
            )
        print_message(
            "none of the store's commits is a first-parent ancestor of the requested commit, "
            "so no ratio connects them yet"
        )


def _create_empty_entry(options: TrackOptions, repository: Path, commit: str) -> StoreEntry:
    """Return a store entry for `commit` that has metadata but no measurements."""
    log_output = run_git(repository, "log", "-1", "--no-show-signature", "--format=%cI%n%s", commit)
    date, _, subject = log_output.partition("\n")
    metric = None if options.metric == "real_time" else options.metric
    flag_values = {"--build": options.build, "--metric": metric, "--better": options.better}
    arguments = [f"{flag}={value}" for flag, value in flag_values.items() if value]
    if options.same_bench:
        arguments.append("--same-bench")
    command = ["jaxbench", "bisect", options.target, *redact_arguments(arguments), *options.flags]
    timestamp = datetime.now(UTC).isoformat(timespec="milliseconds")
    metric_settings = options.metric, options.better or "", options.cold
    return StoreEntry(
        commit, subject, date, timestamp, [], options.target, command, *metric_settings
    )
