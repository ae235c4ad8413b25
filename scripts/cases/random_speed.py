"""Registers equally fast cases whose speed is drawn once in each process, for each side."""

import random

import jax
import numpy as np

import jaxbench as jb

ITERATION_COUNT = 400


@jax.jit
def run_loop(x: jax.Array, iteration_count: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(0, iteration_count, lambda _, y: (y + x / y) / 2, x)


@jb.register
@jb.args_product(spread=["narrow", "wide", "bimodal"])
def drawn(spread: str) -> jb.Case:
    rng = random.SystemRandom()
    factors = {
        "narrow": rng.lognormvariate(0, 0.01),
        "wide": rng.lognormvariate(0, 0.05),
        "bimodal": rng.choice([1, 1.2]),
    }
    iteration_count = np.array(ITERATION_COUNT * factors[spread], np.int32)
    return jb.Case(run_loop, np.full(2048, 2, np.float32), iteration_count)
