"""Sharded kernels and collectives on 4 host devices."""

import os

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy.special import logsumexp

import jaxbench as jb

IMPLS = ["first", "second", "buggy"]
MESH = Mesh(np.array(jax.devices("cpu")[:4]), ("devices",))
ROWS, COLUMNS, REPLICATED = P("devices"), P(None, "devices"), P()


def shard_array(x, spec):
    """Transfer x to MESH with the PartitionSpec spec."""
    return jax.device_put(x, NamedSharding(MESH, spec))


@jb.register
@jb.args_product(impl=IMPLS)
def row_parallel_matmul(impl: str) -> jb.Case:
    """Narrower type: the bug all-reduces the partial products in bfloat16."""
    rng = np.random.default_rng(0)
    x, w = (
        rng.standard_normal((64, 512), np.float32),
        0.02 * rng.standard_normal((512, 128), np.float32),
    )

    def compute_shard(x, w):
        dtype = jnp.bfloat16 if impl == "buggy" else x.dtype
        return jax.lax.psum((x @ w).astype(dtype), "devices").astype(x.dtype)

    compute_second = jax.shard_map(
        compute_shard, mesh=MESH, in_specs=(COLUMNS, ROWS), out_specs=REPLICATED
    )
    fn = jnp.matmul if impl == "first" else compute_second
    return jb.Case(
        fn, shard_array(x, COLUMNS), shard_array(w, ROWS), expect=lambda: x.astype(np.float64) @ w
    )


@jb.register
@jb.args_product(impl=IMPLS)
def global_variance(impl: str) -> jb.Case:
    """Dropped term: the bug omits the variance between the shard means."""
    x = np.random.default_rng(1).normal(1, 2, (1024, 64)).astype(np.float32)

    @jax.shard_map(mesh=MESH, in_specs=ROWS, out_specs=REPLICATED)
    def compute_second(x):
        between = (x.mean(0) - jax.lax.pmean(x.mean(0), "devices")) ** 2
        return jax.lax.pmean(x.var(0) if impl == "buggy" else x.var(0) + between, "devices")

    fn = partial(jnp.var, axis=0) if impl == "first" else compute_second
    return jb.Case(fn, shard_array(x, ROWS), expect=lambda x: np.asarray(x, np.float64).var(0))


@jb.register
@jb.args_product(impl=IMPLS)
def halo_laplacian(impl: str) -> jb.Case:
    """Off-by-one: the bug sends the second-to-last element as the left halo."""
    x = np.sin(np.linspace(0, 16 * np.pi, 4096, endpoint=False)).astype(np.float32)

    def compute_first(x, xp=jnp):
        return xp.roll(x, 1) - 2 * x + xp.roll(x, -1)

    @jax.shard_map(mesh=MESH, in_specs=ROWS, out_specs=ROWS)
    def compute_second(x):
        edge = x[-2:-1] if impl == "buggy" else x[-1:]
        left = jax.lax.ppermute(edge, "devices", [(i, (i + 1) % 4) for i in range(4)])
        right = jax.lax.ppermute(x[:1], "devices", [(i, (i - 1) % 4) for i in range(4)])
        return jnp.diff(jnp.concatenate([left, x, right]), 2)

    fn = compute_first if impl == "first" else compute_second
    return jb.Case(
        fn, shard_array(x, ROWS), expect=lambda x: compute_first(np.asarray(x, np.float64), np)
    )


@jb.register
@jb.args_product(impl=IMPLS)
def data_parallel_gradient(impl: str) -> jb.Case:
    """Dropped term: the bug omits the all-reduce, so the replicas of the output differ."""
    rng = np.random.default_rng(3)
    x, w = rng.standard_normal((1024, 32), np.float32), rng.standard_normal(32, np.float32)
    y = rng.standard_normal(1024, np.float32)

    @jax.grad
    def compute_first(w, x, y):
        return jnp.mean((x @ w - y) ** 2)

    @jax.shard_map(mesh=MESH, in_specs=(REPLICATED, ROWS, ROWS), out_specs=P(), check_vma=False)
    def compute_second(w, x, y):
        gradient = 2 * (x @ w - y) @ x / len(y)
        return gradient if impl == "buggy" else jax.lax.pmean(gradient, "devices")

    args = shard_array(w, REPLICATED), shard_array(x, ROWS), shard_array(y, ROWS)
    return jb.Case(
        compute_first if impl == "first" else compute_second, *args, expect=compute_first
    )


@jb.register
@jb.args_product(impl=IMPLS)
def vocabulary_parallel_logsumexp(impl: str) -> jb.Case:
    """Narrower type: the bug all-reduces the partial sums in float16."""
    logits = 3 * np.random.default_rng(4).standard_normal((32, 4096), np.float32)

    @jax.shard_map(mesh=MESH, in_specs=COLUMNS, out_specs=REPLICATED)
    def compute_second(logits):
        maximum = jax.lax.pmax(logits.max(1), "devices")
        total = jnp.exp(logits - maximum[:, None]).sum(1)
        total = jax.lax.psum(total.astype(jnp.float16) if impl == "buggy" else total, "devices")
        return maximum + jnp.log(total.astype(logits.dtype))

    fn = partial(jax.nn.logsumexp, axis=1) if impl == "first" else compute_second
    return jb.Case(
        fn, shard_array(logits, COLUMNS), expect=lambda x: logsumexp(np.asarray(x, np.float64), 1)
    )


@jb.register
@jb.args_product(impl=IMPLS)
def distributed_prefix_sum(impl: str) -> jb.Case:
    """Off-by-one: the bug includes a shard's own total in its integer offset."""
    counts = np.random.default_rng(5).poisson(20, 8192)

    @jax.shard_map(mesh=MESH, in_specs=ROWS, out_specs=ROWS)
    def compute_second(counts):
        totals = jax.lax.all_gather(counts.sum(), "devices")
        stop = jax.lax.axis_index("devices") + (impl == "buggy")
        return jnp.cumsum(counts) + totals.sum(where=jnp.arange(4) < stop)

    fn = jnp.cumsum if impl == "first" else compute_second
    return jb.Case(fn, shard_array(counts, ROWS), expect=lambda: np.cumsum(counts))
