"""Time `run` and `ab` on large outputs, with checks and with --no-check.

`run` checks against a reference. `ab` has none, so it compares the sides' outputs.
"""

import argparse

from measuring import CASES_DIRECTORY, run_timed_report

FLAGS_BY_COMMAND = {
    "run": ["--benchmark_format=json"],
    "ab": ["--before=env:SIDE=before", "--tolerance=1e5", "--format=json"],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", default="1", help="multiplies the size of each output")
    scale = parser.parse_args().scale
    for case in ("leaves", "sparse_entries"):
        for command, flags in FLAGS_BY_COMMAND.items():
            args = ["-m", "jaxbench", command, "large_outputs.py", f"--benchmark_filter={case}"]
            env = {"SCALE": scale, "NO_REFERENCE": "1" if command == "ab" else ""}
            checked, unchecked = (
                run_timed_report([*args, *flags, *check_flags], CASES_DIRECTORY, **env)
                for check_flags in ([], ["--no-check"])
            )
            [row] = checked.get("benchmarks") or checked["rows"]
            assert "max_error" in row.get("counters", row), row
            print(
                f"{case}, {command}: {checked['wall']:.1f} s; {unchecked['wall']:.1f} s unchecked"
            )
