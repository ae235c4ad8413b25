"""Registers loops over arrays of any count and size, for measuring how `ab` scales.

Select the cases with --axis=index=0,1,... and the size of each input with --axis=length=N.
"""

import jax
import numpy as np
from loops import INITIAL_SCALE

import jaxbench as jb


@jb.register
@jb.args_product(index=[0], length=[4096])
def sized(index: int, length: int) -> jb.Case:
    def run_loop(x: jax.Array) -> jax.Array:
        values = x[: 4096 + index]
        return jax.lax.fori_loop(0, 50, lambda _, y: (y + values / y) / 2, INITIAL_SCALE * values)

    return jb.Case(run_loop, np.full(length + index, 2, np.float32))
