"""Simulated workers and a simulated clock, for running the real engine and policies in tests.

A `Simulation` takes the role of the fork server. Its workers answer the protocol's requests from
`SimulatedCase`s, with the noise that scripts/record_noise.py recorded. A run depends only on its
arguments, even with concurrent worker slots.
"""

import json
import math
import os
import random
import tempfile
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import pytest

from jaxbench import protocol
from jaxbench.commands.ab.policy import PairedPolicy
from jaxbench.commands.options import finalize_result
from jaxbench.commands.run.aggregator import RepetitionOptions, ResultAggregator
from jaxbench.commands.run.policy import RowSettings, TablePolicy
from jaxbench.commands.tune.candidates import group_candidates
from jaxbench.commands.tune.policy import TuningPolicy
from jaxbench.commands.tune.results import evaluate_group
from jaxbench.engine import runner as runner_module
from jaxbench.engine import threads, worker_pool
from jaxbench.engine.budget import Budget, BudgetExceededError
from jaxbench.engine.runner import Job, Runner
from jaxbench.protocol import CaseMetadata, Fault
from jaxbench.results.record import Record
from jaxbench.sides.launch import LaunchConfig
from jaxbench.sides.side import Side
from jaxbench.sides.targets import NameFilter
from jaxbench.stats.samples import DEFAULT_TRIAL_SECONDS, SAMPLE_NS, SLOW_CALL_NS
from jaxbench.stats.verdicts import DEFAULT_TOLERANCE
from jaxbench.system import clock
from jaxbench.worker.warm_up import WARM_UP_NS

FIRST_PID = 1 << 30  # above the largest PID of any kernel
LOAD_SECONDS, START_SECONDS, COMPILE_SECONDS, REQUEST_SECONDS = 0.1, 0.1, 0.05, 1e-4
SLOW_START_FACTOR = 3
PROCESS_BYTES, AVAILABLE_BYTES = 200 << 20, 32 << 30
DIFFERENT_SIDES = (Side("old"), Side("new"))


class Trace:
    """The recorded noise of one process, with one entry per SAMPLE_NS. It repeats cyclically."""

    def __init__(self, time_permille, starved_percent):
        self.length, factors = len(time_permille), [value / 1000 for value in time_permille]
        starved_times = [a * b / 100 for a, b in zip(factors, starved_percent, strict=True)]
        self._cumulative_sums = [[0, *accumulate(values)] for values in (factors, starved_times)]

    def compute_noise(self, start, count):
        """Return the time factor and the starved fraction of `count` entries from index `start`."""
        start %= self.length
        cycle_count, end = divmod(start + count, self.length)
        times, starved_times = self._cumulative_sums
        total = cycle_count * times[-1] + times[end] - times[start]
        starved_total = cycle_count * starved_times[-1] + starved_times[end] - starved_times[start]
        return total / count, starved_total / total


@cache
def load_traces(condition):
    """Return the traces of "quiet", "busy" or "noiseless", indexed by kernel and process."""
    if condition == "noiseless":
        return [[Trace([1000], [0])]]
    recording = json.loads((Path(__file__).parent / "recordings/noise.json").read_text())
    return [[Trace(**trace) for trace in traces] for traces in recording[condition].values()]


@dataclass(frozen=True)
class Failure:
    """A fault that a case causes in response to `request_type`."""

    kind: str  # "killed", "crashed", "raised" or "hang"
    request_type: type = protocol.Prepare
    side_index: int | None = 0  # None for both sides
    max_count: float = math.inf  # over all processes
    needs_overlap: bool = False  # it occurs only while another process sets up the same case
    needs_persistent_loop: bool = False
    min_time: float = 0


@dataclass(frozen=True)
class SimulatedCase:
    """A case named `f/n:INDEX`. Each tuple has one item per side."""

    times_ns: tuple[float, ...] = (2e6, 2e6)  # the true time of a call
    shared_times_ns: tuple[float, ...] = ()  # replaces `times_ns` if the sides share a process
    # Returns a time factor, which is drawn once per process and variant.
    draw_time_factor: Callable[[random.Random], float] = lambda rng: 1
    # Takes the index of a timed sample in its loop, and returns its delay in nanoseconds.
    get_delay_ns: Callable[[int], float] = lambda sample_index: 0
    is_delay_starved: bool = True  # False if the starved fraction does not show the delay
    first_call_delay_ns: float = 0
    slow_start_calls: int = 0  # the number of initial calls that SLOW_START_FACTOR applies to
    can_share_process: bool = True
    is_identical: bool = False
    item_counts: tuple[float, ...] = ()
    outputs: tuple[str, ...] = ()
    failure: Failure | None = None
    leaves_state: bool = False
    input_bytes: int = 0
    device_memory_fraction: float = 0  # setup fails if the sum in one process would exceed 1
    setup_seconds: float = COMPILE_SECONDS


class Event(NamedTuple):
    """A request that a worker has received."""

    request: protocol.Message
    case_name: str  # "" unless the request is addressed to a prepared case
    pid: int
    start_time: float
    end_time: float
    process_count: int  # the number of live workers


@dataclass
class Loop:
    """The state of one prepared variant."""

    name: str
    case: SimulatedCase
    side_index: int
    call_ns: float
    first_call_ns: float = 0
    call_count: int = 0
    is_persistent: bool = False
    samples: list[protocol.Sample] = field(default_factory=list)

    def build_metadata(self):
        counts = self.case.item_counts
        work = {"items_per_second": counts[self.side_index]} if counts else {}
        return CaseMetadata(compile_ns=COMPILE_SECONDS * 1e9, work=work)


class SimulatedWorker:
    """A replacement for `jaxbench.engine.process.Worker`, without a process."""

    def __init__(self, simulation, launch_config):
        self.pid, self.cores = FIRST_PID + len(simulation.workers), ()
        self.is_alive, self.suspensions, self.suspended_at = True, [], 0.0
        self._simulation, self._side_index = simulation, launch_config.variant_index
        self._trace = simulation.rng.choice(simulation.traces)
        self._trace_index = simulation.rng.randrange(self._trace.length)
        self._loops, self._time_factors, self._pending_replies = {}, {}, deque()
        self._marker_file, self._is_clean = None, True
        self._loops_by_name = {"": self._loops}

    @property
    def resident_bytes(self):
        loops = (loop for loops in self._loops_by_name.values() for loop in loops.values())
        return self.is_alive * (PROCESS_BYTES + sum(loop.case.input_bytes for loop in loops))

    def send_signal(self, signal_number):
        pass

    def kill(self):
        self._simulation.process_count -= self.is_alive
        self.is_alive = False

    shutdown = kill

    def send_request(self, variant_index, request):
        """Compute the reply, and the time at which it is ready."""
        simulation, self._request = self._simulation, request
        if not self.is_alive:
            return  # `receive_reply` repeats the fault
        self._end_time = simulation.time + REQUEST_SECONDS
        try:
            handle_request = self._HANDLERS[type(request)]
            self._reply = handle_request(self, variant_index, request)
        except _FaultError as error:
            self._reply = error.args[0]
        name = self._loops[variant_index].name if variant_index in self._loops else ""
        simulation.events.append(
            Event(
                request, name, self.pid, simulation.time, self._end_time, simulation.process_count
            )
        )

    def receive_reply(self, timeout, budget):
        simulation = self._simulation
        if isinstance(self._request, protocol.Prepare):
            simulation.executor.yield_slot()  # no policy holds a lock during this request
        wait_seconds = max(0, self._end_time - simulation.time)
        remaining_seconds = max(0, budget.get_remaining_seconds())
        simulation.time += min(wait_seconds, timeout, remaining_seconds)
        if remaining_seconds <= min(wait_seconds, timeout):
            raise BudgetExceededError(remaining_seconds)
        if timeout < wait_seconds:
            message = f"timed out after {timeout:g} s"
            self._reply, self._end_time = Fault("timed_out", message, ends_process=True), 0
        if isinstance(self._reply, Fault) and self._reply.ends_process:
            self.kill()
        return self._reply

    def _inject_failure(self, variant_index):
        """Raise _FaultError if the current request triggers the failure of the variant's case."""
        loop, simulation = self._loops[variant_index], self._simulation
        failure = loop.case.failure
        if (
            not failure
            or not isinstance(self._request, failure.request_type)
            or (failure.needs_persistent_loop and not loop.is_persistent)
            or simulation.time < failure.min_time
            or failure.side_index not in (None, loop.side_index)
            or simulation.failure_counts[loop.name] >= failure.max_count
        ):
            return
        if failure.needs_overlap and not any(
            event.end_time > simulation.time
            for event in simulation.list_events(protocol.Prepare, loop.name)
        ):
            return
        simulation.failure_counts[loop.name] += 1
        if failure.kind == "raised":
            raise _FaultError(Fault("raised", "OSError", cause=f"OSError in {loop.name}"))
        if self._marker_file:
            self._marker_file.write_bytes(variant_index.to_bytes(4, "little"))
        if failure.kind == "hang":
            self._end_time = math.inf
        raise _FaultError(Fault(failure.kind, f"the process {failure.kind}", ends_process=True))

    def _run_calls(self, loop, count, delay_ns=0):
        """Advance by `count` calls, and return their elapsed time and their starved time."""
        slow_count = min(count, max(0, loop.case.slow_start_calls - loop.call_count))
        true_ns = loop.call_ns * (count + (SLOW_START_FACTOR - 1) * slow_count)
        # Every sample consumes an entry, because samples with equal noise would hide variance.
        entry_count = round(true_ns / SAMPLE_NS) or 1
        factor, starved_fraction = self._trace.compute_noise(self._trace_index, entry_count)
        self._trace_index += entry_count
        loop.call_count += count
        self._end_time += (true_ns * factor + delay_ns) / 1e9
        starved_ns = true_ns * factor * starved_fraction + delay_ns * loop.case.is_delay_starved
        return true_ns * factor + delay_ns, starved_ns

    def _load_cases(self, variant_index, request):
        self._end_time += LOAD_SECONDS
        return protocol.Loaded(self._simulation.descriptors)

    def _start_backend(self, variant_index, request):
        simulation = self._simulation
        self._end_time += START_SECONDS
        self._marker_file = request.marker_file and simulation.directory / request.marker_file
        device = {"platform": simulation.platforms[self._side_index]}
        return protocol.Started({"device": device, "threads": {"cores": simulation.core_count}})

    def _prepare_case(self, variant_index, request):
        simulation, case = self._simulation, self._simulation.cases[request.name]
        side_index = 0 if request.is_candidate else variant_index
        times_ns = (self._marker_file and case.shared_times_ns) or case.times_ns
        if (key := (request.name, side_index)) not in self._time_factors:
            self._time_factors[key] = case.draw_time_factor(simulation.rng)
        used_fraction = sum(loop.case.device_memory_fraction for loop in self._loops.values())
        if used_fraction + case.device_memory_fraction > 1:
            raise _FaultError(Fault("raised", "JaxRuntimeError: RESOURCE_EXHAUSTED"))
        call_ns = times_ns[side_index] * self._time_factors[key]
        self._loops[variant_index] = loop = Loop(request.name, case, side_index, call_ns)
        simulation.loops.append(loop)
        self._is_clean &= not case.leaves_state
        self._end_time += case.setup_seconds
        if case.input_bytes:
            used_bytes = sum(worker.resident_bytes for worker in simulation.workers)
            simulation.peak_bytes = max(simulation.peak_bytes, used_bytes)
        self._inject_failure(variant_index)
        loop.first_call_ns = self._run_calls(loop, 1, case.first_call_delay_ns)[0]
        self._is_validation = request.is_validation
        ready = protocol.Ready(bool(case.outputs), False, None, "", "", loop.build_metadata())
        self._pending_replies.extend([protocol.Waiting(True)] * 2 * request.waits_for_lock)
        self._pending_replies.append(ready)
        return self._pending_replies.popleft()

    def _open_loop(self, variant_index, request):
        self._inject_failure(variant_index)
        loop = self._loops[variant_index]
        call_ns, loop.is_persistent = loop.first_call_ns, request.is_persistent
        # As in `warm_up_case`, a slow first call is the whole warm-up.
        if call_ns <= SLOW_CALL_NS or loop.case.slow_start_calls:
            count = math.ceil((WARM_UP_NS + request.extra_seconds * 1e9) / loop.call_ns)
            count += request.pattern.slow_start_iterations if request.pattern else 0
            call_ns = self._run_calls(loop, count)[0] / count
        traits = protocol.CallTraits(
            "hlo",
            may_be_stateful=bool(loop.case.slow_start_calls),
            process_settings={"setting": str(loop.case.can_share_process or loop.side_index)},
            identity=loop.name if loop.case.is_identical else None,
        )
        return protocol.Opened(
            call_ns,
            may_be_periodic=traits.may_be_stateful,
            traits=traits if self._is_validation else None,
            peak_resident_bytes=self.resident_bytes,
        )

    def _watch_calls(self, variant_index, request):
        loop = self._loops[variant_index]
        count = math.ceil(request.seconds * 1e9 / loop.call_ns)
        mean_ns = self._run_calls(loop, count)[0] / count
        return protocol.CallPattern(
            count, mean_ns, mean_ns, mean_ns, slow_start_iterations=loop.case.slow_start_calls
        )

    def _take_samples(self, variant_index, request):
        samples = []
        for index, untimed_count, count in request.sample_specs:
            self._inject_failure(index)
            loop = self._loops[index]
            if untimed_count:
                self._run_calls(loop, untimed_count)
            delay_ns = loop.case.get_delay_ns(len(loop.samples))
            elapsed_ns, starved_ns = self._run_calls(loop, count, delay_ns)
            values = {"real_time": elapsed_ns / count, "cpu_time": elapsed_ns / count}
            sample = protocol.Sample(count, values, elapsed_ns / count, starved_ns / elapsed_ns)
            loop.samples.append(sample)
            samples.append(sample)
        return protocol.SamplesTaken(samples)

    def _close_loop(self, variant_index, request):
        self._inject_failure(variant_index)
        loop = self._loops[variant_index]
        return protocol.Closed(loop.build_metadata(), {}, changes_process=loop.case.leaves_state)

    def _activate_case(self, variant_index, request):
        self._loops = self._loops_by_name.setdefault(request.name, {})
        return protocol.Done()

    def _reset_state(self, variant_index, request):
        self._loops.clear()
        return protocol.WasReset(self._is_clean)

    def _save_output(self, variant_index, request):
        loop = self._loops[variant_index]
        Path(request.directory).mkdir()
        Path(request.directory, "output").write_text(loop.case.outputs[loop.side_index])
        return protocol.Done()

    def _compare_output(self, variant_index, request):
        loop = self._loops[variant_index]
        is_equal = (
            Path(request.directory, "output").read_text() == loop.case.outputs[loop.side_index]
        )
        return protocol.Compared("equal" if is_equal else "differ", "")

    _HANDLERS = {  # noqa: RUF012 (constant)
        protocol.Load: _load_cases,
        protocol.Start: _start_backend,
        protocol.Prepare: _prepare_case,
        protocol.Proceed: lambda self, *_: self._pending_replies.popleft(),
        protocol.Open: _open_loop,
        protocol.WatchCalls: _watch_calls,
        protocol.TakeSamples: _take_samples,
        protocol.Close: _close_loop,
        protocol.Activate: _activate_case,
        protocol.Reset: _reset_state,
        protocol.SaveOutput: _save_output,
        protocol.CompareOutput: _compare_output,
        protocol.ScanCode: lambda *_: protocol.CodeScanned({}, {}, [], {}, {}, [], []),
        protocol.BeginTable: lambda *_: protocol.MachineContext({}),
    }


class _FaultError(Exception):
    """Aborts a request. The argument is the `Fault` to reply with."""


class RoundRobinExecutor:
    """A deterministic thread pool: one slot runs at a time, until it calls `yield_slot`."""

    def __init__(self):
        self._slots, self._running_slot = deque(), None
        self._has_yielded = threading.Semaphore(0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        list(self.run_slots())

    def submit(self, function):
        future, may_run = Future(), threading.Semaphore(0)

        def run_slot():
            may_run.acquire()
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
            self._has_yielded.release()

        threading.Thread(target=run_slot, daemon=True).start()
        self._slots.append((future, may_run))
        return future

    def run_slots(self, futures=()):
        """Run the submitted slots, and yield each future as it completes."""
        while self._slots:
            future, self._running_slot = slot = self._slots.popleft()
            self._running_slot.release()
            assert self._has_yielded.acquire(timeout=60), "the worker slots are deadlocked"
            self._running_slot = None
            if future.done():
                yield future
            else:
                self._slots.append(slot)

    def yield_slot(self):
        if may_run := self._running_slot:
            self._has_yielded.release()
            may_run.acquire()


class StubLaunchConfig(LaunchConfig):
    @property
    def interpreter(self):
        return self.python, self.side.env  # copying `os.environ` would dominate a short run


class StubProvenance:
    """A replacement for `Provenance` that reads no files and does not run git."""

    unhashed_files = frozenset()

    def __init__(self, record, *_):
        self._record = record

    def record_context(self, launch_config, launch_configs, backend):
        self._record.contexts[launch_config.variant_index]["device"] = backend["device"]

    def record_code(self, launch_config, scan):
        pass

    def require_unedited_code(self):
        pass


class SimulatedDirectory(ExitStack):
    """A temporary directory that exists only if `needs_disk` is set. Marker files are in memory."""

    def __init__(self, needs_disk):
        super().__init__()
        self._path = Path(os.devnull)  # no file can exist below this path
        if needs_disk:
            self._path = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._marker_files = {}

    def __truediv__(self, name):
        if name.startswith("running-"):
            return self._marker_files.setdefault(name, MemoryFile(name))
        return self._path / name


@dataclass
class MemoryFile:
    name: str
    content: bytes = b""

    def __str__(self):
        return self.name

    def read_bytes(self):
        return self.content

    def write_bytes(self, content):
        self.content = content


class Simulation:
    """One run of one command on `cases`. Afterwards, `events` holds every request in order.

    `condition` selects the noise; see `load_traces`. `platforms` has one item per side.
    """

    def __init__(self, cases, seed=0, condition="quiet", core_count=2, platforms=("cpu", "cpu")):
        self.cases = {f"f/n:{index}": case for index, case in enumerate(cases)}
        self.descriptors = [
            protocol.CaseDescriptor(name, "f", {"n": str(index)})
            for index, name in enumerate(self.cases)
        ]
        self.rng, self.core_count, self.platforms = random.Random(seed), core_count, platforms
        self.traces = self.rng.choice(load_traces(condition))  # those of one kernel
        self.time, self.process_count, self.failure_counts = 0.0, 0, Counter()
        self.workers, self.events, self.loops, self.peak_bytes = [], [], [], 0
        self.progress_reports = []
        self.executor = RoundRobinExecutor()
        self.directory = SimulatedDirectory(any(case.outputs for case in cases))

    def fork_worker(self, launch_config, budget):
        self.workers.append(SimulatedWorker(self, launch_config))
        self.process_count += 1
        return self.workers[-1]

    def set_preload_modules(self, modules):
        pass

    def list_events(self, request_type, case_name=None):
        return [
            event
            for event in self.events
            if isinstance(event.request, request_type) and case_name in (None, event.case_name)
        ]

    def run_ab(self, budget=None, tolerance=DEFAULT_TOLERANCE, sides=DIFFERENT_SIDES):
        """Run the policy of `ab`, and return the record."""
        record = Record([side.label for side in sides], tolerance=tolerance)
        with self._create_runner(record, sides, budget) as runner:
            stop_error = runner.run_policy(PairedPolicy(runner, lambda _: math.inf).measure_tasks)
        finalize_result(runner, stop_error, budget, "the sides")
        if stop_error:
            raise stop_error
        return record

    def run_table(self, seconds=DEFAULT_TRIAL_SECONDS):
        """Run the policy of `run`, and return the rows."""
        with self._create_runner(record := Record([""]), [Side()], None) as runner:
            runner.select_tasks()
            aggregator = ResultAggregator(self.descriptors, record.cases, RepetitionOptions())
            request = protocol.BeginTable([], [], False, True)
            settings = RowSettings(seconds, 0, protocol.Open(), "ns")
            TablePolicy(
                runner, aggregator, request, settings, False, lambda *_: None
            ).measure_tasks()
        return aggregator.list_rows()

    def run_tuning(self, budget=None):
        """Run the policy of `tune` with each case as a candidate, and return the `TuningResult`."""
        record = Record([""], tuned_axes=["n"])
        with self._create_runner(record, [Side()], budget) as runner:
            TuningPolicy(runner, []).search_candidates()
        [group] = group_candidates(record)
        return evaluate_group(group)

    @contextmanager
    def _create_runner(self, record, sides, budget_seconds):
        configs = [
            StubLaunchConfig(Path("bench.py"), [], Path(), variant_index=index, side=side)
            for index, side in enumerate(sides)
        ]
        replacements = {
            "Provenance": StubProvenance,
            "create_temporary_directory": lambda: self.directory,
            "is_pytest_target": lambda path: False,
            "list_jax_plugins": lambda: [name for name in self.platforms if name != "cpu"],
            "ThreadPoolExecutor": lambda slot_count: self.executor,
            "as_completed": self.executor.run_slots,
        }
        random_state = random.getstate()
        with pytest.MonkeyPatch.context() as patch:
            for name, replacement in replacements.items():
                patch.setattr(runner_module, name, replacement)
            for name in ("ThreadPoolExecutor", "as_completed"):
                patch.setattr(worker_pool, name, replacements[name])
            patch.setattr(worker_pool, "read_available_bytes", lambda: AVAILABLE_BYTES)
            patch.setattr(clock, "read_time", lambda: self.time)
            for name in ("suspend_worker", "resume_worker", "find_busy_threads"):
                patch.setattr(threads, name, lambda *_, **__: set())  # these make system calls
            random.seed(self.rng.random())
            job = Job([configs], NameFilter(""), budget=Budget(budget_seconds), fork_server=self)
            job = replace(job, on_progress=lambda *report: self.progress_reports.append(report))
            try:
                with Runner(job, record) as runner:
                    yield runner
            finally:
                random.setstate(random_state)
