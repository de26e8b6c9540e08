"""The processes that share an update. Most runs have one."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from torch import Tensor

from mage_pipeline.learner.scoring import Pack, Scores

T = TypeVar("T")


class Team:
    """One process alone."""

    leads = True
    """Whether this process writes the results."""

    def share(self, packs: Sequence[T]) -> Iterator[tuple[T, bool]]:
        """This process's packs, and whether each counts. All take equally many, so some repeat one for nothing."""
        return ((pack, True) for pack in packs)

    def score(self, pack: Pack) -> Scores:
        return pack.score()

    def backward(self, loss: Tensor) -> None:
        """The gradients of all processes add up."""
        loss.backward()

    def gather(self, values: list[T]) -> list[T]:
        return values

    def whole(self, shards: dict[str, Tensor]) -> dict[str, Tensor]:
        """For the leading process to store. All must call it."""
        return shards

    def shard(self, whole: Tensor, like: Tensor) -> Tensor:
        return whole


ALONE = Team()
