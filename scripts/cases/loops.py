"""Defines six fixed-point loops at four sizes each, for timing how soon `ab` reaches a verdict.

Each iteration depends on the previous one, so XLA cannot eliminate any of them. Every loop reaches
its fixed point long before it ends, so neither ITERATION_COUNTS nor INITIAL_SCALE affects an
output.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

ITERATION_COUNTS: dict[str, int] = {}  # Maps a case name to its count. The default is 50.
INITIAL_SCALE = 0.5  # Changing this value changes every program, but not its work.

StepFunction = Callable[..., jax.Array]


# The name of each step function is also the name of its benchmark family.
def newton(y: jax.Array, x: jax.Array) -> jax.Array:
    return (y + x / y) / 2


def stencil(y: jax.Array, x: jax.Array) -> jax.Array:
    padded = jnp.pad(y, 1)
    return x + (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]) / 8


def gather(y: jax.Array, x: jax.Array, order: jax.Array) -> jax.Array:
    return x + y[order] / 2


def power(y: jax.Array, x: jax.Array, a: jax.Array) -> jax.Array:
    product = a @ y
    return product / jnp.linalg.norm(product)


def spectral(y: jax.Array, x: jax.Array) -> jax.Array:
    spectrum = jnp.fft.rfft(y)
    return x + jnp.fft.irfft(spectrum / (2 + jnp.arange(len(spectrum), dtype=y.dtype)))


def triangular(y: jax.Array, x: jax.Array, a: jax.Array) -> jax.Array:
    return x + solve_triangular(a, y, lower=True)


SIZES: dict[StepFunction, list[int]] = {
    newton: [32768, 131072, 524288, 2097152],
    stencil: [40, 96, 256, 768],
    gather: [2048, 8192, 32768, 262144],
    power: [256, 512, 1024, 1536],
    spectral: [32, 256, 4096, 16384],
    triangular: [32, 96, 256, 640],
}


def make_inputs(step: StepFunction, n: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)

    def make_positive_array(*shape: int) -> np.ndarray:
        return 1 + rng.random(shape, np.float32)

    if step is stencil:
        return [make_positive_array(n, n)]
    if step is gather:
        return [make_positive_array(n), rng.permutation(n).astype(np.int32)]
    if step is power:
        return [make_positive_array(n), make_positive_array(n, n)]
    if step is triangular:
        return [
            make_positive_array(n, 8),
            make_positive_array(n, n) / n + 4 * np.eye(n, dtype=np.float32),
        ]
    return [make_positive_array(n)]


def build_loop(step: StepFunction, n: int) -> StepFunction:
    """Return a function that applies `step` repeatedly, for the case of size `n`."""
    iteration_count = ITERATION_COUNTS.get(f"{step.__name__}/n:{n}", 50)

    def run_loop(x: jax.Array, *extra_args: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(
            0, iteration_count, lambda _, y: step(y, x, *extra_args), INITIAL_SCALE * x
        )

    return run_loop
