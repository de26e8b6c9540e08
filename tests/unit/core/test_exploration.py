"""The entropy bonus and the pull act on whole actions, however those are spelled."""

import math
import re
from dataclasses import replace
from itertools import chain

import pytest
import torch
from pytest import approx
from support import (
    CHOICES,
    NEGOTIATION,
    TOKENIZER,
    credited_steps,
    make_policy,
    make_setup,
    plain_logprobs,
    play,
    puppet_player,
)

from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.core.learner import Learner
from mage_pipeline.core.types import Step
from mage_pipeline.models.scoring import pack_samples
from mage_pipeline.prompts.styles import spell_alternatives

PROMPT = TOKENIZER.encode("I play")
REASONING = {"style": "reasoning", "max_reply_tokens": 80}


def each_choice():
    """`CHOICES` has one action of one token, and three that begin alike."""
    return [Step("", PROMPT, 0, CHOICES, 1, "", own, (0,) * len(own), "choice", "ok", "") for own in CHOICES]


def odds_of_choices(policy):
    return torch.stack(
        [plain_logprobs(policy.model, PROMPT, own, CHOICES)[range(len(own)), own].sum() for own in CHOICES]
    ).exp()


def gradient(policy, value):
    return torch.cat([part.flatten() for part in torch.autograd.grad(value, [*policy.trainable().values()])])


def test_on_average_a_choice_gives_the_entropy_of_whole_actions_and_its_gradient():
    odds = odds_of_choices(policy := make_policy())
    exact = -(odds * odds.log()).sum()
    scores = [pack_samples(policy, [step], None)[0].score() for step in each_choice()]
    mean = sum(own.action_entropy.sum() * odd for own, odd in zip(scores, odds.detach(), strict=True))
    assert mean.item() == approx(exact.item(), abs=1e-5)
    assert torch.allclose(gradient(policy, mean), gradient(policy, exact), atol=1e-5)
    assert [own.most_entropy.sum().item() for own in scores] == approx([math.log(4)] * 4)


def test_the_pull_alone_makes_all_actions_equally_likely():
    learner = Learner(policy := make_policy(), TrainConfig(entropy_target=None, pull=1, learning_rate=0.003))
    assert odds_of_choices(policy).tolist() != approx([0.25] * 4, abs=0.1)
    for _ in range(60):
        learner.update(each_choice())
    assert odds_of_choices(policy).tolist() == approx([0.25] * 4, abs=0.02)


@pytest.mark.parametrize(("target", "factor"), [(1, 1), (0, -1)])
def test_the_bonus_rises_below_its_target_and_falls_above_it_and_is_kept(target, factor):
    settings = TrainConfig(entropy_target=(target, target))
    learner = Learner(policy := make_policy(), settings)
    metrics = learner.update(credited_steps(make_setup(), policy))
    assert 0 < metrics["action_entropy"] < 1
    assert factor * learner.action_bonus > factor * metrics["action_bonus"]
    (resumed := Learner(policy, settings)).load_state_dict(learner.state_dict())
    assert resumed.action_bonus == learner.action_bonus


def test_the_target_is_for_the_last_episode_alone():
    def measured(steps):
        return Learner(make_policy(), TrainConfig(minibatches=1)).update(steps)["action_entropy"]

    steps = credited_steps(make_setup(trial={"memory": "history"}), make_policy())
    first, last = ([step for step in steps if step.episode == episode] for episode in (0, 2))
    assert measured(steps) == approx(measured(last), abs=1e-5)
    assert measured(steps) != approx(measured(first), abs=1e-3)


def first_step(reply, **sections):
    setup = make_setup(trial={"episodes": 1}, **sections)
    return play(setup, puppet_player(setup, lambda _: reply)).steps[0]


@pytest.mark.parametrize(
    ("reply", "others"),
    [
        ("rock? <action>rock</action> No: <action>paper</action>", {">rock</action>", ">scissors</action>"}),
        ("<action> paper </action>", {"> rock </action>", "> scissors </action>"}),
        ("<action>\npaper\n</action> So.", {"\nrock\n</action>", "\nscissors\n</action>"}),
        ("<ACTION>Paper</ACTION>", {">Rock</ACTION>", ">Scissors</ACTION>"}),
        ("<action>**paper**</action>", {"*rock**</action", "*scissors**</action"}),
    ],
)
def test_the_other_actions_are_spelled_as_the_reply_spells_its_own(reply, others):
    step = first_step(reply, rollout=REASONING)
    (place,), (own, *rest) = step.branch_point, step.alternatives
    assert step.reply_ids[place : place + len(own)] == own
    assert "paper" in TOKENIZER.decode(own).lower()
    assert {*map(TOKENIZER.decode, rest)} == others


class JoinsTagAndLetter:
    """Spells '>B' as one token and '>ask' as two, as Qwen's vocabulary does."""

    end, words = -1, []

    def encode(self, text):
        pieces = re.findall(r"(?s)</|>[A-Z]\b|\w+|.", text)
        self.words += {*pieces} - {*self.words}
        return tuple(map(self.words.index, pieces))

    def decode(self, tokens):
        return "".join(self.words[token] for token in tokens if token != self.end)


@pytest.mark.parametrize("action", ["B", "ask"])
def test_the_actions_part_in_the_opening_tag_even_where_it_shares_their_token(action):
    reply = (tokenizer := JoinsTagAndLetter()).encode(f"So.\n<action>{action}</action>")
    _, alternatives = spell_alternatives(tokenizer, reply, action, action, ("B", "C", "ask"))
    parting = next(tokens for tokens in zip(*alternatives, strict=False) if len({*tokens}) > 1)
    assert sorted(tokenizer.words[token] for token in parting) == [">", ">B", ">C"]


def test_in_a_free_reply_they_leave_the_thought_alone():
    step, policy = first_step("I like rock. <action>paper</action>", rollout=REASONING), make_policy()
    scores = pack_samples(policy, [replace(step)], None)[0].score()
    logprobs = plain_logprobs(policy.model, step.prompt_ids, step.reply_ids)
    throws = [*chain(*map(TOKENIZER.encode, ("paper", "rock", "scissors")))]
    odds = logprobs[place := step.reply_ids.index(throws[0]), throws]
    assert scores.action_entropy.nonzero().tolist() == [[place]]
    assert scores.action_entropy[place].item() == approx(-(odds.softmax(0) @ odds.log_softmax(0)).item(), abs=1e-5)
    assert scores.pull[place].item() == approx(-odds.mean().item(), abs=1e-5)
    assert not scores.pull[: place - 1].any()
    assert scores.pull[-1].item() == approx(-logprobs[-1, step.reply_ids[-1]].item(), abs=1e-5)  # It keeps the ending.
    assert scores.logprobs[place].item() == approx(odds[0].item(), abs=1e-5)


def test_where_no_actions_are_listed_the_random_players_stand_for_them():
    step = first_step(" offer 7\n", env={"name": NEGOTIATION}, rollout={"max_reply_tokens": 16})
    own, *others = map(TOKENIZER.decode, step.alternatives)
    assert own == " offer 7\n"
    assert len(others) > 10
    assert all(re.fullmatch(r" (accept|offer \d+)\n", other) for other in others)
