"""Sharing the cores with other programs.

Between two operations, torch's threads spin for milliseconds. That is the quickest way to wait on a quiet machine, but
on a crowded one they spin away their turns, waiting for a thread that is not running. GNU OpenMP fixes the spin when
it loads, except that it hardly spins while it has more threads than cores. So a few idle threads serve as a switch.
The work is divided as before, and every result stays the same.
"""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from threading import Thread
from time import perf_counter, process_time

import psutil
import torch

_LOOK_SECONDS = 0.25
_TOLERATED_CORES = 0.3
"""What other programs may take of the cores that torch wants. Prefect's server takes a little."""


@cache
def spin_only_when_alone() -> None:
    """Watch the machine from now on, unless the user has chosen how threads wait."""
    threads = torch.get_num_threads()
    if sys.platform == "linux" and threads > 1 and not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & {*os.environ}:
        with suppress(OSError):  # This torch has another OpenMP.
            openmp = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
            if (spare := len(os.sched_getaffinity(0)) - threads) >= 0:
                Thread(target=_watch, args=(openmp, spare), daemon=True).start()


def _watch(openmp: ctypes.CDLL, spare: int) -> None:
    def is_crowded() -> bool:
        return _cores_taken_by_others() > spare + _TOLERATED_CORES

    def hold_idle_threads() -> None:
        """OpenMP keeps a team's threads until the one that began it ends."""
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, spare + 2, 0)
        while is_crowded():
            pass

    while True:
        if is_crowded():
            (holder := Thread(target=hold_idle_threads, daemon=True)).start()
            holder.join()


def _cores_taken_by_others() -> float:
    """Of the cores that this process may use, over the next moment."""
    started, used, allowed = perf_counter(), process_time(), os.sched_getaffinity(0)
    percents = psutil.cpu_percent(_LOOK_SECONDS, percpu=True)
    busy = sum(percent for core, percent in enumerate(percents) if core in allowed) / 100
    return busy - (process_time() - used) / (perf_counter() - started)
