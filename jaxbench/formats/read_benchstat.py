"""Parses benchstat tables in the legacy or the current format. Each side is a column."""

import math
import re

from jaxbench.errors import UsageError
from jaxbench.formats.read_tables import ParsedRun
from jaxbench.results.record import SIDES
from jaxbench.results.rows import Row, Run

_UNIT_PATTERN = re.compile(r"(?<![\w/])([A-Za-z]+/(?:op|s)|speed)(?![\w/])")
_FIELD_BY_UNIT = {"time/op": "real_ns", "sec/op": "real_ns", "cpu/op": "cpu_ns"}
_SI_SCALES = {"p": 1e-12, "n": 1e-9, "u": 1e-6, "µ": 1e-6, "μ": 1e-6, "m": 1e-3, "": 1, "k": 1e3}
_TIME_PATTERN = re.compile(
    r"(?<!\S)(\d+(?:\.\d+)?) ?([pnuµμmk]?)s?(?:\s*±\s*(?:\d+(?:\.\d+)?%|∞|\?))?(?!\S)"
)
_VERDICT_PATTERN = re.compile(r"\s(?:[-+−]\d[\d.]*%|~|\(p=).*")
_QUOTE_PREFIX_PATTERN = re.compile(r"^[\s>|│`]+")

CaseTimes = dict[str, dict[str, float]]  # by case name, then by "real_ns" or "cpu_ns"


def parse_benchstat(text: str) -> list[ParsedRun]:
    """Return the before run and the after run, or a single run if the tables have one column.

    Return an empty list if `text` contains no benchstat table of times.
    """
    if "/op" not in text:
        return []
    side_times: list[CaseTimes] = [{}, {}]
    time_field, column_offsets = None, []
    for line in text.splitlines():
        name, *remainder = _QUOTE_PREFIX_PATTERN.sub("", line).split(None, 1) or [""]
        units = list(_UNIT_PATTERN.finditer(line))
        if units and len({unit[1] for unit in units}) == 1 and _is_header(name, line):
            time_field = _FIELD_BY_UNIT.get(units[0][1])
            column_offsets = [unit.start() for unit in units]
            if len(column_offsets) > len(SIDES):
                raise UsageError(
                    f"its benchstat table has {len(column_offsets)} time columns; keep at most 2"
                )
        elif (
            time_field
            and remainder
            and name not in ("geomean", "[Geo")
            and ("±" in line or "(p=" in line)
        ):
            for side_index, time_ns in _parse_times(
                line, line.index(name) + len(name), column_offsets
            ).items():
                if (
                    side_times[side_index].setdefault(name, {}).setdefault(time_field, time_ns)
                    != time_ns
                ):
                    raise UsageError(
                        f"its benchstat tables reuse the name {name!r}; keep one table"
                    )
    runs = list(map(_build_run, side_times))
    if not runs[1].rows:
        return [ParsedRun("", runs[0])] if runs[0].rows else []
    return [ParsedRun("", run, side) for run, side in zip(runs, SIDES, strict=True)]


def _is_header(first_word: str, line: str) -> bool:
    return first_word == "name" or "│" in line or bool(_UNIT_PATTERN.fullmatch(first_word))


def _parse_times(line: str, start: int, column_offsets: list[int]) -> dict[int, float]:
    """Return the times in `line[start:]`, in nanoseconds, keyed by side index.

    `column_offsets` contains the offset of each time column's heading in the header line.
    """
    matches = list(_TIME_PATTERN.finditer(_VERDICT_PATTERN.sub("", line.replace("|", " ")), start))[
        : len(column_offsets)
    ]
    if re.search(r"\d,\d", line[start:]):
        raise UsageError(
            f"a comma in {line.strip()!r} could mark decimals or thousands; "
            "use a decimal point and no separators"
        )
    side_indices = list(range(len(matches)))
    # If one side lacks the case, assign the time to the column with the nearest header.
    if len(matches) < len(column_offsets):
        side_indices = [
            min((0, 1), key=lambda index: abs(column_offsets[index] - match.start()))
            for match in matches
        ]
    return {
        index: float(match[1]) * _SI_SCALES[match[2]] * 1e9
        for index, match in zip(side_indices, matches, strict=True)
    }


def _build_run(case_times: CaseTimes) -> Run:
    rows = [
        Row(name, times.get("real_ns", times.get("cpu_ns")), times.get("cpu_ns", math.nan))
        for name, times in case_times.items()
    ]
    lacks_wall_time = any("real_ns" not in times for times in case_times.values())
    return Run(
        {}, rows, ["has only CPU time, which is used as wall time"] if lacks_wall_time else []
    )
