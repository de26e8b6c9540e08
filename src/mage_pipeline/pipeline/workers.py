"""Where trials are played: in this process, or on Ray's workers."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Self

from mage_pipeline.config import Settings
from mage_pipeline.config.installation import PACKAGE, how_to_install
from mage_pipeline.engines import Engine
from mage_pipeline.engines.auto import AutoEngine
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.experiment import Experiment
from mage_pipeline.experiment.loading import resolve
from mage_pipeline.pipeline.fingerprint import digest_code
from mage_pipeline.storage.files import digest_of


@dataclass(frozen=True)
class Recipe:
    """An experiment in the form in which it travels to another machine.

    A worker reads the game and the prompts for itself, from shared storage, and checks them against `inputs`.
    """

    settings: str
    inputs: str
    project: Path
    work: Path
    data_root: Path

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        settings, inputs = experiment.settings.model_dump_json(), _digest_inputs(experiment)
        return cls(settings, inputs, Path.cwd(), experiment.games[0].work, experiment.games[0].game.data_root)


def unpack(source: Experiment | Recipe) -> Experiment:
    return source if isinstance(source, Experiment) else _rebuild(source)


@lru_cache(maxsize=1)
def _rebuild(recipe: Recipe) -> Experiment:
    if not (recipe.project.is_dir() and recipe.work.is_dir()):
        raise InputError(f"ray.address: every worker must see {recipe.project} and {recipe.work} under those paths.")
    os.chdir(recipe.project)
    experiment = resolve(Settings.model_validate_json(recipe.settings))
    if _digest_inputs(experiment) != recipe.inputs:
        raise MageError("a Ray worker found other code, prompts or plug-ins than this run started with.")
    games = [
        replace(own, work=recipe.work, game=replace(own.game, data_root=recipe.data_root)) for own in experiment.games
    ]
    return replace(experiment, games=games)


def _digest_inputs(experiment: Experiment) -> str:
    return digest_of(digest_code(PACKAGE / "tasks/batch.py"), dict(experiment.digests))


class Workers(NamedTuple):
    source: Experiment | Recipe
    """The experiment, in a form that can be passed to a worker's task."""
    engines: Sequence[Engine]
    """One for each worker."""
    map: Callable[[Any, Sequence[dict[str, Any]]], list[Any]]
    """Runs a task once for each set of arguments, side by side if there are several workers, and gives the results."""


@contextmanager
def open_workers(experiment: Experiment) -> Iterator[Workers]:
    settings = experiment.settings
    if not settings.ray.address:
        with closing(AutoEngine(settings)) as engine:
            yield Workers(experiment, [engine], lambda task, calls: [task(**arguments) for arguments in calls])
        return
    if not find_spec("prefect_ray"):
        raise InputError(f"ray.address: Ray is not installed: {how_to_install('ray', 'install')}.")
    if settings.ray.address == "local":  # Ray reads this on import, and then keeps to loopback.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from mage_pipeline.scale.ray_cluster import open_cluster

    experiment.games[0].work.mkdir(parents=True, exist_ok=True)
    with open_cluster(settings) as cluster:
        yield Workers(Recipe.of(experiment), cluster.engines, cluster.map)
