"""Builds the virtual environments of `pip:` sides with uv, and caches them."""

import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from jaxbench.errors import UsageError
from jaxbench.redaction import redact_patterns
from jaxbench.sides.pip_config import translate_pip_config
from jaxbench.sides.site_packages import (
    Interpreter,
    Package,
    inspect_interpreter,
    link_packages,
    read_packages,
)
from jaxbench.system import reaper
from jaxbench.system.directories import (
    create_temporary_directory,
    get_cache_directory,
    get_fallback_cache_directory,
)
from jaxbench.text import print_message

_WORKER_REQUIREMENTS = ("jax", "numpy", "scipy", "google-benchmark")
_NOTES_FILE = "notes.txt"
# A library's lower bound on JAX is often too low, so its releases from long after a JAX release
# may resolve and then fail on import. Releases up to this long after it are preferred.
_RELEASE_WINDOW = timedelta(days=60)


def ensure_environment(
    python: str, requirements: Sequence[str], device: str | None, baseline_python: str | None = None
) -> str:
    """Return the interpreter of an environment with `requirements` and the user's other packages.

    The environment is built from the interpreter `python`, unless it is already cached. The user's
    packages are those of `python` if it has JAX, or else those of the current interpreter. If they
    include JAX's CUDA plugin, the new environment also gets a CUDA plugin, unless `device`
    is "cpu" or `requirements` names a CUDA, ROCm or TPU build of JAX. It prefers the CUDA version
    of `baseline_python`, the interpreter that the new environment will be compared with.
    """
    target = inspect_interpreter(python)
    source = target if target.has_package("jax") else inspect_interpreter(sys.executable)
    split_requirements = [
        requirement for text in requirements for requirement in _split_requirements(text)
    ]
    has_accelerator_requirement = any(
        re.search(r"jax.*(cuda|rocm|tpu)", requirement, re.I) for requirement in split_requirements
    )
    extras = [] if device == "cpu" or has_accelerator_requirement else _list_cuda_extras(source)
    if baseline_python:
        prefix = Path(baseline_python).parent.parent
        extras.sort(key=lambda extra: not any(prefix.glob(f"lib/*/*/jax_{extra}_plugin*")))
    cache_key = json.dumps(
        [
            python,
            split_requirements,
            extras,
            target.abi,
            source.hash_packages(),
            list(map(_get_local_stamp, split_requirements)),
        ]
    )
    directory = (
        get_cache_directory() / "environments" / hashlib.sha256(cache_key.encode()).hexdigest()[:16]
    )
    if not directory.exists():
        print_message(
            f"building an environment for {redact_patterns(' '.join(split_requirements))}"
        )
        directory.parent.mkdir(parents=True, exist_ok=True)
        with create_temporary_directory(directory.parent) as temporary_directory:
            staging_directory = temporary_directory / "environment"
            builder = _EnvironmentBuilder(staging_directory, source, target)
            builder.build(python, split_requirements, extras)
            with suppress(OSError):  # a concurrent run has already created `directory`
                staging_directory.rename(directory)
    os.utime(directory)  # cache pruning keeps the most recently used environments
    side_python = str(directory / "bin" / "python")
    # A bench file that fails to import a package ends the command before there is a report.
    for note in read_environment_notes(side_python):
        print_message(f"pip:{redact_patterns(' '.join(split_requirements))} {note}")
    return side_python


def read_environment_notes(python: str) -> list[str]:
    """Return how the packages of the `pip:` environment of `python` differ from the user's.

    Each note is a sentence without its subject, which is the side.
    """
    return (Path(python).parent.parent / _NOTES_FILE).read_text(encoding="utf-8").splitlines()


def run_uv(*args: str | Path, stdin: str = "") -> str:
    """Run uv with `args`, and return its stdout. Raise UsageError if it fails."""
    from uv import find_uv_bin

    flags, env = translate_pip_config() if args[0] == "pip" else ([], {})
    command = [find_uv_bin(), "--quiet", *args, *flags]
    if get_cache_directory() == get_fallback_cache_directory():
        env["UV_CACHE_DIR"] = str(get_fallback_cache_directory() / "uv")
    pipe = subprocess.PIPE
    result = reaper.run_command(
        command, stdin, stdout=pipe, stderr=pipe, env=env | dict(os.environ)
    )
    if result.returncode:
        raise UsageError(f"uv cannot build the environment: {' '.join(result.stderr.split())}")
    return result.stdout


class _EnvironmentBuilder:
    """Builds an environment for the interpreter `target` from the packages of `source`.

    Only packages that differ from those of `source` are installed. The others are linked.
    """

    def __init__(self, directory: Path, source: Interpreter, target: Interpreter) -> None:
        self._directory, self._source, self._target = directory, source, target
        self._stub_directory = directory.with_name("stubs")
        self._all_packages = read_packages(source.list_entries())
        # The first package of a name on `sys.path` shadows the others.
        self._packages = {package.name: package for package in reversed(self._all_packages)}
        self._user_versions = {name: package.version for name, package in self._packages.items()}
        self._preferred_versions = dict(self._user_versions)
        self._linkable_packages = {
            name: package
            for name, package in self._packages.items()
            if source.abi == target.abi or package.is_portable_to(target)
        }

    def build(self, python: str, requirements: list[str], extras: list[str]) -> None:
        """Create the environment, with the first of JAX's `extras` that is available."""
        run_uv("venv", "--relocatable", "--python", python, self._directory)
        [site_directory] = self._directory.glob("lib/*/site-packages")
        # A request for a release is not met by a working copy that has the same version number.
        requested_names = self._list_requested_names(requirements)
        for name in requested_names:
            if name in self._linkable_packages and self._packages[name].is_local:
                del self._linkable_packages[name]
        self._stub_directory.mkdir()
        for package in self._linkable_packages.values():
            package.write_stub_wheel(self._stub_directory)

        # uv only warns if the JAX release lacks an extra, so check that its plugin is resolved.
        for extra in extras or [""]:
            jax_requirement = f"jax[{extra}]" if extra else "jax"
            core_pins = self._resolve_pins([*requirements, *_WORKER_REQUIREMENTS, jax_requirement])
            if f"jax-{extra}-plugin" in _parse_versions(core_pins):
                break
        self._install_pins(core_pins)
        # The name and version of a path requirement are known only once it is installed.
        core_versions = _parse_versions(core_pins) | _read_versions(site_directory)
        stale_names = self._find_stale_backends(core_versions, site_directory)
        pins, omitted_names = self._resolve_conflicts(core_pins, core_versions, stale_names)
        self._install_pins([pin for pin in pins if pin not in core_pins])
        installed_versions = _read_versions(site_directory)
        dropped_names = {*installed_versions, *stale_names, *omitted_names}
        kept_packages = {
            name: package
            for name, package in sorted(self._linkable_packages.items())
            if name not in dropped_names
        }
        self._link_packages(site_directory, kept_packages, installed_versions)
        self._write_notes(kept_packages, installed_versions, requested_names | stale_names)

    def _list_requested_names(self, requirements: list[str]) -> set[str]:
        """Return the package names in `requirements` and in the files that they include."""
        if any(re.match(r"-r|--requirement", requirement) for requirement in requirements):
            requirements = self._resolve_pins(requirements, "--no-deps")
        matches = (re.match(r"\w[\w.-]*(?![\w./-])", requirement) for requirement in requirements)
        return {canonicalize_name(match[0]) for match in matches if match}

    def _resolve_pins(self, requirements: Iterable[str], *flags: str) -> list[str]:
        """Return the requirements-file lines that pin `requirements` and their dependencies."""
        pins_file = self._directory.with_name("requirements.txt")
        # uv keeps the pins in its output file wherever the requirements allow.
        pins_file.write_text("\n".join(_format_pins(self._preferred_versions)))
        if self._stub_directory.exists():
            requirements = [f"--find-links {self._stub_directory.as_uri()}", *requirements]
        self._run_compile(requirements, "--no-annotate", "--output-file", str(pins_file), *flags)
        return [line for line in pins_file.read_text().splitlines() if re.match(r"[^#\s]", line)]

    def _run_compile(self, requirements: Iterable[str], *flags: str) -> str:
        arguments = ["--no-header", "--python", str(self._directory), *flags, "-"]
        return run_uv("pip", "compile", *arguments, stdin="\n".join(requirements))

    def _install_pins(self, pins: list[str]) -> None:
        """Install each of `pins` that no linkable package satisfies."""
        linkable_pins = _format_pins(
            {name: package.version for name, package in self._linkable_packages.items()}
        )
        if pins := [pin for pin in pins if pin not in linkable_pins]:
            flags = ["--python", str(self._directory), "--no-deps", "--compile-bytecode"]
            run_uv("pip", "install", *flags, "--requirement", "-", stdin="\n".join(pins))

    def _find_stale_backends(
        self, core_versions: Mapping[str, Version], site_directory: Path
    ) -> set[str]:
        """Return the user's jaxlib and plugins that do not match the JAX in `core_versions`."""
        installed_packages = read_packages(site_directory.iterdir())
        if self._source.abi == self._target.abi and not any(
            package.name in ("jax", "jaxlib") or package.is_jax_plugin
            for package in installed_packages
        ):
            return set()
        return {
            name
            for name, package in self._packages.items()
            if (name == "jaxlib" or package.is_jax_plugin) and name not in core_versions
        }

    def _resolve_conflicts(
        self, core_pins: list[str], core_versions: Mapping[str, Version], stale_names: set[str]
    ) -> tuple[list[str], set[str]]:
        """Return pins for the packages that conflict with `core_pins`, and the unresolvable names.

        `core_pins` stay fixed, so the user's other packages cannot change JAX's dependencies.
        """
        replaceable_packages = {
            name: package
            for name, package in sorted(self._packages.items())
            if not (package.is_local or name in core_versions or name in stale_names)
        }
        pins = core_pins
        selected_names: list[str] = []
        visited_names: set[str] = set()
        omitted_names: set[str] = set()
        # A replacement can conflict with further packages, so repeat until none is left.
        while conflicting_names := [
            name
            for name, package in replaceable_packages.items()
            if name not in visited_names
            and (
                name not in self._linkable_packages
                or self._list_unmet_requirements(
                    package, {**core_versions, **_parse_versions(pins)}
                )
            )
        ]:
            visited_names.update(conflicting_names)
            # Dependents come first, so that uv selects replacements that are compatible with them.
            dependent_names = self._find_dependents(conflicting_names, replaceable_packages)
            # uv would replace a dependent whose requirements the user's environment already breaks.
            new_names = [
                name
                for name in dependent_names
                if name not in selected_names
                and not self._list_broken_requirements(self._packages[name])
            ]
            new_names += [name for name in conflicting_names if name not in selected_names]
            batches = [new_names]
            while batches:
                batch = batches.pop()
                if resolved_pins := self._try_resolve_names(core_pins, [*selected_names, *batch]):
                    pins, selected_names = resolved_pins, [*selected_names, *batch]
                elif len(batch) > 1:
                    batches += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
                else:
                    omitted_names.update(set(batch) & set(conflicting_names))
        return self._prefer_contemporary_releases(pins, core_pins, selected_names), omitted_names

    def _try_resolve_names(self, fixed_pins: list[str], names: list[str]) -> list[str] | None:
        """Return pins for `fixed_pins` and the packages `names`, or None if unresolvable."""
        # Backtracking through old source distributions would build each of them.
        flags = [f"--only-binary={name}" for name in names]
        try:
            return self._resolve_pins([*fixed_pins, *names], *flags)
        except UsageError as error:
            # After a network error, the cache must not get an environment that lacks a package.
            is_unsolvable = re.search("No solution found|Failed to build", str(error))
            if not is_unsolvable or "network was disabled" in str(error):
                raise
            return None

    def _list_unmet_requirements(
        self, package: Package, side_versions: Mapping[str, Version]
    ) -> list[Requirement]:
        """Return the requirements of `package` that are unmet only because of the side.

        `side_versions` has the versions that override the user's.
        """
        versions = {**self._user_versions, **side_versions}
        broken_requirements = self._list_broken_requirements(package)
        return [
            requirement
            for requirement in package.list_requirements(self._target)
            if not _is_satisfied(requirement, versions) and requirement not in broken_requirements
        ]

    def _list_broken_requirements(self, package: Package) -> list[Requirement]:
        """Return the requirements of `package` that are unmet in the user's environment."""
        return [
            requirement
            for requirement in package.list_requirements(self._source)
            if not _is_satisfied(requirement, self._user_versions)
        ]

    def _find_dependents(self, names: Iterable[str], packages: Mapping[str, Package]) -> list[str]:
        """Return the names of the other `packages` that depend on `names`, directly or not."""
        found_names = set(names)
        dependent_names: list[str] = []
        while new_names := [
            name
            for name, package in packages.items()
            if name not in found_names
            and any(
                canonicalize_name(requirement.name) in found_names
                for requirement in package.list_requirements(self._target)
            )
        ]:
            found_names.update(new_names)
            dependent_names += new_names
        return dependent_names

    def _prefer_contemporary_releases(
        self, pins: list[str], core_pins: list[str], selected_names: list[str]
    ) -> list[str]:
        """Return `pins`, with each replaced JAX library limited to _RELEASE_WINDOW if possible."""
        versions = _parse_versions(pins)
        library_names = [
            name
            for name in self._find_dependents(["jax"], self._packages)
            if name in selected_names and versions.get(name) != self._user_versions[name]
        ]
        if not library_names or versions.get("jax") in (None, self._user_versions.get("jax")):
            return pins
        try:
            lock_text = self._run_compile(
                [f"jax=={versions['jax']}"], "--no-deps", "--format=pylock.toml"
            )
            upload_time = tomllib.loads(lock_text)["packages"][0]["wheels"][0]["upload-time"]
        except (UsageError, LookupError):  # the index has no upload times, or uv is too old
            return pins
        date_flag = f"--exclude-newer={(upload_time + _RELEASE_WINDOW).date()}"
        for name in library_names:
            with suppress(UsageError):  # the library has no release before that date
                output = self._run_compile(
                    [f"{name}<={versions[name]}"], "--no-deps", "--only-binary=:all:", date_flag
                )
                self._preferred_versions |= _parse_versions(output.splitlines())
        # The user's other packages stay fixed, so that this cannot cause a new conflict.
        fixed_versions = {
            name: version
            for name, version in versions.items()
            if name in self._packages and name not in library_names
        }
        fixed_pins = [*core_pins, *_format_pins(fixed_versions)]
        return self._try_resolve_names(fixed_pins, library_names) or pins

    def _link_packages(
        self,
        site_directory: Path,
        kept_packages: Mapping[str, Package],
        installed_versions: Mapping[str, Version],
    ) -> None:
        """Link `kept_packages`, and the files that belong to no package, into `site_directory`."""
        # A plugin finds the nvidia-* libraries through `$ORIGIN/..`, which in a linked directory
        # is the user's site-packages.
        has_new_cuda_libraries = any(name.startswith("nvidia-") for name in installed_versions)
        link_packages(
            self._source,
            site_directory,
            kept_packages,
            [item for item in self._all_packages if kept_packages.get(item.name) is not item],
            [
                item
                for item in kept_packages.values()
                if has_new_cuda_libraries and item.is_jax_plugin
            ],
            has_same_abi=self._source.abi == self._target.abi,
        )

    def _write_notes(
        self,
        kept_packages: Mapping[str, Package],
        installed_versions: Mapping[str, Version],
        unreported_names: set[str],
    ) -> None:
        """Write the replaced and omitted packages, and the unmet requirements, to _NOTES_FILE."""
        names = sorted(self._packages.keys() - {*kept_packages, *unreported_names, "jaxbench"})
        replacements = [
            f"{name} {installed_versions[name]} (yours: {self._user_versions[name]})"
            for name in names
            if installed_versions.get(name) not in (None, self._user_versions[name])
        ]
        notes = [f"has {', '.join(replacements)}."] if replacements else []
        notes += [
            f"omits {name} {self._user_versions[name]}, which has no compatible version."
            for name in names
            if name not in installed_versions
        ]
        notes += [
            f"keeps {name} {package.version}, although it requires {item.name}{item.specifier}."
            for name, package in kept_packages.items()
            if name != "jaxbench"  # its workers support older versions than it requires
            for item in self._list_unmet_requirements(package, installed_versions)
        ]
        (self._directory / _NOTES_FILE).write_text("\n".join(notes), encoding="utf-8")


def _read_versions(site_directory: Path) -> dict[str, Version]:
    return {package.name: package.version for package in read_packages(site_directory.iterdir())}


def _format_pins(versions: Mapping[str, Version]) -> list[str]:
    return [f"{name}=={version}" for name, version in versions.items()]


def _parse_versions(pins: Iterable[str]) -> dict[str, Version]:
    """Return the version of each NAME==VERSION in `pins`, by name. Paths and URLs are skipped."""
    matches = (re.match(r"([\w.-]+)==(\S+)", pin) for pin in pins)
    return {match[1]: Version(match[2]) for match in matches if match}


def _is_satisfied(requirement: Requirement, versions: Mapping[str, Version]) -> bool:
    version = versions.get(canonicalize_name(requirement.name))
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def _split_requirements(text: str) -> list[str]:
    """Split `text` at whitespace, unless it is one requirement, option or path with spaces."""
    is_single_requirement = re.search(r"\s[<>=!~@;(\[]|[<>=@;,]\s|^-", text) or Path(text).exists()
    return [text] if is_single_requirement else text.split()


def _list_cuda_extras(interpreter: Interpreter) -> list[str]:
    """Return JAX's installed CUDA extra and then any older extra, or [] if none is installed.

    cuda12 is a fallback for cuda13, which requires JAX 0.7 or later.
    """
    extras = ["cuda13", "cuda12"]
    for index, extra in enumerate(extras):
        if interpreter.has_package(f"jax-{extra}-plugin"):
            return extras[index:]
    return []


def _get_local_stamp(requirement: str) -> list[object] | None:
    """Return the path and latest mtime of a local `requirement`, or None if it is not local.

    The result is part of the cache key, so a rebuilt wheel or an edited project gets a new
    environment.
    """
    path = Path(requirement.rpartition("file://")[2].removeprefix("-r").removeprefix("-e").strip())
    if not re.search(r"/|^\.|\.(whl|txt|tar\.gz)$", requirement) or not path.exists():
        return None
    files = [path] if path.is_file() else [entry for entry in path.rglob("*") if entry.is_file()]
    return [str(path.resolve()), max((file.stat().st_mtime_ns for file in files), default=0)]
