"""Detect the model name of JAX's default device, without starting a back end."""

import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

# Only the CUDA driver knows which GPU an index or an abbreviated UUID in CUDA_VISIBLE_DEVICES
# selects; NVML orders GPUs differently. It runs in a child process, because an initialized driver
# ignores later changes to that variable, and fails after a fork.
_PRINT_GPU_MODEL_SCRIPT = """
import ctypes, sys
cuda, device, name = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(256)
if not (cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), int(sys.argv[1]))):
    cuda.cuDeviceGetName(name, len(name), device)
print(name.value.decode())
"""


def get_cpu_model() -> str:
    with suppress(OSError):
        cpu_info = Path("/proc/cpuinfo").read_text()
        # Linux identifies an ARM core by two numbers. Its model name is generic or absent.
        if cores := re.findall(r"CPU implementer\s*: (\w+).*?CPU part\s*: (\w+)", cpu_info, re.S):
            return "ARM " + "+".join(sorted(set(map(":".join, cores))))
        if match := re.search(r"model name\s*: (.*)", cpu_info):
            return match[1]
    if sys.platform == "darwin":
        return _read_output("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string")
    return platform.processor() or platform.machine()


def is_backend_started() -> bool:
    return getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", bool)()


def get_default_device_kind() -> str:
    """Return the model name of JAX's default device, whether or not a back end has started."""
    if is_backend_started():
        device = sys.modules["jax"].devices()[0]
        return get_cpu_model() if device.platform == "cpu" else device.device_kind
    has_cuda = any("cuda" in name for name in list_jax_plugins())
    if not has_cuda or _read_jax_setting("jax_platforms").startswith("cpu"):
        return get_cpu_model()
    ordinals = re.findall(r"\d+", _read_jax_setting("jax_cuda_visible_devices"))
    gpu_model = _get_gpu_model(
        min(map(int, ordinals), default=0),
        *map(os.environ.get, ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")),
    )
    return gpu_model or get_cpu_model()


def list_jax_plugins() -> list[str]:
    return [entry_point.name for entry_point in metadata.entry_points(group="jax_plugins")]


def list_cuda_packages() -> dict[str, str]:
    """Return the version of each installed NVIDIA library wheel, such as cuDNN's, by name."""
    names = {(package.name or "").replace("_", "-") for package in metadata.distributions()}
    return {
        name: metadata.version(name)
        for name in sorted(names)
        if name.startswith("nvidia-") and not name.startswith("nvidia-ml-py")
    }


def _read_jax_setting(name: str) -> str:
    """Return JAX's setting `name`, or its environment variable if JAX is not imported."""
    jax = sys.modules.get("jax")
    return (jax.config.values.get(name) if jax else os.environ.get(name.upper())) or ""


@cache
def _get_gpu_model(ordinal: int, *cache_key: str | None) -> str:
    """Return the name of the CUDA device `ordinal`, or "" if there is none."""
    return _read_output(sys.executable, "-I", "-S", "-c", _PRINT_GPU_MODEL_SCRIPT, str(ordinal))


def _read_output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()
