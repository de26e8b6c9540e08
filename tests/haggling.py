"""A game whose actions are free text, with two roles and a secret for each."""

import re
from collections.abc import Mapping, Sequence
from random import Random
from typing import ClassVar

from pydantic import Field

from mage_pipeline.config import OpponentConfig, Section
from mage_pipeline.envs import Environment, Move, Opponent, plain

SELLER, BUYER = 0, 1


class Haggler(Opponent):
    """Wants `greed` over its limit, and `step` less each round. It leaves if an offer falls `pride` short of that."""

    greed: int = 60
    step: int = 10
    pride: int = 100

    def act(self, game: "Negotiation", rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        seat, wish = game.turn % 2, max(1, self.greed - self.step * (game.turn // 2) + rng.randint(-2, 2))
        if game.offers and game.gain(seat, game.offers[-1]) >= wish:
            return "accept"
        if game.offers and game.gain(seat, game.offers[-1]) < wish - self.pride:
            return "leave"
        return f"offer {max(0, game.limits[seat] + (wish if seat == SELLER else -wish))}"


class Whim(Opponent):
    def act(self, game: "Negotiation", rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        return "accept" if game.offers and rng.random() < 0.3 else f"offer {rng.randint(0, 120)}"


class Negotiation(Environment):
    class Options(Section):
        rounds: int = Field(4, ge=1, le=8)

    agent_seats = (BUYER,)
    title = "Haggling over a bicycle. I may offer a price, accept or leave."
    rules = (
        "A seller and a buyer take turns to name a price for a bicycle, and each has a secret limit. Write 'offer' and "
        "a whole number, 'accept' to take the last offer, or 'leave'. You score what a deal gains over your limit."
    )
    action_opener = "I"
    note_opener = "Note: they"

    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {
        "random": Whim,
        "soft": Haggler(step=20),
        "firm": Haggler(greed=30, step=0),
        "proud": Haggler(greed=40, pride=15),
        "bluffer": Haggler(greed=90, step=30),
    }
    train_pool = tuple(OpponentConfig(name=name) for name in ("soft", "firm", "proud"))
    heldout_pool = (OpponentConfig(name="bluffer"),)

    def reset(self, seed: int) -> None:
        rng = Random(seed)
        self.limits = rng.randint(20, 40), rng.randint(80, 100)
        self.offers: list[int] = []
        self.turn, self.ending = 0, ""

    def to_move(self) -> int | None:
        return None if self.ending or self.turn == 2 * self.options.rounds + 1 else self.turn % 2

    def observe(self, seat: int) -> str:
        told = (f"{'I' if turn % 2 == seat else 'They'} offered {price}." for turn, price in enumerate(self.offers))
        return " ".join([f"I {('sell', 'buy')[seat]}, and my limit is {self.limits[seat]}.", *told])

    def read_action(self, text: str) -> str | None:
        words = plain(text).removeprefix("i ")
        if words == "leave" or (words == "accept" and self.offers):
            return words
        price = re.fullmatch(r"(?:offer )?\$?([0-9]{1,3})(?: dollars)?", words)
        return f"offer {int(price[1])}" if price else None

    def step(self, action: str) -> None:
        if action.startswith("offer"):
            self.offers.append(int(action.split()[1]))
        else:
            self.ending = action
        self.turn += 1

    def gain(self, seat: int, price: int) -> int:
        return price - self.limits[SELLER] if seat == SELLER else self.limits[BUYER] - price

    def score(self, seat: int) -> float:
        return self.gain(seat, self.offers[-1]) if self.ending == "accept" else 0

    def recap(self, seat: int) -> str:
        return f"{self.observe(seat)} They {self.fact(seat)} I scored {self.score(seat):g}."

    def fact(self, seat: int) -> str:
        return f"settled at {self.offers[-1]}." if self.ending == "accept" else "made no deal."
