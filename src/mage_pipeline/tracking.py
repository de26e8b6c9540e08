"""The record of a run in MLflow. Nothing is read back from it to steer the pipeline."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from time import time
from typing import TYPE_CHECKING, Any

from mage_pipeline.errors import MageError

if TYPE_CHECKING:
    from mlflow import MlflowClient


def describe_store(out: Path) -> str:
    """Never the user's own URI, which may hold a password."""
    return "at MLFLOW_TRACKING_URI" if _own_store() else f"in {_local_store(out)} (make mlflow)"


def _own_store() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI")


def _local_store(out: Path) -> str:
    return f"sqlite:///{out / 'mlflow.db'}"


def create_local_store(out: Path) -> None:
    if not _own_store():
        with suppress(Exception):  # `track` meets the same failure, and reports it.
            _connect(out)


def _connect(out: Path) -> "MlflowClient":
    from mlflow import MlflowClient  # It takes seconds to import.

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    return MlflowClient(_own_store() or _local_store(out.absolute()))


class Tracker:
    """One MLflow run per training key, so a resume and its evaluation land in the same run."""

    def __init__(self, out: Path, experiment: str, key: str) -> None:
        self._client = client = _connect(out)
        if found := client.get_experiment_by_name(experiment):
            experiment_id = found.experiment_id
        else:
            artifacts = None if _own_store() else (out.absolute() / "mlartifacts").as_uri()
            experiment_id = client.create_experiment(experiment, artifacts)
        runs = client.search_runs([experiment_id], f"tags.`mage.key` = '{key}'", max_results=1)
        self.run_id: str = (runs[0] if runs else client.create_run(experiment_id, tags={"mage.key": key})).info.run_id

    def log_settings(self, fixed: Mapping[str, Any], loose: Mapping[str, Any]) -> None:
        """MLflow refuses to change a param, so the settings that may change within a run are tags."""
        from mlflow.entities import Param, RunTag

        self._client.log_batch(
            self.run_id,
            params=[Param(key, str(value)[:5000]) for key, value in _flatten(fixed)],
            tags=[RunTag(key, str(value)[:5000]) for key, value in _flatten(loose)],
        )

    def logged_steps(self, name: str) -> set[int]:
        return {metric.step for metric in self._client.get_metric_history(self.run_id, name)}

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time() * 1000)
        self._client.log_batch(self.run_id, [Metric(_plain(name), value, now, step) for name, value in metrics.items()])

    def log_files(self, folder: str, files: Sequence[Path]) -> None:
        for file in files:
            self._client.log_artifact(self.run_id, str(file), folder)

    def set_status(self, status: str) -> None:
        if status == "RUNNING":
            self._client.update_run(self.run_id, status)
        else:
            self._client.set_terminated(self.run_id, status)


@contextmanager
def track(out: Path, experiment: str, key: str) -> Iterator[Tracker]:
    from mlflow.exceptions import MlflowException

    try:
        tracker = Tracker(out, experiment, key)
        tracker.set_status("RUNNING")
        status = "FAILED"
        try:
            yield tracker
            status = "FINISHED"
        finally:
            tracker.set_status(status)
    except MlflowException as error:
        raise MageError(f"MLflow failed, and finished work is kept. {error.message:.300}") from None


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield _plain(f"{prefix}{key}"), value


def _plain(name: str) -> str:
    """Opponents may have any name, and MLflow's keys may not."""
    return "".join(letter if letter.isalnum() or letter in "_-./" else "_" for letter in name)
