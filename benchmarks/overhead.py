"""The share of the default run's training time that goes to anything but the method.

The method's own functions are timed, and all the rest counts as overhead: importing and starting Prefect and MLflow,
their calls, pandera, digests, and reading and writing tables and checkpoints.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from inspect import isgeneratorfunction
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.config.params import read_params, to_yaml

_METHOD = {
    "models.loading": ["_load_model"],
    "tasks.training": ["sample_matchups", "credit_steps"],
    "rollout.episode": ["play_episode"],
    "rollout.reflection": ["reflect"],
    "learner.checkpoints": ["warm_up", "update"],
}


def measure(model: ModelConfig, params: Path = Path(__file__).parent.parent / "params.yaml") -> dict[str, Any]:
    settings = read_params(params).changed(model={"name": model.name})
    local = ("PREFECT_API_URL", "MLFLOW_TRACKING_URI", "MAGE_WORK_DIR")
    with TemporaryDirectory() as folder:
        settings = settings.changed(league={"folder": f"{folder}/league"})
        Path(folder, "params.yaml").write_text(to_yaml(settings.model_dump(mode="json")))
        command = [sys.executable, "-m", __name__, "--params", f"{folder}/params.yaml", "--out", f"{folder}/outputs"]
        environment = {name: value for name, value in os.environ.items() if name not in local}
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    detail = json.loads(output.splitlines()[-1])
    return {
        "overhead_share": 1 - sum(detail["method"].values()) / detail["seconds"],
        "overhead_share_iterating": detail["iterating"],
        "overhead_share_detail": detail,
    }


def _train_and_time() -> None:
    spent: dict[str, float] = defaultdict(float)

    marks = []
    """At the start of each iteration: the time, and how much of it the method has had."""

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            began = perf_counter()
            if name == "sample_matchups":
                marks.append((began, sum(spent.values())))
            result = function(*arguments, **options)
            result = list(result) if isgeneratorfunction(function) else result
            spent[name] += perf_counter() - began
            return result

        return call

    def load_libraries(workspace: Any) -> None:
        timed("import torch", import_module)("mage_pipeline.training.learner")
        for name, functions in _METHOD.items():
            module = import_module(f"mage_pipeline.{name}")
            for function in functions:
                setattr(module, function, timed(function, getattr(module, function)))
        load(workspace)

    started = perf_counter()
    from flows.train import train
    from mage_pipeline.runtime.launch import launch

    load, launch._load_libraries = launch._load_libraries, load_libraries
    try:
        launch.launch(train)
    finally:
        iterating = 1 - (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0]) if len(marks) > 1 else None
        print(json.dumps({"seconds": perf_counter() - started, "method": spent, "iterating": iterating}))


if __name__ == "__main__":
    _train_and_time()
