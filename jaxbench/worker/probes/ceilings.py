"""Measures and caches the roofline ceilings: dispatch time, copy bandwidth and matmul FLOP/s.

A ceiling is the best performance that the machine achieves in a microbenchmark.
"""

import json
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbench.results.origin import hash_json
from jaxbench.stats.roofline import Ceilings
from jaxbench.stats.samples import MIN_ROBUST_SAMPLES, SLOW_CALL_NS, estimate_value
from jaxbench.system.files import replace_file
from jaxbench.text import print_message
from jaxbench.worker import x64
from jaxbench.worker.backend import describe_backend
from jaxbench.worker.loop import Loop, select_waiter
from jaxbench.worker.probes.loops import sample_probe_loop
from jaxbench.worker.timer import Timer

# Each size counts the bytes read plus the bytes written. The largest far exceeds any cache.
COPY_SIZES_BYTES = [2**21, 2**23, 2**25, 2**27, 2**29]
MATMUL_DIMENSIONS = [256, 512, 1024, 2048, 4096, 8192]


class CeilingStore:
    """The on-disk cache of ceilings for this host, device, core count, jaxlib and XLA_FLAGS."""

    def __init__(self, directory: str, min_mtime: float) -> None:
        """Load the cache file from `directory`, unless it was last modified before `min_mtime`."""
        backend = describe_backend()
        cache_key = [platform.node(), backend["device"], backend["threads"]["cores"]]
        cache_key += [backend["versions"]["jaxlib"], os.environ.get("XLA_FLAGS")]
        self._path = Path(directory) / f"{hash_json(cache_key)}.json"
        self._measurements: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            if self._path.stat().st_mtime >= min_mtime:
                self._measurements = json.loads(self._path.read_text())

    def get_ceilings(self, dtype: Any, precision: str | None) -> Ceilings:
        """Return the ceilings, and measure any that are not cached.

        `dtype` and `precision` select the matmul whose FLOP/s is the compute ceiling. `dtype` is
        None if the case declares no FLOPs, and the compute ceiling is then None.
        """
        peak_flops = None
        if dtype is not None:
            algorithm = {"tf32": "default", "bf16": "BF16_BF16_F32"}.get(precision or "")
            ceiling_name = (
                f"matmul of {dtype} in {precision}" if algorithm else f"matmul of {dtype}"
            )
            peak_flops = self._get_or_measure(
                ceiling_name, partial(_measure_matmul_rate, dtype, algorithm or "highest")
            )
        return Ceilings(
            self._get_or_measure("dispatch", _measure_dispatch_ns),
            self._get_or_measure("copy", _measure_copy_rates),
            peak_flops,
        )

    def _get_or_measure(self, name: str, measure: Callable[[], Any]) -> Any:
        if name not in self._measurements:
            print_message(f"measuring a ceiling: {name}")
            self._measurements[name] = measure()
            with suppress(OSError):  # if the cache is read-only, the next run measures again
                self._path.parent.mkdir(parents=True, exist_ok=True)
                replace_file(self._path, json.dumps(self._measurements, indent=1))
        return self._measurements[name]


def _time_fastest_sample(fn: Callable[..., jax.Array], out: jax.Array, *args: jax.Array) -> float:
    """Return the seconds per call of `out = fn(out, *args)` in the fastest sample.

    `out` is donated, so that its buffer is reused.
    """
    jitted = jax.jit(fn, donate_argnums=0, keep_unused=True)
    # On an accelerator, queue several calls before waiting, so that dispatch overlaps execution.
    queue_depth = 1 if jax.default_backend() == "cpu" else 20

    def queue_calls(out: jax.Array) -> jax.Array:
        for _ in range(queue_depth):
            out = jitted(out, *args)
        return out

    out = queue_calls(out).block_until_ready()
    loop = Loop(queue_calls, [(out,)], select_waiter(out), x64.is_enabled(), (), (0,), out)
    return min(sample_probe_loop(loop, Timer(), min_count=MIN_ROBUST_SAMPLES)) / queue_depth / 1e9


def _measure_dispatch_ns() -> float:
    """Return the wall time of a trivial jitted call, in nanoseconds."""
    increment, x = jax.jit(lambda x: x + 1), jnp.ones(())
    loop = Loop(increment, [(x,)], select_waiter(increment(x)), x64.is_enabled())
    return estimate_value(sample_probe_loop(loop, Timer()))


def _measure_copy_rates() -> list[list[float]]:
    """Return a [size in bytes, bytes per second] pair for each of COPY_SIZES_BYTES."""
    rates = []
    for size in COPY_SIZES_BYTES:
        source = jnp.ones(size // 8, np.float32)
        rates.append(size / _time_fastest_sample(lambda _, x: x.copy(), source + 1, source))
    # Dispatch overhead lowers the measured bandwidth of small copies. Their true bandwidth is at
    # least that of any larger copy, so use the maximum over the larger sizes.
    return [[size, max(rates[index:])] for index, size in enumerate(COPY_SIZES_BYTES)]


def _measure_matmul_rate(dtype: Any, precision: str) -> float:
    """Return the highest FLOP/s that a square matmul of `dtype` achieves at `precision`."""
    peak_flops = 0.0
    flops_per_term = 8 if jnp.issubdtype(dtype, jnp.complexfloating) else 2
    matmul = partial(jnp.matmul, precision=precision)
    with x64.enable_mode_if(True):
        for dimension in MATMUL_DIMENSIONS:
            a = jnp.asarray(
                np.random.default_rng(0).random((dimension, dimension), np.float32), dtype
            )
            seconds = _time_fastest_sample(lambda _, a, b: matmul(a, b), a + 1, a, a)
            peak_flops = max(peak_flops, flops_per_term * dimension**3 / seconds)
            if seconds * 1e9 > SLOW_CALL_NS:
                break
    return peak_flops
