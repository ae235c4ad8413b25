"""Defines 24 kernels that take from about 5 µs to 10 ms, for evaluating jaxbench's statistics.

Two environment variables inject a slowdown into the kernels that they name:

  JAXBENCH_PLANT='{"add_64": 3}'    runs the kernel three times per call
  JAXBENCH_WAIT='{"add_64": 0.05}'  busy-waits after each call, for 5% of the call's time

Setting either variable wraps every kernel in a Python function, so '{}' adds only that overhead.
If both are set, JAXBENCH_WAIT takes precedence.

Use JAXBENCH_WAIT only with mixed_plain.py on one core. On several cores, XLA's threads become idle
and block during the wait.
"""

import json
import os
from collections.abc import Callable
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]


def _compute_attention(q: jax.Array, k: jax.Array) -> jax.Array:
    return jax.nn.softmax(q @ k.T) @ k


def _compute_cholesky(a: jax.Array) -> jax.Array:
    return jnp.linalg.cholesky(a @ a.T + len(a) * jnp.eye(len(a)))


def _scan_rows(x: jax.Array) -> jax.Array:
    return jax.lax.scan(lambda h, row: (jnp.tanh(h + row), None), x[0], x)[0]


def _convolve(x: jax.Array, w: jax.Array) -> jax.Array:
    return jax.lax.conv(x, w, (1, 1), "SAME")


KERNELS: dict[str, tuple[Callable[..., Any], list[Shape]]] = {
    "add_64": (jnp.add, [(64,), (64,)]),
    "dot_16": (jnp.matmul, [(16, 16), (16, 16)]),
    "argmax_512": (jnp.argmax, [(512,)]),
    "solve_12": (jnp.linalg.solve, [(12, 12), (12, 4)]),
    "tanh_32k": (jnp.tanh, [(32768,)]),
    "softmax_128": (jax.nn.softmax, [(128, 128)]),
    "cumsum_16k": (jnp.cumsum, [(16384,)]),
    "matvec_512": (jnp.matmul, [(512, 512), (512,)]),
    "fft_8k": (jnp.fft.rfft, [(8192,)]),
    "scan_1k": (_scan_rows, [(1000, 32)]),
    "qr_64": (jnp.linalg.qr, [(64, 64)]),
    "eigh_48": (jnp.linalg.eigh, [(48, 48)]),
    "dot_192": (jnp.matmul, [(192, 192), (192, 192)]),
    "variance_512": (lambda x: x.var(0), [(512, 512)]),
    "cholesky_160": (_compute_cholesky, [(160, 160)]),
    "gelu_512k": (jax.nn.gelu, [(524288,)]),
    "transpose_768": (jnp.transpose, [(768, 768)]),
    "attention_384": (_compute_attention, [(384, 64), (384, 64)]),
    "convolve_48": (_convolve, [(4, 16, 48, 48), (16, 16, 3, 3)]),
    "top_k_256": (lambda x: jax.lax.top_k(x, 8), [(256, 2048)]),
    "sort_16k": (jnp.sort, [(16384,)]),
    "svd_160": (jnp.linalg.svd, [(160, 160)]),
    "dot_768": (jnp.matmul, [(768, 768), (768, 768)]),
    "argsort_48k": (jnp.argsort, [(49152,)]),
}
REPEAT_COUNTS: dict[str, int] | None = json.loads(os.environ.get("JAXBENCH_PLANT", "null"))
WAIT_FRACTIONS: dict[str, float] | None = json.loads(os.environ.get("JAXBENCH_WAIT", "null"))
# If set, each kernel clips its first argument to LIMIT. calibrate_ab.py sets values that exceed
# every input, so two different values produce different programs with equal work and equal outputs.
LIMIT: float | None = None


def make_inputs(name: str) -> list[jax.Array]:
    rng = np.random.default_rng(0)
    return [jax.device_put(rng.standard_normal(shape, np.float32)) for shape in KERNELS[name][1]]


def _wrap_with_clipping(fn: Callable[..., Any], limit: float) -> Callable[..., Any]:
    return lambda first_arg, *other_args: fn(jnp.minimum(first_arg, limit), *other_args)


def _wrap_with_busy_wait(fn: Callable[..., Any], wait_fraction: float) -> Callable[..., None]:
    def call_and_wait(*args: jax.Array) -> None:
        start = perf_counter()
        jax.block_until_ready(fn(*args))
        end = perf_counter()
        deadline = end + wait_fraction * (end - start)
        while perf_counter() < deadline:
            pass

    return call_and_wait


def build_kernel(name: str) -> Callable[..., Any]:
    """Return the jitted kernel `name`, with any slowdown that the environment requests."""
    fn = KERNELS[name][0]
    jitted_fn = jax.jit(fn if LIMIT is None else _wrap_with_clipping(fn, LIMIT))
    if WAIT_FRACTIONS is not None:
        return _wrap_with_busy_wait(jitted_fn, WAIT_FRACTIONS.get(name, 0.0))
    if REPEAT_COUNTS is None:
        return jitted_fn
    repeats = range(REPEAT_COUNTS.get(name, 1))
    return lambda *args: [jax.block_until_ready(jitted_fn(*args)) for _ in repeats][-1]
