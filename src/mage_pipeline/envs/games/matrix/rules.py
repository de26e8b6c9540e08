"""The rules of a repeated matrix game. A player learns its payoffs only by receiving them."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from mage_pipeline.config import Section
from mage_pipeline.envs.base import Environment
from mage_pipeline.envs.games.matrix.payoffs import ACTIONS, CLASSICS, HIGHEST, OUTCOMES, generate


class Matrix(Environment):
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
    action_opener = ""
    note_opener = "Note: I get"

    def variant_name(self) -> str:
        return str(self.options.payoffs)

    def reset(self, seed: int) -> None:
        self.payoffs = CLASSICS.get(self.options.payoffs) or generate(seed)
        self.outcomes: tuple[list[str], list[str]] = ([], [])
        """The finished rounds, from each seat's side."""
        self._chosen = ""

    @property
    def mover(self) -> int:
        return len(self._chosen)

    def to_move(self) -> int | None:
        return self.mover if len(self.outcomes[0]) < self.options.rounds else None

    def observe(self, seat: int) -> str:
        return " ".join(f"{outcome}{self.pays(seat, outcome)}" for outcome in self.outcomes[seat])

    def anchor(self, seat: int) -> str:
        """The round alone, since the histories of a group's trials soon all differ."""
        return str(len(self.outcomes[seat]))

    def legal_actions(self) -> Sequence[str]:
        return [*ACTIONS]

    def step(self, action: str) -> None:
        self._chosen += action
        if len(self._chosen) == 2:
            self.outcomes[0].append(self._chosen)
            self.outcomes[1].append(self._chosen[::-1])
            self._chosen = ""

    def pays(self, seat: int, outcome: str) -> int:
        return self.payoffs[seat][OUTCOMES.index(outcome)]

    def score(self, seat: int) -> float:
        """Points per round. Stalling never pays, since the rounds that are not played count too."""
        return float(sum(self.pays(seat, outcome) for outcome in self.outcomes[seat]) / self.options.rounds)

    def recap(self, seat: int) -> str:
        return f"{self.observe(seat)}."

    def fact(self, seat: int) -> str:
        return ", ".join(f"{self.pays(seat, seen)} for {seen}" for seen in sorted({*self.outcomes[seat]})) + "."
