"""Merges the shards of one grid, and checks that they are complete and compatible."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxbench.errors import UsageError
from jaxbench.results.origin import describe_differences, get_backend_properties
from jaxbench.results.record import Record, find_mismatches
from jaxbench.results.rows import BACKWARD_SUFFIX
from jaxbench.text import MAX_LISTED_ITEMS, format_list

# These properties may differ between the shards of `ab`, because both sides of each ratio are
# measured on the same machine.
_HARDWARE_KEYS = ("device.kind", "device.count", "threads.cores", "threads.blas")


@dataclass(frozen=True)
class _Shard:
    """The record of one shard, and the name of the file that it was read from."""

    file_name: str
    record: Record

    def __str__(self) -> str:
        return f"shard {self.record.origin.shard_name} ({self.file_name})"

    @property
    def environment(self) -> dict[str, Any]:
        """The properties that must be equal in all shards.

        The result is empty if the shard has no cases, because it then starts no JAX back end.
        """
        record, environment = self.record, {}
        for variant_index, context in enumerate(record.contexts):
            properties = get_backend_properties(context)
            if properties and context["jaxbench"].get("git"):
                properties["git revision"] = context["jaxbench"]["git"]["revision"]
            for key in properties.keys() - (_HARDWARE_KEYS if record.is_paired else ()):
                environment[record.qualify_name(variant_index, key)] = properties[key]
        return environment


def merge_shards(named_records: Sequence[tuple[str, Record]]) -> Record:
    """Validate the shards in `named_records`, (file name, record) pairs, and return one record."""
    for file_name in (file_name for file_name, record in named_records if not record.origin.total):
        raise UsageError(
            f"{file_name} is not a shard: merge requires the JSON of run, ab or tune with --shard"
        )
    shards = sorted(
        (_Shard(*named_record) for named_record in named_records),
        key=lambda shard: shard.record.origin.shard,
    )
    records = [shard.record for shard in shards if shard.record.origin.positions]
    merged_record = _concatenate_records(records or [shards[0].record])
    _check_shards_compatible(shards, merged_record)
    _check_shards_complete(shards)
    if not merged_record.is_paired:
        machines = [
            {key: record.contexts[0].get(key) for key in ("host_name", "date")}
            for record in records
        ]
        merged_record.contexts[0]["jaxbench"]["shards"] = machines
        return merged_record
    merged_record.notes.append(
        "Merged from shards; the round count and the duration below are the maxima over the shards."
    )
    machine_types = dict.fromkeys(
        "{} with {} cores".format(properties["device.kind"], properties["threads.cores"])
        for properties in (get_backend_properties(record.contexts[1]) for record in records)
    )
    if len(machine_types) > 1:
        merged_record.warnings.append(
            f"The shards ran on different machines ({'; '.join(machine_types)}). Each ratio was "
            "measured on one machine, but times in different rows may come from different machines."
        )
    return merged_record


def _concatenate_records(records: list[Record]) -> Record:
    """Combine `records` into one record, with the cases in grid order."""
    grid_indices = {
        name: index for record in records for name, index in record.origin.positions.items()
    }
    cases = (case for record in records for case in record.cases)
    fingerprints_by_variant = zip(
        *(record.fingerprints for record in reversed(records)), strict=False
    )
    return replace(
        records[0],
        cases=sorted(
            cases, key=lambda case: grid_indices.get(case.name.removesuffix(BACKWARD_SUFFIX), 0)
        ),
        fingerprints=[
            {key: value for mapping in shard_mappings for key, value in mapping.items()}
            for shard_mappings in fingerprints_by_variant
        ],
        notes=list(dict.fromkeys(note for record in records for note in record.notes)),
        warnings=list(dict.fromkeys(warning for record in records for warning in record.warnings)),
        round_count=max(record.round_count for record in records),
        elapsed_seconds=max(record.elapsed_seconds for record in records),
        origin=replace(records[0].origin, shard=[1, 1], positions=grid_indices),
    )


def _check_shards_compatible(shards: list[_Shard], merged_record: Record) -> None:
    """Raise `UsageError` if the shards are incompatible.

    They must agree in command, shard count, conditions, case selection, code and environment.
    """
    first_shard, problems = shards[0], []
    for shard in shards[1:]:
        command_names = sorted(
            {member.record.command_name for member in (first_shard, shard)}, reverse=True
        )
        if len(command_names) > 1:
            commands_text = " and ".join(command_names)
            raise UsageError(
                f"{first_shard} and {shard} come from different commands ({commands_text}); "
                "merge only shards that the same command saved"
            )
        differences = find_mismatches(
            replace(first_shard.record, fingerprints=merged_record.fingerprints), shard.record
        )
        if shard.record.origin.shard[1] != first_shard.record.origin.shard[1]:
            differences.insert(
                0,
                f"the number of shards ({first_shard.record.origin.shard[1]} against "
                f"{shard.record.origin.shard[1]})",
            )
        if first_shard.environment and shard.environment:
            differences += sorted(describe_differences(first_shard.environment, shard.environment))
        if differences:
            problems.append(
                f"{shard} does not match {first_shard} in {'; '.join(differences)}. "
                "Rerun the shards under equal conditions"
            )
    if problems:
        raise UsageError(format_list(problems, MAX_LISTED_ITEMS, ".\n"))


def _check_shards_complete(shards: list[_Shard]) -> None:
    """Raise `UsageError` if a shard is repeated, missing, unfinished or lacks a row."""
    shard_count, files_by_index = shards[0].record.origin.shard[1], defaultdict(list)
    for shard in shards:
        files_by_index[shard.record.origin.shard[0]].append(shard.file_name)
    problems = [
        f"shard {index}/{shard_count} is repeated ({', '.join(file_names)}): pass only one file"
        for index, file_names in files_by_index.items()
        if len(file_names) > 1
    ]
    if missing_shards := [
        f"{index}/{shard_count}"
        for index in range(1, shard_count + 1)
        if index not in files_by_index
    ]:
        template = "shards {} are missing" if len(missing_shards) > 1 else "shard {} is missing"
        problems.append(template.format(format_list(missing_shards, MAX_LISTED_ITEMS)))
    for shard in shards:
        origin = shard.record.origin
        if not origin.is_finished:
            problems.append(f"{shard} is unfinished: rerun the shard with --resume")
        elif missing_rows := origin.positions.keys() - {case.name for case in shard.record.cases}:
            problems.append(f"{shard} is missing its row {min(missing_rows)}: rerun the shard")
    if problems:
        raise UsageError(format_list(problems, MAX_LISTED_ITEMS, "; "))
