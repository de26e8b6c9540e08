"""How tasks are cached and retried, and the folders in which they pass rollouts to each other."""

import errno
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from operator import add
from pathlib import Path
from time import time
from typing import Any

from prefect.cache_policies import NO_CACHE, CachePolicy
from prefect.context import TaskRunContext
from prefect.transactions import get_transaction

from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import digest_of, digest_path, is_intact, remove, replacing, seal
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.tasks.run import Run

_NOT_CONTENT = ("run", "learner", "label")
_PASSING = (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT)
"""The errors of a disk or of shared storage that another try may not meet."""
_recent: dict[Any, Rollouts] = {}
"""The rollouts that this process handled last, by their references. The next task need not read them again."""


@dataclass
class ByContent(CachePolicy):
    """Keys a task by its run and by the content of its arguments. Prefect's own policy would key a file by its name."""

    writes_folder: bool = False

    def compute_key(
        self, task_ctx: TaskRunContext, inputs: dict[str, Any], flow_parameters: dict[str, Any], **_: Any
    ) -> str:
        run: Run = inputs["run"]
        contents = {name: _content(value) for name, value in inputs.items() if name not in _NOT_CONTENT}
        key = f"{task_ctx.task.name}-{digest_of(run.key, str(run.folder), run.shard, contents)}"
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
class RolloutsRef:
    """Rollouts on disk. Each task adds a folder with its own rows."""

    folders: tuple[Path, ...] = ()
    digest: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    """The time that went into them, by task."""


@dataclass(frozen=True)
class Credit:
    rollouts: RolloutsRef
    running: dict[str, Any]
    """The statistics of the `opponent_running` baseline, with these rollouts folded in."""


Shards = Sequence[RolloutsRef]
"""One batch of rollouts, as each worker has played its part. All begin with the same folder of matchups."""


def write_folder(run: Run, fill: Callable[[Path], object]) -> Path:
    """Make the running task's own folder, whole or not at all. `fill` is given the place to write to."""
    transaction = get_transaction()
    assert transaction and transaction.key
    with replacing(folder := run.folder / transaction.key) as draft:
        draft.mkdir()
        fill(draft)
        seal(draft)
    return folder


def task_seconds() -> dict[str, float]:
    """How long the running task has taken, as a metric."""
    context = TaskRunContext.get()
    assert context
    return {f"seconds/{context.task.name}": time() - context.start_time.timestamp()}


def store(run: Run, rollouts: Rollouts, earlier: Shards = ()) -> RolloutsRef:
    """Save the rows that have been added to the `earlier` rollouts, and refer to them all."""
    before = load(earlier)
    folder, seconds = write_folder(run, rollouts.since(before).save), task_seconds()
    for ref in earlier:
        seconds |= {name: seconds.get(name, 0) + spent / len(earlier) for name, spent in ref.seconds.items()}
    digest = digest_of([ref.digest for ref in earlier], digest_path(folder))
    ref = RolloutsRef((*_folders(earlier), folder), digest, seconds)
    _recent.pop(_name(earlier), None)
    _remember([ref], rollouts)
    return ref


def load(shards: Shards) -> Rollouts:
    known = _recent.pop(_name(shards), None)
    return _remember(shards, known or reduce(add, map(Rollouts.load, _folders(shards)), Rollouts()))


def _folders(shards: Shards) -> list[Path]:
    """The shards' folders task by task, so that their rows are in the order in which one worker would make them."""
    return list(dict.fromkeys(chain.from_iterable(zip(*(ref.folders for ref in shards), strict=True))))


def _name(shards: Shards) -> tuple[Any, ...]:
    return tuple((ref.folders, ref.digest) for ref in shards)


def _remember(shards: Shards, rollouts: Rollouts) -> Rollouts:
    _recent[_name(shards)] = rollouts
    for name in list(_recent)[:-4]:
        _recent.pop(name, None)  # An update's thread may have been quicker.
    return rollouts


def _content(value: Any) -> Any:
    if isinstance(value, Checkpoint):
        return digest_path(value.folder)
    if isinstance(value, RolloutsRef):
        return value.digest, [folder.name for folder in value.folders]
    if isinstance(value, Credit):
        return _content(value.rollouts), value.running
    return [_content(item) for item in value] if isinstance(value, list | tuple) else value
