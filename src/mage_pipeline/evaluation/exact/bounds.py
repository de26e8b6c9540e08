"""Exact yardsticks for a pool of opponents, in games that are small enough to enumerate."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

import numpy as np
from scipy.optimize import minimize

from mage_pipeline.envs import MixedOpponent
from mage_pipeline.envs.games.dilemma.rules import Dilemma
from mage_pipeline.envs.games.matrix.rules import Matrix
from mage_pipeline.errors import InputError
from mage_pipeline.evaluation.exact.dilemma import dilemma_yardsticks
from mage_pipeline.evaluation.exact.matrix import matrix_yardsticks
from mage_pipeline.evaluation.exact.solver import Array, Solver, Strategy
from mage_pipeline.rollout.experiment import Experiment


class Yardsticks:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.endings = experiment, experiment.game.endings

    def of_split(self, split: str) -> dict[str, Any]:
        """What `mage-pipeline bounds` prints. It weighs the opponents as the split's `all` does."""
        pool = {entry.name: entry.weight for entry in self.experiment.pool(split) if entry.weight}
        if not pool:
            raise InputError(f"population.{split}: it has no opponent.")
        episodes = self.experiment.settings.evaluation_episodes
        return {
            "episodes": episodes,
            "seats": [self._of_seat(pool, seat, episodes) for seat in self.experiment.game.seats],
        }

    def where_known(self) -> dict[str, Any]:
        """The yardsticks of each split that can be solved."""
        known = {}
        for split in ("train", "heldout"):
            with suppress(InputError):
                known[split] = self.of_split(split)
        return known

    def call_for_different_answers(self, first: str, second: str) -> bool:
        """Whether no one way to play an episode is best against both. False where that cannot be computed."""

        def price_of_doubt(seat: int) -> float:
            apart = fmean(self._solver({name: 1}, seat).best(1) for name in (first, second))
            return apart - self._solver({first: 1, second: 1}, seat).best(1)

        with suppress(InputError):
            return any(price_of_doubt(seat) > 1e-9 for seat in self.experiment.game.seats)
        return False

    def _of_seat(self, pool: dict[str, float], seat: int, episodes: int) -> dict[str, Any]:
        if issubclass(self.experiment.game.environment, Dilemma):
            return {"seat": seat, **dilemma_yardsticks(self.experiment.game, pool)}
        if issubclass(self.experiment.game.environment, Matrix):
            return {"seat": seat, **matrix_yardsticks(self.experiment.game, pool, seat)}
        solver = self._solver(pool, seat)
        uniform = _normalised(solver, np.ones(len(solver.choices)))
        known = {name: self._solver({name: 1}, seat).best(episodes) for name in pool}
        remembers = any(self._opponent(name).remembers for name in pool)
        figures = {
            "seat": seat,
            "uniform": solver.follow(uniform, episodes),
            "memoryless": _best_mixture(solver, episodes) if remembers else solver.best(1),
            "adaptive": solver.best(episodes),
            "best_response": fmean(known.values(), list(pool.values())),
            "best_response_by_opponent": known,
        }
        if not self.endings[0].game.has_success:
            return figures
        return figures | {
            "uniform_pass_at_k": [solver.pass_at_k(uniform, k + 1) for k in range(episodes)],
            "winnable": self._solver(pool, seat, replayed=True).winnable(),
        }

    def _solver(self, pool: dict[str, float], seat: int, replayed: bool = False) -> Solver:
        settings = self.experiment.settings
        if not self.endings:
            raise InputError(f"env.name: {settings.env.name} has no exact yardsticks. rps, kuhn_poker and others do.")
        opponents = [(self._opponent(name), weight) for name, weight in pool.items()]
        return Solver(self.endings, opponents, seat, bool(settings.trial.redeal) and not replayed)

    def _opponent(self, name: str) -> MixedOpponent:
        if not isinstance(opponent := self.experiment.game.opponents[name], MixedOpponent):
            raise InputError(f"the odds of '{name}' are unknown, so a pool with it has no exact yardsticks.")
        return opponent


def _normalised(solver: Solver, weights: Array) -> Strategy:
    pairs = list(zip(solver.choices, weights.tolist(), strict=True))
    totals: dict[str, float] = defaultdict(float)
    for choice, weight in pairs:
        totals[choice.observation] += weight
    return {choice: weight / totals[choice.observation] for choice, weight in pairs}


def _best_mixture(solver: Solver, episodes: int) -> float:
    """An opponent that remembers can punish a fixed action, so the best policy may be mixed. This searches for it."""
    count = len(solver.choices)

    def loss(weights: Array) -> float:
        return -solver.follow(_normalised(solver, weights), episodes)

    starts: Sequence[Array] = [np.ones(count), *np.eye(count) + 1e-3]
    return -min(float(minimize(loss, start, bounds=[(1e-12, 2)] * count, tol=1e-14).fun) for start in starts)
