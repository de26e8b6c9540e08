"""A game or script that raises or hangs costs only its own trial."""

import signal
import threading
import traceback
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from mage_pipeline.errors import MageError
from mage_pipeline.log import printable, warn

T = TypeVar("T")
HUNG = "no answer within env.timeout"
"""The last words of the traceback of a move that timed out."""


class Hang(BaseException):
    """A move has timed out. This is not an Exception, so that the code that hangs does not catch it."""


class Guard:
    """Runs the code of one game under a time limit. After a failure it runs no more of it."""

    def __init__(self, seconds: float = 0) -> None:
        can_interrupt = threading.current_thread() is threading.main_thread()
        self._seconds = seconds if seconds and can_interrupt and _listen_for_alarms() else 0
        self.traceback = ""
        self.by_player = False
        """Whether the script in the seat to move failed, and not the game."""

    def call(self, work: Callable[..., T], *arguments: Any, by_player: bool = False) -> T | None:
        if self.traceback:
            return None
        try:
            self._set_alarm(self._seconds)
            try:
                return work(*arguments)
            finally:
                self._set_alarm(0)
        except MageError:  # Our own errors, such as missing data, are no matter of chance.
            raise
        except (Exception, SystemExit, Hang) as error:
            # It may quote what a model wrote, and will be printed and logged.
            self.traceback = printable("".join(traceback.format_exception(error)).strip())
            self.by_player = by_player
            if isinstance(error, Hang):
                warn(f"a game hung for {self._seconds:g} seconds, and its trial is dropped.")
            return None

    def renew(self) -> None:
        """Start the time limit again, within a call that makes several moves."""
        self._set_alarm(self._seconds)

    def _set_alarm(self, seconds: float) -> None:
        if self._seconds:
            signal.setitimer(signal.ITIMER_REAL, seconds, seconds)


@cache
def _listen_for_alarms() -> bool:
    def interrupt(*_: object) -> None:
        raise Hang(HUNG)

    signal.signal(signal.SIGALRM, interrupt)
    return True
