"""What the tasks of one flow run share: the experiment, an engine, and a folder for their outputs."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path

from prefect.context import FlowRunContext
from prefect.filesystems import LocalFileSystem
from prefect.logging.handlers import APILogHandler

from mage_pipeline.config import Settings
from mage_pipeline.engines import Engine
from mage_pipeline.log import logger
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.rollout.matchups import Shard
from mage_pipeline.runtime.connection import without_flow_tag
from mage_pipeline.runtime.recipe import Recipe, unpack
from mage_pipeline.runtime.tracking import run_name
from mage_pipeline.runtime.workers import Workers, open_workers
from mage_pipeline.storage.files import digest_of, remove
from mage_pipeline.storage.tables import FAILURES

_to_prefect = APILogHandler()
_to_prefect.addFilter(lambda _: FlowRunContext.get() is not None)
logger.addHandler(_to_prefect)


class Run:
    """A task's first argument. Its `key` stands for all that a task depends on besides its other arguments."""

    workers: Workers
    """Only the flow's own `Run` has these. A shard's is sent to a worker."""

    def __init__(
        self, source: Experiment | Recipe, engine: Engine, key: str, folder: Path, shard: Shard, game: str = ""
    ) -> None:
        self._source, self.engine, self.key, self.folder, self.shard = source, engine, key, folder, shard
        self._game = game

    @property
    def experiment(self) -> Experiment:
        return unpack(self._source).parts[self._game] if self._game else unpack(self._source)

    def of_game(self, label: str) -> "Run":
        """The run for the tasks of one of the experiment's parts."""
        run = copy(self)
        run._game, run.key = label, digest_of(self.key, label)
        return run

    @property
    def records(self) -> Path:
        """Where Prefect keeps the tasks' results."""
        return self.folder / "records"

    def shards(self) -> list["Run"]:
        """A run for each worker, with its engine and its part of the trials."""
        source, engines, _ = self.workers
        return [
            Run(source, engine, self.key, self.folder, Shard(n, len(engines)), self._game)
            for n, engine in enumerate(engines)
        ]

    def forget(self, spared: Collection[Path]) -> None:
        """Drop all outputs but the `spared` folders, and Prefect's links to them, which it would hold to the end."""
        for path in {*self.folder.glob("*")} - {*spared}:
            remove(path)
        if context := FlowRunContext.get():
            context.run_results.clear()
            context.task_run_assets.clear()


def name_flow_run(settings: Settings, kind: str) -> None:
    """Give the flow run the name that MLflow's has. `@flow` could name it only before the params are read."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    context.client.set_flow_run_name(context.flow_run.id, re.sub("[/%&<>]", "_", run_name(settings, kind)))


@contextmanager
def open_run(experiment: Experiment, key: str, folder: Path) -> Iterator[Run]:
    """Start the workers, and have Prefect keep the results of this flow run's tasks under `folder`."""
    # The cause of a failed trial may have passed, or a time limit been raised, so a new flow run plays it again.
    for file in list(folder.glob(f"tasks/*/{FAILURES.file}")):
        remove(file.parent)
    context = FlowRunContext.get()
    assert context, "tasks need a flow run"
    with open_workers(experiment) as workers:
        run = Run(experiment, workers.engines[0], key, folder / "tasks", Shard())
        run.workers = workers
        # `@flow` takes its result storage only in advance, and ours depends on the params.
        store = context.result_store.model_copy(update={"result_storage": LocalFileSystem(basepath=str(run.records))})
        with context.model_copy(update={"result_store": store}), without_flow_tag():
            yield run
