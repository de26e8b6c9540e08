"""The commands that train agents of their own, in a project made by `init`."""

import json
from pathlib import Path

import pytest
from mlflow import MlflowClient
from project import Project, iterations_run
from support import SMALL, PlainRun, command, make_experiment, merged, shake

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]


def test_a_study_ends_with_the_comparison_and_trains_nothing_twice(prefect_url):
    command("init", ".")
    Path("params.yaml").write_text(json.dumps(merged(SMALL, seed=7, train={"iterations": 1}, evaluate={"trials": 2})))
    Path("variants.yaml").write_text("lamer: {credit: {reward: cumulative}, population.train: [{name: rock_85}]}")
    project = Project(Path.cwd(), prefect_url)
    assert iterations_run(project.run("mage-pipeline", "study", "--seeds", "1")) == [1]
    output = project.run("mage-pipeline", "study", "variants.yaml", "--seeds", "1")
    assert iterations_run(output) == [1]
    assert "outputs/study/lamer-7" in output
    assert ["credit.reward", "final", "cumulative"] in [line.split() for line in output.splitlines()]
    assert len(MlflowClient("sqlite:///outputs/mlflow.db").search_runs(["1"], "run_name LIKE 'train%'")) == 2


def test_an_exploiter_finds_the_habit_of_its_target(prefect_url):
    from mage_pipeline.models.loading import load_policy

    run = PlainRun(experiment := make_experiment(trial={"memory": "none"}, evaluate={"temperature": 0.01}), "target")
    state, policy = run.checkpoint.read_state(), load_policy(run.weights.model, experiment.settings.model)
    shake(policy, seed=0)  # So that it prefers one throw, which at that temperature is all that it plays.
    policy.save(run.checkpoint)
    run.checkpoint.write_state(state)
    Path("params.yaml").write_text(json.dumps(merged(SMALL, evaluate={"temperature": 0.01})))
    arguments = ("exploit", "target/0", "--episodes", "1", "--horizon", "8")
    lines = Project(Path.cwd(), prefect_url).run("mage-pipeline", *arguments).splitlines()
    won, lost = (float(line.split()[3]) for line in lines if line.strip().startswith(("the exploiter", "its target")))
    assert won == -lost > 0.8
