import math
from collections import Counter
from dataclasses import replace
from itertools import chain, groupby
from random import Random

import pytest
import torch
from pytest import approx
from support import (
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
from mage_pipeline.core.losses import RL_LOSSES, ReplyTokens, imitation
from mage_pipeline.core.players import new_step
from mage_pipeline.engines import Completion
from mage_pipeline.errors import MageError
from mage_pipeline.models.scoring import pack_samples
from mage_pipeline.prompts.styles import Prompt

SETTINGS = TrainConfig(minibatches=1, entropy_target=None, entropy=0.1, note_entropy=0.02, pull=0.05, kl=0.3)
# Tic-tac-toe has several turns, and actions of several tokens.
SETUP = make_setup(
    env={"name": "tic_tac_toe"},
    trial={"episodes": 2, "memory": "both"},
    rollout={"temperature": 0.6, "groups": 2, "group_size": 2},
)


def take_gradients(policy):
    gradients = torch.cat([weight.grad.flatten() for weight in policy.trainable().values()])
    policy.model.zero_grad()
    return gradients


def add_gradients(policy, settings, steps, losses=RL_LOSSES, measure_kl=False):
    """An update that stops short of changing the weights. Returns its metrics."""
    learner = Learner(policy, settings, losses)
    learner.step = float
    return learner.update(steps, measure_kl=measure_kl)


def against_uniform_play(step, logprobs):
    """For each token of a choice, the KL to uniform play with its share of the later ones', and the pull."""
    kls, pulls, reply = [], [], tuple(step.reply_ids)
    for place, own in enumerate(logprobs):
        counts = Counter(choice[place] for choice in step.choices if choice[:place] == reply[:place])
        uniform, own = torch.tensor([*counts.values()]) / counts.total(), own[[*counts]]
        kls.append((own.exp() * (own - uniform.log())).sum())
        pulls.append(-(uniform * own).sum())
    later = [sum(kl.item() for kl in kls[place + 1 :]) for place in range(len(reply))]
    return [kl + logprobs[place, reply[place]] * later[place] for place, kl in enumerate(kls)], pulls


def plain_row_pass(policy, steps):
    """The loss written out from its formula, a row per step. The ratio is 1 here, so nothing is clipped."""
    losses, drawn = [], []
    for step in steps:
        row = step.prompt_ids, step.reply_ids, step.choices, step.temperature
        with policy.as_base():
            base = plain_logprobs(policy.model, *row)
        logprobs = plain_logprobs(policy.model, *row)
        kls, pulls = against_uniform_play(step, logprobs) if step.choices else ((), ())
        for place, everything in enumerate(logprobs):
            token, allowed = step.reply_ids[place], everything[everything.isfinite()]
            gap = base[place, token] - everything[token]
            entropy = -(allowed.exp() * allowed).sum()
            extra = 0.1 * kls[place] + 0.05 * pulls[place] if step.choices else -0.02 * entropy
            ratio = (everything[token] - step.logprobs[place]).exp()
            losses.append(-step.advantage * ratio + extra + 0.3 * (gap.exp() - gap - 1))
            drawn.append(everything[token].item())
    torch.stack(losses).mean().backward()
    return drawn, take_gradients(policy)


@pytest.fixture(scope="module", params=["llama", "qwen3", "gemma2"])
def batch(request):
    policy, rng = make_policy(request.param), Random(0)
    steps = [replace(step, advantage=rng.gauss(0, 1)) for step in credited_steps(SETUP, policy)]
    return policy, steps, *plain_row_pass(policy, steps)


@pytest.mark.parametrize("pack_tokens", [1, 200, 100_000])
def test_packs_of_any_size_give_the_logprobs_and_gradients_of_plain_rows(batch, pack_tokens):
    policy, steps, logprobs, gradients = batch
    learner = Learner(policy, SETTINGS.model_copy(update={"pack_tokens": pack_tokens}))
    assert [*chain(*learner.logprobs(steps))] == approx(logprobs, abs=1e-4)
    add_gradients(policy, learner.settings, steps)
    assert (take_gradients(policy) - gradients).norm() < 1e-4 * gradients.norm()


def test_every_sampled_token_is_trained_from_a_ratio_of_one():
    policy = make_policy()
    steps = credited_steps(SETUP, policy)
    assert {step.phase for step in steps} == {"play", "reflect"}
    settings = SETTINGS.model_copy(update={"minibatch_steps": 7})
    metrics = Learner(policy, settings).update(steps)
    assert metrics["tokens/trained"] == sum(len(step.reply_ids) for step in steps)
    assert metrics["sampler_mismatch"] < 1e-3
    assert metrics["kl"] > 0
    # The weights have moved since, and the metric can tell.
    assert add_gradients(policy, SETTINGS, steps)["sampler_mismatch"] > 1e-2


def test_minibatches_and_epochs_set_the_number_of_optimiser_steps(monkeypatch):
    policy, calls = make_policy(), []
    steps = credited_steps(make_setup(), policy)[:25]
    monkeypatch.setattr(Learner, "step", lambda self: calls.append(1) or 0.0)
    settings = TrainConfig(minibatch_steps=10, epochs=2)
    Learner(policy, settings).update(steps)
    assert len(calls) == 6
    Learner(policy, TrainConfig(minibatches=5)).update(steps)
    assert len(calls) == 6 + 5


def test_each_epoch_takes_all_the_steps_in_a_new_order_of_whole_trials(monkeypatch):
    policy, seen = make_policy(), []
    steps = credited_steps(make_setup(), policy)
    monkeypatch.setattr(Learner, "packs", lambda self, batch: seen.extend(batch) or [])
    monkeypatch.setattr(Learner, "step", lambda self: 0.0)
    settings = TrainConfig(minibatch_steps=10, epochs=2)
    Learner(policy, settings).update(steps)
    first, second = seen[: len(steps)], seen[len(steps) :]
    assert first != second
    for epoch in (first, second):
        assert sorted(map(id, epoch)) == sorted(map(id, steps))
        assert len([*groupby(step.trial for step in epoch)]) == len({step.trial for step in steps})


def test_the_tree_computes_far_fewer_tokens_than_rows():
    policy = make_policy()
    steps = credited_steps(make_setup(trial={"memory": "history"}, rollout={"groups": 16, "group_size": 8}), policy)
    computed = add_gradients(policy, SETTINGS, steps)["tokens/computed"]
    assert 10 * computed < sum(len(step.prompt_ids) for step in steps)


def test_the_learner_trains_on_the_samplers_own_split_of_a_reply():
    setup, policy = make_setup(rollout={"max_reply_tokens": 9}), make_policy()
    unusual = tuple(token for letter in " rock." for token in TOKENIZER.encode(letter))
    assert unusual != TOKENIZER.encode(" rock.")
    played = play(setup, puppet_player(setup, lambda prompt: " rock" if prompt.endswith("I play") else unusual))
    note = next(step for step in played.steps if step.phase == "reflect")
    [pack] = pack_samples(policy, [note], None)
    expected = plain_logprobs(policy.model, note.prompt_ids, unusual)[range(len(unusual)), unusual]
    assert pack.score().logprobs.tolist() == approx(expected.tolist(), abs=1e-4)


def test_a_gradient_that_is_not_finite_is_never_applied():
    policy = make_policy()
    steps = [replace(step, advantage=math.nan) for step in credited_steps(make_setup(), policy)]
    with pytest.raises(MageError, match="not finite"):
        Learner(policy, SETTINGS).update(steps)
    assert all(weight.isfinite().all() for weight in policy.trainable().values())


def test_later_minibatches_are_clipped_against_the_learners_own_start():
    """A sampler that is off by the same factor everywhere scales the gradient, which Adam ignores."""
    settings, weights = TrainConfig(entropy_target=None, minibatch_steps=10, learning_rate=0.003), []
    steps = [replace(step, advantage=step.trial - 1.5) for step in credited_steps(SETUP, make_policy())]
    for gap in (0, 0.5):
        policy = make_policy()
        shifted = [replace(step, logprobs=[logprob - gap for logprob in step.logprobs]) for step in steps]
        unclipped = settings.model_copy(update={"max_grad_norm": 1e9})
        metrics = Learner(policy, unclipped).update(shifted)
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
            add_gradients(policy, SETTINGS.model_copy(update={"gradient_checkpointing": enabled}), steps)
        assert (take_gradients(policy) - gradients).norm() < 1e-4 * gradients.norm()
        stored[enabled] = sum(sizes)
    assert stored[True] < stored[False] / 3


def test_a_kl_that_the_loss_does_not_use_is_computed_only_when_asked_for():
    policy = make_policy()
    steps = credited_steps(make_setup(), policy)
    assert "kl" not in add_gradients(policy, TrainConfig(), steps)
    assert add_gradients(policy, TrainConfig(), steps, measure_kl=True)["kl"] > 0


def test_a_step_can_say_which_terms_it_is_for_and_with_what_weight():
    def gradients(steps, losses):
        add_gradients(policy, SETTINGS, steps, losses)
        return take_gradients(policy) * sum(step.reply_tokens for step in steps)

    policy = make_policy()
    steps = credited_steps(make_setup(), policy)
    usual, shown = steps[:30], steps[30:]
    usual_terms = dict.fromkeys((term.__name__ for term in RL_LOSSES), 1)
    mixed = [replace(step, weights=usual_terms) for step in usual]
    mixed += [replace(step, weights={"imitation": 3}) for step in shown]
    expected = gradients(usual, RL_LOSSES) + 3 * gradients(shown, [imitation])
    assert (gradients(mixed, [*RL_LOSSES, imitation]) - expected).norm() < 1e-4 * expected.norm()


def test_a_term_is_given_the_hidden_state_from_which_each_token_was_drawn():
    policy = make_policy()
    steps = credited_steps(SETUP, policy)
    [pack] = pack_samples(policy, steps, 100_000)
    states = ReplyTokens(pack.samples, pack.score()).hidden.split([step.reply_tokens for step in pack.samples])
    assert {step.phase for step in pack.samples} == {"play", "reflect"}
    for step, own in zip(pack.samples, states, strict=True):
        row = torch.tensor([[*step.prompt_ids, *step.reply_ids]])
        expected = policy.model(row, output_hidden_states=True).hidden_states[-1][0, len(step.prompt_ids) - 1 : -1]
        is_drawn = torch.tensor(step.logprobs) != 0
        assert torch.allclose(own, expected * is_drawn[:, None], atol=1e-4)


def test_the_kl_between_successive_policies_grows_with_the_square_of_the_step():
    steps = credited_steps(make_setup(rollout={"groups": 16}), make_policy())
    moved = []
    for rate in (1e-4, 3e-4):
        (learner := Learner(make_policy(), TrainConfig(learning_rate=rate, minibatches=1))).update(steps)
        moved.append(learner.kl_moved(steps))
    assert moved[1] / moved[0] == approx(9, rel=0.3)


@pytest.mark.parametrize(("terms", "trained"), [({}, {"play"}), ({"kl": 0.1}, {"play", "reflect"})])
def test_a_note_that_was_all_but_sure_is_left_out_unless_another_term_needs_it(terms, trained):
    steps = [
        replace(step, logprobs=[-0.001] * step.reply_tokens) for step in credited_steps(make_setup(), make_policy())
    ]
    metrics = Learner(make_policy(), TrainConfig(**terms)).update(steps)
    assert metrics["tokens/trained"] == sum(step.reply_tokens for step in steps if step.phase in trained)


def test_in_bfloat16_the_heads_gradient_gets_no_worse_as_a_pack_grows():
    policy, rng = make_policy("qwen3", adapter=False), Random(0)
    policy.train_whole()
    replies = [Completion(tuple(rng.choices(range(200), k=128)), (), "stop") for _ in range(64)]
    steps = [new_step(Prompt("", (n, 7)), 1, "", reply, "") for n, reply in enumerate(replies)]

    def gradient(dtype, pack_tokens):
        policy.dtype, learner = dtype, Learner(policy, TrainConfig(pack_tokens=pack_tokens), [imitation])
        learner.backward(learner.packs(steps))
        return policy.head.grad.clone()

    exact = gradient(torch.float32, 10_000)
    small, large = ((gradient(torch.bfloat16, size) - exact).norm() for size in (130, 10_000))
    assert large < 1.2 * small
