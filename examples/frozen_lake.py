"""Gymnasium's FrozenLake in the dark: each trial has a new map, and the agent sees only where it stands."""

from random import Random
from typing import Any
from zlib import crc32

from gymnasium.envs.toy_text.frozen_lake import generate_random_map


def draw(seed: int) -> dict[str, Any]:
    """Evaluation has the odd seeds and training the even ones. Each gets its own half of all maps."""
    rng = Random(seed)
    while True:
        rows = generate_random_map(size=4, p=0.75, seed=rng.getrandbits(32))
        if (crc32("".join(rows).encode()) >> 8) % 2 == seed % 2:
            return {"desc": rows}


def place(env: Any, observation: int) -> str:
    return "{},{}".format(*divmod(observation, 4))
