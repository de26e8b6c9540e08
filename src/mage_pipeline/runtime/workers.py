"""Where trials are played: in this process, or on Ray's workers."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

from mage_pipeline.config.installation import how_to_install
from mage_pipeline.engines import Engine
from mage_pipeline.engines.auto import AutoEngine
from mage_pipeline.errors import InputError
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.runtime.recipe import Recipe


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
    from mage_pipeline.runtime.ray_cluster import open_cluster

    experiment.work.mkdir(parents=True, exist_ok=True)
    with open_cluster(settings) as cluster:
        yield Workers(Recipe.of(experiment), cluster.engines, cluster.map)
