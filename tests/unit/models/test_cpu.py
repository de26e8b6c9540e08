import os
import subprocess
import sys

import pytest
import torch

from mage_pipeline.models import products

MANY_SHAPES = """
import torch
from mage_pipeline.models.cpu import cap_kernel_caches, onednn_product
cap_kernel_caches()

for rows in (*range(1, 300), 1, 299):
    onednn_product(torch.ones(rows, 8), torch.ones(8, 8))
"""


@pytest.mark.skipif(not products.prefers_onednn, reason="this processor multiplies through MKL")
def test_onednn_keeps_only_its_recent_kernels():
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_CAPACITY")}
    environment["ONEDNN_VERBOSE"] = "profile_create"
    log = subprocess.check_output([sys.executable, "-c", MANY_SHAPES], env=environment, text=True)
    *_, oldest, recent = (line for line in log.splitlines() if "create:" in line and "inner_product" in line)
    assert "cache_miss" in oldest and "cache_hit" in recent


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tracked_product_has_the_gradients_of_a_plain_one(monkeypatch, trained, dtype):
    monkeypatch.setattr(products, "prefers_onednn", True)
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(5, 40, dtype=dtype, generator=generator, requires_grad=True)
    weight = torch.randn(300, 40, dtype=dtype, generator=generator, requires_grad=trained)
    ours, plain = (
        [output, *torch.autograd.grad(output.sin().sum(), [rows, weight] if trained else [rows])]
        for output in (products.tracked_product(rows, weight), rows @ weight.T)
    )
    torch.testing.assert_close(ours, plain, atol=1e-3, rtol=1e-4)
