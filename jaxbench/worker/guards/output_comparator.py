"""Compares a case's outputs between two processes, for a case that has no effective check."""

import ast
import json
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np

from jaxbench.protocol import Compared, Done
from jaxbench.worker import x64
from jaxbench.worker.guards.accuracy import compute_accuracy, select_worst_accuracy
from jaxbench.worker.guards.arrays import (
    hash_tree,
    is_array,
    is_mutable_array,
    iter_chunks,
    list_leaves_with_paths,
)
from jaxbench.worker.guards.conditioning import (
    Evaluator,
    LeafTransform,
    compute_conditioned_accuracy,
    measure_deviations,
)
from jaxbench.worker.guards.host_arrays import HostArray, to_host_array
from jaxbench.worker.guards.inputs import InputFingerprint
from jaxbench.worker.guards.tolerance import Tolerance
from jaxbench.worker.guards.vacuity import describe_vacuous_reference
from jaxbench.worker.prepared_case import PreparedCase
from jaxbench.worker.trees import map_leaves

_ALIGNMENT_BYTES = 64
# Returns (path, leaf) pairs, for inputs to whose leaves any transform has been applied.
_LeafLister = Callable[[LeafTransform | None], list[tuple[str, Any]]]


class OutputComparator:
    """Saves a case's outputs to files, and compares its outputs with saved ones.

    The first call's output is reused until it is released at the start of the timed loop. After
    that, and for the later values of a `Cycle`, the kernel is called again.
    """

    def __init__(self, prepared: PreparedCase) -> None:
        self._prepared = prepared

    def save_outputs(self, directory: Path, measures_deviations: bool) -> Done:
        """Create `directory`, and write the output arrays and a JSON manifest to it."""
        prepared, specs_by_part = self._prepared, {}
        assert prepared.input_fingerprint
        directory.mkdir()
        with (directory / "arrays").open("wb") as file, x64.enable_mode_if(prepared.metadata.x64):
            file.write(bytes(_ALIGNMENT_BYTES))  # an empty file cannot be memory-mapped
            for part, compute_leaves in self._get_parts().items():
                leaves = [leaf for _, leaf in compute_leaves(None)]
                if measures_deviations:
                    leaves = measure_deviations(
                        leaves, _drop_paths(compute_leaves), prepared.tolerance
                    )
                specs_by_part[part] = [
                    _write_host_array(file, to_host_array(leaf)) for leaf in leaves
                ]
        manifest = [astuple(prepared.input_fingerprint), astuple(prepared.tolerance), specs_by_part]
        (directory / "about.json").write_text(json.dumps(manifest))
        return Done()

    def compare_outputs(self, directory: Path, other_label: str) -> Compared:
        """Compare this case's outputs with the outputs that `save_outputs` wrote to `directory`.

        `other_label` names the variant that saved them. The reply's status is "equal", "differ", or
        "" if the outputs could not be compared.
        """
        prepared, accuracies, vacuity_causes = self._prepared, [], []
        manifest = json.loads((directory / "about.json").read_text())
        fingerprint, specs_by_part = InputFingerprint(*manifest[0]), manifest[2]
        if not prepared.input_fingerprint or not prepared.input_fingerprint.is_equivalent_to(
            fingerprint
        ):
            return _make_uncompared_reply("the inputs differ")
        tolerance = prepared.tolerance.combine_with_baseline(Tolerance(*manifest[1]))
        with (directory / "arrays").open("rb") as file:
            buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        for part, compute_leaves in self._get_parts().items():
            if part not in specs_by_part:
                continue
            expected = [_map_host_array(buffer, *spec) for spec in specs_by_part[part]]
            with x64.enable_mode_if(prepared.metadata.x64):
                if not expected or not (actual := compute_leaves(None)):
                    return _make_uncompared_reply("they are not arrays")
                references = [
                    HostArray(array.values, array.shape, array.indices) for array in expected
                ]
                accuracy = compute_accuracy(actual, references, tolerance)
                if accuracy.problem and any(array.deviations is not None for array in expected):
                    references, evaluate = expected, _drop_paths(compute_leaves)
                    accuracy = compute_conditioned_accuracy(actual, expected, tolerance, evaluate)
            accuracies.append(accuracy)
            if not accuracy.problem:
                outputs = [leaf for _, leaf in actual]
                vacuity_causes.append(
                    describe_vacuous_reference(
                        outputs, references, tolerance, fingerprint.has_arrays
                    )
                )
        baseline = f"{other_label}'s output"
        if (worst_accuracy := select_worst_accuracy(accuracies)).problem:
            return Compared(
                "differ", f"against {baseline}, {worst_accuracy.message}", worst_accuracy.max_error
            )
        if all(vacuity_causes):
            return _make_uncompared_reply(vacuity_causes[0].replace("the reference", baseline))
        return Compared("equal", "", worst_accuracy.max_error)

    def _get_parts(self) -> dict[str, _LeafLister]:
        """Return the function that computes each row's output, and the gradients, by name."""
        prepared = self._prepared
        parts: dict[str, _LeafLister] = {
            f"row {index}": partial(self._list_outputs, index)
            for index in range(prepared.row_count)
        }
        if prepared.backward_pass:
            parts["gradients"] = prepared.backward_pass.list_gradients
        return parts

    def _list_outputs(
        self, row_index: int, transform: LeafTransform | None
    ) -> list[tuple[str, Any]]:
        """Return (path, leaf) pairs for a call on a row, with `transform` applied to its inputs.

        The pairs cover the output and, unless the case sets `compare`, any arguments that were
        updated in place. The list is empty if a leaf converts to an object array.
        """
        prepared, case = self._prepared, self._prepared.case
        assert case and prepared.loop
        result = None if row_index or transform else prepared.first_result
        result = result or prepared.loop.compute_result(row_index, transform)
        leaves = list_leaves_with_paths(case.select_compared_output(result.output))
        if not case.compare and result.has_return_value_and_updates:
            args = (
                map_leaves(transform, case.rows[row_index]) if transform else case.rows[row_index]
            )
            leaves += _iter_updated_leaves(result.updated_arguments, args)
        leaves = [
            (path, leaf if is_array(leaf) else to_host_array(leaf))
            for path, leaf in leaves
            if not callable(leaf)
        ]
        has_objects = any(getattr(leaf, "values", leaf).dtype == object for _, leaf in leaves)
        return [] if has_objects else leaves


def _drop_paths(compute_leaves: _LeafLister) -> Evaluator:
    return lambda transform: [leaf for _, leaf in compute_leaves(transform)]


def _iter_updated_leaves(
    updated_args: dict[int, Any], original_args: Sequence[Any]
) -> Iterator[tuple[str, Any]]:
    """Yield the (path, leaf) pairs of each model in `updated_args` whose values may have changed.

    Digests are compared because a library's jit replaces a model's arrays even when their values
    are unchanged.
    """
    for position, model in updated_args.items():
        has_mutable_arrays = any(map(is_mutable_array, jax.tree.leaves(original_args[position])))
        if has_mutable_arrays or hash_tree(model) != hash_tree(original_args[position]):
            yield from (
                (f"'s argument {position}{path}", leaf)
                for path, leaf in list_leaves_with_paths(model)
            )


def _make_uncompared_reply(cause: str) -> Compared:
    return Compared("", f"outputs not compared: {cause}")


def _write_host_array(file: BinaryIO, array: HostArray) -> list[Any]:
    """Append `array` to `file`, and return the arguments with which `_map_host_array` reads it."""

    def write_part(part: np.ndarray) -> tuple[int, str, tuple[int, ...]]:
        file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
        offset = file.tell()
        file.writelines(chunk.view(np.uint8).data for chunk in iter_chunks(part))
        return offset, str(part.dtype), part.shape

    parts = array.values, array.indices, array.deviations
    return [
        list(map(int, array.shape)),
        array.is_rounding_noise,
        *(None if part is None else write_part(part) for part in parts),
    ]


def _map_host_array(
    buffer: mmap.mmap, shape: list[int], is_noise: bool, *part_specs: Any
) -> HostArray:
    """Return a read-only array whose parts are in `buffer`."""

    def map_part(offset: int, dtype_name: str, part_shape: list[int]) -> np.ndarray:
        # The name of a structured dtype is a list or dict literal.
        dtype = jnp.dtype(ast.literal_eval(dtype_name) if dtype_name[0] in "[{" else dtype_name)
        return np.ndarray(part_shape, dtype, buffer, offset)

    values, indices, deviations = (spec and map_part(*spec) for spec in part_specs)
    return HostArray(values, tuple(shape), indices, deviations, is_noise)
