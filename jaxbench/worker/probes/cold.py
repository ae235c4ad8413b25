"""Flushes the hardware caches between calls, by reading far more data than they hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

MIN_CPU_FLUSH_BYTES = 64 << 20
GPU_FLUSH_BYTES = 256 << 20  # twice the size of the largest known GPU L2 cache
# Eviction is not strictly oldest-first, so a CPU flush reads a multiple of the cache size.
CACHE_SIZE_FACTOR = 3


@contextmanager
def flush_on_exit() -> Iterator[None]:
    """Flush the hardware caches when the context exits."""
    yield
    jax.block_until_ready([program(buffer) for program, buffer in _build_flush_programs()])


@cache
def _build_flush_programs() -> list[tuple[Any, jax.Array]]:
    """Return a (program, buffer) pair for each device to flush.

    Each program reads its buffer on every core, and leaves no dirty cache lines to write back.
    """
    if jax.default_backend() == "cpu":
        devices = jax.devices()[:1]
        byte_count = max(MIN_CPU_FLUSH_BYTES, CACHE_SIZE_FACTOR * _sum_cpu_cache_bytes())
    else:
        devices, byte_count = jax.local_devices(), GPU_FLUSH_BYTES
    buffers = [
        jax.device_put(np.ones((byte_count // 4096, 1024), np.float32), device)
        for device in devices
    ]
    # Compile ahead of time, because clearing JAX's caches between cases would otherwise force the
    # programs to recompile.
    return [(jax.jit(lambda x: x.sum(1)).lower(buffer).compile(), buffer) for buffer in buffers]


def _sum_cpu_cache_bytes() -> int:
    """Return the total size of the CPU caches, over all levels and cores."""
    bytes_by_cache = {}
    for size_file in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index*/size"):
        shared_cpus = size_file.with_name("shared_cpu_list").read_text()
        bytes_by_cache[size_file.parent.name, shared_cpus] = 1024 * int(
            size_file.read_text().strip().removesuffix("K")
        )
    return sum(bytes_by_cache.values())
