"""Clocks, and the iteration that several benchmarks time."""

import platform
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch

from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.config import Settings
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.rollout.experiment import Experiment, resolve
from mage_pipeline.training.advantages import credit_steps
from mage_pipeline.training.optimizer import Optimizer
from mage_pipeline.training.executor import local_team
from mage_pipeline.training.update import update
from mage_pipeline.models import products
from mage_pipeline.models.loading import load_policy
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.source import pin_model
from mage_pipeline.rollout.matchups import sample_matchups
from mage_pipeline.rollout.lineup import seat_model
from mage_pipeline.rollout.trials import play_trials
from mage_pipeline.rollout.memory import Trials
from mage_pipeline.storage.tables import CreditedStep


class Iteration(NamedTuple):
    seconds: float
    steps: list[CreditedStep]
    metrics: dict[str, float]


def now() -> float:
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
    library = ", with oneDNN's products" if products.prefers_onednn else ""
    return f"{processor}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads{library}"


def kuhn(model: ModelConfig, memory: str = "history", groups: int = 16) -> Experiment:
    """Groups of 8 trials, each of three hands."""
    rollout = {"groups": groups, "max_reply_tokens": 6}
    return resolve(Settings(model=model).changed(env={"name": "kuhn_poker"}, trial={"memory": memory}, rollout=rollout))


def fresh_policy(settings: Settings) -> Policy:
    policy = load_policy(pin_model(settings.model), settings.model)
    policy.new_adapter(settings.lora, seed=0)
    return policy


def sample(experiment: Experiment, policy: Policy) -> list[CreditedStep]:
    settings = experiment.settings
    engine = TransformersEngine(policy, settings.rollout.pack_tokens, settings.rollout.cache_tokens)
    agent = seat_model(experiment, engine, policy.tokenizer)
    _, steps = play_trials(experiment, agent, Trials(sample_matchups(experiment, 1)), settings.trial.episodes)
    return credit_steps(experiment, steps, {})


def learn(settings: Settings, policy: Policy, steps: list[CreditedStep]) -> dict[str, float]:
    team = local_team(policy, settings.train.gradient_checkpointing)
    return update(policy, Optimizer(policy, settings.train), steps, settings.train, 0, team)


def iterate(experiment: Experiment, policy: Policy) -> Iteration:
    """A run's first iteration: games, sampling, credit and the update."""
    started = now()
    steps = sample(experiment, policy)
    metrics = learn(experiment.settings, policy, steps)
    return Iteration(now() - started, steps, metrics)
