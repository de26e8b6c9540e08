"""A whole trial of a small game, solved exactly from one seat.

The agent does not know its case: the opponent, the deal if it is replayed, and the moves that the opponent remembers.
A belief is a weight for each case. All that is earned is linear in it, so beliefs need not sum to 1.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mage_pipeline.envs import MixedOpponent, Move
from mage_pipeline.envs.endings import Choice, Ending
from mage_pipeline.errors import InputError

Array = NDArray[np.float64]
Strategy = Mapping[Choice, float]
"""A policy without memory: the probability of each choice."""

_MOST_STEPS, _MOST_NUMBERS = 40_000_000, 5_000_000
"""Limits on the size of the table of steps, and of all episodes' beliefs. They hold a solve to seconds."""
_Path = tuple[Choice, ...]


class _Case(NamedTuple):
    opponent: int
    start: int | None
    last: tuple[Move, ...]


class Solver:
    def __init__(
        self, endings: Sequence[Ending], pool: Sequence[tuple[MixedOpponent, float]], seat: int, redeal: bool
    ) -> None:
        starts = len({ending.start for ending in endings})
        pasts = list(dict.fromkeys([(), *(ending.moves for ending in endings)]))
        cases = [
            _Case(number, start, last)
            for number, (opponent, _) in enumerate(pool)
            for start, last in product([None] if redeal else range(starts), pasts if opponent.remembers else [()])
        ]
        if len(endings) * len(cases) ** 2 > _MOST_STEPS:
            raise InputError(f"population: a pool of {len(pool)} is too large to solve exactly in this game.")
        columns = {case: column for column, case in enumerate(cases)}
        prior = np.array([0.0 if case.last else pool[case.opponent][1] for case in cases])
        self._prior = prior / prior.sum()
        self._steps = np.zeros((len(endings), len(cases), len(cases)))
        """The probability of each [ending, case, next case], if the agent plays its part of the ending."""
        for (row, ending), (column, case) in product(enumerate(endings), enumerate(cases)):
            opponent = pool[case.opponent][0]
            after = columns[case._replace(last=ending.moves if opponent.remembers else ())]
            dealt = 1 / starts if redeal else case.start == ending.start
            self._steps[row, column, after] = dealt * ending.likelihood(opponent, seat, case.last)

        self._paths = [ending.choices(seat) for ending in endings]
        self._wins = np.array([bool(ending.game.succeeded(seat)) for ending in endings])
        self._earnings = self._steps.sum(2) * [[ending.game.score(seat)] for ending in endings]
        self._views: dict[tuple[_Path, str], list[int]] = defaultdict(list)
        """The endings that the agent cannot tell apart."""
        for row, ending in enumerate(endings):
            self._views[self._paths[row], ending.game.recap(seat)].append(row)

    @property
    def choices(self) -> list[Choice]:
        return list(dict.fromkeys(choice for path in self._paths for choice in path))

    def follow(self, strategy: Strategy, episodes: int) -> float:
        """The strategy's reward in the last episode."""
        reach = self._reach(strategy)
        return float(self._advance(reach, episodes - 1) @ (reach @ self._earnings))

    def pass_at_k(self, strategy: Strategy, episodes: int) -> float:
        return 1 - float(self._advance(self._reach(strategy) * ~self._wins, episodes).sum())

    def winnable(self) -> float:
        """The share of cases in which some play wins the first episode."""
        return float(self._prior @ self._steps[self._wins].any((0, 2)))

    def best(self, episodes: int) -> float:
        """The most that any policy with a perfect memory can expect of the last episode."""
        steps = np.array([self._steps[rows].sum(0) for rows in self._views.values()])
        beliefs, numbers = self._prior[None], 0
        layers: list[tuple[Array, NDArray[np.intp]]] = []
        for _ in range(episodes - 1):
            if (numbers := numbers + beliefs.size * len(steps)) > _MOST_NUMBERS:
                raise InputError(
                    f"evaluate.episodes: this pool is too varied to solve for {episodes}. Try {len(layers) + 1}."
                )
            beliefs, chances, targets = _merge(beliefs @ steps)
            layers.append((chances, targets))
        paths = [path for path, _ in self._views]
        values = _maximise([(path, beliefs @ self._earnings[rows].sum(0)) for (path, _), rows in self._views.items()])
        for chances, targets in reversed(layers):
            values = _maximise(list(zip(paths, chances * values[targets], strict=True)))
        return float(values[0])

    def _reach(self, strategy: Strategy) -> Array:
        return np.array([prod(strategy[choice] for choice in path) for path in self._paths])

    def _advance(self, reach: Array, episodes: int) -> Array:
        return np.asarray(self._prior @ np.linalg.matrix_power(np.tensordot(reach, self._steps, 1), episodes))


def _merge(beliefs: Array) -> tuple[Array, Array, NDArray[np.intp]]:
    """Merge equal beliefs of [view, belief, case]. Returns the distinct ones, and each one's chance and new number."""
    chances = beliefs.sum(2)
    scaled = (beliefs / np.where(chances, chances, 1)[..., None]).reshape(-1, beliefs.shape[2])
    _, first, targets = np.unique(scaled.round(12), axis=0, return_index=True, return_inverse=True)
    return scaled[first], chances, targets.reshape(chances.shape)


def _maximise(leaves: Sequence[tuple[_Path, Array]]) -> Array:
    """The best action wherever the agent chooses, and the sum over all that it may see."""
    ahead: dict[str, dict[str, list[tuple[_Path, Array]]]] = defaultdict(lambda: defaultdict(list))
    for path, values in leaves:
        if path:
            ahead[path[0].observation][path[0].action].append((path[1:], values))
    best = [np.max([_maximise(rest) for rest in actions.values()], 0) for actions in ahead.values()]
    return np.asarray(np.sum([*best, *(values for path, values in leaves if not path)], 0))
