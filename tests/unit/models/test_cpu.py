"""The oneDNN products, whether or not this processor would choose them."""

import pytest
import torch
from support import make_policy

from mage_pipeline.models import cpu

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture
def products(monkeypatch):
    """The shape of the weight in each call of oneDNN's operator."""
    shapes, operator = [], torch.ops.mkldnn._linear_pointwise

    def watched(rows, weight, *options):
        shapes.append(tuple(weight.shape))
        return operator(rows, weight, *options)

    monkeypatch.setattr(cpu, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", watched)
    return shapes


@pytest.mark.parametrize(
    ("width", "dtype", "trained", "expected"),
    [
        (300, torch.float32, False, [(300, 40), (40, 300)]),
        (300, torch.float32, True, []),
        (300, torch.bfloat16, False, []),
        (30, torch.float32, False, []),
    ],
)
def test_a_product_is_torchs_and_only_a_wide_frozen_float32_weight_takes_onednn(
    products, width, dtype, trained, expected
):
    draws = torch.Generator().manual_seed(0)
    rows = torch.randn(2, 5, 40, dtype=dtype, generator=draws, requires_grad=True)
    weight = torch.randn(width, 40, dtype=dtype, generator=draws, requires_grad=trained)
    ours, plain = (
        [output, *torch.autograd.grad(output.sin().sum(), [rows, weight] if trained else [rows])]
        for output in (cpu.linear(rows, weight), rows @ weight.T)
    )
    torch.testing.assert_close(ours, plain, atol=1e-3, rtol=1e-4)
    assert products == expected


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])  # The second has biases.
def test_a_policy_has_the_same_logits_and_gradients_with_and_without_onednn(products, monkeypatch, architecture):
    def logits_and_gradients():
        policy = make_policy(architecture, head_dim=128)
        for name, weight in policy.model.named_parameters():
            if name.endswith("bias"):  # They start at 0, which would hide a lost one.
                weight.fill_(0.1)
        logits = policy.model(torch.arange(20)[None]).logits
        return [logits, *torch.autograd.grad(logits.sin().sum(), list(policy.trainable().values()))]

    ours, taken = logits_and_gradients(), len(products)
    monkeypatch.setattr(cpu, "PREFERS_ONEDNN", False)
    plain = logits_and_gradients()
    assert 2 < taken == len(products)  # More than the output layer's, and none on another processor.
    assert all((left - right).norm() < 1e-4 * right.norm() for left, right in zip(ours, plain, strict=True))
