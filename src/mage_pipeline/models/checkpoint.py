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

    def write(self, folder: Path) -> None:
        """Last of all, since it records the digests of the other files."""
        optional = [name for name in (OPTIMIZER, BANK, SNAPSHOTS, PEERS) if (folder / name).exists()]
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


def copy_agent(checkpoint: Path, into: Path, state: CheckpointState) -> None:
    """All that it needs to play, and nothing that it needs only to learn."""
    into.mkdir(parents=True, exist_ok=True)
    for name in (*weight_files(checkpoint), *[BANK] * (checkpoint / BANK).exists()):
        (copy_folder if (checkpoint / name).is_dir() else shutil.copyfile)(checkpoint / name, into / name)
    state.write(into)
