from random import Random

import pytest

from mage_pipeline.models.tree import PrefixTree, split_into_packs


def random_sequences(seed):
    rng = Random(seed)
    return [tuple(rng.choices(range(3), k=rng.randint(1, 9))) for _ in range(60)]


def prefixes(sequences):
    return {sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)}


@pytest.mark.parametrize("seed", range(5))
def test_each_prefix_is_one_node_that_sees_exactly_its_own_tokens(seed):
    tree, sequences = PrefixTree(), random_sequences(seed)
    ends = [tree.add(sequence) for sequence in sequences]
    assert len(tree) == len(prefixes(sequences))
    for sequence, end in zip(sequences, ends, strict=True):
        assert tuple(tree.tokens[node] for node in tree.mask()[end].nonzero()[0]) == sequence
        assert tree.depths[end] == len(sequence) - 1
    assert (tree.mask(start=40) == tree.mask()[40:]).all()


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("budget", [1, 20, 10_000])
def test_packs_hold_every_sequence_once_within_the_budget(budget, shared):
    sequences = random_sequences(0)
    packs = list(split_into_packs(sequences, budget, shared))
    assert sorted(index for pack in packs for index in pack) == list(range(60))
    assert (len(packs) == 1) == (budget == 10_000)
    for pack in packs:
        members = [sequences[index] for index in pack]
        longest = max(map(len, members))
        assert (len(prefixes(members)) if shared else len(members) * longest) <= max(budget, longest)
