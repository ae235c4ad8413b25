"""Starts the JAX backend, and describes the versions and settings that affect its speed."""

import gc
import logging
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Any

import jax
import jaxlib
import numpy as np
import threadpoolctl
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxbench.errors import UsageError
from jaxbench.protocol import Prepare, Started
from jaxbench.results.origin import VISIBLE_DEVICE_VARIABLES
from jaxbench.system.devices import get_cpu_model, list_cuda_packages

_REPORTED_PACKAGES = (
    *("numpy", "scipy", "google-benchmark", "polars"),
    *("jax-cuda12-plugin", "jax-cuda13-plugin", "jax-rocm7-plugin", "libtpu"),
)
_REPORTED_JAX_SETTINGS = (
    *("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl"),
    *("jax_threefry_partitionable", "jax_cpu_enable_async_dispatch", "jax_num_cpu_devices"),
    *("jax_disable_jit", "jax_disable_most_optimizations", "jax_optimization_level"),
    *("jax_exec_time_optimization_effort", "jax_debug_nans", "jax_debug_infs"),
    *("jax_enable_checks", "jax_bcoo_cusparse_lowering", "jax_compilation_cache_dir"),
)
_REPORTED_ENVIRONMENT_VARIABLES = (
    *("XLA_FLAGS", "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION"),
    *("XLA_CLIENT_MEM_FRACTION", *VISIBLE_DEVICE_VARIABLES),
    *("XLA_PYTHON_CLIENT_ALLOCATOR", "NVIDIA_TF32_OVERRIDE"),
    *("CUDA_LAUNCH_BLOCKING", "OPENBLAS_CORETYPE", "LD_PRELOAD", "GLIBC_TUNABLES"),
    *("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"),
)
_THREAD_ENVIRONMENT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "PJRT_NPROC",
)
_GPU_REMEDY = (
    "--device gpu needs a GPU, its driver, and jaxbench's cuda12 or cuda13 extra or JAX for ROCm"
)


def start_backend(device: str | None, include_description: bool) -> Started:
    """Start the JAX backend, and return the reply to `Start`.

    `device` is a platform name, or None for any platform. Raise `UsageError` if JAX cannot use it.
    With `include_description`, the reply includes the result of `describe_backend`, and a
    trivial function is compiled to initialize the compiler.
    """
    try:
        backend = jax.default_backend()
    except (RuntimeError, AssertionError) as error:
        remedy = f" ({_GPU_REMEDY})" if device == "gpu" else ""
        raise UsageError(
            f"JAX cannot start the {device or 'default'} backend{remedy}: {error}"
        ) from None
    if device not in (None, backend):
        remedy = (
            _GPU_REMEDY
            if device == "gpu"
            else "remove the bench file's JAX_PLATFORMS or jax_platforms setting, or omit --device"
        )
        raise UsageError(f"--device is {device}, but JAX runs on the {backend}: {remedy}")
    if include_description:
        # The compiler's initialization would otherwise count as the first case's compile time.
        jax.jit(lambda x: x + 1)(np.float32(0)).block_until_ready()
    # JAX logs a callback's exception, unredacted, and then raises it, so a `Fault` reports it too.
    for logger_name in ("jax._src.callback", "jax._src.debugging"):
        logging.getLogger(logger_name).addFilter(lambda record: not record.exc_info)
    # Freezing existing objects shortens each garbage collection between cases from 50 ms to 1 ms.
    gc.freeze()
    return Started(describe_backend() if include_description else {})


@contextmanager
def use_compilation_cache(cache_directory: str | None) -> Iterator[None]:
    """Cache compiled programs in `cache_directory` until the context exits.

    Disable the cache if `cache_directory` is None or JAX is older than 0.10. Use this only during
    setup, because a loop that times compilation must not load its programs from a cache.
    """
    overrides: dict[str, Any] = {"jax_enable_compilation_cache": False}
    # Before JAX 0.10, XLA prints many spurious warnings for each cached program that it loads.
    if cache_directory and jax.__version_info__ >= (0, 10):
        overrides = {
            "jax_enable_compilation_cache": True,
            "jax_compilation_cache_dir": cache_directory,
            "jax_persistent_cache_min_compile_time_secs": 0,
            "jax_persistent_cache_min_entry_size_bytes": -1,
        }
    original_config = dict(jax.config.values)
    for name, value in overrides.items():
        jax.config.update(name, value)
    reset_cache()
    try:
        yield
    finally:
        current_config = jax.config.values
        # Keep any setting that user code has changed inside the context.
        for name in (name for name in overrides if current_config[name] == overrides[name]):
            jax.config.update(name, original_config[name])
        reset_cache()


@contextmanager
def isolate_compilation(request: Prepare) -> Iterator[None]:
    """Prevent a case's first call from loading a program that its setup or its reference cached.

    JAX's in-memory caches are cleared only if `request.measures_compilation` is set, because a
    function that is traced again may read different globals.
    """
    if request.measures_compilation:
        jax.clear_caches()
    with use_compilation_cache(request.cache_directory and f"{request.cache_directory}-call"):
        yield


def describe_backend() -> dict[str, Any]:
    """Return the device, versions, settings and thread counts, for the `context` of a result."""
    device = jax.devices()[0]
    versions = {"python": platform.python_version(), "jax": jax.__version__}
    versions["jaxlib"] = jaxlib.__version__
    for package in _REPORTED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if device.platform != "cpu":
        versions["runtime"] = " ".join(device.client.platform_version.split())
        versions |= list_cuda_packages()
    config = jax.config.values
    settings = {
        name: getattr(config[name], "value", config[name])
        for name in _REPORTED_JAX_SETTINGS
        if name in config
    }
    pool_thread_counts = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    return {
        "device": {
            "platform": device.platform,
            "kind": get_cpu_model() if device.platform == "cpu" else device.device_kind,
            "count": jax.device_count(),
        },
        "versions": versions,
        "settings": settings | _read_environment_variables(_REPORTED_ENVIRONMENT_VARIABLES),
        "threads": {
            "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
            "blas": max(pool_thread_counts, default=None),
            **_read_environment_variables(_THREAD_ENVIRONMENT_VARIABLES),
        },
    }


def _read_environment_variables(names: tuple[str, ...]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}
