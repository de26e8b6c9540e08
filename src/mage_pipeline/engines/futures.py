"""Results that are still on their way, as from a server. The rest of a batch need not wait for them."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Later(Generic[T]):
    arrival: Future[Any]
    result: Callable[[], T]
    """Waits for the arrival, and reads it in the caller's thread. A game's code must run in the main one."""


def later(future: Future[T]) -> Later[T]:
    return Later(future, future.result)


def then(value: T | Later[T], read: Callable[[T], U]) -> U | Later[U]:
    """`read(value)`, now or once the value is there."""
    return Later(value.arrival, lambda: read(value.result())) if isinstance(value, Later) else read(value)


def wait(value: T | Later[T]) -> T:
    return value.result() if isinstance(value, Later) else value
