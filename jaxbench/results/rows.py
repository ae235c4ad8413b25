"""Defines a format-independent model of google_benchmark's result rows."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

FORMAT_VERSION = 1
MAX_CALL_TIME_COUNT = 500  # the maximum length of `RowDetails.samples_ns`
NS_PER_UNIT = {"ns": 1.0, "us": 1e3, "ms": 1e6, "s": 1e9}
# The keys of a row in JSON that are not counters.
ROW_KEYS = frozenset(
    {
        *("name", "family_index", "per_family_instance_index", "run_name", "run_type"),
        *("repetitions", "repetition_index", "threads", "aggregate_name", "aggregate_unit"),
        *("error_occurred", "error_message", "skipped", "skip_message", "iterations"),
        *("real_time", "cpu_time", "time_unit", "cpu_coefficient", "real_coefficient"),
        *("big_o", "rms", "label", "jaxbench"),
    }
)
# The keys of a row's `jaxbench` object: each maps to (JSON type, item type or None).
DETAIL_KEYS: dict[str, tuple[Any, Any]] = {
    "family": (str, None),
    "axes": (dict, str),
    "process": (str | int, None),
    "check": (str, None),
    "x64": (bool, None),
    "matmul_precision": (str, None),
    "samples_ns": (list, int | float),
    "notes": (list, str),
    "counter_units": (dict, str),
    "binary_counters": (list, str),
    "fault": (str, None),
    "output_types": (str, None),
    "program": (str, None),
    "backward_program": (str, None),
    "handoff_ns": (list, int | float),
}
# The backward pass of a case is compared in a row of its own, which has this additional axis. A
# family's function cannot have a parameter of that name.
BACKWARD_AXES, BACKWARD_SUFFIX = {"pass": "backward"}, "/pass:backward"
# The counter of each stage of compilation, in seconds. `compile_time` is their sum.
COUNTER_BY_STAGE = {
    "trace": "trace_time",
    "lower": "lowering_time",
    "compile": "backend_compile_time",
}
COMPILE_METRICS = ("compile_time", *COUNTER_BY_STAGE.values())
COMPILATION_COUNT = "compilation_count"  # a counter of the row of a whole script
BACKWARD_ROW_METRICS = ("real_time", "cpu_time", "device_ns", "peak_bytes")  # that have such rows
UNWAITED_TAG = "unwaited"
DISTURBED_NOTE = (
    "disturbed: the case was starved of CPU for most of its run, so its time may be too high"
)
# A note's tag is the word before its colon. Console tables and CSV have no field for notes, so
# for these formats the tags are read from the row's label.
_NOTE_TAGS = (
    f"{UNWAITED_TAG}|uneven|disturbed|unchecked|compiles|transfers|constants|folded|interpreted"
    "|warmup"
)
_NOTE_TAG_PATTERN = re.compile(rf"(?<!\w)({_NOTE_TAGS})[]:]")


@dataclass(frozen=True, slots=True)
class RowDetails:
    """The `jaxbench` object of a row in JSON. The field names are its keys."""

    family: str = ""
    axes: dict[str, str] = field(default_factory=dict)
    # Rows that share this value were timed in one process, and so are not independent.
    process: str | None = None
    check: str = "unchecked"  # or "passed", "wrong"
    x64: bool = False  # JAX's 64-bit mode was enabled
    matmul_precision: str | None = None  # "full", "tf32" or "bf16"; None without a matmul
    samples_ns: list[int] = field(default_factory=list)  # wall times of single calls
    notes: list[str] = field(default_factory=list)
    # Maps a counter's name to "/s" for a rate, or "s" for an inverted rate. Omits other counters.
    counter_units: dict[str, str] = field(default_factory=dict)
    # The names of the counters that are displayed with binary prefixes, such as Ki and Mi.
    binary_counters: list[str] = field(default_factory=list)
    fault: str | None = None  # the fault's kind
    output_types: str | None = None  # the output's floating-point dtypes
    program: str | None = None  # a digest of the compiled programs
    backward_program: str | None = None  # the same for the backward pass, if the case declares one
    handoff_ns: list[int] | None = None  # only in files of version 0.4; kept, but not used


@dataclass(frozen=True, slots=True)
class Row:
    """One repetition of a case, or one aggregate over repetitions or over a family.

    Times are per call. A `cv` or `RMS` row contains fractions instead of times, and a `BigO` row
    contains coefficients in nanoseconds. Failed and skipped rows have no times.
    """

    name: str  # without an aggregate's suffix: google_benchmark's `run_name`
    real_ns: float | None = None
    cpu_ns: float | None = None
    iterations: int = 0
    time_unit: str = "ns"  # for display only
    counters: dict[str, float] = field(default_factory=dict)
    label: str = ""
    error: str | None = None  # the error message, if the case failed
    skip: str | None = None  # the skip message, if the case was skipped
    aggregate: str | None = None  # "mean", "median", "stddev", "cv", "BigO", "RMS", ...
    big_o: str | None = None
    repetition_index: int = 0
    repetitions: int = 1
    family_index: int = 0
    instance_index: int = 0
    details: RowDetails | None = None  # None in other tools' results

    @property
    def full_name(self) -> str:
        return f"{self.name}_{self.aggregate}" if self.aggregate else self.name

    @property
    def notes(self) -> list[str]:
        """The notes in `details`, or the tags in `label` if the row has no `details`."""
        return self.details.notes if self.details else _NOTE_TAG_PATTERN.findall(self.label)

    @property
    def is_fraction(self) -> bool:
        return self.aggregate in ("cv", "RMS")


@dataclass(frozen=True, slots=True)
class Run:
    """The contents of a result file.

    `context` is google_benchmark's context. It has a `jaxbench` object if jaxbench wrote the file.
    """

    context: dict[str, Any]
    rows: list[Row]
    notes: list[str] = field(default_factory=list)  # parser warnings, such as a truncated file


def select_shown_counters(names: Collection[str]) -> list[str]:
    """Return the counter `names` that a table shows. Only a script shows compilation by stage."""
    hidden_names = () if COMPILATION_COUNT in names else COUNTER_BY_STAGE.values()
    return [name for name in names if name not in hidden_names]
