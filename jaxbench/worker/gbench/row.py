"""Measures a plain benchmark's table row, with google_benchmark choosing the iteration count."""

from typing import Any

from google_benchmark import Counter

from jaxbench.protocol import BeginTable, CallPattern, Open, Prepare, TableRow
from jaxbench.results.rows import DISTURBED_NOTE, NS_PER_UNIT, ROW_KEYS
from jaxbench.stats.periodicity import WATCH_SECONDS
from jaxbench.stats.samples import find_outliers
from jaxbench.worker.gbench.registry import PlainFamily
from jaxbench.worker.guards.identity import record_program_digest
from jaxbench.worker.guards.loop_guards import report_compilations
from jaxbench.worker.guards.monitoring import monitor_compilations
from jaxbench.worker.guards.periodicity import SLOW_START_NOTE, watch_calls
from jaxbench.worker.guards.post_loop_checks import run_post_loop_checks
from jaxbench.worker.load.catalog import CatalogEntry
from jaxbench.worker.prepare import prepare_entry
from jaxbench.worker.probes.cores import CoreMeter
from jaxbench.worker.probes.passes import Probes
from jaxbench.worker.timer import Timer
from jaxbench.worker.warm_up import warm_up_case

# If slow calls recur, google_benchmark's loop must cover this many periods, or as many calls as the
# detection timed if that is fewer, so that the mean does not depend on which calls it included.
MIN_PERIOD_COUNT = 20


class PlainRowTimer:
    """The measurement of one plain benchmark's row. The constructor runs the warm-up."""

    def __init__(self, entry: CatalogEntry, request: BeginTable, probes: Probes) -> None:
        self._prepared = prepare_entry(entry, Prepare(entry.descriptor.name, None))
        self._probes, self._is_calibrated = probes, request.is_calibrated
        self._pattern: CallPattern | None = None
        self._call_times_ns: list[float] = []
        self._compilation_count = 0
        self._watch_compilation_count = 0
        self._is_outlier = False
        self._counter_options: dict[str, Any] = {}  # Each counter's `flags` and `oneK`.
        self._health_counters: dict[str, float] = {}
        self._times_calls_in_loop = True
        # A function with a fixed iteration count may have inputs for only that many iterations.
        self._skips_warm_up = bool(request.is_dry_run or entry.get_option("iterations"))
        probes.run_in_loop(self._prepared, self._warm_up)

    def _warm_up(self, timer: Timer) -> None:
        """Warm up the loop, watch its calls if they are calibrated, and time fast calls."""
        prepared = self._prepared
        with monitor_compilations(lambda: timer.is_timing) as compilations:
            activity = warm_up_case(prepared, timer, Open(is_dry_run=self._skips_warm_up))
        record_program_digest(prepared, activity.programs)
        if self._skips_warm_up:
            return
        if self._is_calibrated:
            with monitor_compilations(lambda: timer.is_timing) as watch_compilations:
                self._pattern = watch_calls(timer, prepared.metadata, WATCH_SECONDS)
            self._watch_compilation_count = watch_compilations.count
        # Fast calls normally use google_benchmark's own `State`. However, a benchmark function that
        # creates a new jit on each invocation compiles in every timed loop. Only `Timer` can
        # distinguish that from compilation during setup, so such a function keeps using `Timer`.
        if not compilations.count:
            self._call_times_ns = timer.time_fast_calls()
            self._times_calls_in_loop = not self._call_times_ns

    def is_disturbed(self, row: dict[str, Any]) -> bool:
        """Return whether the library's loop, which is one sample, is an outlier.

        Return False if `row` has too few iterations to average over recurring slow calls, because
        `finish_row` then replaces its times.
        """
        return self._is_outlier and not self._has_too_few_iterations(row)

    def _has_too_few_iterations(self, row: dict[str, Any]) -> bool:
        """Return whether `row` has too few iterations to average over slow calls.

        google_benchmark invokes the function again, which may repeat a slow start.
        """
        pattern = self._pattern
        if pattern and SLOW_START_NOTE in self._prepared.metadata.notes:
            return _get_real_ns(row) > pattern.min_slow_ns
        if not pattern or not pattern.is_uneven:
            return False
        return row["iterations"] < min(
            MIN_PERIOD_COUNT * pattern.period_iterations, pattern.iteration_count
        )

    def _apply_pattern(self, row: dict[str, Any], pattern: CallPattern) -> None:
        """Replace the times in `row` with the means in `pattern`, and rescale its rates."""
        time_factor = pattern.mean_ns / _get_real_ns(row)
        row["iterations"] = pattern.iteration_count
        row["real_time"] *= time_factor
        row["cpu_time"] = pattern.mean_cpu_ns / NS_PER_UNIT[row["time_unit"]]
        for name, (flags, _) in self._counter_options.items():
            if flags & Counter.kIsRate:
                row[name] *= time_factor if flags & Counter.kInvert else 1 / time_factor
        report_compilations(self._prepared, self._watch_compilation_count)

    def run_iterations(self, library_state: Any) -> None:
        """Run the iterations that `library_state`, google_benchmark's `State`, requests."""
        prepared, family = self._prepared, self._prepared.entry.family
        assert isinstance(family, PlainFamily)

        def time_calls(timer: Timer) -> None:
            with monitor_compilations(lambda: timer.is_timing) as compilations:
                self._call_times_ns = timer.time_each_call(iter(library_state.__bool__, False))
            self._compilation_count = compilations.count

        read_health = self._probes.start_health_monitor(prepared)
        with CoreMeter() as meter:
            if self._times_calls_in_loop:
                self._probes.run_in_loop(prepared, time_calls, library_state)
            else:
                family.fn(library_state)
            usage = meter.restart()
        checks_starvation = self._is_calibrated and not family.get_option("use_manual_time")
        if checks_starvation and not self._skips_warm_up:
            [self._is_outlier] = find_outliers([usage.starved_ns / usage.wall_ns])
        self._health_counters = read_health(0)
        for name in ROW_KEYS.intersection(library_state.counters):
            library_state.counters[f"counter_{name}"] = library_state.counters[name]
            del library_state.counters[name]
        self._counter_options = {
            name: (counter.flags, counter.oneK) for name, counter in library_state.counters.items()
        }

    def finish_row(self, rows: list[dict[str, Any]]) -> TableRow:
        """Run the probes and the post-loop checks, and build the `TableRow` from `rows`.

        `rows` is google_benchmark's JSON output for this case. If the first row has too few
        iterations to average over recurring slow calls, its times are replaced with the means from
        the warm-up. If the first row has an error message, the probes and the checks are skipped.
        """
        prepared, counters = self._prepared, self._health_counters
        report_compilations(prepared, self._compilation_count)
        if "error_message" not in rows[0]:
            if self._pattern and self._has_too_few_iterations(rows[0]):
                self._apply_pattern(rows[0], self._pattern)
            elif self._is_outlier:
                prepared.metadata.add_note(DISTURBED_NOTE)
            counters |= self._probes.measure_counters(prepared, _get_real_ns(rows[0]))
            run_post_loop_checks(prepared, _get_real_ns(rows[0]))
        counter_units = {
            name: "s" if flags & Counter.kInvert else "/s"
            for name, (flags, _) in self._counter_options.items()
            if flags & Counter.kIsRate
        }
        binary_counters = [
            name for name, (_, base) in self._counter_options.items() if base == Counter.kIs1024
        ]
        return TableRow(
            rows, prepared.metadata, counters, self._call_times_ns, counter_units, binary_counters
        )


def _get_real_ns(row: dict[str, Any]) -> float:
    return row["real_time"] * NS_PER_UNIT[row["time_unit"]]
