"""A checkpoint for other tools, without what only training needs."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from mage_pipeline.config import ModelConfig
from mage_pipeline.errors import InputError
from mage_pipeline.files import read_json, replacing, write_json, write_text
from mage_pipeline.models.checkpoint import (
    ADAPTER_CONFIG,
    WHOLE_MODEL,
    CheckpointState,
    copy_agent,
    is_full,
    read_met,
    write_met,
)
from mage_pipeline.models.source import TINY_MODELS


def export_checkpoint(checkpoint: Path, target: Path, merge: bool) -> None:
    state = CheckpointState.read(checkpoint)
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{target} is in use. Name a new or empty folder.")
    if state.model.name in TINY_MODELS and not (merge or is_full(checkpoint)):
        raise InputError(f"no other tool has the built-in {state.model.name} to put an adapter on. Add --merge.")
    try:
        with replacing(target.absolute()) as draft:
            if is_full(checkpoint):
                shutil.copytree(checkpoint / WHOLE_MODEL, draft, copy_function=shutil.copyfile)
                write_met(draft, read_met(checkpoint))
            elif merge:
                _merge(checkpoint, state, draft)
                write_met(draft, read_met(checkpoint))
            else:
                copy_agent(checkpoint, draft, state)
                _pin_base(draft, state)
            for phase, source in state.manner.get("prompts", {}).items():
                write_text(draft / "prompts" / f"{phase}.j2", source)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}.") from None


def _pin_base(adapter: Path, state: CheckpointState) -> None:
    """peft's automatic classes load the base model that the adapter names."""
    local = Path(state.model.name).is_dir()
    base = (
        {"base_model_name_or_path": str(Path(state.model.name).absolute())}
        if local
        else {"revision": state.model.revision}
    )
    write_json(adapter / ADAPTER_CONFIG, read_json(adapter / ADAPTER_CONFIG) | base)
    state.write(adapter)


def _merge(checkpoint: Path, state: CheckpointState, into: Path) -> None:
    from mage_pipeline.models.loading import load_policy  # Copying needs no torch.

    policy = load_policy(state.model, ModelConfig(device="cpu", dtype="float32"))
    policy.load(checkpoint)
    policy.train_whole()
    with TemporaryDirectory(dir=into.parent) as folder:
        policy.save(Path(folder))
        Path(folder, WHOLE_MODEL).rename(into)
