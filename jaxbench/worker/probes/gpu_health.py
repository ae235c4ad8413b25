"""Reads the clocks, throttling and process counts of NVIDIA GPUs through read-only NVML queries."""

import ctypes
import sys
import time
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import jax

from jaxbench.output import write_stderr

# Maps NVML's reason bits for lowered clocks to their names in notes. The bits for an idle GPU and
# for clocks that the user has fixed are omitted.
_THROTTLE_REASONS = {0x4: "power", 0x8: "hardware", 0x20: "heat", 0x40: "heat", 0x80: "power"}
# Maps the ID of each NVML field that accumulates throttled nanoseconds to its reason bit.
_REASON_BIT_BY_FIELD = {74: 0x4, 75: 0x20, 269: 0x20}
# Throttling is reported if it lasts for more than this fraction of the timed loop. A busy GPU often
# reaches its power limit briefly, at a negligible cost.
MIN_THROTTLED_FRACTION = 0.05

Readings = tuple[dict[str, float], list[str]]  # counters and notes


class GpuHealthMonitor:
    """Monitors GPUs from construction until `finish`.

    `worker_count` is the number of jaxbench processes on each GPU.
    """

    def __init__(self, nvml: Any, handles: Sequence[Any], worker_count: int) -> None:
        self._nvml, self._worker_count = nvml, worker_count
        self._initial_totals = [(handle, self._read_throttle_totals(handle)) for handle in handles]
        self._start_ns = time.monotonic_ns()

    def finish(self, idle_process_count: int = 0) -> Readings:
        """Return the counters and notes. Each counter has its worst value among the GPUs.

        Call this while the GPUs are still busy, because an idle GPU lowers its clocks.
        `idle_process_count` is the number of jaxbench processes in addition to `worker_count`.
        """
        nvml = self._nvml
        min_throttled_ns = MIN_THROTTLED_FRACTION * (time.monotonic_ns() - self._start_ns)
        handles = [handle for handle, _ in self._initial_totals]
        clocks = {"gpu_sm_mhz": nvml.NVML_CLOCK_SM, "gpu_memory_mhz": nvml.NVML_CLOCK_MEM}
        counters: dict[str, float] = {}
        for name, clock in clocks.items():
            readings = (
                self._query_nvml("nvmlDeviceGetClockInfo", handle, clock) for handle in handles
            )
            if frequencies := list(filter(None, readings)):
                counters[name] = float(min(frequencies))
        causes = {
            cause
            for handle, initial_totals in self._initial_totals
            for cause in self._find_throttle_causes(handle, initial_totals, min_throttled_ns)
        }
        notes = [f"throttled: the GPU lowered its clocks ({cause})" for cause in sorted(causes)]
        counters["gpu_other_users"] = max(
            0, max(map(self._count_processes, handles)) - self._worker_count - idle_process_count
        )
        if counters["gpu_other_users"]:
            notes.append("shared: other processes were using the GPU")
        return counters, notes

    def _find_throttle_causes(
        self, handle: Any, initial_totals: dict[int, int], min_throttled_ns: float
    ) -> Iterable[str]:
        """Return the names of the reasons for which the GPU was throttled.

        A reason that has a cumulative counter applies if the counter exceeds its value in
        `initial_totals` by more than `min_throttled_ns`. Any other reason applies if it is active
        now.
        """
        reason_mask = self._query_nvml("nvmlDeviceGetCurrentClocksEventReasons", handle)
        if reason_mask is None:  # Older drivers and bindings have only the deprecated name.
            reason_mask = self._query_nvml("nvmlDeviceGetCurrentClocksThrottleReasons", handle) or 0
        current_totals = self._read_throttle_totals(handle)
        common_fields = initial_totals.keys() & current_totals.keys()
        reason_bits = {bit for bit in _THROTTLE_REASONS if reason_mask & bit} - {
            _REASON_BIT_BY_FIELD[field] for field in common_fields
        }
        reason_bits |= {
            _REASON_BIT_BY_FIELD[field]
            for field in common_fields
            if current_totals[field] - initial_totals[field] > min_throttled_ns
        }
        return map(_THROTTLE_REASONS.__getitem__, reason_bits)

    def _read_throttle_totals(self, handle: Any) -> dict[int, int]:
        """Return the cumulative throttled nanoseconds by field ID, for the supported fields."""
        fields = (
            self._query_nvml("nvmlDeviceGetFieldValues", handle, list(_REASON_BIT_BY_FIELD)) or ()
        )
        return {field.fieldId: field.value.ullVal for field in fields if not field.nvmlReturn}

    def _count_processes(self, handle: Any) -> int:
        """Return the number of processes that use the GPU.

        The processes are only counted, because inside a container NVML reports the host's process
        IDs, which do not identify jaxbench's workers.
        """
        queries = (f"nvmlDeviceGet{kind}RunningProcesses" for kind in ("Compute", "Graphics"))
        return len(
            {process.pid for query in queries for process in self._query_nvml(query, handle) or ()}
        )

    def _query_nvml(self, function_name: str, *args: Any) -> Any:
        """Return the result of the NVML function `function_name`, or None if it fails."""
        try:
            return getattr(self._nvml, function_name)(*args)
        # GPUs and drivers differ in the queries that they support. So do the bindings: the packages
        # pynvml and nvidia-ml-py3 replace nvidia-ml-py's module with an older one.
        except (self._nvml.NVMLError, AttributeError):
            return None


def start_gpu_monitor(arguments: Any, worker_count: int) -> GpuHealthMonitor | None:
    """Return a monitor of the GPUs that hold `arguments`, or of the first GPU if none does.

    Return None without a CUDA backend or NVML.
    """
    if not (handles := _get_nvml_handles()):
        return None
    devices = list_used_devices(arguments) or [jax.local_devices()[0]]
    return GpuHealthMonitor(
        sys.modules["pynvml"], [handles[device] for device in devices], worker_count
    )


def list_used_devices(tree: Any) -> list[Any]:
    """Return the local devices that hold an array of `tree`."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    used_devices = {device for array in arrays for device in array.sharding.device_set}
    return [device for device in jax.local_devices() if device in used_devices]


@cache
def _get_nvml_handles() -> dict[Any, Any]:
    """Return the NVML handle of each local device, or {} without a CUDA backend or NVML."""
    if jax.default_backend() != "gpu" or "cuda" not in jax.devices()[0].client.platform_version:
        return {}
    import pynvml as nvml

    def get_handle(device: Any) -> Any:
        # NVML and CUDA number the GPUs differently, so match them by PCI bus ID.
        address, ordinal = ctypes.create_string_buffer(32), device.local_hardware_id
        ctypes.CDLL("libcuda.so.1").cuDeviceGetPCIBusId(address, len(address), ordinal)
        return nvml.nvmlDeviceGetHandleByPciBusId(address.value)

    try:
        nvml.nvmlInit()
        return {device: get_handle(device) for device in jax.local_devices()}
    except (nvml.NVMLError, OSError) as error:
        write_stderr(f"note: the GPU's clocks are not monitored: {error}\n")
        return {}
