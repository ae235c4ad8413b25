"""Parses the JSON of jaxbench, pytest-benchmark and any google_benchmark version, row by row."""

import json
import math
import re
from typing import Any

from jaxbench.errors import UsageError
from jaxbench.formats import read_pytest
from jaxbench.formats.read_tables import (
    TRUNCATION_NOTE,
    ParsedRun,
    get_line_number,
    mark_aggregates,
)
from jaxbench.results.rows import (
    DETAIL_KEYS,
    FORMAT_VERSION,
    NS_PER_UNIT,
    ROW_KEYS,
    Row,
    RowDetails,
    Run,
)

_ROWS_START = re.compile(r'"benchmarks"\s*:\s*\[')
_CONTEXT_START = re.compile(r'"context"\s*:\s*(?=\{)')
_MACHINE_INFO_START = re.compile(r'"machine_info"\s*:\s*(?=\{)')  # written by pytest-benchmark
# Searching for this pattern skips any text that a benchmark printed between two rows.
_ROW_OR_LIST_END = re.compile(r'(?P<row>\{\s*+")|\]\s*+(?:\}|,\s*+["}]|\Z)')
_END_OF_ROW = re.compile(r"\}\s*+(?:,\s*+\{|\]\s*+[,}])")
# Older versions of google_benchmark write NaN and infinity as C's printf does.
_C_NON_FINITE = re.compile(r'": (-?)(nan|inf)(?:\(ind\))?(?=,?$)', re.M)
_decode_json = json.JSONDecoder(strict=False).raw_decode

_NUMBER_TYPES = (int, float)


def parse_json(text: str, allow_empty: bool = False) -> list[ParsedRun]:
    """Return the runs in `text`, or [] if it has neither a "benchmarks" list nor a context.

    Include runs without rows only if `allow_empty` is true. Raise `UsageError` if a context has no
    "benchmarks" list, or if every run is excluded.
    """
    if not _ROWS_START.search(text):
        if _CONTEXT_START.search(text) or _MACHINE_INFO_START.search(text):
            raise UsageError('its JSON has no "benchmarks" list; the file may be truncated')
        return []
    text = _C_NON_FINITE.sub(
        lambda match: '": ' + ("NaN" if match[2] == "nan" else f"{match[1]}Infinity"), text
    )
    list_matches = list(_ROWS_START.finditer(text))
    context_matches = list(_CONTEXT_START.finditer(text))
    if len(context_matches) != len(list_matches):
        context_matches = []
    start_offsets = [
        min(match.start() for match in (list_match, *context_matches[index : index + 1]))
        for index, list_match in enumerate(list_matches)
    ]
    tables, offset = [], 0
    for index, stop in enumerate([*start_offsets[1:], len(text)]):
        preamble = text[offset : start_offsets[index]]
        notes: list[str] = []
        context = (
            _parse_context(text, context_matches[index].end(), notes) if context_matches else {}
        )
        if machine_match := _MACHINE_INFO_START.search(text, offset, list_matches[index].start()):
            preamble = text[offset : machine_match.start()]
            context = read_pytest.convert_machine_info(
                _parse_context(text, machine_match.end(), notes)
            )
            context |= read_pytest.extract_date_and_commit(text[offset:stop])
        rows, offset = _parse_rows(text, list_matches[index].end(), stop, notes)
        origin = context.get("jaxbench", {}).get("origin")
        if (
            isinstance(origin, dict)
            and origin.get("is_finished") is False
            and TRUNCATION_NOTE not in notes
        ):
            notes.append(TRUNCATION_NOTE)
        if rows or allow_empty:
            tables.append(ParsedRun(preamble, Run(context, rows, notes)))
    if not tables:
        raise UsageError('its "benchmarks" list has no complete row')
    return tables


def _parse_context(text: str, start: int, notes: list[str]) -> dict[str, Any]:
    """Parse the JSON object at offset `start`.

    If the JSON is invalid, append a warning to `notes` and return {}. Raise `UsageError` if the
    format version is invalid or unsupported.
    """
    try:
        context = _decode_json(text, start)[0]
    except (ValueError, RecursionError):  # old google_benchmark does not escape Windows paths
        notes.append("has a context that is not valid JSON; only its rows were read")
        return {}
    jaxbench_context = context.get("jaxbench", {})
    version = (
        jaxbench_context.get("format_version", FORMAT_VERSION)
        if isinstance(jaxbench_context, dict)
        else None
    )
    if not isinstance(version, _NUMBER_TYPES):
        raise UsageError('the "jaxbench" object in its context has no numeric format_version')
    if version > FORMAT_VERSION:
        raise UsageError(
            f"its format_version is {version}, but this jaxbench supports at most "
            f"{FORMAT_VERSION}. Upgrade jaxbench."
        )
    return context


def _parse_rows(text: str, offset: int, stop: int, notes: list[str]) -> tuple[list[Row], int]:
    """Return the rows in `text[offset:stop]`, and the offset at which parsing ended.

    Append `TRUNCATION_NOTE` to `notes` if the list of rows is not terminated.
    """
    rows, tests, has_aggregate_keys = [], [], False
    while (match := _ROW_OR_LIST_END.search(text, offset, stop)) and match["row"]:
        try:
            entry, offset = _decode_json(text, match.start())
        except (ValueError, RecursionError) as error:
            error_offset = getattr(error, "pos", match.start())
            # If any row ends after `error_offset`, the text is corrupt, not truncated.
            if _END_OF_ROW.search(text, error_offset, stop):
                raise UsageError(
                    f"line {get_line_number(text, error_offset)} is not valid JSON"
                ) from None
            match = None
            break
        try:
            if read_pytest.is_pytest_entry(entry):
                tests.append(read_pytest.parse_entry(entry))
            else:
                rows.append(_parse_row(entry))
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(
                f"the row on line {get_line_number(text, match.start())} is invalid: {error}"
            ) from None
        has_aggregate_keys = (
            has_aggregate_keys or "aggregate_name" in entry or "repetition_index" in entry
        )
    if not match:
        notes.append(TRUNCATION_NOTE)
    rows = (rows if has_aggregate_keys else mark_aggregates(rows)) + read_pytest.assign_row_names(
        tests
    )
    return rows, match.end() if match else offset


def _parse_row(entry: dict[str, Any]) -> Row:
    name, aggregate = entry.get("name"), entry.get("aggregate_name")
    if not isinstance(name, str):
        raise ValueError('"name" is missing or is not a string')
    unit = entry.get("time_unit", "ns")
    if not isinstance(unit, str) or unit not in NS_PER_UNIT:
        raise ValueError(f"{unit!r} is not a time unit; time_unit must be ns, us, ms or s")
    error = str(entry.get("error_message") or "") if _is_flag_set(entry, "error_occurred") else None
    skip = str(entry.get("skip_message") or "") if _is_flag_set(entry, "skipped") else None
    real_ns, cpu_ns = _parse_times(entry, unit) if error is None and skip is None else (None, None)
    return Row(
        name=name.removesuffix(f"_{aggregate}") if aggregate else name,
        real_ns=real_ns,
        cpu_ns=cpu_ns,
        iterations=int(entry.get("iterations") or 0),
        time_unit=unit,
        counters={
            key: math.nan if value is None else float(value)
            for key, value in entry.items()
            if key not in ROW_KEYS and (value is None or type(value) in _NUMBER_TYPES)
        },
        label=str(entry.get("label") or ""),
        error=error,
        skip=skip,
        aggregate=str(aggregate) if aggregate else None,
        big_o=entry.get("big_o"),
        repetition_index=int(entry.get("repetition_index") or 0),
        repetitions=int(entry.get("repetitions", 1) or 0),
        family_index=int(entry.get("family_index") or 0),
        instance_index=int(entry.get("per_family_instance_index") or 0),
        details=_parse_details(entry["jaxbench"]) if entry.get("jaxbench") else None,
    )


def _is_flag_set(entry: dict[str, Any], flag: str) -> bool:
    return entry.get(flag) in (True, "true", "True")


def _parse_times(entry: dict[str, Any], unit: str) -> tuple[float, float]:
    """Return `Row.real_ns` and `Row.cpu_ns` for `entry`, whose times are in `unit`."""

    def parse_number(key: str) -> float:
        value = entry.get(key)
        try:
            return math.nan if value is None else float(value)
        except (TypeError, ValueError):
            raise ValueError(f"the value of {key}, {value!r}, is not a number") from None

    if "rms" in entry and "real_time" not in entry:
        return parse_number("rms"), parse_number("rms")
    suffix = "coefficient" if "real_coefficient" in entry else "time"
    if f"real_{suffix}" not in entry:
        raise ValueError('"real_time" is missing')
    is_fraction = entry.get("aggregate_unit") == "percentage" or entry.get("aggregate_name") == "cv"
    scale = 1 if is_fraction else NS_PER_UNIT[unit]
    return parse_number(f"real_{suffix}") * scale, parse_number(f"cpu_{suffix}") * scale


def _parse_details(entry: Any) -> RowDetails:
    if not isinstance(entry, dict):
        raise ValueError(f'"jaxbench" must be an object; got {type(entry).__name__}')
    fields = {name: entry[name] for name in DETAIL_KEYS if entry.get(name) is not None}
    for name, value in fields.items():
        expected_type, item_type = DETAIL_KEYS[name]
        items = value.values() if isinstance(value, dict) else value
        if not isinstance(value, expected_type) or (
            item_type
            and not all(issubclass(actual_type, item_type) for actual_type in set(map(type, items)))
        ):
            raise ValueError(f"jaxbench.{name} has the wrong type; see docs/format.md")
    return RowDetails(**fields)
