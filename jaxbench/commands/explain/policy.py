"""Implements the policy of `explain`, which profiles each case once."""

import re
from pathlib import Path
from typing import Any

from jaxbench.engine.runner import Runner
from jaxbench.engine.sampler import Sampler
from jaxbench.engine.selection import Task
from jaxbench.engine.worker_group import WorkerFaultError, WorkerGroup
from jaxbench.errors import UsageError
from jaxbench.protocol import Explain, Prepare
from jaxbench.stats.samples import DEFAULT_TRIAL_SECONDS, estimate_value
from jaxbench.text import format_quantity


def explain_cases(
    runner: Runner,
    hlo_directory: Path | None,
    trace_directory: Path | None,
    explanations: list[dict[str, Any]],
) -> None:
    """Profile each selected case, and append its result to `explanations`.

    Each result is appended immediately, so that an interruption loses no completed case. HLO text
    is written to `hlo_directory` and profiler traces to `trace_directory`, if those are set.
    """
    used_stems: set[str] = set()
    tasks = [task for task in runner.tasks if not task.is_whole_script]
    if not tasks:
        raise UsageError(
            "explain needs a jitted call or a timeit statement, but only the row of the whole "
            "script is selected; put the code in one of those"
        )

    def explain_case(worker_group: WorkerGroup, task: Task) -> None:
        name = task.case.name
        runner.job.on_progress(len(explanations) / len(tasks), name)
        stem = re.sub(r"[^\w-]+", "_", name)[:120]
        while stem in used_stems:
            stem += "_"
        used_stems.add(stem)
        output_paths = (
            f"{hlo_directory / stem}.hlo" if hlo_directory else None,
            str(trace_directory / stem) if trace_directory else None,
        )
        try:
            wall_ns, uneven_note = _time_typical_call(runner, worker_group, name)
            explanation = worker_group.send_request(0, Explain(wall_ns, *output_paths)).explanation
            explanation["notes"] = [
                uneven_note if note.startswith("uneven:") else note for note in explanation["notes"]
            ]
        except WorkerFaultError as error:
            [fault] = error.faults
            explanation = {"skip" if fault.kind == "skipped" else "error": fault.message}
            if fault.kind == "wrong":
                explanation["check"] = "wrong"
        explanations.append({"name": name, **explanation})

    runner.run_pass(tasks, explain_case)


def _time_typical_call(runner: Runner, worker_group: WorkerGroup, name: str) -> tuple[float, str]:
    """Prepare and time the case `name`. Return a call's wall time, and a note if it is uneven.

    The profile describes a typical call, so it excludes the recurring slow calls of an uneven case.
    """
    worker_group.send_request(0, Prepare(name, None, runner.job.check, annotates_layers=True))
    with Sampler(runner, worker_group) as sampler:
        sampler.open_loops([0])
        sampler.watch_calls()
        if (pattern := sampler.patterns.get(0)) and pattern.is_uneven:
            mean_text = format_quantity(pattern.mean_ns, "ns")
            note = f"uneven: this is a typical call, but the mean is {mean_text}"
            return estimate_value(pattern.call_times_ns), note
        sampler.run_trial(DEFAULT_TRIAL_SECONDS)
    return estimate_value(sampler.list_values(0)), ""
