import math

import pytest
import torch
from pytest import approx

from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.training.loss import Logprobs, token_losses
from mage_pipeline.training.scoring import Scores


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "learns"),
    [
        (1.1, 2, -2.2, True),
        (1.5, 2, -2.4, False),
        (0.5, 2, -1, True),
        (0.5, -2, 1.6, False),
        (2, -2, 4, True),
        (5, -2, 6, False),
    ],
)
def test_clip_and_dual_clip(ratio, advantage, loss, learns):
    logprob, zero = torch.tensor([math.log(ratio)], requires_grad=True), torch.zeros(1)
    parts = token_losses(
        Scores(logprob, zero, zero), Logprobs(zero, zero), zero + advantage, zero.bool(), TrainConfig()
    )
    parts["loss"].backward()
    assert parts["loss"].item() == approx(loss)
    assert (logprob.grad.item() != 0) == learns == (parts["clipped_share"].item() == 0)


@pytest.mark.parametrize(("gap", "weight"), [(0.4, math.exp(0.4)), (-2, math.exp(-2)), (3, 2.0), (1e-4, 1.0)])
def test_a_samplers_mismatch_weighs_the_gradient_up_to_the_cap_and_is_not_clipped(gap, weight):
    logprob, zero = torch.tensor([-1.0], requires_grad=True), torch.zeros(1)
    logprobs = Logprobs(sampled=logprob.detach() - gap, start=logprob.detach())
    parts = token_losses(Scores(logprob, zero, zero), logprobs, zero + 1, zero.bool(), TrainConfig())
    parts["loss"].backward()
    assert logprob.grad.item() == approx(-weight, abs=1e-6)
    assert (parts["truncated_share"].item(), parts["clipped_share"].item()) == (gap == 3, 0)
