"""Times the 24 loops of loops.py in plain google_benchmark, with warm-up and blocking calls."""

from functools import cache, partial
from typing import Any

import google_benchmark
import jax
from loops import SIZES, StepFunction, build_loop, make_inputs


@cache
def prepare_loop(step: StepFunction, n: int) -> tuple[Any, list[jax.Array]]:
    return jax.jit(build_loop(step, n)), jax.device_put(make_inputs(step, n))


def run_benchmark(step: StepFunction, n: int, state: google_benchmark.State) -> None:
    fn, args = prepare_loop(step, n)
    fn(*args).block_until_ready()
    while state:
        fn(*args).block_until_ready()


for step, sizes in SIZES.items():
    for n in sizes:
        benchmark = google_benchmark.option.use_real_time()(partial(run_benchmark, step, n))
        google_benchmark.register(benchmark, name=f"{step.__name__}/n:{n}")

if __name__ == "__main__":
    google_benchmark.main()
