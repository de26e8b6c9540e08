"""Samplers: token ids in, token ids and their log-probabilities out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from mage_pipeline.models.text import Tokens
from mage_pipeline.tables import Stop


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0


@dataclass(frozen=True)
class Request:
    prompt: Tokens
    seed: int
    max_tokens: int = 0
    stop: frozenset[int] = frozenset()
    """Tokens that end a free reply, and are part of it."""
    choices: tuple[Tokens, ...] = ()
    """If given, the reply is one of these, whatever its length. None of them may be a prefix of another."""


@dataclass(frozen=True)
class Completion:
    tokens: Tokens
    logprobs: tuple[float, ...]
    """Under the distribution that was sampled: after temperature, constraint and truncation."""
    stop: Stop


class Engine(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]: ...
