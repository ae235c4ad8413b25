"""Lists, hashes and perturbs the arrays in a pytree. Large arrays are processed in chunks."""

import hashlib
import mmap
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_CHUNK_SIZE = 1 << 16  # in elements; small enough for temporaries to stay in the CPU cache
# The number of random values that repeat to fill a perturbed array. It is a prime, so that
# consecutive rows of the array differ.
_PATTERN_LENGTH = 1009


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_float(leaf: Any) -> bool:
    """Return whether `leaf` is an array with a floating-point or complex dtype."""
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_mutable_array(leaf: Any) -> bool:
    """Return whether `leaf` is a `jax.Ref`."""
    return isinstance(leaf, getattr(jax, "Ref", ()))


def dereference_leaf(leaf: Any) -> Any:
    """Return the current value of a `jax.Ref`, or any other `leaf` unchanged."""
    return leaf[...] if is_mutable_array(leaf) else leaf


def is_sparse(value: Any) -> bool:
    return hasattr(value, "todense")


def list_arrays(tree: Any) -> list[Any]:
    return list(filter(is_array, jax.tree.leaves(tree)))


def is_operand(leaf: Any) -> bool:
    """Return whether `leaf` is a non-scalar array, a sparse array or a `jax.Ref`.

    Strings and scalars are excluded, because they may be configuration, such as a block size.
    """
    return (is_array(leaf) and leaf.ndim > 0) or is_sparse(leaf) or is_mutable_array(leaf)


def is_finite(tree: Any) -> bool:
    """Return whether the floating-point arrays in `tree` contain no infinity or NaN."""
    values = map(dereference_leaf, jax.tree.leaves(tree))
    return all(np.isfinite(np.asarray(value)).all() for value in values if is_float(value))


def has_nan(tree: Any) -> bool:
    """Return whether an array in `tree` holds a NaN. A sharded array is read shard by shard."""
    return any(
        np.isnan(chunk).any()
        for leaf in filter(is_float, jax.tree.leaves(tree))
        for part in (
            [shard.data for shard in leaf.addressable_shards]
            if isinstance(leaf, jax.Array)
            else [leaf]
        )
        for chunk in iter_chunks(np.asarray(part))
    )


def list_leaves_with_paths(tree: Any) -> list[tuple[str, Any]]:
    """Return (path, leaf) pairs, with paths such as `[0]['w']`. A sparse array is one leaf."""
    keyed_leaves = jax.tree_util.tree_leaves_with_path(tree, is_sparse)
    return [(jax.tree_util.keystr(path), leaf) for path, leaf in keyed_leaves]


def to_numpy(leaf: Any) -> np.ndarray:
    """Return `leaf` as a NumPy array. A PRNG key becomes its key data."""
    return np.asarray(jax.random.key_data(leaf) if _is_prng_key(leaf) else leaf)


def iter_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the elements of `array` in row-major chunks.

    The pages of a read-only memory-mapped file are released after each chunk.
    """
    elements = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, _CHUNK_SIZE):
        yield elements[start : start + _CHUNK_SIZE]
        if isinstance(array.base, mmap.mmap) and not array.flags.writeable:
            array.base.madvise(mmap.MADV_DONTNEED)


def hash_tree(tree: Any) -> str:
    """Return the SHA-256 digest of the leaves of `tree`.

    An array contributes its dtype, shape and contents. An object array or a non-array leaf
    contributes its repr instead, unless the repr contains a memory address.
    """
    hasher = hashlib.sha256()
    for leaf in map(dereference_leaf, jax.tree.leaves(tree)):
        parts = [leaf]
        if hasattr(leaf, "tocoo"):  # a SciPy sparse array; JAX's sparse arrays are pytrees
            entries = leaf.tocoo()
            parts = [entries.shape, entries.row, entries.col, entries.data]
        for part in parts:
            if is_array(part) and (array := to_numpy(part)).dtype != object:
                hasher.update(f"{array.dtype}{array.shape}".encode())
                for chunk in iter_chunks(array):
                    hasher.update(chunk.view(np.uint8).data)
            elif " at 0x" not in (text := repr(part)):  # an address differs between processes
                hasher.update(text.encode())
    return hasher.hexdigest()


def perturb_leaf(leaf: Any, scale: float = 1) -> Any:
    """Return a value with the type and shape of `leaf`, and different but finite contents.

    New floating-point values have magnitudes of 1.5 to 3 times `scale * max_magnitude`, capped to
    avoid overflow. `max_magnitude` is the largest finite magnitude in the first chunk of `leaf`, or
    1 if that is 0. A leaf that cannot be perturbed is returned unchanged.
    """
    if hasattr(leaf, "tocoo"):
        matrix = leaf.tocoo(copy=True)
        matrix.data = perturb_leaf(matrix.data, scale)
        return matrix.asformat(leaf.format)
    if _is_prng_key(leaf):
        data = perturb_leaf(jax.random.key_data(leaf))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    if isinstance(leaf, bool | int | float | complex):
        return type(leaf)(_perturb_array(np.asarray(leaf), scale).item())
    if not is_array(leaf) or not leaf.size or leaf.dtype.kind in "OSUMm":
        return leaf
    values = _perturb_array(np.asarray(leaf), scale)
    if isinstance(leaf, jax.Array):
        return jax.device_put(values, leaf.sharding)
    return values[()] if isinstance(leaf, np.generic) else values


def _perturb_array(array: np.ndarray, scale: float) -> np.ndarray:
    rng, first_chunk = np.random.default_rng(0), next(iter_chunks(array))
    if array.dtype == bool:
        return np.asarray(~array)
    if is_float(array):
        max_magnitude = float(np.abs(first_chunk[np.isfinite(first_chunk)]).max(initial=0)) or 1
        amplitude = min(scale * max_magnitude, float(jnp.finfo(array.dtype).max) / 4)
        pattern = (
            amplitude * rng.uniform(1.5, 3, _PATTERN_LENGTH) * rng.choice([-1, 1], _PATTERN_LENGTH)
        )
    else:  # integers may be indices, so reuse existing values unless all are equal
        pattern = (
            rng.choice(first_chunk, _PATTERN_LENGTH)
            if first_chunk.min() < first_chunk.max()
            else first_chunk[:1] ^ 1
        )
    return np.resize(pattern.astype(array.dtype), array.shape)


def _is_prng_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
