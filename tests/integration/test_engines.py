"""What every engine must do, and the train flow through each vLLM engine. vLLM here is the real one."""

import json
import logging
import re
import shutil
from collections import Counter
from pathlib import Path

import peft
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file
from support import (
    CHOICES,
    TOKENIZER,
    SMALL,
    assert_replies_end_as_asked,
    command,
    make_experiment,
    make_policy,
    merged,
    plain_logprobs,
    play,
    save_tiny_model,
    shake,
)
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper
from vllm_server import DTYPE, KEY, OPTIONS, VllmServer, free_port

from flows.evaluate import evaluate
from flows.train import train
from mage_pipeline.engines import Request, Sampling, selection
from mage_pipeline.engines.auto import open_engine, rest_engine
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.evaluation.evaluate import evaluate_agent
from mage_pipeline.storage.files import read_json
from mage_pipeline.league.entrants import checkpoints
from mage_pipeline.storage.checkpoint import ADAPTER_WEIGHTS
from mage_pipeline.models.source import pin_model
from mage_pipeline.rollout import episode
from mage_pipeline.rollout.lineup import seat_model

CLOSE = 2e-4 if DTYPE == "float32" else 0.25
PROMPTS = [TOKENIZER.encode("Rock, paper, scissors. " * count + "I play") for count in (1, 2, 40)]
# More stop tokens than vLLM takes in a request.
STOPS = [frozenset(range(20)) | TOKENIZER.ends, frozenset(range(0, 340, 2))]
REQUESTS = [Request(PROMPTS[n % 3], n, 12, STOPS[n % 4 == 0], CHOICES if n % 2 else ()) for n in range(48)]
ENGINES = ["transformers", pytest.param("vllm", marks=pytest.mark.vllm), pytest.param("server", marks=pytest.mark.vllm)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folders, policy = [tmp_path_factory.mktemp("adapter") for _ in range(2)], make_policy(head_dim=64)
    for seed, folder in enumerate(folders):
        shake(policy, seed)
        policy.save(folder)
    return folders


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    server = VllmServer(model, tmp_path_factory.mktemp("server") / "log").start()
    try:
        yield server.wait()
    finally:
        server.kill()


class Bench:
    def __init__(self, kind, model, urls):
        self.kind, self.model = kind, model
        self.params = merged(
            SMALL,
            model={"name": str(model), "device": "auto", "dtype": DTYPE},
            rollout={"engine": kind, "max_prompt_tokens": 4096},
            vllm={"urls": urls, "options": OPTIONS, "gpu_memory": 0.2, "patience": 180},
        )

    def experiment(self, **sections):
        return make_experiment(**merged(self.params, **sections))

    def open(self, checkpoint, **sections):
        settings = self.experiment(**sections).settings
        return open_engine(settings, pin_model(settings.model), checkpoint)

    def reference(self, adapter):
        base = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)
        return peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu") if adapter else base

    def largest_error(self, replies, adapter, temperature=1.0):
        reference, errors = self.reference(adapter), []
        for request, reply in zip(REQUESTS, replies, strict=True):
            expected = plain_logprobs(reference, request.prompt, reply.tokens, request.choices, temperature)
            errors += (expected[range(len(reply.tokens)), reply.tokens] - torch.tensor(reply.logprobs)).abs().tolist()
        return max(errors)

    def train(self, **sections):
        short = {"trial": {"episodes": 2}, "train": {"iterations": 3, "learning_rate": 0.01}, "evaluate": {"trials": 4}}
        Path("params.yaml").write_text(json.dumps(merged(merged(self.params, **short), **sections)))
        train()
        return [read_json(file) for file in sorted(Path("outputs/train/rollouts").glob("*/metrics.json"))]


@pytest.fixture
def bench(request, model, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    return Bench(request.param, model, [request.getfixturevalue("server").url] if request.param == "server" else [])


def only(*kinds):
    return pytest.mark.parametrize("bench", [each for each in ENGINES[1:] if each.values[0] in kinds], indirect=True)


@pytest.mark.parametrize("bench", ENGINES, indirect=True)
class TestContract:
    def test_logprobs_are_those_of_peft_under_temperature_and_constraint(self, bench, adapters):
        replies = bench.open(adapters[0]).generate(REQUESTS, Sampling(0.6))
        assert bench.largest_error(replies, adapters[0], 0.6) < CLOSE
        assert bench.largest_error(replies, None, 0.6) > 0.5

    def test_replies_end_as_asked(self, bench):
        assert_replies_end_as_asked(REQUESTS, bench.open(None).generate(REQUESTS, Sampling()))
        assert bench.open(None).generate([], Sampling()) == []

    def test_seeds_differ_and_a_rerun_reproduces_them(self, bench):
        requests = [Request(PROMPTS[0], (1 << 63) - 1 - seed, 3) for seed in range(8)]
        first, again = (bench.open(None).generate(each, Sampling()) for each in (requests, requests[::-1]))
        assert len({reply.tokens for reply in first}) == 8
        assert [reply.tokens for reply in first] == [reply.tokens for reply in again[::-1]]

    def test_draws_follow_the_cut_distribution(self, bench):
        logits = plain_logprobs(bench.reference(None), PROMPTS[0], [0], temperature=0.3).detach()
        expected = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(5)(None, logits)).softmax(1)[0]
        replies = bench.open(None).generate([Request(PROMPTS[0], n, 1) for n in range(400)], Sampling(0.3, 0.8, 5))
        counts = Counter(reply.tokens[0] for reply in replies)
        assert [counts[token] / 400 for token in range(len(expected))] == approx(expected.tolist(), abs=0.09)
        drawn = expected.log()[[reply.tokens[0] for reply in replies]].tolist()
        assert [reply.logprobs[0] for reply in replies] == approx(drawn, abs=CLOSE)

    def test_a_new_adapter_in_the_same_folder_is_not_served_from_old_caches(self, bench, adapters, tmp_path):
        for adapter in (*adapters, None, adapters[0]):
            if adapter:
                shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
            replies = bench.open(tmp_path if adapter else None).generate(REQUESTS, Sampling())
            assert bench.largest_error(replies, adapter) < CLOSE

    def test_misnamed_adapter_weights_are_refused(self, bench, adapters, tmp_path):
        shutil.copytree(adapters[0], tmp_path, dirs_exist_ok=True)
        weights = load_file(adapters[0] / ADAPTER_WEIGHTS)
        save_file(
            {name.replace("layers", "blocks"): each for name, each in weights.items()}, tmp_path / ADAPTER_WEIGHTS
        )
        with pytest.raises(InputError, match="do not fit"):
            bench.open(tmp_path)

    @pytest.mark.parametrize("style", ["direct", "reasoning"])
    def test_both_styles_play_whole_trials(self, bench, adapters, style):
        experiment = bench.experiment(
            env={"name": "tic_tac_toe", "max_turns": 3}, trial={"episodes": 2}, rollout={"style": style, "groups": 1}
        )
        steps = play(experiment, seat_model(experiment, bench.open(adapters[1]), TOKENIZER))[1]
        assert {step.phase for step in steps} == {"play", "reflect"}
        assert all(bool(step.choices) == (style == "direct" and step.phase == "play") for step in steps)
        reference = bench.reference(adapters[1])
        for step in steps:
            expected = plain_logprobs(reference, step.prompt_ids, step.reply_ids, step.choices)
            assert step.logprobs == approx(expected[range(len(expected)), step.reply_ids].tolist(), abs=CLOSE)


@only("vllm")
@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_flows_run_in_process_and_vllm_sleeps_while_the_learner_works(bench, connected, monkeypatch, method):
    bench.open(None)
    llm, update, sleeping = selection._vllm.llm, checkpoints.update, []
    monkeypatch.setattr(
        checkpoints, "update", lambda *a, **k: sleeping.append(llm.llm_engine.is_sleeping()) or update(*a, **k)
    )
    metrics = bench.train(train={"method": method, "kl": 0.01})
    evaluate()
    assert sleeping == [True] * 3
    assert selection._vllm.llm is llm
    # The weights move far, and the sampler follows them.
    assert metrics[-1]["kl"] > 0.01
    assert max(each["sampler_mismatch"] for each in metrics) < CLOSE
    assert bench.largest_error(bench.open(None).generate(REQUESTS, Sampling()), None) < CLOSE


@only("vllm", "server")
def test_learners_snapshots_and_the_form_take_turns_on_one_vllm(bench, connected):
    members = [{"temperature": 0.7}, {"learning_rate": 0.02}]
    metrics = bench.train(
        rollout={"note_form": True},
        snapshots={"every": 1, "share": 0.5},
        learners={"members": members, "select_every": 1, "trials": 4},
    )
    assert any("snapshot" in name for name in metrics[-1])
    every = map(read_json, Path("outputs/train/rollouts").rglob("metrics.json"))
    assert max(each["sampler_mismatch"] for each in every) < CLOSE


@only("vllm")
def test_vllm_loads_an_exported_adapter_and_a_merged_model(bench, connected):
    bench.train(train={"iterations": 1})
    command("export", "outputs/train/checkpoint", "adapter")
    command("export", "outputs/train/checkpoint", "merged", "--merge")
    for adapter, model in ((Path("adapter"), bench.model), (None, "merged")):
        replies = bench.open(adapter, model={"name": str(model)}).generate(REQUESTS, Sampling())
        assert (
            bench.largest_error(replies, Path("outputs/train/checkpoint")) < CLOSE < bench.largest_error(replies, None)
        )


@only("vllm")
def test_in_process_a_shared_prompt_comes_from_the_prefix_cache(bench, adapters, monkeypatch):
    rest_engine()
    engine, cached = bench.open(adapters[0]), []
    generate = engine.llm.generate
    monkeypatch.setattr(engine.llm, "generate", lambda *a, **k: cached.extend(out := generate(*a, **k)) or out)
    for seed in range(2):
        engine.generate([Request(PROMPTS[2], seed, 1)], Sampling())
    assert cached[0].num_cached_tokens == 0 < cached[1].num_cached_tokens


@only("server")
def test_the_server_uses_its_prefix_cache_and_keeps_only_the_newest_adapter(bench, server, adapters):
    for adapter in adapters:
        bench.open(adapter).generate(REQUESTS, Sampling())
    assert [card["root"] for card in server.get("v1/models").json()["data"][1:]] == [str(adapters[1])]
    assert float(re.search(r"^vllm:prefix_cache_hits_total\S* (\S+)", server.get("metrics").text, re.M)[1]) > 0


@only("server")
def test_requests_pass_a_dead_server_by(bench, server, adapters):
    engine = bench.open(adapters[0], vllm={"urls": [f"http://127.0.0.1:{free_port()}", server.url], "patience": 0})
    assert bench.largest_error(engine.generate(REQUESTS, Sampling()), adapters[0]) < CLOSE


@only("server")
def test_a_wrong_key_or_model_gets_a_message(bench, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="--served-model-name"):
        bench.open(None, model={"name": str(save_tiny_model(tmp_path))}).generate(REQUESTS, Sampling())
    monkeypatch.setenv("OTHER_KEY", "not-the-key")
    with pytest.raises(MageError, match="Check the key in OTHER_KEY"):
        bench.open(None, vllm={"api_key_env": "OTHER_KEY"}).generate(REQUESTS, Sampling())


@only("server")
def test_a_real_chat_endpoint_is_evaluated(bench, server, model, in_tmp_path):
    options = {"url": server.url, "model": str(model), "api_key_env": "VLLM_API_KEY", "max_tokens": 2}
    population = {"train": [{"name": "random"}], "heldout": [], "guests": [{"name": "chat", "options": options}]}
    experiment = bench.experiment(env={"max_turns": 1}, population=population, evaluate={"trials": 2})
    assert {row["success"] for row in evaluate_agent(experiment, "chat")["results"]} == {0}  # It babbles, and forfeits.
    stored = [read_json(file) for file in Path("outputs/.work/chat").glob("*/replies/*")]
    assert len(stored) == 2 * (3 + 2)
    assert all(reply["tokens"] > 100 for reply in stored)


@only("server")
def test_the_flows_run_through_a_server_and_survive_its_restart(bench, server, connected, monkeypatch, caplog, capfd):
    calls, real = [], episode.play_episode

    def play_episode(*arguments):
        calls.append(1)
        if len(calls) == 4:  # Between two episodes of the second iteration, so that it loses the adapter in use.
            server.kill()
            server.start()
        return real(*arguments)

    monkeypatch.setattr(episode, "play_episode", play_episode)
    caplog.set_level(logging.DEBUG, "httpx")
    metrics = bench.train(train={"kl": 0.01})
    evaluate()
    assert (len(metrics), len(calls)) == (3, 2 * (3 + 5))  # Evaluation plays the agent and four controls.
    assert metrics[-1]["kl"] > 0.01
    assert max(each["sampler_mismatch"] for each in metrics) < CLOSE
    assert KEY not in caplog.text + "".join(capfd.readouterr())
    assert not [file for file in Path().rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


@only("server")
def test_a_server_that_reports_raw_logprobs_is_refused(bench, server):
    server.kill()
    server.start("raw_logprobs").wait()
    with pytest.raises(InputError, match="--logprobs-mode processed_logprobs"):
        bench.open(None, vllm={"patience": 1}).generate(REQUESTS, Sampling())
