"""Population-based training: learners are judged on validation trials, and the weakest copy the strongest."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from math import ceil
from random import Random
from statistics import fmean
from typing import NamedTuple

from mage_pipeline.config.sections import TUNED, LearnersConfig, Traits
from mage_pipeline.engines import Engine
from mage_pipeline.envs.seeds import derive
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.rollout.lineup import against_pool, choose_sampling, load_model_player
from mage_pipeline.rollout.matchups import sample_groups
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.storage.files import copy_folder
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import Episode


class Heir(NamedTuple):
    """Whose weights a learner goes on with, and under which traits."""

    parent: int
    traits: Traits


def validate(experiment: Experiment, engine: Engine, checkpoint: Checkpoint) -> Rollouts:
    """A learner's validation trials: the training pool, on new seeds that all share, at the run's temperature."""
    settings, state = experiment.settings, checkpoint.read_state()
    spec, sampling = experiment.spec.with_traits(state.traits), choose_sampling(settings, evaluating=False)
    player = load_model_player(spec, engine, Weights(state.model, checkpoint), sampling)
    matchups = sample_groups(experiment, settings.learners.trials, 1, "validation", state.iteration)
    return against_pool(experiment, player).play(Rollouts(matchups), settings.trial.episodes)


def run_selection(
    experiment: Experiment, checkpoints: Sequence[Checkpoint], validations: Sequence[Rollouts]
) -> tuple[int, dict[str, float]]:
    """Overwrite the weakest learners' checkpoints with the strongest's. Returns the leader, and the metrics."""
    settings, states = experiment.settings, [checkpoint.read_state() for checkpoint in checkpoints]
    episodes = [rollouts.without_failed().episodes for rollouts in validations]
    scores, seed = [*map(validation_score, episodes)], derive(settings.seed, "selection", states[0].iteration)
    metrics = {"learners/diversity": diversity(episodes)}
    for number, heir in enumerate(select(settings.learners, scores, [state.traits for state in states], seed)):
        metrics |= {f"learners/{number}/validation": scores[number], f"learners/{number}/parent": heir.parent}
        if heir.parent != number:  # The optimiser, the advantage statistics, the snapshots and the bank come along.
            copy_folder(checkpoints[heir.parent].folder, checkpoints[number].folder)
            checkpoints[number].write_state(replace(states[heir.parent], learner=number, traits=heir.traits))
    return scores.index(max(scores)), metrics


def validation_score(episodes: Sequence[Episode]) -> float:
    """The mean reward of each trial's last episode."""
    return fmean({row.trial: row.reward for row in sorted(episodes, key=lambda row: row.episode)}.values())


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
