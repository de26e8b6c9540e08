"""A training run's record in MLflow."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mage_pipeline.config import Settings
from mage_pipeline.runtime.fingerprint import Fingerprint
from mage_pipeline.runtime.history import History
from mage_pipeline.runtime.tracking import Store, Tracker, run_name, training_tags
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
