"""The checkpoint or adapter that a run starts from. A setting that it would override is refused."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mage_pipeline.config.sections import SCRATCH, SCRATCH_SIZES, LoraConfig, Settings, WarmupConfig
from mage_pipeline.errors import InputError, blaming
from mage_pipeline.extensions.populations import learners_of
from mage_pipeline.log import warn_once
from mage_pipeline.models.source import ScratchConfig
from mage_pipeline.storage.checkpoint import Checkpoint, CheckpointState
from mage_pipeline.storage.files import digest_path, read_json


def resolve_start(settings: Settings) -> tuple[Settings, dict[str, str]]:
    """The settings with what those weights bring, and their digest."""
    if folder := settings.train.resume_from:
        with blaming("train.resume_from"):
            state = _check_resumable(settings, checkpoint := Checkpoint(Path(folder)))
        settings = _with_lora_of(checkpoint, settings).changed(train={"init_adapter": None})
        if state.pool and settings.population.train is None and not settings.games:
            settings = settings.changed(population={"train": state.pool})
        if settings.warms_up and not state.began:
            warn_once(f"a run that continues has no warm-up, and {checkpoint} records none, so `warmup` is left out.")
            settings = settings.changed(warmup=WarmupConfig().model_dump())
        return settings, {"train.resume_from": digest_path(checkpoint.state_file)}
    if folder := settings.train.init_adapter:
        with blaming("train.init_adapter"):
            (adapter := Checkpoint(Path(folder))).require_adapter()
        return _with_lora_of(adapter, settings), {"train.init_adapter": adapter.digest_weights()}
    return settings, {}


def check_start(settings: Settings, stated: LoraConfig, beginning: Mapping[str, Any]) -> None:
    """Refuse the `stated` keys that the adapter has overridden, and a `beginning` that a continued run did not have."""
    if not (folder := settings.train.resume_from or settings.train.init_adapter):
        return
    began = Checkpoint(Path(folder)).peek().get("began") if settings.train.resume_from else None
    complaints = []
    if began and (key := next((key for key, value in beginning.items() if value != began.get(key)), None)):
        complaints.append(
            f"{key}: the warm-up and the learners are set as a run begins, and {folder} began otherwise. "
            "Take that back, or begin anew from those weights, with train.init_adapter or model.name."
        )
    for key in sorted(stated.model_fields_set):
        ours, theirs = getattr(stated, key), getattr(settings.lora, key)
        if ours and (sorted(ours) != sorted(theirs) if key == "modules" else ours != theirs):
            complaints.append(f"lora.{key}: it is {ours} here, and {theirs} in {folder}. Leave it out.")
    if complaints:
        raise InputError("\n".join(complaints))


def _check_resumable(settings: Settings, checkpoint: Checkpoint) -> CheckpointState:
    state = checkpoint.read_state()
    if not checkpoint.optimizer.exists():
        raise InputError(f"{checkpoint} has no optimiser. Name it in train.init_adapter, to start from its weights.")
    built = ScratchConfig.of(state.model)._asdict() if state.model.name == SCRATCH else {}
    adapter = next((step["init_adapter"] for step in reversed(state.origin) if "init_adapter" in step), None)
    for key, theirs, ours in (
        ("model.name", state.model.name, settings.model.name),
        *((f"model.{size}", built.get(size), getattr(settings.model, size)) for size in SCRATCH_SIZES),
        ("train.method", "full" if checkpoint.is_full else "lora", settings.train.method),
        ("train.init_adapter", adapter, settings.train.init_adapter or adapter),
        ("the number of learners.members", len(learners_of(checkpoint)), len(settings.learners.members)),
    ):
        if theirs != ours:
            raise InputError(f"{key} is {ours} here, and was {theirs or 'not set'} for {checkpoint}.")
    if settings.train.iterations < state.iteration:
        raise InputError(
            f"{checkpoint} is at iteration {state.iteration}. Raise train.iterations, which counts from 0."
        )
    return state


def _with_lora_of(adapter: Checkpoint, settings: Settings) -> Settings:
    if settings.train.method == "full":
        return settings
    config = read_json(adapter.adapter_config)
    targets = config["target_modules"]
    if isinstance(targets, str):  # Of a vision model, it is a pattern that ends with the names.
        targets = re.findall(r"\w+", targets.rpartition("(")[2])
    return settings.changed(lora={"rank": config["r"], "alpha": config["lora_alpha"], "modules": sorted(targets)})
