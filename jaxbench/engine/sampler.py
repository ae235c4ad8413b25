"""Defines the sampler, through which every command warms up and times its cases.

A sample is a number of calls that are timed together. A trial is a sequence of samples of one case,
in which the variants are interleaved in random order. A command decides only which variants to
sample, and when to stop.
"""

import math
import random
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from jaxbench.engine.runner import Runner
from jaxbench.engine.worker_group import WorkerFaultError, WorkerGroup
from jaxbench.protocol import CallPattern, Close, Closed, Open, Opened, Sample, WatchCalls
from jaxbench.results.record import Trial
from jaxbench.stats.periodicity import WATCH_SECONDS
from jaxbench.stats.samples import FAST_CALL_NS, SAMPLE_NS, estimate_value, find_outliers

# The target duration of all samples in one request. Samples are batched because the threads of a
# process go idle between requests.
REQUEST_NS = 1.5e7
MAX_SAMPLE_COUNT = 100  # per variant; a longer trial has longer samples
RETRY_FACTOR = 3  # replacing outliers lengthens a trial to at most this multiple
# Untimed work, such as copying donated arguments, lengthens a trial to at most this multiple.
MAX_ELAPSED_FACTOR = 20


class Sampler:
    """A context manager that opens the loops of prepared cases, samples them, and closes them.

    Dictionaries are keyed by variant index. A trial needs `min_sample_count` samples of each
    variant that are not outliers. With `is_paired`, the variants keep the same sample indices.
    """

    def __init__(
        self,
        runner: Runner,
        worker_group: WorkerGroup,
        *,
        min_sample_count: int = 1,
        is_paired: bool = False,
        runs_probes: bool = False,
    ) -> None:
        self._runner, self._worker_group = runner, worker_group
        self._is_paired, self._runs_probes = is_paired, runs_probes
        self.min_sample_count = min_sample_count
        self.open_replies: dict[int, Opened] = {}  # in the order in which the loops were opened
        self.close_replies: dict[int, Closed] = {}
        self.patterns: dict[int, CallPattern] = {}
        self.busy_threads: dict[int, set[int]] = {}  # the threads that a call leaves busy-waiting
        self.active_indices: set[int] = set()  # the variants that get further samples
        self.call_ns: dict[int, float] = {}  # the shortest elapsed time per call so far
        self._samples: dict[int, list[Sample]] = {}

    def __enter__(self) -> "Sampler":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.close_loops(error)

    def close_loops(self, error: BaseException | None = None, idle_process_count: int = 0) -> None:
        """Close the loops while the workers are usable, and raise the first fault of each variant.

        `error` is the exception that ended the sampling. Unless it is None or a WorkerFaultError,
        the loops stay open, because the workers will be replaced.
        """
        if error and not isinstance(error, WorkerFaultError):
            return
        faults = list(error.faults) if isinstance(error, WorkerFaultError) else []
        for index in reversed(self.open_replies):
            samples = [] if error else self.list_values(index)
            call_ns = estimate_value(samples) if samples else 0
            request = Close(self._runs_probes, call_ns, idle_process_count)
            try:
                if self._worker_group.is_usable:
                    self.close_replies[index] = self._worker_group.send_request(index, request)
            except WorkerFaultError as close_error:
                if all(fault.variant_index != index for fault in faults):
                    faults += close_error.faults
        if faults:
            raise WorkerFaultError(faults)

    def open_loops(
        self,
        indices: Iterable[int],
        request: Open = Open(),  # noqa: B008 (immutable)
        patterns: Mapping[int, CallPattern] = {},
        is_concurrent: bool = False,
    ) -> None:
        """Open and warm up the loops of `indices`. `patterns` come from an earlier process."""
        self.patterns |= patterns
        requests = {index: replace(request, pattern=patterns.get(index)) for index in indices}
        timeout = self._runner.get_timeout(self._worker_group.launch_configs, request.extra_seconds)
        try:
            self._add_loops(self._worker_group.send_requests(requests, is_concurrent, timeout))
        except WorkerFaultError as error:
            self._add_loops(error.replies)
            raise

    def probe_busy_threads(self) -> None:
        """Sample one call of each active variant, and record the threads it leaves busy-waiting."""
        for index in self.active_indices:
            sample, self.busy_threads[index] = self._worker_group.probe_busy_threads(index)
            self._samples[index].append(sample)

    def watch_calls(self, seconds: float = WATCH_SECONDS, is_concurrent: bool = False) -> None:
        """Find the pattern of each active variant that may keep state, unless it is known."""
        indices = [
            index
            for index in self.active_indices - self.patterns.keys()
            if self.open_replies[index].may_be_periodic
        ]
        timeout = self._runner.get_timeout(self._worker_group.launch_configs, seconds)
        requests = dict.fromkeys(indices, WatchCalls(seconds))
        self.patterns |= self._worker_group.send_requests(requests, is_concurrent, timeout)

    def run_trial(
        self,
        seconds: float,
        should_stop: Callable[[], bool] = lambda: False,
        is_cache_warm: bool = False,
        sample_count: int = 0,
    ) -> None:
        """Sample the active variants until each has `seconds` and `sample_count` without outliers.

        `should_stop` is called after each request, once every variant has its minimum sample count.
        It may also shrink `active_indices`. `is_cache_warm` means that the variants use the same
        memory, so that a sample of one call needs no untimed call before it.
        """
        while missing_ns := max(
            (
                self._compute_missing_ns(index, seconds, sample_count)
                for index in self.active_indices
            ),
            default=0,
        ):
            sample_ns = max(SAMPLE_NS, seconds * 1e9 / MAX_SAMPLE_COUNT)
            busy_indices = {index for index in self.active_indices if self.busy_threads.get(index)}
            quiet_indices = self.active_indices - busy_indices
            if busy_indices and quiet_indices and self._worker_group.is_shared:
                # The threads of the busy variants must go idle first, so switch rarely.
                self._worker_group.wait_for_idle_threads()
                for indices in (quiet_indices, busy_indices):
                    self._sample_cycles(indices, REQUEST_NS, 0, is_cache_warm)
            else:
                self._sample_cycles(self.active_indices, sample_ns, missing_ns, is_cache_warm)
            has_samples = not any(
                self._compute_missing_ns(index, 0, 0) for index in self.active_indices
            )
            if has_samples and should_stop():
                return

    def take_samples(self, sample_specs: list[tuple[int, int, int]]) -> None:
        """Take one sample for each item, in the format of `TakeSamples.sample_specs`."""
        samples = self._worker_group.take_samples(sample_specs, self.busy_threads)
        for (index, _, _), sample in zip(sample_specs, samples, strict=True):
            self._samples[index].append(sample)
            self.call_ns[index] = min(self.call_ns[index], sample.elapsed_ns_per_iteration)

    def list_samples(self, index: int) -> list[Sample]:
        """Return the samples of a variant without the outliers, or all if it is disturbed."""
        return self._samples[index] if self.is_disturbed(index) else self._list_inliers(index)

    def list_values(self, index: int, metric: str = "real_time") -> list[float]:
        samples = self.list_samples(index)
        return [sample.values[metric] for sample in samples if metric in sample.values]

    def clear_samples(self) -> None:
        """Discard the samples so far, which the caller has stored."""
        self._samples = {index: [] for index in self._samples}

    def is_disturbed(self, index: int) -> bool:
        """Return whether too few samples of a variant would remain without the outliers."""
        return len(self._list_inliers(index)) < self.min_sample_count

    def build_trial(self, variant_indices: Collection[int]) -> Trial:
        """Return the samples and the finite counters of `variant_indices`, in that order."""
        trial = Trial()
        for position, index in enumerate(variant_indices):
            items = [
                (name, float(f"{value:.6g}"))
                for sample in (self.list_samples(index) if index in self._samples else ())
                for name, value in sample.values.items()
            ]
            items += (
                self.close_replies[index].counters.items() if index in self.close_replies else ()
            )
            for name, value in items:
                if math.isfinite(value):
                    all_values = trial.samples.setdefault(name, [[] for _ in variant_indices])
                    all_values[position].append(value)
        return trial

    def _add_loops(self, replies: Mapping[int, object]) -> None:
        for index, reply in replies.items():
            if isinstance(reply, Opened):
                self.open_replies[index], self.call_ns[index] = reply, reply.call_ns
                self._samples[index] = []
                if not reply.is_recorded:
                    self.active_indices.add(index)

    def _list_inliers(self, index: int) -> list[Sample]:
        masks = [
            find_outliers([sample.starved_fraction for sample in samples])
            for samples in (self._samples.values() if self._is_paired else [self._samples[index]])
        ]
        return [
            sample
            for sample, *flags in zip(self._samples[index], *masks, strict=False)
            if not any(flags)
        ]

    def _compute_missing_ns(self, index: int, seconds: float, sample_count: int) -> float:
        """Return about how much sampling time a variant still needs, or 0 if it has enough."""

        def compute_deficit_ns(samples: list[Sample], factor: int) -> float:
            timed_ns = sum(
                sample.iteration_count
                * max(
                    sample.values["real_time"], sample.elapsed_ns_per_iteration / MAX_ELAPSED_FACTOR
                )
                for sample in samples
            )
            missing_count = factor * max(sample_count, self.min_sample_count) - len(samples)
            return max(0, factor * seconds * 1e9 - timed_ns, missing_count * SAMPLE_NS)

        return min(
            compute_deficit_ns(self._list_inliers(index), 1),
            compute_deficit_ns(self._samples[index], RETRY_FACTOR),
        )

    def _sample_cycles(
        self, indices: set[int], sample_ns: float, missing_ns: float, is_cache_warm: bool
    ) -> None:
        """Take cycles of one sample of each of `indices`, each cycle in random order.

        Separate processes get one cycle. One process gets as many as fit in a request, up to
        `missing_ns` per variant. A sample consists of whole periods, so that its mean is unbiased.
        """
        call_ns, periods = {}, {}
        for index in sorted(indices):
            pattern = self.patterns.get(index)
            period = pattern.period_iterations if pattern else 0
            call_ns[index] = (
                pattern.elapsed_ns_per_iteration if pattern and period else self.call_ns[index]
            )
            periods[index] = math.lcm(period or 1, self.open_replies[index].row_count)
            if period:
                sample_ns = max(sample_ns, period * call_ns[index])
            if period and not self._samples[index]:
                # Advance to a random phase, in case the detected period is not the true period.
                phase_spec = index, 0, random.randint(1, period)
                self._worker_group.take_samples([phase_spec], self.busy_threads)
        specs, slowest_ns = [], max(call_ns.values())
        for index, variant_ns in call_ns.items():
            # Variants within a factor of two get equal counts, so that they have equal overhead.
            count = sample_ns / (slowest_ns if 2 * variant_ns > slowest_ns else variant_ns)
            count = periods[index] * max(1, round(count / periods[index]))
            untimed_count = int(count > 1 and variant_ns < SAMPLE_NS)  # wakes the threads
            # Refill the caches after another variant's sample. A long call refills them itself.
            if (
                len(indices) > 1
                and variant_ns < FAST_CALL_NS
                and not (is_cache_warm and count == 1)
            ):
                untimed_count = max(1, min(count // 4, int(SAMPLE_NS / variant_ns)))
            specs.append((index, untimed_count, count))
        cycle_ns = sum(call_ns[index] * (untimed + timed) for index, untimed, timed in specs)
        cycle_count = min(REQUEST_NS // cycle_ns, math.ceil(missing_ns / sample_ns))
        if len(set(self._worker_group.workers.values())) > 1:
            cycle_count = 1
        self.take_samples(
            [
                spec
                for _ in range(max(1, int(cycle_count)))
                for spec in random.sample(specs, len(specs))
            ]
        )
