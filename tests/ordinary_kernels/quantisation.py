"""Quantised (int8, int4) and half-precision (bfloat16, float16) kernels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

import jaxbench as jb

IMPLS = ["first", "second", "buggy"]


@jb.register
@jb.args_product(impl=IMPLS)
def int8_quantisation(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the scaled values to bfloat16 before quantising them."""
    w = 0.02 * np.random.default_rng(0).standard_normal((256, 512), np.float32)

    def compute_first(w, xp=jnp):
        scale = xp.abs(w).max(1, keepdims=True) / 127
        return xp.round(w / scale).astype(xp.int8), scale

    def compute_second(w, dtype=jnp.float32):
        inverse_scale = 127 / jnp.abs(w).max(1, keepdims=True)
        return jnp.rint((w * inverse_scale).astype(dtype)).astype(jnp.int8), 1 / inverse_scale

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.bfloat16),
    }[impl]
    return jb.Case(fn, w, expect=lambda w: compute_first(w.astype(np.float64), np))


@jb.register
@jb.args_product(impl=IMPLS)
def int8_dequantisation(impl: str) -> jb.Case:
    """Dropped term: the bug omits the zero point."""
    rng = np.random.default_rng(1)
    q, zero = rng.integers(-128, 128, (256, 512), np.int8), rng.integers(-8, 9, (256, 1), np.int8)
    scale = rng.uniform(2e-4, 8e-4, (256, 1)).astype(np.float32)

    def compute_first(q, zero, scale):
        return (q.astype(jnp.int32) - zero) * scale

    def compute_second(q, zero, scale, symmetric=False):
        return q * scale if symmetric else q * scale - zero * scale

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, symmetric=True),
    }[impl]
    return jb.Case(fn, q, zero, scale, expect=lambda: (q.astype(np.float64) - zero) * scale)


@jb.register
@jb.args_product(impl=IMPLS)
def int8_matmul(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the int32 accumulator to bfloat16."""
    rng = np.random.default_rng(2)
    a, b = rng.integers(-127, 128, (64, 256), np.int8), rng.integers(-127, 128, (256, 128), np.int8)
    scale = rng.uniform(1e-5, 3e-5, 128).astype(np.float32)

    def compute_first(a, b, scale):
        return a.astype(jnp.float32) @ (b * scale)

    def compute_second(a, b, scale, dtype=jnp.float32):
        return jnp.dot(a, b, preferred_element_type=jnp.int32).astype(dtype) * scale

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.bfloat16),
    }[impl]
    return jb.Case(fn, a, b, scale, expect=lambda a, b, scale: a.astype(np.int64) @ b * scale)


@jb.register
@jb.args_product(impl=IMPLS)
def fake_quantisation(impl: str) -> jb.Case:
    """Off-by-one: the bug clips the int8 range at 126 instead of 127."""
    x = np.random.default_rng(3).standard_normal((256, 256), np.float32)
    scale = float(np.percentile(np.abs(x), 99.9)) / 127

    def compute_first(x, xp=jnp):
        return xp.clip(xp.round(x / scale), -128, 127) * scale

    def compute_second(x, maximum=127):
        clipped = jnp.clip(x, -128 * scale, maximum * scale)
        return x + jax.lax.stop_gradient(jnp.round(clipped * (1 / scale)) * scale - x)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, maximum=126),
    }[impl]
    return jb.Case(fn, x, expect=lambda x: compute_first(x.astype(np.float64), np))


@jb.register
@jb.args_product(impl=IMPLS)
def int4_group_matmul(impl: str) -> jb.Case:
    """Off-by-one: the bug shifts the group boundaries of the bfloat16 scales by one row."""
    rng = np.random.default_rng(4)
    x, q = (
        rng.standard_normal((16, 512)).astype(jnp.bfloat16),
        rng.integers(-8, 8, (512, 128), np.int8),
    )
    scale = rng.uniform(0.005, 0.008, (4, 128)).astype(jnp.bfloat16)

    def compute_first(x, q, scale):
        weights = q.reshape(4, 128, 128) * scale[:, None].astype(jnp.float32)
        return (x @ weights.reshape(512, 128)).astype(x.dtype)

    def compute_second(x, q, scale, start=0):
        return x @ (q * scale[jnp.minimum(jnp.arange(start, start + 512) // 128, 3)])

    def compute_expected(x, q, scale):
        return x.astype(np.float64) @ (q * np.repeat(scale.astype(np.float64), 128, 0))

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, start=1),
    }[impl]
    return jb.Case(fn, x, q, scale, expect=compute_expected)


@jb.register
@jb.args_product(impl=IMPLS)
def bfloat16_layer_norm(impl: str) -> jb.Case:
    """Dropped term: the bug omits the subtraction of the mean from the output."""
    x = np.random.default_rng(5).standard_normal((128, 768)).astype(jnp.bfloat16)

    def compute_first(x):
        return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)

    def compute_second(x, centre=True):
        scale = jax.lax.rsqrt(x.var(1, keepdims=True) + 1e-5)
        return (x - x.mean(1, keepdims=True) if centre else x) * scale

    def compute_expected(x):
        x = x.astype(np.float64)
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, centre=False),
    }[impl]
    return jb.Case(fn, x, expect=compute_expected)


@jb.register
@jb.args_product(impl=IMPLS)
def float16_softmax(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the shifted float16 logits to bfloat16."""
    logits = (3 * np.random.default_rng(6).standard_normal((64, 1024))).astype(np.float16)

    def compute_first(logits):
        return jax.nn.softmax(logits.astype(jnp.float32)).astype(logits.dtype)

    def compute_second(logits, dtype=jnp.float16):
        weights = jnp.exp((logits - logits.max(1, keepdims=True)).astype(dtype).astype(jnp.float32))
        return (weights / weights.sum(1, keepdims=True)).astype(logits.dtype)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.bfloat16),
    }[impl]
    return jb.Case(fn, logits, expect=lambda logits: softmax(logits.astype(np.float64), 1))
