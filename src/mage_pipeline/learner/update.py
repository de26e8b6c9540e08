"""One iteration's update of the adapter."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from random import Random
from statistics import fmean

import torch

from mage_pipeline.config import TrainConfig
from mage_pipeline.learner.loss import token_losses
from mage_pipeline.learner.optimizer import Optimizer
from mage_pipeline.learner.scoring import make_packs
from mage_pipeline.models.policy import Policy
from mage_pipeline.tables import CreditedStep


def update(
    policy: Policy, optimizer: Optimizer, steps: Sequence[CreditedStep], settings: TrainConfig, seed: int
) -> dict[str, float]:
    """Take an optimiser step for each minibatch. Returns the metrics."""
    replies = [step for step in steps if step.reply_ids]
    if not replies:
        return {"tokens/trained": 0}
    batches = []
    for minibatch in _minibatches(replies, settings, Random(seed)):
        batches.append(accumulate_gradients(policy, minibatch, settings) | {"grad_norm": optimizer.step()})
    metrics = {name: fmean(batch[name] for batch in batches) for name in batches[0]}
    metrics |= {name: sum(batch[name] for batch in batches) for name in ("tokens/trained", "tokens/computed")}
    # Only before the first step does the learner hold the sampler's weights.
    return metrics | {"sampler_mismatch": batches[0]["sampler_mismatch"]}


def accumulate_gradients(policy: Policy, steps: Sequence[CreditedStep], settings: TrainConfig) -> dict[str, float]:
    """Add the gradient of the mean loss over all reply tokens, whatever packs they fall into."""
    total = sum(len(step.reply_ids) for step in steps)
    metrics: dict[str, float] = defaultdict(float)
    for pack in make_packs(policy, steps, settings.pack_tokens):
        packed = [steps[index] for index in pack.indices]
        sampled = torch.tensor([logprob for step in packed for logprob in step.logprobs], device=policy.device)
        advantage = sampled.new_tensor([step.advantage for step in packed for _ in step.reply_ids])
        in_note = sampled.new_tensor([step.phase == "reflect" for step in packed for _ in step.reply_ids]).bool()
        with policy.as_base():
            base = pack.score().logprob
        scores = pack.score()
        parts = token_losses(scores, sampled, base, advantage, in_note, settings)
        (parts["loss"].sum() / total).backward()

        for name, values in parts.items():
            metrics[name] += values.sum().item() / total
        metrics["sampler_mismatch"] = max(metrics["sampler_mismatch"], (scores.logprob - sampled).abs().max().item())
        metrics["tokens/trained"] += len(sampled)
        metrics["tokens/computed"] += pack.size
    return dict(metrics)


def _minibatches(steps: list[CreditedStep], settings: TrainConfig, rng: Random) -> Iterator[list[CreditedStep]]:
    size = settings.minibatch_steps or len(steps)
    for _ in range(settings.epochs):
        shuffled = rng.sample(steps, len(steps))
        for start in range(0, len(steps), size):
            yield shuffled[start : start + size]
