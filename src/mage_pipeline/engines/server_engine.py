"""vLLM servers by URL. They read adapters from storage that they share with us, and may restart at any time."""

from concurrent import futures
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from threading import Lock
from time import monotonic
from typing import Any

from mage_pipeline.config import Settings
from mage_pipeline.engines import Completion, Sampling
from mage_pipeline.engines.decoding import PartialCompletion
from mage_pipeline.engines.http import Api, Outage, Refusal, RequestPool
from mage_pipeline.engines.vllm_calls import Call, Drawn, VllmCalls, extend, name_adapter, next_call
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.models.loading import load_tokenizer
from mage_pipeline.storage.checkpoint import ModelSource, Weights

_SHUN_SECONDS = 30
_NOT_FOUND = 404
_ADAPTERS_KEPT = 16
"""A server keeps so many of our latest adapters. Other players and shards may be sampling with the older ones."""


class ServerEngine(VllmCalls):
    def __init__(self, settings: Settings, source: ModelSource) -> None:
        self._settings, self._source = settings.vllm, source
        urls = [f"{url.removesuffix('/v1')}/v1" for url in settings.vllm.urls]
        self._servers = [_Server(Api(url, settings.vllm.api_key_env, settings.vllm.timeout), source) for url in urls]
        self._adapter: tuple[str, Path] | None = None
        self._pool, self._numbers = self._open_pool(), count()

    def load(self, weights: Weights, max_tokens: int) -> None:
        adapter = weights.checkpoint
        if adapter and adapter.is_full:
            raise InputError(f"rollout.engine: a vLLM server takes adapters only, and {adapter} is a whole model.")
        self._adapter = (name_adapter(adapter, self._source), adapter.folder.absolute()) if adapter else None
        for server in self._servers:
            server.require_length(min(max_tokens, load_tokenizer(self._source).context))

    def reset(self) -> None:
        self._pool.cancel()
        self._pool = self._open_pool()

    def close(self) -> None:
        self._pool.finish()

    def _open_pool(self) -> RequestPool:
        return RequestPool(self._settings.concurrency * len(self._servers), self._settings.patience)

    def _begin(self, reply: PartialCompletion, sampling: Sampling) -> futures.Future[Completion]:
        pool, ask = self._pool, partial(self._try_each_server, next(self._numbers), self._adapter)

        def complete() -> Completion:
            while not reply.stop:
                extend(reply, pool.persist(partial(ask, next_call(reply, sampling))))
            return reply.completion()

        return pool.submit(complete)

    def _try_each_server(self, number: int, adapter: tuple[str, Path] | None, call: Call) -> Drawn:
        """Replies go round the servers that are up. One that has just failed is asked last."""
        up = [server for server in self._servers if not server.shunned]
        first = number % max(len(up), 1)
        *others, last = up[first:] + up[:first] + [server for server in self._servers if server not in up]
        for server in others:
            with suppress(Outage):
                return server.complete(call, adapter)
        return last.complete(call, adapter)


class _Server:
    def __init__(self, api: Api, source: ModelSource) -> None:
        self._api, self._source, self._longest = api, source, 0
        self._lock = Lock()
        self._checked = False
        self._loaded: list[str] = []
        self._failed_at = -float("inf")

    @property
    def shunned(self) -> bool:
        return monotonic() - self._failed_at < _SHUN_SECONDS

    def require_length(self, tokens: int) -> None:
        if tokens > self._longest:
            self._longest, self._checked = tokens, False

    def complete(self, call: Call, adapter: tuple[str, Path] | None) -> Drawn:
        try:
            try:
                return self._sample(call, adapter)
            except Refusal as refusal:
                if refusal.status != _NOT_FOUND:
                    raise
                # It has restarted between two calls, or another client has unloaded the adapter.
                with self._lock:
                    self._checked, self._loaded = False, [name for name in self._loaded if name not in (adapter or ())]
                return self._sample(call, adapter)
        except Outage:
            self._checked, self._failed_at = False, monotonic()
            raise

    def _sample(self, call: Call, adapter: tuple[str, Path] | None) -> Drawn:
        if not self._checked:
            self._check()
        with self._lock:
            if adapter and adapter[0] not in self._loaded:
                self._load(*adapter)
        return self._post(adapter[0] if adapter else self._source.name, call)

    def _post(self, model: str, call: Call) -> Drawn:
        return self._api.read("completions", completion_body(model, call), _read_completion)

    def _check(self) -> None:
        """Check the server's model, length and log-probability mode. Wrong ones give wrong numbers, and no error."""
        url, name = self._api.url, self._source.name
        lengths = self._api.read("models", None, _read_models)
        if name not in lengths:
            raise InputError(f"vllm.urls: {url} does not serve {name}. If it does, pass it --served-model-name {name}.")
        if (lengths[name] or self._longest) < self._longest:
            raise InputError(
                f"vllm.urls: {url} needs --max-model-len {self._longest}, "
                "or lower rollout.max_prompt_tokens and rollout.max_reply_tokens."
            )
        [(_, forced)] = self._post(name, Call((0,), {"allowed_token_ids": [0], "max_tokens": 1, "logprobs": 0}))
        if abs(forced) > 1e-4:
            raise InputError(f"vllm.urls: start {url} with --logprobs-mode processed_logprobs.")
        self._checked = True

    def _load(self, name: str, folder: Path) -> None:
        try:
            self._api.request("load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
        except (Refusal, Outage) as error:
            # Another client may have loaded it. And a server that still answers is not having an outage.
            if name not in self._api.read("models", None, _read_models):
                raise MageError(
                    f"{error}. The server needs --enable-lora, a --max-lora-rank of at least lora.rank, "
                    f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, and to see {folder} under that path."
                ) from None
        self._loaded.append(name)
        if len(self._loaded) > _ADAPTERS_KEPT:
            with suppress(Refusal):
                self._api.request("unload_lora_adapter", {"lora_name": self._loaded.pop(0)})


def completion_body(model: str, call: Call) -> dict[str, Any]:
    return {"model": model, "prompt": list(call.prompt), "return_token_ids": True, **call.options}


def _read_models(answer: Any) -> dict[str, int | None]:
    return {card["id"]: card.get("max_model_len") for card in answer["data"]}


def _read_completion(answer: Any) -> Drawn:
    [choice] = answer["choices"]
    if choice["finish_reason"] not in ("stop", "length"):
        raise ValueError("aborted")
    return list(zip(choice["token_ids"], map(float, choice["logprobs"]["token_logprobs"]), strict=True))
