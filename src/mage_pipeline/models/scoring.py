"""The policy's log-probabilities for replies, under the constraint and temperature that they were sampled with."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain
from math import ceil
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from mage_pipeline.errors import InputError
from mage_pipeline.models.attention import upload
from mage_pipeline.models.passes import chunks_by_kind, next_branch, read_logits, row_states, tree_states, usual_pack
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
    @property
    def branch_point(self) -> Sequence[int] | None: ...


class Scores(NamedTuple):
    """One value per reply token, sample after sample."""

    logprobs: Tensor
    entropy: Tensor
    pull: Tensor
    """The mean of -log p over the allowed tokens. In a free reply, only over those of its branch point."""
    hidden: Callable[[], Tensor]
    """Gives the last hidden state from which each token was drawn."""


_Draw = tuple[int, Tokens, int]
"""A token that was drawn: its place in the reply, the tokens that were allowed, and its column in their logits."""
_Spot = tuple[int, Tokens, float]
"""Where tokens were drawn: a hidden state, the allowed tokens and a temperature. They share one distribution."""


class Pack:
    """Samples that go through the model in one pass: as a prefix tree, or else as padded rows."""

    def __init__(self, policy: Policy, samples: Sequence[Any], rows: Sequence[Tokens], indices: Sequence[int]) -> None:
        """`rows` are the samples' visible tokens, sorted, and `indices` their places among all that were packed."""
        self.policy, self.samples, self._rows, self.indices = policy, samples, rows, indices
        self.reply_tokens, self.size = sum(len(sample.reply_ids) for sample in samples), 0

    def _lay_out(self) -> None:
        policy, own, rows, self._tree = self.policy, self.samples, self._rows, PrefixTree()
        width, skipped = max(map(len, rows)), min(len(sample.prompt_ids) for sample in own) - 1
        self._kept = width - skipped
        """The positions, at the end of a row, that may predict a reply token."""
        self._spots: dict[_Spot, list[tuple[int, int]]] = defaultdict(list)
        """For each spot, the number of each reply token that was drawn there, and its column in the logits."""
        first, paths = 0, self._tree.add_sorted(rows if policy.packs else ())
        for row, sample in enumerate(own):
            states = next(paths) if policy.packs else range(row * self._kept - skipped, (row + 1) * self._kept)
            branch_point, *branches = sample.branch_point or [-1]
            for place, allowed, column in reversed(_draws(sample)):
                state, token = states[len(sample.prompt_ids) + place - 1], first + place
                self._spots[state, allowed, sample.temperature].append((token, column))
                if place == branch_point:  # It is scored again as a choice, for its pull alone.
                    self._spots[state, tuple(branches), sample.temperature].append((self.reply_tokens + token, 0))
            first += len(sample.reply_ids)
        self.size = len(self._tree) if policy.packs else len(own) * width

    def score(self) -> Scores:
        if not self.size:  # Of several processes, only one needs to.
            self._lay_out()
        policy, spots = self.policy, [*self._spots]
        chunks = [[spots[index] for index in chunk] for chunk in chunks_by_kind([allowed for _, allowed, _ in spots])]
        wanted = [state for chunk in chunks for state, _, _ in chunk]
        if policy.packs:
            states = tree_states(policy, self._tree, wanted)
        else:
            states = _take(row_states(policy, self._rows, self._kept).flatten(0, 1), wanted)
        head = policy.head.to(policy.dtype) if policy.has_bare_head else None
        order: list[int] = []
        parts = []
        for chunk, chunk_states in zip(chunks, states.split([len(chunk) for chunk in chunks]), strict=True):
            draws = [(token, row, column) for row, spot in enumerate(chunk) for token, column in self._spots[spot]]
            tokens, rows, columns = zip(*draws, strict=True)
            arguments = (chunk_states, head, chunk, rows, columns)
            # Recomputed in the backward pass, so that only one chunk's logits exist at a time. That pass starts
            # with the last chunk, which can therefore keep its own.
            last = chunk is chunks[-1]
            parts.append(
                _score_chunk(*arguments) if last else checkpoint(_score_chunk, *arguments, use_reentrant=False)
            )
            order += tokens
        # A forced token is certain, so all its scores are 0.
        scores = (
            parts[0].new_zeros(2 * self.reply_tokens, 3).index_copy(0, upload(order, policy.device), torch.cat(parts))
        )
        (logprobs, entropy, pull), (_, _, branch_pull) = (half.unbind(1) for half in scores.chunk(2))
        return Scores(logprobs, entropy, pull + branch_pull, partial(self._hidden, states, chunks))

    def _hidden(self, states: Tensor, chunks: Sequence[Sequence[_Spot]]) -> Tensor:
        if not self.policy.has_bare_head:
            raise InputError("model.name: this model changes its logits after the output layer, and gives no states.")
        rows = {token: row for row, spot in enumerate(chain(*chunks), 1) for token, _ in self._spots[spot]}
        return _take(pad(states, (0, 0, 1, 0)), [rows.get(token, 0) for token in range(self.reply_tokens)])


def pack_samples(policy: Policy, samples: Sequence[Sample], budget: int | None, workers: int = 1) -> list[Pack]:
    """With several workers, packs shrink until all workers get equally many."""
    budget = budget or usual_pack(policy)
    contexts = [visible_tokens(sample) for sample in samples]
    plan = list(split_into_packs(contexts, budget, policy.packs))
    if workers > 1 and len(plan) < 8 * workers:  # Beyond that, one short round matters little.
        wanted = workers * ceil(len(plan) / workers)
        budgets = range(budget // 4, budget + 1, max(1, budget // 32))
        fits = bisect_left(
            budgets, True, key=lambda size: len([*split_into_packs(contexts, size, policy.packs)]) <= wanted
        )
        plan = list(split_into_packs(contexts, [*budgets, budget][fits], policy.packs))
    return [Pack(policy, [samples[i] for i in own], [contexts[i] for i in own], own) for own in plan]


def _draws(sample: Sample) -> Sequence[_Draw]:
    if choices := sample.choices:  # Those of a stored step are lists.
        return _branches(choices if isinstance(choices, tuple) else tuple(map(tuple, choices)), tuple(sample.reply_ids))
    return [(place, (), token) for place, token in enumerate(sample.reply_ids)]


@lru_cache(maxsize=4096)
def _branches(choices: tuple[Tokens, ...], reply: Tokens) -> list[_Draw]:
    """A choice's draws. Where there was none, its first token stands in, so that each sample joins the graph."""
    draws, (forced, allowed) = [], next_branch(choices, ())
    while allowed:
        draws.append((place := len(forced), allowed, allowed.index(reply[place])))
        forced, allowed = next_branch(choices, reply[: place + 1])
    return draws or [(0, reply[:1], 0)]


def visible_tokens(sample: Sample) -> Tokens:
    """The tokens that the model must see: all before the last draw."""
    return (*sample.prompt_ids, *sample.reply_ids[: _draws(sample)[-1][0] if sample.choices else -1])


def _take(values: Tensor, indices: Sequence[int]) -> Tensor:
    # With repeated indices, plain indexing adds its gradients in an order that varies between runs. This does not.
    return values.index_select(0, upload(indices, values.device))


def _score_chunk(
    states: Tensor, head: Tensor | None, spots: Sequence[_Spot], rows: Sequence[int], columns: Sequence[int]
) -> Tensor:
    """The log-probability, entropy and pull of the chunk's tokens, as [token, 3]."""
    _, allowed, temperatures = zip(*spots, strict=True)
    logits = read_logits(states, head, allowed)
    if {*temperatures} != {1}:  # It takes a pass over the whole vocabulary, and another one back.
        logits = logits / upload(temperatures, states.device)[:, None]
    logprobs = logits.log_softmax(1)
    # A bare head gives a free token no impossible option, which saves passes over the whole vocabulary.
    finite = logprobs.where(logprobs > -torch.inf, 0.0) if allowed[0] or head is None else logprobs
    entropy = -(logprobs.exp() * finite).sum(1)
    pull = -finite.sum(1) / (logprobs > -torch.inf).sum(1) if allowed[0] else torch.zeros_like(entropy)
    drawn = [row * logprobs.shape[1] + column for row, column in zip(rows, columns, strict=True)]
    return torch.stack([_take(logprobs.flatten(), drawn), _take(entropy, rows), _take(pull, rows)], 1)
