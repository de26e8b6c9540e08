"""Progress and warnings. They go to the terminal, and to a logger that flows pass on to Prefect's UI."""

import logging
import sys

logger = logging.getLogger("mage_pipeline")
logger.setLevel(logging.INFO)
logger.addHandler(logging.NullHandler())
logger.propagate = False  # Each line is printed already.


def say(line: str, level: int = logging.INFO) -> None:
    shown = printable(line)
    print(shown, file=sys.stderr, flush=True)
    logger.log(level, shown)


def warn(line: str) -> None:
    say(f"Warning: {line}", logging.WARNING)


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that what a model wrote cannot steer the terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in text)
