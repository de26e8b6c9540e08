"""The inner loop of MAGE, for training and evaluation alike."""

from mage_pipeline.tasks.playing import play_episode, review_trials, synthesize_reflections
from mage_pipeline.tasks.run import Agent, Ref, Run


def play_trials(run: Run, agent: Agent, matchups: Ref) -> list[Ref]:
    played = [matchups]
    for episode in range(run.episodes):
        if episode > 0 and run.experiment.settings.trial.reflects:
            played += synthesize_reflections(run, agent, played)
        played += play_episode(run, agent, played)
    review_trials(run, played)
    return played
