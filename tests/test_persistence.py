"""Tests of `ab` with several cases that stay prepared in real worker processes."""

import json
import os
from collections import Counter

import pytest
from conftest import run_jaxbench, write_bench

from jaxbench.system import memory

pytestmark = pytest.mark.all_cores

BENCH_SOURCE = """
import google_benchmark

SETTINGS = {}


def log_event(name):
    with open("log", "a") as file:
        print(name, os.getpid(), file=file)


def register_family(factory):
    jb.register(jb.args_product(n=[1, 4], new=[False, True])(factory))


@register_family
def jitted(n, new):
    log_event(f"jitted/n:{n}")
    x = np.ones(n, np.float32)
    return jb.Case(lambda x: jnp.minimum(x, 5 + new), x, counters={"size": 1 + new})


@register_family
def configured(n, new):
    jax.config.update("jax_default_matmul_precision", precision := ["high", "highest"][n > 1])

    def check_setting():
        if jax.config.jax_default_matmul_precision != precision:
            log_event("wrong_setting")
        return 0

    log_event(f"configured/n:{n}")
    return jb.Case(check_setting, jit=False)


@register_family
def assigns_global(n, new):
    SETTINGS["seconds"] = n / 1000
    return jb.Case(lambda: time.sleep(SETTINGS["seconds"]), jit=False)


@google_benchmark.register
@google_benchmark.option.arg_names(["n", "new"])
@google_benchmark.option.args_product([[1, 4], [0, 1]])
def plain(state):
    log_event(f"plain/n:{state.range(0)}")
    while state:
        time.sleep(state.range(0) / 1000)
    state.counters["size"] = 1 + state.range(1)
"""


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("persistence")
    write_bench(directory / "bench.py", BENCH_SOURCE)
    flags = ["--before=axis:new=0", "--after=axis:new=1", "--tolerance=90", "--format=json"]
    result = run_jaxbench("ab", "bench.py", *flags, "--out=ab.json", cwd=directory)
    assert result.returncode == 0, result.stderr
    return directory


def read_rows(report_text):
    return {row["name"]: row for row in json.loads(report_text)["rows"]}


def test_cases_share_processes_and_are_set_up_once_per_side_in_each(run_directory):
    events = Counter(tuple(line.split()) for line in (run_directory / "log").open())
    assert set(events.values()) == {1, 2}  # the validation pass has a process for each side
    names_by_pid = Counter(pid for (_, pid), count in events.items() if count == 2)
    assert max(names_by_pid.values()) >= 5


def test_each_persistent_case_keeps_its_jax_settings(run_directory):
    log = (run_directory / "log").read_text()
    assert "configured" in log and "wrong_setting" not in log


def test_each_case_is_timed_with_its_own_state(run_directory):
    rows = read_rows((run_directory / "ab.json").read_text())
    for family in ("assigns_global", "plain"):
        assert 1e6 < rows[f"{family}/n:1"]["before_ns"] < 3e6 < rows[f"{family}/n:4"]["before_ns"]


def test_constant_counter_of_saved_run_gets_verdict(run_directory):
    flags = ["--metric=size", "--tolerance=2", "--format=json"]
    rows = read_rows(run_jaxbench("compare", run_directory / "ab.json", *flags).stdout)
    for name in ("jitted/n:1", "plain/n:1"):
        assert (rows[name]["verdict"], rows[name]["ratio"]) == ("slower", pytest.approx(2))


def test_available_memory_is_limited_by_cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    total_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    (tmp_path / "memory").mkdir()
    limit_files = tmp_path / "memory.max", tmp_path / "memory/memory.limit_in_bytes"
    limit_files[0].write_text("max\n")
    assert 1 << 20 < memory.read_available_bytes() < total_bytes
    for limit_file in limit_files:
        limit_file.write_text("4096\n")
    assert memory.read_available_bytes() == 4096
