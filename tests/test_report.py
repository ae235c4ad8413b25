"""Tests of the report renderers."""

import html
import json
import random
import shutil
import textwrap

import pytest
from conftest import run_jaxbench
from markdown_it import MarkdownIt
from saved_results import format_table, make_low_noise_rows, run_json_report, save_results

from jaxbench.analysis.comparison import Comparison, ComparisonRow
from jaxbench.analysis.differences import Difference
from jaxbench.commands.explain.layout import build_explanation_document
from jaxbench.report.comparison_layout import build_comparison_document, serialize_comparison
from jaxbench.report.render_commit import render_commit
from jaxbench.report.render_console import render_console
from jaxbench.report.render_html import render_html
from jaxbench.report.render_markdown import render_markdown
from jaxbench.results.rows import Row
from jaxbench.text import format_quantity

SPECIAL_CHARACTER_NAMES = [
    "</script><script>alert(1)</script>",
    "a|b\\|c",
    "[red]x[/red]",
    "=1+1",
    "__*a*`b`&lt;",
]
# JavaScript that returns the text of each result cell (`td.answer`) that extends beyond the
# viewport, and each number that wraps across lines.
FIND_LAYOUT_DEFECTS_JS = """() => {
  const defects = [...document.querySelectorAll(".rows[open] td.answer")]
    .filter((cell) => cell.getBoundingClientRect().right > innerWidth).map((td) => td.textContent);
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) for (const number of texts.currentNode.data.matchAll(/\\d+/g)) {
    const range = new Range();
    range.setStart(texts.currentNode, number.index);
    range.setEnd(texts.currentNode, number.index + number[0].length);
    if (range.getClientRects().length > 1) defects.push(number[0]);
  }
  return defects;
}"""


def make_document(*rows, **fields):
    return build_comparison_document(Comparison(list(rows), **fields))


@pytest.mark.parametrize("render", [render_console, render_markdown, render_html])
def test_console_markdown_and_html_show_all_row_fields(render):
    extra_fields = {"compile_ns": (2e6, 3e6), "program_changed": True, "note": "needs 40 s more"}
    counters = {"device_ns": (1e3, 2e3), "peak_bytes": (2**20, 2**21), "ceiling_share": (0.5, 0.8)}
    text = render(
        make_document(
            ComparisonRow("f", "slower", 1e3, 2e3, 2, 1.9, 2.1, counters=counters, **extra_fields),
            ComparisonRow("buggy", "differs", 1e3, 1, 0.001, compile_ns=(1, 1)),
            warnings=["Nothing differs."],
            differences=[Difference("jax", "0.9", "0.10")],
        )
    )
    for expected_text in [
        *("2.00× slower", "1.900–2.100", "2.00 ms → 3.00 ms", "program changed", "unknown"),
        *("needs 40 s more", "1.00 MiB → 2.00 MiB", "50.0% → 80.0%", "1.00 µs → 2.00 µs"),
        *("Nothing differs.", "jax: 0.9 → 0.10", "buggy (differs)", "2.000 (2.00× slower, over 1"),
    ]:
        assert expected_text in text
    assert "× faster" not in text


def test_json_includes_compile_time_program_change_and_counters():
    row = ComparisonRow(
        "f", "same", compile_ns=(1, 2), program_changed=False, counters={"c": (3, None)}
    )
    (row_json,) = serialize_comparison(Comparison([row]))["rows"]
    assert (row_json["after_compile_ns"], row_json["program_changed"]) == (2, False)
    assert row_json["counters"] == {"c": {"before": 3, "after": None}}


def test_markdown_collapses_only_unchanged_rows():
    rows = ComparisonRow("improved", "faster", 2, 1, 0.5), ComparisonRow("stable", "same", 1, 1, 1)
    visible_text, collapsed_text = render_markdown(make_document(*rows)).split("<details>")
    assert (
        "| improved |" in visible_text
        and "| stable |" not in visible_text
        and "| stable |" in collapsed_text
    )


@pytest.mark.parametrize("command", ["compare", "rank"])
def test_special_characters_in_names_are_escaped(tmp_path, command):
    path = save_results(tmp_path / "run", format_table(dict.fromkeys(SPECIAL_CHARACTER_NAMES, 5)))
    args = [command, *[path] * (2 if command == "compare" else 1), "--format"]
    console, markdown, json_text = (
        run_jaxbench(*args, output_format).stdout
        for output_format in ("console", "markdown", "json")
    )
    rendered_html = MarkdownIt().enable("table").render(markdown)
    for name in SPECIAL_CHARACTER_NAMES:
        assert name in console and json.dumps(name) in json_text
        assert f">{html.escape(name)}</td>" in rendered_html


def test_console_escapes_control_characters():
    text = render_console(make_document(ComparisonRow("a\x1b[2J\nb\ud800", "added", note="\x07")))
    assert "a\\x1b[2J b\\ud800" in text and text.replace("\n", "").isprintable()


def test_wide_grid_with_long_names_fits_72_columns():
    names = [f"{'k' * 45}/m:{m}/n:{n}" for m in range(2) for n in range(30)]
    text = render_console(
        make_document(*(ComparisonRow(name, "faster", 8, 4, 0.5, 0.4, 0.6) for name in names))
    )
    assert max(map(len, text.splitlines())) <= 72
    assert text.split().count("2.00") == 60 and all(name in text for name in names)


@pytest.mark.parametrize(
    ("value", "unit", "expected"),
    [(999.7, "ns", "1.00 µs"), (0.25, "ns", "0.250 ns"), (2e12, "ns", "2000 s"), (0, "", "0")],
)
def test_quantity_is_formatted_with_scaled_unit(value, unit, expected):
    assert format_quantity(value, unit) == expected


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_html_report_sorts_and_filters_in_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    grid = {f"f/m:{m}/n:{n}": 100 * m * n for m in range(1, 31) for n in range(1, 21)}
    times_by_side = [
        grid | dict.fromkeys(SPECIAL_CHARACTER_NAMES, 500),
        grid | {"f/m:9/n:9": 8.1e6, "f/m:2/n:3": 60},
    ]
    paths = [
        save_results(
            tmp_path / f"{index}",
            [row for name, ns in times.items() for row in make_low_noise_rows(name, ns)],
        )
        for index, times in enumerate(times_by_side)
    ]
    run_jaxbench("compare", *paths, "--out", tmp_path / "report.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 700})
        events = []
        for event in ("pageerror", "dialog", "request"):
            page.on(event, lambda _, event=event: events.append(event))
        page.goto((tmp_path / "report.html").as_uri())
        name_cells = page.locator(".rows td:first-child")

        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.locator(".heat td").count() == 600 and page.locator(".plot").count() == 20
        assert name_cells.count() == 500 and page.locator(".bar i").count() == 500
        page.click(".more")
        assert name_cells.count() == 605
        for column, first_name in [
            ("ratio", "m:2/n:3"),
            ("ratio", "m:9/n:9"),
            ("after", "m:2/n:3"),
        ]:
            page.get_by_role("button", name=column).click()
            assert name_cells.first.inner_text() == f"f/{first_name}"
        page.fill("input", "M:30/ n:2")
        assert name_cells.all_inner_texts() == ["f/m:30/n:2"]
        for query, row_count in {"f/m:1/n:1": 1, "conclusive": 0, "f/m:1/": 20}.items():
            page.fill("input", query)
            assert name_cells.count() == row_count
        page.fill("input", "")
        page.get_by_role("button", name="verdict").click()
        verdicts = page.locator(".rows td.answer").all_inner_texts()
        assert verdicts[0].endswith("faster") and not any(
            "slower" in verdict for verdict in verdicts[:400]
        )
        assert page.evaluate(FIND_LAYOUT_DEFECTS_JS) == []
        page.select_option("select", "slower")
        page.goto("about:blank"), page.go_back()
        assert name_cells.count() == {"slower": 1, "": 500}[page.input_value("select")]
        events.remove("request")
        page.select_option("select", "removed")
        assert sorted(name_cells.all_inner_texts()) == sorted(SPECIAL_CHARACTER_NAMES)
        # The only event allowed is one request for the page itself.
        assert set(events) <= {"request"} and len(events) < 2


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_ranking_and_explanation_fit_mobile_viewport(tmp_path):
    from playwright.sync_api import sync_playwright

    case_names = [
        f"spmm/nnz:16384/m:4096/k:4096/n:{n}/adjoint_a:0/adjoint_b:0" for n in (1024, 4096)
    ]
    rows = [Row(f"{name}/impl:cusparse", skip="needs a GPU") for name in case_names]
    for case_name, ns in zip(case_names, (1e5, 9e5), strict=True):
        rows += make_low_noise_rows(f"{case_name}/impl:dense", ns) + make_low_noise_rows(
            f"{case_name}/impl:bcoo", 3e5
        )
    run_jaxbench("rank", save_results(tmp_path / "run", rows), "--out", tmp_path / "rank.html")
    parts_ns = {"compute": 9e5, "transfer": 0, "dispatch": 5e4, "host": 5e4}
    case_fields = {
        "wall_ns": 1e6,
        "device_ns": 9e5,
        "parts_ns": parts_ns,
        "operations": [],
        "notes": [],
    }
    case_fields |= {"once_ns": {}, "bytes": {}, "bound": "memory"}
    case_fields |= {"layers": [], "lines": [], "attributed_share": 0}
    case_fields |= {"counters": {"memory_share": 0.8, "compute_share": 0.1}}
    context = {"device": {"kind": "CPU"}, "threads": {"cores": 2}, "versions": {"jax": "1"}}
    document = build_explanation_document("b.py", context, [{"name": case_names[0], **case_fields}])
    (tmp_path / "explain.html").write_text(render_html(document), encoding="utf-8")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 700})
        page.goto((tmp_path / "rank.html").as_uri())
        variant_table = page.locator(".rows").first
        assert variant_table.locator(".group").all_inner_texts() == case_names
        assert variant_table.locator(".good td:first-child").all_inner_texts() == ["dense", "bcoo"]
        assert (
            "cusparse" not in variant_table.inner_text()
            and page.evaluate(FIND_LAYOUT_DEFECTS_JS) == []
        )
        page.goto((tmp_path / "explain.html").as_uri())
        assert "bound by memory" in page.locator("dd").first.inner_text()
        assert page.locator("#roofline li").inner_text().startswith(case_names[0])
        assert page.evaluate(FIND_LAYOUT_DEFECTS_JS) == []


def test_best_and_worst_include_only_conclusive_rows():
    noisy_rows = [
        ComparisonRow(f"noisy/{ratio}", "inconclusive", 1, ratio, ratio, ratio / 20, ratio * 20)
        for ratio in (0.1, 9)
    ]
    summary = dict(
        make_document(*noisy_rows, ComparisonRow("precise", "faster", 2, 1, 0.5, 0.4, 0.6)).summary
    )
    assert (summary["Best"], "Worst" in summary) == ("0.500 precise (2.00× faster)", False)
    summary = dict(
        make_document(
            *(ComparisonRow(f"{ratio}", "unconfirmed", 1, ratio, ratio) for ratio in (0.5, 3))
        ).summary
    )
    assert (
        summary["Highest ratio"] == "3.000 3 (3.00× slower, unconfirmed)" and "Best" not in summary
    )


def make_random_rows(rng, names):
    rows = []
    for name in names:
        verdict = rng.choice(["faster", "slower", "same", "inconclusive", "differs", "failed"])
        ratio = rng.uniform(1.1, 30) ** {"faster": -1, "slower": 1, "same": 0.001}.get(verdict, 0.3)
        before_ns = 10 ** rng.uniform(0, 10)
        values = before_ns, before_ns * ratio, ratio, ratio / 1.04, ratio * 1.04
        rows.append(
            ComparisonRow(name, verdict)
            if verdict == "failed"
            else ComparisonRow(name, verdict, *values)
        )
    return rows


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "names",
    [
        [*SPECIAL_CHARACTER_NAMES, "# 1 ms", "k" * 60, "sort<int, 4>/8"],
        [f"svd/m:{m}/dtype:f32/n:{n}" for m in (1, 10, 500, 1000) for n in (2, 5, 50, 100, 800)],
    ],
    ids=["table", "matrix"],
)
def test_commit_report_round_trips_through_git_log(seed, names):
    rows = make_random_rows(random.Random(seed), names)
    metadata = {"Device": "NVIDIA H100", "Versions": "jax 0.9 → jax 0.10"}
    text = render_commit(
        Comparison(rows, environment=metadata, command="jaxbench ab", notes=["Try again"])
    )
    assert max(map(len, text.splitlines())) <= 72 and "jaxbench ab" not in text
    assert ("Speed-ups of" in text) == (len(names) > 16)
    message = textwrap.indent(f"Optimize the kernel\n\n{text}\nSigned 3 ms 4 ms same\n", "    ")
    parsed_report = run_json_report("compare", "-", input=message)
    assert (parsed_report["device"], parsed_report["versions"]) == tuple(metadata.values())
    for row, parsed_row in zip(rows, parsed_report["rows"], strict=True):
        assert (parsed_row["name"], parsed_row["verdict"]) == (row.name, row.verdict)
        if row.comparable_ratio:
            assert parsed_row["ratio"] == pytest.approx(row.ratio, rel=0.006)
        if row.ratio and len(names) <= 16:
            assert parsed_row["before_ns"] == pytest.approx(row.before, rel=0.006)
            assert parsed_row["ratio_high"] == pytest.approx(row.ratio_high, rel=0.006)
    truncated_result = run_jaxbench("compare", "-", input=text[: text.rindex("\n", 0, -1)])
    assert (truncated_result.returncode, "truncated" in truncated_result.stderr) == (2, True)
