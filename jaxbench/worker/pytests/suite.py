"""Collects a test suite with pytest, and runs a test whenever its case is timed."""

import io
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from jaxbench.define.case import Skip
from jaxbench.define.grid import FAMILIES
from jaxbench.define.pytest_names import PytestItem, build_case_names
from jaxbench.define.pytest_targets import BENCHMARK_NAMES
from jaxbench.errors import UsageError
from jaxbench.output import write_stderr
from jaxbench.redaction import redact_message
from jaxbench.worker.failure import Misdeclared, ReportedError
from jaxbench.worker.load.catalog import PytestCase

Callback = Callable[[], None]

# pytest-benchmark's flags. A project's configuration may set them, and conftest.py may read them.
_BOOLEAN_FLAGS = "skip only disable enable disable-gc save-data autosave verbose quiet"
_VALUE_FLAGS = """min-time max-time min-rounds precision confidence timer calibration-precision
    warmup-iterations save json compare-fail cprofile cprofile-loops cprofile-top sort group-by
    columns name time-unit storage"""
_OPTIONAL_VALUE_FLAGS = "warmup compare histogram csv netrc cprofile-dump"
_CODSPEED_VALUE_FLAGS = "mode warmup-time max-time max-rounds"
# Disable the pytest features that a project may configure for its other tests, such as parallel
# processes, coverage, timeouts and retries.
_OPTION_OVERRIDES = {
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "no_cov": True,
    "timeout": 0,
    "reruns": 0,
}
_OPTION_OVERRIDES |= {"forked": False, "benchmark_skip": False, "benchmark_disable": False}
_OPTION_OVERRIDES |= {"benchmark_only": True, "usepdb": False, "lf": False, "stepwise": False}


def run_suite(target: str, argv: Sequence[str], on_loaded: Callback) -> None:
    """Collect the tests in `target`, and call `on_loaded` from inside the pytest session."""
    sys.path.append(str(Path.cwd()))  # `python -m pytest` also adds the working directory.
    flags = ["-m", "", "--capture=no", "--no-header", "-p", "no:codspeed"]
    flags += ["-o", "required_plugins="]
    # pytest emits this warning for plugins that were imported before it started.
    flags += ["-W", "ignore::pytest.PytestAssertRewriteWarning"]
    with ExitStack() as redirections:
        redirections.enter_context(redirect_stdout(io.StringIO()))
        stderr_buffer = redirections.enter_context(redirect_stderr(io.StringIO()))
        plugin = _Plugin(Path(target), redirections.close, on_loaded)
        # A dummy plugin named "benchmark" prevents pytest-benchmark from loading, and satisfies a
        # conftest.py that checks for that plugin.
        pytest.main([target, *flags, *argv], [plugin, ModuleType("benchmark")])
    if plugin.error:
        raise plugin.error
    if not plugin.has_loaded:
        lines = [line.removeprefix("E  ").strip() for line in stderr_buffer.getvalue().splitlines()]
        error_lines = [
            line for line in lines if line and not line.startswith(("usage:", "ERROR: usage:"))
        ]
        raise UsageError(f"pytest failed to start on {target}: {' '.join(error_lines)[-600:]}")


class _Plugin:
    """A pytest plugin that registers benchmark tests as cases, and runs them on demand."""

    def __init__(self, target: Path, restore_streams: Callback, on_loaded: Callback) -> None:
        self._target, self._restore_streams, self._on_loaded = target, restore_streams, on_loaded
        self.error: BaseException | None = None
        self.has_loaded = False
        self._failures: list[BaseException] = []

    def pytest_addoption(self, parser: Any, pluginmanager: Any) -> None:
        for names, option_kwargs in (
            (_BOOLEAN_FLAGS, {"action": "store_true"}),
            (_VALUE_FLAGS, {"action": "store"}),
            (_OPTIONAL_VALUE_FLAGS, {"nargs": "?"}),
        ):
            for name in names.split():
                parser.addoption(f"--benchmark-{name}", **option_kwargs)
        parser.addoption("--codspeed", action="store_true")
        for name in _CODSPEED_VALUE_FLAGS.split():
            parser.addoption(f"--codspeed-{name}")
        # Allow unknown hooks, because a conftest.py may implement pytest-benchmark's hooks.
        pluginmanager.check_pending = lambda: None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> Generator[None, Any, None]:
        vars(early_config.known_args_namespace).update(_OPTION_OVERRIDES, cov_source=None)
        failure = (yield).exception
        self.error = getattr(failure, "cause", None)  # The exception that a conftest.py raised.

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: Any) -> Generator[None, Any, None]:
        vars(config.option).update(_OPTION_OVERRIDES, maxfail=0)
        for name in BENCHMARK_NAMES:
            config.addinivalue_line("markers", f"{name}: a test to time")
        yield

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: Any) -> None:
        self._restore_streams()  # pytest's reporter keeps writing to the redirected stream.
        if cache := getattr(session.config, "cache", None):
            cache.set = lambda key, value: None  # Timing must not change the --last-failed state.

    def pytest_collectreport(self, report: Any) -> None:
        """Record a collection error, unless the file cannot contain benchmarks.

        A file is ignored if it is not the target itself and does not contain the text "benchmark".
        An error in a directory is always recorded.
        """
        file = self._root_directory / report.fspath if report.failed else None
        if file and (file.is_dir() or file == self._target or b"benchmark" in file.read_bytes()):
            write_stderr(redact_message(report.longreprtext) + "\n")
            last_line = report.longreprtext.strip().rpartition("\n")[2].removeprefix("E").strip()
            self.error = self.error or ReportedError(f"{last_line} (in {report.fspath})")

    def pytest_configure(self, config: Any) -> None:
        self._root_directory: Path = config.rootpath

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool:
        session.testsfailed = 0
        try:
            if not self.error:
                self._register_tests(
                    [item for item in session.items if _uses_fixture(item) or _has_mark(item)]
                )
                self.has_loaded = True
                self._on_loaded()
        # pytest would report `error` as an internal error, so `run_suite` raises it instead.
        except BaseException as error:
            self.error = error
        return True

    def _register_tests(self, items: list[Any]) -> None:
        if not items:
            target = self._target
            hint = (
                f"; to run bench files, pass their paths, as in {target / '*.py'}"
                if target.is_dir()
                else ""
            )
            raise UsageError(f"no test in {target} uses the benchmark fixture or mark{hint}")
        items.sort(key=_get_definition_order)  # Another plugin may have shuffled `items`.
        callspecs = [getattr(item, "callspec", None) for item in items]
        tests = [
            PytestItem(
                item.nodeid, callspec.params if callspec else {}, callspec.id if callspec else ""
            )
            for item, callspec in zip(items, callspecs, strict=True)
        ]
        for item, case_name in zip(items, build_case_names(tests), strict=True):
            FAMILIES.append(
                PytestCase(case_name.family, partial(self._time_test, item), case_name=case_name)
            )

    def _time_test(self, item: Any, state: Any) -> None:
        """Run the test `item` repeatedly until the loop of `state` has finished.

        Raise the failure of the test, or `Skip` if the test makes no call that can be timed. If a
        failed run made more calls than the test requested, first retry with exact call counts.
        """
        from jaxbench.worker.pytests.fixture import IterationDispatcher

        self._dispatcher = dispatcher = IterationDispatcher(state)
        while True:
            previous_run_count = dispatcher.run_count
            if failure := self._run_test(item):
                if not dispatcher.prepare_retry():
                    raise failure
            elif dispatcher.run_count == previous_run_count:
                raise Skip("the test does not call the benchmark fixture")
            elif dispatcher.is_inside_fixture:
                if not dispatcher.prepare_retry():
                    raise Skip(
                        "the benchmarked function raises, and the test expects that exception"
                    )
            elif dispatcher.is_finished:
                return

    def _run_test(self, item: Any) -> BaseException | None:
        """Run the test `item` once, and return its first failure, or None if it passes.

        Class and module fixtures are not torn down, because the next test is likely to need them.
        """
        self._failures = []
        with suppress(Exception):  # An earlier test's teardown error must not fail `item`.
            item.session._setupstate.teardown_exact(item)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=item.parent)
        return next(iter(self._failures), None)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, None]:
        report = (yield).get_result()
        error = call.excinfo and call.excinfo.value
        if report.skipped:
            xfail_reason = getattr(report, "wasxfail", None)
            reason = str(error) if xfail_reason is None else f"expected to fail: {xfail_reason}"
            self._failures.append(Skip(reason.rstrip(": ")))
        elif isinstance(error, pytest.FixtureLookupError):
            self._failures.append(
                Misdeclared(
                    f"there is no fixture {error.argname}; define it, or install its plugin"
                )
            )
        elif report.failed:
            is_exception = isinstance(error, Exception)
            self._failures.append(
                error if is_exception else ReportedError(error or report.longrepr)
            )

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: Any) -> Generator[None, Any, None]:
        """Time the whole function of a test that has only a mark, as pytest-codspeed does."""
        if _uses_fixture(item):
            yield
            return
        test_function, benchmark = item.obj, self._make_fixture(item)
        benchmark.times_whole_test = True
        item.obj = partial(benchmark, test_function)
        yield
        item.obj = test_function

    @pytest.fixture
    def benchmark(self, request: Any) -> Any:
        return self._make_fixture(request.node)

    @pytest.fixture
    def codspeed_benchmark(self, request: Any) -> Any:
        return self._make_fixture(request.node)

    @pytest.fixture
    def benchmark_weave(self, benchmark: Any) -> Any:
        return benchmark.weave

    def _make_fixture(self, item: Any) -> Any:
        from jaxbench.worker.pytests.fixture import Benchmark

        return Benchmark(self._dispatcher, item)


def _uses_fixture(item: Any) -> bool:
    return any(name in getattr(item, "fixturenames", ()) for name in BENCHMARK_NAMES)


def _has_mark(item: Any) -> bool:
    return isinstance(item, pytest.Function) and any(map(item.get_closest_marker, BENCHMARK_NAMES))


def _get_definition_order(item: Any) -> tuple[Any, ...]:
    """Return a sort key for `item`: its file, its line number and its parameter indices."""
    indices = getattr(getattr(item, "callspec", None), "indices", {})
    return item.nodeid.partition("::")[0], item.location[1] or 0, [*indices.values()]
