"""Matchups for training and for evaluation."""

from collections.abc import Sequence
from itertools import accumulate
from random import Random

from mage_pipeline.config import OpponentConfig
from mage_pipeline.experiment import Experiment
from mage_pipeline.seeds import derive, world_seed
from mage_pipeline.tables import Matchup


def sample_matchups(experiment: Experiment, iteration: int) -> list[Matchup]:
    rollout = experiment.settings.rollout
    return sample_groups(experiment, rollout.groups, rollout.group_size, "iteration", iteration)


def sample_groups(experiment: Experiment, groups: int, size: int, *occasion: int | str) -> list[Matchup]:
    """Groups against the training pool. Opponents get their share by weight, and seats take turns."""
    seed, seats = experiment.settings.seed, experiment.seats
    rng = Random(derive(seed, *occasion))
    opponents, first_seat = _spread(experiment.pool("train"), groups, rng), rng.randrange(len(seats))
    return [
        Matchup(
            group=group,
            trial=group * size + member,
            split="train",
            opponent=opponent,
            seat=seats[(first_seat + group) % len(seats)],
            world_seed=world_seed(seed, *occasion, group, evaluation=False),
            policy_seed=derive(seed, *occasion, group, member),
        )
        for group, opponent in enumerate(opponents)
        for member in range(size)
    ]


def _spread(pool: Sequence[OpponentConfig], count: int, rng: Random) -> list[str]:
    """Systematic sampling: each opponent's count is within one of its exact share."""
    edges = list(accumulate(opponent.weight for opponent in pool))
    offset = rng.random()
    points = ((index + offset) / count * edges[-1] for index in range(count))
    return [pool[sum(point >= edge for edge in edges[:-1])].name for point in points]


def evaluation_matchups(experiment: Experiment) -> list[Matchup]:
    """The same trials for every agent and every run seed. An opponent's do not depend on the rest of the pool."""
    evaluate, seats = experiment.settings.evaluate, experiment.seats
    matchups: list[Matchup] = []
    for split in ("train", "heldout"):
        for opponent in experiment.pool(split):
            for index in range(evaluate.trials):
                matchups.append(
                    Matchup(
                        group=len(matchups),
                        trial=len(matchups),
                        split=split,
                        opponent=opponent.name,
                        seat=seats[index % len(seats)],
                        world_seed=world_seed(evaluate.seed, opponent.name, index, evaluation=True),
                        policy_seed=derive("evaluation", evaluate.seed, opponent.name, index),
                    )
                )
    return matchups
