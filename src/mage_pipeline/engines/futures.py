"""Results that are still on their way, as from a server. The rest of a batch need not wait for them."""

from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Future(Generic[T]):
    arrival: futures.Future[Any]
    result: Callable[[], T]
    """Waits for the arrival, and reads it in the caller's thread. A game's code must run in the main one."""

    def when_done(self, callback: Callable[[], object]) -> None:
        self.arrival.add_done_callback(lambda _: callback())


def pending(arrival: futures.Future[T]) -> Future[T]:
    return Future(arrival, arrival.result)


def then(value: T | Future[T], read: Callable[..., U], *arguments: Any) -> U | Future[U]:
    """`read(value, *arguments)`, now or once the value is there."""
    if isinstance(value, Future):
        return Future(value.arrival, lambda: read(value.result(), *arguments))
    return read(value, *arguments)


def wait(value: T | Future[T]) -> T:
    return value.result() if isinstance(value, Future) else value
