"""Tests of device time, memory, the roofline, cold caches, gradients and sharding, on the CPU."""

import gzip
import json
import os

import pytest
from conftest import run_jaxbench, write_bench

BENCH_SOURCE = """
from jax.sharding import Mesh, NamedSharding, PartitionSpec

A = np.random.default_rng(0).random((1024, 1024), np.float32)
SMALL_VECTOR = np.ones(4, np.float32)


def allocate_temporary(x):
    return jnp.sin(x) + np.ones(2**26, np.float32)[0]


def make_sharded_case():
    sharding = NamedSharding(Mesh(jax.devices(), "i"), PartitionSpec("i"))
    steps = jax.device_put(np.int32([1, 1, 1, 20_000]), sharding)

    def iterate_cosine(steps):
        return jax.lax.fori_loop(0, steps[0], lambda _, x: jnp.cos(x), jnp.zeros(16) + steps)

    fn = jax.shard_map(
        iterate_cosine, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec
    )
    return jb.Case(fn, steps, check=lambda out: len(out.addressable_shards) == 4)


def make_sharded_carry_case():
    sharding = NamedSharding(Mesh(jax.devices(), "i"), PartitionSpec("i"))
    x = jax.device_put(A, sharding)
    return jb.Case(jnp.negative, x, carry=0, check=lambda y: y.sharding == sharding)


def make_mixed_sharding_case():
    sharding = NamedSharding(Mesh(jax.devices(), "i"), PartitionSpec("i"))
    jax.config.update("jax_transfer_guard_device_to_device", "disallow")
    return jb.Case(lambda x, w, _: x @ w, jax.device_put(A[:8], sharding), A, SMALL_VECTOR)


def iterate_cholesky(x):
    return jax.lax.fori_loop(0, 200, lambda _, y: jnp.linalg.cholesky(y @ y.T + 1), x)


cases = dict(
    mixed_sharding=make_mixed_sharding_case,
    short_operations=lambda: jb.Case(iterate_cholesky, np.eye(3, dtype=np.float32)),
    weights=lambda: jb.Case(lambda p: p["w"] @ p["w"] + p["eps"], {"w": A, "eps": 1e-5}, grad=True),
    matmul=lambda: jb.Case(jnp.matmul, A, A, flops=2 * 1024**3, bytes=3 * A.nbytes, grad=True),
    trivial=lambda: jb.Case(lambda x: x + 1, SMALL_VECTOR, flops=4, bytes=32),
    stream=lambda: jb.Case(lambda x: x + 1, np.ones(2**24, "f"), carry=0, flops=2**24, bytes=2**27),
    temporary=lambda: jb.Case(allocate_temporary, SMALL_VECTOR, jit=False),
    after_temporary=lambda: jb.Case(jnp.sin, A),
    donated=lambda: jb.Case(lambda x: x.at[0, 0].set(1), A, donate=0),
    upload=lambda: jb.Case(jnp.max, A, host=0),
    sharded=make_sharded_case,
    sharded_carry=make_sharded_carry_case,
    no_events=lambda: jb.Case(time.sleep, 0.001, jit=False),
    no_gradient=lambda: jb.Case(jnp.argmax, A, grad=True),
)
for name, factory in cases.items():
    jb.register(factory, name=name)


@jb.register
@jb.args_product(impl=["numpy"])
def variant(impl):
    return jb.Case(np.sum, A, jit=False)
"""


@pytest.fixture(scope="module")
def bench_file(tmp_path_factory):
    return write_bench(tmp_path_factory.mktemp("probes") / "bench.py", BENCH_SOURCE)


@pytest.fixture(scope="module")
def env(bench_file):
    device_variables = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    return os.environ | device_variables | {"XDG_CACHE_HOME": str(bench_file.parent)}


@pytest.fixture(scope="module")
def rows(bench_file, env):
    """Run all cases with the probes, save run.json, and return its rows by name."""
    output_path = bench_file.with_name("run.json")
    flags = ["--device-time", "--memory", "--roofline", "--benchmark_min_time=0.02"]
    result = run_jaxbench("run", bench_file, *flags, f"--benchmark_out={output_path}", env=env)
    assert "measuring a ceiling" in result.stderr
    return {row["name"]: row for row in json.loads(output_path.read_text())["benchmarks"]}


def get_note_tags(row):
    return [note.partition(":")[0] for note in row["jaxbench"]["notes"]]


def test_device_time_excludes_dispatch(rows):
    assert rows["matmul"]["device_ns"] > 1e6
    assert 0 < rows["trivial"]["device_ns"] < rows["trivial"]["real_time"] / 2


def test_device_time_of_short_operations_does_not_exceed_wall_time(rows):
    assert rows["short_operations"]["device_ns"] <= rows["short_operations"]["real_time"] * (
        1 + 1e-9
    )


def test_unsharded_argument_is_replicated_before_timing(rows):
    assert "error_message" not in rows["mixed_sharding"]


def test_device_time_excludes_untimed_copies(rows):
    # Copying 4 MB takes at least 20 µs on any machine.
    assert rows["donated"]["device_ns"] < 20_000


def test_no_device_events_gives_error_or_host_note(rows):
    assert "no device events" in rows["no_events"]["error_message"]
    assert "device_ns" not in rows["variant/impl:numpy"]
    assert get_note_tags(rows["variant/impl:numpy"]) == ["host"]


def test_peak_bytes_is_measured_per_case(rows):
    assert rows["temporary"]["peak_bytes"] == pytest.approx(2**28, rel=0.05)
    assert 2**22 <= rows["after_temporary"]["peak_bytes"] < 2**24
    assert max(rows[name]["peak_bytes"] for name in ("stream", "donated")) < 2**21


def test_roofline_reports_bound_and_compute_utilization(rows, bench_file):
    bounds = [get_note_tags(rows[name])[-1] for name in ("matmul", "trivial", "stream")]
    assert bounds == ["compute-bound", "dispatch-bound", "memory-bound"]
    [ceilings_path] = bench_file.parent.rglob("ceilings/*.json")
    peak_flops = json.loads(ceilings_path.read_text())["matmul of float32"]
    row = rows["matmul"]
    assert row["compute_share"] == pytest.approx(2 * 1024**3 / row["device_ns"] * 1e9 / peak_flops)


def test_grad_times_backward_pass_and_requires_float_output(rows):
    assert min(rows[name]["backward_ns"] for name in ("matmul", "weights")) > 1e6
    assert "floating-point output" in rows["no_gradient"]["error_message"]


def test_sharding_is_preserved_and_timing_waits_for_slowest_shard(rows):
    # The `check=` of each case fails if its output is not sharded.
    assert "error_message" not in rows["sharded_carry"] | rows["sharded"]
    assert min(rows["sharded"]["jaxbench"]["samples_ns"]) > 100_000


@pytest.mark.parametrize("command", ["compare", "rank"])
def test_probe_counters_appear_in_reports(rows, bench_file, command):
    results_path = bench_file.with_name("run.json")
    args = [command, results_path, results_path if command == "compare" else "--all"]
    text = run_jaxbench(*args).stdout
    assert [key for key in ("device_ns", "peak_bytes", "compute_share") if key not in text] == []
    assert "matmul: " in run_jaxbench(*args, "--format=html").stdout.partition('id="roofline"')[2]


def test_explain_reports_time_breakdown_hlo_and_trace(rows, bench_file, env, tmp_path):
    flags = ["--benchmark_filter=matmul|upload|no_", "--hlo", tmp_path, "--trace", tmp_path]
    result = run_jaxbench("explain", bench_file, *flags, "--format=json", env=env)
    matmul_case, upload_case, host_case, failed_case = json.loads(result.stdout)["cases"]
    assert result.returncode == 1
    assert "measuring a ceiling" not in result.stderr
    for case in (matmul_case, upload_case, host_case):
        assert sum(case["parts_ns"].values()) == pytest.approx(case["wall_ns"])
    assert upload_case["parts_ns"]["transfer"] > 0 == matmul_case["parts_ns"]["transfer"]
    assert (host_case["device_ns"], host_case["parts_ns"]["host"]) == (None, host_case["wall_ns"])
    assert all(
        matmul_case["once_ns"][stage] > 0 for stage in ("trace", "lower", "compile", "upload")
    )
    assert matmul_case["operations"][0][1] > 0.9 * matmul_case["device_ns"]
    assert matmul_case["bytes"]["arguments"] == 2 * matmul_case["bytes"]["outputs"] == 2**23
    assert "floating-point" in failed_case["error"]
    assert "dot(" in (tmp_path / "matmul.hlo").read_text()
    [trace_path] = (tmp_path / "matmul").rglob("*.trace.json.gz")
    assert json.loads(gzip.decompress(trace_path.read_bytes()))["traceEvents"]


def test_explain_continues_after_crash(bench):
    bench_file = bench("""
        jb.register(lambda: os.abort(), name="crash")
        jb.register(lambda: jb.Case(jnp.sin, np.ones(9, np.float32)), name="sine")
    """)
    result = run_jaxbench("explain", bench_file)
    assert result.returncode == 1
    assert "SIGABRT" in result.stdout
    assert "sine" in result.stdout.partition("Top operations")[2]


def test_cold_flag_flushes_caches_before_each_call_and_excludes_flush_time(bench):
    bench_file = bench("""
        from jaxbench.worker.probes import cold

        flushes = ["entry for the untimed first call"]
        cold._build_flush_programs = lambda: [(lambda _: flushes.append(time.sleep(0.05)), None)]
        jb.register(lambda: jb.Case(flushes.pop, jit=False), name="fails without a flush")
    """)
    result = run_jaxbench(
        "run", bench_file, "--cold", "--benchmark_min_time=5x", "--benchmark_format=json"
    )
    report = json.loads(result.stdout)
    assert report["benchmarks"][0]["real_time"] < 0.025e9
    assert report["context"]["jaxbench"]["controls"]["caches"] == "cold"


def test_ab_uses_device_time_and_compares_gradients(bench):
    body = """
        NEW = __file__.endswith("new.py")
        X = np.ones(20_000, np.float32)

        @jax.custom_vjp
        def identity(x):
            return x + 0

        identity.defvjp(lambda x: (x, None), lambda _, g: (g * (1 + NEW),))
        jb.register(lambda: jb.Case(identity, X, grad=True, expect=lambda: X), name="gradient")

        @jb.register
        def same_kernel_slower_host():
            sort = jax.jit(jnp.sort)
            sleep_then_sort = lambda x: (time.sleep(0.02 * NEW), sort(x))
            return jb.Case(sleep_then_sort, jnp.sin(X.cumsum()), jit=False)
    """
    bench_file, new_file = bench(body), bench(body, "new.py")
    flags = ["--after", f"file:{new_file}", "--metric", "device_ns", "--cold", "--tolerance", 200]
    gradient_row, kernel_row = json.loads(
        run_jaxbench("ab", bench_file, *flags, "--format=json").stdout
    )["rows"]
    assert gradient_row["verdict"] == "differs"
    assert gradient_row["counters"]["backward_ns"]["after"] > 0
    assert 0 < kernel_row["after_ns"] < 0.02e9
    assert kernel_row["ratio_low"] is not None
