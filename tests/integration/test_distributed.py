"""Two learner processes against one, and precision. On CPUs they talk through gloo, and on GPUs through NCCL."""

from contextlib import closing
from dataclasses import replace
from random import Random
from typing import NamedTuple

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from support import ROOT, PlainRun, make_experiment, play

from mage_pipeline.core.types import Step
from mage_pipeline.errors import MageError
from mage_pipeline.experiment.loading import resolve
from mage_pipeline.experiment.trials import load_player
from mage_pipeline.models.loading import _shared_policy, load_policy
from mage_pipeline.models.scoring import pack_samples
from mage_pipeline.scale.processes import Processes
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import digest_path
from mage_pipeline.training.state import Parts
from mage_pipeline.training.trainer import Trainer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TERM = f"{ROOT}/examples/explore_first.py:explore_first"
TRAIN = {
    "loss_term": TERM,
    "pack_tokens": 90,
    "kl": 0.1,
    "pull": 0.1,
    "learning_rate": 1e-3,
    "gradient_checkpointing": True,
}


class Batch(NamedTuple):
    """A checkpoint that has an optimiser state, and steps that were sampled from it."""

    run: PlainRun
    steps: list[Step]

    def update(self, name, **sections):
        """The next checkpoint under changed settings, and the update's metrics."""
        with closing(self.trainer(**sections)) as trainer:
            return self.update_with(trainer, self.run.checkpoint, name)

    def trainer(self, **sections):
        return Trainer(resolve(self.run.trainer.experiment.settings.changed(**sections)), self.run.trainer.model)

    def update_with(self, trainer, checkpoint, name, keep=True):
        into, [trial, *_] = Checkpoint(self.run.folder / name), self.run.played.trials
        trial.agent.steps, parts = self.steps, Parts(trainer.experiment, checkpoint, self.run.engine)
        return into, trainer.update(checkpoint, [trial], parts, into, keep)


def prepare(folder, device, dtype, **train):
    model = {"name": "tiny-qwen3", "device": device, "dtype": dtype}
    experiment, rng = make_experiment(model=model, trial={"memory": "both"}, train=TRAIN | train), Random(0)
    run = PlainRun(experiment, folder).train()
    agent = load_player(experiment.setup(), run.engine, run.weights, evaluating=False)
    steps = play(experiment.setup(), agent).steps
    return Batch(run, [replace(step, advantage=rng.gauss(0, 1)) for step in steps])


@pytest.fixture(scope="module")
def started():
    yield (pools := [])
    for processes in pools:
        Processes.close(processes)


@pytest.fixture
def reused_processes(started, monkeypatch):
    """Each Trainer gets the last one's processes, without their model, which saves seconds of imports."""

    def reuse(environments):
        if not started:
            started.append(Processes(environments))
            started[0].close = lambda: None
        else:
            started[0].ask(_shared_policy.cache_clear)
            started[0].ask(torch.distributed.destroy_process_group)
        return started[0]

    monkeypatch.setattr("mage_pipeline.scale.remote.Processes", reuse)


def moments(checkpoint):
    """Adam's first moment: the gradients themselves, in a moving average."""
    return torch.cat(
        [moment.flatten() for name, moment in load_file(checkpoint.optimizer).items() if name.endswith("exp_avg")]
    )


def stored_weights(checkpoint):
    [file] = checkpoint.folder.rglob("*model.safetensors")
    return load_file(file)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("strategy", "method"), [("ddp", "lora"), ("ddp", "full"), ("fsdp", "lora"), ("fsdp", "full")])
def test_two_processes_give_the_gradient_of_one_and_keep_their_state(
    reused_processes, tmp_path, device, strategy, method
):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("there is one CUDA device")
    run, steps = prepare(tmp_path, device, "float32", method=method)
    # An inexact sampler makes them score everything first. The last minibatch is one pack, so one process idles.
    batch = Batch(run, [replace(step, logprobs=[logprob - 0.1 for logprob in step.logprobs]) for step in steps])
    train = {"minibatch_steps": len(steps) - 1, "strategy": strategy}
    assert len(pack_samples(load_policy(run.trainer.model, run.trainer.experiment.settings.model), steps, 90)) > 4

    alone, one = batch.update("alone", train=train)
    with closing(batch.trainer(train=train | {"processes": 2})) as trainer:
        shared, two = batch.update_with(trainer, run.checkpoint, "shared")
        # They go back to an earlier checkpoint, on from one that has no optimiser, and then read the same from disk.
        passing, _ = batch.update_with(trainer, run.checkpoint, "passing", keep=False)
        held, _ = batch.update_with(trainer, passing, "held")
        read, _ = batch.update_with(trainer, shared, "read")
    assert (passing.optimizer.exists(), digest_path(held.folder)) == (False, digest_path(read.folder))
    for name in {"gpu_gigabytes", "tokens/computed"} & {*one}:  # Two processes cut other packs.
        del one[name], two[name]
    assert two == approx(one, rel=1e-3, abs=1e-5)
    gradients = moments(alone) - 0.81 * moments(run.checkpoint)
    assert (moments(shared) - moments(alone)).norm() < 1e-4 * gradients.norm()
    assert shared.read_state().iteration == 2
    torch.testing.assert_close(stored_weights(shared), stored_weights(alone), atol=1e-4, rtol=0)


def test_a_failure_in_a_learner_process_is_one_message(reused_processes, tmp_path):
    run, steps = prepare(tmp_path, "cpu", "float32")
    broken = Batch(run, [replace(step, advantage=float("nan")) for step in steps])
    with pytest.raises(MageError, match=r"^the gradient is not finite"):
        broken.update("shared", train={"processes": 2})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_bfloat16_follows_float32_and_keeps_what_it_trains_in_float32(tmp_path, device, method):
    batch = prepare(tmp_path, device, "float32", method=method)
    wide, _ = batch.update("wide")
    narrow, metrics = batch.update("narrow", model={"dtype": "bfloat16"})
    assert 1e-4 < metrics["sampler_gap"] < 0.05
    gradients = [moments(checkpoint) - 0.9 * moments(batch.run.checkpoint) for checkpoint in (wide, narrow)]
    assert torch.cosine_similarity(*gradients, 0) > 0.99
    assert {weight.dtype for weight in stored_weights(narrow).values()} == {torch.float32}


@pytest.mark.gpu
def test_replies_of_8000_tokens_train_without_a_quadratic_buffer(tmp_path):
    run, steps = prepare(tmp_path, "cuda", "bfloat16", pack_tokens=1 << 16)
    long = [
        replace(steps[0], choices=(), reply_ids=Random(seed).choices(range(300), k=8000), logprobs=[-6.0] * 8000)
        for seed in range(8)
    ]
    _, metrics = Batch(run, long).update("long")
    assert metrics["tokens/trained"] == 64_000
    assert metrics["gpu_gigabytes"] < 1  # A mask over the pack would take 8.
