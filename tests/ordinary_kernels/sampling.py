"""Random sampling; the implementations of a family consume the same random numbers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

import jaxbench as jb

IMPLS = ["first", "second", "buggy"]


@jb.register
@jb.args_product(impl=IMPLS)
def gumbel_categorical(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the perturbed logits to bfloat16."""
    logits = 2 * np.random.default_rng(0).standard_normal((256, 256), np.float32)

    def compute_first(key, logits):
        return jax.random.categorical(key, logits / 0.8)

    def compute_second(key, logits, dtype=jnp.float32):
        return (logits + 0.8 * jax.random.gumbel(key, logits.shape)).astype(dtype).argmax(-1)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.bfloat16),
    }[impl]
    return jb.Case(fn, jax.random.key(0), logits, expect=compute_first)


@jb.register
@jb.args_product(impl=IMPLS)
def systematic_resampling(impl: str) -> jb.Case:
    """Off-by-one: the bug starts the strata at 1 instead of 0."""
    rng = np.random.default_rng(1)
    weights, offset = rng.dirichlet(np.ones(512)).astype(np.float32), np.float32(rng.random())

    def compute_first(weights, offset):
        return jnp.searchsorted(jnp.cumsum(weights), (jnp.arange(512) + offset) / 512)

    def compute_second(weights, offset, start=0):
        points = jnp.arange(start, start + 512) + offset
        return jnp.minimum((512 * jnp.cumsum(weights) < points[:, None]).sum(1), 511)

    def compute_expected(weights, offset):
        return np.searchsorted(
            np.cumsum(weights, dtype=np.float64), (np.arange(512) + offset) / 512
        )

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, start=1),
    }[impl]
    return jb.Case(fn, weights, offset, expect=compute_expected)


@jb.register
@jb.args_product(impl=IMPLS)
def multivariate_normal_samples(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the Cholesky factor to float16."""
    rng = np.random.default_rng(2)
    mean, covariance = rng.standard_normal(16), np.cov(rng.standard_normal((16, 64)))
    key = jax.random.key(2)

    def compute_first(key, mean, covariance):
        return jax.random.multivariate_normal(key, mean, covariance, (1024,))

    def compute_second(key, mean, covariance, dtype=jnp.float32):
        factor = jax.scipy.linalg.cholesky(covariance).astype(dtype)
        return mean + jax.random.normal(key, (1024, 16)) @ factor

    def compute_expected():
        return (
            mean + np.asarray(jax.random.normal(key, (1024, 16))) @ np.linalg.cholesky(covariance).T
        )

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.float16),
    }[impl]
    return jb.Case(fn, key, mean, covariance, expect=compute_expected)


@jb.register
@jb.args_product(impl=IMPLS)
def monte_carlo_call_price(impl: str) -> jb.Case:
    """Dropped term: the bug omits the Ito correction from the drift."""
    noise = np.random.default_rng(3).standard_normal((4096, 32), np.float32)
    drift, volatility, discount = 0.05 / 32, 0.2 / 32**0.5, float(np.exp(-0.05))

    def compute_first(noise, xp=jnp):
        growth = xp.exp(drift - volatility**2 / 2 + volatility * noise).prod(1)
        return discount * xp.maximum(100 * growth - 105, 0).mean()

    def compute_second(noise, correction=volatility**2 / 2):
        price = 100 * jnp.exp(32 * (drift - correction) + volatility * noise.sum(1))
        return discount * jax.nn.relu(price - 105).mean()

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, correction=0),
    }[impl]
    return jb.Case(fn, noise, expect=lambda noise: compute_first(noise.astype(np.float64), np))


@jb.register
@jb.args_product(impl=IMPLS)
def langevin_step(impl: str) -> jb.Case:
    """Dropped term: the bug omits the gradient of the Gaussian prior."""
    rng = np.random.default_rng(4)
    x, observed = rng.standard_normal((512, 32), np.float32), rng.standard_normal(32, np.float32)

    def compute_first(key, x, observed):
        score = jax.grad(lambda x: -0.5 * jnp.sum((x - observed) ** 2 + (x / 5) ** 2))(x)
        return x + 0.01 * score + 0.02**0.5 * jax.random.normal(key, x.shape)

    def compute_second(key, x, observed, prior_precision=0.04):
        noise = 0.02**0.5 * jax.random.normal(key, x.shape)
        return (0.99 - 0.01 * prior_precision) * x + (0.01 * observed + noise)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, prior_precision=0),
    }[impl]
    return jb.Case(fn, jax.random.PRNGKey(4), x, observed, expect=compute_first)


@jb.register
@jb.args_product(impl=IMPLS)
def top_k_distribution(impl: str) -> jb.Case:
    """Off-by-one: the bug keeps 39 tokens instead of 40."""
    logits = 3 * np.random.default_rng(5).standard_normal((8, 2000), np.float32)

    def compute_first(logits):
        values, indices = jax.lax.top_k(logits, 40)
        return (
            jnp.zeros_like(logits).at[jnp.arange(8)[:, None], indices].set(jax.nn.softmax(values))
        )

    def compute_second(logits, k=40):
        return jax.nn.softmax(logits, where=logits >= jax.lax.top_k(logits, k)[0].min(1)[:, None])

    def compute_expected(logits):
        keep = logits >= np.sort(logits)[:, -40, None]
        return softmax(np.where(keep, logits.astype(np.float64), -np.inf), 1)

    fn = {"first": compute_first, "second": compute_second, "buggy": partial(compute_second, k=39)}[
        impl
    ]
    return jb.Case(fn, logits, expect=compute_expected)
