"""Engines sample replies: token ids go in, and token ids with their log-probabilities come out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mage_pipeline.engines.futures import Future
from mage_pipeline.models.tokenizer import Tokens
from mage_pipeline.storage.checkpoint import Weights

Stop = Literal["choice", "stop", "length", "overflow"]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0


class Request(NamedTuple):
    prompt: Tokens
    seed: int
    max_tokens: int = 0
    stop: frozenset[int] = frozenset()
    """Tokens that end a free reply, and are part of it."""
    choices: tuple[Tokens, ...] = ()
    """If given, the reply is one of these, whatever its length. None of them may be a prefix of another."""


class Completion(NamedTuple):
    tokens: Tokens
    logprobs: tuple[float, ...]
    """Each token's log-probability after temperature, constraint and truncation."""
    stop: Stop


class Engine(ABC):
    """Samples replies. One that holds no weights or memory of its own need only `generate`."""

    def load(self, weights: Weights, max_tokens: int) -> None:  # noqa: B027
        """Wake if asleep, and sample with these weights from now on. No prompt and reply will exceed `max_tokens`."""

    @abstractmethod
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]: ...

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> Sequence[Completion | Future[Completion]]:
        """An engine that `streams` returns at once, and completes each request in its own time."""
        return self.generate(requests, sampling)

    @property
    def streams(self) -> bool:
        return False

    @property
    def width(self) -> int | None:
        """How many trials should be in play at once, if it has found that its cache cannot hold them all."""
        return None

    def reset(self) -> None:  # noqa: B027
        """Drop unfinished requests, and any cache that would change how later ones round."""

    def sleep(self) -> None:  # noqa: B027
        """Give up the GPU's memory until the next `load`."""

    def close(self) -> None:  # noqa: B027
        """Free all that the engine holds, for good."""
