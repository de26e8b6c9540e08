"""The Trainer, which makes a run's first checkpoint, and each next one from the last."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from math import ceil
from pathlib import Path
from statistics import fmean
from time import perf_counter

from safetensors.torch import save_file

from mage_pipeline.config.sections import BUILT_IN_MODELS
from mage_pipeline.core.iteration import train_iteration
from mage_pipeline.core.schedule import scheduled
from mage_pipeline.core.types import Matchup, Metrics, Step, Trial, steps_of
from mage_pipeline.engines import Engine
from mage_pipeline.engines.auto import choose_engine
from mage_pipeline.envs.seeds import derive
from mage_pipeline.errors import MageError
from mage_pipeline.experiment import Experiment
from mage_pipeline.experiment.trials import new_trials
from mage_pipeline.extensions.snapshots import carry_snapshots
from mage_pipeline.log import say
from mage_pipeline.models.loading import check_learners, load_policy, model_folder
from mage_pipeline.scale.overlap import keep_behind
from mage_pipeline.scale.remote import Remote
from mage_pipeline.scale.resident import Output, Resident, advising
from mage_pipeline.storage.checkpoint import Checkpoint, CheckpointState, ModelSource, Weights, save_parts
from mage_pipeline.training.formats import teach_format
from mage_pipeline.training.metrics import rollout_metrics
from mage_pipeline.training.state import Parts, join_run, sample_population, training_pool
from mage_pipeline.training.warmup import warm_up

_WARMUP_LINES = 50


class Trainer:
    """One serves a whole run, with all the members of its population. It shares the GPU with the run's `engines`."""

    def __init__(self, experiment: Experiment, model: ModelSource, engines: Sequence[Engine] = ()) -> None:
        check_learners(settings := experiment.settings)
        self.experiment, self.model, self._engines = experiment, model, engines
        engine, is_remote = choose_engine(settings, model), settings.train.processes > 1 or settings.train.overlap
        self._learner: Remote | Resident = Resident(experiment.functions.get("train.loss_term"))
        if is_remote:
            self._learner = Remote(settings, experiment.digests.get("train.loss_term"))
        self._shares_model = engine == "transformers" and not (is_remote or settings.ray.address)
        """Whether the engine samples with the very weights that are trained."""
        self._takes_turns = not (self._shares_model or engine == "server" or settings.train.overlap)
        """Whether engine and learner each have a copy of the model, of which one at a time fits the GPU."""

    def start(self, into: Checkpoint, member: int = 0) -> None:
        """Write a member's first checkpoint, warmed up if the settings say so."""
        experiment, settings, own = self.experiment, self.experiment.settings, self.experiment.members[member]
        adapter = Checkpoint(Path(settings.train.init_adapter)) if settings.train.init_adapter else None
        if adapter and adapter.digest_weights() != experiment.digests["train.init_adapter"]:
            raise MageError("train.init_adapter changed during this run. Run it again.")
        met = [] if self.model.name in BUILT_IN_MODELS else Checkpoint(Path(model_folder(self.model))).opponents_met()
        state = CheckpointState(
            self.model, 0, [], learner=member, hyperparameters=own, met=met, began=experiment.beginning()
        )
        if adapter:
            origin = [{"init_adapter": settings.train.init_adapter}]
            state = replace(state, met=met + adapter.opponents_met(), origin=origin)
        state = join_run(experiment, state)
        self._free_gpu()
        with advising(settings.train):
            policy = load_policy(self.model, settings.model)
            policy.load(adapter)
            if settings.train.method == "full":
                policy.train_whole()
            elif not adapter:
                policy.new_adapter(settings.lora, derive(settings.seed, "adapter"))
            if settings.warms_up:
                _report_losses(warm_up(experiment, own, policy), settings.warmup_steps)
            if settings.teaches_format:
                teach_format(experiment, own, policy)
            policy.save(into, met=state.met)
            save_file({}, into.optimizer)
        if not self._shares_model:
            policy.leave_gpu()
        if adapter and settings.warms_up:
            adapter.copy_agent(into.initial)
        into.write_state(state)

    def iterate(
        self, checkpoint: Checkpoint, into: Checkpoint, matchups: Sequence[Matchup] = ()
    ) -> tuple[list[Trial], Metrics]:
        """One iteration without Prefect, on the first engine. Returns its trials and metrics."""
        experiment, engine, started = self.experiment, self._engines[0], perf_counter()
        matchups = matchups or sample_population(experiment, checkpoint, checkpoint.peek()["iteration"] + 1)
        trials = new_trials(experiment.trained_games, engine, Weights(self.model, checkpoint), matchups, False)
        parts = Parts(experiment, checkpoint, engine)

        def update(steps: Sequence[Step]) -> Metrics:
            if parts.bank:
                parts.bank.learn(trials)
            played = perf_counter()
            metrics = self.update(checkpoint, trials, parts, into)
            return metrics | {"seconds/sampling": played - started, "seconds/update": perf_counter() - played}

        metrics = train_iteration(trials, experiment.settings.trial.episodes, parts.credit, update)
        return trials, rollout_metrics(experiment, trials) | metrics

    def update(
        self, checkpoint: Checkpoint, trials: Sequence[Trial], parts: Parts, into: Checkpoint, keep: bool = True
    ) -> Metrics:
        """Learn from the trials' advantages, and write the next checkpoint.

        Unless it is to `keep`, the checkpoint holds only what the engines need, and no other Trainer can continue it.
        """
        before = checkpoint.read_state()
        state = replace(before, iteration=before.iteration + 1)
        settings = scheduled(self.experiment.settings.with_hyperparameters(state.hyperparameters), state.iteration)
        passes_model = not keep and checkpoint.is_full and not settings.snapshots.is_due(state.iteration)
        if passes_model:
            into.make_passing()
        self._free_gpu()
        output = Output(into, weights=not (passes_model and self._shares_model), optimizer=keep)
        metrics = self._learner.update(settings, checkpoint, steps_of(trials), state, output)
        checkpoint.restore(parts.standing)  # This may be a second try.
        parts.standing.learn(trials)
        state = replace(state, parts=save_parts(into.folder, parts))
        carry_snapshots(settings.snapshots, checkpoint, into, state)
        if settings.train.overlap and keep:
            keep_behind(checkpoint, before, into)
        parts.keep_only(training_pool(self.experiment, into))  # It changes the state's values in place.
        into.write_state(state)
        self._learner.commit(into, leave_gpu=self._takes_turns)
        return metrics

    def close(self) -> None:
        self._learner.close()

    def _free_gpu(self) -> None:
        if self._takes_turns:
            for engine in self._engines:
                engine.sleep()


def _report_losses(losses: Iterator[float], steps: int) -> None:
    stride = ceil(steps / _WARMUP_LINES)
    for done in range(0, steps, stride):
        say(f"Warm-up {min(done + stride, steps)}/{steps}  loss {fmean(islice(losses, stride)):.3f}")
