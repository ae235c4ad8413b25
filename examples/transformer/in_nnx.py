"""A transformer and its training step in Flax NNX."""

from flax import nnx

from .data import (
    ADAM,
    HEAD_COUNT,
    HIDDEN_WIDTHS,
    MODEL_WIDTH,
    VOCABULARY_SIZE,
    compute_cross_entropy,
)


class Mlp(nnx.Module):
    def __init__(self, hidden_width, **options):
        self.up = nnx.Linear(MODEL_WIDTH, hidden_width, **options)
        self.down = nnx.Linear(hidden_width, MODEL_WIDTH, **options)

    def __call__(self, x):
        return self.down(nnx.gelu(self.up(x)))


class Block(nnx.Module):
    def __init__(self, hidden_width, **options):
        self.norms = nnx.List(nnx.LayerNorm(MODEL_WIDTH, **options) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(HEAD_COUNT, MODEL_WIDTH, decode=False, **options)
        self.mlp = Mlp(hidden_width, **options)

    def __call__(self, x):
        x += self.attention(self.norms[0](x))
        return x + self.mlp(self.norms[1](x))


class Transformer(nnx.Module):
    def __init__(self, hidden_widths, **options):
        self.embed = nnx.Embed(VOCABULARY_SIZE, MODEL_WIDTH, **options)
        self.blocks = nnx.List(Block(width, **options) for width in hidden_widths)
        self.head = nnx.Linear(MODEL_WIDTH, VOCABULARY_SIZE, **options)

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def create(hidden_widths=HIDDEN_WIDTHS):
    model = Transformer(hidden_widths, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)


def train_step(model, optimizer, tokens):
    loss, gradients = nnx.value_and_grad(compute_cross_entropy)(model, tokens)
    optimizer.update(model, gradients)
    return loss
