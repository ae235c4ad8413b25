"""Tests of `jaxbench compare` on saved and pasted results."""

import json
import os

import pytest
from conftest import run_jaxbench
from hypothesis import given, settings
from hypothesis import strategies as st
from saved_results import (
    format_table,
    make_low_noise_rows,
    make_rows,
    run_json_report,
    save_results,
)

from jaxbench.analysis.suggestions import build_filter_regex
from jaxbench.results.rows import Row, RowDetails
from jaxbench.sides.targets import NameFilter


@pytest.fixture
def save_pair(tmp_path):
    """A function that saves two sets of results, and returns both paths."""
    return lambda before, after: (
        save_results(tmp_path / "old", before),
        save_results(tmp_path / "new", after),
    )


def get_verdicts(report):
    return {row["name"]: row["verdict"] for row in report["rows"]}


def test_pasted_grid_prints_summary_and_matrix_within_72_columns():
    size_by_name = {f"svd/m:{m}/n:{n}": m * n for n in (1, 20) for m in (1, 4, 100)}
    before_table = format_table({name: 1000 * size for name, size in size_by_name.items()})
    text = (
        f"Before: {before_table} After: {format_table(dict.fromkeys(size_by_name, 2000))}".replace(
            "\n", " "
        )
    )
    result = run_jaxbench(
        "compare", "-", input=text, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    lines = [line.split() for line in result.stdout.splitlines()]
    header_index = lines.index(["m", "\\", "n", "1", "20"])
    assert lines[header_index + 1 : header_index + 4] == [
        ["1", "0.50", "10.0"],
        ["4", "2.00", "40.0"],
        ["100", "50.0", "1000"],
    ]
    assert "0.061 (16.5× faster, over 6 rows)" in result.stdout
    assert "6 unconfirmed" in result.stdout and "jaxbench ab " in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 72 and "\x1b" not in result.stdout
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "json" in imported_modules and not imported_modules & {
        "jax",
        "numpy",
        "scipy",
        "jinja2",
        "rich",
    }


def test_repetitions_in_one_process_are_unconfirmed(save_pair):
    sides = [[Row("f", time_ns + i, time_ns, 10) for i in range(9)] for time_ns in (96.0, 296.0)]
    (row,) = run_json_report("compare", *save_pair(*sides))["rows"]
    assert (row["ratio"], row["ratio_low"], row["verdict"]) == (3, None, "unconfirmed")


def test_rows_get_expected_verdicts_and_geomean_uses_only_rows_with_ratios(save_pair):
    wrong_row = Row("wrong", error="off by 1", details=RowDetails(check="wrong"))
    names = ("increased", "decreased", "small_change", "crash", "wrong", "skip", "removed", "zero")
    before = [row for name in names for row in make_low_noise_rows(name, 100)]
    after = (
        make_low_noise_rows("increased", 800)
        + make_low_noise_rows("decreased", 12.5)
        + make_low_noise_rows("small_change", 108)
        + make_low_noise_rows("added", 1)
    )
    after += [
        *make_rows("crash", 1),
        Row("crash", error="crashed"),
        wrong_row,
        Row("skip", skip="no GPU"),
    ]
    report = run_json_report("compare", *save_pair(before, after + make_rows("zero", 0)))
    assert get_verdicts(report) == {
        **{
            "increased": "slower",
            "decreased": "faster",
            "small_change": "inconclusive",
            "crash": "failed",
        },
        **{"wrong": "wrong", "skip": "skipped", "removed": "removed", "zero": "inconclusive"},
        "added": "added",
    }
    assert report["geomean"] == pytest.approx(1.08 ** (1 / 3))
    wide_tolerance_report = run_json_report(
        "compare", *save_pair(before, after), "--tolerance", "90%"
    )
    assert get_verdicts(wide_tolerance_report)["small_change"] == "same"


def test_rows_match_across_units_and_clocks_preferring_exact_names(save_pair):
    before = format_table({"f/8": 2000, "g": 10, "g/real_time": 20})
    after = "f/8/process_time/real_time 1 us 1 us 5\ng/real_time 20 ns 9 ns 5\ng 10 ns 9 ns 5\n"
    rows = run_json_report("compare", *save_pair(before, after))["rows"]
    assert {row["name"]: row["ratio"] for row in rows} == {"f/8": 0.5, "g": 1, "g/real_time": 1}


def test_aggregate_only_results_are_compared_by_mean(save_pair):
    before = [Row("f", time_ns, time_ns, 10) for time_ns in (10.0, 10.0, 40.0)]
    after = format_table({"f_mean": 20, "f_median": 10, "f_stddev": 17})
    assert run_json_report("compare", *save_pair(before, after))["geomean"] == 1


def test_higher_rate_is_faster_and_passes_gate(save_pair):
    before_path, after_path = save_pair(
        *(make_low_noise_rows("f", 9, counters={"items_per_second": rate}) for rate in (1, 4))
    )
    flags = "--metric", "items_per_second", "--fail-above", "5"
    (row,) = run_json_report("compare", before_path, after_path, *flags)["rows"]
    assert (row["ratio"], row["verdict"]) == (pytest.approx(4), "faster")
    assert run_jaxbench("compare", after_path, before_path, *flags).returncode == 1
    assert (
        run_jaxbench("compare", before_path, after_path, *flags, "--better", "lower").returncode
        == 1
    )


FAILED_ROWS = [Row("g", error="crashed")]


@pytest.mark.parametrize(
    ("before", "after", "flags", "expected_status", "expected_text"),
    [
        (
            make_low_noise_rows("f", 10),
            make_low_noise_rows("f", 30),
            [],
            1,
            "1 row past the limit (f)",
        ),
        (
            make_low_noise_rows("f", 10),
            make_rows("f", 9, 12, 15),
            [],
            1,
            "past the limit, though undecided (f)",
        ),
        (make_low_noise_rows("f", 10), make_rows("f", 8, 10, 12), [], 0, "1 row undecided"),
        (make_rows("f", 10), make_rows("f", 11), [], 2, "--trust-ratio"),
        (make_rows("f", 10), make_rows("f", 11), ["--trust-ratio"], 1, "past the limit"),
        (make_rows("f", 10), make_rows("f", 10.4), ["--trust-ratio"], 0, "passed"),
        (
            make_low_noise_rows("f", 10),
            make_low_noise_rows("f", 10) + FAILED_ROWS,
            [],
            1,
            "failed or incorrect (g)",
        ),
        (
            make_low_noise_rows("f", 10) + FAILED_ROWS,
            make_low_noise_rows("f", 10) + make_low_noise_rows("g", 5),
            [],
            0,
            "passed",
        ),
        (
            make_low_noise_rows("f", 10),
            make_low_noise_rows("g", 10),
            [],
            1,
            "no row was timed on both sides",
        ),
        (
            format_table({"f": 1}),
            format_table({"f": 1}) + "g 12 ns 1",
            ["--trust-ratio"],
            1,
            "truncated",
        ),
        (
            format_table({"f": 1, "g": 1}),
            format_table({"f": 1, "g": "nan"}),
            ["--trust-ratio"],
            1,
            "(g)",
        ),
    ],
)
def test_fail_above_sets_exit_status_and_message(
    save_pair, before, after, flags, expected_status, expected_text
):
    result = run_jaxbench("compare", *save_pair(before, after), "--fail-above", "5", *flags)
    assert (result.returncode, expected_text in result.stderr) == (expected_status, True), (
        result.stderr
    )


def test_report_starts_with_differences_and_shell_quotes_suggested_command(tmp_path):
    paths = [
        save_results(
            tmp_path / revision,
            make_rows("f", 10, matmul_precision=precision),
            targets=["my bench.py"],
            versions={"jax": version, "numpy": "2"},
            git={"revision": revision, "dirty": False},
        )
        for revision, version, precision in (("aaa", "0.9", "full"), ("bbb", "0.10", "tf32"))
    ]
    text = run_jaxbench("compare", *paths).stdout
    header = text[: text.index("Verdicts")]
    assert "versions.jax: 0.9 → 0.10" in header and "precision (1 row): full → tf32" in header
    assert "numpy" not in header
    assert "jaxbench ab 'my bench.py' --before git:aaa --after git:bbb" in text


def test_invalid_usage_exits_2_without_overwriting_inputs(save_pair, tmp_path):
    before_path, after_path = save_pair(format_table({"f": 1}), format_table({"f": 2}))
    for args, expected_message in [
        ([before_path], "only one table"),
        ([before_path, tmp_path / "none"], "No such file"),
        (["-", "-"], "only one side"),
        ([before_path, after_path, "--metric", "cpu_tim"], "Did you mean cpu_time?"),
        ([before_path, after_path, "--out", after_path], "would overwrite"),
    ]:
        result = run_jaxbench("compare", *args)
        assert (result.returncode, result.stdout, expected_message in result.stderr) == (
            2,
            "",
            True,
        ), result.stderr
    assert (
        run_jaxbench("compare", before_path, after_path, "--out", tmp_path / "r.json").stdout == ""
    )
    assert json.loads((tmp_path / "r.json").read_text())["geomean"] == 2


def test_compare_and_rank_accept_output_of_run(bench, tmp_path):
    bench_path = bench("""
        @jb.register
        @jb.args_product(impl=["sort", "negate"])
        def f(impl):
            x = np.random.default_rng(0).random(20_000, np.float32)
            return jb.Case(jnp.sort if impl == "sort" else jnp.negative, x)
    """)
    output_path = tmp_path / "run.json"
    flags = (
        "--benchmark_repetitions=2",
        "--benchmark_min_time=0.02s",
        f"--benchmark_out={output_path}",
    )
    console_output = run_jaxbench("run", bench_path, *flags).stdout
    assert run_json_report("compare", "-", output_path, input=console_output)[
        "geomean"
    ] == pytest.approx(1, rel=0.2)
    for row in run_json_report("compare", output_path, output_path)["rows"]:
        assert row["ratio_low"] < row["ratio"] == 1 and row["after_compile_ns"] > 1e5
    fastest_row, slowest_row = run_json_report("rank", output_path)["groups"][0]["rows"]
    assert (fastest_row["rival"], slowest_row["rival"]) == ("negate", "sort")
    assert fastest_row["median_ns"] <= fastest_row["p99_ns"]


OLD_BENCHSTAT = """
name     old time/op  new time/op  delta
trace/8  2.50ms ± 4%  2.00ms ± 3%  -20.00%  (p=0.008 n=5+5)
lower     1.20s ± 1%   900ms ±12%     ~     (p=0.151 n=5+5)

name     old alloc/op  new alloc/op  delta
trace/8   10.0kB ± 0%   12.0kB ± 0%  +20.00%  (p=0.008 n=5+5)
"""
NEW_BENCHSTAT = """
        │   old.txt   │               new.txt               │
        │   sec/op    │   sec/op     vs base                │
trace/8   2.500m ± 4%   2.000m ± ∞ ¹  -20.00% (p=0.002 n=6)
lower      1.200 ± 1%   900.0m ± 12%        ~ (p=0.132 n=6)
geomean   54.77m        42.43m       -22.54%
"""


@pytest.mark.parametrize("text", [OLD_BENCHSTAT, NEW_BENCHSTAT])
@pytest.mark.parametrize("file_count", [1, 2])
def test_before_and_after_times_are_parsed_from_benchstat_table(tmp_path, text, file_count):
    (tmp_path / "table").write_text(text, encoding="utf-8")
    rows = run_json_report("compare", *[tmp_path / "table"] * file_count)["rows"]
    parsed_rows = [(row["name"], row["before_ns"], row["after_ns"]) for row in rows]
    assert parsed_rows == [("trace/8", 2.5e6, 2e6), ("lower", 1.2e9, 9e8)]


@given(
    st.sets(
        st.lists(st.sampled_from(["f", "n:1", "n:10", "a|b", "m:.", ""]), max_size=3).map("/".join)
    )
)
@settings(derandomize=True, max_examples=200)
def test_suggested_filter_matches_exactly_selected_names(names):
    selected_names = sorted(names)[::2] + sorted(names)[1::4]
    if selected_names:
        assert set(filter(NameFilter(build_filter_regex(selected_names)).matches, names)) == set(
            selected_names
        )
