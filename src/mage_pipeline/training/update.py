"""One iteration's update of the weights."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count
from random import Random
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.log import show_progress
from mage_pipeline.models.attention import upload
from mage_pipeline.models.policy import Policy
from mage_pipeline.storage.tables import CreditedStep
from mage_pipeline.training.executor import SERIAL, Plan, SerialExecutor
from mage_pipeline.training.loss import ROUNDING, Logprobs, token_losses
from mage_pipeline.training.optimizer import Optimizer
from mage_pipeline.training.scoring import Pack, indices_by_trial, plan_packs

_COUNTS = ("tokens/trained", "tokens/computed")
_ByStep = Sequence[Sequence[float]]


def update(
    policy: Policy,
    optimizer: Optimizer,
    steps: Sequence[CreditedStep],
    settings: TrainConfig,
    seed: int,
    executor: SerialExecutor = SERIAL,
    measure_kl: bool = False,
) -> dict[str, float]:
    """Take an optimiser step for each minibatch. Returns the metrics."""
    replies = [step for step in steps if step.reply_ids]
    if not replies:
        return {"tokens/trained": 0}
    gradient = PolicyGradient(policy, settings, executor, measure_kl)
    first, *later = _minibatches(replies, settings, Random(seed))
    batches = [gradient.accumulate([replies[index] for index in first])]
    # Later minibatches need the log-probabilities from before the first step. An exact sampler has supplied them.
    exact = batches[0]["sampler_mismatch"] < ROUNDING
    starts = gradient.rescore(replies) if later and not exact else [step.logprobs for step in replies]
    norms = [optimizer.step()]
    for indices in later:
        batches.append(gradient.accumulate([replies[i] for i in indices], [starts[i] for i in indices]))
        norms.append(optimizer.step())
    metrics = {name: fmean(batch[name] for batch in batches) for name in batches[0]}
    metrics |= {name: sum(batch[name] for batch in batches) for name in _COUNTS}
    return metrics | {
        "sampler_mismatch": max(batch["sampler_mismatch"] for batch in batches),
        "grad_norm": fmean(norms),
    }


@dataclass(frozen=True)
class PolicyGradient:
    """The gradient of the loss over a minibatch, computed pack by pack."""

    policy: Policy
    settings: TrainConfig
    executor: SerialExecutor = SERIAL
    measure_kl: bool = False

    def accumulate(self, steps: Sequence[CreditedStep], starts: _ByStep | None = None) -> dict[str, float]:
        """Add the gradient of the mean loss over all reply tokens, whatever packs and processes they fall to.

        `starts` are the log-probabilities from before the iteration's first optimiser step, if that has been taken.
        """
        total, bases = sum(len(step.reply_ids) for step in steps), None
        plan, done = self._plan(steps), count(step=self.executor.size)
        if self.settings.kl or self.measure_kl:
            with self.policy.as_base():
                bases = self.rescore(steps)

        def work(indices: list[int]) -> tuple[Tensor, dict[str, float]]:
            if self.executor.is_main:
                show_progress("Packs of the update", next(done), len(plan))
            pack = Pack(self.policy, steps, indices)
            parts = self._losses(pack, steps, starts, bases)
            # One transfer, since each makes a GPU's queue run dry.
            *sums, mismatch = torch.stack([*map(torch.sum, parts.values()), parts["sampler_gap"].max()]).tolist()
            means = {name: value / total for name, value in zip(parts, sums, strict=True)}
            counts = {"tokens/trained": len(parts["loss"]), "tokens/computed": pack.size}
            return parts["loss"].sum() / total, means | counts | {"sampler_mismatch": mismatch}

        with self.policy.gradient_checkpointing(self.settings.gradient_checkpointing):
            packs = self.executor.backpropagate(work, plan)
        return {name: (max if name == "sampler_mismatch" else sum)(pack[name] for pack in packs) for name in packs[0]}

    def rescore(self, steps: Sequence[CreditedStep]) -> _ByStep:
        def work(indices: list[int]) -> list[tuple[int, list[float]]]:
            logprobs = self.executor.score(Pack(self.policy, steps, indices)).logprob.cpu()
            replies = logprobs.split([len(steps[index].reply_ids) for index in indices])
            return [(index, reply.tolist()) for index, reply in zip(indices, replies, strict=True)]

        by_step = dict(chain.from_iterable(self.executor.scan(work, self._plan(steps))))
        return [by_step[index] for index in range(len(steps))]

    def _plan(self, steps: Sequence[CreditedStep]) -> Plan:
        return plan_packs(self.policy, steps, self.settings.pack_tokens, self.executor.size)

    def _losses(
        self, pack: Pack, steps: Sequence[CreditedStep], starts: _ByStep | None, bases: _ByStep | None
    ) -> dict[str, Tensor]:
        def by_token(values: Iterable[Sequence[float]]) -> Tensor:
            return upload(np.fromiter(chain.from_iterable(values), np.float32), self.policy.device)

        packed, scores = [steps[index] for index in pack.indices], self.executor.score(pack)
        logprobs = Logprobs(
            sampled=by_token(step.logprobs for step in packed),
            start=by_token(starts[index] for index in pack.indices) if starts else scores.logprob.detach(),
            base=by_token(bases[index] for index in pack.indices) if bases else None,
        )
        advantage = by_token([step.advantage] * len(step.reply_ids) for step in packed)
        in_note = by_token([step.phase == "reflect"] * len(step.reply_ids) for step in packed).bool()
        return token_losses(scores, logprobs, advantage, in_note, self.settings)


def _minibatches(steps: Sequence[CreditedStep], settings: TrainConfig, rng: Random) -> Iterator[list[int]]:
    size, trials = settings.minibatch_steps or len(steps), indices_by_trial(steps)
    for _ in range(settings.epochs):
        shuffled = [*chain(*rng.sample(trials, len(trials)))]
        for start in range(0, len(steps), size):
            yield shuffled[start : start + size]
