"""What every engine must do, and the train flow through each vLLM engine. vLLM here is the real one."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import peft
import pytest
import torch
from integration.vllm_server import DTYPE, KEY, OPTIONS, VllmServer, free_port
from pytest import approx
from safetensors.torch import load_file, save_file
from support import (
    CHOICES,
    SMALL,
    TOKENIZER,
    assert_replies_end_as_asked,
    command,
    evaluated,
    make_experiment,
    make_policy,
    merged,
    plain_logprobs,
    play,
    save_tiny_model,
    shake,
    write_params,
)
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from benchmarks.gpu import vllm_cycle
from benchmarks.gpu.workload import PAPER, TINY
from flows.evaluate import evaluate
from flows.train import train
from mage_pipeline.core.learner import Learner
from mage_pipeline.core.rollout import Scheduler
from mage_pipeline.engines import Request, Sampling, server_engine
from mage_pipeline.engines.auto import start_engine
from mage_pipeline.engines.futures import wait
from mage_pipeline.engines.vllm_engine import VllmEngine
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.experiment.trials import load_player
from mage_pipeline.models.source import pin_model
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.storage.files import read_json

CLOSE = 2e-4 if DTYPE == "float32" else 0.25
PROMPTS = [TOKENIZER.encode("Rock, paper, scissors. " * count + "I play") for count in (1, 2, 40)]
# More stop tokens than vLLM takes in a request.
STOPS = [frozenset(range(20)) | TOKENIZER.ends, frozenset(range(0, 340, 2))]
REQUESTS = [Request(PROMPTS[n % 3], n, 12, STOPS[n % 4 == 0], CHOICES if n % 2 else ()) for n in range(48)]
MAX_TOKENS = 4096 + SMALL["rollout"]["max_reply_tokens"]
ENGINES = ["transformers", pytest.param("vllm", marks=pytest.mark.vllm), pytest.param("server", marks=pytest.mark.vllm)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    adapters, policy = [Checkpoint(tmp_path_factory.mktemp("adapter")) for _ in range(2)], make_policy(head_dim=64)
    for seed, adapter in enumerate(adapters):
        shake(policy, seed)
        policy.save(adapter)
    return adapters


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    server = VllmServer(model, tmp_path_factory.mktemp("server") / "log").start()
    try:
        yield server.wait()
    finally:
        server.kill()


@pytest.fixture(scope="module")
def running():
    """For each kind of engine, the one that is running, with the settings that it started with."""
    engines = {}
    yield engines
    for engine, _ in engines.values():
        engine.close()


class Bench:
    """One kind of engine. Tests share it while their settings are the same, since vLLM is slow to start."""

    def __init__(self, kind, model, urls, running):
        self.kind, self.model, self._running = kind, model, running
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
        source = pin_model(settings.model)
        if self.kind not in self._running or self._running[self.kind][1] != settings:
            self.close()
            self._running[self.kind] = start_engine(settings, source), settings
        engine, _ = self._running[self.kind]
        engine.load(Weights(source, checkpoint), MAX_TOKENS)
        return engine

    def close(self):
        if self.kind in self._running:
            self._running.pop(self.kind)[0].close()

    def reference(self, adapter):
        if adapter and adapter.is_full:
            return AutoModelForCausalLM.from_pretrained(adapter.whole_model, dtype=torch.float32)
        base = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)
        return peft.PeftModel.from_pretrained(base, adapter.folder, torch_device="cpu") if adapter else base

    def largest_error(self, replies, adapter, temperature=1.0):
        reference, errors = self.reference(adapter), []
        for request, reply in zip(REQUESTS, replies, strict=True):
            expected = plain_logprobs(reference, request.prompt, reply.tokens, request.choices, temperature)
            errors += (expected[range(len(reply.tokens)), reply.tokens] - torch.tensor(reply.logprobs)).abs().tolist()
        return max(errors)

    def train(self, **sections):
        short = {"trial": {"episodes": 2}, "train": {"iterations": 3, "learning_rate": 0.01}, "evaluate": {"trials": 2}}
        short["population"] = {"heldout": []}
        write_params(merged(self.params, **short), **sections)
        self.close()  # The flow starts an engine of its own, and a process holds one vLLM.
        train()
        return [read_json(file) for file in sorted(Path("outputs/train/rollouts").glob("*/metrics.json"))]


@pytest.fixture
def bench(request, model, running, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    urls = [request.getfixturevalue("server").url] if request.param == "server" else []
    return Bench(request.param, model, urls, running)


def only(*kinds):
    return pytest.mark.parametrize(
        "bench", [pytest.param(kind, marks=pytest.mark.vllm) for kind in kinds], indirect=True
    )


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
        first, again = (bench.open(None).generate(order, Sampling()) for order in (requests, requests[::-1]))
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
                shutil.copytree(adapter.folder, tmp_path, dirs_exist_ok=True)
            replies = bench.open(Checkpoint(tmp_path) if adapter else None).generate(REQUESTS, Sampling())
            assert bench.largest_error(replies, adapter) < CLOSE

    def test_misnamed_adapter_weights_are_refused(self, bench, adapters, tmp_path):
        shutil.copytree(adapters[0].folder, tmp_path, dirs_exist_ok=True)
        weights = load_file(adapters[0].adapter_weights)
        save_file(
            {name.replace("layers", "blocks"): weight for name, weight in weights.items()},
            Checkpoint(tmp_path).adapter_weights,
        )
        with pytest.raises(InputError, match="do not fit"):
            bench.open(Checkpoint(tmp_path))

    @pytest.mark.parametrize("style", ["direct", "reasoning"])
    def test_both_styles_play_whole_trials(self, bench, adapters, style):
        experiment = bench.experiment(
            env={"name": "tic_tac_toe", "max_turns": 3}, trial={"episodes": 2}, rollout={"style": style, "groups": 1}
        )
        weights = Weights(pin_model(experiment.settings.model), adapters[1])
        steps = play(
            experiment.setup(), load_player(experiment.setup(), bench.open(None), weights, evaluating=False)
        ).steps
        assert {step.phase for step in steps} == {"play", "reflect"}
        assert all(bool(step.choices) == (style == "direct" and step.phase == "play") for step in steps)
        reference = bench.reference(adapters[1])
        for step in steps:
            expected = plain_logprobs(reference, step.prompt_ids, step.reply_ids, step.choices)
            assert step.logprobs == approx(expected[range(len(expected)), step.reply_ids].tolist(), abs=CLOSE)


@only("vllm", "server")
def test_replies_arrive_one_by_one_each_from_the_weights_that_it_was_asked_of(bench, adapters):
    engine = bench.open(None)
    [long] = engine.submit([Request(PROMPTS[0], 0, 300)], Sampling())
    [short] = engine.submit([Request(PROMPTS[0], 1, 1)], Sampling())
    assert (len(wait(short).tokens), long.arrival.done()) == (1, False)
    engine.reset()
    asked = [bench.open(adapter).submit(REQUESTS, Sampling()) for adapter in adapters]
    for adapter, replies in zip(adapters, asked, strict=True):
        assert bench.largest_error([*map(wait, replies)], adapter) < CLOSE


@only("vllm")
def test_in_process_a_shared_prompt_comes_from_the_prefix_cache(bench, adapters, monkeypatch):
    bench.open(None).llm.reset_prefix_cache()
    engine, cached = bench.open(adapters[0]), []
    step = engine.llm.llm_engine.step
    monkeypatch.setattr(engine.llm.llm_engine, "step", lambda: cached.extend(out := step()) or out)
    for seed in range(2):
        engine.generate([Request(PROMPTS[2], seed, 1)], Sampling())
    assert cached[0].num_cached_tokens == 0 < cached[1].num_cached_tokens


@only("vllm")
def test_in_process_two_adapters_decode_together(bench, adapters):
    [long] = bench.open(adapters[0]).submit([Request(PROMPTS[0], 0, 300)], Sampling())
    [short] = bench.open(adapters[1]).submit([Request(PROMPTS[0], 1, 1)], Sampling())
    assert (len(wait(short).tokens), long.arrival.done()) == (1, False)
    bench.open(None).reset()


@only("vllm")
def test_a_core_that_is_killed_is_started_again_and_gives_the_same_reply(bench):
    bench.close()
    scenario = [
        sys.executable,
        Path(__file__).with_name("vllm_killed.py"),
        bench.experiment().settings.model_dump_json(),
    ]
    apart = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    done = subprocess.run(scenario, env=apart, capture_output=True, text=True, timeout=400)
    assert (done.returncode, done.stderr.count("Warning: vLLM's core died")) == (0, 1), done.stderr[-3000:]
    undisturbed, again = json.loads(done.stdout.splitlines()[-1])
    assert again == undisturbed


@only("vllm")
def test_a_core_that_keeps_dying_stops_the_run_with_its_last_words(bench, monkeypatch):
    import vllm
    from vllm.v1.engine.exceptions import EngineDeadError

    def start(**_):
        subprocess.run([sys.executable, "-c", "raise MemoryError('CUDA has no room')"])
        engine = Mock(engine_core=Mock(["shutdown"]), **{"renderer.render_cmpl.return_value": [{}]})
        engine.step.side_effect = EngineDeadError
        return Mock(llm_engine=engine)

    bench.close()
    monkeypatch.setattr(vllm, "LLM", started := Mock(side_effect=start))
    with pytest.raises(MageError, match=r"(?s)keeps dying.*MemoryError: CUDA has no room"):
        bench.open(None).generate(REQUESTS[:1], Sampling())
    bench.close()
    assert started.call_count == 3


@only("vllm")
def test_the_proof_of_a_machine_takes_vllm_through_sleep_and_a_new_adapter(bench):
    bench.close()
    workload = PAPER if torch.cuda.is_available() else TINY
    first, _, second = vllm_cycle.check(workload)
    assert first.verdict == second.verdict == "passed"


@only("vllm")
def test_in_process_a_whole_model_and_the_base_replace_each_other_without_a_restart(bench, tmp_path):
    policy, whole = make_policy(head_dim=64), Checkpoint(tmp_path)
    policy.train_whole()
    policy.save(whole)
    llm = bench.open(None).llm
    for checkpoint, other in ((whole, None), (None, whole)):
        replies = bench.open(checkpoint).generate(REQUESTS, Sampling())
        assert bench.largest_error(replies, checkpoint) < CLOSE < bench.largest_error(replies, other)
    assert bench.open(None).llm is llm


@only("vllm")
@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_flows_run_in_process_and_vllm_sleeps_while_the_learner_works(bench, connected, monkeypatch, method):
    started, sleeping, start, update = [], [], VllmEngine._start, Learner.update
    monkeypatch.setattr(VllmEngine, "_start", lambda engine: started.append(engine) or start(engine))
    monkeypatch.setattr(
        Learner, "update", lambda *a, **k: sleeping.append(started[-1].llm.llm_engine.is_sleeping()) or update(*a, **k)
    )
    metrics = bench.train(train={"method": method, "kl": 0.01, "checkpoint_every": 2})
    assert (sleeping, len(started)) == ([True] * 3, 1)
    evaluate()
    assert len(started) == 2  # Once for the agent and all its controls.
    # The weights move far, and the sampler follows them.
    assert metrics[-1]["kl"] > 0.01
    assert max(iteration["sampler_mismatch"] for iteration in metrics) < CLOSE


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
    assert max(iteration["sampler_mismatch"] for iteration in every) < CLOSE


@only("server")
def test_with_overlap_a_server_samples_one_update_behind(bench, connected):
    first, *later = bench.train(train={"overlap": True})
    assert first["sampler_mismatch"] < CLOSE < min(iteration["lag_mismatch"] for iteration in later)


@only("vllm")
def test_vllm_loads_an_exported_adapter_and_a_merged_model(bench, connected):
    bench.train(train={"iterations": 1})
    command("export", "outputs/train/checkpoint", "adapter")
    command("export", "outputs/train/checkpoint", "merged", "--merge")
    trained = Checkpoint(Path("outputs/train/checkpoint"))
    for adapter, model in ((Checkpoint(Path("adapter")), bench.model), (None, Path("merged").absolute())):
        replies = bench.open(adapter, model={"name": str(model)}).generate(REQUESTS, Sampling())
        assert bench.largest_error(replies, trained) < CLOSE < bench.largest_error(replies, None)


@only("server")
def test_the_server_uses_its_prefix_cache_and_keeps_only_the_newest_adapters(
    bench, server, adapters, tmp_path, monkeypatch
):
    monkeypatch.setattr(server_engine, "_ADAPTERS_KEPT", 2)
    bench.close()
    adapters = [Checkpoint(shutil.copytree(adapters[0].folder, tmp_path / name)) for name in "abc"]
    for adapter in adapters:
        bench.open(adapter).generate(REQUESTS, Sampling())
    roots = [card["root"] for card in server.get("v1/models").json()["data"]]
    assert [adapter for adapter in adapters if str(adapter) in roots] == adapters[1:]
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
    assert {row["success"] for row in evaluated(experiment, "chat")["results"]} == {0}  # It babbles, and forfeits.
    stored = [read_json(file) for file in Path("outputs/.work/chat").glob("*/replies/*")]
    assert len(stored) == 2 * (3 + 2)
    assert all(reply["tokens"] > 100 for reply in stored)


@only("server")
def test_the_flows_run_through_a_server_and_survive_its_restart(bench, server, connected, monkeypatch, caplog, capfd):
    calls, real = [], Scheduler.play_out

    def play_out(*arguments):
        calls.append(1)
        if len(calls) == 4:  # Between two episodes of the second iteration, so that it loses the adapter in use.
            server.kill()
            server.start()
        return real(*arguments)

    monkeypatch.setattr(Scheduler, "play_out", play_out)
    caplog.set_level(logging.DEBUG, "httpx")
    metrics = bench.train(train={"kl": 0.01})
    evaluate()
    assert (len(metrics), len(calls)) == (3, 2 * (3 + 5))  # Evaluation plays the agent and four controls.
    assert metrics[-1]["kl"] > 0.01
    assert max(iteration["sampler_mismatch"] for iteration in metrics) < CLOSE
    assert KEY not in caplog.text + "".join(capfd.readouterr())
    assert not [file for file in Path().rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


@only("server")
def test_a_server_that_reports_raw_logprobs_is_refused(bench, server):
    server.kill()
    server.start("raw_logprobs").wait()
    with pytest.raises(InputError, match="--logprobs-mode processed_logprobs"):
        bench.open(None, vllm={"patience": 1}).generate(REQUESTS, Sampling())
