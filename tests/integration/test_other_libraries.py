"""The environments of Gymnasium, PettingZoo and GEM."""

import re
import shutil
from pathlib import Path

import pytest
from support import ROOT, PlainRun, make_experiment, play, puppet_player

from mage_pipeline.envs.conformance import check_game
from mage_pipeline.errors import InputError
from mage_pipeline.rollout.experiment import load_experiment
from mage_pipeline.runtime.fingerprint import fingerprint

pytestmark = [pytest.mark.extra, pytest.mark.usefixtures("in_tmp_path")]
SECTION = (ROOT / "docs/environments.md").read_text().partition("These pass `check-env`")[2].partition("\n\n")[0]


def load(name, **options):
    return make_experiment(env={"name": name, "options": options})


@pytest.mark.parametrize("name", re.findall(r"`(\w+:\S+)`", SECTION))
def test_the_games_that_the_manual_lists_pass_the_checks(name):
    game = load(name).game
    assert {reason or status for _, status, reason in check_game(game, [*game.opponents], seeds=1)} == {"ok"}


def test_a_rendering_keeps_what_its_colours_say_and_a_mask_limits_the_actions():
    lake = load("gymnasium:FrozenLake-v1", arguments={"is_slippery": False}, actions=["L", "D", "R", "U"]).game.start(0)
    for action in "DDRDRR":
        lake.step(action)
    assert lake.observe(0).endswith("FFFH\nHFF[red G]")
    assert (lake.to_move(), lake.score(0), lake.succeeded(0)) == (None, 1, True)
    assert len(load("gymnasium:Taxi-v4").game.start(0).legal_actions()) < 6


def test_each_seat_gets_its_own_view_mask_and_score():
    board = load("pettingzoo:tictactoe_v3").game.start(0)
    board.step("4")
    assert [board.observe(seat) for seat in (0, 1)] == [
        "I am player_1.\nOnes at 1,1,0",
        "I am player_2.\nOnes at 1,1,1",
    ]
    assert "4" not in board.legal_actions()
    for action in "0315":
        board.step(action)
    assert (board.to_move(), board.score(0), board.score(1)) == (None, 1, -1)


def test_a_text_environment_is_shown_as_a_conversation():
    game = load("gem:game:GuessTheNumber-v0-easy").game.start(1)
    game.step(guess := rf"\boxed{{{1 + (game.env.game_number == 1)}}}")
    assert re.search(rf"(?s)^You are playing.*\nI: {re.escape(guess)}\nAt turn 1, .*next guess\.$", game.observe(0))


def test_stalling_does_not_pay_where_moves_cost():
    experiment = make_experiment(
        env={"name": "gymnasium:CliffWalking-v1", "max_turns": 2}, trial={"episodes": 1}, rollout={"style": "reasoning"}
    )
    assert (
        max(episode.reward for episode in play(experiment, puppet_player(experiment, lambda _: "no")).episodes) <= -200
    )


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("gymnasium:Pendulum-v1", {}, "only discrete ones and text"),
        ("pettingzoo:go_v6", {}, "6,137 numbers.*env.options.text"),
        ("pettingzoo:hanabi_v5", {"arguments": {"players": 3}}, "for 3 players"),
        ("gymnasium:Blackjack-v1", {"text": "render"}, "no rendering in text"),
        ("gymnasium:Blackjack-v1", {"actions": ["stick"]}, "it has 2 actions"),
        ("gymnasium:FrozenLak-v1", {}, "Did you mean.*FrozenLake"),
    ],
)
def test_what_cannot_be_played_is_refused_with_the_reason(name, options, reason):
    with pytest.raises(InputError, match=reason):
        load(name, **options)


def test_the_example_trains_on_other_maps_than_it_is_judged_on_and_an_edit_to_it_counts():
    for name in ("frozen_lake.py", "frozen_lake.yaml"):
        shutil.copy(ROOT / "examples" / name, name)
    experiment = load_experiment("frozen_lake.yaml", overrides={"rollout.groups": 4})
    even, odd = (
        {experiment.game.start(2 * n + last).env.unwrapped.desc.tobytes() for n in range(300)} for last in (0, 1)
    )
    assert len(even) > 200 and not even & odd
    assert PlainRun(experiment).train().rollouts.steps[0].prompt == "FrozenLake.\n0,0\nI play"
    before = fingerprint(experiment, "train")
    Path("frozen_lake.py").write_text(Path("frozen_lake.py").read_text().replace("{},{}", "{}/{}"))
    edited = load_experiment("frozen_lake.yaml", overrides={"rollout.groups": 4})
    assert (fingerprint(edited, "train") != before, edited.game.start(0).observe(0)) == (True, "0/0")
