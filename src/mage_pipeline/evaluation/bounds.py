"""Exact yardsticks for a pool of opponents: by enumeration in small games, and in the matrix games and the dilemma."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from mage_pipeline.envs import MixedOpponent
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.games.dilemma.library import ROUNDS, SEEDS, Axelrod, read_table
from mage_pipeline.envs.games.dilemma.rules import PAYOFFS, Dilemma
from mage_pipeline.envs.games.matrix import CLASSICS, PURE, Generated, Matrix, Reactive, action_values
from mage_pipeline.errors import InputError
from mage_pipeline.evaluation.solver import Array, Solver, Strategy
from mage_pipeline.experiment import GameSetup


class Yardsticks:
    def __init__(self, setup: GameSetup) -> None:
        self.setup, self.endings = setup, setup.game.endings

    def of_split(self, split: str) -> dict[str, Any]:
        """What `mage-pipeline bounds` prints. It weighs the opponents as the split's `all` does."""
        pool = {entry.name: entry.weight for entry in self.setup.pool(split) if entry.weight}
        if not pool:
            raise InputError(f"population.{split}: it has no opponent.")
        episodes = self.setup.settings.evaluation_episodes
        return {
            "episodes": episodes,
            "seats": [self._of_seat(pool, seat, episodes) for seat in self.setup.game.seats],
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
            return any(price_of_doubt(seat) > 1e-9 for seat in self.setup.game.seats)
        return False

    def _of_seat(self, pool: dict[str, float], seat: int, episodes: int) -> dict[str, Any]:
        if issubclass(self.setup.game.environment, Dilemma):
            return {"seat": seat, **dilemma_yardsticks(self.setup.game, pool)}
        if issubclass(self.setup.game.environment, Matrix):
            return {"seat": seat, **matrix_yardsticks(self.setup.game, pool, seat)}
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
        settings = self.setup.settings
        if not self.endings:
            raise InputError(f"env.name: {settings.env.name} has no exact yardsticks. rps, kuhn_poker and others do.")
        opponents = [(self._opponent(name), weight) for name, weight in pool.items()]
        return Solver(self.endings, opponents, seat, bool(settings.trial.redeal) and not replayed)

    def _opponent(self, name: str) -> MixedOpponent:
        if not isinstance(opponent := self.setup.game.opponents[name], MixedOpponent):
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


def matrix_yardsticks(game: Game, pool: Mapping[str, float], seat: int) -> dict[str, Any]:
    """Points per round, of uniform play and of a player that knows the payoffs and its opponent."""
    rounds, payoffs = game.config.options["rounds"], CLASSICS.get(game.config.options["payoffs"])
    if not payoffs:
        raise InputError("env.options.payoffs: only the classics have exact yardsticks.")

    def points(name: str, choose: Callable[[Iterable[float]], float]) -> float:
        if not isinstance(opponent := game.opponents[name], Generated | Reactive):
            raise InputError(f"the odds of '{name}' are unknown, so a pool with it has no exact yardsticks.")
        members = [
            member.chances(payoffs[1 - seat]) for member in (PURE if isinstance(opponent, Generated) else [opponent])
        ]
        return fmean(
            choose(action_values(payoffs[seat], theirs, rounds, choose)[""].values()) / rounds for theirs in members
        )

    known, weights = {name: points(name, max) for name in pool}, [*pool.values()]
    return {
        "uniform": fmean([points(name, fmean) for name in pool], weights),
        "best_response": fmean(known.values(), weights),
        "best_response_by_opponent": known,
    }


_PAYOFFS = np.array([[PAYOFFS[own + theirs] for theirs in "CD"] for own in "CD"])
_Integers = NDArray[np.int64]
_Floats = NDArray[np.float64]


def dilemma_yardsticks(game: Game, pool: Mapping[str, float]) -> dict[str, Any]:
    """Per round, and alike for both seats. A case is a strategy with one of its seeds, which no policy is told."""
    table, rounds = read_table(), game.config.options["rounds"]
    if rounds > ROUNDS:
        raise InputError(f"env.options.rounds: the dilemma has exact yardsticks up to {ROUNDS} rounds.")
    rows = []
    for name in pool:
        if not isinstance(opponent := game.opponents[name], Axelrod) or opponent.strategy not in table:
            raise InputError(f"the moves of '{name}' are not tabulated, so a pool with it has no exact yardsticks.")
        rows.append(np.broadcast_to(table[opponent.strategy], (SEEDS, 2**ROUNDS - 1)))
    defects, weights = np.concatenate(rows).astype(np.int64), np.array([*pool.values()]) / sum(pool.values())
    shares, strategies = weights.repeat(SEEDS) / SEEDS, np.arange(len(pool)).repeat(SEEDS)
    known = _best(defects, rounds, strategies, np.ones(len(shares))).reshape(-1, SEEDS).mean(1)
    members = (_round_robin(defects, rounds) @ shares).reshape(-1, SEEDS).mean(1)
    uniform = [_PAYOFFS.mean(0)[_in_round(defects, done)].mean(1) for done in range(rounds)]
    return {
        "uniform": float(np.mean(uniform, 0) @ shares),
        "memoryless": float(_best(defects, rounds, 0 * strategies, shares) @ shares),
        "best_response": float(known @ weights),
        "best_response_by_opponent": dict(zip(pool, known.tolist(), strict=True)),
        "best_member": float(members.max()),
        "best_member_name": [*pool][members.argmax()],
    }


def _in_round(defects: _Integers, done: int) -> _Integers:
    """Each case's move after each history of `done` rounds: [case, history]."""
    return defects[:, 2**done - 1 : 2 ** (done + 1) - 1]


def _best(defects: _Integers, rounds: int, told: _Integers, shares: _Floats) -> _Floats:
    """What the best policy earns from each case, if it knows only the episode so far and the case's label in `told`."""
    seen, views = told[:, None], []
    for done in range(rounds):
        views.append(np.unique(seen * 2**done + np.arange(2**done), return_inverse=True)[1])
        seen = (2 * seen + _in_round(defects, done)).repeat(2, 1)
    values = np.zeros((len(defects), 2**rounds))
    for done, view in reversed([*enumerate(views)]):
        cooperating, defecting = (_PAYOFFS[move][_in_round(defects, done)] + values[:, move::2] for move in (0, 1))
        temptation = np.bincount(view.ravel(), (shares[:, None] * (defecting - cooperating)).ravel())
        values = np.where(temptation[view] > 0, defecting, cooperating)
    return values[:, 0] / rounds


def _round_robin(defects: _Integers, rounds: int) -> _Floats:
    """What each case earns from each: [case, its opponent]."""
    places, points = np.zeros((len(defects), len(defects)), np.int64), np.zeros((len(defects), len(defects)))
    for _ in range(rounds):
        moves = np.take_along_axis(defects, places, 1)
        points += _PAYOFFS[moves, moves.T]
        places = 2 * places + 1 + moves.T
    return points / rounds
