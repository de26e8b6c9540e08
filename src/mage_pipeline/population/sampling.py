"""Matchups for training and for evaluation."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from random import Random

from mage_pipeline.experiment import Experiment
from mage_pipeline.seeds import derive, world_seed
from mage_pipeline.tables import Matchup


def sample_matchups(
    experiment: Experiment, iteration: int, weights: Mapping[str, float] | None = None
) -> list[Matchup]:
    rollout, mixed = experiment.settings.rollout, experiment.settings.sampling.mix_groups
    return sample_groups(
        experiment, rollout.groups, rollout.group_size, "iteration", iteration, weights=weights, mixed=mixed
    )


def sample_groups(
    experiment: Experiment,
    groups: int,
    size: int,
    *occasion: int | str,
    weights: Mapping[str, float] | None = None,
    mixed: bool = False,
) -> list[Matchup]:
    """Opponents get their share by weight, and seats take turns. By default, those of the training pool."""
    seed, seats = experiment.settings.seed, experiment.seats
    rng, weights = Random(derive(seed, *occasion)), weights or fixed_weights(experiment)
    if mixed:
        opponents = rng.sample(_spread(weights, groups * size, rng), groups * size)
    else:
        opponents = [name for name in _spread(weights, groups, rng) for _ in range(size)]
    first_seat = rng.randrange(len(seats))
    return [
        Matchup(
            group=group,
            trial=group * size + member,
            split="train",
            opponent=opponents[group * size + member],
            seat=seats[(first_seat + group) % len(seats)],
            world_seed=world_seed(seed, *occasion, group, evaluation=False),
            policy_seed=derive(seed, *occasion, group, member),
        )
        for group in range(groups)
        for member in range(size)
    ]


def fixed_weights(experiment: Experiment) -> dict[str, float]:
    return {each.name: each.weight for each in experiment.pool("train")}


def _spread(weights: Mapping[str, float], count: int, rng: Random) -> list[str]:
    """Systematic sampling: each opponent's count is within one of its exact share."""
    names, edges = list(weights), list(accumulate(weights.values()))
    offset = rng.random()
    points = ((index + offset) / count * edges[-1] for index in range(count))
    return [names[bisect_right(edges, point, hi=len(edges) - 1)] for point in points]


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
