"""Each process loads a model once. Playing through vLLM needs only its tokenizer."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
import transformers

from mage_pipeline.config import ModelConfig
from mage_pipeline.errors import InputError, advising_on_memory
from mage_pipeline.models import tiny
from mage_pipeline.models.heap import keep_freed_memory
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.source import TINY_MODELS, ModelSource, download, local_revision, runs_own_code
from mage_pipeline.models.text import Codec

_policies: dict[tuple[ModelSource, torch.dtype], Policy] = {}
"""At most one."""


def choose_device(settings: ModelConfig) -> str:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise InputError("model.device: torch finds no CUDA device.")
    return "cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu"


def choose_dtype(settings: ModelConfig) -> torch.dtype:
    native = choose_device(settings) == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if settings.dtype == "bfloat16" or (settings.dtype == "auto" and native) else torch.float32


@cache
def model_folder(source: ModelSource) -> str:
    revision = local_revision(source.name)
    if revision not in (None, source.revision):
        raise InputError(f"model.name: the files in {source.name} have changed since they were first used.")
    return source.name if revision else str(download(*source))


@cache
def load_codec(source: ModelSource) -> Codec:
    if source.name in TINY_MODELS:
        return Codec(tiny.build_tokenizer(), context=tiny.CONTEXT)
    folder, config = model_folder(source), load_config(source).get_text_config()
    with _reading(source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=runs_own_code(source.name))
    ends = getattr(config, "eos_token_id", None)
    with suppress(OSError):  # The file is optional.
        ends = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    context = getattr(config, "max_position_embeddings", None)
    return Codec(tokenizer, [ends] if isinstance(ends, int) else ends or (), context)


def load_config(source: ModelSource) -> Any:
    folder = model_folder(source)
    with _reading(source):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=runs_own_code(source.name))


def load_policy(source: ModelSource, settings: ModelConfig) -> Policy:
    """Shared by all callers, so each must load the weights that it wants."""
    dtype = choose_dtype(settings)
    with advising_on_memory("loading the model", "Set model.dtype to bfloat16, or choose a smaller model.name."):
        if (source, dtype) not in _policies:
            _policies.clear()
            keep_freed_memory()
            _policies[source, dtype] = Policy(_load_model(source, dtype), load_codec(source), source)
        _policies[source, dtype].move(choose_device(settings))
    return _policies[source, dtype]


def park_policy() -> None:
    """Leave the GPU to vLLM or to other processes, until the next `load_policy`."""
    for policy in _policies.values():
        if policy.device.type == "cuda":
            policy.move("cpu")
            gc.collect()
            torch.cuda.empty_cache()


def _load_model(source: ModelSource, dtype: torch.dtype) -> Any:
    transformers.logging.disable_progress_bar()
    if source.name in TINY_MODELS:
        model = tiny.build_model(source.name.removeprefix("tiny-"), load_codec(source).tokenizer)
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
        reason = str(error).splitlines()[0]
        if "trust_remote_code" in str(error):
            reason = f"it brings code of its own. If you trust that, set MAGE_TRUST_REMOTE_CODE={source.name}."
        raise InputError(f"model.name: cannot load {source.name}: {reason}") from None
