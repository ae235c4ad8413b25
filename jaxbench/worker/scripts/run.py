"""Runs a script once, and lists the rows that the run has produced."""

import __future__

import bisect
import builtins
import gc
import importlib
import linecache
import os
import re
import sys
import threading
import timeit
import traceback
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from pathlib import Path
from textwrap import dedent
from time import perf_counter_ns, process_time_ns
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from jaxbench.define.grid import FAMILIES, Family
from jaxbench.errors import UsageError
from jaxbench.protocol import (
    SCRIPT_ROW,
    CaptureOptions,
    CaseDescriptor,
    CaseMetadata,
    Closed,
    Fault,
)
from jaxbench.results.rows import COMPILATION_COUNT
from jaxbench.system.alarm import set_repeating_alarm
from jaxbench.worker.failure import BenchFileError, Misdeclared, exit_if_forked_child, make_fault
from jaxbench.worker.load.catalog import CatalogEntry
from jaxbench.worker.load.script import configure_import_path
from jaxbench.worker.scripts.clocks import Clocks
from jaxbench.worker.scripts.findings import Findings
from jaxbench.worker.scripts.frames import Site, find_user_site, is_user_source
from jaxbench.worker.scripts.hooks import call_after_import, discard_output
from jaxbench.worker.scripts.magics import Shell
from jaxbench.worker.scripts.private_directory import copy_directories, get_private_path
from jaxbench.worker.scripts.source_statement import SourceStatement
from jaxbench.worker.scripts.write_guard import WriteGuard

if TYPE_CHECKING:
    from jaxbench.worker.scripts.jits import JitRecorder

ALARM_INTERVAL_SECONDS = 0.1  # a script may catch `StopScript`, so its timeout repeats
_LAZY_ANNOTATIONS = re.compile(r"^from __future__ import annotations$", re.M)


class StopScript(BaseException):
    """Ends a script that has reached its timeout, or has made every call that is required."""


class ScriptRun:
    """One run of the script `file`. After `run_script`, `result` is the row of the whole run."""

    result: Closed | Fault
    write_guard: WriteGuard

    def __init__(self, file: str, options: CaptureOptions) -> None:
        self._file, self._options = file, options
        self._findings, self._patches = Findings(), ExitStack()
        self._clocks = Clocks(self._findings, self._exclude_time)
        self._recorder: JitRecorder | None = None
        self._excluded_wall_ns = self._excluded_cpu_ns = 0
        self._fault: Fault | None = None
        keys = options.keys_by_name
        self._may_stop_early = keys is not None and SCRIPT_ROW not in keys

    def run_script(self) -> list[CatalogEntry]:
        """Run the script, and return its rows. Raise its error if it fails before any capture."""
        code, namespace = self._compile_script()
        self._isolate_files(namespace)
        try:
            with self._patches as patches:
                for context in self._list_patches() + self._clocks.list_patches():
                    patches.enter_context(context)
                start_ns, start_cpu_ns = perf_counter_ns(), process_time_ns()
                error = self._execute_code(code, namespace)
                for array in self._recorder.list_pending_arrays() if self._recorder else ():
                    array.block_until_ready()
                wall_ns = perf_counter_ns() - start_ns - self._excluded_wall_ns
                cpu_ns = process_time_ns() - start_cpu_ns - self._excluded_cpu_ns
        finally:
            self._clocks.is_active = False
            self.write_guard.delete_created_paths()
            # A statement that prints is about to be repeated many times.
            sys.stdout, sys.stderr = Path(os.devnull).open("w"), sys.__stderr__  # noqa: SIM115
        if FAMILIES:
            raise BenchFileError
        if recorder := self._recorder:
            recorder.is_active, recorder.latest_output = False, None
            recorder.dispatch_log.outputs.clear()
        has_captures = recorder and recorder.store.families
        if error and not has_captures and self._options.keys_by_name is None:
            raise error
        if not (
            error
            or self._fault
            or has_captures
            or self._may_stop_early
            or (recorder and recorder.log.count)
        ):
            raise UsageError(
                f"{Path(self._file).name} has nothing to time: no benchmark is registered with "
                "@jb.register or @google_benchmark.register, and when run as a script it called no "
                "jitted function, timeit, %timeit or %time, and compiled no JAX operation"
            )
        self.result = (
            make_fault(error) if error else self._fault or self._build_result(wall_ns, cpu_ns)
        )
        return self._list_entries()

    def list_notes(self) -> list[str]:
        """Return the findings about the script, if this run is the one that lists its rows."""
        if self._options.keys_by_name is not None or not self._recorder:
            return []
        return self._findings.list_notes(self._format_site) + [
            f"sampled: {family.name} has rows for the first {len(family.captures) - 1} and the "
            f"last of its {family.variant_count} variants"
            for family in self._recorder.store.families.values()
            if family.variant_count > family.max_row_count
        ]

    def _compile_script(self) -> tuple[Any, dict[str, Any]]:
        source: Any = self._options.source or Path(self._file).read_bytes()
        sys.modules["__main__"] = module = ModuleType("__main__")
        vars(module)["__builtins__"], flags = builtins, 0
        if self._options.source:
            linecache.cache[self._file] = 0, None, source.splitlines(True), self._file
            shell = Shell(self._clocks, self._capture_statement)
            vars(module).update(get_ipython=lambda: shell, display=print)
            source, count = _LAZY_ANNOTATIONS.subn("", source)  # any cell may start with it
            flags = count and __future__.annotations.compiler_flag
        try:
            code = compile(source, self._file, "exec", flags, dont_inherit=True)
        except SyntaxError as error:  # its text is from the file, and not from `source`
            line = linecache.getline(self._file, line_number := error.lineno or 1).strip()
            site = self._format_site((self._file, line_number))
            raise UsageError(f"SyntaxError at {site}: {error.msg}: {line}") from None
        module.__package__ = configure_import_path(self._file, source).rpartition(".")[0] or None
        return code, vars(module)

    def _isolate_files(self, namespace: dict[str, Any]) -> None:
        root, file = Path(self._options.private_directory).resolve(), Path(self._file).resolve()
        copy_directories(root, [Path.cwd(), file.parent])
        os.chdir(directory := get_private_path(root, Path.cwd()))
        namespace["__file__"] = str(get_private_path(root, file))
        # `plt.show()` must not wait for a window to be closed.
        os.environ.update(PWD=str(directory), MPLBACKEND="agg")
        if self._options.source:  # IPython imports from the working directory
            sys.path.append(str(directory))
        self.write_guard = WriteGuard(root)

    def _execute_code(self, code: Any, namespace: dict[str, Any]) -> BaseException | None:
        """Run the script until it ends or is stopped, and return its error, if any."""
        error = None
        try:
            if self._options.keys_by_name != {}:
                _run_main_module(code, namespace)
        except StopScript:
            pass
        except (Exception, SystemExit) as raised_error:
            error = raised_error
        exit_if_forked_child(error)
        is_success = isinstance(error, SystemExit) and not error.code
        return None if is_success or self._fault else error

    def _list_patches(self) -> list[Any]:
        initialize_timer, run_timer = timeit.Timer.__init__, timeit.Timer.timeit

        def record_timer(
            timer: Any, stmt: Any = "pass", setup: Any = "pass", *args: Any, **kwargs: Any
        ) -> None:
            initialize_timer(timer, stmt, setup, *args, **kwargs)
            timer._jaxbench_source = stmt, setup

        def record_timeit(timer: Any, *args: Any, **kwargs: Any) -> float:
            site, read_clock = find_user_site(sys._getframe()), timer.timer
            statement, setup = timer._jaxbench_source
            if isinstance(statement, str):
                setup_source = dedent(setup) if isinstance(setup, str) else ""
                statement = SourceStatement(
                    dedent(statement), timer.inner.__globals__, setup_source
                )
            with (
                self._capture_statement("timeit", statement, *filter(callable, [setup])),
                patch.object(
                    timer, "timer", lambda: self._clocks.annotate_reading(read_clock(), site, True)
                ),
            ):
                return run_timer(timer, *args, **kwargs)

        def compile_module(*args: Any, **kwargs: Any) -> Any:
            with self._exclude_time():  # one side may have cached bytecode, and the other not
                return source_to_code(*args, **kwargs)

        source_to_code = SourceFileLoader.source_to_code
        return [
            patch.object(SourceFileLoader, "source_to_code", compile_module),
            patch.object(timeit.Timer, "__init__", record_timer),
            patch.object(timeit.Timer, "timeit", record_timeit),
            call_after_import("jax", self._start_recorder),
            set_repeating_alarm(
                self._options.timeout, ALARM_INTERVAL_SECONDS, self._stop_at_timeout
            ),
            *([discard_output()] if self._options.is_quiet else []),
        ]

    def _start_recorder(self) -> None:
        with self._exclude_time():
            from jaxbench.worker.guards.monitoring import activate_log
            from jaxbench.worker.scripts.captures import CaptureStore
            from jaxbench.worker.scripts.jits import JitRecorder

            keys = self._options.keys_by_name
            store = CaptureStore(None if keys is None else set(keys.values()) - {SCRIPT_ROW})
            recorder = JitRecorder(
                store, self._findings, self._exclude_time, self._stop_if_complete
            )
            for context in (*recorder.list_patches(), activate_log(recorder.log)):
                self._patches.enter_context(context)
            gc.freeze()  # or the modules above bring a full collection into the first lowering
        self._recorder, self._clocks.read_progress = recorder, recorder.read_progress

    def _capture_statement(self, *args: Any) -> Any:
        importlib.import_module("jax")  # which starts the recorder
        with self._exclude_time():
            from jaxbench.worker.scripts.statements import capture_statement

        assert self._recorder
        return capture_statement(self._recorder, *args)

    def _exclude_time(self) -> ExitStack:
        """Return a context whose time, from this call on, is not the script's."""
        wall_ns = self._excluded_wall_ns - perf_counter_ns()
        cpu_ns = self._excluded_cpu_ns - process_time_ns()

        def update_totals() -> None:
            self._excluded_wall_ns = wall_ns + perf_counter_ns()
            self._excluded_cpu_ns = cpu_ns + process_time_ns()

        (stack := ExitStack()).callback(update_totals)
        return stack

    def _stop_if_complete(self) -> None:
        is_complete = self._recorder and not self._recorder.store.missing_keys
        if (
            self._may_stop_early
            and is_complete
            and threading.current_thread() is threading.main_thread()
        ):
            raise StopScript

    def _stop_at_timeout(self, _signal: int, frame: FrameType | None) -> None:
        if any(item.f_code is _run_main_module.__code__ for item, _ in traceback.walk_stack(frame)):
            message = (
                f"the script was stopped after {self._options.timeout:.3g} s, at "
                f"{self._format_site(find_user_site(frame))}; raise --timeout or --budget, or "
                f"omit this row with --benchmark_filter=-^{SCRIPT_ROW}$"
            )
            self._fault = self._fault or Fault("timed_out", message, cause="timeout")
            raise StopScript

    def _build_result(self, wall_ns: int, cpu_ns: int) -> Closed:
        metadata, recorder = CaseMetadata(), self._recorder
        if recorder:
            metadata.set_compile_time(recorder.sum_stage_seconds())
        counters = {
            "real_time": wall_ns,
            "cpu_time": cpu_ns,
            COMPILATION_COUNT: recorder.log.count if recorder else 0,
        }
        return Closed(metadata, {**counters, **metadata.compile_counters})

    def _list_entries(self) -> list[CatalogEntry]:
        keys = self._options.keys_by_name or {}
        names_by_key = {key: name for name, key in keys.items()}

        def raise_missing_call() -> Any:
            reason = f": {self.result.message}" if isinstance(self.result, Fault) else ""
            raise Misdeclared(f"a later run of the script did not make this call again{reason}")

        entries = {
            name: CatalogEntry(
                CaseDescriptor(name, name, {}, capture_key=key), Family(name, raise_missing_call)
            )
            for name, key in ({SCRIPT_ROW: SCRIPT_ROW} | keys).items()
        }
        for descriptor, capture in (
            self._recorder.store.iter_rows(names_by_key) if self._recorder else ()
        ):
            entries[descriptor.name] = CatalogEntry(
                descriptor, Family(descriptor.family, capture.build_case)
            )
        return list(entries.values())

    def _format_site(self, site: Site) -> str:
        (file, line), cell_lines = site, self._options.cell_lines
        if file != self._file or not cell_lines:
            return f"{Path(file).name}:{line}"
        cell_number = bisect.bisect_right(cell_lines, line)
        return f"cell {cell_number}, line {line - cell_lines[cell_number - 1] + 1}"


def _run_main_module(code: Any, namespace: dict[str, Any]) -> None:
    """Run `code` and wait for its threads. A timeout interrupts only this function."""
    exec(code, namespace)
    for thread in filter(_is_user_thread, threading.enumerate()):
        thread.join()


def _is_user_thread(thread: threading.Thread) -> bool:
    """Return whether `thread` runs the user's function, for which Python would wait at exit."""
    code = getattr(getattr(thread, "_target", None) or thread.run, "__code__", None)
    return not thread.daemon and code is not None and is_user_source(code.co_filename)
