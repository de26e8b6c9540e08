"""Bargaining over a price. The agent buys, again and again, from one seller whose limit and style it must find out."""

import re
from collections.abc import Mapping, Sequence
from random import Random
from typing import ClassVar

from pydantic import Field

from mage_pipeline.config import OpponentConfig, Section
from mage_pipeline.envs import Environment, Move, Opponent, plain

BUYER, SELLER = 0, 1
WORTH = 10
"""What the bicycle is worth to the buyer, and so the highest price."""


class Seller(Opponent):
    """Asks `opening`, and after `wait` rounds comes down by `pace` in each, but never below its `limit`."""

    limit: int = 4
    opening: int = 9
    wait: int = 0
    pace: int = 1
    matches: bool = False
    """Whether it also comes down by as much as the buyer has gone up."""
    slack: int = 0
    """It takes an offer that is so much under the price that it would ask."""

    def act(self, game: "Bargaining", rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        bids = game.offers[::2]
        concession = self.pace * max(0, len(bids) - 1 - self.wait) + self.matches * max(0, bids[-1] - bids[0])
        price = max(self.limit, self.opening - concession)
        if bids[-1] >= max(self.limit, price - self.slack):
            return "accept"
        return "leave" if game.is_last_word else f"offer {price}"


STYLES = {
    "limit": {"between": [1, 7]},
    "opening": {"between": [5, 10]},
    "wait": {"between": [0, 2]},
    "pace": {"between": [0, 3]},
    "matches": {"one_of": [False, True]},
    "slack": {"one_of": [0, 1, 3, 9]},
}


class Bargaining(Environment):
    class Options(Section):
        rounds: int = Field(4, ge=1, le=8)

    agent_seats = (BUYER,)
    has_success = False
    title = "Bargaining over a bicycle."
    rules = (
        f"A buyer and a seller take turns to offer a price from 0 to {WORTH} for a bicycle. Either may accept the "
        "other's last offer, and the seller may leave. The buyer begins, and makes the final offer. In a deal, the "
        f"seller scores the price, and the buyer {WORTH} less the price. With no deal, both score 0."
    )
    action_opener = "I"
    note_opener = "Note: we"

    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {"seller": Seller}
    train_pool = (OpponentConfig(name="generated", kind="seller", options=STYLES),)

    def reset(self, seed: int) -> None:
        self.seed, self.offers, self.ending = seed, list[int](), ""

    @property
    def is_last_word(self) -> bool:
        return bool(len(self.offers) == 2 * self.options.rounds - 1)

    def to_move(self) -> int | None:
        return None if self.ending else len(self.offers) % 2

    def observe(self, seat: int) -> str:
        told = (f"{'I' if turn % 2 == seat else 'They'} offered {price}." for turn, price in enumerate(self.offers))
        return " ".join([f"I {('buy', 'sell')[seat]}.", *told])

    def legal_actions(self) -> Sequence[str]:
        offers = [] if self.is_last_word else [f"offer {price}" for price in range(WORTH + 1)]
        return offers + ["accept"] * bool(self.offers) + ["leave"] * (self.to_move() == SELLER)

    def read_action(self, text: str) -> str | None:
        words = plain(text).removeprefix("i ")
        price = re.fullmatch(r"(?:offer )?\$?([0-9]+)(?: dollars)?", words)
        return super().read_action(f"offer {price[1]}" if price else words)

    def step(self, action: str) -> None:
        if action.startswith("offer"):
            self.offers.append(int(action.split()[1]))
        else:
            self.ending = action

    def score(self, seat: int) -> float:
        return (WORTH - self.offers[-1], self.offers[-1])[seat] if self.ending == "accept" else 0

    def metrics(self, seat: int) -> Mapping[str, float]:
        return {"first offer": self.offers[0], "deal": self.ending == "accept"}

    def recap(self, seat: int) -> str:
        return f"{self.observe(seat)} We {self.fact(seat)}"

    def fact(self, seat: int) -> str:
        return f"settled at {self.offers[-1]}." if self.ending == "accept" else "made no deal."
