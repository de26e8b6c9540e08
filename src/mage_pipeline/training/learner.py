"""The Learner, which turns one checkpoint and its rollouts into the next checkpoint."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from math import ceil
from pathlib import Path
from statistics import fmean

from mage_pipeline.config.sections import BUILT_IN_MODELS
from mage_pipeline.credit import RunningStats
from mage_pipeline.engines import Engine
from mage_pipeline.engines.auto import choose_engine
from mage_pipeline.envs.seeds import derive
from mage_pipeline.errors import MageError
from mage_pipeline.log import say
from mage_pipeline.models.loading import check_learners, load_policy, model_folder
from mage_pipeline.rollout.bank import grow_bank
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.storage.checkpoint import Checkpoint, CheckpointState, ModelSource
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.training.imitation import warm_up
from mage_pipeline.training.opponents import advance_pool
from mage_pipeline.training.optimizer import Optimizer
from mage_pipeline.training.origins import join_run
from mage_pipeline.training.remote import RemoteTrainer
from mage_pipeline.training.trainer import Output, Trainer, advising

_WARMUP_LINES = 50


class Learner:
    """One serves a whole run, with all the members of its population. It shares the GPU with the run's `engines`."""

    def __init__(self, experiment: Experiment, model: ModelSource, engines: Sequence[Engine] = ()) -> None:
        check_learners(settings := experiment.settings)
        self.experiment, self.model, self._engines = experiment, model, engines
        engine, is_remote = choose_engine(settings, model), settings.train.processes > 1 or settings.overlaps
        self._trainer = RemoteTrainer(settings) if is_remote else Trainer()
        self._shares_model = engine == "transformers" and not (is_remote or settings.ray.address)
        """Whether the engine samples with the very weights that are trained."""
        self._takes_turns = not (self._shares_model or engine == "server" or settings.overlaps)
        """Whether engine and learner each have a copy of the model, of which one at a time fits the GPU."""

    def start(self, into: Checkpoint, member: int = 0) -> None:
        """Write a member's first checkpoint, warmed up if the settings say so."""
        experiment, settings, traits = self.experiment, self.experiment.settings, self.experiment.members[member]
        adapter = Checkpoint(Path(settings.train.init_adapter)) if settings.train.init_adapter else None
        if adapter and adapter.digest_weights() != experiment.digests["train.init_adapter"]:
            raise MageError("train.init_adapter changed during this run. Run it again.")
        met = [] if self.model.name in BUILT_IN_MODELS else Checkpoint(Path(model_folder(self.model))).opponents_met()
        state = CheckpointState(self.model, 0, [], learner=member, traits=traits, met=met, began=experiment.beginning())
        if adapter:
            origin = [{"init_adapter": settings.train.init_adapter}]
            state = replace(state, met=met + adapter.opponents_met(), origin=origin)
        state = join_run(experiment, state)
        self._rest_engines()
        with advising(settings.train):
            policy = load_policy(self.model, settings.model)
            policy.load(adapter)
            if settings.train.method == "full":
                policy.train_whole()
            elif not adapter:
                policy.new_adapter(settings.lora, derive(settings.seed, "adapter"))
            if settings.warms_up:
                _report_losses(warm_up(experiment, experiment.spec.with_traits(traits), policy), settings.warmup_steps)
            policy.save(into, met=state.met)
            Optimizer(policy, settings.train).save(into)
        if not self._shares_model:
            policy.leave_gpu()
        if adapter and settings.warms_up:
            adapter.copy_agent(into.initial)
        into.write_state(state)

    def update(
        self, checkpoint: Checkpoint, rollouts: Rollouts, running: RunningStats, into: Checkpoint, keep: bool = True
    ) -> dict[str, float]:
        """Learn from the rollouts' advantages, and write the next checkpoint. Returns the update's metrics.

        Unless it is to `keep`, the checkpoint holds only what the engines need, and no other Learner can continue it.
        """
        before = checkpoint.read_state()
        state = replace(before, iteration=before.iteration + 1, running=running)
        settings = self.experiment.settings.with_traits(state.traits)
        passes_model = not keep and checkpoint.is_full and not settings.snapshots.is_due(state.iteration)
        if passes_model:
            into.make_passing()
        self._rest_engines()
        output = Output(into, weights=not (passes_model and self._shares_model), optimizer=keep)
        metrics = self._trainer.update(settings, checkpoint, rollouts.advantages, state, output)
        if rollouts.linked_notes:
            into.write_notes(rollouts.linked_notes)
        elif settings.bank.size:
            into.write_bank(
                grow_bank(checkpoint.read_bank(), rollouts.without_failed(), self.experiment.spec, settings.bank.size)
            )
        if settings.overlaps and keep:
            into.write_behind(checkpoint, before)
        into.write_state(advance_pool(self.experiment, checkpoint, into, rollouts, state))
        self._trainer.settle(into, leave_gpu=self._takes_turns)
        return metrics

    def close(self) -> None:
        self._trainer.close()

    def _rest_engines(self) -> None:
        for engine in self._engines if self._takes_turns else ():
            engine.sleep()


def _report_losses(losses: Iterator[float], steps: int) -> None:
    stride = ceil(steps / _WARMUP_LINES)
    for done in range(0, steps, stride):
        say(f"Warm-up {min(done + stride, steps)}/{steps}  loss {fmean(islice(losses, stride)):.3f}")
