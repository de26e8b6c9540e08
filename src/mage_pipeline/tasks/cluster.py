"""Shards of a rollout on Ray. prefect-ray runs their tasks, and each worker is an actor that keeps its engine.

Ray moves tasks between GPUs, so an engine that a task held would end up on another's. An actor owns its GPU.
"""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from prefect import Task
from prefect_ray import RayTaskRunner
from prefect_ray.context import remote_options

from mage_pipeline.config import Settings
from mage_pipeline.engines import Completion, Engine, Request, Sampling
from mage_pipeline.engines.selection import rest_engine
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.models.loading import park_policy
from mage_pipeline.rollout.agents import Relay
from mage_pipeline.tasks.remote import Recipe

_RETRIES = 3
_CPU_WORKERS = 8


class _Worker:
    def __init__(self, project: Path) -> None:
        os.chdir(project)

    def generate(self, engine: Engine, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        return engine.generate(requests, sampling)

    def rest(self) -> None:
        rest_engine()
        park_policy()


@dataclass(frozen=True)
class RemoteEngine:
    worker: Any
    engine: Engine

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        with _reporting_failures():
            return list(ray.get(self.worker.generate.remote(self.engine, requests, sampling)))


class Cluster:
    def __init__(self, runner: RayTaskRunner[Any], settings: Settings, recipe: Recipe) -> None:
        self._runner, self.recipe = runner, recipe
        count, needs = _size_workers(settings)
        self.workers: list[Any] = []
        if settings.rollout.engine != "server":
            worker = ray.remote(_Worker).options(
                **needs, max_restarts=-1, max_task_retries=_RETRIES, scheduling_strategy="SPREAD"
            )
            self.workers = [worker.remote(recipe.project) for _ in range(count)]
        self.relays: Sequence[Relay] = [partial(RemoteEngine, worker) for worker in self.workers] or [None] * count
        """One for each task that can run at a time."""
        # A task and its worker take turns, on the worker's CPUs.
        self._task_cpus = 0 if self.workers else settings.ray.cpus

    def run(self, tasks: Sequence[Task[[], Any]], tolerated: tuple[type[Exception], ...] = ()) -> list[Any]:
        """Their results, in order. A tolerated error stands in for its task's result."""
        park_policy()
        with remote_options(num_cpus=self._task_cpus, max_retries=_RETRIES, scheduling_strategy="SPREAD"):
            futures = [self._runner.submit(task, {}) for task in tasks]
        for future in futures:  # If one fails, the others still finish, and are kept.
            future.wait()
        results = []
        for future in futures:
            try:
                with _reporting_failures():
                    results.append(future.result())
            except tolerated as error:
                results.append(error)
        return results

    def rest(self) -> None:
        """Leave the workers' GPUs to the learner."""
        with _reporting_failures():
            ray.get([worker.rest.remote() for worker in self.workers])


@contextmanager
def open_cluster(settings: Settings, recipe: Recipe) -> Iterator[Cluster]:
    options: dict[str, Any] = {"address": settings.ray.address, "log_to_driver": False, "logging_level": "ERROR"}
    with ExitStack() as stack:
        try:
            with ExitStack() as starting:
                if settings.ray.address == "local":
                    options |= {"include_dashboard": False, "runtime_env": {"env_vars": {"HOME": str(Path.home())}}}
                    starting.enter_context(_quiet_home(Path(stack.enter_context(TemporaryDirectory()))))
                runner = stack.enter_context(RayTaskRunner(init_kwargs=options))
        except (ConnectionError, ValueError) as error:
            raise InputError(f"ray.address: cannot reach Ray at '{settings.ray.address}': {error!s:.300}") from None
        yield Cluster(runner, settings, recipe)


@contextmanager
def _quiet_home(folder: Path) -> Iterator[None]:
    """A starting Ray asks cloud metadata addresses where it runs, unless its home has this file."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())  # It would write one where workers do not look.
    own, os.environ["HOME"] = str(Path.home()), str(folder)
    try:
        yield
    finally:
        os.environ["HOME"] = own


def _size_workers(settings: Settings) -> tuple[int, dict[str, int]]:
    """How many there are, and what each needs."""
    wanted, nodes = settings.ray, [node["Resources"] for node in ray.nodes() if node["Alive"]]
    uses_gpus = settings.model.device != "cpu" and settings.rollout.engine != "server"
    gpus = int(uses_gpus and any("GPU" in node for node in nodes)) if wanted.gpus is None else wanted.gpus
    needs = {"CPU": wanted.cpus, "GPU": gpus}
    room = sum(int(min(node.get(kind, 0) // need for kind, need in needs.items() if need)) for node in nodes)
    workers = wanted.workers or (room if gpus else min(room, _CPU_WORKERS))
    if not 0 < workers <= room:  # Ray would wait for ever.
        raise InputError(f"ray.workers: the cluster has room for {room}, with {wanted.cpus} CPUs and {gpus} GPUs each.")
    return workers, {"num_cpus": wanted.cpus, "num_gpus": gpus}


@contextmanager
def _reporting_failures() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, MageError) else error from None
    except ray.exceptions.RayError as error:
        raise MageError(
            f"a Ray worker kept dying. If it ran out of memory, lower ray.workers or rollout.cache_tokens. "
            f"Finished work is kept. {error!s:.500}"
        ) from None
