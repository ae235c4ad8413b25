"""Parses google_benchmark's console tables.

Rows are located by their time columns, because a pasted table may have lost its line breaks.
"""

import re
from collections.abc import Iterator
from typing import Any

from jaxbench.errors import UsageError
from jaxbench.formats.read_tables import TRUNCATION_NOTE, ParsedRun, detect_side, mark_aggregates
from jaxbench.results.rows import NS_PER_UNIT, Row, Run

_SEPARATOR = r"[\s|]++"  # includes the pipe characters of a Markdown table
TABLE_HEADER = re.compile(
    rf"Benchmark{_SEPARATOR}Time(?:\((?P<unit>[num]?s)\))?{_SEPARATOR}"
    rf"CPU(?:\(\w+\))?{_SEPARATOR}Iterations"
)
_NUMBER = r"(?:-?\d[\d.,]*+(?:[eE][-+]?\d++)?|-?nan|-?inf)"
_UNIT = r"(?:[nuµμm]?s|%)"
_BIG_O = r"(?:\(1\)|N\^[23]|NlgN|lgN|N|f\(N\))"
_ROW_VALUES = re.compile(
    rf"(?<![^\s|])(?:(?P<real>{_NUMBER})\s*+(?P<unit>{_UNIT}|{_BIG_O}){_SEPARATOR}"
    rf"(?P<cpu>{_NUMBER})\s*+(?P<cpu_unit>{_UNIT}|{_BIG_O})(?![^\s|])"
    rf"(?:(?<=s){_SEPARATOR}(?P<iterations>\d[\d,]*+)(?![^\s|])|(?<!s))"
    r"|(?P<outcome>ERROR OCCURRED|SKIPPED): ['\u2018])"
)
# Early versions of google_benchmark print the unit in the header instead of in each row.
_UNITLESS_ROW_VALUES = re.compile(
    r"(?<=\s)(?P<real>\d++) ++(?P<cpu>\d++) ++(?P<iterations>\d++)(?!\S)"
)
_COUNTER = re.compile(rf"({_NUMBER})([kKMGTPE]i?|[munpf])?(/s|s|%)?")
_LEGACY_RATE = re.compile(rf"(?<!\S)({_NUMBER})([kMGT]?)(B| items)/s")
_LOG_PREFIX = re.compile(r"^(?:>\s*|\d+: |\[[\d\s:.TZ/-]+\] |\d{4}-\d\d-\d\d[T ][\d:.,]+Z? )+")
_PARTIAL_ROW = re.compile(rf"\S++\s++{_NUMBER}(?:\s++{_UNIT}(?:\s++{_NUMBER}(?:\s++\w\w?)?)?)?")


def parse_console_tables(text: str) -> list[ParsedRun]:
    """Return the console tables in `text`, including rows that have no header above them."""
    headers = list(TABLE_HEADER.finditer(text))
    starts = [0, *(header.end() for header in headers)]
    stops = [*(header.start() for header in headers), len(text)]
    tables: list[ParsedRun] = []
    preamble = ""
    for header, start, stop in zip([None, *headers], starts, stops, strict=True):
        section = _Section(text[start:stop], header)
        section_tables = list(section.parse_tables(preamble))
        preamble = section.trailing_text if section_tables else preamble + section.trailing_text
        tables += section_tables
    if tables and _PARTIAL_ROW.fullmatch(preamble.strip()):
        tables[-1].run.notes.append(TRUNCATION_NOTE)
    return tables


class _Section:
    """A parser for the text between two table headers."""

    def __init__(self, text: str, header: re.Match[str] | None) -> None:
        self.has_header = header is not None
        self.unit = header["unit"] if header else None
        self.row_matches = list((_UNITLESS_ROW_VALUES if self.unit else _ROW_VALUES).finditer(text))
        offsets = [0, *(offset for match in self.row_matches for offset in match.span()), len(text)]
        # The text before, between and after `row_matches`. It contains the row names and counters.
        self.gaps = [
            text[start:stop] for start, stop in zip(offsets[::2], offsets[1::2], strict=True)
        ]
        inner_gaps = self.gaps[0 if header else 1 : -1]
        self.has_line_breaks = all("\n" in gap for gap in inner_gaps)
        self.counter_columns: list[str] = []  # set with --benchmark_counters_tabular
        self.counter_units: dict[str, str] = {}
        self.trailing_text = text  # the text after the last parsed row

    def parse_tables(self, preamble: str) -> Iterator[ParsedRun]:
        """Yield the tables in this section. `preamble` is the text that precedes the section."""
        if not self.row_matches:
            return
        leading_text, name = self._split_name(self.gaps[0])
        if self.has_header:
            titles = re.split(r"\n|-{3}", leading_text)[0].replace("|", " ").split()
            self.counter_columns = [title for title in titles if title != "UserCounters..."]
        else:
            preamble += leading_text
        rows: list[Row] = []
        for index, match in enumerate(self.row_matches, 1):
            is_last = index == len(self.row_matches)
            following_text, next_name = (
                (self.gaps[-1], "") if is_last else self._split_name(self.gaps[index])
            )
            row, self.trailing_text = self._parse_row(name, match.groupdict(), following_text)
            if name:
                rows.append(row)
            if rows and (
                is_last or (self.trailing_text.strip() and detect_side(self.trailing_text))
            ):
                yield from self._split_at_duplicate_names(preamble, rows)
                preamble, rows = self.trailing_text, []
            name = next_name

    def _split_name(self, gap: str) -> tuple[str, str]:
        """Split `gap`, which precedes a row's values, into (leading text, row name)."""
        gap = gap.rstrip()
        if is_markdown := gap.endswith("|"):
            gap = gap[:-1].rstrip()
        if self.has_line_breaks:
            start = gap.rfind("\n") + 1
            name = gap[start:].strip()
            name = name if self.has_header else _LOG_PREFIX.sub("", name)
            return gap[:start], name.strip("|` ") if is_markdown else name
        words = gap.split()
        name = words.pop() if words else ""
        # A name may contain spaces, as in `sort<int, 4>`. Without line breaks, the only sign of a
        # space is an unmatched closing bracket, so prepend words until the brackets are balanced.
        for word in reversed(words[-20:]):
            if name.count(">") + name.count(")") <= name.count("<") + name.count("("):
                break
            name = f"{word} {name}"
        space_count = name.count(" ")
        return gap.rsplit(None, space_count + 1)[0] if len(words) > space_count else "", name

    def _parse_row(self, name: str, values: dict[str, Any], following_text: str) -> tuple[Row, str]:
        """Return the row, and the part of `following_text` that does not belong to the row.

        `values` contains the named groups of the row's match, and `following_text` is the text
        between that match and the next row's name.
        """
        if values.get("outcome"):
            closing_quote = r"['\u2019] *$" if self.has_line_breaks else r"['\u2019](?!\S)"
            message, *remainder = re.split(closing_quote, following_text, maxsplit=1, flags=re.M)
            has_failed = values["outcome"] != "SKIPPED"
            return (
                Row(name, error=message) if has_failed else Row(name, skip=message),
                "".join(remainder),
            )
        row_text, newline, trailing_text = (
            following_text.partition("\n") if self.has_line_breaks else (following_text, "", "")
        )
        unit = _normalize_unit(self.unit or values["unit"])
        base_name, _, suffix = name.rpartition("_")
        is_time = unit in NS_PER_UNIT
        words = row_text.replace("|", " ").split()
        iterations = values["iterations"] or "0"
        if not is_time and words and words[0].isdigit():
            iterations = words.pop(0)
        counters, label = self._parse_counters(words) if words else ({}, "")
        row = Row(
            name=name if is_time else base_name,
            real_ns=_parse_time(name, values["real"], unit),
            cpu_ns=_parse_time(
                name, values["cpu"], _normalize_unit(self.unit or values["cpu_unit"])
            ),
            iterations=int(iterations.replace(",", "")[:30]),
            time_unit=unit if is_time else "ns",
            counters=counters,
            label=label if self.has_line_breaks else "",
            aggregate=None if is_time else suffix,
            big_o=None if is_time or unit == "%" else unit,
        )
        return row, newline + trailing_text if self.has_line_breaks else label

    def _parse_counters(self, words: list[str]) -> tuple[dict[str, float], str]:
        """Return the counters in `words`, and the remaining words as the row's label."""
        counters: dict[str, float] = {}
        columns = iter(self.counter_columns)
        label_words: list[str] = []
        for word in words:
            key, _, text = word.rpartition("=")
            match = _COUNTER.fullmatch(text)
            if not match or not (key := key or next(columns, "")):
                label_words.append(word)
                continue
            # A label comes after all counters. Any `label_words` that precede this counter are
            # therefore the first words of the counter's name.
            if self.has_line_breaks:
                key, label_words = " ".join([*label_words, key]), []
            number, prefix, unit = match.groups("")
            if not unit and key in self.counter_units:
                continue  # this counter had a unit in an earlier row, so its text is truncated
            if unit in ("/s", "s"):
                self.counter_units[key] = unit
            # Older versions of google_benchmark write G for Gi in bytes_per_second.
            scale = _get_prefix_scale(
                prefix, is_binary=prefix.endswith("i") or key == "bytes_per_second"
            )
            counters[key] = _parse_float(key, number) * scale / (100 if unit == "%" else 1)
        text = " ".join(label_words)
        for number, prefix, rate_unit in _LEGACY_RATE.findall(text):
            key = "bytes_per_second" if rate_unit == "B" else "items_per_second"
            counters[key] = _parse_float(key, number) * _get_prefix_scale(prefix, is_binary=True)
        return counters, _LEGACY_RATE.sub("", text).strip()

    def _split_at_duplicate_names(self, preamble: str, rows: list[Row]) -> Iterator[ParsedRun]:
        """Yield `rows` as tables, and start a new table at each duplicate row name.

        A repetition of a case does not count as a duplicate. A repetition is a non-aggregate row
        that precedes the case's `_mean` row or, if the text has line breaks, has the same name as
        the previous row.
        """
        context: dict[str, Any] = {}
        if self.counter_units:
            context["counter_units"] = self.counter_units
        if cpu_match := re.search(r"Run on \((\d{1,9}) X", preamble):
            context["num_cpus"] = int(cpu_match[1])
        # jaxbench prints a "Device:" line above its table.
        if device_match := re.search(r"^Device: (.*jaxlib .*)", preamble, re.M):
            context["device"] = device_match[1].strip()
        rows = mark_aggregates(rows)
        names_with_mean = {row.name for row in rows if row.aggregate == "mean"}
        start, seen_names = 0, set[str]()
        for index, row in enumerate(rows):
            repeats_previous = self.has_line_breaks and rows[index - 1].name == row.name
            precedes_mean = row.name in names_with_mean and f"{row.name}_mean" not in seen_names
            is_repetition = not row.aggregate and (repeats_previous or precedes_mean)
            if row.full_name in seen_names and not is_repetition:
                yield ParsedRun(preamble, Run(context, rows[start:index]))
                preamble, start, seen_names = "", index, set()
            seen_names.add(row.full_name)
        yield ParsedRun(preamble, Run(context, rows[start:]))


def _normalize_unit(unit: str) -> str:
    return "us" if unit in ("µs", "μs") else unit


def _parse_time(name: str, text: str, unit: str) -> float:
    """Parse `text`, a value of row `name`, and convert it from `unit` to nanoseconds.

    Return a fraction if `unit` is "%", and the unscaled coefficient if it is a complexity.
    """
    return _parse_float(name, text) * (0.01 if unit == "%" else NS_PER_UNIT.get(unit, 1))


def _parse_float(name: str, text: str) -> float:
    """Parse `text`. `name` identifies the row or counter in the error message."""
    try:
        return float(text)
    except ValueError:
        raise UsageError(
            f"cannot parse {text!r} in {name} as a number; a comma could mark decimals or "
            "thousands, so use a decimal point and no separators"
        ) from None


def _get_prefix_scale(prefix: str, is_binary: bool) -> float:
    """Return the multiplier of a unit prefix, such as 1000 for "k", or 1024 if `is_binary`."""
    if not prefix:
        return 1
    if prefix in "munpf":
        return 1000.0 ** -("munpf".index(prefix) + 1)
    return (1024 if is_binary else 1000) ** ("KMGTPE".index(prefix[0].upper()) + 1)
