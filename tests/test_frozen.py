"""Tests that files saved by earlier releases load without loss and produce the same reports.

tests/frozen/README.md describes each file.
"""

import json
from pathlib import Path

import pytest
from conftest import run_jaxbench

import jaxbench as jb
from jaxbench.formats.read import read_run
from jaxbench.formats.write_json import format_json

FROZEN_DIRECTORY = Path(__file__).parent / "frozen"
REPORT_NAMES = sorted(
    str(path.relative_to(FROZEN_DIRECTORY)) for path in FROZEN_DIRECTORY.rglob("reports/*.json")
)
# The wording under these keys may change between releases, so it is not compared. Text that a
# report copies from a saved file is checked by test_report_includes_saved_errors_and_skip_reasons.
MESSAGE_KEYS = {"note", "notes", "warnings", "message", "command"}


def load_frozen(name):
    return json.loads((FROZEN_DIRECTORY / name).read_text())


def run_json_command(*args, cwd=FROZEN_DIRECTORY):
    """Run jaxbench with `args`, and return its exit status and its parsed JSON output."""
    process = run_jaxbench(*args, "--format", "json", cwd=cwd)
    assert process.stdout, process.stderr
    return process.returncode, json.loads(process.stdout)


def assert_contains(actual, expected, ignored_keys=(), rel=1e-6, path="json"):
    """Assert that `actual` equals `expected` recursively, apart from extra keys in `actual`.

    `ignored_keys` are skipped at every depth. `rel` is the relative tolerance for floats, and
    `path` locates `actual` in failure messages.
    """
    if isinstance(expected, dict):
        assert isinstance(actual, dict), f"{path}: expected a dict, got {actual!r}"
        for key in expected.keys() - ignored_keys:
            assert key in actual, f"{path} has no key {key!r}"
            assert_contains(actual[key], expected[key], ignored_keys, rel, f"{path}[{key!r}]")
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), (
            f"{path}: expected a list of {len(expected)} items"
        )
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, ignored_keys, rel, f"{path}[{index}]")
    else:
        assert actual == (
            pytest.approx(expected, rel=rel, abs=0) if type(expected) is float else expected
        ), path


@pytest.mark.parametrize("name", REPORT_NAMES)
def test_report_matches_released_output(name):
    expected = load_frozen(name)
    status, actual = run_json_command(
        *expected["arguments"], cwd=(FROZEN_DIRECTORY / name).parents[1]
    )
    assert_contains(actual, expected["output"], {*MESSAGE_KEYS, "machine_changed"})  # a removed key
    assert actual.get("counts") == expected["output"].get("counts")
    assert status == expected["status"]


def test_merged_run_keeps_every_field_of_every_row():
    shards = [f"run_shard_{index}.json" for index in (3, 1, 2)]
    _, merged_run = run_json_command("merge", *shards)
    saved_rows = [row for shard in shards for row in load_frozen(shard)["benchmarks"]]
    assert not load_frozen(shards[0])["benchmarks"]

    def sort_by_name(rows):
        return sorted(rows, key=lambda row: (row["name"], row.get("repetition_index", 0)))

    # Only a merged run stores each family's index in the complete grid.
    index_keys = {"family_index", "per_family_instance_index"}
    assert_contains(
        sort_by_name(merged_run["benchmarks"]), sort_by_name(saved_rows), index_keys, rel=1e-12
    )


@pytest.mark.parametrize(
    "name", ["ab.json", "ab_interrupted.json", "ab_shard_1.json", "9929918/ab.json"]
)
def test_paired_run_round_trips(name):
    saved_report, (_, actual_report) = load_frozen(name), run_json_command("compare", name)
    # The `code` key of `origin` duplicates data that is stored elsewhere in the file.
    saved_report["paired"]["origin"].pop("code", None)
    assert_contains(actual_report["paired"], saved_report["paired"], {"format_version"}, rel=0)
    assert_contains(actual_report["rows"], saved_report["rows"], MESSAGE_KEYS)


def test_merged_shards_of_ab_keep_every_sample():
    shards = ["ab_shard_2.json", "ab_shard_1.json"]
    _, merged_report = run_json_command("merge", *shards)
    saved_cases = {
        case["name"]: case for shard in shards for case in load_frozen(shard)["paired"]["cases"]
    }
    merged_cases = {case["name"]: case for case in merged_report["paired"]["cases"]}
    assert merged_cases.keys() == saved_cases.keys()
    assert_contains(merged_cases, saved_cases, rel=0)


def test_report_includes_saved_errors_and_skip_reasons():
    paired_notes = {
        row["name"]: row.get("note") for row in run_json_command("compare", "ab.json")[1]["rows"]
    }
    assert "ZeroDivisionError" in paired_notes["failed"]
    assert "not here" in paired_notes["skipped"]
    assert "got 8.0, expected 7.0" in paired_notes["differs"]
    rows = run_json_command("compare", "run.json", "run.json")[1]["rows"]
    unpaired_notes = {row["name"]: row.get("note") for row in rows}
    assert "planted" in unpaired_notes["fails"]
    assert "not here" in unpaired_notes["skipped"]


@pytest.mark.parametrize("name", ["run.json", "9929918/run.json", "9929918/run_after.json"])
def test_run_keeps_every_field(name):
    assert_contains(
        json.loads(format_json(read_run(str(FROZEN_DIRECTORY / name)))),
        load_frozen(name),
        rel=1e-12,
    )


def test_tuning_record_keeps_every_sample():
    name = "9929918/tune.json"
    assert_contains(
        run_json_command("merge", name)[1]["search"], load_frozen(name)["search"], rel=0
    )


@pytest.mark.filterwarnings("ignore:.*was tuned with JAX")
def test_tuned_reads_latest_and_earlier_winners(monkeypatch):
    name = "9929918/tune.json"
    monkeypatch.setattr(
        "jaxbench.api.tuned.get_default_device_kind", lambda: load_frozen(name)["device"]
    )
    assert [jb.tuned(FROZEN_DIRECTORY / name, "sort", n=n) for n in (200, 400)] == [
        {"passes": 1}
    ] * 2
