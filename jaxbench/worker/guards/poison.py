"""Fills the memory that a call's output may reuse, so that an unwritten part cannot look right.

Every byte is 0xFF, which is NaN in each floating-point type and -1 in each signed integer type.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbench.worker import allocator

# NumPy and glibc each cache up to 7 free blocks of one small size, and reuse them without malloc's
# fill. A GPU's allocator reuses the free block that fits best.
_CACHED_BLOCK_COUNT, _MAX_CACHED_BYTES = 14, 1032


class BufferSpec(NamedTuple):
    byte_count: int
    device: Any  # None for a NumPy array


def list_buffer_specs(arrays: Sequence[Any]) -> list[BufferSpec]:
    """Return the size and the device of each buffer of `arrays`."""
    return [
        spec
        for array in arrays
        for spec in (
            [
                BufferSpec(shard.data.size * array.dtype.itemsize, shard.device)
                for shard in array.addressable_shards
            ]
            if isinstance(array, jax.Array)
            else [BufferSpec(array.nbytes, None)]
        )
    ]


@contextmanager
def poison_new_memory(specs: Sequence[BufferSpec]) -> Iterator[None]:
    """Poison the memory of buffers like `specs` that are allocated in this context, if any."""
    if not specs:
        yield
        return
    with allocator.fill_allocations():
        blocks = [
            _allocate_poisoned_block(spec)
            for spec, count in Counter(specs).items()
            for _ in range(count + _CACHED_BLOCK_COUNT * (spec.byte_count <= _MAX_CACHED_BYTES))
        ]
        jax.block_until_ready(blocks)
        del blocks
        yield


def _allocate_poisoned_block(spec: BufferSpec) -> Any:
    block = np.full(spec.byte_count, 0xFF, np.uint8)
    return jax.device_put(block, spec.device) if spec.device else block
