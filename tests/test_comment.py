"""Tests of the workflow that comments on a pull request, and of report size limits."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from conftest import run_jaxbench

from jaxbench.formats.stored import serialize_paired_record
from jaxbench.protocol import CaseMetadata, Fault
from jaxbench.results.origin import Origin
from jaxbench.results.record import CaseRecord, Record, Trial

EXAMPLES = Path(__file__).parent.parent / "examples"
BENCHMARK_WORKFLOW, COMMENT_WORKFLOW = (
    yaml.safe_load((EXAMPLES / name).read_text())
    for name in ("benchmarks.yml", "benchmarks-comment.yml")
)
# A fake `gh` command that stores pull requests and comments in the file named by $STATE.
FAKE_GH_SCRIPT = """\
import json, os, subprocess, sys
args, file = sys.argv[2:], os.environ["STATE"]
state, path = json.load(open(file)), next(arg for arg in args if arg.startswith("repos/"))
if "--jq" in args:
    items = state["pulls"] if "pulls" in path else state["comments"]
    subprocess.run(["jq", args[-1]], input=json.dumps(items), text=True, check=True)
else:
    body = open(args[-1].removeprefix("body=@")).read()
    if "POST" in args:
        assert path == "repos/owner/project/issues/7/comments"
        state["comments"].append({"id": 99, "user": {"login": "github-actions[bot]"}})
        path = "/99"
    next(item for item in state["comments"] if path.endswith(f"/{item['id']}"))["body"] = body
    json.dump(state, open(file, "w"))
"""


def write_paired_results(path, row_count):
    """Write `ab` results to `path`, and return `path`.

    The results have `row_count` rows that are 10% slower, one that is 9 times as slow, and one that
    failed.
    """

    def make_case_record(name, ratio, fault=None):
        trials = [
            Trial({"real_time": [[100], [100 * ratio + round_index / 100]]})
            for round_index in range(8)
        ]
        return CaseRecord(
            name, name, {}, [CaseMetadata(), CaseMetadata(fault)], [] if fault else trials
        )

    cases = [make_case_record(f"größe_{index}" + "_long" * 9, 1.1) for index in range(row_count)]
    cases += [
        make_case_record("worst", 9),
        make_case_record("@someone<b>", 1, Fault("raised", "x" * 5000)),
    ]
    record = Record(["a", "b"], origin=Origin({}, is_finished=True), cases=cases)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"paired": serialize_paired_record(record)}))
    return path


def test_workflows_isolate_token_from_fork_code_and_install_from_explicit_source():
    # PyYAML parses the key `on` as True.
    assert (
        BENCHMARK_WORKFLOW["permissions"] == {"contents": "read"}
        and BENCHMARK_WORKFLOW[True] == "pull_request"
    )
    assert COMMENT_WORKFLOW[True]["workflow_run"]["workflows"] == [BENCHMARK_WORKFLOW["name"]]
    for workflow in (BENCHMARK_WORKFLOW, COMMENT_WORKFLOW):
        [job] = workflow["jobs"].values()
        assert "/" in job["env"]["JAXBENCH"]
        for step in job["steps"]:
            assert "ref" not in step.get("with", {}) and "${{" not in step.get("run", "")


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
def test_workflow_creates_one_comment_and_then_updates_it(tmp_path):
    (gh_path := tmp_path / "gh").write_text(f"#!{sys.executable}\n{FAKE_GH_SCRIPT}")
    gh_path.chmod(0o755)
    pull_requests = [
        {"number": number, "head": {"sha": "abc", "repo": {"id": number}}} for number in (6, 7)
    ]
    spoofed_comment = {"id": 1, "user": {"login": "someone"}, "body": "<!-- jaxbench -->"}
    (state_file := tmp_path / "state").write_text(
        json.dumps({"pulls": pull_requests, "comments": [spoofed_comment]})
    )
    env = {"HEAD_SHA": "abc", "HEAD_REPOSITORY": "7", "CONCLUSION": "failure", "RUN_URL": "run"}
    env |= {
        "RUNNER_TEMP": str(tmp_path),
        "STATE": str(state_file),
        "GITHUB_REPOSITORY": "owner/project",
    }
    env["PATH"] = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.defpath])

    def run_comment_steps():
        for step in COMMENT_WORKFLOW["jobs"]["comment"]["steps"][-2:]:
            subprocess.run(["bash", "-ec", step["run"]], env=os.environ | env, check=True)
        user_comment, bot_comment = json.loads(state_file.read_text())["comments"]
        assert user_comment == spoofed_comment
        return bot_comment["body"]

    assert "no results" in run_comment_steps()
    write_paired_results(tmp_path / "results" / "benchmarks.json", 2000)
    body = run_comment_steps()
    assert 30_000 < len(body.encode()) < 65_536
    assert "| worst |" in body and "| <span>@</span>someone&lt;b&gt; |" in body
    assert "2,002 rows" in body and "Left out, to fit" in body


def test_max_bytes_keeps_report_within_limit_unchanged_and_rejects_too_small_limit(tmp_path):
    command = ["compare", write_paired_results(tmp_path / "ab.json", 3), "--format=markdown"]
    full_report = run_jaxbench(*command).stdout
    assert run_jaxbench(*command, f"--max-bytes={len(full_report.encode())}").stdout == full_report
    assert "summary fits" in run_jaxbench(*command, "--max-bytes=99").stderr
