"""Hard opponents gain weight in the pool."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from mage_pipeline.config.sections import SamplingConfig
from mage_pipeline.core.matchups import PoolEntry
from mage_pipeline.core.types import Trial, finished


class Standing:
    """The moving average of the last episode's reward, by opponent."""

    def __init__(self, settings: SamplingConfig) -> None:
        self.settings, self.rewards = settings, dict[str, float]()

    def learn(self, trials: Sequence[Trial]) -> None:
        rewards, decay = defaultdict(list), self.settings.decay
        for trial in finished(trials):
            rewards[trial.matchup.opponent].append(trial.agent.episodes[-1].reward * trial.game.common_scale)
        for name, reward in zip(rewards, map(fmean, rewards.values()), strict=True):
            self.rewards[name] = decay * self.rewards.get(name, reward) + (1 - decay) * reward

    def reweigh(self, pool: Sequence[PoolEntry]) -> Sequence[PoolEntry]:
        best, worst = max(self.rewards.values(), default=0), min(self.rewards.values(), default=0)
        if best == worst:
            return pool
        # An opponent that has not been met counts as the hardest, so that it soon is.
        hardness = {entry.opponent: (best - self.rewards.get(entry.opponent, worst)) / (best - worst) for entry in pool}
        return [
            entry._replace(weight=entry.weight * (1 + self.settings.focus * hardness[entry.opponent])) for entry in pool
        ]

    def state_dict(self) -> dict[Any, Any]:
        return {"standing": self.rewards}

    def load_state_dict(self, state: Mapping[Any, Any]) -> None:
        self.rewards = state["standing"]
