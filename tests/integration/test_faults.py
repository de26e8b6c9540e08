"""A user's game or opponent that raises or hangs."""

import json
from pathlib import Path

import pytest
from support import SMALL, command, make_setup, merged, play, puppet_player, write_params

from flows.evaluate import evaluate
from flows.league import league
from flows.train import train
from mage_pipeline.errors import MageError
from mage_pipeline.storage.files import read_json
from mage_pipeline.tables import ADVANTAGES, FAILURES

pytestmark = pytest.mark.usefixtures("in_tmp_path")
GAME = """
import sys, time
from pathlib import Path
from mage_pipeline.envs import Opponent
from mage_pipeline.envs.games.rps import RockPaperScissors

def spin():
    while True:
        try: pass
        except Exception: pass

class Rock(Opponent):
    def act(self, game, rng, earlier):
        return game.at("act", "rock")

class Game(RockPaperScissors):
    opponents = RockPaperScissors.opponents | {{"rock": Rock}}
    calls = 0

    def at(self, where, result):
        if where == "{where}":
            Game.calls += 1
            if {when}:
                return {fault}
        return result

    def reset(self, seed): self.seed = seed; self.at("reset", super().reset(seed))
    def step(self, action): self.at("step", super().step(action))
    def read_action(self, text): return self.at("read_action", super().read_action(text))
    def score(self, seat): return self.at("score", super().score(seat))
    def recap(self, seat): return self.at("recap", super().recap(seat))
    def metrics(self, seat): return self.at("metrics", {{}})
"""
BASE = merged(SMALL, env={"name": "game.py:Game"}, population={"train": [{"name": "rock"}], "heldout": []})


def write_game(where, fault, when):
    Path("game.py").write_text(GAME.format(where=where, fault=fault, when=when))


def play_all(**env):
    setup = make_setup(
        **merged(BASE, env={"timeout": 1, **env}, rollout={"style": "reasoning", "max_reply_tokens": 40})
    )
    return play(setup, puppet_player(setup, lambda _: "<action>paper</action><note>Hm.</note>"))


@pytest.mark.parametrize(
    ("where", "fault", "shown"),
    [
        *((where, "1 / 0", "return 1 / 0") for where in ("reset", "step", "read_action", "score", "recap", "act")),
        ("act", "spin()", "in spin"),
        ("step", "time.sleep(600)", "time.sleep(600)"),
        ("step", "sys.exit(0)", "SystemExit"),
        ("act", "'lizard'", "'lizard', which is not legal"),
        ("score", "float('nan')", "score is nan"),
        ("step", "sys.exit(chr(27) + '[2J')", r"SystemExit: \x1b[2J"),
        ("metrics", "{'luck': None}", "must map names to finite numbers"),
        ("recap", "None", "where a text belongs"),
    ],
)
def test_a_fault_costs_its_own_trial_and_no_other(where, fault, shown, capsys):
    write_game(where, fault, "False")
    whole = play_all()
    write_game(where, fault, f"Game.calls == {1 if 'nan' in fault else 17}")
    kept = play_all()
    [lost] = (failure.trial for failure in kept.failures)
    assert kept.episodes == [episode for episode in whole.episodes if episode.trial != lost] != whole.episodes
    assert kept.steps == [step for step in whole.steps if step.trial != lost]
    warning = capsys.readouterr().err
    assert all(text in warning for text in ("1 of 12 trials failed", "Traceback", shown))


@pytest.mark.parametrize("where", ["read_action", "recap"])
def test_a_failed_trial_keeps_every_prompt_and_reply_up_to_the_failure(where, capsys):
    write_game(where, "1 / 0", "False")
    whole = play_all()
    write_game(where, "1 / 0", "Game.calls == 17")
    [failure] = play_all().failures
    said = [(step.phase, step.prompt, step.reply) for step in whole.steps if step.trial == failure.trial]
    assert [(step["phase"], step["prompt"], step["reply"]) for step in failure.transcript] == said[:3]
    assert "last reply was '<action>paper" in capsys.readouterr().err


def test_past_the_stated_rate_the_run_stops_at_once():
    write_game("act", "1 / 0", "Game.calls <= 3")
    assert len(play_all().episodes) == 3 * 9
    write_game("act", "1 / 0", "True")
    with pytest.raises(MageError, match=r"(?s)4 of 12 trials failed, against rock.*0\.25.*ZeroDivisionError"):
        play_all()
    with pytest.raises(MageError, match="1 of 12"):
        play_all(max_failure_rate=0)


@pytest.mark.usefixtures("connected")
def test_the_flows_go_on_without_the_failed_trials_and_store_their_tracebacks():
    write_game("step", "time.sleep(600) if Game.calls == 40 else 1 / 0", "Game.calls == 40 or Game.calls % 101 == 0")
    write_params(BASE, env={"timeout": 1}, train={"iterations": 2}, evaluate={"trials": 32}, league={"trials": 16})
    for flow in (train, evaluate, league):
        flow()
    folder = Path("outputs/train/rollouts/000001")
    [failure] = FAILURES.read(folder / FAILURES.file)
    assert (failure.episode, "Hang" in failure.traceback) == (1, True)
    assert {step.trial for step in ADVANTAGES.read(folder / ADVANTAGES.file)} == {*range(12)} - {failure.trial}
    assert read_json(folder / "metrics.json")["failed_share"] == 1 / 12
    assert [(step["episode"], step["phase"]) for step in failure.transcript] == [
        (0, "play"),
        (1, "reflect"),
        (1, "play"),
    ]
    lost = len(evaluated := FAILURES.read(Path("outputs/evaluation/trials", FAILURES.file)))
    assert lost
    assert all(len(own.transcript) - 2 * own.episode in (0, 1) for own in evaluated)
    assert read_json(Path("outputs/evaluation/summary.json"))["results"][0]["trials"] == 32 - lost
    assert read_json(Path("outputs/evaluation/controls.json"))["base"]["lead"]
    assert json.loads(command("compare", "outputs", "--json"))["groups"][0]["results"]
    assert [row["broken"] for row in read_json(Path("league/game/table.json"))["entrants"]] == [None] * 3


@pytest.mark.usefixtures("connected")
def test_a_run_that_stopped_plays_its_failed_trials_again():
    write_game("reset", "1 / 0", "Path('broken').exists() and Game.calls % 6 == 0")
    write_params(BASE, train={"iterations": 1})
    Path("broken").touch()
    with pytest.raises(MageError, match="trials failed"):
        train()
    Path("broken").unlink()
    train()
    assert read_json(Path("outputs/train/rollouts/000001/metrics.json"))["failed_share"] == 0


def test_evaluation_stops_rather_than_report_on_an_opponent_that_mostly_fails():
    write_game("act", "1 / 0", "True")
    write_params(BASE, population={"heldout": None})
    assert "4 of 4 trials failed, against rock" in command("eval", "--agent", "random", "--trials", 4, status=1)
