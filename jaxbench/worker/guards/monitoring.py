"""Monitors JAX during a call: compilations, executed programs, and host-to-device transfers.

This module relies on JAX's private API. If a JAX release lacks that API or no longer calls it,
programs and transfers are not recorded, and `Activity.is_monitored` is False.
"""

import inspect
import math
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, cast

import jax
import numpy as np

STAGE_BY_EVENT = {
    "/jax/core/compile/jaxpr_trace_duration": "trace",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lower",
    "/jax/core/compile/backend_compile_duration": "compile",
}
# An array of up to this many elements counts as a literal in the kernel's source, such as
# jnp.array([1.0, 0.0]) or x[[0, 2]].
MAX_LITERAL_ELEMENTS = 8
MAX_RECENT_PROGRAMS = 4  # the number of programs whose outputs `Activity` retains
_DEVICE_ARRAY_TYPES = jax.Array, getattr(jax, "Ref", jax.Array)


@dataclass(eq=False)
class CompilationLog:
    """The (start, end, stage) intervals of compilation, recorded while `is_monitored()` is true."""

    is_monitored: Callable[[], bool]
    intervals: list[tuple[float, float, str]] = field(default_factory=list)
    # The (start, end) intervals during which the process was suspended.
    suspensions: list[tuple[float, float]] = field(default_factory=list)

    @property
    def count(self) -> int:
        """The number of backend compilations."""
        return sum(stage == "compile" for _, _, stage in self.intervals)

    def sum_seconds_by_stage(self) -> dict[str, float]:
        """Return the total seconds of each stage, excluding suspensions.

        If stages nest, as when tracing encounters a `jit`, only the outermost stage counts.
        """
        seconds_by_stage, covered_until = dict.fromkeys(STAGE_BY_EVENT.values(), 0.0), -math.inf
        for start, end, stage in sorted(self.intervals):
            uncovered_start = max(start, covered_until)
            suspended_seconds = sum(
                max(0, min(end, resumed_at) - max(uncovered_start, suspended_at))
                for suspended_at, resumed_at in self.suspensions
            )
            seconds_by_stage[stage] += max(0, end - uncovered_start - suspended_seconds)
            covered_until = max(covered_until, end)
        return seconds_by_stage


@dataclass(frozen=True)
class Program:
    """A compiled JAX program that a call has run."""

    name: str
    jaxpr: Any  # None for an ahead-of-time compiled function
    executable: Any
    donates: bool = False  # whether any argument is donated
    options: str = ""  # the repr of the compiler options


@dataclass
class Activity:
    """The programs and transfers that JAX ran while it was monitored."""

    programs: list[Program] = field(default_factory=list)
    # The type of each host array that was copied to the device, such as "float32[100,100]".
    uploads: list[str] = field(default_factory=list)
    operand_ids: set[int] = field(default_factory=set)  # the `id` of each program operand
    # A list of output arrays for each of the last MAX_RECENT_PROGRAMS programs.
    recent_outputs: list[Any] = field(default_factory=list)
    is_monitored: bool = True  # False if JAX lacks the private API that monitoring needs

    def record_outputs(self, outputs: Iterable[Any]) -> None:
        self.recent_outputs[:] = [*self.recent_outputs, list(outputs)][-MAX_RECENT_PROGRAMS:]

    def list_pending_outputs(self) -> list[Any]:
        """Return the outputs of the recent programs that are still running."""
        output_groups = (
            [array for array in group if _is_live_array(array)] for group in self.recent_outputs
        )
        return [
            array
            for group in output_groups
            if not any(array.is_ready() for array in group)
            for array in group
        ]


_active_logs: list[CompilationLog] = []
_REQUIRED_EVENTS = {"compile", "program"}
_seen_events: set[str] = set()  # the stages of compilation, and "program" for a program's call


def _record_stage_duration(event: str, seconds: float, **_: Any) -> None:
    if event in STAGE_BY_EVENT:
        now = time.monotonic()
        _seen_events.add(STAGE_BY_EVENT[event])
        for log in _active_logs:
            if log.is_monitored():
                log.intervals.append((now - seconds, now, STAGE_BY_EVENT[event]))


jax.monitoring.register_event_duration_secs_listener(_record_stage_duration)  # type: ignore[arg-type]


def monitor_compilations(
    is_monitored: Callable[[], bool] = lambda: True,
) -> AbstractContextManager[CompilationLog]:
    """Return a context with a log of the compilations that end while `is_monitored()` is true.

    Monitoring has no overhead unless JAX compiles, so it can stay active in a timed loop.
    """
    return activate_log(CompilationLog(is_monitored))


@contextmanager
def activate_log(log: CompilationLog) -> Iterator[CompilationLog]:
    _active_logs.append(log)
    try:
        yield log
    finally:
        _active_logs.remove(log)


def record_suspensions(suspensions: list[tuple[float, float]]) -> None:
    """Exclude the (start, end) intervals in `suspensions` from the compile time of active logs.

    A non-empty `suspensions` replaces the intervals that were recorded earlier.
    """
    for log in _active_logs:
        log.suspensions[:] = suspensions or log.suspensions


def clear_compilations() -> None:
    """Clear the active logs, to exclude an abandoned attempt from a case's compile time."""
    for log in _active_logs:
        log.intervals.clear()


@contextmanager
def ignore_compilations() -> Iterator[None]:
    """Disable the active logs in this context, to exclude a guard's tracing from compile time."""
    saved_logs, _active_logs[:] = _active_logs[:], []
    try:
        yield
    finally:
        _active_logs[:] = saved_logs


@cache
def _verify_hooks() -> bool:
    """Return whether this process's hooks see an upload, a compilation and a program.

    A function is compiled for this purpose only if no earlier call has shown the last two.
    """
    with (
        ignore_compilations(),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        _intercept_activity(lambda: True) as activity,
    ):
        array = jax.device_put(np.zeros(3, np.float32))
        is_upload_seen = bool(activity.uploads)
        if not _seen_events >= _REQUIRED_EVENTS:
            jax.jit(lambda x: x + x)(array).block_until_ready()
    return activity.is_monitored and is_upload_seen and _seen_events >= _REQUIRED_EVENTS


@contextmanager
def monitor_activity(is_monitored: Callable[[], bool] = lambda: True) -> Iterator[Activity]:
    """Like `_intercept_activity`, but on exit clear `is_monitored` if JAX bypasses the hooks."""
    with _intercept_activity(is_monitored) as activity:
        yield activity
    activity.is_monitored &= _verify_hooks()


@contextmanager
def _intercept_activity(is_monitored: Callable[[], bool]) -> Iterator[Activity]:
    """Yield an Activity that records programs and transfers while `is_monitored()` is true.

    Calls are routed through JAX's slow Python dispatch path, without recompiling. JAX's public
    transfer guard is unsuitable, because it cannot distinguish an array from a Python scalar.
    """
    activity = Activity()
    try:
        from jax._src import pjit
        from jax._src.interpreters import pxla
        from jax._src.lib import xla_client

        original_call, original_put = pjit._pjit_call_impl_python, pxla.batched_device_put
        xla_client._xla.PjitFunctionCache.clear_all()
        # Eager transformations, such as `grad`, dispatch through these caches.
        for has_explicit_attributes in (False, True):
            pjit._get_cpp_global_cache(has_explicit_attributes).clear()
    except (ImportError, AttributeError):
        activity.is_monitored = False
    if not activity.is_monitored:
        yield activity
        return
    is_in_call = False

    def record_uploads(values: Iterable[Any]) -> None:
        arrays = filter(_is_user_upload, values)
        activity.uploads.extend(
            f"{array.dtype}[{','.join(map(str, array.shape))}]" for array in arrays
        )

    def intercept_call(*args: Any, **params: Any) -> Any:
        nonlocal is_in_call
        is_in_call = True
        _seen_events.add("program")
        try:
            result = original_call(*args, **params)
        finally:
            is_in_call = False
        if is_monitored():
            record_uploads(args)
            activity.operand_ids.update(map(id, args))
            try:
                donation_and_options = (
                    any(params["donated_invars"]),
                    repr(params.get("compiler_options_kvs")),
                )
                program = Program(params["name"], params["jaxpr"], result[1], *donation_and_options)
                activity.is_monitored &= hasattr(program.executable, "as_text")
                activity.record_outputs(result[0])
            except (LookupError, TypeError):  # the private function's signature has changed
                activity.is_monitored = False
            if activity.is_monitored:
                activity.programs.append(program)
        return result

    def intercept_put(*args: Any, **kwargs: Any) -> Any:
        # Ignore uploads inside a program call. Newer JAX versions upload the program's constants
        # there, but only on the slow dispatch path that monitoring uses.
        if is_monitored() and not is_in_call:
            record_uploads(jax.tree.leaves(args[2:3]))  # the third argument holds the shards
        return original_put(*args, **kwargs)

    def intercept_compiled_call(*args: Any, **kwargs: Any) -> Any:
        output = original_compiled_call(*args, **kwargs)
        if is_monitored():
            activity.record_outputs(jax.tree.leaves(output))
        return output

    original_compiled_call, stages = jax.stages.Compiled.__call__, cast(Any, jax.stages)
    pjit._pjit_call_impl_python, pxla.batched_device_put = intercept_call, intercept_put
    stages.Compiled.__call__ = intercept_compiled_call
    try:
        yield activity
    finally:
        pjit._pjit_call_impl_python, pxla.batched_device_put = original_call, original_put
        stages.Compiled.__call__ = original_compiled_call
        activity.recent_outputs.clear()


def compile_program(jitted: Any, args: Iterable[Any]) -> Program:
    """Trace and compile `jitted` for `args` with only JAX's public API, and return the program."""
    traced = jitted.trace(*args)
    donates = any(info.donated for info in jax.tree.leaves(traced.args_info))
    return Program("the function", traced.jaxpr, traced.lower().compile(), donates)


def _is_live_array(value: object) -> bool:
    return isinstance(value, jax.Array) and hasattr(value, "is_ready") and not value.is_deleted()


def _is_user_upload(value: Any) -> bool:
    """Return whether `value` is a host array, other than a scalar or indices that JAX computed.

    JAX computed them if the call that entered JAX has no such array among its arguments.
    """
    if not _is_host_array(value):
        return False
    if value.dtype.kind not in "iub":
        return True
    entry_frame = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module_name = frame.f_globals.get("__name__", "")
        if module_name.startswith("jax."):
            entry_frame = frame
        elif entry_frame and module_name not in (__name__, "contextlib"):
            break
    if not entry_frame:
        return True
    names, varargs_name, keywords_name, variables = inspect.getargvalues(entry_frame)
    arguments = [variables.get(name or "") for name in (*names, varargs_name, keywords_name)]
    leaves = jax.tree.leaves(arguments)
    return (
        any(map(_is_host_array, leaves))
        or sum(type(leaf) in (int, bool) for leaf in leaves) >= value.size
    )


def _is_host_array(value: Any) -> bool:
    """Return whether `value` is an array in host memory, other than a scalar or a few indices."""
    if (
        isinstance(value, _DEVICE_ARRAY_TYPES)
        or not hasattr(value, "dtype")
        or not getattr(value, "shape", ())
    ):
        return False
    return value.dtype.kind not in "iub" or math.prod(value.shape) > MAX_LITERAL_ELEMENTS
