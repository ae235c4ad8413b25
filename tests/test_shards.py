"""Tests of `--shard`, `merge` and `--resume`."""

import json
import os
import random
import subprocess
import sys

import pytest
from conftest import run_jaxbench, write_bench

from jaxbench.engine.selection import assign_shard
from jaxbench.protocol import CaseDescriptor
from jaxbench.results.origin import Origin

GRID_SOURCE = """
import google_benchmark as gb

@jb.register
@jb.args_product(impl=["a", "b"], n=[1, 2])
def variants(impl, n):
    if (impl, n) == ("b", 2):
        raise jb.Skip("unsupported")
    return jb.Case(abs, n, jit=False, counters={"n": n})

@gb.register
@gb.option.dense_range(1, 3)
@gb.option.complexity(gb.oN)
def complexity_fit(state):
    while state:
        pass
    state.complexity_n = state.range(0)
"""
MIN_TIME_FLAG = "--benchmark_min_time=3x"


def parse_stable_fields(text):
    """Parse the JSON results in `text`, and return the rows without keys that vary between runs."""
    varying_keys = (
        "real_time",
        "cpu_time",
        "jaxbench",
        "rms",
        "real_coefficient",
        "cpu_coefficient",
    )
    rows = json.loads(text)["benchmarks"]
    return [{key: row[key] for key in row if key not in varying_keys} for row in rows]


@pytest.fixture(scope="module")
def shard_directory(tmp_path_factory):
    """Return a directory that holds bench.py and the results of its four shards."""
    directory = tmp_path_factory.mktemp("shards")
    write_bench(directory / "bench.py", GRID_SOURCE)
    for index in range(1, 5):
        flags = [MIN_TIME_FLAG, f"--shard={index}/4", f"--benchmark_out={index}.json"]
        result = run_jaxbench("run", "bench.py", *flags, cwd=directory)
        assert result.returncode == 0, result.stderr
    assert "holds none of the cases" in result.stderr
    return directory


def test_merged_shards_match_unsharded_run(shard_directory):
    merge_result = run_jaxbench(
        "merge", "3.json", "4.json", "1.json", "2.json", cwd=shard_directory
    )
    unsharded_result = run_jaxbench(
        "run", "bench.py", MIN_TIME_FLAG, "--benchmark_format=json", cwd=shard_directory
    )
    assert parse_stable_fields(merge_result.stdout) == parse_stable_fields(unsharded_result.stdout)
    assert len(parse_stable_fields(unsharded_result.stdout)) == 9
    rank_result = run_jaxbench("rank", "-", input=merge_result.stdout)
    assert rank_result.returncode == 0, rank_result.stderr


def make_context_edit(*key_path, value):
    """Return a function that sets `key_path` to `value` in a document's jaxbench context."""

    def edit_context(document):
        section = document["context"]["jaxbench"]
        for key in key_path[:-1]:
            section = section[key]
        section[key_path[-1]] = value

    return edit_context


@pytest.mark.parametrize(
    ("file_stems", "edit_document", "message"),
    [
        ("1 3", None, "shards 2/4, 4/4 are missing"),
        ("1 2 x 3 4", None, "shard 2/4 is repeated (2.json, x.json)"),
        ("1 x 3 4", make_context_edit("origin", "shard", value=[2, 5]), "the number of shards"),
        ("1 x 3 4", make_context_edit("origin", "selection", value="0"), "the selected cases"),
        (
            "1 x 3 4",
            make_context_edit("origin", "conditions", "--cores", value=1),
            "--cores (unset against 1)",
        ),
        ("1 x 3 4", make_context_edit("origin", "code", "package jax", value="0"), "package jax ("),
        (
            "1 x 3 4",
            make_context_edit("versions", "jax", value="9"),
            "shard 2/4 (x.json) does not match",
        ),
        ("1 x 3 4", make_context_edit("device", "kind", value="T4"), "against T4"),
        (
            "1 x 3 4",
            make_context_edit("origin", "is_finished", value=False),
            "(x.json) is unfinished",
        ),
        ("1 x 3 4", make_context_edit("origin", value=None), "x.json is not a shard"),
        ("1 x 3 4", lambda document: document["benchmarks"].pop(), "is missing its row"),
    ],
)
def test_merge_rejects_inconsistent_shards_and_names_cause(
    shard_directory, file_stems, edit_document, message
):
    document = json.loads((shard_directory / "2.json").read_text())
    if edit_document:
        edit_document(document)
    (shard_directory / "x.json").write_text(json.dumps(document))
    result = run_jaxbench(
        "merge", *(f"{stem}.json" for stem in file_stems.split()), cwd=shard_directory
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("shard", ["0/4", "5/4", "1", "a/b", "1/9999999"])
def test_invalid_shard_flag_is_rejected(shard):
    result = run_jaxbench("run", "linalg", "--shard", shard)
    assert (result.returncode, "--shard" in result.stderr) == (2, True)


def test_shards_partition_grid_evenly_and_keep_variants_together():
    rng = random.Random(0)
    for _ in range(100):
        shard_count, size_count = rng.randint(1, 9), rng.randint(1, 30)
        grid_points = [{"n": str(n), "impl": impl} for impl in "ab" for n in range(size_count)]
        cases = [
            CaseDescriptor("f/n:{n}/impl:{impl}".format(**point), "f", point)
            for point in grid_points
        ]
        origins = [Origin({}, [index + 1, shard_count]) for index in range(shard_count)]
        for origin in origins:
            assign_shard(cases, origin)
        index_sets = [set(origin.positions.values()) for origin in origins]
        assert sorted(case_index for indices in index_sets for case_index in indices) == list(
            range(len(cases))
        )
        assert max(map(len, index_sets)) - min(map(len, index_sets)) <= 2
        assert all(
            (case_index + size_count) % len(cases) in indices
            for indices in index_sets
            for case_index in indices
        )


# The worker kills the jaxbench process during the second setup of the case n:8.
KILL_PARENT_SOURCE = """
@jb.register
@jb.args_product(n=range(12))
def f(n):
    import helper

    with open("log", "a") as log:
        print(n, file=log)
    if open("log").read().split().count(str(n)) == 2 and n == 8:
        time.sleep(0.5)
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(9)
    return jb.Case(abs, n, jit=False)
"""


def test_resume_after_kill_neither_loses_nor_repeats_rows(bench, tmp_path):
    (tmp_path / "helper.py").write_text("")
    output_path, journal_path = tmp_path / "out.json", tmp_path / "out.json.journal"
    flags = [
        bench(KILL_PARENT_SOURCE),
        MIN_TIME_FLAG,
        "--benchmark_repetitions=2",
        "--benchmark_out=out.json",
    ]

    def run_bench(*extra_flags, **kwargs):
        return run_jaxbench("run", *flags, *extra_flags, cwd=tmp_path, **kwargs)

    assert run_bench().returncode == -9
    saved_rows = json.loads(journal_path.read_text().rstrip(",") + "]}")["benchmarks"]
    assert len(saved_rows) == 12 + 8
    with journal_path.open("a") as file:
        file.write('\n    {\n      "name": "f/n:8",\n      "fam')  # simulate a partial write

    (tmp_path / "helper.py").write_text("edited = True")
    assert "differ in helper.py" in run_bench("--resume").stderr
    (tmp_path / "helper.py").write_text("")
    assert "--no-check (false against true)" in run_bench("--resume", "--no-check").stderr
    x64_result = run_bench("--resume", env=os.environ | {"JAX_ENABLE_X64": "1"})
    assert (x64_result.returncode, "jax_enable_x64" in x64_result.stderr) == (2, True)

    result = run_bench("--resume")
    assert result.returncode == 0, result.stderr
    rows = json.loads(output_path.read_text())["benchmarks"]
    assert all(row in rows for row in saved_rows)
    assert (
        len(rows)
        == 12 * (2 + 4)
        == sum(line.startswith("f/") for line in result.stdout.splitlines())
    )
    assert (tmp_path / "log").read_text().split()[21:] == ["8", "9", "10", "11"]
    assert not journal_path.exists()
    assert "is complete" in run_bench("--resume").stderr
    assert json.loads(output_path.read_text())["benchmarks"] == rows


def test_resume_rejects_invalid_or_unspecified_output_file(bench, tmp_path):
    (tmp_path / "out.json").write_text("existing text")
    result = run_jaxbench(
        "run", bench(GRID_SOURCE), "--resume", "--benchmark_out", tmp_path / "out.json"
    )
    assert (result.returncode, (tmp_path / "out.json").read_text()) == (2, "existing text")
    assert "needs --benchmark_out" in run_jaxbench("run", "linalg", "--resume").stderr


PAIRED_SOURCE = """
NEW = __file__.endswith("new.py")
jb.register(lambda: jb.Case(time.sleep, 0.01 if NEW else 0.001, jit=False), name="slower")
jb.register(lambda: jb.Case(lambda: 1 / (not NEW), jit=False), name="failure")
"""


def test_sharded_ab_resumes_killed_shard_and_merges(bench, tmp_path):
    def build_arguments(index):
        shard_flags = [f"--shard={index}/3", f"--save={index}.json", "--resume", "--format=json"]
        return ["ab", str(bench_file), "--after=file:new.py", "--fail-above=50", *shard_flags]

    bench(PAIRED_SOURCE, "new.py")
    bench_file, env = bench(PAIRED_SOURCE), os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-m", "jaxbench", *build_arguments(1)], cwd=tmp_path, env=env
    ) as process:
        while not (tmp_path / "1.json").exists():
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.1)
        process.kill()
    [checkpointed_case] = json.loads((tmp_path / "1.json").read_text())["paired"]["cases"]
    assert "is unfinished" in run_jaxbench("merge", "1.json", cwd=tmp_path).stderr
    assert (
        "--tolerance (0.02"
        in run_jaxbench(*build_arguments(1), "--tolerance=5", cwd=tmp_path).stderr
    )

    results = [run_jaxbench(*build_arguments(index), cwd=tmp_path) for index in (1, 2, 3)]
    assert [result.returncode for result in results] == [1, 1, 0]
    first_report = json.loads(results[0].stdout)
    assert (
        first_report["paired"]["cases"][0]["visits"][: len(checkpointed_case["visits"])]
        == checkpointed_case["visits"]
    )
    assert first_report["paired"]["grid_rows"] == 2

    merge_result = run_jaxbench(
        "merge", "3.json", "2.json", "1.json", "--fail-above=50", cwd=tmp_path
    )
    rows = json.loads(merge_result.stdout)["rows"]
    assert [(row["name"], row["verdict"]) for row in rows] == [
        ("slower", "slower"),
        ("failure", "failed"),
    ]
    assert (merge_result.returncode, rows[0]) == (1, first_report["rows"][0])
