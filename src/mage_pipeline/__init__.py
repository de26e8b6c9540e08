"""MAGE: meta-reinforcement learning for agents that adapt within a series of games."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mage_pipeline.agent import Agent

__all__ = ["Agent"]

# Libraries read these when they are imported. A value that the user has set wins.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}.items():
    os.environ.setdefault(_name, _value)


def __getattr__(name: str) -> Any:
    """`Agent` needs torch, which most commands should not wait for."""
    if name == "Agent":
        return import_module("mage_pipeline.agent").Agent
    raise AttributeError(f"module 'mage_pipeline' has no attribute '{name}'")
