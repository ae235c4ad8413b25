"""Defines the metadata that is required to resume a run or to merge its shards."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

PACKAGE_PREFIX = "package "  # the prefix of a package's key in `Record.fingerprints`
VISIBLE_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# These settings differ between the tasks of a cluster job, and do not affect timing.
_IGNORED_SETTINGS = (*VISIBLE_DEVICE_VARIABLES, "jax_compilation_cache_dir")


@dataclass
class Origin:
    """The conditions, case selection and shard of a run. The field names are JSON keys."""

    conditions: dict[str, Any]  # flag values and bench file digests, keyed by display name
    shard: list[int] = field(default_factory=lambda: [1, 1])  # I and N of --shard I/N
    selection: str = ""  # a digest of the case names in the complete grid
    total: int = 0  # the number of cases in the complete grid
    # Maps the name of each case in this shard to the case's index in the complete grid.
    positions: dict[str, int] = field(default_factory=dict)
    is_finished: bool = False

    @property
    def shard_name(self) -> str:
        return "{}/{}".format(*self.shard)


def hash_json(value: Any) -> str:
    """Return a 16-digit hexadecimal digest of `value` serialized as JSON."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def hash_file(path: Path, length: int = 8) -> str:
    """Return `length` digits of the file's SHA-256 digest, or "missing" if there is no file."""
    if not path.is_file():
        return "missing"
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):  # a data file may be several gigabytes
            hasher.update(chunk)
    return hasher.hexdigest()[:length]


def hash_file_once(path: Path) -> str:
    """Return `hash_file(path)`, cached until the file changes."""
    if not path.is_file():
        return hash_file(path)
    file_status = path.stat()
    return _hash_file_version(
        path, (file_status.st_ino, file_status.st_size, file_status.st_ctime_ns)
    )


@cache
def _hash_file_version(path: Path, version: tuple[int, ...]) -> str:
    """Return `hash_file(path)`. `version` serves only as part of the cache key."""
    return hash_file(path)


def describe_differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return "KEY (FIRST against SECOND)" for each key whose values differ in the two mappings.

    A missing key, None and an empty value are all treated as "unset".
    """

    def format_value(value: Any) -> str:
        return "unset" if value in (None, "", [], {}) else json.dumps(value).strip('"')

    entries = (
        (key, format_value(first.get(key)), format_value(second.get(key)))
        for key in {**first, **second}
    )
    return [
        f"{key} ({first_text} against {second_text})"
        for key, first_text, second_text in entries
        if first_text != second_text
    ]


def describe_code_differences(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """Describe the fingerprints that differ between `first` and `second`.

    Ignore keys that only one mapping has, because different cases may import different modules.
    Compare packages by version only, and not by size.
    """
    common_keys = [key for key in first if key in second]
    return describe_differences(
        *(
            {key: strip_package_size(fingerprints[key]) for key in common_keys}
            for fingerprints in (first, second)
        )
    )


def strip_package_size(fingerprint: str) -> str:
    """Return `fingerprint` without the size that may follow a package's version."""
    return fingerprint.partition(" ")[0]


def get_backend_properties(context: Mapping[str, Any]) -> dict[str, Any]:
    """Return the device, versions, threads and settings in `context`, without `_IGNORED_SETTINGS`.

    The keys have the form "GROUP.KEY", such as "device.kind". The settings are included only if the
    run has exactly one target.
    """
    jaxbench_context, groups = context.get("jaxbench", {}), ["device", "versions", "threads"]
    # Omit the settings of a run with several bench files, because they may differ between files.
    if len(jaxbench_context.get("targets", ())) == 1:
        groups.append("settings")
    entries = (
        (group, key, value)
        for group in groups
        for key, value in jaxbench_context.get(group, {}).items()
    )
    return {
        f"{group}.{key}": value for group, key, value in entries if key not in _IGNORED_SETTINGS
    }
