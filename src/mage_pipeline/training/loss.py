"""The loss of each reply token."""

from typing import NamedTuple

import torch
from torch import Tensor

from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.training.scoring import Scores

ROUNDING = 1e-3
"""A gap in log-probability below this is ignored, so that how the sampler batched leaves no trace."""


class Logprobs(NamedTuple):
    """The log-probabilities that the policy's present ones are compared with."""

    sampled: Tensor
    start: Tensor
    """The learner's own, from before the iteration's first optimiser step."""
    base: Tensor | None = None


def token_losses(
    scores: Scores, logprobs: Logprobs, advantage: Tensor, in_note: Tensor, settings: TrainConfig
) -> dict[str, Tensor]:
    """The `loss`, and its parts to be logged. All tensors are [token]."""
    ratio = (scores.logprob - logprobs.start).clamp(-20, 20).exp()
    plain = -advantage * ratio
    clipped = torch.maximum(plain, -advantage * ratio.clamp(1 - settings.clip, 1 + settings.clip))
    # The dual clip: a bad token that has become far likelier must not take over the update.
    policy_loss = torch.where(advantage < 0, torch.minimum(clipped, -advantage * settings.dual_clip), clipped)
    # Truncated importance sampling: the tokens came from the sampler's distribution, and not quite from ours.
    mismatch = logprobs.start - logprobs.sampled
    importance = mismatch.where(mismatch.abs() >= ROUNDING, 0.0).exp()
    bonus = torch.where(in_note, settings.note_entropy, settings.entropy) * scores.entropy
    parts = {
        "loss": importance.clamp(max=settings.importance_cap) * policy_loss - bonus + settings.pull * scores.pull,
        "entropy": scores.entropy,
        "clipped_share": (policy_loss != plain).float(),
        "sampler_gap": mismatch.abs(),
        "truncated_share": (importance > settings.importance_cap).float(),
    }
    if logprobs.base is not None:
        gap = (logprobs.base - scores.logprob).clamp(-20, 20)
        parts["kl"] = gap.exp() - gap - 1
        parts["loss"] = parts["loss"] + settings.kl * parts["kl"]
    return parts
