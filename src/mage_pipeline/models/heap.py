"""How glibc treats the memory that activations leave behind."""

import ctypes
import platform

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Otherwise each pack's activations go back to the system, and the next pack faults every page in again."""
    trim_threshold, mmap_threshold, arenas = -1, -3, -8
    for option, value in ((trim_threshold, (1 << 31) - 1), (mmap_threshold, 32 << 20), (arenas, 1)):
        if _LIBC:
            _LIBC.mallopt(option, value)


def release_freed_memory() -> None:
    """Threads that allocate side by side leave holes, which add up to gigabytes over a run."""
    if _LIBC:
        _LIBC.malloc_trim(0)
