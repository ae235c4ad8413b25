"""Presents a case's backward pass as a case of its own, so that it is timed like any other."""

from dataclasses import replace

from jaxbench.define.case import Case
from jaxbench.protocol import BACKWARD_DIGEST_KEY
from jaxbench.results.origin import hash_json
from jaxbench.worker import x64
from jaxbench.worker.guards import programs
from jaxbench.worker.guards.digests import hash_programs
from jaxbench.worker.guards.identity import compute_program_digest, format_canonical_hlo
from jaxbench.worker.guards.inputs import compute_fingerprint
from jaxbench.worker.guards.monitoring import Program, compile_program
from jaxbench.worker.loop import Loop
from jaxbench.worker.prepared_case import PreparedCase


def record_backward_digests(prepared: PreparedCase) -> None:
    """Add the digests of the backward pass to the metadata of `prepared`, if it declares one."""
    if prepared.gradient_loop:
        program, metadata = _get_program(prepared.gradient_loop), prepared.metadata
        metadata.backward_program = compute_program_digest(
            [program], format_canonical_hlo([program])
        )
        if metadata.digests and programs.is_pure(program):
            metadata.digests[BACKWARD_DIGEST_KEY] = hash_json(hash_programs([program]))


def derive_backward_case(prepared: PreparedCase) -> PreparedCase:
    """Return a case whose call is the backward pass of `prepared`, with the same check status."""
    loop, metadata = prepared.gradient_loop, prepared.metadata
    assert loop and prepared.case
    return PreparedCase(
        prepared.entry,
        replace(metadata, compile_ns=None, stage_seconds={}, work={}, notes=[*metadata.notes]),
        # A gradient may be a constant, even if the output is not.
        case=Case(loop.call, *loop.rows[0], allow={*prepared.case.allow, "constants"}),
        loop=loop,
        input_fingerprint=prepared.input_fingerprint and compute_fingerprint(loop.rows),
        first_programs=[_get_program(loop)],
        malloc_thresholds=prepared.malloc_thresholds,
    )


def _get_program(loop: Loop) -> Program:
    """Return the program of the jitted call of `loop`, which JAX has cached since the setup."""
    with x64.enable_mode_if(loop.uses_x64):
        return compile_program(loop.call, loop.rows[0])
