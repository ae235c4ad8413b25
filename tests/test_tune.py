"""Tests of `jaxbench tune`, `jb.tune` and `jb.tuned`.

The timed candidates sleep or loop for very different durations, so noise cannot change the winner.
"""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from conftest import run_jaxbench, write_bench

import jaxbench as jb

pytestmark = pytest.mark.all_cores

BENCH_SOURCE = """
import ctypes

X = np.random.default_rng(0).standard_normal(3000, np.float32)


def compute_reference():
    with open("references", "a") as log:
        log.write("x")
    return np.square(X)


def compute_squares(x, steps, tail):
    step = lambda _, y: jnp.where(jnp.sin(y) > 2, y, x * x)
    return jax.lax.fori_loop(0, steps, step, x).at[len(x) - tail :].set(0)


@jb.register
@jb.args_product(steps=[200, 10, 60], tail=[0, 8], unused=[(2, 3), (4, 5)])
def checked(steps, tail, unused):
    fn = lambda x, _: compute_squares(x, 1 if tail else steps, tail)
    return jb.Case(fn, X, unused, static=1, expect=compute_reference)


def make_unchecked_family(tails):
    def make_case(index):
        return jb.Case(lambda x: compute_squares(x, 2 + 40 * index**2, tails[index]), X)

    return jb.args_product(index=range(len(tails)))(make_case)


jb.register(make_unchecked_family([8, 0, 0, 16]), name="majority")
jb.register(make_unchecked_family([8, 8, 0, 0]), name="no_majority")


OUT = np.zeros_like(X)


@jb.register
@jb.args_product(writer={"correct": np.negative, "no_op": lambda x, out: out})
def buffered(writer):
    return jb.Case(writer, X, OUT, jit=False, expect=lambda: -X)


@jb.register
@jb.args_product(trip_count=[90, 2])
def dynamic(trip_count):
    return jb.Case(lambda x, steps: compute_squares(x, steps, 0), X, np.int32(trip_count))


def sleep_briefly(x):
    time.sleep(0.002)
    return x


def crash_later(remaining_calls=iter(range(30))):
    return next(remaining_calls, None) is not None or ctypes.string_at(0)


FAILURE_MODES = {
    "slow": lambda: jb.Case(time.sleep, 0.008, jit=False),
    "crashes": lambda: ctypes.string_at(0),
    "crashes_later": lambda: jb.Case(crash_later, jit=False),
    "out_of_memory": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "does_not_compile": lambda: jb.Case(lambda x: x.reshape(7, -1), X),
    "hangs": lambda: jb.Case(time.sleep, 99, jit=False),
    "fast": lambda: jb.Case(time.sleep, 0.001, jit=False),
}
jb.register(jb.args_product(impl=FAILURE_MODES)(lambda impl: impl()), name="failure_modes")


@jb.register
@jb.args_product(rows=[256, 8], n=[256, 512], dtype=[jnp.bfloat16], flag=[True], rate=[0.5])
def memory(rows, n, dtype, flag, rate):
    x = np.ones((n, n), np.float32)
    sort = lambda x: jax.lax.map(lambda y: jnp.sort(y)[:, 0], x.reshape(-1, rows, n)).ravel()
    return jb.Case(sort, x + np.eye(n, dtype=np.float32) + 1, expect=lambda: 2 * x[0])


@jb.register
@jb.args_product(precision=["highest", "default"])
def setting(precision):
    def fn():
        assert jax.config.jax_default_matmul_precision == precision
        return sleep_briefly(1)

    jax.config.update("jax_default_matmul_precision", precision)
    return jb.Case(fn, jit=False)


@jb.register
@jb.args_product(a=range(40), b=range(50))
def large(a, b):
    byte_count = 1000 + (a - 30) ** 2 + (b - 12) ** 2
    return jb.Case(int, jit=False, counters={"custom_bytes": byte_count})
"""


@pytest.fixture(scope="module")
def bench_directory(tmp_path_factory):
    return write_bench(tmp_path_factory.mktemp("tune") / "bench.py", BENCH_SOURCE).parent


def run_tune(bench_directory, tuned_axes, *flags, expected_status=0):
    """Run `tune --over tuned_axes`, assert its exit status, and return the report's groups."""
    result = run_jaxbench(
        "tune", "bench.py", "--over", tuned_axes, "--format=json", *flags, cwd=bench_directory
    )
    assert result.returncode == expected_status, result.stderr
    return json.loads(result.stdout)["groups"]


def get_rejection_kinds(group, axis):
    """Return the rejection kind of each rejected candidate in `group`, by its value on `axis`."""
    return {rejection["axes"][axis]: rejection["kind"] for rejection in group["rejected"]}


@pytest.fixture(scope="module")
def checked_group(bench_directory):
    """Tune the family `checked`, save checked.json, and return the only group of the report."""
    return run_tune(bench_directory, "steps,tail,unused", "--save=checked.json")[0]


def test_fastest_correct_candidate_wins_with_confidence_intervals(checked_group):
    assert (checked_group["best"]["steps"], checked_group["best"]["tail"]) == ("10", "0")
    assert (
        get_rejection_kinds(checked_group, "tail") == {"8": "wrong"}
        and checked_group["tried"] == checked_group["total"] == 12
    )
    assert (
        checked_group["runner_up"]["axes"]["steps"],
        checked_group["first"]["axes"]["steps"],
    ) == (
        "60",
        "200",
    )
    for candidate in (checked_group["runner_up"], checked_group["first"]):
        assert (
            candidate["ratio_low"] < candidate["ratio"] < candidate["ratio_high"]
            and candidate["ratio"] > 1.5
        )


def test_duplicate_program_is_timed_once_and_reference_is_computed_once(
    bench_directory, checked_group
):
    [duplicate] = checked_group["ties"]
    assert duplicate["unused"] != checked_group["best"]["unused"] and duplicate["steps"] == "10"
    batches = json.loads((bench_directory / "checked.json").read_text())["search"]["heats"][
        "checked"
    ]
    assert len({name for batch in batches for name in batch["values"]}) == 3
    # The six wrong candidates also share the six references of the moved inputs.
    assert (bench_directory / "references").read_text() == "x" * 7


@pytest.mark.parametrize("output_format", ["console", "markdown", "html"])
def test_merge_renders_saved_search(bench_directory, checked_group, output_format):
    text = run_jaxbench(
        "merge", "checked.json", "--format", output_format, cwd=bench_directory
    ).stdout
    assert "steps:10/tail:0" in text and "6 wrong" in text and "the same call as" in text


def test_unchecked_candidates_must_match_majority_output(bench_directory):
    majority_group, no_majority_group = run_tune(bench_directory, "index", expected_status=1)
    assert (majority_group["best"], get_rejection_kinds(majority_group, "index")) == (
        {"index": "1"},
        dict.fromkeys("03", "differs"),
    )
    assert (
        no_majority_group["best"] is None and "expect=" in no_majority_group["rejected"][0]["cause"]
    )


def test_search_continues_after_every_failure_kind(bench_directory):
    flags = ["--over=impl", "--timeout=3", "--no-check", "--format=json"]
    result = run_jaxbench("tune", "bench.py", *flags, cwd=bench_directory)
    assert result.returncode == 0 and "cannot reshape" not in result.stderr
    [group] = json.loads(result.stdout)["groups"]
    assert any("cannot reshape" in rejection["cause"] for rejection in group["rejected"])
    assert group["best"] == group["values"] == {"impl": "fast"}
    assert get_rejection_kinds(group, "impl") == {
        **dict.fromkeys(["crashes", "crashes_later"], "crashed"),
        **{"out_of_memory": "killed", "does_not_compile": "raised", "hangs": "timed_out"},
    }


def test_stale_output_buffer_does_not_pass_check(bench_directory):
    assert get_rejection_kinds(run_tune(bench_directory, "writer")[0], "writer") == {
        "no_op": "wrong"
    }
    result = run_jaxbench("run", "bench.py", "--benchmark_filter=buffered", cwd=bench_directory)
    assert result.stdout.count("wrong output") == 1


def test_candidates_that_differ_only_in_runtime_argument_are_not_duplicates(bench_directory):
    [group] = run_tune(bench_directory, "trip_count")
    assert (group["best"], group["ties"], group["rejected"]) == ({"trip_count": "2"}, [], [])


def test_jax_settings_are_isolated_per_candidate(bench_directory):
    assert run_tune(bench_directory, "precision")[0]["rejected"] == []


def test_tuned_returns_typed_values_from_merged_shards_without_starting_back_end(bench_directory):
    for shard in "12":
        flags = ["--metric=peak_bytes", f"--shard={shard}/2", f"--save={shard}.json"]
        assert len(run_tune(bench_directory, "rows,dtype,flag,rate", *flags)) == 1
    assert not run_jaxbench(
        "merge", "1.json", "2.json", "--out=both.json", cwd=bench_directory
    ).returncode
    code = (
        "import jax, jaxbench as jb; print(jb.tuned('both.json', 'memory', n=512)); jax.devices()"
    )
    env = os.environ | {"JAX_PLATFORMS": "none"}  # starting a back end fails on this platform
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=bench_directory, env=env, capture_output=True
    )
    assert result.stdout == b"{'rows': 8, 'dtype': dtype(bfloat16), 'flag': True, 'rate': 0.5}\n"
    assert result.returncode
    with pytest.raises(LookupError, match=r"no memory/n:7 .* only memory/n:256, memory/n:512"):
        jb.tuned(bench_directory / "both.json", "memory", n=7)
    with pytest.raises(LookupError, match="Did you mean memory"):
        jb.tuned(bench_directory / "both.json", "memroy", n=7)


def test_save_keeps_winners_of_other_devices_and_tuned_reports_missing_device(
    bench_directory, checked_group
):
    saved_search = json.loads((bench_directory / "checked.json").read_text())
    saved_search["groups"][0]["jax"] = "0.1"
    saved_search["earlier"] = [
        saved_search["groups"][0] | {"family": "setting", "device": "NVIDIA T4"}
    ]
    (winners_path := bench_directory / "winners.json").write_text(json.dumps(saved_search))
    with pytest.raises(LookupError, match="for NVIDIA T4, but this device is"):
        jb.tuned(winners_path, "setting")
    run_tune(bench_directory, "precision", "--axis=precision=highest", "--save", winners_path)
    run_tune(
        bench_directory,
        "precision",
        "--axis=precision=invalid",
        "--save",
        winners_path,
        expected_status=1,
    )
    assert jb.tuned(winners_path, "setting") == {"precision": "highest"}
    assert len(json.loads(winners_path.read_text())["earlier"]) == 3
    with pytest.warns(UserWarning, match=r"tuned with JAX 0\.1,"):
        assert jb.tuned(winners_path, "checked")["unused"] in [(2, 3), (4, 5)]


def test_large_search_resumes_after_interrupt(bench_directory):
    flags = ["--metric=custom_bytes", "--budget=12", "--save=large.json", "--resume"]
    command = [sys.executable, "-m", "jaxbench", "tune", "bench.py", "--over=a,b", *flags]
    with subprocess.Popen(command, cwd=bench_directory, stdout=subprocess.DEVNULL) as process:
        while not (bench_directory / "large.json").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    checkpointed_batches = json.loads((bench_directory / "large.json").read_text())["search"][
        "heats"
    ]["large"]
    [group] = run_tune(bench_directory, "a,b", *flags)
    batches = json.loads((bench_directory / "large.json").read_text())["search"]["heats"]["large"]
    assert (
        batches[: len(checkpointed_batches)] == checkpointed_batches
        and len(batches) > len(checkpointed_batches) > 0
    )
    assert group["tried"] < 1000 and group["value"] < 1100 and group["total"] == 2000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "name the axes"),
        (["--over=stps"], "Did you mean steps?"),
        (["--over=steps,index"], "no family has all"),
        (["--over=steps", "--metric=compile_time"], "cannot use --metric compile_time"),
        (["--over=precision", "--metric=nothing"], "no candidate has nothing"),
        (["--over=trip_count", "--metric=max_error"], "no candidate has max_error"),
        (["--over=steps", "--resume"], "needs --save"),
        (["--over=steps", "--save=references"], "not the complete JSON of jaxbench tune"),
    ],
)
def test_invalid_flags_exit_with_usage_error(bench_directory, checked_group, flags, message):
    result = run_jaxbench("tune", "bench.py", *flags, cwd=bench_directory)
    assert result.returncode == 2 and message in result.stderr, result.stderr


def test_tune_api_returns_and_saves_best_candidate(tmp_path):
    def sleep_and_scale(x, seconds, scale):
        time.sleep(seconds)
        return scale(x)

    x, scales = np.float32([1, 2]), {"wrong": np.positive, "correct": np.negative}
    axis_values = {"seconds": [0.01, 0.001], "scale": scales}
    result = jb.tune(sleep_and_scale, x, over=axis_values, jit=False, expect=lambda: -x)
    assert result.best == {"seconds": 0.001, "scale": np.negative} and len(result.rejected) == 2
    assert "*1.00" in repr(result)
    result.save(tmp_path / "tuned.json")
    assert jb.tuned(tmp_path / "tuned.json", "sleep_and_scale") == {
        "seconds": 0.001,
        "scale": "correct",
    }
