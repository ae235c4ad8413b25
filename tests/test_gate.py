"""Tests of the gate's thresholds, and of the commands in the example CI workflow."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from conftest import HEADER, run_jaxbench
from repositories import create_commit, run_git
from saved_results import save_results

from jaxbench.formats.stored import serialize_paired_record
from jaxbench.protocol import CaseMetadata, Fault
from jaxbench.results.origin import Origin
from jaxbench.results.record import CaseRecord, Record, Trial
from jaxbench.results.rows import Row
from jaxbench.sides.definitions import hash_definitions, is_redefined

WORKFLOW = Path(__file__).parent.parent / "examples" / "benchmarks.yml"
BENCH = (
    HEADER
    + """
from lib import compute_square
jb.register(lambda: jb.Case(compute_square, 2, jit=False, expect=lambda: 4), name="square")
"""
)
# The kernel busy-waits, because the duration of time.sleep depends on the machine's load.
# The placeholders are the wait in seconds and the expression to return.
LIBRARY_TEMPLATE = """
import time

def compute_square(x):
    end = time.perf_counter() + {}
    while time.perf_counter() < end:
        pass
    return {}
"""


@pytest.mark.parametrize(
    ("base_kernel", "changed_kernel", "expected_status", "expected_text"),
    [
        ((1e-4, "x * x"), (1e-4, "x ** 2"), 0, "gate in pyproject.toml passed"),
        ((1e-4, "x * x"), (3e-4, "x * x"), 1, "past the limit (square by over 25%)"),
        ((1e-4, "x * x"), (1e-4, "x + 3"), 1, "failed or incorrect (square)"),
    ],
)
def test_workflow_fails_only_slower_or_incorrect_pull_request(
    tmp_path, base_kernel, changed_kernel, expected_status, expected_text
):
    origin_directory, clone_directory, summary_path = (
        tmp_path / "origin",
        tmp_path / "clone",
        tmp_path / "summary.md",
    )
    settings = "[tool.jaxbench]\nfail-above = 25\n"
    files = {
        "bench.py": BENCH,
        "lib.py": LIBRARY_TEMPLATE.format(*base_kernel),
        "pyproject.toml": settings,
    }
    create_commit(origin_directory, "base", files)
    run_git(origin_directory, "checkout", "-qb", "topic")
    create_commit(origin_directory, "change", {"lib.py": LIBRARY_TEMPLATE.format(*changed_kernel)})
    run_git(origin_directory, "checkout", "-q", "main")
    run_git(origin_directory, "merge", "-q", "--no-ff", "-m", "Merge the pull request", "topic")

    job = yaml.safe_load(WORKFLOW.read_text())["jobs"]["compare"]
    depth = job["steps"][0]["with"]["fetch-depth"]
    run_git(tmp_path, "clone", "-q", f"--depth={depth}", origin_directory.as_uri(), clone_directory)
    env = os.environ | job["env"] | {"RUNNER_TEMP": str(tmp_path)}
    env["GITHUB_STEP_SUMMARY"] = str(summary_path)
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    scripts = [step["run"] for step in job["steps"] if step.get("run", "").startswith("jaxbench")]
    exit_codes = [
        subprocess.run(["bash", "-ec", script], cwd=clone_directory, env=env).returncode
        for script in scripts
    ]
    assert exit_codes == [0, expected_status]
    assert expected_text in summary_path.read_text()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_workflows_pass_actionlint():
    assert subprocess.run(["actionlint", *WORKFLOW.parent.glob("*.yml")]).returncode == 0


@pytest.fixture
def compare_with_settings(tmp_path):
    """A function that writes pyproject.toml, and runs `compare` from a subdirectory.

    In the default results, svd/1 is 30% slower and sum/1 is 8% slower.
    """

    def make_case_record(name, ratio):
        trials = [
            Trial({"real_time": [[100], [100 * ratio + round_index / 100]]})
            for round_index in range(8)
        ]
        return CaseRecord(name, name, {}, [CaseMetadata(), CaseMetadata()], trials)

    record = Record(
        ["a", "b"],
        origin=Origin({}, is_finished=True),
        cases=[make_case_record("svd/1", 1.3), make_case_record("sum/1", 1.08)],
    )
    (tmp_path / "ab.json").write_text(json.dumps({"paired": serialize_paired_record(record)}))
    (tmp_path / "table.txt").write_text("f 10 ns 10 ns 5\n")
    (tmp_path / "subdirectory").mkdir()

    def run_compare(settings, *flags, files=("../ab.json",)):
        (tmp_path / "pyproject.toml").write_text(settings, encoding="utf-8-sig", newline="\r\n")
        return run_jaxbench("compare", *files, *flags, cwd=tmp_path / "subdirectory")

    return run_compare


@pytest.mark.parametrize(
    ("settings", "flags", "expected_status", "expected_text"),
    [
        ("fail-above = 10", "", 1, "1 row past the limit (svd/1 by over 10%)"),
        ('fail-above = 10\nthresholds = {"^svd/" = 40}', "", 0, "passed"),
        ('fail-above = 5\nthresholds = {"svd" = inf, "/1" = 7}', "", 1, "(sum/1 by over 7%)"),
        ("thresholds = {sum = 9}", "", 0, "passed"),
        ("fail-above = 1", "--fail-above 50", 0, "--fail-above 50% passed"),
        ("fail-above = 1", "--no-gate", 0, ""),
        ("", "--gate", 2, "found no thresholds"),
        ("fail_above = 1", "", 2, "Did you mean fail-above?"),
        ('fail-above = "10%"', "", 2, "not a percentage"),
        ("fail-above = nan", "", 2, "not a percentage"),
        ('thresholds = {"*svd" = 1}', "", 2, "not a valid regex"),
        ("fail-above = ", "", 2, "line 2"),
    ],
)
def test_threshold_settings_determine_exit_status(
    compare_with_settings, settings, flags, expected_status, expected_text
):
    result = compare_with_settings(f"[tool.jaxbench]\n{settings}\n", *flags.split())
    assert result.returncode == expected_status
    assert expected_text in result.stderr


def test_results_without_intervals_skip_configured_gate_and_exit_2_with_gate_flag(
    compare_with_settings,
):
    settings, files = "[tool.jaxbench]\nfail-above = 1", ["../table.txt"] * 2
    result = compare_with_settings(settings, files=files)
    assert (result.returncode, "gate is not applied" in result.stderr) == (0, True)
    assert compare_with_settings(settings, "--gate", files=files).returncode == 2


@pytest.mark.parametrize(
    ("before_metadata", "trials", "expected_status"),
    [
        (CaseMetadata(), [Trial({"real_time": [[1.0], [5.0]]})] * 2, 1),
        (CaseMetadata(), [Trial({"real_time": [[1.0], [1.0]]})] * 2, 0),
        (CaseMetadata(Fault("raised", "raised")), [], 1),
    ],
)
def test_gate_fails_on_slowdown_in_two_rounds_or_if_every_row_failed_on_before_side(
    tmp_path, before_metadata, trials, expected_status
):
    record = Record(
        ["a", "b"],
        origin=Origin({}, is_finished=True),
        cases=[CaseRecord("f", "f", {}, [before_metadata, CaseMetadata()], trials)],
    )
    (tmp_path / "ab.json").write_text(json.dumps({"paired": serialize_paired_record(record)}))
    assert (
        run_jaxbench("compare", tmp_path / "ab.json", "--fail-above=10").returncode
        == expected_status
    )


def test_fail_above_inside_thresholds_table_is_rejected(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.jaxbench.thresholds]\nfail-above = 10\n")
    result = run_jaxbench("ab", "linalg", cwd=tmp_path)
    assert (result.returncode, "belongs above" in result.stderr) == (2, True)


CONTEXT = {"controls": {"allocator": "system"}}


def write_paired_results(tmp_path, cases, bench_digests=("a", "a"), **record_fields):
    """Write `cases` as saved `ab` results, and return the path.

    `bench_digests` are the (before, after) digests of the bench file.
    """
    record = Record(["a", "b"], origin=Origin({}, is_finished=True), cases=cases, **record_fields)
    for context, digest in zip(record.contexts, bench_digests, strict=True):
        context["jaxbench"] = CONTEXT | {"definitions": {"": digest}}
    (tmp_path / "ab.json").write_text(json.dumps({"paired": serialize_paired_record(record)}))
    return tmp_path / "ab.json"


def make_metric_record(name, metric="real_time", value_pairs=((9.0, 9.0),) * 8):
    """Return a case record with one trial for each (before, after) pair in `value_pairs`.

    The pairs are values of `metric`. If `metric` is not `real_time`, the real time is constant.
    """
    trials = [
        Trial({"real_time": [[9.0], [9.0]], metric: [[before], [after]]})
        for before, after in value_pairs
    ]
    return CaseRecord(name, name, {}, [CaseMetadata(), CaseMetadata()], trials)


@pytest.mark.parametrize("after_metadata", [None, CaseMetadata(Fault("skipped", "no such kernel"))])
@pytest.mark.parametrize(("after_digest", "expected_status"), [("a", 1), ("edited", 0)])
def test_missing_row_fails_gate_unless_bench_file_changed(
    tmp_path, after_metadata, after_digest, expected_status
):
    missing_case = CaseRecord(
        "missing_case",
        "missing_case",
        {},
        [CaseMetadata(), after_metadata],
        [Trial({"real_time": [[9.0], []]})],
    )
    results_path = write_paired_results(
        tmp_path, [make_metric_record("present_case"), missing_case], ("a", after_digest)
    )
    result = run_jaxbench("compare", results_path, "--fail-above=10")
    assert (result.returncode, "(missing_case)" in result.stderr) == (expected_status, True)


def test_saved_run_may_omit_only_cases_removed_from_bench_file(tmp_path):
    def run_and_compare(output_name, sizes, *flags):
        grid = f"jb.args_product(n={sizes})(lambda n: jb.Case(abs, n, jit=False))"
        (tmp_path / "bench.py").write_text(f"{HEADER}jb.register({grid}, name='f')")
        run_jaxbench(
            "run",
            "bench.py",
            "--benchmark_dry_run",
            f"--benchmark_out={output_name}",
            *flags,
            cwd=tmp_path,
        )
        return run_jaxbench(
            "compare", "old", output_name, "--fail-above=1e9", "--trust-ratio", cwd=tmp_path
        )

    run_and_compare("old", [1, 2, 3])
    assert run_and_compare("removed", [1, 2]).returncode == 0
    assert run_and_compare("filtered", [1, 2, 3, 4], "--benchmark_filter=n:1").returncode == 1
    run_and_compare("complete.csv", [1, 2, 3], "--benchmark_out_format=csv")
    lines = (tmp_path / "complete.csv").read_text().splitlines(keepends=True)
    (tmp_path / "truncated.csv").write_text("".join(lines[:2]))
    result = run_jaxbench(
        "compare", "old", "truncated.csv", "--fail-above=1e9", "--trust-ratio", cwd=tmp_path
    )
    assert (result.returncode, "after side (f/n:2, f/n:3)" in result.stderr) == (1, True)


def test_inconclusive_row_over_threshold_fails_and_suggests_rerun(tmp_path):
    noisy_case = make_metric_record(
        "noisy", "cpu_time", [(9.0, 9.0 * ratio) for ratio in (0.6, 2, 0.9, 3, 1.5, 0.7, 2.5)]
    )
    command = ["jaxbench", "ab", "b.py", "--budget", "500", "--benchmark_filter=-x"]
    results_path = write_paired_results(
        tmp_path,
        [make_metric_record("f", "cpu_time"), noisy_case],
        command=command,
        elapsed_seconds=9,
        round_count=7,
    )
    result = run_jaxbench(
        "compare", results_path, "--fail-above=10", "--metric=cpu_time", "--format=json"
    )
    assert (result.returncode, "though undecided (noisy)" in result.stderr) == (1, True)
    expected_flags = "--metric=cpu_time --budget=750 '--benchmark_filter=^(noisy)$'"
    assert json.loads(result.stdout)["command"] == f"jaxbench ab b.py {expected_flags}"


@pytest.mark.parametrize(
    ("before_bytes", "after_bytes", "expected_status"), [(0, 2**28, 1), (2**28, 0, 0), (0, 0, 0)]
)
def test_counter_rising_from_zero_fails_gate_and_zero_after_value_passes(
    tmp_path, before_bytes, after_bytes, expected_status
):
    flags = ["--metric=peak_bytes", "--fail-above=10"]
    results_path = write_paired_results(
        tmp_path, [make_metric_record("f", "peak_bytes", [(before_bytes, after_bytes)] * 8)]
    )
    assert run_jaxbench("compare", results_path, *flags).returncode == expected_status
    run_paths = [
        save_results(tmp_path / f"{index}", [Row("f", 9, 9, counters={"peak_bytes": peak_bytes})])
        for index, peak_bytes in enumerate((before_bytes, after_bytes))
    ]
    assert run_jaxbench("compare", *run_paths, *flags).returncode == expected_status


@pytest.mark.parametrize(
    ("pattern", "expected_text"),
    [
        ("^sqare", "Did you mean square?"),
        ("square/n:7", "matches no case"),
        ("^cub/", "no case"),
        ("^cube", ""),
    ],
)
def test_threshold_pattern_that_matches_no_case_in_project_exits_2(
    tmp_path, pattern, expected_text
):
    other_bench = "import jaxbench as jb\n@jb.register\n@jb.args_product(n=[1])\ndef cube(n): ..."
    settings = f'[tool.jaxbench.thresholds]\n"{pattern}" = 5'
    files = {
        "bench.py": BENCH,
        "lib.py": LIBRARY_TEMPLATE.format(0, "x * x"),
        "pyproject.toml": settings,
    }
    create_commit(tmp_path, "a", files | {"other.py": other_bench})
    result = run_jaxbench("ab", "bench.py", "--tolerance=900", cwd=tmp_path)
    assert (result.returncode, expected_text in result.stderr) == (2 if expected_text else 0, True)


DEFINITIONS_BENCH = """
from lib import SIZES
LIMIT = 5

def is_below_limit(n):
    return n < LIMIT

@jb.register(name="f")
@jb.args_product(n=SIZES)
def family(n):
    return is_below_limit(n)

@jb.register
def other():
    return 1
"""


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected"),
    [
        ("LIMIT = 5", "LIMIT = 5  # a comment", False),
        ("return 1", "return 2", False),
        ("import SIZES", "import SIZES, more", False),
        ("LIMIT = 5", "LIMIT = 2", True),
        ("LIMIT = 5", "LIMIT = 5\nSIZES.pop()", True),
        ("n=SIZES", "n=SIZES[:1]", True),
        ('name="f"', 'name="g"', True),
    ],
)
def test_family_is_redefined_only_by_edits_to_its_dependencies(
    tmp_path, old_text, new_text, expected
):
    for name, text in {
        "old.py": DEFINITIONS_BENCH,
        "new.py": DEFINITIONS_BENCH.replace(old_text, new_text),
    }.items():
        (tmp_path / name).write_text(text)
    assert (
        is_redefined(
            "f", *(hash_definitions(tmp_path / file_name) for file_name in ("old.py", "new.py"))
        )
        == expected
    )


def test_file_missing_on_before_side_fails_gate(tmp_path):
    missing_file_metadata = CaseMetadata(Fault("raised", "no such file", cause="FileNotFoundError"))
    results_path = write_paired_results(
        tmp_path,
        [
            make_metric_record("present_case"),
            CaseRecord("f", "f", {}, [missing_file_metadata, CaseMetadata()]),
        ],
    )
    assert run_jaxbench("compare", results_path, "--fail-above=10").returncode == 1
