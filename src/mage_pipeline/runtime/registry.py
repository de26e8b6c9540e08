"""The league's champion in MLflow's model registry."""

import re
import warnings
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from mage_pipeline.config.installation import PACKAGE
from mage_pipeline.runtime.tracking import Tracker, mlflow_name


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
