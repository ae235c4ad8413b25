"""Records this machine's timing noise, which tests/simulation.py replays.

A trace holds consecutive samples of one kernel in one new process. The times are divided by the
kernel's median over all processes, and nothing is filtered, so the traces keep their outliers,
their drift and the variance between processes. Run this on an otherwise idle machine.
"""

import json
import statistics
from contextlib import closing, nullcontext
from typing import Any

from measuring import CASES_DIRECTORY, ROOT, run_background_load

from jaxbench.engine.process import ForkServer
from jaxbench.engine.runner import Job, Runner
from jaxbench.engine.sampler import Sampler
from jaxbench.engine.selection import Task
from jaxbench.engine.worker_group import WorkerGroup
from jaxbench.protocol import Prepare, Sample
from jaxbench.results.record import Record
from jaxbench.sides.launch import LaunchConfig
from jaxbench.sides.side import Side
from jaxbench.sides.targets import NameFilter
from jaxbench.stats.samples import SAMPLE_NS

OUTPUT_PATH = ROOT / "tests" / "recordings" / "noise.json"
KERNELS = ("add_64", "softmax_128", "dot_192")  # one call of each fits in a sample
PROCESS_COUNT, SAMPLE_COUNT = 10, 300  # per condition, and per trace

Traces = dict[str, list[list[Sample]]]  # indexed by kernel, process and sample


def record_traces(runner: Runner) -> Traces:
    """Sample each task of `runner` in PROCESS_COUNT new processes."""
    traces: Traces = {name: [] for name in KERNELS}

    def record_trace(worker_group: WorkerGroup, task: Task) -> None:
        worker_group.send_request(0, Prepare(task.case.name, None))
        with Sampler(runner, worker_group) as sampler:
            sampler.open_loops([0])
            specs = [(0, 0, max(1, round(SAMPLE_NS / sampler.call_ns[0])))] * SAMPLE_COUNT
            # Bypass `sampler`, which would drop the outliers.
            traces[task.case.name].append(worker_group.take_samples(specs, {}))

    for _ in range(PROCESS_COUNT):
        runner.run_pass(runner.tasks, record_trace)
    if failed_names := [task.case.name for task in runner.tasks if task.has_failed]:
        raise SystemExit(f"these kernels failed: {', '.join(failed_names)}")
    return traces


def serialize_traces(traces_by_condition: dict[str, Traces]) -> dict[str, Any]:
    """Return the traces as integers, indexed by condition, kernel and process."""
    medians_ns = {
        name: statistics.median(
            sample.values["real_time"]
            for traces in traces_by_condition.values()
            for trace in traces[name]
            for sample in trace
        )
        for name in KERNELS
    }

    def serialize_trace(trace: list[Sample], median_ns: float) -> dict[str, list[int]]:
        return {
            "time_permille": [
                round(1000 * sample.values["real_time"] / median_ns) for sample in trace
            ],
            "starved_percent": [round(100 * sample.starved_fraction) for sample in trace],
        }

    return {
        condition: {
            name: [serialize_trace(trace, medians_ns[name]) for trace in traces[name]]
            for name in KERNELS
        }
        for condition, traces in traces_by_condition.items()
    }


def main() -> None:
    config = LaunchConfig(CASES_DIRECTORY / "mixed.py", [], CASES_DIRECTORY, steady_allocator=True)
    name_filter, traces_by_condition = NameFilter(f"^({'|'.join(KERNELS)})$"), {}
    with (
        closing(ForkServer(config, [Side()], False)) as fork_server,
        Runner(Job([[config]], name_filter, fork_server=fork_server), Record([""])) as runner,
    ):
        runner.select_tasks()
        for condition in ("quiet", "busy"):
            with run_background_load() if condition == "busy" else nullcontext():
                traces_by_condition[condition] = record_traces(runner)
    text = json.dumps(serialize_traces(traces_by_condition), separators=(",", ":"))
    OUTPUT_PATH.parent.mkdir(exist_ok=True)
    OUTPUT_PATH.write_text(text + "\n")
    print(f"wrote {len(text) // 1000} KB to {OUTPUT_PATH.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
