from random import Random

import numpy as np
import pytest
import torch
from support import make_policy, shake

from mage_pipeline.config.sections import LoraConfig
from mage_pipeline.models.attention import TreeCache, split_into_blocks
from mage_pipeline.models.passes import cached_states, tree_states
from mage_pipeline.models.tree import PrefixTree

EVERY_LAYER = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def grow(prompt, replies, length):
    rng, tree = Random(0), PrefixTree()
    start = rng.choices(range(300), k=prompt)
    rows = [(*start, first, *rng.choices(range(300), k=length - 1)) for first in range(replies)]
    return tree, rows, [tree.add(row) for row in rows]


@pytest.mark.parametrize("shape", [(5, 3, 400), (300, 9, 70), (150, 2, 150), (1, 200, 2)])
@pytest.mark.parametrize(("family", "config", "every"), [("qwen3", {}, 1), ("mistral", {"sliding_window": 50}, 3)])
def test_blocks_and_the_cache_give_the_states_and_gradients_of_plain_rows(shape, family, config, every):
    policy, (tree, rows, ends) = make_policy(family, **config), grow(*shape)
    policy.new_adapter(LoraConfig(modules=EVERY_LAYER), seed=0)
    shake(policy, seed=1)
    for name, weight in policy.model.named_parameters():
        if "norm" in name:  # They start at 1, which would hide a slip.
            weight.uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(len(name)))
    plain = policy.model.base_model(torch.tensor(rows)).last_hidden_state.flip(1)[:, ::every].flatten(0, 1)
    wanted, cache = tree.lineages(np.array(ends), len(rows[0]))[:, ::every].flatten(), TreeCache()
    cache.tree, packed = tree, tree_states(policy, tree, wanted)
    assert torch.allclose(packed, plain, atol=1e-4)
    with torch.no_grad():
        assert torch.allclose(cached_states(policy, cache, wanted, pack_tokens=97), plain, atol=1e-4)
    weights = list(policy.trainable().values())
    ours, theirs = (torch.autograd.grad(output.sin().sum(), weights) for output in (packed, plain))
    assert all((left - right).norm() < 1e-4 * right.norm() for left, right in zip(ours, theirs, strict=True))


@torch.no_grad()
def test_a_cache_that_grows_gives_the_states_of_new_and_old_nodes():
    policy, rows, cache = make_policy(), grow(40, 3, 30)[1], TreeCache()
    plain = policy.model.base_model(torch.tensor(rows)).last_hidden_state
    for length in (45, 70, 50):
        wanted = [cache.tree.add(rows[row][:length]) for row in (2, 0, 2)]
        assert torch.allclose(cached_states(policy, cache, wanted, 16), plain[[2, 0, 2], length - 1], atol=1e-4)


@pytest.mark.parametrize("shape", [(4096, 8, 8000), (500, 8, 8000), (4096, 64, 300), (200, 64, 1000)])
def test_attention_costs_little_more_than_the_pairs_that_must_meet(shape):
    tree = grow(*shape)[0]
    blocks = list(split_into_blocks(tree, np.arange(len(tree))))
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
    assert torch.allclose(tree_states(policy, tree, ends), plain, atol=1e-4)


@pytest.mark.parametrize("modules", [["embed_tokens", "v_proj"], ["gate_proj"], ["k_proj"]])
def test_an_adapter_gets_its_gradient_whichever_layers_it_sits_on(modules):
    policy, (tree, rows, ends) = make_policy(), grow(40, 2, 9)
    policy.new_adapter(LoraConfig(modules=modules), seed=0)
    shake(policy, seed=1)
    plain = policy.model.base_model(torch.tensor(rows)).last_hidden_state[:, -1]
    packed, weights = tree_states(policy, tree, ends), list(policy.trainable().values())
    ours, theirs = (torch.autograd.grad(output.sin().sum(), weights) for output in (packed, plain))
    assert all((left - right).norm() < 1e-4 * right.norm() for left, right in zip(ours, theirs, strict=True))


def test_masks_are_row_major_as_the_fast_gpu_kernels_need():
    tree = grow(200, 64, 30)[0]
    masks = [block.visible for block in split_into_blocks(tree, np.arange(len(tree)), device="cuda")]
    assert len(masks) > 2
    assert all(mask.flags.c_contiguous for mask in masks)


def test_without_gradients_no_kernel_gets_keys_that_heads_share(monkeypatch):
    """torch 2.13 misreads those on CUDA."""
    strides, (tree, _, ends) = [], grow(20, 5, 9)

    def attend(query, key, value, *rest, **options):
        strides.extend([key.stride(1), value.stride(1)])
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, *rest, **options)

    monkeypatch.setattr("mage_pipeline.models.attention.scaled_dot_product_attention", attend)
    with torch.no_grad():
        tree_states(make_policy("qwen3"), tree, ends)
    assert min(strides) > 0
