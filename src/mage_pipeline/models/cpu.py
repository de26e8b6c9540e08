"""What only speeds up a CPU. torch's default library, MKL, leaves AMD's AVX-512 unused, and oneDNN does not."""

import os
from typing import Any

import torch
from torch import Tensor

from mage_pipeline import process

_PROCESSOR = torch.cpu.get_capabilities()
# The choice goes by name, since one made by timing would let reruns round differently.
PREFERS_ONEDNN = (
    "AMD" in _PROCESSOR.get("cpu_name", "")
    and bool(_PROCESSOR.get("avx512_f"))
    and torch.backends.mkldnn.is_available()
)
_NARROW = 256
"""oneDNN compiles a kernel for each shape, which a narrower weight never earns back."""


def speed_up(model: torch.nn.Module) -> None:
    """Make the model's linear layers multiply through `linear`, on a processor where that is faster."""
    if not PREFERS_ONEDNN:
        return
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.bias is None:
            layer.__class__ = _Linear
    # Nearly every pass brings new shapes, and 1,024 cached kernels would pin over a gigabyte of the heap.
    if process.is_ours:
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "128")


def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T` with its gradient, on any device and in any type."""
    frozen = weight.device.type == "cpu" and weight.dtype == torch.float32 and not weight.requires_grad
    suits = PREFERS_ONEDNN and frozen and sum(weight.shape) >= _NARROW
    output: Tensor = _OneDnnProduct.apply(rows, weight) if suits else torch.nn.functional.linear(rows, weight)
    return output


class _Linear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight)


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Any:
        ctx.weight = weight
        # torch.compile calls this operator. No public function gives oneDNN plain tensors.
        return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _OneDnnProduct.apply(gradient, ctx.weight.T), None
