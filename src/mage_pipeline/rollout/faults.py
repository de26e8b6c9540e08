"""A game or script that raises or hangs costs its trial, and the run only when that happens too often."""

import signal
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

from mage_pipeline.config import EnvConfig
from mage_pipeline.errors import MageError, printable
from mage_pipeline.tables import Failure, Matchup

T = TypeVar("T")
_SHOWN = 3
_HUNG = "no answer within env.timeout"


class Hang(BaseException):
    """Not an Exception, so that the code that hangs does not catch it."""


class TooManyFailures(MageError):
    pass


class Guard:
    """Runs the code of one game. After a failure it runs no more of it."""

    def __init__(self, seconds: float = 0) -> None:
        can_interrupt = threading.current_thread() is threading.main_thread()
        self._seconds = seconds if seconds and can_interrupt and _listen_for_alarms() else 0
        self.traceback = ""
        self.by_player = False
        """Whether the script in the seat to move failed, and not the game."""

    def call(self, work: Callable[[], T], by_player: bool = False) -> T | None:
        if self.traceback:
            return None
        try:
            self._set_alarm(self._seconds)
            try:
                return work()
            finally:
                self._set_alarm(0)
        except MageError:  # Ours, such as missing data, are no matter of chance.
            raise
        except (Exception, SystemExit, Hang) as error:
            # It may quote what a model wrote, and will be printed and logged.
            self.traceback = printable("".join(traceback.format_exception(error)).strip())
            self.by_player = by_player
            if isinstance(error, Hang):
                print(f"Warning: a game hung for {self._seconds:g} seconds, and its trial is dropped.", file=sys.stderr)
            return None

    def renew(self) -> None:
        """Within a call that makes several moves: start the time limit again."""
        self._set_alarm(self._seconds)

    def _set_alarm(self, seconds: float) -> None:
        if self._seconds:
            signal.setitimer(signal.ITIMER_REAL, seconds, seconds)


@cache
def _listen_for_alarms() -> bool:
    def interrupt(*_: object) -> None:
        raise Hang(_HUNG)

    signal.signal(signal.SIGALRM, interrupt)
    return True


def timed_out(failure: Failure) -> bool:
    return failure.traceback.endswith(_HUNG)


def check_failures(failures: Sequence[Failure], trials: int, settings: EnvConfig, least_left: int = 0) -> None:
    if len(failures) > min(settings.max_failure_rate * trials, trials - least_left):
        names = ", ".join(dict.fromkeys(each.opponent for each in failures))
        raise TooManyFailures(
            f"{len(failures)} of {trials} trials failed, against {names}, and env.max_failure_rate is "
            f"{settings.max_failure_rate:g}. Finished work is kept.\n{_describe(failures)}"
        )


def review_failures(
    failures: Sequence[Failure], matchups: Sequence[Matchup], settings: EnvConfig, by_opponent: bool
) -> None:
    """Report them, or stop. `by_opponent`: each must keep enough trials for a result of its own."""
    check_failures(failures, len(matchups), settings)
    for name, count in Counter(each.opponent for each in matchups).items() if by_opponent and failures else ():
        check_failures([each for each in failures if each.opponent == name], count, settings, least_left=2)
    if failures:
        print(
            f"Warning: {len(failures)} of {len(matchups)} trials failed, and are left out.\n{_describe(failures)}",
            file=sys.stderr,
        )


def _describe(failures: Sequence[Failure]) -> str:
    return "\n".join(text for text, _ in Counter(each.traceback for each in failures).most_common(_SHOWN))
