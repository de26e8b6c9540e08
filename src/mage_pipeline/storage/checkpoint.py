"""A checkpoint: a peft adapter or a whole model, with the optimiser and all else that training carries forward."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol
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
from mage_pipeline.storage.parquet import Table

_STORED_AS = {"hyperparameters": "traits", "spec": "manner"}
"""The keys of format 1 that differ from the fields of a state."""

_MET = "opponents.json"
"""A whole model travels without a state, so this file in it lists the opponents that its weights have met."""


class ModelSource(NamedTuple):
    """A base model, pinned to one version."""

    name: str
    revision: str
    """A commit on the hub, the digest of a folder, or `built-in`."""
    blueprint: str = ""
    """A `scratch` model's `ScratchConfig`, as JSON. Its revision is their digest."""


@dataclass(frozen=True)
class CheckpointState:
    model: ModelSource
    iteration: int
    pool: list[dict[str, Any]]
    """The training opponents, in a run of one game."""
    learner: int = 0
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    spec: dict[str, Any] = field(default_factory=dict)
    """The agent's `AgentSpec`, as a record. With several games, `games` holds the texts of each."""
    met: list[dict[str, Any]] = field(default_factory=list)
    """Every opponent that these weights met or were shown, in this run or in those that it came from."""
    origin: list[dict[str, Any]] = field(default_factory=list)
    """Each `init_adapter` and `resume_from` that led to this run, oldest first."""
    began: dict[str, Any] = field(default_factory=dict)
    """The warm-up and the learners as they were set at iteration 0. Older checkpoints lack it."""
    parts: dict[str, Any] = field(default_factory=dict)
    """The JSON values of the parts with state."""


class Stateful(Protocol):
    """A part with state. A `Table` is the key of its rows, and a text the key of a JSON value."""

    def state_dict(self) -> dict[Any, Any]: ...

    def load_state_dict(self, state: Mapping[Any, Any]) -> None: ...


def save_parts(folder: Path, parts: Iterable[Stateful]) -> dict[str, Any]:
    """Write the parts' tables, and return their JSON values."""
    values = {}
    for key, value in (item for part in parts for item in part.state_dict().items()):
        if isinstance(key, Table):
            key.save(folder, value)
        else:
            values[key] = value
    return values


def load_parts(folder: Path, values: Mapping[str, Any], parts: Iterable[Stateful]) -> None:
    """A part keeps any value that was not stored."""
    for part in parts:
        present = part.state_dict().items()
        part.load_state_dict(
            {key: key.load(folder) if isinstance(key, Table) else values.get(key, own) for key, own in present}
        )


@dataclass(frozen=True)
class Checkpoint:
    """The folder of a checkpoint, or of a plain peft adapter. An extension may keep others inside it."""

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
    def tables(self) -> list[Path]:
        return sorted(self.folder.glob("[!.]*.parquet"))

    @property
    def state_file(self) -> Path:
        return self.folder / "state.json"

    @property
    def initial(self) -> "Checkpoint":
        """The adapter that a run began with. Its first checkpoint holds it if a warm-up has changed the weights."""
        return Checkpoint(self.folder / "initial")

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
        record = {_STORED_AS.get(key, key): value for key, value in vars(state).items()} | {
            "model": state.model._asdict()
        }
        record |= record.pop("parts")
        files = {file.name: digest_path(file) for file in sorted(self.folder.glob("[!.]*")) if file != self.state_file}
        write_json(self.state_file, {"format": FORMAT, **record, "files": files})

    def restore(self, *parts: Stateful) -> None:
        load_parts(self.folder, self.peek(), parts)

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
        keys = {column.name: _STORED_AS.get(column.name, column.name) for column in fields(CheckpointState)}
        known = {name: record.pop(key) for name, key in keys.items() if key in record}
        parts = {key: value for key, value in record.items() if key not in ("format", "files")}
        return replace(CheckpointState(**known), model=ModelSource(**known["model"]), parts=parts)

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
    def hyperparameters(self) -> dict[str, Any]:
        return dict(self.peek().get(_STORED_AS["hyperparameters"], {}))

    def opponents_met(self) -> list[dict[str, Any]]:
        """The opponents that these weights are known to have met. The folder may also be a plain model's."""
        if (self.folder / _MET).is_file():
            return list(read_record(self.folder / _MET)["met"])
        record = self.peek()
        return list(record.get("met") or (opponent for opponent in record.get("pool", ()) if opponent["weight"]))

    def mark_model(self, met: Sequence[dict[str, Any]]) -> None:
        """Record the opponents met inside the whole model."""
        write_json(self.whole_model / _MET, {"format": FORMAT, "met": list(met)})

    def children(self, name: str) -> dict[int, "Checkpoint"]:
        """The numbered checkpoints in that subfolder, lowest first."""
        return dict(sorted((int(folder.name), Checkpoint(folder)) for folder in self.folder.glob(f"{name}/[0-9]*")))

    def copy_agent(self, target: "Checkpoint", state: CheckpointState | None = None) -> None:
        """Copy the weights. With a `state`, also store that and the tables: all that the agent needs to play."""
        target.folder.mkdir(parents=True, exist_ok=True)
        if self.is_full:
            copy_folder(self.whole_model, target.whole_model)
        else:
            for file in self.weight_files:
                copy_file(file, target.folder / file.name)
        if state:
            for file in self.tables:
                copy_file(file, target.folder / file.name)
            target.write_state(state)


class Weights(NamedTuple):
    """What an engine samples with: a base model, and a checkpoint that was trained on it or None."""

    model: ModelSource
    checkpoint: Checkpoint | None = None
