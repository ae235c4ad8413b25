"""Benchmarks kernels whose device time, roofline utilization and peak memory are predictable."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas

import jaxbench as jb

CHAIN_LENGTHS = [8, 40]


def apply_step(x: jax.Array) -> jax.Array:
    return jnp.sin(jnp.sin(x))


def apply_chain(kernel_count: int, x: jax.Array) -> jax.Array:
    """Apply `apply_step` to `x` `kernel_count` times, with barriers that prevent fusion."""
    for _ in range(kernel_count):
        x = jax.lax.optimization_barrier(apply_step(x))
    return x


def make_ones(size: int) -> np.ndarray:
    return np.ones(size, np.float32)


@jb.register
@jb.args_product(links=[1, *CHAIN_LENGTHS], size=[1])
def chained(links: int, size: int) -> jb.Case:
    """Benchmark a chain of `links` kernels.

    The wall time per additional kernel estimates the device time independently of the profiler.
    """
    return jb.Case(partial(apply_chain, links), make_ones(size), carry=0)


@jb.register
@jb.args_product(steps=[100, 102], size=[1])
def planted(steps: int, size: int) -> jb.Case:
    """Benchmark an injected slowdown: 102 steps are 2% more work than 100."""
    final_value = reduce(lambda x, _: np.sin(x), range(2 * steps), 1.0)
    return jb.Case(
        partial(apply_chain, steps),
        make_ones(size),
        carry=0,
        expect=lambda: final_value * make_ones(size),
    )


@jb.register
@jb.args_product(n=[2048])
def matmul(n: int) -> jb.Case:
    a = np.random.default_rng(0).random((n, n), np.float32)
    return jb.Case(jnp.matmul, a, a.T.copy(), flops=2 * n**3, bytes=3 * a.nbytes)


@jb.register
def temporary() -> jb.Case:
    def sum_256_mib_temporary(step_count: jax.Array) -> jax.Array:
        # `step_count` is dynamic, so that XLA cannot eliminate the temporary array by fusion.
        return jax.lax.fori_loop(0, step_count, lambda i, x: x.at[i].add(1), jnp.zeros(2**26)).sum()

    return jb.Case(sum_256_mib_temporary, np.int32(3))


@jb.register
def after_it() -> jb.Case:
    """Benchmark a tiny kernel, whose peak memory must not include that of `temporary`."""
    return jb.Case(jnp.sin, make_ones(4))


@jb.register
def cache_sized() -> jb.Case:
    return jb.Case(jnp.max, make_ones(2**22 if jax.default_backend() == "gpu" else 2**19))


@jb.register
@jb.args_product(donate=[False, True])
def tiny(donate: bool) -> jb.Case:
    """Benchmark a kernel so short that a cache flush or input copy would dominate its time."""
    x = make_ones(256)
    return jb.Case(jnp.sin, x, donate=0 if donate else (), expect=lambda: np.sin(x))


@jb.register
@jb.args_product(rows=[2, 8, 32], columns=[128, 256, 1024, 2048])
def blocked(rows: int, columns: int) -> jb.Case:
    """Benchmark a Pallas kernel with blocks of `rows` by `columns`.

    On a CPU, the kernel runs in interpret mode, and each block has 16 * `rows` rows.

    With `columns` = 2048, the kernel skips a third of the input, so its output is incorrect.
    """
    on_gpu = jax.default_backend() == "gpu"
    x = np.random.default_rng(0).random((4096 if on_gpu else 512, 3072), np.float32)
    # Use fewer grid steps on a CPU, where a trace of many tiny steps takes seconds to write.
    rows *= 1 if on_gpu else 16

    def sum_exponentials(x: Any, out: Any) -> None:
        def add_block(index: Any, total: Any) -> Any:
            return total + jnp.exp(x[:, pallas.ds(index * columns, columns)])

        zeros = jnp.zeros((rows, columns), np.float32)
        out[...] = jax.lax.fori_loop(0, 3072 // columns, add_block, zeros).sum(1)

    options: dict[str, Any] = {"interpret": True}
    if on_gpu:
        from jax.experimental.pallas import triton

        options = {"compiler_params": triton.CompilerParams()}
    pallas_fn = pallas.pallas_call(
        sum_exponentials,
        jax.ShapeDtypeStruct((len(x),), x.dtype),
        grid=(len(x) // rows,),
        in_specs=[pallas.BlockSpec((rows, 3072), lambda i: (i, 0))],
        out_specs=pallas.BlockSpec((rows,), lambda i: (i,)),
        **options,
    )
    return jb.Case(pallas_fn, x, expect=lambda: np.exp(x.astype(float)).sum(1))
