"""An iteration of long trials: against the first release, and as its rounds and episodes grow.

Each is timed in a process of its own, on one thread and with a tiny model, which hides no bookkeeping.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.timing import fresh_policy, sample
from mage_pipeline.config.sections import ModelConfig, Settings
from mage_pipeline.experiment.loading import resolve
from mage_pipeline.tables import ADVANTAGES

_CHECKOUT, _RELEASE, _REPEATS = Path(__file__).parent.parent, "bf1fbc1", 3
_TIME_AN_ITERATION = """
import gc, sys
from benchmarks.timing import *
experiment = resolve(Settings.model_validate_json(sys.argv[1]))
iterate(resolve(experiment.settings.changed(rollout={"groups": 1})), fresh_policy(experiment.settings))  # To warm up.
policy = fresh_policy(experiment.settings)
gc.freeze()
print(iterate(experiment, policy).seconds)
"""
"""This runs in the release too. The flows also keep the libraries' objects from the garbage collector."""


def workload(model: str = "tiny-llama", rounds: int = 10, **trial: int) -> dict[str, Any]:
    """256 trials of the repeated prisoner's dilemma."""
    return {
        "model": {"name": model, "device": "cpu"},
        "env": {"name": f"{_CHECKOUT}/benchmarks/dilemma.py:Dilemma", "options": {"rounds": rounds}},
        "trial": {"memory": "history", **trial},
        "rollout": {"groups": 32, "group_size": 8},
        "train": {"minibatch_steps": 1_000_000},  # One optimiser step, which is all that the release takes.
    }


def measure(model: ModelConfig) -> dict[str, Any]:
    with TemporaryDirectory() as release:
        archive = subprocess.run(["git", "archive", _RELEASE], cwd=_CHECKOUT, capture_output=True)
        runs = {
            "usual": (_CHECKOUT, workload()),
            "scratch": (_CHECKOUT, workload("scratch")),
            "40_rounds": (_CHECKOUT, workload(rounds=40)),
            "6_episodes": (_CHECKOUT, workload(rounds=1, episodes=6, max_memories=2)),
            "60_episodes": (_CHECKOUT, workload(rounds=1, episodes=60, max_memories=2)),
        }
        if archive.returncode == 0:  # A download has no history.
            subprocess.run(["tar", "-x", "-C", release], input=archive.stdout, check=True)
            runs["release"] = (Path(release), workload())
        times = defaultdict(list)
        for name in [*runs] * _REPEATS:  # In turns, in case the machine's speed drifts.
            times[name].append(_seconds(*runs[name]))
    seconds = {name: median(values) for name, values in times.items()}
    return {
        "vs_release": seconds["release"] / seconds["usual"] if "release" in seconds else None,
        "scratch_vs_release": seconds["release"] / seconds["scratch"] if "release" in seconds else None,
        "time_at_4x_rounds": seconds["40_rounds"] / seconds["usual"],
        "bytes_at_4x_rounds": _stored_bytes(workload(rounds=40)) / _stored_bytes(workload()),
        "time_at_10x_episodes": seconds["60_episodes"] / seconds["6_episodes"],
        "long_trials_seconds": times,
    }


def _seconds(checkout: Path, params: dict[str, Any]) -> float:
    command = [sys.executable, "-c", _TIME_AN_ITERATION, json.dumps(params)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(checkout / "src")}
    return float(subprocess.run(command, cwd=checkout, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def _stored_bytes(params: dict[str, Any]) -> int:
    experiment = resolve(Settings.model_validate(params))
    with TemporaryDirectory() as folder:
        ADVANTAGES.write(file := Path(folder, ADVANTAGES.file), sample(experiment, fresh_policy(experiment.settings)))
        return file.stat().st_size
