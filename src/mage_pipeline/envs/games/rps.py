"""Rock-paper-scissors, one throw an episode. Against a symmetric pool, only adaptation can score above 0."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, Self, get_args

from mage_pipeline.config import OpponentConfig
from mage_pipeline.config.validation import Probability
from mage_pipeline.envs.base import Environment, MixedOpponent, Move, Opponent, verdict

Throw = Literal["rock", "paper", "scissors"]
THROWS: tuple[Throw, ...] = get_args(Throw)


def after(throw: str, places: int = 1) -> str:
    """The throw further round the cycle. One place on beats it."""
    return THROWS[(THROWS.index(throw) + places) % 3]


def _favouring(favourites: Sequence[str], p: float = 1.0) -> dict[str, float]:
    """One of the favourites with probability p, and otherwise any throw."""
    favourites = favourites or THROWS
    return {throw: p * favourites.count(throw) / len(favourites) + (1 - p) / 3 for throw in THROWS}


class Biased(MixedOpponent):
    favourite: Throw = "rock"
    p: Probability = 0.85

    def odds(self, game: "RockPaperScissors", last: Sequence[Move]) -> Mapping[str, float]:
        return _favouring([self.favourite], self.p)


class TwoFavourites(MixedOpponent):
    favourites: tuple[Throw, Throw] = ("rock", "paper")
    p: Probability = 0.85

    def odds(self, game: "RockPaperScissors", last: Sequence[Move]) -> Mapping[str, float]:
        return _favouring(self.favourites, self.p)


class Cycler(MixedOpponent):
    """With probability p it goes on round the cycle. Otherwise, and at first, it throws anything."""

    remembers = True
    backwards: bool = False
    p: Probability = 1.0

    def odds(self, game: "RockPaperScissors", last: Sequence[Move]) -> Mapping[str, float]:
        places = -1 if self.backwards else 1
        return _favouring([after(move.action, places) for move in last if move.seat == game.to_move()], self.p)


class Counter(MixedOpponent):
    """Throws what beats the other player's last throw."""

    remembers = True

    def odds(self, game: "RockPaperScissors", last: Sequence[Move]) -> Mapping[str, float]:
        return _favouring([after(move.action) for move in last if move.seat != game.to_move()])


class RockPaperScissors(Environment):
    max_turns = 1
    reward_range = (-1, 1)
    forfeit_reward = -1.0
    title = "Rock, paper, scissors."
    rules = (
        "The game is rock-paper-scissors. Both players throw once, unseen by each other. Paper beats rock, "
        "scissors beat paper and rock beats scissors. A win scores 1, a draw 0 and a loss -1."
    )
    note_opener = "Note: they like to play"

    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {
        "biased": Biased,
        **{f"{throw}_{p}": Biased(favourite=throw, p=p / 100) for p in (70, 85, 100) for throw in THROWS},
        "two_favourites": TwoFavourites,
        "cycler": Cycler,
        "cycler_backwards": Cycler(backwards=True),
        "counter": Counter,
    }
    train_pool = tuple(OpponentConfig(name=f"{throw}_85") for throw in THROWS)
    heldout_pool = (
        *(OpponentConfig(name=f"{throw}_{p}") for p in (70, 100) for throw in THROWS),
        *(
            OpponentConfig(name=name, apart=True)
            for name in ("two_favourites", "cycler", "cycler_backwards", "counter")
        ),
    )

    def reset(self, seed: int) -> None:
        self.throws: list[str] = []

    def every_start(self) -> Sequence[Self]:
        return [self]

    def to_move(self) -> int | None:
        return len(self.throws) if len(self.throws) < 2 else None

    def observe(self, seat: int) -> str:
        return ""

    def legal_actions(self) -> Sequence[str]:
        return THROWS

    def step(self, action: str) -> None:
        self.throws.append(action)

    def score(self, seat: int) -> float:
        if self.to_move() is not None:
            return 0.0
        mine, theirs = self.throws[seat], self.throws[1 - seat]
        return float((mine == after(theirs)) - (theirs == after(mine)))

    def recap(self, seat: int) -> str:
        return f"I played {self.throws[seat]}, they played {self.throws[1 - seat]}. {verdict(self.score(seat))}"

    def fact(self, seat: int) -> str:
        return f"{self.throws[1 - seat]}."
