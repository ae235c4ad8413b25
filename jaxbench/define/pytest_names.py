"""Build case names for pytest tests, identically for collected tests and for saved results."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

MAX_LABEL_LENGTH = 40


class PytestItem(NamedTuple):
    """The identity and parameters of one pytest test."""

    node_id: str  # such as tests/test_a.py::TestB::test_c[4-qr]
    params: Mapping[str, Any]
    id: str  # the parameter id: the part of `node_id` between the brackets


class CaseName(NamedTuple):
    """A case name, split into its family and its axis labels."""

    family: str
    axes: dict[str, str]

    @property
    def name(self) -> str:
        return self.family + "".join(f"/{axis}:{label}" for axis, label in self.axes.items())


def build_case_names(tests: Sequence[PytestItem]) -> list[CaseName]:
    """Return a name for each test. Its file and parameter id are added if needed for uniqueness."""
    locations = [test.node_id.removesuffix(f"[{test.id}]").partition("::")[::2] for test in tests]
    files_by_function = defaultdict(set)
    for file, function in locations:
        files_by_function[function].add(file)
    case_names = []
    for test, (file, function) in zip(tests, locations, strict=True):
        module_parts = (
            PurePosixPath(file).with_suffix("").parts
            if len(files_by_function[function]) > 1
            else ()
        )
        case_names.append(
            CaseName(".".join([*module_parts, *function.split("::")]), _build_axis_labels(test))
        )
    name_counts = Counter(case_name.name for case_name in case_names)
    return [
        CaseName(case_name.family, case_name.axes | {"id": test.id})
        if name_counts[case_name.name] > 1
        else case_name
        for case_name, test in zip(case_names, tests, strict=True)
    ]


def _build_axis_labels(test: PytestItem) -> dict[str, str]:
    """Return a label for each parameter of `test`, keyed by parameter name.

    If `test.id` has one part per parameter, the parts are the labels. A part that pytest generated
    from the parameter's name, such as `shape0`, is replaced by the formatted value if there is one.

    If the number of parts differs, the formatted values are the labels. Parameters whose values
    cannot be formatted are then replaced by a single `id` axis.
    """
    id_parts = [test.id] if len(test.params) == 1 else re.split(r"(?<=[^-])(?<!\de)-", test.id)
    labels = {axis: _format_label(value) for axis, value in test.params.items()}
    if len(id_parts) != len(labels):
        valid_labels = {axis: label for axis, label in labels.items() if label}
        return valid_labels if len(valid_labels) == len(labels) else valid_labels | {"id": test.id}
    return {
        axis: label if label and re.fullmatch(rf"{re.escape(axis)}\d+", part) else part
        for (axis, label), part in zip(labels.items(), id_parts, strict=True)
    }


def _format_label(value: Any) -> str:
    """Return a label for `value`, which is a JSON scalar or a list or tuple of such values.

    Return "" for any other value, for an "UNSERIALIZABLE[...]" placeholder, and if the label would
    exceed MAX_LABEL_LENGTH.
    """
    if isinstance(value, list | tuple) and len(value) < MAX_LABEL_LENGTH:
        parts = list(map(_format_label, value))
        text = "x".join(parts) if all(parts) else ""
    else:
        text = str(value) if type(value) in (str, int, float, bool, type(None)) else ""
    return "" if len(text) > MAX_LABEL_LENGTH or text.startswith("UNSERIALIZABLE[") else text
