"""The inner loop of MAGE, for training and evaluation alike."""

from mage_pipeline.tasks.playing import play_episode, synthesize_reflections
from mage_pipeline.tasks.run import Ref, Run


def play_trials(run: Run, checkpoint: Ref | None, matchups: Ref) -> list[Ref]:
    played = [matchups]
    for episode in range(run.episodes):
        if episode > 0 and run.experiment.settings.trial.reflects:
            played += synthesize_reflections(run, checkpoint, played)
        played += play_episode(run, checkpoint, played)
    return played
