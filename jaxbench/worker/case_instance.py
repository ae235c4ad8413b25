"""Prepares one variant's case in a worker, opens its loop, takes samples, and closes the loop."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from jaxbench.define.labels import serialize_axis_value
from jaxbench.protocol import (
    CallPattern,
    CallTraits,
    Close,
    Closed,
    Open,
    Opened,
    Prepare,
    Ready,
    Sample,
)
from jaxbench.worker import x64
from jaxbench.worker.backend import isolate_compilation, use_compilation_cache
from jaxbench.worker.backward_case import derive_backward_case
from jaxbench.worker.call import WaitForParent
from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.guards.arrays import list_arrays
from jaxbench.worker.guards.identity import (
    compute_call_identity,
    compute_program_signature,
    record_program_digest,
)
from jaxbench.worker.guards.loop_guards import report_compilations
from jaxbench.worker.guards.monitoring import Activity, monitor_compilations
from jaxbench.worker.guards.output_comparator import OutputComparator
from jaxbench.worker.guards.periodicity import watch_calls
from jaxbench.worker.guards.post_loop_checks import run_post_loop_checks
from jaxbench.worker.load.catalog import CatalogEntry
from jaxbench.worker.load.namespace import Namespaces, SharedCodeError, record_calls
from jaxbench.worker.load.patch_tracker import PatchTracker
from jaxbench.worker.load.process_state import describe_process_settings
from jaxbench.worker.loop import copy_arguments
from jaxbench.worker.prepare import prepare_entry
from jaxbench.worker.probes.cores import CoreMeter
from jaxbench.worker.probes.memory import (
    get_memory_analysis,
    has_recurring_page_faults,
    read_memory_usage,
)
from jaxbench.worker.probes.passes import Probes
from jaxbench.worker.timer import Timer
from jaxbench.worker.warm_up import warm_up_case

_STATEFUL_NOTE = "stateful: repeating the call changes its state, and possibly its time"


class CaseInstance:
    """A prepared case in a worker. `ready_reply` is the reply to its `Prepare` request."""

    _timer: Timer
    _close_request: Close
    needs_isolation_check = False  # `verify_isolation` must precede the next sample

    def __init__(
        self, entry: CatalogEntry, request: Prepare, probes: Probes, wait_for_parent: WaitForParent
    ) -> None:
        self._request, self._probes = request, probes
        self._activity, self._loop_stack = Activity(), ExitStack()
        self._health_counters: dict[str, float] = {}
        self.is_open = self._times_each_call = False
        prepared = prepare_entry(
            entry, request, wait_for_parent if request.waits_for_lock else None
        )
        self.prepared = prepared
        self.output_comparator = OutputComparator(prepared)
        # The output check does not cover gradients. If the function returns a value, the check also
        # does not cover the arguments that the function updates in place.
        has_unchecked_outputs = prepared.gradient_loop or (
            prepared.first_result and prepared.first_result.has_return_value_and_updates
        )
        is_fully_checked = prepared.metadata.check == "passed" and not has_unchecked_outputs
        digests = (
            prepared.input_fingerprint.digest if prepared.input_fingerprint else "",
            prepared.reference_digest,
        )
        metadata = prepared.metadata
        self.ready_reply = Ready(
            bool(prepared.case), is_fully_checked, metadata.max_error, *digests, metadata
        )
        if request.is_candidate:
            self.ready_reply = self._add_candidate_fields(self.ready_reply)

    def _add_candidate_fields(self, reply: Ready) -> Ready:
        """Return `reply` with the fields that only a tuning candidate has."""
        prepared, entry = self.prepared, self.prepared.entry
        axis_values = entry.axis_values or dict(
            zip(entry.descriptor.axes, entry.args, strict=False)
        )
        # Equal forward programs do not imply equal gradients, or equally fast backward passes.
        has_identity = self._request.is_validation and not prepared.backward_pass
        identity = compute_call_identity(prepared, True) if has_identity else None
        if prepared.backward_pass and self._probes.metric != "backward_ns":
            prepared.metadata.add_note(
                "forward: only the forward pass is tuned; pass --metric backward_ns for the other"
            )
        # Identical calls have equal times, but may declare different values of the metric.
        declared_value = (prepared.counters | prepared.metadata.work).get(self._probes.metric)
        if identity and declared_value is not None:
            identity += f":{declared_value}"
        return replace(
            reply,
            axis_values={
                axis: serialize_axis_value(axis_values[axis], label)
                for axis, label in entry.descriptor.axes.items()
            },
            identity=identity,
            input_bytes=sum(
                array.nbytes for array in list_arrays(prepared.loop and prepared.loop.rows)
            ),
        )

    def open_loop(
        self,
        request: Open,
        open_instances: Sequence["CaseInstance"],
        is_process_shared: bool,
        patch_tracker: PatchTracker,
        reply_and_serve: Callable[..., Any],
    ) -> Opened | Closed:
        """Enter the case's loop, and warm it up.

        If `request.is_persistent` is set, return `Opened`, and stay in the loop until `close_loop`.
        Otherwise `reply_and_serve` sends `Opened` and serves requests until `Close` arrives, and
        the result is `Closed`. `open_instances` are the other variants of the case whose loops are
        open in this process; this variant reuses their device arrays if the inputs are identical.
        """
        if self._request.is_backward:
            self.restore_host_arrays()
            self.prepared.first_result = None
            self.prepared = derive_backward_case(self.prepared)
        prepared, probes = self.prepared, self._probes
        self.needs_isolation_check = request.verifies_isolation and not prepared.is_pure

        def start_sampling(timer: Timer) -> Opened:
            self._timer = timer
            # Run all variants on one thread where possible. Each thread has its own heap and core,
            # so separate threads would bias the time of each variant differently.
            timer.run_iterations = (
                timer.run_on_caller_thread
                if is_process_shared and timer.run_on_caller_thread
                else timer.run_iterations
            )
            if not prepared.case:
                if not prepared.entry.descriptor.is_test:  # a test has made its first call
                    timer.take_sample(1)
                prepared.metadata.set_compile_time(setup_compilations.sum_seconds_by_stage())
            setup_stack.close()
            return self._warm_up(request, open_instances, patch_tracker)

        def serve_samples(timer: Timer) -> Close:
            opened_reply = start_sampling(timer)
            with self._monitor_samples():
                self._close_request = reply_and_serve(opened_reply, Close)
            return self._close_request

        with ExitStack() as setup_stack, ExitStack() as loop_stack:
            if not prepared.case:
                setup_stack.enter_context(isolate_compilation(self._request))
                setup_compilations = setup_stack.enter_context(monitor_compilations())
            if not request.is_persistent:
                return self.close_loop(probes.run_in_loop(prepared, serve_samples))
            reply = start_sampling(loop_stack.enter_context(probes.open_persistent_loop(prepared)))
            loop_stack.enter_context(self._monitor_samples())
            self._loop_stack = loop_stack.pop_all()
        return reply

    @contextmanager
    def _monitor_samples(self) -> Iterator[None]:
        """Monitor the compilations in samples and the GPU's health, until `Close` has arrived."""
        with monitor_compilations(lambda: self._timer.is_timing) as compilations:
            read_health = self._probes.start_health_monitor(self.prepared)
            self.is_open = True
            yield
            self._health_counters = read_health(self._close_request.idle_process_count)
        report_compilations(self.prepared, compilations.count)

    def close_loop(self, close_request: Close) -> Closed:
        """Exit the loop if it is still open, and run the probes and the post-loop checks."""
        prepared, probes, self._close_request = self.prepared, self._probes, close_request
        self._loop_stack.close()
        call_ns = close_request.call_ns or self._timer.real_ns
        counters = self._health_counters | prepared.compute_counters(call_ns)
        if close_request.call_ns and (close_request.runs_probes or not probes.is_metric_sampled):
            counters |= probes.measure_counters(prepared, call_ns)
        try:
            run_post_loop_checks(prepared, call_ns, self._request.is_repeat)
        except Misdeclared:
            if not prepared.is_captured:
                raise
            prepared.metadata.add_note(_STATEFUL_NOTE)
        if not (
            self._request.is_repeat or self._request.is_candidate or prepared.was_called_by_script
        ):
            self._measure_missed_compilation()
        if probes.is_metric_sampled:
            counters.pop(probes.metric, None)
        return Closed(prepared.metadata, counters, prepared.runs_on_host)

    def _measure_missed_compilation(self) -> None:
        """Set the compile time of a call whose programs were compiled before its first call.

        This clears JAX's caches, so it must follow the loop, in a process with no other open loop.
        """
        prepared, loop = self.prepared, self.prepared.loop
        has_traced_program = any(program.jaxpr is not None for program in prepared.first_programs)
        if not loop or not has_traced_program or prepared.metadata.stage_seconds.get("compile"):
            return
        # Tracing may fail outside the context in which the setup called the function.
        with x64.enable_mode_if(loop.uses_x64), use_compilation_cache(None), suppress(Exception):
            args = copy_arguments(loop.get_initial_arguments(0), loop.modified_positions)
            jax.clear_caches()
            with monitor_compilations() as compilations:
                jax.block_until_ready(loop.call(*args))
            prepared.metadata.set_compile_time(compilations.sum_seconds_by_stage())

    def restore_host_arrays(self) -> None:
        """Undo this case's writes to its NumPy arguments and to the arrays that it captures.

        Otherwise a later case that uses the same arrays would start from modified values.
        """
        loop, restore_captures = self.prepared.loop, self.prepared.effects.restore_captures
        if loop:
            loop.restore_buffers()
        if restore_captures:
            restore_captures()

    def verify_isolation(self, namespaces: Namespaces) -> None:
        """Raise `SharedCodeError` if a call runs another variant's code.

        Call this when all variants are open, because any setup may write to a shared registry.
        """
        self.needs_isolation_check, function_names = False, list[str]()
        call_context = partial(record_calls, namespaces.collect_foreign_globals(), function_names)
        self._timer.time_each_call(range(self.prepared.row_count), call_context)
        if function_names:
            raise SharedCodeError(f"a side would call the other side's {function_names[0]}")

    def take_sample(self, meter: CoreMeter, untimed_count: int, iteration_count: int) -> Sample:
        """Run `untimed_count` iterations, and then time `iteration_count` iterations.

        The current interval of `meter` must have started immediately before this call.
        """
        timer, call_times_ns = self._timer, []
        start_ns, initial_paused_cpu_ns = time.perf_counter_ns(), timer.total_paused_cpu_ns
        if untimed_count:
            timer.take_sample(untimed_count)
        if self._times_each_call:
            call_times_ns = timer.time_each_call(range(iteration_count))
            real_ns = sum(call_times_ns) / iteration_count
        else:
            real_ns = timer.take_sample(iteration_count)
        elapsed_ns, usage = time.perf_counter_ns() - start_ns, meter.restart()
        # The meter's interval is longer than the calls, and keeps at least one core busy meanwhile.
        excluded_cpu_ns = (usage.wall_ns - elapsed_ns) * max(1, usage.cpu_ns / usage.wall_ns)
        excluded_cpu_ns += timer.total_paused_cpu_ns - initial_paused_cpu_ns
        cpu_ns = max(0, usage.cpu_ns - excluded_cpu_ns) / (untimed_count + iteration_count)
        values = {"real_time": real_ns, "cpu_time": cpu_ns}
        starved_fraction = 0 if timer.uses_manual_time else usage.starved_ns / usage.wall_ns
        sample = Sample(
            iteration_count, values, timer.elapsed_ns_per_iteration, starved_fraction, call_times_ns
        )
        if probe_values := self._probes.measure_sample_metric(self.prepared, timer, self._activity):
            values |= probe_values
            meter.restart()
        return sample

    def watch_calls(self, seconds: float) -> CallPattern:
        return watch_calls(self._timer, self.prepared.metadata, seconds)

    def _warm_up(
        self, request: Open, open_instances: Sequence["CaseInstance"], patch_tracker: PatchTracker
    ) -> Opened:
        """Warm up the loop, and return the reply to `request`."""
        prepared, timer, loop = self.prepared, self._timer, self.prepared.loop
        is_validation, is_repeat = self._request.is_validation, self._request.is_repeat
        shares_inputs = any(
            loop and loop.share_inputs(instance.prepared.loop) for instance in open_instances
        )
        # Only the loop guards show which programs a plain benchmark runs. A first call with several
        # programs may have run some of them while tracing, depending on JAX's caches.
        needs_guards = len(prepared.first_programs) > 1 or not loop
        self._activity = warm_up_case(prepared, timer, request, not is_repeat or needs_guards)
        reply = Opened(
            timer.elapsed_ns_per_iteration,
            prepared.row_count,
            prepared.may_be_periodic,
            shares_inputs,
        )
        programs = prepared.first_programs or self._activity.programs
        if request.records_call_times:
            record_program_digest(prepared, programs)
            call_times_ns = [] if request.is_dry_run else timer.time_fast_calls()
            self._times_each_call = not call_times_ns
            reply = replace(reply, call_times_ns=call_times_ns)
        if (is_validation or is_repeat) and not self._request.is_candidate:
            traits = self._collect_traits(patch_tracker) if is_validation else None
            programs = self._activity.programs if needs_guards else programs
            reply = replace(
                reply, program_signature=compute_program_signature(programs), traits=traits
            )
            peak_bytes, device_fraction = read_memory_usage()
            reply = replace(
                reply, peak_resident_bytes=peak_bytes, device_memory_fraction=device_fraction
            )
        return reply

    def _collect_traits(self, patch_tracker: PatchTracker) -> CallTraits:
        """Return the properties from which the parent decides how to time the call.

        If `patch_tracker` is not tracking, the variants will not share a process. The fields that
        matter only for process sharing (`process_settings` and all later ones) then keep their
        defaults.
        """
        prepared, programs, loop = self.prepared, self._activity.programs, self.prepared.loop
        hlo_text, call_digest = (
            record_program_digest(prepared, programs),
            compute_call_identity(prepared),
        )
        keeps_state = not call_digest or not loop or bool(loop.carry)
        if not patch_tracker.is_tracking:
            return CallTraits(hlo_text, keeps_state)
        memory_traits = (
            # `warm_up_case` makes no call only if the first call had few page faults.
            bool(self._timer.total_iterations) and has_recurring_page_faults(self._timer),
            get_memory_analysis(programs)["peak"],
        )
        process_traits = describe_process_settings(), patch_tracker.find_patches()
        return CallTraits(
            hlo_text,
            keeps_state,
            *process_traits,
            call_digest,
            *memory_traits,
            prepared.has_unawaited_work,
        )
