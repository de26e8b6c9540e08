"""What MLflow is given: a training run's record, a sample of an evaluation's trials, and the league's champion."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mage_pipeline.config import Settings
from mage_pipeline.config.games import prefix
from mage_pipeline.config.installation import PACKAGE
from mage_pipeline.core.types import Episode, Step, Trial
from mage_pipeline.pipeline.fingerprint import Fingerprint
from mage_pipeline.pipeline.tracking import Store, Tracker, mlflow_name, run_name, training_tags
from mage_pipeline.pipeline.workspace import History
from mage_pipeline.storage.checkpoint import Checkpoint, ModelSource
from mage_pipeline.storage.files import digest_of, digest_path


class TrainingLog:
    """Without a tracker it logs nothing, since MLflow has this very result already."""

    def __init__(self, tracker: Tracker | None, history: History, key: str) -> None:
        self._tracker, self._history, self._key = tracker, history, key
        self._logged = tracker.logged_steps("tokens/sampled") if tracker else set()

    def log_iteration(self, iteration: int) -> None:
        if self._tracker and iteration not in self._logged:
            self._tracker.log_metrics(iteration, self._history.metrics(iteration))

    def log_result(self, checkpoint: Checkpoint, records: list[Path]) -> None:
        if self._tracker:
            if not checkpoint.is_full:  # A whole model is left to DVC.
                self._tracker.log_files("adapter", [*checkpoint.weight_files, checkpoint.state_file])
            self._tracker.log_files("train", records)
            self._tracker.log_settings({}, training_tags(self._key, digest_path(checkpoint.folder)))


@contextmanager
def open_training_log(
    store: Store, settings: Settings, history: History, inputs: Fingerprint, model: ModelSource
) -> Iterator[TrainingLog]:
    """Each length of training and choice of result has an MLflow run of its own, which a resume continues."""
    key, train = inputs.key(model), inputs.params["train"]
    length, publish = train["iterations"], train["publish"]
    needed = [history.checkpoint(iteration) for iteration in (length, history.result(length, publish))]
    if all(map(Checkpoint.is_whole, needed)) and store.find(training_tags(key, digest_path(needed[-1].folder))):
        yield TrainingLog(None, history, key)
        return
    tags = {"mage.key": key, "mage.attempt": digest_of(history.identity(), length, publish)}
    with store.track(run_name(settings, "train"), tags) as tracker:
        resumed = {"resumed_at_iteration": history.first} if train["resume_from"] else {}
        tracker.log_settings(inputs.fixed | {"pinned_revision": model.revision} | resumed, inputs.loose)
        yield TrainingLog(tracker, history, key)


_TRIALS, _EPISODES, _STEPS = 4, 5, 10
"""A span takes milliseconds to log. Of a long trial, only the first episodes and the first steps of each are kept."""


def log_traces(tracker: Tracker, game: str, trials: Sequence[Trial]) -> None:
    """Log a few trials at even steps, so that they are against several opponents."""
    import mlflow

    chosen = dict.fromkeys(trials[place * len(trials) // _TRIALS] for place in range(_TRIALS))
    run = tracker.client.get_run(tracker.run_id).info
    with _sending_to(tracker.client.tracking_uri):
        traces = [_log_trial(run.experiment_id, game, trial.agent.episodes, trial.agent.steps) for trial in chosen]
        mlflow.flush_trace_async_logging()
        tracker.client.link_traces_to_run(traces, tracker.run_id)


@contextmanager
def _sending_to(store: str) -> Iterator[None]:
    """Spans go to the process's store, and not to a client's. Setting that also sets the environment variable."""
    from mlflow import set_tracking_uri

    before = os.environ.get("MLFLOW_TRACKING_URI")
    set_tracking_uri(store)
    try:
        yield
    finally:
        set_tracking_uri(None)  # type: ignore[arg-type]
        os.environ.update({"MLFLOW_TRACKING_URI": before} if before else {})


def _log_trial(experiment: str, game: str, episodes: Sequence[Episode], steps: Sequence[Step]) -> str:
    from mlflow import start_span_no_context as start

    first, by_episode = episodes[0], defaultdict[int, list[Any]](list)
    for step in steps:
        by_episode[step.episode].append(step)
    place = {"opponent": first.opponent, "seat": first.seat, "trial": first.trial}
    trial = start(f"against {prefix(game)}{first.opponent}", "AGENT", inputs=place, experiment_id=experiment)
    for episode in episodes[:_EPISODES]:
        span = start(f"episode {episode.episode + 1}", "CHAIN", trial)
        for step in by_episode[episode.episode][:_STEPS]:
            reply = start("note" if step.phase == "reflect" else "action", "LLM", span, inputs={"prompt": step.prompt})
            reply.end({"reply": step.reply, "answer": step.answer, "status": step.status})
        span.end({"record": episode.recap, "reward": episode.reward})
    trial.end({"rewards": [episode.reward for episode in episodes]})
    return str(trial.trace_id)


def crown(tracker: Tracker, model: str, entrant: str, checkpoint: Path) -> None:
    """Point the registered model's `champion` alias at the entrant, which becomes a version if it is none yet."""
    from mlflow.exceptions import MlflowException

    client, model = tracker.client, mlflow_name(re.sub("[ /]", "_", model))
    try:
        client.create_registered_model(model)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    tags = {"entrant": entrant, "flavor": "pyfunc"}
    wanted = " AND ".join([f"name = '{model}'", *(f"tags.{name} = '{value}'" for name, value in tags.items())])
    if not (versions := list(client.search_model_versions(wanted))):
        with TemporaryDirectory() as wrapper:
            _save_wrapper(wrapper)
            for folder in (str(checkpoint), wrapper):
                client.log_artifacts(tracker.run_id, folder, f"champions/{entrant}")
        source = f"{client.get_run(tracker.run_id).info.artifact_uri}/champions/{entrant}"
        versions = [client.create_model_version(model, source, tracker.run_id, tags=tags)]
    client.set_registered_model_alias(model, "champion", versions[0].version)


def _save_wrapper(folder: str) -> None:
    """Write the files that make a checkpoint's folder an MLflow model."""
    from mlflow.models import ModelSignature
    from mlflow.pyfunc import save_model
    from mlflow.types.schema import Array, ColSpec, DataType, Schema

    text, texts = DataType.string, Array(DataType.string)
    turn = [ColSpec(text, "observation"), *(ColSpec(texts, name) for name in ("actions", "recaps", "notes"))]
    signature = ModelSignature(Schema([*turn]), Schema([ColSpec(text, "action"), ColSpec(texts, "notes")]))
    needed = [f"mage-pipeline=={version('mage-pipeline')}"]
    with warnings.catch_warnings():  # MLflow would try an example, and the checkpoint is not in the folder yet.
        warnings.filterwarnings("ignore", ".*input example")
        save_model(folder, python_model=str(PACKAGE / "served.py"), signature=signature, pip_requirements=needed)
