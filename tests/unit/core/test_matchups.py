"""How opponents, seats and seeds are dealt to trials."""

from collections import Counter

from pytest import approx
from support import make_experiment, make_setup

from mage_pipeline.envs.seeds import episode_seed
from mage_pipeline.experiment.trials import evaluation_matchups, training_matchups


def test_tic_tac_toe_groups_are_dealt_as_in_the_paper():
    experiment = make_experiment(env={"name": "tic_tac_toe"}, rollout={"groups": 16})
    for iteration in range(1, 6):
        groups = {
            (matchup.group, matchup.opponent, matchup.seat, matchup.world_seed)
            for matchup in training_matchups(experiment, iteration)
        }
        assert Counter(name.partition("_")[0] for _, name, _, _ in groups) == {"mcts": 8, "preference": 6, "random": 2}
        assert Counter(seat for _, _, seat, _ in groups) == {0: 8, 1: 8}


def test_over_many_iterations_opponents_come_by_weight_in_both_seats():
    experiment = make_experiment(env={"name": "kuhn_poker"}, rollout={"groups": 2})
    seen = Counter(
        (matchup.opponent, matchup.seat) for n in range(1500) for matchup in training_matchups(experiment, n)
    )
    for name, weight in [("conservative", 0.3), ("aggressive", 0.3), ("intermediate", 0.4)]:
        assert [seen[name, seat] / seen.total() for seat in (0, 1)] == approx([weight / 2] * 2, abs=0.02)


def test_evaluation_is_the_same_for_every_run_covers_both_seats_and_shares_no_seed_with_training():
    experiment = make_experiment(evaluate={"trials": 4})
    matchups = evaluation_matchups(experiment.setup())
    assert matchups == evaluation_matchups(make_setup(seed=5, evaluate={"trials": 4}))
    assert set(Counter((matchup.opponent, matchup.seat) for matchup in matchups).values()) == {2}
    assert {episode_seed(matchup.world_seed, n) % 2 for matchup in matchups for n in range(3)} == {1}
    assert {
        episode_seed(matchup.world_seed, n) % 2 for matchup in training_matchups(experiment, 1) for n in range(3)
    } == {0}


def test_mixed_groups_hold_several_opponents_in_the_same_shares():
    matchups = training_matchups(make_experiment(sampling={"mix_groups": True}, rollout={"group_size": 12}), 1)
    assert set(Counter(matchup.opponent for matchup in matchups).values()) == {12}
    for group in range(3):
        assert len({matchup.opponent for matchup in matchups if matchup.group == group}) > 1
        assert len({(matchup.seat, matchup.world_seed) for matchup in matchups if matchup.group == group}) == 1
