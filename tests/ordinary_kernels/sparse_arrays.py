"""Kernels on jax.experimental.sparse arrays, three of them with sparse outputs."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental import sparse

import jaxbench as jb

IMPLS = ["first", "second", "buggy"]


def create_matrix(seed, size=256, density=0.02):
    """Return a random float32 SciPy COO array and its BCOO equivalent."""
    rng = np.random.default_rng(seed)
    matrix = scipy.sparse.random_array((size, size), density=density, dtype=np.float32, rng=rng)
    matrix.sum_duplicates()
    return matrix, sparse.BCOO.from_scipy_sparse(matrix)


@jb.register
@jb.args_product(impl=IMPLS)
def sparse_matvec(impl: str) -> jb.Case:
    """Off-by-one: the bug omits the last stored element."""
    host_matrix, matrix = create_matrix(0, size=2048, density=0.005)
    x = np.random.default_rng(0).standard_normal(2048, np.float32)

    def compute_first(matrix, x):
        return matrix @ x

    def compute_second(matrix, x, stop=None):
        rows, columns = matrix.indices[:stop].T
        return jax.ops.segment_sum(matrix.data[:stop] * x[columns], rows, matrix.shape[0])

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, stop=-1),
    }[impl]
    return jb.Case(fn, matrix, x, expect=lambda: host_matrix @ x.astype(np.float64))


@jb.register
@jb.args_product(impl=IMPLS)
def csr_graph_convolution(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the projected features to bfloat16."""
    adjacency = sparse.BCSR.from_scipy_sparse(create_matrix(1, size=512)[0].tocsr())
    rng = np.random.default_rng(1)
    x, w = rng.standard_normal((512, 64), np.float32), rng.standard_normal((64, 32), np.float32) / 8

    def compute_first(adjacency, x, w):
        return jax.nn.relu((adjacency @ x) @ w)

    def compute_second(adjacency, x, w, dtype=jnp.float32):
        return jax.nn.relu(adjacency @ (x @ w).astype(dtype).astype(x.dtype))

    def compute_expected(adjacency, x, w):
        return np.maximum(np.asarray(adjacency.todense(), np.float64) @ x @ w, 0)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.bfloat16),
    }[impl]
    return jb.Case(fn, adjacency, x, w, expect=compute_expected)


@jb.register
@jb.args_product(impl=IMPLS)
def pagerank_step(impl: str) -> jb.Case:
    """Dropped term: the bug omits the rank of the dangling nodes."""
    matrix = create_matrix(2, size=1024, density=0.005)[1]
    rank = np.full(1024, 1 / 1024, np.float32)

    def compute_first(matrix, rank):
        degree = matrix.sum(1).todense()
        flow = jnp.where(degree > 0, rank / degree, 0) @ matrix
        return 0.85 * flow + (1 - 0.85 * flow.sum()) / 1024

    def compute_second(matrix, rank, dangling=True):
        rows, columns = matrix.indices.T
        degree = jax.ops.segment_sum(matrix.data, rows, 1024)
        flow = jax.ops.segment_sum(matrix.data / degree[rows] * rank[rows], columns, 1024)
        return (
            0.85 * (flow + rank.sum(where=degree == 0) / 1024 if dangling else flow) + 0.15 / 1024
        )

    def compute_expected(matrix, rank):
        dense = np.array(matrix.todense(), np.float64)
        dense[dense.sum(1) == 0] = 1
        return 0.85 * (rank / dense.sum(1)) @ dense + 0.15 / 1024

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dangling=False),
    }[impl]
    return jb.Case(fn, matrix, rank, expect=compute_expected)


@jb.register
@jb.args_product(impl=IMPLS)
def sampled_matmul(impl: str) -> jb.Case:
    """Off-by-one: the bug starts the contraction at index 1; the output is sparse."""
    host_pattern, pattern = create_matrix(3)
    a, b = np.random.default_rng(3).standard_normal((2, 256, 64), np.float32)

    def compute_first(pattern, a, b):
        data = (a @ b.T)[pattern.indices[:, 0], pattern.indices[:, 1]]
        return sparse.BCOO((data, pattern.indices), shape=pattern.shape)

    def compute_second(pattern, a, b, start=0):
        rows, columns = pattern.indices.T
        data = jnp.sum(a[rows, start:] * b[columns, start:], 1)
        return sparse.BCOO((data, pattern.indices), shape=pattern.shape)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, start=1),
    }[impl]
    return jb.Case(
        fn, pattern, a, b, expect=lambda: (host_pattern != 0) * (a.astype(np.float64) @ b.T)
    )


@jb.register
@jb.args_product(impl=IMPLS)
def symmetrised_adjacency(impl: str) -> jb.Case:
    """Dropped term: the bug omits the self-loops from the sparse output A + A.T + I."""
    host_matrix, matrix = create_matrix(4)

    def compute_first(matrix):
        return matrix + matrix.T + sparse.eye(256)

    def compute_second(matrix, self_loops=True):
        total = matrix.T + sparse.eye(256) + matrix if self_loops else matrix.T + matrix
        return total.sum_duplicates(nse=2 * matrix.nse + 256)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, self_loops=False),
    }[impl]
    return jb.Case(
        fn, matrix, expect=lambda: host_matrix + host_matrix.T + scipy.sparse.eye_array(256)
    )


@jb.register
@jb.args_product(impl=IMPLS)
def sparse_row_normalisation(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the row sums to float16; the output is sparse."""
    matrix = create_matrix(5, density=0.05)[1]

    def compute_first(matrix):
        return matrix * (1 / matrix.sum(1).todense())[:, None]

    def compute_second(matrix, dtype=jnp.float32):
        rows = matrix.indices[:, 0]
        totals = jax.ops.segment_sum(matrix.data, rows, 256).astype(dtype)
        return sparse.BCOO((matrix.data / totals[rows], matrix.indices), shape=matrix.shape)

    def compute_expected(matrix):
        dense = np.asarray(matrix.todense(), np.float64)
        return scipy.sparse.csr_array(dense / dense.sum(1, keepdims=True))

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.float16),
    }[impl]
    return jb.Case(fn, matrix, expect=compute_expected)
