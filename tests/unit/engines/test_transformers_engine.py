from collections import Counter
from unittest.mock import Mock

import pytest
import torch
from pytest import approx
from support import CHOICES, TOKENIZER, assert_replies_end_as_asked, make_policy, plain_logprobs, shake

from mage_pipeline.engines import Request, Sampling
from mage_pipeline.engines.decoding import PartialCompletion, draw_next
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.storage.checkpoint import Checkpoint, Weights

PROMPTS = [TOKENIZER.encode("Rock, paper, scissors. " * count + "I play") for count in (1, 2, 5)]
REQUESTS = [
    Request(PROMPTS[seed % 3], seed, 12, frozenset(range(20)) | TOKENIZER.ends, CHOICES if seed % 2 else ())
    for seed in range(24)
]
MODELS = {"llama": {}, "qwen3": {}, "mistral": {"sliding_window": 8}, "gemma2": {"final_logit_softcapping": 2.0}}


@pytest.fixture(scope="module", params=MODELS)
def policy(request):
    policy = make_policy(request.param, **MODELS[request.param])
    assert policy.packs == (request.param != "gemma2")
    return policy


def generate(policy, requests, pack_tokens=1024, **sampling):
    return TransformersEngine(policy, pack_tokens, 16 * pack_tokens).generate(requests, Sampling(**sampling))


@pytest.mark.parametrize("pack_tokens", [8, 1024])
def test_logprobs_are_the_models_own_under_temperature_and_constraint(policy, pack_tokens):
    requests = REQUESTS[:12]
    for request, reply in zip(requests, generate(policy, requests, pack_tokens, temperature=0.6), strict=True):
        expected = plain_logprobs(policy.model, request.prompt, reply.tokens, request.choices, 0.6)
        assert reply.logprobs == approx(expected[range(len(reply.tokens)), reply.tokens].tolist(), abs=1e-4)


def test_replies_end_as_asked(policy):
    assert_replies_end_as_asked(REQUESTS, generate(policy, REQUESTS))


def test_a_reply_depends_on_its_seed_and_not_on_its_batch(policy):
    together = [reply.tokens for reply in generate(policy, REQUESTS)]
    assert len(set(together[::6])) == 4
    assert [reply.tokens for reply in generate(policy, REQUESTS[::-1], pack_tokens=30)] == together[::-1]
    assert generate(policy, REQUESTS[4:5])[0].tokens == together[4]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.5), (20, 0.8)])
def test_draws_follow_the_distribution_that_transformers_would_cut(top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    policy, prompt = make_policy(), PROMPTS[0]
    logits = plain_logprobs(policy.model, prompt, [0], temperature=0.3).detach()
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 10**6)(None, logits)).softmax(1)[0]
    replies = generate(
        policy, [Request(prompt, seed, 1) for seed in range(4000)], temperature=0.3, top_k=top_k, top_p=top_p
    )
    counts = Counter(reply.tokens[0] for reply in replies)
    assert [counts[token] / 4000 for token in range(len(expected))] == approx(expected.tolist(), abs=0.03)
    assert [reply.logprobs[0] for reply in replies] == approx(
        expected.log()[[r.tokens[0] for r in replies]].tolist(), abs=1e-4
    )


@pytest.mark.parametrize(
    ("family", "config"),
    [("rwkv", {"attention_hidden_size": 64}), ("recurrent_gemma", {"block_types": ["recurrent", "attention"]})],
)
def test_a_longer_neighbour_changes_nothing_for_a_recurrent_model(family, config):
    policy, requests = make_policy(family, adapter=False, **config), [Request(prompt, 0, 6) for prompt in PROMPTS]
    assert generate(policy, requests)[0].logprobs == approx(generate(policy, requests[:1])[0].logprobs, abs=1e-4)
    assert make_policy("gemma2").ignores_padding


def test_a_shared_prompt_is_computed_once():
    policy, seen = make_policy(), []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    generate(policy, [Request(PROMPTS[2], seed, 1) for seed in range(100)])
    assert seen == [len(PROMPTS[2])]


def test_players_that_take_turns_with_the_engine_each_keep_their_cache(tmp_path):
    policy, seen = make_policy(), []
    policy.save(adapter := Checkpoint(tmp_path))
    policy.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    engine, replies = TransformersEngine(policy, 1024, 4096), []
    for checkpoint in (adapter, None) * 2:
        engine.load(Weights(policy.source, checkpoint), 4096)
        replies += engine.generate([Request(PROMPTS[2], 0, 1)], Sampling())[0].logprobs
    assert seen == [len(PROMPTS[2])] * 2 + [1] * 2
    assert replies[:2] == approx(replies[2:], abs=1e-4) != replies[1:3]


def test_whole_models_take_turns_and_each_keep_their_cache(tmp_path):
    policy, checkpoints = make_policy(adapter=False), [Checkpoint(tmp_path / name) for name in "ab"]
    policy.train_whole()
    for seed, checkpoint in enumerate(checkpoints):
        shake(policy, seed)
        policy.save(checkpoint)
    engine, replies, seen = TransformersEngine(policy, 1024, 4096), [], []
    for checkpoint in checkpoints * 2:
        engine.load(Weights(policy.source, checkpoint), 4096)
        with policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel())):
            replies += engine.generate([Request(PROMPTS[2], 0, 1)], Sampling())[0].logprobs
    assert seen == [len(PROMPTS[2])] * 2 + [1] * 2
    assert replies[:2] == approx(replies[2:], abs=1e-4) != replies[1:3]


def test_a_reply_may_run_into_a_longer_prompt_of_its_batch():
    policy, short = make_policy(), Request(PROMPTS[0], 0, 6)
    [alone] = generate(policy, [short])
    reply, _ = generate(policy, [short, Request(short.prompt + alone.tokens, 1, 1)])
    assert (reply.tokens, reply.logprobs) == (alone.tokens, approx(alone.logprobs, abs=1e-4))


def test_a_new_adapter_is_not_served_from_the_old_ones_cache():
    used, fresh = make_policy(), make_policy()
    engine = TransformersEngine(used, 1024, 4096)
    before = engine.generate(REQUESTS, Sampling())
    for policy in (used, fresh):
        shake(policy, seed=2)
    assert engine.generate(REQUESTS, Sampling()) == generate(fresh, REQUESTS) != before


def test_a_broken_model_is_reported():
    policy = make_policy()
    with torch.no_grad():
        next(iter(policy.trainable().values())).fill_(torch.nan)
    with pytest.raises(Exception, match="not finite"):
        generate(policy, REQUESTS)


@pytest.mark.parametrize("quantile", [0, 0.5, 1 - 1e-16])
def test_no_quantile_draws_an_option_that_was_cut_or_one_of_another_row(quantile):
    logits = torch.randn(4096, 7, generator=torch.Generator().manual_seed(0))
    logits[:, [0, 3, 6]] = -torch.inf
    replies = [PartialCompletion(Request((), 0, 1)) for _ in logits]
    for reply in replies:
        reply.rng = Mock(random=lambda: quantile)
    draw_next(replies, range(4096), logits, None, Sampling())
    expected = (logits.double().softmax(1).cumsum(1) <= min(quantile, 1 - 1e-9)).sum(1)
    assert [reply.tokens[0] for reply in replies] == expected.tolist()


def test_on_a_gpu_the_cache_follows_the_free_memory(monkeypatch):
    qwen3_4b = Mock(num_hidden_layers=36, num_key_value_heads=8, head_dim=128)
    policy = Mock(config=qwen3_4b, device=torch.device("cuda"), dtype=torch.bfloat16)
    for name, value in {"mem_get_info": (60e9, 80e9), "memory_reserved": 18e9, "memory_allocated": 8e9}.items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=value))
    engine = TransformersEngine(policy, None, None)
    assert (engine.cache_tokens, engine.pack_tokens) == (approx(0.4 * 70e9 / 147_456, abs=1), 8192)
