"""A checkpoint for other tools, without what only training needs."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from mage_pipeline.config.sections import BUILT_IN_MODELS, ModelConfig
from mage_pipeline.errors import InputError
from mage_pipeline.storage.checkpoint import Checkpoint, CheckpointState
from mage_pipeline.storage.files import read_json, replacing, write_json, write_text


def export_checkpoint(checkpoint: Checkpoint, target: Path, merge: bool) -> None:
    state = checkpoint.read_state()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{target} is in use. Name a new or empty folder.")
    if state.model.name in BUILT_IN_MODELS and not (merge or checkpoint.is_full):
        raise InputError(f"no other tool has the built-in {state.model.name} to put an adapter on. Add --merge.")
    try:
        with replacing(target.absolute()) as draft:
            (_write_model if merge or checkpoint.is_full else _write_adapter)(checkpoint, state, draft)
            for phase, source in state.spec.get("prompts", {}).items():
                write_text(draft / "prompts" / f"{phase}.j2", source)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}.") from None


def _write_adapter(checkpoint: Checkpoint, state: CheckpointState, into: Path) -> None:
    """The adapter names its pinned base model, which peft's automatic classes then load."""
    checkpoint.copy_agent(adapter := Checkpoint(into), state)
    local = Path(state.model.name).absolute()
    base = {"base_model_name_or_path": str(local)} if local.is_dir() else {"revision": state.model.revision}
    write_json(adapter.adapter_config, read_json(adapter.adapter_config) | base)
    adapter.write_state(state)


def _write_model(checkpoint: Checkpoint, state: CheckpointState, into: Path) -> None:
    with TemporaryDirectory(dir=into.parent) as folder:
        whole = Checkpoint(Path(folder))
        if checkpoint.is_full:
            shutil.copytree(checkpoint.whole_model, whole.whole_model, copy_function=shutil.copyfile)
        else:
            from mage_pipeline.models.loading import load_policy  # Only merging needs torch.

            policy = load_policy(state.model, ModelConfig(device="cpu", dtype="float32"))
            policy.load(checkpoint)
            policy.train_whole()
            policy.save(whole)
        whole.mark_model(checkpoint.opponents_met())
        whole.whole_model.rename(into)
