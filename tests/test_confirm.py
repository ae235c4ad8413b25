"""Tests of `saved:` sides and `compare --confirm`, which rerun the code of saved runs."""

import json
import os
import shutil

import pytest
from conftest import HEADER, run_jaxbench

BENCH = (
    HEADER
    + """
from kernels import sleep

def make_case(n):
    counters = {"data": int(open("data.txt").read()), "factor": int(os.environ.get("FACTOR", 0))}
    return jb.Case(sleep.run, jit=False, counters=counters | {"version": sleep.VERSION, "n": n})

jb.register(jb.args_product(n=[1, 2, 3])(make_case), name="sleep")
"""
)
SLEEP_MODULE = "import time\nVERSION = {}\n\ndef run():\n    time.sleep({})\n"


def save_run(directory, file_name, *flags, **env):
    """Run bench.py in `directory` with the extra variables `env`, and save JSON to `file_name`."""
    flags = ["--benchmark_format=json", "--benchmark_dry_run", *flags]
    result = run_jaxbench("run", "bench.py", *flags, cwd=directory, env=os.environ | env)
    assert result.returncode == 0, result.stderr
    (directory / file_name).write_text(result.stdout)


def write_version(directory, version, seconds):
    """Write a kernel that has `version` and sleeps for `seconds`, and data of 10 * `version`."""
    (directory / "kernels/sleep.py").write_text(SLEEP_MODULE.format(version, seconds))
    (directory / "data.txt").write_text(str(10 * version))


@pytest.fixture
def project(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").touch()
    (tmp_path / "bench.py").write_text(BENCH)
    write_version(tmp_path, 1, 1e-4)
    return tmp_path


def get_counter_pairs(row):
    """Return the (before, after) values of each counter in `row`."""
    return {name: tuple(pair.values()) for name, pair in row["counters"].items()}


def test_confirm_reruns_uncommitted_code_after_its_files_are_deleted(project):
    flags = ["--axis=n=5,6,7", "--benchmark_filter=n:[56]"]
    save_run(project, "before.json", *flags)
    write_version(project, 22, 5e-3)
    save_run(project, "after.json", *flags, FACTOR="7")
    assert "VERSION" not in (project / "after.json").read_text()
    shutil.rmtree(project / "kernels")
    (project / "bench.py").unlink()
    (project / "data.txt").write_text("0")
    compare_args = ["compare", "before.json", "after.json"]
    assert "add --confirm" in " ".join(run_jaxbench(*compare_args, cwd=project).stdout.split())
    flags = ["--confirm", "--fail-above=20", "--tolerance=200", "--format=json"]
    result = run_jaxbench(*compare_args, *flags, cwd=project, env=os.environ | {"FACTOR": "3"})
    report = json.loads(result.stdout or pytest.fail(result.stderr))
    assert (result.returncode, report["counts"], report["warnings"][1:]) == (1, {"slower": 2}, [])
    expected_counters = {"data": (10, 220), "factor": (0, 7), "version": (1, 22), "n": (5, 5)}
    assert get_counter_pairs(report["rows"][0]).items() >= expected_counters.items()
    assert {difference["what"] for difference in report["differences"]} == {
        "env.FACTOR",
        "data.txt",
        "kernels/sleep.py",
    }


def test_saved_side_shares_process_with_working_tree(project):
    save_run(project, "before.json")
    write_version(project, 22, 1e-4)
    flags = ["--before=saved:before.json", "--benchmark_filter=n:1", "--tolerance=900"]
    report = json.loads(run_jaxbench("ab", "bench.py", *flags, "--format=json", cwd=project).stdout)
    [row] = report["rows"]
    assert (get_counter_pairs(row)["version"], row["shared_process"]) == ((1, 22), True)
    assert {difference["what"] for difference in report["differences"]} == {
        "data.txt",
        "kernels/sleep.py",
    }


def test_unrestorable_run_exits_2_with_reason(project, tmp_path_factory):
    def get_confirm_error(before_file="a.json", **env):
        result = run_jaxbench(
            "compare", before_file, "a.json", "--confirm", cwd=project, env=os.environ | env
        )
        assert (result.returncode, result.stdout) == (2, "")
        return result.stderr

    (site_packages := tmp_path_factory.mktemp("env") / "site-packages").mkdir()
    (site_packages / "helper.py").write_text("x = 1")
    (project / "bench.py").write_text(BENCH + "import helper")
    save_run(project, "a.json", PYTHONPATH=str(site_packages))
    save_run(project, "b.json", "--cores=1", PYTHONPATH=str(site_packages))
    assert "differ in cores (1 against unset)" in get_confirm_error("b.json")
    assert "only on the machine" in get_confirm_error(XDG_CACHE_HOME=str(project / "empty_cache"))
    (project / "table.txt").write_text("sleep/n:1 10 ns 10 ns 5\n")
    assert "only the JSON of jaxbench run" in get_confirm_error("table.txt")
    (site_packages / "helper.py").write_text("x = 22")
    assert "helper.py changed after that run" in get_confirm_error()
    (project / "bench.py").write_text(BENCH + "open('kernels/sleep.py', 'a').write('# edited')")
    save_run(project, "a.json")
    assert "sleep.py was edited during that run" in get_confirm_error()
