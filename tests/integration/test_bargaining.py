"""The worked example, against NegMAS itself."""

import sys
from random import Random

import pytest
from support import ROOT, make_setup

pytestmark = pytest.mark.extra
FOLDER = ROOT / "examples/bargaining"


@pytest.fixture
def field(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import field

    return field


@pytest.mark.parametrize(
    ("buyer", "seller"), [("LinearTB", "ConcederTB"), ("MiCRO", "NaiveTitForTat"), ("CAB", "Tough")]
)
def test_a_meeting_move_by_move_ends_as_the_librarys_own_does(field, buyer, seller):
    import negmas

    meeting = negmas.SAOMechanism(issues=[negmas.make_issue((0, 10), "price")], n_steps=4)
    for name, worth, least in ((buyer, lambda deal: 1 - deal[0] / 10, 0.05), (seller, lambda deal: deal[0] / 10, 0.25)):
        wishes = negmas.MappingUtilityFunction(worth, outcome_space=meeting.outcome_space, reserved_value=least)
        meeting.add(getattr(negmas.sao.negotiators, f"{name}Negotiator")(), ufun=wishes)
    with sys.modules["negotiators"]._seeded(0):
        deal = meeting.run().agreement
    players = field.Negotiator(name=buyer, limit=9), field.Negotiator(name=seller, limit=3)
    assert field.meet(*players, seed=0) == (10 - deal[0] if deal else 0)


def test_the_held_out_sellers_all_differ_and_training_can_draw_none_of_them(field):
    setup = make_setup(env={"name": f"{FOLDER}/negotiators.py:WithNegmas"})
    habits = {field.habits(setup.game.opponents[entry.name]) for entry in setup.pool("heldout")}
    generated = {*map(field.habits, field.generated())}
    assert len(habits) == len(setup.pool("heldout")) == 20
    assert habits.isdisjoint(generated)
    assert field.habits(field.Negotiator(name="Tough")) in generated


def test_a_negotiator_leaves_the_global_generator_as_it_was(field):
    import random

    (game := field.Bargaining()).reset(12345)
    game.step("offer 1")
    before = random.getstate()
    assert field.Negotiator(name="TopFraction").act(game, Random(0), ()) in ("offer 9", "offer 10")
    assert random.getstate() == before
