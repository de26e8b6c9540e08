"""Validation during training. It finds a run's best checkpoint, and ranks the learners of a population."""

from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

from mage_pipeline.engines import Engine
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.rollout.lineup import load_panel
from mage_pipeline.rollout.matchups import validation_matchups
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.training.metrics import BEST_ITERATION, BEST_REWARD, VALIDATION_REWARD, in_common_units


def validate(experiment: Experiment, engine: Engine, checkpoint: Checkpoint) -> Rollouts:
    """Play the validation trials, with the evaluation's sampling and number of episodes."""
    panel = load_panel(experiment, engine, Weights(checkpoint.read_state().model, checkpoint), evaluating=True)
    played = panel.play(Rollouts(validation_matchups(experiment)), experiment.settings.evaluation_episodes)
    return replace(played, episodes=in_common_units(experiment.settings, played.episodes))


def validation_score(rollouts: Rollouts) -> float:
    """The mean reward of each trial's last episode."""
    episodes = sorted(rollouts.without_failed().episodes, key=lambda row: row.episode)
    return fmean({row.trial: row.reward for row in episodes}.values())


def validation_metrics(iteration: int, rollouts: Rollouts | None, before: Mapping[str, float]) -> dict[str, float]:
    """The iteration's score if it has one, and the best so far, which it takes over from the metrics `before` it."""
    best = {name: before[name] for name in (BEST_REWARD, BEST_ITERATION) if name in before}
    if rollouts is None:
        return best
    score = validation_score(rollouts)
    if score >= best.get(BEST_REWARD, score):
        best = {BEST_REWARD: score, BEST_ITERATION: iteration}
    return {VALIDATION_REWARD: score} | best
