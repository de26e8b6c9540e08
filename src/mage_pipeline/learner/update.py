"""One iteration's update of the weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean

import torch
from torch import Tensor

from mage_pipeline.config import TrainConfig
from mage_pipeline.learner.loss import ROUNDING, Logprobs, token_losses
from mage_pipeline.learner.optimizer import Optimizer
from mage_pipeline.learner.scoring import Pack, plan_packs
from mage_pipeline.learner.team import ALONE, Team
from mage_pipeline.models.policy import Policy
from mage_pipeline.tables import CreditedStep

_COUNTS = ("tokens/trained", "tokens/computed")


def update(
    policy: Policy,
    optimizer: Optimizer,
    steps: Sequence[CreditedStep],
    settings: TrainConfig,
    seed: int,
    team: Team = ALONE,
    measure_kl: bool = False,
) -> dict[str, float]:
    """Take an optimiser step for each minibatch. Returns the metrics."""
    replies = [step for step in steps if step.reply_ids]
    if not replies:
        return {"tokens/trained": 0}
    learner = Learner(policy, settings, team, measure_kl)
    first, *later = _minibatches(len(replies), settings, Random(seed))
    batches = [learner.accumulate([replies[index] for index in first])]
    # Later minibatches need the log-probabilities from before the first step. An exact sampler has supplied them.
    exact = batches[0]["sampler_mismatch"] < ROUNDING
    starts = learner.rescore(replies) if later and not exact else [step.logprobs for step in replies]
    norms = [optimizer.step()]
    for indices in later:
        batches.append(learner.accumulate([replies[i] for i in indices], [starts[i] for i in indices]))
        norms.append(optimizer.step())
    metrics = {name: fmean(batch[name] for batch in batches) for name in batches[0]}
    metrics |= {name: sum(batch[name] for batch in batches) for name in _COUNTS}
    return metrics | {
        "sampler_mismatch": max(batch["sampler_mismatch"] for batch in batches),
        "grad_norm": fmean(norms),
    }


@dataclass(frozen=True)
class Learner:
    policy: Policy
    settings: TrainConfig
    team: Team = ALONE
    measure_kl: bool = False

    def accumulate(
        self, steps: Sequence[CreditedStep], starts: Sequence[Sequence[float]] | None = None
    ) -> dict[str, float]:
        """Add the gradient of the mean loss over all reply tokens, whatever packs and processes they fall to.

        `starts` are the log-probabilities from before the iteration's first optimiser step, if that has been taken.
        """
        total, sums = sum(len(step.reply_ids) for step in steps), []
        with self.policy.recomputing(self.settings.gradient_checkpointing):
            for pack, counts in self._packs(steps):
                parts = self._losses(pack, steps, starts)
                self.team.backward(parts["loss"].sum() * (counts / total))
                if counts:
                    sums.append(
                        {name: values.sum().item() / total for name, values in parts.items()}
                        | {"sampler_mismatch": parts["sampler_gap"].max().item()}
                        | {"tokens/trained": len(parts["loss"]), "tokens/computed": pack.size}
                    )
        sums = self.team.gather(sums)
        return {name: (max if name == "sampler_mismatch" else sum)(each[name] for each in sums) for name in sums[0]}

    @torch.no_grad()
    def rescore(self, steps: Sequence[CreditedStep]) -> list[Sequence[float]]:
        scored: list[tuple[int, list[float]]] = []
        for pack, _ in self._packs(steps):
            logprobs = self.team.score(pack).logprob.cpu().split([len(steps[i].reply_ids) for i in pack.indices])
            scored += zip(pack.indices, map(Tensor.tolist, logprobs), strict=True)
        by_step = dict(self.team.gather(scored))
        return [by_step[index] for index in range(len(steps))]

    def _packs(self, steps: Sequence[CreditedStep]) -> Iterator[tuple[Pack, bool]]:
        for indices, counts in self.team.share(plan_packs(self.policy, steps, self.settings.pack_tokens)):
            yield Pack(self.policy, steps, indices), counts

    def _losses(
        self, pack: Pack, steps: Sequence[CreditedStep], starts: Sequence[Sequence[float]] | None
    ) -> dict[str, Tensor]:
        packed = [steps[index] for index in pack.indices]
        sampled = torch.tensor([logprob for step in packed for logprob in step.logprobs], device=self.policy.device)
        advantage = sampled.new_tensor([step.advantage for step in packed for _ in step.reply_ids])
        in_note = sampled.new_tensor([step.phase == "reflect" for step in packed for _ in step.reply_ids]).bool()
        scores, base = self.team.score(pack), None
        if self.settings.kl or self.measure_kl:
            with self.policy.as_base():
                base = self.team.score(pack).logprob
        start = scores.logprob.detach()
        if starts is not None:
            start = sampled.new_tensor([logprob for index in pack.indices for logprob in starts[index]])
        return token_losses(scores, Logprobs(sampled, start, base), advantage, in_note, self.settings)


def _minibatches(count: int, settings: TrainConfig, rng: Random) -> Iterator[list[int]]:
    size = settings.minibatch_steps or count
    for _ in range(settings.epochs):
        shuffled = rng.sample(range(count), count)
        for start in range(0, count, size):
            yield shuffled[start : start + size]
