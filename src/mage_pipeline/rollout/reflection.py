"""Between episodes, the policy writes itself a note."""

from collections.abc import Mapping, Sequence

from mage_pipeline.config import TrialConfig
from mage_pipeline.prompts import Situation
from mage_pipeline.rollout.form import FORM, fill_forms
from mage_pipeline.rollout.players import ModelPlayer, Player, Speaker
from mage_pipeline.rollout.trial import Trial, Trials
from mage_pipeline.seeds import derive
from mage_pipeline.tables import Reply, Step

ANCHOR = "<reflect>"


def looking_back(trial: Trial, settings: TrialConfig) -> Situation:
    """What the writer of a note sees: its memory of the earlier episodes, and the recap of the newest."""
    last = trial.episodes[-1]
    return Situation(episode=last.episode + 1, memory=trial.memory(settings, before=last.episode), recap=last.recap)


def write_notes(writer: Speaker, situations: Sequence[Situation], seeds: Sequence[int]) -> list[list[Reply]]:
    """The replies that make each note. Of a chat model, the form can only be asked."""
    if writer.settings.note_form:
        situations = [situation._replace(form=FORM) for situation in situations]
        if isinstance(writer, ModelPlayer):
            return fill_forms(writer, situations, seeds)
    return [[reply] for reply in writer.reflect(situations, seeds)]


def reflect(settings: TrialConfig, agent: Player, trials: Trials) -> list[Step]:
    """A reflection for each trial that goes on. It carries the number of the episode that it precedes."""
    return _reflect_on(settings, agent, [trial for trial in trials.ongoing(settings) if trial.lent is None])


def reflect_as_rivals(settings: TrialConfig, snapshots: Mapping[str, Player], trials: Trials) -> list[Step]:
    rivals = [trial.rival for trial in trials.ongoing(settings) if trial.rival]
    return [
        step
        for name, snapshot in snapshots.items()
        for step in _reflect_on(settings, snapshot, [each for each in rivals if each.matchup.opponent == name])
    ]


def _reflect_on(settings: TrialConfig, agent: Player, trials: Sequence[Trial]) -> list[Step]:
    if not (trials and isinstance(agent, Speaker)):
        return []
    notes = write_notes(
        agent,
        [looking_back(trial, settings) for trial in trials],
        [derive(trial.matchup.policy_seed, len(trial.episodes), "reflect") for trial in trials],
    )
    return [
        Step(
            **vars(reply),
            **trial.matchup.place,
            episode=len(trial.episodes),
            turn=turn,
            phase="reflect",
            anchor=f"{ANCHOR}{turn or ''}",
            reward=0.0,
        )
        for trial, replies in zip(trials, notes, strict=True)
        for turn, reply in enumerate(replies)
    ]
