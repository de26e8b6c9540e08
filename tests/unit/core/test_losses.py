import math

import pytest
import torch
from pytest import approx

from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.core.losses import ReplyTokens, policy_gradient
from mage_pipeline.core.types import Step
from mage_pipeline.models.scoring import Scores


def one_token(logprob, old, sampled, advantage):
    """Its loss, the gradient of that, and what is logged."""
    logprobs, zero = torch.tensor([logprob], requires_grad=True), torch.zeros(1)
    step = Step("", (), 0, (), 1, "", (7,), (sampled,), "stop", "ok", "", advantage=advantage, old_logprobs=(old,))
    tokens = ReplyTokens([step], Scores(logprobs, zero, zero, zero, zero, None))
    (loss := policy_gradient(tokens, TrainConfig())).backward()
    return loss.item(), logprobs.grad.item(), tokens.logged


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
    found, gradient, logged = one_token(math.log(ratio), old=0, sampled=0, advantage=advantage)
    assert found == approx(loss)
    assert (gradient != 0) == learns == (logged["clipped_share"] == 0)


@pytest.mark.parametrize(("gap", "weight"), [(0.4, math.exp(0.4)), (-2, math.exp(-2)), (3, 2.0), (1e-4, 1.0)])
def test_a_samplers_mismatch_weighs_the_gradient_up_to_the_cap_and_is_not_clipped(gap, weight):
    _, gradient, logged = one_token(-1.0, old=-1, sampled=-1 - gap, advantage=1)
    assert gradient == approx(-weight, abs=1e-6)
    assert (logged["truncated_share"], logged["clipped_share"]) == (gap == 3, 0)
