"""Defines one case with an output of 500 MB, which `ab` compares between its sides."""

import numpy as np

import jaxbench as jb


@jb.register
def outer() -> jb.Case:
    x, y = np.random.default_rng(0).standard_normal((2, 11_180), np.float32)
    return jb.Case(lambda x, y: x[:, None] * y, x, y)
