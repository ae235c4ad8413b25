"""Define the measurement commands' options and result. Options match the flags in docs/run.md."""

import math
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from jaxbench.engine.runner import Runner
from jaxbench.errors import UsageError
from jaxbench.protocol import ProbeConfig
from jaxbench.redaction import redact_arguments
from jaxbench.results.record import Record
from jaxbench.sides.launch import LaunchConfig
from jaxbench.stats.verdicts import DEFAULT_TOLERANCE
from jaxbench.system.directories import get_cache_directory

T = TypeVar("T")

_POSITIVE_OPTION_TYPES = {
    "cores": Integral,
    "repetitions": Integral,
    "timeout": Real,
    "budget": Real,
}
_ROOFLINE_METRICS = ("memory_share", "compute_share")


@dataclass(frozen=True)
class CommandResult(Generic[T]):
    """A command's result, which is partial if `stop_error` interrupted the command.

    The caller reports `value` first, and then raises `stop_error`.
    """

    value: T
    stop_error: BaseException | None = None

    def get_or_raise(self) -> T:
        """Return `value`, or raise `stop_error` if the command was interrupted."""
        if self.stop_error:
            raise self.stop_error
        return self.value


def finalize_result(
    runner: Runner, stop_error: BaseException | None, budget: float | None, load_description: str
) -> CommandResult[Record]:
    """Set `is_finished` in the origin of `runner.record`, and return the record with `stop_error`.

    Raise `stop_error` if it occurred before a back end started, because there is nothing to report.
    Raise UsageError if the time budget expired before loading finished. Its message includes
    `budget` and `load_description`, such as "the bench file".
    """
    record = runner.record
    if stop_error and not runner.backend:
        raise stop_error
    if not record.origin.total or (record.cases and not record.contexts[0]):
        raise UsageError(
            f"--budget {budget:g} expired before {load_description} had loaded; increase --budget"
        )
    record.origin.is_finished = not stop_error
    return CommandResult(record, stop_error)


@dataclass(frozen=True, kw_only=True)
class MeasurementOptions:
    """The options that are common to all commands that measure."""

    benchmark_filter: str = ""
    axis: Sequence[tuple[str, list[str]]] = ()
    device: str | None = None
    cores: int | None = None
    timeout: float | None = None
    check: bool = True
    allocator: str | None = None
    device_time: bool = False
    memory: bool = False
    roofline: bool = False
    remeasure_ceilings: bool = False
    cold: bool = False
    metric: str = "real_time"
    file_argv: Sequence[str] = ()  # the arguments after --, which are passed to the bench file
    # Files that the caller will write, and that the cases therefore must not read.
    outputs: Sequence[str] = ()
    # The Python API sets the next two fields. `env` holds additional environment variables for the
    # workers, and `log` is the file descriptor that receives the workers' output.
    env: dict[str, str] = field(default_factory=dict)
    log: int = 2

    def __post_init__(self) -> None:
        if self.device not in (None, "cpu", "gpu"):
            raise UsageError(f"--device must be cpu or gpu, not {self.device!r}")
        for name, number_type in _POSITIVE_OPTION_TYPES.items():
            value: Any = getattr(self, name, None)
            if value is not None and not (
                issubclass(type(value), number_type) and 0 < value < math.inf
            ):
                type_name = "an integer" if number_type is Integral else "a finite number"
                raise UsageError(f"{name} must be {type_name} above 0, not {value!r}")

    @property
    def flags(self) -> list[str]:
        """The flags that select the cases and their conditions, for use in a suggested command."""
        selection_values = {"benchmark_filter": self.benchmark_filter, "device": self.device}
        flag_values = selection_values | {"cores": self.cores, "allocator": self.allocator}
        arguments = [f"--{name}={value}" for name, value in flag_values.items() if value]
        arguments += [f"--axis={name}={','.join(labels)}" for name, labels in self.axis]
        boolean_flags = {"--cold": self.cold, "--no-check": not self.check}
        arguments += [flag for flag, is_enabled in boolean_flags.items() if is_enabled]
        return redact_arguments(
            [*arguments, "--", *self.file_argv] if self.file_argv else arguments
        )

    def inherit_allocator(self, resumed_record: Record | None) -> Self:
        """Return the options with the allocator of `resumed_record`, unless they name one.

        Version 0.4 had another default, and its runs must resume with the same command.
        """
        is_steady = (
            resumed_record and resumed_record.origin.conditions.get("--allocator") == "steady"
        )
        return replace(self, allocator=self.allocator or "steady") if is_steady else self

    def build_launch_config(self, file: Path, targets: Sequence[str], root: Path) -> LaunchConfig:
        """Return the configuration that starts a worker for the bench file `file`.

        `targets` are the command's TARGET arguments. Source paths are recorded relative to `root`.
        """
        axes: dict[str, list[str]] = {}
        for name, values in self.axis:
            axes.setdefault(name, []).extend(values)
        cores = _choose_cores(self.cores) if self.cores else []
        # Selecting a counter as the metric enables the probe that measures it.
        probe_config = ProbeConfig(
            self.metric,
            self.device_time or self.metric == "device_ns",
            self.memory or self.metric == "peak_bytes",
            self.roofline or self.remeasure_ceilings or self.metric in _ROOFLINE_METRICS,
            self.cold,
            time.time() if self.remeasure_ceilings else 0,
            str(get_cache_directory() / "ceilings"),
        )
        runtime_settings = (
            self.device,
            cores,
            self.allocator == "steady",
            probe_config,
            self.env,
            self.log,
        )
        return LaunchConfig(file, targets, root, self.file_argv, axes, *runtime_settings)


@dataclass(frozen=True, kw_only=True)
class ComparisonOptions(MeasurementOptions):
    """The options that are common to the commands that compare two versions of the code."""

    target: str
    same_bench: bool = False  # whether git revisions run the working tree's bench file
    build: str | None = None  # a shell command to run once in each checkout
    better: str | None = None  # the direction in which `metric` improves: "higher" or "lower"
    tolerance: float = DEFAULT_TOLERANCE
    # The command line, from which reports derive suggested commands.
    command: Sequence[str] = ()

    def build_base_config(self) -> LaunchConfig:
        """Return the launch configuration that both sides share.

        Preallocation is disabled so that two workers fit on one GPU, and no bytecode is written.
        """
        launch_config = self.build_launch_config(Path(), [self.target], Path.cwd())
        env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONDONTWRITEBYTECODE": "1"}
        return replace(launch_config, env=env)


def _choose_cores(core_count: int) -> list[int]:
    """Return the ids of the `core_count` CPUs to which the workers are pinned."""
    if sys.platform != "linux":
        raise UsageError(f"--cores needs Linux, but the platform is {sys.platform}; omit --cores")
    allowed_cores = sorted(os.sched_getaffinity(0))
    if core_count > len(allowed_cores):
        raise UsageError(
            f"--cores {core_count}, but this process may use only {len(allowed_cores)}; "
            "reduce --cores"
        )

    def is_secondary_smt_thread(cpu: int) -> bool:
        siblings_path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        sibling_ids = (
            siblings_path.read_text().replace("-", ",").split(",")
            if siblings_path.exists()
            else [cpu]
        )
        return int(sibling_ids[0]) != cpu

    # Prefer the first hardware thread of each physical core to its SMT siblings. Among those,
    # prefer high CPU ids, because CPU 0 handles most interrupts.
    return sorted(
        sorted(allowed_cores, key=lambda cpu: (is_secondary_smt_thread(cpu), -cpu))[:core_count]
    )
