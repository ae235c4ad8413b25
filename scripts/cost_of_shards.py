"""Check that sharded and resumed runs of a real grid produce the same rows, and time them.

Arguments are passed to `jaxbench run`. The default is the 64 SVD cases.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SHARD_COUNT = 4
JAXBENCH_COMMAND = [sys.executable, "-m", "jaxbench"]


def time_command(*args: str) -> float:
    """Run jaxbench with `args`, and return its wall time in seconds."""
    start = time.monotonic()
    result = subprocess.run([*JAXBENCH_COMMAND, *args], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"jaxbench {args[0]} exited with status {result.returncode}: {result.stderr}")
    return time.monotonic() - start


def read_rows(path: Path) -> list[dict[str, Any]]:
    return json.loads(path.read_text())["benchmarks"]


def read_row_keys(path: Path) -> list[tuple[Any, ...]]:
    """Return the name and the indices that identify each row of the results in `path`."""
    keys = ("name", "family_index", "per_family_instance_index", "repetition_index")
    return [tuple(map(row.get, keys)) for row in read_rows(path)]


def check_shards_and_resume(run_args: list[str], directory: Path) -> bool:
    """Return whether both merged shards and a resumed run have the row keys of a full run.

    The resumed run is first killed after half of the wall time of the full run, and must preserve
    every journaled row. All result files are written to `directory`.
    """
    full_path, merged_path, resumed_path = (
        directory / f"{name}.json" for name in ("full", "merged", "resumed")
    )
    full_seconds = time_command(*run_args, f"--benchmark_out={full_path}")
    print(f"full run: {len(read_rows(full_path))} rows in {full_seconds:.1f} s")

    shard_paths = [str(directory / f"{index}.json") for index in range(SHARD_COUNT)]
    shard_seconds = [
        time_command(*run_args, f"--shard={index}/{SHARD_COUNT}", f"--benchmark_out={shard_path}")
        for index, shard_path in enumerate(shard_paths, 1)
    ]
    merge_seconds = time_command("merge", *shard_paths, f"--out={merged_path}")
    is_merge_correct = read_row_keys(merged_path) == read_row_keys(full_path)
    print(
        f"{SHARD_COUNT} shards: {min(shard_seconds) / full_seconds:.2f} "
        f"to {max(shard_seconds) / full_seconds:.2f} of the full time each, "
        f"merged in {merge_seconds:.2f} s; the same rows: {is_merge_correct}"
    )

    command = [*JAXBENCH_COMMAND, *run_args, f"--benchmark_out={resumed_path}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        time.sleep(full_seconds / 2)
        process.kill()
        printed_rows = process.communicate()[0].decode().splitlines()[3:]
    journal_text = Path(f"{resumed_path}.journal").read_text()
    saved_rows = json.loads(journal_text[: journal_text.rindex("\n    },")] + "}]}")["benchmarks"]
    resume_seconds = time_command(*run_args, f"--benchmark_out={resumed_path}", "--resume")
    is_resume_correct = read_row_keys(resumed_path) == read_row_keys(full_path) and len(
        saved_rows
    ) >= len(printed_rows)
    is_resume_correct = (
        is_resume_correct and read_rows(resumed_path)[: len(saved_rows)] == saved_rows
    )
    print(
        f"killed halfway with {len(printed_rows)} rows shown and {len(saved_rows)} saved, "
        f"resumed in {resume_seconds / full_seconds:.2f} of the full time; "
        f"none lost or repeated: {is_resume_correct}"
    )
    return is_merge_correct and is_resume_correct


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        flags = sys.argv[1:] or ["linalg", "--benchmark_filter=^svd/"]
        sys.exit(not check_shards_and_resume(["run", *flags], Path(temp_directory)))
