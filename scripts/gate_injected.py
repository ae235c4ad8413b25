"""Run `ab --gate` with a 10% threshold on three edits: no effect, 30% slower, and incorrect."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bisect_injected import BENCH_SOURCE, KERNEL_TEMPLATE, run_git

# Maps the name of an edit to `(kernel_source, should_pass)`.
KERNEL_EDITS = {
    "unchanged": (KERNEL_TEMPLATE.format(revision=1, iteration_count=100), True),
    "slower": (KERNEL_TEMPLATE.format(revision=1, iteration_count=130), False),
    "wrong": (KERNEL_TEMPLATE.format(revision=1, iteration_count=3), False),
}


def check_gate(directory: Path, edit_name: str) -> bool:
    """Apply the edit `edit_name`, and return whether the gate passes or fails as expected."""
    kernel_source, should_pass = KERNEL_EDITS[edit_name]
    (directory / "kernel.py").write_text(kernel_source)
    flags = ["--before=git:HEAD", "--cores=1", "--gate", "--format=json", "--save=/dev/null"]
    command = [sys.executable, "-m", "jaxbench", "ab", "bench.py", *flags]
    start = time.monotonic()
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if not result.stdout:
        sys.exit(f"jaxbench ab exited with status {result.returncode}: {result.stderr}")
    report = json.loads(result.stdout)
    [row] = report["rows"]
    ratio_text = (
        "{ratio:.3f} ({ratio_low:.3f}–{ratio_high:.3f})".format(**row) if row["ratio"] else "-"
    )
    print(
        f"{edit_name}: status {result.returncode} in {time.monotonic() - start:.0f} s, "
        f"{row['verdict']}, ratio {ratio_text}. {report['gate']['message']}"
    )
    return report["gate"]["passed"] == should_pass == (result.returncode == 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        root = Path(temp_directory)
        (root / "bench.py").write_text(BENCH_SOURCE)
        (root / "kernel.py").write_text(KERNEL_TEMPLATE.format(revision=0, iteration_count=100))
        (root / "pyproject.toml").write_text("[tool.jaxbench]\nfail-above = 10\n")
        for command in ("init --quiet", "add --all", "commit --quiet --message Base"):
            run_git(root, *command.split())
        check_results = [check_gate(root, edit_name) for edit_name in KERNEL_EDITS]
    sys.exit(not all(check_results))
