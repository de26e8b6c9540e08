"""The parts of a Llama-style layer, each with its own backward pass, for a frozen base in float32 on a CPU.

An object serves one pass forward and at most one back. A gradient that it is given, or a tensor to add `onto`,
may be overwritten.
"""

from typing import Any

import torch
from torch import Tensor

from mage_pipeline.models.products import add_product, product

Gradients = dict[Tensor, Tensor]
"""By adapter weight."""


class Linear:
    """A frozen layer, with its adapter if it has one that is switched on."""

    def __init__(self, linear: Any, gradients: Gradients) -> None:
        self._weight, self._gradients = linear.weight, gradients
        self._adapted = hasattr(linear, "lora_A") and not linear.disable_adapters
        if self._adapted:
            self._down, self._up = linear.lora_A["default"].weight, linear.lora_B["default"].weight
            self._scale = linear.scaling["default"]

    def forward(self, states: Tensor, onto: Tensor | None = None) -> Tensor:
        output = add_product(onto, states, self._weight)
        if not self._adapted:
            return output
        self._narrowed = product(states, self._down).mul_(self._scale)
        return add_product(output, self._narrowed, self._up)

    def backward(self, gradient: Tensor, states: Tensor, onto: Tensor | None = None) -> Tensor:
        """It leaves `gradient` as it is. `states` are those that `forward` read, which are cheap to make again."""
        total = add_product(onto, gradient, self._weight.T)
        if not self._adapted:
            return total
        narrow = product(gradient, self._up.T).mul_(self._scale)
        # Fused AdamW needs the layout of the weight.
        self._gradients[self._down] = product(narrow.T, states.T).contiguous()
        self._gradients[self._up] = product(self._narrowed.T, gradient.T).T.contiguous()
        return add_product(total, narrow, self._down.T)


class Norm:
    """RMSNorm. It does not keep its input, so the residual stream can change in place."""

    def __init__(self, norm: Any) -> None:
        self._weight, self._epsilon = norm.weight, norm.variance_epsilon

    def forward(self, states: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        self._inverse: Tensor = length.square_().div_(states.shape[-1]).add_(self._epsilon).rsqrt_()
        self._unit = states * self._inverse
        return self.output()

    def output(self) -> Tensor:
        return torch.mul(self._unit, self._weight)

    def backward(self, gradient: Tensor, onto: Tensor | None = None) -> Tensor:
        along = torch.linalg.vecdot(gradient.mul_(self._weight), self._unit)[..., None]
        gradient.addcmul_(self._unit, along, value=-1 / gradient.shape[-1])
        return gradient.mul_(self._inverse) if onto is None else onto.addcmul_(gradient, self._inverse)


class Rotation:
    """Rotary positions for [node, head, width], times `scale`. It keeps nothing, so all layers share it."""

    def __init__(self, cos: Tensor, sin: Tensor, scale: float = 1.0) -> None:
        self._cos, self._sin = cos[:, None] * scale, (sin[:, None] * scale).chunk(2, -1)

    def forward(self, heads: Tensor) -> Tensor:
        return self._turn(heads, 1)

    def backward(self, gradient: Tensor) -> Tensor:
        return self._turn(gradient, -1)

    def _turn(self, heads: Tensor, direction: int) -> Tensor:
        turned, half = heads * self._cos, heads.shape[-1] // 2
        turned[..., :half].addcmul_(heads[..., half:], self._sin[0], value=-direction)
        turned[..., half:].addcmul_(heads[..., :half], self._sin[1], value=direction)
        return turned
