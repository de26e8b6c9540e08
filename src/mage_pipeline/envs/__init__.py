"""Games, in text. Subclass `Environment` and `Opponent`, or `Puzzle` and `Family`, to add one."""

from mage_pipeline.envs.base import Environment, Family, Informed, MixedOpponent, Move, Opponent, Puzzle
from mage_pipeline.envs.reading import plain
from mage_pipeline.envs.tools import tool

__all__ = ["Environment", "Family", "Informed", "MixedOpponent", "Move", "Opponent", "Puzzle", "plain", "tool"]
