"""Exact yardsticks for a classic matrix game."""

from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Any

from mage_pipeline.envs.game import Game
from mage_pipeline.envs.games.matrix.opponents import PURE, Generated, Reactive, action_values
from mage_pipeline.envs.games.matrix.payoffs import CLASSICS
from mage_pipeline.errors import InputError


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
