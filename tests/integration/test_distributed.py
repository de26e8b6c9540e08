"""Two learner processes against one, and precision. On CPUs they talk through gloo, and on GPUs through NCCL."""

from dataclasses import replace
from random import Random

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from support import make_experiment, play

from mage_pipeline.engines.auto import open_engine
from mage_pipeline.errors import MageError
from mage_pipeline.training.advantages import credit_steps
from mage_pipeline.training.learner import first_checkpoint, next_checkpoint
from mage_pipeline.training.scoring import plan_packs
from mage_pipeline.storage.checkpoint import OPTIMIZER, CheckpointState
from mage_pipeline.models.loading import load_tokenizer, load_policy
from mage_pipeline.models.source import pin_model
from mage_pipeline.rollout.lineup import seat_model

pytestmark = pytest.mark.slow
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TRAIN = {"pack_tokens": 90, "kl": 0.1, "pull": 0.1, "learning_rate": 1e-3, "gradient_checkpointing": True}


def prepare(folder, device, dtype, **train):
    """Settings, a checkpoint that has an optimiser state, and steps sampled from it."""
    model = {"name": "tiny-qwen3", "device": device, "dtype": dtype}
    experiment, rng = make_experiment(model=model, trial={"memory": "both"}, train=TRAIN | train), Random(0)
    settings, source = experiment.settings, pin_model(experiment.settings.model)

    def sample(checkpoint):
        steps = play(experiment, seat_model(experiment, open_engine(settings, source, checkpoint), load_tokenizer(source)))[
            1
        ]
        return [replace(step, advantage=rng.gauss(0, 1)) for step in credit_steps(experiment, steps, {})]

    first_checkpoint(experiment, source, folder / "0", print)
    next_checkpoint(settings, folder / "0", sample(folder / "0"), {}, folder / "1")
    return settings, folder / "1", sample(folder / "1")


def moments(folder):
    """Adam's first moment: the gradients themselves, in a moving average."""
    return torch.cat(
        [each.flatten() for name, each in load_file(folder / OPTIMIZER).items() if name.endswith("exp_avg")]
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("strategy", "method"), [("ddp", "lora"), ("ddp", "full"), ("fsdp", "lora"), ("fsdp", "full")])
def test_two_processes_give_the_gradient_of_one(tmp_path, device, strategy, method):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("there is one CUDA device")
    settings, start, steps = prepare(tmp_path, device, "float32", method=method)
    # An inexact sampler makes them score everything first. The last minibatch is one pack, so one process idles.
    steps = [replace(step, logprobs=[each - 0.1 for each in step.logprobs]) for step in steps]
    settings = settings.changed(train={"minibatch_steps": len(steps) - 1, "strategy": strategy})
    assert len(plan_packs(load_policy(pin_model(settings.model), settings.model), steps, 90)) > 4

    one = next_checkpoint(settings, start, steps, {}, tmp_path / "one")
    two = next_checkpoint(settings.changed(train={"processes": 2}), start, steps, {}, tmp_path / "two")
    for name in {"gpu_gigabytes", "tokens/computed"} & {*one}:  # Two processes cut other packs.
        del one[name], two[name]
    assert two == approx(one, rel=1e-3, abs=1e-5)
    gradients = moments(tmp_path / "one") - 0.81 * moments(start)
    assert (moments(tmp_path / "two") - moments(tmp_path / "one")).norm() < 1e-4 * gradients.norm()

    assert CheckpointState.read(tmp_path / "two").iteration == 2
    [alone], [shared] = ((tmp_path / name).rglob("*model.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(load_file(shared), load_file(alone), atol=1e-4, rtol=0)


def test_a_failure_in_a_learner_process_is_one_message(tmp_path):
    settings, start, steps = prepare(tmp_path, "cpu", "float32")
    with pytest.raises(MageError, match=r"^the gradient is not finite"):
        broken = [replace(step, advantage=float("nan")) for step in steps]
        next_checkpoint(settings.changed(train={"processes": 2}), start, broken, {}, tmp_path / "two")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_bfloat16_follows_float32_and_keeps_what_it_trains_in_float32(tmp_path, device, method):
    settings, start, steps = prepare(tmp_path, device, "float32", method=method)
    next_checkpoint(settings, start, steps, {}, tmp_path / "wide")
    metrics = next_checkpoint(settings.changed(model={"dtype": "bfloat16"}), start, steps, {}, tmp_path / "narrow")
    assert 1e-4 < metrics["sampler_gap"] < 0.05
    wide, narrow = (moments(tmp_path / name) - 0.9 * moments(start) for name in ("wide", "narrow"))
    assert torch.cosine_similarity(wide, narrow, 0) > 0.99
    [weights] = (tmp_path / "narrow").rglob("*model.safetensors")
    assert {each.dtype for each in load_file(weights).values()} == {torch.float32}


@pytest.mark.gpu
def test_replies_of_8000_tokens_train_without_a_quadratic_buffer(tmp_path):
    settings, start, steps = prepare(tmp_path, "cuda", "bfloat16", pack_tokens=1 << 16)
    long = [
        replace(steps[0], choices=(), reply_ids=Random(seed).choices(range(300), k=8000), logprobs=[-6.0] * 8000)
        for seed in range(8)
    ]
    metrics = next_checkpoint(settings, start, long, {}, tmp_path / "long")
    assert metrics["tokens/trained"] == 64_000
    assert metrics["gpu_gigabytes"] < 1  # A mask over the pack would take 8.
