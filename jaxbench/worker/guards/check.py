"""Checks a case's outputs against its reference (`expect`) or with its predicate (`check`).

A row in this module is the argument list of one call. A case has several rows only if one of its
arguments is a `Cycle`.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
import threadpoolctl

from jaxbench.define.case import Case
from jaxbench.protocol import CaseMetadata
from jaxbench.worker import x64
from jaxbench.worker.failure import Misdeclared, WrongOutput
from jaxbench.worker.guards import arrays, predicate
from jaxbench.worker.guards.accuracy import Accuracy, compute_accuracy
from jaxbench.worker.guards.captures import list_array_accessors
from jaxbench.worker.guards.conditioning import (
    LeafTransform,
    compute_conditioned_accuracy,
    measure_deviations,
)
from jaxbench.worker.guards.host_arrays import HostArray, to_double_precision, to_host_array
from jaxbench.worker.guards.references import compute_cached_reference
from jaxbench.worker.guards.replicas import require_equal_replicas
from jaxbench.worker.guards.tolerance import Tolerance
from jaxbench.worker.guards.vacuity import describe_vacuous_reference, is_true_for_all
from jaxbench.worker.loop import Loop
from jaxbench.worker.trees import map_leaves

# A ThreadpoolController detects only loaded libraries, so it is created on first use, after BLAS
# has been loaded.
get_threadpool_controller = lru_cache(threadpoolctl.ThreadpoolController)

_LATER_ROW_TEMPLATE = (
    "for a later value of a Cycle, {} (expect and check can take the call's arguments)"
)
_FIRST_ROW_ONLY_MESSAGE = (
    "expect covers only the first values of a Cycle; let it take the call's arguments, as in "
    "expect=lambda x, y: ..."
)
_CONDITIONING_REMEDY = (
    "; if the problem amplifies rounding, let expect take the call's arguments, as in "
    "expect=lambda x, y: ..."
)


def compute_reference(case: Case, args: Sequence[Any], cache_directory: str | None = None) -> Any:
    """Return the result of `case.expect` for `args`, or None if the case has no `expect`.

    Call this before the kernel, which may mutate `args`. If `cache_directory` is set, the result is
    cached there and reused by cases with an identical `expect`.
    """
    if not case.expect:
        return None
    expect = _bind_call_arguments(case.expect, 0, args)
    run_expect = partial(_run_reference_code, expect)
    return (
        compute_cached_reference(expect, run_expect, cache_directory)
        if cache_directory
        else run_expect()
    )


class OutputChecker:
    """Checks a case's outputs, and records the check status and `max_error` in `metadata`.

    Its methods raise WrongOutput if an output is wrong.
    """

    def __init__(
        self,
        case: Case,
        loop: Loop,
        tolerance: Tolerance,
        metadata: CaseMetadata,
        original_args: Mapping[int, Any],
        cache_directory: str | None,
    ) -> None:
        """Build the rows to pass to `expect` and `check`.

        `original_args` maps the position of each argument that the call mutates to its value before
        the first call. The rows contain these original values. `cache_directory` is that of
        `compute_reference`.
        """
        self._case, self._loop, self._tolerance, self._metadata = case, loop, tolerance, metadata
        self._cache_directory, first_row = cache_directory, case.rows[0]
        self._rows = [
            [
                original_args.get(position, arg) if arg is first_row[position] else arg
                for position, arg in enumerate(row)
            ]
            for row in case.rows
        ]
        input_args = [
            arg
            for position, arg in enumerate(first_row)
            if position not in (*case.static, *original_args)
        ]
        self._input_arrays = arrays.list_arrays(input_args)

    def check_all_rows(self, output: Any, expected: Any) -> None:
        """Check the first call's `output` against `expected`, then call and check each later row.

        The case is marked "unchecked" with a note if `expect` is missing, vacuous or does not cover
        every row, unless `check` can detect wrong values.
        """
        case = self._case
        unchecked_reason = (
            "the check also accepts a corrupted output, so it does not verify the values"
        )
        if case.expect:
            compared_output = case.select_compared_output(output)
            references = self._require_match(0, compared_output, expected)
            unchecked_reason = describe_vacuous_reference(
                jax.tree.leaves(compared_output, arrays.is_sparse),
                references,
                self._tolerance,
                bool(self._input_arrays),
                self._input_arrays,
            )
        returns_boolean = self._require_accepted(0, output)
        for row_index in range(1, len(case.rows)):
            if case.expect and not self._has_reference(row_index):
                unchecked_reason = _FIRST_ROW_ONLY_MESSAGE
            self.check_row(row_index, _LATER_ROW_TEMPLATE)
        if unchecked_reason and case.check:
            check = _bind_call_arguments(case.check, 1, self._rows[0])
            sensitivity_args = returns_boolean, bool(self._input_arrays)
            if _run_reference_code(
                partial(predicate.is_sensitive_to_values, output, check, *sensitivity_args)
            ):
                unchecked_reason = ""
        self._metadata.check = "unchecked" if unchecked_reason else "passed"
        if unchecked_reason:
            self._metadata.add_note(f"unchecked: {unchecked_reason}")

    def check_row(self, row_index: int, message_template: str) -> None:
        """Call the kernel on the row at `row_index`, and raise WrongOutput if its output is wrong.

        The error's message is `message_template` with `{}` replaced by a description of the
        mismatch.
        """
        expected = (
            compute_reference(self._case, self._rows[row_index])
            if self._has_reference(row_index)
            else None
        )
        try:
            output = self._loop.compute_output(row_index)
            require_equal_replicas(output, self._tolerance)
            if self._has_reference(row_index):
                self._require_match(row_index, self._case.select_compared_output(output), expected)
            self._require_accepted(row_index, output)
        except WrongOutput as error:
            problem = str(error).partition("; if that error is acceptable")[0]
            raise WrongOutput(message_template.format(problem), error.max_error) from None

    def _has_reference(self, row_index: int) -> bool:
        """Return whether `expect` applies to the row at `row_index`.

        An `expect` that takes no arguments applies only to rows that equal the first row.
        """
        rows, expect = self._rows, self._case.expect
        if not expect or not row_index or _needs_call_arguments(expect, 0):
            return bool(expect)
        return arrays.hash_tree(rows[row_index]) == arrays.hash_tree(rows[0])

    def _require_accepted(self, row_index: int, output: Any) -> bool:
        """Raise WrongOutput if `check` rejects `output`. Return whether it returned a boolean."""
        if not self._case.check:
            return False
        check = _bind_call_arguments(self._case.check, 1, self._rows[row_index])
        return _run_reference_code(partial(predicate.require_accepted, output, check))

    def _require_match(self, row_index: int, output: Any, expected: Any) -> list[HostArray]:
        """Raise WrongOutput unless `output` matches `expected`, and return the leaves of that.

        Raise Misdeclared if a leaf of `expected` contains only NaNs.
        """
        references = _flatten_reference(output, expected)
        if any(
            values.size and arrays.is_float(values) and is_true_for_all(np.isnan, values)
            for values in (reference.values for reference in references)
        ):
            raise Misdeclared(
                "expect returns an array of nothing but NaN, which cannot verify the output; "
                "change the inputs so that the reference is finite"
            )
        accuracy = compute_accuracy(
            arrays.list_leaves_with_paths(output), references, self._tolerance
        )
        if accuracy.problem:
            accuracy, references = self._compare_with_conditioning(row_index, output, references)
        if accuracy.problem:
            raise WrongOutput(accuracy.message, accuracy.max_error)
        self._metadata.max_error = max(self._metadata.max_error or 0, accuracy.max_error or 0)
        return references

    def _compare_with_conditioning(
        self, row_index: int, output: Any, references: list[HostArray]
    ) -> tuple[Accuracy, list[HostArray]]:
        """Return the accuracy of `output` with conditioning, and `references` with deviations."""
        case, row, tolerance = self._case, self._rows[row_index], self._tolerance
        assert case.expect
        accessors = _list_argument_accessors(case.expect, row)

        def evaluate_reference(transform: LeafTransform) -> list[Any]:
            with ExitStack() as stack:
                for set_variable, array in accessors:
                    stack.callback(set_variable, array)
                    set_variable(transform(array))
                args = map_leaves(transform, row)
                return _flatten_reference(
                    output, compute_reference(case, args, self._cache_directory)
                )

        def evaluate_kernel(transform: LeafTransform) -> list[Any]:
            moved_output = self._loop.compute_result(row_index, transform).output
            return jax.tree.leaves(case.select_compared_output(moved_output), arrays.is_sparse)

        references = measure_deviations(references, evaluate_reference, tolerance)
        accuracy = compute_conditioned_accuracy(
            arrays.list_leaves_with_paths(output), references, tolerance, evaluate_kernel
        )
        could_be_rounding = accuracy.max_error and tolerance.narrowing <= tolerance.minimum > 0
        is_reference_fixed = not accessors and not _needs_call_arguments(case.expect, 0)
        if accuracy.problem and could_be_rounding and is_reference_fixed:
            accuracy = replace(accuracy, problem=accuracy.problem + _CONDITIONING_REMEDY)
        return accuracy, references


def _list_argument_accessors(
    expect: Callable[..., Any], row: Sequence[Any]
) -> list[tuple[Callable[[Any], None], Any]]:
    """Return the setter and the value of each variable through which `expect` captures an input.

    Such a variable holds the values of a floating-point array in `row`, in any precision.
    """

    def compute_key(array: Any) -> str:
        return arrays.hash_tree(to_double_precision(arrays.to_numpy(array)))

    captures = [(setter, getter()) for getter, setter in list_array_accessors(expect)]
    inputs = [leaf for leaf in jax.tree.leaves(row) if arrays.is_float(leaf)]
    input_keys = set(map(compute_key, inputs)) if captures else ()
    return [
        (setter, array)
        for setter, array in captures
        if arrays.is_float(array) and compute_key(array) in input_keys
    ]


def _flatten_reference(output: Any, expected: Any) -> list[HostArray]:
    """Return the leaves of `expected`, in the order of the leaves of `output`."""
    leaves = jax.tree.leaves([*_align_reference(output, expected)], arrays.is_sparse)
    return list(map(to_host_array, leaves))


def _align_reference(output: Any, expected: Any) -> Iterator[Any]:
    """Yield the subtrees of `expected` in the order of the matching subtrees of `output`.

    A list or tuple in `expected` becomes an array where `output` has an array. Raise WrongOutput if
    two corresponding dicts have different keys.
    """
    are_sequences = isinstance(output, list | tuple) and isinstance(expected, list | tuple)
    if arrays.is_array(output) and output.ndim and isinstance(expected, list | tuple):
        yield np.asarray(expected)
    elif isinstance(output, dict) and isinstance(expected, dict):
        if output.keys() != expected.keys():
            raise WrongOutput(f"keys {list(output)}, expected {list(expected)}")
        for key in output if isinstance(output, OrderedDict) else sorted(output):
            yield from _align_reference(output[key], expected[key])
    elif are_sequences and len(output) == len(expected):
        for output_item, expected_item in zip(output, expected, strict=True):
            yield from _align_reference(output_item, expected_item)
    else:
        yield expected


def _needs_call_arguments(fn: Callable[..., Any], leading_count: int) -> bool:
    """Return whether `fn` takes the call's arguments after its first `leading_count` arguments.

    That is true if `fn` requires more arguments, or if it has `*args` and no `**kwargs`.
    """
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):  # `fn` is a built-in method, such as `x.mean`
        return False
    try:
        signature.bind(*range(leading_count))
    except TypeError:
        return True
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    return inspect.Parameter.VAR_POSITIONAL in kinds and inspect.Parameter.VAR_KEYWORD not in kinds


def _bind_call_arguments(
    fn: Callable[..., Any], leading_count: int, args: Sequence[Any]
) -> Callable[..., Any]:
    """Return `fn` with `args` bound after its first `leading_count` arguments, if it takes them."""
    return (
        (lambda *leading_args: fn(*leading_args, *args))
        if _needs_call_arguments(fn, leading_count)
        else fn
    )


def _run_reference_code(fn: Callable[[], Any]) -> Any:
    """Call `fn` with each native thread pool limited to one thread, and return its result.

    Idle BLAS threads busy-wait, which would slow the timed calls. `fn` is called again in 64-bit
    mode if JAX truncates a 64-bit value. Its matmuls have full precision, which is not the default
    on a GPU or a TPU.
    """
    with get_threadpool_controller().limit(limits=1), jax.default_matmul_precision("highest"):
        return x64.retry_on_truncation(fn)
