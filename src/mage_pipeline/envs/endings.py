"""Every way that an episode of a small game can go."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from itertools import islice
from math import prod
from typing import NamedTuple

from mage_pipeline.envs.base import Environment, MixedOpponent, Move

_MOST_ENDINGS = 2000


class Choice(NamedTuple):
    observation: str
    action: str


class Ending(NamedTuple):
    start: int
    turns: tuple[tuple[Environment, Move], ...]
    """Each move, with the game as it stood before."""
    game: Environment

    @property
    def moves(self) -> tuple[Move, ...]:
        return tuple(move for _, move in self.turns)

    def choices(self, seat: int) -> tuple[Choice, ...]:
        return tuple(Choice(game.observe(seat), move.action) for game, move in self.turns if move.seat == seat)

    def likelihood(self, opponent: MixedOpponent, seat: int, last: Sequence[Move]) -> float:
        """The probability that the opponent of `seat` makes its moves of this ending."""
        return prod(opponent.odds(game, last).get(move.action, 0) for game, move in self.turns if move.seat != seat)


def every_ending(game: type[Environment], new_game: Callable[[int], Environment]) -> list[Ending]:
    """All endings of the game, or an empty list if it does not list its starts or has too many."""
    if game.every_start is Environment.every_start:
        return []
    starts = enumerate(new_game(0).every_start())
    found = (ending for number, start in starts for ending in _play_out(Ending(number, (), start)))
    endings = list(islice(found, _MOST_ENDINGS + 1))
    return endings if len(endings) <= _MOST_ENDINGS else []


def _play_out(so_far: Ending) -> Iterator[Ending]:
    if (seat := so_far.game.to_move()) is None:
        yield so_far
        return
    for action in so_far.game.legal_actions():
        game = deepcopy(so_far.game)
        game.step(action)
        yield from _play_out(Ending(so_far.start, (*so_far.turns, (so_far.game, Move(seat, action))), game))
