"""Eager kernels (jit=False): transformations and data-dependent shapes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist

import jaxbench as jb

IMPLS = ["first", "second", "buggy"]


@jb.register
@jb.args_product(impl=IMPLS)
def eager_ridge_gradient(impl: str) -> jb.Case:
    """Dropped term: the bug omits the ridge penalty."""
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((256, 16), np.float32), rng.standard_normal(16, np.float32)
    y = rng.standard_normal(256, np.float32)

    def compute_first(w, x, y):
        return 2 * (x.T @ (x @ w - y) + 0.1 * w)

    @jax.grad
    def compute_second(w, x, y, penalty=0.1):
        residual = x @ w - y
        return residual @ residual + penalty * (w @ w)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, penalty=0.0),
    }[impl]
    return jb.Case(
        fn, w, x, y, jit=False, expect=lambda w, x, y: compute_first(w.astype(np.float64), x, y)
    )


@jb.register
@jb.args_product(impl=IMPLS)
def eager_pairwise_distances(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the inner products to bfloat16."""
    x = np.random.default_rng(1).standard_normal((128, 16), np.float32)

    def compute_first(x):
        return jax.vmap(lambda row: jnp.sum((x - row) ** 2, 1))(x)

    def compute_second(x, dtype=jnp.float32):
        norms = jax.vmap(jnp.dot)(x, x)
        return jnp.maximum(norms[:, None] + norms - 2 * (x @ x.T).astype(dtype), 0)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.bfloat16),
    }[impl]
    return jb.Case(fn, x, jit=False, expect=lambda x: cdist(x, x, "sqeuclidean"))


@jb.register
@jb.args_product(impl=IMPLS)
def eager_damped_velocity(impl: str) -> jb.Case:
    """Dropped term: the bug omits the derivative of the envelope from the product rule."""
    t = np.linspace(0, 10, 2000)

    def compute_first(t):
        return jax.jvp(lambda t: jnp.exp(-0.1 * t) * jnp.sin(6 * t), (t,), (jnp.ones_like(t),))[1]

    def compute_second(t, damping=0.1):
        return jnp.exp(-0.1 * t) * (6 * jnp.cos(6 * t) - damping * jnp.sin(6 * t))

    def compute_expected(t):
        return ((6j - 0.1) * np.exp((6j - 0.1) * t)).imag

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, damping=0.0),
    }[impl]
    return jb.Case(fn, t, jit=False, expect=compute_expected)


@jb.register
@jb.args_product(impl=IMPLS)
def eager_inlier_scores(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the values selected by a boolean index to float16."""
    x = np.random.default_rng(3).normal(100, 15, 2000).astype(np.float32)

    def compute_first(x):
        inliers = x[abs(x - 100) < 30]
        return (inliers - inliers.mean()) / inliers.std()

    def compute_second(x, dtype=jnp.float32):
        inliers = jnp.compress((x > 70) & (x < 130), x).astype(dtype).astype(x.dtype)
        centred = inliers - inliers.mean()
        return centred * jax.lax.rsqrt(centred @ centred / centred.size)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.float16),
    }[impl]
    return jb.Case(fn, x, jit=False, expect=lambda x: compute_first(x.astype(np.float64)))


@jb.register
@jb.args_product(impl=IMPLS)
def eager_label_counts(impl: str) -> jb.Case:
    """Off-by-one: the bug ends the last run at size - 1."""
    labels = np.random.default_rng(4).integers(0, 50, 2000)

    def compute_first(labels):
        return jnp.unique(labels, return_counts=True)

    def compute_second(labels, stop=labels.size):
        values = jnp.unique(labels)
        return values, jnp.diff(jnp.searchsorted(jnp.sort(labels), values), append=stop)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, stop=labels.size - 1),
    }[impl]
    return jb.Case(fn, labels, jit=False, expect=lambda: np.unique(labels, return_counts=True))


@jb.register
@jb.args_product(impl=IMPLS)
def eager_trapezoid_integral(impl: str) -> jb.Case:
    """Off-by-one: the bug omits the last interval."""
    t = np.linspace(0, 5, 1001, dtype=np.float32)
    y = t * np.exp(-t)

    def compute_first(y, t):
        return float(jnp.trapezoid(y, t))

    def compute_second(y, t, stop=None):
        return float(jnp.sum(((y[1:] + y[:-1]) * jnp.diff(t))[:stop])) / 2

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, stop=-1),
    }[impl]
    return jb.Case(fn, y, t, jit=False, expect=lambda y, t: np.trapezoid(y.astype(np.float64), t))
