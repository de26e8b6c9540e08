"""AdamW, with a state that is stored without pickling."""

from math import isfinite
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from mage_pipeline.config import TrainConfig
from mage_pipeline.errors import MageError
from mage_pipeline.files import digest_path
from mage_pipeline.learner.team import ALONE, Team
from mage_pipeline.models.checkpoint import OPTIMIZER
from mage_pipeline.models.policy import Policy

_saved: dict[str, dict[str, torch.Tensor]] = {}
"""The newest state, by the digest of its file, which the next update then need not read."""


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
        _saved.clear()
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
        if self._policy.device.type == "cpu" and self._team.leads:  # A GPU's memory is needed for sampling.
            _saved.clear()
            _saved[digest_path(folder / OPTIMIZER)] = whole

    def load(self, folder: Path) -> None:
        saved = _saved.pop(digest_path(folder / OPTIMIZER), None)
        for entry, value in (saved or load_file(folder / OPTIMIZER)).items():
            name, key = entry.split("/")
            weight = self._weights[name]
            # The copy takes it off the file's memory map.
            self._adam.state[weight][key] = self._team.shard(value, weight).to(weight.device, copy=not saved)
