"""Implements the fork server, which imports JAX once, starts no backend, and forks workers."""

import ctypes
import gc
import importlib
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

from jaxbench.protocol import Forked
from jaxbench.worker.failure import ForkUnsupportedError
from jaxbench.worker.load.process_state import read_environment
from jaxbench.worker.load.redirect import get_package_files, is_user_file

PR_SET_PDEATHSIG = 1


def set_parent_death_signal() -> None:
    """Make Linux kill this process when its parent exits, even if the parent is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def preload_modules(modules: Iterable[str]) -> None:
    """Import the worker's code and `modules`, so that forked workers inherit them."""
    gc.disable()  # Importing creates many objects but no garbage.
    for name in ("jaxbench.worker.case_instance", "google_benchmark", *modules):
        with suppress(Exception):  # A worker that needs the module will report the error.
            importlib.import_module(name)
    gc.freeze()  # Otherwise a collection in a worker would trigger copy-on-write of every page.
    gc.enable()


def fork_worker(socket_fd: int) -> Forked | None:
    """Fork a worker that will use `socket_fd`. Return `Forked`, or None in the worker process.

    This forks twice, and the intermediate process exits. The orphaned worker is then reparented to
    the fork server's parent, which can wait for it as its own child.
    """
    read_fd, write_fd = os.pipe()
    with warnings.catch_warnings():
        # Python warns about forking a multithreaded process. `has_threads` below detects that case.
        warnings.simplefilter("ignore")
        intermediate_pid = os.fork()
    if not intermediate_pid:
        intermediate_pid = os.getpid()
        if worker_pid := os.fork():
            os.setpgid(worker_pid, worker_pid)
            os.write(write_fd, str(worker_pid).encode())
            os._exit(0)
        # Wait until this worker has been reparented.
        while os.getppid() == intermediate_pid:
            time.sleep(1e-4)
        os.close(read_fd)
        os.close(write_fd)
        # Reseed NumPy, because every fork inherits the same generator state.
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        return None
    # Count the threads after the fork, because OpenBLAS stops its own threads before a fork. Any
    # remaining thread does not exist in the worker, which makes the worker unusable.
    has_threads = len(list(Path("/proc/self/task").iterdir())) > 1
    os.close(write_fd)
    os.close(socket_fd)
    worker_pid = int(os.read(read_fd, 32))
    os.close(read_fd)
    os.waitpid(intermediate_pid, 0)
    return Forked(worker_pid, is_usable=not has_threads)


class PreloadedState:
    """A record of the fork server's packages, environment variables and CPU affinity."""

    def __init__(self) -> None:
        self._import_environment = _read_import_environment()
        self._package_files = get_package_files()

    def require_compatible_bench_file(self) -> None:
        """Raise `ForkUnsupportedError` if the bench file would have affected the imports.

        That is the case if the file has changed the environment variables or the CPU affinity, or
        if a preloaded package is user code or would now be imported from another file.
        """
        if _read_import_environment() != self._import_environment:
            raise ForkUnsupportedError(
                "the bench file sets environment variables or the CPU affinity, so it must run "
                "before JAX is imported"
            )
        for package_name, preloaded_file in self._package_files.items():
            spec = PathFinder.find_spec(package_name)
            if is_user_file(preloaded_file) or (spec and spec.origin not in (None, preloaded_file)):
                raise ForkUnsupportedError(
                    f"the bench file needs its own copy of the preloaded package {package_name}"
                )


def _read_import_environment() -> object:
    """Return the environment variables and CPU affinity, which libraries read on import."""
    return read_environment(), os.sched_getaffinity(0)
