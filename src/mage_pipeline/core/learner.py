"""The outer loop of MAGE: the weights change, so that the better steps of each group become likelier."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from math import ceil, exp, isfinite, log
from operator import attrgetter
from random import Random
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.core.losses import RL_LOSSES, ROUNDING, LossTerm, ReplyTokens, estimate_kl
from mage_pipeline.core.types import Metrics, Step
from mage_pipeline.errors import MageError
from mage_pipeline.log import show_progress
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.scoring import Pack, Scores, pack_samples

_COUNTS = ("tokens/trained", "tokens/computed")
_SURE = log(0.95)
_BONUS, _FIRST_BONUS, _BONUS_RANGE, _BONUS_RATE = "action_bonus", 1 / 32, (0.001, 1), 1.2


class Learner:
    """A policy, the terms of its loss, and AdamW."""

    def __init__(self, policy: Policy, settings: TrainConfig, losses: Sequence[LossTerm] = RL_LOSSES) -> None:
        self.policy, self.settings, self.losses, self.weights = policy, settings, losses, policy.trainable()
        self.optimizer = torch.optim.AdamW(
            self.weights.values(), lr=settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        self.optimizer.zero_grad()
        self.action_bonus = _FIRST_BONUS if settings.entropy_target else 0.0
        """The tuned weight of the entropy of whole actions, and of the pull."""
        self._last_episode = 0

    def update(self, steps: Sequence[Step], seed: int = 0, measure_kl: bool = False) -> Metrics:
        """Take an optimiser step for each minibatch."""
        steps = [step for step in steps if step.reply_ids and not self._is_settled(step)]
        if not steps or not self.settings.learning_rate:
            return {"tokens/trained": 0}
        self._prepare(steps, measure_kl)
        minibatches, results = list(_minibatches(steps, self.settings, Random(seed))), list[Metrics]()
        for minibatch in minibatches:
            metrics = self.backward(self.packs(minibatch))
            if not results and len(minibatches) > 1:
                self._keep_old_logprobs(steps, sampler_is_exact=metrics.get("sampler_mismatch", 0) < ROUNDING)
            results.append(metrics | {"grad_norm": self.step(), "action_bonus": self.action_bonus})
            self._tune_bonus(metrics.get("action_entropy"), _BONUS_RATE / len(minibatches))
        return _combined(results, fmean)

    def packs(self, steps: Sequence[Step]) -> list[Pack]:
        """The steps in as many passes as memory needs. How they are packed does not change the gradient."""
        return pack_samples(self.policy, steps, self.settings.pack_tokens)

    def backward(self, packs: Sequence[Pack]) -> Metrics:
        """Add the gradient of the mean loss of a reply token."""
        total, results = sum(pack.reply_tokens for pack in packs), []
        with self.policy.gradient_checkpointing(self.settings.gradient_checkpointing):
            for pack, scores, weight in self.score(packs):
                tokens = ReplyTokens(pack.samples, scores, self.action_bonus)
                loss = self.loss(tokens)
                (weight * loss.sum() / total).backward()
                if weight:
                    # Earlier episodes may cost nothing, and could meet the target while the last has stopped trying.
                    last = (self._last_episode, "play")
                    is_last = tokens.per_step((step.episode, step.phase) == last for step in pack.samples)
                    entropies = {
                        "action_entropy": is_last * scores.action_entropy,
                        "most": is_last * scores.most_entropy,
                    }
                    results.append(_pack_metrics(pack, tokens.logged | entropies | {"loss": loss}, total))
        metrics = _combined(self.gather(results), sum)
        entropy, most = metrics.pop("action_entropy", 0), metrics.pop("most", 0)
        return metrics | ({"action_entropy": entropy / most} if most else {})

    def loss(self, tokens: ReplyTokens) -> Tensor:
        """The sum of the terms, for each token."""
        total, has_weights = torch.zeros_like(tokens.logprobs), any(step.weights for step in tokens.steps)
        for term in self.losses:
            values = term(tokens, self.settings)
            if has_weights:
                name = term.__name__
                values = values * tokens.per_step(
                    step.weights.get(name, 0) if step.weights else 1 for step in tokens.steps
                )
            total = total + values
        return total

    def step(self) -> float:
        """Apply and clear the gradients. Returns their norm before clipping."""
        norm = float(torch.nn.utils.clip_grad_norm_(self.weights.values(), self.settings.max_grad_norm))
        if not isfinite(norm):
            raise MageError("the gradient is not finite, so it was not applied. Lower train.learning_rate.")
        self.policy.mark_changed()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def score(self, packs: Sequence[Pack]) -> Iterator[tuple[Pack, Scores, float]]:
        """Each pack that this process computes, with its scores and its weight in the gradient."""
        for done, pack in enumerate(packs):
            show_progress("Packs of the update", done, len(packs))
            yield pack, pack.score(), 1

    def gather(self, values: list[Any]) -> list[Any]:
        """The values of all the processes that share an update. Here there is one."""
        return values

    @torch.no_grad()
    def logprobs(self, steps: Sequence[Step]) -> list[list[float]]:
        """The policy's present log-probabilities of each step's reply."""
        found: list[tuple[int, list[float]]] = []
        for pack, scores, _ in self.score(self.packs(steps)):
            replies = scores.logprobs.cpu().split([len(step.reply_ids) for step in pack.samples])
            found += zip(pack.indices, map(Tensor.tolist, replies), strict=True)
        by_index = dict(self.gather(found))
        return [by_index[index] for index in range(len(steps))]

    def _prepare(self, steps: Sequence[Step], measure_kl: bool) -> None:
        self._last_episode = max(step.episode for step in steps)
        for step in steps:
            step.old_logprobs = step.ref_logprobs = None
        if self.settings.kl or measure_kl:
            with self.policy.as_base():
                for step, logprobs in zip(steps, self.logprobs(steps), strict=True):
                    step.ref_logprobs = logprobs

    def _is_settled(self, step: Step) -> bool:
        """A free note that the model was all but sure to write has no gradient to speak of, and costs as much."""
        has_other_terms = step.choices or self.settings.note_entropy or self.settings.kl or self.settings.loss_term
        return step.phase == "reflect" and not has_other_terms and sum(step.logprobs) > _SURE

    def kl_moved(self, steps: Sequence[Step]) -> float:
        """After an update, the KL of a token from the policy before it, as those of its steps show it."""
        before = chain.from_iterable(step.old_logprobs or step.logprobs for step in steps)
        return float(estimate_kl(torch.tensor([*before]), torch.tensor([*chain(*self.logprobs(steps))])).mean())

    def _tune_bonus(self, entropy: float | None, rate: float) -> None:
        """Raise it while the entropy is below its target, and lower it while it is above."""
        if self.settings.entropy_target and entropy is not None:
            tuned = self.action_bonus * exp(rate * (self.settings.entropy_target[-1] - entropy))
            # The state holds it in float32, and a resumed run must have the same.
            self.action_bonus = float(torch.tensor(tuned).clamp(*_BONUS_RANGE))

    def _keep_old_logprobs(self, steps: Sequence[Step], sampler_is_exact: bool) -> None:
        """Later minibatches need those from before the first optimiser step. An exact sampler has supplied them."""
        old = [step.logprobs for step in steps] if sampler_is_exact else self.logprobs(steps)
        for step, logprobs in zip(steps, old, strict=True):
            step.old_logprobs = logprobs

    def state_dict(self) -> dict[str, Tensor]:
        """The tuned bonus, and AdamW's moments. Those go by the names of the weights, so that they can outlast them."""
        return ({_BONUS: torch.tensor(self.action_bonus)} if self.action_bonus else {}) | {
            f"{name}/{key}": value
            for name, weight in self.weights.items()
            for key, value in self.optimizer.state.get(weight, {}).items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for entry, value in state.items():
            if entry != _BONUS:
                name, key = entry.split("/")
                self.optimizer.state[self.weights[name]][key] = value.to(self.weights[name].device)
            elif self.settings.entropy_target:
                self.action_bonus = float(value)


def _minibatches(steps: Sequence[Step], settings: TrainConfig, rng: Random) -> Iterator[list[Step]]:
    """They take whole trials, since prompts share their prefixes mostly within one."""
    trials = [list(own) for _, own in groupby(steps, attrgetter("trial"))]
    size = settings.minibatch_steps or ceil(len(steps) / settings.minibatches)
    for _ in range(settings.epochs):
        shuffled = list(chain(*rng.sample(trials, len(trials))))
        for start in range(0, len(steps), size):
            yield shuffled[start : start + size]


@torch.no_grad()
def _pack_metrics(pack: Pack, by_token: Mapping[str, Tensor], total: int) -> Metrics:
    figures = {name: values.sum() / total for name, values in by_token.items()}
    if "sampler_gap" in by_token:
        figures["sampler_mismatch"] = by_token["sampler_gap"].max()
    values = torch.stack([*figures.values()]).tolist()  # One transfer, since each makes a GPU's queue run dry.
    return dict(zip(figures, values, strict=True)) | dict(zip(_COUNTS, (pack.reply_tokens, pack.size), strict=True))


def _combined(parts: Sequence[Metrics], usual: Callable[[list[float]], float]) -> Metrics:
    rules: dict[str, Callable[[list[float]], float]] = {"sampler_mismatch": max, **dict.fromkeys(_COUNTS, sum)}
    names = dict.fromkeys(chain(*parts))
    return {name: rules.get(name, usual)([part[name] for part in parts if name in part]) for name in names}
