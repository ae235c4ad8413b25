"""Defines the lock that gives one worker exclusive use of the machine while it is timed."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from jaxbench.engine import threads
from jaxbench.engine.process import Worker
from jaxbench.engine.worker_group import WorkerGroup
from jaxbench.protocol import Prepare, Proceed, Ready, Waiting


class TimingLock:
    """A lock that suspends all other registered workers while one worker is timed.

    Outside the lock, the workers compile and check their cases concurrently.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._workers: set[Worker] = set()

    def register_worker(self, worker: Worker) -> None:
        with self._lock:
            self._workers.add(worker)

    def prepare_case(
        self,
        worker_group: WorkerGroup,
        variant_index: int,
        request: Prepare,
        call_timeout: float = 0,
    ) -> Ready:
        """Send `request`, and return the `Ready` reply.

        If `request.waits_for_lock` is set, the other workers are suspended during the case's first
        call, because the busy-waiting threads of two workers can delay each other. A nonzero
        `call_timeout` replaces the default timeout for that call if it has nothing left to compile.
        """
        worker = worker_group.workers[variant_index]
        worker.suspensions.clear()
        reply = worker_group.send_request(variant_index, request)
        while isinstance(reply, Waiting):
            effective_timeout = call_timeout if reply.is_compiled else 0
            with self.suspend_others(worker):
                reply = worker_group.send_request(
                    variant_index, Proceed(worker.suspensions), effective_timeout
                )
            if isinstance(reply, Waiting):
                reply = worker_group.send_request(variant_index, Proceed([]))
        return reply

    @contextmanager
    def suspend_others(self, active_worker: Worker) -> Iterator[None]:
        """Suspend every worker except `active_worker` until the context exits."""
        with self._lock:
            other_workers = [
                worker
                for worker in self._workers
                if worker is not active_worker and worker.is_alive and not worker.suspended_at
            ]
            start_time = time.monotonic()
            for worker in other_workers:
                worker.suspended_at = start_time
                threads.suspend_worker(worker)
            try:
                yield
            finally:
                for worker in other_workers:
                    worker.suspensions.append((start_time, time.monotonic()))
                    worker.suspended_at = 0
                    threads.resume_worker(worker)
