"""The baselines, and the matrix that compares them."""

import json
from pathlib import Path

import pytest
from pytest import approx
from support import ROOT, command, evaluated, train_plainly, write_params

from experiments.axelrod import draw
from experiments.cells import read_cells
from flows.evaluate import evaluate
from flows.train import train
from mage_pipeline.config.params import read_yaml
from mage_pipeline.experiment.loading import resolve
from mage_pipeline.pipeline.matrix import vary
from mage_pipeline.report.findings import read_findings
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.tables import EPISODES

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
    assert sorted(study for study, *_ in budgets) == ["dilemma", "doors", "kuhn_poker"]


@pytest.mark.extra
@pytest.mark.usefixtures("connected")
def test_the_readmes_figure_names_the_librarys_yardsticks():
    pool = [{"name": name, "kind": "axelrod", "options": {"strategy": name}} for name in ("Cooperator", "Defector")]
    write_params(
        env={"name": "prisoners_dilemma", "options": {"rounds": 2}},
        population={"train": [{"name": "random"}], "heldout": pool},
        train={"iterations": 1},
        evaluate={"trials": 2},
    )
    train()
    evaluate()
    [run] = read_findings(Path("outputs/evaluation"))
    [axes] = draw([run, run]).axes
    texts = {text.get_text() for text in axes.texts}
    assert "3.00  ceiling: each opponent known" in texts  # Two defections earn 5 against one, and 1 against the other.
    for agent, label in (("trained", "the agent, with its own notes"), ("swapped", "with notes on another opponent")):
        assert f"{run.rows(agent, 'heldout')[-1]['reward']:.2f}  {label}" in texts


@pytest.mark.usefixtures("tracked")
@pytest.mark.parametrize("method", ["react", "reflexion", "memento", "grpo"])
def test_each_baseline_is_trained_and_evaluated_and_only_grpo_changes_the_weights(method):
    write_params(env={"name": "doors"}, train={"iterations": 1}, evaluate={"trials": 4})
    trained, judged = vary(Path("params.yaml"), {}, VARIANTS[method])
    write_params(trained.model_dump(mode="json"))
    train_plainly()
    run = Path("outputs/train")
    assert (Checkpoint(run / "checkpoint").digest_weights() != Checkpoint(run / "start").digest_weights()) == (
        method == "grpo"
    )
    played = sum(len(EPISODES.read(file)) for file in run.glob("rollouts/*/episodes.parquet"))
    assert played == (0 if method in ("react", "reflexion") else 3 * 4 * 3)
    assert {row["episode"] for row in evaluated(resolve(judged), run / "checkpoint")["results"]} == {0, 1, 2}
