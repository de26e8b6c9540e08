"""Sampling during the update. The agent that plays is then one iteration behind, and each checkpoint holds it."""

from mage_pipeline.core.types import Metrics
from mage_pipeline.extensions.snapshots import copy_snapshots
from mage_pipeline.storage.checkpoint import Checkpoint, CheckpointState

_LAGGING = {"sampler_gap": "lag_gap", "sampler_mismatch": "lag_mismatch"}
"""A sampler that is one update behind differs from the learner by that update, which is no fault of the engine."""


def keep_behind(before: Checkpoint, state: CheckpointState, into: Checkpoint) -> None:
    """Hold the checkpoint `before`, whose `state` this is, as far as sampling needs it."""
    copy_snapshots(before, behind := Checkpoint(into.folder / "behind"))
    before.copy_agent(behind, state)


def one_behind(checkpoint: Checkpoint) -> Checkpoint:
    behind = Checkpoint(checkpoint.folder / "behind")
    return behind if behind.folder.exists() else checkpoint


def name_lag(metrics: Metrics) -> Metrics:
    return {_LAGGING.get(name, name): value for name, value in metrics.items()}
