"""Tests that `python bench.py` matches `jaxbench run bench.py` for any top-level code."""

import json
import os
import subprocess
import sys

import pytest
from conftest import run_jaxbench

FLAGS = ["--benchmark_format=json", "--benchmark_dry_run"]
CASE_SOURCE = """
def make_case():
    return jb.Case(abs, 1, jit=False, counters=globals().get("counters", {}))

jb.register(make_case, name="f")
jb.main()
"""
IMPORT_LINE = "import jaxbench as jb\n"
CHDIR_LINE = "import os; os.chdir(os.path.dirname(os.path.abspath(__file__)))\n"


def run_python(*arguments, cwd, **options):
    options = {"stdout": subprocess.PIPE, "env": os.environ | {"PWD": str(cwd)}} | options
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, stderr=subprocess.PIPE, text=True, **options)


@pytest.fixture(autouse=True)
def _buffered_stdout(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def test_top_level_changes_to_environment_argv_and_stdout_do_not_affect_results(tmp_path):
    top_level_code = """
import os, sys, jax
print("buffered before the import")
os.environ["JAX_ENABLE_X64"] = "1"  # No effect: JAX is already imported.
os.environ["LOADS"] = str(int(os.environ.get("LOADS", 0)) + 1)
import jaxbench as jb
print("flushed", flush=True)
os.system("echo from a child")
[size] = sys.argv[1:]  # Reject any extra argument, as argparse would.
sys.argv.append("--benchmark_filter=none")
counters = {"loads": int(os.environ["LOADS"]), "size": int(size)}
counters["itemsize"] = jax.numpy.ones(1).itemsize
"""
    (tmp_path / "bench.py").write_text(top_level_code + CASE_SOURCE)
    arguments = ["bench.py", *FLAGS, "--", "7"]
    for result in (
        run_python(*arguments, cwd=tmp_path),
        run_jaxbench("run", *arguments, cwd=tmp_path),
    ):
        [row] = json.loads(result.stdout)["benchmarks"]
        assert (row["loads"], row["size"], row["itemsize"]) == (1, 7, 4)
        assert "flushed" in result.stderr and "from a child" in result.stderr


@pytest.mark.parametrize(
    ("top_level_code", "command"),
    [
        (CHDIR_LINE + IMPORT_LINE, ["./benchmarks/bench.py"]),
        (IMPORT_LINE + CHDIR_LINE, ["{}/benchmarks/bench.py"]),
        (CHDIR_LINE + IMPORT_LINE, ["{}/benchmarks/bench.py"]),
        (IMPORT_LINE + CHDIR_LINE, ["-m", "benchmarks.bench"]),
    ],
    ids=["relative path", "absolute path", "absolute path and early chdir", "module"],
)
def test_paths_are_relative_to_initial_directory(tmp_path, top_level_code, command):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/bench.py").write_text(top_level_code + CASE_SOURCE)
    command = [argument.format(tmp_path) for argument in command]
    result = run_python(*command, *FLAGS, "--benchmark_out=out.json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert list(tmp_path.rglob("out.json")) == [tmp_path / "out.json"]


def test_output_before_import_is_removed_if_stdout_is_file_and_exits_2_if_pipe(tmp_path):
    (tmp_path / "bench.py").write_text("print('loading')\n" + IMPORT_LINE + CASE_SOURCE)
    (tmp_path / "log").write_text("earlier\n")
    with (tmp_path / "log").open("a") as log:
        assert run_python("-u", "bench.py", *FLAGS, cwd=tmp_path, stdout=log).returncode == 0
    first_line, _, remaining_text = (tmp_path / "log").read_text().partition("\n")
    assert (first_line, json.loads(remaining_text)["benchmarks"][0]["name"]) == ("earlier", "f")
    result = run_python("-u", "bench.py", *FLAGS, cwd=tmp_path)
    assert (result.returncode, "wrote to standard output" in result.stderr) == (2, True)


def test_warning_before_import_is_not_an_error(tmp_path):
    (tmp_path / "bench.py").write_text(
        "import warnings; warnings.warn('old')\n" + IMPORT_LINE + CASE_SOURCE
    )
    assert json.loads(run_python("-u", "bench.py", *FLAGS, cwd=tmp_path).stdout)["benchmarks"]


def test_script_without_main_call_keeps_stdout(tmp_path):
    (tmp_path / "other.py").write_text(IMPORT_LINE + "print('script output')")
    assert run_python("other.py", *FLAGS, cwd=tmp_path).stdout == "script output\n"
