"""Token sequences merged by their common prefixes, so that each distinct token is computed once."""

from collections.abc import Iterator, Sequence
from itertools import compress, count
from operator import ne

import numpy as np
from numpy.typing import NDArray

from mage_pipeline.models.tokenizer import Tokens

ROOT = -1


class PrefixTree:
    """Nodes are numbered as they are added, so a parent always comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Sequence[int], node: int = ROOT) -> int:
        """Continue from `node` with `tokens`, and return the last node."""
        for token in tokens:
            parent, node = node, self._children.setdefault((node, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.parents.append(parent)
                self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
        return node

    def path(self, node: int) -> list[int]:
        """The nodes from the root down to `node`."""
        nodes = []
        while node != ROOT:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    def mask(self, start: int = 0, end: int | None = None) -> NDArray[np.bool_]:
        """A row for each node from `start` to `end`: true at itself and its ancestors."""
        end = len(self) if end is None else end
        rows = np.zeros((end - start, end), bool)
        for row, node in zip(rows, range(start, end), strict=True):
            parent = self.parents[node]
            if parent >= start:
                row[:] = rows[parent - start]
            else:
                row[self.path(parent)] = True
            row[node] = True
        return rows


def split_into_packs(
    sequences: Sequence[Tokens], budget: int, shared: bool = True, room: int = 0
) -> Iterator[list[int]]:
    """Indices of sequences, in packs of at most `budget` tree nodes, or padded tokens where nothing is `shared`.

    Each sequence also takes `room` to grow. One that is longer than the budget gets a pack to itself and its copies.
    """
    pack: list[int] = []
    size = 0
    previous: Tokens = ()
    # In sorted order, a sequence shares most with the one before it.
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i] if shared else (len(sequences[i]),)):
        sequence = sequences[index]
        length = len(sequence) + room
        grown = size + length - _common(previous, sequence) if shared else (len(pack) + 1) * length
        if pack and grown > max(budget, size):
            yield pack
            pack, grown = [], length
        pack.append(index)
        size, previous = grown, sequence
    if pack:
        yield pack


def _common(left: Tokens, right: Tokens) -> int:
    if left == right:
        return len(left)
    return next(compress(count(), map(ne, left, right)), min(len(left), len(right)))
