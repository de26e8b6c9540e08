"""An experiment in the form in which it travels to another machine."""

import os
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

from mage_pipeline.config import Settings
from mage_pipeline.config.installation import PACKAGE
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.rollout.experiment import Experiment, resolve
from mage_pipeline.runtime.fingerprint import digest_code
from mage_pipeline.storage.files import digest_of


@dataclass(frozen=True)
class Recipe:
    """A worker reads the game and the prompts for itself, from shared storage, and checks them against `inputs`."""

    settings: str
    inputs: str
    project: Path
    work: Path
    data_root: Path

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        settings, inputs = experiment.settings.model_dump_json(), _digest_inputs(experiment)
        return cls(settings, inputs, Path.cwd(), experiment.work, experiment.game.data_root)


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
    return experiment.with_parts(
        {
            label: replace(part, work=recipe.work, game=replace(part.game, data_root=recipe.data_root))
            for label, part in experiment.parts.items()
        }
    )


def _digest_inputs(experiment: Experiment) -> str:
    return digest_of(digest_code(PACKAGE / "tasks/playing.py"), dict(experiment.digests))
