"""Tests of GPU device time, health readings and the roofline. The tests need no GPU.

The profiles are synthetic, modelled on profiles recorded on NVIDIA and AMD GPUs and on a TPU.
"""

import sys
import time
from types import SimpleNamespace
from unittest import mock

import jax
import pynvml
import pytest

from jaxbench.stats.roofline import Ceilings, compute_roofline
from jaxbench.worker.failure import Misdeclared
from jaxbench.worker.guards import programs
from jaxbench.worker.probes import gpu_health, passes, trace_reader, tracing
from jaxbench.worker.probes.gpu_health import GpuHealthMonitor
from jaxbench.worker.probes.trace_reader import EventsDropped, read_trace

CALL_EVENT, PAUSE_EVENT = "jaxbench: call", "jaxbench: paused"
STAT_NAMES = ("correlation_id", "hlo_op", "hlo_module")


def format_plane(name, lines):
    """Return a profiler plane as a text proto.

    `lines` maps a line name to its events. An event is (name, start, end, *values of STAT_NAMES),
    with times in microseconds.
    """

    def format_metadata(kind, names):
        numbered_names = enumerate(names, 1)
        return "".join(
            f'{kind} {{ key: {metadata_id} value {{ id: {metadata_id} name: "{entry_name}" }} }}'
            for metadata_id, entry_name in numbered_names
        )

    def format_event(event_name, start, end, *stats):
        values = (
            f"int64_value: {stat}" if type(stat) is int else f'str_value: "{stat}"'
            for stat in stats
        )
        stats_text = "".join(
            f"stats {{ metadata_id: {metadata_id} {value} }}"
            for metadata_id, value in enumerate(values, 1)
        )
        times_text = f"offset_ps: {start}000000 duration_ps: {end - start}000000"
        return f"events {{ metadata_id: {names.index(event_name) + 1} {times_text} {stats_text} }}"

    names = list(dict.fromkeys(entry[0] for line in lines.values() for entry in line))
    text = format_metadata("event_metadata", names) + format_metadata("stat_metadata", STAT_NAMES)
    for line_name, events in lines.items():
        text += (
            f'lines {{ name: "{line_name}" {"".join(format_event(*entry) for entry in events)} }}'
        )
    return f'planes {{ name: "{name}" {text} }}'


def make_trace(host_events, device_lines, device_name="/device:GPU:0", is_cpu=False):
    """Return the parsed trace of a synthetic profile with one active and one idle device."""
    text = (
        format_plane("/host:CPU", {"python3": host_events})
        + format_plane(device_name, device_lines)
        + format_plane("/device:GPU:1", {})
    )
    return read_trace(jax.profiler.ProfileData.from_text_proto(text), is_cpu)


def test_gpu_trace_counts_overlapping_streams_once_and_excludes_pauses():
    host_events = [(CALL_EVENT, 1, 200), (PAUSE_EVENT, 2, 50), ("PjitFunction(f)", 51, 70)]
    device_lines = {
        "Stream #1(Compute)": [("flush", 10, 52), ("gesvdj", 80, 100), ("Memset", 120, 125)],
        "Stream #2(MemcpyH2D)": [("MemcpyH2D", 70, 90)],
        "XLA Ops": [("custom-call", 70, 125)],
    }
    trace = make_trace(host_events, device_lines)
    assert trace.device_ns == 35_000
    assert trace.split_wall_time(151_000) == pytest.approx(
        {"compute": 25_000, "transfer": 10_000, "dispatch": 19_000, "host": 97_000}
    )
    assert {name for name, _, _ in trace.rank_operations()} == {"gesvdj", "MemcpyH2D", "Memset"}


@pytest.mark.parametrize("skew_us", [-9, 0, 9])
def test_kernel_is_attributed_by_launch_despite_clock_skew(skew_us):
    host_events = [
        (CALL_EVENT, 10, 70),
        (PAUSE_EVENT, 11, 50),
        ("copy", 44, 45, 1),
        ("sine", 52, 53, 2),
    ]
    kernels = [("copy", 46 + skew_us, 49 + skew_us, 1), ("sine", 54 + skew_us, 56 + skew_us, 2)]
    assert make_trace(host_events, {"Stream #7": kernels}).device_ns == 2000


def test_operations_use_hlo_names():
    kernels = [
        ("Im3d2Col.kd", 10, 20, 1, "cudnn-conv.1", "jit_f"),
        ("Cijk_Ailk_Bljk_BBS.kd", 20, 50, 2, "cudnn-conv.1", "jit_f"),
        ("loop_add_fusion_2", 50, 55, 3, "command_buffer", "jit_f"),
    ]
    trace = make_trace([(CALL_EVENT, 1, 99)], {"Stream #16(Kernel)": kernels})
    assert trace.rank_operations() == [("cudnn-conv.1", 40_000, 2), ("loop_add_fusion_2", 5000, 1)]
    assert list(trace.sum_time_by_origin()) == [("jit_f", "cudnn-conv.1"), ("jit_f", "")]


def test_tpu_operations_are_parsed():
    device_lines = {
        "XLA Modules": [("jit_f(12190760917235803885)", 5, 60)],
        "XLA Ops": [
            ("%while.1 = f32[8] while(%x)", 10, 50),
            ("%fusion.2 = f32[8] fusion()", 10, 40),
        ],
        "Async XLA Ops": [("%copy-start.1 = f32[8] copy-start(%x)", 5, 60)],
    }
    trace = make_trace([(CALL_EVENT, 1, 99)], device_lines, "/device:TPU:0")
    assert trace.sum_time_by_origin() == {
        ("jit_f", "while.1"): 10_000,
        ("jit_f", "fusion.2"): 30_000,
    }


def test_cpu_events_are_counted_when_gpu_is_idle():
    assert (
        make_trace([(CALL_EVENT, 1, 99), ("dot", 10, 40, 0, "dot.1")], {}, is_cpu=True).device_ns
        == 30e3
    )


def test_dropped_events_are_detected(monkeypatch):
    host_events = [
        (CALL_EVENT, 1, 90),
        ("k", 5, 6, 1),
        ("k", 55, 56, 2),
        ("cuMemAlloc_v2", 80, 81, 3),
    ]
    kernels = [("k", 10, 20, 1), ("k", 60, 70, 2)]
    assert make_trace(host_events, {"Stream #1": kernels}).device_ns == 20_000
    with pytest.raises(EventsDropped):
        make_trace(host_events, {"Stream #1": kernels[:1]})
    monkeypatch.setattr(trace_reader, "MAX_GPU_EVENTS", 2)
    with pytest.raises(EventsDropped):
        make_trace(host_events, {"Stream #1": kernels})


def test_dropped_events_retry_with_one_call_then_raise(monkeypatch):
    session = mock.Mock(side_effect=[EventsDropped, "complete trace", EventsDropped, EventsDropped])
    monkeypatch.setattr(tracing, "_run_profiler_session", session)
    assert tracing.trace_calls(None, 3) == "complete trace" and session.call_args.args[1] == 1
    with pytest.raises(Misdeclared, match="more kernels than the profiler keeps"):
        tracing.trace_calls(None, 3)


@pytest.mark.parametrize(("capability", "expected_platform"), [("7.5", "cpu"), ("9.0", "gpu")])
def test_tf32_requires_compute_capability_8(monkeypatch, capability, expected_platform):
    gpu = SimpleNamespace(platform="gpu", compute_capability=capability)
    monkeypatch.setattr(jax, "devices", lambda: [gpu])
    assert programs.get_matmul_platform() == expected_platform


def make_fake_nvml(throttle_reasons, field_increments, pids):
    """Return a mock NVML with two GPUs, of which only the second reports activity.

    `throttle_reasons` is the bit mask of clock event reasons, and `pids` are the processes on that
    GPU. `field_increments` maps each supported field ID to its increase between two reads.
    """
    nvml, calls = mock.create_autospec(pynvml), []

    def get_field_values(gpu, field_ids):
        calls.append(gpu)
        field_values = (pynvml.c_nvmlFieldValue_t * len(field_ids))()
        for field_value, field_id in zip(field_values, field_ids, strict=True):
            field_value.fieldId = field_id
            field_value.nvmlReturn = 0 if field_id in field_increments else 3
            field_value.value.ullVal = 7 + gpu * (calls.count(gpu) - 1) * field_increments.get(
                field_id, 0
            )
        return field_values

    nvml.NVMLError = pynvml.NVMLError
    nvml.nvmlDeviceGetClockInfo.side_effect = lambda gpu, clock: (1980, 1410)[gpu]
    nvml.nvmlDeviceGetCurrentClocksEventReasons.side_effect = lambda gpu: gpu * throttle_reasons
    nvml.nvmlDeviceGetFieldValues.side_effect = get_field_values
    processes = [SimpleNamespace(pid=pid) for pid in pids]
    nvml.nvmlDeviceGetComputeRunningProcesses.side_effect = lambda gpu: gpu * processes
    unsupported_error = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    nvml.nvmlDeviceGetGraphicsRunningProcesses.side_effect = unsupported_error
    return nvml


POWER_FIELD = pynvml.NVML_FI_DEV_PERF_POLICY_POWER
THERMAL_FIELD = pynvml.NVML_FI_DEV_PERF_POLICY_THERMAL


@pytest.mark.parametrize(
    ("throttle_reasons", "field_increments", "pids", "expected_suffixes"),
    [
        (pynvml.nvmlClocksEventReasonGpuIdle, {POWER_FIELD: 0}, [1], []),
        (pynvml.nvmlClocksEventReasonSwPowerCap, {POWER_FIELD: 1}, [1], []),
        (pynvml.nvmlClocksEventReasonSwPowerCap, {}, [1], ["(power)"]),
        (pynvml.nvmlClocksEventReasonHwThermalSlowdown, {POWER_FIELD: 0}, [1], ["(heat)"]),
        (0, {POWER_FIELD: 0, THERMAL_FIELD: 10**9}, [1, 2], ["(heat)", "GPU"]),
    ],
)
def test_throttling_and_other_processes_on_any_gpu_are_reported(
    throttle_reasons, field_increments, pids, expected_suffixes
):
    nvml = make_fake_nvml(throttle_reasons, field_increments, pids)
    health = GpuHealthMonitor(nvml, [0, 1], worker_count=1)
    time.sleep(0.001)
    counters, notes = health.finish()
    assert [note.split()[-1] for note in notes] == expected_suffixes
    assert (counters["gpu_sm_mhz"], counters["gpu_other_users"]) == (1410, len(pids) - 1)
    called_names = {call[0] for call in nvml.method_calls}
    assert all(name.startswith("nvmlDeviceGet") for name in called_names)
    # The Throttle and Violation functions of NVML are deprecated.
    assert not [name for name in called_names if "Throttle" in name or "Violation" in name]


def test_old_pynvml_package_gives_readings():
    nvml = make_fake_nvml(0, {}, [1])
    del nvml.nvmlDeviceGetCurrentClocksEventReasons, nvml.nvmlDeviceGetFieldValues
    nvml.nvmlDeviceGetCurrentClocksThrottleReasons.return_value = 0x4
    counters, notes = GpuHealthMonitor(nvml, [1], worker_count=1).finish()
    assert (counters["gpu_sm_mhz"], [note.split()[-1] for note in notes]) == (1410, ["(power)"])


def test_monitor_reads_gpu_that_stores_the_arguments(monkeypatch):
    gpus = [mock.Mock(local_hardware_id=index) for index in range(2)]
    gpus[0].client.platform_version = "PJRT C API cuda 13000"
    nvml, cuda = make_fake_nvml(0, {}, [1]), mock.Mock()
    cuda.cuDeviceGetPCIBusId = lambda buffer, size, gpu: setattr(buffer, "value", b"%d" % gpu)
    nvml.nvmlDeviceGetHandleByPciBusId.side_effect = int
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(gpu_health.ctypes, "CDLL", lambda name: cuda)
    monkeypatch.setattr(gpu_health, "_get_nvml_handles", gpu_health._get_nvml_handles.__wrapped__)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for name in ("devices", "local_devices"):
        monkeypatch.setattr(jax, name, lambda: gpus)
    array = mock.Mock(spec=jax.Array, sharding=SimpleNamespace(device_set={gpus[1]}))
    clock_rates_mhz = [
        gpu_health.start_gpu_monitor(args, 1).finish()[0]["gpu_sm_mhz"]
        for args in ([7], [7, array])
    ]
    assert clock_rates_mhz == [1980, 1410] and not passes.is_tracing_cheap()


CEILINGS = Ceilings(5000, [[1e6, 4e12], [1e8, 1e12]], 1e13)


@pytest.mark.parametrize(
    ("args", "expected_fractions", "expected_bound"),
    [
        ((1e9, 1e9, 2e6), [0.5, 0.05], "memory"),
        ((1e9, 1e11, 2e7), [0.05, 0.5], "compute"),
        ((1e7, None, 1e5, 5e4), [0.1], "memory"),  # Fits in cache, so the ceiling is 2e12 B/s.
        (
            (1e7, None, 1e5, 5e4, True),
            [0.2],
            "memory",
        ),  # `is_cold` selects the main-memory ceiling.
        ((1e7, None, 1e5, 1e4), [0.5], "dispatch"),
        ((4e3, None, 1e4), [1e-4], "dispatch"),
        ((1e9, None, 1e9), [1e-3], None),
    ],
)
def test_roofline_computes_ceiling_fractions_and_bound(args, expected_fractions, expected_bound):
    counters, bound = compute_roofline(CEILINGS, *args)
    assert (list(counters.values()), bound) == (pytest.approx(expected_fractions), expected_bound)
