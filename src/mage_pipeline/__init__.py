"""MAGE: meta-reinforcement learning for agents that adapt within a series of games."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mage_pipeline.agent import Agent

__all__ = ["Agent"]


def __getattr__(name: str) -> Any:
    """`Agent` needs torch, which most commands should not wait for."""
    if name == "Agent":
        return import_module("mage_pipeline.agent").Agent
    raise AttributeError(f"module 'mage_pipeline' has no attribute '{name}'")
