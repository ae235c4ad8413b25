"""Dense linear algebra and statistics, with x64 enabled for the two float64 kernels."""

from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import scipy.linalg
import scipy.stats

import jaxbench as jb

IMPLS = ["first", "second", "buggy"]
jax.config.update("jax_enable_x64", True)


@jb.register
@jb.args_product(impl=IMPLS)
def matrix_chain(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the intermediate product to bfloat16."""
    rng = np.random.default_rng(0)
    a = rng.standard_normal((128, 256), np.float32)
    b = rng.standard_normal((256, 256), np.float32)
    c = rng.standard_normal((256, 64), np.float32)

    def compute_first(a, b, c):
        return (a @ b) @ c

    def compute_second(a, b, c, dtype=jnp.float32):
        return a @ (b @ c).astype(dtype)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.bfloat16),
    }[impl]
    return jb.Case(fn, a, b, c, expect=lambda a, b, c: a.astype(np.float64) @ b @ c)


@jb.register
@jb.args_product(impl=IMPLS)
def blocked_matmul(impl: str) -> jb.Case:
    """Off-by-one: the bug omits the last index of the bfloat16 contraction."""
    rng = np.random.default_rng(1)
    a = rng.standard_normal((64, 1024)).astype(jnp.bfloat16)
    b = (0.02 * rng.standard_normal((1024, 128))).astype(jnp.bfloat16)

    def compute_second(a, b, stop=1024):
        a, b = a[:, :stop], b[:stop]
        dot = partial(jnp.dot, preferred_element_type=jnp.float32)
        blocks = [dot(a[:, i : i + 256], b[i : i + 256]) for i in range(0, stop, 256)]
        return sum(blocks).astype(a.dtype)

    fn = {
        "first": jnp.matmul,
        "second": compute_second,
        "buggy": partial(compute_second, stop=1023),
    }[impl]
    return jb.Case(fn, a, b, expect=lambda a, b: a.astype(np.float64) @ b.astype(np.float64))


@jb.register
@jb.args_product(impl=IMPLS)
def gaussian_process_weights(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the Cholesky factor of an RBF kernel matrix to float16."""
    rng = np.random.default_rng(2)
    x = rng.uniform(0, 10, 128)
    gram = (np.exp(-0.5 * (x[:, None] - x) ** 2) + 0.01 * np.eye(128)).astype(np.float32)
    y = (np.sin(x) + 0.1 * rng.standard_normal(128)).astype(np.float32)

    def compute_first(gram, y):
        return jnp.linalg.solve(gram, y)

    def compute_second(gram, y, dtype=jnp.float32):
        factor = jnp.linalg.cholesky(gram).astype(dtype).astype(y.dtype)
        return jsl.cho_solve((factor, True), y)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.float16),
    }[impl]
    return jb.Case(fn, gram, y, expect=lambda gram, y: np.linalg.solve(gram.astype(np.float64), y))


@jb.register
@jb.args_product(impl=IMPLS)
def block_inverse(impl: str) -> jb.Case:
    """Dropped term: the bug omits the Schur correction of the top-left float64 block."""
    matrix = np.cov(np.random.default_rng(3).standard_normal((64, 256)))

    def compute_first(matrix):
        return jnp.linalg.inv(matrix)

    def compute_second(matrix, correction=True):
        a_inv, b, d = jnp.linalg.inv(matrix[:32, :32]), matrix[:32, 32:], matrix[32:, 32:]
        gain = a_inv @ b
        schur_inv = jnp.linalg.inv(d - b.T @ gain)
        corner = -gain @ schur_inv
        top_left = a_inv - corner @ gain.T if correction else a_inv
        return jnp.block([[top_left, corner], [corner.T, schur_inv]])

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, correction=False),
    }[impl]
    return jb.Case(fn, matrix, expect=scipy.linalg.inv)


@jb.register
@jb.args_product(impl=IMPLS)
def cholesky_factor(impl: str) -> jb.Case:
    """Dropped term: the bug omits the Schur update of the trailing block."""
    samples = np.random.default_rng(4).standard_normal((96, 512))
    matrix = np.cov(samples).astype(np.float32)

    def compute_first(matrix):
        return jnp.linalg.cholesky(matrix)

    def compute_second(matrix, update=True):
        top = jnp.linalg.cholesky(matrix[:48, :48])
        panel = jsl.solve_triangular(top, matrix[:48, 48:], lower=True).T
        trailing = matrix[48:, 48:] - panel @ panel.T if update else matrix[48:, 48:]
        return jnp.block([[top, jnp.zeros_like(top)], [panel, jnp.linalg.cholesky(trailing)]])

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, update=False),
    }[impl]
    return jb.Case(fn, matrix, expect=lambda: np.linalg.cholesky(matrix.astype(np.float64)))


@jb.register
@jb.args_product(impl=IMPLS)
def polynomial_least_squares(impl: str) -> jb.Case:
    """Off-by-one: the bug omits the last observation from the float64 fit."""
    rng = np.random.default_rng(5)
    x = np.linspace(0, 1, 500)
    design, y = np.vander(x, 8), np.cos(4 * x) + 0.05 * rng.standard_normal(500)

    def compute_first(design, y):
        return jnp.linalg.lstsq(design, y)[0]

    def compute_second(design, y, stop=None):
        q, r = jnp.linalg.qr(design[:stop])
        return jsl.solve_triangular(r, q.T @ y[:stop])

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, stop=-1),
    }[impl]
    return jb.Case(fn, design, y, expect=lambda design, y: scipy.linalg.lstsq(design, y)[0])


@jb.register
@jb.args_product(impl=IMPLS)
def singular_values(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the Gram matrix to bfloat16."""
    x = np.random.default_rng(6).random((256, 48), np.float32)

    def compute_first(x):
        return jnp.linalg.svd(x, compute_uv=False)

    def compute_second(x, dtype=jnp.float32):
        gram = (x.T @ x).astype(dtype).astype(x.dtype)
        return jnp.sqrt(jnp.linalg.eigvalsh(gram))[::-1]

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.bfloat16),
    }[impl]
    return jb.Case(fn, x, expect=lambda x: scipy.linalg.svdvals(x.astype(np.float64)))


@jb.register
@jb.args_product(impl=IMPLS)
def fft_convolution(impl: str) -> jb.Case:
    """Off-by-one: the bug uses an FFT length one too short, so the last sample aliases."""
    rng = np.random.default_rng(7)
    signal = rng.standard_normal(4000, np.float32)
    taps = (np.hamming(97) / np.hamming(97).sum()).astype(np.float32)

    def compute_first(signal, taps):
        return jnp.convolve(signal, taps)[: signal.size]

    def compute_second(signal, taps, length=4096):
        spectrum = jnp.fft.rfft(signal, length) * jnp.fft.rfft(taps, length)
        return jnp.fft.irfft(spectrum, length)[: signal.size]

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, length=4095),
    }[impl]
    return jb.Case(
        fn, signal, taps, expect=lambda s, t: np.convolve(s.astype(np.float64), t)[: s.size]
    )


@jb.register
@jb.args_product(impl=IMPLS)
def sample_variance(impl: str) -> jb.Case:
    """Off-by-one: the bug divides by n instead of n - 1."""
    x = np.random.default_rng(8).normal(20, 3, (2048, 32)).astype(np.float32)

    def compute_first(x):
        return jnp.var(x, axis=0, ddof=1)

    def compute_second(x, ddof=1):
        return (jnp.mean(x * x, axis=0) - x.mean(0) ** 2) * (len(x) / (len(x) - ddof))

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, ddof=0),
    }[impl]
    return jb.Case(fn, x, expect=lambda x: x.var(0, dtype=np.float64, ddof=1))


@jb.register
@jb.args_product(impl=IMPLS)
def centred_mean(impl: str) -> jb.Case:
    """Dropped term: the bug omits the last block from the mean of centred data."""
    x = np.random.default_rng(9).normal(5, 2, (4096, 32)).astype(np.float32)
    x -= x.mean(0)

    def compute_first(x):
        return x.mean(0)

    def compute_second(x, block_count=32):
        return x.reshape(32, 128, -1).sum(1)[:block_count].sum(0) / len(x)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, block_count=31),
    }[impl]
    return jb.Case(fn, x, expect=lambda: x.mean(0, dtype=np.float64))


@jb.register
@jb.args_product(impl=IMPLS)
def cumulative_sum(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the block offsets to float16."""
    x = np.random.default_rng(10).standard_normal(16384, np.float32)

    def compute_first(x):
        return jnp.cumsum(x)

    def compute_second(x, dtype=jnp.float32):
        blocks = jnp.cumsum(x.reshape(128, 128), axis=1)
        offsets = jnp.cumsum(blocks[:, -1]) - blocks[:, -1]
        return (blocks + offsets.astype(dtype)[:, None]).ravel()

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.float16),
    }[impl]
    return jb.Case(fn, x, expect=lambda x: np.cumsum(x, dtype=np.float64))


@jb.register
@jb.args_product(impl=IMPLS)
def gaussian_log_density(impl: str) -> jb.Case:
    """Dropped term: the bug omits the log-determinant."""
    rng = np.random.default_rng(11)
    covariance = np.cov(rng.standard_normal((32, 200))).astype(np.float32)
    x = rng.standard_normal((256, 32), np.float32)

    def compute_first(x, covariance):
        return jax.scipy.stats.multivariate_normal.logpdf(x, jnp.zeros_like(x[0]), covariance)

    def compute_second(x, covariance, determinant=True):
        energy = jnp.sum(x * jnp.linalg.solve(covariance, x.T).T, 1) + 32 * jnp.log(2 * jnp.pi)
        return -0.5 * (energy + jnp.linalg.slogdet(covariance)[1] if determinant else energy)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, determinant=False),
    }[impl]
    return jb.Case(
        fn, x, covariance, expect=lambda x, c: scipy.stats.multivariate_normal.logpdf(x, cov=c)
    )
