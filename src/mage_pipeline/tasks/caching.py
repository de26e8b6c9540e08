"""Tasks that write a folder and return a reference to it, cached by the content of their inputs."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from time import perf_counter
from typing import Any, Concatenate, ParamSpec, TypeVar

from prefect import task

from mage_pipeline.errors import InputError
from mage_pipeline.experiment import Experiment
from mage_pipeline.files import digest_of, digest_path, read_json, remove, replacing
from mage_pipeline.models.policy import Policy, load_policy
from mage_pipeline.models.source import ModelSource


@dataclass(frozen=True)
class Ref:
    path: str
    """Of a folder, relative to the run's own."""
    digest: str
    task: str = ""
    seconds: float = 0.0


class Run:
    """What the tasks of one flow share. Its key stands for all that they depend on besides their arguments."""

    evaluating: bool
    episodes: int

    def __init__(self, experiment: Experiment, model: ModelSource, key: str, folder: Path) -> None:
        self.experiment, self.model, self.key, self.folder = experiment, model, key, folder
        self.scratch = folder / "tasks"

    def path(self, ref: Ref) -> Path:
        return Path(os.path.normpath(self.folder / ref.path))

    def refer(self, folder: Path, task: str = "", seconds: float = 0.0) -> Ref:
        return Ref(os.path.relpath(folder, self.folder), digest_path(folder), task, seconds)

    def policy(self, checkpoint: Ref | None) -> Policy:
        """With that checkpoint's adapter, or as the base model."""
        policy = load_policy(self.model, self.experiment.settings.model.device)
        policy.load_adapter(self.path(checkpoint) if checkpoint else None)
        return policy


P = ParamSpec("P")
RunT = TypeVar("RunT", bound=Run)


def cached(work: Callable[Concatenate[RunT, Path, P], None]) -> Callable[Concatenate[RunT, P], Ref]:
    """Turn `work(run, into, ...)`, which fills the folder `into`, into a Prefect task that is called without it."""

    @wraps(work)
    def call(run: RunT, /, *args: P.args, **kwargs: P.kwargs) -> Ref:
        key = f"{work.__name__}-{digest_of(run.key, _content(args), _content(kwargs))}"
        records = run.scratch / "records"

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
                work(run, draft, *args, **kwargs)
            return vars(run.refer(run.scratch / key, work.__name__, perf_counter() - started))

        try:
            read_json(records / key)
        except InputError:  # Prefect does not write its records by rename, so a kill can leave half of one.
            remove(records / key)
        ref = Ref(**fill())
        # Prefect reports a hit even when the files are gone or damaged.
        if not run.path(ref).is_dir() or digest_path(run.path(ref)) != ref.digest:
            ref = Ref(**fill.with_options(refresh_cache=True)())
        return ref

    return call


def _content(value: Any) -> Any:
    if isinstance(value, Ref):
        return value.digest
    if isinstance(value, dict):
        return {name: _content(item) for name, item in value.items()}
    return [_content(item) for item in value] if isinstance(value, list | tuple) else value
