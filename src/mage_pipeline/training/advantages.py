"""From a batch's steps to the frame that `credit` works on, and back."""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial
from typing import Any

import pandas as pd

from mage_pipeline.config.games import label_of
from mage_pipeline.credit import RunningStats, assign_credit
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import CreditedStep, Reply, Step

_NO_MOVE = "<no move>"
_SILENCE = Reply("", (), 0, (), 1.0, "", (), (), "stop", "ok", "")


def add_advantages(experiment: Experiment, rollouts: Rollouts, running: RunningStats) -> Rollouts:
    """The rollouts with `advantages` for the trials that did not fail. `running` is updated in place."""
    kept = rollouts.without_failed()
    steps = [*kept.steps, *_unplayed(experiment, kept)]
    steps.sort(key=lambda step: (step.trial, step.episode, step.phase == "play", step.turn))
    frame = pd.DataFrame([vars(step) for step in steps], columns=[column.name for column in fields(Step)]).assign(
        valid=[step.valid for step in steps], reply_tokens=[len(step.reply_ids) for step in steps]
    )
    settings = experiment.settings  # No baseline, and no rule of the user's, sees the steps of two games together.
    games = [own for _, own in frame.groupby(frame["opponent"].map(partial(label_of, settings)))] or [frame]
    credited = pd.concat(
        assign_credit(own, settings.credit, running, function=experiment.credit_function) for own in games
    ).sort_index()
    advantages = [
        CreditedStep(**vars(step), step_return=step_return, advantage=advantage)
        for step, step_return, advantage in zip(steps, credited["step_return"], credited["advantage"], strict=True)
        if step.anchor != _NO_MOVE
    ]
    return replace(rollouts, advantages=advantages)


def _unplayed(experiment: Experiment, rollouts: Rollouts) -> Iterator[Step]:
    """An empty step for each episode that ended before the agent moved, so that its reward reaches the earlier ones."""
    played = {(step.trial, step.episode) for step in rollouts.steps if step.phase == "play"}
    matchups = {matchup.trial: matchup for matchup in rollouts.matchups}
    for row in rollouts.episodes:
        if (row.trial, row.episode) not in played:
            scale = experiment.parts[label_of(experiment.settings, row.opponent)].settings.env.reward_scale or 1
            place: dict[str, Any] = matchups[row.trial].place | {"episode": row.episode, "turn": 0, "phase": "play"}
            yield Step(**vars(_SILENCE), **place, anchor=_NO_MOVE, reward=scale * row.reward)
