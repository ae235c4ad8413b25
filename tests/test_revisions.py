"""`git:` sides in repositories as people have them."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from functools import partial

import numpy as np
import pytest
from conftest import HEADER, jaxbench
from repositories import commit, git

from jaxbench.sides.git import check_out_commit
from jaxbench.sides.overlay import WorktreeOverlay
from jaxbench.sides.untracked import is_eligible, list_untracked

BENCH = HEADER + "{}\njb.register(lambda: jb.Case(abs, 1, jit=False, counters=seen), name='f')\n"
QUICK = ["--tolerance=900", "--format=json"]


def seen_by_the_sides(folder, *flags, env=None):
    done = jaxbench("ab", "bench.py", "--before=git:HEAD", *QUICK, *flags, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr + done.stdout
    found = json.loads(done.stdout)
    counters = found["rows"][0]["counters"]
    seen = {name: tuple(pair.values()) for name, pair in counters.items() if name != "max_error"}
    return seen, found


def test_files_that_git_does_not_hold_come_from_the_working_tree(tmp_path):
    reads = """
import lib, _version
seen = {"lib": lib.N, "version": _version.N, "small": int(open("small.txt").read())}
seen["large"] = len(np.load("data/large.npy"))
if lib.N == 1:
    np.save("data/large.npy", np.ones(10**6))
open("small.log", "a").write(os.getcwd() + "\\n")
"""
    ignored = "data/\n_version.py\n*.log\n"
    commit(tmp_path, "a", {"bench.py": BENCH.format(reads), "lib.py": "N=1", ".gitignore": ignored})
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/large.npy", np.zeros(10**6))
    (tmp_path / "lib").mkdir()  # the module has become a package, which is not yet added
    files = {"lib/__init__.py": "N=2", "_version.py": "N=3", "small.txt": "4", "small.log": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    seen, found = seen_by_the_sides(tmp_path)
    assert seen == {"lib": (1, 2), "version": (3, 3), "small": (4, 4), "large": (10**6, 10**6)}
    assert sorted(found["warnings"]) == [
        f"git:HEAD loaded {name} from the working tree." for name in ("_version.py", "small.txt")
    ]
    assert not np.load(tmp_path / "data/large.npy").any()
    assert set((tmp_path / "small.log").read_text().split()) == {str(tmp_path)}


@pytest.mark.parametrize(
    ("reads", "seen"),
    [
        ("int(open('plan.txt').read())", (1, 22)),
        ("sum(int(open(name).read()) for name in glob.glob('build/*.txt'))", (7, 7)),
    ],
    ids=["made by its own code", "found by a pattern"],
)
def test_a_side_gets_those_files_only_if_it_needs_some(tmp_path, reads, seen):
    plans = """
import glob, lib
if not os.path.exists("plan.txt"):
    open("plan.txt", "w").write(str(lib.N))
seen = {"n": %s}
"""
    bench = BENCH.format(plans % reads)
    commit(tmp_path, "a", {"bench.py": bench, "lib.py": "N=1", ".gitignore": "*.txt"})
    (tmp_path / "build").mkdir()
    for name, text in {"lib.py": "N=22", "plan.txt": "22", "build/a.txt": "7"}.items():
        (tmp_path / name).write_text(text)
    assert seen_by_the_sides(tmp_path)[0] == {"n": seen}


def test_what_was_built_or_installed_in_the_working_tree_is_not_lent(tmp_path):
    tree, checkout = tmp_path / "tree", tmp_path / "checkout"
    head = commit(tree, "a", {"a.py": ""}).removeprefix("git:")
    for name in ("fast.so", "out/libk.so.1", "out/table.txt", "env/pyvenv.cfg"):
        (tree / name).parent.mkdir(exist_ok=True)
        (tree / name).touch()
    check_out_commit(tree, head, checkout)
    list_missing = partial(list_untracked, tree, checkout, False)
    overlay = WorktreeOverlay("a", {tree: checkout}, list_missing, partial(is_eligible, tree))
    assert overlay.supply_files() and list(overlay.sources) == [checkout / "out/table.txt"]


@pytest.fixture
def installed(tmp_path):
    """A project under python/, and a copy of its first commit as `pip install .` leaves one."""
    project, packages = tmp_path / "project", tmp_path / "env" / "site-packages"
    (project / "python/kernels").mkdir(parents=True)
    bench = BENCH.format("import kernels\nseen = {'n': kernels.N}")
    commit(project, "a", {"bench.py": bench, "python/kernels/__init__.py": "N = 1"})
    shutil.copytree(project / "python", packages)
    (project / "python/kernels/__init__.py").write_text("N = 2")
    return project, packages, os.environ | {"PYTHONPATH": str(packages)}


def test_each_side_runs_its_own_code_past_an_installed_copy(installed):
    project, _, env = installed
    assert seen_by_the_sides(project, env=env)[0] == {"n": (1, 2)}


def test_so_does_a_part_of_a_namespace_package(installed):
    project, packages, env = installed
    for root in (project / "python", packages):
        (root / "corp").mkdir()
        (root / "kernels").rename(root / "corp/kernels")
    (packages / "corp/other.py").write_text("M = 10")
    bench = "from corp import kernels, other\nseen = {'n': kernels.N + other.M}"
    commit(project, "b", {"bench.py": BENCH.format(bench)})
    (project / "python/corp/kernels/__init__.py").write_text("N = 33")
    assert seen_by_the_sides(project, env=env)[0] == {"n": (12, 43)}


def test_an_installed_copy_with_no_source_of_that_name_is_refused(installed):
    project, packages, env = installed
    git(project, "mv", "python/kernels", "python/source")
    commit(project, "the build renames it", {})
    (about := packages / "kernels-1.dist-info").mkdir()
    (about / "RECORD").write_text("kernels/__init__.py,,\n")
    (about / "direct_url.json").write_text(json.dumps({"url": project.as_uri(), "dir_info": {}}))
    done = jaxbench("ab", "bench.py", "--before=git:HEAD", cwd=project, env=env)
    assert (done.returncode, "--build" in done.stderr) == (2, True)


def with_submodule(tmp_path):
    commit(tmp_path / "dep", "a", {"dep.py": "N = 1"})
    bench = BENCH.format("from old import dep\nseen = {'n': dep.N}")
    commit(project := tmp_path / "project", "a", {"bench.py": bench})
    git(project, "-c", "protocol.file.allow=always", "submodule", "-q", "add", "../dep", "old")
    return project, commit(project, "add it", {}).removeprefix("git:")


@pytest.mark.parametrize("change", [("mv", "old", "new"), ("rm", "-q", "old")])
def test_a_submodule_that_has_moved_or_gone_is_checked_out(tmp_path, change):
    project, head = with_submodule(tmp_path)
    git(project, *change)
    assert check_out_commit(project, head, tmp_path / "copy") == []
    assert (tmp_path / "copy/old/dep.py").read_text() == "N = 1"


def test_a_submodule_that_was_never_fetched_is_named(tmp_path):
    git(tmp_path, "clone", "-q", with_submodule(tmp_path)[0], "clone")
    done = jaxbench("ab", "bench.py", "--before=git:HEAD", cwd=tmp_path / "clone")
    assert (done.returncode, "the submodule old is empty" in done.stderr) == (2, True)


def test_links_out_of_the_repository_and_lfs_files(tmp_path):
    tree, copy = tmp_path / "tree", tmp_path / "deep" / "copy"
    tree.mkdir()
    (tmp_path / "outside.py").write_text("outside")
    (tree / "out.py").symlink_to("../outside.py")
    (tree / "in.py").symlink_to("own.py")
    hashes = {name: hashlib.sha256(name.encode()).hexdigest() for name in ("kept", "here", "lost")}
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 4\n"
    files = {f"{name}.bin": pointer.format(oid) for name, oid in hashes.items()}
    head = commit(tree, "a", files | {"own.py": "old", ".gitattributes": "*.bin filter=lfs\n"})
    store = tree / ".git/lfs/objects" / hashes["kept"][:2] / hashes["kept"][2:4]
    store.mkdir(parents=True)
    (store / hashes["kept"]).write_text("kept")
    for name, text in {"here.bin": "here", "lost.bin": "a later version", "own.py": "new"}.items():
        (tree / name).write_text(text)
    [gap] = check_out_commit(tree, head.removeprefix("git:"), copy)
    assert "lost.bin is in Git LFS" in gap and not (copy / "lost.bin").exists()
    texts = [(copy / name).read_text() for name in ("out.py", "in.py", "kept.bin", "here.bin")]
    assert texts == ["outside", "old", "kept", "here"]


@pytest.mark.parametrize("has_init", [True, False])
def test_a_bench_file_with_relative_imports(tmp_path, has_init):
    (tmp_path / "pkg/benches").mkdir(parents=True)
    bench = BENCH.format("from ..lib import seen\nimport pkg.lib\nassert pkg.lib.seen is seen")
    files = {"pkg/lib.py": "seen = {'n': 1}", "pkg/benches/bench.py": bench + "jb.main()"}
    inits = {"pkg/__init__.py": "", "pkg/benches/__init__.py": ""} if has_init else {}
    commit(tmp_path, "a", files | inits)
    command = [sys.executable, "-m", "pkg.benches.bench", "--benchmark_dry_run"]
    assert "n=1" in subprocess.check_output(command, cwd=tmp_path, text=True)
    if has_init:
        (tmp_path / "pkg/lib.py").write_text("seen = {'n': 22}")
        assert seen_by_the_sides(tmp_path / "pkg/benches")[0] == {"n": (1, 22)}


def test_a_suite_runs_in_a_clone_that_is_not_installed(tmp_path):
    root = os.path.dirname(os.path.dirname(__file__))  # noqa: PTH120
    shutil.copytree(f"{root}/jaxbench", tmp_path / "clone/jaxbench")
    shutil.copy(f"{root}/bench_linalg.py", tmp_path / "clone")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    for entry in os.scandir(sysconfig.get_path("purelib")):
        if "jaxbench" not in entry.name:
            (packages / entry.name).symlink_to(entry.path)
    command = [tmp_path / "env/bin/python", "bench_linalg.py", "--benchmark_filter=^svd/m:2/n:2$"]
    assert "svd/m:2/n:2 " in subprocess.check_output(command, cwd=tmp_path / "clone", text=True)
