"""A training run's resume state: its checkpoints and rollouts by iteration, and what it was started with."""

from collections.abc import Mapping
from pathlib import Path
from uuid import uuid4

from mage_pipeline.errors import InputError
from mage_pipeline.files import (
    FORMAT,
    digest_of,
    is_intact,
    read_json,
    read_record,
    read_text,
    remove,
    remove_drafts,
    write_json,
    write_text,
)
from mage_pipeline.models.checkpoint import CheckpointState

TIME_LIMIT = "timed_out_after"
"""The metric of an iteration in which trials timed out: the `env.timeout` that they had."""


class History:
    """The first checkpoint is the agent as the run found it: at iteration 0, or that of `train.resume_from`."""

    def __init__(self, folder: Path, first: int = 0) -> None:
        self.folder, self.first = folder, first

    def checkpoint(self, iteration: int) -> Path:
        return self.folder / "checkpoints" / f"{iteration:06}"

    def rollouts(self, iteration: int) -> Path:
        return self.folder / "rollouts" / f"{iteration:06}"

    def kept(self) -> list[int]:
        """The iterations that have a checkpoint, newest first."""
        return sorted((int(folder.name) for folder in self.checkpoint(0).parent.glob("[0-9]*")), reverse=True)

    def is_whole(self, iteration: int) -> bool:
        try:
            CheckpointState.read(self.checkpoint(iteration))
        except InputError:
            return False
        return True

    def newest(self, up_to: int) -> int:
        """The last iteration whose checkpoint and rollouts are both whole."""
        earlier = (each for each in self.kept() if self.first < each <= up_to)
        return next((each for each in earlier if is_intact(self.rollouts(each)) and self.is_whole(each)), self.first)

    def remove_drafts(self) -> None:
        for folder in (self.checkpoint(0), self.rollouts(0)):
            remove_drafts(folder.parent)

    def prune(self, newest: int, keep: int) -> None:
        """Later checkpoints, from a longer run with the same settings, stay."""
        for iteration in self.kept():
            if self.first < iteration <= newest - keep:
                remove(self.checkpoint(iteration))

    def identity(self) -> str:
        """Differs between two folders that hold a run with the same key, even if one is a copy of the other."""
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

    def set_aside(self) -> "History":
        """Make room for the same run to start again."""
        return History(self.folder.rename(f"{self.folder}-{uuid4().hex[:8]}"))


def dropped_under_less(rollouts: Path, timeout: float) -> bool:
    """Whether some of these iterations lost trials to a shorter time limit."""
    folders = (file.parent for file in rollouts.glob("[0-9]*/**/failures.parquet"))
    whole = (folder for folder in folders if is_intact(rollouts / folder.relative_to(rollouts).parts[0]))
    return any(read_json(folder / "metrics.json").get(TIME_LIMIT, timeout) < timeout for folder in whole)
