"""Tests that `compare --confirm` restores the code, data and environment of each saved run.

If a run cannot be restored, the command must report the cause and exit with status 2.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from conftest import HEADER, run_jaxbench
from repositories import create_commit, write_files

from jaxbench.paths import LARGE_FILE_BYTES

# `N` is reported as a counter, so the report shows the value that each side ran with.
JITTED_CASE_SOURCE = """
def make_case():
    x = np.arange(4.0, dtype=np.float32)
    return jb.Case(lambda x: x * N, x, counters={"n": N})

jb.register(make_case, name="f")
"""
MATRIX_TEMPLATE = "%%MatrixMarket matrix array real general\n1 1\n{}\n"
READ_MATRIX_TEMPLATE = "import scipy.io; N = float(scipy.io.mmread({})[0, 0])"
LOAD_BY_PATH_SOURCE = """
import importlib.util, pathlib
path = pathlib.Path(__file__).parent / "kernels" / f"{1:02}-sort.py"
spec = importlib.util.spec_from_file_location("kernel", path)
spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
N = module.N
"""
BUILD_C_SOURCE = """
import ctypes, tempfile
library = tempfile.mkdtemp() + "/kernel.so"
os.system(f"cc -shared -fPIC kernel.c -o {library}")
N = ctypes.CDLL(library).get()
"""


def save_run(project, output_name, *flags, **env):
    """Save a dry run of bench.py as `output_name`, with the extra environment variables `env`."""
    flags = ["--benchmark_dry_run", f"--benchmark_out={output_name}", *flags]
    result = run_jaxbench("run", "bench.py", *flags, cwd=project, env=os.environ | env)
    assert result.returncode == 0, result.stderr
    return result


def confirm_runs(project, *flags, run_files=("1.json", "2.json"), **env):
    """Run `compare --confirm` on `run_files`, with the extra environment variables `env`."""
    flags = ["--confirm", "--format=json", "--tolerance=900", *flags]
    return run_jaxbench("compare", *run_files, *flags, cwd=project, env=os.environ | env)


def get_counters(result):
    """Return the (before, after) values of the counter `n` in the first row of `result`."""
    assert result.stdout, result.stderr
    return tuple(json.loads(result.stdout)["rows"][0]["counters"]["n"].values())


def save_versions(project, setup_source, make_files, case_source=JITTED_CASE_SOURCE):
    """Write bench.py, and save the runs 1.json and 2.json with different project files.

    `make_files(n)` returns the text of each file by path. It is called with 1 before the first run,
    and with 22 before the second.
    """
    (project / "bench.py").write_text(HEADER + setup_source + case_source)
    for index, value in enumerate((1, 22), 1):
        write_files(project, make_files(value))
        save_run(project, f"{index}.json")


@pytest.mark.parametrize(
    ("setup_source", "make_files"),
    [
        (LOAD_BY_PATH_SOURCE, lambda n: {"kernels/01-sort.py": f"N = {n}"}),
        (READ_MATRIX_TEMPLATE.format("'m.mtx'"), lambda n: {"m.mtx": MATRIX_TEMPLATE.format(n)}),
        ("N = 22 if os.path.exists('fast') else 1", lambda n: {"fast": ""} if n > 1 else {}),
        pytest.param(
            BUILD_C_SOURCE,
            lambda n: {"kernel.c": f"int get(void) {{ return {n}; }}"},
            marks=pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler"),
        ),
    ],
    ids=["module by path", "native reader", "optional file", "C source"],
)
def test_each_side_restores_its_saved_files(tmp_path, setup_source, make_files):
    save_versions(tmp_path, setup_source, make_files)
    assert get_counters(confirm_runs(tmp_path)) == (1, 22)


def test_unreferenced_optional_file_is_copied_if_unchanged(tmp_path):
    write_files(tmp_path, {"options/a": "", "options/b": ""})
    setup_source = "import glob; N = len(glob.glob('options/*'))"
    save_versions(tmp_path, setup_source, lambda n: {"options/c": ""} if n > 1 else {})
    assert get_counters(confirm_runs(tmp_path)) == (2, 3)


@pytest.mark.skipif(not os.access("/usr/local", os.W_OK), reason="needs to write in /usr/local")
def test_data_of_project_under_usr_is_saved():
    with TemporaryDirectory(dir="/usr/local") as project_path:
        setup_source = "N = int(open('size' + '.txt').read())"
        save_versions(Path(project_path), setup_source, lambda n: {"size.txt": str(n)})
        assert get_counters(confirm_runs(project_path)) == (1, 22)


def test_symlink_targets_are_restored(tmp_path):
    files = {"v1/__init__.py": "N = 1", "v2/__init__.py": "N = 22", "real/zero.py": "ZERO = 0"}
    setup_source = "from current import N\nfrom zero import ZERO"
    write_files(tmp_path, files | {"bench.py": HEADER + setup_source + JITTED_CASE_SOURCE})
    (tmp_path / "zero.py").symlink_to("real/zero.py")
    for index in (1, 2):
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(f"v{index}")
        save_run(tmp_path, f"{index}.json")
    assert get_counters(confirm_runs(tmp_path)) == (1, 22)


def test_environment_variables_with_secret_like_or_computed_names_are_restored(tmp_path):
    setup_source = "N = int(os.environ['NUM_KEYS']) + int(os.getenv('size'.upper() + '_A', 0))"
    (tmp_path / "bench.py").write_text(HEADER + setup_source + JITTED_CASE_SOURCE)
    save_run(tmp_path, "1.json", NUM_KEYS="1")
    save_run(tmp_path, "2.json", NUM_KEYS="20", SIZE_A="2")
    assert get_counters(confirm_runs(tmp_path, NUM_KEYS="5", SIZE_A="7")) == (1, 22)


@pytest.mark.parametrize(
    ("setup_source", "message"),
    [
        ("N = float(open('{}/m' + '.mtx').read().split()[-1])", "m.mtx has changed since"),
        (READ_MATRIX_TEMPLATE.format("'{}/m' + '.mtx'"), "run in its captured values and program"),
        (READ_MATRIX_TEMPLATE.format("'m' + '.mtx'"), "m.mtx is newer than that run"),
    ],
    ids=["absolute path", "absolute path and native reader", "computed name and native reader"],
)
def test_unrestorable_change_exits_with_2_and_names_cause(tmp_path, setup_source, message):
    save_versions(
        tmp_path, setup_source.format(tmp_path), lambda n: {"m.mtx": MATRIX_TEMPLATE.format(n)}
    )
    result = confirm_runs(tmp_path, "--fail-above=10")
    assert (result.returncode, result.stdout) == (2, "")
    assert "cannot restore 1.json" in result.stderr and message in result.stderr


def test_change_undetected_by_digests_fails_gate_against_saved_times(tmp_path):
    setup_source = READ_MATRIX_TEMPLATE.format(f"'{tmp_path}/m' + '.mtx'")
    case_source = (
        "\njb.register(lambda: jb.Case(lambda: time.sleep(N * N / 5000), jit=False), name='f')"
    )
    save_versions(
        tmp_path, setup_source, lambda n: {"m.mtx": MATRIX_TEMPLATE.format(n / 2)}, case_source
    )
    result = confirm_runs(tmp_path, "--fail-above=100")
    assert (result.returncode, "no digest shows" in result.stderr) == (2, True)
    report = json.loads(result.stdout)
    assert (report["counts"], report["gate"]["passed"]) == ({"inconclusive": 1}, False)


def test_nonreproducible_inputs_are_timed_but_not_marked_identical(tmp_path):
    cases = """
from pathlib import Path
generator = np.random.default_rng(0)
jb.register(lambda: jb.Case(jnp.sin, generator.random(4, np.float32)), name="first")
jb.register(lambda: jb.Case(jnp.sin, generator.random(4, np.float32)), name="second")
jb.register(lambda: jb.Case(jnp.sin, np.random.random(4).astype(np.float32)), name="unseeded")
jb.register(lambda: jb.Case(jnp.sin, np.ones(4, np.float32)), name="seeded")
jb.register(lambda: jb.Case(str, Path(__file__), jit=False), name="path")
"""
    (tmp_path / "bench.py").write_text(HEADER + cases)
    save_run(tmp_path, "1.json")
    flags = ["--before=saved:1.json", "--benchmark_filter=-first", "--tolerance=900"]
    result = run_jaxbench("ab", "bench.py", *flags, "--format=json", cwd=tmp_path)
    assert result.stdout, result.stderr
    cases = json.loads(result.stdout)["paired"]["cases"]
    assert [case["name"] for case in cases if case["is_identical"]] == ["seeded"]
    assert all(case["visits"] for case in cases)


def test_cache_excludes_secrets_and_changed_secret_is_reported(tmp_path):
    setup_source = """
URL, TEXTS = os.environ["DATABASE_URL"], [
    open(path).read() for path in (".env", "private", "a.yaml")
]
N = len(URL)
UNUSED = "login.json", {**os.environ}
"""
    files = {".env": "A=dotenv-value", "private": "mode-value", "a.yaml": "password: yaml-value"}
    write_files(
        tmp_path,
        files | {"bench.py": HEADER + setup_source + JITTED_CASE_SOURCE, "login.json": "a-value"},
    )
    (tmp_path / "private").chmod(0o600)
    url = "postgres://me:url-value@example.invalid/db"
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "DATABASE_URL": url}
    save_run(tmp_path, "1.json", **env)
    save_run(tmp_path, "2.json", "--", "--token", "argument-value", **env)
    archives = [zipfile.ZipFile(path) for path in (tmp_path / "cache").rglob("*.zip")]
    contents = [archive.read(name) for archive in archives for name in archive.namelist()]
    assert len(archives) == 2 and not any(b"-value" in content for content in contents)
    run_files = ("1.json", "1.json")
    assert get_counters(confirm_runs(tmp_path, run_files=run_files, **env)) == (len(url), len(url))
    # The bench file copies all of `os.environ`, which does not count as reading each variable.
    assert not any(b"PYTEST_CURRENT_TEST" in content for content in contents)
    result = confirm_runs(tmp_path, run_files=run_files, **env | {"DATABASE_URL": url + "2"})
    assert (result.returncode, "variable DATABASE_URL has changed" in result.stderr) == (2, True)
    (tmp_path / ".env").write_text("A=other")
    result = confirm_runs(tmp_path, run_files=run_files, **env)
    assert (result.returncode, ".env has changed" in result.stderr) == (2, True)


def test_unwritable_cache_is_reported_by_run_and_confirm(tmp_path):
    write_files(
        tmp_path, {"bench.py": HEADER + "N = 1" + JITTED_CASE_SOURCE, "cache/jaxbench/sources": ""}
    )
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert "cannot save this run's code in the cache" in save_run(tmp_path, "1.json", **env).stderr
    result = confirm_runs(tmp_path, run_files=("1.json", "1.json"), **env)
    assert (result.returncode, "the cache could not store it" in result.stderr) == (2, True)
    assert "version" not in result.stderr


def test_restored_script_stays_executable(tmp_path):
    (tmp_path / "size.sh").touch(0o755)
    setup_source = "import subprocess; N = int(subprocess.check_output('./size.sh'))"
    save_versions(tmp_path, setup_source, lambda n: {"size.sh": f"#!/bin/sh\necho {n}"})
    assert get_counters(confirm_runs(tmp_path)) == (1, 22)


def test_child_process_never_imports_working_tree_of_editable_install(tmp_path):
    project, python = tmp_path / "project", tmp_path / "env/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    [site_packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (site_packages / "project.pth").write_text(f"{project}/src\n{sysconfig.get_path('purelib')}\n")
    package_source = "open(__file__ + '.out', 'w').write('written'); print({})"
    setup_source = (
        "import subprocess; N = int(subprocess.check_output([sys.executable, '-c', 'import lib']))"
    )
    create_commit(
        project,
        "a",
        {
            "bench.py": HEADER + setup_source + JITTED_CASE_SOURCE,
            "src/lib/__init__.py": package_source.format(1),
        },
    )
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}

    def run_command(*arguments):
        command = [python, "-m", "jaxbench", *arguments]
        return subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)

    assert run_command("run", "bench.py", "--benchmark_out=1.json").returncode == 0
    (output_path := project / "src/lib/__init__.py.out").write_text("original")
    confirm_arguments = [
        "compare",
        "1.json",
        "1.json",
        "--confirm",
        "--format=json",
        "--tolerance=900",
    ]
    assert get_counters(run_command(*confirm_arguments)) == (1, 1)
    (project / "src/lib/__init__.py").write_text(package_source.format(22))
    result = run_command(*confirm_arguments)
    assert (result.returncode, "__init__.py is newer than" in result.stderr) == (2, True)
    assert output_path.read_text() == "original"


def test_saved_side_is_accepted_when_filter_changes_memoized_random_data(tmp_path):
    cases_source = """
import functools
generator = np.random.default_rng(0)
get_data = functools.cache(lambda n: generator.random(n, np.float32))
jb.register(jb.args_product(n=[4, 8])(lambda n: jb.Case(jnp.sin, get_data(n))), name="f")
"""
    (tmp_path / "bench.py").write_text(HEADER + cases_source)
    save_run(tmp_path, "1.json")
    flags = ["--before=saved:1.json", "--benchmark_filter=n:8", "--tolerance=900"]
    result = run_jaxbench("ab", "bench.py", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_file_too_large_to_cache_is_accepted_only_if_unchanged(tmp_path):
    (data_path := tmp_path / "data").write_text("7")
    os.truncate(data_path, LARGE_FILE_BYTES + 1)
    (tmp_path / "bench.py").write_text(
        HEADER + "N = int(open('data').read(1))" + JITTED_CASE_SOURCE
    )
    save_run(tmp_path, "1.json")
    assert get_counters(confirm_runs(tmp_path, run_files=("1.json", "1.json"))) == (7, 7)
    with data_path.open("r+") as file:
        file.write("8")
    result = confirm_runs(tmp_path, run_files=("1.json", "1.json"))
    assert (result.returncode, "data has changed, and was too large" in result.stderr) == (2, True)
