"""TextArena's games work, or are refused for the true reason."""

import sys

import pytest
from support import make_setup

from mage_pipeline.errors import InputError

pytestmark = [pytest.mark.extra, pytest.mark.usefixtures("in_tmp_path")]


@pytest.mark.parametrize(
    ("name", "move"), [("Countdown-v0", "[0 1 +]"), ("Cryptarithm-v0", "[S 9]"), ("Slitherlink-v0", "[h 0 0]")]
)
def test_games_that_garble_a_players_message_show_the_move(name, move):
    game = make_setup(env={"name": name}).game.start(0)
    game.step(move)
    assert f"\nI: {move}" in game.observe(0)
    assert move in game.recap(0)


@pytest.mark.parametrize(
    ("name", "arguments", "turns"),
    [("TowerOfHanoi-v0", {"num_disks": 5, "max_turns": 62}, 124), ("Othello-v0-huge", {}, None)],
)
def test_the_turns_follow_the_games_own_limit(name, arguments, turns):
    assert make_setup(env={"name": name, "options": {"arguments": arguments}}).settings.env.max_turns == turns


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
    monkeypatch.delenv("OPENROUTER_API_KEY", raising=False)
    with pytest.raises(InputError, match=reason):
        make_setup(env=env)
