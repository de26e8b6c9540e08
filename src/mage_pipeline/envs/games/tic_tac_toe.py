"""Tic-tac-toe. An action is `row,column`, counted from 1."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import ClassVar

from pydantic import field_validator

from mage_pipeline.config import OpponentConfig
from mage_pipeline.envs.adapters.openspiel import Mcts, SpielEnvironment
from mage_pipeline.envs.base import Move, Opponent, verdict
from mage_pipeline.envs.reading import read_cell

_ORDERS = ("402681357", "026841357", "135740268", "048261357", "246081357", "862047531")


class Preference(Opponent):
    """Takes the first free cell of its list. Cells run from 0 to 8, by rows."""

    order: tuple[int, ...] = tuple(range(9))

    @field_validator("order")
    @classmethod
    def _check_order(cls, order: tuple[int, ...]) -> tuple[int, ...]:
        if sorted(order) != list(range(9)):
            raise ValueError("should list each cell from 0 to 8 once.")
        return order

    def act(self, game: "TicTacToe", rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        return game.action_name(min(game.state.legal_actions(), key=self.order.index))


_PREFERENCES = {f"preference_{n}": Preference(order=tuple(map(int, order))) for n, order in enumerate(_ORDERS, 1)}


class TicTacToe(SpielEnvironment):
    spiel_name = "tic_tac_toe"
    payoff_scale = 10.0
    max_turns = 8
    reward_range = (-10, 10)
    forfeit_reward = -10.0
    title = "Tic-tac-toe. A move is row,column."
    rules = (
        "The game is tic-tac-toe on a 3 by 3 board. X moves first, and players take turns to mark a free cell, shown "
        "as a dot. Three marks in a row, column or diagonal win, and a full board without them is a draw. "
        "A move is written as row,column, both counted from 1."
    )
    note_opener = "Note: they like to play"

    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {
        "mcts": Mcts,
        "mcts_100": Mcts(simulations=100),
        "mcts_1000": Mcts(simulations=1000),
        "preference": Preference,
        **_PREFERENCES,
    }
    train_pool = (
        OpponentConfig(name="mcts_100", weight=8),
        *(OpponentConfig(name=name) for name in _PREFERENCES),
        OpponentConfig(name="random", weight=2),
    )
    heldout_pool = (OpponentConfig(name="mcts_1000"),)

    def action_name(self, action: int) -> str:
        return f"{action // 3 + 1},{action % 3 + 1}"

    def read_action(self, text: str) -> str | None:
        action = read_cell(text, 3)
        return action if action in self.legal_actions() else None

    def observe(self, seat: int) -> str:
        rows = (" ".join(row) for row in str(self.state).upper().split())
        return "\n".join([f"I am {'XO'[seat]}.", *rows])

    def recap(self, seat: int) -> str:
        moves = (f"{'XO'[turn % 2]} {self.action_name(cell)}" for turn, cell in enumerate(self.state.history()))
        return f"I was {'XO'[seat]}. Moves: {'; '.join(moves)}. {verdict(self.score(seat))}"

    def fact(self, seat: int) -> str:
        return " then ".join(self.action_name(cell) for cell in self.state.history()[1 - seat :: 2][:2]) + "."
