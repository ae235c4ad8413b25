"""Provides jaxbench copies, test repositories and background load to the measurement scripts."""

import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
CASES_DIRECTORY = ROOT / "scripts" / "cases"
RELEASE_COMMIT = "39be3fe"  # Version 0.1, the default release to compare this checkout with.
# The verdicts that report a change. For equally fast code, either one is a false alarm.
ALARM_VERDICTS = ("faster", "slower")
# A bench file whose skip reason is the path of the jaxbench package that the worker imported.
PACKAGE_PATH_BENCH = """\
import jaxbench as jb


@jb.register
def package():
    raise jb.Skip(jb.__file__)
"""
BACKGROUND_LOAD_SCRIPT = """
import random, time
while True:
    end = time.monotonic() + random.expovariate(1 / 0.15)
    while time.monotonic() < end:
        pass
    time.sleep(random.expovariate(1 / 0.35))
"""

Report = dict[str, Any]


def run_git(directory: Path, *args: str) -> str:
    identity = ["-c", "user.name=jaxbench", "-c", "user.email=jaxbench@example.invalid"]
    return subprocess.check_output(["git", *identity, *args], cwd=directory, text=True).strip()


def commit_all(directory: Path, message: str) -> str:
    """Commit every change in `directory`, and return the commit hash."""
    run_git(directory, "add", "--all")
    run_git(directory, "commit", "--quiet", "--message", message)
    return run_git(directory, "rev-parse", "HEAD")


@contextmanager
def create_repository(
    committed_edits: Mapping[str, str], uncommitted_edits: Mapping[str, str]
) -> Iterator[Path]:
    """Yield a temporary git repository with one commit, which contains the files in cases/.

    Both parameters map a file name to text to append to that file. `committed_edits` are applied
    before the commit, and `uncommitted_edits` after it.
    """

    def append_lines(text_by_file_name: Mapping[str, str]) -> None:
        for file_name, text in text_by_file_name.items():
            with (directory / file_name).open("a") as stream:
                print(text, file=stream)

    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        for case_path in CASES_DIRECTORY.glob("*.py"):
            shutil.copy(case_path, directory)
        append_lines(committed_edits)
        run_git(directory, "init", "--quiet")
        commit_all(directory, "Base")
        append_lines(uncommitted_edits)
        yield directory


def run_timed_report(args: Sequence[str], cwd: Path, **env: str) -> Report:
    """Run Python with `args` and an empty cache, and return the JSON that it prints.

    `env` holds additional environment variables. The result has two extra keys: `wall` (the wall
    time in seconds) and `stderr`. Exit if the process prints nothing to standard output.
    """
    with tempfile.TemporaryDirectory() as cache_directory:
        env = {**os.environ, **env, "XDG_CACHE_HOME": cache_directory}
        start = time.monotonic()
        result = subprocess.run(
            [sys.executable, *args], cwd=cwd, env=env, capture_output=True, text=True
        )
        wall_seconds = time.monotonic() - start
    return json.loads(result.stdout or sys.exit(result.stderr)) | {
        "wall": wall_seconds,
        "stderr": result.stderr,
    }


@contextmanager
def run_background_load() -> Iterator[None]:
    """Run a process that uses the CPU in random bursts until the context exits."""
    with subprocess.Popen([sys.executable, "-c", BACKGROUND_LOAD_SCRIPT]) as process:
        try:
            yield
        finally:
            process.kill()


def count_verdicts(rows: Sequence[Report], *verdicts: str) -> int:
    """Return the number of `rows` whose verdict is one of `verdicts`."""
    return sum(row["verdict"] in verdicts for row in rows)


@dataclass(frozen=True)
class JaxbenchVersion:
    """A copy of the jaxbench package that can be run in a subprocess."""

    name: str
    directory: Path  # The parent directory of the package.

    def run_command(self, cwd: Path, *args: str) -> Report:
        """Run the jaxbench command `args` in `cwd`, and return its JSON report."""
        command = ["-m", "jaxbench", args[0], "--format=json", *args[1:]]
        return run_timed_report(command, cwd, PYTHONPATH=str(self.directory))

    def run_ab(self, cwd: Path, *args: str) -> Report:
        """Return the report of `jaxbench ab`. Exit if a row fails or has an incorrect output."""
        report = self.run_command(cwd, "ab", *args)
        if failed_rows := [
            row for row in report["rows"] if count_verdicts([row], "failed", "wrong", "differs")
        ]:
            sys.exit(
                f"{report['stderr']}rows failed or had incorrect output under {self.name}: "
                f"{json.dumps(failed_rows, indent=1)}"
            )
        return report

    def verify_worker_package(self) -> None:
        """Exit if the workers import an installed jaxbench instead of the copy in `directory`."""
        with create_repository({"probe.py": PACKAGE_PATH_BENCH}, {}) as directory:
            [row] = self.run_ab(directory, "probe.py", "--before=git:HEAD")["rows"]
        if str(self.directory) not in json.dumps(row):
            sys.exit(f"the workers of {self.name} do not import from {self.directory}: {row}")


@contextmanager
def prepare_versions(
    with_release: bool, release_commit: str = RELEASE_COMMIT
) -> Iterator[list[JaxbenchVersion]]:
    """Yield a list of copies of jaxbench: this checkout, then `release_commit` if `with_release`.

    The copies are compiled to bytecode, as an installed package would be.
    """
    with tempfile.TemporaryDirectory() as temp_name:
        temp_directory = Path(temp_name).resolve()
        versions = [JaxbenchVersion("this checkout", temp_directory / "checkout")]
        shutil.copytree(ROOT / "jaxbench", versions[0].directory / "jaxbench")
        for suite_path in ROOT.glob("bench_*.py"):
            shutil.copy(suite_path, versions[0].directory)
        if with_release:
            versions.append(JaxbenchVersion(release_commit, temp_directory / "release"))
            run_git(ROOT, "archive", f"--output={temp_directory / 'release.tar'}", release_commit)
            shutil.unpack_archive(temp_directory / "release.tar", versions[1].directory)
        for version in versions:
            compileall.compile_dir(version.directory / "jaxbench", quiet=1, force=True)
            version.verify_worker_package()
        yield versions


def order_versions(versions: list[JaxbenchVersion], repetition: int) -> list[JaxbenchVersion]:
    """Return `versions`, reversed if `repetition` is odd, so that each runs first equally often."""
    return versions[::-1] if repetition % 2 else versions


def print_speedup(title: str, seconds_by_version: Mapping[JaxbenchVersion, float]) -> None:
    """Print the speedup of this checkout over the release, if both versions were timed."""
    if len(seconds_by_version) == 2:
        new_seconds, old_seconds = (
            seconds_by_version[version]
            for version in sorted(
                seconds_by_version, key=lambda version: version.name != "this checkout"
            )
        )
        print(
            f"{title}: {new_seconds:.1f} s against {old_seconds:.1f} s, "
            f"{old_seconds / new_seconds:.2f}x faster",
            flush=True,
        )
