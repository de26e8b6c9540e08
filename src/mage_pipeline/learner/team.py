"""Who shares an update's packs: one thread, two, or in `distributed`, several processes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch
from torch import Tensor

from mage_pipeline.learner.scoring import Pack, Scores
from mage_pipeline.models.heap import release_excess_memory
from mage_pipeline.models.policy import Policy

T = TypeVar("T")
Plan = Sequence[list[int]]
"""The samples of each pack."""


class Team:
    """One thread alone."""

    size = 1
    leads = True
    """Whether this process writes the results."""

    def score(self, pack: Pack) -> Scores:
        return pack.score()

    def scan(self, work: Callable[[list[int]], T], plan: Plan) -> list[T]:
        """The results for all packs, in no fixed order, and with no gradient."""
        return list(map(torch.no_grad()(work), plan))

    def backpropagate(self, work: Callable[[list[int]], tuple[Tensor, T]], plan: Plan) -> list[T]:
        """`work` gives a pack's loss and a result. Adds the gradient of all the losses, and returns the results."""
        results = []
        for loss, result in map(work, plan):
            loss.backward()
            results.append(result)
        return results

    def gather(self, values: list[T]) -> list[T]:
        return values

    def whole(self, shards: dict[str, Tensor]) -> dict[str, Tensor]:
        """For the leading process to store. All must call it."""
        return shards

    def shard(self, whole: Tensor, like: Tensor) -> Tensor:
        return whole


class Pair(Team):
    """Two packs at a time, each on half of the CPU's threads. Those then wait less for Python and for each other."""

    size = 2
    _pool = ThreadPoolExecutor(size)
    """It lasts, since a new thread may get another of glibc's arenas, and leave the last update's memory unused."""

    def __init__(self, policy: Policy) -> None:
        self._weights = list(policy.trainable().values())

    def scan(self, work: Callable[[list[int]], T], plan: Plan) -> list[T]:
        return list(self._map(torch.no_grad()(work), plan))

    def backpropagate(self, work: Callable[[list[int]], tuple[Tensor, T]], plan: Plan) -> list[T]:
        def differentiate(indices: list[int]) -> tuple[Sequence[Tensor], T]:
            loss, result = work(indices)
            return torch.autograd.grad(loss, self._weights), result

        results = []
        for gradients, result in self._map(differentiate, plan):  # Added in order, so that reruns round alike.
            for weight, gradient in zip(self._weights, gradients, strict=True):
                weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
            results.append(result)
        release_excess_memory()
        return results

    def _map(self, work: Callable[[list[int]], T], plan: Plan) -> Iterator[T]:
        threads = torch.get_num_threads()

        def work_on_share(indices: list[int]) -> T:
            torch.get_num_threads()  # A thread's first call resets its count.
            torch.set_num_threads(threads // min(self.size, len(plan)))
            return work(indices)

        futures = deque(self._pool.submit(work_on_share, indices) for indices in plan)
        try:
            while futures:
                yield futures[0].result()
                futures.popleft()  # It holds a pack's gradients.
        finally:
            wait([future for future in futures if not future.cancel()])
            torch.set_num_threads(threads)


ALONE = Team()


def local_team(policy: Policy, recomputing: bool | None) -> Team:
    return Pair(policy) if policy.fuses and not recomputing and torch.get_num_threads() % 2 == 0 else ALONE
