"""Time `history` on synthetic stores of 500 cases, and time their dashboards in Chromium.

The ratios are simulated: each case has 1% noise per round, and one case in ten has a step change.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from jaxbench.formats.store import SHORT_HASH_LENGTH, CaseValues, Link, Store, StoreEntry

CASE_COUNT, ROUND_COUNT, NOISE_STDDEV = 500, 12, 0.01
CASE_NAMES = tuple(
    f"family_{i // 25}/m:{2 ** (i % 5 + 4)}/n:{2 ** (i // 5 % 5 + 4)}" for i in range(CASE_COUNT)
)


def populate_store(directory: Path, commit_count: int) -> dict[str, str]:
    """Write `commit_count` entries, and return the commit of each injected step by case name."""
    rng, log_times = np.random.default_rng(commit_count), np.zeros((commit_count, CASE_COUNT))
    commits = [hashlib.sha1(str(i).encode()).hexdigest() for i in range(commit_count)]
    step_indices = {
        case_index: int(rng.integers(1, commit_count)) for case_index in range(0, CASE_COUNT, 10)
    }
    for case_index, commit_index in step_indices.items():
        log_times[commit_index:, case_index] = rng.choice([-0.2, 0.1])
    store = Store(directory)
    for commit_index, commit in enumerate(commits):
        # As `track` does, link each commit to its parent and to its predecessor in a Fenwick tree.
        base_indices = (
            {commit_index - 1, commit_index - (commit_index & -commit_index)}
            if commit_index
            else set()
        )
        links = []
        for base_index in base_indices:
            log_ratios = rng.normal(
                log_times[commit_index] - log_times[base_index],
                NOISE_STDDEV,
                (ROUND_COUNT, CASE_COUNT),
            )
            link_statistics = (
                log_ratios.mean(0),
                log_ratios.std(0, ddof=1) / ROUND_COUNT**0.5,
                np.full(CASE_COUNT, ROUND_COUNT),
            )
            links.append(
                Link(
                    commits[base_index],
                    commit,
                    CaseValues(CASE_NAMES, np.transpose(link_statistics)),
                )
            )
        ancestry = [
            ancestor[:SHORT_HASH_LENGTH]
            for ancestor in commits[min(base_indices, default=0) : commit_index + 1]
        ]
        date = str(np.datetime64("2024-01-01") + commit_index // 2)
        entry_fields = (
            commit,
            f"Commit {commit_index}",
            date,
            f"{date} {commit_index}",
            ancestry,
            "bench.py",
            ["jaxbench"],
        )
        times = CaseValues(
            CASE_NAMES, 1e5 * np.exp(rng.normal(log_times[commit_index], 0.1))[:, None]
        )
        machine = {"Device": f"Machine {commit_index // 300}"}
        store.write_entry(
            StoreEntry(*entry_fields, "real_time", "", False, "", machine, {}, times, {}, links)
        )
    return {
        CASE_NAMES[case_index]: f"git:{commits[commit_index]}"
        for case_index, commit_index in step_indices.items()
    }


def measure_history(store_directory: Path, output_path: Path) -> str:
    """Run `jaxbench history`, and format its wall time, peak memory and output size."""
    start = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "jaxbench", "history", store_directory, "--out", output_path]
    )
    peak_kib = os.wait4(process.pid, 0)[2].ru_maxrss
    return (
        f"{time.monotonic() - start:.1f} s, {peak_kib >> 10} MiB, "
        f"{output_path.stat().st_size / 1e6:.1f} MB"
    )


def measure_dashboard(html_path: Path) -> str:
    """Format the times that the dashboard takes to load and to filter its cases."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, start = browser.new_page(viewport={"width": 390, "height": 700}), time.monotonic()
        page.goto(html_path.as_uri())
        page.wait_for_selector("#trails .trail")
        load_end = time.monotonic()
        page.fill("#trails input", "family_7")
        page.wait_for_selector("text=25 of 500 cases")
        return f"opens in {load_end - start:.1f} s, filters in {time.monotonic() - load_end:.2f} s"


if __name__ == "__main__":
    for commit_count in (500, 1000, 2000):
        with tempfile.TemporaryDirectory() as temp_directory:
            (store_directory := Path(temp_directory, "store")).mkdir()
            injected_steps = populate_store(store_directory, commit_count)
            html_path = Path(temp_directory, "a.html")
            json_path = Path(temp_directory, "a.json")
            print(
                f"{commit_count} commits. HTML: {measure_history(store_directory, html_path)}; "
                f"{measure_dashboard(html_path)}"
            )
            print(f"  JSON: {measure_history(store_directory, json_path)}", end="; ")
            detected_steps = [
                (change["name"], change["first"])
                for change in json.loads(json_path.read_text())["changes"]
            ]
            correct_count = len(injected_steps.items() & detected_steps)
            print(
                f"{correct_count} of {len(injected_steps)} steps detected, "
                f"{len(detected_steps) - correct_count} false alarms",
                flush=True,
            )
