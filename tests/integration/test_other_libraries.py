"""The environments of Gymnasium, PettingZoo and GEM."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support import ROOT, PlainRun, command, make_experiment, play, puppet_player, write_params

from mage_pipeline.envs.conformance import check_game
from mage_pipeline.errors import InputError
from mage_pipeline.experiment.loading import load_experiment
from mage_pipeline.pipeline.fingerprint import fingerprint

pytestmark = [pytest.mark.extra, pytest.mark.usefixtures("in_tmp_path")]
SECTION = (ROOT / "docs/environments.md").read_text().partition("These pass `check-env`")[2].partition("\n\n")[0]

OWN = """
import gymnasium, pettingzoo
from gymnasium.spaces import Discrete

class Vault(gymnasium.Env):
    action_space, observation_space = Discrete(3), Discrete(9)

    def __init__(self, says_success=False):
        self.says_success = says_success

    def action_masks(self):
        return [True, False, True]

    def reset(self, seed=None, options=None):
        self.steps = 0
        return 7, {}

    def step(self, action):
        self.steps += 1
        return self.steps, 1.0, self.steps == 2, False, {"is_success": action == 2} if self.says_success else {}

gymnasium.register("OwnVault-v0", Vault)

class Harvest(pettingzoo.ParallelEnv):
    metadata, possible_agents, render_mode = {"name": "harvest"}, ["brief", "long"], None
    action_space = observation_space = lambda self, agent, space=Discrete(4): space

    def reset(self, seed=None, options=None):
        self.agents, self.days = [*self.possible_agents], 0
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.days += 1
        done = {agent: agent == "brief" or self.days == 3 for agent in actions}
        self.agents = [agent for agent in actions if not done[agent]]
        infos = {agent: {} for agent in actions}
        return dict.fromkeys(actions, self.days), dict(actions), done, dict.fromkeys(actions, False), infos
"""


def load(name, **options):
    return make_experiment(env={"name": name, "options": options})


@pytest.mark.parametrize("name", re.findall(r"`(\w+:\S+)`", SECTION))
def test_the_games_that_the_manual_lists_pass_the_checks(name):
    game = load(name).setup().game
    assert {reason or status for _, status, reason in check_game(game, [*game.opponents], seeds=1)} == {"ok"}


def test_a_rendering_keeps_what_its_colours_say_and_a_mask_limits_the_actions():
    lake = (
        load("gymnasium:FrozenLake-v1", arguments={"is_slippery": False}, actions=["L", "D", "R", "U"])
        .setup()
        .game.start(0)
    )
    for action in "DDRDRR":
        lake.step(action)
    assert lake.observe(0).endswith("FFFH\nHFF[red G]")
    assert (lake.to_move(), lake.score(0), lake.succeeded(0)) == (None, 1, True)
    assert len(load("gymnasium:Taxi-v4").setup().game.start(0).legal_actions()) < 6


def test_each_seat_gets_its_own_view_mask_and_score():
    board = load("pettingzoo:tictactoe_v3").setup().game.start(0)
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
    game = load("gem:game:GuessTheNumber-v0-easy").setup().game.start(1)
    game.step(guess := rf"\boxed{{{1 + (game.env.game_number == 1)}}}")
    assert re.search(rf"(?s)^You are playing.*\nI: {re.escape(guess)}\nAt turn 1, .*next guess\.$", game.observe(0))


def test_stalling_does_not_pay_where_moves_cost():
    experiment = make_experiment(
        env={"name": "gymnasium:CliffWalking-v1", "max_turns": 2}, trial={"episodes": 1}, rollout={"style": "reasoning"}
    )
    assert (
        max(
            episode.reward
            for episode in play(experiment.setup(), puppet_player(experiment.setup(), lambda _: "no")).episodes
        )
        <= -200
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
        {experiment.setup().game.start(2 * n + last).env.unwrapped.desc.tobytes() for n in range(300)}
        for last in (0, 1)
    )
    assert len(even) > 200 and not even & odd
    assert PlainRun(experiment).train().played.steps[0].prompt == "FrozenLake.\n0,0\nI play"
    before = fingerprint(experiment, "train")
    Path("frozen_lake.py").write_text(Path("frozen_lake.py").read_text().replace("{},{}", "{}/{}"))
    edited = load_experiment("frozen_lake.yaml", overrides={"rollout.groups": 4})
    assert (fingerprint(edited, "train") != before, edited.setup().game.start(0).observe(0)) == (True, "0/0")


def finish(game, choose):
    while game.to_move() is not None:
        game.step(choose(game))
    return game


def test_a_success_is_what_the_games_authors_call_one():
    def balance(game):
        _, _, angle, spin = game.env.unwrapped.state
        return str(int(angle + spin > 0))

    pole = load("gymnasium:CartPole-v1", arguments={"max_episode_steps": 60}).setup().game
    dropped, balanced = finish(pole.start(0), lambda _: "0"), finish(pole.start(0), balance)
    assert (dropped.succeeded(0), balanced.succeeded(0), balanced.score(0)) == (False, True, 60)
    way = iter("0" + "1" * 11 + "2")
    cliff = finish(load("gymnasium:CliffWalking-v1").setup().game.start(0), lambda _: next(way))
    assert (cliff.score(0), cliff.succeeded(0)) == (-13, True)
    cards = finish(load("pettingzoo:hanabi_v5").setup().game.start(0), lambda game: game.legal_actions()[0])
    assert (cards.succeeded(0), cards.succeeded(1)) == (False, False)


@pytest.mark.parametrize(("last", "earned", "forfeits"), [("<action>0</action>", 3, None), ("no", 2, 0)])
def test_a_limit_on_turns_keeps_what_was_earned(last, earned, forfeits):
    experiment = make_experiment(
        env={"name": "gymnasium:CartPole-v1", "max_turns": 3},
        trial={"episodes": 1},
        rollout={"style": "reasoning", "groups": 1, "max_reply_tokens": 40},
    )
    replies = iter(["<action>0</action>"] * 8 + [last] * 4)  # Three turns of four trials.
    player = puppet_player(experiment.setup(), lambda _: next(replies))
    assert {(row.reward, row.out_of_turns) for row in play(experiment.setup(), player).episodes} == {(earned, forfeits)}


@pytest.mark.parametrize(
    "name", ["gymnasium:own.py:Vault", "gymnasium:own.py:OwnVault-v0", "gymnasium:own:OwnVault-v0"]
)
def test_an_environment_of_ones_own_opens_by_name_with_its_mask_and_an_edit_to_it_counts(name, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("own.py").write_text(OWN)
    assert "tasks" in command("envs", name)
    assert command("check-env", name).split().count("ok") == 6
    before = fingerprint(experiment := load(name), "train")
    game = experiment.setup().game.start(0)
    assert [*game.legal_actions()] == ["0", "2"]
    game.step("2")
    assert game.observe(0) == "7\nI: 2\n1"
    Path("own.py").write_text(OWN.replace("1.0", "5.0"))
    edited = load(name)
    assert (fingerprint(edited, "train") != before, finish(edited.setup().game.start(0), lambda _: "0").score(0)) == (
        True,
        10,
    )


def test_where_success_is_not_known_none_is_reported_and_what_needs_it_is_refused():
    def success(**arguments):
        write_params(env={"name": "gymnasium:own.py:Vault", "options": {"arguments": arguments}})
        row = json.loads(command("eval", "--agent", "random", "--trials", 40, "--json"))["results"][0]
        return row["reward"], row["success"] and round(row["success"] * 2) / 2, row["pass_at_k"] is None

    Path("own.py").write_text(OWN)
    assert (success(says_success=True), success()) == ((2, 0.5, False), (2, None, True))
    assert "+2.00" in command("eval", "--agent", "random", "--trials", 4)
    with pytest.raises(InputError, match=r"stop_on_success: .* does not say what a success is"):
        make_experiment(env={"name": "gymnasium:own.py:Vault"}, trial={"stop_on_success": True})


def test_one_agent_plays_on_after_the_other_is_done():
    Path("own.py").write_text(OWN)
    game = finish(load("pettingzoo:own.py:Harvest").setup().game.start(0), lambda _: "2")
    assert ([move.seat for move in game.moves], game.score(0), game.score(1)) == ([0, 1, 1, 1], 2, 6)


def test_a_record_keeps_each_move_of_the_opponent():
    def record(theirs):
        moves = iter(move for own in theirs for move in ("0", own))
        game = load("pettingzoo:rps_v2", arguments={"max_cycles": 4}).setup().game.start(0)
        return finish(game, lambda _: next(moves)).recap(0)

    assert len({record(theirs) for theirs in ("1200", "2100", "1020", "0120")}) == 4
