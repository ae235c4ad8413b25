"""A dozen kinds of case, for scripts/agreement.py. `python varied.py NAME` times one by hand."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxbench as jb

HAND_LOOP_SECONDS = 0.3


def draw_normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def compute_polynomial(x: np.ndarray) -> np.ndarray:
    return ((x * 2 + 1) * (x - 1) + (x + 3) * (x - 2)).sum()


def make_slow_starter() -> Callable[[np.ndarray], np.ndarray]:
    call_indices = itertools.count()

    def sort_repeatedly(x: np.ndarray) -> np.ndarray:
        for _ in range(12 if next(call_indices) < 20 else 4):
            output = np.sort(x)
        return output

    return sort_repeatedly


def make_allocating_case() -> jb.Case:
    x = draw_normal(250_000)
    return jb.Case(
        compute_polynomial, x, jit=False, expect=lambda: compute_polynomial(x.astype(float))
    )


def set_row(rows: jax.Array, row: jax.Array) -> jax.Array:
    return rows.at[5].set(row)


def apply_layers(x: jax.Array, w: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(0, 20, lambda _, x: jnp.tanh(x @ w), x)


FACTORIES: dict[str, Callable[[], jb.Case]] = {
    "tiny": lambda: jb.Case(lambda x: x + 1, draw_normal(8)),
    "pytree": lambda: jb.Case(lambda xs: [x * 2 for x in xs], [draw_normal(4) for _ in range(40)]),
    "layers": lambda: jb.Case(apply_layers, draw_normal(16, 64), draw_normal(64, 64) / 8),
    "sort": lambda: jb.Case(jnp.sort, draw_normal(20_000), expect=np.sort),
    "slow_sort": lambda: jb.Case(jnp.sort, draw_normal(300_000), expect=np.sort),
    "donated": lambda: jb.Case(jnp.sort, draw_normal(4000), donate=0),
    "donated_128_mib": lambda: jb.Case(
        set_row, np.zeros((2**19, 64), np.float32), draw_normal(64), donate=0
    ),
    "carried": lambda: jb.Case(
        lambda x: jax.lax.fori_loop(0, 30, lambda _, y: jnp.cos(y), x), draw_normal(2000), carry=0
    ),
    "eager": lambda: jb.Case(lambda x: jnp.tanh(x * 2 + 1).sum(), draw_normal(64), jit=False),
    "numpy": lambda: jb.Case(np.sort, draw_normal(50_000), jit=False),
    "allocating": make_allocating_case,
    "slow_start": lambda: jb.Case(make_slow_starter(), draw_normal(100_000), jit=False),
}
HOST_NAMES = ("numpy", "allocating", "slow_start")

# `ab` and `tune` need an axis to compare. Its values make no difference.
for case_name, factory in FACTORIES.items():
    jb.register(jb.args_product(copy=[0, 1])(lambda copy, f=factory: f()), name=case_name)


def time_by_hand(name: str) -> float:
    """Return the median nanoseconds of a call of the case `name`, without the harness."""
    case = FACTORIES[name]()
    args: list[Any] = list(case.args if name in HOST_NAMES else jax.device_put(case.args))
    fn = jax.jit(case.fn, donate_argnums=case.donate + case.carry) if case.jit else case.fn
    first_argument, call_times = args[0], list[int]()

    def time_call() -> int:
        if case.donate:
            args[0] = first_argument.copy().block_until_ready()
        start_ns = time.perf_counter_ns()
        output = fn(*args)
        if isinstance(output, list):
            for array in output:
                array.block_until_ready()
        elif name not in HOST_NAMES:
            output.block_until_ready()
        if case.carry:
            args[0] = output
        elif not case.donate:
            del output  # a loop that ignores the output frees it in every iteration
        return time.perf_counter_ns() - start_ns

    for _ in range(30 if name == "slow_start" else 3):
        time_call()
    deadline = time.monotonic() + HAND_LOOP_SECONDS
    while time.monotonic() < deadline or len(call_times) < 9:
        call_times.append(time_call())
    return statistics.median(call_times)


if __name__ == "__main__" and sys.argv[1:]:
    print(f'{{"ns": {time_by_hand(sys.argv[1])}}}')
