"""Whole trials in one call, for use without an orchestrator."""

from mage_pipeline.experiment import Experiment
from mage_pipeline.rollout.episode import play_episode
from mage_pipeline.rollout.faults import review_failures
from mage_pipeline.rollout.players import Player
from mage_pipeline.rollout.reflection import reflect
from mage_pipeline.rollout.trial import Trials
from mage_pipeline.tables import Episode, Step


def play_trials(
    experiment: Experiment, agent: Player, trials: Trials, length: int, evaluating: bool = False
) -> tuple[list[Episode], list[Step]]:
    settings = experiment.settings.trial
    all_episodes: list[Episode] = []
    all_steps: list[Step] = []
    for number in range(length):
        notes = reflect(settings, agent, trials) if number and settings.reflects else []
        trials.record(steps=notes)
        episodes, steps = play_episode(experiment, agent, trials)
        trials.record(episodes)
        all_episodes += episodes
        all_steps += notes + steps
    review_failures(trials.failures, [trial.matchup for trial in trials], experiment.settings.env, evaluating)
    lost = {failure.trial for failure in trials.failures}
    return [each for each in all_episodes if each.trial not in lost], [
        each for each in all_steps if each.trial not in lost
    ]
