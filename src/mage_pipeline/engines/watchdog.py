"""Watches vLLM's engine process: keeps its last words, and ends it when its owner is killed.

It does not notice that itself, and would keep the GPU.
The watchdog runs this file as a script, which imports nothing of the package and so starts at once.
"""

import os
import select
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from threading import Thread

import psutil

_POLL_SECONDS, _GRACE_SECONDS = 0.1, 5
_LAST_LINES = 12


@contextmanager
def overhearing() -> Iterator[Callable[[], str]]:
    """Gives a function for the last lines that the block's new processes print on stderr, where they still go too."""
    (reading, writing), stderr, lines = os.pipe(), os.dup(2), deque[bytes](maxlen=_LAST_LINES)

    def relay(copy: int) -> None:
        with os.fdopen(reading, "rb") as pipe, os.fdopen(copy, "wb", buffering=0) as terminal:
            for line in pipe:
                lines.append(line)
                terminal.write(line)

    def last_words() -> str:
        thread.join(1)  # It ends with the last process that holds the pipe.
        return b"".join([*lines]).decode(errors="replace").strip()

    (thread := Thread(target=relay, args=[os.dup(2)], daemon=True)).start()
    os.dup2(writing, 2)
    try:
        yield last_words
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(writing)


@contextmanager
def no_orphans() -> Iterator[None]:
    """The processes that the block starts end when this one does, even if it is killed within the block."""
    older = [str(child.pid) for child in psutil.Process().children()]
    watchdog = subprocess.Popen(
        [sys.executable, "-P", __file__, str(os.getpid()), *older],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C must not end it first.
    )
    assert watchdog.stdin
    try:
        yield
    finally:
        # Closing alone would tell it nothing, since a forked engine holds the pipe too.
        with suppress(BrokenPipeError), watchdog.stdin as pipe:
            pipe.write(b"started")


def _watch(owner: int, older: Collection[int]) -> None:
    started: set[psutil.Process] = set()
    starting = True
    while os.getppid() == owner and (starting or any(process.is_running() for process in started)):
        if starting:
            starting = not select.select([sys.stdin], [], [], 0)[0]
            with suppress(psutil.NoSuchProcess):
                started |= {child for child in psutil.Process(owner).children() if child.pid not in older}
        time.sleep(_POLL_SECONDS)
    _end(started)


def _end(processes: Collection[psutil.Process]) -> None:
    """Ask the processes and their workers to stop, and kill those that do not."""
    family = {*processes}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            family.update(process.children(recursive=True))
            process.terminate()
    for process in psutil.wait_procs(family, _GRACE_SECONDS)[1]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    _watch(int(sys.argv[1]), {os.getpid(), *map(int, sys.argv[2:])})
