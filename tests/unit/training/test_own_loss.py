"""A loss term from a user's own file."""

from pathlib import Path

import pytest
from pytest import approx
from support import ROOT, PlainRun, make_experiment

from mage_pipeline.errors import InputError
from mage_pipeline.pipeline.fingerprint import fingerprint

pytestmark = pytest.mark.usefixtures("in_tmp_path")

EXAMPLE = f"{ROOT}/examples/explore_first.py:explore_first"


def with_term(body, **train):
    Path("mine.py").write_text(f"def term(tokens, settings): return {body}")
    return make_experiment(train={"loss_term": "mine.py:term", **train})


def test_the_example_adds_its_mean_to_the_loss_and_logs_its_own_metric():
    usual, own = (
        PlainRun(make_experiment(train={"loss_term": term, "minibatches": 1}), str(bool(term))).train().metrics
        for term in (None, EXAMPLE)
    )
    assert own["loss"] - usual["loss"] == approx(own["loss_term"], abs=1e-6)
    assert own["loss_term"] == approx(-0.05 * own["first_episode_entropy"])
    assert 0 < own["first_episode_entropy"] < own["entropy"]


def test_the_agent_learns_what_the_term_asks_for():
    body = "-9 * tokens.per_step(step.answer == 'paper' for step in tokens.steps) * tokens.logprobs"
    steps = PlainRun(with_term(body, learning_rate=0.01)).train(6).played.steps
    throws = [step.answer for step in steps if step.phase == "play"]
    assert throws.count("paper") > 0.8 * len(throws)


def test_an_edit_to_it_trains_again_and_does_not_reach_the_evaluation():
    first, second = (with_term(f"{weight} * tokens.entropy") for weight in (1, 2))
    assert fingerprint(first, "train").digests != fingerprint(second, "train").digests
    assert fingerprint(first, "evaluate") == fingerprint(second, "evaluate")


@pytest.mark.parametrize(("body", "given"), [("tokens.entropy.mean()", r"one of shape \[\]"), ("None", "None")])
def test_a_term_without_a_value_for_each_token_is_refused(body, given):
    with pytest.raises(InputError, match=f"train.loss_term: mine.py:term should return .* gave {given}"):
        PlainRun(with_term(body)).train()


def test_a_term_that_is_not_there_is_refused_before_any_work():
    with pytest.raises(InputError, match=r"train\.loss_term: .*missing\.py"):
        make_experiment(train={"loss_term": "missing.py:term"})
