"""End-to-end tests of `jaxbench ab`. The cases sleep, so verdicts do not need an idle machine."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from conftest import assert_terminated, run_jaxbench, write_bench
from repositories import run_git

pytestmark = pytest.mark.all_cores

BENCH = """
import ctypes, scipy.sparse
import google_benchmark as gb

IS_NEW = os.environ.get("SIDE") == "new"
X = np.random.default_rng(0).standard_normal(5000, np.float32)


def register_case(name, factory):
    jb.register(factory, name=name)


def make_sleep_case(seconds):
    return jb.Case(time.sleep, seconds, jit=False, items=1)


def skip_case():
    raise jb.Skip("unsupported")


register_case("slower", lambda: make_sleep_case(0.006 if IS_NEW else 0.001))
register_case("crashes", lambda: ctypes.string_at(0) if IS_NEW else make_sleep_case(0.001))
register_case(
    "raises_in_loop", lambda: jb.Case(next, iter(range(20 if IS_NEW else 10**9)), jit=False)
)
register_case("wrong", lambda: jb.Case(lambda x: x * (1.01 if IS_NEW else 1), X, expect=lambda: X))
register_case("differs", lambda: jb.Case(lambda x: x.at[-1].add(float(IS_NEW)), X))
register_case(
    "rewritten", lambda: jb.Case(jnp.tanh if IS_NEW else lambda y: jnp.sinh(y) / jnp.cosh(y), X)
)
register_case("renamed", lambda: jb.Case((lambda x: x + 1) if IS_NEW else (lambda y: y + 1), X))
register_case("random", lambda: jb.Case(np.random.random, 5, jit=False))
register_case("different_inputs", lambda: jb.Case(jnp.sin, X + IS_NEW))
register_case("in_place", lambda: jb.Case(lambda x: np.add(x, IS_NEW, out=x), X.copy(), jit=False))
register_case("float8", lambda: jb.Case(lambda x: x.astype(jnp.float8_e5m2), X))
register_case("huge_sparse", lambda: jb.Case(abs, scipy.sparse.eye(10**5, format="csr"), jit=False))
register_case("skipped", lambda: make_sleep_case(0.001) if IS_NEW else skip_case())
register_case("added" if IS_NEW else "removed", lambda: make_sleep_case(0.001))


@gb.register
@gb.option.arg(6)
def plain(state):
    while state:
        time.sleep(0.001 if IS_NEW else state.range(0) / 1000)
"""


def run_ab(*args, **kwargs):
    """Run `jaxbench ab`, and return the completed process, the report and its rows by name."""
    result = run_jaxbench("ab", "--format", "json", *args, **kwargs)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    return result, report, {row["name"]: row for row in report["rows"]}


@pytest.fixture(scope="module")
def ab_run(tmp_path_factory):
    """(output directory, completed process, report, rows by name) of `ab` on BENCH."""
    directory = tmp_path_factory.mktemp("ab")
    flags = [
        "--save",
        directory / "saved.json",
        "--hlo-diff",
        directory / "hlo.diff",
        "--tolerance",
        60,
    ]
    return directory, *run_ab(
        write_bench(directory / "bench.py", BENCH), "--after", "env:SIDE=new", *flags
    )


def test_each_case_gets_expected_verdict(ab_run):
    _, result, _, rows = ab_run
    expected = {
        **{
            "slower": "slower",
            "plain/6": "faster",
            "crashes": "failed",
            "raises_in_loop": "failed",
        },
        **{name: name for name in ("wrong", "differs", "skipped", "added", "removed")},
    }
    assert {name: rows[name]["verdict"] for name in expected} == expected
    assert result.returncode == 1
    assert "after: the process died of SIGSEGV" in rows["crashes"]["note"]
    assert "at [4999]" in rows["differs"]["note"]
    assert rows["added"]["after_ns"] > 1e6
    assert rows["skipped"]["after_ns"] > 1e6


def test_ratio_is_after_divided_by_before(ab_run):
    row = ab_run[3]["slower"]
    assert 1 < row["ratio_low"] < row["ratio"] < row["ratio_high"]
    assert row["ratio"] == pytest.approx(row["after_ns"] / row["before_ns"])
    assert row["after_ns"] > 6e6


def test_outputs_differ_only_if_comparable_and_unequal(ab_run):
    rows = ab_run[3]
    assert "change from run to run" in rows["random"]["note"]
    assert rows["huge_sparse"]["counters"]["max_error"]["after"] == 0
    assert (rows["in_place"]["verdict"], rows["float8"]["ratio"] > 0) == ("differs", True)
    assert "inputs differ" in rows["different_inputs"]["note"]
    assert "differs" not in [
        rows[name]["verdict"] for name in ("random", "different_inputs", "rewritten")
    ]


def test_report_includes_program_changes_and_compile_times(ab_run):
    directory, _, report, rows = ab_run
    assert (rows["rewritten"]["program_changed"], rows["renamed"]["program_changed"]) == (
        True,
        False,
    )
    assert min(rows["rewritten"][f"{side}_compile_ns"] for side in ("before", "after")) > 0
    diff = (directory / "hlo.diff").read_text()
    assert any(line.startswith("+") and "tanh(" in line for line in diff.splitlines())
    assert "renamed" not in diff
    assert {"what": "env.SIDE", "before": "unset", "after": "new"} in report["differences"]
    assert not any("NOTHING" in warning for warning in report["warnings"])


def test_compare_reproduces_report_from_saved_samples(ab_run):
    directory, _, report, _ = ab_run
    assert (
        json.loads(run_jaxbench("compare", directory / "saved.json", "--format", "json").stdout)
        == report
    )
    flags = ["--format", "json", "--metric", "items_per_second"]
    [rate_row, *_] = json.loads(run_jaxbench("compare", directory / "saved.json", *flags).stdout)[
        "rows"
    ]
    assert rate_row["ratio"] == pytest.approx(1 / report["rows"][0]["ratio"])
    assert rate_row["verdict"] == "slower"
    assert "<table" in run_jaxbench("compare", directory / "saved.json", "--format", "html").stdout


VARIANTS_BENCH = """
import psutil


def log_sibling_status(seconds):
    siblings = [child for child in psutil.Process().parent().children() if child.pid != os.getpid()]
    log.write(f"{siblings[0].status()}\\n")
    log.flush()
    time.sleep(seconds)


log = open(sys.argv[1], "a")


@jb.register
@jb.args_product(impl=["short", "long"], n=[1])
def sleep(impl, n):
    return jb.Case(log_sibling_status, {"short": 0.001, "long": 0.008}[impl], jit=False)
"""


def test_slower_axis_value_fails_gate_and_idle_side_is_suspended(bench, tmp_path):
    log_path = tmp_path / "log"
    sides = ["--before", "axis:impl=short", "--after", "axis:impl=long"]
    result = run_jaxbench(
        "ab",
        bench(VARIANTS_BENCH),
        *sides,
        "--after=env:SEPARATE_PROCESS=1",
        "--fail-above=20",
        f"--save={tmp_path}/ab.json",
        "--",
        log_path,
    )
    assert result.returncode == 1
    assert "1 row past the limit (sleep/n:1)" in result.stderr
    statuses = log_path.read_text().split()
    # Each call logs the status of the other side's worker, which is suspended during every sample.
    [case] = json.loads((tmp_path / "ab.json").read_text())["paired"]["cases"]
    sample_count = sum(len(times) for trial in case["visits"] for times in trial["real_time"])
    assert statuses.count("stopped") >= sample_count >= 8


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_prints_partial_results_and_terminates_workers(bench, tmp_path, signal_number):
    bench_path = bench("""
        jb.register(lambda: jb.Case(time.sleep, 0.001, jit=False), name="first")

        @jb.register
        def hangs():
            global is_set_up
            is_set_up = True  # A case that assigns a global runs after the persistent cases.
            with open("setup_calls", "a") as file:
                file.write("x")
            if os.path.getsize("setup_calls") > 2:  # Both sides have finished the validation pass.
                open("hang_started", "w") and time.sleep(99)
            return jb.Case(int, jit=False)
    """)
    command = [sys.executable, "-m", "jaxbench", "ab", bench_path, "--format", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path) as parent:
        while not (tmp_path / "hang_started").exists() and parent.poll() is None:
            time.sleep(0.05)
        workers = psutil.Process(parent.pid).children()
        parent.send_signal(signal_number)
        measured_row, hung_row = json.load(parent.stdout)["rows"]
    assert parent.returncode == 128 + signal_number
    assert measured_row["ratio"] > 0 and hung_row["ratio"] is None
    assert "raise --budget" in hung_row["note"]
    assert len(workers) == 5  # the fork server, three suspended rounds, and the hung worker
    assert_terminated(workers)


PROJECT_BENCH = """
import mylib

@jb.register
def f():
    if "report-versions" in sys.argv:  # Skip timing, and report the versions as the reason.
        raise jb.Skip(f"bench {0}, lib {{mylib.VERSION}}")
    return jb.Case(mylib.kernel, np.float32([1]), counters={{"bench": {0}, "lib": mylib.VERSION}})
"""
EDITABLE_FINDER = """
import importlib.util, sys

class EditableFinder:
    def find_spec(name, path=None, target=None):
        if name == "mylib":
            return importlib.util.spec_from_file_location(name, {!r})

sys.meta_path.insert(0, EditableFinder)
"""
LIBRARY_TEMPLATE = "VERSION = {0}\nkernel = lambda x: x + {0}\n"


@pytest.fixture
def project(tmp_path):
    """A git repository with version 1 of mylib and bench.py at HEAD, and version 2 uncommitted.

    HEAD~1 has mylib, but no bench.py.
    """
    root = tmp_path / "project"
    (root / "src/mylib").mkdir(parents=True)
    (root / "src/mylib/__init__.py").write_text(LIBRARY_TEMPLATE.format(1))
    run_git(root, "init", "-q")
    run_git(root, "add", "-A")
    run_git(root, "commit", "-qm", "library")
    write_bench(root / "bench.py", PROJECT_BENCH.format(1))
    run_git(root, "add", "-A")
    run_git(root, "commit", "-qm", "bench")
    (root / "src/mylib/__init__.py").write_text(LIBRARY_TEMPLATE.format(2))
    run_git(root, "add", "-A")
    write_bench(root / "bench.py", PROJECT_BENCH.format(2))
    return root


def read_tree(root):
    """Return the contents of every file under `root`, by path."""
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def get_versions(row):
    """Return the (before, after) versions of the bench file and of the library."""
    return [
        (row["counters"][key]["before"], row["counters"][key]["after"]) for key in ("bench", "lib")
    ]


@pytest.mark.parametrize(
    ("flags", "bench_version"),
    [(["git:HEAD"], 1), (["git:HEAD", "--same-bench"], 2), (["git:HEAD~1"], 2)],
)
def test_revision_code_overrides_editable_install(project, flags, bench_version):
    site_directory = project.parent / "site"
    site_directory.mkdir()
    (site_directory / "sitecustomize.py").write_text(
        EDITABLE_FINDER.format(str(project / "src/mylib/__init__.py"))
    )
    original_files = read_tree(project)
    env = os.environ | {"PYTHONPATH": str(site_directory), "PYTHONDONTWRITEBYTECODE": ""}
    flags = flags if bench_version == 1 else [*flags, "--", "report-versions"]
    _, report, rows = run_ab(
        "bench.py", "--tolerance=900", "--before", *flags, cwd=project, env=env
    )
    if bench_version == 1:
        assert get_versions(rows["f"]) == [(1, 2), (1, 2)]
    else:
        assert rows["f"]["note"] == "before: bench 2, lib 1; after: bench 2, lib 2"
    assert "src/mylib/__init__.py" in [difference["what"] for difference in report["differences"]]
    assert read_tree(project) == original_files


def test_build_runs_once_per_side_and_leaves_working_tree_unchanged(project):
    original_files = read_tree(project)
    build_command = "echo 'VERSION *= 10' >> src/mylib/__init__.py"
    _, _, rows = run_ab(
        project / "bench.py",
        "--before",
        "git:HEAD",
        "--build",
        build_command,
        "--",
        "report-versions",
    )
    assert rows["f"]["note"] == "before: bench 1, lib 10; after: bench 2, lib 20"
    assert read_tree(project) == original_files


def test_commit_without_code_changes_warns_nothing_differs(project):
    run_git(project, "commit", "-qam", "edit")
    (project / "README").write_text("text")
    run_git(project, "add", "-A")
    run_git(project, "commit", "-qm", "add README")
    _, report, _ = run_ab(project / "bench.py", "--before", "git:HEAD~1", "--tolerance", 500)
    assert report["warnings"][0].startswith("NOTHING DIFFERS")


def test_file_side_runs_under_interpreter_without_jaxbench(bench, tmp_path):
    site_packages = tmp_path / "env/lib/python{}.{}/site-packages".format(*sys.version_info)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    for name in ("jax", "jaxlib", "numpy", "scipy", "ml_dtypes", "opt_einsum"):
        package_directory = Path(importlib.util.find_spec(name).submodule_search_locations[0])
        for directory in (package_directory, package_directory.with_suffix(".libs")):
            (site_packages / directory.name).symlink_to(directory)
    body = """
        import importlib.util
        importable = sum(bool(importlib.util.find_spec(name)) for name in ("rich", "jinja2"))
        counters = {{"importable_packages": importable}}
        jb.register(lambda: jb.Case(lambda: jnp.full(3, {}), counters=counters), name="f")
    """
    old_bench, new_bench = bench(body.format(1), "old.py"), bench(body.format(2), "new.py")
    sides = ["--before", f"file:{old_bench}", "--before", f"python:{tmp_path / 'env'}"]
    _, _, rows = run_ab(new_bench, *sides, "--tolerance=900")
    assert rows["f"]["verdict"] == "differs"
    assert rows["f"]["counters"]["importable_packages"] == {"before": 0, "after": 2}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--before", "HEAD"], "write git:HEAD"),
        (["--before", "gti:HEAD"], "Did you mean git?"),
        (["--before", "git:nonexistent"], "names no commit"),
        (["--before", "python:/no/python"], "neither an interpreter"),
        (["--before", "env:X"], "not env:NAME=VALUE"),
        (["--before", "axis:impl=a"], "both sides need"),
        (["--before", "pip:jax===,"], "uv cannot build"),
        (["--build", "make"], "needs a git: side"),
        (["--before", "git:HEAD", "--build", "exit 3"], "status 3 in git:HEAD"),
        (["--budget", "0.01"], "expired"),
        (["--before", "git:HEAD", "--build", "sleep 999", "--budget", "2"], "while the sides"),
    ],
)
def test_invalid_side_build_or_budget_exits_2(project, flags, message):
    result = run_jaxbench("ab", project / "bench.py", *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_case_that_hangs_until_budget_expires_fails_row_and_gate(bench):
    bench_path = bench("""
        for name, seconds in dict(first=0, hangs=99 * ("NEW" in os.environ), unreached=0).items():
            jb.register(lambda seconds=seconds: jb.Case(time.sleep, seconds, jit=False), name=name)
    """)
    result, _, rows = run_ab(bench_path, "--after", "env:NEW=1", "--budget", 9, "--fail-above", 5)
    assert (result.returncode, rows["hangs"]["verdict"]) == (1, "failed")
    assert "1 row not reached (unreached)" in result.stderr


def test_editing_bench_file_aborts_run(bench):
    bench_path = bench("""
        @jb.register
        def touches_bench_file():
            os.utime(__file__)
            return jb.Case(time.sleep, 0.001, jit=False)
    """)
    result, report, _ = run_ab(bench_path)
    assert (result.returncode, report["paired"]["is_interrupted"]) == (2, True)
    assert "bench.py was edited during the run" in result.stderr


def test_build_installs_package_into_environment_of_each_side_only(project):
    site_packages = "$(python -c 'import site; print(site.getsitepackages()[0])')"
    install_command = f"cp -r src/mylib {site_packages} && echo invalid > src/mylib/__init__.py"
    _, _, rows = run_ab(
        project / "bench.py",
        "--before",
        "git:HEAD",
        "--build",
        install_command,
        "--",
        "report-versions",
    )
    assert rows["f"]["note"] == "before: bench 1, lib 1; after: bench 2, lib 2"
    assert importlib.util.find_spec("mylib") is None


def test_partial_clone_is_rejected(project, tmp_path):
    run_git(project, "commit", "-qam", "edit")
    run_git(project, "config", "uploadpack.allowFilter", "true")
    run_git(tmp_path, "clone", "-q", "--filter=blob:none", project.as_uri(), "partial")
    result = run_jaxbench("ab", tmp_path / "partial/bench.py", "--before", "git:HEAD~1")
    assert (result.returncode, result.stdout) == (2, "")


def test_unknown_axis_value_is_rejected(bench):
    sides = ["--before", "axis:impl=short", "--after", "axis:impl=lnog"]
    result = run_jaxbench("ab", bench(VARIANTS_BENCH), *sides, "--", os.devnull)
    assert result.returncode == 2
    assert "no family has impl:lnog. Did you mean long?" in result.stderr
