"""Masked kernels, with -1e9 and -inf fill values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

import jaxbench as jb

IMPLS = ["first", "second", "buggy"]


@jb.register
@jb.args_product(impl=IMPLS)
def causal_attention(impl: str) -> jb.Case:
    """Off-by-one: the bug lets each query attend to the next position."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 128, 64), np.float32)

    def compute_first(q, k, v):
        return jax.nn.softmax(jnp.where(jnp.tri(128, dtype=bool), q @ k.T / 8, -jnp.inf)) @ v

    def compute_second(q, k, v, diagonal=0):
        return jax.nn.softmax((q / 8) @ k.T - 1e9 * (1 - jnp.tri(128, k=diagonal))) @ v

    def compute_expected(q, k, v):
        return softmax(np.where(np.tri(128), q.astype(np.float64) @ k.T / 8, -np.inf), 1) @ v

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, diagonal=1),
    }[impl]
    return jb.Case(fn, q, k, v, expect=compute_expected)


@jb.register
@jb.args_product(impl=IMPLS)
def padded_attention_scores(impl: str) -> jb.Case:
    """Dropped term: the bug omits the ALiBi bias from scores that are padded with -1e9."""
    q, k = np.random.default_rng(1).standard_normal((2, 4, 64, 32), np.float32)
    mask = np.arange(64) < np.array([64, 50, 37, 12])[:, None, None]
    distance = np.abs(np.arange(64)[:, None] - np.arange(64)).astype(np.float32)

    def compute_first(q, k, mask, xp=jnp):
        return xp.where(mask, q @ k.swapaxes(1, 2) / 32**0.5 - distance / 16, -1e9)

    def compute_second(q, k, mask, slope=1 / 16):
        return jnp.einsum("bqd,bkd->bqk", q * 32**-0.5, k) - slope * distance - 1e9 * ~mask

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, slope=0),
    }[impl]
    return jb.Case(
        fn, q, k, mask, expect=lambda q, k, mask: compute_first(q.astype(np.float64), k, mask, np)
    )


@jb.register
@jb.args_product(impl=IMPLS)
def masked_log_softmax(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the normaliser to bfloat16; masked outputs are -inf."""
    rng = np.random.default_rng(2)
    logits, mask = rng.standard_normal((128, 362), np.float32), rng.random((128, 362)) < 0.7

    def compute_first(logits, mask):
        return jax.nn.log_softmax(jnp.where(mask, logits, -jnp.inf))

    def compute_second(logits, mask, dtype=jnp.float32):
        normaliser = jnp.sum(jnp.exp(logits) * mask, 1, keepdims=True).astype(dtype)
        return jnp.where(mask, logits - jnp.log(normaliser.astype(logits.dtype)), -jnp.inf)

    def compute_expected(logits, mask):
        return log_softmax(np.where(mask, logits.astype(np.float64), -np.inf), 1)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.bfloat16),
    }[impl]
    return jb.Case(fn, logits, mask, expect=compute_expected)


@jb.register
@jb.args_product(impl=IMPLS)
def masked_policy_logits(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the logits to float16 before the -1e9 fill."""
    rng = np.random.default_rng(3)
    x, w = (
        rng.standard_normal((64, 128), np.float32),
        0.1 * rng.standard_normal((128, 50), np.float32),
    )
    legal = rng.random((64, 50)) < 0.6

    def compute_first(x, w, legal):
        return jnp.where(legal, x @ w, -1e9)

    def compute_second(x, w, legal, dtype=jnp.float32):
        logits = (x[:, :64] @ w[:64] + x[:, 64:] @ w[64:]).astype(dtype).astype(x.dtype)
        return jnp.minimum(logits, jnp.where(legal, jnp.inf, -1e9))

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.float16),
    }[impl]
    return jb.Case(fn, x, w, legal, expect=lambda: np.where(legal, x.astype(np.float64) @ w, -1e9))


@jb.register
@jb.args_product(impl=IMPLS)
def sequence_max_pooling(impl: str) -> jb.Case:
    """Off-by-one: the bug includes the first padding position of each bfloat16 sequence."""
    rng = np.random.default_rng(4)
    x, lengths = rng.standard_normal((16, 128, 64)).astype(jnp.bfloat16), rng.integers(16, 129, 16)

    def compute_first(x, lengths):
        return x.max(1, where=jnp.arange(128)[:, None] < lengths[:, None, None], initial=-jnp.inf)

    def compute_second(x, lengths, compare=jnp.less):
        return jnp.where(compare(jnp.arange(128)[:, None], lengths[:, None, None]), x, -1e9).max(1)

    def compute_expected(x, lengths):
        return np.stack([row[:length].max(0) for row, length in zip(x, lengths, strict=True)])

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, compare=jnp.less_equal),
    }[impl]
    return jb.Case(fn, x, lengths, expect=compute_expected)


@jb.register
@jb.args_product(impl=IMPLS)
def masked_token_loss(impl: str) -> jb.Case:
    """Dropped term: the bug omits the label-smoothing term."""
    rng = np.random.default_rng(5)
    logits, labels = rng.standard_normal((512, 256), np.float32), rng.integers(0, 256, 512)
    labels[rng.random(512) < 0.2] = -100

    def compute_first(logits, labels):
        targets = 0.9 * jax.nn.one_hot(labels, 256) + 0.1 / 256
        return jnp.mean(-(targets * jax.nn.log_softmax(logits)).sum(1), where=labels >= 0)

    def compute_second(logits, labels, smoothing=0.1):
        selected = logits[jnp.arange(512), jnp.maximum(labels, 0)]
        loss = jax.nn.logsumexp(logits, 1) - selected + smoothing * (selected - logits.mean(1))
        return jnp.where(labels >= 0, loss, 0).sum() / (labels >= 0).sum()

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, smoothing=0),
    }[impl]
    return jb.Case(fn, logits, labels, expect=compute_first)


@jb.register
@jb.args_product(impl=IMPLS)
def banded_hmm_step(impl: str) -> jb.Case:
    """Dropped term: the bug omits the skip transition; unreachable states are -inf."""
    alpha, emission = (
        np.random.default_rng(6).normal([[[-40]], [[-3]]], 1, (2, 16, 64)).astype(np.float32)
    )
    alpha[:, 40:] = -np.inf
    band = np.where(np.tri(64) - np.tri(64, k=-3), 0, -np.inf)

    def compute_first(alpha, emission):
        return jax.nn.logsumexp(alpha[:, None] + band, -1) + emission

    def compute_second(alpha, emission, skip=True):
        padded = jnp.pad(alpha, ((0, 0), (2, 0)), constant_values=-jnp.inf)
        total = jnp.logaddexp(alpha, padded[:, 1:-1])
        return (jnp.logaddexp(total, padded[:, :-2]) if skip else total) + emission

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, skip=False),
    }[impl]
    return jb.Case(
        fn, alpha, emission, expect=lambda: logsumexp(alpha[:, None] + band, -1) + emission
    )
