"""Tests that the backward pass and the compile time are compared like the time of a call."""

import json
import os

import pytest
from conftest import run_jaxbench, write_bench

BACKWARD_SOURCE = """
X = np.linspace(1, 2, 500, dtype=np.float32)


def make_case(step_count):
    def compute_gradient(x, cotangent):
        step = lambda _, y: jnp.where(jnp.sin(y) > 2, y, cotangent * jnp.cos(x))
        return (jax.lax.fori_loop(0, step_count, step, x),)

    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), compute_gradient)
    return jb.Case(sine, X, grad=True, expect=lambda: np.sin(X))
"""
RUN_SOURCE = """
jb.register(lambda: make_case({}), name="sine")
jb.register(lambda: jb.Case(jnp.floor, X, grad=True), name="constant_gradient")
"""
# Tracing sleeps, so the compile time has a known lower bound.
COMPILE_SOURCE = """
jax.config.update("jax_enable_compilation_cache", True)
jax.config.update("jax_compilation_cache_dir", "user_cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
X = np.ones(4, np.float32)


def make_function(milliseconds):
    return jax.jit(lambda x: time.sleep(milliseconds / 1000) or x + 1)


@jb.register
@jb.args_product(milliseconds=[0, 300])
def called_in_setup(milliseconds):
    function = make_function(milliseconds)
    function(jnp.asarray(X))
    return jb.Case(function, X)


@jb.register
@jb.args_product(milliseconds=[0, 300])
def ahead_of_time(milliseconds):
    return jb.Case(make_function(0).lower(X).compile(), X)
"""
BACKWARD_ROW = "sine/pass:backward"


def run_report(directory, *args):
    """Run jaxbench with `args`, and return its exit status, its report and the rows by name."""
    result = run_jaxbench(*args, "--format=json", cwd=directory)
    report = json.loads(result.stdout or pytest.fail(result.stderr))
    return result.returncode, report, {row["name"]: row for row in report.get("rows", ())}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with a gate, and two saved runs in which only a backward pass differs."""
    directory = tmp_path_factory.mktemp("backward")
    (directory / "pyproject.toml").write_text('[tool.jaxbench.thresholds]\n"^sine$" = 900')
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path_factory.getbasetemp() / "cache")}
    for name, step_count in (("before", 2), ("after", 3000)):
        write_bench(directory / "bench.py", BACKWARD_SOURCE + RUN_SOURCE.format(step_count))
        flags = ["--benchmark_min_time=0.01", f"--benchmark_out={name}.json"]
        result = run_jaxbench("run", "bench.py", *flags, cwd=directory, env=env)
        assert result.returncode == 0, result.stderr
    return directory


def test_compare_gates_backward_pass_with_threshold_of_its_case(project):
    status, report, rows = run_report(
        project, "compare", "before.json", "after.json", "--trust-ratio"
    )
    assert (status, BACKWARD_ROW in report["gate"]["message"]) == (1, True)
    assert rows[BACKWARD_ROW]["after_ns"] == pytest.approx(
        rows["sine"]["counters"]["backward_ns"]["after"]
    )
    assert (rows["sine"]["program_changed"], rows[BACKWARD_ROW]["program_changed"]) == (False, True)


def test_backward_metric_keeps_row_names_and_reports_its_program(project):
    _, _, rows = run_report(project, "compare", "before.json", "after.json", "--metric=backward_ns")
    changes = {name: row["program_changed"] for name, row in rows.items()}
    assert changes == {"sine": True, "constant_gradient": False}


def test_slower_backward_pass_fails_gate_and_is_resumed(project):
    sides = ["--before=saved:before.json", "--after=saved:after.json"]
    args = ["ab", "bench.py", *sides, "--tolerance=200", "--save=ab.json"]
    status, report, rows = run_report(project, *args)
    assert [(name, row["verdict"], row["program_changed"]) for name, row in rows.items()] == [
        ("sine", "same", False),
        (BACKWARD_ROW, "slower", True),
        ("constant_gradient", "same", False),
        ("constant_gradient/pass:backward", "same", False),
    ]
    assert rows[BACKWARD_ROW]["ratio_low"] > 1
    assert (status, BACKWARD_ROW in report["gate"]["message"]) == (1, True)
    # The saved digests cover the backward pass, so no row depends on its saved times.
    assert rows["constant_gradient/pass:backward"]["ratio_low"] == 1
    assert {case["saved_ratio"] for case in report["paired"]["cases"]} == {None}
    assert run_report(project, *args, "--resume")[::2] == (1, rows)


def test_tune_times_candidates_that_differ_only_in_backward_pass(tmp_path):
    source = 'jb.register(jb.args_product(step_count=[3000, 2])(make_case), name="sine")'
    write_bench(tmp_path / "bench.py", BACKWARD_SOURCE + source)
    args = ["tune", "bench.py", "--over=step_count", "--metric=backward_ns"]
    [group] = run_report(tmp_path, *args)[1]["groups"]
    assert group["best"] == {"step_count": "2"}


def test_tune_compares_gradients_of_candidates_with_equal_forward_programs(tmp_path):
    # With no steps, the gradient is wrong.
    source = """
@jb.register
@jb.args_product(step_count=[1, 2, 3, 0])
def sine(step_count):
    return jb.Case(make_case(step_count).fn, X, grad=True)
"""
    write_bench(tmp_path / "bench.py", BACKWARD_SOURCE + source)
    text = run_jaxbench(
        "tune", "bench.py", "--over=step_count", "--tolerance=900", cwd=tmp_path
    ).stdout
    text = " ".join(text.split())
    assert "1 differs" in text and "only the forward pass is tuned" in text, text


def test_run_reports_compile_time_of_function_called_in_setup_without_user_cache(tmp_path):
    write_bench(tmp_path / "bench.py", COMPILE_SOURCE)
    flags = ["--benchmark_dry_run", "--benchmark_filter=setup.*300", "--benchmark_format=json"]
    [row] = json.loads(run_jaxbench("run", "bench.py", *flags, cwd=tmp_path).stdout)["benchmarks"]
    assert row["compile_time"] > 0.3
    assert not list(tmp_path.glob("user_cache/*"))


def test_ab_compares_compile_time_of_function_called_in_setup(tmp_path):
    write_bench(tmp_path / "bench.py", COMPILE_SOURCE)
    sides = ["--before=axis:milliseconds=0", "--after=axis:milliseconds=300"]
    _, _, rows = run_report(tmp_path, "ab", "bench.py", *sides, "--metric=compile_time")
    verdicts = {name: row["verdict"] for name, row in rows.items()}
    assert verdicts == {"called_in_setup": "slower", "ahead_of_time": "skipped"}
    assert not list(tmp_path.glob("user_cache/*"))
