"""Actions, a game's own metrics and collapse, from play to what is logged and printed."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx
from support import alone, make_setup, play, puppet_player, trials_of

from mage_pipeline.core.types import Episode
from mage_pipeline.evaluation.behaviour import Tallies, strongest_habit
from mage_pipeline.evaluation.results import score
from mage_pipeline.report.findings import Findings
from mage_pipeline.report.metrics import evaluation_metrics
from mage_pipeline.report.progress import IdleWatch
from mage_pipeline.report.text import print_findings
from mage_pipeline.tables import EPISODES, STEPS, save_trials
from mage_pipeline.training.metrics import rollout_metrics

pytestmark = pytest.mark.usefixtures("in_tmp_path")
GAME = """
from mage_pipeline.envs.games.rps import RockPaperScissors

class Game(RockPaperScissors):
    def metrics(self, seat): return {"met rock": self.throws[1 - seat] == "rock", "third": 1 / 3}

class NoChoice(RockPaperScissors):
    def legal_actions(self): return ["paper"]
"""
POOL = {"train": [{"name": "rock_100", "weight": 3}, {"name": "paper_100"}], "heldout": []}


def always_paper(game, population=POOL, style="direct"):
    Path("game.py").write_text(GAME)
    rollout = {"groups": 4, "group_size": 6, "style": style, "max_reply_tokens": 40}
    setup = make_setup(
        env={"name": f"game.py:{game}"}, population=population, trial={"memory": "none"}, rollout=rollout
    )
    reply = " paper" if style == "direct" else "<action>paper</action>"
    return setup, play(setup, puppet_player(setup, lambda _: reply))


def episode(trial, actions, number=0, opponent="a", metrics=None):
    return Episode(0, trial, opponent, 0, number, 0, False, "", "", [0] * len(actions), actions, metrics=metrics)


def test_metrics_and_actions_are_stored_logged_and_printed(tmp_path, capsys):
    setup, played = always_paper("Game")
    save_trials(tmp_path, played.trials, STEPS)
    assert EPISODES.load(tmp_path)[0].metrics == {"met rock": 1, "third": 1 / 3}
    logged = rollout_metrics(alone(setup), played.trials)
    assert (logged["game/met rock/episode_2"], logged["actions/paper/episode_0"]) == (0.75, 1)
    assert "actions/rock/episode_0" not in logged  # Only the opponent played it.

    summary = score(setup.settings, played.trials, played.trials) | {"exploitability": None}
    findings = Findings(setup.settings, summary, {}, {})
    assert evaluation_metrics(findings)["evaluation/trained/train/game/met rock/episode_1"] == approx(0.75)
    print_findings(findings)
    printed = capsys.readouterr().out
    assert re.search(r"plays paper( +100%){3} *\n +met rock( +0\.750){3}", printed)
    assert "collapsed onto one action: 100% of its choices were 'paper'" in printed


def test_opponents_are_weighed_and_a_metric_is_a_mean_over_the_episodes_that_have_it():
    rows = [episode(0, ["x"], metrics={"m": 4}), episode(1, ["x"]), episode(2, ["y"], opponent="b", metrics={"m": 0})]
    assert Tallies(rows).by_episode({"a": 1, "b": 3}) == {0: ({"x": 0.4, "y": 0.6}, {"m": 1})}


def test_free_text_and_long_trials_add_few_metrics():
    setup = make_setup(trial={"episodes": 100})
    rows = [episode(n, [f"offer {n}.{k}", "accept"], k, "rock_85") for n in range(30) for k in range(100)]
    logged = rollout_metrics(alone(setup), trials_of(setup, rows))
    shares = {name: share for name, share in logged.items() if name.startswith("actions/")}
    assert shares == {f"actions/accept/episode_{number}": 0.5 for number in range(0, 100, 11)}


def test_training_warns_of_a_collapse_once_and_again_after_a_recovery(capsys):
    setup, played = always_paper("Game")
    watch, warned = IdleWatch(setup.settings.changed(train={"max_idle_iterations": 99})), []
    for iteration, rocks in enumerate([30, 0, 0, 5, 0, 30, 1], 1):
        steps = [replace(step, answer="rock") if n < rocks else step for n, step in enumerate(played.steps)]
        watch.check(iteration, steps)
        warned += [iteration] * capsys.readouterr().err.count("collapsed onto one action")
    assert warned == [2, 7]
    assert strongest_habit(played.steps[:10]) is None


@pytest.mark.parametrize("style", ["direct", "reasoning"])
def test_a_forced_move_is_no_collapse(style):
    _, played = always_paper("NoChoice", {"train": [{"name": "random"}], "heldout": []}, style)
    assert [step.answer for step in played.steps] == ["paper"] * 72
    assert strongest_habit(played.steps) is None
