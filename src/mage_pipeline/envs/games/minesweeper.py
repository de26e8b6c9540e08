"""Minesweeper. The mines stay put through a trial, so a lost episode tells where one is."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import ceil
from random import Random
from typing import Any, ClassVar

from pydantic import Field, PositiveInt

from mage_pipeline.config import OpponentConfig, Section
from mage_pipeline.envs.base import Family, Opponent, Puzzle
from mage_pipeline.envs.reading import read_cell
from mage_pipeline.envs.seeds import suits
from mage_pipeline.errors import InputError

Cell = tuple[int, int]


class Fields(Family):
    mines: PositiveInt = 3


class Minesweeper(Puzzle):
    class Options(Section):
        size: int = Field(6, ge=3, le=16)

    can_run_out = True
    reward_range = (0, 10)
    lists_actions = False
    title = "Minesweeper. ? is closed, and a number counts the mines around it. A move is row,column."
    rules = (
        "The game is Minesweeper. A ? is a closed cell, and a number tells how many of the up to eight cells around "
        "it hold a mine. Opening a 0 also opens its neighbours. You win by opening every cell without a mine, and "
        "lose by opening a mine. A move is the cell to open, written as row,column, both counted from 1."
    )
    action_opener = "I open"

    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {
        "fields": Fields,
        **{f"mines_{mines}": Fields(mines=mines) for mines in (3, 4, 5)},
    }
    train_pool = (OpponentConfig(name="mines_3"),)
    heldout_pool = (OpponentConfig(name="mines_4"), OpponentConfig(name="mines_5"))

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        self.max_turns = max(7, ceil(7 * self.options.size**2 / 36))  # The paper gives 7 for 36 cells.

    def reset(self, seed: int) -> None:
        rng, self._lines = Random(seed), range(1, self.options.size + 1)
        self.cells: list[Cell] = list(product(self._lines, self._lines))
        if self.family.mines > len(self.cells) - 2:
            raise InputError(f"env.options.size: {self.family.mines} mines do not fit on this board.")
        self.clicks: list[str] = []
        self.earned = 0.0
        while True:  # The free first cell must not win at once.
            first, *mines = rng.sample(self.cells, 1 + self.family.mines)
            self.mines, self.opened = {*mines}, set[Cell]()
            self._open(first)
            if suits(seed, sorted(mines)) and not self.succeeded(0):
                break

    def to_move(self) -> int | None:
        return None if self.opened & self.mines or self.succeeded(0) else 0

    def observe(self, seat: int) -> str:
        rows = (" ".join(self._symbol((row, column)) for column in self._lines) for row in self._lines)
        return "\n".join([f"Mines: {len(self.mines)}.", *rows])

    def legal_actions(self) -> Sequence[str]:
        return [f"{row},{column}" for row, column in self.cells if (row, column) not in self.opened]

    def read_action(self, text: str) -> str | None:
        return read_cell(text, self.options.size)

    def step(self, action: str) -> None:
        row, column = map(int, action.split(","))
        before = len(self.opened)
        self.clicks.append(action)
        self._open((row, column))
        if (row, column) in self.mines:
            self.earned -= 0.1
        else:
            self.earned += 10 if self.succeeded(0) else {0: -1, 1: 0.5}.get(len(self.opened) - before, 2)

    def score(self, seat: int) -> float:
        return self.earned

    def succeeded(self, seat: int) -> bool:
        return len(self.opened - self.mines) == len(self.cells) - len(self.mines)

    def recap(self, seat: int) -> str:
        ending = "I won." if self.succeeded(seat) else "The last was a mine." if self.to_move() is None else ""
        return f"{self.observe(seat)}\nI opened {'; '.join(self.clicks) or 'nothing'}. {ending}".strip()

    def fact(self, seat: int) -> str:
        return f"{self.clicks[-1]} is {'a mine' if self.opened & self.mines else 'safe'}." if self.clicks else ""

    def _around(self, cell: Cell) -> set[Cell]:
        rows, columns = (range(max(number - 1, 1), min(number + 1, self.options.size) + 1) for number in cell)
        return {*product(rows, columns)}

    def _open(self, cell: Cell) -> None:
        waiting = [cell]
        while waiting:
            self.opened.add(cell := waiting.pop())
            if not (around := self._around(cell)) & self.mines:
                waiting += around - self.opened

    def _symbol(self, cell: Cell) -> str:
        return (
            "?" if cell not in self.opened else "*" if cell in self.mines else str(len(self._around(cell) & self.mines))
        )
