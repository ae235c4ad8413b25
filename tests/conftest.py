import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import psutil
import pytest

# Restore the default SIGINT handler. If pytest runs as a background job of a shell, it ignores
# SIGINT, and every process that a test starts would inherit that disposition.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The imports that begin every generated bench file.
HEADER = """\
import os, signal, sys, time
import jax
import jax.numpy as jnp
import numpy as np
import jaxbench as jb
"""
# These test files (named without `test_` and `.py`) start many processes, and are marked `slow`.
# The other files together must finish within five minutes on two cores.
SLOW_FILES = {
    *("ab", "agreement", "api", "bisect", "confirm", "docs", "failures", "gate", "gpu_policy"),
    *("isolation", "metrics", "persistence"),
    *("machine", "models", "notebook", "output", "shards", "probes", "pytest", "restore"),
    *("revisions", "rounds", "safety", "scripts", "sharing", "suites", "track", "tune", "uneven"),
}


def pytest_itemcollected(item):
    if item.path.stem.removeprefix("test_") in SLOW_FILES:
        item.add_marker("slow")


def run_jaxbench(*args, **kwargs):
    """Run `python -m jaxbench` with `args`, and return the `CompletedProcess` with its output."""
    command = [sys.executable, "-m", "jaxbench", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **kwargs)


def write_bench(path, body, header=HEADER):
    """Write `header` and the dedented `body` to `path`, and return `path`."""
    path.write_text(header + textwrap.dedent(body))
    return path


def assert_terminated(processes):
    """Assert that all `processes` terminate within 10 seconds. A zombie counts as terminated."""
    deadline = time.monotonic() + 10
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process} is still running after 10 seconds"
                time.sleep(0.05)


@pytest.fixture(autouse=True, scope="module")
def dedicated_core(request):
    """Pin each pytest-xdist worker to a separate core, unless the module is marked `all_cores`.

    Without pinning, test files that run concurrently delay each other and take twice as long.
    """
    worker_id = os.environ.get("PYTEST_XDIST_WORKER")
    if not worker_id or sys.platform != "linux" or request.node.get_closest_marker("all_cores"):
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(worker_id.removeprefix("gw")) % len(cores)]])
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path_factory, monkeypatch):
    """Redirect jaxbench's cache to a temporary directory that lasts for the pytest session."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def bench(tmp_path):
    """Return a function that writes a bench file in `tmp_path` and returns its path."""
    return lambda body, name="bench.py": write_bench(tmp_path / name, body)
