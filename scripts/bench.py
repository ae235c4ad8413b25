"""Run `jaxbench run` from a new clone.

Usage: python scripts/bench.py [--cuda12 | --cuda13] TARGET ...
"""

import os
import sys

from bootstrap import ensure_environment

if __name__ == "__main__":
    cuda_flags = [arg for arg in sys.argv[1:] if arg in ("--cuda12", "--cuda13")]
    python = ensure_environment("polars", *(flag.removeprefix("--") for flag in cuda_flags))
    args = [arg for arg in sys.argv[1:] if arg not in cuda_flags]
    os.execv(python, [str(python), "-m", "jaxbench", "run", *args])
