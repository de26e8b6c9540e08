"""Games, in text. Subclass `Environment` and `Opponent` to add one."""

from mage_pipeline.envs.base import Environment, MixedOpponent, Move, Opponent

__all__ = ["Environment", "MixedOpponent", "Move", "Opponent"]
