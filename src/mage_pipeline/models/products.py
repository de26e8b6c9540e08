"""Matrix products in float32 on a CPU, with no gradient, by the faster of the two libraries that torch ships."""

import torch
from torch import Tensor

_FEW_ROWS = 128
_NARROW = 256
"""oneDNN compiles a kernel for each shape, which a tiny model never earns back."""


def _mkl_holds_back() -> bool:
    """MKL leaves AMD's AVX-512 unused. This goes by name, since a choice by timing would make reruns round apart."""
    processor = torch.cpu.get_capabilities()
    is_amd = "AMD" in processor.get("cpu_name", "")
    return is_amd and bool(processor.get("avx512_f")) and torch.backends.mkldnn.is_available()


prefers_onednn = _mkl_holds_back()


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`. A few rows come back laid out by column, which is how the next product wants them."""
    if _suits_onednn(weight):
        return onednn_product(rows, weight)
    if len(rows) <= _FEW_ROWS and weight.is_contiguous():  # Then MKL is twice as fast with the weight on the left.
        return (weight @ rows.T.contiguous()).T
    return rows @ weight.T


def add_product(total: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """`total + rows @ weight.T`. It may overwrite `total`."""
    return onednn_product(rows, weight, total) if _suits_onednn(weight) else total.addmm_(rows, weight.T)


def onednn_product(rows: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    linear = torch.ops.mkldnn._linear_pointwise  # What torch.compile calls. No public function takes plain tensors.
    output: Tensor = (
        linear(rows, weight, None, "none", [], "") if onto is None else linear.binary(rows, onto, weight, None, "add")
    )
    return output


def _suits_onednn(weight: Tensor) -> bool:
    return prefers_onednn and sum(weight.shape) >= _NARROW
