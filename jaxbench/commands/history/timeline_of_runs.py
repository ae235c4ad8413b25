"""Build a timeline from saved runs. The runs are not paired, so every change is unconfirmed."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxbench.analysis.cases import CaseFault, group_rows_by_case
from jaxbench.analysis.comparison import ComparisonRow
from jaxbench.analysis.metrics import Metric
from jaxbench.commands.history.change_points import MIN_SEGMENT_RUNS, detect_steps
from jaxbench.commands.history.store_entries import describe_machine
from jaxbench.commands.history.timeline import (
    CaseSeries,
    Timeline,
    TimelineChange,
    TimelinePoint,
    convert_log_to_ratio,
    list_changes_since,
)
from jaxbench.commands.history.timeline_of_store import SinceIndexFinder
from jaxbench.errors import UsageError
from jaxbench.formats.store import SHORT_HASH_LENGTH, CaseValues
from jaxbench.results.record import ZERO_SUBSTITUTE
from jaxbench.results.rows import Run
from jaxbench.stats.chain import LevelChange

# The formats that google_benchmark used before it adopted ISO 8601.
_LEGACY_DATE_FORMATS = ("%Y/%m/%d-%H:%M:%S", "%m/%d/%y %H:%M:%S")


class DatedRun(NamedTuple):
    """The parts of a saved run that a timeline uses."""

    timestamp: datetime
    point: TimelinePoint
    values: CaseValues
    faults: dict[str, CaseFault]


def summarize_run(run: Run, file: Path, label: str, metric: Metric) -> DatedRun:
    """Return the timestamp, timeline point, values of `metric` and faults of `run`.

    A case's value is the median of its per-process values. A zero becomes `ZERO_SUBSTITUTE` if
    `metric.may_be_zero` is true. Any other value that is not positive is omitted.
    """
    timestamp, cases = _parse_timestamp(run.context.get("date")), group_rows_by_case(run)
    git_state = (run.context.get("jaxbench") or run.context).get("git")
    commit = (
        git_state.get("revision")
        if isinstance(git_state, dict) and not git_state.get("dirty")
        else None
    )
    side = f"git:{commit}" if commit else f"saved:{file}"
    machine = "; ".join(describe_machine(run.context).values()) or "not recorded"
    # The allocator changes times as another machine would, and version 0.4 had another default.
    controls = run.context.get("jaxbench", {}).get("controls")
    if isinstance(controls, dict) and controls.get("allocator") == "steady":
        machine += "; steady allocator"
    subject = f"at commit {str(commit)[:SHORT_HASH_LENGTH]}" if commit else ""
    faults = {name: fault for name, case in cases.items() if (fault := case.fault)}
    case_values = (
        (name, case.compute_values(metric)) for name, case in cases.items() if name not in faults
    )
    zero_substitute = ZERO_SUBSTITUTE if metric.may_be_zero else 0
    medians = (
        (name, statistics.median(values) or zero_substitute)
        for name, values in case_values
        if values
    )
    positive_medians = {name: median for name, median in medians if median > 0}
    point = TimelinePoint(side, label, subject, timestamp.date().isoformat(), machine, 0)
    return DatedRun(timestamp, point, CaseValues.from_mapping(positive_medians, 1), faults)


def _parse_timestamp(date: object) -> datetime:
    """Parse the `date` of a run's context, assuming UTC if it has no time zone."""
    if not date:
        raise UsageError("the run has no context.date, which history requires to order the runs")
    for date_format in (None, *_LEGACY_DATE_FORMATS):
        try:
            timestamp = (
                datetime.strptime(str(date), date_format)
                if date_format
                else datetime.fromisoformat(str(date))
            )
        except ValueError:
            continue
        return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
    raise UsageError(f"the run's date must be in ISO 8601 format; got {date!r}")


def build_run_timeline(
    title: str,
    dated_runs: Iterable[DatedRun],
    metric: Metric,
    tolerance: float,
    find_since_index: SinceIndexFinder,
) -> Timeline:
    """Return the timeline of `dated_runs` in date order, with the steps detected in each case."""
    runs = sorted(dated_runs, key=lambda run: (run.timestamp, run.point.label))
    points = [replace(run.point, history_index=index) for index, run in enumerate(runs)]
    since_index, last_index = find_since_index(points, []), len(runs) - 1
    observations_by_case: dict[str, list[tuple[int, float]]] = defaultdict(list)
    observations_by_case.update((name, []) for name in (*runs[-1].values.names, *runs[-1].faults))
    for index, run in enumerate(runs):
        for name, value in zip(run.values.names, run.values.rows[:, 0].tolist(), strict=True):
            observations_by_case[name].append((index, value))
    total_value_count, series, changes = sum(map(len, observations_by_case.values())), [], []
    machine_ids = np.unique([point.machine for point in points], return_inverse=True)[1]
    for name, observations in observations_by_case.items():
        point_indices, values = np.array(observations).reshape(-1, 2).T
        point_indices, log_values = point_indices.astype(int), np.log(values)
        steps = list(
            _find_steps(
                point_indices, log_values, machine_ids[point_indices], tolerance, total_value_count
            )
        )
        changes += [
            TimelineChange(name, step, "unconfirmed", _format_step_note(points, step))
            for step in steps
        ]
        ratio = convert_log_to_ratio(
            math.fsum(step.log_ratio for step in steps if step.last > since_index)
        )
        if fault := runs[-1].faults.get(name):
            total_change = ComparisonRow(name, fault[0], note=fault[1])
        elif point_indices[-1] < last_index:
            total_change = ComparisonRow(name, "removed", ratio=ratio)
        else:
            total_change = ComparisonRow(
                name,
                "unconfirmed",
                after=float(values[-1]) if values[-1] > ZERO_SUBSTITUTE else 0,
                ratio=ratio,
            )
        series.append(CaseSeries(total_change, point_indices, log_values - log_values[:1], values))
    notes = [
        f"Detecting a step requires {MIN_SEGMENT_RUNS} runs from one machine type on each side."
    ]
    changes = list_changes_since(changes, metric, since_index)
    return Timeline(
        title, metric, tolerance, points, since_index, series, changes, False, [], notes
    )


def _find_steps(
    point_indices: np.ndarray,
    log_values: np.ndarray,
    machine_ids: np.ndarray,
    tolerance: float,
    total_value_count: int,
) -> Iterator[LevelChange]:
    """Yield the steps in `log_values`, detected separately for each machine type.

    `point_indices` and `machine_ids` hold the timeline index and the machine type of each value. If
    steps on several machine types overlap and have the same sign, yield only the step that spans
    the fewest points.
    """
    steps = []
    for machine_id in np.unique(machine_ids):
        run_indices = point_indices[machine_ids == machine_id].tolist()
        for index, log_ratio in detect_steps(
            log_values[machine_ids == machine_id], tolerance, total_value_count
        ):
            steps.append(
                LevelChange(
                    "step",
                    run_indices[index - 1],
                    run_indices[index],
                    run_indices[index],
                    log_ratio,
                    None,
                )
            )
    kept_steps: list[LevelChange] = []
    for step in sorted(steps, key=lambda step: step.last - step.before):
        overlapping_steps = (
            kept_step
            for kept_step in kept_steps
            if kept_step.before < step.last and step.before < kept_step.last
        )
        if not any(kept_step.log_ratio * step.log_ratio > 0 for kept_step in overlapping_steps):
            kept_steps.append(step)
            yield step


def _format_step_note(points: list[TimelinePoint], step: LevelChange) -> str:
    is_same_commit = points[step.before].side == points[step.last].side
    return (
        "both runs are of the same commit, so the code is not the cause" if is_same_commit else ""
    )
