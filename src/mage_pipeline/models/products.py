"""Matrix products by the faster of the two libraries that torch ships for float32 on a CPU."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

_FEW_ROWS = 128
_THIN = 128
"""A product over so few terms, like an adapter's, costs less than a second pass to add it."""
_NARROW = 256
"""oneDNN compiles a kernel for each shape, which a tiny model never earns back."""


def _mkl_holds_back() -> bool:
    """MKL leaves AMD's AVX-512 unused. This goes by name, since a choice by timing would make reruns round apart."""
    processor = torch.cpu.get_capabilities()
    is_amd = "AMD" in processor.get("cpu_name", "")
    return is_amd and bool(processor.get("avx512_f")) and torch.backends.mkldnn.is_available()


prefers_onednn = _mkl_holds_back()


def cap_kernel_caches() -> None:
    """oneDNN and torch each keep 1,024 kernels, and a pass needs about 20.

    Nearly every pass brings new shapes, and the kept ones pin holes in the heap, over a gigabyte in a run.
    """
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY") if prefers_onednn else ():
        os.environ.setdefault(cache, "128")


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, with no gradient. A few rows come back laid out by column, as the next product wants them."""
    if _suits_onednn(weight):
        return onednn_product(rows, weight)
    return (weight @ rows.T.contiguous()).T if _suits_columns(rows, weight) else rows @ weight.T


def add_product(total: Tensor | None, rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, plus `total` if there is one, which it may overwrite."""
    if total is None:
        return product(rows, weight)
    if _suits_onednn(weight):
        return onednn_product(rows, weight, total)
    if _suits_columns(rows, weight) and weight.shape[1] > _THIN:
        return product(rows, weight).add_(total)
    return total.addmm_(rows, weight.T)


def tracked_product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, with its gradient, on any device and in any type."""
    plain = weight.device.type == "cpu" and weight.dtype == torch.float32 and not weight.requires_grad
    output: Tensor = _FrozenProduct.apply(rows, weight) if plain and _suits_onednn(weight) else rows @ weight.T
    return output


class _FrozenProduct(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return onednn_product(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return onednn_product(gradient, ctx.weight.T), None


def onednn_product(rows: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    linear = torch.ops.mkldnn._linear_pointwise  # What torch.compile calls. No public function takes plain tensors.
    output: Tensor = (
        linear(rows, weight, None, "none", [], "") if onto is None else linear.binary(rows, onto, weight, None, "add")
    )
    return output


def _suits_columns(rows: Tensor, weight: Tensor) -> bool:
    """Then MKL is twice as fast with the weight on the left."""
    return len(rows) <= _FEW_ROWS and weight.is_contiguous()


def _suits_onednn(weight: Tensor) -> bool:
    return prefers_onednn and sum(weight.shape) >= _NARROW
