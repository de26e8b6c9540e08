"""What the tasks of one flow run share, and how they are cached and retried."""

import errno
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import time
from typing import Any

from prefect.cache_policies import NO_CACHE, CachePolicy
from prefect.context import FlowRunContext, TaskRunContext
from prefect.filesystems import LocalFileSystem
from prefect.logging.handlers import APILogHandler
from prefect.transactions import get_transaction

from mage_pipeline.config import Settings
from mage_pipeline.engines import Engine
from mage_pipeline.experiment import Experiment
from mage_pipeline.log import logger
from mage_pipeline.pipeline.launch import without_flow_tag
from mage_pipeline.pipeline.tracking import run_name
from mage_pipeline.pipeline.workers import Recipe, Workers, open_workers, unpack
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import digest_of, is_intact, remove, replacing, seal
from mage_pipeline.tables import FAILURES

_to_prefect = APILogHandler()
_to_prefect.addFilter(lambda _: FlowRunContext.get() is not None)
logger.addHandler(_to_prefect)


_NOT_CONTENT = ("run", "trainer", "parts", "label")
_PASSING = (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT)
"""The errors of a disk or of shared storage that another try may not meet."""


class Run:
    """A task's first argument. Its `key` stands for all that a task depends on besides its other arguments."""

    workers: Workers
    """Only the flow's own `Run` has these. Others are sent to the workers."""

    def __init__(self, source: Experiment | Recipe, engine: Engine, key: str, folder: Path) -> None:
        self._source, self.engine, self.key, self.folder = source, engine, key, folder
        self.records = folder / "records"
        """Where Prefect keeps the tasks' results."""

    @property
    def experiment(self) -> Experiment:
        return unpack(self._source)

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
        run = Run(experiment, workers.engines[0], key, folder / "tasks")
        run.workers = workers
        # `@flow` takes its result storage only in advance, and ours depends on the params.
        store = context.result_store.model_copy(update={"result_storage": LocalFileSystem(basepath=str(run.records))})
        with context.model_copy(update={"result_store": store}), without_flow_tag():
            yield run


@dataclass
class ByContent(CachePolicy):
    """Keys a task by its run and by the content of its arguments. Prefect's own policy would key a file by its name."""

    writes_folder: bool = False

    def compute_key(
        self, task_ctx: TaskRunContext, inputs: dict[str, Any], flow_parameters: dict[str, Any], **_: Any
    ) -> str:
        run: Run = inputs["run"]
        contents = {name: content(value) for name, value in inputs.items() if name not in _NOT_CONTENT}
        key = f"{task_ctx.task.name}-{digest_of(run.key, str(run.folder), contents)}"
        # Prefect would report a hit, although the files are gone or damaged, or were not written to be kept.
        if self.writes_folder and not (inputs.get("keep", True) and is_intact(run.folder / key)):
            remove(run.records / key)
        return key


def _may_pass(task: object, task_run: object, state: Any) -> bool:
    return isinstance(state.data, OSError) and state.data.errno in _PASSING


RETRIED: dict[str, Any] = {"retries": 2, "retry_delay_seconds": [1, 10], "retry_condition_fn": _may_pass}
CACHED: dict[str, Any] = RETRIED | {"cache_policy": ByContent(), "persist_result": True, "result_serializer": "json"}
CACHED_FOLDER: dict[str, Any] = CACHED | {"cache_policy": ByContent(writes_folder=True)}
"""The options of a task that calls `write_folder`."""
UNCACHED: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}


@dataclass(frozen=True)
class Saved:
    """The folder that a task has written."""

    folder: Path
    digest: str
    """It also covers the outputs of the tasks before."""
    seconds: float


def write_folder(run: Run, fill: Callable[[Path], object], after: Sequence[Saved] = ()) -> Saved:
    """Make the running task's own folder, whole or not at all. `fill` is given the place to write to."""
    transaction, context = get_transaction(), TaskRunContext.get()
    assert transaction and transaction.key and context
    with replacing(folder := run.folder / transaction.key) as draft:
        draft.mkdir()
        fill(draft)
        digest = digest_of(content(after), seal(draft))
    return Saved(folder, digest, time() - context.start_time.timestamp())


def content(value: Any) -> Any:
    """What an argument holds, as plain JSON values."""
    if isinstance(value, Checkpoint):  # Its state has the digests of its other files.
        return value.peek() or value.digest_weights()
    if isinstance(value, list | tuple):
        return [*map(content, value)]
    return getattr(value, "digest", value)
