"""The policy's log-probabilities for replies, under the constraint and temperature that they were sampled with."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain, combinations
from math import ceil, log
from typing import Any, NamedTuple, Protocol

import numpy as np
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
    @property
    def alternatives(self) -> Sequence[Sequence[int]] | None: ...


class Scores(NamedTuple):
    """One value per reply token, sample after sample."""

    logprobs: Tensor
    entropy: Tensor
    action_entropy: Tensor
    """Over a sample, it adds up to an unbiased estimate of the entropy of whole actions, and so does its gradient."""
    most_entropy: Tensor
    """Over a sample, it adds up to the entropy of uniform play."""
    pull: Tensor
    """The cross-entropy from what uniform play among whole actions would do at this token."""
    hidden: Callable[[], Tensor]
    """Gives the last hidden state from which each token was drawn."""


class _Options(NamedTuple):
    """The tokens that may come next, each with the number of actions that go on with it. A free token has none."""

    tokens: Tokens = ()
    actions: tuple[int, ...] = ()


_FREE = _Options()
_Draw = tuple[int, _Options, int]
"""A token that was drawn: its place in the reply, its options, and its column in their logits."""
_Spot = tuple[int, _Options, float]
"""Where tokens were drawn: a hidden state, the options and a temperature. They share one distribution."""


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
        self._most, self._is_spelled = np.zeros((2, self.reply_tokens), np.float32)
        self._leads_to: list[tuple[int, int]] = []
        """Pairs of a token and a later one that both narrow down one action."""
        first, paths = 0, self._tree.add_sorted(rows if policy.packs else ())
        for row, sample in enumerate(own):
            states = next(paths) if policy.packs else range(row * self._kept - skipped, (row + 1) * self._kept)
            branches = draws = _draws(sample)
            if not sample.choices:  # The action in a free reply is scored again, as a choice.
                branches = _free_branches(sample)
                draws = [*draws, *branches]
            if sample.alternatives and sample.branch_point:
                self._is_spelled[(start := first + sample.branch_point[0]) : start + len(sample.alternatives[0])] = 1
            for place, options, column in reversed(draws):
                token = first + place + (self.reply_tokens if options.tokens and not sample.choices else 0)
                spot = states[len(sample.prompt_ids) + place - 1], options, sample.temperature
                self._spots[spot].append((token, column))
            if branches:
                self._most[first + branches[0][0]] = log(sum(branches[0][1].actions))
                self._leads_to += combinations([first + place for place, _, _ in branches], 2)
            first += len(sample.reply_ids)
        self.size = len(self._tree) if policy.packs else len(own) * width

    def score(self) -> Scores:
        if not self.size:  # Of several processes, only one needs to.
            self._lay_out()
        policy, spots = self.policy, [*self._spots]
        by_kind = chunks_by_kind([own.tokens for _, own, _ in spots], policy.device)
        chunks = [[spots[index] for index in chunk] for chunk in by_kind]
        wanted = [state for chunk in chunks for state, _, _ in chunk]
        if policy.packs:
            states = tree_states(policy, self._tree, wanted)
        else:
            states = _take(row_states(policy, self._rows, self._kept).flatten(0, 1), wanted)
        head = policy.head if policy.has_bare_head else None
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
            parts[0].new_zeros(2 * self.reply_tokens, 5).index_copy(0, upload(order, policy.device), torch.cat(parts))
        )
        drawn, again = scores.chunk(2)
        (logprobs, entropy), (chosen, divergence, pull) = drawn[:, :2].unbind(1), (drawn + again)[:, 2:].unbind(1)
        if self._leads_to:
            # A token also decides which later choices are made, so it answers for how far those are from uniform.
            earlier, later = zip(*self._leads_to, strict=True)
            ahead = torch.zeros_like(pull).index_add(0, upload(earlier, policy.device), _take(divergence, later))
            divergence = divergence + (chosen - chosen.detach()) * ahead.detach()
        if self._is_spelled.any():  # Uniform play spells each action out, and puts no weight on other tokens.
            pull = pull + upload(self._is_spelled, policy.device) * (chosen - logprobs)
        most = upload(self._most, policy.device)
        return Scores(logprobs, entropy, most - divergence, most, pull, partial(self._hidden, states, chunks))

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
    return [(place, _FREE, token) for place, token in enumerate(sample.reply_ids)]


def _free_branches(sample: Sample) -> list[_Draw]:
    if not (sample.alternatives and sample.branch_point):
        return []
    alternatives = tuple(map(tuple, sample.alternatives))
    start = sample.branch_point[0]
    return [(start + place, options, column) for place, options, column in _branches(alternatives, alternatives[0])]


@lru_cache(maxsize=4096)
def _branches(choices: tuple[Tokens, ...], reply: Tokens) -> list[_Draw]:
    """A choice's draws. Where there was none, its first token stands in, so that each sample joins the graph."""
    draws, (forced, allowed) = [], next_branch(choices, ())
    while allowed and (place := len(forced)) < len(reply):
        actions = Counter(choice[place] for choice in choices if len(choice) > place and choice[:place] == forced)
        draws.append(
            (place, _Options(allowed, tuple(actions[token] for token in allowed)), allowed.index(reply[place]))
        )
        forced, allowed = next_branch(choices, reply[: place + 1])
    return draws or [(0, _Options(reply[:1], (1,)), 0)]


def visible_tokens(sample: Sample) -> Tokens:
    """The tokens that the model must see: all before the last draw."""
    return (*sample.prompt_ids, *sample.reply_ids[: _draws(sample)[-1][0] if sample.choices else -1])


def _take(values: Tensor, indices: Sequence[int]) -> Tensor:
    # With repeated indices, plain indexing adds its gradients in an order that varies between runs. This does not.
    return values.index_select(0, upload(indices, values.device))


def _score_chunk(
    states: Tensor, head: Tensor | None, spots: Sequence[_Spot], rows: Sequence[int], columns: Sequence[int]
) -> Tensor:
    """For each token, its log-probability and entropy. Then, for a choice among actions, its log-probability again,
    its divergence from uniform play and its pull.
    """
    _, options, temperatures = zip(*spots, strict=True)
    allowed = [own.tokens for own in options]
    logits = read_logits(states, head, allowed)
    if {*temperatures} != {1}:  # It takes a pass over the whole vocabulary, and another one back.
        logits = logits / upload(temperatures, states.device)[:, None]
    logprobs = logits.log_softmax(1)
    # A bare head gives a free token no impossible option, which saves passes over the whole vocabulary.
    finite = logprobs.where(logprobs > -torch.inf, 0.0) if allowed[0] or head is None else logprobs
    entropy = -(logprobs.exp() * finite).sum(1)
    drawn = [row * logprobs.shape[1] + column for row, column in zip(rows, columns, strict=True)]
    scores = [_take(logprobs.flatten(), drawn), _take(entropy, rows)]
    if not allowed[0]:
        return pad(torch.stack(scores, 1), (0, 3))
    counts = np.array([own.actions + (0,) * (logits.shape[1] - len(own.actions)) for own in options], np.float32)
    uniform = upload(counts / counts.sum(1, keepdims=True), states.device)
    divergence = -entropy - (logprobs.exp() * uniform.where(uniform > 0, 1.0).log()).sum(1)
    return torch.stack([*scores, scores[0], _take(divergence, rows), _take(-(uniform * finite).sum(1), rows)], 1)
