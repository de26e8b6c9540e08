from collections import Counter

import numpy as np
import pytest
from pytest import approx
from support import make_setup

from mage_pipeline.config.sections import EvaluateConfig
from mage_pipeline.core.types import Episode
from mage_pipeline.evaluation.results import Outcomes

POOL = [{"name": "rock_85", "weight": 3}, {"name": "paper_85"}]
SETTINGS = make_setup(population={"train": POOL, "heldout": []}).settings


def outcomes(trials, episodes=1, seats=1):
    """`trials` gives, for each opponent, the rewards of each trial."""
    settings = SETTINGS.model_copy(update={"evaluate": EvaluateConfig(episodes=episodes)})
    rows = [
        Episode(0, trial, name, trial % seats, number, reward, reward > 0, "", "", [], [])
        for name, rewards in trials.items()
        for trial, of_trial in enumerate(rewards)
        for number, reward in enumerate(of_trial)
    ]
    return Outcomes(settings, rows)


def summary(trials, episodes=1):
    return {(row.opponent, row.episode): row for row in outcomes(trials, episodes).results() if row.seat is None}


def test_all_is_the_weighted_mean():
    rows = summary({"rock_85": [[1], [0], [-1], [1]], "paper_85": [[1], [1]]})
    assert (rows["all", 0].reward, rows["all", 0].trials) == (0.75 * 0.25 + 0.25, 6)
    assert (rows["rock_85", 0].success, rows["rock_85", 0].draw, rows["rock_85", 0].loss) == (0.5, 0.25, 0.25)


def test_a_share_has_agresti_and_coulls_interval():
    row = summary({"rock_85": [[1]] * 390 + [[0]] * 10, "paper_85": [[1]] * 20})["rock_85", 0]
    centre = (390 + 1.96**2 / 2) / (size := 400 + 1.96**2)
    margin = 1.96 * (centre * (1 - centre) / size) ** 0.5
    assert (row.success_low, row.success_high) == approx((centre - margin, centre + margin), abs=1e-4)
    assert (row.loss_low, row.loss) == (0, 0)
    assert 0.009 < row.loss_high < 0.012


def test_each_seat_has_its_rows_and_the_gap_between_seats_is_not_taken_for_noise():
    results = outcomes({"rock_85": [[1], [-1]] * 200, "paper_85": [[1], [-1]] * 200}, seats=2).results()
    whole, *seats = (row for row in results if row.opponent == "all")
    assert [(row.seat, row.trials, row.reward) for row in (whole, *seats)] == [
        (None, 800, 0),
        (0, 400, 1),
        (1, 400, -1),
    ]
    assert 0 < whole.reward_high < 0.01  # Without strata, it would be 0.08.


def test_gain_and_lead_are_paired_by_trial():
    luck = [3, -7, 0, 12] * 500
    own, other = (
        outcomes({name: [[reward, reward + gain] for reward in luck] for name in ("rock_85", "paper_85")}, 2)
        for gain in (2, 0.5)
    )
    # Unpaired, the margins would be 0.34.
    assert (own.results()[1].gain_low, own.results()[1].gain_high) == approx((2, 2), abs=0.04)
    lead = own.lead_over(other)[1]
    assert (lead["difference_low"], lead["difference_high"]) == approx((1.5, 1.5), abs=0.04)


@pytest.mark.parametrize("trials", [32, 128])
@pytest.mark.parametrize(
    ("rewards", "odds", "stated"),
    [
        ([-1, 0, 1], [0.0033, 0.0033, 0.9934], None),
        ([-1, 1], [0.02, 0.98], None),
        ([-2, 1], [0.98, 0.02], None),
        ([-2, -0.5, 11], [0.37, 0.6, 0.03], (0, 10)),
    ],
)
def test_intervals_keep_their_coverage_when_one_outcome_is_rare(trials, rewards, odds, stated):
    settings = make_setup(population={"train": POOL[:1], "heldout": []}, evaluate={"episodes": 1}).settings
    settings, rng, covered = settings.changed(env={"reward_range": stated}), np.random.default_rng(0), 0
    for _ in range(300):
        drawn = enumerate(rng.choice(rewards, trials, p=odds))
        played = Outcomes(
            settings, [Episode(0, n, "rock_85", 0, 0, reward, reward > 0, "", "", [], []) for n, reward in drawn]
        )
        interval = next(played.subsets()).mean(played.rewards[0], played.span).interval()
        covered += interval.low <= np.dot(rewards, odds) <= interval.high
        assert 0 < interval.high - interval.low < 0.5 * np.ptp(rewards)
    assert covered / 300 > 0.925


def test_every_interval_covers_the_truth_about_95_times_in_100(monkeypatch):
    subsets = Outcomes.subsets  # Only the rows of `all` are read, so the others need not be computed 600 times.
    monkeypatch.setattr(Outcomes, "subsets", lambda self, seat=None: [next(subsets(self))] if seat is None else [])
    rng, rounds, covered = np.random.default_rng(0), 600, Counter()
    # The chances of a loss, a draw and a win in the second episode, by opponent and seat. The first is even.
    odds = {
        "rock_85": np.array([[0.1, 0.1, 0.8], [0.3, 0.2, 0.5]]),
        "paper_85": np.array([[0.6, 0.1, 0.3], [0.2, 0.2, 0.6]]),
    }
    loss, draw, win = 0.75 * odds["rock_85"].mean(0) + 0.25 * odds["paper_85"].mean(0)
    truth = {"success": win, "draw": draw, "loss": loss, "pass_at_k": 1 - 2 / 3 * (1 - win)}
    truth |= dict.fromkeys(("reward", "gain", "difference"), win - loss)
    for _ in range(rounds):
        first, chance = rng.integers(-1, 2, (2, 2, 64))
        last = [rng.multinomial(1, by_seat, (32, 2)).argmax(2).flatten() - 1 for by_seat in odds.values()]
        own, control = (
            outcomes(dict(zip(odds, np.stack([first, second], 2).tolist(), strict=True)), 2, 2)
            for second in (last, chance)
        )
        row = vars(own.results()[1]) | own.lead_over(control)[1]
        covered.update(name for name, value in truth.items() if row[f"{name}_low"] <= value <= row[f"{name}_high"])
    assert {name: covered[name] / rounds for name in truth} == approx(dict.fromkeys(truth, 0.95), abs=0.025)


def test_a_stopped_trial_keeps_its_result_and_pass_at_k_remembers_any_success():
    trials = [[1], [1, -1], [-1, -1], [-1, 1]]
    last = summary(dict.fromkeys(("rock_85", "paper_85"), trials), episodes=2)["rock_85", 1]
    assert (last.reward, last.success, last.pass_at_k) == (0, 0.5, 0.75)
