"""Compare `jaxbench run` on a script with plain Python on that script.

The first script takes about 5 s and calls five jitted functions. The others make more and more
calls of a trivial function, to show the cost per call.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import run_timed_report

REPETITIONS = 3
FIVE_FUNCTIONS = """
import time, jax, jax.numpy as jnp
end = time.monotonic() + 4.3
x = jax.random.normal(jax.random.key(0), (400, 400))
functions = [jax.jit(fn) for fn in (jnp.sort, jnp.tanh, jnp.cumsum, jnp.linalg.inv, jax.nn.softmax)]
while time.monotonic() < end:
    for function in functions:
        function(x).block_until_ready()
"""
MANY_CALLS = """
import jax, jax.numpy as jnp
increment, x = jax.jit(lambda x: x + 1), jnp.zeros(8)
for _ in range({call_count}):
    x = increment(x)
x.block_until_ready()
"""


def measure_script(title: str, source: str) -> None:
    """Print the median wall times of Python, of the row `script` and of the whole command."""
    samples = []
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "script.py").write_text(source)
        for _ in range(REPETITIONS):
            start = time.monotonic()
            subprocess.run([sys.executable, "script.py"], cwd=directory, check=True)
            python_seconds = time.monotonic() - start
            command = ["-m", "jaxbench", "run", "script.py", "--benchmark_format=json"]
            report = run_timed_report(command, Path(directory))
            rows = report["benchmarks"]
            samples.append((python_seconds, rows[0]["real_time"] / 1e9, report["wall"]))
    python_seconds, row_seconds, wall_seconds = map(statistics.median, zip(*samples, strict=True))
    print(
        f"{title}: python {python_seconds:.2f} s, row {row_seconds:.2f} s, "
        f"jaxbench run {wall_seconds:.2f} s for {len(rows)} rows",
        flush=True,
    )


if __name__ == "__main__":
    measure_script("five functions", FIVE_FUNCTIONS)
    for call_count in (1_000, 10_000, 100_000, 1_000_000):
        measure_script(f"{call_count:,} calls", MANY_CALLS.format(call_count=call_count))
