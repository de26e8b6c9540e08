"""Repeated matrix games."""

from itertools import permutations, product
from random import Random
from statistics import fmean

import pytest
from pytest import approx
from support import make_setup

from mage_pipeline.envs.games.matrix import CLASSICS, PURE, BestReply, BestResponse, MemoryOne, generate, shape
from mage_pipeline.evaluation.bounds import Yardsticks


def matrix(payoffs, rounds=4, **sections):
    return make_setup(env={"name": "matrix_game", "options": {"payoffs": payoffs, "rounds": rounds}}, **sections)


def play(game, seat, opponent, choose):
    episode = game.start(0)
    while (mover := episode.to_move()) is not None:
        episode.step(choose(episode) if mover == seat else opponent.act(episode, Random(0), ()))
    return episode


def scripted(moves):
    left = iter(moves)
    return lambda _: next(left)


def test_each_seat_sees_the_rounds_from_its_side_and_only_its_own_payoffs():
    episode = play(matrix("prisoners_dilemma").game, 0, MemoryOne(), scripted("ABBA"))
    assert [episode.recap(seat) for seat in (0, 1)] == ["AA3 BA5 BB1 AB0.", "AA3 AB0 BB1 BA5."]
    assert episode.score(0) == 9 / 4


def test_the_best_reply_answers_the_last_round_by_its_own_payoffs():
    episode = play(matrix("matching_pennies").game, 0, BestReply(), scripted("AABB"))
    assert [outcome[1] for outcome in episode.outcomes[0][1:]] == ["B", "B", "A"]


def test_no_generated_game_is_a_classic_under_other_names_or_on_another_scale():
    def ranking(payoffs):
        return [first > second for first, second in permutations(payoffs, 2)]

    renamed = [
        ranking(order)
        for classic in CLASSICS.values()
        for aa, ab, ba, bb in classic
        for order in ((aa, ab, ba, bb), (ab, aa, bb, ba), (ba, bb, aa, ab), (bb, ba, ab, aa))
    ]
    drawn = {payoffs for seed in range(2000) for payoffs in generate(seed)}
    assert len(drawn) > 500
    assert not [payoffs for payoffs in drawn if ranking(payoffs) in renamed]
    assert shape((30, 0, 50, 10)) == shape((1, 5, 0, 3))


@pytest.mark.parametrize("payoffs", CLASSICS)
def test_the_yardsticks_and_the_teacher_agree_with_trying_every_plan(payoffs):
    setup = matrix(payoffs, population={"train": [{"name": "generated"}]})
    for exact in Yardsticks(setup).of_split("train")["seats"]:
        game, seat, plans = setup.game, exact["seat"], [*product("AB", repeat=4)]
        scores = [[play(game, seat, opponent, scripted(plan)).score(seat) for plan in plans] for opponent in PURE]
        assert exact["best_response"] == approx(fmean(map(max, scores)))
        assert exact["uniform"] == approx(fmean(map(fmean, scores)))
        for opponent, own in zip(PURE, scores, strict=True):
            taught = play(
                game, seat, opponent, lambda now, met=opponent: BestResponse().answer(now, met, Random(0), ())
            )
            assert taught.score(seat) == max(own)


def test_no_generated_game_of_an_evaluation_is_one_of_training():
    training, evaluation = ({frozenset(generate(2 * n + odd)) for n in range(5000)} for odd in (0, 1))
    assert len(evaluation) > 4000 and not training & evaluation
