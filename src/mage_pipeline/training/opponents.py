"""The pool as it changes: snapshots join and retire, and hard opponents gain weight. The checkpoint holds all of it."""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from mage_pipeline.config.games import label_of, prefix
from mage_pipeline.envs.pools import SNAPSHOT
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.rollout.matchups import fixed_weights, sample_matchups
from mage_pipeline.storage.checkpoint import Checkpoint, CheckpointState
from mage_pipeline.storage.files import copy_folder
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.training.metrics import in_common_units


def sample_population(experiment: Experiment, checkpoint: Checkpoint, iteration: int | None = None) -> Rollouts:
    """The matchups that the checkpoint plays in an iteration: by default, the one after its own."""
    settings, state, weights = experiment.settings, checkpoint.read_state(), fixed_weights(experiment)
    for label in experiment.trained_parts:
        if snapshots := _snapshot_names(checkpoint, label):
            fixed = sum(weight for name, weight in weights.items() if label_of(settings, name) == label)
            together = fixed * settings.snapshots.share / (1 - settings.snapshots.share)
            weights |= dict.fromkeys(snapshots, together / len(snapshots))
    best, worst = max(state.standing.values(), default=0), min(state.standing.values(), default=0)
    for name in weights if best > worst else ():
        # An opponent that has not been met counts as the hardest, so that it soon is.
        weights[name] *= 1 + settings.sampling.focus * ((best - state.standing.get(name, worst)) / (best - worst))
    return Rollouts(sample_matchups(experiment, iteration or state.iteration + 1, weights))


def advance_pool(
    experiment: Experiment, before: Checkpoint, after: Checkpoint, rollouts: Rollouts, state: CheckpointState
) -> CheckpointState:
    """Give the checkpoint `after` its snapshots, and return its `state` with the results of the rollouts."""
    settings = experiment.settings
    joins = settings.snapshots.is_due(state.iteration)
    older = [*before.snapshots().items()]
    for iteration, snapshot in older[max(0, len(older) + joins - settings.snapshots.keep) :]:
        copy_folder(snapshot.folder, after.snapshot(iteration).folder)
    if joins:
        after.copy_agent(after.snapshot(state.iteration), state)

    rewards: dict[str, list[float]] = defaultdict(list)
    episodes = in_common_units(settings, rollouts.without_failed().episodes)
    for last in {episode.trial: episode for episode in episodes}.values():
        rewards[last.opponent].append(last.reward)
    standing, decay = dict(state.standing), settings.sampling.decay
    for name, reward in zip(rewards, map(fmean, rewards.values()), strict=True):
        standing[name] = decay * standing.get(name, reward) + (1 - decay) * reward
    present = {
        *fixed_weights(experiment),
        *(name for label in experiment.parts for name in _snapshot_names(after, label)),
    }
    return replace(
        state,
        standing={name: value for name, value in standing.items() if name in present},
        running={
            signal: {name: stats for name, stats in by_name.items() if name in present}
            for signal, by_name in state.running.items()
        },
    )


def _snapshot_names(checkpoint: Checkpoint, game: str) -> list[str]:
    return [f"{prefix(game)}{SNAPSHOT}{iteration}" for iteration in checkpoint.snapshots()]
