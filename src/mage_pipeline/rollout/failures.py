"""Failed trials are dropped and reported. Too many of them stop the run."""

from collections import Counter
from collections.abc import Sequence

from mage_pipeline.config.sections import EnvConfig
from mage_pipeline.errors import MageError
from mage_pipeline.log import warn
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import Failure

_SHOWN = 3


class TooManyFailures(MageError):
    last: Failure


def check_failures(failures: Sequence[Failure], trials: int, config: EnvConfig, least_left: int = 0) -> None:
    if len(failures) > min(config.max_failure_rate * trials, trials - least_left):
        names = ", ".join(dict.fromkeys(failure.opponent for failure in failures))
        error = TooManyFailures(
            f"{len(failures)} of {trials} trials failed, against {names:.200}, and env.max_failure_rate is "
            f"{config.max_failure_rate:g}. Finished work is kept.\n{_describe(failures)}"
        )
        error.last = failures[-1]
        raise error


def review_failures(rollouts: Rollouts, config: EnvConfig, by_opponent: bool = False) -> None:
    """Warn of failed trials, or stop. With `by_opponent`, each must keep enough trials for a result of its own."""
    if not (failures := rollouts.failures):
        return
    check_failures(failures, len(rollouts.matchups), config)
    for name, count in Counter(matchup.opponent for matchup in rollouts.matchups).items() if by_opponent else ():
        check_failures([failure for failure in failures if failure.opponent == name], count, config, least_left=2)
    warn(f"{len(failures)} of {len(rollouts.matchups)} trials failed, and are left out.\n{_describe(failures)}")


def _describe(failures: Sequence[Failure]) -> str:
    """The commonest tracebacks, each after a reply that came before it."""
    last = {failure.traceback: failure.transcript[-1]["reply"] for failure in failures if failure.transcript}
    return "\n".join(
        f"The agent's last reply was {last[text][-200:]!r}.\n{text}" if text in last else text
        for text, _ in Counter(failure.traceback for failure in failures).most_common(_SHOWN)
    )
