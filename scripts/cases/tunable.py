"""Defines kernels with tunable settings, on which speed_of_tune.py evaluates `jaxbench tune`.

The search algorithm of `tune` was developed on `attention`, `scan` and `pallas`, so only the other
kernels are held-out tests of it.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas

import jaxbench as jb


class TunableKernel(NamedTuple):
    """A kernel with its search space, input shapes and reference implementation."""

    kernel: Callable[..., Any]
    space: dict[str, list[int]]
    shapes: list[tuple[int, ...]]
    reference: Callable[..., Any]

    def list_correct_settings(self) -> list[tuple[int, ...]]:
        """Return the settings that produce correct output.

        On an axis that uses `BLOCK_SIZES`, the last value is excluded, because it does not divide
        the array dimension.
        """
        return list(
            product(
                *(
                    axis_values[:-1] if axis_values is BLOCK_SIZES else axis_values
                    for axis_values in self.space.values()
                )
            )
        )

    def make_inputs(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.uniform(-1, 1, shape).astype(np.float32) for shape in self.shapes]


def compute_blocked_attention(q: Any, k: Any, v: Any, bq: int, bk: int) -> Any:
    """Compute attention in blocks of `bq` queries and `bk` keys.

    Keys after the last complete block are dropped, so `bk` = 512 is fast but incorrect.
    """
    keys, values = (x[: len(x) // bk * bk].reshape(-1, bk, x.shape[1]) for x in (k, v))

    def attend_block(q: Any) -> Any:
        def accumulate_block(state: Any, block: Any) -> Any:
            running_max, total, weighted_sum = state
            scores = q @ block[0].T
            new_max = jnp.maximum(running_max, scores.max(1, keepdims=True))
            weights, rescale_factor = jnp.exp(scores - new_max), jnp.exp(running_max - new_max)
            total = rescale_factor * total + weights.sum(1, keepdims=True)
            return (new_max, total, rescale_factor * weighted_sum + weights @ block[1]), None

        initial_state = jnp.full((bq, 1), -jnp.inf), jnp.zeros((bq, 1)), jnp.zeros_like(q)
        _, total, weighted_sum = jax.lax.scan(accumulate_block, initial_state, (keys, values))[0]
        return weighted_sum / total

    return jax.lax.map(attend_block, q.reshape(-1, bq, q.shape[1])).reshape(q.shape)


def compute_reference_attention(q: Any, k: Any, v: Any) -> Any:
    weights = np.exp(q.astype(float) @ k.T)
    return weights / weights.sum(1, keepdims=True) @ v


def compute_blocked_cumsum(x: Any, rows: int, columns: int) -> Any:
    """Compute the cumulative sum of `x` along axis 0, in blocks of `rows` by `columns`.

    Each block is a triangular matmul. With `rows` = 512, the rows after the last complete block are
    dropped.
    """
    covered_row_count, triangle = len(x) // rows * rows, jnp.tri(rows)

    def accumulate_block(total: Any, block: Any) -> Any:
        sums = total + triangle @ block
        return sums[-1], sums

    def scan_strip(x: Any) -> Any:
        return jax.lax.scan(accumulate_block, jnp.zeros(columns), x.reshape(-1, rows, columns))[1]

    strips = jax.lax.map(
        scan_strip, x[:covered_row_count].reshape(covered_row_count, -1, columns).swapaxes(0, 1)
    )
    sums = (
        strips.reshape(-1, covered_row_count, columns).swapaxes(0, 1).reshape(covered_row_count, -1)
    )
    return jnp.pad(sums, ((0, len(x) - covered_row_count), (0, 0)))


def compute_pallas_matmul(a: Any, b: Any, bm: int, bk: int) -> Any:
    """Multiply `a` by `b` in Pallas. With `bk` = 512, the incomplete last block is dropped."""

    def multiply_block(a: Any, b: Any, out: Any) -> None:
        out[...] = jnp.where(pallas.program_id(1), out[...], 0) + a[...] @ b[...]

    width = b.shape[1]
    blocks = [((bm, bk), lambda i, k: (i, k)), ((bk, width), lambda i, k: (k, 0))]
    return pallas.pallas_call(
        multiply_block,
        jax.ShapeDtypeStruct((len(a), width), a.dtype),
        grid=(len(a) // bm, len(b) // bk),
        in_specs=[pallas.BlockSpec(*block) for block in blocks],
        out_specs=pallas.BlockSpec((bm, width), lambda i, k: (i, 0)),
        interpret=True,
    )(a, b)


def compute_pallas_softmax_sums(x: Any, bm: int, bk: int) -> Any:
    """Sum the exponentials of each row. With `bk` = 512, the incomplete last block is dropped."""

    def sum_block(x: Any, out: Any) -> None:
        out[...] = jnp.where(pallas.program_id(1), out[...], 0) + jnp.exp(x[...]).sum(1)

    return pallas.pallas_call(
        sum_block,
        jax.ShapeDtypeStruct((len(x),), x.dtype),
        grid=(len(x) // bm, x.shape[1] // bk),
        in_specs=[pallas.BlockSpec((bm, bk), lambda i, k: (i, k))],
        out_specs=pallas.BlockSpec((bm,), lambda i, k: (i,)),
        interpret=True,
    )(x)


def compute_blocked_matmul(a: Any, b: Any, bn: int, bk: int) -> Any:
    """Multiply `a` by `b` in blocks. With `bk` = 512, the incomplete last block is dropped."""
    block_count = len(b) // bk
    left = a[:, : block_count * bk].reshape(len(a), block_count, bk).swapaxes(0, 1)

    def multiply_strip(right: Any) -> Any:
        def add_product(total: Any, pair: Any) -> Any:
            return total + pair[0] @ pair[1], None

        return jax.lax.scan(add_product, jnp.zeros((len(a), bn)), (left, right))[0]

    strips = jax.lax.map(
        multiply_strip, b[: block_count * bk].reshape(block_count, bk, -1, bn).transpose(2, 0, 1, 3)
    )
    return strips.swapaxes(0, 1).reshape(len(a), -1)


def compute_tiled_matmul(a: Any, b: Any, bm: int, bn: int, bk: int, unroll: int) -> Any:
    """Multiply the square matrices `a` and `b` in `bm` by `bn` tiles, in steps of `bk`."""

    def multiply_tile(row_blocks: Any, column_blocks: Any) -> Any:
        def add_product(total: Any, pair: Any) -> Any:
            return total + pair[0] @ pair[1], None

        return jax.lax.scan(
            add_product, jnp.zeros((bm, bn)), (row_blocks, column_blocks), unroll=unroll
        )[0]

    n = len(a)
    left = a.reshape(n // bm, bm, n // bk, bk).transpose(0, 2, 1, 3)
    right = b.reshape(n // bk, bk, n // bn, bn).transpose(2, 0, 1, 3)
    tiles = jax.lax.map(
        lambda row_blocks: jax.lax.map(partial(multiply_tile, row_blocks), right), left
    )
    return tiles.transpose(0, 2, 1, 3).reshape(n, n)


BLOCK_SIZES = [16, 32, 48, 64, 96, 128, 192, 256, 384, 512]
TILE_SIZES = [8, 12, 16, 20, 24, 30, 40, 60, 80, 120]
KERNELS = {
    "attention": TunableKernel(
        compute_blocked_attention,
        {"bq": [16, 32, 64, 128, 256, 512], "bk": BLOCK_SIZES},
        [(2048, 64), (2304, 64), (2304, 64)],
        compute_reference_attention,
    ),
    "scan": TunableKernel(
        compute_blocked_cumsum,
        {"rows": BLOCK_SIZES, "columns": [16, 32, 64, 128, 256, 512]},
        [(5376, 1024)],
        lambda x: x.cumsum(0, float),
    ),
    "matmul": TunableKernel(
        compute_blocked_matmul,
        {"bn": [16, 32, 64, 128, 256, 512], "bk": BLOCK_SIZES},
        [(512, 2304), (2304, 512)],
        lambda a, b: a.astype(float) @ b,
    ),
    "pallas": TunableKernel(
        compute_pallas_matmul,
        {"bm": [16, 32, 64, 128, 256, 512], "bk": BLOCK_SIZES},
        [(512, 768), (768, 128)],
        lambda a, b: a.astype(float) @ b,
    ),
    "pallas_sums": TunableKernel(
        compute_pallas_softmax_sums,
        {"bm": [16, 32, 64, 128, 256, 512], "bk": BLOCK_SIZES},
        [(512, 768)],
        lambda x: np.exp(x.astype(float)).sum(1),
    ),
    "large": TunableKernel(
        compute_tiled_matmul,
        {"bm": TILE_SIZES, "bn": TILE_SIZES, "bk": TILE_SIZES, "unroll": [1, 2]},
        [(240, 240), (240, 240)],
        lambda a, b: a.astype(float) @ b,
    ),
}


def register_family(name: str, tunable: TunableKernel) -> None:
    @jb.register(name=name)
    @jb.args_product(**tunable.space)
    def make_case(**setting: int) -> jb.Case:
        inputs = tunable.make_inputs()
        return jb.Case(partial(tunable.kernel, **setting), *inputs, expect=tunable.reference)


for name_and_kernel in KERNELS.items():
    register_family(*name_and_kernel)
