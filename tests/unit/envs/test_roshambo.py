"""Long rock-paper-scissors: its rules, what it shows, and its opponents."""

from itertools import cycle
from pathlib import Path
from random import Random
from statistics import mean

import pytest
from support import ROOT, make_experiment, make_setup

from experiments.roshambo import figures
from mage_pipeline.envs.games.roshambo import BOTS, FAMILIES, BestResponse, Bot, Generated, Roshambo
from mage_pipeline.envs.games.rps import THROWS
from mage_pipeline.errors import InputError
from mage_pipeline.experiment.loading import load_experiment
from mage_pipeline.storage.files import FORMAT, write_json

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def start(seed=1, **options):
    game = Roshambo(Roshambo.Options(**options))
    game.reset(seed)
    return game


def throw(game, first, second, times=1):
    for _ in range(times):
        game.step(first)
        game.step(second)


def match(game, opponent, choose, seat=0):
    """Yields after each move. `choose(rng)` throws for the seat."""
    rng = Random(game.seed)
    while (mover := game.to_move()) is not None:
        game.step(choose(rng) if mover == seat else opponent.act(game, rng, []))
        yield


def test_the_score_is_per_throw_and_is_paid_as_the_match_goes():
    game = start(throws=4)
    throw(game, "paper", "rock", 2)
    assert (game.score(0), game.score(1), game.to_move()) == (0.5, -0.5, 0)
    throw(game, "paper", "scissors")
    throw(game, "rock", "rock")
    assert (game.score(0), game.to_move()) == (0.25, None)
    assert game.recap(1) == "My score was -1 after 4 throws. I lost."
    assert (game.fact(0), game.fact(1)) == ("rock.", "paper.")


def test_only_training_matches_are_shortened():
    assert [start(seed, training_throws=8).rounds for seed in (2, 3)] == [8, 1000]
    assert start(2).rounds == 1000
    with pytest.raises(InputError, match=r"env\.options\.throws"):
        make_experiment(env={"name": "roshambo", "options": {"throws": 1001}})


def test_the_second_seat_does_not_see_the_throw_that_it_answers():
    game = start()
    throw(game, "rock", "scissors")
    before = game.observe(1)
    game.step("paper")
    assert game.observe(1) == before == "Throws SR"
    assert game.throws == ([0], [2])


def test_each_throw_is_shown_beside_the_one_before():
    game = start()
    for first, second in (("rock", "paper"), ("scissors", "rock"), ("paper", "paper")):
        throw(game, first, second)
    assert [game.observe(seat) for seat in (0, 1)] == ["Throws RP RP>SR SR>PP", "Throws PR PR>RS RS>PP"]


def test_the_window_moves_in_blocks_and_the_standing_covers_the_whole_match():
    game, seen = start(recall=4), []
    for _ in range(13):
        seen.append(game.observe(0).split())
        throw(game, "rock", "paper")
    assert [sum("RP" in word for word in words) for words in seen] == [0, 1, 2, 3, 4, 5, 6, 7, 4, 5, 6, 7, 4]
    assert [words[-1] == "Behind" for words in seen] == [False] * 10 + [True] * 3
    assert "Behind" not in game.observe(1)


def test_the_teacher_throws_at_random_once_it_is_behind():
    game, rock = start(), Bot(name="rockbot")

    def answers():
        return {BestResponse().answer(game, rock, Random(seed), []) for seed in range(20)}

    throw(game, "scissors", "rock", 9)
    assert answers() == {"paper"}
    throw(game, "scissors", "rock")
    assert answers() == {*THROWS}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_trial_meets_another_member_and_the_teacher_beats_them(family):
    def play(trial, seat):
        game, member = start(throws=60), Generated(family=family).pick(trial, 0)
        list(match(game, member, lambda rng: BestResponse().answer(game, member, rng, []), seat))
        return game.score(seat), tuple(game.throws[1 - seat])

    scores, throws = zip(*(play(trial, trial % 2) for trial in range(20)), strict=True)
    assert mean(scores) > 0.4
    assert len({*throws}) > 10
    assert play(3, 1) == (scores[3], throws[3])


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "habits"])
def test_those_that_model_the_agent_beat_a_cycle(family):
    games = [start(throws=90) for _ in range(20)]
    for trial, game in enumerate(games):
        throws = cycle(THROWS)
        list(match(game, Generated(family=family).pick(trial, 0), lambda _, throws=throws: next(throws)))
    assert mean(game.score(0) for game in games) < -0.2


def test_a_bot_plays_the_same_alone_and_beside_another_match():
    def at_random(rng):
        return rng.choice(THROWS)

    for name in BOTS:
        alone, beside, other = start(throws=40), start(throws=40), start(3, throws=40)
        list(match(alone, Bot(name=name), at_random))
        list(zip(*(match(game, Bot(name=name), at_random) for game in (beside, other)), strict=True))
        assert beside.throws == alone.throws, name


@pytest.mark.parametrize("seat", [0, 1])
def test_a_bot_is_told_the_throws_from_its_own_side(seat):
    game = start(throws=50)
    list(match(game, Bot(name="iocainebot"), lambda _: "scissors", seat))
    assert game.score(seat) < -0.8


def test_the_bots_are_held_out_unless_training_can_play_as_one():
    def held_out(**population):
        return {entry.name for entry in make_setup(env={"name": "roshambo"}, population=population).pool("heldout")}

    assert {*BOTS} - held_out() == {"randbot", "rockbot", "rotatebot", "copybot"}
    assert {*BOTS} - held_out(train=[{"name": "mine", "kind": "sunCrazybot"}]) == {"sunCrazybot"}


def test_the_benchmarks_figures_come_from_the_bots_alone():
    rewards = dict.fromkeys(BOTS, 0.1) | {"boom": -0.115, "all": -1, "another": -1}
    rows = [
        {"split": "heldout", "opponent": name, "episode": 0, "trials": 4, "reward": reward}
        for name, reward in rewards.items()
    ]
    write_json(file := Path("summary.json"), {"format": FORMAT, "results": rows})
    assert figures(file)[1:] == ["95.0", "115.0", "-20.0", "boom", "4"]
    write_json(file, {"format": FORMAT, "results": rows[1:]})
    with pytest.raises(InputError, match="against 42 bots"):
        figures(file)


@pytest.mark.parametrize(
    ("family", "seed", "bot"),
    [
        ("habits", 2655, "rockbot"),
        ("habits", 1399, "rotatebot"),
        ("habits", 2567, "copybot"),
        ("predictors", 2860, "rockbot"),
    ],
)
def test_a_bot_that_counts_as_met_is_one_that_training_draws(family, seed, bot):
    def throws(opponent):
        game, theirs = start(throws=150), Random(0)
        list(match(game, opponent, lambda _: THROWS[theirs.randrange(3)], seat=1))
        return game.throws

    assert throws(Generated(family=family).pick(seed, 0)) == throws(Bot(name=bot))


def test_the_preset_still_meets_every_bot_of_the_benchmark():
    setup = load_experiment(ROOT / "presets/tiny-roshambo.yaml").setup()
    assert {entry.name for split in ("train", "heldout") for entry in setup.pool(split)} >= {*BOTS}
    assert not {*BOTS} & {entry["name"] for entry in setup.opponents_met()}
