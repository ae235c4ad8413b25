"""Times a trivial jitted call alternately as a Case and in a hand-written loop, in one process."""

import time

import google_benchmark
import jax
import jax.numpy as jnp

import jaxbench as jb

ROUND_COUNT = 15


def make_case() -> jb.Case:
    return jb.Case(lambda x: x + 1, jnp.ones(()))


def time_manual_loop(state: google_benchmark.State) -> None:
    jitted_fn, x, call_count = jax.jit(lambda x: x + 1), jnp.ones(()), 20_000
    jitted_fn(x).block_until_ready()
    while state:
        start = time.perf_counter()
        for _ in range(call_count):
            jitted_fn(x).block_until_ready()
        state.set_iteration_time((time.perf_counter() - start) / call_count)


option = google_benchmark.option
for round_index in range(ROUND_COUNT):
    jb.register(make_case, name=f"case_{round_index}")
    manual_benchmark = option.iterations(1)(option.use_manual_time()(time_manual_loop))
    google_benchmark.register(manual_benchmark, name=f"manual_{round_index}")
