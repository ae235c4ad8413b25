"""Convert axis values to and from case-name labels and JSON."""

import enum
import math
import numbers
import sys
from collections.abc import Mapping
from typing import Any

from jaxbench.errors import UsageError, suggest_choice


def to_dtype(value: Any) -> Any:
    """Return the NumPy dtype for a `value` such as `np.int16` or `jnp.bfloat16`, else None."""
    numpy = sys.modules.get("numpy")  # Importing NumPy would slow the startup of `compare`.
    if numpy is None:
        return None
    if isinstance(value, numpy.dtype):
        return value
    if isinstance(value, type) and (issubclass(value, numpy.generic) or hasattr(value, "dtype")):
        return numpy.dtype(value)
    return None


def format_label(value: Any) -> str:
    """Return the default label of an axis `value`. Raise TypeError if its type has none."""
    if isinstance(value, enum.Enum):
        return str(value.name).lower()
    if isinstance(value, numbers.Integral) or type(value).__name__ in ("bool", "bool_"):
        return str(int(value))
    if value is None or isinstance(value, str | numbers.Real):
        return str(value)
    if isinstance(value, tuple):
        return "x".join(map(format_label, value)) or "()"
    if (dtype := to_dtype(value)) is not None:
        return str(dtype.name)
    raise TypeError(
        f"an axis value of type {type(value).__name__} has no default label; give the axis a dict "
        "from label to value"
    )


def parse_axis_value(axis: str, text: str, values_by_label: Mapping[str, Any]) -> tuple[str, Any]:
    """Return `(label, value)` for `text`, a command-line value of `axis`.

    `values_by_label` holds the existing values of `axis`. `text` must be one of their labels, or be
    parsable as the type of a value that has a default label.
    """
    if text in values_by_label:
        return text, values_by_label[text]
    example_values = [
        value for label, value in values_by_label.items() if is_default_label(label, value)
    ]
    # Try the types of non-string values first, because any `text` is a valid string.
    for example_value in sorted(example_values, key=lambda value: isinstance(value, str)):
        try:
            value = _parse_as_type(example_value, text)
        except (KeyError, TypeError, ValueError):
            continue
        return format_label(value), value
    raise UsageError(
        f"{text!r} is not a value for the axis {axis}.{suggest_choice(text, values_by_label)}"
    )


def serialize_axis_value(value: Any, label: str) -> Any:
    """Return `value` in a JSON-compatible form, or return `label` if `value` has no such form."""
    try:
        return _encode_value(value)
    except TypeError:
        return label


def _encode_value(value: Any) -> Any:
    """Return `value` in a JSON-compatible form, or raise TypeError if it has none."""
    if isinstance(value, tuple):
        return list(map(_encode_value, value))
    if (dtype := to_dtype(value)) is not None:
        return {"dtype": dtype.name}
    value = value.item() if getattr(value, "shape", None) == () else value
    if (
        value is None
        or type(value) in (bool, int, str)
        or (type(value) is float and math.isfinite(value))
    ):
        return value
    raise TypeError(value)


def deserialize_axis_value(json_value: Any) -> Any:
    """Return the axis value that `serialize_axis_value` converted to `json_value`."""
    if isinstance(json_value, dict):
        import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy)
        import numpy

        return numpy.dtype(json_value["dtype"])
    return (
        tuple(map(deserialize_axis_value, json_value))
        if isinstance(json_value, list)
        else json_value
    )


def is_default_label(label: str, value: Any) -> bool:
    try:
        return format_label(value) == label
    except TypeError:
        return False


def _parse_as_type(example_value: Any, text: str) -> Any:
    """Parse `text` as a value of the same type as `example_value`."""
    if isinstance(example_value, enum.Enum):
        return {format_label(member): member for member in type(example_value)}[text.lower()]
    if isinstance(example_value, bool):
        return {"0": False, "1": True, "false": False, "true": True}[text.lower()]
    if isinstance(example_value, tuple) and example_value:
        return tuple(_parse_as_type(example_value[0], part) for part in text.split("x"))
    if to_dtype(example_value) is not None:
        return sys.modules["numpy"].dtype(text).type
    if isinstance(example_value, str | numbers.Real):
        return type(example_value)(text)  # type: ignore[call-arg]
    raise TypeError(example_value)
