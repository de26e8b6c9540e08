"""Sokoban: push every box onto a target."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from math import ceil
from random import Random
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from mage_pipeline.config import OpponentConfig, Section
from mage_pipeline.envs.base import Family, Move, Opponent, Puzzle
from mage_pipeline.envs.reading import plain
from mage_pipeline.envs.seeds import suits
from mage_pipeline.errors import InputError

Cells = frozenset[int]
Position = tuple[int, Cells]
"""The player and the boxes."""

_MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_PER_TURN = 3
_ACTIONS = tuple(", ".join(moves) for count in range(_PER_TURN) for moves in product(_MOVES, repeat=count + 1))


class Rooms(Family):
    boxes: int = Field(2, ge=1, le=4)


class Solver(Opponent):
    """Takes a shortest way. It can be the teacher, or a yardstick."""

    moves: int = Field(_PER_TURN, ge=1, le=_PER_TURN)
    """How many it makes in a turn."""

    def act(self, game: "Sokoban", rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        position, distances, moves = (game.player, game.boxes), game.room.solvable, list[str]()
        while len(moves) < self.moves and (left := distances[position]):
            moves.append(rng.choice([move for move in _MOVES if distances.get(game.after(position, move)) == left - 1]))
            position = game.after(position, moves[-1])
        return ", ".join(moves)


class Sokoban(Puzzle):
    class Options(Section):
        size: int = Field(6, ge=5, le=8)
        shortest: PositiveInt = 5
        longest: PositiveInt = 21
        view: Literal["map", "places"] = "map"
        """`places` lists what is where, such as `box:2,3`, which a model from scratch reads far sooner."""

        @model_validator(mode="after")
        def _check_range(self) -> Self:
            if self.shortest > self.longest:
                raise ValueError("shortest should not exceed longest.")
            return self

    can_run_out = True
    reward_range = (0, 10)
    lists_actions = False
    title = "Sokoban. # wall, - floor, . target, $ box, * box on a target, @ me, + me on a target."
    rules = (
        "The game is Sokoban. On the map, # is a wall, - is floor, . is a target, $ is a box, * is a box on a target, "
        "@ is you and + is you on a target. Walk into a box to push it onto a free cell. You cannot pull. "
        "You win when every box is on a target, and the game ends early if that has become impossible. Each move costs "
        "a little. A turn is one to three of the moves up, down, left and right, with commas between them."
    )
    action_opener = "I move"

    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {
        "solver": Solver,
        "rooms": Rooms,
        **{name: Rooms(boxes=boxes) for boxes, name in enumerate(("one_box", "two_boxes", "three_boxes"), 1)},
    }
    train_pool = (OpponentConfig(name="two_boxes"),)
    heldout_pool = (OpponentConfig(name="one_box"), OpponentConfig(name="three_boxes"))

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        self.max_turns = max(7, ceil(self.options.longest / _PER_TURN))

    def reset(self, seed: int) -> None:
        options = self.options
        self.room = make_room(seed, options.size, self.family.boxes, options.shortest, options.longest)
        self.player, self.boxes = self.room.start
        self.moves: list[str] = []
        self._start = self.observe(0)

    def to_move(self) -> int | None:
        return None if self.succeeded(0) or (self.player, self.boxes) not in self.room.solvable else 0

    def observe(self, seat: int) -> str:
        size, inner = self.options.size, range(1, self.options.size - 1)
        if self.options.view == "map":
            return "\n".join(
                " ".join(self._symbol(row * size + column) for column in range(size)) for row in range(size)
            )
        walls = {row * size + column for row, column in product(inner, inner)} - self.room.floor
        things = {"wall": walls, "target": self.room.targets, "box": self.boxes, "me": {self.player}}
        return " ".join(
            f"{name}:{cell // size},{cell % size}" for name, cells in things.items() for cell in sorted(cells)
        )

    def legal_actions(self) -> Sequence[str]:
        return _ACTIONS

    def read_action(self, text: str) -> str | None:
        moves = plain(text).replace(",", " ").split()
        return ", ".join(moves) if 0 < len(moves) <= _PER_TURN and {*moves} <= {*_MOVES} else None

    def step(self, action: str) -> None:
        for move in action.split(", "):
            if self.to_move() is not None:
                self.moves.append(move)
                self.player, self.boxes = self.after((self.player, self.boxes), move)

    def score(self, seat: int) -> float:
        placed = len(self.boxes & self.room.targets) - len(self.room.start[1] & self.room.targets)
        return round(placed + 10 * self.succeeded(seat) - 0.1 * len(self.moves), 1)

    def succeeded(self, seat: int) -> bool:
        return self.boxes == self.room.targets

    def recap(self, seat: int) -> str:
        ending = "I won." if self.succeeded(seat) else "A box is stuck." if self.to_move() is None else ""
        moves = ", ".join(self.moves) or "nowhere"
        return f"The room was:\n{self._start}\nI moved {moves}, which left:\n{self.observe(seat)}\n{ending}".strip()

    def fact(self, seat: int) -> str:
        return f"starting with {self.moves[0]} {'worked' if self.succeeded(seat) else 'failed'}." if self.moves else ""

    def after(self, position: Position, move: str) -> Position:
        (player, boxes), stride = position, _MOVES[move][0] * self.options.size + _MOVES[move][1]
        ahead, beyond = player + stride, player + 2 * stride
        if ahead in boxes and beyond in self.room.floor - boxes:
            boxes = boxes - {ahead} | {beyond}
        return ahead if ahead in self.room.floor - boxes else player, boxes

    def _symbol(self, cell: int) -> str:
        symbols = (
            "##"
            if cell not in self.room.floor
            else "@+"
            if cell == self.player
            else "$*"
            if cell in self.boxes
            else "-."
        )
        return symbols[cell in self.room.targets]


_WALL_SHARE, _ATTEMPTS = 0.2, 2000


class Room(NamedTuple):
    floor: Cells
    targets: Cells
    start: Position
    solvable: dict[Position, int]
    """Every position that can still be won, with the moves that it takes."""


@lru_cache(maxsize=512)  # A group shares its room, and a trial replays it.
def make_room(seed: int, size: int, boxes: int, shortest: int, longest: int) -> Room:
    rng, inner = Random(seed), range(1, size - 1)
    for _ in range(_ATTEMPTS):
        cells = [row * size + column for row in inner for column in inner if rng.random() > _WALL_SHARE]
        floor, targets = frozenset(cells), frozenset(rng.sample(cells, min(boxes, len(cells))))
        if not suits(seed, cells, sorted(targets)):
            continue
        solvable = _search_backwards(floor, targets, size)
        starts = [state for state, moves in solvable.items() if shortest <= moves <= longest and not state[1] & targets]
        if starts:
            return Room(floor, targets, rng.choice(starts), solvable)
    raise InputError(f"env.options: no room of size {size} with {boxes} boxes took {shortest} to {longest} moves.")


def _search_backwards(floor: Cells, targets: Cells, size: int) -> dict[Position, int]:
    queue = [(player, targets) for player in sorted(floor - targets)]
    distances = dict.fromkeys(queue, 0)
    for position in queue:
        for earlier in _undo(position, floor, size):
            if earlier not in distances:
                distances[earlier] = distances[position] + 1
                queue.append(earlier)
    return distances


def _undo(position: Position, floor: Cells, size: int) -> Iterator[Position]:
    player, boxes = position
    for stride in (-size, size, -1, 1):
        if (behind := player - stride) in floor and behind not in boxes:
            yield behind, boxes
            if player + stride in boxes:
                yield behind, boxes ^ {player + stride, player}
