"""Keeps worker groups alive, with their cases prepared, for as long as memory allows."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from jaxbench.engine.runner import CAN_SHARE_PROCESS, MAX_COMPILING_CORES, Runner
from jaxbench.engine.worker_group import WorkerGroup
from jaxbench.protocol import Opened
from jaxbench.system.memory import read_available_bytes

# Of the host's available memory, and of each device's. The rest is a margin for other programs.
MAX_MEMORY_FRACTION = 0.6


class WorkerPool:
    """The persistent worker groups of `runner`. Memory use is a fraction of the available memory.

    `reserved_fraction` is kept free for cases that run outside the pool.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, self._lock = runner, threading.Lock()
        self._available_bytes = read_available_bytes() if CAN_SHARE_PROCESS else 0
        self._memory_fractions: dict[WorkerGroup, float] = {}
        self.reserved_fraction = 0.0
        # Linux kills a worker when the thread that spawned it exits, so the threads must persist.
        self._executor = runner.enter_context(ThreadPoolExecutor(MAX_COMPILING_CORES))

    def compute_memory_fraction(self, replies: Iterable[Opened], is_shared: bool = False) -> float:
        """Return the larger of the host and the device memory use that `replies` report."""
        if not self._available_bytes:
            return 1
        combine = max if is_shared else sum
        host_bytes, device_fractions = zip(
            *((reply.peak_resident_bytes, reply.device_memory_fraction) for reply in replies),
            strict=True,
        )
        return max(combine(host_bytes) / self._available_bytes, combine(device_fractions))

    def add_group(self, worker_group: WorkerGroup) -> None:
        self._memory_fractions[worker_group] = 0

    def has_memory(self, fraction: float) -> bool:
        used_fraction = sum(list(self._memory_fractions.values())) + self.reserved_fraction
        return used_fraction + fraction <= MAX_MEMORY_FRACTION

    def reserve_memory(self, worker_group: WorkerGroup, fraction: float) -> bool:
        """Add `fraction` to the memory use of `worker_group` if it fits, and return whether so."""
        with self._lock:
            if fits := self.has_memory(fraction):
                self._memory_fractions[worker_group] += fraction
            return fits

    def update_memory(self, worker_group: WorkerGroup, replies: Iterable[Opened]) -> None:
        """Replace the reserved memory of `worker_group` with the use that `replies` report."""
        fraction = self.compute_memory_fraction(replies, worker_group.is_shared)
        self._memory_fractions[worker_group] = fraction

    def count_other_processes(self, worker_group: WorkerGroup) -> int:
        groups = self._memory_fractions.keys() - {worker_group}
        return len({worker for group in groups for worker in group.workers.values()})

    def close_unused_groups(self, used_groups: Iterable[WorkerGroup]) -> None:
        for worker_group in self._memory_fractions.keys() - used_groups:
            worker_group.close()
            del self._memory_fractions[worker_group]

    def count_slots(self) -> int:
        """Return the number of groups that may start and prepare cases concurrently."""
        runner = self._runner
        if not runner.is_cpu or runner.has_script or not runner.setup_concurrency.is_allowed:
            return 1
        return min(runner.backend["threads"]["cores"], MAX_COMPILING_CORES)

    def run_concurrently(self, functions: Sequence[Callable[[], None]]) -> None:
        """Call `functions`, concurrently if there are several slots."""
        if self.count_slots() == 1 or len(functions) == 1:
            for function in functions:
                function()
            return
        futures = [self._executor.submit(function) for function in functions]
        try:
            for future in as_completed(futures):
                future.result()
        except BaseException:
            self._runner.job.budget.cancel()
            list(as_completed(futures))
            raise
