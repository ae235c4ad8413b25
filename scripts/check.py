"""Run the linter, the format check, the type checker and the quick tests from a new clone.

If the only argument is --slow, run only the slow tests. Otherwise, pass the arguments to pytest.
"""

import subprocess
import sys

from bootstrap import ROOT, ensure_environment

PARALLEL_FLAGS = ["-n", "2", "--dist", "loadfile"]

if __name__ == "__main__":
    python, arguments = str(ensure_environment("dev")), sys.argv[1:]
    # Precompile: under PYTHONDONTWRITEBYTECODE, every test subprocess would recompile the package.
    commands = [["compileall", "-q", "jaxbench"]]
    if arguments == ["--slow"]:
        commands.append(["pytest", "-q", *PARALLEL_FLAGS, "-m", "slow"])
    else:
        commands += [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]]
        commands.append(["pytest", "-q", *(arguments or [*PARALLEL_FLAGS, "-m", "not slow"])])
    exit_codes = [
        subprocess.run([python, "-m", *command], cwd=ROOT).returncode for command in commands
    ]
    sys.exit(any(exit_codes))
