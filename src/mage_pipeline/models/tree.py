"""Token sequences merged by their common prefixes, so that each distinct token is computed once."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count
from operator import ne

import numpy as np
from numpy.typing import NDArray

from mage_pipeline.models.tokenizer import Tokens

ROOT = -1
Nodes = NDArray[np.int64]

_STRIDE = 16
"""A prefix that the tree holds already is followed so many tokens at a time."""


class PrefixTree:
    """Nodes are numbered as they are added, so a parent always comes before its children."""

    def __init__(self) -> None:
        self.tokens, self.parents, self.depths = array("q"), array("q"), array("q")
        self._branches: dict[tuple[int, int], int] = {}
        """By parent and token, the first of the nodes that were added together. The others follow it in number."""
        self._strides: dict[tuple[int, Tokens], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Tokens, node: int = ROOT) -> int:
        """Continue from `node` with `tokens`, and return the last node."""
        whole = len(tokens) - len(tokens) % _STRIDE
        for start in range(0, whole, _STRIDE):
            stride = node, tokens[start : start + _STRIDE]
            node = self._strides.get(stride) or self._strides.setdefault(stride, self._walk(*stride))
        return self._walk(node, tokens[whole:])

    def _walk(self, node: int, tokens: Tokens) -> int:
        size = len(self.tokens)
        for done, token in enumerate(tokens):
            if node + 1 < size and self.tokens[node + 1] == token and self.parents[node + 1] == node:
                node += 1
            elif (child := self._branches.setdefault((node, token), size)) < size:
                node = child
            else:
                return self._grow(node, tokens[done:])[-1]
        return node

    def add_sorted(self, sequences: Iterable[Tokens]) -> Iterator[list[int]]:
        """Fill an empty tree from sequences in sorted order. Yields the nodes of each, in one list that changes."""
        previous, path = Tokens(), list[int]()
        for sequence in sequences:
            del path[_common(previous, previous := sequence) :]
            if len(path) < len(sequence):
                path += self._grow(path[-1] if path else ROOT, sequence[len(path) :])
            yield path

    def _grow(self, node: int, tokens: Tokens) -> range:
        added, depth = (
            range(len(self.tokens), len(self.tokens) + len(tokens)),
            self.depths[node] + 1 if node >= 0 else 0,
        )
        self.tokens.extend(tokens)
        self.parents.append(node)
        self.parents.extend(added[:-1])
        self.depths.extend(range(depth, depth + len(tokens)))
        return added

    def lineages(self, nodes: Nodes, length: int) -> Nodes:
        """[node, length]: each node, its parent, and so on. Places past the root hold 0."""
        parents, rows = np.asarray(self.parents), np.empty((length, len(nodes)), np.int64)
        for row in rows:
            row[:], nodes = nodes, parents[nodes]
        return np.where(np.arange(length) <= np.asarray(self.depths)[rows[0], None], rows.T, 0)

    def last_descendants(self) -> Nodes:
        """For each node, the last one below it. If sequences were added in sorted order, so are all between the two."""
        last = list(range(len(self) + 1))  # The root has the spare place.
        for node in reversed(range(len(self))):
            if last[node] > last[parent := self.parents[node]]:
                last[parent] = last[node]
        return np.array(last[:-1])

    def runs(self, nodes: Nodes) -> Nodes:
        """The places in `nodes` at which each unbranched run starts, and then their length."""
        forks = np.asarray(self.parents)[nodes[1:]] != nodes[:-1]
        return np.concatenate([[0], forks.nonzero()[0] + 1, [len(nodes)]])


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
    """The length of their common prefix."""
    if right[: len(left)] == left:  # As when a prompt grows from turn to turn.
        return len(left)
    start, shorter = 0, min(len(left), len(right))
    for stride in (16 * _STRIDE, _STRIDE):
        while start + stride <= shorter and left[start : start + stride] == right[start : start + stride]:
            start += stride
    return next(compress(count(start), map(ne, left[start:], right[start:])), shorter)
