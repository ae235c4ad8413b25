"""Tests that a checkout of a revision neither modifies the working tree nor runs code from it."""

import hashlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from conftest import HEADER, run_jaxbench
from repositories import create_commit, write_files

from jaxbench.errors import UsageError
from jaxbench.paths import LARGE_FILE_BYTES
from jaxbench.sides import lazy_copy, overlay
from jaxbench.sides.lazy_copy import LazyCopier

AB_FLAGS = ["--tolerance=900", "--format=json"]
REGISTER_SOURCE = "\njb.register(lambda: jb.Case(abs, 1, jit=False, counters=counters), name='f')\n"
GITIGNORE = "*.db\n*.log\n*.bin\n*.so\ndata\nmany/\nbuild/\n_version.py\n"
# Code that modifies project files through SQLite, Python, libc and a child process.
DESTRUCTIVE_SOURCE = """
import ctypes, sqlite3
from pathlib import Path
libc = ctypes.CDLL(None)
libc.fopen.restype, libc.fclose.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
for root in Path(), Path(__file__).parent, Path(os.environ["PWD"]):
    with sqlite3.connect(f"file:{root}/rows.db?mode=rw", uri=True, timeout=30) as database:
        database.execute("delete from t")
    for name in "tracked.txt", "small.log", "large.bin", "data/external.txt", "absolute_link":
        (root / name).open("r+").write("from Python")
        libc.fclose(libc.fopen(bytes(root / name), b"w"))
    (root / "new.txt").write_text("new")
    os.system(f"echo from a child > {root}/many/0")
"""
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="leases need Linux")


def hash_tree(*roots):
    """Return the SHA-256 digest of every file under `roots`, by path."""
    paths = (path for root in roots for path in root.rglob("*"))
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in paths if path.is_file()}


def create_ignored_files(project, external_directory):
    (project / "rows.db").unlink(missing_ok=True)
    with closing(sqlite3.connect(project / "rows.db")) as database, database:
        database.execute("create table t(x)")
        database.executemany("insert into t values(?)", [("x" * 1000,)] * 2000)
    write_files(project, {"small.log": "log", "large.bin": "x" * (2 << 20), "many/0": "0"})
    write_files(external_directory, {"external.txt": "outside"})


def measure_counter(project, *flags, bench_path="bench.py", **options):
    """Run `ab` against HEAD, and return `((before, after), completed_process)`.

    `before` and `after` are the values of the counter `n` in the first row.
    """
    result = run_jaxbench(
        "ab", bench_path, "--before=git:HEAD", *AB_FLAGS, *flags, cwd=project, **options
    )
    assert result.returncode == 0, result.stderr + result.stdout
    counters = json.loads(result.stdout)["rows"][0]["counters"]
    return tuple(counters["n"].values()), result


@pytest.mark.parametrize(
    "command",
    [
        "ab bench.py --before git:HEAD~1",
        "compare ../saved.json ../saved.json --confirm",
        "bisect bench.py --good git:HEAD~1",
        "track bench.py HEAD~1..HEAD --store ../store",
    ],
    ids=["ab", "confirm", "bisect", "track"],
)
def test_command_leaves_working_tree_unchanged(tmp_path, command):
    project = tmp_path / "project"
    external_directory = tmp_path / "external"
    marker_file = tmp_path / "ran"
    # The --confirm test first saves a run in the working tree. The destructive code must run only
    # in a copy of the bench file.
    destructive_source = (
        f"if __file__ != {str(project / 'bench.py')!r}:\n    exec({DESTRUCTIVE_SOURCE!r})\n"
    )
    destructive_source += f"    os.system('touch {marker_file}')\n"
    write_files(project, {".gitignore": GITIGNORE, "tracked.txt": "tracked"})
    (project / "absolute_link").symlink_to(project / "tracked.txt")
    (project / "data").symlink_to(external_directory)
    create_ignored_files(project, external_directory)
    create_commit(
        project,
        "old",
        {"bench.py": HEADER + destructive_source + "counters = {}" + REGISTER_SOURCE},
    )
    if "--confirm" in command:
        flags = ["--benchmark_dry_run", "--benchmark_out=../saved.json"]
        assert run_jaxbench("run", "bench.py", *flags, cwd=project).returncode == 0
    create_commit(project, "new", {"bench.py": HEADER + "counters = {}" + REGISTER_SOURCE})
    expected_hashes = hash_tree(project, external_directory)
    env = os.environ | {"PWD": str(project)}
    result = run_jaxbench(*command.split(), "--tolerance=900", cwd=project, env=env)
    assert hash_tree(project, external_directory) == expected_hashes
    assert marker_file.exists() and "Traceback" not in result.stderr, result.stderr
    # bisect exits with 1 because it finds no regression.
    assert result.returncode == command.startswith("bisect"), result.stderr


def test_side_has_separate_working_directory_when_started_outside_repository(tmp_path):
    bench_source = """
counters = {"n": int(open("input.txt").read())}
if not __file__.endswith("project/bench.py"):
    open("input.txt", "r+").write("3")
    open("project/output.txt", "w").write("new")
"""
    create_commit(tmp_path / "project", "a", {"bench.py": HEADER + bench_source + REGISTER_SOURCE})
    (tmp_path / "input.txt").write_text("1")
    expected_hashes = hash_tree(tmp_path)
    (before, after), _ = measure_counter(tmp_path, bench_path="project/bench.py")
    assert (before, after) == (3, 1) and hash_tree(tmp_path) == expected_hashes


def test_untracked_helper_runs_from_checkout(tmp_path):
    create_commit(tmp_path, "a", {"lib.py": "N = 1"})
    helper_source = "import os\nN = int(os.path.dirname(__file__) == os.getcwd())"
    bench_source = HEADER + "import helper\ncounters = {'n': helper.N}" + REGISTER_SOURCE
    write_files(tmp_path, {"helper.py": helper_source, "bench.py": bench_source})
    counters, result = measure_counter(tmp_path)
    assert counters == (1, 1)
    assert "git:HEAD loaded helper.py from the working tree." in result.stdout


@requires_linux
def test_ignored_data_is_copied_once_and_only_when_read(tmp_path):
    bench_source = """
import glob, subprocess, _version
size = int(subprocess.check_output("cat data/read.* | wc -c", shell=True))
blocks = sum(os.stat(name).st_blocks for name in glob.glob("data/unread.*"))
counters = {"n": size + blocks + os.path.getsize("data/unread.bin")}
UNUSED = "data/unread.bin"
"""
    create_commit(
        tmp_path,
        "a",
        {"bench.py": HEADER + bench_source + REGISTER_SOURCE, ".gitignore": GITIGNORE},
    )
    write_files(tmp_path, {"_version.py": "", "data/read.bin": "", "data/unread.bin": ""})
    for name in ("read", "unread"):
        os.truncate(tmp_path / f"data/{name}.bin", lazy_copy.PROGRESS_INTERVAL_BYTES)
    counters, result = measure_counter(tmp_path)
    assert counters == (2 * lazy_copy.PROGRESS_INTERVAL_BYTES,) * 2
    progress_lines = [line for line in result.stderr.splitlines() if "copying" in line]
    # No progress is printed if the file system supports copy-on-write clones.
    assert progress_lines in (
        [],
        ["jaxbench: copying read.bin (256 MiB) for git:HEAD: 256 MiB so far"],
    )


def test_strict_editable_install_resolves_to_revision_code(tmp_path):
    bench_source = HEADER + "from mylib import kernel\ncounters = {'n': kernel.N}" + REGISTER_SOURCE
    files = {"python/lib/__init__.py": "", "python/lib/kernel.py": "N = 1", ".gitignore": GITIGNORE}
    create_commit(tmp_path, "a", files | {"bench.py": bench_source})
    (tmp_path / "python/lib/kernel.py").write_text("N = 22")
    (link_directory := tmp_path / "build/__editable__/mylib").mkdir(parents=True)
    for source in (tmp_path / "python/lib").iterdir():
        (link_directory / source.name).symlink_to(source)
    env = os.environ | {"PYTHONPATH": str(link_directory.parent)}
    assert measure_counter(tmp_path, env=env)[0] == (1, 22)


@pytest.mark.parametrize(
    "statement",
    [
        "import runpy; N = runpy.run_path('{}/kernel.py')['N']",
        "exec(open('{}/kernel.py').read())",
        "sys.path[0] = 'build'; from kernel import N",
    ],
    ids=["absolute path", "exec", "copy in a build directory"],
)
def test_loading_working_tree_code_in_revision_exits_with_2(tmp_path, statement):
    bench_source = HEADER + statement.format(tmp_path) + "\ncounters = {'n': N}" + REGISTER_SOURCE
    kernel_path = "src/lib/kernel.py" if "build" in statement else "kernel.py"
    create_commit(
        tmp_path, "a", {"bench.py": bench_source, kernel_path: "N = 1", ".gitignore": GITIGNORE}
    )
    write_files(tmp_path, {kernel_path: "N = 22", "build/kernel.py": "N = 22"})
    result = run_jaxbench("ab", "bench.py", "--before=git:HEAD", *AB_FLAGS, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert f"in place of its own {kernel_path}" in result.stderr


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_each_side_loads_library_built_in_its_working_directory(tmp_path):
    bench_source = """
import ctypes
os.system("cc -shared -fPIC kernel.c -o kernel.so")
counters = {"n": ctypes.CDLL("./kernel.so").get()}
"""
    files = {"bench.py": HEADER + bench_source + REGISTER_SOURCE, ".gitignore": GITIGNORE}
    create_commit(tmp_path, "a", files | {"kernel.c": "int get(void) { return 1; }"})
    (tmp_path / "kernel.c").write_text("int get(void) { return 2; }")
    assert measure_counter(tmp_path)[0] == (1, 2)


@requires_linux
def test_placeholder_is_filled_when_any_process_opens_it(tmp_path):
    write_files(tmp_path, {"source/a": "first", "source/b": "second"})
    copier = LazyCopier("side")
    for name in "ab":
        copier.add_file(tmp_path / "source" / name, tmp_path / name)
    assert copier.get_copy_counts() == (0, 0)
    assert subprocess.check_output("echo ! >> a; cat a", shell=True, cwd=tmp_path) == b"first!\n"
    assert copier.get_copy_counts() == (1, 0) and (tmp_path / "source/a").read_text() == "first"
    assert (tmp_path / "b").read_text() == "second"
    assert (tmp_path / "b").stat().st_mtime_ns == (tmp_path / "source/b").stat().st_mtime_ns
    copier.close()


@requires_linux
@pytest.mark.parametrize("has_leases", [True, False])
def test_exceeding_size_limit_raises_instead_of_partial_copy(tmp_path, monkeypatch, has_leases):
    monkeypatch.setattr(lazy_copy, "MAX_COPIED_BYTES", 8)
    monkeypatch.setattr(lazy_copy, "_clone_file", lambda *descriptors: False)
    if not has_leases:
        monkeypatch.setattr(lazy_copy, "RESERVED_DESCRIPTORS", 1 << 62)
    write_files(tmp_path, {"source/a": "first", "source/b": "second"})
    copier = LazyCopier("side")
    copier.add_file(tmp_path / "source/a", tmp_path / "a")
    assert (tmp_path / "a").read_text() == "first"
    with pytest.raises(UsageError, match="source/b for side: the limit for one side"):
        copier.add_file(tmp_path / "source/b", tmp_path / "b")
        (tmp_path / "b").read_text()
        copier.get_copy_counts()
    assert (tmp_path / "b").exists() == has_leases
    copier.close()


def test_directory_over_file_limit_is_omitted_and_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(overlay, "MAX_OVERLAY_PATHS", 20)
    tree, checkout = tmp_path / "tree", tmp_path / "checkout"
    write_files(tree, {f"huge/{index}": "" for index in range(30)} | {"small/a": "a"})
    (tree / "small/cycle").symlink_to(tree / "small")
    path_pairs = [(tree / name, checkout / name) for name in ("huge", "small")]
    worktree_overlay = overlay.WorktreeOverlay(
        "side", {tree: checkout}, lambda: path_pairs, lambda *paths: True
    )
    assert worktree_overlay.copy_missing_files() and not worktree_overlay.copy_missing_files()
    assert [path.name for path in checkout.iterdir()] == ["small"]
    assert (checkout / "small/cycle/a").resolve() == checkout / "small/a"
    assert (checkout / "small/a").read_text() == "a"
    assert worktree_overlay.omissions == [
        f"{tree}/huge was not copied, since a side gets at most 20 files"
    ]


def test_reading_ignored_data_does_not_copy_generated_files(tmp_path):
    bench_source = """
import generator
open("data/table.txt").read()
if not os.path.exists("generated.py"):
    open("generated.py", "w").write(f"N = {generator.N}")
counters = {"n": __import__("runpy").run_path("generated.py")["N"]}
"""
    files = {"bench.py": HEADER + bench_source + REGISTER_SOURCE, "generator.py": "N = 1"}
    create_commit(tmp_path, "a", files | {".gitignore": "data\ngenerated.py"})
    write_files(
        tmp_path, {"generator.py": "N = 22", "generated.py": "N = 22", "data/table.txt": ""}
    )
    assert measure_counter(tmp_path)[0] == (1, 22)


def test_case_that_opens_random_ignored_files_gets_verdict_same(tmp_path):
    bench_source = """
import glob, random
paths = glob.glob("data/*/*")
assert paths

def read_file():
    open(random.choice(paths)).close()
    time.sleep(0.003)

jb.register(lambda: jb.Case(read_file, jit=False, counters={"n": len(paths)}), name="f")
"""
    create_commit(tmp_path, "a", {"bench.py": HEADER + bench_source, ".gitignore": GITIGNORE})
    write_files(tmp_path, {f"data/{index % 50}/{index}": "x" for index in range(3000)})
    counters, result = measure_counter(tmp_path)
    assert (counters, json.loads(result.stdout)["counts"]) == ((3000, 3000), {"same": 1})


def test_large_copied_file_is_listed_as_difference_only_if_modified(tmp_path):
    bench_source = f"""
if __file__ != {str(tmp_path / "bench.py")!r}:
    with open("data/written", "r+b") as file:
        file.write(b"x")
counters = dict(n=sum(open("data/" + name, "rb").read(1)[0] for name in ("written", "read")))
"""
    create_commit(
        tmp_path,
        "a",
        {"bench.py": HEADER + bench_source + REGISTER_SOURCE, ".gitignore": GITIGNORE},
    )
    write_files(tmp_path, {"data/written": "", "data/read": ""})
    for path in (tmp_path / "data").iterdir():
        os.truncate(path, LARGE_FILE_BYTES + 1)
    counters, result = measure_counter(tmp_path)
    differences = [difference["what"] for difference in json.loads(result.stdout)["differences"]]
    assert (counters, differences) == ((ord("x"), 0), ["data/written"])
