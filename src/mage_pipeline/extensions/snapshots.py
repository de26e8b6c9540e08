"""Self-play: the agent's earlier selves join its opponents. Each checkpoint holds those that are in the pool."""

from collections.abc import Sequence

from mage_pipeline.config.sections import SNAPSHOT, SnapshotsConfig
from mage_pipeline.core.matchups import PoolEntry
from mage_pipeline.envs.game import Game
from mage_pipeline.storage.checkpoint import Checkpoint, CheckpointState
from mage_pipeline.storage.files import copy_folder

_FOLDER = "snapshots"


def snapshots_of(checkpoint: Checkpoint) -> dict[str, Checkpoint]:
    """By their names as opponents, oldest first."""
    return {f"{SNAPSHOT}{iteration}": snapshot for iteration, snapshot in checkpoint.children(_FOLDER).items()}


def with_snapshots(
    pool: Sequence[PoolEntry], games: Sequence[Game], checkpoint: Checkpoint, share: float
) -> list[PoolEntry]:
    """The pool, with the snapshots taking that share of each game."""
    names, joined = snapshots_of(checkpoint), [*pool]
    for game in games:
        together = sum(entry.weight for entry in pool if entry.game is game) * share / (1 - share)
        joined += [PoolEntry(game.prefix + name, game, together / len(names)) for name in names]
    return joined


def carry_snapshots(settings: SnapshotsConfig, before: Checkpoint, after: Checkpoint, state: CheckpointState) -> None:
    """Give the checkpoint `after` the newest snapshots. It becomes one itself if that is due."""
    joins, older = settings.is_due(state.iteration), [*snapshots_of(before).values()]
    for snapshot in older[max(0, len(older) + joins - settings.keep) :]:
        copy_folder(snapshot.folder, after.folder / _FOLDER / snapshot.folder.name)
    if joins:
        after.copy_agent(Checkpoint(after.folder / _FOLDER / f"{state.iteration:06}"), state)


def copy_snapshots(source: Checkpoint, target: Checkpoint) -> None:
    if snapshots_of(source):
        copy_folder(source.folder / _FOLDER, target.folder / _FOLDER)
