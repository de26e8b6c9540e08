"""An opponent that the weights have met is never reported as held out."""

from pathlib import Path

import pytest
from support import STORED, PlainRun, case, command, make_experiment, make_setup, write_params

from mage_pipeline.errors import InputError
from mage_pipeline.experiment.heldout import unseen_by
from mage_pipeline.pipeline.fingerprint import fingerprint

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def biased(**options):
    return {"kind": "biased", "options": options}


def two(*favourites, **options):
    return {"kind": "two_favourites", "options": {"favourites": favourites, **options}}


def between(low, high):
    return {"between": [low, high]}


def switch(first, then, after=1):
    return {"kind": "switching", "options": {"first": first, "then": then, "after": after}}


def memory_one(first, after):
    return {"kind": "memory_one", "options": {"first": first, "after": after}}


def mcts(simulations):
    return {"kind": "mcts", "options": {"simulations": simulations}}


def chat(**options):
    return {"kind": "chat", "options": {"url": "http://127.0.0.1:1/v1", "model": "m", **options}}


def refuses(game, trained, heldout):
    pools = {"train": [{"name": "seen", **trained}], "heldout": [{"name": "new", **heldout}]}
    try:
        make_experiment(env={"name": game}, population=pools)
    except InputError as error:
        assert "'new' is also in the training pool, as 'seen'" in str(error)
        return True
    return False


@pytest.mark.parametrize(
    ("game", "one", "other", "same"),
    [
        ("rps", two("rock", "paper"), two("paper", "rock"), True),
        ("rps", two("rock", "paper"), two("rock", "scissors"), False),
        ("rps", two("rock", "paper", p=between(0.8, 0.9)), two("paper", "rock"), True),
        ("rps", two("rock", "rock"), {"kind": "rock_85"}, True),
        ("rps", biased(p=0), {"kind": "random"}, True),
        ("rps", {"kind": "cycler"}, {"kind": "random"}, False),
        ("rps", {"kind": "cycler"}, {"kind": "counter"}, False),
        ("rps", biased(p=between(0.6, 0.8)), biased(p=between(0.75, 0.9)), True),
        ("rps", biased(p=between(0.6, 0.8)), biased(p=between(0.8, 0.9)), False),
        ("rps", biased(p=between(0.6, 0.8)), biased(p={"one_of": [0.9, 0.61]}), True),
        ("rps", biased(p=between(0.6, 0.8)), biased(favourite="paper", p=between(0.6, 0.8)), False),
        (
            "rps",
            biased(favourite={"one_of": ["rock", "paper"]}),
            biased(favourite={"one_of": ["paper", "scissors"]}),
            True,
        ),
        ("rps", biased(favourite={"one_of": ["rock", "paper"]}), {"kind": "paper_85"}, True),
        ("rps", switch("rock_85", "cycler"), switch(biased(), "cycler", after=2), True),
        ("rps", switch("rock_85", "cycler"), switch("cycler", "rock_85"), False),
        ("rps", switch("rock_85", "cycler", after=9), {"kind": "rock_85"}, True),
        ("rps", chat(), chat(concurrency=2), True),
        ("rps", chat(), chat(persona="Bold."), False),
        ("kuhn_poker", {"kind": "probabilistic"}, {"kind": "random"}, True),
        ("kuhn_poker", {"kind": "caller"}, {"kind": "maniac"}, False),
        ("matrix_game", {"kind": "generated"}, {"kind": "memory_one"}, True),
        ("matrix_game", {"kind": "generated"}, memory_one(0.5, [1, 0, 1, 0]), False),
        ("matrix_game", memory_one(1, [1, 1, 0, 0]), memory_one(1, [1, 1, 1, 0.5]), True),
        ("roshambo", {"kind": "habits"}, {"kind": "rockbot"}, True),
        ("roshambo", {"kind": "habits"}, {"kind": "greenberg"}, False),
        ("prisoners_dilemma", {"kind": "machine"}, {"kind": "lookups"}, True),
        ("prisoners_dilemma", {"kind": "machine"}, {"kind": "lookups", "options": {"noise": 0.1}}, False),
        ("prisoners_dilemma", {"kind": "tallies"}, {"kind": "machines", "options": {"states": 2}}, True),
        ("tic_tac_toe", mcts(between(5, 20)), mcts(between(20, 23)), True),
        ("tic_tac_toe", mcts(between(5, 20)), mcts(between(21, 23)), False),
        ("tic_tac_toe", mcts(between(5, 20)), mcts(7), True),
        case("alfworld", {"kind": "pick"}, {"kind": "chores"}, True),
        case("alfworld", {"kind": "pick"}, {"kind": "look"}, False),
    ],
)
def test_an_overlap_is_found_whichever_side_it_is_on(game, one, other, same):
    assert (refuses(game, one, other), refuses(game, other, one)) == (same, same)


def test_a_switch_between_known_strategies_is_new_and_its_parts_are_not():
    assert not refuses("rps", {"kind": "rock_85"}, switch("rock_85", "cycler"))
    assert refuses("rps", switch("rock_85", "cycler"), {"kind": "cycler"})


def held_out(**sections):
    return {entry.name for entry in make_setup(**sections).pool("heldout")}


def test_a_checkpoint_of_format_1_is_known_by_its_pool():
    pools = {"train": [{"name": "cycler"}], "heldout": [{"name": "mine", **biased()}]}
    with pytest.raises(
        InputError, match="'mine' was trained on by the weights that this run starts from, as 'rock_85'"
    ):
        held_out(population=pools, train={"init_adapter": str(STORED / "checkpoint")})


def test_odds_that_never_come_into_play_tell_no_opponents_apart():
    # Whoever opens with a bet is never asked to call, and only there do these two differ.
    kuhn = {"env": {"name": "kuhn_poker"}, "population": {"train": [{"name": "aggressive"}]}}
    assert "maniac" in held_out(**kuhn)
    assert "maniac" not in held_out(**kuhn, trial={"seats": [1]})


@pytest.mark.parametrize(
    ("env", "family"),
    [
        ({"name": "sokoban", "options": {"size": 5, "shortest": 1}}, "one_box"),
        ({"name": "minesweeper", "options": {"size": 4}}, "mines_3"),
    ],
)
def test_no_task_of_an_evaluation_is_one_of_training(env, family):
    def task(seed):
        episode = game.start(seed, family)
        return frozenset(episode.mines) if env["name"] == "minesweeper" else episode.room[:2]

    game = make_setup(env=env).game
    training, evaluation = ({task(2 * n + odd) for n in range(400)} for odd in (0, 1))
    assert len(training) > len(evaluation) > 50
    assert not training & evaluation


GUESTS = {"guests": [{"name": "alias", **biased(p=0.7)}]}


def test_a_held_out_opponent_is_neither_recorded_nor_taught_under_another_name():
    write_params(population=GUESTS)
    assert "held out as 'rock_70'" in command("play", "--record", "shown.jsonl", "--against", "alias", status=2)
    Path("shown.jsonl").write_text('{"opponent": "Alias", "episodes": [["paper", "rock"]]}')
    with pytest.raises(InputError, match="line 1: opponent: 'Alias' is held out as 'rock_70'"):
        make_experiment(population=GUESTS, warmup={"demonstrations": "shown.jsonl"})


@pytest.mark.parametrize("warmup", [{"teacher": "alias"}, {"demonstrations": "shown.jsonl"}])
def test_what_the_warm_up_shows_counts_as_met_later_on(warmup):
    Path("shown.jsonl").write_text('{"opponent": "alias", "episodes": [["paper", "rock"]]}')
    experiment = make_experiment(population=GUESTS | {"heldout": []}, warmup=warmup | {"steps": 1, "trials": 1})
    run = PlainRun(make_experiment(**fingerprint(experiment, "train").params))
    later = unseen_by(run.checkpoint, make_experiment())
    assert held_out() - {entry.name for entry in later.setup().pool("heldout")} == {"rock_70"}
