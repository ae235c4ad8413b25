"""Tests that commands preserve data, redact secrets, remove temporary files and report errors.

Also covers budget accounting, `jb.main()` and suggested commands.
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from conftest import HEADER, assert_terminated, run_jaxbench
from repositories import create_commit
from saved_results import format_table

from jaxbench.analysis.suggestions import rewrite_command
from jaxbench.redaction import redact_arguments, redact_message
from jaxbench.system import directories

JAXBENCH_COMMAND = [sys.executable, "-m", "jaxbench"]
TRIVIAL_SOURCE = "jb.register(lambda: jb.Case(abs, 1, jit=False), name='f')\n"
PLAIN_SOURCE = """
import google_benchmark as gb

@gb.register
def first(state):
    while state:
        pass

gb.register(lambda state: first(state), name="second")
"""


def wait_for_file(path):
    """Wait up to 60 seconds for `path` to exist and be non-empty, and return its text."""
    deadline = time.monotonic() + 60
    while not (path.exists() and path.read_text()):
        assert time.monotonic() < deadline, f"{path} is missing or empty after 60 s"
        time.sleep(0.02)
    return path.read_text()


@pytest.mark.parametrize(
    "command",
    [
        "run bench.py --benchmark_out=bench.py",
        "run bench.py --benchmark_out=link.json",
        "run bench.py --benchmark_out=lib.py",
        "run bench.py --benchmark_out=sizes.json",
        "run bench.py --benchmark_out=weights.npy",
        "ab bench.py --out bench.py",
        "ab bench.py --save ./bench.py",
        "ab bench.py --out sizes.json",
        "ab bench.py --save new.json --out ./new.json",
        "ab bench.py --save new.json --hlo-diff new.json",
        "explain bench.py --out bench.py",
        "bisect bench.py --good git:HEAD --hlo-diff lib.py",
    ],
)
def test_output_never_overwrites_input_or_other_output(bench, tmp_path, command):
    bench("open('sizes.json').read()\n" + TRIVIAL_SOURCE)
    for name, text in {"lib.py": "x = 1", "sizes.json": "[1]", "weights.npy": "\x01\0v"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "link.json").symlink_to("bench.py")
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run_jaxbench(*command.split(), cwd=tmp_path)
    assert (result.returncode, "overwri" in result.stderr) == (2, True), result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents


def test_secrets_are_redacted_from_report_and_saved_file(bench, tmp_path):
    leaking_source = "jb.register(lambda: {}[os.environ['HF_TOKEN']], name='leaks')\n"
    variables = {"HF_TOKEN": "hf_abcdef", "STORE": "https://me:opensesame@example.invalid/x"}
    variables |= {"OTHER": "Zq81-xk29-Lm03", "OMP_NUM_THREADS": "1", "MODE": "fast"}
    side_flags = [f"--after=env:{name}={value}" for name, value in variables.items()]
    output_flags = ["--save", tmp_path / "ab.json", "--out", tmp_path / "report.html"]
    env = os.environ | {"HF_TOKEN": "hf_inherited"}
    flags = [
        *side_flags,
        *output_flags,
        "--tolerance=0",
        "--budget=15",
        "--",
        "--password",
        "letmein",
    ]
    run_jaxbench("ab", bench(leaking_source + TRIVIAL_SOURCE), *flags, env=env)
    saved_text = (tmp_path / "ab.json").read_text()
    text = saved_text + (tmp_path / "report.html").read_text()
    assert "KeyError" in text and "OMP_NUM_THREADS=1" in text and "MODE=fast" in text
    assert "env.HF_TOKEN" in [
        difference["what"] for difference in json.loads(saved_text)["differences"]
    ]
    for secret in ("hf_abcdef", "hf_inherited", "opensesame", "Zq81", "letmein"):
        assert secret not in text


@pytest.mark.parametrize(
    ("argument", "is_visible"),
    [
        ("env:XLA_FLAGS=--xla_cpu_enable_fast_math=true --xla_dump_to=/a/b", True),
        ("env:JAX_DEFAULT_MATMUL_PRECISION=BF16_BF16_F32", True),
        ("env:MAX_TOKENS=4096", True),
        ("env:DTYPE=bfloat16", True),
        ("axis:key=first", True),
        ("pip:k @ git+ssh://git@example.invalid/k", True),
        ("env:IMPL=flash_attention", True),
        ("env:NUM_KEY_VALUE_HEADS=8", True),
        ("env:XLA_FLAGS=--xla_dump_hlo_pass_re=fusion", True),
        ("pip:k @ git+https://example.invalid:443/k.git@v1", True),
        ("env:NVIDIA_API_KEYS=abc", False),
        ("env:JAX_STORE=https://me:a/b@example.invalid", False),
        ("make --token abc", False),
        ("curl -u me:abc -H 'Authorization: Bearer abc'", False),
        ("env:PIN=1234", False),
        ("env:X=hunter2", False),
        ("env:JAX_API_KEY=abc", False),
        ("env:JAX_CACHE=gs://me:pw@example.invalid", False),
        ("pip:k @ https://me:p@ss@example.invalid/k.whl", False),
        ("pip:k @ https://example.invalid/k.whl?a=1&token=abc", False),
        ("--build=NPM_TOKEN=abc make", False),
    ],
)
def test_only_secret_arguments_are_redacted(argument, is_visible):
    [redacted] = redact_arguments([argument])
    assert (redacted == argument, "<hidden" in redacted) == (is_visible, not is_visible)
    assert "ss@" not in redacted and "abc" not in redacted


def test_escaped_and_truncated_secrets_are_redacted_from_error_message(monkeypatch):
    variables = {"TOKEN": "t" * 90 + "\n", "DB": "pg://me:opensesame@example.invalid"}
    text = f"{variables['TOKEN']!r} {'t' * 30}... opensesame https://example.invalid?a=1&sig=abc"
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert not re.search("ttt|sesame|abc", redact_message(text))


def test_distinct_redacted_values_get_distinct_placeholders():
    arguments = redact_arguments(["--before", "env:DATA=/a/b", "--after", "env:DATA=/a/c"])
    assert len(set(re.findall(r"\$\{(\w+)", rewrite_command(arguments, [], [], "")))) == 2


def test_ab_honors_benchmark_filter_variable_and_ignores_benchmark_out(bench, tmp_path):
    (existing_path := tmp_path / "kept.json").write_text("kept")
    env = os.environ | {"BENCHMARK_FILTER": "first", "BENCHMARK_OUT": str(existing_path)}
    for flags, expected_names in ([], ["first"]), (["--benchmark_filter=."], ["first", "second"]):
        result = run_jaxbench(
            "ab", bench(PLAIN_SOURCE), "--tolerance=900", "--format=json", *flags, env=env
        )
        assert [row["name"] for row in json.loads(result.stdout)["rows"]] == expected_names
    assert existing_path.read_text() == "kept"


def test_resume_is_rejected_after_data_file_changes(bench, tmp_path):
    bench_source = """
        jb.register(lambda: jb.Case(abs, int(np.loadtxt("size.txt")), jit=False), name="first")
        jb.register(lambda: open("log", "a+").write("x") and os.kill(os.getppid(), 9), name="b")
    """
    command = ["run", bench(bench_source), "--benchmark_out=run.json", "--resume"]
    (tmp_path / "size.txt").write_text("1")
    assert run_jaxbench(*command, cwd=tmp_path).returncode == -9
    (tmp_path / "size.txt").write_text("2")
    result = run_jaxbench(*command, cwd=tmp_path)
    assert (result.returncode, "differ in size.txt" in result.stderr) == (2, True)
    (tmp_path / "size.txt").write_text("1")
    assert "being resumed" in run_jaxbench(*command, cwd=tmp_path).stderr


def test_kill_terminates_build_and_next_command_removes_temporary_files(tmp_path):
    create_commit(project := tmp_path / "project", "a", {"bench.py": HEADER + TRIVIAL_SOURCE})
    (temp_directory := tmp_path / "temporary").mkdir()
    env, pid_path = os.environ | {"TMPDIR": str(temp_directory)}, tmp_path / "pid"
    build_flag = f"--build=sleep 300 & echo $! > {pid_path}; wait"
    command = [*JAXBENCH_COMMAND, "ab", "bench.py", "--before=git:HEAD", build_flag]
    with subprocess.Popen(command, cwd=project, env=env) as process:
        sleep_process = psutil.Process(int(wait_for_file(pid_path)))
        assert run_jaxbench(
            "run", "bench.py", "--benchmark_list_tests", cwd=project, env=env
        ).stdout
        # The checkout belongs to a command that is still running, so it must remain.
        assert list(temp_directory.glob("*/side-0/bench.py"))
        process.kill()
    assert_terminated([sleep_process])
    run_jaxbench("run", "bench.py", "--benchmark_list_tests", cwd=project, env=env)
    assert not list(temp_directory.glob("jaxbench*"))


def test_cache_pruning_keeps_most_recently_used_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for section, create_entry in ("runs", Path.touch), ("environments", Path.mkdir):
        (directory := directories.get_cache_directory() / section).mkdir()
        for age_days in range(directories.MAX_CACHE_ENTRIES[section] + 5):
            create_entry(directory / str(age_days))
            os.utime(directory / str(age_days), (0, time.time() - age_days * 86400))
        directories.prune_cache()
        assert {int(entry.name) for entry in directory.iterdir()} == set(
            range(directories.MAX_CACHE_ENTRIES[section])
        )


def test_pip_side_reports_install_error_without_home_directory(bench, tmp_path):
    env = {name: os.environ[name] for name in os.environ.keys() - {"XDG_CACHE_HOME"}}
    env |= {"HOME": "/dev/null/home", "TMPDIR": str(tmp_path), "UV_OFFLINE": "1"}
    result = run_jaxbench("ab", bench(TRIVIAL_SOURCE), "--before=pip:no-such-package", env=env)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "no-such-package" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("command", ["compare t.txt t.txt", "run bench.py --benchmark_out=r.json"])
def test_full_disk_exits_with_2_and_one_line_error(bench, tmp_path, command):
    bench(TRIVIAL_SOURCE), (tmp_path / "t.txt").write_text(format_table({"f": 1}))
    with Path("/dev/full").open("w") as full_device:
        arguments = [*JAXBENCH_COMMAND, *command.split()]
        result = subprocess.run(
            arguments, cwd=tmp_path, stdout=full_device, stderr=subprocess.PIPE, text=True
        )
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert result.stderr.endswith("jaxbench: error: No space left on device\n")
    assert command.startswith("compare") or '"name": "f"' in (tmp_path / "r.json").read_text()


def test_sigint_during_import_exits_with_130():
    code = """
import os, sys

class InterruptingFinder:
    def find_spec(self, name, *_):
        if name in ("argparse", "dataclasses"):
            os.kill(os.getpid(), 2)

sys.meta_path.insert(0, InterruptingFinder())
from jaxbench.cli.main import main
main()
"""
    result = subprocess.run([sys.executable, "-c", code, "run"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "jaxbench: interrupted\n")


def test_time_while_suspended_is_excluded_from_budget(bench, tmp_path):
    bench_file = bench(f"open({str(tmp_path / 'loaded')!r}, 'w').write('yes')\n" + TRIVIAL_SOURCE)
    command = [
        *JAXBENCH_COMMAND,
        "ab",
        bench_file,
        "--budget=10",
        "--tolerance=900",
        "--fail-above=900",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        wait_for_file(tmp_path / "loaded")
        process.send_signal(signal.SIGSTOP)
        time.sleep(10)
        process.send_signal(signal.SIGCONT)
    assert process.returncode == 0


def test_main_without_script_prints_table_and_returns():
    code = HEADER + TRIVIAL_SOURCE * 2 + "jb.main()\nprint('returned')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert [line.split()[0] for line in result.stdout.splitlines()[-2:]] == ["f", "returned"], (
        result.stderr
    )


def test_suggested_command_measures_only_compared_rows(tmp_path):
    grid_source = """
@jb.register
@jb.args_product(m=range(6), n=range(6))
def grid(m, n):
    return jb.Case(abs, m, jit=False, items=1)
"""
    create_commit(tmp_path, "a", {"bench.py": HEADER + grid_source})
    flags = ["--benchmark_filter=m:[12]/", "--axis=n=1,2,3,4", "--benchmark_dry_run"]
    (tmp_path / "r.json").write_text(
        run_jaxbench("run", "bench.py", *flags, "--benchmark_format=json", cwd=tmp_path).stdout
    )
    comparison_flags = ["--metric=items_per_second", "--tolerance=900", "--format=json"]
    compare_report = json.loads(
        run_jaxbench("compare", "r.json", "r.json", *comparison_flags, cwd=tmp_path).stdout
    )
    _, *arguments = shlex.split(compare_report["command"])
    ab_report = json.loads(run_jaxbench(*arguments, "--format=json", cwd=tmp_path).stdout)
    assert [row["name"] for row in ab_report["rows"]] == [
        row["name"] for row in compare_report["rows"]
    ]
    assert (ab_report["metric"], ab_report["counts"]) == ("items_per_second", {"same": 8})
