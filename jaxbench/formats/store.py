"""Implements the store of `track`: a directory with one immutable file per commit measurement."""

import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from jaxbench.errors import UsageError
from jaxbench.formats.destination import Destination
from jaxbench.paths import LARGE_FILE_BYTES

STORE_VERSION, VERSION_KEY = 1, "jaxbench_track"
SHORT_HASH_LENGTH = 12
_COMMIT_HASH = re.compile(r"[0-9a-f]{40,64}")
_ENTRY_FILE_NAME = re.compile(rf"[0-9a-f]{{{SHORT_HASH_LENGTH}}}-[0-9a-f]{{8}}\.json")


@dataclass(frozen=True)
class CaseValues:
    """Numeric values in an array with one row per case name.

    An array is used because a large store would not fit in memory as dictionaries.
    """

    names: tuple[str, ...]
    rows: np.ndarray

    @classmethod
    def from_mapping(cls, values_by_name: Mapping[str, Any], column_count: int) -> "CaseValues":
        rows = np.array(list(values_by_name.values()), float).reshape(
            len(values_by_name), column_count
        )
        if not np.isfinite(rows).all():
            raise ValueError("an item of 'values' or 'ratios' is not a finite number")
        return cls(_intern_names(tuple(values_by_name.keys())), rows)

    def to_json(self) -> dict[str, Any]:
        """Return a mapping from case name to row, rounded to 6 significant digits.

        A row with one column is converted to a scalar.
        """
        rows = ([float(f"{value:.6g}") for value in row] for row in self.rows.tolist())
        return {
            name: row if len(row) > 1 else row[0]
            for name, row in zip(self.names, rows, strict=True)
        }


@lru_cache(64)
def _intern_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return a cached tuple equal to `names`, so that equal tuples are stored only once."""
    return names


@dataclass(frozen=True, eq=False)
class Link:
    """One paired run of two commits. The field names are JSON keys."""

    before: str  # a full commit hash
    after: str  # a full commit hash
    ratios: CaseValues  # columns: log(after / before), its standard error, and the round count
    differing: list[str] = field(default_factory=list)  # names of the cases whose outputs differ
    versions: str = ""  # the difference between the sides' JAX versions, if any


@dataclass(frozen=True)
class StoreEntry:
    """One measurement of a commit. The field names are JSON keys."""

    commit: str
    subject: str
    date: str  # the date of the commit
    measured: str  # the timestamp of the measurement
    # The short hashes of a range of commits that includes `commit`. Each is the parent of the next.
    line: list[str]
    target: str  # the bench file or suite that was measured
    command: list[str]  # a `bisect` command with the same conditions, without --good and --bad
    metric: str
    better: str  # "higher", "lower", or empty for the metric's default direction
    cold: bool  # the value of --cold
    failure: str = ""  # why the commit does not build or load
    machine: dict[str, str] = field(default_factory=dict)
    context: dict[str, Any] = field(default_factory=dict)  # google_benchmark's context
    # The value of `metric` for each case.
    values: CaseValues = field(default_factory=lambda: CaseValues.from_mapping({}, 1))
    problems: dict[str, list[str]] = field(default_factory=dict)  # [verdict, message] by case
    links: list[Link] = field(default_factory=list)

    @property
    def metric_options(self) -> dict[str, Any]:
        """The options that must be equal in all entries of a store, keyed by flag."""
        return {"--metric": self.metric, "--better": self.better, "--cold": self.cold}

    @property
    def selection_arguments(self) -> list[str]:
        """The target, and the arguments in `command` that select cases."""
        return [
            self.target,
            *(
                argument
                for argument in self.command
                if argument.startswith(("--benchmark_f", "--axis"))
            ),
        ]


class Store:
    """The entries in a store directory. Call `refresh` to load them."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.entries: list[StoreEntry] = []  # sorted by measurement time
        self.read_errors: dict[Path, str] = {}  # a message for each damaged file
        self.unrecognized_files: list[Path] = []  # JSON files that are not entries
        self._seen_files: set[Path] = set()

    def refresh(self) -> None:
        """Load the files added since the previous call, including those of other jobs."""
        for file in _find_json_files(self.directory):
            if file in self._seen_files:
                continue
            self._seen_files.add(file)
            try:
                entry = _read_entry(file)
            except OSError as error:
                self.read_errors[file] = error.strerror or "the file cannot be read"
            except KeyError as error:
                self.read_errors[file] = f"the key {error} is missing"
            except (AttributeError, TypeError, ValueError, RecursionError) as error:
                self.read_errors[file] = str(error)
            else:
                if entry:
                    self.entries.append(entry)
                else:
                    self.unrecognized_files.append(file)
        self.entries.sort(key=lambda entry: entry.measured)

    def write_entry(self, entry: StoreEntry) -> None:
        """Write `entry` to a new file. The next `refresh` adds it to `entries`."""
        content = {VERSION_KEY: STORE_VERSION, **_serialize_fields(entry, _ENTRY_SCHEMA)}
        content["links"] = [_serialize_fields(link, _LINK_SCHEMA) for link in entry.links]
        file_name = f"{entry.commit[:SHORT_HASH_LENGTH]}-{uuid.uuid4().hex[:8]}.json"
        Destination(self.directory / file_name).write(
            json.dumps(content, default=CaseValues.to_json) + "\n"
        )


def _find_json_files(directory: Path) -> Iterator[Path]:
    """Yield the JSON files under `directory`, except hidden files and directories.

    The search is recursive because CI artifacts unpack into subdirectories.
    """
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        json_names = (
            name for name in sorted(names) if name.lower().endswith(".json") and name[0] != "."
        )
        yield from filter(Path.is_file, (Path(parent, name) for name in json_names))


# Each stored key maps to its JSON type, optionally followed by the type of its items.
_LINK_SCHEMA: dict[str, Sequence[type]] = {
    **dict.fromkeys(("before", "after", "versions"), (str,)),
    **{"differing": (list, str), "ratios": (dict,)},
}
_ENTRY_SCHEMA: dict[str, Sequence[type]] = {
    **dict.fromkeys(("commit", "subject", "date", "measured", "target"), (str,)),
    **dict.fromkeys(("metric", "better", "failure"), (str,)),
    **{"cold": (bool,), "command": (list, str), "line": (list, str), "machine": (dict, str)},
    **{"context": (dict,), "values": (dict,), "problems": (dict, list), "links": (list, dict)},
}
assert _ENTRY_SCHEMA.keys() == {entry_field.name for entry_field in fields(StoreEntry)}, (
    "changing the fields of StoreEntry requires a new STORE_VERSION"
)


def _serialize_fields(instance: StoreEntry | Link, schema: Mapping[str, Any]) -> dict[str, Any]:
    return {key: getattr(instance, key) for key in schema}


def _read_entry(file: Path) -> StoreEntry | None:
    """Read and validate the entry in `file`.

    Return None if `file` is unrelated: it lacks `VERSION_KEY`, and is not named like an entry.
    """
    with file.open("rb") as stream:
        data = stream.read(LARGE_FILE_BYTES + 1)
    # Removing NUL bytes lets the search find the key in UTF-16 too.
    has_version_key = VERSION_KEY.encode() in data or VERSION_KEY.encode() in data.replace(
        b"\0", b""
    )
    if not has_version_key and not _ENTRY_FILE_NAME.fullmatch(file.name):
        return None
    if len(data) > LARGE_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {LARGE_FILE_BYTES >> 20} MiB")
    try:
        content = json.loads(data)
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    if type(version := content[VERSION_KEY]) is int and version > STORE_VERSION:
        raise UsageError(
            f"{file} has store version {version}, but this jaxbench supports at most "
            f"{STORE_VERSION}; upgrade jaxbench to read it"
        )
    entry_fields = _validate_fields(content, _ENTRY_SCHEMA)
    entry_fields["values"] = CaseValues.from_mapping(entry_fields["values"], 1)
    entry_fields["links"] = [
        _build_link(_validate_fields(link, _LINK_SCHEMA)) for link in entry_fields["links"]
    ]
    entry_fields["machine"] = dict(sorted(entry_fields["machine"].items()))
    entry = StoreEntry(**entry_fields)
    commits = [
        entry.commit,
        *(commit for link in entry.links for commit in (link.before, link.after)),
    ]
    if not all(map(_COMMIT_HASH.fullmatch, commits)) or not {
        commit[:SHORT_HASH_LENGTH] for commit in commits
    } <= {*entry.line}:
        raise ValueError("'commit' and 'links' must use full hashes of commits listed in 'line'")
    if any(
        len(problem) != 2 or problem[0] not in ("wrong", "failed", "skipped")
        for problem in entry.problems.values()
    ):
        raise ValueError(
            "each item of 'problems' must be [verdict, message], where verdict is "
            "'wrong', 'failed' or 'skipped'"
        )
    return entry


def _build_link(link_fields: dict[str, Any]) -> Link:
    ratios = CaseValues.from_mapping(link_fields.pop("ratios"), 3)
    log_ratios, standard_errors, round_counts = ratios.rows.T
    if (
        (abs(log_ratios) > 200).any()
        or (standard_errors < 0).any()
        or (standard_errors > 200).any()
        or (round_counts < 1).any()
    ):
        raise ValueError(
            "a ratio is out of range; expected |log ratio| <= 200, 0 <= standard error <= 200 "
            "and rounds >= 1"
        )
    return Link(ratios=ratios, **link_fields)


def _validate_fields(
    content: dict[str, Any], schema: Mapping[str, Sequence[type]]
) -> dict[str, Any]:
    """Return the items of `content` that `schema` lists. Raise if a type does not match."""
    for key, (expected_type, *item_types) in schema.items():
        value = content[key]
        items = value.values() if isinstance(value, dict) else value
        if type(value) is not expected_type or (
            item_types and any(type(item) is not item_types[0] for item in items)
        ):
            raise ValueError(
                f"{key!r} or one of its items has the wrong type; expected "
                f"{' of '.join(json_type.__name__ for json_type in schema[key])}"
            )
    return {key: content[key] for key in schema}
