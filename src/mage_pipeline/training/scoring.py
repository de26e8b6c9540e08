"""The policy's log-probabilities for replies, under the constraint and temperature that they were sampled with."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from math import ceil
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mage_pipeline.models.passes import allowed_next, chunks_by_kind, read_logits, row_logits, tree_states
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.tokenizer import Tokens
from mage_pipeline.models.tree import PrefixTree, split_into_packs


class Sample(Protocol):
    @property
    def prompt_ids(self) -> Sequence[int]: ...
    @property
    def reply_ids(self) -> Sequence[int]: ...
    @property
    def choices(self) -> Sequence[Sequence[int]]: ...
    @property
    def temperature(self) -> float: ...


class Scores(NamedTuple):
    """One value per reply token, sample after sample."""

    logprob: Tensor
    entropy: Tensor
    pull: Tensor
    """The mean of -log p over the allowed tokens; 0 in a free reply."""


class _Spot(NamedTuple):
    """A place where a token was drawn. Replies that pass through the same one share its distribution."""

    state: int
    allowed: Tokens
    temperature: float


class Pack:
    """Samples that go through the model in one pass: as a prefix tree, or else as padded rows."""

    def __init__(self, policy: Policy, samples: Sequence[Sample], indices: Sequence[int]) -> None:
        self.policy, self.indices = policy, indices
        self._rows = [_context(samples[index]) for index in indices]
        self._tree = PrefixTree()
        width = max(map(len, self._rows))
        skipped = min(len(samples[index].prompt_ids) for index in indices) - 1
        self._kept = width - skipped
        """The positions, at the end of a row, that may predict a reply token."""
        spots: dict[_Spot, int] = {}
        self._draws: dict[int, list[tuple[int, int]]] = defaultdict(list)
        """For each spot, the number of each reply token that was drawn there, and its column in the logits."""
        numbers = count()
        for row, index in enumerate(indices):
            sample = samples[index]
            prompt, reply = sample.prompt_ids, sample.reply_ids
            node = self._tree.add(prompt)
            for done, token in enumerate(reply):
                if done:
                    node = self._tree.add(reply[done - 1 : done], node)
                allowed = allowed_next(sample.choices, reply[:done]) if sample.choices else ()
                state = node if policy.packs else row * self._kept + len(prompt) + done - 1 - skipped
                spot = spots.setdefault(_Spot(state, allowed, sample.temperature), len(spots))
                self._draws[spot].append((next(numbers), allowed.index(token) if allowed else token))
        self._spots = list(spots)
        self.size = len(self._tree) if policy.packs else len(indices) * width

    def score(self) -> Scores:
        chunks = chunks_by_kind([spot.allowed for spot in self._spots])
        wanted = [self._spots[spot].state for chunk in chunks for spot in chunk]
        if self.policy.packs:
            taken = tree_states(self.policy, self._tree, range(self.size), wanted)
            head = self.policy.head.to(self.policy.dtype)
        else:
            taken, head = _take(row_logits(self.policy, self._rows, self._kept).flatten(0, 1), wanted), None
        order: list[int] = []
        parts = []
        for chunk, chunk_states in zip(chunks, taken.split([len(chunk) for chunk in chunks]), strict=True):
            draws = [(token, row, column) for row, spot in enumerate(chunk) for token, column in self._draws[spot]]
            tokens, rows, columns = zip(*draws, strict=True)
            spots = [self._spots[spot] for spot in chunk]
            arguments = (chunk_states, head, spots, rows, columns)
            # Recomputed in the backward pass, so that only one chunk's logits exist at a time. That pass starts
            # with the last chunk, which can therefore keep its own.
            last = chunk is chunks[-1]
            parts.append(
                _score_chunk(*arguments) if last else checkpoint(_score_chunk, *arguments, use_reentrant=False)
            )
            order += tokens
        return Scores(*torch.cat(parts)[torch.tensor(order).argsort()].unbind(1))


def plan_packs(policy: Policy, samples: Sequence[Sample], budget: int, workers: int = 1) -> list[list[int]]:
    """The indices of each pack's samples. With several workers, packs shrink until all workers get equally many."""
    contexts = [_context(sample) for sample in samples]
    plan = list(split_into_packs(contexts, budget, policy.packs))
    if workers > 1 and len(plan) < 8 * workers:  # Beyond that, one short round matters little.
        wanted = workers * ceil(len(plan) / workers)
        budgets = range(budget // 4, budget + 1, max(1, budget // 32))
        fits = bisect_left(
            budgets, True, key=lambda size: len([*split_into_packs(contexts, size, policy.packs)]) <= wanted
        )
        return list(split_into_packs(contexts, [*budgets, budget][fits], policy.packs))
    return plan


def _context(sample: Sample) -> Tokens:
    """The tokens that the model must see. The reply's last one predicts nothing, and is left out."""
    return (*sample.prompt_ids, *sample.reply_ids[:-1])


def _take(values: Tensor, indices: Sequence[int]) -> Tensor:
    # With repeated indices, plain indexing adds its gradients in an order that varies between runs. This does not.
    return values.index_select(0, torch.tensor(indices, device=values.device))


def _score_chunk(
    states: Tensor, head: Tensor | None, spots: Sequence[_Spot], rows: Sequence[int], columns: Sequence[int]
) -> Tensor:
    """The three fields of `Scores` for the chunk's tokens, as [token, 3]."""
    temperatures = torch.tensor([spot.temperature for spot in spots], device=states.device)[:, None]
    logprobs = (read_logits(states, head, [spot.allowed for spot in spots]) / temperatures).log_softmax(1)
    # A bare head gives a free token no impossible option, which saves passes over the whole vocabulary.
    finite = logprobs.where(logprobs > -torch.inf, 0.0) if spots[0].allowed or head is None else logprobs
    entropy = -(logprobs.exp() * finite).sum(1)
    pull = -finite.sum(1) / (logprobs > -torch.inf).sum(1) if spots[0].allowed else torch.zeros_like(entropy)
    drawn = [row * logprobs.shape[1] + column for row, column in zip(rows, columns, strict=True)]
    return torch.stack([_take(logprobs.flatten(), drawn), _take(entropy, rows), _take(pull, rows)], 1)
