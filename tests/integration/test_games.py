"""Every game and preset, through iterations with no Prefect and then an evaluation."""

import pytest
from pytest import approx
from support import GAMES, ROOT, PlainRun, case, evaluated, make_experiment

from mage_pipeline.config.params import read_params
from mage_pipeline.envs.seeds import episode_seed
from mage_pipeline.experiment.loading import resolve
from mage_pipeline.report.findings import Findings
from mage_pipeline.report.wording import reward_sheet

pytestmark = pytest.mark.usefixtures("in_tmp_path")

LONG = ("connect_four", "matrix_game", "prisoners_dilemma", "roshambo", "TicTacToe-v0")
"""These cannot end within three turns, and an unfinished game gives no note to learn from."""


def assert_replays(trial, setup):
    """The game itself, given the recorded moves, shows what the agent was shown and pays what it was paid."""
    matchup = trial.matchup
    assert len(trial.agent.episodes) == 2
    for episode in trial.agent.episodes:
        steps = [step for step in trial.agent.steps if (step.episode, step.phase) == (episode.episode, "play")]
        answered = iter(step for step in steps if step.answer is not None)
        seed = episode_seed(matchup.world_seed, episode.episode if setup.game.redeal else 0)
        game = setup.game.start(seed, matchup.opponent if len(trial.seats) == 1 else None)
        for mover, action in zip(episode.movers, episode.actions, strict=True):
            assert game.to_move() == mover
            if mover == matchup.seat:
                step = next(answered)
                assert (step.answer, game.observe(mover) in step.prompt) == (action, True)
            game.step(action)
        forfeit = {None: 0, matchup.seat: 1, 1 - matchup.seat: -1}[episode.out_of_turns] * game.forfeit_reward
        assert episode.reward == approx(game.score(matchup.seat) + forfeit)
        if steps:
            assert sum(step.reward for step in steps) == approx(setup.settings.env.reward_scale * episode.reward)


@pytest.mark.parametrize("game", [case(game) for game in GAMES])
def test_every_game_trains_and_is_evaluated(game):
    experiment = make_experiment(
        env={"name": game, "max_turns": 3},
        trial={"episodes": 2},
        rollout={"groups": 2, "group_size": 2},
        warmup={"steps": int(game not in LONG), "trials": 2},
        evaluate={"trials": 2},
    )
    run = PlainRun(experiment)
    start = run.checkpoint.digest_weights()
    run.train()
    assert run.metrics["failed_share"] == run.metrics["overflow_share"] == 0
    assert run.metrics["sampler_mismatch"] < 1e-3
    assert run.checkpoint.digest_weights() != start
    for trial in run.played.trials:
        assert_replays(trial, experiment.setup())

    summary, pools = evaluated(experiment, run.checkpoint), experiment.settings.population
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
