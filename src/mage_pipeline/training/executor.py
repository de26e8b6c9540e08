"""Who computes an update's packs: this process alone, or in `distributed`, several."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from mage_pipeline.models.policy import Policy
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.training.scoring import Pack, Scores

T = TypeVar("T")
Plan = Sequence[list[int]]
"""For each pack, the indices of its samples."""


class SerialExecutor:
    """Computes the packs one after another."""

    size = 1
    is_main = True
    """Whether this process writes the results."""

    @contextmanager
    def training(self, policy: Policy, checkpoint: Checkpoint) -> Iterator[None]:
        """Give the policy the checkpoint's weights, ready for one update."""
        policy.load(checkpoint)
        yield

    def leave_gpu(self) -> None:
        """Follow the policy, which has moved to the CPU."""

    def score(self, pack: Pack) -> Scores:
        return pack.score()

    def scan(self, work: Callable[[list[int]], T], plan: Plan) -> list[T]:
        """The results of `work` for all packs, in no fixed order, and with no gradient."""
        return list(map(torch.no_grad()(work), plan))

    def backpropagate(self, work: Callable[[list[int]], tuple[Tensor, T]], plan: Plan) -> list[T]:
        """`work` gives a pack's loss and a result. Adds the gradient of all the losses, and returns the results."""
        results = []
        for loss, result in map(work, plan):
            loss.backward()
            results.append(result)
        return results

    def gather(self, values: list[T]) -> list[T]:
        """The values of all processes."""
        return values

    def unshard(self, shards: dict[str, Tensor]) -> dict[str, Tensor]:
        """The whole tensors, for the main process to store. All processes must call it."""
        return shards

    def shard(self, whole: Tensor, like: Tensor) -> Tensor:
        """This process's part of a tensor that is sharded as `like` is."""
        return whole


SERIAL = SerialExecutor()
