"""Population-based training: learners are judged on validation trials, and the weakest copy the strongest."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from math import ceil
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple

from mage_pipeline.config import LearnersConfig
from mage_pipeline.engines import Sampling
from mage_pipeline.experiment import TUNED, Experiment, Traits
from mage_pipeline.files import copy_folder
from mage_pipeline.models.checkpoint import PEERS, CheckpointState
from mage_pipeline.population.sampling import sample_groups
from mage_pipeline.rollout.players import ModelPlayer
from mage_pipeline.rollout.series import play_trials
from mage_pipeline.rollout.trial import Trials
from mage_pipeline.tables import Episode


class Heir(NamedTuple):
    """Whose weights a learner goes on with, and under which traits."""

    parent: int
    traits: Traits


def learners_in(checkpoint: Path) -> list[Path]:
    """Their checkpoints, by number. The leader's is the one given."""
    peers = {int(folder.name): folder for folder in (checkpoint / PEERS).glob("[0-9]*")}
    return [peers.get(number, checkpoint) for number in range(len(peers) + 1)]


def validate(experiment: Experiment, learner: ModelPlayer, iteration: int) -> list[Episode]:
    """All learners meet the training pool on the same new seeds, at the run's own temperature."""
    settings = experiment.settings
    learner.sampling = Sampling(settings.rollout.temperature)
    trials = Trials(sample_groups(experiment, settings.learners.trials, 1, "validation", iteration))
    return play_trials(experiment, learner, trials, settings.trial.episodes)[0]


def validation_score(episodes: Sequence[Episode]) -> float:
    """The mean reward of each trial's last episode."""
    return fmean({each.trial: each.reward for each in sorted(episodes, key=lambda each: each.episode)}.values())


def diversity(validations: Sequence[Sequence[Episode]]) -> float:
    """The share of episodes that two learners play differently. They share their draws, so equal learners have 0."""
    moves = [{(each.trial, each.episode): list(each.actions) for each in episodes} for episodes in validations]
    return fmean(
        fmean(one.get(place) != other.get(place) for place in one.keys() | other.keys())
        for one, other in combinations(moves, 2)
    )


def select(settings: LearnersConfig, scores: Sequence[float], traits: Sequence[Traits], seed: int) -> list[Heir]:
    rng, heirs = Random(seed), [Heir(*each) for each in enumerate(traits)]
    ranked = sorted(range(len(scores)), key=lambda number: -scores[number])
    count = min(ceil(settings.replace * len(ranked)), len(ranked) // 2)
    for weak in ranked[len(ranked) - count :]:
        parent = rng.choice(ranked[:count])
        if scores[parent] > scores[weak]:
            tuned = [name for name in TUNED if name in traits[parent]]
            moved = {name: traits[parent][name] * settings.perturb ** rng.choice((-1, 1)) for name in tuned}
            heirs[weak] = Heir(parent, traits[parent] | moved)
    return heirs


def inherit(checkpoints: Sequence[Path], heirs: Sequence[Heir]) -> None:
    """With the weights go the optimiser, the advantage statistics, the snapshots and the bank."""
    for number, (folder, heir) in enumerate(zip(checkpoints, heirs, strict=True)):
        if heir.parent != number:
            copy_folder(checkpoints[heir.parent], folder)
            replace(CheckpointState.read(folder), learner=number, traits=heir.traits).write(folder)


def gather(checkpoints: Sequence[Path], leader: int, into: Path) -> None:
    """Move them into one folder, which opens as the leader's checkpoint."""
    checkpoints[leader].rename(into)
    if peers := {number: folder for number, folder in enumerate(checkpoints) if number != leader}:
        state = CheckpointState.read(into)
        (into / PEERS).mkdir()
        for number, folder in peers.items():
            folder.rename(into / PEERS / str(number))
        state.write(into)
