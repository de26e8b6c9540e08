"""`examples/mage_in_one_file.py` is the package's method."""

import ast
import random
import sys
from copy import deepcopy
from dataclasses import replace
from statistics import fmean

import pandas as pd
import pytest
import torch
from pytest import approx
from support import PAPER_CREDIT, ROOT, make_policy

from examples import mage_in_one_file as example
from mage_pipeline.config import CreditConfig
from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.core.learner import Learner
from mage_pipeline.core.losses import ReplyTokens
from mage_pipeline.core.types import Step
from mage_pipeline.credit import assign_credit
from mage_pipeline.models.scoring import Scores


class TwoTries(example.Doors):
    """A second try after a wrong door, so that episodes have several steps and several anchors."""

    tried = ()

    def observe(self):
        return [*self.tried]

    def step(self, action):
        reward = super().step(action)
        self.is_over, self.tried = bool(reward or self.tried), (action,)
        return reward


@pytest.fixture(params=[(example.Doors, 2), (TwoTries, 3)], ids=["doors", "longer"])
def played(request, monkeypatch):
    """A policy and its trials, with their advantages."""
    for name, value in zip(("Doors", "EPISODES"), request.param, strict=True):
        monkeypatch.setattr(example, name, value)
    random.seed(0)
    torch.manual_seed(0)
    example.play_trials(policy := example.Policy(), trials := example.sample_trials())
    example.assign_credit(trials)
    return policy, trials


def test_its_returns_and_advantages_are_the_packages(played):
    steps = pd.DataFrame(
        {"group": trial.group, "trial": number, "opponent": "doors", **vars(step)}
        for number, trial in enumerate(played[1])
        for step in trial.steps
    )
    settings = CreditConfig(**PAPER_CREDIT | {"gamma_step": example.GAMMA_STEP, "gamma_episode": example.GAMMA_EPISODE})
    ours = assign_credit(steps.drop(columns=["step_return", "advantage"]), settings)
    assert steps.advantage.std() > 0.5
    for column in ("step_return", "advantage"):
        assert [*ours[column]] == approx([*steps[column]])


@pytest.mark.parametrize("phase", example.CHOICES)
def test_its_loss_and_gradient_are_the_packages(played, phase):
    policy, choices = deepcopy(played[0]), example.CHOICES[phase]
    steps = [step for trial in played[1] for step in trial.steps if step.phase == phase]
    with torch.no_grad():  # The policy moves so far that both clips come into play.
        policy.head.weight.add_(torch.randn_like(policy.head.weight) / 6)
    logprobs = policy([step.prompt for step in steps], choices)
    drawn = logprobs[range(len(steps)), [choices.index(step.reply) for step in steps]]
    assert any(step.advantage < 0 and new - step.logprob > 1.1 for step, new in zip(steps, drawn, strict=True))

    row = Step("", (), 0, (), 1, "", (0,), (), "choice", "ok", "", phase=phase)
    rows = [replace(row, logprobs=[s.logprob], old_logprobs=[s.logprob], advantage=s.advantage) for s in steps]
    entropy = torch.distributions.Categorical(logits=logprobs).entropy()
    settings = TrainConfig(entropy=example.ENTROPY, note_entropy=example.ENTROPY, pull=example.PULL)
    scores = Scores(drawn, entropy, entropy, entropy, -logprobs.mean(1), None)
    ours = Learner(make_policy(), settings).loss(ReplyTokens(rows, scores))

    theirs = example.losses(logprobs, steps)
    gradients = [torch.autograd.grad(loss.mean(), policy.head.weight, retain_graph=True)[0] for loss in (ours, theirs)]
    assert ours.tolist() == approx(theirs.tolist(), abs=1e-5)
    assert torch.allclose(*gradients, atol=1e-6)


def test_it_imports_only_torch_and_the_standard_library():
    tree = ast.parse((ROOT / "examples/mage_in_one_file.py").read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = {(getattr(node, "module", "") or node.names[0].name).partition(".")[0] for node in imports}
    assert names - sys.stdlib_module_names == {"torch"}


@pytest.mark.slow
def test_it_learns_to_ask_first_and_then_to_open_the_right_door():
    policy, trials = example.train(seed=0), example.sample_trials()
    example.play_trials(policy, trials)
    assert fmean(trial.steps[0].reply == "ask" for trial in trials) > 0.95
    assert fmean(trial.rewards[1] for trial in trials) > 0.95
