"""The manual's sweep, as it is written, in a project made by `init`."""

import re
from pathlib import Path

import pytest
from mlflow import MlflowClient
from project import Project
from support import ROOT, command

pytestmark = [pytest.mark.extra, pytest.mark.usefixtures("in_tmp_path")]


def test_its_table_has_the_changed_params_and_the_metrics_and_its_runs_reach_mlflow_and_the_league(prefect_url):
    command("init", "demo", "--preset", "tiny-rps")
    project, params = Project(Path("demo").absolute(), prefect_url), Path("demo/params.yaml")
    text = params.read_text() + "credit:\n  function: same.py:same\n"  # A value with a colon.
    params.write_text(text.replace("horizon: 24", "horizon: 2") + "evaluate: {trials: 4}\n")
    Path("demo/same.py").write_text("def same(steps, settings): return steps")
    script = re.search(r"## A sweep.*?```sh\n(.*?)```", (ROOT / "docs/pipeline.md").read_text(), re.DOTALL)[1]
    table = project.run("bash", "-ec", f"{script.rstrip()} --md").rpartition("| Experiment")[2].strip().splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("| ").split("|")] for line in table)
    figures = [f"train.{name}{end}" for name in ("gain", "memory_lead") for end in ("", "_low", "_high")]
    assert header == [*figures, "train.learning_rate"]
    assert sorted(row[-1] for row in rows if "rate-" in row[0] and "-" not in row[1:]) == ["0.001", "0.003"]

    runs = MlflowClient(f"sqlite:///{project.folder}/outputs/mlflow.db").search_runs(["1"], "tags.`mage.key` LIKE '%'")
    assert sorted(run.info.run_name for run in runs) == [f"train rps, tiny-llama, seed 0, rate-{n}" for n in (1, 2)]
    assert {run.data.tags["mlflow.source.git.commit"] for run in runs} == {
        project.run("git", "rev-parse", "HEAD").strip()
    }
    assert len([*project.folder.glob("league/inbox/rps/*/entrant.json")]) == 2
