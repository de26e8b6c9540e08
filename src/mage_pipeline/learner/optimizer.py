"""AdamW, with a state that is stored without pickling."""

from math import isfinite
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from mage_pipeline.config import TrainConfig
from mage_pipeline.errors import MageError
from mage_pipeline.learner.team import ALONE, Team
from mage_pipeline.models.checkpoint import OPTIMIZER
from mage_pipeline.models.policy import Policy


class Optimizer:
    def __init__(self, policy: Policy, settings: TrainConfig, team: Team = ALONE) -> None:
        self._policy, self._team, self._max_norm = policy, team, settings.max_grad_norm
        self._weights = policy.trainable()
        self._adam = torch.optim.AdamW(
            self._weights.values(), lr=settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        self._adam.zero_grad()

    def step(self) -> float:
        """Apply and clear the gradients. Returns their norm before clipping."""
        norm = float(torch.nn.utils.clip_grad_norm_(self._weights.values(), self._max_norm))
        if not isfinite(norm):
            raise MageError("the gradient is not finite, so it was not applied. Lower train.learning_rate.")
        self._policy.mark_changed()
        self._adam.step()
        self._adam.zero_grad()
        return norm

    def save(self, folder: Path) -> None:
        state = self._adam.state
        moments = {
            f"{name}/{key}": value
            for name, weight in self._weights.items()
            for key, value in state.get(weight, {}).items()
        }
        whole = self._team.whole(moments)
        if self._team.leads:
            save_file(whole, folder / OPTIMIZER)

    def load(self, folder: Path) -> None:
        numbers = {name: number for number, name in enumerate(self._weights)}
        state: dict[int, dict[str, torch.Tensor]] = {}
        for entry, value in load_file(folder / OPTIMIZER).items():
            name, key = entry.split("/")
            # The clone takes it off the file's memory map.
            state.setdefault(numbers[name], {})[key] = self._team.shard(value, self._weights[name]).clone()
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state})
