"""A checkpoint in a pool."""

import shutil
from pathlib import Path

import pytest
from support import NEGOTIATION, PlainRun, make_experiment, make_setup, play

from mage_pipeline.core.players import ScriptedPlayer
from mage_pipeline.envs.base import Uniform
from mage_pipeline.errors import InputError
from mage_pipeline.league.entrants import regulars
from mage_pipeline.pipeline.fingerprint import fingerprint
from mage_pipeline.pipeline.workspace import Workspace
from mage_pipeline.storage.agents import pinned_agent

SCRATCH = {"model": {"name": "scratch"}, "rollout": {"note_form": "words"}}


@pytest.fixture
def rival(in_tmp_path):
    """A model from scratch that writes notes. Its checkpoints are rival/0 and rival/1."""
    pinned_agent.cache_clear()
    return PlainRun(make_experiment(**SCRATCH), "rival").train()


def agent(path="rival/1", name="rival"):
    return {"name": name, "kind": "agent", "options": {"checkpoint": path}}


def against(*train, heldout=(), **sections):
    return make_experiment(population={"train": [*train], "heldout": [*heldout]}, **sections)


def test_it_plays_by_its_own_memory_and_leaves_the_learners_model_alone(rival):
    run = PlainRun(against(agent(), trial={"memory": "history"})).train(2)
    for trial in run.played.trials:
        note = trial.opponent.memory.episodes[1].note
        assert note.startswith("Colour:")
        assert note in trial.opponent.steps[-1].prompt
        assert "Colour" not in trial.agent.steps[-1].prompt
    assert run.metrics["sampler_gap"] < 1e-3


def test_it_takes_the_other_of_two_roles(in_tmp_path):
    game = {"env": {"name": NEGOTIATION}, "model": {"name": "scratch"}}
    PlainRun(make_experiment(**game, trial={"memory": "history", "seats": [0]}), "seller")
    trials = PlainRun(against(agent("seller/0"), **game, trial={"memory": "history"})).train().played.trials
    assert {(step.seat, "I sell" in step.prompt) for trial in trials for step in trial.opponent.steps} == {(0, True)}


def test_it_is_known_by_its_weights_and_not_by_its_place(rival):
    shutil.copytree("rival/1", "copy")
    own, moved, other = (against(agent(path)) for path in ("rival/1", "copy", "rival/0"))
    for known_as in (lambda run: fingerprint(run, "train").key(None), lambda run: regulars(run.setup())[-1].id):
        assert known_as(own) == known_as(moved) != known_as(other)
    assert against(agent(), heldout=[agent("rival/0", "younger")]).setup().pool("heldout")
    with pytest.raises(InputError, match="'twin' is also in the training pool, as 'rival'"):
        against(agent(), heldout=[agent("copy", "twin")])


def test_whoever_has_met_it_remembers_that_after_it_is_gone(rival):
    PlainRun(against(agent()), "later")
    Path("rival/1").rename("moved")
    with pytest.raises(InputError, match="'moved' was trained on by the weights that this run starts from"):
        against({"name": "cycler"}, heldout=[agent("moved", "moved")], train={"resume_from": "later/0"})


def test_a_run_never_plays_another_agent_than_the_one_that_it_read(rival):
    def replace_it():
        shutil.rmtree("rival/1")
        shutil.copytree("rival/0", "rival/1")

    setup = against(agent()).setup()
    before = play(setup, ScriptedPlayer(Uniform())).episodes
    replace_it()
    assert play(setup, ScriptedPlayer(Uniform())).episodes == before
    pinned_agent.cache_clear()  # As in a worker that starts later.
    with pytest.raises(InputError, match="was replaced during this run"):
        play(setup, ScriptedPlayer(Uniform()))


def test_mistakes_are_named(rival):
    with pytest.raises(InputError, match=r"population.train\[0\].options.checkpoint: .*nowhere is not a checkpoint"):
        against(agent("nowhere"))
    with pytest.raises(InputError, match="an agent cannot teach"):
        make_setup(population={"guests": [agent()]}, warmup={"teacher": "rival"})
    shutil.copytree("rival/1", "outputs/train/checkpoint")
    with pytest.raises(InputError, match="the opponent 'rival': this run would overwrite"):
        Workspace("outputs").protect_inputs(against(agent("outputs/train/checkpoint")))
