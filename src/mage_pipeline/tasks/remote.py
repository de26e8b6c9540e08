"""Reaching Ray, and what travels to its workers. Nothing here imports Ray until the settings name a cluster."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from mage_pipeline.config import Settings
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.experiment import Experiment, resolve
from mage_pipeline.files import digest_of
from mage_pipeline.fingerprint import digest_code

if TYPE_CHECKING:
    from mage_pipeline.tasks.cluster import Cluster


@dataclass(frozen=True)
class Recipe:
    """An experiment for another machine, which reads the game and the prompts for itself, from shared storage."""

    settings: str
    inputs: str
    project: Path
    work: Path
    prepared: Path


@contextmanager
def connect(experiment: Experiment) -> Iterator["Cluster | None"]:
    settings = experiment.settings
    if not settings.ray.address:
        yield None
        return
    if not find_spec("prefect_ray"):
        raise InputError("ray.address: Ray is not installed. Install mage-pipeline with its `ray` extra.")
    if settings.ray.address == "local":  # Read on import. It keeps Ray on loopback.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from mage_pipeline.tasks.cluster import open_cluster

    experiment.work.mkdir(parents=True, exist_ok=True)
    recipe = Recipe(
        settings.model_dump_json(), _digest_inputs(experiment), Path.cwd(), experiment.work, experiment.prepared
    )
    with open_cluster(settings, recipe) as cluster:
        yield cluster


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
    return replace(experiment, work=recipe.work, prepared=recipe.prepared)


def _digest_inputs(experiment: Experiment) -> str:
    return digest_of(digest_code(Path(__file__).with_name("playing.py")), dict(experiment.digests))
