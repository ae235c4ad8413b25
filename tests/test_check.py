"""Tests of output checking, and of the monitoring of JAX calls."""

import itertools

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import sparse

from jaxbench.worker.guards.accuracy import compute_accuracy
from jaxbench.worker.guards.conditioning import (
    DIRECTION_SEEDS,
    compute_conditioned_accuracy,
    measure_deviations,
    move_leaf,
)
from jaxbench.worker.guards.host_arrays import to_host_array
from jaxbench.worker.guards.monitoring import Program, monitor_activity, monitor_compilations
from jaxbench.worker.guards.programs import (
    classify_precision,
    find_matmul_precision,
    find_narrowing,
    is_pure,
)
from jaxbench.worker.guards.tolerance import Tolerance, derive_tolerance


def find_mismatch(actual, expected):
    """Return a description of how `actual` differs from `expected`, or None if they match."""
    return (
        compute_accuracy([("", actual)], [expected], Tolerance(coarsest_output=1)).problem or None
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, jnp.bfloat16, np.complex64])
@pytest.mark.parametrize("seed", range(5))
def test_rounding_error_passes_and_single_wrong_element_fails(dtype, seed):
    rng = np.random.default_rng(seed)
    expected = rng.standard_normal(rng.integers(1, 200_000)) * 10.0 ** rng.integers(-2, 3)
    actual = expected.astype(dtype)
    assert find_mismatch(actual, expected) is None
    index = rng.integers(len(actual))
    actual[index] += np.abs(expected).max() / 2
    assert f"at [{index}]" in find_mismatch(actual, expected)


def test_nonfinite_and_huge_references_do_not_hide_mismatches():
    expected = np.array([np.inf, np.nan, 1e300, 2e300])
    assert find_mismatch(expected.copy(), expected) is None
    assert "at [2]" in find_mismatch(expected * [1, 1, 2, 1], expected)
    assert "at [0]" in find_mismatch(expected * [-1, 1, 1, 1], expected)


@pytest.mark.parametrize(
    ("precision", "dtype", "platform", "expected_precision", "expected_tolerance"),
    [
        (None, np.float32, "cpu", "full", 5e-5),
        (None, np.float32, "gpu", "tf32", 4e-3),
        ("highest", np.float32, "gpu", "full", 5e-5),
        ("BF16_BF16_F32", np.float32, "cpu", "bf16", 5e-5),
        (None, np.int32, "gpu", "full", 0),
    ],
)
def test_tolerance_depends_on_matmul_precision(
    precision, dtype, platform, expected_precision, expected_tolerance
):
    x = jnp.ones((4, 4), dtype)
    with monitor_activity() as activity:
        jax.jit(lambda x: jnp.matmul(x, x, precision=precision))(x)
    detected_precision = find_matmul_precision(activity.programs, platform)
    precisions = detected_precision, classify_precision(None, np.float32, platform)
    assert (detected_precision, derive_tolerance([x], 16, [], precisions).minimum) == (
        expected_precision,
        expected_tolerance,
    )


def test_private_jax_hooks_report_compilations_and_transfers():
    jitted_fn, x = jax.jit(lambda x: x * 3), np.ones(20, np.float32)
    with monitor_compilations() as first_log:
        jitted_fn(x), jitted_fn(x)
    with monitor_compilations() as second_log, monitor_activity() as activity:
        jitted_fn(x)
    assert (first_log.count, second_log.count) == (1, 0)
    assert {stage for _, _, stage in first_log.intervals} == {"trace", "lower", "compile"}
    assert activity.uploads == ["float32[20]"]
    assert "multiply" in activity.programs[0].executable.as_text()


@pytest.mark.parametrize("seed", range(4))
def test_sparse_to_dense_conversion_matches_jax(seed):
    rng = np.random.default_rng(seed)
    x = np.where(rng.random((5, 4)) < 0.4, rng.random((5, 4), np.float32), 0)
    duplicate_indices = rng.integers(-2, 6, (12, 2), np.int32)
    for array in (
        sparse.BCSR.fromdense(x, nse=20),
        sparse.BCOO((rng.random(12, np.float32), duplicate_indices), shape=x.shape),
        sparse.BCOO.fromdense(x > 0, n_dense=seed % 3, nse=20),
        sparse.BCOO.fromdense(x, n_batch=1),
        sparse.BCSR.fromdense(np.stack([x, x[::-1]]), n_batch=1),
        sparse.BCSR.fromdense(np.stack([x, -x], -1), n_dense=1),
        *(cls.fromdense(x) for cls in (sparse.COO, sparse.CSR, sparse.CSC)),
        scipy.sparse.csc_array(x),
    ):
        entries = to_host_array(array)
        assert entries.indices is not None
        np.testing.assert_allclose(entries.align_to(None).values, array.todense(), rtol=1e-6)
        for pair in ((array, array.todense()), (array.todense(), array), (array, array)):
            assert find_mismatch(*pair) is None
    changed_x, (row, column) = x.copy(), rng.integers(4, size=2)
    changed_x[row, column] = 0 if x[row, column] else 1
    for formats in itertools.product([np.asarray, scipy.sparse.csr_array], repeat=2):
        assert f"at [{row}, {column}]" in find_mismatch(formats[0](changed_x), formats[1](x))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, jnp.bfloat16, np.complex64])
@pytest.mark.parametrize("seed", DIRECTION_SEEDS)
def test_moved_inputs_stay_within_step_and_keep_their_structure(dtype, seed):
    x = np.random.default_rng(seed).standard_normal((50, 50)).astype(dtype)
    x = np.triu(x, 1) + np.triu(x, 1).T
    moved = move_leaf(0.1, seed, x)
    assert moved.dtype == x.dtype and (moved == moved.T).all() and not moved.diagonal().any()
    changes = (moved[x != 0] / x[x != 0]).real.astype(float) - 1
    assert 0.09 < abs(changes).max() < 0.11 and abs(changes.mean()) < 0.02
    mask = (x.real > 0).astype(dtype)
    assert move_leaf(0.1, seed, mask) is mask


def test_attention_gradient_in_emulated_tf32_passes_and_in_bfloat16_fails():
    qkv = jnp.asarray(2 * np.random.default_rng(0).standard_normal((3, 128, 32), np.float32))

    def make_gradient_fn(mantissa_bits):
        def multiply(*operands):
            return jnp.matmul(*(jax.lax.reduce_precision(x, 8, mantissa_bits) for x in operands))

        def compute_loss(qkv):
            return jnp.sum(multiply(jax.nn.softmax(multiply(qkv[0], qkv[1].T) / 6), qkv[2]) ** 2)

        return jax.jit(jax.grad(compute_loss))

    exact_fn, problems = make_gradient_fn(23), []
    for fn in map(make_gradient_fn, (10, 7)):
        narrowing = find_narrowing([Program("f", fn.trace(qkv).jaxpr, None)])
        tolerance, actual = Tolerance(4e-3, narrowing=narrowing), [("", fn(qkv))]
        expected = measure_deviations(
            [exact_fn(qkv)], lambda move: [exact_fn(move(qkv))], tolerance
        )
        assert compute_accuracy(actual, [exact_fn(qkv)], tolerance).problem
        problems.append(compute_conditioned_accuracy(actual, expected, tolerance, None).problem)
    assert not problems[0] and problems[1]


def make_primitive_fn(name):
    """Return a function that binds a new primitive `name`, and returns its first operand's type."""
    primitive = jax.extend.core.Primitive(name)
    primitive.def_abstract_eval(lambda *avals: avals[0])
    return primitive.bind


def trace_program(fn, *dtypes):
    return Program("f", jax.make_jaxpr(fn)(*(np.ones((4, 4), dtype) for dtype in dtypes)), None)


@pytest.mark.parametrize(
    ("fn", "dtypes", "expected_precision"),
    [
        (jnp.matmul, ["int8", "float32"], "tf32"),
        (jnp.matmul, [jnp.bfloat16, "float32"], "tf32"),
        (make_primitive_fn("rnn_fwd"), ["float32"] * 3, "tf32"),
        *((make_primitive_fn(name), ["float32"] * 3, "tf32") for name in ("wgmma", "tcgen05_mma")),
        (make_primitive_fn("wgmma_ref"), ["float32", "float16", "float16"], "full"),
    ],
)
def test_matmul_precision_on_gpu_follows_promoted_operands(fn, dtypes, expected_precision):
    assert find_matmul_precision([trace_program(fn, *dtypes)], "gpu") == expected_precision


def test_only_primitives_of_jax_core_are_pure():
    def use_many_primitives(x):
        x = jax.checkpoint(jax.nn.relu)(x) + jax.random.normal(jax.random.key(0), x.shape)
        return jnp.linalg.svd(x), jnp.fft.fft(jnp.sort(x)), sparse.BCOO.fromdense(x, nse=3) @ x

    assert is_pure(trace_program(use_many_primitives, "float32"))
    for name in ("mpmd_map", "core_map", "mosaic_gpu_p", "dot_product_attention_fwd"):
        assert not is_pure(trace_program(jax.jit(make_primitive_fn(name)), "float32"))
