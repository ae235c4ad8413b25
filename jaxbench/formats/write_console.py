"""Formats a run as google_benchmark's console table."""

import math
from collections.abc import Iterable
from typing import Any

from jaxbench.results.rows import NS_PER_UNIT, Row, RowDetails, Run, select_shown_counters

_COLOUR_CODES = {"red": 31, "green": 32, "yellow": 33, "blue": 34, "cyan": 36}


def format_console_table(run: Run, is_tabular: bool = False) -> str:
    table = ConsoleTable(
        max((len(row.full_name) for row in run.rows), default=0), False, is_tabular
    )
    return format_context(run.context) + table.format_rows(run.rows)


def format_context(context: dict[str, Any]) -> str:
    """Return the lines that describe `context` above the table."""
    lines = []
    if "date" in context:
        lines += [
            context["date"],
            f"Running {context['executable']}",
            f"Run on ({context['num_cpus']} X {context['mhz_per_cpu']} MHz CPU s)",
            "Load Average: " + ", ".join(f"{load:.2f}" for load in context["load_avg"]),
        ]
    if jaxbench_context := context.get("jaxbench"):
        device, versions = jaxbench_context["device"], jaxbench_context["versions"]
        lines.append(
            f"Device: {device['platform']} ({device['kind']}), "
            f"cores: {jaxbench_context['threads']['cores']}, "
            f"jax {versions['jax']}, jaxlib {versions['jaxlib']}"
        )
    keys = list(context)
    if "json_schema_version" in keys:  # the keys that follow this key are user-defined
        custom_keys = keys[keys.index("json_schema_version") + 1 :]
        lines += [f"{key}: {context[key]}" for key in custom_keys if key != "jaxbench"]
    if context.get("cpu_scaling_enabled"):
        lines.append("***WARNING*** CPU scaling is enabled, so times may be noisy.")
    return "".join(f"{line}\n" for line in lines)


class ConsoleTable:
    """An incremental table formatter.

    If `is_tabular`, each counter has a column, and the header is repeated when the counters change.
    """

    def __init__(self, name_width: int, use_colour: bool, is_tabular: bool) -> None:
        self._name_width = max(name_width, 10)
        self._use_colour = use_colour
        self._is_tabular = is_tabular
        self._columns: list[str] | None = None

    def format_rows(self, rows: Iterable[Row]) -> str:
        return "".join(self._format_header(row) + self._format_row(row) for row in rows)

    def _format_header(self, row: Row) -> str:
        """Return the header to print above `row`, or "" if the previous header applies."""
        names = select_shown_counters(row.counters)
        has_new_columns = self._is_tabular and row.real_ns is not None and names != self._columns
        if self._columns is not None and not has_new_columns:
            return ""
        self._columns = names
        title = f"{'Benchmark':{self._name_width}} {'Time':>13} {'CPU':>15} {'Iterations':>12}"
        if self._is_tabular:
            title += "".join(f" {name:>10}" for name in names)
        elif row.counters:
            title += " UserCounters..."
        separator = "-" * len(title)
        return f"{separator}\n{title}\n{separator}\n"

    def _apply_colour(self, colour: str, text: str) -> str:
        return f"\x1b[0;{_COLOUR_CODES[colour]}m{text}\x1b[m" if self._use_colour else text

    def _format_row(self, row: Row) -> str:
        is_complexity_fit = row.aggregate in ("BigO", "RMS")
        name = f"{_replace_unprintable(row.full_name):{self._name_width}} "
        line = self._apply_colour("blue" if is_complexity_fit else "green", name)
        if row.error is not None:
            return (
                line
                + self._apply_colour("red", f"ERROR OCCURRED: '{_replace_unprintable(row.error)}'")
                + "\n"
            )
        if row.real_ns is None or row.cpu_ns is None:
            return f"{line}SKIPPED: '{_replace_unprintable(row.skip or '')}'\n"
        line += self._apply_colour(
            "yellow", _format_time(row, row.real_ns) + _format_time(row, row.cpu_ns)
        )
        if not is_complexity_fit:
            line += self._apply_colour("cyan", f"{row.iterations:10}")
        for counter in select_shown_counters(row.counters):
            value = _format_counter(row, counter)
            line += (
                f" {value:>{max(10, len(counter))}}" if self._is_tabular else f" {counter}={value}"
            )
        notes = (row.details or RowDetails()).notes
        tags = dict.fromkeys(f"[{note.partition(':')[0]}]" for note in notes)
        return (
            " ".join(filter(None, [line.rstrip(), _replace_unprintable(row.label), *tags])) + "\n"
        )


def _replace_unprintable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def _format_time(row: Row, value: float) -> str:
    if row.is_fraction:
        return f"{100 * value:10.{0 if row.aggregate == 'RMS' else 2}f} %    "
    value /= NS_PER_UNIT[row.time_unit]
    if row.aggregate == "BigO":
        return f"{value:10.2f} {row.big_o:4} "
    # Show at least three significant digits, regardless of the unit.
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 3
    return f"{value:10.{decimals}f} {row.time_unit:4} "


def _format_counter(row: Row, name: str) -> str:
    value, details = row.counters[name], row.details or RowDetails()
    if row.is_fraction:
        return f"{100 * value:.2f}%"
    if name.endswith("_share") or name == "max_error":
        return f"{value:.3g}"
    base, large_prefixes = 1000, ["k", "M", "G", "T", "P", "E"]
    if name in details.binary_counters:
        base, large_prefixes = 1024, ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]
    exponent = (
        math.floor(math.log(abs(value), base) + 1e-9) if value and math.isfinite(value) else 0
    )
    prefix = dict(enumerate(["f", "p", "n", "u", "m", "", *large_prefixes], -5)).get(exponent)
    number = f"{value:g}" if prefix is None else f"{value / base**exponent:g}{prefix}"
    return number + details.counter_units.get(name, "")
