"""Manages the worker processes of one bench file: one per variant, or one for all variants."""

import math
import random
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from jaxbench.engine import threads
from jaxbench.engine.budget import Budget, BudgetExceededError
from jaxbench.engine.process import Worker
from jaxbench.output import write_stderr
from jaxbench.protocol import (
    Activate,
    Fault,
    Message,
    Open,
    Prepare,
    Reset,
    Sample,
    SamplesTaken,
    TableRow,
    TakeSamples,
)
from jaxbench.redaction import redact_message
from jaxbench.sides.launch import LaunchConfig, LaunchConfigs
from jaxbench.system import clock
from jaxbench.text import format_list


class WorkerFaultError(Exception):
    """At least one variant replied with a `Fault`. `replies` has the replies by variant index."""

    def __init__(self, faults: list[Fault], replies: Mapping[int, Any] = {}) -> None:
        self.faults, self.replies = faults, replies


class SetupConflictError(Exception):
    """A case setup raised an exception while another setup ran, and must be retried serially.

    The concurrency may be the cause, for example if both setups write the same file.
    """


class CheckoutChangedError(Exception):
    """Files copied into a checkout may have affected a reply, so the request must be repeated."""


@dataclass
class SetupConcurrency:
    """Whether variants may run their setup concurrently, based on the failures so far."""

    is_allowed: bool = True
    seen_causes: set[str] = field(default_factory=set)  # each cause is retried only once

    def check_conflict(self, replies: Iterable[Any]) -> None:
        """Raise SetupConflictError if `replies` report an exception type not in `seen_causes`."""
        causes = {
            reply.cause for reply in replies if isinstance(reply, Fault) and reply.kind == "raised"
        }
        if causes - self.seen_causes:
            self.seen_causes |= causes
            raise SetupConflictError


class WorkerGroup:
    """The workers of a set of variants. If there are several workers, idle workers are suspended.

    If `marker_file` is set, the variants share one process, which writes the index of the running
    variant to that file. `timeout` is the default timeout of a request, in seconds. If
    `is_first_pass` is set, an exception in a worker causes missing files to be copied into its
    checkout.
    """

    def __init__(
        self,
        launch_configs: LaunchConfigs,
        marker_file: Path | None,
        timeout: float,
        budget: Budget,
        setup_concurrency: SetupConcurrency,
        is_first_pass: bool = False,
    ) -> None:
        self.launch_configs = launch_configs
        self.marker_file = marker_file
        self.is_shared = marker_file is not None
        self._timeout, self._budget, self._setup_concurrency = timeout, budget, setup_concurrency
        self._suspends_idle_workers = len(launch_configs) > 1 and not self.is_shared
        self.group_id = uuid.uuid4().hex[:12]
        self.is_usable, self.randomizes_cores = True, False
        self.created_at, self.startup_seconds = clock.read_time(), 0.0
        self.workers: dict[int, Worker] = {}  # by variant index
        self.is_first_pass = is_first_pass
        self.cleanup_stack = ExitStack()  # closed after the workers are killed
        self.busy_waiting_family = ""  # whose latest calls left threads busy-waiting
        self._copy_counts = {
            config.overlay: config.overlay.copier.get_copy_counts()
            for config in launch_configs
            if config.overlay
        }

    def spawn_workers(self, start_worker: Callable[[LaunchConfig], Worker]) -> None:
        """Call `start_worker` for each variant in random order, or once for a shared process."""
        worker = None
        for config in random.sample(self.launch_configs, len(self.launch_configs)):
            worker = worker if worker and self.is_shared else start_worker(config)
            self.workers[config.variant_index] = worker

    def add_variant(self) -> int:
        """Add a variant with the bench file and process of variant 0, and return its index."""
        self.workers[variant_index := len(self.launch_configs)] = self.workers[0]
        self.launch_configs = [*self.launch_configs, self.launch_configs[0]]
        return variant_index

    def remove_added_variants(self) -> None:
        self.workers, self.launch_configs = {0: self.workers[0]}, self.launch_configs[:1]

    def close(self) -> None:
        while self.workers:
            self.workers.popitem()[1].kill()
        self.cleanup_stack.close()

    def send_requests(
        self, requests: Mapping[int, Message], is_concurrent: bool = False, timeout: float = 0
    ) -> dict[int, Any]:
        """Send each variant its request, and return the replies by variant index.

        The variants run one at a time in random order. They run concurrently if `is_concurrent` is
        set, they have separate processes, and no setup conflict has disabled concurrency. A
        `timeout` of 0 selects the default. Raise WorkerFaultError if any reply is a `Fault`.
        """
        variant_order, replies = random.sample(list(requests), len(requests)), {}
        is_concurrent = (
            is_concurrent
            and len(variant_order) > 1
            and self._setup_concurrency.is_allowed
            and not self.is_shared
        )
        for active_indices in (
            [variant_order] if is_concurrent else [[index] for index in variant_order]
        ):
            if self.is_shared and not self.is_usable:
                break
            with self._resume_workers(active_indices):
                for index in active_indices:
                    self.workers[index].send_request(index, requests[index])
                for index in active_indices:
                    replies[index] = self._receive_reply(index, timeout)
        if is_concurrent and isinstance(requests[variant_order[0]], Prepare | Open):
            self._setup_concurrency.check_conflict(replies.values())
        return _require_no_faults(replies)

    def send_request(self, variant_index: int, request: Message, timeout: float = 0) -> Any:
        """Send `request` to one variant, and return its reply."""
        return self.send_requests({variant_index: request}, timeout=timeout)[variant_index]

    @contextmanager
    def activate_case(self, name: str) -> Iterator[None]:
        """Address the requests in this context to the case `name`. Then suspend the workers."""
        shared_workers = [self.workers[0]] if self.is_shared else []
        for worker in shared_workers:
            threads.resume_worker(worker)
        try:
            self._send_to_each_process(Activate(name))
            yield
        finally:
            for worker in shared_workers:
                threads.suspend_worker(worker)

    def _send_to_each_process(self, request: Message) -> list[Any]:
        requests = dict.fromkeys([0] if self.is_shared else self.workers, request)
        return list(self.send_requests(requests, True).values())

    def reset_workers(self, clears_jax_caches: bool) -> bool:
        """Undo the effects of the last case, and return whether none remains."""
        try:
            replies = self._send_to_each_process(Reset(clears_jax_caches))
            return all(reply.is_clean for reply in replies)
        except (WorkerFaultError, CheckoutChangedError):
            self.is_usable = False
            return False

    def take_samples(
        self, sample_specs: list[tuple[int, int, int]], busy_threads: Mapping[int, Set[int]]
    ) -> list[Sample]:
        """Time `sample_specs` in order, and return one sample for each.

        `sample_specs` has the format of `TakeSamples.sample_specs`. `busy_threads` maps a variant
        index to the IDs of the threads that need dedicated cores.
        """
        seed = random.random() if self.randomizes_cores else None
        samples = []
        for _, group in groupby(sample_specs, lambda spec: self.workers[spec[0]]):
            worker_specs = list(group)
            index = worker_specs[0][0]
            with self._resume_workers([index], seed, busy_threads.get(index, frozenset())):
                self.workers[index].send_request(index, TakeSamples(worker_specs))
                samples += _require_no_faults({0: self._receive_reply(index)})[0].samples
        return samples

    def probe_busy_threads(self, variant_index: int) -> tuple[Sample, set[int]]:
        """Sample one call. Also return the IDs of the threads that it leaves busy-waiting."""
        with self._resume_workers([variant_index]):
            self.workers[variant_index].send_request(
                variant_index, TakeSamples([(variant_index, 0, 1)])
            )
            [sample] = _require_no_faults({0: self._receive_reply(variant_index)})[0].samples
            return sample, threads.find_busy_threads(self.workers[variant_index])

    def wait_for_idle_threads(self) -> None:
        """Wait for threads that earlier calls left busy-waiting, which would slow later calls."""
        with self._resume_workers(list(self.workers)):
            for worker in set(self.workers.values()):
                threads.find_busy_threads(worker, min_ticks=math.inf)

    @contextmanager
    def _resume_workers(
        self,
        variant_indices: list[int],
        seed: float | None = None,
        busy_threads: Set[int] = frozenset(),
    ) -> Iterator[None]:
        """Resume the workers of `variant_indices`, and suspend them again on a normal exit."""
        workers = (
            [self.workers[index] for index in variant_indices]
            if self._suspends_idle_workers
            else []
        )
        for worker in workers:
            threads.resume_worker(worker, seed, busy_threads)
        yield
        for worker in workers:
            threads.suspend_worker(worker)

    def _receive_reply(self, variant_index: int, timeout: float = 0) -> Any:
        """Return the next reply. A `Fault` is redacted and attributed to the running variant."""
        try:
            reply = self.workers[variant_index].receive_reply(
                timeout or self._timeout, self._budget
            )
        except BudgetExceededError as error:
            error.variant_index = self._read_running_variant(variant_index)
            raise
        self._require_unaffected_reply(
            reply, self.launch_configs[self._read_running_variant(variant_index)]
        )
        fault = reply.metadata.fault if isinstance(reply, TableRow) else reply
        if isinstance(fault, Fault) and fault.traceback:
            write_stderr(redact_message(fault.traceback, is_source_code=True))
        if isinstance(reply, Fault):
            self.is_usable &= not reply.ends_process
            config = self.launch_configs[failed_index := self._read_running_variant(variant_index)]
            message = redact_message(reply.message)
            omissions = [
                *config.checkout_omissions,
                *(config.overlay.omissions if config.overlay else ()),
            ]
            if omissions and reply.kind == "raised":
                message += f" (in this revision, {format_list(omissions, 2, '; ')})"
            return replace(reply, variant_index=failed_index, message=message)
        return reply

    def _require_unaffected_reply(self, reply: Message, launch_config: LaunchConfig) -> None:
        """Raise CheckoutChangedError if `reply` must be discarded because of a file copy.

        A copy that occurred during the request may have affected a timing, caused a failure, or
        exposed a partial file. If `reply` reports an exception and `is_first_pass` is set, also
        copy missing files into the checkout, and raise if any file was added.
        """
        if not (overlay := launch_config.overlay) and not self.is_shared:
            return
        fault_kind = reply.kind if isinstance(reply, Fault) else None
        is_affected_by_copies = isinstance(reply, SamplesTaken) or fault_kind in (
            "raised",
            "timed_out",
        )
        for active_overlay in self._copy_counts if self.is_shared else filter(None, [overlay]):
            copy_count, late_copy_count = self._copy_counts[active_overlay]
            self._copy_counts[active_overlay] = new_counts = active_overlay.copier.get_copy_counts()
            has_copied = is_affected_by_copies and new_counts[0] > copy_count
            if has_copied and isinstance(reply, SamplesTaken):  # later calls may open more files
                active_overlay.copier.prefetch_nearby_files()
            if has_copied or new_counts[1] > late_copy_count:
                raise CheckoutChangedError
        if overlay and isinstance(reply, Fault) and fault_kind == "raised" and self.is_first_pass:
            # An empty message copies all missing files, instead of only those that it names. This
            # is safe for a saved side, which receives only files that are unchanged since its run.
            message = (
                ""
                if launch_config.side.saved
                else reply.message.replace(str(launch_config.root), "")
            )
            if overlay.copy_missing_files(message):
                raise CheckoutChangedError

    def _read_running_variant(self, default_index: int) -> int:
        """Return the variant index in the marker file, or `default_index` if there is none."""
        marker = self.marker_file.read_bytes() if self.marker_file else b""
        return int.from_bytes(marker, "little") if marker.strip(b"\xff") else default_index


def _require_no_faults(replies: dict[int, Any]) -> dict[int, Any]:
    """Return `replies`, or raise WorkerFaultError if any of them is a `Fault`."""
    if faults := [replies[index] for index in sorted(replies) if isinstance(replies[index], Fault)]:
        raise WorkerFaultError(faults, replies)
    return replies
