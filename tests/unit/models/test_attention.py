from random import Random

import pytest
import torch
from support import make_policy, shake

from mage_pipeline.config.sections import LoraConfig
from mage_pipeline.models.attention import TreeCache, split_into_blocks
from mage_pipeline.models.passes import tree_states
from mage_pipeline.models.tree import PrefixTree

EVERY_LAYER = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def grow(prompt, replies, length):
    rng, tree = Random(0), PrefixTree()
    start = rng.choices(range(300), k=prompt)
    rows = [[*start, first, *rng.choices(range(300), k=length - 1)] for first in range(replies)]
    return tree, rows, [tree.add(row) for row in rows]


@pytest.mark.parametrize("shape", [(5, 3, 400), (300, 9, 70), (150, 2, 150), (1, 200, 2)])
@pytest.mark.parametrize("chunk", [None, 97])
def test_blocks_give_the_states_and_gradients_of_plain_rows(shape, chunk):
    policy, (tree, rows, ends) = make_policy("qwen3"), grow(*shape)
    policy.new_adapter(LoraConfig(modules=EVERY_LAYER), seed=0)
    shake(policy, seed=1)
    for name, weight in policy.model.named_parameters():
        if "norm" in name:  # They start at 1, which would hide a slip.
            weight.uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(len(name)))
    plain, nodes = policy.model.base_model(torch.tensor(rows)).last_hidden_state, range(len(tree))
    if chunk:
        cache, spans = TreeCache(len(tree)), [nodes[at : at + chunk] for at in nodes[::chunk]]
        with torch.no_grad():
            states = torch.cat([tree_states(policy, tree, span, span, cache) for span in spans])
    else:
        states = tree_states(policy, tree, nodes, nodes)
    packed = states[torch.tensor([tree.path(end) for end in ends])]
    assert torch.allclose(packed, plain, atol=1e-4)
    if not chunk:
        weights = list(policy.trainable().values())
        ours, theirs = (torch.autograd.grad(output.sin().sum(), weights) for output in (packed, plain))
        assert all((left - right).norm() < 1e-4 * right.norm() for left, right in zip(ours, theirs, strict=True))


def test_a_pass_that_wants_no_state_still_fills_the_cache():
    policy, (tree, rows, ends) = make_policy(), grow(40, 3, 9)
    cache, wanted = TreeCache(len(tree)), [ends[2], ends[0], ends[2]]
    with torch.no_grad():
        assert len(tree_states(policy, tree, range(30), [], cache)) == 0
        states = tree_states(policy, tree, range(30, len(tree)), wanted, cache)
        plain = policy.model.base_model(torch.tensor(rows)).last_hidden_state[[2, 0, 2], -1]
    assert torch.allclose(states, plain, atol=1e-4)


@pytest.mark.parametrize("shape", [(4096, 8, 8000), (500, 8, 8000), (4096, 64, 300), (200, 64, 1000)])
def test_attention_costs_little_more_than_the_pairs_that_must_meet(shape):
    tree = grow(*shape)[0]
    blocks = list(split_into_blocks(tree, 0, len(tree)))
    causal = sum(len(block.keys) ** 2 / 2 for block in blocks if block.visible is None)
    masked = sum(block.visible.size for block in blocks if block.visible is not None)
    assert sum(block.size for block in blocks) == len(tree)
    assert causal + masked < 2 * sum(tree.depths)
    assert masked == 0 or shape[2] < shape[0]  # Long replies need no mask at all.


@pytest.mark.parametrize(("architecture", "config"), [("qwen2", {}), ("llama", {"hidden_act": "gelu"})])
def test_other_biases_and_activations_give_the_states_of_plain_rows(architecture, config):
    policy, (tree, rows, ends) = make_policy(architecture, **config), grow(40, 2, 9)
    assert policy.packs
    plain = policy.model.base_model(torch.tensor(rows)).last_hidden_state[:, -1]
    assert torch.allclose(tree_states(policy, tree, range(len(tree)), ends), plain, atol=1e-4)


@pytest.mark.parametrize("modules", [["embed_tokens", "v_proj"], ["gate_proj"], ["k_proj"]])
def test_an_adapter_gets_its_gradient_whichever_layers_it_sits_on(modules):
    policy, (tree, rows, ends) = make_policy(), grow(40, 2, 9)
    policy.new_adapter(LoraConfig(modules=modules), seed=0)
    shake(policy, seed=1)
    plain = policy.model.base_model(torch.tensor(rows)).last_hidden_state[:, -1]
    packed, weights = tree_states(policy, tree, range(len(tree)), ends), list(policy.trainable().values())
    ours, theirs = (torch.autograd.grad(output.sin().sum(), weights) for output in (packed, plain))
    assert all((left - right).norm() < 1e-4 * right.norm() for left, right in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(
    ("device", "dtype", "plain"),
    [("cpu", torch.float32, True), ("cpu", torch.bfloat16, False), ("cuda", torch.float32, False)],
)
def test_only_float32_on_a_cpu_attends_by_plain_products(device, dtype, plain):
    tree = grow(20, 8, 9)[0]
    assert {block.plain for block in split_into_blocks(tree, 0, len(tree), device, dtype)} == {plain}
