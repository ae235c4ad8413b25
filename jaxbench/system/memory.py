"""Reads how much host memory this process and its children may use. Requires Linux."""

import re
from contextlib import suppress
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
# Maps the controller in /proc/self/cgroup to its limit file. cgroup v2 names no controller.
_LIMIT_FILE_NAMES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def read_available_bytes() -> int:
    """Return the system's available memory, or the lowest cgroup limit if that is smaller."""
    [available_kib] = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    limits_bytes = [1024 * int(available_kib)]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        group_path = Path(group.lstrip("/"))
        for path in (group_path, *group_path.parents):
            with suppress(KeyError, OSError, ValueError):  # "max" means that there is no limit
                limit_file = CGROUP_ROOT / controller / path / _LIMIT_FILE_NAMES[controller]
                limits_bytes.append(int(limit_file.read_text()))
    return min(limits_bytes)
