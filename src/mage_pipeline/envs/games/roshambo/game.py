"""An episode is a match of many throws, so the agent must read its opponent within it."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from pydantic import Field, PositiveInt

from mage_pipeline.config import OpponentConfig, Section
from mage_pipeline.envs.base import Environment, Opponent, Uniform, verdict
from mage_pipeline.envs.games.roshambo.opponents import BOTS, FAMILIES, LONGEST, BestResponse, Bot, Generated, Mind
from mage_pipeline.envs.games.roshambo.strategies import payoff
from mage_pipeline.envs.games.rps import THROWS

_LETTERS = "RPS"
MET_BOTS: dict[Opponent, tuple[str, ...]] = {
    Uniform(): ("randbot",),
    Generated(family="habits"): ("rockbot", "rotatebot", "copybot"),
    Generated(family="predictors"): ("rockbot",),
}
"""The bots that each kind has been shown to play as, throw for throw."""


class Roshambo(Environment):
    class Options(Section):
        throws: int = Field(LONGEST, gt=0, le=LONGEST)
        """The length of a match."""
        training_throws: int | None = Field(None, gt=0, le=LONGEST)
        """The length of a match in training, if that differs."""
        recall: PositiveInt = 64
        """A player sees at least so many of the last throws, and fewer than twice as many."""

    forfeit_reward = -1.0
    title = "Rock, paper, scissors."
    rules = (
        "The game is a long match of rock-paper-scissors. Both players throw at once. Paper beats rock, scissors beat "
        "paper and rock beats scissors. A win scores 1, a draw 0 and a loss -1. The latest throws are listed, oldest "
        "first, each beside the one before it. RP>SR means that my rock met their paper, and then my scissors their "
        "rock. The word Behind means that I trail by 10 or more."
    )
    action_opener = ""
    note_opener = "Note: they like to play"

    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {
        **{family: Generated(family=family) for family in FAMILIES},
        "best_response": BestResponse,
        **{name: Bot(name=name) for name in BOTS},
    }
    train_pool = (
        OpponentConfig(name="habits", weight=8),
        OpponentConfig(name="predictors", weight=8),
        OpponentConfig(name="ensembles", weight=4),
        OpponentConfig(name="random"),
    )
    validation_pool = tuple(OpponentConfig(name=name) for name in FAMILIES)
    heldout_pool = tuple(OpponentConfig(name=name) for name in BOTS)

    def plays_alike(self, one: Opponent, other: Opponent) -> bool:
        return isinstance(other, Bot) and any(one == kind and other.name in MET_BOTS[kind] for kind in MET_BOTS)

    def reset(self, seed: int) -> None:
        is_training = seed % 2 == 0
        self.seed, self.seat, self.lead = seed, 0, 0
        self.length: int = (is_training and self.options.training_throws) or self.options.throws
        self.throws: tuple[list[int], list[int]] = [], []
        """Each seat's throws, without one that the other has yet to answer."""
        self.minds: dict[int, Mind] = {}
        self._words: tuple[list[str], list[str]] = [], []

    def to_move(self) -> int | None:
        return self.seat if len(self.throws[0]) < self.length else None

    def observe(self, seat: int) -> str:
        # The window moves in blocks, so that most prompts only add to the one before.
        words, recall = self._words[seat], self.options.recall
        first = max(len(words) // recall - 1, 0) * recall
        return " ".join(["Throws", *words[first:], *["Behind"] * self.is_behind(seat)])

    def legal_actions(self) -> Sequence[str]:
        return THROWS

    def step(self, action: str) -> None:
        if self.seat == 0:
            self._hidden = THROWS.index(action)
        else:
            throws = self._hidden, THROWS.index(action)
            self.lead += payoff(*throws)
            for seat in (0, 1):
                self.throws[seat].append(throws[seat])
                # A small model learns what follows what much sooner if one word holds both.
                words = self._words[seat]
                before = f"{words[-1][-2:]}>" if words else ""
                words.append(before + _LETTERS[throws[seat]] + _LETTERS[throws[1 - seat]])
        self.seat = 1 - self.seat

    def score(self, seat: int) -> float:
        return self._lead(seat) / self.length

    def recap(self, seat: int) -> str:
        return f"My score was {self._lead(seat)} after {self.length} throws. {verdict(self._lead(seat))}"

    def fact(self, seat: int) -> str:
        return f"{THROWS[max(range(3), key=self.throws[1 - seat].count)]}."

    def is_behind(self, seat: int) -> bool:
        return self._lead(seat) <= -10

    def _lead(self, seat: int) -> int:
        return -self.lead if seat else self.lead
