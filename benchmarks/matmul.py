"""The update's useful arithmetic per second, as a share of what the machine reaches in one large matrix product."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from statistics import fmean, median
from typing import Any, NamedTuple

import torch

from benchmarks.timing import fresh_policy, kuhn, learn, sample, seconds
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.scoring import Sample, pack_samples, visible_tokens
from mage_pipeline.models.tree import PrefixTree

_ROUNDS, _PRODUCTS_TIMED = 5, 20


class Flops(NamedTuple):
    """Floating-point operations, two for each multiply-add."""

    weights: int
    attention: int


def measure(model: ModelConfig) -> dict[str, Any]:
    """Each update is set against the large product just before and after it, in case the machine's speed drifts."""
    experiment = kuhn(model)
    settings = experiment.settings.changed(train={"gradient_checkpointing": False})
    policy = fresh_policy(settings)
    steps = sample(experiment, policy)
    flops = sum(useful_flops(policy, steps, settings.train.pack_tokens))
    learn(settings, policy, steps)  # To warm up.
    size = 8192 if policy.device.type == "cuda" else 2048
    peaks, rates = [peak_rate(policy, size)], []
    for _ in range(_ROUNDS):
        rates.append(flops / seconds(partial(learn, settings, policy, steps)))
        peaks.append(peak_rate(policy, size))
    shares = [rate / fmean(around) for rate, around in zip(rates, pairwise(peaks), strict=True)]
    detail = {"gigaflops": median(rates) / 1e9, "matmul_gigaflops": median(peaks) / 1e9, "shares": shares}
    return {"matmul_share": median(shares), "matmul_share_detail": detail}


def peak_rate(policy: Policy, size: int) -> float:
    """The operations per second of a large matrix product, by the faster of torch's default library and oneDNN."""
    left, right, out = torch.randn(3, size, size, dtype=policy.dtype, device=policy.device)
    products: list[Callable[[], Any]] = [partial(torch.mm, left, right, out=out)]
    if (policy.device.type, policy.dtype) == ("cpu", torch.float32) and torch.backends.mkldnn.is_available():
        products.append(partial(torch.ops.mkldnn._linear_pointwise, left, right, None, "none", [], ""))

    def rate(product: Callable[[], Any]) -> float:
        product()  # To warm up.
        return 2 * size**3 / fmean(seconds(product) for _ in range(_PRODUCTS_TIMED))

    return max(map(rate, products))


def useful_flops(policy: Policy, steps: Sequence[Sample], pack_tokens: int | None) -> Flops:
    """The arithmetic of an update's forward and backward passes over its prefix trees.

    Logits and masked pairs of tokens are left out. So is the last layer's work on a token that predicts no reply
    token, apart from its key and value: the gradient does not need it.
    """
    nodes = pairs = predicting_nodes = predicting_pairs = 0
    for pack in pack_samples(policy, steps, pack_tokens):
        tree, predicting = PrefixTree(), set[int]()
        for step in pack.samples:
            context = visible_tokens(step)
            predicting.add(node := tree.add(context[: len(step.prompt_ids)]))
            for token in context[len(step.prompt_ids) :]:
                predicting.add(node := tree.add((token,), node))
        nodes += len(tree)
        pairs += sum(depth + 1 for depth in tree.depths)
        predicting_nodes += len(predicting)
        predicting_pairs += sum(tree.depths[node] + 1 for node in predicting)
    config, (*earlier, last) = policy.model.config, policy.layers()
    key_and_value = [last.get_submodule("self_attn.k_proj"), last.get_submodule("self_attn.v_proj")]
    weights = (
        nodes * _flops_per_token(earlier)
        + predicting_nodes * _flops_per_token([last])
        + (nodes - predicting_nodes) * _flops_per_token(key_and_value)
    )
    per_pair = 2 * 6 * config.num_attention_heads * config.head_dim  # Two products forward, and four back.
    return Flops(weights, per_pair * (pairs * len(earlier) + predicting_pairs))


def _flops_per_token(modules: Sequence[torch.nn.Module]) -> int:
    """A frozen weight takes part in two products, forward and back. A trained one has a third, for its own gradient."""
    weights = (weight for module in modules for weight in module.parameters() if weight.ndim == 2)
    return 2 * sum((3 if weight.requires_grad else 2) * weight.numel() for weight in weights)
