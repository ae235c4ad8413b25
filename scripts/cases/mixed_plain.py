"""Times the kernels of kernels.py in plain google_benchmark, with warm-up and blocking calls."""

from functools import cache, partial
from typing import Any

import google_benchmark
import jax
from kernels import KERNELS, build_kernel, make_inputs


@cache
def prepare_kernel(name: str) -> tuple[Any, list[jax.Array]]:
    return build_kernel(name), make_inputs(name)


def run_benchmark(name: str, state: google_benchmark.State) -> None:
    fn, args = prepare_kernel(name)
    jax.block_until_ready(fn(*args))
    while state:
        jax.block_until_ready(fn(*args))


for name in KERNELS:
    real_time_benchmark = google_benchmark.option.use_real_time()(partial(run_benchmark, name))
    google_benchmark.register(real_time_benchmark, name=name)

if __name__ == "__main__":
    google_benchmark.main()
