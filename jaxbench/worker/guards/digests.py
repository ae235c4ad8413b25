"""Digests that verify that code restored by `saved:FILE` does the same work as the saved run."""

import re
from collections.abc import Sequence
from typing import Any

import jax

from jaxbench.results.origin import hash_json
from jaxbench.worker.guards.arrays import hash_tree, is_array, is_operand
from jaxbench.worker.guards.monitoring import Program
from jaxbench.worker.guards.programs import iter_constants
from jaxbench.worker.load.redirect import restore_paths


def hash_arguments(arguments: Any) -> str:
    """Return a digest of the leaves of `arguments`.

    Paths in a checkout are first mapped to their original paths, so that the digest does not depend
    on the directory into which the code was restored.
    """
    leaves = jax.tree.leaves(arguments)
    return hash_tree(
        [
            leaf if is_array(leaf) or is_operand(leaf) else restore_paths(repr(leaf))
            for leaf in leaves
        ]
    )


def hash_programs(programs: Sequence[Program]) -> dict[str, str]:
    """Return two digests of `programs`, under the keys "program" and "captured values".

    The "program" digest covers the jaxprs and compiler options instead of the compiled code, which
    depends on autotuning. Programs without a jaxpr are ignored.
    """
    traced_programs = [program for program in programs if program.jaxpr is not None]
    jaxpr_texts = [
        re.sub(r"0x[0-9a-f]+", "", str(program.jaxpr)) + program.options
        for program in traced_programs
    ]
    return {
        "program": hash_json(list(map(restore_paths, jaxpr_texts))),
        "captured values": hash_tree(
            [list(iter_constants(program)) for program in traced_programs]
        ),
    }
