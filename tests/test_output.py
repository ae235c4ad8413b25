"""Tests of output to streams, concurrent saves, and the redaction of secrets."""

import html
import json
import os
import random
import re
import socket
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from conftest import HEADER, run_jaxbench
from repositories import create_commit
from saved_results import format_table

from jaxbench.commands.tune.winners import WinnersFile
from jaxbench.formats.destination import Destination
from jaxbench.formats.journal import Journal
from jaxbench.formats.read import read_run, read_winners
from jaxbench.redaction import (
    contains_secret,
    is_secret_name,
    is_storable_variable,
    redact_message,
    redact_secrets,
)
from jaxbench.results.rows import Row, Run

JAXBENCH_COMMAND = [sys.executable, "-m", "jaxbench"]
TRIVIAL_SOURCE = "jb.register(lambda: jb.Case(abs, 1, jit=False), name='f')\n"
SECRETS = {
    "HF_TOKEN": "hf_Zx81Qw77Lk02Mn55",
    "ALERT_URL": "https://chat.example.invalid/services/T01/B02/Yt6Rr4Ee2Ww9Qq1Aa3Ss5Dd",
    "DATABASE_URL": "postgres://me:opensesame@example.invalid/db",
}


@pytest.mark.parametrize("destination", ["/dev/stdout", "/dev/fd/1", "link"])
@pytest.mark.parametrize("mode", ["a", "w"])
def test_output_to_redirected_stdout_preserves_other_lines_of_log(tmp_path, destination, mode):
    (tmp_path / "t.txt").write_text(format_table({"f": 1}))
    (tmp_path / "link").symlink_to("/dev/stdout")
    command = [
        *JAXBENCH_COMMAND,
        "compare",
        "t.txt",
        "t.txt",
        "--format=json",
        "--out",
        destination,
    ]
    with (tmp_path / "log").open(mode) as log:
        print("earlier", file=log, flush=True)
        subprocess.run(command, cwd=tmp_path, stdout=log, check=True)
        print("later", file=log)
    first_line, *report_lines, last_line = (tmp_path / "log").read_text().splitlines()
    assert (first_line, last_line) == ("earlier", "later")
    assert json.loads("".join(report_lines))["rows"][0]["name"] == "f"


def test_benchmark_out_accepts_redirected_stdout(bench, tmp_path):
    (tmp_path / "log").write_text("earlier\n")
    flags = ["--benchmark_out=/dev/stdout", "--benchmark_dry_run"]
    with (tmp_path / "log").open("a") as log:
        subprocess.run(
            [*JAXBENCH_COMMAND, "run", bench(TRIVIAL_SOURCE), *flags], stdout=log, check=True
        )
    text = (tmp_path / "log").read_text()
    assert text.startswith("earlier\n") and text.count('"benchmarks"') == 1
    assert {path.name for path in tmp_path.iterdir()} == {"bench.py", "log"}


def test_destination_writes_to_socket_and_device():
    reader, writer = socket.socketpair()
    with reader, writer:
        Destination(f"/dev/fd/{writer.fileno()}").write("result")
        assert reader.recv(16) == b"result"
    Destination(os.devnull).write("result")
    assert Destination(os.devnull).path.is_char_device()


def test_concurrent_writes_with_same_pid_are_atomic(tmp_path):
    texts = [letter * 200_000 for letter in "abcd"]

    def write_and_read(text):
        Destination(tmp_path / "out").write(text)
        return (tmp_path / "out").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, texts * 25)) <= set(texts)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_concurrent_runs_keep_separate_journals(tmp_path):
    journals = {name: Journal(tmp_path / "out.json") for name in "ab"}
    rows = {"a": [], "b": []}
    for name in "abba":
        rows[name].append(row := Row(f"{name}{len(rows[name])}", 1.0, 1.0, 1))
        journals[name].append_rows([row], 0, lambda name=name: Run({}, rows[name]))
    journals["b"].remove()
    assert [row.name for row in read_run(str(journals["a"].path)).rows] == ["a0", "a1"]
    journals["a"].remove()
    assert not list(tmp_path.iterdir())


def test_concurrent_tune_jobs_keep_both_winners(bench, tmp_path):
    bench_file = bench("""
        # Wait until both jobs have read the empty winners file, before either job saves.
        open(f"started-{sys.argv[1]}", "w").close()
        while not (os.path.exists("started-1") and os.path.exists("started-2")):
            time.sleep(0.01)

        @jb.register
        @jb.args_product(n=[1, 2], offset=[0, 1])
        def add(n, offset):
            x = np.arange(4.0 * n, dtype=np.float32)
            return jb.Case(lambda x: x + offset, x, expect=lambda: x)
    """)
    command = [*JAXBENCH_COMMAND, "tune", bench_file, "--over=offset", "--save=tuned.json"]
    jobs = [
        subprocess.Popen([*command, f"--benchmark_filter=n:{n}", "--", n], cwd=tmp_path)
        for n in "12"
    ]
    assert [job.wait(200) for job in jobs] == [0, 0]
    winners = read_winners(str(tmp_path / "tuned.json"))
    assert sorted((winner["axes"]["n"], winner["values"]["offset"]) for winner in winners) == [
        ("1", 0),
        ("2", 0),
    ]


def test_concurrent_checkpoints_keep_all_winners(tmp_path):
    def save_checkpoints(job_index):
        winners_file = WinnersFile(Destination(tmp_path / "tuned.json"))
        for step in range(10):
            group = {"family": f"job{job_index}", "axes": {}, "device": "cpu", "jax": "1"}
            group |= {"best": {"x": "1"}, "values": {"x": step}, "is_confirmed": step == 9}
            winners_file.save_search({"groups": [group]})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(save_checkpoints, range(6)))
    winners = read_winners(str(tmp_path / "tuned.json"))
    expected_winners = [(f"job{index}", 9) for index in range(6)]
    assert (
        sorted((winner["family"], winner["values"]["x"]) for winner in winners) == expected_winners
    )
    assert [path.name for path in tmp_path.iterdir()] == ["tuned.json"]


def test_secrets_are_redacted_from_tracebacks_rows_store_and_dashboard(tmp_path):
    leaking_source = """
import google_benchmark as gb
os.environ["LATE_SECRET"] = "Loaded-From-Dotenv-77"
NAMES = "HF_TOKEN", "ALERT_URL", "DATABASE_URL", "LATE_SECRET"
TEXT = " ".join(os.environ[name] for name in NAMES)
TEXT += " https://hooks.example.invalid/services/T03/B04/NotInAnyVariable99"

@jb.register
def exception():
    raise ValueError(TEXT)

@jb.register
def skip():
    raise jb.Skip(TEXT)

@jb.register
@jb.args_product(token=[os.environ["HF_TOKEN"]])
def token_axis(token):
    return jb.Case(abs, 1, jit=False)

@gb.register
def plain_exception(state):
    raise ValueError(TEXT)

@gb.register
def plain_error(state):
    state.skip_with_error(TEXT)
"""
    project, env = tmp_path / "project", os.environ | SECRETS
    create_commit(project, "first", {"bench.py": HEADER + leaking_source})
    create_commit(project, f"use {SECRETS['HF_TOKEN']}", {})
    commands = [
        "run bench.py --benchmark_dry_run --benchmark_out=../run.json",
        "track bench.py HEAD~1..HEAD --store ../store --tolerance 900",
        "history ../store --out ../history.html",
    ]
    results = [run_jaxbench(*command.split(), cwd=project, env=env) for command in commands]
    assert "raise ValueError(TEXT)" in results[0].stderr
    files = [tmp_path / "run.json", tmp_path / "history.html", *(tmp_path / "store").iterdir()]
    texts = [result.stdout + result.stderr for result in results] + [
        file.read_text() for file in files
    ]
    assert all("ValueError" in text for text in texts[3:])
    for secret in ("Zx81Qw", "Yt6Rr4", "opensesame", "Dotenv", "NotInAnyVariable"):
        assert [text for text in texts if secret in text] == []


def test_secret_is_redacted_in_every_escaped_form(monkeypatch):
    rng = random.Random(0)
    for _ in range(200):
        random_text = "".join(rng.choices(string.printable[:95] + "é\n", k=12))
        monkeypatch.setenv("API_KEY", secret := f"Q7x{random_text}Z9w")
        for escape in (str, json.dumps, html.escape, quote):
            assert "Q7x" not in redact_secrets(f"a {escape(secret)} b"), (secret, escape)
        assert json.loads(redact_secrets(json.dumps([secret])))[0].startswith("<hidden")


@pytest.mark.parametrize("value", ["123456", "benchmarks", "0a1b2c3d4e" * 4, sys.prefix])
def test_secret_that_matches_result_data_is_kept_in_json_and_redacted_in_messages(
    monkeypatch, value
):
    monkeypatch.setenv("CACHE_KEY", value)
    document = json.dumps({"benchmarks": [1234567.5], "commit": "0a1b2c3d4e" * 4, "f": sys.prefix})
    assert redact_secrets(document) == document
    assert value not in redact_message(f"KeyError: {value}")


def test_source_lines_and_count_variables_are_not_secrets():
    line = "y = sample(x, key=key)  # https://example.invalid/webhooks/overview"
    assert redact_message(line, is_source_code=True) == line
    variable_names = ["NUM_KEYS", "MAX_CACHED_KEYS", "API_KEYS", "MAX_API_KEY", "SLACK_WEBHOOK"]
    assert list(map(is_secret_name, variable_names)) == [False, False, True, True, True]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("NUM_KEYS", "100000", True),
        ("IMPL", "flash_attention_v2", True),
        ("SHAPES", "128x64,1e-3,bf16", True),
        ("DATA_DIR", sys.prefix, True),
        ("XLA_FLAGS", "--xla_dump_to=/a/b7c8d9", True),
        ("MODEL", "resnet18,ResNet50,H100", True),
        ("OTHER", "Zq81-xk29-Lm03", False),
        ("CONNECTION", "host=db password=letmein", False),
        ("PIN", "1234", False),
        *((name, value, False) for name, value in SECRETS.items()),
    ],
)
def test_only_non_secret_environment_values_may_be_cached(name, value, expected):
    assert is_storable_variable(name, value) == expected


@pytest.mark.parametrize(
    ("text", "is_code", "expected"),
    [
        ('{"user": "me", "password": "letmein"}', False, True),
        ("api_key: Pw77xLw0pTT4", False, True),
        ("url = postgres://me:opensesame@example.invalid", False, True),
        ("URL = 'postgres://me:Pw77xLw0pTT4@example.invalid'", True, True),
        ('{"bos_token_id": 128000, "eos_token": "<|endoftext|>"}', False, False),
        ("# postgresql://user:password@example.invalid/db\nf(key=other_key)", True, False),
    ],
)
def test_secrets_are_detected_in_file_contents_and_placeholders_are_not(text, is_code, expected):
    assert contains_secret(text, is_code) == expected


def test_truncated_token_is_redacted_and_non_secret_value_in_case_name_is_kept(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "Zq81xLw0pTT4abcdEFGH1234ijklMNOP5678")
    monkeypatch.setenv("TOKEN_MIXER", "FlashAttention")
    message = redact_message("assert 'Zq81xLw0pTT4...4ijklMNOP5678' == 'x'")
    assert re.fullmatch(r"assert '<hidden \w+>...<hidden \w+>' == 'x'", message)
    assert redact_secrets("f/mixer:FlashAttention") == "f/mixer:FlashAttention"
