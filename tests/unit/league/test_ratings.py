from itertools import combinations

import numpy as np
import pytest
from pytest import approx

from mage_pipeline.evaluation.intervals import Estimate, mean_of
from mage_pipeline.league.ratings import Ratings, judge


def certain(**margins):
    return {tuple(pair): Estimate(margin, 0, 9) for pair, margin in margins.items()}


def simulate(strengths, deals, rng):
    """Wins, draws and losses in two seats, whose expected margin is the gap in strength."""
    margins = {}
    for first, second in combinations(strengths, 2):
        gap = strengths[first] - strengths[second]
        games = rng.choice([1, 0, -1], (deals, 2), p=[0.4 + gap / 2, 0.2, 0.4 - gap / 2])
        margins[first, second] = mean_of(games.mean(1))
    return margins


def test_ratings_are_margins_over_the_anchor_also_through_a_missing_match():
    ratings = Ratings(certain(ab=-1, bc=-2, xy=5), "a")
    assert [ratings.of(player).value for player in "abc"] == approx([0, 1, 3])
    assert "x" not in ratings
    assert "b" not in Ratings({}, "a")


def test_a_cycle_rates_level():
    assert [Ratings(certain(ab=1, bc=1, ca=1), "a").of(player).value for player in "abc"] == approx([0, 0, 0])


def test_the_order_of_play_changes_nothing():
    margins = simulate({"a": 0, "b": 0.1, "c": 0.4, "d": 0.2}, 16, np.random.default_rng(0))
    assert Ratings(margins, "a").of("c") == Ratings(dict(reversed(margins.items())), "a").of("c")


@pytest.mark.parametrize("deals", [8, 128])
def test_intervals_cover_the_truth_about_95_times_in_100(deals):
    rng, strengths = np.random.default_rng(0), {"a": 0, "b": 0.1, "c": 0.6, "d": -0.1}
    intervals = [Ratings(simulate(strengths, deals, rng), "a").of("c") for _ in range(700)]
    assert np.mean([interval.low <= 0.6 <= interval.high for interval in intervals]) == approx(0.95, abs=0.02)


@pytest.mark.parametrize(("deals", "challengers"), [(8, "c"), (128, "c"), (128, "cdef")])
def test_equal_challengers_are_promoted_at_most_5_times_in_100(deals, challengers):
    rng, strengths = np.random.default_rng(0), {"a": 0} | dict.fromkeys(f"b{challengers}", 0.3)
    winners = [judge(Ratings(simulate(strengths, deals, rng), "a"), "b", challengers)[1] for _ in range(400)]
    assert 0 < np.mean([winner is not None for winner in winners]) <= 0.05


def test_the_best_of_the_better_challengers_is_promoted():
    margins = simulate({"a": 0, "b": 0.1, "c": 0.4, "d": 0.7}, 128, np.random.default_rng(0))
    assert judge(Ratings(margins, "a"), "b", "cd")[1] == "d"


def test_where_both_can_gain_a_rating_is_what_a_player_earns_and_not_its_margin():
    earns, gives = {"a": 0, "b": 2, "c": -1, "d": 1}, {"a": 0, "b": 5, "c": -4, "d": 0}
    rewards = {(x, y): (earns[x] + gives[y], earns[y] + gives[x]) for x, y in combinations(earns, 2)}
    margins = {pair: Estimate((own - other) / 2, 0, 9) for pair, (own, other) in rewards.items()}
    shared = {pair: Estimate((own + other) / 2, 0, 9) for pair, (own, other) in rewards.items()}
    assert {player: Ratings(margins, "a", shared).of(player).value for player in earns} == approx(earns)
