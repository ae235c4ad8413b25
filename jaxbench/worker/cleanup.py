"""Restores a process's settings and frees its memory, so that one case does not affect the next."""

import gc
import math
from typing import Any

import jax

from jaxbench.define.scope import Scope, get_meshes
from jaxbench.worker import allocator
from jaxbench.worker.probes.memory import read_status_bytes

# Once the resident set has grown by this much, JAX's caches are cleared and free memory is returned
# to the OS. Returning it sooner would only cause page faults when the next case maps it again.
MAX_RSS_GROWTH_BYTES = 128 << 20

_min_rss_bytes = math.inf  # The smallest resident set size since the last `malloc_trim`.


class SettingsSnapshot:
    """The current values of `jax.config`, of JAX's mesh and of malloc's thresholds."""

    def __init__(self) -> None:
        self._config, self._meshes = dict(jax.config.values), get_meshes()
        self._thresholds = allocator.read_thresholds()

    def restore(self) -> None:
        for name, value in jax.config.values.items():
            if self._config.get(name, value) != value:
                jax.config.update(name, self._config[name])
        _set_meshes(*self._meshes)
        allocator.restore_thresholds(self._thresholds)


def apply_scope(scope: Scope) -> None:
    """Make `scope` the process's settings, until a `SettingsSnapshot` is restored."""
    values, (mesh, legacy_mesh) = jax.config.values, get_meshes()
    for name, value in scope.config.items():
        if values[name] != value:
            jax.config.update(name, value)
    _set_meshes(scope.mesh or mesh, scope.legacy_mesh or legacy_mesh)


def _set_meshes(mesh: Any, legacy_mesh: Any) -> None:
    current_mesh, current_legacy_mesh = get_meshes()
    if current_mesh != mesh:
        jax.set_mesh(mesh)
    if current_legacy_mesh != legacy_mesh:
        if current_legacy_mesh:
            current_legacy_mesh.__exit__(None, None, None)
        if legacy_mesh:
            legacy_mesh.__enter__()


def free_memory(clears_jax_caches: bool) -> None:
    """Free the last case's memory, so that usage does not accumulate.

    Even if `clears_jax_caches` is false, JAX's caches are cleared once the resident set has grown
    by `MAX_RSS_GROWTH_BYTES`. Without glibc, they are always cleared.
    """
    global _min_rss_bytes
    allocator.release_fillers()
    rss_bytes = read_status_bytes("VmRSS") if allocator.HAS_GLIBC else math.inf
    _min_rss_bytes = min(_min_rss_bytes, rss_bytes)
    # Without glibc, memory usage is not measured and always counts as over the limit.
    is_over_limit = rss_bytes >= _min_rss_bytes + MAX_RSS_GROWTH_BYTES
    if clears_jax_caches or is_over_limit:
        jax.clear_caches()
    gc.collect()
    if (
        is_over_limit
        and allocator.HAS_GLIBC
        and read_status_bytes("VmRSS") > _min_rss_bytes + MAX_RSS_GROWTH_BYTES
    ):
        # The heap is fragmented, so make malloc return its free pages to the OS.
        allocator.trim_heap()
        _min_rss_bytes = read_status_bytes("VmRSS")
