"""Reads process-wide state that affects every variant but is not visible in module attributes."""

import gc
import logging
import os
import re
import sys
import threading
import tracemalloc
import warnings
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

from jaxbench.define.scope import get_meshes
from jaxbench.worker.load.code import list_native_libraries
from jaxbench.worker.load.redirect import get_package_files, is_user_file, is_user_module

# Importing Mosaic GPU sets the last two, to the locations of installed libraries.
_INTERNAL_VARIABLE = re.compile(r"_|PYTEST_|MOSAIC_GPU_CUDA_ROOT$|MOSAIC_GPU_\w+_PATH$")


def read_jax_config() -> dict[str, Any]:
    """Return a copy of JAX's settings, or an empty dict if JAX has not been imported."""
    return dict(sys.modules["jax"].config.values) if "jax" in sys.modules else {}


def read_environment() -> dict[str, str]:
    """Return the environment variables, except those that the shell, pytest and JAX set."""
    return {name: value for name, value in os.environ.items() if not _INTERNAL_VARIABLE.match(name)}


def read_runtime_settings(thread_pools: ThreadpoolController) -> dict[str, Any]:
    """Return the settings outside JAX that affect the speed of any call, by description."""
    import numpy as np

    cores = sys.platform == "linux" and os.sched_getaffinity(0)
    return {
        "the garbage collector": (gc.isenabled(), gc.get_threshold(), len(gc.callbacks)),
        "NumPy's settings": (np.geterr(), np.getbufsize()),
        "scheduling": (sys.getswitchinterval(), os.nice(0), cores),
    } | {
        f"the thread count of {Path(pool['filepath']).name}": pool["num_threads"]
        for pool in thread_pools.info()
    }


def list_background_work() -> dict[str, Any]:
    """Return the threads, child processes and tracers that run beside any call, by description."""
    children_file = Path(f"/proc/self/task/{os.getpid()}/children")
    threads = set(threading.enumerate()) - {threading.main_thread()}
    return {
        "a thread": {thread for thread in threads if not thread.name.startswith("jaxbench")},
        "a child process": children_file.exists() and children_file.read_text(),
        "a tracer": sys.gettrace() or sys.getprofile() or tracemalloc.is_tracing(),
    }


def describe_process_settings() -> dict[str, str]:
    """Return the `repr` of each process-wide setting, keyed by a readable description.

    Two variants cannot share a process if a key that both have maps to different values.
    """
    settings = read_jax_config() | read_runtime_settings(ThreadpoolController())
    settings["the mesh"] = get_meshes()
    for name, file in get_package_files().items():
        settings[f"the copy of {name}"] = is_user_file(file) or file
    for logger in _list_loggers():
        handler_types = [
            type(handler) for handler in logger.handlers if type(handler) is not logging.NullHandler
        ]
        settings[f"the logger {logger.name}"] = logger.level, logger.disabled, handler_types
    # Compare only the filters that have no message pattern and a built-in warning category.
    general_filters = [
        warning_filter
        for warning_filter in warnings.filters
        if not warning_filter[1] and warning_filter[2].__module__ == "builtins"
    ]
    settings["the warning filters"] = general_filters
    return {name: repr(value) for name, value in settings.items()}


def list_unshareable_resources() -> list[str]:
    """Return a description of each resource in this process that prevents process sharing.

    Each resource would either keep running while another variant is timed, or be used by that
    variant.
    """
    handler_modules = {
        type(handler).__module__ for logger in _list_loggers() for handler in logger.handlers
    }
    presence_by_resource = {
        "a native library": list_native_libraries(),
        **list_background_work(),
        "a log handler": "__main__" in handler_modules or any(map(is_user_module, handler_modules)),
        "JAX or NumPy": any(map(is_user_module, ("jax", "jaxlib", "numpy"))),
    }
    return [resource for resource, is_present in presence_by_resource.items() if is_present]


def _list_loggers() -> list[logging.Logger]:
    named_loggers = logging.root.manager.loggerDict.values()
    return [
        logging.root,
        *(logger for logger in named_loggers if isinstance(logger, logging.Logger)),
    ]
