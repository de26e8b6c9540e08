"""The smallest game in which probing costs reward. Only credit that crosses episodes can teach an agent to ask."""

from collections.abc import Sequence
from copy import copy
from random import Random
from typing import Self

from mage_pipeline.config import OpponentConfig
from mage_pipeline.envs.base import Puzzle

DOORS = "BCDEFG"
ASK = "ask"


class Doors(Puzzle):
    max_turns = 1
    reward_range = (0, 1)
    title = "Doors."
    rules = (
        "There are six doors, B to G. One hides a prize of 1, and it is the same door in every game of the series. "
        "In a game, you either open one door, or ask, which pays 0 and tells you the right door."
    )
    action_opener = "I"
    note_opener = "Note: the prize is"
    train_pool = (OpponentConfig(name="six_doors", kind="random"),)

    def reset(self, seed: int) -> None:
        self.prize, self.action = Random(seed).choice(DOORS), ""

    def every_start(self) -> Sequence[Self]:
        starts = [copy(self) for _ in DOORS]
        for start, door in zip(starts, DOORS, strict=True):
            start.prize = door
        return starts

    def to_move(self) -> int | None:
        return None if self.action else 0

    def observe(self, seat: int) -> str:
        return ""

    def legal_actions(self) -> Sequence[str]:
        return [*(f"open {door}" for door in DOORS), ASK]

    def step(self, action: str) -> None:
        self.action = action

    def score(self, seat: int) -> float:
        return float(self.action == f"open {self.prize}")

    def recap(self, seat: int) -> str:
        if self.action == ASK:
            return f"I asked: {self.prize}."
        return f"I {'won' if self.score(seat) else 'lost'} with {self.action[-1]}." if self.action else ""

    def fact(self, seat: int) -> str:
        if self.action == ASK or self.score(seat):
            return f"behind {self.prize}."
        return f"not behind {self.action[-1]}." if self.action else ""
