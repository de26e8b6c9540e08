"""Trees against plain rows in bfloat16, and the sampler against the learner.

The truth is plain rows in float32. Trees may be at most twice as far from it as plain rows in bfloat16 are.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import peft
import torch
from torch import Tensor

from benchmarks.gpu.workload import (
    LORA,
    SAMPLER_GAP,
    Row,
    Workload,
    advantages,
    as_step,
    at_most,
    random_model,
    random_policy,
    row_logprobs,
    trial_steps,
    turn_requests,
)
from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.core.learner import Learner
from mage_pipeline.core.losses import ReplyTokens
from mage_pipeline.core.types import Step
from mage_pipeline.engines import Completion, Engine, Sampling
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.models.policy import Policy


def check(workload: Workload) -> Iterator[Row]:
    policy = random_policy(workload.small, workload.device)
    steps = trial_steps(2, workload.prompt_tokens, workload.reply_tokens // 3)
    stock = with_lora(random_model(workload.small, workload.device))
    peft.set_peft_model_state_dict(stock, policy.weights())
    rows = _on_rows(stock, steps)
    truth, trees = _on_rows(stock.float(), steps), _on_trees(policy, steps)

    def largest_error(logprobs: Tensor) -> float:
        return float((logprobs - truth[0]).abs().max())

    def relative_error(gradient: Tensor) -> float:
        return float((gradient - truth[1]).norm() / truth[1].norm())

    yield at_most("trees: largest error of a log-probability", largest_error(trees[0]), 2 * largest_error(rows[0]))
    yield at_most("trees: relative error of the gradient", relative_error(trees[1]), 2 * relative_error(rows[1]))
    # Some attention kernels go another way for a block of 64n + 1 queries, as these five replies make.
    block = [as_step((5,) * 20, Completion((token,) * 10, (0.0,) * 10, "stop")) for token in range(10, 15)]
    with torch.no_grad():
        error = float((_logprobs(policy, block) - row_logprobs(stock, block)).abs().max())
    yield at_most("trees: largest error in a block of 65, without gradients", error, 2 * largest_error(rows[0]))
    replies = sample(TransformersEngine(policy, None, None), workload)
    yield at_most("sampler: mean gap to the learner", mean_gap(policy, replies), SAMPLER_GAP)


def with_lora(model: Any) -> Any:
    config = peft.LoraConfig(r=LORA.rank, lora_alpha=LORA.alpha, target_modules=[*(LORA.modules or ())])
    return peft.get_peft_model(model, config)


def sample(engine: Engine, workload: Workload) -> list[Step]:
    requests = turn_requests(8, workload.prompt_tokens, 16)
    replies = engine.generate(requests, Sampling())
    return [as_step(request.prompt, reply) for request, reply in zip(requests, replies, strict=True)]


def mean_gap(policy: Policy, steps: Sequence[Step]) -> float:
    sampled = torch.tensor([*chain(*(step.logprobs for step in steps))], device=policy.device)
    return float((_logprobs(policy, steps) - sampled).abs().mean())


def weighted(tokens: ReplyTokens, settings: TrainConfig) -> Tensor:
    """The plain policy gradient. Made-up replies have no probabilities from a sampler, which the clip would need."""
    return -tokens.advantages * tokens.logprobs


def _logprobs(policy: Policy, steps: Sequence[Step]) -> Tensor:
    return torch.tensor([*chain(*Learner(policy, TrainConfig()).logprobs(steps))], device=policy.device)


def _on_trees(policy: Policy, steps: Sequence[Step]) -> tuple[Tensor, Tensor]:
    learner = Learner(policy, TrainConfig(), [weighted])
    learner.backward(learner.packs(steps))
    gradient = _take_gradient(policy.model)
    return _logprobs(policy, steps), gradient


def _on_rows(model: Any, steps: Sequence[Step]) -> tuple[Tensor, Tensor]:
    logprobs = row_logprobs(model, steps)
    (-advantages(steps, model.device) * logprobs).mean().backward()
    return logprobs.detach(), _take_gradient(model)


def _take_gradient(model: Any) -> Tensor:
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
    model.zero_grad()
    return gradient
