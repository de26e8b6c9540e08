"""The rules of the repeated prisoner's dilemma, with Axelrod's payoffs."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

from mage_pipeline.config import Section
from mage_pipeline.envs.base import Environment

ACTIONS = {"C": "cooperate", "D": "defect"}
PAYOFFS = {"CC": 3, "CD": 0, "DC": 5, "DD": 1}
"""What a round pays the player whose move comes first."""
_MOVES = {action: move for move, action in ACTIONS.items()}


class Dilemma(Environment):
    class Options(Section):
        rounds: int = Field(10, ge=1, le=1000)

    reward_range = (0, 5)
    title = "Prisoner's dilemma, with my move first in each round."
    rules = (
        "The game is the repeated prisoner's dilemma. In each round, both players cooperate (C) or defect (D), unseen "
        "by each other. Two who cooperate get 3 each, and two who defect 1 each. One who defects alone gets 5, and the "
        "other 0. Earn all that you can, whatever the other earns. The record 2/10:CD means that in round 2 of 10 you "
        "cooperated and they defected."
    )
    action_opener = ""
    note_opener = "Note: they"

    def reset(self, seed: int) -> None:
        self.seed, self.moves, self._chosen = seed, ["", ""], ""
        """Each seat's moves in the finished rounds are letters of one text."""
        self._points = [0, 0]
        self._records: tuple[list[str], list[str]] = ([], [])
        self.states: dict[int, Any] = {}
        """By seat, what a scripted player keeps from round to round."""

    @property
    def mover(self) -> int:
        return len(self._chosen)

    def to_move(self) -> int | None:
        return self.mover if len(self.moves[0]) < self.options.rounds else None

    def observe(self, seat: int) -> str:
        return " ".join(self._records[seat])

    def anchor(self, seat: int) -> str:
        """The round alone, since the histories of a group's trials soon all differ."""
        return str(len(self.moves[seat]))

    def legal_actions(self) -> Sequence[str]:
        return [*_MOVES]

    def step(self, action: str) -> None:
        self._chosen += _MOVES[action]
        if len(self._chosen) == 2:
            for seat, pair in enumerate((self._chosen, self._chosen[::-1])):
                self.moves[seat] += pair[0]
                self._points[seat] += PAYOFFS[pair]
                self._records[seat].append(f"{len(self.moves[seat])}/{self.options.rounds}:{pair}")
            self._chosen = ""

    def score(self, seat: int) -> float:
        """Points per round. Stalling never pays, since the rounds that are not played count too."""
        return float(self._points[seat] / self.options.rounds)

    def recap(self, seat: int) -> str:
        return f"{self.observe(seat)} for {self._points[seat]}."

    def fact(self, seat: int) -> str:
        own, theirs = self.moves[seat], self.moves[1 - seat]
        answers = [answer for move, answer in zip(own, theirs[1:], strict=False) if move == "D"]
        return f"defected {theirs.count('D')} times, {answers.count('D')} of them right after my {len(answers)}."

    def metrics(self, seat: int) -> Mapping[str, float]:
        shares = [moves.count("C") / self.options.rounds for moves in self.moves]
        return {"cooperation": shares[seat], "their_cooperation": shares[1 - seat]}
