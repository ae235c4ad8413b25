"""Compares the HLO text of two compiled programs."""

import difflib
import re
from collections import Counter
from collections.abc import Sequence

_OPERATION = re.compile(r"^\s*(?:ROOT )?%\S+ = .*? ([a-z][\w-]*)\((.*)$", re.M)
_CUSTOM_CALL_TARGET = re.compile(r'custom_call_target="([^"]*)"')
_IGNORED_OPERATIONS = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")


def diff_programs(case_name: str, hlo_texts: Sequence[str]) -> str:
    """Return a unified diff of the two `hlo_texts` of `case_name`, or "" if either is missing."""
    if len(hlo_texts) < 2 or not all(hlo_texts):
        return ""
    before, after = (f"{text}\n".splitlines(keepends=True) for text in hlo_texts)
    return "".join(difflib.unified_diff(before, after, f"before/{case_name}", f"after/{case_name}"))


def compare_operation_counts(hlo_texts: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Return (count before, count after) for each operation whose count differs in `hlo_texts`.

    `custom-call` operations come first, and then the largest changes. Return {} if either text is
    missing.
    """
    if len(hlo_texts) < 2 or not all(hlo_texts):
        return {}
    before, after = map(_count_operations, hlo_texts)
    changed_names = [name for name in before | after if before[name] != after[name]]
    changed_names.sort(key=lambda name: (" " not in name, -abs(after[name] - before[name]), name))
    return {name: (before[name], after[name]) for name in changed_names}


def _count_operations(hlo_text: str) -> Counter[str]:
    """Count the operations by name, except `_IGNORED_OPERATIONS`.

    The name of a custom call is "custom-call TARGET".
    """
    return Counter(
        " ".join([name, *_CUSTOM_CALL_TARGET.findall(arguments)])
        for name, arguments in _OPERATION.findall(hlo_text)
        if name not in _IGNORED_OPERATIONS
    )
