import pytest
from support import kuhn_pool, make_experiment, puppet_player

from mage_pipeline.evaluation.bounds import Yardsticks
from mage_pipeline.evaluation.controls import choose_lenders, lend_memories, memory_controls
from mage_pipeline.rollout.lineup import against_pool
from mage_pipeline.rollout.matchups import evaluation_matchups
from mage_pipeline.storage.rollouts import Rollouts


def test_memory_is_lent_by_opponents_that_call_for_another_answer():
    lenders = choose_lenders(make_experiment())
    assert lenders["rock_85"] == lenders["rock_70"] == lenders["two_favourites"] == ["paper_85", "scissors_85"]
    alike = {"train": [{"name": "rock_85"}, {"name": "rock_100"}], "heldout": [{"name": "paper_70"}]}
    assert choose_lenders(make_experiment(population=alike))["rock_85"] == ["paper_70"]


def test_where_answers_are_unknown_any_other_opponent_lends_and_one_alone_has_no_swap():
    pools = {"train": [{"name": "mcts_100"}, {"name": "random"}], "heldout": []}
    assert choose_lenders(make_experiment(env={"name": "tic_tac_toe"}, population=pools))["random"] == ["mcts_100"]
    assert memory_controls(make_experiment(population={"train": [{"name": "rock_85"}], "heldout": []})) == ["no_memory"]


def test_choosing_lenders_takes_work_in_proportion_to_the_pool(monkeypatch):
    asked = []
    monkeypatch.setattr(Yardsticks, "call_for_different_answers", lambda _, *pair: asked.append(pair) or True)
    lenders = choose_lenders(make_experiment(env={"name": "kuhn_poker"}, population=kuhn_pool(200)))
    assert len(asked) <= 12 * 200
    assert all(len(chosen) == 12 and name not in chosen for name, chosen in lenders.items())
    assert len({name for chosen in lenders.values() for name in chosen}) > 190


@pytest.mark.parametrize("control", ["no_memory", "swapped"])
def test_a_control_sees_only_the_memory_that_it_is_lent(control):
    def say(prompt):
        return " rock" if prompt.endswith("I play") else f" {prompt.rpartition('they played ')[2].split('.')[0]}."

    pool = [{"name": "rock_100"}, {"name": "paper_100"}]
    experiment = make_experiment(
        population={"train": pool, "heldout": []}, trial={"memory": "both"}, evaluate={"trials": 4}
    )
    referee = against_pool(experiment, puppet_player(experiment, say))
    own = referee.play(Rollouts(evaluation_matchups(experiment)), 3)
    steps = referee.play(lend_memories(experiment, control, own), 3).steps

    prompts = {(step.trial, step.episode): step.prompt for step in own.steps if step.phase == "play"}
    assert "like to play paper" in prompts[4, 2]
    assert {step.phase for step in steps} == {"play"}
    for step in steps:
        assert step.prompt == prompts[((step.trial + 4) % 8, step.episode) if control == "swapped" else (0, 0)]


def test_a_lone_family_lends_the_memory_of_another_member():
    family = {"name": "biased", "options": {"favourite": {"one_of": ["rock", "paper"]}, "p": 1}}
    experiment = make_experiment(
        population={"train": [family], "heldout": []}, trial={"memory": "history"}, evaluate={"trials": 24}
    )
    assert memory_controls(experiment) == ["no_memory", "swapped"]
    own = against_pool(experiment, puppet_player(experiment, lambda _: " rock")).play(
        Rollouts(evaluation_matchups(experiment)), 2
    )
    recaps, lent = {row.trial: row.recap for row in own.episodes}, lend_memories(experiment, "swapped", own).lent
    assert {row.trial for row in lent} == {*range(24)}
    assert all(row.recap in recaps.values() and row.recap != recaps[row.trial] for row in lent)
    assert memory_controls(make_experiment(env={"name": "doors"})) == ["no_memory", "swapped"]
