"""Renders a report's data as strict JSON."""

import json
from typing import Any

from jaxbench.errors import UsageError


def render_json(data: dict[str, Any]) -> str:
    """Serialize `data` with one line per item of each top-level list.

    Compared with full indentation, this makes a large report smaller and faster to write.
    """
    encode = json.JSONEncoder(allow_nan=False).encode

    def format_value(value: Any) -> str:
        if isinstance(value, list) and value:
            return "[\n    " + ",\n    ".join(map(encode, value)) + "\n  ]"
        return encode(value)

    try:
        fields = [f"  {encode(key)}: {format_value(value)}" for key, value in data.items()]
    except ValueError:
        raise UsageError(
            "the results contain a number that is not finite or is too large for JSON; "
            "use another --format"
        ) from None
    return "{\n" + ",\n".join(fields) + "\n}\n"
