"""Reads the packages of the user's environment, and links them into that of a `pip:` side.

Symbolic links are used instead of a .pth file, because a directory on `sys.path` would also expose
the metadata, plugins and namespace packages of the versions that the side replaces.
"""

import csv
import hashlib
import json
import os
import re
import subprocess
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from jaxbench.errors import UsageError

_DESCRIBE_INTERPRETER_SCRIPT = """
import importlib.machinery, json, platform, sys
print(json.dumps([platform.python_version(), importlib.machinery.EXTENSION_SUFFIXES[0], sys.path]))
"""
_METADATA_SUFFIXES = (".dist-info", ".egg-info")


@dataclass(frozen=True)
class Interpreter:
    """A Python interpreter, with its site-packages directories in `sys.path` order."""

    version: str
    abi: str  # the file name suffix of its extension modules
    site_directories: list[Path]

    def has_package(self, name: str) -> bool:
        pattern = f"{name.replace('-', '_')}-*-info"
        return any(any(directory.glob(pattern)) for directory in self.site_directories)

    def list_entries(self) -> list[Path]:
        """Return the top-level files and directories of `site_directories`."""
        return [
            entry
            for directory in self.site_directories
            for entry in sorted(directory.iterdir())
            if entry.name != "__pycache__"
        ]

    def hash_packages(self) -> str:
        """Return a digest that changes if a package is added, removed, moved or replaced."""
        digest = hashlib.sha256()
        for entry in self.list_entries():
            digest.update(os.fsencode(entry))
            if entry.suffix in (".pth", ".dist-info"):
                with suppress(OSError):
                    digest.update((entry / "RECORD" if entry.is_dir() else entry).read_bytes())
        return digest.hexdigest()


class Package:
    """An installed distribution, whose .dist-info or .egg-info is at `metadata_path`."""

    def __init__(self, metadata_path: Path) -> None:
        self.metadata_path = metadata_path
        self._distribution = metadata.PathDistribution(metadata_path)
        self._metadata = self._distribution.metadata
        self.name: str = canonicalize_name(self._get_field("Name"))
        self.version = Version(self._get_field("Version"))

    @cached_property
    def files(self) -> list[str]:
        """The paths in RECORD that are inside site-packages, except bytecode caches."""
        paths = (row[0] for row in csv.reader(self._read_text("RECORD").splitlines()) if row)
        return [path for path in paths if not re.match(r"\.\./|/|(.*/)?__pycache__/", path)]

    @cached_property
    def top_level_names(self) -> set[str]:
        """The names of the entries of site-packages that hold files of this package."""
        names = {path.partition("/")[0] for path in self.files}
        if not names:  # system package managers omit RECORD
            modules = self._read_text("top_level.txt").split() or [self.name.replace("-", "_")]
            names = {module + suffix for module in modules for suffix in ("", ".py")}
        return names | {self.metadata_path.name}

    @cached_property
    def is_local(self) -> bool:
        """Whether it came from a path or URL, so that its name on an index may be unrelated."""
        # conda leaves the direct_url.json of its own build in a package.
        is_from_conda = self._read_text("INSTALLER").strip() == "conda"
        has_direct_url = bool(self._read_text("direct_url.json")) and not is_from_conda
        return has_direct_url or self.name == "jaxbench"

    @cached_property
    def is_jax_plugin(self) -> bool:
        return (
            bool(re.fullmatch(r"jax-.*-(plugin|pjrt)|libtpu(-nightly)?", self.name))
            or "jax_plugins" in self.top_level_names
            or "[jax_plugins]" in self._read_text("entry_points.txt")
        )

    def list_requirements(self, interpreter: Interpreter) -> list[Requirement]:
        """Return the requirements that apply under `interpreter`, without those of extras."""
        markers = {
            "extra": "",
            "python_full_version": interpreter.version,
            "python_version": ".".join(interpreter.version.split(".")[:2]),
        }
        return [
            requirement
            for requirement in self._requirements
            if not requirement.marker or requirement.marker.evaluate(markers)
        ]

    def is_portable_to(self, interpreter: Interpreter) -> bool:
        """Return whether the package has no extension modules and supports `interpreter`."""
        if not re.search(r"^Tag: \S*py3-none-", self._read_text("WHEEL"), re.M):
            return False
        with suppress(InvalidSpecifier, InvalidVersion):
            specifier = SpecifierSet(self._get_field("Requires-Python"))
            return specifier.contains(interpreter.version, prereleases=True)
        return True

    def write_stub_wheel(self, directory: Path) -> None:
        """Write a wheel with only metadata, so that uv can select a version that no index has."""
        lines = ["Metadata-Version: 2.1", f"Name: {self.name}", f"Version: {self.version}"]
        if not self.is_local:  # a local package is kept even if its requirements are not met
            lines += [
                f"Provides-Extra: {extra}" for extra in self._metadata.get_all("Provides-Extra", [])
            ]
            lines += [f"Requires-Dist: {item}" for item in self._requirements if not item.url]
        stem = f"{self.name.replace('-', '_')}-{self.version}"
        with zipfile.ZipFile(directory / f"{stem}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))

    @cached_property
    def _requirements(self) -> list[Requirement]:
        requirements = []
        for text in self._distribution.requires or []:
            with suppress(InvalidRequirement):
                requirements.append(Requirement(text))
        return requirements

    def _get_field(self, name: str) -> str:
        return (self._metadata.get_all(name) or [""])[0]

    def _read_text(self, file_name: str) -> str:
        return self._distribution.read_text(file_name) or ""


def inspect_interpreter(python: str) -> Interpreter:
    """Run `python` to describe it. Raise UsageError if it fails."""
    # The side inherits PYTHONPATH, so its directories need no links.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [python, "-B", "-c", _DESCRIBE_INTERPRETER_SCRIPT]
    try:
        output = subprocess.check_output(command, env=env, stdin=subprocess.DEVNULL, cwd="/")
        version, abi, search_path = json.loads(output.strip().rpartition(b"\n")[2])
    except (OSError, ValueError, subprocess.CalledProcessError):
        raise UsageError(f"{python} is not a working Python 3 interpreter") from None
    site_directories = [
        path
        for path in dict.fromkeys(map(Path, search_path))
        if path.name in ("site-packages", "dist-packages") and path.is_dir()
    ]
    return Interpreter(version, abi, site_directories)


def read_packages(entries: Iterable[Path]) -> list[Package]:
    """Return the packages whose metadata is among `entries`, except those with invalid metadata."""
    packages = []
    for entry in entries:
        if entry.suffix in _METADATA_SUFFIXES:
            with suppress(OSError, TypeError, ValueError):
                packages.append(Package(entry))
    return [package for package in packages if package.name]


def link_packages(
    source: Interpreter,
    target_directory: Path,
    kept_packages: Mapping[str, Package],
    dropped_packages: Collection[Package],
    split_packages: Collection[Package],
    has_same_abi: bool,
) -> None:
    """Link the site-packages entries of `source` into `target_directory`, without replacing files.

    An entry gets one link, even if it belongs to no package. Only the files of `kept_packages` are
    linked, individually, if the entry is shared with `target_directory`, `dropped_packages`,
    `split_packages` or another site directory, or if `has_same_abi` is false.
    """
    entries = source.list_entries()
    split_names = {entry.name for entry in target_directory.iterdir()}
    for package in (*dropped_packages, *split_packages):
        split_names |= package.top_level_names
    namespace_counts = Counter(
        entry.name for entry in entries if entry.is_dir() and not (entry / "__init__.py").exists()
    )
    split_names |= {name for name, count in namespace_counts.items() if count > 1}
    # A package that shadows a dropped one in a later site directory may have no RECORD.
    unrecorded_entries = {
        package.metadata_path.parent / name
        for package in kept_packages.values()
        if not package.files
        for name in package.top_level_names
    }
    linked_names = set()
    for entry in entries if has_same_abi else ():
        is_whole = entry.name not in split_names or entry in unrecorded_entries
        if is_whole and _link_path(entry, target_directory / entry.name, source):
            linked_names.add(entry.name)
    for package in kept_packages.values():
        for path in package.files:
            # A link below a linked directory would be created in the user's environment.
            if path.partition("/")[0] not in linked_names:
                _link_path(package.metadata_path.parent / path, target_directory / path, source)


def _link_path(path: Path, link: Path, source: Interpreter) -> bool:
    """Create `link` to `path` unless `link` exists or `path` does not. Return whether it did."""
    if os.path.lexists(link) or not path.exists():
        return False
    link.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != ".pth" or path.parent not in source.site_directories or path.is_dir():
        link.symlink_to(path)
        return True
    # A .pth file is rewritten, to make its paths absolute and to omit other site directories.
    lines = [
        line if line.startswith(("import ", "import\t")) else os.path.normpath(path.parent / line)
        for line in os.fsdecode(path.read_bytes()).splitlines()
        if line.strip() and not line.startswith("#")
    ]
    site_pattern = "|".join(re.escape(str(directory)) for directory in source.site_directories)
    lines = [line for line in lines if not re.search(rf"({site_pattern})/?($|['\"])", line)]
    link.write_bytes(os.fsencode("\n".join(lines)))
    return True
