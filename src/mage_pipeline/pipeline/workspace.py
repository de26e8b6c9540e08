"""The output folder: what is published in it, and the resume state that DVC never sees."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from mage_pipeline.config.params import Overrides, to_yaml
from mage_pipeline.config.sections import AgentConfig
from mage_pipeline.core.types import Metrics, Trial
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.experiment import Experiment
from mage_pipeline.experiment.loading import load_experiment, work_folder
from mage_pipeline.extensions.populations import gather
from mage_pipeline.pipeline.fingerprint import Fingerprint, fingerprint
from mage_pipeline.storage import ownership
from mage_pipeline.storage.checkpoint import Checkpoint, ModelSource
from mage_pipeline.storage.files import (
    FORMAT,
    claim,
    copy_folder,
    digest_of,
    digest_path,
    is_intact,
    read_json,
    read_record,
    read_text,
    remove,
    remove_drafts,
    replacing,
    seal,
    write_json,
    write_text,
)
from mage_pipeline.tables import ADVANTAGES, MATCHUPS, save_trials
from mage_pipeline.training.metrics import BEST_ITERATION


class History:
    """A training run's resume state: its checkpoints and rollouts by iteration, and what it was started with.

    The first checkpoint is the agent as the run found it: at iteration 0, or at that of `train.resume_from`.
    """

    def __init__(self, folder: Path, first: int = 0) -> None:
        self.folder, self.first = folder, first

    def checkpoint(self, iteration: int) -> Checkpoint:
        return Checkpoint(self.folder / "checkpoints" / f"{iteration:06}")

    def rollouts(self, iteration: int) -> Path:
        return self.folder / "rollouts" / f"{iteration:06}"

    def metrics(self, iteration: int) -> Metrics:
        return dict(read_json(self.rollouts(iteration) / "metrics.json"))

    def kept(self) -> list[int]:
        """The iterations that have a checkpoint, newest first."""
        return sorted((int(folder.name) for folder in self.folder.glob("checkpoints/[0-9]*")), reverse=True)

    def best(self, up_to: int) -> int:
        """The iteration that had validated best by then. Before any validation, it is that one itself."""
        try:
            return int(self.metrics(up_to).get(BEST_ITERATION, up_to))
        except InputError:  # The first iteration has no metrics, and another's may be damaged.
            return up_to

    def result(self, iteration: int, publish: str) -> int:
        """The iteration that a run publishes if it ends at this one."""
        return self.best(iteration) if publish == "best" else iteration

    def newest(self, up_to: int, publish: str = "last") -> int:
        """The last iteration whose checkpoint and rollouts are whole, as is the checkpoint that it would publish."""
        for iteration in (kept for kept in self.kept() if self.first < kept <= up_to):
            needed = map(self.checkpoint, {iteration, self.result(iteration, publish)})
            if is_intact(self.rollouts(iteration)) and all(checkpoint.is_whole() for checkpoint in needed):
                return iteration
        return self.first

    def add_rollouts(self, iteration: int, learners: Sequence[tuple[Sequence[Trial], Metrics]], leader: int) -> None:
        """Store what each learner played. As in a checkpoint, the folder is the leader's and holds the others'."""
        with replacing(self.rollouts(iteration)) as draft:
            for number, (trials, metrics) in enumerate(learners):
                folder = draft if number == leader else draft / "peers" / str(number)
                MATCHUPS.save(folder, [trial.matchup for trial in trials])
                save_trials(folder, trials, ADVANTAGES)
                write_json(folder / "metrics.json", metrics)
            seal(draft)

    def add_checkpoint(self, iteration: int, learners: Sequence[Checkpoint], leader: int = 0) -> None:
        """Move the learners' checkpoints in. From then on, a resume starts after this iteration."""
        with replacing(self.checkpoint(iteration).folder) as draft:
            gather(learners, leader, Checkpoint(draft))

    def remove_drafts(self) -> None:
        for name in ("checkpoints", "rollouts"):
            remove_drafts(self.folder / name)

    def prune(self, newest: int, keep: int) -> None:
        """Remove all but the first checkpoint and the `keep` up to `newest`. Later ones, from a longer run, stay.

        A run may resume or end at any that stays, so the one that was best at that time stays too.
        """
        kept = self.kept()
        old = set([iteration for iteration in kept if self.first < iteration <= newest][keep:])
        for iteration in old - {self.best(staying) for staying in {*kept} - old}:
            remove(self.checkpoint(iteration).folder)

    def identity(self) -> str:
        """An id that differs between two folders with the same run, even if one is a copy of the other."""
        if not (file := self.folder / ".identity").exists():
            write_text(file, uuid4().hex)
        return digest_of(read_text(file), str(self.folder))

    def note_inputs(self, inputs: Mapping[str, str]) -> None:
        write_json(self.folder / "inputs.json", {"format": FORMAT, "inputs": dict(inputs)})

    def changes_to(self, inputs: Mapping[str, str]) -> list[str]:
        """The names of the inputs that differ from those that this run noted."""
        try:
            own = read_record(self.folder / "inputs.json")["inputs"]
        except InputError:  # An earlier release noted none.
            return ["code"]
        return [name for name in {**inputs, **own} if inputs.get(name) != own.get(name)]


RUN_RECORD = "run.json"
UNPUBLISHED = "unpublished"
"""The folder of the last or the best checkpoint, whichever is not the result. It is empty if they are the same."""


class Workspace:
    def __init__(self, out: Path | str) -> None:
        self.out = Path(out)
        self._pinned_model = self.out / "prepared" / "model.json"
        self.prepared_trials = self.out / "prepared" / "trials"
        self.train = self.out / "train"
        self.evaluation = self.out / "evaluation"
        self.report = self.out / "report"
        self.league_report = self.out / "league" / "report.html"
        self.work = work_folder(out)

    def resolved(self, stage: str) -> Path:
        return self.out / "resolved" / stage

    def write_resolved(self, stage: str, inputs: Fingerprint) -> None:
        write_text(self.resolved(stage) / "params.yaml", to_yaml(inputs.params))
        write_json(self.resolved(stage) / "digests.json", inputs.digests)

    def confirm_resolved(self, stage: str, inputs: Fingerprint) -> None:
        """Stop unless the loaded inputs have the resolved digests, under which DVC will file the stage's outputs."""
        resolved = read_json(self.resolved(stage) / "digests.json")
        if changed := [name for name, digest in inputs.digests.items() if resolved.get(name) != digest]:
            raise MageError(f"{', '.join(changed)} changed during this run. Run it again; finished work is kept.")

    def is_resolved(self, stage: str, inputs: Fingerprint) -> bool:
        folder = self.resolved(stage)
        same_params = (folder / "params.yaml").read_text(encoding="utf-8") == to_yaml(inputs.params)
        return same_params and read_json(folder / "digests.json") == inputs.digests

    def protect_inputs(self, experiment: Experiment) -> None:
        settings = experiment.settings
        agents = {
            f"the opponent '{name}'": opponent.checkpoint
            for setup in experiment.games
            for name, opponent in setup.game.opponents.items()
            if isinstance(opponent, AgentConfig)
        }
        starts = {"model.name": settings.model.name, "train.init_adapter": settings.train.init_adapter}
        for key, folder in (starts | agents).items():
            if folder and any(Path(folder).resolve().is_relative_to(own.resolve()) for own in (self.train, self.work)):
                raise InputError(f"{key}: this run would overwrite {folder}. Copy it, and name the copy.")
        # Another run's checkpoint in the work folder is safe, since the run that continues it has a key of its own.
        if (folder := settings.train.resume_from) and Path(folder).resolve().is_relative_to(self.train.resolve()):
            raise InputError(f"train.resume_from: this run would overwrite {folder}. Copy it, and name the copy.")

    def write_pinned_model(self, model: ModelSource) -> None:
        write_json(self._pinned_model, model._asdict())

    def read_pinned_model(self) -> ModelSource:
        return ModelSource(**read_json(self._pinned_model))

    def history(self, key: str, first: int = 0) -> History:
        return History(self.work / "train" / key, first)

    def latest_history(self) -> History | None:
        """The history of the run that was at work here last, among those that got past their start."""
        histories = (History(folder) for folder in (self.work / "train").glob("*/"))
        trained = (history for history in histories if any(history.kept()))
        return max(trained, key=lambda history: history.folder.stat().st_mtime, default=None)

    def require_own(self, *stages: str, recorded: bool = True) -> None:
        """Refuse stages whose folders hold a file of the user's. With `recorded`, they must also hold our record."""
        for stage in stages:
            folder, layout = {
                "train": (self.train, ownership.TRAINING),
                "evaluate": (self.evaluation, ownership.EVALUATION),
                "report": (self.report, ownership.REPORT),
            }[stage]
            ownership.require_own_folder(folder, layout, RUN_RECORD if recorded else None)

    def training_record(self) -> dict[str, Any]:
        """The published run's `key`, whether it `warmed_up`, and the digests of its `checkpoints`."""
        return read_record(self.train / RUN_RECORD)

    def check_evaluated(self) -> None:
        """Refuse a folder that holds one agent's training and another's evaluation."""
        trained = {
            "key": self.training_record()["key"],
            "iteration": read_json(self.train / "metrics.json")["iteration"],
        }
        if read_record(self.evaluation / RUN_RECORD).get("trained") != trained:
            raise InputError(f"{self.out} was trained again after its evaluation. Evaluate it again.")

    def adopt_published(self) -> None:
        """Copy the published run into the work folder, so that it can be continued, as after `dvc pull`."""
        with suppress(InputError):  # Nothing whole is published.
            record = self.training_record()
            iterations = {
                name: Checkpoint(self.train / name).read_state().iteration
                for name, digest in record["checkpoints"].items()
                if (self.train / name).exists() and digest_path(self.train / name) == digest
            }
            if record["checkpoints"].keys() - {*iterations, UNPUBLISHED}:
                return  # A partial checkout has mixed two runs.
            history = self.history(record["key"])
            if "inputs" in record and not history.folder.exists():
                history.note_inputs(record["inputs"])
            for folder in sorted((self.train / "rollouts").glob("[0-9]*")):
                if not is_intact(history.rollouts(int(folder.name))) and is_intact(folder):
                    copy_folder(folder, history.rollouts(int(folder.name)))
            for name, iteration in iterations.items():
                if not history.checkpoint(iteration).is_whole():
                    copy_folder(self.train / name, history.checkpoint(iteration).folder)


@contextmanager
def open_stage(
    stage: str, params: str, out: str, overrides: Overrides, staged: bool
) -> Iterator[tuple[Experiment, Fingerprint, Workspace]]:
    """Load a flow's inputs and claim its folder. Under DVC it is `staged`, and they must be the resolved ones."""
    experiment, workspace = load_experiment(params, out, overrides), Workspace(out)
    workspace.protect_inputs(experiment)
    workspace.require_own(stage, recorded=not staged)
    inputs = fingerprint(experiment, stage)
    with claim(workspace.out):
        remove_drafts(workspace.out)
        if staged:
            workspace.confirm_resolved(stage, inputs)
        yield experiment, inputs, workspace
