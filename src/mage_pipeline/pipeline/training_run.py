"""The course of a training run: where it starts or resumes, what it keeps of each iteration, and what it publishes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mage_pipeline.config.params import Overrides, to_yaml
from mage_pipeline.core.types import Metrics, Trial, steps_of
from mage_pipeline.errors import InputError
from mage_pipeline.experiment import Experiment
from mage_pipeline.experiment.base_model import base_model
from mage_pipeline.extensions.populations import describe_learners, diversity, learners_of, run_selection
from mage_pipeline.league import entrants
from mage_pipeline.log import say, warn
from mage_pipeline.models.source import pin_model
from mage_pipeline.pipeline.fingerprint import Fingerprint
from mage_pipeline.pipeline.records import TrainingLog, open_training_log
from mage_pipeline.pipeline.tracking import open_store
from mage_pipeline.pipeline.workspace import RUN_RECORD, UNPUBLISHED, History, Workspace, open_stage
from mage_pipeline.report.progress import IdleWatch, TrainingProgress
from mage_pipeline.scale.overlap import name_lag, one_behind
from mage_pipeline.storage.checkpoint import Checkpoint, ModelSource
from mage_pipeline.storage.files import (
    FORMAT,
    claim,
    copy_folder,
    digest_path,
    is_intact,
    replacing,
    write_json,
    write_text,
)
from mage_pipeline.training.metrics import (
    BEST_ITERATION,
    VALIDATION_REWARD,
    reward_by_episode,
    rollout_metrics,
    validation_metrics,
    validation_score,
)
from mage_pipeline.training.state import continue_checkpoint


class Outcome(NamedTuple):
    """What one learner did in one iteration."""

    trials: Sequence[Trial]
    checkpoint: Checkpoint
    metrics: Metrics


class TrainingRun:
    def __init__(
        self, experiment: Experiment, inputs: Fingerprint, model: ModelSource, history: History, log: TrainingLog
    ) -> None:
        self.experiment, self.model, self.history, self.key = experiment, model, history, inputs.key(model)
        self._inputs, self._log, self._settings = inputs, log, experiment.settings
        self.iterations, self.done = experiment.settings.train.iterations, history.first
        self._idling = IdleWatch(experiment.settings)

    @property
    def started(self) -> bool:
        return self.history.checkpoint(self.history.first).is_whole()

    @property
    def is_finished(self) -> bool:
        """Whether an earlier flow run has done all the iterations, so that only publishing is left."""
        return self.started and self._newest() >= self.iterations

    @property
    def percent_done(self) -> float:
        return 100 * self.done / self.iterations if self.iterations else 100

    def label(self, iteration: int, member: int) -> str:
        return (
            f"iteration {iteration}, learner {member}" if len(self.experiment.members) > 1 else f"iteration {iteration}"
        )

    def to_validate(self, iteration: int) -> Sequence[int]:
        """The learners that are validated after the iteration: all for a selection, and otherwise the leader."""
        if self._settings.selects_at(iteration):
            return range(len(self.experiment.members))
        return [self._leader()] if self._settings.validates_at(iteration) else []

    def start_to_validate(self, iteration: int) -> Checkpoint | None:
        """The agent before RL, at the run's first validation. RL may do harm, and then that one is the best."""
        is_first = self._settings.validates_at(iteration) and BEST_ITERATION not in self._last_metrics()
        return self.history.checkpoint(self.history.first) if is_first else None

    def keeps(self, iteration: int) -> bool:
        """Whether the iteration's checkpoint is written whole. A population's learners take turns by way of theirs."""
        is_due = iteration % self._settings.train.checkpoint_every == 0 or iteration == self.iterations
        is_needed = self._settings.validates_at(iteration) or self._enters_league(iteration)
        return is_due or is_needed or len(self.experiment.members) > 1

    def samples_ahead(self, iteration: int) -> bool:
        """Whether the next iteration is played during this one's update. A selection may yet change who plays it."""
        return (
            bool(self._settings.train.overlap)
            and iteration < self.iterations
            and not self._settings.selects_at(iteration)
        )

    def sampler(self, checkpoint: Checkpoint) -> Checkpoint:
        """The agent that plays the iteration after the checkpoint's."""
        return one_behind(checkpoint) if self._settings.train.overlap else checkpoint

    def resume(self) -> list[Checkpoint]:
        """Go to the newest whole iteration. Returns each learner's checkpoint there."""
        self.history.remove_drafts()
        self.done, horizon = self._newest(), self._settings.train.horizon
        recorded = self._recorded()
        self._progress = TrainingProgress(self.iterations, self._settings.games, [*map(self.history.metrics, recorded)])
        if self.done < self.iterations < horizon:
            say(f"This run ends before its schedules do, at {horizon}. For a whole but shorter one, set train.horizon.")
        if self.done:
            say(f"Continuing from the checkpoint of iteration {self.done}.")
        if lost := sorted({*range(self.history.first + 1, self.done)} - {*recorded}):
            warn(
                f"the rollouts of iterations {', '.join(map(str, lost)):.200} are damaged or gone. "
                "The curves leave them out, and the agent is unharmed."
            )
        if len(self.experiment.members) > 1 and not self._settings.selects_at(self.iterations):
            warn("train.iterations is no multiple of learners.select_every, so the run will end unjudged.")
        elif self._settings.validates and not self._settings.validates_at(self.iterations):
            warn("train.iterations is no multiple of validation.every, so the last checkpoint will not be validated.")
        for iteration in recorded:  # MLflow may lag the checkpoints after a kill, or be empty in a fresh clone.
            self._log.log_iteration(iteration)
        self._enter_league()
        return learners_of(self.history.checkpoint(self.done))

    def record(
        self, outcomes: Sequence[Outcome], validations: Mapping[int, Sequence[Trial]], start: Sequence[Trial] | None
    ) -> list[Checkpoint]:
        """Keep and report the next iteration, after a selection if one is due. Returns its checkpoints.

        `start` is the validation of `start_to_validate`.
        """
        iteration, checkpoints = self.done + 1, [outcome.checkpoint for outcome in outcomes]
        metrics = [rollout_metrics(self.experiment, outcome.trials) | outcome.metrics for outcome in outcomes]
        if self._settings.train.overlap and iteration > 1:
            metrics = [*map(name_lag, metrics)]
        leader = self._leader()
        if len(outcomes) > 1:
            population = describe_learners(checkpoints, [reward_by_episode(own)[-1] for own in metrics])
            if self._settings.selects_at(iteration):
                scores = [*map(validation_score, validations.values())]
                leader, population["learners/diversity"] = scores.index(max(scores)), diversity(validations.values())
                population |= run_selection(self._settings, checkpoints, scores)
            metrics[leader] |= population | {"learners/leader": leader}
        before = validation_metrics(self.history.first, start, self._last_metrics())
        metrics[leader] |= validation_metrics(iteration, validations.get(leader), before)
        played = [outcome.trials for outcome in outcomes]
        self.history.add_rollouts(iteration, list(zip(played, metrics, strict=True)), leader)
        self.done = iteration
        if self.keeps(iteration):
            self.history.add_checkpoint(iteration, checkpoints, leader)
            self._enter_league()
            self.history.prune(iteration, self._settings.train.keep_checkpoints)
            checkpoints = learners_of(self.history.checkpoint(iteration))
        self._log.log_iteration(iteration)
        self._progress.show(iteration, metrics[leader], steps := steps_of(played[leader]))
        self._idling.check(iteration, steps)
        return checkpoints

    def publish(self, workspace: Workspace) -> None:
        history, result, checkpoints = self.history, self._result(), self._checkpoints_to_publish()
        curve = {iteration: _curve_row(iteration, history.metrics(iteration)) for iteration in self._recorded()}
        record = {
            "format": FORMAT,
            "key": self.key,
            "digests": self._inputs.digests,
            "inputs": self._inputs.itemised(self.model),
            "origin": checkpoints["checkpoint"].read_state().origin,
            "warmed_up": self._settings.warms_up and not self._settings.train.resume_from,
            "checkpoints": {name: digest_path(checkpoint.folder) for name, checkpoint in checkpoints.items()},
        }
        workspace.require_own("train", recorded=False)  # A file may have been put there meanwhile.
        with replacing(workspace.train) as draft:
            for name, checkpoint in checkpoints.items():
                copy_folder(checkpoint.folder, draft / name)
            for name in (UNPUBLISHED, "rollouts"):  # DVC needs each of its outputs, even an empty one.
                (draft / name).mkdir(exist_ok=True)
            for iteration in curve:
                copy_folder(folder := history.rollouts(iteration), draft / "rollouts" / folder.name)
            write_json(draft / "curve.json", [*curve.values()])
            write_json(draft / "metrics.json", curve.get(result, {"iteration": result}))
            write_json(draft / RUN_RECORD, record)
            write_text(draft / "params.yaml", to_yaml(self._inputs.params))
        records = [workspace.train / name for name in ("params.yaml", "curve.json", RUN_RECORD)]
        self._log.log_result(checkpoints["checkpoint"], records)

    def _checkpoints_to_publish(self) -> dict[str, Checkpoint]:
        """By the names of their folders. The best and the last both go along, so that a clone has the choice too."""
        history, result, best = self.history, self._result(), self.history.best(self.done)
        iterations = {"checkpoint": result, "start": history.first}
        if best != self.done and not history.checkpoint(best).is_whole():
            warn(f"the best checkpoint, of iteration {best}, is gone. Set train.publish to best to train it again.")
        elif best != self.done:
            iterations[UNPUBLISHED] = self.done if result == best else best
            say(f"Iteration {best} did best in validation. Publishing iteration {result}, as train.publish says.")
        return {name: history.checkpoint(iteration) for name, iteration in iterations.items()}

    def _last_metrics(self) -> Metrics:
        return self.history.metrics(self.done) if self.done > self.history.first else {}

    def _newest(self) -> int:
        return self.history.newest(self.iterations, self._settings.train.publish)

    def _result(self) -> int:
        return self.history.result(self.done, self._settings.train.publish)

    def _leader(self) -> int:
        return int(self.history.checkpoint(self.done).peek().get("learner", 0))

    def _recorded(self) -> list[int]:
        """The finished iterations whose rollouts are whole."""
        return [n for n in range(self.history.first + 1, self.done + 1) if is_intact(self.history.rollouts(n))]

    def _enters_league(self, iteration: int) -> bool:
        every = self._settings.league.publish_every
        is_due = every > 0 and (iteration % every == 0 or iteration == self.iterations)
        return is_due and iteration > self.history.first and bool(entrants.league_games(self.experiment))

    def _enter_league(self) -> None:
        if self._enters_league(self.done):
            try:
                for setup in entrants.league_games(self.experiment):
                    entrants.publish(setup, self.history.checkpoint(self._result()), self.key)
            except OSError as error:
                warn(f"iteration {self._result()} could not be copied to league.folder: {error.strerror}.")


@contextmanager
def open_training(params: str, out: str, overrides: Overrides, staged: bool) -> Iterator[TrainingRun]:
    """The run is published if the block ends without an error. A `staged` one takes the model that DVC has pinned."""
    with open_stage("train", params, out, overrides, staged) as (experiment, inputs, workspace):
        settings = experiment.settings
        source = Checkpoint(Path(settings.train.resume_from)) if settings.train.resume_from else None
        resumed = source.read_state() if source else None
        if resumed and settings.model.revision and pin_model(settings.model) != resumed.model:
            raise InputError(f"model.revision: {source} continues on {resumed.model.revision}. Leave this key out.")
        model = resumed.model if resumed else base_model(experiment, workspace.read_pinned_model() if staged else None)
        workspace.adopt_published()
        history = workspace.history(inputs.key(model), resumed.iteration if resumed else 0)
        with claim(history.folder), open_store(workspace.out, settings.tracking.experiment) as store:
            if not history.kept() and (earlier := workspace.latest_history()) and earlier.kept()[0] > history.first:
                say(_why_start_over(earlier, inputs.itemised(model)))
            if source and not history.checkpoint(history.first).is_whole():
                continue_checkpoint(experiment, source, history.checkpoint(history.first))
            history.note_inputs(inputs.itemised(model))
            with open_training_log(store, settings, history, inputs, model) as log:
                yield (run := TrainingRun(experiment, inputs, model, history, log))
                run.publish(workspace)


def _curve_row(iteration: int, metrics: Metrics) -> dict[str, float]:
    rewards = reward_by_episode(metrics)
    validation = {"validation": metrics[VALIDATION_REWARD]} if VALIDATION_REWARD in metrics else {}
    return {"iteration": iteration, "first_episode": rewards[0], "last_episode": rewards[-1], **validation}


def _why_start_over(earlier: History, inputs: dict[str, str]) -> str:
    names = ["the code" if name == "code" else name for name in earlier.changes_to(inputs)]
    cause = f"{', '.join(names) or 'an input':.200} changed"
    if {"model.name", "train.method"} & {*names}:
        return f"Starting over, since {cause}."
    folder = earlier.checkpoint(iteration := earlier.kept()[0]).folder
    shown = os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else folder
    return (
        f"Starting over, since {cause}. To continue from iteration {iteration} instead, set train.resume_from: {shown}"
    )
