"""Benchmarks of tensor creation, copies, constructors and transfers.

The first families follow the benchmarks of Vespa (a search engine) and ND4J (a JVM array library).
See docs/suites.md.
"""

from copy import deepcopy
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.special
from jax.experimental import sparse

import jaxbench as jb

SPARSE_DIMENSION_COUNTS = {"dense": 0, "sparse": 2, "mixed": 1}
# `stride` is the spacing of the coordinates along a sparse dimension. A dense tensor has no sparse
# dimension, so only stride 1 applies to it.
LAYOUTS_AND_STRIDES = [
    {"layout": layout, "stride": stride}
    for layout, sparse_dimension_count in SPARSE_DIMENSION_COUNTS.items()
    for stride in ([1, 2] if sparse_dimension_count else [1])
]
SIZES = [32, 512, 2048, 8192]  # The dimension n of an n x n array.

# Vespa's tensor instruction benchmark


@jb.register
@jb.args_product(
    n=[32], layout=SPARSE_DIMENSION_COUNTS.keys(), impl=["via_numpy", "jnp_array", "stack"]
)
def create(n: int, layout: str, impl: str) -> jb.Case:
    """Build a tensor from float64 scalars: device arrays for `stack`, otherwise Python floats."""
    template, expected = make_tensor(n, layout, stride=1)
    scalars = list(make_sequential_values(n).astype(np.float64).ravel())
    shape = (n * n,) if layout == "sparse" else (n, n)
    pack_scalars: Any = {
        "via_numpy": lambda values: jax.device_put(np.array(values, np.float32).reshape(shape)),
        "jnp_array": lambda values: jnp.array(values, np.float32).reshape(shape),
        "stack": lambda values: jnp.stack(values).astype(np.float32).reshape(shape),
    }[impl]
    return jb.Case(
        lambda scalars, template: replace_values(template, pack_scalars(scalars)),
        scalars if impl == "stack" else list(map(float, scalars)),
        template,
        jit=impl == "stack",
        host=() if impl == "stack" else 0,
        **make_exact_options(expected, template, items=n * n, bytes=12 * n * n),
    )


@jb.register
@jb.args_product(n=[32])
@jb.args_rows(LAYOUTS_AND_STRIDES)
def map_floor(n: int, layout: str, stride: int) -> jb.Case:
    x, dense_array = make_tensor(n, layout, stride, offset=0.5)

    def apply_floor(x: Any) -> Any:
        return replace_values(x, jnp.floor(x if layout == "dense" else x.data))

    return jb.Case(
        apply_floor, x, **make_exact_options(np.floor(dense_array), x, items=n * n, bytes=8 * n * n)
    )


@jb.register
@jb.args_product(n=[32])
@jb.args_rows(LAYOUTS_AND_STRIDES)
def concatenate(n: int, layout: str, stride: int) -> jb.Case:
    (x, dense_x), (y, dense_y) = (
        make_tensor(n, layout, stride),
        make_tensor(n, layout, stride, offset=n * n),
    )
    fn = partial(jax.lax.concatenate if layout == "dense" else sparse.bcoo_concatenate, dimension=0)
    work_counts = {"items": 2 * n * n, "bytes": 4 * sum(leaf.nbytes for leaf in jax.tree.leaves(x))}
    return jb.Case(
        fn, [x, y], **make_exact_options(np.concatenate([dense_x, dense_y]), x, **work_counts)
    )


# ND4J's copies


@jb.register
@jb.args_product(n=[512, 8192], source=["row_major", "column_major"], impl=["jax", "numpy"])
def copy(n: int, source: str, impl: str) -> jb.Case:
    x = generate_uniform(n)
    # JAX arrays are row-major, so a column-major source is represented by the row-major transpose.
    is_column_major = source == "column_major"

    def copy_array(out: Any, source_array: Any) -> Any:
        if impl == "jax":
            return source_array.T if is_column_major else source_array.copy()
        np.copyto(out, source_array.T if is_column_major else source_array)
        return out

    args = np.ones_like(x), x.T.copy() if is_column_major else x
    return jb.Case(
        copy_array, *args, jit=impl == "jax", carry=0, check=is_row_major, **make_copy_options(x)
    )


# Constructors, transfers and conversions


@jb.register
@jb.args_product(n=SIZES, op=["zeros", "ones", "arange", "linspace", "eye"], impl=["jax", "numpy"])
def construct(n: int, op: str, impl: str) -> jb.Case:
    skip_large_cpu_case(n > 2048, impl)

    def make_constructor(xp: Any, dtype: type) -> Any:
        return {
            # np.zeros may allocate pages without writing them. np.full writes them, as JAX does.
            "zeros": partial(xp.full, (n, n), 0, dtype),
            "ones": partial(xp.ones, (n, n), dtype),
            "arange": partial(xp.arange, n * n, dtype=dtype),
            "linspace": partial(xp.linspace, 0, 1, n * n, dtype=dtype),
            "eye": partial(xp.eye, n, dtype=dtype),
        }[op]

    fn = make_constructor(jnp if impl == "jax" else np, np.int32 if op == "arange" else np.float32)
    return jb.Case(
        fn, jit=impl == "jax", expect=make_constructor(np, np.float64), **count_write_work(n)
    )


@jb.register
@jb.args_product(n=SIZES, distribution=["uniform", "normal"], impl=["threefry2x32", "rbg", "numpy"])
def random(n: int, distribution: str, impl: str) -> jb.Case:
    skip_large_cpu_case(n > 2048, impl)
    options = {"check": partial(check_sample, distribution, (n, n)), **count_write_work(n)}
    if impl == "numpy":
        rng = np.random.default_rng(0)
        method: Any = rng.random if distribution == "uniform" else rng.standard_normal
        generate_sample = partial(method, (n, n), np.float32)

        def predict_next_sample() -> np.ndarray:
            return getattr(deepcopy(rng), method.__name__)(*generate_sample.args)

        return jb.Case(generate_sample, jit=False, expect=predict_next_sample, **options)
    key = jax.random.key(0, impl=impl)
    generate_sample = partial(getattr(jax.random, distribution), shape=(n, n), dtype=np.float32)
    return jb.Case(
        generate_sample,
        key,
        expect=partial(compute_expected_sample, distribution, key, n),
        **options,
    )


@jb.register
@jb.args_product(n=[4, 32, 256], impl=["jnp_array", "via_numpy"])
def from_list(n: int, impl: str) -> jb.Case:
    rows = generate_uniform(n).tolist()
    fn: Any = {
        "jnp_array": partial(jnp.array, dtype=np.float32),
        "via_numpy": lambda rows: jax.device_put(np.array(rows, np.float32)),
    }[impl]
    return jb.Case(
        fn, rows, jit=False, host=0, expect=lambda: np.array(rows), **count_write_work(n)
    )


@jb.register
@jb.args_product(n=SIZES)
def host_to_device(n: int) -> jb.Case:
    skip_large_cpu_case(n > 2048)
    x = generate_uniform(n)
    return jb.Case(jax.device_put, x, jit=False, host=0, **make_copy_options(x))


@jb.register
@jb.args_product(n=SIZES)
def device_to_host(n: int) -> jb.Case:
    """Copy an array from the device to the host.

    A JAX array caches its host value, so each call needs a new array. `donate` makes jaxbench
    create that array outside the timed region.
    """
    skip_large_cpu_case(n > 2048)
    x = generate_uniform(n)
    # On a CPU, np.asarray returns a view of the device buffer without copying.
    # On other backends, np.array would copy twice.
    copy_to_host = np.array if jax.default_backend() == "cpu" else np.asarray
    return jb.Case(
        copy_to_host, jnp.array(x), jit=False, donate=0, allow="transfer", **make_copy_options(x)
    )


@jb.register
@jb.args_product(n=SIZES, density=[0.01, 0.25], impl=["bcoo", "bcsr", "scipy"])
def to_sparse(n: int, density: float, impl: str) -> jb.Case:
    skip_large_cpu_case(n > 2048, impl)
    mask_values = generate_uniform(n, seed=1)
    # The threshold is at least the minimum, so that `x` has at least one nonzero element.
    x = np.where(mask_values <= max(density, mask_values.min()), 1 + generate_uniform(n), 0)
    nonzero_count = int(np.count_nonzero(x))
    fn = {
        "bcoo": partial(sparse.BCOO.fromdense, nse=nonzero_count),
        "bcsr": partial(sparse.BCSR.fromdense, nse=nonzero_count),
        "scipy": scipy.sparse.csr_array,
    }[impl]
    output_bytes = 12 * nonzero_count if impl == "bcoo" else 8 * nonzero_count + 4 * (n + 1)
    work_counts: dict[str, Any] = {"items": n * n, "bytes": x.nbytes + output_bytes}
    return jb.Case(
        fn, x, jit=impl != "scipy", expect=x.copy, counters={"stored": nonzero_count}, **work_counts
    )


# Tensors for the Vespa families


def make_sequential_values(n: int) -> np.ndarray:
    return np.arange(1, n * n + 1, dtype=np.float32).reshape(n, n)


def make_tensor(n: int, layout: str, stride: int, offset: float = 0) -> tuple[Any, np.ndarray]:
    """Return a tensor of `n` x `n` values in `layout`, and the equivalent dense float64 array.

    The values count up from `offset` + 1. Along a sparse dimension, their coordinates are `stride`
    apart.
    """
    values, sparse_dimension_count = (
        make_sequential_values(n) + offset,
        SPARSE_DIMENSION_COUNTS[layout],
    )
    if not sparse_dimension_count:
        return values, values.astype(np.float64)
    label_indices = {f"label_{index}": index for index in range(n * stride)}
    coordinates = np.array([label_indices[f"label_{i * stride}"] for i in range(n)], np.int32)
    indices = np.stack(
        np.meshgrid(*[coordinates] * sparse_dimension_count, indexing="ij"), -1
    ).reshape(-1, sparse_dimension_count)
    dense_array = np.zeros(
        (len(label_indices), len(label_indices) if sparse_dimension_count == 2 else n)
    )
    dense_array[::stride, :: stride if sparse_dimension_count == 2 else 1] = values
    data = values.ravel() if sparse_dimension_count == 2 else values
    index_flags = {"indices_sorted": True, "unique_indices": True}
    return sparse.BCOO(
        (jnp.array(data), jnp.array(indices)), shape=dense_array.shape, **index_flags
    ), dense_array


def replace_values(template: Any, data: jax.Array) -> Any:
    """Return a tensor with the values `data`, and the layout and coordinates of `template`."""
    if isinstance(template, sparse.BCOO):
        return jax.tree.unflatten(jax.tree.structure(template), [data, template.indices])
    return data


def make_exact_options(expected: np.ndarray, template: Any, **work_counts: int) -> dict[str, Any]:
    """Return `jb.Case` options that require exactly `expected`, in the layout of `template`."""

    def has_expected_layout(out: Any) -> bool:
        is_same_layout = getattr(out, "n_sparse", 0) == getattr(template, "n_sparse", 0)
        return is_same_layout and out.dtype == np.float32

    # The elements are small integers, so the comparison can be exact.
    return {"expect": lambda: expected, "tolerance": 0, "check": has_expected_layout, **work_counts}


# Inputs, work counts and checks


def generate_uniform(n: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).random((n, n), np.float32)


def skip_large_cpu_case(is_large: bool, impl: str = "jax") -> None:
    if is_large and (impl in ("scipy", "numpy") or jax.default_backend() == "cpu"):
        raise jb.Skip("this size needs a GPU: it is too slow on a CPU")


def count_write_work(n: int) -> dict[str, Any]:
    """Return the `jb.Case` work counts for writing an `n` x `n` array of 4-byte elements."""
    return {"items": n * n, "bytes": 4 * n * n}


def make_copy_options(x: np.ndarray) -> dict[str, Any]:
    """Return the `jb.Case` options for a call that returns an exact copy of `x`."""
    return {"expect": x.copy, "tolerance": 0, "items": x.size, "bytes": 2 * x.nbytes}


def is_row_major(out: Any) -> bool:
    return np.asarray(out).flags.c_contiguous


def compute_expected_sample(distribution: str, key: jax.Array, n: int) -> np.ndarray:
    """Return the sample that JAX should generate from `key`.

    JAX derives each float32 value from the top 23 bits of a random 32-bit word.
    """
    fractions = (np.asarray(jax.random.bits(key, (n, n), np.uint32)) >> 9) / 2**23
    return fractions if distribution == "uniform" else scipy.special.ndtri(fractions + 2**-25)


def check_sample(distribution: str, shape: tuple[int, int], out: Any) -> None:
    """Assert that `out` has `shape`, follows `distribution` and has no lag-1 autocorrelation.

    A correct generator fails either statistical test for fewer than 1 in 10^8 seeds.
    """
    assert out.shape == shape, f"shape {out.shape}, expected {shape}"
    x = np.asarray(out).astype(np.float64).ravel()
    quantiles = x if distribution == "uniform" else scipy.special.ndtr(x)
    distance = np.abs(np.sort(quantiles) - (np.arange(x.size) + 0.5) / x.size).max()
    assert distance < 3.2 / x.size**0.5, f"not {distribution}: Kolmogorov distance {distance:.2g}"
    correlation = 12 * np.mean((quantiles[1:] - 0.5) * (quantiles[:-1] - 0.5))
    assert abs(correlation) < 6 / x.size**0.5, (
        f"adjacent values correlate by {correlation:.2g}, expected about 0"
    )


if __name__ == "__main__":
    jb.main()
