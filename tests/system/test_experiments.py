"""The baselines, and the matrix that compares them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from project import Project
from pytest import approx
from support import ROOT, SMALL, command, make_experiment, make_policy, merged, play, policy_player, write_params

from experiments.cells import read_cells, vary
from flows.evaluate import evaluate
from flows.train import train
from mage_pipeline.config import Settings
from mage_pipeline.storage.files import read_json
from mage_pipeline.training.advantages import credit_steps
from mage_pipeline.training.learner import Learner
from mage_pipeline.storage.checkpoint import digest_weights
from mage_pipeline.config.params import read_yaml
from mage_pipeline.storage.tables import EPISODES
from mage_pipeline.config.validation import parse

VARIANTS = read_yaml(ROOT / "experiments/variants.yaml")


def test_the_yardsticks_of_doors(in_tmp_path):
    write_params(env={"name": "doors"}, trial={"episodes": 2})
    [seat] = json.loads(command("bounds", "--json"))["seats"]
    assert [seat["uniform"], seat["memoryless"], seat["adaptive"]] == approx([1 / 7, 1 / 6, 1])


def test_all_cells_of_a_study_train_on_as_many_episodes_and_meet_the_same_trials(monkeypatch):
    monkeypatch.chdir(ROOT)
    budgets = {
        (
            cell.study,
            cell.train.train.iterations
            * cell.train.rollout.groups
            * cell.train.rollout.group_size
            * cell.train.trial.episodes,
            cell.evaluate.evaluation_episodes,
            cell.evaluate.population,
        )
        for cell in read_cells()
    }
    assert sorted(study for study, *_ in budgets) == ["doors", "kuhn_poker", "rps"]


@pytest.mark.slow
@pytest.mark.usefixtures("connected")
@pytest.mark.parametrize("method", ["react", "reflexion", "memento", "grpo"])
def test_each_baseline_runs_through_the_flows_and_only_grpo_changes_the_weights(method):
    base = parse(Settings, merged(SMALL, env={"name": "doors"}, train={"iterations": 2}, evaluate={"trials": 4}))
    for flow, settings in zip((train, evaluate), vary(base, VARIANTS[method]), strict=True):
        write_params(settings.model_dump(mode="json"))
        flow()
    run = Path("outputs/train")
    assert (digest_weights(run / "checkpoint") != digest_weights(run / "start")) == (method == "grpo")
    played = sum(len(EPISODES.read(file)) for file in run.glob("rollouts/*/episodes.parquet"))
    assert played == (0 if method in ("react", "reflexion") else 2 * 3 * 4 * 3)
    assert len(read_json(Path("outputs/evaluation/curve.json"))) == 3


@pytest.mark.slow
def test_dvc_runs_the_matrix_and_then_only_the_cells_that_an_edit_changes(tmp_path, prefect_url):
    project = Project(tmp_path / "project", prefect_url).create()
    folder = project.folder / "experiments"
    (project.folder / "small.yaml").write_text(
        json.dumps(merged(SMALL, train={"iterations": 1}, evaluate={"trials": 4}))
    )
    studies = {
        "doors": {"preset": "small.yaml", "changes": {"env": {"name": "doors"}}, "variants": ["mage", "grpo"]},
        "rps": {"preset": "small.yaml", "variants": ["mage"]},
        "kuhn_poker": {
            "preset": "small.yaml",
            "changes": {"env": {"name": "kuhn_poker"}},
            "variants": ["one_opponent"],
        },
    }
    (folder / "matrix.yaml").write_text(json.dumps({"seeds": [0], **studies}))
    project.run("git", "init")
    assert project.run("dvc", "--cd", "experiments", "repro").count("-m experiments.run") == 4
    report = folder / "outputs/report"
    assert "lead" in read_json(report / "results.json")["doors"]["variants"]["grpo"]
    assert "best without memory +0.17, best possible +1.00" in (report / "results.md").read_text()
    assert (report / "results.png").exists()
    assert not (project.folder / "outputs").exists()

    (folder / "variants.yaml").write_text(json.dumps(VARIANTS | {"grpo": VARIANTS["gigpo"]}))
    assert project.run("dvc", "--cd", "experiments", "repro").count("-m experiments.run") == 1


@pytest.mark.parametrize(("baseline", "level"), [("opponent_running", True), ("global", False)])
def test_only_running_statistics_keep_a_scaled_opponents_share_of_the_gradient_level(baseline, level):
    experiment = make_experiment(
        trial={"memory": "history"},
        rollout={"groups": 24, "group_size": 8},
        credit={"baseline": baseline, "divide_by_std": True},
        train={"entropy": 0},
    )
    policy = make_policy()
    steps = play(experiment, policy_player(experiment, policy))[1]

    def share_of_rock(scale):
        scaled = [replace(step, reward=step.reward * (scale if step.opponent == "rock_85" else 1)) for step in steps]
        credited, norms = credit_steps(experiment, scaled, {}), {}
        for name in ("rock_85", "paper_85", "scissors_85"):
            policy.model.zero_grad()
            Learner(policy, experiment.settings.train).accumulate([step for step in credited if step.opponent == name])
            norms[name] = torch.cat([weight.grad.flatten() for weight in policy.trainable().values()]).norm().item()
        return norms["rock_85"] / sum(norms.values())

    plain, scaled = share_of_rock(1), share_of_rock(100)
    print(f"{baseline}: {plain:.3f}, and {scaled:.3f} when scaled")
    assert plain == approx(1 / 3, abs=0.12)
    assert scaled == approx(plain, abs=1e-4) if level else scaled > 0.85
