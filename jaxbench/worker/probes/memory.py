"""Measures the peak memory of one call, above the memory that was in use before the call."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import jax

from jaxbench.worker import allocator
from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.guards.monitoring import Program
from jaxbench.worker.probes.cores import get_page_fault_count
from jaxbench.worker.timer import Timer

# Smaller growth is treated as 0, because the resident size varies by a few pages without a call.
MIN_GROWTH_BYTES = 64 << 10
# A minor page fault costs about 500 ns, so faults at this interval take 5% of the time.
_MIN_PAGE_FAULT_INTERVAL_NS = 1e4
_RESET_PEAK_MEMORY_COMMAND = "5"  # for /proc/self/clear_refs


def measure_peak_bytes(timer: Timer, programs: Sequence[Program]) -> float | None:
    """Return the peak memory of one call in bytes, or None if it is unknown.

    On a CPU backend with glibc, this is the larger of the growth in resident memory during the call
    and the peak memory in XLA's analysis of `programs`. Elsewhere it is only the latter, which is
    unknown if there are no `programs`.
    """
    xla_peak_bytes = get_memory_analysis(programs)["peak"]
    if jax.default_backend() != "cpu" or not allocator.HAS_GLIBC:
        # A GPU's allocator tracks only the peak memory of the whole process, and cannot reset it.
        return xla_peak_bytes if programs else None
    _release_free_memory(timer)
    baseline_sizes_bytes = [_reset_peak_memory()]

    @contextmanager
    def reset_after_pause() -> Iterator[None]:
        """Reset the peak memory on exit, to exclude the donated inputs copied during a pause."""
        yield
        baseline_sizes_bytes.append(_reset_peak_memory())

    timer.pause_contexts.insert(0, reset_after_pause)
    timer.take_sample(1)
    del timer.pause_contexts[0]
    growth_bytes = read_status_bytes("VmHWM") - baseline_sizes_bytes[-1]
    return max(xla_peak_bytes, growth_bytes if growth_bytes >= MIN_GROWTH_BYTES else 0)


def are_page_faults_costly(fault_count: float, elapsed_ns: float) -> bool:
    return fault_count * _MIN_PAGE_FAULT_INTERVAL_NS >= elapsed_ns


def has_recurring_page_faults(timer: Timer) -> bool:
    """Return whether each of five consecutive calls has costly page faults."""
    for _ in range(5):
        initial_count = get_page_fault_count()
        timer.take_sample(1)
        fault_count = get_page_fault_count() - initial_count
        # The CPU time excludes any wait for a core, which would hide the cost of the faults.
        busy_ns = min(timer.elapsed_ns_per_iteration, max(timer.cpu_ns, 1))
        if not are_page_faults_costly(fault_count, busy_ns):
            return False
    return True


def get_resident_bytes() -> int:
    """Return the process's resident size in bytes, or 0 on platforms other than Linux."""
    return read_status_bytes("VmRSS") if sys.platform == "linux" else 0


def restart_memory_usage() -> None:
    """Reset the peak of `read_memory_usage`, if the system allows it."""
    with suppress(Misdeclared):
        _reset_peak_memory()


def read_memory_usage() -> tuple[int, float]:
    """Return the peak resident size, and the largest reserved fraction of a device's memory."""
    device_fractions = [
        max(stats.get("pool_bytes", 0), stats.get("peak_bytes_in_use", 0)) / stats["bytes_limit"]
        for device in jax.local_devices()
        if (stats := device.memory_stats()) and stats.get("bytes_limit")
    ]
    peak_bytes = read_status_bytes("VmHWM") if sys.platform == "linux" else 0
    return peak_bytes, max(device_fractions, default=0)


def _reset_peak_memory() -> int:
    """Reset the process's peak resident size, and return its current resident size in bytes."""
    try:
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK_MEMORY_COMMAND)
    except OSError as error:
        raise Misdeclared(
            f"cannot reset the peak memory through /proc/self/clear_refs ({error}), so this "
            "system cannot measure memory use"
        ) from None
    return read_status_bytes("VmRSS")


def _release_free_memory(timer: Timer) -> None:
    """Make malloc return its free memory to the system.

    Otherwise a call could reuse that memory without increasing the resident size.
    """
    # Other threads' heaps shrink only during free(), so make one call with a trim threshold of 0.
    thresholds = allocator.read_thresholds()
    allocator.restore_thresholds([0, *thresholds[1:]])
    timer.take_sample(1)
    allocator.restore_thresholds(thresholds)
    allocator.trim_heap()


def get_memory_analysis(programs: Iterable[Program]) -> dict[str, float]:
    """Return XLA's memory analysis of the program in `programs` with the highest peak memory.

    The values are in bytes. "peak" is the temporaries plus the outputs that alias no argument. All
    values are 0 if no program has an analysis.
    """
    analyses = [{"arguments": 0.0, "outputs": 0.0, "temporaries": 0.0, "peak": 0.0}]
    for program in programs:
        if stats := program.executable.memory_analysis():
            output_bytes, temporary_bytes = stats.output_size_in_bytes, stats.temp_size_in_bytes
            analysis = {"arguments": stats.argument_size_in_bytes, "outputs": output_bytes}
            peak_bytes = output_bytes - stats.alias_size_in_bytes + temporary_bytes
            analyses.append(analysis | {"temporaries": temporary_bytes, "peak": peak_bytes})
    return max(analyses, key=lambda analysis: (analysis["peak"], analysis["arguments"]))


def read_status_bytes(field: str) -> int:
    """Return the value of `field`, such as VmRSS, from /proc/self/status, in bytes."""
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return 1024 * int(match[1])
