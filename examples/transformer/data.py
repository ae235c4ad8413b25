"""The dimensions, input batch, optimizer and loss function of a small transformer."""

import numpy as np
import optax

VOCABULARY_SIZE, MODEL_WIDTH, HEAD_COUNT = 128, 128, 4
HIDDEN_WIDTHS = (512, 512, 512)  # The hidden width of each block's MLP.
TOKENS = np.random.default_rng(0).integers(VOCABULARY_SIZE, size=(8, 129), dtype=np.int32)
ADAM = optax.adam(1e-3)


def compute_cross_entropy(predict, tokens):
    """Return the mean loss of `predict` at predicting each next token of `tokens`."""
    logits = predict(tokens[:, :-1]).astype("float32")
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
