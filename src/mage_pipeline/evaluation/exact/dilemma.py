"""Exact yardsticks for a pool of Axelrod strategies, from the table of their moves."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mage_pipeline.envs.game import Game
from mage_pipeline.envs.games.dilemma.library import Axelrod
from mage_pipeline.envs.games.dilemma.rules import PAYOFFS
from mage_pipeline.envs.games.dilemma.table import ROUNDS, SEEDS, read_table
from mage_pipeline.errors import InputError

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
