"""Tasks that write a folder and return a reference to it, cached by the content of their inputs."""

from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVarTuple

from prefect import Task, task
from prefect.context import FlowRunContext

from mage_pipeline.errors import InputError
from mage_pipeline.files import digest_of, digest_path, read_json, remove, replacing
from mage_pipeline.tasks.connection import without_flow_tag
from mage_pipeline.tasks.run import WHOLE, Agent, Ref, Run, Shard

Arguments = TypeVarTuple("Arguments")
_Playing = Callable[[Run, Path, Agent, Sequence[Ref]], None]


def cached(work: Callable[[Run, Path, *Arguments], None]) -> Callable[[Run, *Arguments], Ref]:
    """Turn `work(run, into, ...)`, which fills the folder `into`, into a Prefect task that is called without it."""

    @wraps(work)
    def call(run: Run, /, *args: *Arguments) -> Ref:
        return _fill(run, [_as_task(work, run, args)], _run_here)[0]

    return call


def sharded(work: _Playing) -> Callable[[Run, Agent, Sequence[Ref]], list[Ref]]:
    """Like `cached`, with a task for each shard of the trials. Each sees only its own part of what was played."""

    @wraps(work)
    def call(run: Run, agent: Agent, played: Sequence[Ref]) -> list[Ref]:
        tasks = [
            _as_task(work, part, (agent, [ref for ref in played if ref.shard in (WHOLE, part.shard)]))
            for part in run.shards()
        ]
        return _fill(run, tasks, run.cluster.run if run.cluster else _run_here)

    return call


def _as_task(work: Callable[..., None], run: Run, args: Sequence[Any]) -> Task[[], dict[str, Any]]:
    key = f"{work.__name__}-{digest_of(run.key, run.shard, _content(args))}"
    records = run.scratch / "records"
    try:
        read_json(records / key)
    except InputError:  # Prefect does not write its records by rename, so a kill can leave half of one.
        remove(records / key)

    @task(
        name=work.__name__,
        cache_key_fn=lambda *_: key,
        result_storage=records,
        result_serializer="json",
        persist_result=True,
    )
    def fill() -> dict[str, Any]:
        started = perf_counter()
        with replacing(run.scratch / key) as draft:
            draft.mkdir()
            work(run, draft, *args)
        return vars(run.refer(run.scratch / key, work.__name__, perf_counter() - started))

    return fill


def _run_here(tasks: Sequence[Task[[], Any]]) -> list[Any]:
    return [each() for each in tasks]


@without_flow_tag()
def _fill(
    run: Run, tasks: Sequence[Task[[], Any]], execute: Callable[[Sequence[Task[[], Any]]], list[Any]]
) -> list[Ref]:
    results = execute(tasks)
    for index, result in enumerate(results):
        # Prefect reports a hit even when the files are gone or damaged.
        folder = run.path(Ref(**result))
        if not folder.is_dir() or digest_path(folder) != result["digest"]:
            [results[index]] = execute([tasks[index].with_options(refresh_cache=True)])
    _forget_lineage()
    return [Ref(**result | {"shard": Shard(*result["shard"])}) for result in results]


def _forget_lineage() -> None:
    """Prefect keeps every task's state until the flow ends, to link it to later tasks' arguments. Ours take none."""
    if context := FlowRunContext.get():
        context.run_results.clear()
        context.task_run_assets.clear()


def _content(value: Any) -> Any:
    if isinstance(value, Ref):
        return value.digest
    return [_content(item) for item in value] if isinstance(value, list | tuple) else value
