"""A checkpoint is a peft adapter folder, plus the optimiser and the rest of what training carries forward."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from mage_pipeline.errors import InputError
from mage_pipeline.files import FORMAT, check_format, digest_path, read_json, write_json
from mage_pipeline.models.source import ModelSource

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
OPTIMIZER = "optimizer.safetensors"
STATE = "state.json"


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
        files = {name: digest_path(folder / name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, OPTIMIZER)}
        write_json(folder / STATE, {"format": FORMAT, **asdict(self), "model": self.model._asdict(), "files": files})

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises unless the checkpoint is whole."""
        if not (folder / STATE).is_file():
            raise InputError(f"{folder} is not a checkpoint: it has no {STATE}.")
        state = read_json(folder / STATE)
        check_format(state.get("format"), folder)
        for name, digest in state["files"].items():
            if not (folder / name).is_file() or digest_path(folder / name) != digest:
                raise InputError(f"the checkpoint {folder} is damaged: {name} is missing or has changed.")
        return cls(ModelSource(**state["model"]), state["iteration"], state["pool"], state["running"])
