"""Who plays whom, in which seat and with which seeds."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from random import Random
from typing import NamedTuple

from mage_pipeline.config.games import label_of
from mage_pipeline.envs.seeds import derive, world_seed
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.storage.tables import Matchup


class Shard(NamedTuple):
    """One worker's part of a batch."""

    number: int = 0
    of: int = 1

    def take(self, matchups: Sequence[Matchup]) -> list[Matchup]:
        """A run of whole groups, so that the shards' rows, one after another, are in the order of the whole."""
        groups = 1 + max(matchup.group for matchup in matchups)
        return [matchup for matchup in matchups if matchup.group * self.of // groups == self.number]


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
    """Groups in alternating seats, shared among the opponents by `weights`: by default the training pool's."""
    seed, parts = experiment.settings.seed, experiment.trained_parts
    rng, weights = Random(derive(seed, *occasion)), weights or fixed_weights(experiment)
    if mixed:
        opponents = rng.sample(_spread(weights, groups * size, rng), groups * size)
    else:
        opponents = [name for name in _spread(weights, groups, rng) for _ in range(size)]
    games = [parts[label_of(experiment.settings, name)].game for name in opponents]
    first_seat = rng.randrange(max(len(game.seats) for game in games))
    return [
        Matchup(
            group=group,
            trial=trial,
            split="train",
            opponent=opponents[trial],
            seat=game.seats[(first_seat + group) % len(game.seats)],
            world_seed=world_seed(seed, *occasion, group, evaluation=False),
            policy_seed=derive(seed, *occasion, group, member),
            game=game.config.name,
        )
        for trial, game in enumerate(games)
        for group, member in [divmod(trial, size)]
    ]


def validation_matchups(experiment: Experiment) -> list[Matchup]:
    """They are the same throughout a run, so that its checkpoints and learners are compared fairly."""
    weights = fixed_weights(experiment, "validation")
    return sample_groups(experiment, experiment.settings.validation_trials, 1, "validation", weights=weights)


def fixed_weights(experiment: Experiment, split: str = "train") -> dict[str, float]:
    return {entry.name: entry.weight for entry in experiment.pool(split)}


def _spread(weights: Mapping[str, float], count: int, rng: Random) -> list[str]:
    """Systematic sampling: each opponent's count is within one of its exact share."""
    names, edges = list(weights), list(accumulate(weights.values()))
    offset = rng.random()
    points = ((index + offset) / count * edges[-1] for index in range(count))
    return [names[bisect_right(edges, point, hi=len(edges) - 1)] for point in points]


def evaluation_matchups(experiment: Experiment) -> list[Matchup]:
    """One game's evaluation trials. They are the same for every agent and run seed, whatever else is in the pool."""
    evaluate, seats = experiment.settings.evaluate, experiment.game.seats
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
                        game=experiment.game.config.name,
                    )
                )
    return matchups
