"""The engine that the settings, the machine and the model call for."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec

from mage_pipeline.config.installation import how_to_install
from mage_pipeline.config.sections import BUILT_IN_MODELS, Settings
from mage_pipeline.engines import Completion, Engine, Request, Sampling
from mage_pipeline.engines.futures import Future
from mage_pipeline.log import warn_once
from mage_pipeline.storage.checkpoint import ModelSource, Weights


def choose_engine(settings: Settings, model: ModelSource) -> str:
    if settings.rollout.engine != "auto":
        return settings.rollout.engine
    import torch

    from mage_pipeline.models.loading import choose_device, choose_dtype

    # On a GPU, vLLM's adapter kernels take 16-bit weights only.
    suits = choose_device(settings.model) == "cuda" and choose_dtype(settings.model) == torch.bfloat16
    if suits and model.name not in BUILT_IN_MODELS:
        if find_spec("vllm"):
            return "vllm"
        advice = how_to_install("vllm", "install-gpu")
        warn_once(f"vLLM is not installed, so this GPU samples with transformers, which is slower: {advice}.")
    return "transformers"


def start_engine(settings: Settings, model: ModelSource) -> Engine:
    # These import torch, which a run of scripted players need not wait for.
    from mage_pipeline.engines.server_engine import ServerEngine
    from mage_pipeline.engines.transformers_engine import TransformersEngine
    from mage_pipeline.engines.vllm_engine import VllmEngine

    engines: dict[str, Callable[[Settings, ModelSource], Engine]] = {
        "transformers": TransformersEngine.start,
        "vllm": VllmEngine,
        "server": ServerEngine,
    }
    return engines[choose_engine(settings, model)](settings, model)


class AutoEngine(Engine):
    """Starts an engine when it is first given weights, and replaces it when they belong to another base model."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._model: ModelSource | None = None
        self._engine: Engine | None = None
        self._whole_models: set[Weights] = set()
        """Those in use since `reset`. An adapter counts as its base model."""

    def load(self, weights: Weights, max_tokens: int) -> None:
        if not self._engine or weights.model != self._model:
            self.close()
            self._engine, self._model = start_engine(self._settings, weights.model), weights.model
        self._engine.load(weights, max_tokens)
        self._whole_models.add(weights if weights.checkpoint and weights.checkpoint.is_full else Weights(weights.model))

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        assert self._engine, "load some weights first"
        return self._engine.generate(requests, sampling)

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> Sequence[Completion | Future[Completion]]:
        assert self._engine, "load some weights first"
        return self._engine.submit(requests, sampling)

    @property
    def streams(self) -> bool:
        """Whole models that take turns get whole batches, since each change of model reloads it."""
        return bool(self._engine and self._engine.streams) and len(self._whole_models) <= 1

    @property
    def width(self) -> int | None:
        return self._engine.width if self._engine else None

    def reset(self) -> None:
        self._whole_models.clear()
        if self._engine:
            self._engine.reset()

    def sleep(self) -> None:
        if self._engine:
            self._engine.sleep()

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine = None
