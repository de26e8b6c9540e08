"""Population-based training: learners are judged on validation trials, and the weakest copy the strongest."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from math import ceil
from random import Random
from statistics import fmean
from typing import NamedTuple

from mage_pipeline.config.sections import TUNED, LearnersConfig, Traits
from mage_pipeline.envs.seeds import derive
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import copy_folder
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import Episode
from mage_pipeline.training.validation import validation_score


class Heir(NamedTuple):
    """Whose weights a learner goes on with, and under which traits."""

    parent: int
    traits: Traits


def run_selection(
    experiment: Experiment, checkpoints: Sequence[Checkpoint], validations: Sequence[Rollouts]
) -> tuple[int, dict[str, float]]:
    """Overwrite the weakest learners' checkpoints with the strongest's. Returns the leader, and the metrics."""
    settings, states = experiment.settings, [checkpoint.read_state() for checkpoint in checkpoints]
    episodes = [rollouts.without_failed().episodes for rollouts in validations]
    scores, seed = [*map(validation_score, validations)], derive(settings.seed, "selection", states[0].iteration)
    metrics = {"learners/diversity": diversity(episodes)}
    for number, heir in enumerate(select(settings.learners, scores, [state.traits for state in states], seed)):
        metrics |= {f"learners/{number}/validation": scores[number], f"learners/{number}/parent": heir.parent}
        if heir.parent != number:  # The optimiser, the advantage statistics, the snapshots and the bank come along.
            copy_folder(checkpoints[heir.parent].folder, checkpoints[number].folder)
            checkpoints[number].write_state(replace(states[heir.parent], learner=number, traits=heir.traits))
    return scores.index(max(scores)), metrics


def diversity(validations: Sequence[Sequence[Episode]]) -> float:
    """The share of episodes that two learners play differently. They share their draws, so equal learners have 0."""
    moves = [{(row.trial, row.episode): list(row.actions) for row in episodes} for episodes in validations]
    return fmean(
        fmean(one.get(place) != other.get(place) for place in one.keys() | other.keys())
        for one, other in combinations(moves, 2)
    )


def select(settings: LearnersConfig, scores: Sequence[float], traits: Sequence[Traits], seed: int) -> list[Heir]:
    rng, heirs = Random(seed), [Heir(*pair) for pair in enumerate(traits)]
    ranked = sorted(range(len(scores)), key=lambda number: -scores[number])
    count = min(ceil(settings.replace * len(ranked)), len(ranked) // 2)
    for weak in ranked[len(ranked) - count :]:
        parent = rng.choice(ranked[:count])
        if scores[parent] > scores[weak]:
            tuned = [name for name in TUNED if name in traits[parent]]
            moved = {name: traits[parent][name] * settings.perturb ** rng.choice((-1, 1)) for name in tuned}
            heirs[weak] = Heir(parent, traits[parent] | moved)
    return heirs
