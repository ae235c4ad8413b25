"""Sparse-dense float32 products, on the shapes of TensorFlow's SparseTensorDenseMatMul suite."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental import sparse

import jaxbench as jb

AXES = ("nnz", "m", "k", "n", "adjoint_a", "adjoint_b")
# Each shape is (m, k, n).
MULTI_COLUMN_SHAPES = [
    (8, 1024, 16),
    (16, 1024, 16),
    (128, 1024, 16),
    (4096, 4096, 128),
    (4096, 4096, 1024),
]
# TensorFlow's cases, with one value for each of AXES.
REFERENCE_SHAPES = [
    *[(128, m, 512, 1, False, False) for m in (8, 16, 128)],
    *[(nnz, 4096, 4096, 1, False, False) for nnz in (128, 1024, 16384)],
    *[(nnz, *shape, False, False) for nnz in (128, 1024, 16384) for shape in MULTI_COLUMN_SHAPES],
    *[
        (16384, 4096, 4096, 4096, adjoint_a, adjoint_b)
        for adjoint_a in (False, True)
        for adjoint_b in (False, True)
    ],
]
VARIANTS = ["bcoo", "bcsr", "segment_sum", "scipy", "cusparse_coo", "cusparse_csr", "dense"]
# A dense product with this many FLOPs takes about half a second on two CPU cores or on a T4 GPU.
MAX_DENSE_FLOPS = {"cpu": 5e10, "gpu": 2e12}


@jb.register
@jb.args_rows(dict(zip(AXES, shape, strict=True)) for shape in REFERENCE_SHAPES)
@jb.args_product(impl=VARIANTS)
def spmm(nnz: int, m: int, k: int, n: int, adjoint_a: bool, adjoint_b: bool, impl: str) -> jb.Case:
    """Multiply a sparse `m` x `k` matrix with `nnz` entries by a dense `k` x `n` matrix.

    With `adjoint_a` or `adjoint_b`, that operand is stored transposed, and the timed call
    transposes it back.
    """
    skip_if_unsupported(impl, adjoint_a, dense_flops=2 * m * k * n)
    rng = np.random.default_rng(0)
    a = generate_sparse_matrix(rng, nnz, (k, m) if adjoint_a else (m, k))
    b = rng.random((n, k) if adjoint_b else (k, n), np.float32)
    matrix, stored_count, multiply_matrices = convert_matrix(impl, a)

    def compute_product(matrix: Any, b: Any) -> Any:
        return multiply_matrices(matrix, b.T if adjoint_b else b, adjoint_a)

    return jb.Case(
        compile_with_cusparse(compute_product, matrix, b)
        if impl.startswith("cusparse")
        else compute_product,
        matrix,
        b,
        jit=impl != "scipy",
        expect=lambda: compute_float64_product(a.T if adjoint_a else a, b.T if adjoint_b else b),
        items=nnz * n,
        bytes=4 * nnz * n,
        flops=2 * nnz * n,
        counters={"stored": stored_count},
    )


@jb.register
@jb.args_product(nnz=[1 << 20], m=[8192], k=[8192], n=[1, 128, 512], impl=VARIANTS)
def spmm_large(nnz: int, m: int, k: int, n: int, impl: str) -> jb.Case:
    if nnz > 16384 and (impl == "scipy" or jax.default_backend() == "cpu"):
        raise jb.Skip("this size needs a GPU: it is too slow on a CPU")
    return spmm(nnz, m, k, n, False, False, impl)


# The variants. Each returns `a @ b`, or `a.T @ b` if `adjoint` is true.


def multiply_with_operator(a: Any, b: Any, adjoint: bool) -> Any:
    return (a.T if adjoint else a) @ b


def multiply_dense(a: jax.Array, b: jax.Array, adjoint: bool) -> jax.Array:
    # Disable TF32, because the other variants compute in full float32.
    return jax.lax.dot_general(a, b, make_dimension_numbers(adjoint), precision="highest")


def multiply_bcoo(a: sparse.BCOO, b: jax.Array, adjoint: bool) -> Any:
    return sparse.bcoo_dot_general(a, b, dimension_numbers=make_dimension_numbers(adjoint))


def multiply_bcsr(a: sparse.BCSR, b: jax.Array, adjoint: bool) -> Any:
    return sparse.bcsr_dot_general(a, b, dimension_numbers=make_dimension_numbers(adjoint))


def gather_and_sum(a: sparse.BCOO, b: jax.Array, adjoint: bool) -> jax.Array:
    output_axis, contracted_axis = (1, 0) if adjoint else (0, 1)
    index_mode = "promise_in_bounds"
    terms = a.data[:, None] * b.at[a.indices[:, contracted_axis]].get(mode=index_mode)
    return jax.ops.segment_sum(
        terms, a.indices[:, output_axis], a.shape[output_axis], mode=index_mode
    )


def make_dimension_numbers(adjoint: bool) -> Any:
    return ((0 if adjoint else 1,), (0,)), ((), ())


def convert_matrix(impl: str, a: scipy.sparse.coo_array) -> tuple[Any, int, Callable[..., Any]]:
    """Convert `a` to the storage format of the variant `impl`.

    Return the converted matrix, its number of stored entries, and the variant's multiply function.
    """
    if impl in ("bcoo", "segment_sum"):
        unsorted_matrix = sparse.BCOO((a.data, jnp.stack(a.coords, axis=1)), shape=a.shape)
        return unsorted_matrix, a.nnz, multiply_bcoo if impl == "bcoo" else gather_and_sum
    if impl == "dense":
        return a.toarray(), a.shape[0] * a.shape[1], multiply_dense
    csr = a.tocsr()  # The conversion sorts the entries and sums duplicates.
    if impl == "scipy":
        return csr, csr.nnz, multiply_with_operator
    layout = {"shape": a.shape, "indices_sorted": True, "unique_indices": True}
    if impl == "cusparse_coo":  # JAX uses cuSPARSE only if the entries are sorted.
        indices = jnp.stack(csr.tocoo().coords, axis=1)
        return sparse.BCOO((csr.data, indices), **layout), csr.nnz, multiply_bcoo
    return sparse.BCSR((csr.data, csr.indices, csr.indptr), **layout), csr.nnz, multiply_bcsr


def compile_with_cusparse(fn: Callable[..., Any], *args: Any) -> Any:
    """Compile `fn` for `args` ahead of time, with cuSPARSE lowering enabled.

    JAX reads `jax_bcoo_cusparse_lowering` during lowering. The flag is restored afterwards, so that
    no other case is affected. Raise `RuntimeError` if the lowered program does not call cuSPARSE.
    """
    flag = "jax_bcoo_cusparse_lowering"
    previous_value = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        lowered = jax.jit(fn).lower(*args)
    finally:
        jax.config.update(flag, previous_value)
    if "cusparse_" not in lowered.as_text():
        raise RuntimeError("JAX fell back from cuSPARSE to its generic lowering")
    return lowered.compile()


def skip_if_unsupported(impl: str, adjoint_a: bool, dense_flops: int) -> None:
    backend = jax.default_backend()
    if impl.startswith("cusparse") and backend != "gpu":
        raise jb.Skip("cuSPARSE needs a GPU")
    if impl == "cusparse_csr" and adjoint_a:
        raise jb.Skip("JAX does not lower a transposed BCSR product to cuSPARSE")
    if impl == "dense" and dense_flops > MAX_DENSE_FLOPS.get(backend, np.inf):
        raise jb.Skip(f"a dense product would take over half a second on the {backend}")


def generate_sparse_matrix(rng: np.random.Generator, nnz: int, shape: tuple[int, int]) -> Any:
    """Return a COO matrix of `nnz` unsorted entries, sampled uniformly with replacement."""
    coords = tuple(rng.integers(size, size=nnz, dtype=np.int32) for size in shape)
    return scipy.sparse.coo_array((rng.random(nnz, np.float32), coords), shape=shape)


def compute_float64_product(a: scipy.sparse.coo_array, b: np.ndarray) -> np.ndarray:
    # Use the COO entries directly, so that the reference does not depend on a format conversion.
    a_float64 = scipy.sparse.coo_array((a.data.astype(np.float64), a.coords), shape=a.shape)
    return np.reshape(a_float64 @ b.astype(np.float64, order="C"), (a.shape[0], -1))


if __name__ == "__main__":
    jb.main()
