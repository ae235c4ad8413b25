"""Parses the parts of pytest-benchmark's JSON that differ from google_benchmark's."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxbench.define.pytest_names import PytestItem, build_case_names
from jaxbench.results.rows import ROW_KEYS, Row

_DATE = re.compile(r'"datetime"\s*:\s*"([^"]+)"')
_COMMIT_INFO = re.compile(r'"commit_info"\s*:\s*\{([^}]*)')


def is_pytest_entry(entry: dict[str, Any]) -> bool:
    return "fullname" in entry and "real_time" not in entry


def parse_entry(entry: dict[str, Any]) -> tuple[PytestItem, Row]:
    """Return the test that `entry` describes, and its row, which has no name yet.

    The wall time is the mean, as in jaxbench's rows. pytest-benchmark records no CPU time.
    """
    stats, params, extra_info = (entry.get(key) or {} for key in ("stats", "params", "extra_info"))
    if not all(isinstance(section, dict) for section in (stats, params, extra_info)):
        raise ValueError("stats, params and extra_info must be objects")
    if type(mean := stats.get("mean")) not in (int, float):
        raise ValueError("stats.mean is missing or is not a number")
    call_count = int(stats.get("rounds") or 0) * int(stats.get("iterations") or 1)
    counters = {
        key: float(value) for key, value in extra_info.items() if type(value) in (int, float)
    }
    counters = {
        f"counter_{key}" if key in ROW_KEYS else key: value for key, value in counters.items()
    }
    test = PytestItem(str(entry["fullname"]), params, str(entry.get("param") or ""))
    return test, Row("", 1e9 * mean, math.nan, call_count, counters=counters)  # type: ignore[operator]


def assign_row_names(tests: Sequence[tuple[PytestItem, Row]]) -> list[Row]:
    """Return the rows in `tests`, each with the case name derived from its test."""
    case_names = build_case_names([test for test, _ in tests])
    return [
        replace(row, name=case_name.name)
        for (_, row), case_name in zip(tests, case_names, strict=True)
    ]


def convert_machine_info(machine_info: Any) -> dict[str, Any]:
    """Convert `machine_info` to a context with google_benchmark's keys."""
    cpu = machine_info.get("cpu") if isinstance(machine_info, dict) else None
    if not isinstance(cpu, dict):
        return {}
    context = {"host_name": machine_info.get("node"), "num_cpus": cpu.get("count")}
    context["device"] = cpu.get("brand_raw") or cpu.get("brand")
    return {key: value for key, value in context.items() if value}


def extract_date_and_commit(text: str) -> dict[str, Any]:
    """Return the "date" and "git" context entries of the run in `text`, which may be truncated."""
    context: dict[str, Any] = {"date": dates[-1]} if (dates := _DATE.findall(text)) else {}
    commit_info = _COMMIT_INFO.search(text)
    if commit_info and (commit := re.search(r'"id"\s*:\s*"([0-9a-f]{40,})"', commit_info[1])):
        is_dirty = bool(re.search(r'"dirty"\s*:\s*true', commit_info[1]))
        context["git"] = {"revision": commit[1], "dirty": is_dirty}
    return context
