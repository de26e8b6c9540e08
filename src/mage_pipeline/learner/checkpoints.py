"""The learner from checkpoint to checkpoint."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mage_pipeline.config import Settings, TrainConfig
from mage_pipeline.engines.selection import rest_engine
from mage_pipeline.errors import MageError, advising_on_memory
from mage_pipeline.experiment import Experiment
from mage_pipeline.learner.lineage import joining
from mage_pipeline.learner.optimizer import Optimizer
from mage_pipeline.learner.team import ALONE, Team, local_team
from mage_pipeline.learner.update import update
from mage_pipeline.learner.warmup import warm_up
from mage_pipeline.models.checkpoint import INITIAL, CheckpointState, digest_adapter, read_met, weight_files
from mage_pipeline.models.loading import load_policy, model_folder
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.source import TINY_MODELS, ModelSource
from mage_pipeline.rollout.manner import as_learner
from mage_pipeline.seeds import derive
from mage_pipeline.tables import CreditedStep

_KL_EVERY = 10
"""Iterations between measurements of a KL that the loss does not use. Each costs a pass of the base model."""


def first_checkpoint(
    experiment: Experiment, source: ModelSource, into: Path, say: Callable[[str], None], learner: int = 0
) -> None:
    """Warmed up, if the settings say so."""
    traits = experiment.learners[learner]
    experiment = as_learner(experiment, traits)
    settings, adapter = experiment.settings, experiment.settings.train.init_adapter
    if adapter and digest_adapter(Path(adapter)) != experiment.digests["train.init_adapter"]:
        raise MageError("train.init_adapter changed during this run. Run it again.")
    rest_engine()
    policy = load_policy(source, settings.model)
    with _advising(settings.train):
        policy.load(Path(adapter) if adapter else None)
        if settings.train.method == "full":
            policy.train_whole()
        elif not adapter:
            policy.new_adapter(settings.lora, derive(settings.seed, "adapter"))
        if settings.warms_up:
            for step, loss in enumerate(warm_up(experiment, policy), 1):
                say(f"Warm-up {step}/{settings.warmup.steps}  note loss {loss:.3f}")
    inherited = [] if source.name in TINY_MODELS else read_met(Path(model_folder(source)))
    state = CheckpointState(source, 0, [], learner=learner, traits=traits, met=inherited)
    if adapter:
        state = replace(state, met=inherited + read_met(Path(adapter)), origin=[{"init_adapter": adapter}])
    if adapter and settings.warms_up:
        (into / INITIAL).mkdir(parents=True)
        for name in weight_files(Path(adapter)):
            shutil.copyfile(Path(adapter, name), into / INITIAL / name)
    _save(into, policy, Optimizer(policy, settings.train), joining(experiment, state))


def next_checkpoint(
    settings: Settings, checkpoint: Path, steps: Sequence[CreditedStep], running: dict[str, Any], into: Path
) -> dict[str, float]:
    """One iteration's update. Returns its metrics."""
    rest_engine()
    state = CheckpointState.read(checkpoint)
    arguments = (settings, checkpoint, steps, replace(state, iteration=state.iteration + 1, running=running), into)
    if settings.train.processes == 1:
        return _learn(*arguments)
    from mage_pipeline.learner.distributed import run_processes  # Slow to import.

    return run_processes(settings, _learn, *arguments)


def _learn(
    settings: Settings, checkpoint: Path, steps: Sequence[CreditedStep], state: CheckpointState, into: Path
) -> dict[str, float]:
    policy = load_policy(state.model, settings.model)
    on_gpu, done = policy.device.type == "cuda", state.iteration - 1
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with _advising(settings.train):
        policy.load(checkpoint)
        team = local_team(policy, settings.train.gradient_checkpointing)
        if settings.train.processes > 1:
            from mage_pipeline.learner.distributed import AcceleratedTeam

            team = AcceleratedTeam(policy, settings.train.strategy)
        optimizer = Optimizer(policy, settings.train, team)
        optimizer.load(checkpoint)
        seed = derive(settings.seed, "minibatches", done)
        steps = steps if settings.train.learning_rate else ()  # Frozen weights need no gradient.
        metrics = update(policy, optimizer, steps, settings.train, seed, team, measure_kl=done % _KL_EVERY == 0)
        _save(into, policy, optimizer, state, team)
    if on_gpu:
        metrics["gpu_gigabytes"] = max(team.gather([torch.cuda.max_memory_allocated()])) / 1e9
    return metrics


def _save(into: Path, policy: Policy, optimizer: Optimizer, state: CheckpointState, team: Team = ALONE) -> None:
    into.mkdir(parents=True, exist_ok=True)
    optimizer.save(into)
    weights = team.whole(policy.weights())
    if team.leads:
        policy.save(into, weights, state.met)
        state.write(into)


def _advising(settings: TrainConfig) -> AbstractContextManager[None]:
    advice = [f"Lower train.pack_tokens (now {settings.pack_tokens})"]
    if not settings.gradient_checkpointing:
        advice.append("set train.gradient_checkpointing to true")
    if settings.method == "full" and (settings.processes == 1 or settings.strategy != "fsdp"):
        advice.append("set train.strategy to fsdp with more train.processes")
    longest = "A pack holds at least one prompt and its reply, which rollout.max_reply_tokens limits."
    return advising_on_memory("the update", f"{', or '.join(advice)}. {longest}")
