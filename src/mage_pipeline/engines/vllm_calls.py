"""What vLLM in process and vLLM servers share: turning our requests into theirs."""

from abc import abstractmethod
from collections.abc import Sequence
from concurrent import futures
from functools import cache, lru_cache
from math import isfinite
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from mage_pipeline.engines import Completion, Engine, Request, Sampling
from mage_pipeline.engines.decoding import NOT_FINITE, PartialCompletion
from mage_pipeline.engines.futures import Future, pending, wait
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.models.loading import load_config
from mage_pipeline.models.tokenizer import Tokens
from mage_pipeline.storage.checkpoint import Checkpoint, ModelSource
from mage_pipeline.storage.files import digest_of

MAX_STOP_TOKENS, MAX_ALLOWED_TOKENS = 128, 1024
"""vLLM's limits for one request."""

Drawn = list[tuple[int, float]]
"""Tokens, each with its log-probability."""


class Call(NamedTuple):
    prompt: Tokens
    options: dict[str, Any]
    """Sampling options, under the names that SamplingParams and the server's completions have in common."""


class VllmCalls(Engine):
    """A free reply is one call. A choice is one call for each branch on its way, served from the prefix cache."""

    @property
    def streams(self) -> bool:
        return True

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion | Future[Completion]]:
        replies = map(PartialCompletion, requests)
        return [reply.completion() if reply.stop else pending(self._begin(reply, sampling)) for reply in replies]

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        try:
            return [wait(completion) for completion in self.submit(requests, sampling)]
        finally:
            self.reset()

    @abstractmethod
    def _begin(self, reply: PartialCompletion, sampling: Sampling) -> futures.Future[Completion]:
        """In the background, and with the present weights, `extend` the reply by its `next_call` until it stops."""


def extend(reply: PartialCompletion, drawn: Drawn) -> None:
    if not drawn:
        raise MageError("vLLM returned no token. Its max_model_len may be too short.")
    for token, logprob in drawn:
        if not isfinite(logprob):
            raise MageError(NOT_FINITE)
        if reply.stop is None:  # vLLM runs on past a stop token that it was not told of.
            reply.append(token, logprob)


def next_call(reply: PartialCompletion, sampling: Sampling) -> Call:
    options: dict[str, Any] = vars(sampling) | {"seed": reply.rng.getrandbits(63), "logprobs": 0, "ignore_eos": True}
    # A server would otherwise apply the publisher's defaults.
    options |= {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    if not reply.allowed:
        return Call(
            reply.sequence, options | {"max_tokens": reply.room, "stop_token_ids": _commonest(reply.request.stop)}
        )
    if len(reply.allowed) > MAX_ALLOWED_TOKENS:
        raise InputError(
            f"rollout.engine: vLLM allows {MAX_ALLOWED_TOKENS} tokens at a branch, and this game has more."
        )
    return Call(reply.sequence, options | {"max_tokens": 1, "allowed_token_ids": list(reply.allowed)})


@cache
def _commonest(stop: frozenset[int]) -> list[int]:
    """As many stop tokens as vLLM takes. BPE numbers the common ones first, and control tokens first or last."""
    ordered = sorted(stop)
    return ordered if len(stop) <= MAX_STOP_TOKENS else ordered[: MAX_STOP_TOKENS - 8] + ordered[-8:]


def name_adapter(adapter: Checkpoint, source: ModelSource) -> str:
    """A name for the adapter's folder and weights. vLLM caches by name, and may read the folder again later."""
    return _checked_name(adapter, adapter.digest_weights(), source)


@lru_cache(maxsize=64)
def _checked_name(adapter: Checkpoint, digest: str, source: ModelSource) -> str:
    with safe_open(adapter.adapter_weights, "pt") as file:
        layers = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in file.keys()}  # noqa: SIM118
    # vLLM skips the names that it does not know, which would silently leave the base model.
    if not layers or not layers <= _layer_names(source):
        raise InputError(f"the weights in {adapter} do not fit {source.name}: their names differ.")
    return f"mage-{digest_of(str(adapter.folder.absolute()), digest)}"


@cache
def _layer_names(source: ModelSource) -> set[str]:
    with torch.device("meta"):
        return {name for name, _ in AutoModelForCausalLM.from_config(load_config(source)).named_modules()}
