"""The games of OpenSpiel and TextArena work, or are refused for the true reason."""

import sys

import pytest
from support import make_experiment, needs_extra

from mage_pipeline.envs import registry
from mage_pipeline.errors import InputError

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def after(name, *moves, **env):
    needs_extra(name)
    game = make_experiment(env={"name": name, **env}).new_game(0)
    for move in moves:
        game.step(move if isinstance(move, str) else game.action_name(move))
    return game


@pytest.mark.parametrize("name", ["phantom_ttt", "dark_hex", "dark_hex(board_size=4)", "misere(game=dark_hex())"])
def test_a_hidden_attempt_of_the_opponent_leaves_no_trace(name):
    assert after(name, 0, 4).observe(0) == after(name, 0, 0, 4).observe(0) != after(name, 1, 4).observe(0)


def test_a_general_sum_game_gives_no_verdict_and_a_zero_sum_one_does():
    game = after("matrix_pd", "Cooperate", "Defect")
    assert [game.fact(seat) for seat in (0, 1)] == ["I scored 0.", "I scored 10."]
    assert (game.recap(0).splitlines()[-1], game.succeeded(0), game.succeeded(1)) == ("My score was 0.", False, True)
    assert after("matrix_rps", "Rock", "Paper").recap(0).endswith("I lost. My score was -1.")


def test_players_who_share_a_score_succeed_together():
    assert [after("matrix_coordination", 0, second).succeeded(0) for second in (0, 1)] == [True, False]


def test_a_game_that_wraps_another_is_played():
    game = after("repeated_game(stage_game=matrix_pd(),num_repetitions=2)", 0, 0, 0, 0)
    assert (game.to_move(), game.score(0)) == (None, 10)


@pytest.mark.parametrize(
    ("name", "move"), [("Countdown-v0", "[0 1 +]"), ("Cryptarithm-v0", "[S 9]"), ("Slitherlink-v0", "[h 0 0]")]
)
def test_games_that_garble_a_players_message_show_the_move(name, move):
    game = after(name, move)
    assert f"\nI: {move}" in game.observe(0)
    assert move in game.recap(0)


@pytest.mark.parametrize(
    ("name", "arguments", "turns"),
    [("TowerOfHanoi-v0", {"num_disks": 5, "max_turns": 62}, 124), ("Othello-v0-huge", {}, None)],
)
def test_the_turns_follow_the_games_own_limit(name, arguments, turns):
    needs_extra(name)
    assert make_experiment(env={"name": name, "options": {"arguments": arguments}}).settings.env.max_turns == turns


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"name": "Bandit-v0-hard"}, "broken in TextArena: it pays the regret"),
        ({"name": "Debate-v0"}, "cannot start Debate-v0: ValueError: OpenRouter API key not found"),
        ({"name": "UsedCarNegotiation-v0"}, "cannot start .*FileNotFoundError"),
        ({"name": "Taboo-v0"}, "one or two players: .*at least 4 players"),
        ({"name": "TicTacToe-v0", "options": {"arguments": {"size": 4}}}, "unexpected keyword argument 'size'"),
        *[({"name": "Chess-v0"}, "needs Python 3.12")] * (sys.version_info < (3, 12)),
    ],
)
def test_a_refusal_gives_the_true_reason(monkeypatch, env, reason):
    needs_extra(env["name"])
    monkeypatch.delenv("OPENROUTER_API_KEY", raising=False)
    with pytest.raises(InputError, match=reason):
        make_experiment(env=env)


def test_without_textarena_the_advice_fits_a_project_with_no_makefile(monkeypatch):
    monkeypatch.setattr(registry, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"Gymnasium's are not supported\. If it is TextArena's, .*pip install"):
        make_experiment(env={"name": "FrozenLake-v1"})
