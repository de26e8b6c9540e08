"""Games are played to their end, and what is said of their result is true."""

from pathlib import Path

import pytest
from support import command, evaluated, make_experiment, play, puppet_player, write_params

from mage_pipeline.core import match
from mage_pipeline.errors import InputError
from mage_pipeline.training.metrics import rollout_metrics

pytestmark = pytest.mark.usefixtures("in_tmp_path")

# Each gift costs the giver nothing and pays the other 2. Keeping pays 1.
GAME = """
from mage_pipeline.config import OpponentConfig, Section
from mage_pipeline.envs import Environment, Opponent

class Always(Opponent):
    move: str
    def act(self, game, rng, earlier): return self.move

class Gifts(Environment):
    class Options(Section):
        rounds: int = 40
    title = rules = "Give or keep."
    opponents = {"giver": Always(move="give"), "keeper": Always(move="keep")}
    train_pool = [OpponentConfig(name="giver"), OpponentConfig(name="keeper")]
    def reset(self, seed): self.moves = []
    def to_move(self): return len(self.moves) % 2 if len(self.moves) < 2 * self.options.rounds else None
    def observe(self, seat): return ""
    def legal_actions(self): return ["give", "keep"]
    def step(self, action): self.moves.append(action)
    def score(self, seat): return 1 + self.moves[seat::2].count("keep") + 2 * self.moves[1 - seat :: 2].count("give")
    def recap(self, seat): return "Done."
"""


def gifts(env=(), **sections):
    Path("game.py").write_text(GAME)
    small = {"trial": {"episodes": 1}, "evaluate": {"trials": 2}}
    return make_experiment(env={"name": "game.py:Gifts", **dict(env)}, **small | sections)


def results(agent, **env):
    return {row["opponent"]: row for row in evaluated(gifts(env), agent)["results"]}


def test_a_game_with_no_limit_is_played_to_its_end():
    row = results("keeper")["giver"]
    assert (row["reward"], row["forfeit"]) == (1 + 40 * 3, 0)


def test_a_limit_that_cuts_the_game_shows_as_forfeits():
    assert results("keeper", max_turns=10)["all"]["forfeit"] == 1
    write_params(env={"name": "game.py:Gifts", "max_turns": 10})
    assert "ran out of turns in 100.0%" in command("eval", "--agent", "keeper", "--trials", 2)


def test_a_game_that_does_not_end_stops_the_run(monkeypatch):
    monkeypatch.setattr(match, "ENDLESS", 30)
    with pytest.raises(InputError, match=r"env\.max_turns: the game had not ended after 30 turns"):
        results("keeper")


@pytest.mark.parametrize(("invalid", "forfeits"), [(9, 0), (10, 1)])
def test_with_no_limit_only_a_run_of_invalid_replies_forfeits(invalid, forfeits):
    rollout = {"style": "reasoning", "max_reply_tokens": 40, "groups": 1, "group_size": 2}
    experiment, replies = gifts({"options": {"rounds": 3}}, rollout=rollout), iter(range(999))
    agent = puppet_player(
        experiment.setup(), lambda _: "Hm" if next(replies) // 2 % (invalid + 1) < invalid else "<action>keep</action>"
    )
    played = play(experiment.setup(), agent)
    assert rollout_metrics(experiment, played.trials)["forfeit_share"] == forfeits


def test_a_win_is_a_higher_score_than_the_opponents_and_not_a_positive_one():
    def shares(row):
        return row["success"], row["draw"], row["loss"]

    exploited, level = map(results("giver").get, ("keeper", "giver"))
    assert (exploited["reward"], shares(exploited), shares(level)) == (1, (0, 0, 1), (0, 1, 0))
    assert shares(results("keeper")["giver"]) == (1, 0, 0)
