"""The inner loop of MAGE, for training and evaluation alike."""

from mage_pipeline.tasks.caching import Ref, Run
from mage_pipeline.tasks.playing import play_episode, synthesize_reflections


def play_trials(run: Run, checkpoint: Ref | None, matchups: Ref) -> list[Ref]:
    played = [matchups]
    for episode in range(run.episodes):
        if episode > 0 and run.experiment.settings.trial.reflects:
            played.append(synthesize_reflections(run, checkpoint, played))
        played.append(play_episode(run, checkpoint, played))
    return played
