"""The record of a run in MLflow. Nothing is read back from it to steer the pipeline."""

import logging
import os
import re
import shlex
import shutil
import sqlite3
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import time
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from filelock import FileLock

from mage_pipeline.config import Settings
from mage_pipeline.config.params import flatten
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.storage.files import digest_of, is_damaged_database

if TYPE_CHECKING:
    from mlflow import MlflowClient

DATABASE = "mlflow.db"
_ARTIFACTS = "mlartifacts"
_RUNS = "SELECT run_uuid FROM runs WHERE experiment_id = :experiment"
_LOCATIONS = (
    ("experiments", "artifact_location", "experiment_id = :experiment"),
    ("runs", "artifact_uri", "experiment_id = :experiment"),
    ("logged_models", "artifact_location", "experiment_id = :experiment"),
    ("model_versions", "source", f"run_id IN ({_RUNS})"),
    ("model_versions", "storage_location", f"run_id IN ({_RUNS})"),
)
"""The tables and columns in which MLflow keeps the paths of artifacts, and which rows are one experiment's."""
_OUR_EXPERIMENTS = (
    "SELECT DISTINCT experiment_id, artifact_location FROM experiments "
    "JOIN runs USING (experiment_id) JOIN tags USING (run_uuid) WHERE tags.key LIKE 'mage.%'"
)


def describe_store(out: Path) -> str:
    """Where the runs are, in words. A URI of the user's is never shown, since it may hold a password."""
    hint = " (make mlflow)" if Path("Makefile").exists() else ""
    return "at MLFLOW_TRACKING_URI" if _own_store() else f"in {local_store(out)}{hint}"


def _own_store() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI")


def local_store(out: Path) -> str:
    return f"sqlite:///{out / DATABASE}"


def create_local_store(out: Path) -> None:
    if not _own_store():
        with suppress(Exception):  # `open_store` meets the same failure, and reports it.
            _connect(out)


def _connect(out: Path) -> "MlflowClient":
    from mlflow import MlflowClient  # It takes seconds to import.

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    for name in ("urllib3.connectionpool", "mlflow.store.db.utils"):  # `open_store` reports their failures, once.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "4")  # Half a minute, and not four.
    store = _own_store() or _open_local_store(out.absolute())
    database = _database_of(store)
    if database and any(map(database.is_relative_to, (Path.cwd(), out.absolute()))):  # Only that moves with a project.
        relocate_artifacts(database)
    return MlflowClient(store, os.environ.get("MLFLOW_REGISTRY_URI") or store)


def _database_of(store: str) -> Path | None:
    return Path(store.removeprefix("sqlite:///")).absolute() if store.startswith("sqlite:///") else None


def relocate_artifacts(database: Path) -> None:
    """Point our experiments in a copied or moved store at the artifacts beside it. MLflow keeps absolute paths."""
    if not database.is_file():
        return
    beside = database.absolute().with_name(_ARTIFACTS).as_uri()
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(database)) as store, store:  # MLflow will say why.
        for experiment, old in store.execute(_OUR_EXPERIMENTS).fetchall():
            folder = Path(url2pathname(urlsplit(old).path))
            was_beside = not folder.exists() or folder.with_name(database.name).exists()
            if old != beside and old.startswith("file:") and folder.name == _ARTIFACTS and was_beside:
                for table, column, rows in _LOCATIONS:
                    store.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE {rows} AND substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                        {"old": old, "new": beside, "experiment": experiment},
                    )


def _open_local_store(out: Path) -> str:
    from mlflow import MlflowClient

    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".mlflow.lock"):
        if not (out / DATABASE).exists():
            # A kill would leave half a schema, from which MLflow does not recover.
            with TemporaryDirectory(prefix=".mlflow.", dir=out) as draft:
                MlflowClient(local_store(Path(draft)))
                Path(draft, DATABASE).rename(out / DATABASE)
    if is_damaged_database(out / DATABASE):
        raise MageError(f"{out / DATABASE} is damaged. Delete it, and the next training run logs its history again.")
    return local_store(out)


def training_tags(key: str, checkpoint: str) -> dict[str, str]:
    """The tags of the MLflow run that made the checkpoint with that digest."""
    return {"mage.key": key, "mage.checkpoint": checkpoint}


def run_name(settings: Settings, kind: str) -> str:
    """Such as `train rps, tiny-llama, seed 0`, followed by the name of the DVC experiment if this is one."""
    games, model = "+".join(settings.games) or settings.env.name, Path(settings.model.name).name
    details = [model, f"seed {settings.seed}"] if kind == "train" else [model] if kind == "evaluate" else []
    return ", ".join(filter(None, [f"{kind} {games:.60}", *details, os.environ.get("DVC_EXP_NAME")]))[:200]


def _source_tags() -> dict[str, str]:
    """The project's commit. A DVC experiment runs on a passing one, so its tag is the commit that it varies."""
    commit = os.environ.get("DVC_EXP_BASELINE_REV")
    if not commit and shutil.which("git"):
        commit = subprocess.run(
            ["git", "rev-parse", "--verify", "--quiet", "HEAD"], capture_output=True, text=True
        ).stdout.strip()
    tags = {"mlflow.source.git.commit": commit, "dvc.experiment": os.environ.get("DVC_EXP_NAME")}
    return {name: value for name, value in tags.items() if value}


class Store:
    """One MLflow experiment. A run in it that has finished is never written to again."""

    def __init__(self, out: Path, experiment: str) -> None:
        self._client = client = _connect(out)
        found = client.get_experiment_by_name(experiment)
        if found and found.lifecycle_stage == "deleted":
            store = "" if _own_store() else f"MLFLOW_TRACKING_URI={shlex.quote(local_store(out))} "
            raise InputError(
                f"tracking.experiment: '{experiment}' has been deleted in MLflow, which keeps its name. Choose another "
                f"name, or restore it: {store}mlflow experiments restore --experiment-id {found.experiment_id}"
            )
        database = _database_of(client.tracking_uri)
        artifacts = database.with_name(_ARTIFACTS).as_uri() if database else None
        self._experiment = found.experiment_id if found else client.create_experiment(experiment, artifacts)

    def find(self, tags: Mapping[str, str], finished: bool = True) -> str | None:
        """The id of the newest run with these tags, whose values hold no quote."""
        terms = [f"tags.`{name}` = '{value}'" for name, value in tags.items()]
        terms.append(f"attributes.status {'=' if finished else '!='} 'FINISHED'")
        runs = self._client.search_runs([self._experiment], " AND ".join(terms), max_results=1)
        return runs[0].info.run_id if runs else None

    @contextmanager
    def track(self, name: str, tags: Mapping[str, str], parent: str | None = None) -> Iterator["Tracker"]:
        """Continue the unfinished run with these tags, or begin one."""
        client, nesting = self._client, {"mlflow.parentRunId": parent} if parent else {}
        run_id = self.find(tags, finished=False)
        run_id = (
            run_id
            or client.create_run(
                self._experiment, tags={**tags, **nesting, **_source_tags()}, run_name=name
            ).info.run_id
        )
        client.update_run(run_id, "RUNNING")
        try:
            yield Tracker(client, run_id)
        except _failures():  # Another call would wait as long again.
            raise
        except BaseException as error:
            with suppress(*_failures()):
                client.set_terminated(run_id, "FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        client.set_terminated(run_id, "FINISHED")


class Tracker:
    """An MLflow run that is being written."""

    def __init__(self, client: "MlflowClient", run_id: str) -> None:
        self.client, self.run_id = client, run_id

    def log_settings(self, fixed: Mapping[str, Any], loose: Mapping[str, Any]) -> None:
        """Log `fixed` as params and `loose` as tags. MLflow refuses to change a param within a run."""
        from mlflow.entities import Param, RunTag

        self.client.log_batch(
            self.run_id,
            params=[Param(mlflow_name(key), str(value)[:5000]) for key, value in flatten(fixed)],
            tags=[RunTag(mlflow_name(key), str(value)[:5000]) for key, value in flatten(loose)],
        )

    def logged_steps(self, name: str) -> set[int]:
        return {metric.step for metric in self.client.get_metric_history(self.run_id, name)}

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time() * 1000)
        self.client.log_batch(
            self.run_id, [Metric(mlflow_name(name), value, now, step) for name, value in metrics.items()]
        )

    def log_files(self, folder: str, files: Sequence[Path]) -> None:
        for file in files:
            self.client.log_artifact(self.run_id, str(file), folder)


@contextmanager
def open_store(out: Path, experiment: str) -> Iterator[Store]:
    try:
        yield Store(out, experiment)
    except _failures() as error:
        reason = re.sub(r"//\S*@", "//", " ".join(str(error).split()))  # A URI may hold a password.
        raise MageError(f"MLflow failed. Once it works, run again; finished work is kept. {reason:.300}") from None


def _failures() -> tuple[type[Exception], ...]:
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    return MlflowException, SQLAlchemyError


def mlflow_name(name: str) -> str:
    """A key that MLflow accepts for any name. A part that has to change gets a digest, so that keys stay distinct."""

    def plain(part: str, longest: int) -> str:
        kept = re.sub(r"[^\w.-]|^\.", "_", part)
        return part if kept == part and 0 < len(part) <= longest else f"{kept[: longest - 9]}-{digest_of(part)[:8]}"

    joined = "/".join(plain(part, 100) for part in name.split("/"))
    return joined if len(joined) <= 250 else plain(name, 100)
