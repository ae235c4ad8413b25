"""Collects the mistakes of a script's own timers, and its recompilations."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from jaxbench.stats.verdicts import DEFAULT_TOLERANCE
from jaxbench.text import format_count
from jaxbench.worker.scripts.frames import Site

# A few compilations of different programs from one line are usual, as when a model is initialized,
# or a factory makes several functions. From this count on, they are a loop.
MIN_REPETITIONS = 10
MAX_NOTES_PER_KIND = 5


class Progress(NamedTuple):
    """What JAX had done when the script read a clock."""

    dispatch_count: int = 0
    call_count: int = 0  # of the script's own jitted functions
    latest_function: str = ""  # the latest jitted function that was called
    is_pending: bool = False  # a dispatched program was still running


class TimerReading(NamedTuple):
    site: Site
    seconds: float
    compile_seconds: float
    progress: Progress
    is_repeated: bool  # the script takes several timings here, and is likely to use their minimum


class Findings:
    """The findings of one run. They hold no times, so that two sides can share them."""

    def __init__(self) -> None:
        self.compile_seconds = 0.0  # so far, except ahead of time, which a script times on purpose
        self._compiled_function = ""  # the latest one; "" for an eager operation
        self._unsynchronized_sites: dict[Site, None] = {}
        self._functions_by_compiling_site: dict[Site, set[str]] = {}
        self._looping_sites: set[Site] = set()  # that timed a compilation with several calls
        # The timers that have measured each function without compilation. None stands for `timeit`.
        self._warm_sites: dict[str, set[Site | None]] = {}
        self._recompilations: dict[str, tuple[Site, str]] = {}  # the first of each function
        self._recompilation_counts: Counter[str] = Counter()
        self._capture_errors: dict[Site, str] = {}
        self._recompiled_functions: set[str] = set()  # that are reported
        self._eager_counts: Counter[tuple[Site, str]] = Counter()

    def record_compile_time(self, seconds: float, function_name: str) -> None:
        self.compile_seconds += seconds
        self._compiled_function = function_name

    def record_recompilation(
        self, site: Site, function_name: str, cause: str, is_other_function: bool
    ) -> None:
        """`is_other_function` means a new function from the same `def`, with other variables."""
        self._recompilations.setdefault(function_name, (site, cause))
        self._recompilation_counts[function_name] += 1
        if not is_other_function or self._recompilation_counts[function_name] >= MIN_REPETITIONS:
            self._recompiled_functions.add(function_name)

    def record_eager_compilation(self, site: Site, name: str) -> None:
        self._eager_counts[site, name] += 1

    def record_capture_error(self, site: Site, error: Exception) -> None:
        self._capture_errors.setdefault(site, f"{type(error).__name__}: {error}")

    def record_interval(self, start: TimerReading, end: TimerReading) -> None:
        """Judge an interval that the script has computed by subtracting two clock readings."""
        has_dispatched = end.progress.dispatch_count > start.progress.dispatch_count
        if has_dispatched and end.progress.is_pending:
            self._unsynchronized_sites[end.site] = None
        compile_seconds = end.compile_seconds - start.compile_seconds
        if compile_seconds > DEFAULT_TOLERANCE * (end.seconds - start.seconds):
            functions = self._functions_by_compiling_site.setdefault(end.site, set())
            functions.add(self._compiled_function)
            if end.progress.call_count - start.progress.call_count > 1 and not end.is_repeated:
                self._looping_sites.add(end.site)
        elif has_dispatched:
            for name in (end.progress.latest_function, ""):
                self._warm_sites.setdefault(name, set()).add(None if end.is_repeated else end.site)

    def list_notes(self, format_site: Callable[[Site], str]) -> list[str]:
        unsynchronized_notes = [
            f"unsynchronized: the timer at {format_site(site)} stops before JAX has finished; "
            "call jax.block_until_ready on the result first"
            for site in self._unsynchronized_sites
        ]
        compile_notes = [
            f"cold: the timer at {format_site(site)} includes compilation"
            f"{name and f' of {name}'}; make one call before the timer starts"
            for site, names in self._functions_by_compiling_site.items()
            if not self._is_deliberate(site, name := max(names))
        ]
        counts = self._recompilation_counts
        recompile_notes = [
            f"recompiles: {name} recompiled {format_count(counts[name], 'time')}, "
            f"first at {format_site(site)}, because {cause}"
            for name, (site, cause) in self._recompilations.items()
            if name in self._recompiled_functions
        ]
        recompile_notes += [
            f"recompiles: {format_site(site)} compiled {name or 'a program'} {count} times outside "
            "jit, because its shapes or its function object change; put it in a jitted function"
            for (site, name), count in self._eager_counts.most_common()
            if count >= MIN_REPETITIONS
        ]
        error_notes = [
            f"uncaptured: the call at {format_site(site)} has no row, because of {message}"
            for site, message in self._capture_errors.items()
        ]
        all_notes = unsynchronized_notes, compile_notes, recompile_notes, error_notes
        return [note for notes in all_notes for note in notes[:MAX_NOTES_PER_KIND]]

    def _is_deliberate(self, site: Site, function_name: str) -> bool:
        """Return whether `site` times only a first call, and another timer the later calls."""
        warm_sites = self._warm_sites.get(function_name, set())
        return site not in self._looping_sites and bool(warm_sites - {site})
