"""Gradients, custom VJPs, Hessian-vector products and an optimizer step."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import rosen_hess_prod
from scipy.special import expit, softmax

import jaxbench as jb

IMPLS = ["first", "second", "buggy"]


@jb.register
@jb.args_product(impl=IMPLS)
def logistic_gradient(impl: str) -> jb.Case:
    """Dropped term: the bug omits the gradient of the L2 penalty."""
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((512, 64)), rng.integers(0, 2, 512)
    w = 0.1 * rng.standard_normal(64)

    def compute_loss(w, x, y):
        return jnp.mean(jax.nn.softplus(x @ w) - y * (x @ w)) + 0.5e-3 * w @ w

    def compute_second(w, x, y, decay=1e-3):
        return (jax.nn.sigmoid(x @ w) - y) @ x / len(y) + decay * w

    fn = {
        "first": jax.grad(compute_loss),
        "second": compute_second,
        "buggy": partial(compute_second, decay=0),
    }[impl]
    return jb.Case(fn, w, x, y, expect=lambda w, x, y: (expit(x @ w) - y) @ x / len(y) + 1e-3 * w)


@jb.register
@jb.args_product(impl=IMPLS)
def cross_entropy_gradient(impl: str) -> jb.Case:
    """Narrower type: the bug rounds the probabilities to bfloat16."""
    rng = np.random.default_rng(1)
    logits, labels = 2 * rng.standard_normal((128, 1000), np.float32), rng.integers(0, 1000, 128)

    @jax.grad
    def compute_first(logits, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    def compute_second(logits, labels, dtype=jnp.float32):
        return (jax.nn.softmax(logits).astype(dtype) - jax.nn.one_hot(labels, 1000)) / len(labels)

    def compute_expected(logits, labels):
        return (softmax(logits.astype(np.float64), 1) - np.eye(1000)[labels]) / len(labels)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.bfloat16),
    }[impl]
    return jb.Case(fn, logits, labels, expect=compute_expected)


@jb.register
@jb.args_product(impl=IMPLS)
def attention_gradient(impl: str) -> jb.Case:
    """Off-by-one: the bug omits the last key and value."""
    q, k, v = np.random.default_rng(2).standard_normal((3, 128, 4, 32), np.float32)

    @partial(jax.grad, argnums=(0, 1, 2))
    def compute_first(q, k, v):
        return jnp.mean(jax.nn.dot_product_attention(q, k, v) ** 2)

    @partial(jax.grad, argnums=(0, 1, 2))
    def compute_second(q, k, v, stop=None):
        scores = jnp.einsum("qhd,khd->hqk", q * 32**-0.5, k[:stop])
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        output = jnp.einsum("hqk,khd->hqd", weights, v[:stop]) / weights.sum(-1, keepdims=True)
        return jnp.mean(output**2)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, stop=-1),
    }[impl]
    return jb.Case(fn, q, k, v, expect=compute_first)


@jb.register
@jb.args_product(impl=IMPLS)
def batch_norm_bias_gradient(impl: str) -> jb.Case:
    """Dropped term: the bug omits the gradient through the mean; the true bias gradient is 0."""
    rng = np.random.default_rng(3)
    x, target = rng.standard_normal((2, 256, 64), np.float32)
    bias = 0.1 * rng.standard_normal(64, np.float32)

    @jax.grad
    def compute_first(bias, x, target):
        return jnp.mean((jax.nn.standardize(x + bias, axis=0) - target) ** 2)

    @jax.grad
    def compute_second(bias, x, target, detach=False):
        mean = (x + bias).mean(0)
        centred = x + bias - (jax.lax.stop_gradient(mean) if detach else mean)
        return jnp.mean((centred / jnp.sqrt(jnp.mean(centred**2, 0) + 1e-5) - target) ** 2)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, detach=True),
    }[impl]
    return jb.Case(fn, bias, x, target, expect=lambda: np.zeros(64))


@jb.register
@jb.args_product(impl=IMPLS)
def mlp_gradient(impl: str) -> jb.Case:
    """Narrower type: the bug saves the hidden activations in bfloat16."""
    rng = np.random.default_rng(4)
    x, y = rng.standard_normal((128, 64), np.float32), rng.standard_normal((128, 8), np.float32)
    shapes = {"hidden": (64, 128), "output": (128, 8)}
    params = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    @jax.grad
    def compute_first(params, x, y):
        return jnp.mean((jnp.tanh(x @ params["hidden"]) @ params["output"] - y) ** 2)

    def compute_second(params, x, y, dtype=jnp.float32):
        hidden = jnp.tanh(x @ params["hidden"])
        delta = 2 * (hidden @ params["output"] - y) / y.size
        saved = hidden.astype(dtype).astype(x.dtype)
        return {
            "hidden": x.T @ (delta @ params["output"].T * (1 - saved**2)),
            "output": saved.T @ delta,
        }

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.bfloat16),
    }[impl]
    return jb.Case(fn, params, x, y, expect=compute_first)


@jb.register
@jb.args_product(impl=IMPLS)
def silu_custom_vjp(impl: str) -> jb.Case:
    """Dropped term: the bug omits x * sigmoid'(x) from the backward pass only."""
    x = np.random.default_rng(5).standard_normal((256, 256), np.float32)

    def compute_backward(x, cotangent):
        gate = jax.nn.sigmoid(x)
        return (cotangent * (gate if impl == "buggy" else gate + x * gate * (1 - gate)),)

    compute_second = jax.custom_vjp(lambda x: x / (1 + jnp.exp(-x)))
    compute_second.defvjp(lambda x: (compute_second(x), x), compute_backward)
    fn = jax.nn.silu if impl == "first" else compute_second
    return jb.Case(fn, x, grad=True, expect=lambda x: x * expit(x.astype(np.float64)))


@jb.register
@jb.args_product(impl=IMPLS)
def rms_norm_custom_vjp(impl: str) -> jb.Case:
    """Narrower type: the bug saves the residual in float16, for the backward pass only."""
    x = np.random.default_rng(6).standard_normal((128, 512), np.float32)

    def compute_first(x):
        return x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)

    def compute_forward(x):
        scale = jax.lax.rsqrt(jnp.einsum("ij,ij->i", x, x)[:, None] / 512 + 1e-6)
        return x * scale, ((x * scale).astype(jnp.float16 if impl == "buggy" else x.dtype), scale)

    def compute_backward(residuals, cotangent):
        y, scale = residuals
        return (scale * (cotangent - y * jnp.mean(cotangent * y, -1, keepdims=True)),)

    compute_second = jax.custom_vjp(lambda x: compute_forward(x)[0])
    compute_second.defvjp(compute_forward, compute_backward)
    return jb.Case(
        compute_first if impl == "first" else compute_second, x, grad=True, expect=compute_first
    )


@jb.register
@jb.args_product(impl=IMPLS)
def rosenbrock_hvp(impl: str) -> jb.Case:
    """Off-by-one: the bug omits the last coupled pair of coordinates."""
    x, v = np.random.default_rng(7).standard_normal((2, 1000), np.float32)

    def compute_loss(x):
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    def compute_first(x, v):
        return jax.jvp(jax.grad(compute_loss), (x,), (v,))[1]

    def compute_second(x, v, stop=None):
        return jax.grad(lambda x: jax.grad(lambda x: compute_loss(x[:stop]))(x) @ v)(x)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, stop=-1),
    }[impl]
    return jb.Case(fn, x, v, expect=lambda x, v: rosen_hess_prod(x.astype(np.float64), v))


@jb.register
@jb.args_product(impl=IMPLS)
def adam_step(impl: str) -> jb.Case:
    """Off-by-one: the bug applies the bias correction of step 101 at step 100."""
    rng = np.random.default_rng(8)
    w, g, m = (scale * rng.standard_normal((256, 256), np.float32) for scale in (0.02, 1e-2, 2e-3))
    v = rng.uniform(5e-6, 2e-5, w.shape).astype(np.float32)

    def compute_first(w, g, m, v):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        return w - 1e-3 * (m / (1 - 0.9**100)) / ((v / (1 - 0.999**100)) ** 0.5 + 1e-8), m, v

    def compute_second(w, g, m, v, step=100):
        m, v = m + 0.1 * (g - m), v + 0.001 * (g * g - v)
        correction = (1 - 0.999**step) ** 0.5
        rate = 1e-3 * correction / (1 - 0.9**step)
        return w - rate * m / (jnp.sqrt(v) + 1e-8 * correction), m, v

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, step=101),
    }[impl]
    return jb.Case(
        fn, w, g, m, v, expect=lambda: compute_first(*np.array([w, g, m, v], np.float64))
    )


@jb.register
@jb.args_product(impl=IMPLS)
def embedding_gradient(impl: str) -> jb.Case:
    """Narrower type: the bug accumulates the rows in bfloat16."""
    rng = np.random.default_rng(9)
    table = 0.02 * rng.standard_normal((1000, 64), np.float32)
    tokens, cotangent = rng.zipf(1.3, 2048) % 1000, rng.standard_normal((2048, 64), np.float32)

    @jax.grad
    def compute_first(table, tokens, cotangent):
        return jnp.vdot(table[tokens], cotangent)

    def compute_second(table, tokens, cotangent, dtype=jnp.float32):
        order = jnp.argsort(tokens)
        rows = cotangent[order].astype(dtype)
        return jax.ops.segment_sum(rows, tokens[order], len(table)).astype(table.dtype)

    fn = {
        "first": compute_first,
        "second": compute_second,
        "buggy": partial(compute_second, dtype=jnp.bfloat16),
    }[impl]
    return jb.Case(fn, table, tokens, cotangent, expect=lambda: np.eye(1000)[tokens].T @ cotangent)
