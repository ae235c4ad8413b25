"""Benchmarks three diffrax solves, which take seconds to trace and under 1 ms to run."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxbench as jb

ITERATION_COUNTS: dict[str, int] = {}  # Maps a case name to its step count. The default is 50.
INITIAL_SCALE = 0.5  # The state decays to one fixed point, so this does not affect the output.


@jb.register
@jb.args_product(solver=["Tsit5", "Dopri5", "Dopri8"])
def solve(solver: str) -> jb.Case:
    step_count = ITERATION_COUNTS.get(f"solve/solver:{solver}", 50)
    term = diffrax.ODETerm(lambda _, y, target: jnp.tanh(target - y))
    method = getattr(diffrax, solver)()

    def compute_final_state(target: jax.Array) -> jax.Array:
        times = jnp.linspace(0, 25, step_count + 1)
        controller = diffrax.StepTo(times)
        solution = diffrax.diffeqsolve(
            term,
            method,
            0,
            25,
            None,
            INITIAL_SCALE * target,
            target,
            stepsize_controller=controller,
        )
        return solution.ys

    return jb.Case(eqx.filter_jit(compute_final_state), np.linspace(1, 2, 64, dtype=np.float32))
