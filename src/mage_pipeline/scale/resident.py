"""A learner that keeps its weights and optimiser in memory, from one checkpoint to the next."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from mage_pipeline.config import Settings
from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.core.learner import Learner
from mage_pipeline.core.losses import RL_LOSSES, LossTerm, ReplyTokens
from mage_pipeline.core.types import Metrics, Step
from mage_pipeline.envs.seeds import derive
from mage_pipeline.errors import InputError, MageError, advising_on_memory
from mage_pipeline.models.loading import load_policy
from mage_pipeline.models.policy import Policy
from mage_pipeline.storage.checkpoint import Checkpoint, CheckpointState

_KL_EVERY = 10
"""Iterations between measurements of a KL that the loss does not use. Each costs a pass of the base model."""
_KL_STRIDE = 16
"""One of so many trials is scored again, to tell how far an update has moved the policy."""


class Output(NamedTuple):
    """Where an update's results go, and which of them are written."""

    checkpoint: Checkpoint
    weights: bool
    optimizer: bool


class Resident:
    """It reads a checkpoint only if it does not hold it already. With several processes, each has one."""

    is_main = True
    """Whether this process writes the results."""
    policy: Policy

    def __init__(self, own_term: LossTerm | None) -> None:
        self.losses = [*RL_LOSSES, _checked(own_term)] if own_term else RL_LOSSES
        self._moments: dict[str, Tensor] = {}
        self._held: tuple[str, str | None] | None = None
        """The digests of the weights and the optimiser that the moments belong with."""

    def update(
        self, settings: Settings, checkpoint: Checkpoint, steps: Sequence[Step], state: CheckpointState, output: Output
    ) -> Metrics:
        self.policy = policy = load_policy(state.model, settings.model)
        on_gpu, done = policy.device.type == "cuda", state.iteration - 1
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        with advising(settings.train):
            is_held, self._held = self._held == _identity(checkpoint), None
            if not is_held and not checkpoint.optimizer.exists():
                raise MageError("the update was cut short. Run it again, to go on from the last kept checkpoint.")
            learner = self.open(checkpoint, settings.train)
            if not is_held:
                self._moments.clear()  # Two sets may not fit the GPU.
                for entry, value in load_file(checkpoint.optimizer).items():
                    weight = learner.weights.get(entry.partition("/")[0], value)
                    # The copy takes it off the file's memory map.
                    self._moments[entry] = self.shard(value, weight).to(weight.device, copy=True)
            learner.load_state_dict(self._moments)
            metrics = learner.update(steps, derive(settings.seed, "minibatches", done), done % _KL_EVERY == 0)
            if metrics["tokens/trained"]:
                replied = [step for step in steps if step.reply_ids]
                sample = [step for step in replied if (step.trial - replied[0].trial) % _KL_STRIDE == 0]
                metrics["policy_kl"] = learner.kl_moved(sample)
            self._moments = learner.state_dict()
            if output.weights and (weights := self.unshard(policy.weights())):
                policy.write(output.checkpoint, weights, state.met)
            if output.optimizer and ((moments := self.unshard(self._moments)) or self.is_main):
                save_file(moments, output.checkpoint.optimizer)
        if on_gpu:
            metrics["gpu_gigabytes"] = max(learner.gather([torch.cuda.max_memory_allocated()])) / 1e9
        return metrics

    def commit(self, checkpoint: Checkpoint, leave_gpu: bool) -> None:
        """Note that the last update's results are this checkpoint, whose state has now been written."""
        self._held = _identity(checkpoint)
        self.policy.digest = self._held[0]
        if leave_gpu:
            self._moments = {name: moment.cpu() for name, moment in self._moments.items()}
            self.policy.leave_gpu()

    def close(self) -> None:
        self._moments, self._held = {}, None

    def open(self, checkpoint: Checkpoint, settings: TrainConfig) -> Learner:
        """A learner with the checkpoint's weights. It serves one update, since players may then replace those."""
        self.policy.load(checkpoint)
        return Learner(self.policy, settings, self.losses)

    def shard(self, whole: Tensor, like: Tensor) -> Tensor:
        """This process's part of a tensor that is sharded as `like` is."""
        return whole

    def unshard(self, shards: dict[str, Tensor]) -> dict[str, Tensor]:
        """The whole tensors, in the main process alone. All processes must call it."""
        return shards


def _identity(checkpoint: Checkpoint) -> tuple[str, str | None]:
    return checkpoint.digest_weights(), checkpoint.recorded_digest(checkpoint.optimizer)


def _checked(own_term: LossTerm) -> LossTerm:
    @wraps(own_term)
    def term(tokens: ReplyTokens, settings: TrainConfig) -> Tensor:
        values = own_term(tokens, settings)
        if not isinstance(values, Tensor) or values.shape != tokens.logprobs.shape:
            given = f"one of shape {[*values.shape]}" if isinstance(values, Tensor) else f"{values!r:.80}"
            raise InputError(
                f"train.loss_term: {settings.loss_term} should return a tensor with a value for each of the "
                f"{len(tokens.logprobs)} tokens, and gave {given}."
            )
        tokens.logged["loss_term"] = values
        return values

    return term


def advising(settings: TrainConfig) -> AbstractContextManager[None]:
    advice = [f"Lower train.pack_tokens (now {settings.pack_tokens or 'the default'})"]
    if not settings.gradient_checkpointing:
        advice.append("set train.gradient_checkpointing to true")
    if settings.method == "full" and (settings.processes == 1 or settings.strategy != "fsdp"):
        advice.append("set train.strategy to fsdp with more train.processes")
    longest = "A pack holds at least one prompt and its reply, which rollout.max_reply_tokens limits."
    return advising_on_memory("the update", f"{', or '.join(advice)}. {longest}")
