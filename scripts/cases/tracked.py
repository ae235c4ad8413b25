"""Defines twelve cases for the commit history that track_injected.py generates.

Each commit's `work.json` holds the commit's index and the iteration counts of the loops. The six
`loop` cases compile to a different program at every commit, even if their work is unchanged. Two
`once` cases run in NumPy and have no compiled program. `track` must therefore time those eight
cases, and can prove from the compiled program that the other four are unchanged.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxbench as jb

COMMIT_SETTINGS = json.loads(Path(__file__).with_name("work.json").read_text())
LOOP_BODIES: dict[str, tuple[Callable[[Any], Any], tuple[int, ...]]] = {
    "matmul": (lambda x: jnp.tanh(x @ x), (24, 24)),
    "sine": (lambda x: jnp.sin(x) + 0.5, (1024,)),
    "softmax": (lambda x: 8 * jax.nn.softmax(x), (32, 64)),
    "roll": (lambda x: jnp.cos(jnp.roll(x, 1)), (1024,)),
    "norm": (lambda x: jnp.tanh(x / x.std() + 0.1), (4096,)),
    "threaded": (lambda x: jnp.tanh(x @ x / 8), (96, 96)),
}
UNCHANGED_KERNELS: dict[str, tuple[Callable[[Any], Any], tuple[int, ...]]] = {
    "sort": (jnp.sort, (8192,)),
    "fft": (jnp.fft.rfft, (16384,)),
    "dot": (lambda x: x @ x, (384, 384)),
    "cumsum": (jnp.cumsum, (65536,)),
    "host_sort": (np.sort, (32768,)),
    "host_exp": (np.exp, (131072,)),
}


def make_input(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@jb.register
@jb.args_product(of=list(LOOP_BODIES))
def loop(of: str) -> jb.Case:
    loop_body, shape = LOOP_BODIES[of]

    def run_loop(x: Any) -> Any:
        # This bound changes the program at every commit. It exceeds every input value.
        x = jnp.minimum(x, 100.0 + COMMIT_SETTINGS["commit"])
        # Additional iterations add work without changing the output.
        state = jax.lax.fori_loop(0, COMMIT_SETTINGS.get(of, 100), lambda _, y: loop_body(y), x)
        return loop_body(x) + jnp.isnan(state)

    return jb.Case(run_loop, make_input(shape))


@jb.register
@jb.args_product(of=list(UNCHANGED_KERNELS))
def once(of: str) -> jb.Case:
    fn, shape = UNCHANGED_KERNELS[of]
    return jb.Case(fn, make_input(shape), jit=not of.startswith("host"))
