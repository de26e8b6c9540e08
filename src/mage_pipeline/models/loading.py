"""Each process loads a model once. Playing through vLLM needs only its tokenizer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers

from mage_pipeline import process
from mage_pipeline.config.installation import how_to_install
from mage_pipeline.config.sections import BUILT_IN_MODELS, SCRATCH, ModelConfig, Settings
from mage_pipeline.errors import InputError, advising_on_memory
from mage_pipeline.models import tiny
from mage_pipeline.models.families import context_of
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.source import ScratchConfig, download, local_revision, runs_own_code
from mage_pipeline.models.tokenizer import Tokenizer
from mage_pipeline.storage.checkpoint import ModelSource
from mage_pipeline.storage.files import read_json


def choose_device(settings: ModelConfig) -> str:
    if settings.device == "mps" and not torch.backends.mps.is_available():
        raise InputError("model.device: mps needs a Mac with Apple silicon, and torch finds none.")
    if settings.device in ("cpu", "mps"):
        return settings.device
    if torch.cuda.is_available():
        return "cuda"
    # The driver can count a GPU that CUDA cannot start, and its owner would not want `auto` to pass that over.
    if settings.device == "cuda" or torch.cuda.device_count():
        raise InputError(f"model.device: CUDA does not start: {_why_no_cuda()}. To run without it, set this to cpu.")
    return "cpu"


def _why_no_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return f"this torch was built without it; {how_to_install('vllm', 'install-gpu')}"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return " ".join(str(error).split()).rstrip(".")
    return "torch finds no device"


def check_learners(settings: Settings) -> None:
    """Refuse more training processes than this machine has devices for, before any time is spent."""
    wanted, gpus = (
        settings.train.processes,
        {"cuda": torch.cuda.device_count(), "mps": 1}.get(choose_device(settings.model)),
    )
    unit, count = ("GPU", gpus) if gpus else ("core", max(os.cpu_count() or 1, 2))
    if wanted > count:
        raise InputError(f"train.processes: {wanted} need a {unit} each, and there are {count}.")


def choose_dtype(settings: ModelConfig) -> torch.dtype:
    native = choose_device(settings) == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if settings.dtype == "bfloat16" or (settings.dtype == "auto" and native) else torch.float32


@cache
def model_folder(source: ModelSource) -> str:
    revision = local_revision(source.name)
    if revision not in (None, source.revision):
        raise InputError(f"model.name: the files in {source.name} have changed since they were first used.")
    return source.name if revision else str(download(source.name, source.revision))


@cache
def load_tokenizer(source: ModelSource) -> Tokenizer:
    if source.name == SCRATCH:
        return Tokenizer(tiny.build_scratch_tokenizer(ScratchConfig.of(source)), context=tiny.SCRATCH_CONTEXT)
    if source.name in BUILT_IN_MODELS:
        return Tokenizer(tiny.build_tokenizer(), context=tiny.CONTEXT)
    folder, config = model_folder(source), load_config(source).get_text_config()
    with _reading(source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=runs_own_code(source.name))
    ends = getattr(config, "eos_token_id", None)
    with suppress(OSError):  # The file is optional.
        ends = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    if not tokenizer.chat_template and (file := Path(folder, "chat_template.json")).is_file():
        tokenizer.chat_template = read_json(file)["chat_template"]  # A vision model may keep it for its processor.
    return Tokenizer(tokenizer, [ends] if isinstance(ends, int) else ends or (), context_of(config))


def load_config(source: ModelSource) -> Any:
    folder = model_folder(source)
    with _reading(source):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=runs_own_code(source.name))


def load_policy(source: ModelSource, settings: ModelConfig, is_shared: bool = True) -> Policy:
    """The model on its device. A process has one shared copy, into which each caller loads its own weights."""
    with advising_on_memory("loading the model", "Set model.dtype to bfloat16, or choose a smaller model.name."):
        policy = (_shared_policy if is_shared else _new_policy)(source, choose_dtype(settings))
        policy.move(choose_device(settings))
    return policy


@lru_cache(maxsize=1)
def _shared_policy(source: ModelSource, dtype: torch.dtype) -> Policy:
    _shared_policy.cache_clear()  # The last model must go before the next is loaded.
    return _new_policy(source, dtype)


def _new_policy(source: ModelSource, dtype: torch.dtype) -> Policy:
    if process.is_ours:
        transformers.logging.disable_progress_bar()
    return Policy(_load_model(source, dtype), load_tokenizer(source), source)


def _load_model(source: ModelSource, dtype: torch.dtype) -> Any:
    if source.name in BUILT_IN_MODELS:
        tokenizer = load_tokenizer(source).backend
        if source.name == SCRATCH:
            model = tiny.build_scratch_model(ScratchConfig.of(source), tokenizer)
        else:
            model = tiny.build_model(source.name.removeprefix("tiny-"), tokenizer)
        for weight in model.parameters():  # Not the buffers: rotary frequencies need float32.
            weight.data = weight.data.to(dtype)
        return model
    folder = model_folder(source)
    with _reading(source):
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=runs_own_code(source.name)
        )


@contextmanager
def _reading(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = f"{' '.join(str(error).split()):.600}"
        if "trust_remote_code" in str(error):
            reason = f"it brings code of its own. If you trust that, set MAGE_TRUST_REMOTE_CODE={source.name}."
        raise InputError(f"model.name: cannot load {source.name}: {reason}") from None
