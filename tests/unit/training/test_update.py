import math
from dataclasses import replace
from itertools import groupby
from random import Random

import pytest
import torch
from pytest import approx
from support import (
    TOKENIZER,
    credited_steps,
    make_experiment,
    make_policy,
    plain_logprobs,
    play,
    puppet_player,
)

from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.errors import MageError
from mage_pipeline.training.advantages import add_advantages
from mage_pipeline.training.optimizer import Optimizer
from mage_pipeline.training.scoring import Pack, plan_packs
from mage_pipeline.training.update import PolicyGradient, update

SETTINGS = TrainConfig(entropy=0.1, note_entropy=0.02, pull=0.05, kl=0.3)
# Tic-tac-toe has several turns, and actions of several tokens.
EXPERIMENT = make_experiment(
    env={"name": "tic_tac_toe"},
    trial={"episodes": 2, "memory": "both"},
    rollout={"temperature": 0.6, "groups": 2, "group_size": 2},
)


def take_gradients(policy):
    gradients = torch.cat([weight.grad.flatten() for weight in policy.trainable().values()])
    policy.model.zero_grad()
    return gradients


def plain_row_pass(policy, steps):
    """The loss written out from its formula, a row per step. The ratio is 1 here, so nothing is clipped."""
    losses, drawn = [], []
    for step in steps:
        row = step.prompt_ids, step.reply_ids, step.choices, step.temperature
        with policy.as_base():
            base = plain_logprobs(policy.model, *row)
        for place, everything in enumerate(plain_logprobs(policy.model, *row)):
            token, allowed = step.reply_ids[place], everything[everything.isfinite()]
            gap = base[place, token] - everything[token]
            entropy = -(allowed.exp() * allowed).sum()
            extra = -0.1 * entropy - 0.05 * allowed.mean() if step.choices else -0.02 * entropy
            ratio = (everything[token] - step.logprobs[place]).exp()
            losses.append(-step.advantage * ratio + extra + 0.3 * (gap.exp() - gap - 1))
            drawn.append(everything[token].item())
    torch.stack(losses).mean().backward()
    return drawn, take_gradients(policy)


@pytest.fixture(scope="module", params=["llama", "qwen3", "gemma2"])
def batch(request):
    policy, rng = make_policy(request.param), Random(0)
    steps = [replace(step, advantage=rng.gauss(0, 1)) for step in credited_steps(EXPERIMENT, policy)]
    return policy, steps, *plain_row_pass(policy, steps)


@pytest.mark.parametrize("pack_tokens", [1, 200, 100_000])
def test_packs_of_any_size_give_the_logprobs_and_gradients_of_plain_rows(batch, pack_tokens):
    policy, steps, logprobs, gradients = batch
    by_step = {}
    for indices in plan_packs(policy, steps, pack_tokens):
        pack = Pack(policy, steps, indices)
        scored = pack.score().logprob.split([len(steps[index].reply_ids) for index in pack.indices])
        by_step |= dict(zip(pack.indices, scored, strict=True))
    assert torch.cat([by_step[index] for index in range(len(steps))]).tolist() == approx(logprobs, abs=1e-4)

    PolicyGradient(policy, SETTINGS.model_copy(update={"pack_tokens": pack_tokens})).accumulate(steps)
    assert (take_gradients(policy) - gradients).norm() < 1e-4 * gradients.norm()


def test_every_sampled_token_is_trained_from_a_ratio_of_one():
    policy = make_policy()
    steps = credited_steps(EXPERIMENT, policy)
    assert {step.phase for step in steps} == {"play", "reflect"}
    settings = SETTINGS.model_copy(update={"minibatch_steps": 7})
    metrics = update(policy, Optimizer(policy, settings), steps, settings, seed=0)
    assert metrics["tokens/trained"] == sum(len(step.reply_ids) for step in steps)
    assert metrics["sampler_mismatch"] < 1e-3
    assert metrics["kl"] > 0
    # The weights have moved since, and the metric can tell.
    assert PolicyGradient(policy, SETTINGS).accumulate(steps)["sampler_mismatch"] > 1e-2


def test_minibatches_and_epochs_set_the_number_of_optimiser_steps(monkeypatch):
    policy, calls = make_policy(), []
    steps = credited_steps(make_experiment(), policy)[:25]
    monkeypatch.setattr(Optimizer, "step", lambda self: calls.append(1) or 0.0)
    settings = TrainConfig(minibatch_steps=10, epochs=2)
    update(policy, Optimizer(policy, settings), steps, settings, seed=0)
    assert len(calls) == 6


def test_each_epoch_takes_all_the_steps_in_a_new_order_of_whole_trials(monkeypatch):
    policy, seen = make_policy(), []
    steps = credited_steps(make_experiment(), policy)
    metrics = dict.fromkeys(("sampler_mismatch", "tokens/trained", "tokens/computed"), 0)
    monkeypatch.setattr(PolicyGradient, "accumulate", lambda self, batch, starts=None: seen.extend(batch) or metrics)
    monkeypatch.setattr(Optimizer, "step", lambda self: 0.0)
    settings = TrainConfig(minibatch_steps=10, epochs=2)
    update(policy, Optimizer(policy, settings), steps, settings, seed=0)
    first, second = seen[: len(steps)], seen[len(steps) :]
    assert first != second
    for epoch in (first, second):
        assert sorted(map(id, epoch)) == sorted(map(id, steps))
        assert len([*groupby(step.trial for step in epoch)]) == len({step.trial for step in steps})


def test_the_tree_computes_far_fewer_tokens_than_rows():
    policy = make_policy()
    steps = credited_steps(
        make_experiment(trial={"memory": "history"}, rollout={"groups": 16, "group_size": 8}), policy
    )
    computed = PolicyGradient(policy, SETTINGS).accumulate(steps)["tokens/computed"]
    assert 10 * computed < sum(len(step.prompt_ids) for step in steps)


def test_the_learner_trains_on_the_samplers_own_split_of_a_reply():
    experiment, policy = make_experiment(rollout={"max_reply_tokens": 9}), make_policy()
    unusual = tuple(token for letter in " rock." for token in TOKENIZER.encode(letter))
    assert unusual != TOKENIZER.encode(" rock.")
    rollouts = play(
        experiment, puppet_player(experiment, lambda prompt: " rock" if prompt.endswith("I play") else unusual)
    )
    note = next(step for step in add_advantages(experiment, rollouts, {}).advantages if step.phase == "reflect")
    pack = Pack(policy, [note], [0])
    expected = plain_logprobs(policy.model, note.prompt_ids, unusual)[range(len(unusual)), unusual]
    assert pack.score().logprob.tolist() == approx(expected.tolist(), abs=1e-4)


def test_a_gradient_that_is_not_finite_is_never_applied():
    policy = make_policy()
    steps = [replace(step, advantage=math.nan) for step in credited_steps(make_experiment(), policy)]
    with pytest.raises(MageError, match="not finite"):
        update(policy, Optimizer(policy, SETTINGS), steps, SETTINGS, seed=0)
    assert all(weight.isfinite().all() for weight in policy.trainable().values())


def test_later_minibatches_are_clipped_against_the_learners_own_start():
    """A sampler that is off by the same factor everywhere scales the gradient, which Adam ignores."""
    settings, weights = TrainConfig(entropy=0, note_entropy=0, minibatch_steps=10, learning_rate=0.003), []
    steps = credited_steps(EXPERIMENT, make_policy())
    for gap in (0, 0.5):
        policy = make_policy()
        shifted = [replace(step, logprobs=[logprob - gap for logprob in step.logprobs]) for step in steps]
        unclipped = settings.model_copy(update={"max_grad_norm": 1e9})
        metrics = update(policy, Optimizer(policy, unclipped), shifted, unclipped, seed=0)
        assert metrics["sampler_gap"] == approx(gap, abs=1e-4)
        assert metrics["clipped_share"] > 0
        weights.append(torch.cat([weight.flatten() for weight in policy.trainable().values()]))
    assert torch.allclose(*weights, atol=1e-4)


def test_gradient_checkpointing_gives_the_same_gradients_and_stores_far_less(batch):
    policy, steps, _, gradients = batch
    stored = {}
    for enabled in (False, True):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, seen=sizes: seen.append(t.numel()) or t, lambda t: t):
            PolicyGradient(policy, SETTINGS.model_copy(update={"gradient_checkpointing": enabled})).accumulate(steps)
        assert (take_gradients(policy) - gradients).norm() < 1e-4 * gradients.norm()
        stored[enabled] = sum(sizes)
    assert stored[True] < stored[False] / 3


def test_a_kl_that_the_loss_does_not_use_is_computed_only_when_asked_for():
    policy = make_policy()
    steps = credited_steps(make_experiment(), policy)
    assert "kl" not in PolicyGradient(policy, TrainConfig()).accumulate(steps)
    assert PolicyGradient(policy, TrainConfig(), measure_kl=True).accumulate(steps)["kl"] > 0


def test_in_a_free_reply_the_pull_acts_where_the_action_is_chosen_and_among_the_legal_ones():
    reply = "rock? <action>rock</action> No: <action>paper</action>"
    experiment = make_experiment(trial={"episodes": 1}, rollout={"style": "reasoning", "max_reply_tokens": 60})
    steps, policy = play(experiment, puppet_player(experiment, lambda _: reply)).steps[:2], make_policy()
    place, *branches = steps[0].fork
    assert TOKENIZER.decode(steps[0].reply_ids[place:]) == "paper</action>"
    assert sorted(TOKENIZER.decode([token]) for token in branches) == ["paper", "rock", "scissors"]
    logprobs = plain_logprobs(policy.model, steps[0].prompt_ids, steps[0].reply_ids)
    expected = [0] * len(logprobs)
    expected[place] = -logprobs[place, branches].log_softmax(0).mean().item()
    scores = Pack(policy, steps, [0, 1]).score()
    assert scores.pull.tolist() == approx(2 * expected, abs=1e-5)
    assert scores.logprob[place].item() == approx(logprobs[place, steps[0].reply_ids[place]].item(), abs=1e-5)
