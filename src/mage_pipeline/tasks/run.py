"""What the tasks of one flow share."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from mage_pipeline.envs.registry import random_player
from mage_pipeline.experiment import Experiment
from mage_pipeline.files import digest_path
from mage_pipeline.models.source import ModelSource
from mage_pipeline.population.opponents import snapshots_in
from mage_pipeline.rollout.agents import Relay, seat_checkpoint
from mage_pipeline.rollout.players import Player, ScriptedPlayer
from mage_pipeline.tables import Matchup
from mage_pipeline.tasks.remote import Recipe, connect, unpack

if TYPE_CHECKING:
    from mage_pipeline.tasks.cluster import Cluster


class Shard(NamedTuple):
    number: int = 0
    of: int = 1

    def take(self, matchups: Sequence[Matchup]) -> list[Matchup]:
        """A run of whole groups, so that the shards' rows, one after another, are in the order of the whole."""
        groups = 1 + max(matchup.group for matchup in matchups)
        return [matchup for matchup in matchups if matchup.group * self.of // groups == self.number]


WHOLE = Shard()


@dataclass(frozen=True)
class Ref:
    path: str
    """Of a folder, relative to the run's own."""
    digest: str
    task: str = ""
    seconds: float = 0.0
    shard: Shard = WHOLE


Agent = Ref | Literal["base", "random"]
"""Who plays: a checkpoint, the base model, or chance."""


class Run:
    """Its key stands for all that the tasks depend on besides their arguments."""

    evaluating: bool
    episodes: int
    cluster: "Cluster | None" = None
    shard = WHOLE
    relay: Relay = None
    """To the Ray actor that samples for this shard."""

    def __init__(self, source: Experiment | Recipe, model: ModelSource, key: str, folder: Path) -> None:
        self._source, self.model, self.key, self.folder = source, model, key, folder
        self.scratch = folder / "tasks"

    @property
    def experiment(self) -> Experiment:
        return unpack(self._source)

    def path(self, ref: Ref) -> Path:
        return Path(os.path.normpath(self.folder / ref.path))

    def refer(self, folder: Path, task: str = "", seconds: float = 0.0) -> Ref:
        return Ref(os.path.relpath(folder, self.folder), digest_path(folder), task, seconds, self.shard)

    def seat(self, agent: Agent) -> Player:
        if agent == "random":
            return ScriptedPlayer(random_player(self.experiment.game))
        folder = self.path(agent) if isinstance(agent, Ref) else None
        return seat_checkpoint(self.experiment, self.model, folder, self.evaluating, self.relay)

    def seat_snapshots(self, agent: Agent) -> dict[str, Player]:
        folders = snapshots_in(self.path(agent)) if isinstance(agent, Ref) and not self.evaluating else {}
        return {
            name: seat_checkpoint(self.experiment, self.model, folder, False, self.relay)
            for name, folder in folders.items()
        }

    @contextmanager
    def connected(self) -> Iterator[Self]:
        """To Ray, if the settings name a cluster."""
        with connect(self.experiment) as self.cluster:
            yield self

    def shards(self) -> Sequence["Run"]:
        if self.cluster is None:
            return [self]
        parts, relays = [], self.cluster.relays
        for number, relay in enumerate(relays):
            part = Run(self.cluster.recipe, self.model, self.key, self.folder)
            part.evaluating, part.shard, part.relay = self.evaluating, Shard(number, len(relays)), relay
            parts.append(part)
        return parts
