"""A checkpoint: a peft adapter or a whole model, with the optimiser and all else that training carries forward."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from mage_pipeline.errors import InputError
from mage_pipeline.storage.files import (
    FORMAT,
    copy_file,
    copy_folder,
    digest_of,
    digest_path,
    read_json,
    read_record,
    write_json,
    write_text,
)
from mage_pipeline.storage.tables import BANK, NOTES, Case, LinkedNote

LAYOUT = (
    r"((peers|snapshots)/\d+/|initial/|behind/)*"
    r"((adapter_config|state|entrant)\.json|(adapter_model|optimizer)\.safetensors|(bank|notes)\.parquet|model/.+)"
)
"""Matches the name of every file that a checkpoint may hold."""
_MET = "opponents.json"
"""A whole model travels without a state, so this file in it lists the opponents that its weights have met."""


class ModelSource(NamedTuple):
    """A base model, pinned to one version."""

    name: str
    revision: str
    """A commit on the hub, the digest of a folder, or `built-in`."""
    blueprint: str = ""
    """A `scratch` model's sizes, seed and vocabulary, as JSON. Its revision is their digest."""


@dataclass(frozen=True)
class CheckpointState:
    model: ModelSource
    iteration: int
    pool: list[dict[str, Any]]
    """The training opponents, in a run of one game."""
    running: dict[str, Any] = field(default_factory=dict)
    """The statistics of the `opponent_running` baseline."""
    standing: dict[str, float] = field(default_factory=dict)
    """The moving average of the last episode's reward, by opponent."""
    learner: int = 0
    traits: dict[str, Any] = field(default_factory=dict)
    manner: dict[str, Any] = field(default_factory=dict)
    """The agent's `AgentSpec`, as a record. With several games, `games` holds the texts of each."""
    met: list[dict[str, Any]] = field(default_factory=list)
    """Every opponent that these weights met or were shown, in this run or in those that it came from."""
    origin: list[dict[str, Any]] = field(default_factory=list)
    """Each `init_adapter` and `resume_from` that led to this run, oldest first."""
    began: dict[str, Any] = field(default_factory=dict)
    """The warm-up and the learners as they were set at iteration 0. Older checkpoints lack it."""


@dataclass(frozen=True)
class Checkpoint:
    """The folder of a checkpoint, or of a plain peft adapter. No other code knows the names of its files."""

    folder: Path

    def __str__(self) -> str:
        return str(self.folder)

    @property
    def adapter_config(self) -> Path:
        return self.folder / "adapter_config.json"

    @property
    def adapter_weights(self) -> Path:
        return self.folder / "adapter_model.safetensors"

    @property
    def whole_model(self) -> Path:
        """A fully tuned model has a folder of its own, since vLLM reads every safetensors file beside a model's."""
        return self.folder / (".model" if self._alias.exists() else "model")

    @property
    def _alias(self) -> Path:
        return self.folder / "model.alias"

    @property
    def optimizer(self) -> Path:
        return self.folder / "optimizer.safetensors"

    @property
    def banks(self) -> list[Path]:
        """Its tables of cases and of linked notes, if it has any."""
        return [file for table in (BANK, NOTES) if (file := self.folder / table.file).exists()]

    @property
    def state_file(self) -> Path:
        return self.folder / "state.json"

    @property
    def initial(self) -> "Checkpoint":
        """The adapter that a run began with. Its first checkpoint holds it if a warm-up has changed the weights."""
        return Checkpoint(self.folder / "initial")

    @property
    def behind(self) -> "Checkpoint":
        """The agent of one iteration earlier, which plays the next one if sampling overlaps the update."""
        return Checkpoint(self.folder / "behind")

    @property
    def is_full(self) -> bool:
        return self.whole_model.is_dir() or self._alias.exists()

    @property
    def weight_files(self) -> list[Path]:
        if self._alias.exists():
            return [self._alias]
        return [self.whole_model] if self.is_full else [self.adapter_config, self.adapter_weights]

    def make_passing(self) -> None:
        """Let a unique name stand for a whole model that is not kept. If it is written at all, no digest reads it."""
        write_text(self._alias, uuid4().hex)

    def digest_weights(self) -> str:
        """A whole model's comes from the state, so that each engine and learner need not read it all again."""
        recorded = self.recorded_digest(self.whole_model) if self.is_full else None
        return digest_of([recorded] if recorded else [digest_path(file) for file in self.weight_files])

    def recorded_digest(self, file: Path) -> str | None:
        digests: dict[str, str] = self.peek().get("files", {})
        return digests.get(file.name)

    def require_adapter(self) -> None:
        """Refuse a folder that is not a LoRA adapter."""
        if self.is_full:
            raise InputError(f"{self} holds a whole model. Give model.name a copy of {self.whole_model}.")
        for file in self.weight_files:
            if not file.is_file():
                raise InputError(f"{self} is not a peft adapter: it has no {file.name}.")
        if read_json(self.adapter_config).get("peft_type") != "LORA":
            raise InputError(f"{self} is not a LoRA adapter.")

    def write_state(self, state: CheckpointState) -> None:
        """Call this last, since the state records the digests of the other files."""
        folders = (self.folder / "snapshots", self.folder / "peers", self.initial.folder, self.behind.folder)
        optional = (self.optimizer, *self.banks, *folders)
        files = {file.name: digest_path(file) for file in (*self.weight_files, *filter(Path.exists, optional))}
        write_json(self.state_file, {"format": FORMAT, **asdict(state), "model": state.model._asdict(), "files": files})

    def read_state(self) -> CheckpointState:
        """The state. It raises unless every file of the checkpoint is whole."""
        if not self.state_file.is_file():
            raise InputError(f"{self} is not a checkpoint: it has no {self.state_file.name}.")
        record, damaged = read_record(self.state_file), f"the checkpoint {self} is damaged"
        if missing := {"model", "iteration", "pool", "files"} - {*record}:
            raise InputError(f"{damaged}: {self.state_file.name} lacks {', '.join(sorted(missing))}.")
        for name, digest in record["files"].items():
            if not (self.folder / name).exists() or digest_path(self.folder / name) != digest:
                raise InputError(f"{damaged}: {name} is missing or has changed.")
        known = {name: record[name] for name in (column.name for column in fields(CheckpointState)) if name in record}
        known["model"] = ModelSource(**record["model"])
        return CheckpointState(**known)

    def is_whole(self) -> bool:
        try:
            self.read_state()
        except InputError:
            return False
        return True

    def peek(self) -> dict[str, Any]:
        """The state's record, without the cost of checking the weights. It is empty for a plain adapter."""
        return dict(read_json(self.state_file)) if self.state_file.is_file() else {}

    @property
    def traits(self) -> dict[str, Any]:
        return dict(self.peek().get("traits", {}))

    def opponents_met(self) -> list[dict[str, Any]]:
        """The opponents that these weights are known to have met. The folder may also be a plain model's."""
        if (self.folder / _MET).is_file():
            return list(read_record(self.folder / _MET)["met"])
        record = self.peek()
        return list(record.get("met") or (opponent for opponent in record.get("pool", ()) if opponent["weight"]))

    def mark_model(self, met: Sequence[dict[str, Any]]) -> None:
        """Record the opponents met inside the whole model."""
        write_json(self.whole_model / _MET, {"format": FORMAT, "met": list(met)})

    def read_bank(self) -> list[Case]:
        return BANK.read(file) if (file := self.folder / BANK.file).exists() else []

    def write_bank(self, cases: Iterable[Case]) -> None:
        BANK.write(self.folder / BANK.file, cases)

    def read_notes(self) -> list[LinkedNote]:
        return NOTES.read(file) if (file := self.folder / NOTES.file).exists() else []

    def write_notes(self, notes: Iterable[LinkedNote]) -> None:
        NOTES.write(self.folder / NOTES.file, notes)

    def snapshot(self, iteration: int) -> "Checkpoint":
        return Checkpoint(self.folder / "snapshots" / f"{iteration:06}")

    def snapshots(self) -> dict[int, "Checkpoint"]:
        """The agent's earlier selves by iteration, oldest first."""
        return {int(folder.name): Checkpoint(folder) for folder in sorted(self.folder.glob("snapshots/[0-9]*"))}

    def learners(self) -> list["Checkpoint"]:
        """The checkpoint of each learner of a population, by number. This one is the leader's, and holds the rest."""
        peers = {int(folder.name): Checkpoint(folder) for folder in self.folder.glob("peers/[0-9]*")}
        return [peers.get(number, self) for number in range(len(peers) + 1)]

    def gather(self, learners: Sequence["Checkpoint"], leader: int) -> None:
        """Move the learners' checkpoints into this folder, which then opens as the leader's."""
        learners[leader].folder.rename(self.folder)
        if peers := {number: peer for number, peer in enumerate(learners) if number != leader}:
            state = self.read_state()
            (self.folder / "peers").mkdir()
            for number, peer in peers.items():
                peer.folder.rename(self.folder / "peers" / str(number))
            self.write_state(state)

    def write_behind(self, before: "Checkpoint", state: CheckpointState) -> None:
        """Hold the checkpoint `before`, whose `state` this is, as far as sampling needs it."""
        for iteration, snapshot in before.snapshots().items():
            copy_folder(snapshot.folder, self.behind.snapshot(iteration).folder)
        before.copy_agent(self.behind, state)

    def copy_agent(self, target: "Checkpoint", state: CheckpointState | None = None) -> None:
        """Copy the weights. With a `state`, also store that and the bank: all that the agent needs in order to play."""
        target.folder.mkdir(parents=True, exist_ok=True)
        if self.is_full:
            copy_folder(self.whole_model, target.whole_model)
        else:
            for file in self.weight_files:
                copy_file(file, target.folder / file.name)
        if state:
            for file in self.banks:
                copy_file(file, target.folder / file.name)
            target.write_state(state)


class Weights(NamedTuple):
    """What an engine samples with: a base model, and a checkpoint that was trained on it or None."""

    model: ModelSource
    checkpoint: Checkpoint | None = None
