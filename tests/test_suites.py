"""Tests of the bundled suites: their case names, checks and declared work."""

import importlib.util
import itertools
import json
import os
import sys
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import run_jaxbench

import jaxbench as jb
from jaxbench.define.grid import FAMILIES
from jaxbench.worker.call import make_call

ROOT = Path(__file__).parent.parent
SVD_SIZES = [1, 2, 5, 10, 100, 500, 800, 1000]
# Flags that select small cases of every family and variant.
SMALL_CASE_FLAGS = {
    "linalg": ["--axis=m=5", "--axis=n=8", "--axis=batch=4"],
    "sparse": ["--axis=nnz=128", "--axis=m=8", "--axis=k=12", "--axis=n=3"],
    "reduce": [
        *("--axis=shape=24x16", "--axis=m=24", "--axis=n=16"),
        "--benchmark_filter=-axis:0.*dtype:float",
    ],
    "create": ["--axis=n=6,512", r"--benchmark_filter=^(?!random).*n:6\b|^random/n:512"],
}
# A bench file that runs the suite at `sys.argv[1]` with an extra axis, `corruption`. Each value of
# that axis makes the output wrong in a different way before the output is checked.
CORRUPTING_SOURCE = """
    import runpy
    from jaxbench.define.grid import FAMILIES, Family, Grid
    from jaxbench.worker import prepare
    from jaxbench.worker.guards.arrays import hash_tree, perturb_leaf, is_float
    from jaxbench.worker.loop import copy_arguments

    rng = np.random.default_rng(0)

    def perturb_entry(x):
        x.flat[rng.integers(x.size)] += np.abs(x).max() / 4 + 1 if is_float(x) else 1

    def zero_tail(x):
        x.flat[np.flatnonzero(x)[-(np.count_nonzero(x) // 8 + 1) :]] = 0

    def lower_precision(x):
        x[...] = x.astype(jnp.bfloat16).astype(x.dtype)

    def zero_all(x):
        x[...] = 0

    def compute_stale_output(call, output):
        leaves, tree = jax.tree.flatten(call.rows[0])
        has_floats = any(map(is_float, leaves))
        other_inputs = [
            (2 + index) * x if is_float(x) else x if has_floats else perturb_leaf(x)
            for index, x in enumerate(leaves)
        ]
        stale_output = call.fn(*copy_arguments(tree.unflatten(other_inputs), call.donate))
        if hash_tree(stale_output) == hash_tree(output):
            raise jb.Skip("other inputs change nothing")
        return stale_output

    def corrupt_output(output, corruption):
        (leaf, *other_leaves), tree = jax.tree.flatten(output)
        original = np.array(leaf.data if hasattr(leaf, "tocsr") else leaf)
        corruption(corrupted := original.copy())
        if np.array_equal(original, corrupted):
            raise jb.Skip("the corruption changes nothing")
        if hasattr(leaf, "tocsr"):
            (leaf := leaf.copy()).data = corrupted
        else:
            leaf = jnp.asarray(corrupted) if isinstance(leaf, jax.Array) else corrupted
        return tree.unflatten([leaf, *other_leaves])

    def add_corruption_axis(family):
        def make_case(corruption, **values):
            def run_corrupted_call(case, wait):
                if (key := repr((family.name, values))) not in first_calls:
                    first_calls[key] = original_first_call(case, wait)
                first = first_calls[key]
                call, correct_output = first.call, first.raw_output
                output = (
                    compute_stale_output(call, correct_output)
                    if corruption is compute_stale_output
                    else corrupt_output(correct_output, corruption)
                )
                return first._replace(result=first.result._replace(return_value=output))

            prepare.run_first_call = run_corrupted_call
            return family.factory(**values)

        corruptions = {
            fn.__name__: fn
            for fn in (perturb_entry, zero_tail, lower_precision, zero_all, compute_stale_output)
        }
        jb.args_product(corruption=corruptions)(make_case)
        make_case._jaxbench_grid = Grid((*family.grid.factors, *make_case._jaxbench_grid.factors))
        return Family(family.name, make_case)

    original_first_call = prepare.run_first_call
    first_calls = {}  # caches each case's first call, so that it compiles once for all corruptions
    runpy.run_path(sys.argv[1])
    FAMILIES[:] = map(add_corruption_axis, FAMILIES[:])
"""


@cache
def list_case_names(suite):
    """Return the names of all cases in `suite`."""
    # The platform "none" does not exist, so the command fails if it starts a back end.
    result = run_jaxbench(
        "run", suite, "--benchmark_list_tests", env=os.environ | {"JAX_PLATFORMS": "none"}
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def get_family_name(name):
    return name.partition("/")[0]


def run_cases_once(target, *flags):
    """Run `target` on the CPU with `--benchmark_dry_run`, and return its rows by name."""
    result = run_jaxbench(
        "run", target, "--device=cpu", "--benchmark_dry_run", "--benchmark_format=json", *flags
    )
    assert result.stdout, result.stderr
    return {row["name"]: row for row in json.loads(result.stdout)["benchmarks"]}


@cache
def run_small_cases(suite):
    return run_cases_once(suite, *SMALL_CASE_FLAGS[suite])


@cache
def load_suite(suite):
    """Import `bench_<suite>.py`, unregister its families, and return the module."""
    spec = importlib.util.spec_from_file_location(suite, ROOT / f"bench_{suite}.py")
    module, family_count = importlib.util.module_from_spec(spec), len(FAMILIES)
    spec.loader.exec_module(module)
    del FAMILIES[family_count:]
    return module


def test_linalg_suite_lists_expected_cases():
    grid = [f"m:{m}/n:{n}" for n in SVD_SIZES for m in SVD_SIZES]
    assert [name for name in list_case_names("linalg") if "svd/" in name] == [
        f"svd/{point}" for point in grid
    ]
    assert {f"svd_host/{point}" for point in grid} <= set(list_case_names("linalg"))
    for impl in ("qr", "divide_and_conquer", "jacobi", "polar"):
        assert {f"svd_algorithm/{point}/impl:{impl}" for point in grid} <= set(
            list_case_names("linalg")
        )
    other_families = {"svd_batched", "svd_values", "qr", "cholesky", "eigh", "solve", "matmul"}
    assert other_families <= {
        get_family_name(name) for name in list_case_names("linalg") if name.endswith("impl:scipy")
    }


def test_sparse_suite_lists_expected_spmm_cases():
    shape_table = [
        ([128], [(8, 512, 1), (16, 512, 1), (128, 512, 1)], [0]),
        ([128, 1024, 16384], [(4096, 4096, 1)], [0]),
        ([128, 1024, 16384], [(8, 1024, 16), (16, 1024, 16), (128, 1024, 16)], [0]),
        ([128, 1024, 16384], [(4096, 4096, 128), (4096, 4096, 1024)], [0]),
        ([16384], [(4096, 4096, 4096)], [0, 1]),
    ]
    shapes = [
        f"spmm/nnz:{nnz}/m:{m}/k:{k}/n:{n}/adjoint_a:{adjoint_a}/adjoint_b:{adjoint_b}"
        for nnz_values, sizes, adjoint_values in shape_table
        for nnz, (m, k, n), adjoint_a, adjoint_b in itertools.product(
            nnz_values, sizes, adjoint_values, adjoint_values
        )
    ]
    variants = ["bcoo", "bcsr", "segment_sum", "scipy", "cusparse_coo", "cusparse_csr", "dense"]
    assert len(shapes) == 25
    assert sorted(
        name for name in list_case_names("sparse") if get_family_name(name) == "spmm"
    ) == sorted(f"{shape}/impl:{impl}" for shape in shapes for impl in variants)


def test_reduce_suite_lists_expected_cases():
    nd4j_cases = [
        *(f"{op}/m:1024/n:1024" for op in ("add_column", "add_row", "sum_columns", "sum_to_float")),
        *(f"{op}/n:20480" for op in ("exp_into", "add_vectors", "add_scalar")),
        "multiply_scalar/m:512/n:512",
    ]
    series_variants = ("polars", "converted", "convert_eager", "convert_jit")
    assert {name for name in list_case_names("reduce") if get_family_name(name) != "reduce"} == {
        *(f"mean/dtype:int{bits}" for bits in (16, 32, 64)),
        *(f"series_mean/impl:{impl}" for impl in series_variants),
        *(f"series_convert/step:{step}" for step in ("to_numpy", "transfer", "to_device")),
        *(f"{case}/impl:{impl}" for case in nd4j_cases for impl in ("jax", "numpy")),
    }
    for op, axis in itertools.product(["sum", "max", "argmax"], [0, 1]):
        assert f"reduce/op:{op}/axis:{axis}/shape:64x64/dtype:int32/impl:numpy" in list_case_names(
            "reduce"
        )


def test_create_suite_lists_expected_cases():
    layouts = ["dense", "sparse", "mixed"]
    strided_layouts = [f"{layout}/stride:1" for layout in layouts] + [
        "sparse/stride:2",
        "mixed/stride:2",
    ]
    assert set(list_case_names("create")) >= {
        *(
            f"create/n:32/layout:{layout}/impl:{impl}"
            for layout in layouts
            for impl in ("stack", "via_numpy")
        ),
        *(
            f"{op}/n:32/layout:{layout}"
            for op in ("map_floor", "concatenate")
            for layout in strided_layouts
        ),
        *(f"copy/n:512/source:{order}_major/impl:jax" for order in ("row", "column")),
        *(f"construct/n:32/op:{op}/impl:jax" for op in ("zeros", "ones", "arange", "linspace")),
        "construct/n:32/op:eye/impl:jax",
    }
    other_families = {"random", "from_list", "host_to_device", "device_to_host", "to_sparse"}
    assert other_families <= set(map(get_family_name, list_case_names("create")))


@pytest.mark.parametrize("suite", SMALL_CASE_FLAGS)
def test_every_family_passes_check_and_reports_throughput(suite):
    rows = run_small_cases(suite)
    assert not {name: row["error_message"] for name, row in rows.items() if "error_message" in row}
    timed_rows = {name: row for name, row in rows.items() if "skipped" not in row}
    assert set(map(get_family_name, timed_rows)) == set(
        map(get_family_name, list_case_names(suite))
    )
    for name, row in timed_rows.items():
        assert row["jaxbench"]["check"] == "passed", name
        assert row["items_per_second"] > 0, name
        assert "bytes_per_second" in row or name == "series_convert/step:to_numpy"


@pytest.mark.parametrize("suite", SMALL_CASE_FLAGS)
def test_every_family_detects_every_corruption(suite, bench):
    rows = run_cases_once(
        bench(CORRUPTING_SOURCE), *SMALL_CASE_FLAGS[suite], "--", ROOT / f"bench_{suite}.py"
    )
    corrupted_rows = {name: row for name, row in rows.items() if "skipped" not in row}
    assert not [name for name, row in corrupted_rows.items() if row["jaxbench"]["check"] != "wrong"]
    assert set(map(get_family_name, corrupted_rows)) == set(
        map(get_family_name, list_case_names(suite))
    )
    assert len({row["jaxbench"]["axes"]["corruption"] for row in corrupted_rows.values()}) == 5


def test_cases_unsupported_on_cpu_are_skipped_with_reason():
    rows = run_small_cases("linalg") | run_small_cases("sparse")
    assert {row["skip_message"] for row in rows.values() if "skipped" in row} == {
        "JAX has no jacobi SVD on the cpu",
        "JAX has no polar SVD on the cpu",
        "the same as impl:jax on a CPU, which has no TF32",
        "cuSPARSE needs a GPU",
    }
    with pytest.raises(jb.Skip, match="this size needs a GPU"):
        load_suite("linalg").qr(4096, "scipy")


def test_only_int64_mean_enables_x64():
    rows = run_small_cases("reduce")
    x64_modes = [rows[f"mean/dtype:int{bits}"]["jaxbench"]["x64"] for bits in (16, 32, 64)]
    assert x64_modes == [False, False, True]
    assert not rows["add_column/m:24/n:16/impl:jax"]["jaxbench"]["x64"]


def test_series_is_heavy_tailed_and_polars_is_optional(monkeypatch):
    series, _ = load_suite("reduce").generate_heavy_tailed_series()
    assert (len(series), str(series.dtype)) == (1_000_000, "Int64")
    assert series.max() > 140_000 > 100 * series.median()
    monkeypatch.setitem(sys.modules, "polars", None)
    with pytest.raises(jb.Skip, match="needs Polars"):
        load_suite("reduce").series_mean("polars")


def test_spmm_reports_stored_entry_count_per_format():
    make_spmm_case = partial(load_suite("sparse").spmm, 16384, 8, 1024, 16, False, False)
    bcoo_case = make_spmm_case("bcoo")
    distinct_count = len(np.unique(bcoo_case.args[0].indices, axis=0))
    assert distinct_count < 8 * 1024
    assert bcoo_case.args[0].indices.dtype == np.int32
    assert (bcoo_case.items, bcoo_case.bytes) == (16384 * 16, 4 * 16384 * 16)
    stored_counts = [
        make_spmm_case(impl).counters["stored"] for impl in ("bcoo", "bcsr", "scipy", "dense")
    ]
    assert stored_counts == [16384, distinct_count, distinct_count, 8 * 1024]


def test_cusparse_fallback_raises_and_restores_flag():
    with pytest.raises(RuntimeError, match="fell back"):
        load_suite("sparse").compile_with_cusparse(jnp.negative, np.ones(3, np.float32))
    assert not jax.config.values["jax_bcoo_cusparse_lowering"]


def perturb_entry(array, index, delta):
    """Return a copy of `array` with `delta` added at `index`."""
    array = np.array(array)
    array[index] += delta
    return array


@pytest.mark.parametrize(
    ("corrupt_factors", "message"),
    [
        # The last column of a tall matrix's U does not contribute to U S Vt.
        (lambda u, s, vt: (perturb_entry(u, (3, -1), 1e-3), s, vt), "orthogonality of U"),
        (lambda u, s, vt: (u, s, perturb_entry(vt, (2, 3), 1e-3)), "orthogonality of Vt"),
        (lambda u, s, vt: (u, perturb_entry(s, -1, 1e-2), vt), "singular values"),
        (lambda u, s, vt: (u, perturb_entry(s, 4, np.nan), vt), "singular values"),
        (lambda u, s, vt: (u, s, vt.T), "U S Vt = A"),
        (lambda u, s, vt: (u[:, :10], s, vt), "wrong shape"),
    ],
)
def test_svd_check_rejects_wrong_entry_or_factor(corrupt_factors, message):
    case = load_suite("linalg").svd(100, 10)
    factors = np.linalg.svd(*case.args)
    case.check(factors)
    with pytest.raises(AssertionError, match=message):
        case.check(corrupt_factors(*factors))


def test_qr_and_eigh_checks_reject_orthogonal_but_wrong_factors():
    qr_case = load_suite("linalg").qr(10, "scipy")
    eigh_case = load_suite("linalg").eigh(10, "scipy")
    (q, r), (w, v) = qr_case.fn(*qr_case.args), eigh_case.fn(*eigh_case.args)
    with pytest.raises(AssertionError, match="Q R = A"):
        qr_case.check((-q, r))
    with pytest.raises(AssertionError, match="triangular"):
        qr_case.check((np.eye(10), qr_case.args[0]))
    with pytest.raises(AssertionError, match="V W Vt = A"):
        eigh_case.check((w, v[:, ::-1]))


def test_random_check_rejects_correlated_sample():
    case = load_suite("create").random(32, "uniform", "numpy")
    with pytest.raises(AssertionError, match="correlate"):
        case.check(np.sort(case.fn()))


def test_transfers_copy_on_every_call():
    upload_case = load_suite("create").host_to_device(512)
    download_case = load_suite("create").device_to_host(512)
    backing_buffer = np.zeros(2**20 + 64, np.uint8)
    upload_case.args = (
        np.ndarray((512, 512), np.float32, backing_buffer, offset=-backing_buffer.ctypes.data % 64),
    )
    [source] = make_call(upload_case, moves_to_device=True).rows[0]
    assert upload_case.fn(source).unsafe_buffer_pointer() != source.ctypes.data
    assert download_case.donate == (0,)
    assert (
        download_case.fn(*download_case.args).ctypes.data
        != download_case.args[0].unsafe_buffer_pointer()
    )


@pytest.mark.parametrize(
    "make_case",
    [
        lambda: load_suite("reduce").exp_into(20480, "jax"),
        lambda: load_suite("create").copy(512, "row_major", "jax"),
        lambda: load_suite("create").copy(512, "column_major", "jax"),
    ],
)
def test_jitted_result_reuses_output_buffer(make_case):
    case = make_case()
    output_buffer, source = map(jnp.array, case.args)
    address = output_buffer.unsafe_buffer_pointer()
    assert (
        make_call(case, moves_to_device=True).fn(output_buffer, source).unsafe_buffer_pointer()
        == address
    )
