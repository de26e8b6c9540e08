from collections import Counter

import numpy as np
import pytest
from pytest import approx
from support import make_experiment

from mage_pipeline.config.sections import EvaluateConfig
from mage_pipeline.evaluation.results import Outcomes
from mage_pipeline.rollout.matchups import evaluation_matchups, sample_matchups
from mage_pipeline.envs.seeds import episode_seed
from mage_pipeline.storage.tables import Episode

POOL = [{"name": "rock_85", "weight": 3}, {"name": "paper_85"}]
SETTINGS = make_experiment(population={"train": POOL, "heldout": []}).settings


def outcomes(trials, episodes=1, seats=1):
    """`trials` gives, for each opponent, the rewards of each trial."""
    settings = SETTINGS.model_copy(update={"evaluate": EvaluateConfig(episodes=episodes)})
    rows = [
        Episode(0, trial, name, trial % seats, number, reward, reward > 0, "", "", [], [])
        for name, rewards in trials.items()
        for trial, each in enumerate(rewards)
        for number, reward in enumerate(each)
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
        outcomes({name: [[each, each + gain] for each in luck] for name in ("rock_85", "paper_85")}, 2)
        for gain in (2, 0.5)
    )
    # Unpaired, the margins would be 0.34.
    assert (own.results()[1].gain_low, own.results()[1].gain_high) == approx((2, 2), abs=0.04)
    assert (own.lead_over(other)[1].difference_low, own.lead_over(other)[1].difference_high) == approx(
        (1.5, 1.5), abs=0.04
    )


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
    settings = make_experiment(population={"train": POOL[:1], "heldout": []}, evaluate={"episodes": 1}).settings
    settings, rng, covered = settings.changed(env={"reward_range": stated}), np.random.default_rng(0), 0
    for _ in range(300):
        drawn = enumerate(rng.choice(rewards, trials, p=odds))
        played = Outcomes(
            settings, [Episode(0, n, "rock_85", 0, 0, each, each > 0, "", "", [], []) for n, each in drawn]
        )
        interval = next(played.subsets()).mean(played.rewards[0], played.span).interval()
        covered += interval.low <= np.dot(rewards, odds) <= interval.high
        assert 0 < interval.high - interval.low < 0.5 * np.ptp(rewards)
    assert covered / 300 > 0.925


def test_every_interval_covers_the_truth_about_95_times_in_100():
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
        last = [rng.multinomial(1, each, (32, 2)).argmax(2).flatten() - 1 for each in odds.values()]
        own, control = (
            outcomes(dict(zip(odds, np.stack([first, each], 2).tolist(), strict=True)), 2, 2) for each in (last, chance)
        )
        row = vars(own.results()[1]) | vars(own.lead_over(control)[1])
        covered.update(name for name, value in truth.items() if row[f"{name}_low"] <= value <= row[f"{name}_high"])
    assert {name: covered[name] / rounds for name in truth} == approx(dict.fromkeys(truth, 0.95), abs=0.025)


def test_a_stopped_trial_keeps_its_result_and_pass_at_k_remembers_any_success():
    trials = [[1], [1, -1], [-1, -1], [-1, 1]]
    last = summary(dict.fromkeys(("rock_85", "paper_85"), trials), episodes=2)["rock_85", 1]
    assert (last.reward, last.success, last.pass_at_k) == (0, 0.5, 0.75)


def test_tic_tac_toe_groups_are_dealt_as_in_the_paper():
    experiment = make_experiment(env={"name": "tic_tac_toe"}, rollout={"groups": 16})
    for iteration in range(1, 6):
        groups = {(m.group, m.opponent, m.seat, m.world_seed) for m in sample_matchups(experiment, iteration)}
        assert Counter(name.partition("_")[0] for _, name, _, _ in groups) == {"mcts": 8, "preference": 6, "random": 2}
        assert Counter(seat for _, _, seat, _ in groups) == {0: 8, 1: 8}


def test_over_many_iterations_opponents_come_by_weight_in_both_seats():
    experiment = make_experiment(env={"name": "kuhn_poker"}, rollout={"groups": 2})
    seen = Counter((m.opponent, m.seat) for n in range(1500) for m in sample_matchups(experiment, n))
    for name, weight in [("conservative", 0.3), ("aggressive", 0.3), ("intermediate", 0.4)]:
        assert [seen[name, seat] / seen.total() for seat in (0, 1)] == approx([weight / 2] * 2, abs=0.02)


def test_evaluation_is_the_same_for_every_run_covers_both_seats_and_shares_no_seed_with_training():
    experiment = make_experiment(evaluate={"trials": 4})
    matchups = evaluation_matchups(experiment)
    assert matchups == evaluation_matchups(make_experiment(seed=5, evaluate={"trials": 4}))
    assert set(Counter((m.opponent, m.seat) for m in matchups).values()) == {2}
    assert {episode_seed(m.world_seed, n) % 2 for m in matchups for n in range(3)} == {1}
    assert {episode_seed(m.world_seed, n) % 2 for m in sample_matchups(experiment, 1) for n in range(3)} == {0}
