"""Between episodes, the policy writes itself a note."""

from mage_pipeline.config import TrialConfig
from mage_pipeline.prompts import Situation
from mage_pipeline.rollout.players import Player, Speaker
from mage_pipeline.rollout.trial import Trial, Trials
from mage_pipeline.seeds import derive
from mage_pipeline.tables import Step

ANCHOR = "<reflect>"


def looking_back(trial: Trial, settings: TrialConfig) -> Situation:
    """What the writer of a note sees: its memory of the earlier episodes, and the recap of the newest."""
    last = trial.episodes[-1]
    return Situation(episode=last.episode + 1, memory=trial.memory(settings, before=last.episode), recap=last.recap)


def reflect(settings: TrialConfig, agent: Player, trials: Trials) -> list[Step]:
    """A reflection for each trial that goes on. It carries the number of the episode that it precedes."""
    ongoing = [trial for trial in trials.ongoing(settings) if trial.lent is None]
    if not (ongoing and isinstance(agent, Speaker)):
        return []
    replies = agent.reflect(
        [looking_back(trial, settings) for trial in ongoing],
        [derive(trial.matchup.policy_seed, len(trial.episodes), "reflect") for trial in ongoing],
    )
    return [
        Step(
            **vars(reply),
            **trial.matchup.place,
            episode=len(trial.episodes),
            turn=0,
            phase="reflect",
            anchor=ANCHOR,
            reward=0.0,
        )
        for trial, reply in zip(ongoing, replies, strict=True)
    ]
