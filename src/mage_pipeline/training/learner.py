"""The Learner, which turns one checkpoint and its rollouts into the next checkpoint."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from mage_pipeline.config.sections import TINY_MODELS, Settings, TrainConfig
from mage_pipeline.credit import RunningStats
from mage_pipeline.engines import Engine
from mage_pipeline.engines.auto import choose_engine
from mage_pipeline.envs.seeds import derive
from mage_pipeline.errors import MageError, advising_on_memory
from mage_pipeline.log import say
from mage_pipeline.models.loading import check_learners, load_policy, model_folder
from mage_pipeline.rollout.bank import grow_bank
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.storage.checkpoint import Checkpoint, CheckpointState, ModelSource
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import CreditedStep
from mage_pipeline.training.executor import SERIAL
from mage_pipeline.training.imitation import warm_up
from mage_pipeline.training.opponents import advance_pool
from mage_pipeline.training.optimizer import Optimizer
from mage_pipeline.training.origins import join_run
from mage_pipeline.training.update import update

_KL_EVERY = 10
"""Iterations between measurements of a KL that the loss does not use. Each costs a pass of the base model."""


class Learner:
    """One serves a whole run, with all the members of its population. It shares the GPU with the run's `engines`."""

    def __init__(self, experiment: Experiment, model: ModelSource, engines: Sequence[Engine] = ()) -> None:
        check_learners(settings := experiment.settings)
        self.experiment, self.model, self._engines = experiment, model, engines
        apart = settings.train.processes > 1 or settings.ray.address or choose_engine(settings, model) == "vllm"
        self._takes_turns = bool(apart)
        """Whether engine and learner each have a copy of the model, of which one at a time fits the GPU."""

    def start(self, into: Checkpoint, member: int = 0) -> None:
        """Write a member's first checkpoint, warmed up if the settings say so."""
        experiment, settings, traits = self.experiment, self.experiment.settings, self.experiment.members[member]
        adapter = Checkpoint(Path(settings.train.init_adapter)) if settings.train.init_adapter else None
        if adapter and adapter.digest_weights() != experiment.digests["train.init_adapter"]:
            raise MageError("train.init_adapter changed during this run. Run it again.")
        met = [] if self.model.name in TINY_MODELS else Checkpoint(Path(model_folder(self.model))).opponents_met()
        state = CheckpointState(self.model, 0, [], learner=member, traits=traits, met=met)
        if adapter:
            origin = [{"init_adapter": settings.train.init_adapter}]
            state = replace(state, met=met + adapter.opponents_met(), origin=origin)
        state = join_run(experiment, state)
        with self._taking_gpu(), _advising(settings.train):
            policy = load_policy(self.model, settings.model)
            policy.load(adapter)
            if settings.train.method == "full":
                policy.train_whole()
            elif not adapter:
                policy.new_adapter(settings.lora, derive(settings.seed, "adapter"))
            if settings.warms_up:
                for step, loss in enumerate(warm_up(experiment, experiment.spec.with_traits(traits), policy), 1):
                    say(f"Warm-up {step}/{settings.warmup.steps}  note loss {loss:.3f}")
            policy.save(into, met=state.met)
            Optimizer(policy, settings.train).save(into)
        if adapter and settings.warms_up:
            adapter.copy_agent(into.initial)
        into.write_state(state)

    def update(
        self, checkpoint: Checkpoint, rollouts: Rollouts, running: RunningStats, into: Checkpoint
    ) -> dict[str, float]:
        """Learn from the rollouts' advantages, and write the next checkpoint. Returns the update's metrics."""
        state = checkpoint.read_state()
        state = replace(state, iteration=state.iteration + 1, running=running)
        settings = self.experiment.settings.with_traits(state.traits)
        arguments = (settings, checkpoint, rollouts.advantages, state, into)
        if settings.train.processes == 1:
            with self._taking_gpu():
                metrics = _update_weights(*arguments)
        else:
            from mage_pipeline.training.distributed import run_processes  # It is slow to import.

            self._rest_engines()
            metrics = run_processes(settings, _update_weights, *arguments)
        if settings.bank.size:
            into.write_bank(
                grow_bank(checkpoint.read_bank(), rollouts.without_failed(), self.experiment.spec, settings.bank.size)
            )
        into.write_state(advance_pool(self.experiment, checkpoint, into, rollouts, state))
        return metrics

    def _rest_engines(self) -> None:
        for engine in self._engines if self._takes_turns else ():
            engine.sleep()

    @contextmanager
    def _taking_gpu(self) -> Iterator[None]:
        self._rest_engines()
        yield
        if self._takes_turns:
            load_policy(self.model, self.experiment.settings.model).leave_gpu()


def _update_weights(
    settings: Settings, checkpoint: Checkpoint, steps: Sequence[CreditedStep], state: CheckpointState, into: Checkpoint
) -> dict[str, float]:
    """Write the new weights and optimiser. With several processes, each of them runs this."""
    policy, executor = load_policy(state.model, settings.model), SERIAL
    on_gpu, done = policy.device.type == "cuda", state.iteration - 1
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with _advising(settings.train):
        policy.load(checkpoint)
        if settings.train.processes > 1:
            from mage_pipeline.training.distributed import DistributedExecutor

            executor = DistributedExecutor(policy, settings.train.strategy)
        optimizer = Optimizer(policy, settings.train, executor)
        optimizer.load(checkpoint)
        seed = derive(settings.seed, "minibatches", done)
        steps = steps if settings.train.learning_rate else ()  # Frozen weights need no gradient.
        metrics = update(policy, optimizer, steps, settings.train, seed, executor, measure_kl=done % _KL_EVERY == 0)
        weights = executor.unshard(policy.weights())
        if executor.is_main:
            policy.save(into, weights, state.met)
        optimizer.save(into)
    if on_gpu:
        metrics["gpu_gigabytes"] = max(executor.gather([torch.cuda.max_memory_allocated()])) / 1e9
    return metrics


def _advising(settings: TrainConfig) -> AbstractContextManager[None]:
    advice = [f"Lower train.pack_tokens (now {settings.pack_tokens or 'the default'})"]
    if not settings.gradient_checkpointing:
        advice.append("set train.gradient_checkpointing to true")
    if settings.method == "full" and (settings.processes == 1 or settings.strategy != "fsdp"):
        advice.append("set train.strategy to fsdp with more train.processes")
    longest = "A pack holds at least one prompt and its reply, which rollout.max_reply_tokens limits."
    return advising_on_memory("the update", f"{', or '.join(advice)}. {longest}")
