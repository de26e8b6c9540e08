"""The benchmarks compare equal work and count it rightly. Nothing here asserts a speed."""

import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from pytest import approx
from support import ROOT, PlainRun, make_experiment, save_tiny_model
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import bare_loop, environments, layout, matmul, overhead, peer, streaming, timing
from benchmarks.gpu import agreement, workload
from benchmarks.timing import fresh_policy, kuhn, learn, sample
from mage_pipeline.config.sections import ModelConfig, Settings
from mage_pipeline.core.learner import Learner
from mage_pipeline.envs.adapters.openspiel import Mcts
from mage_pipeline.storage.files import read_json
from mage_pipeline.training.trainer import Trainer

TINY = ModelConfig(name="tiny-llama", device="cpu")
aten = torch.ops.aten


@pytest.fixture
def clock(monkeypatch):
    """The benchmarks' time stands still, unless a test adds to `clock.return_value`."""
    clock = Mock(return_value=0)
    for module in (environments, overhead, timing):
        monkeypatch.setattr(module, "perf_counter", clock)
    return clock


@pytest.mark.parametrize("memory", ["history", "reflection"])
def test_trees_and_rows_get_the_same_gradient_from_the_same_replies(memory, monkeypatch):
    gradients = []

    def keep_gradient(learner):
        weights = learner.weights.values()
        gradients.append(torch.cat([weight.grad.flatten() for weight in weights]))
        return gradients[-1].norm().item()

    monkeypatch.setattr(Learner, "step", keep_gradient)
    _, detail = layout.compare(kuhn(TINY, memory, groups=1))
    trees, rows, _ = gradients
    assert (trees - rows).norm() < 1e-4 * rows.norm()
    assert detail["same_replies"] == 1
    assert detail["tokens"] < detail["baseline_tokens"] / 2


def test_the_comparison_with_rules_has_them_in_every_prompt():
    experiment = layout.with_rules(kuhn(TINY, groups=1))
    steps = sample(experiment, fresh_policy(experiment.settings))
    assert {step.prompt.startswith(experiment.setup().game.environment.rules) for step in steps} == {True}


def test_the_useful_arithmetic_is_what_torch_counts(monkeypatch):
    monkeypatch.setattr("mage_pipeline.models.cpu.PREFERS_ONEDNN", False)  # torch does not count oneDNN's products.
    experiment = kuhn(TINY, groups=1)
    policy = fresh_policy(experiment.settings)
    step = sample(experiment, policy)[0]
    free_reply = {"prompt_ids": range(4), "reply_ids": range(7), "logprobs": [-1.0] * 7, "choices": ()}
    steps = [replace(step, **free_reply)] * 2  # One path of 10 tokens, of which the last 7 predict.
    hook = policy.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_())
    with hook, FlopCounterMode(display=False) as counter:  # With the hook, the first layer goes back as the others do.
        learn(experiment.settings, policy, steps)
    counted, useful = counter.get_flop_counts()["Global"], matmul.useful_flops(policy, steps, pack_tokens=64)

    logits = 7 * 2 * 2 * policy.head.numel()
    needless = 3 * sum(
        2 * (2 + weight.requires_grad) * weight.numel()
        for name, weight in policy.layers()[-1].named_parameters()
        if not any(part in name for part in ("k_proj", "v_proj", "norm", "mlp"))
    )
    assert useful.weights == counted[aten.mm] - logits - needless
    # A pair takes six products of 64 numbers. Ten tokens make 55 pairs, and the last layer needs 6 fewer.
    assert useful.attention == 2 * 6 * 64 * (55 + 49)


def test_a_slow_opponent_counts_as_environment_time(clock, monkeypatch):
    def act(_, game, *__):
        clock.return_value += 1
        return game.legal_actions()[0]

    monkeypatch.setattr(Mcts, "act", act)
    assert environments.measure(TINY, {"tic_tac_toe": 1})["environment_share"] == 1


def test_trl_is_given_the_prompts_and_replies_that_we_are(tmp_path):
    settings = Settings(model=ModelConfig(name=str(save_tiny_model(tmp_path)), device="cpu"))
    peer.compare(settings, reply_tokens=3, tunings=[peer.Tuning(32)], prompt_tokens=12)  # Either side raises if not.


def test_a_server_gives_the_same_trials_streamed_and_in_lock_step():
    with streaming.stand_in(median_seconds=0.001) as url:
        streaming.compare(url, seed=0, groups=1)  # It raises if not.


def test_nested_calls_are_charged_once_and_the_start_and_end_are_no_iteration(clock):
    stopwatch = overhead.Stopwatch()

    def spend(seconds, *inner_calls):
        clock.return_value += seconds
        for account, inner_seconds in inner_calls:
            stopwatch.timed(account, spend)(inner_seconds)

    iteration = [(overhead.ITERATION_START, 1), ("update", 4)]
    spend(10)
    stopwatch.timed("warm up", spend)(5, ("play", 3), (overhead.LOADING, 2))
    spend(1, *iteration)
    spend(3, *iteration)
    spend(6)
    figures = stopwatch.figures()
    assert (figures["overhead_share"], figures["overhead_share_iterating"]) == approx((22 / 40, 3 / 8))


def test_training_reaches_every_function_that_the_overhead_benchmark_times(tmp_path):
    fresh_policy(Settings(model=ModelConfig(name="tiny-qwen3", device="cpu")))  # So that the run must load its own.
    experiment = make_experiment(trial={"episodes": 2}, warmup={"steps": 1, "trials": 2})
    stopwatch = overhead.Stopwatch()
    with stopwatch.timing_the_method():
        PlainRun(experiment, tmp_path).train()
    assert {*stopwatch.seconds} == {overhead.OVERHEAD, *overhead.TIMED}


def test_the_bare_loop_plays_as_many_rounds_and_takes_as_many_steps_as_we_do(monkeypatch):
    def step(optimizer, real=torch.optim.AdamW.step):
        steps[optimizer] += 1
        real(optimizer)

    def iterate(*given, real=Trainer.iterate):
        trials, metrics = real(*given)
        moves.append(metrics["tokens/trained"] / given[0].experiment.settings.train.epochs)
        return trials, metrics

    def bare_iteration(*given, real=bare_loop.bare_iteration):
        moves.append(real(*given).numel())

    steps, moves = Counter(), []
    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    monkeypatch.setattr(Trainer, "iterate", iterate)
    monkeypatch.setattr(bare_loop, "bare_iteration", bare_iteration)
    small = {"rollout.groups": 4, "env.options": {"rounds": 2}}
    bare_loop.measure(TINY, small, iterations=2)
    first, bare, second = steps.values()
    assert (len({*moves}), first + second) == (1, bare)
    assert first > 1


WITHOUT_THE_PIPELINE = """
import runpy, sys
for name in ("dvc", "mlflow", "openai", "pandera", "prefect", "pyspiel", "ray", "vllm"):
    sys.modules[name] = None
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def test_one_command_proves_a_machine_with_the_cores_libraries_alone(tmp_path):
    command = [sys.executable, "-c", WITHOUT_THE_PIPELINE, "--tiny", "--out", tmp_path / "gpu.json"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = read_json(tmp_path / "gpu.json")["rows"]
    assert all(row["name"] in done.stdout for row in rows)
    assert Counter(row["verdict"] for row in rows) == {"passed": 5, "skipped": 5, "": 8}


def test_the_proof_fails_where_a_mask_is_lost(monkeypatch):
    monkeypatch.setattr("mage_pipeline.models.attention.additive", lambda allowed: torch.zeros(allowed.shape))
    assert [row.verdict for row in agreement.check(workload.TINY)][:3] == ["FAILED"] * 3


def test_the_model_that_is_timed_is_as_large_as_qwen3_4b():
    assert workload.random_model(workload.PAPER.large, "meta").num_parameters() == 4_022_468_096
