"""Repeated games with two actions a side: generated ones to train on, and the classics to be judged on.

A player learns its payoffs only by receiving them. Its opponents answer the last round.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import product
from random import Random
from typing import ClassVar, Literal

from pydantic import Field

from mage_pipeline.config import OpponentConfig, Section
from mage_pipeline.config.validation import Probability
from mage_pipeline.envs.base import Informed, Move, Opponent
from mage_pipeline.envs.composite import Composite
from mage_pipeline.envs.games.repeated import RepeatedGame
from mage_pipeline.envs.seeds import derive, suits
from mage_pipeline.errors import InputError

ACTIONS = "AB"
OUTCOMES = ("AA", "AB", "BA", "BB")
"""A round from one player's side: its own action, and then the other's."""
HIGHEST = 5

Payoffs = tuple[int, ...]
"""What each of the `OUTCOMES` pays one player."""

CLASSICS: dict[str, tuple[Payoffs, Payoffs]] = {
    "stag_hunt": ((4, 0, 3, 2), (4, 0, 3, 2)),
    "chicken": ((3, 1, 4, 0), (3, 1, 4, 0)),
    "battle_of_the_sexes": ((3, 0, 0, 2), (2, 0, 0, 3)),
    "matching_pennies": ((4, 0, 0, 4), (0, 4, 4, 0)),
    "prisoners_dilemma": ((3, 0, 5, 1), (3, 0, 5, 1)),
}


def shape(payoffs: Payoffs) -> Payoffs:
    """How the payoffs rank the outcomes, whichever action of each player is called A."""
    ranks = [sorted({*payoffs}).index(payoff) for payoff in payoffs]
    return min(tuple(ranks[place ^ swap] for place in range(4)) for swap in range(4))


@cache
def unlike_classics() -> list[Payoffs]:
    """Every table that ranks the outcomes as no player of a classic does. One that pays all alike is no game."""
    taken = {shape(payoffs) for classic in CLASSICS.values() for payoffs in classic} | {(0, 0, 0, 0)}
    return [payoffs for payoffs in product(range(HIGHEST + 1), repeat=4) if shape(payoffs) not in taken]


def generate(seed: int) -> tuple[Payoffs, Payoffs]:
    rng = Random(seed)
    while True:
        first, second = rng.choices(unlike_classics(), k=2)
        if suits(seed, sorted((first, second))):
            return first, second


class Matrix(RepeatedGame):
    class Options(Section):
        payoffs: Literal[
            "generated", "stag_hunt", "chicken", "battle_of_the_sexes", "matching_pennies", "prisoners_dilemma"
        ] = "generated"
        rounds: int = Field(6, ge=1, le=1000)

    redeal = False
    reward_range = (0, HIGHEST)
    title = "A hidden game, with my move first in each round."
    rules = (
        "The game has several rounds. In each, both players choose A or B, unseen by each other. Both choices decide "
        "your points, from 0 to 5, by a table that you are not shown and that stays the same. Earn all that you can, "
        "whatever the other earns. The record AB3 means that you chose A, they chose B, and you got 3."
    )
    note_opener = "Note: I get"

    def variant_name(self) -> str:
        return str(self.options.payoffs)

    def reset(self, seed: int) -> None:
        self.begin(self.options.rounds)
        self.payoffs = CLASSICS.get(self.options.payoffs) or generate(seed)
        self.outcomes: tuple[list[str], list[str]] = ([], [])
        """The finished rounds, from each seat's side."""

    def observe(self, seat: int) -> str:
        return " ".join(f"{outcome}{self.pays(seat, outcome)}" for outcome in self.outcomes[seat])

    def legal_actions(self) -> Sequence[str]:
        return [*ACTIONS]

    def play_round(self, first: str, second: str) -> None:
        self.outcomes[0].append(first + second)
        self.outcomes[1].append(second + first)

    def pays(self, seat: int, outcome: str) -> int:
        return self.payoffs[seat][OUTCOMES.index(outcome)]

    def score(self, seat: int) -> float:
        """Points per round. Stalling never pays, since the rounds that are not played count too."""
        return float(sum(self.pays(seat, outcome) for outcome in self.outcomes[seat]) / self.options.rounds)

    def recap(self, seat: int) -> str:
        return f"{self.observe(seat)}."

    def fact(self, seat: int) -> str:
        return ", ".join(f"{self.pays(seat, seen)} for {seen}" for seen in sorted({*self.outcomes[seat]})) + "."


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
        seat, left = game.mover, game.rounds - game.played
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


class MatrixGame(Matrix):
    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {
        "memory_one": MemoryOne,
        "generated": Generated,
        "best_reply": BestReply,
        "best_response": BestResponse,
    }
    train_pool = (OpponentConfig(name="generated", weight=3), OpponentConfig(name="best_reply"))

    def plays_alike(self, one: Opponent, other: Opponent) -> bool:
        if isinstance(one, Generated):
            return any(self.plays_alike(member, other) for member in PURE)
        if not (isinstance(one, Reactive) and isinstance(other, Reactive)):
            return False
        # Two tables that call for opposite replies stand for the generated ones.
        tables = CLASSICS.get(self.options.payoffs, CLASSICS["matching_pennies"])
        return all(one.habit(payoffs) == other.habit(payoffs) for payoffs in tables)
