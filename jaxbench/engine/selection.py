"""Builds the tasks of one shard from the cases that the bench files define."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxbench.errors import UsageError, suggest_choice
from jaxbench.protocol import SCRIPT_ROW, CallPattern, CaseDescriptor, CaseMetadata, Prepare
from jaxbench.results.origin import Origin, hash_json
from jaxbench.results.record import CaseRecord, Record
from jaxbench.results.rows import BACKWARD_AXES, BACKWARD_SUFFIX, COMPILE_METRICS
from jaxbench.sides.launch import LaunchConfigs
from jaxbench.sides.targets import NameFilter


@dataclass(eq=False)
class Task:
    """One case to measure in all variants that define it. It becomes one row of the report."""

    descriptor: CaseDescriptor
    case: CaseRecord
    launch_configs: LaunchConfigs
    case_names: dict[int, str]  # maps variant index to the case's name, if that variant defines it
    overhead_seconds: float = 0  # the time that the latest process took to prepare the case
    # The wall time of all trials of this invocation, and the part of it that was spent on samples.
    spent_seconds: float = 0
    sampled_seconds: float = 0
    # By variant index, from the first process that watched the calls.
    patterns: dict[int, CallPattern] = field(default_factory=dict)
    is_backward: bool = False  # the row times the backward pass of the cases in `case_names`

    def derive_backward_task(self) -> "Task":
        """Return a new task for the backward pass of this task's case."""
        name, axes = self.case.name + BACKWARD_SUFFIX, self.case.axes | BACKWARD_AXES
        case = CaseRecord(name, self.case.family, axes, [CaseMetadata() for _ in self.case_names])
        descriptor = replace(self.descriptor, name=name, axes=axes)
        return Task(descriptor, case, self.launch_configs, {**self.case_names}, is_backward=True)

    def get_metadata(self, variant_index: int) -> CaseMetadata:
        metadata = self.case.metadata[variant_index]
        assert metadata
        return metadata

    def build_request(
        self, variant_index: int, cache_directory: str | None, **fields: Any
    ) -> Prepare:
        """Return the request that prepares the case in one variant, with the given `fields`."""
        metric = self.launch_configs[variant_index].probe_config.metric
        return Prepare(
            self.case_names[variant_index],
            cache_directory,
            measures_compilation=metric in COMPILE_METRICS,
            is_backward=self.is_backward,
            **fields,
        )

    @property
    def is_whole_script(self) -> bool:
        return self.descriptor.capture_key == SCRIPT_ROW

    @property
    def has_failed(self) -> bool:
        return any(metadata and metadata.error is not None for metadata in self.case.metadata)

    def disable_sharing(self, reason: str) -> None:
        """Switch to a separate process per variant, and discard the existing samples.

        The report shows `reason`.
        """
        case, self.spent_seconds, self.sampled_seconds = self.case, 0, 0
        case.is_shared = case.is_identical = case.stopped_early = False
        case.separation_reason, case.trials = reason, []


def select_grid_tasks(
    loaded_files: Sequence[tuple[LaunchConfigs, Mapping[int, list[CaseDescriptor]]]],
    name_filter: NameFilter,
    record: Record,
) -> list[Task]:
    """Return the tasks of all shards that match `name_filter` and have all of the tuned axes.

    Also store the cases of the current shard in `record`. Each item of `loaded_files` holds the
    launch configs of one bench file, and that file's cases by variant index.
    """
    all_cases = [
        case
        for _, cases_by_variant in loaded_files
        for cases in cases_by_variant.values()
        for case in cases
    ]
    axes = list(dict.fromkeys(axis for case in all_cases for axis in case.axes))
    for axis in (
        name
        for name in (*loaded_files[0][0][0].script.axes, *record.tuned_axes)
        if name not in axes
    ):
        raise UsageError(f"no family has an axis named {axis}.{suggest_choice(axis, axes)}")
    tasks = [
        task
        for configs, cases_by_variant in loaded_files
        for task in _match_cases(configs, cases_by_variant)
    ]
    tasks = [task for task in tasks if task.case.axes.keys() >= set(record.tuned_axes)]
    if all_cases and not tasks and record.tuned_axes:
        raise UsageError(
            f"no family has all of the axes {', '.join(record.tuned_axes)}; "
            "pass the axes of one family to --over"
        )
    name_filter.require_match([task.case.name for task in tasks])
    tasks_by_name: dict[str, Task] = {}
    for task in (task for task in tasks if name_filter.matches(task.case.name)):
        if (existing_task := tasks_by_name.setdefault(task.case.name, task)) is not task:
            file_names = f"{existing_task.launch_configs[0].file} and {task.launch_configs[0].file}"
            raise UsageError(
                f"{file_names} both define {task.case.name}; rename one of the families"
            )
    # Count the rows of all shards. The multiple-comparison correction uses this count, so a shard's
    # confidence intervals remain valid after the shards are merged.
    record.grid_row_count = sum(len(task.case_names) > 1 for task in tasks_by_name.values())
    if record.is_paired and not record.grid_row_count:
        name, task = next(iter(tasks_by_name.items()))
        hint = (
            suggest_choice(name, [case.name for case in loaded_files[0][1][0][:500]])
            if 1 in task.case_names
            else ""
        )
        record.warnings.append(
            f"The sides have no case name in common; only one side defines {name}.{hint}"
        )
    assign_shard(
        [task.descriptor for task in tasks_by_name.values()],
        record.origin,
        record.has_rounds,
        record.tuned_axes,
    )
    record.cases = [tasks_by_name[name].case for name in record.origin.positions]
    return list(tasks_by_name.values())


def assign_shard(
    cases: Sequence[CaseDescriptor],
    origin: Origin,
    has_rounds: bool = False,
    variant_axes: Sequence[str] = (),
) -> None:
    """Select the cases that belong to the shard `origin.shard`, and store them in `origin`.

    `origin.positions` maps each selected name to its index in `cases`. Also store the digest and
    the count of all `cases`. `variant_axes` are the axes whose values are compared with each other;
    the default is "impl". `has_rounds` is set for a command that computes no complexity fits.
    """
    shard_number, shard_count = origin.shard
    unit_indices: dict[str, int] = {}
    origin.positions = {}
    origin.selection, origin.total = hash_json([case.name for case in cases]), len(cases)
    for case_index, case in enumerate(cases):
        # Cases that differ only in `variant_axes`, or that belong to one complexity fit, must run
        # on the same machine, so they form one unit.
        unit_key = case.name
        for axis in variant_axes or ["impl"]:
            unit_key = unit_key.replace(f"/{axis}:{case.axes.get(axis)}", "", 1)
        unit_key = case.family if case.fits_complexity and not has_rounds else unit_key
        unit_index = unit_indices.setdefault(unit_key, len(unit_indices))
        # Assign the units round-robin, and start each cycle one shard later. Otherwise the same
        # shard could always get the largest value of an axis.
        if (unit_index + unit_index // shard_count) % shard_count == shard_number - 1:
            origin.positions[case.name] = case_index


def _match_cases(
    launch_configs: LaunchConfigs, cases_by_variant: Mapping[int, list[CaseDescriptor]]
) -> list[Task]:
    """Return one task per case name, with the matching case of each variant.

    The axes that select a side are removed from the names before the names are matched. A case that
    lacks one of these axes is omitted.
    """
    side_axes, tasks = launch_configs[0].side.axis, {}
    for index in sorted(cases_by_variant, reverse=True):
        for descriptor in (
            case for case in cases_by_variant[index] if side_axes.keys() <= case.axes.keys()
        ):
            name = descriptor.name
            for axis in side_axes:
                name = name.replace(f"/{axis}:{descriptor.axes[axis]}", "", 1)
            if name not in tasks:
                axes = {
                    axis: label for axis, label in descriptor.axes.items() if axis not in side_axes
                }
                case = CaseRecord(name, descriptor.family, axes, [None] * len(launch_configs))
                tasks[name] = Task(
                    replace(descriptor, name=name, axes=axes), case, launch_configs, {}
                )
            tasks[name].case_names[index], tasks[name].case.metadata[index] = (
                descriptor.name,
                CaseMetadata(),
            )
    # If axes select the sides, omit each family in which no case has both sides, unless that would
    # omit every family.
    paired_families = {task.case.family for task in tasks.values() if len(task.case_names) > 1}
    return [
        task
        for task in tasks.values()
        if not (side_axes and paired_families) or task.case.family in paired_families
    ]
