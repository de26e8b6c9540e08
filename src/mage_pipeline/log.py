"""Progress and warnings. They go to the terminal, and to a logger that flows pass on to Prefect's UI."""

import logging
import sys
from functools import cache
from time import monotonic

logger = logging.getLogger("mage_pipeline")
logger.setLevel(logging.INFO)
logger.addHandler(logging.NullHandler())
logger.propagate = False  # Each line is printed already.


_QUIET_SECONDS = 30
_last_said = monotonic()


def say(line: str, level: int = logging.INFO) -> None:
    global _last_said
    _last_said = monotonic()
    shown = printable(line)
    print(shown, file=sys.stderr, flush=True)
    logger.log(level, shown)


def show_progress(work: str, done: int, total: int) -> None:
    """Say how far work in several parts has come, if nothing has been said for a while."""
    if total > 1 and monotonic() - _last_said >= _QUIET_SECONDS:
        say(f"  {work}: {done:,} of {total:,}")


def warn(line: str) -> None:
    say(f"Warning: {line}", logging.WARNING)


warn_once = cache(warn)


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that what a model wrote cannot steer the terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in text)
