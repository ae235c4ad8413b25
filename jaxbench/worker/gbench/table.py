"""Runs google_benchmark to describe the machine, and to time each plain benchmark on request."""

import ctypes
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from jaxbench.protocol import (
    BeginTable,
    CaseMetadata,
    Fault,
    MachineContext,
    Message,
    NextRow,
    TableRow,
)
from jaxbench.worker.failure import make_fault
from jaxbench.worker.gbench.registry import PlainFamily, original_api
from jaxbench.worker.gbench.row import PlainRowTimer
from jaxbench.worker.load.catalog import CatalogEntry
from jaxbench.worker.probes.passes import Probes

_libc = ctypes.CDLL(None)


@contextmanager
def _redirect_stdout_fd(target_fd: int) -> Iterator[None]:
    """Redirect standard output to `target_fd` until the context exits.

    google_benchmark and the benchmarks both write to standard output. Redirecting the file
    descriptor lets the caller discard the library's output and keep a benchmark's output.
    """

    def switch_stdout(fd: int) -> None:
        sys.stdout.flush()
        _libc.fflush(None)
        os.dup2(fd, 1)

    original_fd = os.dup(1)
    switch_stdout(target_fd)
    try:
        yield
    finally:
        switch_stdout(original_fd)
        os.close(original_fd)


class _JsonOutputReader:
    """An incremental reader of the JSON file that google_benchmark flushes after every case."""

    def __init__(self, file: IO[bytes]) -> None:
        self._fd, self._offset = file.fileno(), 0

    def _read_new_text(self) -> str:
        file_size = os.fstat(self._fd).st_size
        data = os.pread(self._fd, file_size - self._offset, self._offset)
        self._offset = file_size
        return data.decode(errors="replace")

    def read_context(self) -> dict[str, Any]:
        text = self._read_new_text().partition('"benchmarks": [')[0].rstrip(", \n") + "}"
        return json.loads(text, strict=False)["context"]

    def read_new_rows(self) -> list[dict[str, Any]]:
        text = self._read_new_text().removesuffix("\n  ]\n}\n").lstrip(",")
        return json.loads(f"[{text}]", strict=False)


class LibraryRun:
    """One run of google_benchmark, which waits for a `NextRow` request before each case."""

    _output_reader: _JsonOutputReader

    def __init__(
        self,
        request: BeginTable,
        entries: dict[str, CatalogEntry],
        probes: Probes,
        reply_and_serve: Callable[..., Any],
    ) -> None:
        self._request, self._probes, self._reply_and_serve = request, probes, reply_and_serve
        self._current_attempt: tuple[CatalogEntry, bool] | None = None  # The entry and `is_retry`.
        self._row_timer: PlainRowTimer | None = None
        self._fault: Fault | None = None
        # The next reply to send. Set once the current case's row is final.
        self._reply: Message | None = None
        # A complexity fit needs all its instances in one family. Every other case is registered as
        # a separate family, so that the parent can choose the order.
        selected_entries = [entries[name] for name in request.names]
        for _, group in groupby(
            selected_entries,
            lambda entry: entry.family if entry.descriptor.fits_complexity else entry,
        ):
            self._register_family(group_entries := list(group), is_retry=False)
            is_single_attempt = (
                group_entries[0].get_option("iterations")
                or group_entries[0].descriptor.fits_complexity
            )
            # A disturbed row is measured a second time. google_benchmark accepts no registrations
            # once it runs, so register that retry now; it is skipped if it is not needed.
            if request.is_calibrated and not is_single_attempt:
                self._register_family(group_entries, is_retry=True)

    def run_benchmarks(self) -> Message:
        """Run google_benchmark, and return the last reply. `_begin_attempt` sends the others."""
        # google_benchmark describes the machine only if at least one benchmark is registered.
        if not self._request.names:
            original_api["RegisterBenchmark"](
                "none", lambda library_state: library_state.skip_with_error("")
            )
        with tempfile.TemporaryFile() as json_file, Path(os.devnull).open("wb") as devnull:
            self._output_reader = _JsonOutputReader(json_file)
            output_flags = [
                f"--benchmark_out=/dev/fd/{json_file.fileno()}",
                "--benchmark_format=json",
            ]
            original_api["Initialize"](["jaxbench", *self._request.flags, *output_flags])
            with _redirect_stdout_fd(devnull.fileno()):
                original_api["RunSpecifiedBenchmarks"]()
            if not self._request.names:
                return MachineContext(self._output_reader.read_context())
            return self._reply or self._finish_row(self._output_reader.read_new_rows())

    def _register_family(self, entries: list[CatalogEntry], is_retry: bool) -> None:
        family = entries[0].family
        callback = partial(self._run_calibration_step, entries, is_retry)
        benchmark = original_api["RegisterBenchmark"](family.name, callback)
        assert isinstance(family, PlainFamily)
        for option, args, kwargs in family.timing_option_calls:
            getattr(benchmark, option)(*args, **kwargs)
        for entry in entries:
            if entry.args:
                benchmark.args(entry.args)
        benchmark.measure_process_cpu_time()
        if not entries[0].get_option("use_manual_time"):
            benchmark.use_real_time()

    def _run_calibration_step(
        self, entries: list[CatalogEntry], is_retry: bool, library_state: Any
    ) -> None:
        """Run the iterations that `library_state` requests, for the entry whose `args` match it.

        google_benchmark calls this repeatedly with growing iteration counts, until a run is long
        enough. The run is skipped if the row is already final or the case has failed.
        """
        entry = next(
            entry
            for entry in entries
            if all(library_state.range(index) == arg for index, arg in enumerate(entry.args))
        )
        with _redirect_stdout_fd(2):
            if (entry, is_retry) != self._current_attempt:
                self._begin_attempt(entry, is_retry)
            try:
                if not self._reply and not self._fault:
                    self._row_timer = self._row_timer or PlainRowTimer(
                        entry, self._request, self._probes
                    )
                    self._row_timer.run_iterations(library_state)
            except (Exception, SystemExit) as error:
                self._fault = make_fault(error)
        if self._reply or self._fault:
            library_state.skip_with_error("")

    def _begin_attempt(self, entry: CatalogEntry, is_retry: bool) -> None:
        """Start the first measurement of `entry`, or its retry if `is_retry` is true.

        Finish the previous row, unless that row was disturbed and this attempt is its retry. If
        `is_retry` is false, also send the pending reply, and wait for `NextRow`.
        """
        if self._current_attempt is None:
            self._reply = MachineContext(self._output_reader.read_context())
        self._current_attempt, rows = (entry, is_retry), self._output_reader.read_new_rows()
        if (
            is_retry
            and self._row_timer
            and not self._fault
            and self._row_timer.is_disturbed(rows[0])
        ):
            return
        self._reply = self._reply or self._finish_row(rows)
        if not is_retry:
            self._row_timer = self._fault = None
            self._reply_and_serve(self._reply, NextRow)
            self._reply = None

    def _finish_row(self, rows: list[dict[str, Any]]) -> TableRow:
        """Return the `TableRow` for google_benchmark's `rows`, with the case's fault if any."""
        try:
            if self._row_timer and not self._fault:
                return self._row_timer.finish_row(rows)
        except (Exception, SystemExit) as error:
            self._fault = make_fault(error)
        return TableRow(rows, CaseMetadata(self._fault))
