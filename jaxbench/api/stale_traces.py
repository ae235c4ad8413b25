"""Detects a jitted function whose cached trace in the API caller differs from a new trace.

JAX does not trace a function again when a global changes, but a worker traces it for the first
time, with the current globals.
"""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxbench.api.pickling import list_jitted_functions
from jaxbench.define.case import Case
from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.guards.digests import hash_programs
from jaxbench.worker.guards.monitoring import Program
from jaxbench.worker.loop import is_jitted

Digests = dict[str, str]


def hash_cached_trace(case: Case, module_names: Iterable[str], device: str | None) -> Digests:
    """Return the digests of this process's trace of `case`, or {} if no trace can be stale.

    A trace can be stale if a jitted function in `case.fn` or in `module_names` has been called.
    Also return {} if a worker's trace may differ for another reason: its mesh or its `device`.
    """
    attributes = [value for name in module_names for value in vars(sys.modules[name]).values()]
    functions = list_jitted_functions([case.fn, *filter(is_jitted, attributes)])
    unused_functions = [fn for fn in functions if not getattr(fn, "_cache_size", lambda: 1)()]
    if len(unused_functions) == len(functions) or not jax.sharding.get_mesh().empty:
        return {}
    digests = _hash_trace(case) if device in (None, jax.default_backend()) else {}
    for fn in unused_functions:  # otherwise this trace would become stale in the caller
        fn.clear_cache()
    return digests


def require_same_trace(case: Case, expected_digests: Digests) -> None:
    """Raise `Misdeclared` if the trace of `case` does not have the caller's `expected_digests`."""
    if _hash_trace(case) not in ({}, expected_digests):
        raise Misdeclared(
            "the function traces to a different program in a new process than in the caller, as "
            "when a global changes after a jitted function's first call; pass that value as an "
            "argument, or call jax.clear_caches() to time the function with its current globals"
        )
    jax.clear_caches()  # the compile time includes tracing


def _hash_trace(case: Case) -> Digests:
    """Return the digests of the jaxpr of `case`, or {} if the function cannot be traced."""
    leaves, structure = jax.tree.flatten(case.rows[0])
    arrays = {
        index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | jax.Array)
    }

    def call_function(tracers: dict[int, Any]) -> list[jax.Array]:
        args = jax.tree.unflatten(
            structure, [tracers.get(index, leaf) for index, leaf in enumerate(leaves)]
        )
        return [leaf for leaf in jax.tree.leaves(case.fn(*args)) if isinstance(leaf, jax.Array)]

    if case.jit or is_jitted(case.fn):  # eager code could store tracers in the caller's objects
        with suppress(Exception):
            return hash_programs([Program("", jax.make_jaxpr(call_function)(arrays), None)])
    return {}
