"""One iteration of MAGE. The Prefect flow calls this very function, and has it run each step as a cached task."""

from collections.abc import Callable, Sequence
from operator import call
from typing import TypeVar

from mage_pipeline.core.credit import Credit
from mage_pipeline.core.rollout import Runner, play_trials, report_failures
from mage_pipeline.core.types import Step, Trial, steps_of

T = TypeVar("T")


def train_iteration(
    trials: Sequence[Trial], episodes: int, credit: Credit, update: Callable[[list[Step]], T], run: Runner = call
) -> T:
    """Play a batch of trials, judge each step against its peers, and `update` the weights."""
    play_trials(trials, episodes, run)
    report_failures(trials)
    run(assign_credit, trials, credit)
    return update(steps_of(trials))


def assign_credit(trials: Sequence[Trial], credit: Credit) -> None:
    credit.assign(trials)
