"""Outputs whose checks could take quadratic time, or the memory of a dense matrix."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental import sparse

import jaxbench as jb

SCALE = int(os.environ.get("SCALE", "1"))
HAS_REFERENCE = not os.environ.get("NO_REFERENCE")


def double_tree(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: 2 * leaf, tree)


@jb.register
def leaves() -> jb.Case:
    tree = list(np.random.default_rng(0).standard_normal((5000 * SCALE, 8), np.float32))
    return jb.Case(double_tree, tree, expect=double_tree if HAS_REFERENCE else None)


@jb.register
def sparse_entries() -> jb.Case:
    rng, size = np.random.default_rng(0), 1_000_000 * SCALE
    data = rng.standard_normal(size, np.float32)
    indices = np.stack([np.arange(size), rng.permutation(size)], 1)
    matrix = sparse.BCOO((jnp.asarray(data), jnp.asarray(indices)), shape=(size, size))
    reference = scipy.sparse.coo_array((2 * data, indices.T), shape=(size, size))
    return jb.Case(lambda m: 2 * m, matrix, expect=(lambda: reference) if HAS_REFERENCE else None)
