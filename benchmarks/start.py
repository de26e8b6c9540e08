"""How long the commands take around the least work, against importing the libraries that a run needs.

`python -m benchmarks.start CHECKOUT` times the commands of another checkout, such as an older release.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from benchmarks.overhead import USERS_OWN
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.process import take_over

_PARAMS = {
    "model": {"name": "tiny-llama"},
    "env": {"name": "rps"},
    "trial": {"episodes": 3, "memory": "history"},
    "rollout": {"groups": 24, "group_size": 8},
    "train": {"iterations": 3},
}
_COMMANDS = {
    "tiny_experiment": ["dvc", "repro"],
    "idle_repro": ["dvc", "repro"],
    "idle_flow": ["python", "-m", "flows.train"],
    "imports": ["python", "-c", "import mlflow, peft, prefect.main"],
}


def measure(model: ModelConfig, checkout: Path = Path(__file__).parent.parent) -> dict[str, Any]:
    """The model is always a tiny one, which hides nothing of a start."""
    take_over()
    environment = {name: value for name, value in os.environ.items() if name not in USERS_OWN}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    environment["PYTHONPATH"] = str(checkout.absolute() / "src")
    with TemporaryDirectory() as folder:

        def seconds(command: list[str]) -> float:
            started = perf_counter()
            subprocess.run(command, cwd=folder, env=environment, stdout=sys.stderr, check=True)
            return perf_counter() - started

        seconds(["mage-pipeline", "init", "."])
        Path(folder, "params.yaml").write_text(json.dumps(_PARAMS))
        timed = {name: seconds(command) for name, command in _COMMANDS.items()}
    ratios = {f"{name}_in_imports": spent / timed["imports"] for name, spent in timed.items() if name != "imports"}
    return ratios | {"start_seconds": timed}


if __name__ == "__main__":
    print(json.dumps(measure(ModelConfig(), *map(Path, sys.argv[1:])), indent=2))
