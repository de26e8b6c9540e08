"""The loss of each reply token."""

import torch
from torch import Tensor

from mage_pipeline.config import TrainConfig
from mage_pipeline.learner.scoring import Scores


def token_losses(
    scores: Scores,
    sampled_logprob: Tensor,
    base_logprob: Tensor,
    advantage: Tensor,
    in_note: Tensor,
    settings: TrainConfig,
) -> dict[str, Tensor]:
    """The `loss`, and its parts to be logged. All tensors are [token]."""
    ratio = (scores.logprob - sampled_logprob).clamp(-20, 20).exp()
    plain = -advantage * ratio
    clipped = torch.maximum(plain, -advantage * ratio.clamp(1 - settings.clip, 1 + settings.clip))
    # The dual clip: a bad token that has become far likelier must not take over the update.
    policy_loss = torch.where(advantage < 0, torch.minimum(clipped, -advantage * settings.dual_clip), clipped)
    gap = (base_logprob - scores.logprob).clamp(-20, 20)
    kl = gap.exp() - gap - 1
    bonus = torch.where(in_note, settings.note_entropy, settings.entropy) * scores.entropy
    return {
        "loss": policy_loss - bonus + settings.pull * scores.pull + settings.kl * kl,
        "entropy": scores.entropy,
        "kl": kl,
        "clipped_share": (policy_loss != plain).float(),
    }
