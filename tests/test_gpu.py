"""Tests that require a GPU. Every JAX call runs in a worker, so pytest holds no GPU memory."""

import json
import shutil
import subprocess
import sys

import pytest
from conftest import run_jaxbench


@pytest.fixture(scope="module", autouse=True)
def _available_gpu():
    probe_command = [sys.executable, "-c", "import jax; jax.devices('cuda')"]
    if (
        not shutil.which("nvidia-smi")
        or subprocess.run(probe_command, capture_output=True).returncode
    ):
        pytest.skip("needs an NVIDIA GPU and the cuda12 or cuda13 extra")


def run_on_gpu(target, *flags):
    """Run `target` on the GPU, and return its rows by name."""
    result = run_jaxbench("run", target, "--device=gpu", "--benchmark_format=json", *flags)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert report["context"]["jaxbench"]["device"]["platform"] == "gpu"
    return {row["name"]: row for row in report["benchmarks"]}


def get_errors(rows):
    return {name: row["error_message"] for name, row in rows.items() if "error_message" in row}


@pytest.mark.parametrize(
    ("suite", "gpu_only_labels"),
    [
        ("linalg", ["impl:jacobi", "impl:polar", "impl:jax_highest", "svd_large"]),
        ("sparse", ["impl:cusparse_coo", "impl:cusparse_csr", "spmm_large"]),
        ("reduce", ["shape:8192x8192"]),
        ("create", ["n:8192"]),
    ],
)
def test_bundled_suite_passes_on_gpu(suite, gpu_only_labels):
    rows = run_on_gpu(suite, "--benchmark_dry_run")
    # The polar SVD returns wrong singular values for some large matrices.
    assert all(
        "impl:polar" in name and "singular values" in error
        for name, error in get_errors(rows).items()
    )
    timed_rows = {name: row for name, row in rows.items() if row["iterations"]}
    assert {row["jaxbench"]["check"] for row in timed_rows.values()} == {"passed"}
    for label in gpu_only_labels:
        assert any(label in name for name in timed_rows), label


def test_64_bit_inputs_stay_64_bit(bench):
    bench_path = bench("""
        @jb.register
        def int64_input():
            x = np.arange(1000) + 2**40
            return jb.Case(jnp.sum, x, expect=x.sum)

        @jb.register
        def int32_output():
            return jb.Case(lambda: jnp.arange(3), check=lambda out: out.dtype == np.int32)
    """)
    rows = run_on_gpu(bench_path)
    assert not get_errors(rows)
    assert [rows[name]["jaxbench"]["x64"] for name in ("int64_input", "int32_output")] == [
        True,
        False,
    ]


def test_donated_buffers_remain_valid_for_all_iterations(bench):
    bench_path = bench("""
        @jb.register
        @jb.args_product(mode=["donate", "carry"])
        def negate(mode):
            x = np.arange(1 << 20, dtype=np.float32)
            return jb.Case(jnp.negative, x, expect=lambda: -x, **{mode: 0})
    """)
    rows = run_on_gpu(bench_path, "--benchmark_min_time=50x")
    assert not get_errors(rows)
    assert [row["iterations"] for row in rows.values()] == [50, 50]


def test_tolerance_depends_on_matmul_precision(bench):
    bench_path = bench("""
        @jb.register
        @jb.args_product(precision=["default", "highest"], error=[0.0, 0.001, 0.02])
        def matmul(precision, error):
            a, b = np.random.default_rng(0).standard_normal((2, 512, 512), np.float32)
            fn = lambda a, b: jnp.matmul(a, b, precision=precision) * (1 + error)
            return jb.Case(fn, a, b, expect=lambda: a.astype(np.float64) @ b)
    """)
    rows = run_on_gpu(bench_path, "--benchmark_dry_run")
    actual_precision = rows["matmul/precision:default/error:0.0"]["jaxbench"]["matmul_precision"]
    query_command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    # A T4 does not support TF32.
    has_tf32 = float(subprocess.check_output(query_command).split()[0]) >= 8
    assert actual_precision == ("tf32" if has_tf32 else "full")
    passing_names = {
        name.removeprefix("matmul/precision:") for name in rows.keys() - get_errors(rows)
    }
    exact_names = {"highest/error:0.0", "default/error:0.0"}
    assert passing_names == (exact_names | {"default/error:0.001"} if has_tf32 else exact_names)
