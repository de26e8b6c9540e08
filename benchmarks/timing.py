"""Clocks, and the iteration that several benchmarks time."""

import platform
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch

from mage_pipeline.config import CreditConfig, Settings
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.core.credit import Credit
from mage_pipeline.core.iteration import train_iteration
from mage_pipeline.core.learner import Learner
from mage_pipeline.core.players import ModelPlayer
from mage_pipeline.core.types import Step, Trial, steps_of
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.experiment import Experiment
from mage_pipeline.experiment.base_model import base_model
from mage_pipeline.experiment.loading import resolve
from mage_pipeline.experiment.trials import against_pool, choose_sampling, style_for, training_matchups
from mage_pipeline.models import cpu
from mage_pipeline.models.loading import load_policy
from mage_pipeline.models.policy import Policy


class Iteration(NamedTuple):
    seconds: float
    steps: Sequence[Step]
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
    """The usual workload: Kuhn poker, in groups of 8 trials of three hands each, and one optimiser step."""
    rollout = {"note_form": False, "groups": groups, "group_size": 8, "max_reply_tokens": 6}
    settings = Settings(model=model).changed(env={"name": "kuhn_poker"}, trial={"memory": memory}, rollout=rollout)
    return resolve(settings.changed(train={"minibatches": 1}))


def fresh_policy(settings: Settings) -> Policy:
    """The process's one copy of the model, untrained and ready for the settings' method."""
    policy = load_policy(base_model(resolve(settings)), settings.model)
    if settings.train.method == "full":
        policy.load(None)
        policy.train_whole()
    else:
        policy.new_adapter(settings.lora, seed=0)
    return policy


def play(experiment: Experiment, policy: Policy, credit: CreditConfig, iteration: int) -> Sequence[Trial]:
    """Play an iteration's trials, and give their steps advantages."""
    settings = experiment.settings
    engine = TransformersEngine(policy, settings.rollout.pack_tokens, settings.rollout.cache_tokens)
    setup, sampling = experiment.setup(), choose_sampling(settings, evaluating=False)
    agent = ModelPlayer(style_for(setup.spec, policy.tokenizer), engine, sampling)
    trials = against_pool(setup, agent, training_matchups(experiment, iteration))
    train_iteration(trials, settings.trial.episodes, Credit(credit), update=len)
    return trials


def sample(experiment: Experiment, policy: Policy) -> Sequence[Step]:
    """The steps of the first iteration."""
    return steps_of(play(experiment, policy, experiment.settings.credit, 1))


def learn(settings: Settings, policy: Policy, steps: Sequence[Step]) -> dict[str, float]:
    """Update the policy's weights in memory, and give the update's metrics."""
    return Learner(policy, settings.train).update(steps)


def iterate(experiment: Experiment, policy: Policy) -> Iteration:
    """Time a run's first iteration. It reads and writes no checkpoint."""
    started = now()
    steps = sample(experiment, policy)
    metrics = learn(experiment.settings, policy, steps)
    return Iteration(now() - started, steps, metrics)
