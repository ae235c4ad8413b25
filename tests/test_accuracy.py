"""Tests of the `max_error` accuracy metric in `ab`, `compare` and `rank`."""

import json
import re
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import run_jaxbench, write_bench
from saved_results import make_rows, run_json_report, save_results

from jaxbench.results.rows import Row, RowDetails
from jaxbench.worker.guards.accuracy import compute_accuracy
from jaxbench.worker.guards.arrays import hash_tree
from jaxbench.worker.guards.tolerance import Tolerance

BENCH = """
import itertools

P, Q = np.random.default_rng(1).standard_normal((2, 64, 64), np.float32)
BFLOAT16 = jnp.bfloat16


def register_family(name, factory):
    jb.register(jb.args_product(new=[False, True])(factory), name=name)


def get_dtype(new):
    return BFLOAT16 if new else np.float32


def make_matmul(new):
    return lambda p, q: p.astype(get_dtype(new)) @ q.astype(get_dtype(new))


def make_cast_case(new, fn):
    return jb.Case(fn, P.astype(get_dtype(new)), Q.astype(get_dtype(new)))


def make_step(new):
    return lambda p: {"loss": (p * p).sum(), "state": [p, p + new]}


def make_stale_fn(new):
    calls = itertools.count()
    return lambda p: p * (1 if new and next(calls) > 3 else 2)


gradient = jax.grad(lambda x: x[0].sum(), allow_int=True)
compute_reference = lambda: P.astype(float) @ Q
register_family("low_precision", lambda new: jb.Case(make_matmul(new), P, Q))
register_family(
    "declared",
    lambda new: jb.Case(make_matmul(new), P, Q, expect=compute_reference, tolerance=0.02),
)
register_family("undeclared", lambda new: jb.Case(make_matmul(new), P, Q, expect=compute_reference))
register_family("bf16_inputs", lambda new: make_cast_case(new, jnp.matmul))
register_family(
    "bf16_and_wrong_op", lambda new: make_cast_case(new, jnp.add if new else jnp.matmul)
)
register_family("full_output", lambda new: jb.Case(make_step(new), P))
register_family(
    "loss_only", lambda new: jb.Case(make_step(new), P, compare=lambda out: out["loss"])
)
register_family("stale", lambda new: jb.Case(make_stale_fn(new), P, jit=False))
register_family("cycled", lambda new: jb.Case(lambda p, k: p + k * new, P, jb.Cycle(0.0, 1.0)))
register_family("integers", lambda new: jb.Case(gradient, (P, np.int32([1, 2]))))
register_family("new_reference", lambda new: jb.Case(lambda p: p + new, P, expect=lambda: P + new))
register_family("zero_output", lambda new: jb.Case(lambda p: p * 0, P))
register_family("unverified", lambda new: jb.Case(time.sleep, 1e-4 if new else 1e-3, jit=False))
"""


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    """The path of the saved `ab` results for BENCH, and the console report."""
    bench_path = write_bench(tmp_path_factory.mktemp("sides") / "bench.py", BENCH)
    sides = ["--before=axis:new=0", "--after=axis:new=1", "--tolerance=300"]
    result = run_jaxbench(
        "ab", bench_path, *sides, "--save", output_path := bench_path.with_name("ab.json")
    )
    assert result.returncode == 1, result.stderr
    return output_path, result.stdout


@pytest.fixture(scope="module")
def rows(saved_run):
    return {row["name"]: row for row in json.loads(saved_run[0].read_text())["rows"]}


def get_max_error(row, side="after"):
    return row["counters"]["max_error"][side]


def test_rows_are_classified_as_differs_unverified_or_wrong(rows):
    differing_names = [name for name, row in rows.items() if row["verdict"] == "differs"]
    assert differing_names == [
        "low_precision",
        "bf16_and_wrong_op",
        "full_output",
        "stale",
        "cycled",
    ]
    assert [name for name, row in rows.items() if row.get("unverified")] == [
        "new_reference",
        "zero_output",
        "unverified",
    ]
    assert rows["undeclared"]["verdict"] == "wrong"


def test_low_precision_row_shows_ratio_and_error_but_is_excluded_from_geomean(rows, saved_run):
    low_precision_row = rows["low_precision"]
    assert (
        low_precision_row["ratio_low"]
        < low_precision_row["ratio"]
        < low_precision_row["ratio_high"]
    )
    assert 1e-3 < get_max_error(low_precision_row) < 2e-2
    columns = next(line for line in saved_run[1].splitlines() if line.endswith("differs")).split()
    assert (f"{low_precision_row['ratio']:.3f}", f"{get_max_error(low_precision_row):.2g}") == (
        columns[-4],
        columns[-2],
    )
    assert "over 7 rows" in saved_run[1]
    assert "output dtype (4 rows): float32 → bfloat16" in saved_run[1]


def test_max_error_uses_reference_when_available(rows):
    for name in ("declared", "undeclared"):
        assert 0 < get_max_error(rows[name], "before") < 1e-5 < get_max_error(rows[name]) < 2e-2
    assert 1e-3 < get_max_error(rows["bf16_inputs"]) < 2e-2
    assert get_max_error(rows["loss_only"]) == 0


def test_mismatch_note_includes_pytree_path(rows):
    assert "in output['state'][1], at [" in rows["full_output"]["note"]


def test_best_row_is_labelled_if_its_output_is_unverified(saved_run):
    best_text = run_jaxbench("compare", saved_run[0], "--tolerance=2").stdout.partition("Best:")[2]
    assert re.match(
        r"\S+ unverified \(\S+ faster, output unverified\)", " ".join(best_text.split())
    )


def test_max_error_metric_determines_verdicts(saved_run):
    result = run_jaxbench(
        "compare", saved_run[0], "--metric=max_error", "--tolerance=2", "--format=json"
    )
    rows = {row["name"]: row for row in json.loads(result.stdout)["rows"]}
    assert rows["declared"]["verdict"] == rows["bf16_inputs"]["verdict"] == "slower"
    assert rows["declared"]["ratio"] > 1000 and rows["bf16_inputs"]["ratio"] is None
    assert (rows["loss_only"]["verdict"], rows["unverified"]["verdict"]) == ("same", "skipped")


def test_compare_and_rank_use_max_error_of_saved_runs(tmp_path):
    def make_checked_row(name, time_ns, max_error):
        return Row(
            name,
            time_ns,
            time_ns,
            1,
            counters={"max_error": max_error},
            details=RowDetails(check="passed"),
        )

    old_path = save_results(
        tmp_path / "old", [make_checked_row("f", 9, 1e-7), make_checked_row("g", 9, 0.0)]
    )
    new_path = save_results(
        tmp_path / "new", [make_checked_row("f", 3, 1e-3), make_checked_row("g", 9, 0.0)]
    )
    assert (
        run_jaxbench(
            "compare", old_path, new_path, "--metric=max_error", "--fail-above=50"
        ).returncode
        == 1
    )
    assert (
        run_jaxbench(
            "compare", new_path, old_path, "--metric=max_error", "--fail-above=50"
        ).returncode
        == 0
    )
    variants_path = save_results(
        tmp_path / "variants",
        [make_checked_row("f/impl:fast", 3, 1e-3), make_checked_row("f/impl:accurate", 9, 1e-7)],
    )
    assert "1e-07" in run_jaxbench("rank", variants_path).stdout
    winners = [
        run_json_report("rank", variants_path, *flags)["groups"][0]["winner"]
        for flags in ([], ["--metric=max_error"])
    ]
    assert winners == ["fast", "accurate"]
    unchecked_path = save_results(
        tmp_path / "unchecked", make_rows("f/impl:a", 1) + make_rows("f/impl:b", 5)
    )
    assert "a (output unverified)" in run_jaxbench("rank", unchecked_path).stdout


@pytest.mark.parametrize("seed", range(10))
def test_max_error_is_smallest_passing_tolerance(seed):
    rng = np.random.default_rng(seed)
    expected = rng.standard_normal((rng.integers(1, 400), 300)) * 10.0 ** rng.integers(-30, 3)
    actual = np.asarray(
        expected * (1 + 1e-3 * rng.standard_normal(expected.shape)), order=rng.choice([*"CF"])
    )
    expected_error = np.max(
        np.abs(actual - expected) / (np.abs(expected) + np.sqrt(np.mean(expected**2)))
    )

    def check_with_tolerance(tolerance):
        return compute_accuracy([("", actual)], [expected], Tolerance(declared=tolerance))

    assert check_with_tolerance(1).max_error == pytest.approx(expected_error)
    assert (
        not check_with_tolerance(1.001 * expected_error).problem
        and "1 of" in check_with_tolerance(0.999999 * expected_error).problem
    )


@pytest.mark.parametrize("fill_value", [0, -1e9])
def test_check_does_not_copy_large_output(fill_value):
    expected = np.full((2000, 2000), 300, np.float32)
    expected[:9] = fill_value
    actual = jnp.asarray(expected) + 1
    tracemalloc.start()
    try:
        assert compute_accuracy([("", actual)], [expected.T], Tolerance()).problem
        assert hash_tree(actual) != hash_tree(expected.T)
        assert tracemalloc.get_traced_memory()[1] < expected.nbytes / 3
    finally:
        tracemalloc.stop()
