"""Tests of `jaxbench history` on the stores that `track` writes, and on saved runs."""

import json
import math
import random
import shutil
from pathlib import Path

import pytest
from conftest import run_jaxbench

from jaxbench.commands.history.command import read_timeline
from jaxbench.formats.store import CaseValues, Link, Store, StoreEntry

FROZEN_STORE = Path(__file__).parent / "frozen/store"
# A case name that injects a script into any report that does not escape it.
HTML_CASE_NAME = "a|</script><img src=x onerror=alert(1)>/n:1"


def make_commit_hash(commit_index):
    """Return a fake hash whose first three hexadecimal digits are `commit_index`."""
    return f"{commit_index:03x}".ljust(40, "a")


def add_entry(directory, commit_index, ratios, base_index=None, machine="A", **link_fields):
    """Write an entry for the commit `commit_index` to the store in `directory`.

    `ratios` maps each case name to its time relative to the commit `base_index`, which defaults to
    the previous commit. `link_fields` are further fields of the `Link` that holds those ratios.
    Commit 0 has no link.
    """
    base_index = commit_index - 1 if base_index is None else base_index
    link_rows = {name: (math.log(ratio), 0.001, 12) for name, ratio in ratios.items()}
    links = (
        [
            Link(
                make_commit_hash(base_index),
                make_commit_hash(commit_index),
                CaseValues.from_mapping(link_rows, 3),
                **link_fields,
            )
        ]
        if commit_index
        else []
    )
    ancestry = [
        make_commit_hash(index)[:12]
        for index in (base_index - 1, base_index, commit_index)
        if index >= 0
    ]
    entry_fields = (
        make_commit_hash(commit_index),
        f"{HTML_CASE_NAME} {commit_index}",
        "2026-01-01",
        f"{commit_index:03}",
        ancestry,
        "bench.py",
        [],
    )
    values = CaseValues.from_mapping(dict.fromkeys(ratios, 1e6 if machine == "A" else 3e6), 1)
    keyword_fields = {"machine": {"Device": machine}, "values": values, "links": links}
    Store(directory).write_entry(
        StoreEntry(*entry_fields, "real_time", "", False, **keyword_fields)
    )


@pytest.fixture
def store(tmp_path):
    """Return the directory of a store with 20 commits. The machine changes at commit 10."""
    (directory := tmp_path / "store").mkdir()
    for commit_index in range(20):
        ratios = {"flat": 1, "drifts": 1.01 if 5 <= commit_index < 15 else 1}
        ratios[HTML_CASE_NAME] = {3: 0.8, 17: 1.5}.get(commit_index, 1)
        add_entry(
            directory,
            commit_index,
            ratios | ({"removed": 1} if commit_index < 9 else {}),
            machine="AB"[commit_index >= 10],
        )
    return directory


def run_history(directory, *flags, expected_status=0):
    """Run `history` on `directory`, assert its exit status, and return the parsed JSON report."""
    result = run_jaxbench("history", directory, "--format=json", *flags)
    assert result.returncode == expected_status, result.stderr
    return json.loads(result.stdout)


def summarize_changes(report):
    """Return (case name, kind, commit index) for each change in `report`."""
    return [
        (change["name"], change["kind"], int(change["first"][4:7], 16))
        for change in report["changes"]
    ]


def test_changes_are_sorted_worst_first_and_exclude_machine_changes(store):
    report = run_history(store, "--fail-above=25")
    assert summarize_changes(report) == [
        (HTML_CASE_NAME, "step", 17),
        ("drifts", "creep", 5),
        (HTML_CASE_NAME, "step", 3),
    ]
    assert report["changes"][1]["ratio"] == pytest.approx(1.01**10, 0.001)
    assert report["machine_changes"] == [
        {"first": f"git:{make_commit_hash(10)}", "before": "A", "after": "B"}
    ]
    since_report = run_history(
        store, "--fail-above=25", "--since", make_commit_hash(15)[:7], expected_status=1
    )
    assert summarize_changes(since_report) == [(HTML_CASE_NAME, "step", 17)]


def test_change_measured_across_jax_versions_is_note_instead_of_change(store):
    add_entry(store, 20, {"flat": 2}, versions="jax 1 → jax 2")
    report = run_history(store)
    assert len(report["changes"]) == 3 and "jax 1 → jax 2" in report["notes"][0]


def test_commits_that_are_not_ancestors_of_last_commit_are_excluded(store):
    add_entry(store, 20, {"flat": 2}, base_index=16)
    report = run_history(store)
    assert ("flat", "step", 20) in summarize_changes(report) and (
        HTML_CASE_NAME,
        "step",
        17,
    ) not in summarize_changes(report)
    assert make_commit_hash(19)[:12] in report["warnings"][0]
    report = run_history(store, "--until", make_commit_hash(19)[:7])
    assert summarize_changes(report)[0] == (HTML_CASE_NAME, "step", 17) and not report["warnings"]


def test_counter_rising_from_zero_fails_gate_without_ratio(tmp_path):
    for day in range(1, 9):
        run = make_google_benchmark_run(1000, day, 4)
        run["benchmarks"][0]["spills"] = 100 * (day > 4)
        (tmp_path / f"{day}.json").write_text(json.dumps(run))
    flags = ["--metric=spills", "--fail-above=10", "--trust-ratio"]
    assert [
        change["ratio"] for change in run_history(tmp_path, *flags, expected_status=1)["changes"]
    ] == [None]
    assert not run_history(tmp_path, *flags, "--since", tmp_path / "5.json")["changes"]


def test_corrupt_file_is_reported_and_other_entries_load(store):
    [file], rng = store.glob(f"{make_commit_hash(12)[:12]}*"), random.Random(0)
    text = file.read_text()
    corrupt_contents = [
        "",
        text[:200],
        "[]",
        text.replace("0.001", "NaN"),
        text.replace('"flat": 3', '"f": [3'),
    ]
    corrupt_contents += [
        json.dumps(json.loads(text) | {key: [[7]]}) for key in list(json.loads(text))[1:]
    ]
    for content in corrupt_contents:
        file.write_text(content)
        timeline = read_timeline(str(store))
        assert file.name in timeline.warnings[0] and len(timeline.points) == 19, content
    for offset in rng.sample(range(len(text)), 60):  # Some of these edits leave the file valid.
        file.write_text(text[:offset] + rng.choice('0-"e,') + text[offset + 1 :])
        assert len(read_timeline(str(store)).points) >= 19
    file.write_text(json.dumps(json.loads(text), indent=1).replace("\n", "\r\n"), encoding="utf-16")
    assert not read_timeline(str(store)).warnings


def test_report_does_not_overwrite_store_entry(store):
    result = run_jaxbench("history", store, "--out", next(store.iterdir()))
    assert result.returncode == 2 and "would overwrite" in result.stderr


def test_store_from_earlier_release_loads():
    report = run_history(FROZEN_STORE)
    assert not report["warnings"] and [change["kind"] for change in report["changes"]] == ["step"]


def make_google_benchmark_run(time_ns, day, cpu_count):
    row = {
        "name": "f",
        "iterations": 9,
        "real_time": time_ns,
        "cpu_time": time_ns,
        "time_unit": "ns",
    }
    context = {
        "date": f"2026-03-{day:02}T01:00:00+01:00",
        "num_cpus": cpu_count,
        "host_name": str(day),
    }
    return {"context": context, "benchmarks": [row]}


def make_pytest_benchmark_run(time_ns, day, cpu_count):
    row = {
        "name": "test_f",
        "fullname": "t.py::test_f",
        "stats": {"mean": time_ns / 1e9, "rounds": 5},
    }
    metadata = {
        "machine_info": {"cpu": {"count": cpu_count}},
        "commit_info": {"id": make_commit_hash(day)},
    }
    return metadata | {"benchmarks": [row], "datetime": f"2026-03-{day:02}T01:00:00.5"}


@pytest.mark.parametrize("make_run", [make_google_benchmark_run, make_pytest_benchmark_run])
def test_saved_runs_are_ordered_by_date_and_their_step_is_unconfirmed(tmp_path, make_run):
    rng = random.Random(0)
    for day in range(1, 25):
        time_ns = rng.gauss(1000, 10) * (1.3 if day >= 8 else 1) * (2 if day >= 16 else 1)
        (tmp_path / f"{day * 7 % 25}.json").write_text(
            json.dumps(make_run(time_ns, day, 4 - (day >= 16)))
        )
    (tmp_path / "truncated.json").write_text("{")
    report = run_history(tmp_path, "--fail-above=10", "--trust-ratio", expected_status=1)
    [step] = report["changes"]
    assert step["first"] == (
        f"git:{make_commit_hash(8)}"
        if make_run is make_pytest_benchmark_run
        else f"saved:{tmp_path}/6.json"
    )
    assert step["verdict"] == "unconfirmed" and step["ratio"] == pytest.approx(1.3, 0.02)
    assert len(report["machine_changes"]) == 1 and "truncated.json" in report["warnings"][0]
    assert "needs intervals" in run_jaxbench("history", tmp_path, "--fail-above=10").stderr


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_dashboard_fits_mobile_viewport_and_is_interactive_without_extra_requests(store, tmp_path):
    from playwright.sync_api import sync_playwright

    run_jaxbench("history", store, "--out", tmp_path / "index.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, events = browser.new_page(viewport={"width": 390, "height": 700}), []
        for event in ("pageerror", "dialog", "request"):
            page.on(event, lambda _, event=event: events.append(event))
        page.goto((tmp_path / "index.html").as_uri())
        titles = page.locator("#trails figcaption")
        assert titles.all_inner_texts()[:2] == [HTML_CASE_NAME, "drifts"] and titles.count() == 4
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.fill("#trails input", "drifts")
        page.locator("#trails svg").press("ArrowRight")
        readout = page.locator("#trails figure b").inner_text()
        assert readout == f"1.105, 3 ms at {make_commit_hash(15)[:12]}" and events == ["request"]
