"""Which engine the settings and the machine call for. A process keeps its engine from one checkpoint to the next."""

from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from mage_pipeline.config import Settings, VllmConfig
from mage_pipeline.engines import Completion, Engine, Request, Sampling
from mage_pipeline.engines.server_engine import ServerEngine
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.engines.vllm_calls import longest_sequence
from mage_pipeline.engines.vllm_engine import VllmEngine, engine_arguments, lora_arguments
from mage_pipeline.models.loading import choose_device, choose_dtype, load_policy, park_policy
from mage_pipeline.models.source import TINY_MODELS, ModelSource

_vllm: VllmEngine | None = None


def choose_engine(settings: Settings, source: ModelSource) -> str:
    if settings.rollout.engine != "auto":
        return settings.rollout.engine
    # On a GPU, vLLM's adapter kernels take 16-bit weights only.
    suits = choose_device(settings.model) == "cuda" and choose_dtype(settings.model) == torch.bfloat16
    return "vllm" if suits and source.name not in TINY_MODELS and find_spec("vllm") else "transformers"


def open_engine(settings: Settings, source: ModelSource, checkpoint: Path | None) -> Engine:
    """With that checkpoint's weights, or those of the base model, until the next call."""
    kind = choose_engine(settings, source)
    if kind == "transformers":
        policy = load_policy(source, settings.model)
        policy.load(checkpoint)
        return TransformersEngine(policy, settings.rollout.pack_tokens, settings.rollout.cache_tokens)
    if kind == "server":
        longest = longest_sequence(settings.rollout, source)
        engine: ServerEngine | VllmEngine = _connect(settings.vllm.model_dump_json(), source, longest)
    else:
        park_policy()
        engine = _start_vllm(settings, source, checkpoint)
    engine.load(checkpoint)
    return engine


class OnDemand(NamedTuple):
    """Loads its weights whenever it is asked, so that several players can take turns on the one engine."""

    settings: Settings
    source: ModelSource
    checkpoint: Path | None

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        return open_engine(*self).generate(requests, sampling)


def rest_engine() -> None:
    """Leave the GPU to the learner, until the next `open_engine`."""
    if _vllm:
        _vllm.sleep()


@lru_cache(maxsize=1)
def _connect(settings: str, source: ModelSource, longest: int) -> ServerEngine:
    return ServerEngine(VllmConfig.model_validate_json(settings), source, longest)


def _start_vllm(settings: Settings, source: ModelSource, checkpoint: Path | None) -> VllmEngine:
    global _vllm
    arguments, lora = engine_arguments(settings, source), lora_arguments(checkpoint)
    if _vllm and not _vllm.serves(arguments, lora):
        _vllm.close()
        _vllm = None
    _vllm = _vllm or VllmEngine(source, arguments, lora)
    return _vllm
