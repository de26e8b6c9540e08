"""The update's useful arithmetic per second, as a share of what the machine reaches in one large matrix product."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch

from benchmarks.timing import fresh_policy, kuhn, learn, sample, seconds
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.training.scoring import plan_packs
from mage_pipeline.training.executor import local_team
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.cpu import onednn_product
from mage_pipeline.models.tree import PrefixTree
from mage_pipeline.storage.tables import CreditedStep

_ROUNDS = 5


def measure(model: ModelConfig) -> dict[str, Any]:
    experiment = kuhn(model)
    settings = experiment.settings.changed(train={"gradient_checkpointing": False})
    policy = fresh_policy(settings)
    steps = sample(experiment, policy)
    flops = useful_flops(policy, steps, settings.train.pack_tokens)
    learn(settings, policy, steps)  # To warm up.
    peaks, rates = [matmul_rate(policy)], []
    for _ in range(_ROUNDS):
        rates.append(flops / seconds(partial(learn, settings, policy, steps)))
        peaks.append(matmul_rate(policy))
    shares = [2 * rate / (before + after) for rate, before, after in zip(rates, peaks, peaks[1:], strict=False)]
    detail = {"gigaflops": median(rates) / 1e9, "matmul_gigaflops": median(peaks) / 1e9, "shares": shares}
    return {"matmul_share": median(shares), "matmul_share_detail": detail}


def matmul_rate(policy: Policy, repeats: int = 20) -> float:
    """By the faster of torch's libraries, whichever the update uses."""
    size = 8192 if policy.device.type == "cuda" else 2048
    left, right, out = torch.randn(3, size, size, dtype=policy.dtype, device=policy.device)
    products: list[Callable[[], Any]] = [partial(torch.mm, left, right, out=out)]
    if policy.fuses and torch.backends.mkldnn.is_available():
        products.append(partial(onednn_product, left, right))

    def rate(product: Callable[[], Any]) -> float:
        product()
        return float(repeats * 2 * size**3 / sum(seconds(product) for _ in range(repeats)))

    return max(map(rate, products))


def useful_flops(policy: Policy, steps: list[CreditedStep], pack_tokens: int) -> int:
    """Two for each multiply-add that the mathematics needs. Masked pairs and logits count for nothing."""
    nodes = pairs = predicting = last_pairs = 0
    for indices in plan_packs(policy, steps, pack_tokens, local_team(policy, False).size):
        tree, spots = PrefixTree(), set[int]()
        for step in (steps[index] for index in indices):
            spots.update(tree.path(tree.add([*step.prompt_ids, *step.reply_ids[:-1]]))[-len(step.reply_ids) :])
        nodes, pairs = nodes + len(tree), pairs + len(tree) + sum(tree.depths)
        predicting, last_pairs = predicting + len(spots), last_pairs + sum(tree.depths[node] + 1 for node in spots)
    config, layers = policy.model.config, policy.layers()
    *earlier, last = layers
    # Of a node that predicts no token, the last layer needs only the key and the value.
    for_all = [*earlier, last.get_submodule("self_attn.k_proj"), last.get_submodule("self_attn.v_proj")]
    products = (nodes - predicting) * _per_node(for_all) + predicting * _per_node(layers)
    attention = 6 * config.num_attention_heads * config.head_dim * (pairs * len(earlier) + last_pairs)
    return int(2 * (products + attention))


def _per_node(modules: Sequence[torch.nn.Module]) -> int:
    """A frozen weight takes part in two products, forward and back. A trained one has a third, for its own gradient."""
    weights = (weight for module in modules for weight in module.parameters() if weight.ndim == 2)
    return sum((3 if weight.requires_grad else 2) * weight.numel() for weight in weights)
