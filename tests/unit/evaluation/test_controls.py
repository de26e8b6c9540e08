import json

import pytest
from support import command, kuhn_pool, make_experiment, puppet_player, write_params

from mage_pipeline.evaluation.exact.bounds import Yardsticks
from mage_pipeline.evaluation.controls import choose_lenders, lend_memories, memory_controls
from mage_pipeline.rollout.matchups import evaluation_matchups
from mage_pipeline.rollout.trials import play_trials
from mage_pipeline.rollout.memory import Trials

PAPERS_PROTOCOL = {"redeal": False, "stop_on_success": True}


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
    assert all(len(each) == 12 and name not in each for name, each in lenders.items())
    assert len({name for each in lenders.values() for name in each}) > 190


@pytest.mark.parametrize("control", ["no_memory", "swapped"])
def test_a_control_sees_only_the_memory_that_it_is_lent(control):
    def say(prompt):
        return " rock" if prompt.endswith("I play") else f" {prompt.rpartition('they played ')[2].split('.')[0]}."

    pool = [{"name": "rock_100"}, {"name": "paper_100"}]
    experiment = make_experiment(
        population={"train": pool, "heldout": []}, trial={"memory": "both"}, evaluate={"trials": 4}
    )
    agent, matchups = puppet_player(experiment, say), evaluation_matchups(experiment)
    _, own = play_trials(experiment, agent, trials := Trials(matchups), 3)
    _, steps = play_trials(experiment, agent, Trials(matchups, lend_memories(experiment, control, trials)), 3)

    prompts = {(step.trial, step.episode): step.prompt for step in own if step.phase == "play"}
    assert "like to play paper" in prompts[4, 2]
    assert {step.phase for step in steps} == {"play"}
    for step in steps:
        assert step.prompt == prompts[((step.trial + 4) % 8, step.episode) if control == "swapped" else (0, 0)]


@pytest.mark.usefixtures("in_tmp_path")
def test_the_papers_figure_is_printed_only_under_its_protocol_and_for_its_pool():
    def printed(**sections):
        write_params(env={"name": "kuhn_poker"}, **sections)
        return command("eval", "--agent", "random", "--trials", 8)

    assert all(text in printed(trial=PAPERS_PROTOCOL) for text in ("Pass@3", "0.656", "0.508", "0.583 of the deals"))
    assert "0.656" not in printed(trial=PAPERS_PROTOCOL, population={"train": [{"name": "aggressive"}]})
    assert "Pass@3" not in printed()
    assert all(text in printed() for text in ("best without memory +0.12", "random 0.458"))


@pytest.mark.usefixtures("in_tmp_path")
def test_ten_episodes_are_reported_by_seat():
    write_params(evaluate={"episodes": 10, "trials": 4})
    summary = json.loads(command("eval", "--agent", "cycler", "--controls", "--json"))
    assert {(row["seat"], row["episode"]) for row in summary["by_seat"]} == {(s, n) for s in (0, 1) for n in range(10)}
    assert list(summary["controls"]) == ["random"]
