"""Tests of suites written for pytest-benchmark, and of the results that it saves."""

import json
import os
import subprocess
import sys

import pytest
from conftest import run_jaxbench
from hypothesis import given, settings
from hypothesis import strategies as st
from repositories import create_commit

from jaxbench.define import pytest_names

LIBRARY_SOURCE = """
import jax, jax.numpy as jnp

@jax.jit
def work(x):
    return jax.lax.fori_loop(0, {}, lambda _, y: jnp.tanh(y @ x), x)
"""
PYTEST_INI = """
[pytest]
addopts = -n 2 --strict-markers --benchmark-skip --benchmark-warmup=on -m "not benchmark"
    --codspeed --codspeed-mode=walltime
filterwarnings = error
pythonpath = .
"""
CONFTEST_SOURCE = """
import jax.numpy as jnp, pytest

def pytest_addoption(parser):
    parser.addoption("--size", type=int, default=128)

def pytest_benchmark_update_json(config, benchmarks, output_json):
    pass

@pytest.fixture(scope="session")
def x(request):
    print("set up")
    yield jnp.eye(request.config.getoption("--size"))
    print("torn down")
"""
TESTS_SOURCE = """
import time
import jax, jax.numpy as jnp, numpy as np, pytest
from lib import work

@pytest.mark.benchmark(group="work")
@pytest.mark.parametrize("impl", ["wait", "no_wait", "discard"])
def test_work(benchmark, x, impl):
    def discard_output():
        work(x)

    functions = {"wait": lambda: work(x).block_until_ready(), "no_wait": lambda: work(x)}
    benchmark(functions.get(impl, discard_output))
    benchmark.extra_info.update(size=len(x), text="not a number", hz=1 / benchmark.stats["mean"])

class TestShapes:
    @pytest.mark.parametrize("shape", [(3, 4)])
    @pytest.mark.parametrize(("dtype", "fill"), [(np.float32, -1), (np.float16, 1e-9)])
    def test_full(self, benchmark, shape, dtype, fill):
        assert benchmark(np.full, shape, fill, dtype=dtype).shape == shape

def test_assertion(benchmark):
    assert benchmark(abs, -2) == 3

@pytest.mark.skip("custom reason")
def test_skipped(benchmark):
    pass

def test_no_benchmark():
    raise AssertionError

def sleep_once(calls):
    if not calls:
        calls.append(time.sleep(0.002))

def test_pedantic_setup(benchmark):
    def setup():
        time.sleep(0.02)
        return [[]], {}

    benchmark.pedantic(sleep_once, setup=setup, rounds=2)

def test_pedantic_single_round(benchmark):
    benchmark.pedantic(sleep_once, args=([],))

def test_pedantic_input_pool(benchmark):
    input_pool = [[], [], []]
    benchmark.pedantic(sleep_once, setup=lambda: ([input_pool.pop()], {}), rounds=3)

def test_pedantic_queue(benchmark):
    queue = [0.002] * 5
    benchmark.pedantic(lambda: queue and time.sleep(queue.pop()), rounds=5)

def test_raises(benchmark):
    with pytest.raises(ZeroDivisionError):
        benchmark(lambda: 1 / 0)

def test_pedantic_call_count(benchmark):
    calls = []
    benchmark.pedantic(
        lambda: calls.append(sleep_once([])), rounds=2, iterations=2, warmup_rounds=1
    )
    assert len(calls) == 7
"""
# These tests are in a separate file, because pytest-benchmark cannot run all of them.
FEATURES_SOURCE = """
import gc, io, itertools, random, time
import numpy as np, pytest
from lib import work

def generate():
    yield time.sleep(0.002)

async def sleep_async():
    time.sleep(0.002)

LAZY_FUNCTIONS = {"generator": generate, "coroutine": sleep_async}
LAZY_FUNCTIONS["nested_map"] = lambda: {"steps": map(time.sleep, [0.002])}

@pytest.mark.parametrize("kind", LAZY_FUNCTIONS)
def test_lazy(benchmark, kind):
    benchmark(LAZY_FUNCTIONS[kind])

def test_consumed(benchmark):
    benchmark(lambda: (list(generate()), io.StringIO()))

@pytest.fixture(params=[np.array, list], ids=["array", "list"])
def items(request):
    return request.param(random.sample(range(99), 99))

def test_sort_method(benchmark, items):
    benchmark(items.sort)

def test_sort_captured(benchmark, items):
    benchmark.pedantic(lambda: items.sort(), rounds=5)

def test_sort_with_setup(benchmark, items):
    benchmark.pedantic(items.sort, setup=lambda: np.random.shuffle(items), rounds=5)

def test_shuffle(benchmark, items):
    benchmark(np.random.shuffle, items)

def test_weave(benchmark_weave):
    benchmark_weave(time.sleep)

@pytest.mark.benchmark(disable_gc=True)
def test_gc_disabled(benchmark):
    assert not benchmark(gc.isenabled)

def test_gc_enabled(benchmark):
    assert benchmark(gc.isenabled)

def test_stats(benchmark):
    benchmark(int)
    stats = benchmark.stats
    assert stats.as_dict()["stats"]["mean"] == stats.stats.as_dict()["mean"] == stats["mean"] > 0
    assert stats.as_dict(include_data=False, flat=True)["name"] == "test_stats"

def test_codspeed_fixture(codspeed_benchmark):
    codspeed_benchmark(time.sleep, 0.002)

@pytest.fixture
def seconds():
    time.sleep(0.02)
    return 0.002

@pytest.mark.benchmark
def test_bare_mark(seconds):
    time.sleep(seconds)

@pytest.mark.benchmark
def test_mark_with_async_work(x):
    work(x)

@pytest.mark.codspeed_benchmark
class TestMarked:
    def test_method(self, seconds):
        time.sleep(seconds)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Return a repository with a pytest suite, whose second commit slows down lib.py."""
    directory = tmp_path_factory.mktemp("suite")
    (directory / "tests").mkdir()
    files = {
        "pytest.ini": PYTEST_INI,
        "lib.py": LIBRARY_SOURCE.format(40),
        "tests/conftest.py": CONFTEST_SOURCE,
    }
    files |= {"tests/test_speed.py": TESTS_SOURCE, "tests/test_other.py": "import not_installed"}
    files["tests/test_features.py"] = FEATURES_SOURCE
    create_commit(directory, "Fast", files)
    create_commit(directory, "Slow", {"lib.py": LIBRARY_SOURCE.format(160)})
    return directory


@pytest.fixture(scope="module")
def run_result(project):
    flags = ["--benchmark_min_time=0.01", "--benchmark_out=jaxbench.json"]
    return run_jaxbench("run", "tests", *flags, "--", "--size=100", cwd=project)


@pytest.fixture
def rows(project, run_result):
    return {
        row["name"]: row
        for row in json.loads((project / "jaxbench.json").read_text())["benchmarks"]
    }


def test_benchmark_tests_become_cases_with_parameters_as_axes(rows, run_result):
    row = rows["TestShapes.test_full/dtype:float32/fill:-1/shape:3x4"]
    assert row["jaxbench"]["axes"] == {"dtype": "float32", "fill": "-1", "shape": "3x4"}
    assert "TestShapes.test_full/dtype:float16/fill:1e-09/shape:3x4" in rows
    assert len(rows) == 33 and rows["test_work/impl:wait"]["size"] == 100
    assert (run_result.stderr.count("set up"), run_result.stderr.count("torn down")) == (1, 1)


def test_failed_assertion_gives_error_row_and_skips_give_skip_rows(rows, run_result):
    assert run_result.returncode == 1
    assert "assert 2 == 3" in rows["test_assertion"]["error_message"]
    assert rows["test_skipped"]["skip_message"] == "custom reason"
    assert "the test expects that" in rows["test_raises"]["skip_message"]


@pytest.mark.parametrize("impl", ["wait", "no_wait", "discard", None])
def test_timing_waits_for_async_work(rows, impl):
    row = rows[f"test_work/impl:{impl}" if impl else "test_mark_with_async_work"]
    # The work takes over 0.5 ms. Dispatch alone takes about 1/20 as long.
    assert min(row["jaxbench"]["samples_ns"]) > 500_000
    assert not any(note.startswith("unwaited") for note in row["jaxbench"]["notes"])


@pytest.mark.parametrize("name", ["setup", "single_round", "input_pool", "queue", "call_count"])
def test_pedantic_times_every_call_and_excludes_setup(rows, name):
    assert 2e6 < min(rows[f"test_pedantic_{name}"]["jaxbench"]["samples_ns"]) < 2e7


@pytest.mark.parametrize("kind", ["generator", "coroutine", "nested_map"])
def test_lazy_result_is_rejected(rows, kind):
    assert "returns a lazy" in rows[f"test_lazy/kind:{kind}"]["error_message"]


@pytest.mark.parametrize("container", ["array", "list"])
def test_sorting_of_sorted_input_is_rejected(rows, container):
    for name in ("sort_method", "sort_captured"):
        assert "sorts its input in place" in rows[f"test_{name}/items:{container}"]["error_message"]
    for name in ("sort_with_setup", "shuffle"):
        assert rows[f"test_{name}/items:{container}"]["real_time"]


@pytest.mark.parametrize(
    "name", ["test_consumed", "test_codspeed_fixture", "test_bare_mark", "TestMarked.test_method"]
)
def test_codspeed_tests_and_consumed_generator_are_timed(rows, name):
    assert 2e6 < min(rows[name]["jaxbench"]["samples_ns"]) < 2e7


def test_disable_gc_and_stats_work_and_weave_reports_cause(rows):
    for name in ("test_gc_disabled", "test_gc_enabled", "test_stats"):
        assert rows[name]["real_time"], rows[name]
    assert "weave is not supported" in rows["test_weave"]["error_message"]


def test_pytest_benchmark_results_have_same_case_names(project, rows):
    flags = ["-o", "addopts=", "--benchmark-max-time=0.001", "--benchmark-json=library.json", "-q"]
    command = [sys.executable, "-m", "pytest", "tests/test_speed.py", *flags]
    env = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    subprocess.run(command, cwd=project, capture_output=True, env=env)
    library_rows = json.loads((project / "library.json").read_text())["benchmarks"]
    result = run_jaxbench("compare", "library.json", "jaxbench.json", "--format=json", cwd=project)
    compared_rows = {row["name"]: row for row in json.loads(result.stdout)["rows"]}
    assert compared_rows.keys() == rows.keys()
    assert (
        compared_rows["test_work/impl:wait"]["before_ns"] == 1e9 * library_rows[0]["stats"]["mean"]
    )
    assert "no_wait" in run_jaxbench("rank", "library.json", cwd=project).stdout


def test_ab_runs_code_of_each_side_in_shared_process(project):
    flags = ["--before=git:HEAD~", "--benchmark_filter=discard|assertion", "--tolerance=30"]
    report = json.loads(run_jaxbench("ab", "tests", *flags, "--format=json", cwd=project).stdout)
    assert [row["verdict"] for row in report["rows"]] == ["slower", "failed"]
    assert report["paired"]["cases"][0]["is_shared"]
    git_status = subprocess.check_output(["git", "status", "-s", "-uno"], cwd=project)
    assert not git_status


def test_generated_file_imported_by_conftest_is_copied_into_checkout(tmp_path):
    test_source = "def test_f(benchmark):\n    assert not benchmark(int, 1)\n"
    files = {
        "conftest.py": "import _version",
        "test_f.py": test_source,
        ".gitignore": "_version.py",
    }
    create_commit(tmp_path, "first", files)
    result = run_jaxbench("run", "test_f.py", cwd=tmp_path)
    assert result.returncode == 2 and "does not load: ModuleNotFoundError" in result.stderr
    (tmp_path / "_version.py").touch()
    result = run_jaxbench("ab", "test_f.py", "--before=git:HEAD", "--format=json", cwd=tmp_path)
    assert "AssertionError" in json.loads(result.stdout)["rows"][0]["note"]


def test_bisect_and_explain_accept_pytest_suite(project):
    flags = ["tests/test_speed.py", "--benchmark_filter=no_wait"]
    bisect_flags = ["--good=git:HEAD~", "--tolerance=30", "--step-budget=180"]
    result = run_jaxbench("bisect", *flags, *bisect_flags, cwd=project)
    assert "Slow" in result.stdout, result.stderr
    assert "at lib.py:6" in run_jaxbench("explain", *flags, cwd=project).stdout


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test_a.py": "def test_a(): pass"}, "uses the benchmark fixture"),
        (
            {"test_a.py": "import absent_module\ndef test_a(benchmark): pass"},
            "'absent_module' (in test_a.py)",
        ),
        (
            {"test_a.py": "", "conftest.py": "import absent_module"},
            "No module named 'absent_module'",
        ),
    ],
)
def test_unloadable_or_empty_suite_reports_cause(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = run_jaxbench("run", ".", cwd=tmp_path)
    assert result.returncode == 2 and message in result.stderr.splitlines()[-1]


PARAMETER_VALUES = st.recursive(
    st.none() | st.integers() | st.text("a-1", max_size=3), st.lists, max_leaves=3
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.dictionaries(
        st.text("a-1", min_size=1, max_size=4), st.tuples(PARAMETER_VALUES, PARAMETER_VALUES)
    )
)
def test_distinct_tests_get_distinct_case_names(parameters):
    tests = [
        pytest_names.PytestItem(
            f"{file}::test_a[{parameter_id}]", dict(zip("xy", values, strict=True)), parameter_id
        )
        for parameter_id, values in parameters.items()
        for file in ("a/test.py", "b/test.py")
    ]
    assert len({case_name.name for case_name in pytest_names.build_case_names(tests)}) == len(tests)
