import pytest
from support import PlainRun, kuhn_pool, make_experiment, make_setup, play, puppet_player

from mage_pipeline.core.rollout import play_trials
from mage_pipeline.core.types import steps_of
from mage_pipeline.evaluation.bounds import Yardsticks
from mage_pipeline.evaluation.controls import choose_lenders, injected_memories, memory_controls
from mage_pipeline.evaluation.evaluate import find_player, inject
from mage_pipeline.experiment.trials import against_pool, evaluation_matchups


def test_memory_is_lent_by_opponents_that_call_for_another_answer():
    lenders = choose_lenders(make_setup())
    assert lenders["rock_85"] == lenders["rock_70"] == lenders["two_favourites"] == ["paper_85", "scissors_85"]
    alike = {"train": [{"name": "rock_85"}, {"name": "rock_100"}], "heldout": [{"name": "paper_70"}]}
    assert choose_lenders(make_setup(population=alike))["rock_85"] == ["paper_70"]


def test_where_answers_are_unknown_any_other_opponent_lends_and_one_alone_has_no_swap():
    pools = {"train": [{"name": "mcts_100"}, {"name": "random"}], "heldout": []}
    assert choose_lenders(make_setup(env={"name": "tic_tac_toe"}, population=pools))["random"] == ["mcts_100"]
    assert memory_controls(make_setup(population={"train": [{"name": "rock_85"}], "heldout": []})) == ["no_memory"]


def test_choosing_lenders_takes_work_in_proportion_to_the_pool(monkeypatch):
    asked = []
    monkeypatch.setattr(Yardsticks, "call_for_different_answers", lambda _, *pair: asked.append(pair) or True)
    lenders = choose_lenders(make_setup(env={"name": "kuhn_poker"}, population=kuhn_pool(200)))
    assert len(asked) <= 12 * 200
    assert all(len(chosen) == 12 and name not in chosen for name, chosen in lenders.items())
    assert len({name for chosen in lenders.values() for name in chosen}) > 190


@pytest.mark.parametrize("control", ["no_memory", "swapped"])
def test_a_control_sees_only_the_memory_that_it_is_lent(control):
    def say(prompt):
        return " rock" if prompt.endswith("I play") else f" {prompt.rpartition('they played ')[2].split('.')[0]}."

    pool = [{"name": "rock_100"}, {"name": "paper_100"}]
    setup = make_setup(population={"train": pool, "heldout": []}, trial={"memory": "both"}, evaluate={"trials": 4})
    agent, matchups = puppet_player(setup, say), evaluation_matchups(setup)
    own, trials = play(setup, agent, matchups), against_pool(setup, agent, matchups)
    inject(trials, injected_memories(setup, control, own.trials))
    play_trials(trials, 3)
    steps = steps_of(trials)
    prompts = {(step.trial, step.episode): step.prompt for step in own.steps if step.phase == "play"}
    assert "like to play paper" in prompts[4, 2]
    assert {step.phase for step in steps} == {"play"}
    for step in steps:
        assert step.prompt == prompts[((step.trial + 4) % 8, step.episode) if control == "swapped" else (0, 0)]


def test_a_lone_family_lends_the_memory_of_another_member():
    family = {"name": "biased", "options": {"favourite": {"one_of": ["rock", "paper"]}, "p": 1}}
    setup = make_setup(
        population={"train": [family], "heldout": []}, trial={"memory": "history"}, evaluate={"trials": 24}
    )
    assert memory_controls(setup) == ["no_memory", "swapped"]
    own = play(setup, puppet_player(setup, lambda _: " rock"), evaluation_matchups(setup), 2)
    recaps = [trial.agent.episodes[0].recap for trial in own.trials]
    injected = injected_memories(setup, "swapped", own.trials)
    assert [len(memory) for memory in injected] == [2] * 24
    assert all(past.recap in {*recaps} - {recaps[trial]} for trial in range(24) for past in injected[trial])
    assert memory_controls(make_setup(env={"name": "doors"})) == ["no_memory", "swapped"]


@pytest.mark.parametrize("memory", ["reflection", "history"])
def test_an_agent_that_is_given_another_memory_than_its_own_gets_a_warning(in_tmp_path, capsys, memory):
    checkpoint = PlainRun(make_experiment()).checkpoint
    find_player(make_experiment(trial={"memory": memory}), str(checkpoint.folder), "--agent")
    assert ("was trained with trial.memory 'reflection'" in capsys.readouterr().err) == (memory == "history")
