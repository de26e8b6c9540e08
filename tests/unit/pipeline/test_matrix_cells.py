"""What a variant is trained and evaluated with."""

from pathlib import Path

import pytest

from mage_pipeline.pipeline.matrix import vary

pytestmark = pytest.mark.usefixtures("in_tmp_path")
BASE = "{model: {name: scratch}, env: {name: rps}, trial: {episodes: 3}, rollout: {group_size: 4}, train: {horizon: 9}}"


def cell(changes, base=BASE):
    Path("params.yaml").write_text(base)
    return vary(Path("params.yaml"), {}, changes)


def test_shorter_trials_come_in_larger_groups_and_are_judged_on_the_files_trials():
    trained, judged = cell({"trial.episodes": 1, "population.train": [{"name": "rock_85"}]})
    assert (trained.rollout.group_size, trained.population.train[0].name) == (12, "rock_85")
    assert (judged.evaluation_episodes, judged.population.train) == (3, None)


def test_each_of_several_games_is_judged_on_the_files_pool():
    base = "{model: {name: scratch}, games: {rps: {population: {train: [{name: paper_85}]}}, kuhn_poker: {}}}"
    pools = {
        "games.rps.population.train": [{"name": "rock_85"}],
        "games.kuhn_poker.population.train": [{"name": "cfr"}],
    }
    trained, judged = cell(pools, base)
    assert [game.population.train[0].name for game in trained.games.values()] == ["rock_85", "cfr"]
    assert judged.games == cell({}, base).evaluate.games
    assert cell({"games.rps": {"heldout": True}}, base).evaluate.games["rps"].population.train is None


def test_what_a_variant_states_is_kept():
    trained, judged = cell({"trial.episodes": 5, "rollout.group_size": 4, "evaluate.episodes": 7})
    assert (trained.rollout.group_size, judged.evaluation_episodes) == (4, 7)
    assert cell({"rollout.group_size": 6}).train.rollout.group_size == 6
    assert cell({"env.name": "kuhn_poker", "population.train": [{"name": "cfr"}]}).evaluate.population.train


def test_the_recipe_follows_the_variant():
    trained = cell({"trial.memory": "reflection"}).train
    assert (trained.rollout.note_form, trained.trial.max_memories) == ("words", 1)
    assert [cell({"train.horizon": horizon}).train.train.iterations for horizon in (0, 20)] == [9, 20]
