"""Tests of reading results in the JSON, CSV and console formats."""

import io
import json
import math
import re
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from saved_results import TABLE_HEADER, format_table, make_rows, save_results

from jaxbench.errors import UsageError
from jaxbench.formats import read
from jaxbench.formats.read import read_comparison, read_run
from jaxbench.formats.read_tables import TRUNCATION_NOTE
from jaxbench.formats.write_console import format_console_table
from jaxbench.formats.write_csv import format_csv
from jaxbench.formats.write_json import format_json
from jaxbench.results.rows import Row, RowDetails, Run

RATE_DETAILS = RowDetails(counter_units={"items_per_second": "/s"})
ROWS = [
    Row(
        "sort<int, 4>/8",
        1500.0,
        1250.0,
        70,
        "us",
        {"items_per_second": 2.5e6},
        details=RATE_DETAILS,
    ),
    Row("=column_mean", 25.5, 24.0, 900),
    Row("broken", error="no memory, twice"),
    Row("absent", skip="needs a GPU"),
    Row("fft/64", 100.0, 90.0, 50),
    Row("fft/64", 120.0, 110.0, 50),
    Row("fft/64", 110.0, 100.0, 2, aggregate="mean"),
    Row("fft/64", 14.0, 14.0, 2, aggregate="stddev"),
    Row("fft/64", 0.125, 0.25, 2, aggregate="cv"),
    Row("fft", 2.5, 2.25, aggregate="BigO", big_o="NlgN"),
    Row("fft", 0.5, 0.5, aggregate="RMS"),
    Row("last", 2e9, 1e9, 1, "s"),
]
TEXT_BY_WRITER = {
    write.__name__: write(Run({}, ROWS))
    for write in (format_json, format_csv, format_console_table)
}
CSV_HEADER = "name,iterations,real_time,cpu_time,time_unit\n"


def get_common_fields(rows):
    """Return the fields of each row that every format preserves."""
    return [
        (row.name, row.aggregate, row.real_ns, row.cpu_ns, row.counters, row.error, row.skip)
        for row in rows
    ]


def make_line_prefixer(prefix):
    """Return a function that prepends `prefix` to each line of a text.

    A `{}` field in `prefix` is replaced with a number that differs for each line.
    """
    return lambda text: "".join(
        f"{prefix.format(index * 7)}{line}\n" for index, line in enumerate(text.splitlines())
    )


@pytest.fixture
def read_results(tmp_path):
    """Return a function that writes text or bytes to a file and parses that file with `reader`."""

    def write_and_parse(text, reader=read_run):
        (path := tmp_path / "results").write_bytes(text.encode() if isinstance(text, str) else text)
        return reader(str(path))

    return write_and_parse


# Each function alters results as an editor, a log or a web page might.
TRANSFORMS = {
    "unchanged": str,
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without BOM": lambda text: text.encode("utf-16-le"),
    "notepad": lambda text: text.rstrip().encode("utf-8-sig"),
    "code fence": lambda text: f"Here's what I get, on 2 cores:\n\n```\n{text}```\nThanks\n",
    "build log": lambda text: f"[ 50%] Linking {{x}}\n{text}make: done in 3 s",
    "timestamps": make_line_prefixer("2030-01-01T10:00:{:02}.5Z "),
    "docker": make_line_prefixer("#9 {}.25 "),
    "quoted": make_line_prefixer("> "),
    "ANSI colour": lambda text: text.replace("fft", "\x1b[0;32mfft\x1b[m"),
    "non-breaking spaces": lambda text: text.replace("  ", "\xa0 "),
}


@pytest.mark.parametrize("transform_name", TRANSFORMS)
@pytest.mark.parametrize("writer_name", TEXT_BY_WRITER)
def test_every_format_parses_identically_after_each_transform(
    read_results, writer_name, transform_name
):
    run = read_results(TRANSFORMS[transform_name](TEXT_BY_WRITER[writer_name]))
    assert (get_common_fields(run.rows), run.notes) == (get_common_fields(ROWS), [])


@pytest.mark.parametrize("writer_name", ["format_json", "format_console_table"])
def test_text_without_line_breaks_is_parsed(read_results, writer_name):
    assert get_common_fields(
        read_results(" ".join(TEXT_BY_WRITER[writer_name].split())).rows
    ) == get_common_fields(ROWS)


def test_json_round_trip_preserves_run(read_results):
    details = {"axes": {"n": "8"}, "check": "passed", "samples_ns": [3, 4], "notes": ["slow"]}
    run = Run({"jaxbench": {"format_version": 1}}, ROWS + make_rows("f/n:8", 5.0, 6.0, **details))
    assert read_results(format_json(run)) == run


@pytest.mark.parametrize("writer_name", TEXT_BY_WRITER)
def test_truncated_file_yields_only_correct_rows(read_results, writer_name):
    text, truncation_note_count = TEXT_BY_WRITER[writer_name], 0
    for end in range(0, len(text.rstrip()), 7 if writer_name == "format_json" else 1):
        with suppress(UsageError):
            run = read_results(text[:end])
            truncation_note_count += TRUNCATION_NOTE in run.notes
            for row, expected_row in zip(run.rows, ROWS, strict=False):
                assert (row.full_name, row.real_ns) == (
                    expected_row.full_name,
                    expected_row.real_ns,
                ), text[:end]
            assert (
                writer_name != "format_json"
                or run.notes == [TRUNCATION_NOTE]
                or run.rows == read_results(text).rows
            )
    assert truncation_note_count > 20


def test_legacy_json_with_bare_nan_and_interleaved_output_is_parsed(read_results):
    rows = [("f", 10), ("f", 30), ("f_mean", 20), ("f_stddev", "-nan"), ("g_mean", "NaN")]
    body = ",\nwarming up [1]\n".join(
        f'{{\n"name": "{name}",\n"real_time": {ns},\n"cpu_time": 1\n}}' for name, ns in rows
    )
    run = read_results(f'{{"context": {{"executable": "C:\\x.exe"}}, "benchmarks": [{body}]}}')
    assert [row.aggregate for row in run.rows] == [None, None, "mean", "stddev", None]
    assert math.isnan(run.rows[3].real_ns) and run.rows[4].name == "g_mean"


def test_mean_without_stddev_is_parsed_as_aggregate(read_results):
    run = read_results(TABLE_HEADER + "f 5 ns 5 ns 900\nf 7 ns 7 ns 900\nf_mean 6 ns 6 ns 2\n")
    assert [(row.name, row.aggregate) for row in run.rows][-1] == ("f", "mean")


def test_case_names_with_aggregate_suffix_are_not_aggregates(read_results):
    run = read_results(TABLE_HEADER + "col_mean 5 ns 5 ns 900\ncol_stddev 9 ns 9 ns 400\n")
    assert [(row.name, row.aggregate) for row in run.rows] == [
        ("col_mean", None),
        ("col_stddev", None),
    ]


@pytest.mark.parametrize(
    "text",
    [
        TABLE_HEADER + "norm_BigO 5 ns 5 ns 900\nnorm_RMS 9 ns 9 ns 400\n"
        "fit_BigO 2.00 N 2.00 N\nfit_RMS 3 % 3 %\n",
        "name,iterations,real_time,cpu_time,time_unit\n"
        "norm_BigO,900,5,5,ns\nnorm_RMS,400,9,9,ns\nfit_BigO,,2,2,N\nfit_RMS,,0.03,0.03,\n",
    ],
    ids=["console", "CSV"],
)
def test_case_names_with_complexity_suffix_are_not_fits(read_results, text):
    assert [(row.name, row.aggregate) for row in read_results(text).rows] == [
        ("norm_BigO", None),
        ("norm_RMS", None),
        ("fit", "BigO"),
        ("fit", "RMS"),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("f 1 ns 1 ns 5 bytes_per_second=2Gi/s", {"bytes_per_second": 2**31}),
        ("f 1 ns 1 ns 5 bytes_per_second=2G/s", {"bytes_per_second": 2**31}),
        ("f 1 ns 1 ns 5 2GB/s 1k items/s", {"bytes_per_second": 2**31, "items_per_second": 1024}),
        ("f 1 ns 1 ns 5 per item=250ms hits=3k a label", {"per item": 0.25, "hits": 3000}),
        ("Benchmark Time CPU Iterations a b\nf 1 ns 1 ns 5 4 2M/s", {"a": 4, "b": 2e6}),
    ],
)
def test_console_counters_are_parsed(read_results, text, expected):
    assert read_results(text).rows[0].counters == expected


@pytest.mark.parametrize(
    "text",
    [
        "my case/8 1.5 µs 1.5 µs 10",
        "Benchmark Time(ns) CPU(ns) Iterations\n-----\nmy case/8 1500 1400 10\n",
        "| Benchmark | Time | CPU | Iterations |\n|--|\n| `my case/8` | 1.5 us | 1 us | 9 |",
        "sep=;\n" + CSV_HEADER.replace(",", ";") + "my case/8;1.000;1,5;1,5;us\n;;;;\n",
        "Name\tTime unit\tReal time\nmy case/8\tns\t1,500.0\n",
        CSV_HEADER + 'my case/8,10,"1,5E+03",2,ns\n',
    ],
)
def test_alternative_row_formats_are_parsed(read_results, text):
    assert [(row.name, row.real_ns) for row in read_results(text).rows] == [("my case/8", 1500)]


@pytest.mark.parametrize(
    "layout",
    [
        "Timings before and after. Before: {0} After: {1}",
        "## After (vs before)\n```\n{1}```\n**Before**\n```\n{0}```\n",
        "Before this change:\n{0}\nAfter this change:\n{1}",
    ],
)
@pytest.mark.parametrize("write", [format_json, format_csv, format_console_table])
def test_before_and_after_sections_are_parsed_as_two_runs(read_results, layout, write):
    texts = [write(Run({}, [Row("f", ns, ns, 9), Row("g", 7.0, 7.0, 9)])) for ns in (10.0, 5.0)]
    if write is format_csv:
        layout = layout.replace(": ", ":\n")
    runs = read_results(layout.format(*texts), read_comparison)
    assert [[row.real_ns for row in run.rows] for run in runs] == [[10, 7], [5, 7]]


def test_before_and_after_without_table_headers_are_parsed(read_results):
    runs = read_results("before: f 2 ns 2 ns 9 after: f 1 ns 1 ns 9", read_comparison)
    assert [(run.rows[0].name, run.rows[0].real_ns) for run in runs] == [("f", 2), ("f", 1)]


def test_trailing_comma_is_not_reported_as_truncation(read_results):
    assert read_results('{"benchmarks": [{"name": "f", "real_time": 1}],\n}').notes == []


def test_tables_of_different_cases_form_one_run(read_results):
    assert [
        row.name for row in read_results(format_table({"f": 1}) + format_table({"g": 2})).rows
    ] == ["f", "g"]


def make_single_row_json(**fields):
    """Return a JSON document with one row, which `fields` extends or overrides."""
    return json.dumps({"benchmarks": [{"name": "f", "real_time": 1} | fields]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("hello", "no google_benchmark results"),
        (TABLE_HEADER, "no complete row"),
        (format_table({"f": 1}) * 2, "reuse the name 'f'"),
        ("f 1 ns 1 ns 9\ng 1 ns 1 ns 9\n" * 2, "reuse the name 'f'"),
        (
            f"Before:\n{format_table({'f': 1})}After:\n{format_table({'f': 1})}",
            "give that file alone",
        ),
        (format_table({"f": "1,234"}), "decimals or thousands"),
        (CSV_HEADER + 'f,1,"1,234",5,ns\n', "decimals or thousands"),
        (CSV_HEADER + "f,1,fast,5,ns\n", "'fast', is not a number"),
        (CSV_HEADER + "f,1,5,5,weeks\n", "'weeks'"),
        ("name,real_time\nf,1\n", "no time_unit column"),
        (make_single_row_json(time_unit="weeks"), "'weeks' is not a time unit"),
        (make_single_row_json(real_time="fast"), "is not a number"),
        (make_single_row_json(jaxbench={"samples_ns": ["x"]}), "samples_ns has the wrong type"),
        (TEXT_BY_WRITER["format_json"].replace('"broken"', "broken", 1), "is not valid JSON"),
        (make_single_row_json().replace("1}", "1,}"), "line 1 is not valid JSON"),
        (format_json(Run({"jaxbench": {"format_version": 2}}, ROWS)), "Upgrade jaxbench"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_input_raises_usage_error_that_names_cause(read_results, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read_results(text)


def test_input_over_size_limit_is_rejected(tmp_path, monkeypatch):
    with (path := tmp_path / "huge").open("wb") as file:
        file.truncate(read.MAX_INPUT_BYTES + 1)
    with pytest.raises(UsageError, match="limit of 512 MiB"):
        read_run(str(path))
    monkeypatch.setattr(read, "MAX_INPUT_BYTES", 10)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"x" * 11)))
    with pytest.raises(UsageError, match="larger than"):
        read_run("-")


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    name=st.from_regex(r"[a-z=@+<\[µ][a-z<>|,\"/:\]é]{0,12}[a-z]", fullmatch=True),
    time_ns=st.floats(0.01, 1e12),
    unit=st.sampled_from(["ns", "us", "ms", "s"]),
)
def test_any_row_round_trips_through_every_format(tmp_path_factory, name, time_ns, unit):
    row = Row(name, time_ns, time_ns, 5, unit)
    run = Run({}, [row, replace(row, name="other_case")])
    for write in (format_json, format_csv, format_console_table):
        parsed_row, _ = read_run(
            str(save_results(tmp_path_factory.getbasetemp() / "any", write(run)))
        ).rows
        assert (parsed_row.name, parsed_row.real_ns) == (name, pytest.approx(time_ns, rel=0.006))
