"""Detects compilation, transfers, constant folding and unawaited work in the timed loop.

Unawaited work is a program that is still running when its iteration ends. A violation fails a Case,
unless the Case allows it. A plain google_benchmark benchmark gets a note instead.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import jax

from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.guards.monitoring import (
    Activity,
    Program,
    monitor_activity,
    monitor_compilations,
)
from jaxbench.worker.guards.programs import classify_folding, is_foldable, is_interpreted
from jaxbench.worker.prepared_case import PreparedCase
from jaxbench.worker.timer import Timer

# Unawaited work of up to MIN_UNAWAITED_NS is ignored. For a Case, the limit is higher by
# MAX_UNAWAITED_FRACTION of its time per iteration.
MIN_UNAWAITED_NS = 3e4
MAX_UNAWAITED_FRACTION = 0.1

_NOTES = {
    "compile": "compiles: the time includes compilation inside the loop",
    "transfer": "transfers: the time includes copying a host array to the device",
    "constants": "constants: a jitted function captures its arrays, so XLA may constant-fold it",
    "unwaited": "unwaited: the loop does not wait for its results, so the time leaves work out",
}
_REMEDIES = {
    "compile": (
        "call jax.jit once, outside the function, and keep shapes, dtypes and static arguments "
        "fixed"
    ),
    "transfer": "pass that array as an argument of the Case, or name that argument in host=",
    "constants": "pass them as arguments, as in Case(fn, x)",
}


def inspect_call(prepared: PreparedCase, timer: Timer) -> Activity:
    """Monitor one iteration, report its violations, and return its activity.

    If that iteration compiles, a second iteration is monitored instead, except in a pytest test.
    Compilation is reported only if the last monitored iteration compiles, and only for a Case with
    a single argument list.
    """
    wait_times_ns: list[int] = []
    # A pytest test has already made its first call, which compiles, so one attempt suffices.
    for _ in range(1 if prepared.entry.descriptor.is_test else 2):
        with (
            monitor_compilations(lambda: timer.is_timing) as compilations,
            monitor_activity(lambda: timer.is_timing) as activity,
        ):
            timer.time_each_call(
                range(1), partial(_measure_unawaited_work, activity, wait_times_ns)
            )
        if not compilations.count:
            break
    else:
        if prepared.loop and len(prepared.loop.rows) == 1:
            report_compilations(prepared, compilations.count)
    if not activity.is_monitored:
        prepared.metadata.is_guarded = False
        prepared.metadata.add_note(
            "unguarded: this JAX version does not expose a call's programs and transfers"
        )
    # Monitoring misses ahead-of-time compiled functions and, in JAX 0.4, functions that were
    # already called.
    activity.programs = activity.programs or prepared.first_programs
    if activity.uploads and not (prepared.case and prepared.case.host):
        cause = f"every call transfers a host array ({activity.uploads[0]}) to the device"
        _report_violation(prepared, "transfer", cause)
    inspect_programs(prepared, activity.programs)
    _report_unawaited_work(prepared, wait_times_ns[-1], timer.elapsed_ns_per_iteration)
    return activity


def inspect_programs(prepared: PreparedCase, programs: list[Program]) -> None:
    """Report constant folding and interpreted Pallas kernels in `programs`."""
    for program in filter(is_foldable, programs):
        cause = (
            f"{program.name} captures arrays and has no array argument, so XLA may constant-fold it"
        )
        _report_violation(prepared, "constants", cause)
    if any(map(is_interpreted, programs)):
        prepared.metadata.add_note(
            "interpreted: Pallas emulates the kernel, so this is not its native speed"
        )
    if prepared.case and len(programs) == 1:
        _report_folding(prepared, programs[0])


@contextmanager
def _measure_unawaited_work(activity: Activity, wait_times_ns: list[int]) -> Iterator[None]:
    """On exit, wait for pending programs, and append the wait time to `wait_times_ns`."""
    yield
    pending_outputs, start_ns = activity.list_pending_outputs(), time.perf_counter_ns()
    jax.block_until_ready(pending_outputs)
    wait_times_ns.append(time.perf_counter_ns() - start_ns if pending_outputs else 0)


def _report_unawaited_work(
    prepared: PreparedCase, unawaited_ns: float, elapsed_ns_per_iteration: float
) -> None:
    max_unawaited_ns = MIN_UNAWAITED_NS + MAX_UNAWAITED_FRACTION * elapsed_ns_per_iteration
    if not prepared.loop or prepared.is_captured:
        if unawaited_ns > MIN_UNAWAITED_NS:
            prepared.has_unawaited_work = True
            prepared.metadata.add_note(_NOTES["unwaited"])
    # Pending work is allowed if the call updates an argument in place, such as a model, because the
    # next call waits for that update.
    elif unawaited_ns > max_unawaited_ns and not prepared.loop.original_arguments:
        raise Misdeclared(
            "the call leaves work running that its output does not depend on; return every array "
            "that the call computes"
        )


def _report_folding(prepared: PreparedCase, program: Program) -> None:
    """Clear the declared work if XLA constant-folded most of `program`, so that no rates appear.

    If XLA folded all of `program`, also report a "constants" violation.
    """
    declared_work = prepared.metadata.work
    if not (folding := classify_folding(program, declared_work.get("flops_per_second", 0))):
        return
    if folding == "all":
        _report_violation(
            prepared, "constants", f"XLA computed {program.name} from constants as it compiled"
        )
    if declared_work:
        declared_work.clear()
        prepared.metadata.add_note(
            "folded: the compiled program does not do the work, so it has no rates"
        )


def report_compilations(prepared: PreparedCase, compilation_count: int) -> None:
    if compilation_count:
        _report_violation(prepared, "compile", "the call recompiles inside the timed loop")


def _report_violation(prepared: PreparedCase, kind: str, cause: str) -> None:
    """Report a violation of `kind`, which is a key of _REMEDIES.

    A plain benchmark or a captured call gets a note. Otherwise raise Misdeclared with `cause` and a
    remedy, unless the Case has `kind` in `allow`.
    """
    if prepared.case is None or prepared.is_captured:
        prepared.metadata.add_note(_NOTES[kind])
    elif kind not in prepared.case.allow:
        raise Misdeclared(
            f'{cause}; {_REMEDIES[kind]}. To time this deliberately, set allow="{kind}"'
        )
