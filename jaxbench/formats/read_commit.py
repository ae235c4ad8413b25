"""Parses the output of `--format commit`, anywhere in a commit message."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, get_args

from jaxbench.errors import UsageError
from jaxbench.stats.verdicts import Verdict
from jaxbench.text import QUANTITY_PATTERN, parse_quantity

_REPORT_START = re.compile(r"^([ \t>]*)Measured: (.+), where (higher|lower) is better\. *$", re.M)
_HEADER_FIELD = re.compile(r"^(Device|Versions|Verdicts): ((?s:.*?))\.$", re.M)
_VERDICT = "|".join(get_args(Verdict))
_NUMBER = r"\d+(?:\.\d*)?(?:e[-+]\d+)?"
_ROW = re.compile(
    rf"(?:(?P<name>.*?)\s+)??(?P<before>{QUANTITY_PATTERN})\s+(?P<after>{QUANTITY_PATTERN})\s+"
    rf"\(?"  # releases before 0.5 put some changes in parentheses
    rf"(?:(?:(?P<factor>{_NUMBER})× (?P<direction>faster|slower|better|worse)|(?P<level>level))"
    rf"(?: ±(?P<half_width>{_NUMBER})%)?(?P<unconfirmed>\?)?(?:, |(?=\)?$)))?"
    rf"(?P<verdict>{_VERDICT})?\)?"
)
_MATRIX_CELL = re.compile(rf"({_NUMBER})([=?]?)")


class PastedRow(NamedTuple):
    """One case of a `PastedReport`."""

    name: str
    verdict: Verdict
    before: float | None = None
    after: float | None = None
    cost: float | None = None  # the ratio, oriented so that a value above 1 is worse
    half_width_factor: float | None = None  # the interval's upper bound divided by the ratio


@dataclass(frozen=True)
class PastedReport:
    """A comparison parsed from a commit message."""

    metric_title: str
    better: str  # "higher" or "lower"
    environment: dict[str, str]  # the "Device" and "Versions" lines
    rows: list[PastedRow]


def parse_commit_report(text: str) -> PastedReport | None:
    """Return the report in `text`, or None if there is none.

    Raise `UsageError` if `text` has several reports, or if the report's rows are incomplete.
    """
    if not (start_matches := list(_REPORT_START.finditer(text))):
        return None
    if len(start_matches) > 1:
        raise UsageError(f"it contains {len(start_matches)} reports; keep only one")
    [start_match] = start_matches
    lines = [
        line.removeprefix(start_match[1].rstrip()).strip()
        for line in text[start_match.end() :].splitlines()
    ]
    header_fields = {
        label: " ".join(value.split()) for label, value in _HEADER_FIELD.findall("\n".join(lines))
    }
    verdict_counts = re.findall(r"(\d[\d,]*) \w", header_fields.pop("Verdicts", ""))
    expected_count = sum(int(count.replace(",", "")) for count in verdict_counts)
    rows = list(_parse_table(lines))[:expected_count] or list(_parse_matrix(lines))[:expected_count]
    if not rows or len(rows) < expected_count:
        raise UsageError(
            f'its report has {len(rows)} complete rows, but its "Verdicts" line counts '
            f"{expected_count}; the report may be truncated"
        )
    return PastedReport(start_match[2], start_match[3], header_fields, rows)


def _parse_table(lines: list[str]) -> Iterator[PastedRow]:
    """Yield the rows below the "before after change" header, if `lines` has that header."""
    header_indices = (
        index
        for index, line in enumerate(lines)
        if line.split()[-3:] == ["before", "after", "change"]
    )
    name = ""
    for line in filter(None, lines[next(header_indices, len(lines)) + 1 :]):
        match = _ROW.fullmatch(line)
        if not match or not (match["factor"] or match["level"] or match["verdict"]):
            name = line  # a long name is on a separate line, above its values
            continue
        is_worse = match["direction"] in ("slower", "worse")
        factor = float(match["factor"] or 1) if match["factor"] or match["level"] else None
        implied_verdict: Verdict = (
            "unconfirmed" if match["unconfirmed"] else "slower" if is_worse else "faster"
        )
        yield PastedRow(
            match["name"] or name,
            match["verdict"] or implied_verdict,  # type: ignore[arg-type]
            parse_quantity(match["before"]),
            parse_quantity(match["after"]),
            factor and (factor if is_worse else 1 / factor),
            1 + float(match["half_width"] or 0) / 100
            if factor and not match["unconfirmed"]
            else None,
        )


def _parse_matrix(lines: list[str]) -> Iterator[PastedRow]:
    """Yield a row for each result in the "Speed-ups of" matrix, if `lines` has that matrix."""
    title_index = next(
        (index for index, line in enumerate(lines) if line.startswith("Speed-ups of ")), len(lines)
    )
    if len(lines := list(filter(None, lines[title_index:]))) < 3:
        return
    name_pattern, column_labels = lines[0].split()[-1], lines[2].split()[1:]
    for row_label, *cells in map(str.split, lines[3:]):
        if len(cells) != len(column_labels):
            return
        for column_label, text in zip(column_labels, cells, strict=True):
            name = name_pattern.replace("*", row_label, 1).replace("*", column_label, 1)
            if (match := _MATRIX_CELL.fullmatch(text.strip("()"))) and (speedup := float(match[1])):
                verdict: Verdict = "faster" if speedup > 1 else "slower"
                verdict = "same" if match[2] == "=" else "inconclusive" if match[2] else verdict
                is_unconfirmed = "None is confirmed" in lines[1]
                verdict = "unconfirmed" if is_unconfirmed else verdict
                yield PastedRow(name, verdict, cost=1 / speedup)
            elif text in get_args(Verdict):
                yield PastedRow(name, text)  # type: ignore[arg-type]
