"""Runs calls under JAX's profiler."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import jax

from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.probes.trace import Trace
from jaxbench.worker.probes.trace_reader import (
    CALL_ANNOTATION,
    PAUSE_ANNOTATION,
    EventsDropped,
    read_trace,
)
from jaxbench.worker.timer import Timer


def trace_calls(timer: Timer, call_count: int, output_directory: Path | None = None) -> Trace:
    """Return a trace of `call_count` calls, or of a single call if the profiler drops events.

    The profiler's files are copied to `output_directory`, if that is set. Raise Misdeclared if JAX
    is too old, or if the profiler drops events even for a single call.
    """
    if not hasattr(jax.profiler, "ProfileData"):
        raise Misdeclared(
            f"device time needs a newer JAX than {jax.__version__}, with "
            "jax.profiler.ProfileData; upgrade JAX"
        )
    for attempt_call_count in dict.fromkeys((call_count, 1)):
        try:
            return _run_profiler_session(timer, attempt_call_count, output_directory)
        except EventsDropped:
            continue
    raise Misdeclared(
        "one call launches more kernels than the profiler keeps (about two million), so device "
        "time cannot be measured; reduce the iteration counts of the loops in the call"
    )


def _run_profiler_session(timer: Timer, call_count: int, output_directory: Path | None) -> Trace:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, output_directory is not None
    with tempfile.TemporaryDirectory() as temporary_directory:
        timer.pause_contexts.insert(0, partial(jax.profiler.TraceAnnotation, PAUSE_ANNOTATION))
        with jax.profiler.trace(temporary_directory, profiler_options=options):
            timer.time_each_call(
                range(call_count), partial(jax.profiler.TraceAnnotation, CALL_ANNOTATION)
            )
        del timer.pause_contexts[0]
        if output_directory:
            shutil.copytree(temporary_directory, output_directory, dirs_exist_ok=True)
        [file] = Path(temporary_directory).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(file))
        return read_trace(profile, is_cpu=jax.default_backend() == "cpu")
