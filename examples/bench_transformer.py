"""Benchmark a training step in Flax NNX, Flax Linen and Equinox. Requires flax, optax, equinox."""

import equinox as eqx
import jax
from flax import nnx
from transformer import in_equinox, in_linen, in_nnx
from transformer.data import TOKENS

import jaxbench as jb


@jb.register
@jb.args_product(impl={"plain": lambda step: step, "nnx_jit": nnx.jit})
def nnx_step(impl):
    return jb.Case(impl(in_nnx.train_step), *in_nnx.create(), TOKENS)


@jb.register
def linen_step():
    return jb.Case(jax.jit(in_linen.train_step), in_linen.create(), TOKENS)


@jb.register
@jb.args_product(impl={"plain": lambda step: step, "filter_jit": eqx.filter_jit})
def equinox_step(impl):
    return jb.Case(impl(in_equinox.train_step), *in_equinox.create(), TOKENS)


@jb.register
@jb.args_product(remat=[False, True])
def scanned(remat):
    state = in_linen.create(is_scanned=True, remat=remat)
    return jb.Case(in_linen.train_step, state, TOKENS, compare=lambda out: out[1])


@jb.register
@jb.args_product(dtype=["float32", "bfloat16"])
def precision(dtype):
    state = in_linen.create(dtype=dtype)
    return jb.Case(in_linen.train_step, state, TOKENS, compare=lambda out: out[1], tolerance=1e-2)


if __name__ == "__main__":
    jb.main()
