"""Digests that show whether two variants run the same program, or make an identical call."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import jax
import numpy as np

from jaxbench.results.origin import hash_json
from jaxbench.worker import x64
from jaxbench.worker.guards.arrays import hash_tree, is_operand
from jaxbench.worker.guards.digests import hash_programs
from jaxbench.worker.guards.monitoring import Program
from jaxbench.worker.guards.programs import iter_constants
from jaxbench.worker.loop import JIT_FUNCTION_TYPE, Loop, copy_arguments
from jaxbench.worker.prepared_case import PreparedCase

# The argument types that JAX dispatches without running Python code.
_NATIVE_ARGUMENT_TYPES = jax.Array, int, float, str
_SOURCE_TABLES = re.compile(r"^(FileNames|FunctionNames|FileLocations|StackFrames)\n(.+\n)*", re.M)
_METADATA = re.compile(r', metadata=\{(?:"(?:[^"\\]|\\.)*"|[^"}])*\}')
_SIGNATURE = re.compile(r"^((?:ENTRY )?%\S+) \(.*\{$", re.M)
_HLO_NAME = re.compile(r"%[\w.\-]+")


def format_canonical_hlo(programs: Iterable[Program]) -> str:
    """Return the HLO text of `programs`, without source metadata or Python identifiers."""
    return "\n".join(_canonicalize_hlo(program.executable.as_text()) for program in programs)


def compute_program_signature(programs: Iterable[Program]) -> str:
    """Return a digest of `programs` that is equal in all processes that run the same programs.

    On a CPU, the digest covers the compiled HLO. On other backends it covers the jaxprs, because
    GPU autotuning can produce different HLO in each process.
    """
    if jax.default_backend() == "cpu":
        return hash_json(format_canonical_hlo(programs))
    return hash_json(hash_programs(list(programs)))


def record_program_digest(prepared: PreparedCase, programs: Sequence[Program]) -> str:
    """Store a digest of `programs` in the case's metadata, and return their canonical HLO."""
    hlo_text = format_canonical_hlo(programs)
    prepared.metadata.program = compute_program_digest(programs, hlo_text) if hlo_text else None
    return hlo_text


def compute_program_digest(programs: Sequence[Program], hlo_text: str) -> str:
    """Return the digest from which a report decides whether `programs` changed.

    On a CPU it covers `hlo_text`. Other backends autotune, so that equal code may compile to
    different HLO, and the digest covers the compiler's inputs instead.
    """
    if jax.default_backend() == "cpu" or any(program.jaxpr is None for program in programs):
        return hash_json(hlo_text)
    compiler = jax.__version__, jax.lib.__version__, os.environ.get("XLA_FLAGS", "")
    return hash_json([hash_programs(programs), compiler])


def _canonicalize_hlo(text: str) -> str:
    text = _METADATA.sub("", _SOURCE_TABLES.sub("", text))
    text = _SIGNATURE.sub(r"\1 {", re.sub(r"^HloModule [^,\n]*", "HloModule", text))
    # HLO names contain Python identifiers, so replace them with numbers. Numbering restarts in each
    # computation, so that one added instruction does not renumber those of other computations.
    computation_names = {
        name: f"%f{index}" for index, name in enumerate(re.findall(r"(%\S+) \{$", text, re.M))
    }
    return "\n\n".join(
        _renumber_instructions(computation, computation_names)
        for computation in re.split(r"\n\n+", text.strip())
    )


def _renumber_instructions(text: str, computation_names: dict[str, str]) -> str:
    """Return the HLO computation `text` with its instructions numbered in order of appearance.

    `computation_names` maps the name of each computation to its replacement.
    """
    local_names = dict.fromkeys(
        name for name in _HLO_NAME.findall(text) if name not in computation_names
    )
    numbered_names = {name: f"%{index}" for index, name in enumerate(local_names)}
    return _HLO_NAME.sub(
        lambda match: computation_names.get(match[0]) or numbered_names[match[0]], text
    )


def compute_call_identity(prepared: PreparedCase, is_candidate: bool = False) -> str | None:
    """Return a digest of the call's program, compiler options and inputs.

    Return None unless the call runs one jitted program and no Python code, has one argument list,
    and takes no NumPy arrays. Also return None if this JAX version does not support monitoring.
    `is_candidate` means that the case is a candidate of `jaxbench tune`.

    The digest uses the lowered text, because the compiled text omits large constants and the
    compiler options.
    """
    loop = prepared.loop
    if not loop or type(loop.call) is not JIT_FUNCTION_TYPE or len(loop.rows) > 1:
        return None
    if len(prepared.first_programs) != 1 or not prepared.metadata.is_guarded:
        return None
    leaves = jax.tree.leaves(loop.rows)
    # A NumPy array's memory layout affects its transfer time, and the digest does not cover it.
    if any(isinstance(leaf, np.ndarray) for leaf in leaves):
        return None
    [program], args = (
        prepared.first_programs,
        copy_arguments(loop.rows[0], loop.donate + loop.carry),
    )
    with x64.enable_mode_if(loop.uses_x64):
        lowered = loop.call.lower(*args)
        # All tuning candidates have the same source code, so for a candidate it suffices to check
        # the argument types. That avoids the cost of the extra kernel call in `_is_native_call`.
        has_native_types = is_candidate and all(
            isinstance(leaf, _NATIVE_ARGUMENT_TYPES) for leaf in leaves
        )
        if "callback" in (lowered_text := lowered.as_text()) or not (
            has_native_types or _is_native_call(loop, args)
        ):
            return None
    body = lowered_text.partition("\n")[2]  # the first line has the function's name
    assert prepared.input_fingerprint
    inputs_digest = prepared.input_fingerprint.digest
    parts = [body, program.options, inputs_digest, jax.tree.structure(loop.rows), lowered.out_tree]
    non_array_leaves = [leaf for leaf in leaves if not is_operand(leaf)]
    if is_candidate and len(jax.tree.leaves(lowered.args_info)) > len(leaves) - len(
        non_array_leaves
    ):
        # Some non-array arguments are traced, so their values are not in the lowered text. A
        # candidate's `inputs_digest` covers only arrays, so add those values.
        parts.append(hash_tree(non_array_leaves))
    buffer_count = len({id(leaf) for leaf in leaves if isinstance(leaf, jax.Array)})
    hasher = hashlib.sha256(repr([*parts, buffer_count, loop.donate, loop.carry]).encode())
    for constant in iter_constants(program):
        if not jax.dtypes.issubdtype(getattr(constant, "dtype", int), jax.dtypes.extended):
            hasher.update(np.asarray(constant).tobytes())
    return hasher.hexdigest()


def _is_native_call(loop: Loop, args: list[Any]) -> bool:
    """Call `loop.call(*args)`, and return whether it ran no Python code.

    The constructors of named tuples are ignored.
    """
    module_names, previous_profiler = [], sys.getprofile()

    def record_call(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            module_names.append(frame.f_globals.get("__name__", ""))

    sys.setprofile(record_call)
    try:
        output = loop.call(*args)
    finally:
        sys.setprofile(previous_profiler)
    jax.block_until_ready(output)
    return all(name.startswith("namedtuple_") for name in module_names)
