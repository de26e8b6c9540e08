"""A Llama-style model with a frozen base, in few passes over memory.

On a CPU, the small operations between a small model's matrix products take nearly as long as the products. These
versions work in place, and keep only what an adapter's gradient needs. Their backward passes run once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import silu

from mage_pipeline.models.attention import TreeAttention
from mage_pipeline.models.products import add_product, product


def can_fuse(model: Any) -> bool:
    """Not with biases, or with variants of LoRA such as DoRA."""
    biased = any(name.endswith(".bias") for name, _ in model.named_parameters())
    varied = any(getattr(layer, "lora_variant", None) for layer in model.modules())
    return not biased and not varied and model.config.hidden_act == "silu"


def fused_states(model: Any, tokens: Tensor, positions: Tensor, attention: TreeAttention, wanted: Tensor) -> Tensor:
    """[wanted node, width]: what `model.base_model` computes."""
    body = model.base_model
    states: Tensor = body.embed_tokens(tokens)
    cos, sin = (each[0, :, None] for each in body.rotary_emb(states, positions[None]))
    for number, layer in enumerate(body.layers):
        heads, mlp = layer.self_attn, layer.mlp
        projected = _project(_norm(states, layer.input_layernorm), heads.q_proj, heads.k_proj, heads.v_proj)
        query, key, value = (each.unflatten(1, (-1, heads.head_dim)) for each in projected)
        if hasattr(heads, "q_norm"):
            query, key = _norm(query, heads.q_norm), _norm(key, heads.k_norm)
        query, key = _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin)
        query, key, value = (each.transpose(0, 1) for each in (query, key, value))
        mixed = attention.attend(number, query, key, value, heads.scaling)
        if layer is body.layers[-1]:  # The other nodes have given their keys and values, and are needed no further.
            mixed, states = mixed.index_select(0, wanted), states.index_select(0, wanted)
        [states] = _project(mixed.flatten(1), heads.o_proj, onto=states)
        gated = _Gate.apply(*_project(_norm(states, layer.post_attention_layernorm), mlp.gate_proj, mlp.up_proj))
        [states] = _project(gated, mlp.down_proj, onto=states)
    return _norm(states, body.norm)


class _Layer(NamedTuple):
    weight: Tensor
    scale: float | None
    """Of its adapter, if it has one that is switched on."""


def _project(states: Tensor, *linears: Any, onto: Tensor | None = None) -> Sequence[Tensor]:
    layers, adapters = [], []
    for linear in linears:
        adapted = hasattr(linear, "lora_A") and not linear.disable_adapters
        layers.append(_Layer(linear.weight, linear.scaling["default"] if adapted else None))
        adapters += [linear.lora_A["default"].weight, linear.lora_B["default"].weight] if adapted else []
    outputs: Sequence[Tensor] = _Project.apply(states, onto, layers, *adapters)
    return outputs


def _norm(states: Tensor, norm: Any) -> Tensor:
    normed: Tensor = _Norm.apply(states, norm.weight, norm.variance_epsilon)
    return normed


class _Project(Function):
    """Linear layers that read the same states. `adapters` holds A and B for each layer that has them."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, onto: Tensor | None, layers: Sequence[_Layer], *adapters: Tensor) -> Any:
        outputs, narrowed, remaining = [], [], iter(adapters)
        for weight, scale in layers:
            output = product(states, weight)
            if scale is not None:
                narrowed.append(product(states, next(remaining)).mul_(scale))
                output = add_product(output, narrowed[-1], next(remaining))
            outputs.append(output if onto is None else output.add_(onto))
        ctx.layers = layers
        ctx.save_for_backward(states if adapters else None, *adapters, *narrowed)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        states, *saved = ctx.saved_tensors
        adapters, narrowed = iter(saved), iter(saved[len(saved) * 2 // 3 :])
        total, of_adapters = None, []
        for gradient, (weight, scale) in zip(gradients, ctx.layers, strict=True):
            total = product(gradient, weight.T) if total is None else add_product(total, gradient, weight.T)
            if scale is not None:
                down, up = next(adapters), next(adapters)
                narrow = product(gradient, up.T).mul_(scale)
                total = add_product(total, narrow, down.T)
                of_adapters += [product(narrow.T, states.T), product(next(narrowed).T, gradient.T).T]
        of_adapters = [each.contiguous() for each in of_adapters]  # Fused AdamW needs the layout of the weight.
        return total, gradients[0] if ctx.needs_input_grad[1] else None, None, *of_adapters


class _Norm(Function):
    """RMSNorm."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        inverse: Tensor = length.square_().div_(states.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, inverse)
        return (states * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        states, weight, inverse = ctx.saved_tensors
        gradient = gradient * weight
        along = torch.linalg.vecdot(gradient, states)[..., None] * inverse.square() / states.shape[-1]
        return gradient.addcmul_(states, along, value=-1).mul_(inverse), None, None


class _Rotate(Function):
    """Rotary positions. The gradient turns the other way."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        return _turn(gradient, cos, sin, -1), None, None


def _turn(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    turned, half = heads * cos, heads.shape[-1] // 2
    turned[..., :half].addcmul_(heads[..., half:], sin[..., :half], value=-direction)
    turned[..., half:].addcmul_(heads[..., :half], sin[..., half:], value=direction)
    return turned


class _Gate(Function):
    """SwiGLU."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate, inplace=not any(ctx.needs_input_grad)).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        of_gate = torch.ops.aten.silu_backward.grad_input(up.mul_(gradient), gate, grad_input=up)
        return of_gate, silu(gate, inplace=True).mul_(gradient)
