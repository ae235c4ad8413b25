"""Tests of `jaxbench rank`."""

import pytest
from conftest import run_jaxbench
from saved_results import format_table, make_rows, run_json_report, save_results

from jaxbench.results.rows import Row, RowDetails

TIMES_NS = {"numpy": {1: 10, 10: 101, 100: 1000}, "jax": {1: 50, 10: 100, 100: 250}}
GRID_TABLE = format_table(
    {
        f"sum/n:{n}/impl:{impl}": time_ns
        for impl in TIMES_NS
        for n, time_ns in TIMES_NS[impl].items()
    }
)


def test_rank_reports_statistics_for_each_variant(tmp_path):
    rows = make_rows("f/impl:slow", 3000, 5000, samples_ns=[4000] * 10)
    rows += make_rows("f/impl:fast", 1000, samples_ns=[900] * 98 + [5000, 9000])
    rows += [Row("f/impl:buggy", error="off by 1", details=RowDetails(check="wrong"))]
    path = save_results(tmp_path / "run", rows)
    fast_row, slow_row, wrong_row = run_json_report("rank", path)["groups"][0]["rows"]
    assert (fast_row["calls_per_second"], fast_row["median_ns"], fast_row["p99_ns"]) == (
        1e6,
        900,
        5000,
    )
    assert (slow_row["times_slower"], slow_row["added_ns"], slow_row["p99_ns"]) == (4, 3000, None)
    assert (wrong_row["status"], wrong_row["mean_ns"]) == ("wrong", None)
    text = " ".join(run_jaxbench("rank", path).stdout.split())
    assert "slow 250k 4.00 µs 0% 4.00 µs - 4.00× slower +3.00 µs" in text


def test_baseline_rows_are_sorted_worst_first_and_tie_is_not_crossover():
    ranking = run_json_report("rank", "-", input=GRID_TABLE)
    (comparison,) = ranking["against_baseline"]
    assert (comparison["rival"], comparison["baseline"]) == ("jax", "numpy")
    assert [(row["name"], row["standing"], row["verdict"]) for row in comparison["rows"]] == [
        ("sum/n:1", "worse", "unconfirmed"),
        ("sum/n:10", "level", "unconfirmed"),
        ("sum/n:100", "better", "unconfirmed"),
    ]
    assert [list(crossover.values()) for crossover in ranking["crossovers"]] == [
        ["sum", "n", "10", "numpy", "100", "jax"]
    ]
    (comparison,) = run_json_report("rank", "-", "--baseline", "jax", input=GRID_TABLE)[
        "against_baseline"
    ]
    assert (comparison["rival"], comparison["rows"][0]["ratio"]) == ("numpy", 4)


@pytest.mark.parametrize(
    ("text", "flags", "expected_groups"),
    [
        (GRID_TABLE, ["--by", "n", "--filter", "jax"], [["1", "10", "100"]]),
        (GRID_TABLE, ["--all", "--filter=-n:10"], [["sum/n:1/impl:numpy", "sum/n:1/impl:jax"]]),
        (
            format_table({"a/1": 2, "b/1": 1, "a/2": 3, "b/2": 4}),
            ["--by=family"],
            [["b", "a"], ["a", "b"]],
        ),
        (format_table({"a": 2, "b": 1}), [], [["b", "a"]]),
    ],
    ids=["axis", "all", "family", "no impl"],
)
def test_flags_determine_groups_of_ranked_rows(text, flags, expected_groups):
    actual_groups = run_json_report("rank", "-", *flags, input=text)["groups"]
    assert [[row["rival"] for row in group["rows"]] for group in actual_groups] == expected_groups


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--by", "imp"], "Did you mean impl?"),
        (["--rival", "jx"], "Did you mean jax?"),
        (["--rival", "jax", "--baseline", "jax"], "no group contains"),
        (["--filter", "svd"], "no case"),
    ],
)
def test_invalid_flags_exit_with_usage_error(flags, message):
    result = run_jaxbench("rank", "-", *flags, input=GRID_TABLE)
    assert result.returncode == 2 and message in result.stderr


def test_difference_within_tolerance_has_no_winner():
    text = format_table({"f/impl:a": 1000, "f/impl:b": 1007, "f/impl:c": 2000})
    [group] = run_json_report("rank", "-", input=text)["groups"]
    assert [row["standing"] for row in group["rows"]] == ["level", "level", "slower"]
    assert (
        group["winner"] is None and "level (a, b)" in run_jaxbench("rank", "-", input=text).stdout
    )


def test_repeated_by_flag_ranks_over_both_axes():
    [group] = run_json_report("rank", "-", "--by=impl", "--by=n", input=GRID_TABLE)["groups"]
    assert [row["rival"] for row in group["rows"][:3]] == ["numpy/1", "jax/1", "jax/10"]


def test_rows_of_different_sizes_or_families_have_winner_only_with_all_flag():
    text = format_table({"f/n:1": 1, "f/n:100": 100, "g/n:1": 5})
    assert [group["winner"] for group in run_json_report("rank", "-", input=text)["groups"]] == [
        None,
        None,
    ]
    assert "fastest" not in run_jaxbench("rank", "-", input=text).stdout.lower()
    assert run_json_report("rank", "-", "--all", input=text)["groups"][0]["winner"] == "f/n:1"
