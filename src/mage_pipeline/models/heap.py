"""How glibc treats the memory that activations leave behind."""

import ctypes
import platform

import psutil

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_SLACK = 1.1
_needed: int | None = None
"""The resident size after the first update since the last release, before holes could add to it."""


def keep_freed_memory() -> None:
    """Otherwise each pack's activations go back to the system, and the next pack faults every page in again."""
    trim_threshold, top_pad, mmap_threshold, arenas = -1, -2, -3, -8
    # Threads still take the arenas that exist already. Those unmap each emptied heap, unless the pad is as large.
    options = {trim_threshold: (1 << 31) - 1, top_pad: 64 << 20, mmap_threshold: 32 << 20, arenas: 1}
    for option, value in options.items():
        if _LIBC:
            _LIBC.mallopt(option, value)


def release_excess_memory() -> None:
    """Threads that allocate side by side leave holes, which add up to gigabytes over a run.

    A release also gives up what the next update needs, which slows it. So it waits until the process has grown.
    """
    global _needed
    resident = psutil.Process().memory_info().rss
    if _needed is None:
        _needed = resident
    elif _LIBC and resident > _SLACK * _needed:
        _LIBC.malloc_trim(0)
        _needed = None
