"""Formats a run as strict JSON in google_benchmark's schema."""

import json
import math
from typing import Any

from jaxbench.results.rows import DETAIL_KEYS, NS_PER_UNIT, Row, Run


def format_json(run: Run) -> str:
    return format_json_header(run.context) + ",".join(map(format_json_row, run.rows)) + "\n  ]\n}\n"


def format_json_header(context: dict[str, Any]) -> str:
    """Return the JSON text that precedes the first row."""
    text = json.dumps(context, indent=2).replace("\n", "\n  ")
    return f'{{\n  "context": {text},\n  "benchmarks": ['


def format_json_row(row: Row) -> str:
    # Write one field per line, so that a list of hundreds of samples takes a single line.
    lines = (
        f"\n      {json.dumps(key)}: {json.dumps(_replace_non_finite(value), allow_nan=False)}"
        for key, value in _build_row_fields(row).items()
    )
    return f"\n    {{{','.join(lines)}\n    }}"


def _replace_non_finite(value: Any) -> Any:
    """Return None for NaN and infinity, which strict JSON forbids, and `value` otherwise."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _build_row_fields(row: Row) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "name": row.full_name,
        "family_index": row.family_index,
        "per_family_instance_index": row.instance_index,
        "run_name": row.name,
        "run_type": "aggregate" if row.aggregate else "iteration",
        "repetitions": row.repetitions,
        "threads": 1,
    }
    if row.aggregate:
        fields["aggregate_name"] = row.aggregate
        fields["aggregate_unit"] = "percentage" if row.is_fraction else "time"
    else:
        fields["repetition_index"] = row.repetition_index
    if row.error is not None:
        fields |= {"error_occurred": True, "error_message": row.error}
    if row.skip is not None:
        fields |= {"skipped": True, "skip_message": row.skip}
    fields |= _build_time_fields(row)
    fields |= row.counters
    if row.label:
        fields["label"] = row.label
    if row.details:
        fields["jaxbench"] = {key: getattr(row.details, key) for key in DETAIL_KEYS}
        for key in ("fault", "backward_program", "handoff_ns"):
            if fields["jaxbench"][key] is None:
                del fields["jaxbench"][key]
    return fields


def _build_time_fields(row: Row) -> dict[str, Any]:
    if row.real_ns is None or row.cpu_ns is None:
        # google_benchmark also writes zeros for a failed or skipped row, because its compare.py
        # requires these keys in every row.
        return {"iterations": 0, "real_time": 0, "cpu_time": 0, "time_unit": row.time_unit}
    if row.aggregate == "RMS":
        return {"rms": row.cpu_ns}
    scale = 1 if row.is_fraction else NS_PER_UNIT[row.time_unit]
    real_time, cpu_time = row.real_ns / scale, row.cpu_ns / scale
    if row.aggregate == "BigO":
        time_fields = {
            "cpu_coefficient": cpu_time,
            "real_coefficient": real_time,
            "big_o": row.big_o,
        }
    else:
        time_fields = {"iterations": row.iterations, "real_time": real_time, "cpu_time": cpu_time}
    return time_fields | {"time_unit": row.time_unit}
