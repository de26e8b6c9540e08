"""The weights and optimiser that one process keeps from update to update."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from mage_pipeline.config.sections import Settings, TrainConfig
from mage_pipeline.envs.seeds import derive
from mage_pipeline.errors import MageError, advising_on_memory
from mage_pipeline.models.loading import load_policy
from mage_pipeline.models.policy import Policy
from mage_pipeline.storage.checkpoint import Checkpoint, CheckpointState
from mage_pipeline.storage.tables import CreditedStep
from mage_pipeline.training.executor import SERIAL, SerialExecutor
from mage_pipeline.training.optimizer import Optimizer
from mage_pipeline.training.update import update

_KL_EVERY = 10
"""Iterations between measurements of a KL that the loss does not use. Each costs a pass of the base model."""


class Output(NamedTuple):
    """Where an update's results go, and which of them are written."""

    checkpoint: Checkpoint
    weights: bool
    optimizer: bool


class Trainer:
    """It reads a checkpoint only if it does not hold it already. With several processes, each has one."""

    _policy: Policy

    def __init__(self, executor: SerialExecutor = SERIAL) -> None:
        self._executor = executor
        self._moments: dict[str, torch.Tensor] = {}
        self._held: tuple[str, str | None] | None = None
        """The digests of the weights and the optimiser that the moments belong with."""

    def update(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        steps: Sequence[CreditedStep],
        state: CheckpointState,
        output: Output,
    ) -> dict[str, float]:
        self._policy = policy = load_policy(state.model, settings.model)
        on_gpu, done, executor = policy.device.type == "cuda", state.iteration - 1, self._executor
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        with advising(settings.train):
            held, self._held = self._held == _identity(checkpoint), None
            if not held and not checkpoint.optimizer.exists():
                raise MageError("the update was cut short. Run it again, to go on from the last kept checkpoint.")
            with executor.training(policy, checkpoint):
                optimizer = Optimizer(policy, settings.train, executor)
                if held:
                    optimizer.restore(self._moments)
                else:
                    self._moments.clear()  # Two sets may not fit the GPU.
                    optimizer.load(checkpoint)
                seed = derive(settings.seed, "minibatches", done)
                steps = steps if settings.train.learning_rate else ()  # Frozen weights need no gradient.
                metrics = update(policy, optimizer, steps, settings.train, seed, executor, done % _KL_EVERY == 0)
            self._moments = optimizer.moments()
            if output.weights:
                weights = executor.unshard(policy.weights())
                if executor.is_main:
                    policy.write(output.checkpoint, weights, state.met)
            if output.optimizer:
                optimizer.save(output.checkpoint)
        if on_gpu:
            metrics["gpu_gigabytes"] = max(executor.gather([torch.cuda.max_memory_allocated()])) / 1e9
        return metrics

    def settle(self, checkpoint: Checkpoint, leave_gpu: bool) -> None:
        """Note that the last update's results are this checkpoint, whose state has now been written."""
        self._held = _identity(checkpoint)
        self._policy.digest = self._held[0]
        if leave_gpu:
            self._moments = {name: moment.cpu() for name, moment in self._moments.items()}
            self._policy.leave_gpu()
            self._executor.leave_gpu()

    def close(self) -> None:
        self._moments, self._held = {}, None


def _identity(checkpoint: Checkpoint) -> tuple[str, str | None]:
    return checkpoint.digest_weights(), checkpoint.recorded_digest(checkpoint.optimizer)


def advising(settings: TrainConfig) -> AbstractContextManager[None]:
    advice = [f"Lower train.pack_tokens (now {settings.pack_tokens or 'the default'})"]
    if not settings.gradient_checkpointing:
        advice.append("set train.gradient_checkpointing to true")
    if settings.method == "full" and (settings.processes == 1 or settings.strategy != "fsdp"):
        advice.append("set train.strategy to fsdp with more train.processes")
    longest = "A pack holds at least one prompt and its reply, which rollout.max_reply_tokens limits."
    return advising_on_memory("the update", f"{', or '.join(advice)}. {longest}")
