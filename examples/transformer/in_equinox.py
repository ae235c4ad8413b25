"""A transformer and its training step in Equinox."""

import equinox as eqx
import jax

from .data import (
    ADAM,
    HEAD_COUNT,
    HIDDEN_WIDTHS,
    MODEL_WIDTH,
    VOCABULARY_SIZE,
    compute_cross_entropy,
)


class Block(eqx.Module):
    norms: list
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, hidden_width, key):
        keys = jax.random.split(key)
        self.norms = [eqx.nn.LayerNorm(MODEL_WIDTH) for _ in range(2)]
        self.attention = eqx.nn.MultiheadAttention(HEAD_COUNT, MODEL_WIDTH, key=keys[0])
        self.mlp = eqx.nn.MLP(MODEL_WIDTH, MODEL_WIDTH, hidden_width, 1, jax.nn.gelu, key=keys[1])

    def __call__(self, x):
        normalized_x = jax.vmap(self.norms[0])(x)
        x += self.attention(normalized_x, normalized_x, normalized_x)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


class Transformer(eqx.Module):
    embed: eqx.nn.Embedding
    blocks: list
    head: eqx.nn.Linear

    def __init__(self, hidden_widths, key):
        embed_key, head_key, *keys = jax.random.split(key, len(hidden_widths) + 2)
        self.embed = eqx.nn.Embedding(VOCABULARY_SIZE, MODEL_WIDTH, key=embed_key)
        self.blocks = list(map(Block, hidden_widths, keys))
        self.head = eqx.nn.Linear(MODEL_WIDTH, VOCABULARY_SIZE, key=head_key)

    def __call__(self, tokens):
        x = jax.vmap(self.embed)(tokens)
        for block in self.blocks:
            x = block(x)
        return jax.vmap(self.head)(x)


def create(hidden_widths=HIDDEN_WIDTHS):
    """Return a new model and its optimizer state."""
    model = Transformer(hidden_widths, jax.random.key(0))
    return model, ADAM.init(eqx.filter(model, eqx.is_array))


def train_step(model, optimizer_state, tokens):
    def compute_loss(model):
        return compute_cross_entropy(jax.vmap(model), tokens)

    loss, gradients = eqx.filter_value_and_grad(compute_loss)(model)
    updates, optimizer_state = ADAM.update(gradients, optimizer_state)
    return eqx.apply_updates(model, updates), optimizer_state, loss
