"""The strategies of the Axelrod library (Knight et al., 2016), played by the library's own code.

A table holds what they do after every history of ten rounds. `python -m experiments.tabulate` writes it.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import field_validator

from mage_pipeline.config.installation import require_extra
from mage_pipeline.config.validation import Name, respell
from mage_pipeline.envs.base import Move, Opponent
from mage_pipeline.envs.games.dilemma.rules import ACTIONS, Dilemma
from mage_pipeline.envs.seeds import derive
from mage_pipeline.errors import suggest

FILE = Path(__file__).with_name("axelrod.npz")
ROUNDS, SEEDS = 10, 4


def place(theirs: str) -> int:
    """The column of a history of the other player's moves. Those that follow column n are 2n + 1 and 2n + 2."""
    return int("1" + theirs.replace("C", "0").replace("D", "1"), 2) - 1


@cache
def read_table() -> dict[str, NDArray[np.bool_]]:
    """For each strategy that the library calls quick, whether it defects: [seed, history].

    One that never plays at random has a single seed.
    """
    with np.load(FILE) as stored:
        return dict(stored)


def distinct_strategies() -> list[str]:
    """Of the strategies that make the same moves, only the first."""
    by_moves: dict[bytes, str] = {}
    for name, defects in read_table().items():
        by_moves.setdefault(defects.tobytes(), name)
    return [*by_moves.values()]


class Axelrod(Opponent):
    """It starts afresh in each episode, and is not told the number of rounds."""

    strategy: Name
    """The name of its class in the library, such as `TitForTat`."""

    @field_validator("strategy")
    @classmethod
    def _check(cls, name: str) -> str:
        require_extra("axelrod", "axelrod")
        if name in read_table():  # The library takes seconds to import.
            return name
        if (name := str(respell(name, strategies()))) not in strategies():
            raise ValueError(f"the Axelrod library has no strategy '{name}'. {suggest(name, strategies())}")
        return name

    def act(self, game: Dilemma, rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        if game.mover not in game.states:
            game.states[game.mover] = LibraryPlayer(self.strategy, derive(game.seed, game.mover))
        return ACTIONS[game.states[game.mover].reply(game.moves[game.mover], game.moves[1 - game.mover])]


class LibraryPlayer:
    """One strategy in one episode."""

    def __init__(self, strategy: str, seed: int) -> None:
        import axelrod

        self._player, self._other, self._action = strategies()[strategy](), axelrod.Player(), axelrod.Action
        self.is_random: bool = self._player.classifier["stochastic"]
        if self.is_random:
            self._player.set_seed(seed % 2**32)

    def reply(self, own: str, theirs: str) -> str:
        """Its next move. Many strategies keep count, so each round must be asked for once."""
        for moves in list(zip(own, theirs, strict=True))[len(self._other.history) :]:
            play, coplay = map(self._action.from_char, moves)
            self._player.update_history(play, coplay)
            self._other.update_history(coplay, play)
        return str(self._player.strategy(self._other).name)


@cache
def strategies() -> dict[str, Any]:
    import axelrod

    return {strategy.__name__: strategy for strategy in axelrod.all_strategies}
