"""Failures that a user can act on. Commands show them as one message, without a traceback."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec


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
    """The nearest valid name, or when none is near, `otherwise` or all of them."""
    typed, names = str(name).lower(), list(valid)
    swapped = [other for other in names if sorted(other) == sorted(typed)]
    begun = [other for other in names if typed and other.startswith(typed)]
    if nearest := swapped or get_close_matches(typed, names, n=1) or begun:
        return f"Did you mean '{nearest[0]}'?"
    return otherwise or (f"Choose from: {', '.join(names)}." if names else "None is accepted here.")


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _is_disk_full(error):
            print("Error: the disk is full. Free some space and run again; finished work is kept.", file=sys.stderr)
            sys.exit(MageError.exit_status)
        if not isinstance(error, MageError):
            raise
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that it was raised while handling."""
    while error:
        yield error
        error = error.__context__


def _is_disk_full(error: Exception) -> bool:
    """Python, Arrow, safetensors and SQLite each have their own exception for it."""
    return any(
        re.search("No space left on device|Disk quota exceeded|disk is full", str(each)) for each in causes(error)
    )


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if not find_spec(module):
            raise InputError(
                f"this game needs the package {module}. Run `make install-games`, or install mage-pipeline[{extra}]."
            )
