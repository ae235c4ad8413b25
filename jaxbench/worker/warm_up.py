"""Defines the warm-up, which precedes every measurement of a loop, in every command."""

import resource

from jaxbench.protocol import Open
from jaxbench.stats.samples import MIN_ROBUST_SAMPLES, SLOW_CALL_NS
from jaxbench.worker import allocator
from jaxbench.worker.guards.loop_guards import inspect_call, inspect_programs
from jaxbench.worker.guards.monitoring import Activity
from jaxbench.worker.prepared_case import PreparedCase
from jaxbench.worker.probes.memory import are_page_faults_costly, get_resident_bytes
from jaxbench.worker.timer import Timer

WARM_UP_NS = 3e6


def warm_up_case(
    prepared: PreparedCase, timer: Timer, request: Open, runs_guards: bool = True
) -> Activity:
    """Warm up the loop of `prepared`, and return what its call runs.

    `runs_guards` enables the loop guards, which detect compilations, transfers and constant
    folding. The first call of a slow, pure function is its whole warm-up, and so is that of a slow
    call which a script has already made.
    """
    effects = prepared.effects
    if prepared.malloc_thresholds:
        allocator.fill_free_blocks()
        allocator.restore_thresholds(prepared.malloc_thresholds)
    if (
        (prepared.is_pure or prepared.was_called_by_script)
        and effects.is_representative
        and effects.duration_ns > SLOW_CALL_NS + request.extra_seconds * 1e9
        and not are_page_faults_costly(effects.page_fault_count, effects.duration_ns)
    ):
        inspect_programs(prepared, prepared.first_programs)
        timer.real_ns = timer.elapsed_ns_per_iteration = effects.duration_ns
        return Activity(programs=prepared.first_programs)
    # The iterations so far may have compiled, so they do not count toward the warm-up.
    timer.total_elapsed_ns, heap_bytes = 0, _read_heap_bytes()
    activity = (
        inspect_call(prepared, timer) if runs_guards else Activity(programs=prepared.first_programs)
    )
    if not request.is_dry_run:
        warm_up_loop(timer, request, prepared.row_count, heap_bytes)
    return activity


def warm_up_loop(timer: Timer, request: Open, row_count: int = 1, heap_bytes: int = 0) -> None:
    """Run the loop in batches of growing size until it is warm.

    It is warm once it has run for WARM_UP_NS, has used each of its `row_count` argument rows, has
    passed any slow start, and no longer grows the heap. `heap_bytes` is the size of the heap before
    any iterations that already count.
    """
    pattern, growth_count = request.pattern, 0
    heap_bytes, batch_size = heap_bytes or _read_heap_bytes(), 1
    while True:
        previous_bytes, heap_bytes = heap_bytes, _read_heap_bytes()
        page_count = (heap_bytes - previous_bytes) / resource.getpagesize()
        is_growing = are_page_faults_costly(page_count, timer.elapsed_ns_per_iteration * batch_size)
        is_starting = pattern and (
            timer.total_iterations < pattern.slow_start_iterations
            and timer.real_ns > pattern.min_slow_ns
        )
        missing_ns = WARM_UP_NS + request.extra_seconds * 1e9 - timer.total_elapsed_ns
        growth_count += is_growing
        is_growing &= growth_count <= MIN_ROBUST_SAMPLES  # a leak would grow indefinitely
        if not (missing_ns > 0 or timer.total_iterations < row_count or is_starting or is_growing):
            return
        batch_size = min(
            1 + timer.total_iterations,
            max(1, round(max(missing_ns, WARM_UP_NS / 2) / timer.elapsed_ns_per_iteration)),
        )
        timer.take_sample(batch_size)


def _read_heap_bytes() -> int:
    """Return the resident size plus the mmap threshold, whose rise precedes equal heap growth."""
    return get_resident_bytes() + allocator.read_thresholds()[-1]
