"""Defines the configuration with which a variant's worker is started."""

import os
import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxbench.protocol import ProbeConfig, Revision, Script
from jaxbench.redaction import redact_arguments
from jaxbench.sides.overlay import WorktreeOverlay
from jaxbench.sides.side import Side

# google_benchmark's flags, without their `--benchmark_` prefix.
LIBRARY_FLAGS = (
    *("filter", "min_time", "min_warmup_time", "repetitions", "format", "out", "out_format"),
    *("color", "context", "time_unit", "list_tests", "dry_run", "enable_random_interleaving"),
    *("report_aggregates_only", "display_aggregates_only", "counters_tabular"),
)
# JAX fails if a platform in JAX_PLATFORMS is absent, so the value for "gpu" is empty, which lets
# JAX choose.
_JAX_PLATFORMS_BY_DEVICE = {"cpu": "cpu", "gpu": ""}
# The environment for `--allocator steady`. By default, glibc raises both thresholds as a program
# frees larger blocks, up to these values. Starting at the maximum avoids most page faults.
STEADY_ALLOCATOR_ENV = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


@dataclass(frozen=True)
class LaunchConfig:
    """The bench file, interpreter, environment and options of one variant's worker."""

    file: Path
    targets: Sequence[str]  # as given on the command line
    root: Path  # source paths are recorded relative to this directory
    argv: Sequence[str] = ()  # the bench file's own arguments
    axes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    device: str | None = None
    cores: Sequence[int] = ()  # the CPU affinity; empty means unrestricted
    steady_allocator: bool = False
    probe_config: ProbeConfig = field(default_factory=ProbeConfig)
    env: Mapping[str, str] = field(default_factory=dict)
    log_descriptor: int = 2  # the file descriptor that receives the worker's output
    variant_index: int = 0
    side: Side = field(default_factory=Side)
    python: str = sys.executable
    cwd: Path | None = None
    revision: Revision | None = None
    overlay: WorktreeOverlay | None = None  # set if the side runs in a checkout
    checkout_omissions: Sequence[str] = ()  # messages about files that the checkout lacks

    @property
    def script(self) -> Script:
        """The bench file, arguments and axis values that the worker must load."""
        axes = {axis: list(values) for axis, values in self.axes.items()}
        axes |= {axis: [value] for axis, value in self.side.axis.items()}
        cwd = str(self.cwd) if self.cwd else None
        return Script(str(self.file), [*self.argv], axes, [*self.side.axis], cwd, self.revision)

    @property
    def usable_cores(self) -> list[int]:
        """The cores that the worker may run on. Empty on platforms other than Linux."""
        return sorted(self.cores or os.sched_getaffinity(0)) if sys.platform == "linux" else []

    @property
    def noise_controls(self) -> dict[str, str]:
        """The noise-reduction settings of the worker, as recorded in the run's context."""
        is_steady = self.steady_allocator and platform.libc_ver()[0] == "glibc"
        return {
            "allocator": "steady" if is_steady else "system",
            "affinity": ",".join(map(str, self.cores)) or "none",
            **({"caches": "cold"} if self.probe_config.cold else {}),
        }

    @property
    def conditions(self) -> dict[str, Any]:
        """The values of the flags that all measuring commands have, keyed by their display names.

        They are saved in a run's `Origin`, which records how the run was started.
        """
        probe_names = ("cold", "device_time", "memory", "roofline")
        return {
            "the bench file's arguments": redact_arguments(self.argv),
            "--axis": {axis: list(values) for axis, values in sorted(self.axes.items())},
            "--device": self.device,
            "--cores": len(self.cores) or None,
            "--allocator": self.noise_controls["allocator"],
            **{
                f"--{name.replace('_', '-')}": getattr(self.probe_config, name)
                for name in probe_names
            },
        }

    @property
    def interpreter(self) -> tuple[str, dict[str, str]]:
        """The Python executable and its environment variables.

        Two variants can share a process only if they have the same executable and variables.
        """
        allocator_env = STEADY_ALLOCATOR_ENV if self.noise_controls["allocator"] == "steady" else {}
        platform_env = (
            {"JAX_PLATFORMS": _JAX_PLATFORMS_BY_DEVICE[self.device]} if self.device else {}
        )
        inherited_env = {
            name: value for name, value in os.environ.items() if name not in self.side.unset
        }
        environment = {
            **allocator_env,
            **inherited_env,
            **platform_env,
            **self.env,
            **self.side.env,
        }
        # google_benchmark also reads its flags from BENCHMARK_* variables. The parent has already
        # applied those flags, so remove the variables.
        for flag in LIBRARY_FLAGS:
            environment.pop(f"BENCHMARK_{flag.upper()}", None)
        return self.python, environment


# One configuration for each variant of a bench file. Each variant may have its own version of the
# file.
LaunchConfigs = Sequence[LaunchConfig]
