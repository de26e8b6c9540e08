"""AdamW, with a state that is stored without pickling."""

from math import isfinite

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.errors import MageError
from mage_pipeline.models.policy import Policy
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.training.executor import SERIAL, SerialExecutor


class Optimizer:
    def __init__(self, policy: Policy, settings: TrainConfig, executor: SerialExecutor = SERIAL) -> None:
        self._policy, self._executor, self._max_norm = policy, executor, settings.max_grad_norm
        self._weights = policy.trainable()
        self._adam = torch.optim.AdamW(
            self._weights.values(), lr=settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        self._adam.zero_grad()

    def set_rate(self, rate: float) -> None:
        self._adam.param_groups[0]["lr"] = rate

    def step(self) -> float:
        """Apply and clear the gradients. Returns their norm before clipping."""
        norm = float(torch.nn.utils.clip_grad_norm_(self._weights.values(), self._max_norm))
        if not isfinite(norm):
            raise MageError("the gradient is not finite, so it was not applied. Lower train.learning_rate.")
        self._policy.mark_changed()
        self._adam.step()
        self._adam.zero_grad()
        return norm

    def moments(self) -> dict[str, Tensor]:
        """This process's part of the state, by the names of the weights, so that it can outlast them."""
        state = self._adam.state
        return {
            f"{name}/{key}": value
            for name, weight in self._weights.items()
            for key, value in state.get(weight, {}).items()
        }

    def restore(self, moments: dict[str, Tensor]) -> None:
        for entry, value in moments.items():
            name, key = entry.split("/")
            weight = self._weights[name]
            self._adam.state[weight][key] = value.to(weight.device)

    def save(self, checkpoint: Checkpoint) -> None:
        whole = self._executor.unshard(self.moments())
        if self._executor.is_main:
            save_file(whole, checkpoint.optimizer)

    def load(self, checkpoint: Checkpoint) -> None:
        for entry, value in load_file(checkpoint.optimizer).items():
            weight = self._weights[entry.partition("/")[0]]
            # The copy takes it off the file's memory map.
            self.restore({entry: self._executor.shard(value, weight).to(weight.device, copy=True)})
