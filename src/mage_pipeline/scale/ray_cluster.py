"""Shards of a rollout on Ray. prefect-ray runs their tasks, and each worker is an actor that keeps its engine.

Ray moves tasks between GPUs, so an engine that a task held would end up on another's. An actor owns its GPU.
"""

import asyncio
import logging
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

import ray
from prefect import Task
from prefect_ray import RayTaskRunner
from prefect_ray.context import remote_options

from mage_pipeline.config import Settings
from mage_pipeline.engines import Completion, Engine, Request, Sampling
from mage_pipeline.engines.auto import AutoEngine
from mage_pipeline.engines.futures import Future, wait
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.log import logger, say
from mage_pipeline.storage.checkpoint import Weights

_RETRIES = 3
_CPU_WORKERS = 8
_IN_FLIGHT = 4096


_Loaded = tuple[Weights, int]


class _Worker:
    """An asynchronous actor: its methods run in one thread, and only `complete` gives way to others."""

    def __init__(self, project: Path, settings: Settings) -> None:
        os.chdir(project)
        self.engine, self._logged = AutoEngine(settings), SimpleQueue[logging.LogRecord]()
        logger.addHandler(QueueHandler(self._logged))

    def warnings(self) -> list[str]:
        """Those since the last call. Nobody sees what a worker prints."""
        records = [self._logged.get() for _ in range(self._logged.qsize())]
        return [record.getMessage() for record in records if record.levelno >= logging.WARNING]

    def streams(self, loaded: _Loaded) -> bool:
        self.engine.load(*loaded)
        return self.engine.streams

    def generate(
        self, loaded: _Loaded, requests: Sequence[Request], sampling: Sampling
    ) -> tuple[list[Completion], int | None]:
        self.engine.load(*loaded)
        return self.engine.generate(requests, sampling), self.engine.width

    async def complete(self, loaded: _Loaded, request: Request, sampling: Sampling) -> Completion:
        self.engine.load(*loaded)
        [completion] = self.engine.submit([request], sampling)
        if isinstance(completion, Future):
            await asyncio.wait([asyncio.wrap_future(completion.arrival)])
        return wait(completion)

    def reset(self) -> None:
        self.engine.reset()

    def sleep(self) -> None:
        self.engine.sleep()


class RemoteEngine(Engine):
    """A worker's engine. Each call names its weights, so a worker that has been restarted needs no other state."""

    def __init__(self, worker: Any) -> None:
        self.worker = worker
        self._streams, self._known = False, set[Weights]()
        self._width: int | None = None

    def load(self, weights: Weights, max_tokens: int) -> None:
        self._loaded = weights, max_tokens
        if weights not in self._known:
            self._known.add(weights)
            self._streams = _get(self.worker.streams.remote(self._loaded))

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        completions, self._width = _get(self.worker.generate.remote(self._loaded, requests, sampling))
        return list(completions)

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> Sequence[Completion | Future[Completion]]:
        if not self.streams:
            return self.generate(requests, sampling)
        calls = (self.worker.complete.remote(self._loaded, request, sampling) for request in requests)
        return [Future(call.future(), partial(_get, call)) for call in calls]

    @property
    def streams(self) -> bool:
        return self._streams

    @property
    def width(self) -> int | None:
        return self._width

    def reset(self) -> None:
        self._width, self._known = None, set()
        _get(self.worker.reset.remote())

    def sleep(self) -> None:
        _get(self.worker.sleep.remote())


def _get(call: Any) -> Any:
    with _reporting_failures():
        return ray.get(call)


class Cluster:
    def __init__(self, runner: RayTaskRunner[Any], settings: Settings) -> None:
        self._runner, (count, needs) = runner, _size_workers(settings)
        worker = ray.remote(_Worker).options(
            **needs,
            max_concurrency=_IN_FLIGHT,
            max_restarts=-1,
            max_task_retries=_RETRIES,
            scheduling_strategy="SPREAD",
        )
        self.engines = [RemoteEngine(worker.remote(Path.cwd(), settings)) for _ in range(count)]

    def map(self, task: Task[..., Any], calls: Sequence[dict[str, Any]]) -> list[Any]:
        # A task and its worker take turns on the worker's CPUs, so the task asks for none.
        with remote_options(num_cpus=0, max_retries=_RETRIES, scheduling_strategy="SPREAD"):
            futures = [self._runner.submit(task, arguments) for arguments in calls]
        for future in futures:  # If one fails, the others still finish, and are kept.
            future.wait()
        for lines in _get([engine.worker.warnings.remote() for engine in self.engines]):
            for line in lines:
                say(line, logging.WARNING)
        with _reporting_failures():
            return [future.result() for future in futures]


@contextmanager
def open_cluster(settings: Settings) -> Iterator[Cluster]:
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
        yield Cluster(runner, settings)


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
    """The number of workers, and the CPUs and GPUs that each needs."""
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
