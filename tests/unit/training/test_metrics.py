from support import alone, make_setup, play, puppet_player

from mage_pipeline.report.progress import TrainingProgress
from mage_pipeline.training.metrics import reward_by_episode, rollout_metrics


def test_training_warns_each_time_that_the_samplers_mismatch_has_grown(capsys):
    progress, warned, metrics = TrainingProgress(5), [], {"overflow_share": 0, "cut_off_share": 0}
    for iteration, gap in enumerate([0.01, 0.06, 0.07, 0.13, 0.02], 1):
        progress.show(iteration, metrics | {"sampler_gap": gap}, [])
        warned.append("from the learner's" in capsys.readouterr().err)
    assert warned == [False, True, False, True, False]


def test_the_training_curve_keeps_the_trials_that_have_already_won():
    setup = make_setup(
        population={"train": [{"name": "rock_100"}, {"name": "scissors_100"}]},
        trial={"stop_on_success": True, "memory": "none"},
        rollout={"groups": 2},
    )
    played = play(setup, puppet_player(setup, lambda _: " paper"))
    metrics = rollout_metrics(alone(setup), played.trials)
    assert (reward_by_episode(metrics), metrics["reward/rock_100/episode_2"]) == ([0, 0, 0], 1)


def test_overlap_is_off_unless_asked_for_and_a_large_lag_gets_a_warning(capsys):
    assert not make_setup(model={"name": "some/model"}, vllm={"urls": ["http://127.0.0.1:1"]}).settings.train.overlap
    progress = TrainingProgress(5)
    for gap, warns in ((0.05, False), (0.95, True)):
        progress.show(1, {"overflow_share": 0, "cut_off_share": 0, "lag_gap": gap}, [])
        assert ("turn train.overlap off" in capsys.readouterr().err) == warns
