from collections import Counter
from random import Random

from pytest import approx
from scipy import stats
from support import make_experiment

from mage_pipeline.evaluation.results import summarise
from mage_pipeline.population.sampling import evaluation_matchups, sample_matchups
from mage_pipeline.seeds import episode_seed
from mage_pipeline.tables import Episode

POOL = [{"name": "rock_85", "weight": 3}, {"name": "paper_85"}, {"name": "counter", "apart": True}]


def summary(trials, episodes=1):
    """`trials` gives, for each opponent, the rewards of each trial."""
    experiment = make_experiment(population={"train": POOL, "heldout": []}, trial={"episodes": episodes})
    rows = [
        Episode(0, trial, name, 0, number, reward, reward > 0, "", "", [], [])
        for name, rewards in trials.items()
        for trial, each in enumerate(rewards)
        for number, reward in enumerate(each)
    ]
    return {(row.opponent, row.episode): row for row in summarise(experiment, rows)}


def test_all_is_the_weighted_mean_and_intervals_are_students():
    rows = summary({"rock_85": [[1], [0], [-1], [1]], "paper_85": [[1], [1]], "counter": [[-9], [-9]]})
    assert (rows["all", 0].reward, rows["all", 0].trials) == (0.75 * 0.25 + 0.25, 6)
    interval = stats.ttest_1samp([1, 0, -1, 1], 0).confidence_interval()
    assert (rows["rock_85", 0].reward_low, rows["rock_85", 0].reward_high) == approx(tuple(interval))


def test_the_pooled_interval_covers_the_truth_about_95_times_in_100():
    rng, covered = Random(0), 0
    for _ in range(400):
        trials = {name: [[rng.gauss(mean, 1)] for _ in range(30)] for name, mean in [("rock_85", 1), ("paper_85", -3)]}
        row = summary(trials | {"counter": [[0], [0]]})["all", 0]
        covered += row.reward_low <= 0 <= row.reward_high
    assert covered / 400 == approx(0.95, abs=0.03)


def test_a_stopped_trial_keeps_its_result_and_pass_at_k_remembers_any_success():
    trials = [[1], [1, -1], [-1, -1], [-1, 1]]
    last = summary(dict.fromkeys(("rock_85", "paper_85", "counter"), trials), episodes=2)["rock_85", 1]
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
