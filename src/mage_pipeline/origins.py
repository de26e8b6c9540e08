"""Where a run's first weights come from: the base model, `train.init_adapter` or `train.resume_from`."""

from pathlib import Path
from typing import Any

from mage_pipeline.config import Settings
from mage_pipeline.errors import InputError
from mage_pipeline.models.checkpoint import OPTIMIZER, PEERS, CheckpointState, is_full, read_met


def read_resumed(settings: Settings, folder: Path) -> CheckpointState:
    """The state of the checkpoint to continue, if these settings can continue it."""
    state = CheckpointState.read(folder)
    if not (folder / OPTIMIZER).exists():
        raise InputError(f"{folder} has no optimiser. Name it in train.init_adapter, to start from its weights.")
    for key, theirs, ours in (
        ("model.name", state.model.name, settings.model.name),
        ("train.method", "full" if is_full(folder) else "lora", settings.train.method),
        ("the number of learners.members", 1 + len([*(folder / PEERS).glob("[0-9]*")]), len(settings.learners.members)),
    ):
        if theirs != ours:
            raise InputError(f"{key} is {ours} here, and was {theirs} for {folder}.")
    if settings.train.iterations < state.iteration:
        raise InputError(f"{folder} is at iteration {state.iteration}. Raise train.iterations, which counts from 0.")
    return state


def met_before(settings: Settings) -> list[dict[str, Any]]:
    """The opponents that the first weights are known to have met."""
    folders = (settings.model.name, settings.train.resume_from or settings.train.init_adapter)
    return [each for folder in folders if folder for each in read_met(Path(folder))]
