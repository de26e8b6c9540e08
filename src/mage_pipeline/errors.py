"""Failures that a user can act on. Commands show them as one message, without a traceback."""

import re
import resource
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

from mage_pipeline.log import printable


class MageError(Exception):
    """A run cannot go on."""

    exit_status = 1


class InputError(MageError, ValueError):
    """A setting, file or argument is wrong."""

    exit_status = 2


@contextmanager
def advising_on_memory(work: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error)):
            raise MageError(f"{work} ran out of memory. {advice} Finished work is kept.") from None
        raise


def suggest(name: object, valid: Iterable[str], otherwise: str = "") -> str:
    """A hint for a misspelt name: the nearest valid one, or else `otherwise`, or else the list of valid names."""
    typed, names = str(name).lower(), list(valid)
    swapped = [other for other in names if sorted(other) == sorted(typed)]
    begun = [other for other in names if typed and other.startswith(typed)]
    if nearest := swapped or get_close_matches(typed, names, n=1) or begun:
        return f"Did you mean '{nearest[0]}'?"
    return otherwise or (f"Choose from: {', '.join(names)}." if names else "None is accepted here.")


def listing(names: Sequence[str], most: int) -> str:
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Put the params key at fault before the message of any InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if shortage := _lack_of_room(error):
            print(f"Error: {shortage} and run again; finished work is kept.", file=sys.stderr)
            sys.exit(MageError.exit_status)
        if not isinstance(error, MageError):
            raise
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(error.exit_status)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that it was raised while handling."""
    while error:
        yield error
        error = error.__context__


def _lack_of_room(error: Exception) -> str | None:
    """Recognises a full disk by its message, since Python, Arrow, safetensors and SQLite raise different types."""
    said, limit = " ".join(map(str, causes(error))), resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if re.search("No space left on device|Disk quota exceeded|disk is full", said):
        return "the disk is full. Free some space"
    if limit != resource.RLIM_INFINITY and re.search("File too large|disk I/O error", said):
        return f"a file has reached this process's file-size limit of {limit >> 10:,} KiB. Raise `ulimit -f`"
    return None
