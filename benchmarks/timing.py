"""Clocks, and the iteration that several benchmarks time."""

import platform
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch

from mage_pipeline.config import Settings
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.models import cpu
from mage_pipeline.models.loading import load_policy
from mage_pipeline.models.policy import Policy
from mage_pipeline.rollout.base_model import base_model
from mage_pipeline.rollout.experiment import Experiment, resolve
from mage_pipeline.rollout.lineup import against_pool, choose_sampling
from mage_pipeline.rollout.matchups import sample_matchups
from mage_pipeline.rollout.speakers import ModelPlayer
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import CreditedStep
from mage_pipeline.training.advantages import add_advantages
from mage_pipeline.training.optimizer import Optimizer
from mage_pipeline.training.update import update


class Iteration(NamedTuple):
    seconds: float
    steps: Sequence[CreditedStep]
    metrics: dict[str, float]


def now() -> float:
    """The time in seconds, once a GPU has finished its queued work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return perf_counter()


def seconds(work: Callable[[], Any]) -> float:
    started = now()
    work()
    return now() - started


def describe_machine() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    library = ", with oneDNN's products" if cpu.PREFERS_ONEDNN else ""
    return f"{processor}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads{library}"


def kuhn(model: ModelConfig, memory: str = "history", groups: int = 16) -> Experiment:
    """The usual workload: Kuhn poker, in groups of 8 trials of three hands each."""
    rollout = {"groups": groups, "max_reply_tokens": 6}
    return resolve(Settings(model=model).changed(env={"name": "kuhn_poker"}, trial={"memory": memory}, rollout=rollout))


def fresh_policy(settings: Settings) -> Policy:
    """The process's one copy of the model, untrained and ready for the settings' method."""
    policy = load_policy(base_model(resolve(settings)), settings.model)
    if settings.train.method == "full":
        policy.load(None)
        policy.train_whole()
    else:
        policy.new_adapter(settings.lora, seed=0)
    return policy


def sample(experiment: Experiment, policy: Policy) -> Sequence[CreditedStep]:
    """Play the first iteration's trials, and give their steps with advantages."""
    settings = experiment.settings
    engine = TransformersEngine(policy, settings.rollout.pack_tokens, settings.rollout.cache_tokens)
    agent = ModelPlayer(experiment.spec, engine, policy.tokenizer, choose_sampling(settings, evaluating=False))
    rollouts = against_pool(experiment, agent).play(Rollouts(sample_matchups(experiment, 1)), settings.trial.episodes)
    return add_advantages(experiment, rollouts, {}).advantages


def learn(settings: Settings, policy: Policy, steps: Sequence[CreditedStep]) -> dict[str, float]:
    """Update the policy's weights in memory, and give the update's metrics."""
    return update(policy, Optimizer(policy, settings.train), steps, settings.train, seed=0)


def iterate(experiment: Experiment, policy: Policy) -> Iteration:
    """Time a run's first iteration. Unlike `train_iteration`, it reads and writes no checkpoint."""
    started = now()
    steps = sample(experiment, policy)
    metrics = learn(experiment.settings, policy, steps)
    return Iteration(now() - started, steps, metrics)
