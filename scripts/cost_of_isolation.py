"""Measure how 2 GB of git-ignored data affects `ab --before git:HEAD`: wall time and bytes copied.

Run this script on an otherwise idle machine. It takes about three minutes, and needs 4 GB of free
disk space.
"""

import os
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from measuring import commit_all, run_git, run_timed_report

DATA_BYTES, REPEAT_COUNT = 2 * 10**9, 3
BENCH = """
import glob
import numpy as np
import jaxbench as jb
{}
jb.register(lambda: jb.Case(lambda x: x + 1, np.ones(4, np.float32)), name="add")
"""
TOP_LEVEL_STATEMENTS = {
    "needs no untracked file": "",
    "needs one small untracked file": "import _version",
    "memory-maps the data": "arrays = [np.memmap(name, mode='r') for name in glob.glob('data/*')]",
}
COMMAND = ["-m", "jaxbench", "ab", "bench.py", "--before=git:HEAD", "--format=json"]


def write_data(directory: Path, file_count: int) -> None:
    """Replace `directory` with one that holds DATA_BYTES of data in `file_count` equal files."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    chunk = os.urandom(10**5)
    for index in range(file_count):
        with (directory / f"{index}.bin").open("wb") as file:
            file.writelines([chunk] * (DATA_BYTES // file_count // len(chunk)))
    os.sync()


def time_ab(project: Path, title: str) -> None:
    """Print the median wall time of `ab` in `project`.

    Also print the first run's verdict counts, and its last progress message about copied data.
    """
    reports = [run_timed_report(COMMAND, project) for _ in range(REPEAT_COUNT)]
    progress_messages = re.findall(r": (.*) so far", reports[0]["stderr"]) or ["none"]
    seconds = statistics.median(report["wall"] for report in reports)
    print(
        f"{title}: {seconds:.1f} s, {reports[0]['counts']}, last progress: {progress_messages[-1]}"
    )


def time_copytree(project: Path) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        start = time.monotonic()
        shutil.copytree(project / "data", Path(temp_directory, "data"))
        print(f"shutil.copytree of the data: {time.monotonic() - start:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        project = Path(temp_directory)
        run_git(project, "init", "--quiet")
        (project / ".gitignore").write_text("data\n_version.py\n")
        (project / "_version.py").touch()
        for file_count in (0, 1, 10_000):
            write_data(project / "data", file_count)
            for title, statement in list(TOP_LEVEL_STATEMENTS.items())[
                : 3 if file_count == 1 else 2
            ]:
                (project / "bench.py").write_text(BENCH.format(statement))
                commit_all(project, title)
                time_ab(project, f"{file_count} data files, {title}")
            if file_count == 1:
                time_copytree(project)
