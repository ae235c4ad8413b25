"""Caches the result of `expect` on disk, for all cases and processes with an identical `expect`."""

import fcntl
import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxbench.worker import x64


def compute_cached_reference(
    expect: Callable[[], Any], compute: Callable[[], Any], cache_directory: str
) -> Any:
    """Return the result of `expect` from `cache_directory`, or call `compute` and cache its result.

    The cache key is a digest of the pickled `expect`, with its code and captured values, and of the
    64-bit mode. Nothing is cached if `expect` or its result cannot be pickled.
    """
    import cloudpickle  # imported lazily, because a worker's interpreter may lack it

    try:
        cache_key = hashlib.sha256(cloudpickle.dumps((expect, x64.is_enabled()))).hexdigest()
    except Exception:
        return compute()
    with Path(cache_directory, f"reference-{cache_key}").open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        with suppress(Exception):  # the file is empty, or its writer was killed
            return pickle.load(file)
        reference = compute()
        file.truncate(0)
        with suppress(Exception):
            pickle.dump(reference, file)
        return reference
