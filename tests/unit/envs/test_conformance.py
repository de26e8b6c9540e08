"""`mage-pipeline envs` and `check-env`: our games pass, and each check catches its fault."""

import json
from pathlib import Path

import pytest
from support import BARGAINING, NEGOTIATION, case, command, make_setup
from typer.testing import CliRunner

from mage_pipeline.cli import app
from mage_pipeline.envs.registry import BUILT_IN

pytestmark = pytest.mark.usefixtures("in_tmp_path")
GAME = """
import random, signal, time
from mage_pipeline.envs import Environment

class Sound(Environment):
    seats, title, rules = 1, "Count.", "Add up to ten."
    def reset(self, seed): self.total = random.Random(seed).randrange(5)
    def to_move(self): return 0 if self.total < 10 else None
    def observe(self, seat): return str(self.total)
    def legal_actions(self): return ["1", "2"]
    def step(self, action): self.total += int(action)
    def score(self, seat): return float(self.total == 10)
    def recap(self, seat): return "Done."

class Game(Sound):
    {}
"""


@pytest.mark.parametrize(
    "game",
    [
        pytest.param(game, marks=pytest.mark.slow) if game == "roshambo" else case(game)
        for game in (*BUILT_IN, NEGOTIATION, BARGAINING, "TicTacToe-v0", "GuessTheNumber-v0", "KuhnPoker-v0")
    ],
)
def test_our_games_pass(game):
    seeds = 1 if game in ("alfworld", "roshambo") else 4
    assert command("check-env", game, "--seeds", seeds).split().count("ok") == 6


@pytest.mark.parametrize(
    ("fault", "check", "reason"),
    [
        ("def reset(self, seed): self.total = random.randrange(-99, 5)", "same seed same game", "Random(seed)"),
        (
            "def reset(self, seed): random.seed(seed); self.total = 0\n"
            "    def step(self, action): self.total += random.randint(1, 3)",
            "same seed same game",
            "share no state",
        ),
        ("def reset(self, seed): self.total = getattr(self, 'total', 0)", "replays start alike", "left something"),
        ("def read_action(self, text): return '1'", "listed actions are legal", "'2' is listed"),
        ("def legal_actions(self): return ['1', 'two']", "listed actions are legal", "invalid literal"),
        ("def to_move(self): return 0", "episodes end", "had not ended"),
        ("max_turns = 3", "episodes end", "legal play ran out of its 3 turns"),
        ("def recap(self, seat): pass", "episodes end", "recap() gave no text"),
        ("def score(self, seat): return float('inf') if self.total > 9 else 0", "rewards are finite", "inf"),
        ("def metrics(self, seat): return {'luck': float('nan')}", "rewards are finite", "must map names to finite"),
        ("def metrics(self, seat): return {'luck': '3'}", "rewards are finite", "must map names to finite"),
        ("def metrics(self, seat): return {str(n): n for n in range(13)}", "rewards are finite", "gave 13 figures"),
        ("def metrics(self, seat): return {'luck': random.random()}", "same seed same game", "Random(seed)"),
        ("def read_action(self, text): return text.split()[0]", "random text never crashes it", "Traceback"),
        ("def step(self, action): time.sleep(60)", "episodes end", "no answer within env.timeout"),
    ],
)
def test_each_fault_is_caught(monkeypatch, fault, check, reason):
    monkeypatch.setattr("mage_pipeline.envs.conformance.ENDLESS", 100)
    Path("game.py").write_text(GAME.format(fault))
    Path("params.yaml").write_text(f"env: {{name: 'game.py:Game', timeout: {0.1 if 'sleep' in fault else 60}}}")
    result = CliRunner().invoke(app, ["check-env", "--seeds", "3"])
    assert result.exit_code == 1
    assert reason in result.stdout.partition(f"FAILED  {check}")[2].partition("\nFAILED")[0]


@pytest.mark.parametrize("sound", ["max_turns, can_run_out = 3, True", "max_turns = 10"])
def test_what_only_looks_like_a_fault_passes(sound):
    Path("game.py").write_text(GAME.format(sound))
    Path("params.yaml").write_text("env: {name: 'game.py:Game'}")
    assert command("check-env", "--seeds", 1).split().count("ok") == 6


def test_the_time_limit_starts_anew_with_each_move():
    """Each move uses up half of the limit, by setting the alarm forward, and checks that it had more than that left."""
    Path("game.py").write_text(
        GAME.format(
            "def step(self, action):\n"
            "        assert signal.setitimer(signal.ITIMER_REAL, 300)[0] > 300\n"
            "        self.total += int(action)"
        )
    )
    Path("params.yaml").write_text("env: {name: 'game.py:Game', timeout: 600}")
    assert command("check-env", "--seeds", 1).split().count("ok") == 6


def test_the_list_names_opponents_and_options():
    listed = command("envs")
    assert all(text in listed for text in ("sokoban, for one", "three_boxes", "reveal_cards=false", "leduc_poker"))
    assert "firm: greed=30, step=0" in command("envs", NEGOTIATION)
    assert json.loads(command("envs", "connect_four", "--json"))["games"][0]["heldout"] == ["mcts_1000"]
    assert "Did you mean 'sokoban'?" in command("envs", "sokobam", status=2)


def test_a_package_offers_a_game_by_entry_point_and_an_edit_changes_its_digest(monkeypatch):
    Path("counting.py").write_text(GAME.format("pass"))
    Path("counting-1.dist-info").mkdir()
    Path("counting-1.dist-info/METADATA").write_text("Name: counting\nVersion: 1\n")
    Path("counting-1.dist-info/entry_points.txt").write_text("[mage_pipeline.envs]\ncount = counting:Game\n")
    monkeypatch.syspath_prepend(Path.cwd())
    assert "count, for one" in command("envs")
    before = make_setup(env={"name": "count"}).digests
    Path("counting.py").write_text(GAME.format("max_turns = 3"))
    assert make_setup(env={"name": "count"}).digests != before
