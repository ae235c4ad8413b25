"""Dense float32 linear algebra: the SVD grid of JAX commit cb182b8b22, and related routines."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import jaxbench as jb

SVD_SIZES = [1, 2, 5, 10, 100, 500, 800, 1000]
SVD_ALGORITHMS = {"cpu": ["qr", "divide_and_conquer"], "gpu": ["qr", "jacobi", "polar"]}
SIZES = [10, 100, 1000, 4096]
VARIANTS = ["jax", "scipy"]


@jb.register
@jb.args_product(m=SVD_SIZES, n=SVD_SIZES)
def svd(m: int, n: int) -> jb.Case:
    a = generate_normal(m, n)
    return jb.Case(jnp.linalg.svd, a, check=partial(check_svd, a), **count_svd_work(a))


@jb.register
@jb.args_product(m=SVD_SIZES, n=SVD_SIZES)
def svd_host(m: int, n: int) -> jb.Case:
    """Time the SVD of a NumPy array, including its transfer to the device."""
    a = copy_unaligned(generate_normal(m, n))
    return jb.Case(
        jnp.linalg.svd, a, jit=False, host=0, check=partial(check_svd, a), **count_svd_work(a)
    )


@jb.register
@jb.args_product(m=SVD_SIZES, n=SVD_SIZES, impl=["qr", "divide_and_conquer", "jacobi", "polar"])
def svd_algorithm(m: int, n: int, impl: str) -> jb.Case:
    if impl not in SVD_ALGORITHMS.get(backend := jax.default_backend(), []):
        raise jb.Skip(f"JAX has no {impl} SVD on the {backend}")
    fn = partial(jax.lax.linalg.svd, algorithm=jax.lax.linalg.SvdAlgorithm[impl.upper()])
    a = generate_normal(m, n)
    return jb.Case(fn, a, check=partial(check_svd, a), **count_svd_work(a))


@jb.register
@jb.args_product(n=[1024, 2048], impl=SVD_ALGORITHMS["gpu"])
def svd_large(n: int, impl: str) -> jb.Case:
    """Time large SVDs. On a GPU, JAX defaults to Jacobi for `n` <= 1024 and to QR otherwise."""
    skip_large_cpu_case(n > 1000, impl)
    return svd_algorithm(n, n, impl)


@jb.register
@jb.args_product(n=[3, 8, 32], batch=[256, 16384], impl=[*VARIANTS, "numpy"])
def svd_batched(n: int, batch: int, impl: str) -> jb.Case:
    """Time batches of small SVDs. cuSOLVER's batched Jacobi kernel supports at most 32x32."""
    skip_large_cpu_case(batch > 1000, impl)
    a = generate_normal(batch, n, n)
    fn = select_variant(
        impl, jax=jnp.linalg.svd, scipy=disable_finite_check(scipy.linalg.svd), numpy=np.linalg.svd
    )
    return jb.Case(fn, a, jit=impl == "jax", check=partial(check_svd, a), **count_svd_work(a))


@jb.register
@jb.args_product(n=SIZES, impl=VARIANTS)
def svd_values(n: int, impl: str) -> jb.Case:
    skip_large_cpu_case(n > 1000, impl)
    a = generate_normal(n, n)
    fn = select_variant(
        impl, jax=jnp.linalg.svdvals, scipy=disable_finite_check(scipy.linalg.svdvals)
    )
    return make_variant_case(
        impl, fn, a, check=partial(check_singular_values, a), bytes=a.nbytes + 4 * n
    )


@jb.register
@jb.args_product(n=SIZES, impl=VARIANTS)
def qr(n: int, impl: str) -> jb.Case:
    skip_large_cpu_case(n > 1000, impl)
    a = generate_normal(n, n)
    fn = select_variant(impl, jax=jnp.linalg.qr, scipy=disable_finite_check(scipy.linalg.qr))
    return make_variant_case(
        impl, fn, a, check=partial(check_qr, a), bytes=3 * a.nbytes, flops=8 * n**3 / 3
    )


@jb.register
@jb.args_product(n=SIZES, impl=VARIANTS)
def cholesky(n: int, impl: str) -> jb.Case:
    skip_large_cpu_case(n > 1000, impl)
    a = generate_symmetric(n) + make_dominant_diagonal(n)
    fn = select_variant(
        impl, jax=jax.scipy.linalg.cholesky, scipy=disable_finite_check(scipy.linalg.cholesky)
    )
    expect = make_float64_reference(np.linalg.cholesky, a)
    return make_variant_case(
        impl, partial(fn, lower=True), a, expect=expect, bytes=8 * n**2, flops=n**3 / 3
    )


@jb.register
@jb.args_product(n=SIZES, impl=VARIANTS)
def eigh(n: int, impl: str) -> jb.Case:
    skip_large_cpu_case(n > 1000, impl)
    a = generate_symmetric(n)
    fn = select_variant(
        impl,
        jax=partial(jnp.linalg.eigh, symmetrize_input=False),
        scipy=partial(disable_finite_check(scipy.linalg.eigh), driver="evd"),
    )
    return make_variant_case(impl, fn, a, check=partial(check_eigh, a), bytes=2 * a.nbytes + 4 * n)


@jb.register
@jb.args_product(n=SIZES, impl=VARIANTS)
def solve(n: int, impl: str) -> jb.Case:
    skip_large_cpu_case(n > 1000, impl)
    a, b = generate_normal(n, n) + make_dominant_diagonal(n), generate_normal(n, seed=1)
    # scipy.linalg.solve would also estimate the condition number.
    fn = select_variant(
        impl, jax=jnp.linalg.solve, scipy=lambda a, b: scipy.linalg.lapack.sgesv(a, b)[2]
    )
    work_counts = {"bytes": a.nbytes + 2 * b.nbytes, "flops": 2 * n**3 / 3 + 2 * n**2}
    return make_variant_case(
        impl, fn, a, b, expect=make_float64_reference(np.linalg.solve, a, b), **work_counts
    )


@jb.register
@jb.args_product(n=[10, 100, 1000, 2048, 4096], impl=[*VARIANTS, "jax_highest"])
def matmul(n: int, impl: str) -> jb.Case:
    skip_large_cpu_case(n > 2048, impl)
    if impl == "jax_highest" and jax.default_backend() == "cpu":
        raise jb.Skip("the same as impl:jax on a CPU, which has no TF32")
    a, b = generate_normal(n, n), generate_normal(n, n, seed=1)
    fn = select_variant(
        impl,
        jax=jnp.matmul,
        jax_highest=partial(jnp.matmul, precision="highest"),
        scipy=partial(scipy.linalg.blas.sgemm, 1.0),
    )
    expect = make_float64_reference(np.matmul, a, b)
    return make_variant_case(impl, fn, a, b, expect=expect, bytes=3 * a.nbytes, flops=2 * n**3)


# Inputs and variants


def generate_normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def generate_symmetric(n: int) -> np.ndarray:
    a = generate_normal(n, n)
    return (a + a.T) / 2


def make_dominant_diagonal(n: int) -> np.ndarray:
    """Return a diagonal matrix whose entries exceed the spectral radius of a Gaussian matrix.

    Adding it to an `n` x `n` standard normal matrix gives a well-conditioned matrix.
    """
    return (4 * n**0.5) * np.eye(n, dtype=np.float32)


def copy_unaligned(x: np.ndarray) -> np.ndarray:
    """Return a copy of `x` whose buffer is not 64-byte aligned.

    On a CPU, JAX uses a 64-byte-aligned buffer without copying it, and copies any other buffer.
    """
    buffer = np.empty(x.nbytes + 64, np.uint8)
    unaligned_copy = np.ndarray(x.shape, x.dtype, buffer, offset=(16 - buffer.ctypes.data) % 64)
    unaligned_copy[...] = x
    return unaligned_copy


def select_variant(impl: str, **variants: Callable[..., Any]) -> Callable[..., Any]:
    return variants[impl]


def disable_finite_check(scipy_function: Callable[..., Any]) -> Callable[..., Any]:
    return partial(scipy_function, check_finite=False)


def make_variant_case(
    impl: str, fn: Callable[..., Any], *args: np.ndarray, **options: Any
) -> jb.Case:
    """Return a case with `args` in the native memory order of `impl`: column-major for SciPy."""
    if impl == "scipy":
        return jb.Case(fn, *map(np.asfortranarray, args), jit=False, items=1, **options)
    return jb.Case(fn, *args, items=1, **options)


def skip_large_cpu_case(is_large: bool, impl: str) -> None:
    if is_large and (impl in ("scipy", "numpy") or jax.default_backend() == "cpu"):
        raise jb.Skip("this size needs a GPU: it is too slow on a CPU")


def count_svd_work(a: np.ndarray) -> dict[str, Any]:
    """Return the `jb.Case` work counts for the SVD of `a`.

    FLOPs are omitted because they depend on the algorithm and on its rate of convergence.
    """
    m, n = a.shape[-2:]
    matrix_count = a.size // (m * n)
    return {"items": matrix_count, "bytes": 4 * matrix_count * (m * n + m * m + n * n + min(m, n))}


# Checks. The factors of a decomposition are not unique, so they have no single expected value.
# Instead, their product and the input matrix are both applied to random vectors. A wrong product
# gives a different result for almost every vector, and the test costs O(n²) instead of O(n³).


def check_svd(a: np.ndarray, output: Any) -> None:
    u, s, vt = map(to_float64, output)
    *batch, m, n = a.shape
    assert (u.shape, vt.shape) == ((*batch, m, m), (*batch, n, n)), (
        f"U or Vt has the wrong shape: got {u.shape} and {vt.shape} for an input of shape {a.shape}"
    )
    check_orthogonal("U", u)
    check_orthogonal("Vt", vt)
    check_singular_values(a, s)
    k, x = min(m, n), generate_test_vectors(n)
    check_relative_error(
        "U S Vt = A", u[..., :k] @ (s[..., None] * (vt[..., :k, :] @ x)), to_float64(a) @ x, a
    )


def check_singular_values(a: np.ndarray, s: Any) -> None:
    expected = np.linalg.svd(to_float64(a), compute_uv=False)
    check_relative_error("singular values", to_float64(s)[..., None], expected[..., None], a)


def check_qr(a: np.ndarray, output: Any) -> None:
    q, r = map(to_float64, output)
    assert not np.tril(r, -1).any(), "R is not upper triangular"
    check_orthogonal("Q", q)
    x = generate_test_vectors(len(a))
    check_relative_error("Q R = A", q @ (r @ x), to_float64(a) @ x, a)


def check_eigh(a: np.ndarray, output: Any) -> None:
    w, v = map(to_float64, output)
    check_orthogonal("V", v)
    check_relative_error("eigenvalues", w[:, None], np.linalg.eigvalsh(to_float64(a))[:, None], a)
    x = generate_test_vectors(len(a))
    check_relative_error("V W Vt = A", v @ (w[:, None] * (v.T @ x)), to_float64(a) @ x, a)


def check_orthogonal(name: str, q: np.ndarray) -> None:
    x = np.broadcast_to(vectors := generate_test_vectors(q.shape[-1]), q.shape[:-2] + vectors.shape)
    # A Jacobi SVD accumulates many rotations in `q`, which loses about 4.3 epsilons per row.
    check_relative_error(f"orthogonality of {name}", q.swapaxes(-1, -2) @ (q @ x), x, q, factor=8)


def check_relative_error(
    description: str, actual: np.ndarray, expected: np.ndarray, matrix: np.ndarray, factor: int = 4
) -> None:
    """Assert that `actual` is close to `expected`, with a tolerance scaled to `matrix`'s size.

    The error of a stable factorization is at most `factor` times the largest dimension times the
    float32 epsilon. `description` names the checked quantity in the assertion message.
    """
    assert actual.shape == expected.shape, (
        f"{description}: shape {actual.shape}, expected {expected.shape}"
    )
    tolerance = factor * (max(matrix.shape[-2:]) + 16) * np.finfo(np.float32).eps
    error = np.max(np.abs(actual - expected).max((-2, -1)) / np.abs(expected).max((-2, -1)))
    assert error <= tolerance, f"{description}: relative error {error:.2g} exceeds {tolerance:.2g}"


def generate_test_vectors(n: int) -> np.ndarray:
    return np.random.default_rng(2).standard_normal((n, 8))


def to_float64(array: Any) -> np.ndarray:
    return np.asarray(array).astype(np.float64, copy=False)


def make_float64_reference(fn: Callable[..., Any], *args: np.ndarray) -> Callable[[], Any]:
    """Return a function that calls `fn` on `args` converted to float64."""
    return lambda: fn(*map(to_float64, args))


if __name__ == "__main__":
    jb.main()
