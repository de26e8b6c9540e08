"""Trials as Parquet tables. A row's annotations are its schema."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from mage_pipeline.core.types import Episode, Matchup, Status, Step, Trial, episodes_of, steps_of
from mage_pipeline.prompts import Phase
from mage_pipeline.storage.parquet import Count, Table


class Exchange(TypedDict):
    """A prompt and its reply in a trial that failed."""

    episode: int
    turn: int
    phase: Phase
    prompt: str
    reply: str
    status: Status
    answer: str | None


@dataclass(frozen=True)
class DroppedTrial:
    trial: Count
    opponent: str
    episode: Count
    culprit: Count | None
    """The seat of the player that failed, or None if the game did."""
    traceback: str
    seat: Count | None = None
    """The agent's seat."""
    transcript: Sequence[Exchange] | None = None
    """The agent's prompts and replies, from the start of the trial to the failure."""


_STEP_KEY = ["trial", "episode", "phase", "turn"]
_STEP_CHECKS = {
    "one logprob per reply token": lambda steps: steps.reply_ids.list.len().equals(steps.logprobs.list.len())
}

MATCHUPS = Table("matchups", Matchup, ["trial"])
EPISODES = Table("episodes", Episode, ["trial", "episode"])
STEPS = Table("steps", Step, _STEP_KEY, _STEP_CHECKS, without=("step_return", "advantage"))
ADVANTAGES = Table("advantages", Step, _STEP_KEY, _STEP_CHECKS)
FAILURES = Table("failures", DroppedTrial, ["trial"])


def save_trials(folder: Path, trials: Sequence[Trial], steps: Table[Step]) -> None:
    """Write the agent's side of the trials. The steps of one that failed go into its transcript."""
    EPISODES.save(folder, episodes_of(trials))
    steps.save(folder, steps_of(trials))
    FAILURES.save(folder, dropped(trials))


def dropped(trials: Sequence[Trial]) -> list[DroppedTrial]:
    def transcript(trial: Trial) -> list[Any]:
        return [{name: getattr(step, name) for name in Exchange.__annotations__} for step in trial.agent.steps]

    return [
        DroppedTrial(trial.matchup.trial, trial.matchup.opponent, *trial.failure, trial.agent.number, transcript(trial))
        for trial in trials
        if trial.failure
    ]
