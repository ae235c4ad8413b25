"""Tests of `jaxbench track`, and of `jaxbench history` on the stores that it writes."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from conftest import HEADER, run_jaxbench
from repositories import create_commit, run_git

ROOT = Path(__file__).parent.parent
BENCH_SOURCE = (
    HEADER
    + """
import work

@jb.register
def loop():
    def kernel(x):
        return x + jnp.isnan(jax.lax.fori_loop(0, work.STEPS, lambda _, y: jnp.sin(y), x))
    return jb.Case(kernel, np.ones(512, np.float32))

@jb.register
def conditional_failure():
    assert not work.SHOULD_FAIL
    def kernel(x):
        with jax.ensure_compile_time_eval():  # this program runs only during tracing
            scale = jnp.cos(2.0)
        return scale * x
    return jb.Case(kernel, np.ones(4, np.float32))
"""
)


def make_work_files(iteration_count, should_fail=False):
    """Return work.py, which sets the length of `loop` and whether `conditional_failure` fails."""
    return {"work.py": f"STEPS, SHOULD_FAIL = {iteration_count}, {should_fail}\n"}


def run_track(directory, store, *args):
    return run_jaxbench(
        "track", "bench.py", *args, "--store", store, "--tolerance=30", cwd=directory
    )


def run_history(store, *flags, **kwargs):
    """Run `jaxbench history` on `store`, and return the parsed JSON report."""
    return json.loads(run_jaxbench("history", store, "--format=json", *flags, **kwargs).stdout)


@pytest.fixture(scope="module")
def tracked_repository(tmp_path_factory):
    """Track seven commits, and return the repository directory, the store and the commits."""
    directory, store = tmp_path_factory.mktemp("repository"), tmp_path_factory.mktemp("store")
    files_by_commit = [
        {"bench.py": BENCH_SOURCE} | make_work_files(20),
        {},
        make_work_files(20),
        {"work.py": "import absent_module\n"},
    ]
    files_by_commit += [make_work_files(20, True), make_work_files(200, True), make_work_files(200)]
    commits = [
        create_commit(directory, f"Commit <b>{index}", commit_files)
        for index, commit_files in enumerate(files_by_commit)
    ]
    result = run_track(directory, store, "HEAD~6..", "--every=6")
    assert result.returncode == 0, result.stderr
    return directory, store, commits


def test_commits_within_range_are_measured_only_near_changes(tracked_repository):
    directory, store, commits = tracked_repository
    report = run_history(store, "--tolerance=30")
    [step] = report["changes"]
    assert (step["name"], step["kind"], step["first"]) == ("loop", "step", commits[5])
    assert 1.5 < step["ratio_low"] < step["ratio"] < step["ratio_high"] and not step["command"]
    failures = {entry["side"]: entry["failure"] for entry in report["points"]}
    assert commits[1] not in failures and "No module named 'absent_module'" in failures[commits[3]]
    recovered_case = next(
        entry for entry in report["cases"] if entry["name"] == "conditional_failure"
    )
    assert (recovered_case["verdict"], recovered_case["ratio"], report["warnings"]) == (
        "same",
        1,
        [],
    )
    assert run_git(directory, "status", "--short") == ""


def test_fixed_case_is_compared_with_last_successful_commit(tmp_path):
    directory, store = tmp_path / "repository", tmp_path / "store"
    commits = [
        create_commit(directory, "Work", {"bench.py": BENCH_SOURCE} | make_work_files(count))
        for count in (20, None, 200)
    ]
    assert run_track(directory, store, "HEAD~2..", "--benchmark_filter=loop").returncode == 0
    report = run_history(store, "--fail-above=50")
    assert [(change["before"], change["first"]) for change in report["changes"]] == [
        (commits[0], commits[2])
    ]
    assert not report["gate"]["passed"] and report["cases"][0]["value"]
    report = run_history(store, "--until", commits[1])
    assert report["cases"][0]["note"].startswith(f"since {commits[1][4:16]}: ")
    assert run_history(store, "--until", commits[0], "--fail-above=1")["gate"]["passed"]


def test_stored_commit_is_not_measured_again(tracked_repository):
    directory, store, _ = tracked_repository
    original_entries = sorted(store.iterdir())
    assert "nothing new" in run_track(directory, store, "HEAD~6..HEAD", "--every=6").stderr
    assert sorted(store.iterdir()) == original_entries


def test_gate_uses_cumulative_change_since_revision(tracked_repository):
    directory, store, commits = tracked_repository
    for since, expected_status in ((commits[1], 1), ("HEAD~1", 0), ("no-such", 2)):
        result = run_jaxbench("history", store, "--fail-above=50", "--since", since, cwd=directory)
        assert result.returncode == expected_status, result.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["HEAD..HEAD~2"], "from old to new"),
        (["HEAD~2...HEAD"], "neither a revision nor a range"),
        (["HEAD~5", "--metric=cpu_time"], "another --metric"),
        (["HEAD~5", "--benchmark_filter=lop"], "matches none"),
    ],
)
def test_invalid_arguments_are_reported_and_store_is_unchanged(tracked_repository, args, message):
    directory, store, _ = tracked_repository
    original_entries, result = sorted(store.iterdir()), run_track(directory, store, *args)
    assert result.returncode == 2 and message in result.stderr, result.stderr
    assert sorted(store.iterdir()) == original_entries


def test_concurrent_jobs_update_store_and_multi_commit_change_has_bisect_command(
    tracked_repository, tmp_path
):
    directory, store, commits = tracked_repository
    shutil.copy(next(store.glob(f"{commits[0][4:16]}-*")), tmp_path)
    command = [sys.executable, "-m", "jaxbench", "track", "bench.py", f"--store={tmp_path}"]
    command += ["--benchmark_filter=loop", "--tolerance=30"]
    jobs = [
        subprocess.Popen([*command, revision], cwd=directory) for revision in ("HEAD~4", "HEAD")
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    [step] = run_history(tmp_path, "--tolerance=30")["changes"]
    assert (step["before"], step["first"], step["commits"]) == (commits[2], commits[6], 4)
    arguments = shlex.split(step["command"])
    assert (
        arguments[:3] == ["jaxbench", "bisect", "bench.py"]
        and f"--good={commits[2][:16]}" in arguments
    )


def test_nightly_workflow_saves_store_on_branch(tracked_repository, tmp_path):
    origin = tmp_path / "origin"
    run_git(tmp_path, "clone", "-q", "--bare", tracked_repository[0], origin)
    job = yaml.safe_load((ROOT / "examples/history.yml").read_text())["jobs"]["track"]
    steps = [
        job_step["run"]
        for job_step in job["steps"]
        if "run" in job_step and "pip install" not in job_step["run"]
    ]
    for run_name in ("first", "second"):
        (temp_directory := tmp_path / run_name).mkdir()
        run_git(temp_directory, "clone", "-q", origin, "work")
        env = os.environ | job["env"] | {"FIRST": "HEAD", "RUNNER_TEMP": str(temp_directory)}
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        env["GITHUB_STEP_SUMMARY"] = str(temp_directory / "summary")
        for step in steps:
            subprocess.run(["bash", "-ec", step], cwd=temp_directory / "work", env=env, check=True)
        assert tracked_repository[2][-1][4:16] in (temp_directory / "summary").read_text()
        assert (temp_directory / "site/index.html").exists()
    assert len(run_git(origin, "ls-tree", "benchmark-history").splitlines()) == 1
