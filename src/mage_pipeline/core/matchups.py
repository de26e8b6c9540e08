"""Sampling the population: who plays whom, in which seat and with which seeds."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from random import Random
from typing import NamedTuple

from mage_pipeline.core.types import Matchup
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.seeds import derive, world_seed


class PoolEntry(NamedTuple):
    opponent: str
    game: Game
    weight: float


def sample_groups(
    pool: Sequence[PoolEntry], groups: int, size: int, place: tuple[int | str, ...], mixed: bool = False
) -> list[Matchup]:
    """Groups in alternating seats, shared among the opponents by weight. All seeds derive from the `place`.

    The trials of a group meet the same opponent and the same luck, so their rewards differ only by the agent's play.
    With `mixed`, each trial draws an opponent of its own.
    """
    rng = Random(derive(*place))
    if mixed:
        drawn = rng.sample(_spread(pool, groups * size, rng), groups * size)
    else:
        drawn = [entry for entry in _spread(pool, groups, rng) for _ in range(size)]
    first_seat = rng.randrange(max(len(entry.game.seats) for entry in drawn))
    matchups = []
    for trial, (opponent, game, _) in enumerate(drawn):
        group, member = divmod(trial, size)
        seat = game.seats[(first_seat + group) % len(game.seats)]
        world, policy = world_seed(*place, group, evaluation=False), derive(*place, group, member)
        matchups.append(Matchup(group, trial, "train", opponent, seat, world, policy, game.config.name))
    return matchups


def _spread(pool: Sequence[PoolEntry], count: int, rng: Random) -> list[PoolEntry]:
    """Systematic sampling: each opponent's count is within one of its exact share."""
    edges, offset = list(accumulate(entry.weight for entry in pool)), rng.random()
    points = ((index + offset) / count * edges[-1] for index in range(count))
    return [pool[bisect_right(edges, point, hi=len(edges) - 1)] for point in points]
