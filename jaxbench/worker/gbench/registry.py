"""Records the registrations of a plain google_benchmark file, so that a subset can be replayed."""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxbench.define.grid import FAMILIES
from jaxbench.errors import UsageError
from jaxbench.output import write_stderr

OptionCall = tuple[str, tuple[Any, ...], dict[str, Any]]  # The option's name, args and kwargs.
# Maps each family to the name and the arguments of each of its instances.
InstancesByFamily = dict["PlainFamily", list[tuple[str, list[int]]]]

_ARGUMENT_OPTIONS = {
    *("arg", "args", "args_product", "dense_range"),
    *("range", "range_multiplier", "range_pair", "ranges"),
}
_REPETITION_OPTIONS = {"repetitions", "report_aggregates_only", "display_aggregates_only"}

# google_benchmark's original functions by name, saved before `intercept_library` replaces them.
original_api: dict[str, Any] = {}


@dataclass(eq=False)
class PlainFamily:
    """A google_benchmark function, and the option calls that its registration made."""

    name: str
    fn: Callable[[Any], Any]
    option_calls: list[OptionCall] = field(default_factory=list)

    def get_option(self, name: str, default: Any = None) -> Any:
        """Return the first argument of the last call of option `name`.

        Return True if that call had no arguments, and `default` if the option was never called.
        """
        for option_name, args, kwargs in reversed(self.option_calls):
            if option_name == name:
                return next(iter((*args, *kwargs.values())), True)
        return default

    @property
    def axes(self) -> list[str]:
        return list(self.get_option("arg_names") or [self.get_option("arg_name", "")])

    @property
    def timing_option_calls(self) -> list[OptionCall]:
        """The option calls, excluding the arguments and repetitions, which the parent controls."""
        return [
            option_call
            for option_call in self.option_calls
            if option_call[0] not in _ARGUMENT_OPTIONS | _REPETITION_OPTIONS
        ]


class _OptionRecorder:
    """A replacement for google_benchmark's `Benchmark` that records calls in a `PlainFamily`."""

    def __init__(self, name: str, fn: Callable[[Any], Any]) -> None:
        self._family = PlainFamily(name, fn)
        FAMILIES.append(self._family)

    def __getattr__(self, option: str) -> Callable[..., "_OptionRecorder"]:
        getattr(original_api["Benchmark"], option)  # Raise AttributeError for an unknown option.

        def record_call(*args: Any, **kwargs: Any) -> "_OptionRecorder":
            self._family.option_calls.append((option, args, kwargs))
            return self

        return record_call


def intercept_library(on_loaded: Callable[[], None]) -> None:
    """Patch google_benchmark to record registrations and to call `on_loaded` instead of running."""
    try:
        import google_benchmark
    except ImportError:  # An interpreter without the library can still compare jaxbench files.
        return
    extension_module: Any = google_benchmark._benchmark
    original_api.update(original_api or vars(extension_module))
    extension_module.RegisterBenchmark = _OptionRecorder
    extension_module.Initialize = google_benchmark.initialize = _drop_benchmark_flags
    extension_module.RunSpecifiedBenchmarks = google_benchmark.run_benchmarks = on_loaded


def _drop_benchmark_flags(argv: Sequence[str]) -> list[str]:
    """Return `argv` without its `--benchmark_*` flags, and print a note if it had any."""
    if flags := [arg for arg in argv if arg.startswith("--benchmark_")]:
        write_stderr(
            f"note: give {' '.join(flags)} to jaxbench; the file's own flags are ignored\n"
        )
    return [arg for arg in argv if arg not in flags]


def list_instances(axis_overrides: Mapping[str, Sequence[str]]) -> InstancesByFamily:
    """Return the name and arguments of each plain family's instances.

    `axis_overrides` maps an axis to the values from `--axis`, which replace the registered values.
    """
    instances = _query_instances(
        {family: family.option_calls for family in FAMILIES if isinstance(family, PlainFamily)}
    )
    overridden_calls = {}
    for family in [family for family in instances if axis_overrides.keys() & family.axes]:
        argument_rows = [args for _, args in instances[family]]
        for position, axis in enumerate(family.axes):
            if axis in axis_overrides:
                values = [_parse_integer(axis, text) for text in axis_overrides[axis]]
                argument_rows = [
                    [*row[:position], value, *row[position + 1 :]]
                    for row in argument_rows
                    for value in values
                ]
        retained_calls = [call for call in family.option_calls if call[0] not in _ARGUMENT_OPTIONS]
        overridden_calls[family] = retained_calls + [
            ("args", (row,), {}) for row in dict.fromkeys(map(tuple, argument_rows))
        ]
    return instances | _query_instances(overridden_calls)


def _parse_integer(axis: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise UsageError(f"the axis {axis} takes integers, not {text!r}") from None


def _query_instances(calls_by_family: Mapping[PlainFamily, list[OptionCall]]) -> InstancesByFamily:
    """Return the instances that google_benchmark generates from `calls_by_family`."""
    if not calls_by_family:
        return {}
    families, excluded_options = list(calls_by_family), ("unit", "complexity")
    registrations = [
        (family.name, [call for call in calls_by_family[family] if call[0] not in excluded_options])
        for family in families
    ]
    # google_benchmark can run only once per process, so the query needs a subprocess.
    process = subprocess.run(
        [sys.executable, "-c", Path(__file__).with_name("lister.py").read_text()],
        input=pickle.dumps(registrations),
        stdout=subprocess.PIPE,
        env={
            name: value for name, value in os.environ.items() if not name.startswith("BENCHMARK_")
        },
    )
    if process.returncode:
        raise UsageError(
            "google_benchmark rejects an option of a benchmark "
            f"(exit status {process.returncode}); see its message above"
        )
    instances: InstancesByFamily = {family: [] for family in families}
    for row in json.loads(process.stdout or "{}", strict=False).get("benchmarks", []):
        if row["repetition_index"] == 0:
            family_index, args = json.loads(row["error_message"])
            instances[families[family_index]].append((row["name"], args))
    return instances
