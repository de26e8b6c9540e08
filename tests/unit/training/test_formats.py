"""A model that cannot write a valid move is taught the format by itself."""

import pytest
from support import NEGOTIATION, PlainRun, make_experiment

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def first_iteration(game=NEGOTIATION, steps=None, **rollout):
    experiment = make_experiment(
        model={"name": "scratch"},
        env={"name": game},
        trial={"memory": "history", "episodes": 2},
        rollout={"groups": 8, "max_reply_tokens": 4} | rollout,
        warmup={"steps": steps, "trials": 32},
    )
    return PlainRun(experiment).train().metrics


def test_a_model_from_scratch_plays_a_game_in_free_text_from_its_first_iteration(capsys):
    metrics = first_iteration()
    assert metrics["invalid_share"] + metrics["cut_off_share"] < 0.15
    assert metrics["forfeit_share"] == 0
    assert "it is taught the format" in capsys.readouterr().err


def test_no_steps_of_warm_up_turn_that_off():
    assert first_iteration(steps=0)["forfeit_share"] > 0.9


@pytest.mark.parametrize("rollout", [{}, {"style": "reasoning"}], ids=["a choice", "no room for a tag"])
def test_nothing_is_taught_where_it_cannot_help(capsys, rollout):
    first_iteration("rps", **rollout)
    assert "taught" not in capsys.readouterr().err
