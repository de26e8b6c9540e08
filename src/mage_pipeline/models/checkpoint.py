"""A checkpoint is a peft adapter or a whole model, plus the optimiser and all else that training carries forward."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from mage_pipeline.errors import InputError
from mage_pipeline.files import FORMAT, check_format, digest_of, digest_path, read_json, write_json
from mage_pipeline.models.source import ModelSource

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
WHOLE_MODEL = "model"
"""A folder of its own, since vLLM reads every safetensors file beside a model's."""
OPTIMIZER = "optimizer.safetensors"
STATE = "state.json"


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

    def write(self, folder: Path) -> None:
        """Last of all, since it records the digests of the other files."""
        optimizer = [OPTIMIZER] if (folder / OPTIMIZER).exists() else []  # The league's copies have none.
        files = {name: digest_path(folder / name) for name in (*weight_files(folder), *optimizer)}
        write_json(folder / STATE, {"format": FORMAT, **asdict(self), "model": self.model._asdict(), "files": files})

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises unless the checkpoint is whole."""
        if not (folder / STATE).is_file():
            raise InputError(f"{folder} is not a checkpoint: it has no {STATE}.")
        state = read_json(folder / STATE)
        check_format(state.get("format"), folder)
        for name, digest in state["files"].items():
            if not (folder / name).exists() or digest_path(folder / name) != digest:
                raise InputError(f"the checkpoint {folder} is damaged: {name} is missing or has changed.")
        return cls(ModelSource(**state["model"]), state["iteration"], state["pool"], state["running"])
