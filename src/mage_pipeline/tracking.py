"""The record of a run in MLflow. Nothing is read back from it to steer the pipeline."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import time
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from mage_pipeline.errors import MageError
from mage_pipeline.files import is_damaged_database
from mage_pipeline.params import flatten

if TYPE_CHECKING:
    from mlflow import MlflowClient

_DATABASE = "mlflow.db"


def describe_store(out: Path) -> str:
    """Never the user's own URI, which may hold a password."""
    hint = " (make mlflow)" if Path("Makefile").exists() else ""
    return "at MLFLOW_TRACKING_URI" if _own_store() else f"in {local_store(out)}{hint}"


def _own_store() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI")


def local_store(out: Path) -> str:
    return f"sqlite:///{out / _DATABASE}"


def create_local_store(out: Path) -> None:
    if not _own_store():
        with suppress(Exception):  # `track` meets the same failure, and reports it.
            _connect(out)


def _connect(out: Path) -> "MlflowClient":
    from mlflow import MlflowClient  # It takes seconds to import.

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    for name in ("urllib3.connectionpool", "mlflow.store.db.utils"):  # `track` reports their failures, once.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "4")  # Half a minute, and not four.
    store = _own_store() or _open_local_store(out.absolute())
    return MlflowClient(store, os.environ.get("MLFLOW_REGISTRY_URI") or store)


def _open_local_store(out: Path) -> str:
    from mlflow import MlflowClient

    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".mlflow.lock"):
        if not (out / _DATABASE).exists():
            # A kill would leave half a schema, from which MLflow does not recover.
            with TemporaryDirectory(prefix=".mlflow.", dir=out) as draft:
                MlflowClient(local_store(Path(draft)))
                Path(draft, _DATABASE).rename(out / _DATABASE)
    if is_damaged_database(out / _DATABASE):
        raise MageError(f"{out / _DATABASE} is damaged. Delete it, and the next training run logs its history again.")
    return local_store(out)


class Tracker:
    """One MLflow run per training key, so a resume and its evaluation land in the same run."""

    def __init__(self, out: Path, experiment: str, key: str) -> None:
        self._client = client = _connect(out)
        if found := client.get_experiment_by_name(experiment):
            experiment_id = found.experiment_id
        else:
            database = client.tracking_uri.partition("sqlite:///")[2]
            artifacts = Path(database).absolute().with_name("mlartifacts").as_uri() if database else None
            experiment_id = client.create_experiment(experiment, artifacts)
        runs = client.search_runs([experiment_id], f"tags.`mage.key` = '{key}'", max_results=1)
        self.run_id: str = (runs[0] if runs else client.create_run(experiment_id, tags={"mage.key": key})).info.run_id

    def log_settings(self, fixed: Mapping[str, Any], loose: Mapping[str, Any]) -> None:
        """MLflow refuses to change a param, so the settings that may change within a run are tags."""
        from mlflow.entities import Param, RunTag

        self._client.log_batch(
            self.run_id,
            params=[Param(_plain(key), str(value)[:5000]) for key, value in flatten(fixed)],
            tags=[RunTag(_plain(key), str(value)[:5000]) for key, value in flatten(loose)],
        )

    def logged_steps(self, name: str) -> set[int]:
        return {metric.step for metric in self._client.get_metric_history(self.run_id, name)}

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time() * 1000)
        self._client.log_batch(self.run_id, [Metric(_plain(name), value, now, step) for name, value in metrics.items()])

    def log_changed_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """A repeat of the same work adds no second value."""
        logged = self._client.get_run(self.run_id).data.metrics
        if any(logged.get(_plain(name)) != value for name, value in metrics.items()) or not all(
            step in self.logged_steps(_plain(name)) for name in [*metrics][:1]
        ):
            self.log_metrics(step, metrics)

    def log_files(self, folder: str, files: Sequence[Path]) -> None:
        for file in files:
            self._client.log_artifact(self.run_id, str(file), folder)

    def crown(self, model: str, entrant: str, folder: Path) -> None:
        """Point the registered model's `champion` alias at the entrant, which becomes a version if it is none yet."""
        from mlflow.exceptions import MlflowException

        client, model = self._client, _plain(model).replace("/", "_")
        try:
            client.create_registered_model(model)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        versions = list(client.search_model_versions(f"name = '{model}' AND tags.entrant = '{entrant}'"))
        if not versions:
            client.log_artifacts(self.run_id, str(folder), f"champions/{entrant}")
            source = f"{client.get_run(self.run_id).info.artifact_uri}/champions/{entrant}"
            versions = [client.create_model_version(model, source, self.run_id, tags={"entrant": entrant})]
        client.set_registered_model_alias(model, "champion", versions[0].version)

    def set_status(self, status: str) -> None:
        if status == "RUNNING":
            self._client.update_run(self.run_id, status)
        else:
            self._client.set_terminated(self.run_id, status)


@contextmanager
def track(out: Path, experiment: str, key: str) -> Iterator[Tracker]:
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    failures = (MlflowException, SQLAlchemyError)
    try:
        tracker = Tracker(out, experiment, key)
        tracker.set_status("RUNNING")
        try:
            yield tracker
        except failures:  # Another call would wait as long again.
            raise
        except BaseException as error:
            with suppress(*failures):
                tracker.set_status("FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        tracker.set_status("FINISHED")
    except failures as error:
        reason = re.sub(r"//\S*@", "//", " ".join(str(error).split()))  # A URI may hold a password.
        raise MageError(f"MLflow failed. Once it works, run again; finished work is kept. {reason:.300}") from None


def _plain(name: str) -> str:
    """Opponents may have any name, and MLflow's keys may not."""
    return "".join(letter if letter.isalnum() or letter in "_-./" else "_" for letter in name)
