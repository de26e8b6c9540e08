"""The pool as it changes: snapshots join and retire, and hard opponents gain weight. The checkpoint holds all of it."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from mage_pipeline.experiment import Experiment
from mage_pipeline.files import copy_folder
from mage_pipeline.models.checkpoint import SNAPSHOTS, CheckpointState, copy_agent
from mage_pipeline.pools import SNAPSHOT
from mage_pipeline.population.sampling import fixed_weights
from mage_pipeline.rollout.trial import Trials


def snapshots_in(checkpoint: Path) -> dict[str, Path]:
    """By name, oldest first."""
    return {f"{SNAPSHOT}{int(folder.name)}": folder for folder in sorted((checkpoint / SNAPSHOTS).glob("[0-9]*"))}


def current_weights(experiment: Experiment, checkpoint: Path) -> dict[str, float]:
    settings, weights = experiment.settings, fixed_weights(experiment)
    if snapshots := snapshots_in(checkpoint):
        together = sum(weights.values()) * settings.snapshots.share / (1 - settings.snapshots.share)
        weights |= dict.fromkeys(snapshots, together / len(snapshots))
    standing = CheckpointState.read(checkpoint).standing
    best, worst = max(standing.values(), default=0), min(standing.values(), default=0)
    if best == worst:
        return weights
    # One that has not been met counts as the hardest, so that it soon is.
    hardness = {name: (best - standing.get(name, worst)) / (best - worst) for name in weights}
    return {name: weight * (1 + settings.sampling.focus * hardness[name]) for name, weight in weights.items()}


def advance_pool(
    experiment: Experiment, before: Path, after: Path, trials: Trials, state: CheckpointState
) -> CheckpointState:
    """Give the checkpoint `after` its snapshots, and return its state with the results of `trials`."""
    settings = experiment.settings
    joins = bool(settings.snapshots.every) and state.iteration % settings.snapshots.every == 0
    older = [*snapshots_in(before).values()]
    for folder in older[max(0, len(older) + joins - settings.snapshots.keep) :]:
        copy_folder(folder, after / SNAPSHOTS / folder.name)
    if joins:
        copy_agent(after, after / SNAPSHOTS / f"{state.iteration:06}", state)

    rewards: dict[str, list[float]] = defaultdict(list)
    for trial in trials:
        if not trial.failure:
            rewards[trial.matchup.opponent].append(trial.episodes[-1].reward)
    standing, decay = dict(state.standing), settings.sampling.decay
    for name, reward in ((name, fmean(each)) for name, each in rewards.items()):
        standing[name] = decay * standing.get(name, reward) + (1 - decay) * reward
    present = {*fixed_weights(experiment), *snapshots_in(after)}
    return replace(
        state,
        standing={name: value for name, value in standing.items() if name in present},
        running={
            signal: {name: each for name, each in by_name.items() if name in present}
            for signal, by_name in state.running.items()
        },
    )
