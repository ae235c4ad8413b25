"""End-to-end tests of `jaxbench bisect`. test_search.py covers more complex histories."""

import json
import os
import shlex
import signal
import subprocess
import sys
import zipfile

import pytest
from conftest import HEADER, run_jaxbench
from repositories import create_commit

from jaxbench.report.program_changes import compare_operation_counts
from jaxbench.sides.history import build_history

BENCH = (
    HEADER
    + """
from lib import kernel
X = np.float32([1, 2])
jb.register(lambda: jb.Case(kernel, X, expect=lambda: 2 * X), name="double")
"""
)
CORRECT_KERNEL, WRONG_KERNEL = "kernel = lambda x: x + x", "kernel = lambda x: x + x + 1"


def test_bisect_skips_commits_that_fail_to_build_or_load_and_resumes_after_sigkill(tmp_path):
    root, build_log = tmp_path / "project", tmp_path / "builds"
    library_sources = [
        CORRECT_KERNEL,
        CORRECT_KERNEL,
        WRONG_KERNEL,
        "import missing_module",
        WRONG_KERNEL,
        WRONG_KERNEL + " # unbuildable",
        WRONG_KERNEL,
    ]
    revisions = [
        create_commit(
            root, f"change <{index}>", {"bench.py": BENCH, "lib.py": source, "n": str(index)}
        )
        for index, source in enumerate(library_sources)
    ]
    # The file `n` holds the commit's index, so `build_log` lists the commits in build order.
    build_command = f"cat n >> {build_log} && ! grep -q unbuildable lib.py"
    flags = [
        "bisect",
        "bench.py",
        "--good",
        revisions[0],
        "--build",
        build_command,
        "--format",
        "json",
    ]
    command = [sys.executable, "-m", "jaxbench", *flags]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command, cwd=root, stderr=subprocess.PIPE, text=True, env=env
    ) as first_process:
        next(line for line in first_process.stderr if "skipped: does not load" in line)
        first_process.send_signal(signal.SIGKILL)
    assert build_log.read_text().startswith("063")
    build_log.unlink()
    result = run_jaxbench(*flags, cwd=root)
    report = json.loads(result.stdout)
    assert (result.returncode, report["culprit"], report["status"]) == (
        0,
        revisions[2],
        "confirmed",
    )
    assert (report["symptom"], report["last_good"]) == ("wrong", revisions[1])
    assert "resuming after step 2" in result.stderr
    built_indices = build_log.read_text()
    assert len(built_indices) == len(set(built_indices))
    assert not set(built_indices) & set("36")


SLEEP_BENCH = (
    HEADER
    + """
def sleep_and_step(x):
    time.sleep({})
    return step(x)

step = jax.jit(jnp.{})
jb.register(
    lambda: jb.Case(sleep_and_step, jnp.ones(3), jit=False, check=lambda y: y > 0),
    name="sleep|time",
)
"""
)


def test_slowdown_report_includes_first_bad_commit_program_diff_and_ab_command(tmp_path):
    good_revision = create_commit(
        tmp_path, "Sleep briefly", {"bench.py": SLEEP_BENCH.format(0.001, "sin")}
    )
    bad_revision = create_commit(
        tmp_path, "Sleep *more*", {"bench.py": SLEEP_BENCH.format(0.02, "tanh")}
    )
    result = run_jaxbench(
        "bisect", "bench.py", "--good", "git:HEAD~1", "--timeout=50", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(f"### sleep\\|time became slower in {bad_revision[:16]}\n")
    for expected_text in (
        f"{bad_revision} Sleep \\*more\\*",
        "**Ratio:**",
        "jaxlib",
        "**Machine:**",
        "```diff",
    ):
        assert expected_text in result.stdout
    assert "| tanh | 0 | 1 |" in result.stdout
    command = next(line for line in result.stdout.splitlines() if line.startswith("    jaxbench"))
    assert shlex.split(command)[1:] == [
        *(
            "ab",
            "bench.py",
            "--timeout=50",
            "--before",
            good_revision[:16],
            "--after",
            bad_revision[:16],
        ),
        r"--benchmark_filter=^sleep\|time$",
    ]


def test_releases_are_listed_in_order_from_configured_index(tmp_path, monkeypatch):
    for version in ("0.8", "0.9", "0.9.1", "0.10rc1", "0.10", "0.11", "0.12", "1.0"):
        with zipfile.ZipFile(tmp_path / f"sample-{version}-py3-none-any.whl", "w") as wheel:
            metadata = f"Metadata-Version: 2.1\nName: sample\nVersion: {version}\n"
            wheel.writestr(f"sample-{version}.dist-info/METADATA", metadata)
    index_page = tmp_path / "sample" / "index.html"
    index_page.parent.mkdir()
    index_page.write_text(
        "".join(
            f'<a href="../{file.name}" {"data-yanked" * ("0.11" in file.name)}>{file.name}</a>'
            for file in tmp_path.glob("*.whl")
        )
    )
    (tmp_path / "uv.toml").write_text(f'index-url = "{tmp_path.as_uri()}"')
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    history = build_history(["pip:sample[x]==0.9.0"], ["pip:sample[x]==1.0"], tmp_path)
    assert history.list_points(history.good, history.bad) == [
        f"pip:sample[x]=={version}" for version in ("0.9.0", "0.9.1", "0.10", "0.12", "1.0")
    ]


def test_custom_calls_are_listed_first_in_operation_changes():
    call_template = '  %1 = (f32[3]{0}, s32[]) custom-call(%0), custom_call_target="{}"\n'
    before = call_template.replace("{}", "old") + "  ROOT %2 = f32[] add(%0, %1)"
    after = call_template.replace("{}", "new") + "  %2 = f32[] add(%0, %1)\n" * 4
    assert list(compare_operation_counts([before, after]).items()) == [
        ("custom-call new", (0, 1)),
        ("custom-call old", (1, 0)),
        ("add", (1, 4)),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--good git:HEAD", "are the same"),
        ("--good git:HEAD --bad git:main", "the same commit"),
        ("--good git:HEAD --bad git:HEAD~1", "must be the older commit"),
        ("--good git:nonexistent", "names no commit"),
        ("--good env:A=1 --bad env:A=2", "must differ in their git: revision"),
        ("--good git:HEAD~1 --good env:A=1 --bad git:HEAD", "identical otherwise"),
        ("--good pip:jax<1 --bad pip:jax==2", "not one release"),
        ("--good pip:jax==2 --bad pip:jax==1", "must be the older release"),
        ("--good pip:jax==1 --bad pip:numpy==2", "one package"),
        ("--good pip:jax==1 --bad pip:jax==2 --build make", "needs a git: side"),
        ("--good git:HEAD~1 --build false", "--build exited with status 1"),
    ],
)
def test_invalid_endpoints_exit_2(tmp_path, flags, message):
    for name in "ab":
        create_commit(tmp_path, name, {"bench.py": ""})
    result = run_jaxbench("bisect", "bench.py", *flags.split(), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
