"""Undoes the effects of other work on glibc's malloc.

malloc raises two thresholds as a process frees large blocks, and reuses free blocks in its heap.
Both decide whether a call's temporaries cause page faults, which can change its time several times
over. After the harness's checks or an earlier case, the call would be faster than in the user's
program. `mallopt` cannot restore the thresholds, because it also stops their adjustment.
"""

import ctypes
import platform
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

_M_ARENA_TEST = -7  # a `mallopt` parameter that leaves the adjustment enabled
_M_PERTURB = -6
_MARKER = b"jxb\x7f"
_FILLER_BYTES = 128 << 10  # malloc's initial mmap threshold, below which it always reuses memory

HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_libc = ctypes.CDLL(None)
_fillers: list[ctypes.c_void_p] = []


class _HeapStatistics(ctypes.Structure):
    """glibc's `struct mallinfo`."""

    _fields_ = (
        ("unused", ctypes.c_int * 8),
        ("free_bytes", ctypes.c_uint),
        ("top_bytes", ctypes.c_uint),
    )


def fill_free_blocks() -> None:
    """Allocate the large free blocks inside the main heap, which a new process would not have."""
    if not HAS_GLIBC or threading.current_thread() is not threading.main_thread():
        return
    release_fillers()
    _libc.mallinfo.restype = _HeapStatistics
    _libc.malloc.restype = _libc.sbrk.restype = ctypes.c_void_p
    statistics = _libc.mallinfo()
    top_address = _libc.sbrk(ctypes.c_ssize_t(0)) - statistics.top_bytes
    for _ in range(statistics.free_bytes // _FILLER_BYTES):
        address = _libc.malloc(_FILLER_BYTES)
        if not address or address >= top_address:
            _libc.free(ctypes.c_void_p(address))
            return
        _fillers.append(ctypes.c_void_p(address))


@contextmanager
def fill_allocations() -> Iterator[None]:
    """Make glibc's malloc fill the blocks that it returns in this context with 0xFF bytes."""
    if not HAS_GLIBC:
        yield
        return
    _libc.mallopt(_M_PERTURB, 0x100)  # the fill is the complement of the value's low byte
    try:
        yield
    finally:
        _libc.mallopt(_M_PERTURB, 0)


def release_fillers() -> None:
    while _fillers:
        _libc.free(_fillers.pop())


def trim_heap() -> None:
    """Return malloc's free pages to the operating system. Requires glibc."""
    _libc.malloc_trim(0)


def read_thresholds() -> list[int]:
    """Return malloc's trim threshold, top padding and mmap threshold; zeros without glibc."""
    return list(_locate_thresholds())


def restore_thresholds(thresholds: list[int]) -> None:
    _locate_thresholds()[:] = thresholds


@cache
def _locate_thresholds() -> Any:
    """Return a writable view of the first three fields of glibc's `malloc_par`.

    The fourth field is `arena_test`, so the structure is found by setting that to a marker value.
    Return an array that affects nothing if the process does not use glibc's malloc.
    """
    fields_type = ctypes.c_size_t * 3
    if HAS_GLIBC:
        set_option, [marker] = _libc.mallopt, struct.unpack("i", _MARKER)
        set_option(_M_ARENA_TEST, marker)
        maps = Path("/proc/self/maps").read_text(errors="replace")
        addresses = [
            int(start, 16) + match.start() - ctypes.sizeof(fields_type)
            for start, end in re.findall(r"(\w+)-(\w+) rw-p .*/libc[.-]", maps)
            for match in re.finditer(
                re.escape(struct.pack("N", marker)),
                ctypes.string_at(int(start, 16), int(end, 16) - int(start, 16)),
            )
        ]
        set_option(_M_ARENA_TEST, 8)  # glibc's default
        if len(addresses) == 1:
            return fields_type.from_address(addresses[0])
    return fields_type()
