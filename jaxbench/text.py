"""Format numbers, lists and messages for display."""

import math
import re
from collections.abc import Sequence

from jaxbench.output import write_stderr

MAX_LISTED_ITEMS = 8  # the default length of a list in a message or a report
MAX_TABLE_ROWS = 16  # for a table that does not have to be complete
MAX_TEXT_LENGTH = 300  # characters per title, cell or line, in a shortened report
MAX_LINE_WIDTH = 72  # of a commit message
_TIME_SCALES = ((1e9, " s"), (1e6, " ms"), (1e3, " µs"), (1.0, " ns"))
_DECIMAL_SCALES = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, ""))
_BYTE_SCALES = (
    (2.0**40, " TiB"),
    (2.0**30, " GiB"),
    (2.0**20, " MiB"),
    (2.0**10, " KiB"),
    (1.0, " B"),
)
_SCALE_BY_SUFFIX = {
    suffix.strip(): scale for scale, suffix in (*_TIME_SCALES, *_DECIMAL_SCALES, *_BYTE_SCALES)
} | {"%": 0.01}
# Matches the output of `format_quantity`.
QUANTITY_PATTERN = (
    r"(?:-?\d+(?:\.\d*)?(?:e[-+]\d+)?(?: [mµn]?s| (?:[KMGT]i)?B|[kMGTP]?(?:/s)?|%)|-)"
)


def format_number(value: float) -> str:
    """Format `value` with three significant digits, or as an integer from 100 up to a million."""
    if 99.95 <= abs(value) < 1e6:
        return f"{value:.0f}"
    return f"{value:#.3g}" if value else "0"


def format_quantity(value: float | None, unit: str) -> str:
    """Format `value` with a scaled unit, or return "-" if it is None or not finite.

    `unit` is "ns", "s", "B", "/s", "share" (a fraction, shown in percent), "error" (a numerical
    error, shown with two significant digits) or "" (a dimensionless number).
    """
    if value is None or not math.isfinite(value):
        return "-"
    if unit == "error":
        return f"{value:.2g}"
    if unit == "share":
        return f"{format_number(value * 100)}%"
    if unit == "s":
        value, unit = value * 1e9, "ns"
    scales = _TIME_SCALES if unit == "ns" else _BYTE_SCALES if unit == "B" else _DECIMAL_SCALES
    scale, suffix = next((entry for entry in scales if abs(value) >= 0.9995 * entry[0]), scales[-1])
    return format_number(value / scale) + suffix + ("/s" if unit == "/s" else "")


def parse_quantity(text: str) -> float | None:
    """Parse the output of `format_quantity`, and return None if `text` has no number.

    Times are returned in nanoseconds, sizes in bytes, and percentages as fractions.
    """
    match = re.fullmatch(r"(-?\d+(?:\.\d*)?(?:e[-+]\d+)?) ?(.*?)(?:/s)?", text)
    return float(match[1]) * _SCALE_BY_SUFFIX[match[2]] if match else None


def format_ratio(ratio: float | None) -> str:
    if ratio is None:
        return "-"
    return f"{ratio:.3f}" if 0.01 <= ratio < 9.9995 else format_number(ratio)


def format_percent(fraction: float) -> str:
    return f"{fraction * 100:g}%"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized if necessary."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(
    items: Sequence[str], max_items: int = MAX_LISTED_ITEMS, separator: str = ", "
) -> str:
    """Join the first `max_items` of `items`, and append the number of omitted items."""
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return separator.join(items[:max_items]) + suffix


def join_notes(*notes: str) -> str:
    return "; ".join(filter(None, notes))


def print_message(text: str) -> None:
    """Write `text` to standard error as one line, prefixed with the program name."""
    write_stderr(f"jaxbench: {escape_unprintable(text)}\n")


def escape_unprintable(text: str) -> str:
    """Return `text` as one line, with terminal control and other unprintable characters escaped."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1]
        for character in " ".join(text.split())
    )
