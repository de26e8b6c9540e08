"""Every game and preset, through iterations with no Prefect and then an evaluation."""

import pytest
from support import GAMES, ROOT, PlainRun, case, make_experiment

from mage_pipeline.config.params import read_params
from mage_pipeline.evaluation.evaluate import evaluate_agent
from mage_pipeline.report.findings import Findings
from mage_pipeline.report.wording import reward_sheet
from mage_pipeline.rollout.experiment import resolve

pytestmark = pytest.mark.usefixtures("in_tmp_path")

LONG = ("connect_four", "matrix_game", "prisoners_dilemma", "roshambo", "TicTacToe-v0")
"""These cannot end within three turns, and an unfinished game gives no note to learn from."""


@pytest.mark.parametrize("game", [case(game) for game in GAMES])
def test_every_game_trains_and_is_evaluated(game):
    experiment = make_experiment(
        env={"name": game, "max_turns": 3},
        trial={"episodes": 2},
        rollout={"groups": 2, "group_size": 2},
        warmup={"steps": int(game not in LONG), "trials": 2},
        evaluate={"trials": 2},
    )
    run = PlainRun(experiment).train()
    assert run.metrics["tokens/trained"] == run.metrics["tokens/sampled"] > 0
    assert run.metrics["failed_share"] == run.metrics["overflow_share"] == 0
    summary, pools = evaluate_agent(experiment, str(run.checkpoint)), experiment.settings.population
    opponents = {"all", *(entry.name for entry in pools.train + pools.heldout)}
    assert {row["opponent"] for row in summary["results"]} == opponents
    findings = Findings(experiment.settings, summary, {}, {})
    assert all(reward_sheet(findings, split).rows for split in findings.splits)


@pytest.mark.parametrize("preset", [case(file.name) for file in sorted(ROOT.glob("presets/[gp]*-*.yaml"))])
def test_each_large_preset_trains_when_shrunk_to_a_tiny_model(preset):
    settings = read_params(ROOT / "presets" / preset).changed(
        model={"name": "tiny-qwen3", "device": "cpu", "dtype": "bfloat16"},
        env={"max_turns": 2, "options": {}},
        trial={"episodes": 2},
        rollout={"groups": 1, "group_size": 2, "max_reply_tokens": 6},
        ray={"address": None},
        train={"processes": 1},
    )
    metrics = PlainRun(resolve(settings)).train().metrics
    assert metrics["tokens/trained"] == metrics["tokens/sampled"] > 0
    assert metrics["sampler_gap"] < 0.05
    assert metrics["grad_norm"] > 0
