"""Sampling with transformers, on the weights that the learner trains."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from mage_pipeline.config import Settings
from mage_pipeline.engines import Completion, Engine, Request, Sampling
from mage_pipeline.engines.drafts import Draft, draw_next, unfinished
from mage_pipeline.errors import advising_on_memory
from mage_pipeline.models.attention import TreeCache
from mage_pipeline.models.loading import load_policy
from mage_pipeline.models.passes import tree_states
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.tree import PrefixTree, split_into_packs
from mage_pipeline.storage.checkpoint import ModelSource, Weights


class TransformersEngine(Engine):
    def __init__(self, policy: Policy, pack_tokens: int, cache_tokens: int) -> None:
        self.policy, self.pack_tokens, self.cache_tokens = policy, pack_tokens, cache_tokens
        self._device = policy.device.type

    @classmethod
    def start(cls, settings: Settings, model: ModelSource) -> Self:
        return cls(load_policy(model, settings.model), settings.rollout.pack_tokens, settings.rollout.cache_tokens)

    def load(self, weights: Weights, max_tokens: int) -> None:
        self.policy.move(self._device)
        self.policy.load(weights.checkpoint)

    def sleep(self) -> None:
        self.policy.leave_gpu()

    close = sleep

    @torch.no_grad()
    @advising_on_memory("sampling", "Lower rollout.cache_tokens, and then rollout.pack_tokens.")
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        drafts = [Draft(request) for request in requests]
        advance = self._advance_tree if self.policy.packs else self._advance_rows
        budget = self.cache_tokens if self.policy.packs else self.pack_tokens
        while live := unfinished(drafts):
            room = max(draft.room for draft in live) if self.policy.packs else 0
            for pack in split_into_packs([draft.sequence for draft in live], budget, self.policy.packs, room):
                advance([live[index] for index in pack], sampling)
        return [draft.completion() for draft in drafts]

    def _advance_tree(self, drafts: list[Draft], sampling: Sampling) -> None:
        """Decode over one KV cache that holds each tree node once."""
        tree, head = PrefixTree(), self.policy.head.to(self.policy.dtype)
        reached = {draft: (tree.add(draft.sequence), len(draft.tokens)) for draft in drafts}
        cache = TreeCache(len(tree) + sum(draft.room for draft in drafts))
        states, computed = head.new_empty(cache.capacity, head.shape[1]), 0
        # A reply may run into a longer prompt, so a draw can come at any node from a prompt's end down.
        drawable = {node for node, _ in reached.values()}
        while drafts:
            while computed < len(tree):
                nodes = range(computed, min(computed + self.pack_tokens, len(tree)))
                drawable.update(node for node in nodes if tree.parents[node] in drawable)
                wanted = [node for node in nodes if node in drawable]
                states[wanted] = tree_states(self.policy, tree, nodes, wanted, cache)
                computed = nodes.stop
            draw_next(drafts, [reached[draft][0] for draft in drafts], states, head, sampling)
            drafts = unfinished(drafts)
            for draft in drafts:
                node, done = reached[draft]
                reached[draft] = tree.add(draft.tokens[done:], node), len(draft.tokens)

    def _advance_rows(self, drafts: list[Draft], sampling: Sampling) -> None:
        """Decode padded rows, for a model that takes no tree. transformers keeps the cache, and we make the draws."""
        end, width = self.policy.tokenizer.end, max(len(draft.sequence) for draft in drafts)
        padding = [width - len(draft.sequence) for draft in drafts]
        rows = [[*[end] * pad, *draft.sequence] for pad, draft in zip(padding, drafts, strict=True)]
        longest = max(draft.room for draft in drafts)
        with self.policy.autocast():
            self.policy.model.generate(
                input_ids=torch.tensor(rows, device=self.policy.device),
                attention_mask=torch.tensor(
                    [[0] * pad + [1] * (width - pad) for pad in padding], device=self.policy.device
                ),
                generation_config=GenerationConfig(max_new_tokens=longest, eos_token_id=end, pad_token_id=end),
                logits_processor=LogitsProcessorList([_Steer(drafts, sampling, end)]),
            )


class _Steer(LogitsProcessor):
    """Leaves greedy decoding one token to take: the one that we drew, or the end."""

    def __init__(self, drafts: list[Draft], sampling: Sampling, end: int) -> None:
        self.drafts, self.sampling, self.end = drafts, sampling, end
        self.rows = list(range(len(drafts)))

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        draw_next([self.drafts[row] for row in self.rows], self.rows, scores, None, self.sampling)
        steered = torch.full_like(scores, -torch.inf)
        self.rows = [row for row in self.rows if not self.drafts[row].stop and self.drafts[row].tokens[-1] != self.end]
        for row, draft in enumerate(self.drafts):
            steered[row, draft.tokens[-1] if row in self.rows else self.end] = 0
        return steered
