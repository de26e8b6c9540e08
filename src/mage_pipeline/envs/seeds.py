"""Every random draw has a seed of its own, derived from its place, so batching and order change nothing."""

import hashlib


def derive(*place: int | str) -> int:
    """A 63-bit seed for that place."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=8).digest()) >> 1


def world_seed(*place: int | str, evaluation: bool) -> int:
    """A seed for a game's own draws. It is odd in evaluation and even in training, so the two never share one."""
    return derive("world", *place) & ~1 | evaluation


def is_for_evaluation(seed: int) -> bool:
    return seed % 2 == 1


def episode_seed(world: int, episode: int) -> int:
    return world_seed(world, episode, evaluation=is_for_evaluation(world))


def suits(seed: int, *task: object) -> bool:
    """Whether the seed may deal this task. A quarter of all tasks are evaluation's, and training never meets those."""
    return (derive("task", repr(task)) % 4 == 0) == is_for_evaluation(seed)
