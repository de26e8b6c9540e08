"""Opponents that answer the last round, and the best play against one."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import product
from random import Random

from mage_pipeline.config.validation import Probability
from mage_pipeline.envs.base import Informed, Move, Opponent
from mage_pipeline.envs.composite import Composite
from mage_pipeline.envs.games.matrix.payoffs import ACTIONS, OUTCOMES, Payoffs
from mage_pipeline.envs.games.matrix.rules import Matrix
from mage_pipeline.envs.seeds import derive
from mage_pipeline.errors import InputError

STATES = ("", *OUTCOMES)
"""The start, or the last round."""
Chances = tuple[float, ...]
"""The probability of A in each of the `STATES`, as the player itself sees them."""
Values = dict[str, dict[str, float]]
"""By state and action, the points from there to the end."""


class Reactive(Opponent):
    @abstractmethod
    def chances(self, payoffs: Payoffs) -> Chances:
        """How it plays with those payoffs of its own."""

    def habit(self, payoffs: Payoffs) -> Chances:
        """Its chances, without those after an action that it never takes."""
        chances = first, after_aa, after_ab, after_ba, after_bb = self.chances(payoffs)
        return (first,) if first == after_aa == after_ab == 1 or first == after_ba == after_bb == 0 else chances

    def act(self, game: Matrix, rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        chance = self.chances(game.payoffs[game.mover])[STATES.index(_state(game))]
        return "A" if rng.random() < chance else "B"


class MemoryOne(Reactive):
    """How often it chooses A: at first, and after AA, AB, BA and BB. By default it is tit for tat."""

    first: Probability = 1
    after: tuple[Probability, Probability, Probability, Probability] = (1, 0, 1, 0)

    def chances(self, payoffs: Payoffs) -> Chances:
        return (self.first, *self.after)


class BestReply(Reactive):
    """Chooses what would have paid it most in the last round. At first, and between equals, it tosses a coin."""

    def chances(self, payoffs: Payoffs) -> Chances:
        leads = [payoffs[theirs] - payoffs[2 + theirs] for theirs in (0, 1, 0, 1)]
        return (0.5, *(float(lead > 0) if lead else 0.5 for lead in leads))


PURE = tuple(MemoryOne(first=first, after=tuple(after)) for first, *after in product((0, 1), repeat=len(STATES)))


class Generated(Composite):
    """For each trial, one of the 32 strategies that answer the last round without chance."""

    def pick(self, seed: int, episode: int) -> MemoryOne:
        return PURE[derive(seed, "strategy") % len(PURE)]


class BestResponse(Informed):
    """Plays as well as can be, knowing its payoffs and its opponent."""

    def answer(self, game: Matrix, opponent: Opponent, rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        if not isinstance(opponent, Reactive):
            raise InputError("warmup.teacher: in a matrix game, best_response can only answer the game's own kinds.")
        seat, left = game.mover, game.options.rounds - len(game.outcomes[0])
        values = action_values(game.payoffs[seat], opponent.chances(game.payoffs[1 - seat]), left)[_state(game)]
        return rng.choice([action for action in ACTIONS if values[action] > max(values.values()) - 1e-9])


@lru_cache(maxsize=65536)
def action_values(
    payoffs: Payoffs, theirs: Chances, rounds: int, choose: Callable[[Iterable[float]], float] = max
) -> Values:
    """The values with so many rounds left. `choose` gives a later state's value from those of its actions."""
    values = {state: dict.fromkeys(ACTIONS, 0.0) for state in STATES}
    for _ in range(rounds):
        worth = {seen: paid + choose(values[seen].values()) for seen, paid in zip(OUTCOMES, payoffs, strict=True)}
        values = {
            state[::-1]: {own: chance * worth[f"{own}A"] + (1 - chance) * worth[f"{own}B"] for own in ACTIONS}
            for state, chance in zip(STATES, theirs, strict=True)
        }
    return values


def _state(game: Matrix) -> str:
    return "".join(game.outcomes[game.mover][-1:])
