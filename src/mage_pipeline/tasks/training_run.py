"""The bookkeeping around training: resuming, recording each iteration, and publishing."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mage_pipeline.experiment import Experiment
from mage_pipeline.files import (
    FORMAT,
    copy_folder,
    digest_of,
    digest_path,
    is_intact,
    read_json,
    remove,
    replacing,
    seal,
    write_json,
    write_text,
)
from mage_pipeline.fingerprint import Fingerprint
from mage_pipeline.history import History, dropped_under_less
from mage_pipeline.league import entrants
from mage_pipeline.learner.lineage import continue_checkpoint
from mage_pipeline.models.checkpoint import STATE, CheckpointState, is_full, weight_files
from mage_pipeline.models.source import ModelSource, pin_model
from mage_pipeline.params import Overrides, to_yaml
from mage_pipeline.population.learners import gather, inherit, learners_in
from mage_pipeline.report.idling import IdleWatch
from mage_pipeline.report.metrics import reward_by_episode
from mage_pipeline.report.progress import TrainingProgress, say
from mage_pipeline.tables import ADVANTAGES
from mage_pipeline.tasks.playing import forget_failures, rows
from mage_pipeline.tasks.rounds import Round, Selection, file_rounds, judge
from mage_pipeline.tasks.run import Ref, Run
from mage_pipeline.tracking import Store, Tracker, open_store, training_tags
from mage_pipeline.workspace import RUN_RECORD, Workspace, claim, open_stage

_FIRST_LEADS = Selection(0, (), {})


class TrainingRun(Run):
    evaluating = False

    def __init__(
        self, experiment: Experiment, inputs: Fingerprint, model: ModelSource, workspace: Workspace, history: History
    ) -> None:
        self.inputs, self.workspace, self.history = inputs, workspace, history
        super().__init__(experiment, model, inputs.key(model), history.folder)
        self.episodes, self.iterations = experiment.settings.trial.episodes, experiment.settings.train.iterations
        self.learners = range(len(experiment.learners))
        self._tracker: Tracker | None = None
        self._logged: set[int] = set()

    @contextmanager
    def tracked(self, store: Store) -> Iterator[None]:
        """In a run of its own for each length of training, unless MLflow already has this very result."""
        if self.started and self.history.newest(self.iterations) == self.iterations:
            last = self.history.checkpoint(self.iterations)
            if store.find(training_tags(self.key, digest_path(last))):
                yield
                return
        attempt = digest_of(self.history.identity(), self.iterations)
        with store.track({"mage.key": self.key, "mage.attempt": attempt}) as self._tracker:
            self._logged = self._tracker.logged_steps("tokens/sampled")
            resumed = {"resumed_at_iteration": self.history.first} if self.experiment.resumed else {}
            fixed = self.inputs.fixed | {"pinned_revision": self.model.revision} | resumed
            self._tracker.log_settings(fixed, self.inputs.loose)
            yield

    @property
    def started(self) -> bool:
        return self.history.is_whole(self.history.first)

    @property
    def checkpoints(self) -> list[Ref]:
        """The newest of each learner."""
        return [self.refer(folder) for folder in learners_in(self.history.checkpoint(self._done))]

    def selects_at(self, iteration: int) -> bool:
        return len(self.learners) > 1 and iteration % self.experiment.settings.learners.select_every == 0

    def keep_checkpoints(self, iteration: int, made: Sequence[Ref], selection: Selection = _FIRST_LEADS) -> None:
        folders = [self.path(each) / "checkpoint" for each in made]
        if selection.heirs:
            inherit(folders, selection.heirs)
        with replacing(self.history.checkpoint(iteration)) as draft:
            gather(folders, selection.leader, draft)

    def resume(self) -> range:
        """The iterations that remain."""
        self.history.remove_drafts()
        self._done = self.history.newest(up_to=self.iterations)
        self._lost = [
            each for each in range(self.history.first + 1, self._done) if not is_intact(self.history.rollouts(each))
        ]
        if self._done:
            say(f"Continuing from the checkpoint of iteration {self._done}.")
        if self._lost:
            say(
                f"Warning: the rollouts of iterations {', '.join(map(str, self._lost)):.200} are damaged or gone. "
                "The curves leave them out, and the agent is unharmed."
            )
        if len(self.learners) > 1 and self.iterations % self.experiment.settings.learners.select_every:
            say("Warning: train.iterations is no multiple of learners.select_every, so the run will end unjudged.")
        # MLflow may lag the checkpoints after a kill, or be empty in a fresh clone.
        for iteration in self._recorded():
            self._log(iteration)
        self._progress = TrainingProgress(self.iterations)
        self._idling = IdleWatch(self.experiment.settings)
        self._leader = CheckpointState.read(self.history.checkpoint(self._done)).learner
        self._enter_league(self._done)
        return range(self._done + 1, self.iterations + 1)

    def record(self, iteration: int, rounds: Sequence[Round], validations: Sequence[Ref]) -> None:
        """File a finished iteration. Once its checkpoint is in place, a resume starts after it."""
        selection = judge(self, iteration, rounds, validations) if validations else Selection(self._leader, (), {})
        steps = list(rows(self, ADVANTAGES, [rounds[selection.leader].advantages]))
        with replacing(self.history.rollouts(iteration)) as draft:
            metrics = file_rounds(self, rounds, selection, draft)
            seal(draft)
        self.keep_checkpoints(iteration, [each.updated for each in rounds], selection)
        self._done, self._leader = iteration, selection.leader
        self._enter_league(iteration)

        remove(self.scratch)
        self.history.prune(iteration, self.experiment.settings.train.keep_checkpoints)
        self._log(iteration)
        self._progress.show(iteration, metrics, steps)
        self._idling.check(iteration, steps)

    def publish(self) -> None:
        checkpoints = {
            "checkpoint": self.refer(self.history.checkpoint(self._done)),
            "start": self.refer(self.history.checkpoint(self.history.first)),
        }
        record = {
            "format": FORMAT,
            "key": self.key,
            "digests": self.inputs.digests,
            "inputs": self.inputs.itemised(self.model),
            "origin": CheckpointState.read(self.history.checkpoint(self._done)).origin,
            "warmed_up": self.experiment.settings.warms_up and not self.experiment.resumed,
            "checkpoints": {name: ref.digest for name, ref in checkpoints.items()},
        }
        self.workspace.require_own("train", recorded=False)  # A file may have been put there meanwhile.
        curve, published = [], self.workspace.train
        with replacing(published) as draft:
            for name, ref in checkpoints.items():
                copy_folder(self.path(ref), draft / name)
            (draft / "rollouts").mkdir()
            for iteration in self._recorded():
                copy_folder(folder := self.history.rollouts(iteration), draft / "rollouts" / folder.name)
                rewards = reward_by_episode(self._metrics(iteration))
                curve.append({"iteration": iteration, "first_episode": rewards[0], "last_episode": rewards[-1]})
            write_json(draft / "curve.json", curve)
            write_json(draft / "metrics.json", curve[-1] if curve else {"iteration": self._done})
            write_json(draft / RUN_RECORD, record)
            write_text(draft / "params.yaml", to_yaml(self.inputs.params))
        if self._tracker:
            if not is_full(final := published / "checkpoint"):  # A whole model is left to DVC.
                self._tracker.log_files("adapter", [final / name for name in (*weight_files(final), STATE)])
            self._tracker.log_files("train", [published / name for name in ("params.yaml", "curve.json", RUN_RECORD)])
            self._tracker.log_settings({}, training_tags(self.key, checkpoints["checkpoint"].digest))

    def _recorded(self) -> list[int]:
        return sorted({*range(self.history.first + 1, self._done + 1)} - {*self._lost})

    def _enter_league(self, iteration: int) -> None:
        every = self.experiment.settings.league.publish_every
        if (
            iteration > self.history.first
            and every
            and self.experiment.game.seats == 2
            and (iteration % every == 0 or iteration == self.iterations)
        ):
            try:
                entrants.publish(self.experiment, self.history.checkpoint(iteration), self.key)
            except OSError as error:
                say(f"Warning: iteration {iteration} could not be copied to league.folder: {error.strerror}.")

    def _log(self, iteration: int) -> None:
        if self._tracker and iteration not in self._logged:
            self._tracker.log_metrics(iteration, self._metrics(iteration))

    def _metrics(self, iteration: int) -> dict[str, float]:
        return dict(read_json(self.history.rollouts(iteration) / "metrics.json"))


@contextmanager
def open_training(params: str, out: str, overrides: Overrides, staged: bool) -> Iterator[TrainingRun]:
    """`staged`: as a DVC stage, which takes the model that the `pin` stage fixed."""
    with open_stage("train", params, out, overrides, staged) as (experiment, inputs, workspace):
        from mage_pipeline.models.loading import check_learners  # It needs torch.

        settings, resumed = experiment.settings, experiment.resumed
        check_learners(settings)
        model = resumed.model if resumed else workspace.read_pinned_model() if staged else pin_model(settings.model)
        workspace.adopt_published(settings.env.timeout)
        history = workspace.history(inputs.key(model), resumed.iteration if resumed else 0)
        if dropped_under_less(history.rollouts(0).parent, settings.env.timeout):
            with claim(history.folder):
                history.set_aside()
        with claim(history.folder), open_store(workspace.out, settings.tracking.experiment) as store:
            run, itemised = TrainingRun(experiment, inputs, model, workspace, history), inputs.itemised(model)
            if not history.kept() and (earlier := workspace.latest_history()) and earlier.kept()[0] > history.first:
                say(_why_start_over(earlier, itemised))
            if not run.started and settings.train.resume_from:
                continue_checkpoint(experiment, Path(settings.train.resume_from), history.checkpoint(history.first))
            history.note_inputs(itemised)
            forget_failures(run)
            with run.tracked(store), run.connected():
                yield run


def _why_start_over(earlier: History, inputs: dict[str, str]) -> str:
    names = ["the code" if name == "code" else name for name in earlier.changes_to(inputs)]
    cause = f"{', '.join(names):.200} changed" if names else "trials were dropped under a shorter env.timeout"
    if {"model.name", "train.method"} & {*names}:
        return f"Starting over, since {cause}."
    folder = earlier.checkpoint(iteration := earlier.kept()[0])
    shown = os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else folder
    return (
        f"Starting over, since {cause}. To continue from iteration {iteration} instead, set train.resume_from: {shown}"
    )
