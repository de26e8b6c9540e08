"""A checkpoint is a peft adapter or a whole model, plus the optimiser and all else that training carries forward."""

import shutil
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from mage_pipeline.errors import InputError
from mage_pipeline.files import (
    FORMAT,
    copy_folder,
    digest_of,
    digest_path,
    read_json,
    read_record,
    write_json,
)
from mage_pipeline.models.source import ModelSource

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
WHOLE_MODEL = "model"
"""A folder of its own, since vLLM reads every safetensors file beside a model's."""
OPTIMIZER = "optimizer.safetensors"
STATE = "state.json"
BANK = "bank.parquet"
SNAPSHOTS = "snapshots"
PEERS = "peers"
"""The checkpoints of a population's other learners. The leader's holds them."""
INITIAL = "initial"
"""In a run's first checkpoint: the adapter that it began with, if a warm-up has changed that."""
MET = "opponents.json"
"""In a whole model, which travels without a state: the opponents that its weights have met."""


def is_full(folder: Path) -> bool:
    return (folder / WHOLE_MODEL).is_dir()


def weight_files(folder: Path) -> tuple[str, ...]:
    return (WHOLE_MODEL,) if is_full(folder) else (ADAPTER_CONFIG, ADAPTER_WEIGHTS)


def digest_weights(folder: Path) -> str:
    return digest_of([digest_path(folder / name) for name in weight_files(folder)])


def digest_adapter(folder: Path) -> str:
    """Of a folder that a user says is a LoRA adapter."""
    if is_full(folder):
        raise InputError(f"{folder} holds a whole model. Give model.name a copy of {folder / WHOLE_MODEL}.")
    for name in weight_files(folder):
        if not (folder / name).is_file():
            raise InputError(f"{folder} is not a peft adapter: it has no {name}.")
    if read_json(folder / ADAPTER_CONFIG).get("peft_type") != "LORA":
        raise InputError(f"{folder} is not a LoRA adapter.")
    return digest_weights(folder)


@dataclass(frozen=True)
class CheckpointState:
    model: ModelSource
    iteration: int
    pool: list[dict[str, Any]]
    """The training opponents."""
    running: dict[str, Any] = field(default_factory=dict)
    """The statistics of the `opponent_running` baseline."""
    standing: dict[str, float] = field(default_factory=dict)
    """The moving average of the last episode's reward, by opponent."""
    learner: int = 0
    traits: dict[str, Any] = field(default_factory=dict)
    manner: dict[str, Any] = field(default_factory=dict)
    """The prompts and settings that it plays by."""
    met: list[dict[str, Any]] = field(default_factory=list)
    """Every opponent that these weights have trained against, in this run or in those that it came from."""
    origin: list[dict[str, Any]] = field(default_factory=list)
    """Each `init_adapter` and `resume_from` that led to this run, oldest first."""

    def write(self, folder: Path) -> None:
        """Last of all, since it records the digests of the other files."""
        optional = [name for name in (OPTIMIZER, BANK, SNAPSHOTS, PEERS, INITIAL) if (folder / name).exists()]
        files = {name: digest_path(folder / name) for name in (*weight_files(folder), *optional)}
        write_json(folder / STATE, {"format": FORMAT, **asdict(self), "model": self.model._asdict(), "files": files})

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises unless the checkpoint is whole."""
        if not (folder / STATE).is_file():
            raise InputError(f"{folder} is not a checkpoint: it has no {STATE}.")
        state = read_record(folder / STATE)
        if missing := {"model", "iteration", "pool", "files"} - {*state}:
            raise InputError(f"the checkpoint {folder} is damaged: {STATE} lacks {', '.join(sorted(missing))}.")
        for name, digest in state["files"].items():
            if not (folder / name).exists() or digest_path(folder / name) != digest:
                raise InputError(f"the checkpoint {folder} is damaged: {name} is missing or has changed.")
        known = {each.name: state[each.name] for each in fields(cls) if each.name in state}
        known["model"] = ModelSource(**state["model"])
        return cls(**known)


def read_traits(folder: Path) -> dict[str, Any]:
    """Without the cost of checking the weights."""
    return dict(read_json(folder / STATE).get("traits", {})) if (folder / STATE).is_file() else {}


def read_met(folder: Path) -> list[dict[str, Any]]:
    """The opponents that the weights in a checkpoint, an adapter or a model folder are known to have met."""
    if (folder / MET).is_file():
        return list(read_record(folder / MET)["met"])
    state = read_json(folder / STATE) if (folder / STATE).is_file() else {}
    return list(state.get("met") or (each for each in state.get("pool", ()) if each["weight"]))


def write_met(model: Path, met: list[dict[str, Any]]) -> None:
    write_json(model / MET, {"format": FORMAT, "met": met})


def copy_agent(checkpoint: Path, into: Path, state: CheckpointState) -> None:
    """All that it needs to play, and nothing that it needs only to learn."""
    into.mkdir(parents=True, exist_ok=True)
    for name in (*weight_files(checkpoint), *[BANK] * (checkpoint / BANK).exists()):
        (copy_folder if (checkpoint / name).is_dir() else shutil.copyfile)(checkpoint / name, into / name)
    state.write(into)
