"""Batched 3x3 linear solves, which are slower in JAX 0.9.2 than in 0.4.31. See docs/bisect.md."""

import jax.numpy as jnp
import numpy as np

import jaxbench as jb


@jb.register
@jb.args_product(batch=[80_000])
def solve_3x3(batch: int) -> jb.Case:
    rng = np.random.default_rng(0)
    a = rng.random((batch, 3, 3), np.float32) + 3 * np.eye(3, dtype=np.float32)
    b = rng.standard_normal((batch, 3, 1), np.float32)
    return jb.Case(jnp.linalg.solve, a, b, expect=lambda: np.linalg.solve(a.astype(float), b))


if __name__ == "__main__":
    jb.main()
