"""An opponent that the weights have met is never reported as held out."""

import pytest
from support import STORED, case, make_experiment

from mage_pipeline.errors import InputError

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def biased(**options):
    return {"kind": "biased", "options": options}


def two(*favourites, **options):
    return {"kind": "two_favourites", "options": {"favourites": favourites, **options}}


def between(low, high):
    return {"between": [low, high]}


def switch(first, then, after=1):
    return {"kind": "switching", "options": {"first": first, "then": then, "after": after}}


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
    return {entry.name for entry in make_experiment(**sections).pool("heldout")}


def test_a_checkpoint_of_format_1_is_known_by_its_pool():
    pools = {"train": [{"name": "cycler"}], "heldout": [{"name": "mine", **biased()}]}
    with pytest.raises(
        InputError, match="'mine' was trained on by the weights that this run starts from, as 'rock_85'"
    ):
        held_out(population=pools, train={"init_adapter": str(STORED / "checkpoint")})
