"""Controls and inspects a worker's threads from the parent. Most functions require Linux."""

import os
import random
import signal
import sys
import time
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from jaxbench.engine.process import Worker
from jaxbench.system import clock

# Thread placement is randomized only up to this core count. With more cores, a random placement may
# span CPU sockets, which the OS scheduler would avoid.
MAX_RANDOMIZED_CORES = 8
MAX_BUSY_WAIT_SECONDS = 0.3


def suspend_worker(worker: Worker) -> None:
    """Suspend every thread of `worker`, including those that are busy-waiting."""
    worker.send_signal(signal.SIGSTOP)
    if sys.platform == "linux" and worker.is_alive:
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, worker.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


def can_randomize_cores(core_count: int) -> bool:
    return sys.platform == "linux" and 1 < core_count <= MAX_RANDOMIZED_CORES


def resume_worker(
    worker: Worker, seed: float | None = None, busy_threads: Set[int] = frozenset()
) -> None:
    """Resume `worker`. If `seed` is set, wake each thread on a random core, and then unpin it.

    Thread placement changes the time of a small kernel by tens of percent, and the OS scheduler
    rarely migrates threads. A new placement for every sample averages out this effect, and the
    same `seed` gives both sides the same placement. `busy_threads` holds the IDs of threads that
    busy-wait, which get dedicated cores if enough cores exist.
    """
    original_affinities: dict[int, set[int]] = {}
    if seed is not None:
        for thread_id, core in _assign_cores(worker, random.Random(seed), busy_threads).items():
            with suppress(OSError):
                if core in (affinity := os.sched_getaffinity(thread_id)):
                    original_affinities[thread_id] = affinity
                    os.sched_setaffinity(thread_id, [core])
    worker.send_signal(signal.SIGCONT)
    if original_affinities:
        time.sleep(1e-4)  # a thread migrates only when it wakes
    for thread_id, affinity in original_affinities.items():
        with suppress(OSError):
            os.sched_setaffinity(thread_id, affinity)


def _assign_cores(worker: Worker, rng: random.Random, busy_threads: Set[int]) -> dict[int, int]:
    """Return a random core for each thread ID of `worker`.

    Each of `busy_threads` gets a dedicated core, if enough cores exist. On the same core, a
    busy-waiting thread and the thread that it waits for would delay each other.
    """
    cores = sorted(worker.cores or os.sched_getaffinity(0))
    rng.shuffle(cores)
    dedicated_cores = dict(zip(sorted(busy_threads), cores[1:], strict=False))
    remaining_cores = [core for core in cores if core not in dedicated_cores.values()]
    return {
        thread_id: dedicated_cores.get(thread_id, rng.choice(remaining_cores))
        for thread_id in _list_thread_ids(worker)
    }


def find_busy_threads(worker: Worker, min_ticks: float = 2) -> set[int]:
    """Return the IDs of threads that busy-wait while `worker` is idle, as OpenBLAS threads do.

    A thread is busy if it uses `min_ticks` clock ticks of CPU time without sleeping, or still runs
    after MAX_BUSY_WAIT_SECONDS. XLA's threads also busy-wait, but only briefly, although they stay
    runnable for longer while other processes hold the cores.
    """
    deadline = clock.read_time() + MAX_BUSY_WAIT_SECONDS
    ticks = initial_ticks = _read_running_threads(worker)
    while clock.read_time() < deadline and any(
        count - initial_ticks[thread_id] < min_ticks for thread_id, count in ticks.items()
    ):
        time.sleep(5e-4)
        running_ticks = _read_running_threads(worker)
        ticks = {thread_id: running_ticks[thread_id] for thread_id in ticks.keys() & running_ticks}
    return set(ticks)


def _list_thread_ids(worker: Worker) -> list[int]:
    with suppress(OSError):
        return sorted(
            int(thread_directory.name)
            for thread_directory in Path(f"/proc/{worker.pid}/task").iterdir()
        )
    return []


def _read_running_threads(worker: Worker) -> dict[int, int]:
    """Return the CPU time in clock ticks of each runnable thread, except the main thread."""
    ticks = {}
    for thread_id in _list_thread_ids(worker):
        with suppress(OSError):
            status = Path(f"/proc/{worker.pid}/task/{thread_id}/stat").read_bytes()
            state, *fields = status.rpartition(b") ")[2].split()
            if thread_id != worker.pid and state == b"R":
                ticks[thread_id] = int(fields[10]) + int(fields[11])  # utime + stime
    return ticks
