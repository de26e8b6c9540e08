"""Sokoban rooms, made by pulling boxes off their targets. A cell is its row times the size, plus its column."""

from collections.abc import Iterator
from functools import lru_cache
from random import Random
from typing import NamedTuple

from mage_pipeline.envs.seeds import suits
from mage_pipeline.errors import InputError

Cells = frozenset[int]
Position = tuple[int, Cells]
"""The player and the boxes."""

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
