"""Benchmarks of reductions and in-place updates.

Some families follow benchmarks of Elixir's Nx and of ND4J. See docs/suites.md.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxbench as jb

ELEMENT_COUNT = 1_000_000
VARIANTS = ["jax", "numpy"]
LIBRARIES: dict[str, Any] = {"jax": jnp, "numpy": np}

# The mean of a million integers, from a comparison of Elixir's Nx with Explorer (Polars)


@jb.register
@jb.args_product(dtype=[np.int16, np.int32, np.int64])
def mean(dtype: type) -> jb.Case:
    x: np.ndarray = np.random.default_rng(0).integers(10_000, size=ELEMENT_COUNT).astype(dtype)
    return jb.Case(jnp.mean, x, expect=lambda: x.mean(dtype=np.float64), **count_reduction_work(x))


@jb.register
@jb.args_product(impl=["polars", "converted", "convert_eager", "convert_jit"])
def series_mean(impl: str) -> jb.Case:
    series, x = generate_heavy_tailed_series()
    jitted_mean = jax.jit(jnp.mean)
    fn, arg = {
        "polars": (type(series).mean, series),
        "converted": (jitted_mean, x),
        "convert_eager": (lambda series: jnp.mean(to_device(series)), series),
        "convert_jit": (lambda series: jitted_mean(series.to_numpy()), series),
    }[impl]
    allow = "transfer" if impl.startswith("convert_") else ()
    return jb.Case(
        fn, arg, jit=False, allow=allow, x64=True, expect=x.mean, **count_reduction_work(x)
    )


@jb.register
@jb.args_product(step=["to_numpy", "transfer", "to_device"])
def series_convert(step: str) -> jb.Case:
    """Time the complete conversion (`to_device`) or one of its steps (`to_numpy`, `transfer`)."""
    series, x = generate_heavy_tailed_series()
    if step == "to_numpy":  # The result is a view, so no bytes are copied.
        return jb.Case(
            type(series).to_numpy, series, jit=False, host=0, expect=x.copy, items=ELEMENT_COUNT
        )
    fn, arg = (jax.device_put, series.to_numpy()) if step == "transfer" else (to_device, series)

    def is_copy(out: jax.Array) -> bool:
        return out.dtype == np.int64 and not np.shares_memory(out, series.to_numpy())

    options: dict[str, Any] = {"expect": x.copy, "check": is_copy, "items": ELEMENT_COUNT}
    return jb.Case(fn, arg, jit=False, host=0, x64=True, bytes=2 * x.nbytes, **options)


# ND4J's NativeOps benchmark, in float32


@jb.register
@jb.args_product(m=[1024], n=[1024], impl=VARIANTS)
def add_column(m: int, n: int, impl: str) -> jb.Case:
    return make_in_place_case(impl, "add", generate_uniform(m, n), generate_uniform(m, 1, seed=1))


@jb.register
@jb.args_product(m=[1024], n=[1024], impl=VARIANTS)
def add_row(m: int, n: int, impl: str) -> jb.Case:
    return make_in_place_case(impl, "add", generate_uniform(m, n), generate_uniform(n, seed=1))


@jb.register
@jb.args_product(n=[20480], impl=VARIANTS)
def add_vectors(n: int, impl: str) -> jb.Case:
    return make_in_place_case(impl, "add", generate_uniform(n), generate_uniform(n, seed=1))


@jb.register
@jb.args_product(n=[20480], impl=VARIANTS)
def add_scalar(n: int, impl: str) -> jb.Case:
    return make_in_place_case(impl, "add", generate_uniform(n), np.float32(0.5))


@jb.register
@jb.args_product(m=[512], n=[512], impl=VARIANTS)
def multiply_scalar(m: int, n: int, impl: str) -> jb.Case:
    """Multiply alternately by 2.5 and its reciprocal 0.4, so that the values never overflow."""
    return make_in_place_case(
        impl, "multiply", generate_uniform(m, n), np.float32(2.5), np.float32(0.4)
    )


@jb.register
@jb.args_product(n=[20480], impl=VARIANTS)
def exp_into(n: int, impl: str) -> jb.Case:
    x = generate_uniform(n)
    fn: Any = {
        "jax": lambda out, x: jnp.exp(x),
        "numpy": lambda out, x: np.exp(x, out=out),
    }[impl]
    options: dict[str, Any] = {"expect": lambda: np.exp(to_float64(x)), "items": n, "bytes": 8 * n}
    return jb.Case(fn, generate_uniform(n, seed=1), x, jit=impl == "jax", carry=0, **options)


@jb.register
@jb.args_product(m=[1024], n=[1024], impl=VARIANTS)
def sum_columns(m: int, n: int, impl: str) -> jb.Case:
    x = generate_uniform(m, n)
    fn = partial(LIBRARIES[impl].sum, axis=0)
    return jb.Case(
        fn, x, jit=impl == "jax", expect=lambda: to_float64(x).sum(0), **count_reduction_work(x, n)
    )


@jb.register
@jb.args_product(m=[1024], n=[1024], impl=VARIANTS)
def sum_to_float(m: int, n: int, impl: str) -> jb.Case:
    x = generate_uniform(m, n)
    compute_sum: Callable[..., Any] = jax.jit(jnp.sum) if impl == "jax" else np.sum
    options = {"expect": lambda: to_float64(x).sum(), **count_reduction_work(x)}
    return jb.Case(lambda x: float(compute_sum(x)), x, jit=False, **options)


# A grid of reductions


@jb.register
@jb.args_product(op=["sum", "max", "argmax"], axis=[0, 1])
@jb.args_product(shape=[(64, 64), (1024, 1024), (16384, 64), (2048, 2048), (8192, 8192)])
@jb.args_product(dtype=[np.int32, np.float32, np.float64], impl=VARIANTS)
def reduce(op: str, axis: int, shape: tuple[int, int], dtype: type, impl: str) -> jb.Case:
    if shape[0] * shape[1] > 2048**2 and (impl == "numpy" or jax.default_backend() == "cpu"):
        raise jb.Skip("this size needs a GPU: it is too slow on a CPU")
    x = ((generate_uniform(*shape) - 0.5) * 100_000).astype(dtype)
    # NumPy would otherwise sum int32 in int64, which is more work than JAX does.
    fn = partial(getattr(LIBRARIES[impl], op), axis=axis, **{"dtype": dtype} if op == "sum" else {})
    work_counts = count_reduction_work(x, output_count=shape[1 - axis])
    return jb.Case(
        fn, x, jit=impl == "jax", expect=lambda: getattr(to_float64(x), op)(axis), **work_counts
    )


def make_in_place_case(impl: str, op: str, x: np.ndarray, *operands: Any) -> jb.Case:
    """Return a case that computes `x = op(x, y)` in place, cycling `y` through `operands`."""
    ufunc = getattr(np, op)
    return jb.Case(
        getattr(jnp, op) if impl == "jax" else lambda x, y: ufunc(x, y, out=x),
        x,
        jb.Cycle(*operands),
        jit=impl == "jax",
        carry=0,
        expect=lambda x, y: ufunc(to_float64(x), to_float64(y)),
        items=x.size,
        bytes=2 * x.nbytes + operands[0].nbytes,
        flops=x.size,
    )


def generate_heavy_tailed_series() -> tuple[Any, np.ndarray]:
    """Return an int64 Polars series, and a NumPy array with the same values."""
    try:
        import polars
    except ImportError:
        raise jb.Skip("needs Polars: pip install polars") from None
    x = np.random.default_rng(0).lognormal(7, 1.2, ELEMENT_COUNT).astype(np.int64)
    return polars.Series(copy_unaligned(x)), x


def to_device(series: Any) -> jax.Array:
    return jax.device_put(series.to_numpy())


def copy_unaligned(x: np.ndarray) -> np.ndarray:
    """Return a copy of `x` whose buffer is not 64-byte aligned.

    On a CPU, JAX uses a 64-byte-aligned buffer without copying it, and copies any other buffer.
    """
    buffer = np.empty(x.nbytes + 64, np.uint8)
    unaligned_copy = np.ndarray(x.shape, x.dtype, buffer, offset=(16 - buffer.ctypes.data) % 64)
    unaligned_copy[...] = x
    return unaligned_copy


def generate_uniform(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).random(shape, np.float32)


def to_float64(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64)


def count_reduction_work(x: np.ndarray, output_count: int = 1) -> dict[str, Any]:
    """Return the `jb.Case` work counts for reducing `x`: one addition or comparison per element."""
    flops = x.size if x.dtype.kind == "f" else None
    return {"items": x.size, "bytes": x.nbytes + output_count * x.itemsize, "flops": flops}


if __name__ == "__main__":
    jb.main()
