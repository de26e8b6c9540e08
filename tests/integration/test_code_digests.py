"""Edits to a copy of the package, as a new process sees them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

pytestmark = pytest.mark.usefixtures("in_tmp_path")


DIGESTS = """
import json, sys
from pathlib import Path
from mage_pipeline.experiment.loading import load_experiment
from mage_pipeline.pipeline.fingerprint import fingerprint

def digests():
    experiment = load_experiment("params.yaml")
    return {stage: fingerprint(experiment, stage).digests for stage in ("train", "evaluate", "report")}

for pattern, addition in json.loads(sys.argv[1]):
    before = digests()
    for file in Path("src/mage_pipeline").glob(pattern):
        file.write_text(file.read_text() + addition)
    print(json.dumps([stage for stage, after in digests().items() if after != before[stage]]))
"""


def test_an_edit_to_the_package_reaches_the_stages_that_use_it():
    for folder in ("src", "flows"):
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
    Path("params.yaml").write_text("model: {name: tiny-llama}")
    edits = {
        ("**/*.py", '\n\n# A comment.\n"""A docstring."""\n'): [],
        ("pipeline/training_run.py", "X = 1\n"): ["train"],
        ("pipeline/evaluation_run.py", "X = 1\n"): ["evaluate"],
        ("storage/parquet.py", "X = 1\n"): ["train", "evaluate", "report"],
        ("envs/games/rps.py", "X = 1\n"): ["train", "evaluate"],
        ("envs/games/sokoban.py", "X = 1\n"): [],
        ("report/progress.py", "X = 1\n"): [],
        ("report/wording.py", "X = 1\n"): ["evaluate", "report"],
        ("report/page.css", "b {}\n"): ["report"],
    }
    printed = subprocess.check_output(
        [sys.executable, "-c", DIGESTS, json.dumps([*edits])], env=os.environ | {"PYTHONPATH": "src"}, text=True
    )
    assert list(map(json.loads, printed.splitlines())) == list(edits.values())
