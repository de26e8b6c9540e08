"""What the tasks of one flow share."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from mage_pipeline.config import Settings
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.experiment import Experiment, resolve
from mage_pipeline.files import digest_of, digest_path
from mage_pipeline.fingerprint import digest_playing_code
from mage_pipeline.models.source import ModelSource
from mage_pipeline.rollout.agents import seat_model
from mage_pipeline.rollout.players import ModelPlayer
from mage_pipeline.tables import Matchup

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


class Run:
    """Its key stands for all that the tasks depend on besides their arguments."""

    evaluating: bool
    episodes: int
    cluster: "Cluster | None" = None
    shard = WHOLE
    worker: Any = None
    """The Ray actor that samples for this shard."""

    def __init__(self, experiment: Experiment, model: ModelSource, key: str, folder: Path) -> None:
        self.experiment, self.model, self.key, self.folder = experiment, model, key, folder
        self.scratch = folder / "tasks"

    def path(self, ref: Ref) -> Path:
        return Path(os.path.normpath(self.folder / ref.path))

    def refer(self, folder: Path, task: str = "", seconds: float = 0.0) -> Ref:
        return Ref(os.path.relpath(folder, self.folder), digest_path(folder), task, seconds, self.shard)

    def agent(self, checkpoint: Ref | None) -> ModelPlayer:
        """With that checkpoint's weights, or as the base model."""
        from mage_pipeline.engines.selection import open_engine  # It imports torch.
        from mage_pipeline.models.loading import load_codec

        folder = self.path(checkpoint) if checkpoint else None
        if self.worker is None:
            engine = open_engine(self.experiment.settings, self.model, folder)
        else:
            from mage_pipeline.tasks.cluster import RemoteEngine

            engine = RemoteEngine(self.worker, folder)
        return seat_model(self.experiment, engine, load_codec(self.model), self.evaluating)

    @contextmanager
    def connected(self) -> Iterator[Self]:
        """To Ray, if the settings name a cluster."""
        settings = self.experiment.settings
        if not settings.ray.address:
            yield self
            return
        if not find_spec("prefect_ray"):
            raise InputError("ray.address: Ray is not installed. Install mage-pipeline with its `ray` extra.")
        if settings.ray.address == "local":  # Read on import. It keeps Ray on loopback.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        from mage_pipeline.tasks.cluster import open_cluster

        self._inputs = _digest_inputs(self.experiment)
        with open_cluster(settings, self.model) as self.cluster:
            yield self

    def shards(self) -> Sequence["Run"]:
        if self.cluster is None:
            return [self]
        count = self.cluster.shards
        workers = self.cluster.workers or [None] * count
        return [_ShardRun(self, Shard(number, count), worker) for number, worker in enumerate(workers)]


class _ShardRun(Run):
    """It travels to another machine, which reads the game and the prompts for itself, from shared storage."""

    def __init__(self, run: Run, shard: Shard, worker: Any) -> None:
        self.model, self.key, self.folder, self.scratch = run.model, run.key, run.folder, run.scratch
        self.evaluating, self.shard, self.worker = run.evaluating, shard, worker
        experiment = run.experiment
        self._recipe = experiment.settings.model_dump_json(), run._inputs, Path.cwd(), experiment.work

    @property
    def experiment(self) -> Experiment:  # type: ignore[override]
        return _rebuild(*self._recipe)


def _digest_inputs(experiment: Experiment) -> str:
    return digest_of(digest_playing_code(), dict(experiment.digests))


@lru_cache(maxsize=1)
def _rebuild(settings: str, inputs: str, project: Path, work: Path) -> Experiment:
    if not (project.is_dir() and work.is_dir()):
        raise InputError(f"ray.address: every worker must see {project} and {work} under those paths.")
    os.chdir(project)
    experiment = resolve(Settings.model_validate_json(settings))
    if _digest_inputs(experiment) != inputs:
        raise MageError("a Ray worker found other code, prompts or plug-ins than this run started with.")
    return replace(experiment, work=work)
