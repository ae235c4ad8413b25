"""Registers the training steps of the example transformers as jaxbench cases.

Run as a script with a library name, this file times that library's step in a hand-written loop.
"""

import json
import sys
import time
from typing import Any

import equinox as eqx
import jax
from flax import nnx
from transformer import in_equinox, in_linen, in_nnx
from transformer.data import HIDDEN_WIDTHS, TOKENS

import jaxbench as jb

# Maps a library name to `(example module, the library's jit function)`.
LIBRARIES: dict[str, Any] = {
    "nnx": (in_nnx, nnx.jit),
    "linen": (in_linen, jax.jit),
    "equinox": (in_equinox, eqx.filter_jit),
}
WARM_UP_CALL_COUNT, TIMED_CALL_COUNT = 5, 20


def create_state(library: str, hidden_sizes: tuple[int, ...] = HIDDEN_WIDTHS) -> list[Any]:
    """Return the arguments of `library`'s training step that precede the tokens."""
    state = LIBRARIES[library][0].create(hidden_sizes)
    return list(state) if isinstance(state, tuple) else [state]


@jb.register
@jb.args_product(library=list(LIBRARIES), jit=["library", "ours"])
def step(library: str, jit: str) -> jb.Case:
    """Benchmark a training step, jitted by the library or, if `jit` is "ours", by jaxbench."""
    module, library_jit = LIBRARIES[library]
    fn = library_jit(module.train_step) if jit == "library" else module.train_step
    return jb.Case(fn, *create_state(library), TOKENS)


@jb.register
@jb.args_product(library=list(LIBRARIES), wide=range(len(HIDDEN_WIDTHS)))
def planted(library: str, wide: int) -> jb.Case:
    """Benchmark a model in which the MLP of the block at index `wide` is three times as wide."""
    module, library_jit = LIBRARIES[library]
    hidden_sizes = tuple(
        3 * width if index == wide else width for index, width in enumerate(HIDDEN_WIDTHS)
    )
    return jb.Case(library_jit(module.train_step), *create_state(library, hidden_sizes), TOKENS)


def time_manual_loop(library: str) -> float:
    """Return the mean time of a training step in nanoseconds, measured without jaxbench."""
    module, library_jit = LIBRARIES[library]
    fn = library_jit(module.train_step)
    state = create_state(library)
    tokens = jax.device_put(TOKENS)
    for call_index in range(WARM_UP_CALL_COUNT + TIMED_CALL_COUNT):
        if call_index == WARM_UP_CALL_COUNT:
            start = time.perf_counter_ns()
        output = fn(*state, tokens)
        if library != "nnx":
            *state, output = output
        output.block_until_ready()
    return (time.perf_counter_ns() - start) / TIMED_CALL_COUNT


if __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps({"real_time": time_manual_loop(sys.argv[1])}))
