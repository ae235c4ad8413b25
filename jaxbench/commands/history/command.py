"""The `history` command reads a store or a directory of saved runs into a timeline."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from jaxbench.analysis.metrics import Metric, find_metric, make_metric
from jaxbench.commands.history.timeline import Timeline, TimelinePoint
from jaxbench.commands.history.timeline_of_runs import build_run_timeline, summarize_run
from jaxbench.commands.history.timeline_of_store import SinceIndexFinder, build_store_timeline
from jaxbench.errors import UsageError
from jaxbench.formats.read import read_run
from jaxbench.formats.store import SHORT_HASH_LENGTH, Store
from jaxbench.sides.git import resolve_commit
from jaxbench.sides.history import list_first_parent_commits
from jaxbench.stats.verdicts import DEFAULT_TOLERANCE
from jaxbench.text import MAX_LISTED_ITEMS, format_count, format_list, print_message

MIN_HASH_LENGTH = 4  # the shortest prefix of a commit hash that --since and --until accept


def read_timeline(
    path: str,
    since: str | None = None,
    until: str | None = None,
    metric: str | None = None,
    better: str | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
) -> Timeline:
    """Return the timeline of the store or saved runs in the directory `path`.

    The other parameters are the flags of `jaxbench history`. A skipped file adds a warning.
    """
    if not (directory := Path(path).expanduser()).is_dir():
        raise UsageError(
            f"{path} is not a directory; pass the --store of track, or a directory of saved runs"
        )
    store, find_start_index = Store(directory), partial(_find_start_index, since)
    store.refresh()
    skip_reasons = [f"{file} is corrupt: {cause}" for file, cause in store.read_errors.items()]
    if store.entries:
        timeline = build_store_timeline(
            store, tolerance, find_start_index, _find_tip(store, until) if until else ""
        )
        if run_files := [
            str(file) for file in store.unrecognized_files if b'"benchmarks"' in file.read_bytes()
        ]:
            skip_reasons.append(
                f"{format_list(run_files, 3)}, because saved runs cannot be combined with a store"
            )
        requested_metric = make_metric(metric or timeline.metric.name, better=better)
        if requested_metric.name != timeline.metric.name or (
            better and requested_metric != timeline.metric
        ):
            raise UsageError(
                f"the store contains only {timeline.metric.name}, the metric that track measured; "
                "omit --metric and --better"
            )
    elif skip_reasons:
        raise UsageError(f"no entry of the store can be read: {format_list(skip_reasons, 3, '; ')}")
    elif until:
        raise UsageError("--until requires a store, and cannot be used with saved runs")
    else:
        timeline, skip_reasons = _read_run_timeline(
            store, metric or "real_time", better, tolerance, find_start_index
        )
    warnings = [f"Skipped: {reason}." for reason in skip_reasons[:MAX_LISTED_ITEMS]]
    if unlisted_reasons := skip_reasons[MAX_LISTED_ITEMS:]:
        warnings.append(
            "Also skipped, and listed on standard error: "
            f"{format_count(len(unlisted_reasons), 'file')}."
        )
    for reason in unlisted_reasons:
        print_message(reason)
    return replace(timeline, warnings=warnings + timeline.warnings)


def _read_run_timeline(
    store: Store,
    metric_name: str,
    better: str | None,
    tolerance: float,
    find_start_index: SinceIndexFinder,
) -> tuple[Timeline, list[str]]:
    """Return the timeline of the runs in `store.directory`, and a message per skipped file."""
    directory, dated_runs, skip_reasons = store.directory, [], []
    metric: Metric | None = None
    for file in store.unrecognized_files:
        try:
            run = read_run(str(file))
        except UsageError as error:
            skip_reasons.append(str(error))
            continue
        try:
            metric = find_metric(metric_name, [run], better)
            dated_runs.append(summarize_run(run, file, str(file.relative_to(directory)), metric))
        except UsageError as error:
            skip_reasons.append(f"{file}: {str(error).rstrip('.')}")
    if not dated_runs or not metric:
        causes = f": {format_list(skip_reasons, 3, '; ')}" if skip_reasons else ""
        raise UsageError(
            f"{directory} contains no entry from track and no usable JSON from run{causes}"
        )
    return build_run_timeline(
        str(directory), dated_runs, metric, tolerance, find_start_index
    ), skip_reasons


def _find_tip(store: Store, until: str) -> str:
    """Return the short hash of the last stored commit at or before the revision `until`."""
    stored_commits, revision = {entry.commit for entry in store.entries}, until.removeprefix("git:")
    commits = [commit for commit in stored_commits if commit.startswith(revision)]
    commits = commits if len(commits) == 1 and len(revision) >= MIN_HASH_LENGTH else []
    with suppress(UsageError):
        commits = list_first_parent_commits(Path.cwd(), revision)[0]
    if not (stored_ancestors := [commit for commit in commits if commit in stored_commits]):
        raise UsageError(
            f"--until {until} names no commit at or after a stored commit; "
            "pass a commit that track has measured, or a descendant of one"
        )
    return stored_ancestors[-1][:SHORT_HASH_LENGTH]


def _find_start_index(
    since: str | None, points: list[TimelinePoint], commit_chain: list[str]
) -> int:
    """Return the index in `points` at which the report starts.

    The result is the index of the run whose file is `since`, or else of the last successful point
    at or before the revision `since`. It is 0 if `since` is not set or all of those points failed.
    `commit_chain` lists a store's short commit hashes, oldest first, and is empty for saved runs.
    """
    if not since:
        return 0
    revision = since.removeprefix("git:")
    for index, point in enumerate(points):
        # For saved runs, `since` may be the path of a run's file.
        if not commit_chain and f"/{since}".endswith(f"/{point.label}"):
            return index
    commits = commit_chain or [
        point.side.removeprefix("git:")[:SHORT_HASH_LENGTH] for point in points
    ]
    hash_prefix = revision[:SHORT_HASH_LENGTH] if len(revision) >= MIN_HASH_LENGTH else "\0"
    with suppress(UsageError):
        hash_prefix = resolve_commit(Path.cwd(), revision)[:SHORT_HASH_LENGTH]
    matching_commits = {commit for commit in commits if commit.startswith(hash_prefix)}
    if len(matching_commits) != 1:
        raise UsageError(
            f"--since {since} names {format_count(len(matching_commits), 'commit')} of this "
            "history; pass a revision that identifies exactly one"
        )
    since_history_index = commits.index(matching_commits.pop())
    earlier_indices = [
        index
        for index, point in enumerate(points)
        if point.history_index <= since_history_index and not point.failure
    ]
    if since_history_index < points[0].history_index:
        raise UsageError(
            f"--since {since} comes before the first commit that was measured; "
            "pass a later revision, or omit --since"
        )
    return earlier_indices[-1] if earlier_indices else 0
