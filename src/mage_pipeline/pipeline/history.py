"""A training run's resume state: its checkpoints and rollouts by iteration, and what it was started with."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from uuid import uuid4

from mage_pipeline.core.types import Metrics, Trial
from mage_pipeline.errors import InputError
from mage_pipeline.extensions.populations import gather
from mage_pipeline.storage import files
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import FORMAT, is_intact, read_json, replacing, write_json
from mage_pipeline.tables import ADVANTAGES, MATCHUPS, save_trials
from mage_pipeline.training.metrics import BEST_ITERATION


class History:
    """The first checkpoint is the agent as the run found it: at iteration 0, or at that of `train.resume_from`."""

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
            files.seal(draft)

    def add_checkpoint(self, iteration: int, learners: Sequence[Checkpoint], leader: int = 0) -> None:
        """Move the learners' checkpoints in. From then on, a resume starts after this iteration."""
        with replacing(self.checkpoint(iteration).folder) as draft:
            gather(learners, leader, Checkpoint(draft))

    def remove_drafts(self) -> None:
        for name in ("checkpoints", "rollouts"):
            files.remove_drafts(self.folder / name)

    def prune(self, newest: int, keep: int) -> None:
        """Remove all but the first checkpoint and the `keep` up to `newest`. Future ones, from a longer run, stay.

        A run may resume or end at any that stays, so the one that was best at that time stays too.
        """
        kept = self.kept()
        old = set([iteration for iteration in kept if self.first < iteration <= newest][keep:])
        for iteration in old - {self.best(staying) for staying in {*kept} - old}:
            files.remove(self.checkpoint(iteration).folder)

    def identity(self) -> str:
        """An id that differs between two folders with the same run, even if one is a copy of the other."""
        if not (file := self.folder / ".identity").exists():
            files.write_text(file, uuid4().hex)
        return files.digest_of(files.read_text(file), str(self.folder))

    def note_inputs(self, inputs: Mapping[str, str]) -> None:
        write_json(self.folder / "inputs.json", {"format": FORMAT, "inputs": dict(inputs)})

    def changes_to(self, inputs: Mapping[str, str]) -> list[str]:
        """The names of the inputs that differ from those that this run noted."""
        try:
            own = files.read_record(self.folder / "inputs.json")["inputs"]
        except InputError:  # An earlier release noted none.
            return ["code"]
        return [name for name in {**inputs, **own} if inputs.get(name) != own.get(name)]
