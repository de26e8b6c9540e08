"""What must hold for any sequences. The examples derive from each test's source, so every run sees the same ones."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mage_pipeline.models.tree import PrefixTree, split_into_packs

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
sequence_lists = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9).map(tuple), min_size=1, max_size=30)


def prefixes(sequences):
    return {sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)}


@seeded
@given(sequence_lists, st.integers(1, 9))
def test_each_prefix_is_one_node_whose_lineage_is_its_tokens(sequences, stretch):
    sequences = [tuple(token for token in sequence for _ in range(stretch)) for sequence in sequences]
    tree = PrefixTree()
    ends = [tree.add(sequence) for sequence in sequences]
    assert len(tree) == len(prefixes(sequences))
    for sequence, end, lineage in zip(sequences, ends, tree.lineages(np.array(ends), 81), strict=True):
        assert tuple(tree.tokens[node] for node in lineage[: tree.depths[end] + 1]) == sequence[::-1]


@seeded
@given(sequence_lists, st.integers(1, 100), st.booleans())
def test_packs_hold_every_sequence_once_within_the_budget(sequences, budget, shared):
    def size(members):
        return len(prefixes(members)) if shared else len(members) * max(map(len, members))

    packs = list(split_into_packs(sequences, budget, shared))
    assert sorted(index for pack in packs for index in pack) == list(range(len(sequences)))
    assert len(packs) == 1 or size(sequences) > budget
    for members in ([sequences[index] for index in pack] for pack in packs):
        assert size(members) <= max(budget, *map(len, members))
