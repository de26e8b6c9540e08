"""Sampling with transformers, on the weights that the learner trains."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from math import ceil, inf
from typing import Self

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from mage_pipeline.config import Settings
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.engines import Completion, Engine, Request, Sampling
from mage_pipeline.engines.decoding import PartialCompletion, draw_next, unfinished
from mage_pipeline.errors import advising_on_memory
from mage_pipeline.models.attention import TreeCache
from mage_pipeline.models.loading import load_policy
from mage_pipeline.models.passes import cached_states, usual_pack
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.tree import split_into_packs
from mage_pipeline.storage.checkpoint import Checkpoint, ModelSource, Weights

_CACHE_BYTES, _CACHE_TOKENS = 768 << 20, range(1 << 14, 1 << 20)
"""By default the cache takes so much memory, with its tokens kept in this range."""
_GPU_SHARE = 0.4
"""On a GPU it takes this share of the free memory instead. It may reserve half as much again as it grows."""


class TransformersEngine(Engine):
    """It keeps the keys and values of all that it has read until `reset`, so a turn costs only its new tokens."""

    def __init__(self, policy: Policy, pack_tokens: int | None, cache_tokens: int | None, snapshots: int = 0) -> None:
        self.policy, self._device, self._snapshots = policy, policy.device.type, snapshots
        self.pack_tokens, self.cache_tokens = pack_tokens or usual_pack(policy), cache_tokens or _usual_cache(policy)
        self._caches: dict[str | int, TreeCache] = defaultdict(TreeCache)
        """One for each version of the weights, since the players of a match may take turns with the engine."""
        self._in_play: set[Checkpoint | None] = set()
        self._width: int | None = None

    @classmethod
    def start(cls, settings: Settings, model: ModelSource) -> Self:
        rollout, snapshots = settings.rollout, settings.snapshots.keep if settings.snapshots.every else 0
        return cls(load_policy(model, settings.model), rollout.pack_tokens, rollout.cache_tokens, snapshots)

    def load(self, weights: Weights, max_tokens: int) -> None:
        self.policy.move(self._device)
        self._in_play.add(weights.checkpoint)
        # Snapshots must never push out the learner's model, which between kept checkpoints is in no file.
        self.policy.room = max(self._snapshots, len(self._in_play) - 1)
        self.policy.load(weights.checkpoint)

    @property
    def width(self) -> int | None:
        return self._width

    def reset(self) -> None:
        self._caches.clear()
        self._in_play.clear()
        self._width = None

    def sleep(self) -> None:
        self.reset()
        self.policy.leave_gpu()

    close = sleep

    @torch.no_grad()
    @advising_on_memory("sampling", "Lower rollout.cache_tokens, and then rollout.pack_tokens.")
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        replies = [PartialCompletion(request) for request in requests]
        while live := unfinished(replies):
            if not self.policy.packs:
                for rows in self._alike(live):
                    for pack in split_into_packs([reply.sequence for reply in rows], self.pack_tokens, shared=False):
                        self._advance_rows([rows[index] for index in pack], sampling)
            elif not self._advance_tree(live, sampling, self.cache_tokens):
                self._advance_afresh(live, sampling)
        return [reply.completion() for reply in replies]

    def _advance_tree(self, replies: list[PartialCompletion], sampling: Sampling, limit: float = inf) -> bool:
        """Decode over the cache, which holds each tree node once. Does nothing if it could outgrow the `limit`."""
        cache, head = self._caches[self.policy.version], self.policy.head.to(self.policy.dtype)
        reached = {reply: (cache.tree.add(reply.sequence), len(reply.tokens)) for reply in replies}
        if sum(len(held.tree) for held in self._caches.values()) + sum(reply.room for reply in replies) > limit:
            return False
        while replies:
            places = {node: place for place, node in enumerate({reached[reply][0] for reply in replies})}
            states = cached_states(self.policy, cache, [*places], self.pack_tokens)
            draw_next(replies, [places[reached[reply][0]] for reply in replies], states, head, sampling)
            for reply in (replies := unfinished(replies)):
                node, done = reached[reply]
                reached[reply] = cache.tree.add(reply.tokens[done:], node), len(reply.tokens)
        return True

    def _advance_afresh(self, replies: list[PartialCompletion], sampling: Sampling) -> None:
        """Empty the full cache, and decode as many replies at a time as it holds."""
        sequences = [reply.sequence for reply in replies]
        # Prompts that fill half of the cache leave the other half for the turns to come.
        halves = len([*split_into_packs(sequences, self.cache_tokens // 2)])
        self._width = ceil(len(replies) / halves) if halves > 1 else self._width
        for pack in split_into_packs(sequences, self.cache_tokens, room=max(reply.room for reply in replies)):
            self._caches.clear()
            self._advance_tree([replies[index] for index in pack], sampling)

    def _alike(self, replies: list[PartialCompletion]) -> list[list[PartialCompletion]]:
        """The replies that may share a pass. For a model that padding would affect, only those of one length."""
        groups = defaultdict(list)
        for reply in replies:
            groups[0 if self.policy.ignores_padding else len(reply.sequence)].append(reply)
        return [*groups.values()]

    def _advance_rows(self, replies: list[PartialCompletion], sampling: Sampling) -> None:
        """Decode padded rows, for a model that takes no tree. transformers keeps the cache, and we make the draws."""
        end, width = self.policy.tokenizer.end, max(len(reply.sequence) for reply in replies)
        padding = [width - len(reply.sequence) for reply in replies]
        rows = [[*[end] * pad, *reply.sequence] for pad, reply in zip(padding, replies, strict=True)]
        longest = max(reply.room for reply in replies)
        with self.policy.autocast():
            self.policy.model.generate(
                input_ids=torch.tensor(rows, device=self.policy.device),
                attention_mask=torch.tensor(
                    [[0] * pad + [1] * (width - pad) for pad in padding], device=self.policy.device
                ),
                generation_config=GenerationConfig(max_new_tokens=longest, eos_token_id=end, pad_token_id=end),
                logits_processor=LogitsProcessorList([_Steer(replies, sampling, end)]),
            )


@cache
def second_engine(model: ModelSource, settings: ModelConfig) -> TransformersEngine:
    """For opponents, with a model of its own. The learner's may be another, and its weights may be in no file."""
    return TransformersEngine(load_policy(model, settings, is_shared=False), None, None)


def _usual_cache(policy: Policy) -> int:
    if not policy.packs:
        return 0
    config = policy.config
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * head * policy.dtype.itemsize
    room = _GPU_SHARE * _free_gpu_bytes() if policy.device.type == "cuda" else _CACHE_BYTES
    return int(min(max(room // token_bytes, _CACHE_TOKENS.start), _CACHE_TOKENS.stop))


def _free_gpu_bytes() -> int:
    """What torch holds without using it counts as free."""
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


class _Steer(LogitsProcessor):
    """Leaves greedy decoding one token to take: the one that we drew, or the end."""

    def __init__(self, replies: list[PartialCompletion], sampling: Sampling, end: int) -> None:
        self.replies, self.sampling, self.end = replies, sampling, end
        self.rows = list(range(len(replies)))

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        draw_next([self.replies[row] for row in self.rows], self.rows, scores, None, self.sampling)
        steered = torch.full_like(scores, -torch.inf)
        self.rows = [
            row for row in self.rows if not self.replies[row].stop and self.replies[row].tokens[-1] != self.end
        ]
        for row, reply in enumerate(self.replies):
            steered[row, reply.tokens[-1] if row in self.rows else self.end] = 0
        return steered
