"""Replies in the making, and the draw of their next token."""

from collections import defaultdict
from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor
from torch.nn.functional import pad

from mage_pipeline.engines import Completion, Request, Sampling, Stop
from mage_pipeline.errors import MageError
from mage_pipeline.models.attention import upload
from mage_pipeline.models.passes import chunks_by_kind, next_branch, read_logits
from mage_pipeline.models.tokenizer import Tokens

NOT_FINITE = "the model's probabilities are not finite. Lower train.learning_rate."
_STEPS = 1 << 25
"""A draw tells so many quantiles apart. With a probability in units of its square, 4,096 rows add up within 64 bits."""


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
    for chunk in chunks_by_kind([allowed for _, allowed in spots], states.device):
        chunk_rows, allowed = zip(*(spots[index] for index in chunk), strict=True)
        logits = read_logits(states[upload(chunk_rows, states.device)], head, allowed) / sampling.temperature
        places, drawing = zip(*((n, own) for n, spot in enumerate(chunk) for own in waiting[spots[spot]]), strict=True)
        drawn = _draw(*_truncate(logits, sampling), places, [reply.rng.random() for reply in drawing])
        for reply, option, logprob in zip(drawing, *drawn, strict=True):
            reply.append(reply.allowed[option] if reply.allowed else option, logprob)


def _draw(
    options: Tensor, logprobs: Tensor, rows: Sequence[int], quantiles: Sequence[float]
) -> tuple[list[int], list[float]]:
    """The option at each quantile of its row, with its log-probability. Only these leave the device."""
    if logprobs[:, 0].isnan().any():
        raise MageError(NOT_FINITE)
    # Whole numbers add up exactly in any order, so no device's rounding can land on an option that was cut.
    sums = logprobs.exp().mul_(_STEPS**2).long().flatten().cumsum_(0)
    own, width = upload(rows, sums.device), logprobs.shape[1]
    edges = pad(sums[width - 1 :: width], (1, 0))
    steps = upload([int(quantile * _STEPS) for quantile in quantiles], sums.device)
    columns = torch.searchsorted(sums, edges[own] + edges.diff()[own] // _STEPS * steps, right=True) % width
    return options[own, columns].tolist(), logprobs[own, columns].tolist()


def _truncate(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """The options that top-k and then top-p leave, and their log-probabilities: both [position, kept]."""
    width = logits.shape[1]
    if not sampling.top_k and sampling.top_p == 1:
        return torch.arange(width, device=logits.device).expand_as(logits), logits.log_softmax(1)
    logits, options = logits.topk(min(sampling.top_k or width, width))
    probabilities = logits.softmax(1)
    beyond = probabilities.cumsum(1) - probabilities >= sampling.top_p
    return options, logits.masked_fill(beyond, -torch.inf).log_softmax(1)
