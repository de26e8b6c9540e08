import json
from dataclasses import asdict, replace

import pytest
from support import make_experiment, play, puppet_player

from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import Failure, LentMemory, LinkedNote
from mage_pipeline.training.advantages import add_advantages


@pytest.fixture(scope="module")
def rollouts():
    """Rollouts of two trials, with rows in every field."""
    experiment = make_experiment(rollout={"groups": 1, "group_size": 2})
    played = add_advantages(experiment, play(experiment, puppet_player(experiment, lambda _: " rock")), {})
    return replace(
        played,
        failures=[Failure(1, "rock_85", 2, None, "Traceback")],
        lent=[LentMemory(0, 0, "I won.", "They like rock.")],
        opponent_episodes=played.episodes[:1],
        opponent_notes=played.steps[2:3],
        linked_notes=[LinkedNote(1, "I won.", links=[0])],
    )


def plain(rollouts):
    """As JSON, in which tuples and lists are alike."""
    return json.loads(json.dumps(asdict(rollouts)))


def test_every_field_comes_back_from_its_folder(rollouts, tmp_path):
    assert all(vars(rollouts).values())
    rollouts.save(tmp_path)
    assert plain(Rollouts.load(tmp_path)) == plain(rollouts)


def test_a_field_without_rows_has_no_file(rollouts, tmp_path):
    Rollouts(rollouts.matchups).save(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["matchups.parquet"]
    assert Rollouts.load(tmp_path) == Rollouts(rollouts.matchups)


def test_since_gives_the_rows_that_were_added(rollouts):
    earlier = Rollouts(rollouts.matchups, rollouts.episodes[:2], rollouts.steps[:3])
    added = rollouts.since(earlier)
    assert (added.matchups, added.episodes, added.steps) == ([], rollouts.episodes[2:], rollouts.steps[3:])
    assert earlier + added == rollouts


def test_a_failed_trial_loses_its_episodes_and_steps_and_still_counts_as_a_matchup(rollouts):
    kept = rollouts.without_failed()
    assert [episode.trial for episode in kept.episodes] == [0] * 3
    assert [step.trial for step in kept.steps] == [0] * 5
    assert (kept.matchups, kept.failures) == (rollouts.matchups, rollouts.failures)
