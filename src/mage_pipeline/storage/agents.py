"""A trained agent by its name: the folder of a checkpoint, or a model in MLflow's registry."""

import os
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from mage_pipeline.errors import InputError
from mage_pipeline.storage.checkpoint import Checkpoint, CheckpointState, Weights
from mage_pipeline.storage.files import digest_of, digest_path


class FrozenAgent:
    """A private copy of a checkpoint, since training may replace the folder at any time."""

    def __init__(self, name: Path | str) -> None:
        stored = find_checkpoint(name)
        self.state, self._folder = stored.read_state(), TemporaryDirectory(prefix="mage-agent-")
        stored.copy_agent(own := Checkpoint(Path(self._folder.name)), self.state)
        self.weights, self.digest = Weights(self.state.model, own), digest_agent(own, self.state)


def find_checkpoint(name: Path | str) -> Checkpoint:
    if not str(name).startswith("models:/"):
        return Checkpoint(Path(name).absolute())
    from mlflow import is_tracking_uri_set  # It takes seconds to import.
    from mlflow.artifacts import download_artifacts
    from mlflow.exceptions import MlflowException

    if not (is_tracking_uri_set() or "MLFLOW_REGISTRY_URI" in os.environ):  # MLflow would make an empty store here.
        raise InputError(f"{name} needs MLFLOW_TRACKING_URI. A project's own store is sqlite:///outputs/mlflow.db.")
    try:
        return Checkpoint(Path(download_artifacts(str(name))))
    except MlflowException as error:
        raise InputError(
            f"MLflow cannot give {name} ({error.error_code}). Check it, and MLFLOW_TRACKING_URI."
        ) from None


def digest_agent(checkpoint: Checkpoint, state: CheckpointState) -> str:
    """A digest of all that decides how it plays."""
    return digest_of(checkpoint.digest_weights(), state.model, state.spec, *map(digest_path, checkpoint.tables))


@cache
def pinned_agent(name: str, digest: str) -> FrozenAgent:
    """One copy serves all the iterations of a run."""
    if (agent := FrozenAgent(name)).digest != digest:
        raise InputError(f"the agent {name} was replaced during this run. Run it again.")
    return agent
