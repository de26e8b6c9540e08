"""The best play of one episode against a known opponent, in a game that is small enough to list its endings."""

from collections import defaultdict
from collections.abc import Sequence
from random import Random

from pydantic import PrivateAttr

from mage_pipeline.envs.base import Environment, Informed, MixedOpponent, Move, Opponent
from mage_pipeline.envs.endings import Choice, Ending
from mage_pipeline.errors import InputError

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
