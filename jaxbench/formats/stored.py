"""Serializes records: as google_benchmark's JSON for `run`, or inside a report's JSON.

Stored keys are mapped to field names explicitly, so that renaming a field does not change the file
format. `rows.py` lists the keys of the rows of `run`.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxbench.errors import UsageError
from jaxbench.protocol import CaseMetadata, Fault, FaultKind
from jaxbench.results.origin import Origin
from jaxbench.results.record import (
    Batch,
    CandidateMetadata,
    CaseRecord,
    Record,
    Trial,
    group_trials_by_batch,
)
from jaxbench.results.rows import FORMAT_VERSION, Row, RowDetails, Run
from jaxbench.stats.paired import compute_min_rounds
from jaxbench.stats.samples import estimate_value

PAIRED_VERSION, SEARCH_VERSION = 3, 1  # the format versions of `ab` and of `tune`


def _map_keys(unchanged_keys: str, **renamed_keys: str) -> dict[str, str]:
    """Return a mapping from each stored key to its field name.

    `unchanged_keys` lists, separated by spaces, the keys that equal their field names.
    `renamed_keys` has the form `stored_key="field_name"`.
    """
    return {key: key for key in unchanged_keys.split()} | renamed_keys


_ORIGIN_KEYS = _map_keys("conditions shard selection total positions is_finished")
_FAULT_KEYS = _map_keys("kind cause")
_METADATA_KEYS = _map_keys(
    "check compile_ns program x64 matmul_precision is_guarded notes work max_error output_types "
    "watched_calls backward_program"
)
_CASE_KEYS = _map_keys(
    "name family axes note is_shared is_identical stopped_early saved_ratio process_variance",
    outputs="output_status",
    why_separate="separation_reason",
    error_share="alpha_fraction",
)
_CANDIDATE_KEYS = _map_keys(
    "is_checked identity",
    values="axis_values",
    same_as="duplicate_of",
    agrees_with="equivalence_class",
)
_BATCH_KEYS = _map_keys(
    "",
    is_trial="is_screening",
    favourite="incumbent",
    seconds="elapsed_seconds",
    starved="disturbed_names",
)
_UNUSED_BATCH_KEYS = ("handoff_ns", "threaded")
_RECORD_KEYS = _map_keys(
    "labels command metric tolerance better contexts warnings notes",
    code="fingerprints",
    borrowed="overlay_files",
    seconds="elapsed_seconds",
    grid_rows="grid_row_count",
    pairs="round_count",
)


def _serialize_fields(instance: Any, field_names: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(instance, name) for key, name in field_names.items()}


def _extract_fields(content: Mapping[str, Any], field_names: Mapping[str, str]) -> dict[str, Any]:
    """Map each field name in `field_names` to its value in `content`. Skip missing keys."""
    return {name: content[key] for key, name in field_names.items() if key in content}


def convert_to_run(record: Record, rows: list[Row] | None = None) -> Run:
    """Convert a record of `jaxbench run` to a `Run`. `rows` defaults to the record's rows."""
    context = record.contexts[0]
    origin = _serialize_fields(record.origin, _ORIGIN_KEYS) | {"code": record.fingerprints[0]}
    jaxbench_context = context.get("jaxbench", {"format_version": FORMAT_VERSION}) | {
        "origin": origin
    }
    record_rows = (row for case in record.cases for row in case.rows)
    return Run(
        context | {"jaxbench": jaxbench_context}, list(record_rows) if rows is None else rows
    )


def convert_to_record(run: Run) -> Record:
    """Convert `run` to a `Record`, and remove the stored origin from `run.context`."""
    origin_json = run.context.get("jaxbench", {}).pop("origin", None) or {"conditions": {}}
    try:
        origin, fingerprints = (
            Origin(**_extract_fields(origin_json, _ORIGIN_KEYS)),
            origin_json.get("code", {}),
        )
    except (AttributeError, TypeError):
        raise UsageError(
            'context.jaxbench.origin is invalid; expected an object with a "conditions" key'
        ) from None
    cases: dict[str, CaseRecord] = {}
    name = ""
    for row in run.rows:
        details = row.details or RowDetails()
        if row.error is not None and not details.fault:
            row = replace(row, details=replace(details, fault=_infer_fault_kind(row.error)))
        # Add a BigO or RMS row to the preceding case, so that it stays after its family's rows.
        if row.aggregate not in ("BigO", "RMS") or not name:
            name = row.name
        if name not in cases:
            cases[name] = CaseRecord(name, details.family, details.axes, [CaseMetadata()])
        cases[name].trials.append(Trial(rows=[row]))
    return Record(
        [""],
        cases=[*cases.values()],
        contexts=[run.context],
        fingerprints=[fingerprints],
        origin=origin,
    )


def _serialize_metadata(metadata: CaseMetadata) -> dict[str, Any]:
    fault = metadata.fault and _serialize_fields(metadata.fault, _FAULT_KEYS)
    return {
        "error": metadata.error,
        "skip": metadata.skip,
        "fault": fault,
        **_serialize_fields(metadata, _METADATA_KEYS),
    }


def _serialize_header(record: Record, version: int) -> dict[str, Any]:
    """Return the top-level keys that the formats of `ab` and `tune` have in common."""
    return {
        "format_version": version,
        **_serialize_fields(record, _RECORD_KEYS),
        "is_interrupted": not record.origin.is_finished,
        "origin": _serialize_fields(record.origin, _ORIGIN_KEYS),
    }


def serialize_paired_record(record: Record) -> dict[str, Any]:
    """Return the "paired" object of an `ab` report."""
    cases = [
        _serialize_fields(case, _CASE_KEYS)
        | {"visits": [trial.samples for trial in case.trials]}
        | {"facts": [metadata and _serialize_metadata(metadata) for metadata in case.metadata]}
        for case in record.cases
    ]
    return _serialize_header(record, PAIRED_VERSION) | {"cases": cases}


def serialize_search_record(record: Record) -> dict[str, Any]:
    """Return the "search" object of a `tune` report."""

    def serialize_case(case: CaseRecord) -> dict[str, Any]:
        [metadata] = case.metadata
        # Most candidates in a large search space are never tried, so omit their metadata.
        is_tried = metadata and (case.candidate_metadata or metadata.fault)
        metadata_json = {"facts": [_serialize_metadata(metadata) if metadata and is_tried else {}]}
        candidate_json = case.candidate_metadata and _serialize_fields(
            case.candidate_metadata, _CANDIDATE_KEYS
        )
        return (
            _serialize_fields(case, _map_keys("name family axes note", outputs="output_status"))
            | metadata_json
            | {"candidacy": candidate_json}
        )

    cases = {case.name: case for case in record.cases}
    batches_json: dict[str, list[dict[str, Any]]] = {}
    for batch, trials in group_trials_by_batch(record.cases).items():
        batch_json = _serialize_fields(batch, _BATCH_KEYS) | batch.unused_fields
        batch_json |= {"values": {}, "wall_ns": {}, "counters": {}}
        for name, trial in trials.items():
            [batch_json["values"][name]] = cases[name].get_trial_samples(trial, record.metric)
            estimates = {key: estimate_value(values) for key, [values] in trial.samples.items()}
            batch_json["wall_ns"][name] = estimates.pop("real_time")
            estimates.pop("cpu_time", None)
            batch_json["counters"][name] = estimates
        batches_json.setdefault(batch.group_name, []).append(batch_json)
    search_fields = {
        "over": record.tuned_axes,
        "heats": batches_json,
        "cases": list(map(serialize_case, record.cases)),
    }
    return _serialize_header(record, SEARCH_VERSION) | search_fields


def parse_paired_record(text: str) -> Record | None:
    """Return the record in `text`, or None if `text` is not the JSON report of `ab`."""
    return _parse_record(text, "paired", PAIRED_VERSION)


def parse_search_record(text: str) -> Record | None:
    """Return the record in `text`, or None if `text` is not the JSON report of `tune`."""
    return _parse_record(text, "search", SEARCH_VERSION)


def _parse_record(text: str, key: str, max_version: int) -> Record | None:
    """Parse the JSON object under `key` in `text`. Return None if `text` has no such object.

    Raise `UsageError` if the object is invalid, or its format version exceeds `max_version`.
    """
    if not (key_match := re.search(rf'"{key}"\s*:\s*(?=\{{)', text)):
        return None
    try:
        content = json.JSONDecoder().raw_decode(text, key_match.end())[0]
        if content["format_version"] > max_version:
            raise UsageError(
                f"its format_version is {content['format_version']}, but this jaxbench supports "
                f"at most {max_version}; upgrade jaxbench"
            )
        origin = Origin(**_extract_fields(content.get("origin", {"conditions": {}}), _ORIGIN_KEYS))
        origin.is_finished = not content.get("is_interrupted")
        cases = list(map(_deserialize_case, content["cases"]))
        record = Record(**_extract_fields(content, _RECORD_KEYS), cases=cases, origin=origin)
        if key == "search":
            record.tuned_axes = content["over"]
            _deserialize_batches(content["heats"], record)
        elif content["format_version"] == 1:
            _migrate_from_version_1(record)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f'its "{key}" object is invalid or truncated ({error})') from None
    return record


def _deserialize_batches(batches_json: dict[str, list[dict[str, Any]]], record: Record) -> None:
    """Convert the batches of each group in `batches_json` to trials of the cases of `record`."""
    cases = {case.name: case for case in record.cases}
    for group_name, contents in batches_json.items():
        for index, content in enumerate(contents):
            batch = Batch(group_name, index, **_extract_fields(content, _BATCH_KEYS))
            batch.unused_fields = {
                key: content[key] for key in _UNUSED_BATCH_KEYS if key in content
            }
            for name, values in content["values"].items():
                estimates = {"real_time": content["wall_ns"][name]} | content["counters"].get(
                    name, {}
                )
                samples = {key: [[value]] for key, value in estimates.items()}
                cases[name].trials.append(Trial(samples | {record.metric: [values]}, batch))


def _deserialize_case(content: dict[str, Any]) -> CaseRecord:
    case = CaseRecord(
        **_extract_fields(content, _CASE_KEYS),
        metadata=list(map(_deserialize_metadata, content["facts"])),
        trials=list(map(Trial, content.get("visits", ()))),
    )
    if candidate_json := content.get("candidacy"):
        case.candidate_metadata = CandidateMetadata(
            **_extract_fields(candidate_json, _CANDIDATE_KEYS)
        )
    return case


def _deserialize_metadata(content: dict[str, Any] | None) -> CaseMetadata | None:
    if content is None:
        return None
    metadata = CaseMetadata(**_extract_fields(content, _METADATA_KEYS))
    if (skip_message := content.get("skip")) is not None:
        metadata.fault = Fault("skipped", skip_message, cause="Skip")
    if (error_message := content.get("error")) is not None:
        kind = "wrong" if metadata.check == "wrong" else _infer_fault_kind(error_message)
        metadata.fault = Fault(
            message=error_message,
            **_extract_fields(content.get("fault") or {"kind": kind}, _FAULT_KEYS),
        )
    return metadata


def _infer_fault_kind(message: str) -> FaultKind:
    """Infer a fault's kind from `message`, for files that store no kind, as in format version 1."""
    return "killed" if re.match(r"the process died of SIG(KILL|TERM|HUP)", message) else "raised"


def _migrate_from_version_1(record: Record) -> None:
    """Set the `alpha_fraction` and `separation_reason` of each case, which format version 1 lacks.

    `alpha_fraction` gets the value that version 1 used, so confidence intervals do not change.
    """
    min_rounds = compute_min_rounds(record.tested_row_count, 0.7)
    for case in record.cases:
        round_count = max(min_rounds, len(case.get_paired_samples(record.metric)))
        early_fraction = 0.3 * (min_rounds / round_count - min_rounds / (round_count + 1))
        case.alpha_fraction = early_fraction if case.stopped_early else 0.7
        case.separation_reason = "format version 1 predates process sharing" if case.trials else ""
