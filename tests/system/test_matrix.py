import json
from contextlib import chdir
from pathlib import Path

import pytest
from project import Project, stages_run
from support import SMALL, merged

from experiments.run import run_cell
from mage_pipeline.config.params import read_yaml
from mage_pipeline.storage.files import read_json


@pytest.mark.slow
@pytest.mark.usefixtures("connected")
def test_dvc_reruns_only_the_cells_that_an_edit_changes(tmp_path, prefect_url):
    project = Project(tmp_path / "project", prefect_url).create()
    folder = project.folder / "experiments"
    (project.folder / "small.yaml").write_text(
        json.dumps(merged(SMALL, population={"heldout": []}, train={"iterations": 1}, evaluate={"trials": 4}))
    )
    studies = {
        "doors": {"preset": "small.yaml", "changes": {"env": {"name": "doors"}}, "variants": ["mage", "grpo"]},
        "dilemma": {
            "preset": "small.yaml",
            "changes": {"population": {"heldout": [{"name": "rock_100"}]}},
            "split": "heldout",
            "variants": ["mage"],
        },
        "kuhn_poker": {
            "preset": "small.yaml",
            "changes": {"env": {"name": "kuhn_poker"}},
            "variants": ["one_opponent"],
        },
    }
    (folder / "matrix.yaml").write_text(json.dumps({"seeds": [0, 1], **studies}))
    project.run("git", "init")
    project.run("dvc", "--cd", "experiments", "repro", "resolve")
    with chdir(project.folder):  # In this process, which has the libraries loaded.
        for cell in sorted(Path("experiments/outputs/resolved").iterdir()):
            run_cell(str(cell / "train.yaml"), "experiments/outputs/latest")
    project.run("dvc", "--cd", "experiments", "commit", "--force", *studies)

    variants = read_yaml(folder / "variants.yaml")
    (folder / "variants.yaml").write_text(json.dumps(variants | {"grpo": variants["gigpo"]}))
    rerun = sorted(stages_run(project.run("dvc", "--cd", "experiments", "repro")))
    assert rerun == ["doors@doors-grpo-0", "doors@doors-grpo-1", "report", "resolve"]
    report = folder / "outputs/report"
    assert "lead" in read_json(report / "results.json")["doors"]["variants"]["grpo"]
    assert "best without memory +0.17, best possible +1.00" in (report / "results.md").read_text()
    assert read_json(report / "results.json")["dilemma"]["yardsticks"]["memoryless"] == pytest.approx(1)
    assert (report / "results.png").exists()
    assert not (project.folder / "outputs").exists()
