"""That each benchmark compares equal work and counts it rightly. Nothing here asserts a speed."""

import json

import pytest
import torch
from pytest import approx
from support import SMALL, merged, save_tiny_model
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import environments, layout, matmul, overhead, peer, timing
from benchmarks.timing import fresh_policy, kuhn, learn, sample
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.config import Settings
from mage_pipeline.envs.adapters.openspiel import Mcts

TINY = ModelConfig(name="tiny-llama", device="cpu")


@pytest.mark.parametrize("memory", ["history", "reflection"])
def test_both_layouts_draw_the_same_replies_and_get_the_same_gradient(memory):
    detail = layout.compare(kuhn(TINY, memory, groups=2))[1]
    assert (detail["same_replies"], detail["grad_norm_ratio"]) == (1, approx(1, abs=1e-4))
    assert detail["tokens"] < detail["baseline_tokens"] / 2


def test_a_slow_opponent_counts_as_environment_time(monkeypatch):
    clock, real = [0.0], Mcts.act

    def act(*arguments):
        clock[0] += 1
        return real(*arguments)

    monkeypatch.setattr(Mcts, "act", act)
    for module in (environments, timing):
        monkeypatch.setattr(module, "perf_counter", lambda: clock[0])
    assert environments.measure(TINY, {"tic_tac_toe": 1})["environment_share"] == 1


def test_the_useful_arithmetic_is_what_torch_counts_in_the_matrix_products():
    experiment = kuhn(TINY, groups=2)
    policy = fresh_policy(experiment.settings)
    steps = sample(experiment, policy)
    attention = [torch.ops.aten._scaled_dot_product_flash_attention_for_cpu]
    attention += [torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward]
    attention += [torch.ops.aten.bmm, torch.ops.aten.baddbmm]
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(
        display=False, custom_mapping=in_place | dict.fromkeys(attention, lambda *_, **__: 0)
    ) as counter:
        nodes = learn(experiment.settings, policy, steps)["tokens/computed"]
    # The last layer also makes queries for the nodes that predict nothing, which is no useful work.
    idle, query = nodes - len({step.prompt_ids for step in steps}), policy.layers()[-1].self_attn.q_proj
    products = counter.get_total_flops() - 2 * idle * sum(
        (2 + each.requires_grad) * each.numel() for each in query.parameters()
    )
    useful = matmul.useful_flops(policy, steps, experiment.settings.train.pack_tokens)
    assert products < useful < 1.25 * products  # The rest is attention.


@pytest.mark.slow
def test_trl_and_we_take_a_step_of_the_same_size(tmp_path):
    settings = Settings(model=ModelConfig(name=str(save_tiny_model(tmp_path)), device="cpu"))
    detail = peer.compare(settings, reply_tokens=3, tunings=[peer.Tuning(8)], prompt_tokens=12)[
        1
    ]  # It raises if they differ.
    assert (len(detail["seconds"]), len(detail["trl_seconds"])) == (1, 1)


@pytest.mark.slow
def test_the_overhead_benchmark_times_every_part_of_the_method(tmp_path):
    (tmp_path / "params.yaml").write_text(json.dumps(merged(SMALL, warmup={"steps": 1}, train={"iterations": 2})))
    figures = overhead.measure(TINY, tmp_path / "params.yaml")
    assert {*figures["overhead_share_detail"]["method"]} == {"import torch"}.union(*overhead._METHOD.values())
    assert 0 < figures["overhead_share_iterating"] < 1
