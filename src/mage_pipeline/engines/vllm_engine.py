"""vLLM in this process. It takes turns on the GPU with the learner."""

import gc
import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from mage_pipeline.config import Settings
from mage_pipeline.engines.vllm_calls import Call, Drawn, VllmCalls, longest_sequence, name_adapter
from mage_pipeline.errors import InputError, MageError, how_to_install
from mage_pipeline.files import read_json
from mage_pipeline.models.checkpoint import ADAPTER_CONFIG, WHOLE_MODEL, digest_weights, is_full
from mage_pipeline.models.loading import choose_device, choose_dtype, load_codec, model_folder
from mage_pipeline.models.source import ModelSource, runs_own_code

# The capacities that vLLM offers, from one that holds most adapters, so that it seldom has to restart.
_RANKS = (64, 128, 256, 320, 512)
_LONGEST_CHOICE = 256


def engine_arguments(settings: Settings, source: ModelSource) -> dict[str, Any]:
    return {
        "model": model_folder(source),
        "dtype": str(choose_dtype(settings.model)).removeprefix("torch."),
        "max_model_len": min(load_codec(source).context, longest_sequence(settings.rollout, source) + _LONGEST_CHOICE),
        "logprobs_mode": "processed_logprobs",  # After temperature and constraint, as the learner scores them.
        "generation_config": "vllm",
        "enable_prefix_caching": True,
        "enable_sleep_mode": choose_device(settings.model) == "cuda",
        "gpu_memory_utilization": settings.vllm.gpu_memory,
        "trust_remote_code": runs_own_code(source.name),
        "use_tqdm_on_load": False,
    } | settings.vllm.options


def lora_arguments(checkpoint: Path | None) -> dict[str, Any]:
    if checkpoint and is_full(checkpoint):
        return {}
    rank = read_json(checkpoint / ADAPTER_CONFIG)["r"] if checkpoint else 0
    if rank > _RANKS[-1]:
        raise InputError(f"lora.rank: vLLM serves ranks up to {_RANKS[-1]}.")
    return {"enable_lora": True, "max_lora_rank": next(capacity for capacity in _RANKS if capacity >= rank)}


class VllmEngine(VllmCalls):
    def __init__(self, source: ModelSource, arguments: dict[str, Any], lora: dict[str, Any]) -> None:
        self._source, self._arguments = source, arguments
        self._rank = (lora | arguments).get("max_lora_rank", 0)
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # Commands print their results on stdout.
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        try:
            from vllm import LLM
        except ModuleNotFoundError:
            advice = how_to_install("vllm", "install-gpu")
            raise InputError(f"rollout.engine: vLLM is not installed: {advice}.") from None
        try:
            self.llm = LLM(**lora | arguments)
        except TypeError as error:
            raise InputError(f"vllm.options: {error}") from None
        except (RuntimeError, ValueError) as error:
            raise MageError(
                f"vLLM did not start: {error!s:.600}\nIf its KV cache has no room, raise vllm.gpu_memory or lower "
                "rollout.max_prompt_tokens and rollout.max_reply_tokens. If the GPU is full, lower vllm.gpu_memory."
            ) from error
        self.asleep = False
        self._weights: str | None = None
        """The digest of the whole model that has replaced the base."""
        self._adapter: Any = None
        self._ids = count(1)

    def serves(self, arguments: dict[str, Any], lora: dict[str, Any]) -> bool:
        return arguments == self._arguments and lora.get("max_lora_rank", 0) <= self._rank

    def load(self, checkpoint: Path | None) -> None:
        from vllm.lora.request import LoRARequest

        if self.asleep:
            self.llm.wake_up()
            self.asleep = False
        whole = checkpoint if checkpoint and is_full(checkpoint) else None
        if (digest := digest_weights(whole) if whole else None) != self._weights:
            folder = str(whole.absolute() / WHOLE_MODEL) if whole else self._arguments["model"]
            self._weights = "in doubt"
            self.llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
            if not self.llm.reset_prefix_cache():
                raise MageError("vLLM kept the prefix cache of its old weights.")
            self._weights = digest
        if whole or not checkpoint:
            self._adapter = None
            return
        name, path = name_adapter(checkpoint, self._source), str(checkpoint.absolute())
        if not self._adapter or (self._adapter.lora_name, self._adapter.lora_path) != (name, path):
            self._adapter = LoRARequest(name, next(self._ids), path)

    def sleep(self) -> None:
        """Its weights go to the CPU, and its KV cache is freed."""
        if not self.asleep:
            self.llm.sleep(level=1)
            self.asleep = True

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()
        del self.llm
        gc.collect()

    def _complete(self, calls: Sequence[Call]) -> list[Drawn]:
        from vllm import SamplingParams

        answers = self.llm.generate(
            [{"prompt_token_ids": list(call.prompt)} for call in calls],
            [SamplingParams(**call.options, detokenize=False) for call in calls],
            lora_request=self._adapter,
            use_tqdm=False,
        )
        return [
            [(token, ranked[token].logprob) for token, ranked in zip(output.token_ids, output.logprobs, strict=True)]
            for output in (answer.outputs[0] for answer in answers)
        ]
