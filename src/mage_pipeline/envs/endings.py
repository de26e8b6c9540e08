"""Every way that an episode of a small game can go, and the best play of one against a known opponent."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from itertools import islice
from math import prod
from random import Random
from typing import NamedTuple

from pydantic import PrivateAttr

from mage_pipeline.envs.base import Environment, Informed, MixedOpponent, Move, Opponent
from mage_pipeline.errors import InputError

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


BEST_RESPONSE = "best_response"
_Leaves = Sequence[tuple[tuple[Choice, ...], float]]
"""For each ending, the choices that are still to be made, and its score times its probability."""


class BestResponse(Informed):
    """It knows the opponent's odds, but no hidden card. Of equally good actions, it draws one."""

    _endings: Sequence[Ending] = PrivateAttr()

    def __init__(self, endings: Sequence[Ending]) -> None:
        super().__init__()
        self._endings = endings

    def answer(self, game: Environment, opponent: Opponent, rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        if not isinstance(opponent, MixedOpponent):
            raise InputError(f"warmup.teacher: {BEST_RESPONSE} needs opponents whose odds are known.")
        seat, last = game.to_move() or 0, earlier[-1] if earlier and opponent.remembers else ()
        best: dict[str, list[str]] = {}
        leaves = [
            (end.choices(seat), end.likelihood(opponent, seat, last) * end.game.score(seat)) for end in self._endings
        ]
        _solve(leaves, best)
        return rng.choice(best[game.observe(seat)])


def _solve(leaves: _Leaves, best: dict[str, list[str]]) -> float:
    """The most that can be expected of these endings. The best actions after each observation go into `best`."""
    ahead: dict[str, dict[str, list[tuple[tuple[Choice, ...], float]]]] = defaultdict(lambda: defaultdict(list))
    for path, value in leaves:
        if path:
            ahead[path[0].observation][path[0].action].append((path[1:], value))
    total = sum(value for path, value in leaves if not path)
    for observation, actions in ahead.items():
        values = {action: _solve(rest, best) for action, rest in actions.items()}
        total += (most := max(values.values()))
        best[observation] = [action for action, value in values.items() if value > most - 1e-12]
    return total
