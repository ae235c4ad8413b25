"""A transformer and its training step in Flax Linen."""

from functools import partial

import jax
from flax import linen as nn
from flax.training.train_state import TrainState

from .data import (
    ADAM,
    HEAD_COUNT,
    HIDDEN_WIDTHS,
    MODEL_WIDTH,
    TOKENS,
    VOCABULARY_SIZE,
    compute_cross_entropy,
)


class Mlp(nn.Module):
    hidden: int  # The width of the hidden layer.
    dtype: str

    @nn.compact
    def __call__(self, x):
        x = nn.gelu(nn.Dense(self.hidden, dtype=self.dtype)(x))
        return nn.Dense(MODEL_WIDTH, dtype=self.dtype)(x)


class Block(nn.Module):
    hidden: int  # The hidden width of the MLP.
    dtype: str

    @nn.compact
    def __call__(self, x):
        x += nn.MultiHeadAttention(HEAD_COUNT, dtype=self.dtype)(nn.LayerNorm()(x))
        return x + Mlp(self.hidden, self.dtype)(nn.LayerNorm()(x))


def apply_block(block, x, _):
    return block(x), None


class Transformer(nn.Module):
    hidden: tuple[int, ...]  # The hidden width of each block's MLP.
    dtype: str
    is_scanned: bool  # Whether to apply the blocks with `nn.scan` instead of a Python loop.
    remat: bool  # Whether to rematerialize the blocks. Applies only if `is_scanned`.

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY_SIZE, MODEL_WIDTH)(tokens)
        if self.is_scanned:
            body = nn.remat(apply_block) if self.remat else apply_block
            scan_options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            blocks = nn.scan(body, length=len(self.hidden), **scan_options)
            x, _ = blocks(Block(self.hidden[0], self.dtype), x, None)
        else:
            for width in self.hidden:
                x = Block(width, self.dtype)(x)
        return nn.Dense(VOCABULARY_SIZE, dtype=self.dtype)(x)


def create(hidden_widths=HIDDEN_WIDTHS, dtype="float32", is_scanned=False, remat=False):
    """Return the `TrainState` of a new model."""
    model = Transformer(hidden_widths, dtype, is_scanned, remat)
    params = jax.jit(model.init)(jax.random.key(0), TOKENS)
    return TrainState.create(apply_fn=model.apply, params=params, tx=ADAM)


def train_step(state, tokens):
    def compute_loss(params):
        return compute_cross_entropy(partial(state.apply_fn, params), tokens)

    loss, gradients = jax.value_and_grad(compute_loss)(state.params)
    return state.apply_gradients(grads=gradients), loss
