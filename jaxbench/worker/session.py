"""Serves the parent's requests in a worker, for one or more variants.

Request handlers can nest. Three handlers must reply without returning: those that run a bench
file's `main()`, a loop that is not persistent, and google_benchmark's run function. They call
`Session.reply_and_serve`, which sends the reply and serves later requests from inside the handler.
"""

import faulthandler
import mmap
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from threadpoolctl import ThreadpoolController

from jaxbench import protocol
from jaxbench.protocol import Channel, Message
from jaxbench.worker import forking
from jaxbench.worker.failure import Misdeclared, exit_if_forked_child, make_fault, record_worker_pid
from jaxbench.worker.load.catalog import CatalogEntry, list_entries
from jaxbench.worker.load.code import CodeScanner
from jaxbench.worker.load.namespace import Namespaces
from jaxbench.worker.load.patch_tracker import PatchTracker
from jaxbench.worker.load.process_state import list_background_work, read_runtime_settings
from jaxbench.worker.load.script import run_target, set_up_script
from jaxbench.worker.probes.cores import CoreMeter
from jaxbench.worker.scripts.row import ScriptRow

if TYPE_CHECKING:
    from jaxbench.worker.case_instance import CaseInstance
    from jaxbench.worker.cleanup import SettingsSnapshot
    from jaxbench.worker.probes.passes import Probes


class ParentDisconnected(BaseException):
    """The parent has closed the connection, and will send no more requests."""


class Session:
    """The server for one worker's requests.

    Unless the worker is forked, JAX is imported only after the bench file has run, because the file
    may set environment variables that JAX reads on import.
    """

    _probes: "Probes"
    _initial_settings: "SettingsSnapshot"  # as the bench file left them

    def __init__(self, socket_fd: int) -> None:
        self._open_channel(socket_fd)
        self._namespaces = Namespaces()
        self._code_scanner = CodeScanner()
        self._patch_tracker = PatchTracker()
        # Keyed by variant index, and then by case name.
        self._entries: dict[int, dict[str, CatalogEntry]] = {}
        self._instances: dict[int, CaseInstance] = {}  # Of the active case, by variant index.
        self._active_name = ""
        # The instances and settings of the other prepared cases, by name.
        self._inactive_cases: dict[str, tuple[dict[int, CaseInstance], SettingsSnapshot]] = {}
        # A memory-mapped file with the running variant's index. The parent reads it after a crash.
        self._variant_marker_file: mmap.mmap | None = None
        self._is_forked = self._has_candidates = False
        self._variant_index = 0
        # The settings of each tuning candidate, when it last ran.
        self._candidate_settings: dict[int, SettingsSnapshot] = {}
        self._meter: CoreMeter | None = None
        self._script_row: ScriptRow | None = None  # set if the target is a script

    def serve_forever(self) -> None:
        """Serve requests until the parent disconnects."""
        faulthandler.enable()
        with suppress(ParentDisconnected):
            self._serve_requests()

    def reply_and_serve(self, reply: Message, stop_type: type[Any] | None = None) -> Any:
        """Send `reply`, and serve requests until a request of type `stop_type` arrives.

        Return that request without handling it; the caller must provide its reply. If `stop_type`
        is None, serve until `ParentDisconnected` is raised.
        """
        self._send_reply(reply)
        return self._serve_requests(stop_type)

    def _serve_requests(self, stop_type: type[Any] | None = None) -> Any:
        while True:
            try:
                variant_index, request = self._channel.recv()
            except (EOFError, OSError):
                raise ParentDisconnected from None
            self._activate_variant(variant_index)
            if type(request) is stop_type:
                return request
            try:
                reply = self._handle_request(variant_index, request)
            except (Exception, SystemExit) as error:
                reply = make_fault(error, self._variant_index)
                if self._has_candidates:  # Invalid candidates are common; the report has the cause.
                    reply = replace(reply, traceback="")
            self._send_reply(self._script_row.finish_request(reply) if self._script_row else reply)

    def _handle_request(self, variant_index: int, request: Message) -> Message:
        if self._script_row and (script_reply := self._script_row.handle_request(request)):
            return script_reply
        match request:
            case protocol.Fork():
                return self._fork_worker(request)
            case protocol.Load(capture_options=protocol.CaptureOptions() as options):
                return self._load_script(variant_index, request.script, options)
            case protocol.Load():
                return self._load_bench_file(variant_index, request)
            case protocol.Start():
                return self._start_backend(request)
            case protocol.ScanCode():
                return self._code_scanner.scan_new_code(request)
            case protocol.BeginTable():
                from jaxbench.worker.gbench.table import LibraryRun

                entries = self._entries[variant_index]
                return LibraryRun(
                    request, entries, self._probes, self.reply_and_serve
                ).run_benchmarks()
            case protocol.Activate():
                return self._activate_case(request.name)
            case protocol.Reset():
                return self._reset_process(request.clears_jax_caches)
            case protocol.Prepare():
                return self._prepare_case(variant_index, request)
            case protocol.SaveOutput():
                return self._instances[variant_index].output_comparator.save_outputs(
                    Path(request.directory), request.measures_deviations
                )
            case protocol.CompareOutput():
                return self._instances[variant_index].output_comparator.compare_outputs(
                    Path(request.directory), request.baseline_label
                )
            case protocol.Open():
                reply = self._open_loop(self._instances[variant_index], request)
                if isinstance(reply, protocol.Closed) and self._patch_tracker.is_tracking:
                    is_changed = self._patch_tracker.has_case_changed_state()
                    return replace(reply, changes_process=is_changed or not self._is_clean())
                return reply
            case protocol.Close():
                return self._instances[variant_index].close_loop(request)
            case protocol.WatchCalls():
                return self._instances[variant_index].watch_calls(request.seconds)
            case protocol.TakeSamples():
                return self._take_samples(request)
            case protocol.Explain():
                from jaxbench.worker.probes.explain import explain_case

                return explain_case(self._instances[variant_index].prepared, self._probes, request)
        raise RuntimeError(
            f"unexpected request {type(request).__name__}; Proceed requires a Waiting reply, and "
            "NextRow a BeginTable in progress"
        )

    def _fork_worker(self, request: protocol.Fork) -> Message:
        """Fork a worker and return `Forked`. The child serves requests here and never returns."""
        socket_fd = recv_handle(self._channel)
        forking.preload_modules(request.modules)
        self._patch_tracker.snapshot_new_modules()
        self._code_scanner.mark_modules_scanned()
        self._namespaces = Namespaces()
        if forked_reply := forking.fork_worker(socket_fd):
            return forked_reply
        self._channel.close()
        self._open_channel(socket_fd)
        self._is_forked = True
        # Randomize the memory layout. All forks inherit the same layout, so its effect on speed
        # would otherwise bias every round in the same direction.
        self._padding = [bytes(random.randrange(1 << 13)) for _ in range(64)]
        self._unused_pages = mmap.mmap(-1, mmap.PAGESIZE * random.randrange(1, 512))
        self._serve_requests()
        raise ParentDisconnected

    def _load_bench_file(self, variant_index: int, request: protocol.Load) -> Message:
        """Run the bench file. From inside its `main()`, send `Loaded` and serve all later requests.

        This method never returns normally. If the file fails to load, it raises the file's error,
        `ForkUnsupportedError` or `Misdeclared`. Otherwise it raises `ParentDisconnected`.
        """
        script, setup_stack = request.script, ExitStack()

        def on_loaded() -> None:
            if variant_index in self._entries:
                return
            setup_stack.close()
            if preloaded_state:
                preloaded_state.require_compatible_bench_file()
            _disable_compilation_caches()  # the bench file may have enabled them
            entries = list_entries(script.axes, script.side_axes)
            self._entries[variant_index] = {entry.descriptor.name: entry for entry in entries}
            self._namespaces.record_bench_globals(entry.function_globals for entry in entries)
            with suppress(ParentDisconnected):  # Let the rest of the bench file run.
                self.reply_and_serve(protocol.Loaded([entry.descriptor for entry in entries]))

        set_up_script(script, on_loaded)
        _disable_compilation_caches()
        preloaded_state = forking.PreloadedState() if self._is_forked else None
        if request.tracks_patches:
            self._patch_tracker.start_tracking()
        if request.cache_directory and self._is_forked:
            from jaxbench.worker.backend import use_compilation_cache

            setup_stack.enter_context(use_compilation_cache(request.cache_directory))
        try:
            run_target(script, on_loaded)
            exit_if_forked_child()
            on_loaded()  # The bench file may have no `main()` call.
        except (Exception, SystemExit) as error:
            exit_if_forked_child(error)
            if preloaded_state:
                preloaded_state.require_compatible_bench_file()
            # If another variant is loaded in this process, omit the traceback. The file has already
            # loaded without error in a separate process, so the parent falls back to separate
            # processes.
            if self._entries.keys() - {variant_index}:
                raise Misdeclared(type(error).__name__) from None
            raise
        raise ParentDisconnected

    def _load_script(
        self, variant_index: int, script: protocol.Script, options: protocol.CaptureOptions
    ) -> Message:
        from jaxbench.worker.scripts.run import ScriptRun

        set_up_script(script, sys.exit)
        _disable_compilation_caches()
        self._code_scanner.private_root = os.path.realpath(options.private_directory)
        entries = (script_run := ScriptRun(script.file, options)).run_script()
        self._entries[variant_index] = {entry.descriptor.name: entry for entry in entries}
        self._script_row = ScriptRow(
            script_run.result, script_run.list_notes(), script_run.write_guard.delete_created_paths
        )
        return protocol.Loaded([entry.descriptor for entry in entries])

    def _start_backend(self, request: protocol.Start) -> Message:
        from jaxbench.worker.backend import start_backend
        from jaxbench.worker.cleanup import SettingsSnapshot
        from jaxbench.worker.probes.passes import Probes

        reply = start_backend(request.device, request.include_description)
        self._probes = Probes(request.probe_config, request.process_count)
        self._has_candidates = request.has_candidates
        self._initial_settings = SettingsSnapshot()
        self._thread_pools = ThreadpoolController()  # slow to construct, so it is reused
        self._initial_state = read_runtime_settings(self._thread_pools) | list_background_work()
        if request.marker_file:
            with Path(request.marker_file).open("r+b") as file:
                self._variant_marker_file = mmap.mmap(file.fileno(), 0)
        return reply

    def _activate_case(self, name: str) -> Message:
        from jaxbench.worker.cleanup import SettingsSnapshot

        if self._instances:
            self._restore_host_arrays()
            self._inactive_cases[self._active_name] = self._instances, SettingsSnapshot()
        self._instances, settings = self._inactive_cases.pop(name, ({}, self._initial_settings))
        self._active_name = name
        settings.restore()
        return protocol.Done()

    def _reset_process(self, clears_jax_caches: bool) -> protocol.WasReset:
        from jaxbench.worker.allocator import release_fillers
        from jaxbench.worker.cleanup import SettingsSnapshot, free_memory

        self._restore_host_arrays()
        self._instances.clear()
        self._candidate_settings.clear()
        if self._script_row:  # clearing JAX's caches would compile the script's functions again
            release_fillers()
        else:
            free_memory(clears_jax_caches)
        self._initial_settings.restore()
        self._initial_settings = SettingsSnapshot()  # a case's imports may have added settings
        return protocol.WasReset(self._is_clean())

    def _is_clean(self) -> bool:
        """Return whether the runtime settings and the background work are those at `Start`."""
        state = read_runtime_settings(self._thread_pools) | list_background_work()
        return self._initial_state.items() <= state.items()

    def _restore_host_arrays(self) -> None:
        for instance in reversed(self._instances.values()):
            instance.restore_host_arrays()

    def _prepare_case(self, variant_index: int, request: protocol.Prepare) -> Message:
        from jaxbench.worker.backward_case import record_backward_digests
        from jaxbench.worker.case_instance import CaseInstance
        from jaxbench.worker.probes.memory import restart_memory_usage

        if variant_index in self._instances:
            self._reset_process(clears_jax_caches=True)
        elif self._has_candidates:
            self._restore_host_arrays()
        entry = self._entries[self._namespaces.active_index][request.name]
        if self._patch_tracker.is_tracking:
            self._patch_tracker.begin_case(
                self._namespaces.list_user_modules(), entry.function_globals
            )
            restart_memory_usage()
        instance = CaseInstance(entry, request, self._probes, self._wait_for_parent)
        if not request.is_repeat and not request.is_candidate:
            record_backward_digests(instance.prepared)
        if self._script_row:
            instance.prepared.metadata.notes += self._script_row.take_notes()
        self._instances[variant_index] = instance
        return instance.ready_reply

    def _open_loop(self, instance: "CaseInstance", request: protocol.Open) -> Message:
        if self._meter:
            self._meter.close()
        self._meter = None  # the warm-up may start threads, so the next sample needs a new meter
        open_instances = [peer for peer in self._instances.values() if peer.is_open]
        is_process_shared = len(self._instances) > 1 or self._has_candidates
        serve_in_loop = partial(
            instance.open_loop,
            request,
            open_instances,
            is_process_shared,
            self._patch_tracker,
            self.reply_and_serve,
        )
        if instance.prepared.loop or request.is_persistent or not is_process_shared:
            return serve_in_loop()
        # An open plain benchmark blocks its thread, so only one variant could use the main thread.
        # A call's time on the main thread differs from its time on other threads by about a
        # microsecond. To avoid that bias, a shared process runs no plain benchmark on the main
        # thread.
        with ThreadPoolExecutor(1, "jaxbench") as pool:
            return pool.submit(copy_context().run, serve_in_loop).result()

    def _wait_for_parent(self, is_compiled: bool) -> None:
        """Send `Waiting`, and block until `Proceed` arrives.

        `Proceed` lists the intervals in which the parent suspended this process. They are excluded
        from the compile time.
        """
        from jaxbench.worker.guards.monitoring import record_suspensions

        record_suspensions(
            self.reply_and_serve(protocol.Waiting(is_compiled), protocol.Proceed).suspensions
        )

    def _take_samples(self, request: protocol.TakeSamples) -> Message:
        self._meter = meter = self._meter or CoreMeter()
        meter.restart()
        samples = []
        for variant_index, *counts in request.sample_specs:
            self._activate_variant(variant_index)
            if self._instances[variant_index].needs_isolation_check:
                self._instances[variant_index].verify_isolation(self._namespaces)
                meter.restart()
            samples.append(self._instances[variant_index].take_sample(meter, *counts))
        return protocol.SamplesTaken(samples)

    def _activate_variant(self, variant_index: int) -> None:
        """Switch to the settings and modules of `variant_index`, and update the marker file."""
        if self._has_candidates and variant_index != self._variant_index:
            from jaxbench.worker.cleanup import SettingsSnapshot

            self._candidate_settings[self._variant_index] = SettingsSnapshot()
            self._candidate_settings.get(variant_index, self._initial_settings).restore()
        self._variant_index = variant_index
        # All tuning candidates use the modules of variant 0, which loaded the bench file.
        self._namespaces.switch_to_variant(0 if self._has_candidates else variant_index)
        if self._variant_marker_file:
            self._variant_marker_file[:4] = variant_index.to_bytes(4, "little")

    def _open_channel(self, socket_fd: int) -> None:
        """Register this process as the worker, and connect to the parent through `socket_fd`."""
        record_worker_pid()
        forking.set_parent_death_signal()
        os.set_inheritable(socket_fd, False)
        self._channel = Channel(socket_fd)

    def _send_reply(self, reply: Message) -> None:
        exit_if_forked_child()
        try:
            self._channel.send(reply)
        except OSError:
            raise ParentDisconnected from None


def _disable_compilation_caches() -> None:
    """Disable JAX's persistent cache and XLA's autotuning cache, without importing JAX.

    The user's cache would replace the compile time with a load time, and freeze GPU autotuning.
    """
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_enable_compilation_cache", False)
