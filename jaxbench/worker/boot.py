"""Starts a worker. This script is run by path, so that jaxbench need not be installed."""

import importlib.util
import json
import os
import sys


def _import_from_path(name: str, path: str) -> None:
    """Import the package or module at `path` as `name`, without changing `sys.path`."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    if name == "pynvml":  # pynvml is slow to import, and is needed only on a GPU.
        spec.loader = importlib.util.LazyLoader(spec.loader)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


if __name__ == "__main__":
    socket_fd, core_ids, module_paths = json.loads(sys.argv[1])
    if not getattr(sys.flags, "safe_path", False):
        # Remove this script's directory, whose modules could shadow the user's modules.
        del sys.path[0]
    if core_ids:  # Set the affinity before any library sizes its thread pool.
        os.sched_setaffinity(0, core_ids)
    for name, path in module_paths.items():
        _import_from_path(name, path)
    from jaxbench.worker.session import Session

    Session(socket_fd).serve_forever()
