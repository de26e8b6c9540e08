"""What vLLM in process and vLLM servers share: turning our requests into theirs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from mage_pipeline.config import RolloutConfig
from mage_pipeline.engines import Completion, Request, Sampling
from mage_pipeline.engines.drafts import NOT_FINITE, Draft, unfinished
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.files import digest_of
from mage_pipeline.models.checkpoint import ADAPTER_WEIGHTS, digest_weights
from mage_pipeline.models.loading import load_codec, load_config
from mage_pipeline.models.source import ModelSource
from mage_pipeline.models.text import Tokens

MAX_STOP_TOKENS, MAX_ALLOWED_TOKENS = 128, 1024
"""vLLM's limits for one request."""

Drawn = list[tuple[int, float]]
"""Tokens, each with its log-probability."""


class Call(NamedTuple):
    prompt: Tokens
    options: dict[str, Any]
    """Under the names that SamplingParams and the server's completions have in common."""


class VllmCalls(ABC):
    """A free reply is one call. A choice is one call for each branch on its way, served from the prefix cache."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        drafts = [Draft(request) for request in requests]
        while live := unfinished(drafts):
            for draft, drawn in zip(live, self._complete([next_call(each, sampling) for each in live]), strict=True):
                if not drawn:
                    raise MageError("vLLM returned no token. Its max_model_len may be too short.")
                for token, logprob in drawn:
                    if not isfinite(logprob):
                        raise MageError(NOT_FINITE)
                    if draft.stop is None:  # vLLM runs on past a stop token that it was not told of.
                        draft.append(token, logprob)
        return [draft.completion() for draft in drafts]

    @abstractmethod
    def _complete(self, calls: Sequence[Call]) -> list[Drawn]: ...


def next_call(draft: Draft, sampling: Sampling) -> Call:
    options: dict[str, Any] = vars(sampling) | {"seed": draft.rng.getrandbits(63), "logprobs": 0, "ignore_eos": True}
    # A server would otherwise apply the publisher's defaults.
    options |= {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    if not draft.allowed:
        return Call(
            draft.sequence, options | {"max_tokens": draft.room, "stop_token_ids": _commonest(draft.request.stop)}
        )
    if len(draft.allowed) > MAX_ALLOWED_TOKENS:
        raise InputError(
            f"rollout.engine: vLLM allows {MAX_ALLOWED_TOKENS} tokens at a branch, and this game has more."
        )
    return Call(draft.sequence, options | {"max_tokens": 1, "allowed_token_ids": list(draft.allowed)})


@cache
def _commonest(stop: frozenset[int]) -> list[int]:
    """BPE numbers common tokens first, and control tokens first or last."""
    ordered = sorted(stop)
    return ordered if len(stop) <= MAX_STOP_TOKENS else ordered[: MAX_STOP_TOKENS - 8] + ordered[-8:]


def longest_sequence(rollout: RolloutConfig, source: ModelSource) -> int:
    return min(load_codec(source).context, rollout.max_prompt_tokens + rollout.reply_limit)


def name_adapter(folder: Path, source: ModelSource) -> str:
    """vLLM caches weights and prefixes by name, and may read the folder again later. So the name covers both."""
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
        layers = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in file.keys()}  # noqa: SIM118
    # vLLM skips the names that it does not know, which would silently leave the base model.
    if not layers or not layers <= _layer_names(source):
        raise InputError(f"the weights in {folder} do not fit {source.name}: their names differ.")
    return f"mage-{digest_of(str(folder.absolute()), digest_weights(folder))}"


@cache
def _layer_names(source: ModelSource) -> set[str]:
    with torch.device("meta"):
        return {name for name, _ in AutoModelForCausalLM.from_config(load_config(source)).named_modules()}
