"""Replies in the making, and the draw of their next token."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from random import Random

import numpy as np
import torch
from torch import Tensor

from mage_pipeline.engines import Completion, Request, Sampling, Stop
from mage_pipeline.errors import MageError
from mage_pipeline.models.attention import upload
from mage_pipeline.models.passes import chunks_by_kind, next_branch, read_logits
from mage_pipeline.models.tokenizer import Tokens

NOT_FINITE = "the model's probabilities are not finite. Lower train.learning_rate."


class PartialCompletion:
    """A reply that is being sampled. It has its own generator, so the rest of its batch changes none of its draws."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.rng = Random(request.seed)
        self.tokens: Tokens = ()
        self.logprobs: list[float] = []
        self.stop: Stop | None = None
        self.allowed: Tokens = ()
        """The tokens that may come next, or none in a free reply."""
        self._settle()

    @property
    def sequence(self) -> Tokens:
        return self.request.prompt + self.tokens

    @property
    def room(self) -> int:
        """The most tokens that the reply may still take."""
        return max(map(len, self.request.choices), default=self.request.max_tokens) - len(self.tokens)

    def append(self, token: int, logprob: float) -> None:
        self.tokens += (token,)
        self.logprobs.append(logprob)
        self._settle()

    def completion(self) -> Completion:
        assert self.stop is not None
        return Completion(self.tokens, tuple(self.logprobs), self.stop)

    def _settle(self) -> None:
        request = self.request
        if request.choices:
            # Tokens that leave no choice need no draw.
            self.tokens, self.allowed = next_branch(request.choices, self.tokens)
            self.logprobs += [0.0] * (len(self.tokens) - len(self.logprobs))
            if not self.allowed:
                self.stop = "choice"
        elif self.tokens and self.tokens[-1] in request.stop:
            self.stop = "stop"
        elif len(self.tokens) >= request.max_tokens:
            self.stop = "length"


def unfinished(replies: Sequence[PartialCompletion]) -> list[PartialCompletion]:
    return [reply for reply in replies if reply.stop is None]


def draw_next(
    replies: Sequence[PartialCompletion], rows: Sequence[int], states: Tensor, head: Tensor | None, sampling: Sampling
) -> None:
    """Append a token to each reply, drawn from its row of `states`. Replies in the same spot share the arithmetic."""
    waiting: dict[tuple[int, Tokens], list[PartialCompletion]] = defaultdict(list)
    for reply, row in zip(replies, rows, strict=True):
        waiting[row, reply.allowed].append(reply)
    spots = list(waiting)
    for chunk in chunks_by_kind([allowed for _, allowed in spots]):
        chunk_rows, allowed = zip(*(spots[index] for index in chunk), strict=True)
        logits = read_logits(states[upload(chunk_rows, states.device)], head, allowed) / sampling.temperature
        options, logprobs = (tensor.cpu().numpy() for tensor in _truncate(logits, sampling))
        sums = np.exp(logprobs).cumsum(1, dtype=float)
        if not np.isfinite(sums[:, -1]).all():
            raise MageError(NOT_FINITE)
        for place, (index, cumulative) in enumerate(zip(chunk, sums, strict=True)):
            for reply in waiting[spots[index]]:
                drawn = bisect_right(cumulative, reply.rng.random() * cumulative[-1])
                option = options.item(place, drawn)
                reply.append(reply.allowed[option] if reply.allowed else option, logprobs.item(place, drawn))


def _truncate(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """The options that top-k and then top-p leave, and their log-probabilities: both [position, kept]."""
    width = logits.shape[1]
    if not sampling.top_k and sampling.top_p == 1:
        return torch.arange(width).expand_as(logits), logits.log_softmax(1)
    logits, options = logits.topk(min(sampling.top_k or width, width))
    probabilities = logits.softmax(1)
    beyond = probabilities.cumsum(1) - probabilities >= sampling.top_p
    return options, logits.masked_fill(beyond, -torch.inf).log_softmax(1)
