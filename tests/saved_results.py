"""Helpers that build small result files for the tests of readers and reports."""

import json

from conftest import run_jaxbench

from jaxbench.formats.write_json import format_json
from jaxbench.results.rows import Row, RowDetails, Run

SEPARATOR = "-" * 50
TABLE_HEADER = f"{SEPARATOR}\nBenchmark          Time        CPU   Iterations\n{SEPARATOR}\n"


def format_table(times_ns):
    """Return a console table with one row for each (case name, time) item in `times_ns`."""
    return TABLE_HEADER + "".join(
        f"{name}   {time_ns} ns   {time_ns} ns   100\n" for name, time_ns in times_ns.items()
    )


def make_rows(name, *times_ns, counters=None, **details):
    """Return one row of the case `name` for each value in `times_ns`.

    Each row has a different process identifier. `details` are further fields of `RowDetails`.
    """
    return [
        Row(
            name,
            time_ns,
            time_ns,
            10,
            counters=counters or {},
            details=RowDetails(process=f"p{index}", **details),
        )
        for index, time_ns in enumerate(times_ns)
    ]


def make_low_noise_rows(name, time_ns, **details):
    """Return five rows whose times are within 1% of `time_ns`."""
    return make_rows(name, *(time_ns * factor for factor in (0.99, 1, 1.01, 1, 1)), **details)


def save_results(path, content, **context_fields):
    """Write `content`, which is text or a list of rows, to `path`, and return `path`.

    A list of rows is written as JSON, with `context_fields` in its `jaxbench` context.
    """
    if not isinstance(content, str):
        content = format_json(Run({"jaxbench": {"format_version": 1} | context_fields}, content))
    path.write_text(content, encoding="utf-8")
    return path


def run_json_report(*args, **kwargs):
    """Run jaxbench with `args`, assert that it succeeds, and return its parsed JSON report."""
    result = run_jaxbench(*args, "--format", "json", **kwargs)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
