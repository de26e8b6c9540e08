"""The terms of the loss. Each gives a value for every reply token, and the learner minimises the mean of their sum."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.core.types import Step
from mage_pipeline.models.attention import upload
from mage_pipeline.models.scoring import Scores

ROUNDING = 1e-3
"""A gap in log-probability below this is ignored, so that how the sampler batched leaves no trace."""


class ReplyTokens:
    """The reply tokens of some steps, one step after another, as the policy now scores them."""

    def __init__(self, steps: Sequence[Step], scores: Scores, action_bonus: float = 0) -> None:
        self.steps, self.scores = steps, scores
        self.logprobs, self.entropy = scores.logprobs, scores.entropy
        self._lengths = np.array([len(step.reply_ids) for step in steps])
        self.action_bonus = self.per_step(action_bonus * (step.phase == "play") for step in steps)
        """The tuned weight is for moves. It would wipe out what the words of a note have come to mean."""
        self.logged: dict[str, Tensor] = {}
        """A term can put values for each token here. Their means become metrics."""

    @property
    def hidden(self) -> Tensor:
        """The last hidden state from which each token was drawn, as [token, width]. A forced token's is 0."""
        return self.scores.hidden()

    def per_step(self, values: Iterable[float]) -> Tensor:
        """From a value for each step, one for each of its tokens."""
        return upload(np.fromiter(values, np.float32).repeat(self._lengths), self.logprobs.device)

    @property
    def advantages(self) -> Tensor:
        return self.per_step(step.advantage for step in self.steps)

    @property
    def inference_logprobs(self) -> Tensor:
        """Those with which the engine sampled."""
        return self._joined(step.logprobs for step in self.steps)

    @property
    def old_logprobs(self) -> Tensor:
        """The learner's own, from before the iteration's first optimiser step."""
        if self.steps[0].old_logprobs is None:  # That step has not been taken yet.
            return self.logprobs.detach()
        return self._joined(step.old_logprobs or () for step in self.steps)

    @property
    def ref_logprobs(self) -> Tensor | None:
        """The base model's, if they have been computed."""
        if self.steps[0].ref_logprobs is None:
            return None
        return self._joined(step.ref_logprobs or () for step in self.steps)

    def _joined(self, values: Iterable[Sequence[float]]) -> Tensor:
        return upload(np.fromiter(chain.from_iterable(values), np.float32), self.logprobs.device)


LossTerm = Callable[[ReplyTokens, TrainConfig], Tensor]


def policy_gradient(tokens: ReplyTokens, settings: TrainConfig) -> Tensor:
    """PPO's clipped objective: make each token likelier by its advantage, but not by much within one iteration."""
    advantages, old_logprobs = tokens.advantages, tokens.old_logprobs
    ratio = (tokens.logprobs - old_logprobs).clamp(-20, 20).exp()
    plain = -advantages * ratio
    clipped = torch.maximum(plain, -advantages * ratio.clamp(1 - settings.clip, 1 + settings.clip))
    # The dual clip: a bad token that has become far likelier must not take over the update.
    loss = torch.where(advantages < 0, torch.minimum(clipped, -advantages * settings.dual_clip), clipped)
    # Truncated importance sampling: the tokens came from the sampler's distribution, and not quite from ours.
    mismatch = old_logprobs - tokens.inference_logprobs
    importance = mismatch.where(mismatch.abs() >= ROUNDING, 0.0).exp()
    tokens.logged["clipped_share"] = (loss != plain).float()
    tokens.logged["sampler_gap"] = mismatch.abs()
    tokens.logged["truncated_share"] = (importance > settings.importance_cap).float()
    return importance.clamp(max=settings.importance_cap) * loss


def entropy_bonus(tokens: ReplyTokens, settings: TrainConfig) -> Tensor:
    """Keeps the policy trying things. The learner tunes the bonus on whole actions, and the other two are fixed."""
    of_actions = tokens.scores.action_entropy
    tokens.logged["entropy"] = tokens.entropy
    bonus = tokens.action_bonus * of_actions
    if settings.entropy or settings.note_entropy:
        fixed = (settings.note_entropy if step.phase == "reflect" else settings.entropy for step in tokens.steps)
        is_choice = tokens.per_step(bool(step.choices) for step in tokens.steps) > 0
        bonus = bonus + tokens.per_step(fixed) * of_actions.where(is_choice, tokens.entropy)
    return -bonus


def uniform_pull(tokens: ReplyTokens, settings: TrainConfig) -> Tensor:
    """Draws the policy towards uniform play. Unlike the entropy's, its gradient stays when the policy has collapsed."""
    return (settings.pull + tokens.action_bonus) * tokens.scores.pull


def estimate_kl(logprobs: Tensor, others: Tensor) -> Tensor:
    """For tokens drawn with these `logprobs`, an estimate of the KL to the `others` that is never negative."""
    gap = (others - logprobs).clamp(-20, 20)
    return gap.exp() - gap - 1


def kl_penalty(tokens: ReplyTokens, settings: TrainConfig) -> Tensor:
    if (ref_logprobs := tokens.ref_logprobs) is None:
        return torch.zeros_like(tokens.logprobs)
    tokens.logged["kl"] = estimate_kl(tokens.logprobs, ref_logprobs)
    return settings.kl * tokens.logged["kl"]


def imitation(tokens: ReplyTokens, settings: TrainConfig) -> Tensor:
    return -tokens.logprobs


RL_LOSSES: tuple[LossTerm, ...] = (policy_gradient, entropy_bonus, uniform_pull, kl_penalty)
