"""What the library's strategies do after every history of ten rounds. `python -m experiments.tabulate` writes it."""

from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

FILE = Path(__file__).with_name("axelrod.npz")
ROUNDS, SEEDS = 10, 4


def place(theirs: str) -> int:
    """The column of a history of the other player's moves. Those that follow column n are 2n + 1 and 2n + 2."""
    return int("1" + theirs.replace("C", "0").replace("D", "1"), 2) - 1


@cache
def read_table() -> dict[str, NDArray[np.bool_]]:
    """For each strategy that the library calls quick, whether it defects: [seed, history].

    One that never plays at random has a single seed.
    """
    with np.load(FILE) as stored:
        return dict(stored)


def distinct_strategies() -> list[str]:
    """Of the strategies that make the same moves, only the first."""
    by_moves: dict[bytes, str] = {}
    for name, defects in read_table().items():
        by_moves.setdefault(defects.tobytes(), name)
    return [*by_moves.values()]
