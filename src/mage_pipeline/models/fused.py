"""A Llama-style model with a frozen base, in few passes over memory.

On a CPU, the small operations between a small model's matrix products take nearly as long as the products. So autograd
sees the model as one step, within which we work in place and keep only what an adapter's gradient needs.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import silu

from mage_pipeline.models.attention import TreeAttention
from mage_pipeline.models.kernels import Gradients, Linear, Norm, Rotation


def can_fuse(model: Any) -> bool:
    """Not with biases, with trained embeddings, or with variants of LoRA such as DoRA."""
    biased = any(name.endswith(".bias") for name, _ in model.named_parameters())
    embeds = any(weight.requires_grad for weight in model.get_input_embeddings().parameters())
    varied = any(getattr(layer, "lora_variant", None) for layer in model.modules())
    return not (biased or embeds or varied) and model.config.hidden_act == "silu"


def fused_states(model: Any, tokens: Tensor, positions: Tensor, attention: TreeAttention, wanted: Tensor) -> Tensor:
    """[wanted node, width]: what `model.base_model` computes. Its backward pass runs once."""
    adapters = [weight for weight in model.parameters() if weight.requires_grad] if torch.is_grad_enabled() else []
    states: Tensor = _Body.apply(model.base_model, tokens, positions, attention, wanted, *adapters)
    return states


class _Body(Function):
    @staticmethod
    def forward(
        ctx: Any, body: Any, tokens: Tensor, positions: Tensor, tree: TreeAttention, wanted: Tensor, *adapters: Tensor
    ) -> Tensor:
        ctx.adapters, ctx.gradients, ctx.parts = adapters, {}, []

        def through(part: _Attention | _Mlp | Norm, states: Tensor) -> Tensor:
            if adapters:
                ctx.parts.append(part)
            return part.forward(states)

        states = body.embed_tokens(tokens)
        cos, sin = (each[0] for each in body.rotary_emb(states, positions[None]))
        # The queries take attention's scale as they turn, which spares a pass.
        rotations = Rotation(cos, sin, body.layers[0].self_attn.scaling), Rotation(cos, sin)
        for layer in body.layers:
            # After the last attention, the other nodes have given their keys and values, and are needed no further.
            kept = wanted if layer is body.layers[-1] else None
            states = through(_Attention(layer, tree, rotations, kept, ctx.gradients, bool(adapters)), states)
            states = through(_Mlp(layer, ctx.gradients), states)
        return through(Norm(body.norm), states)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        gradient = gradient.clone()
        while ctx.parts:
            gradient = ctx.parts.pop().backward(gradient)
        return *[None] * 5, *map(ctx.gradients.pop, ctx.adapters)


class _Attention:
    """The first half of a layer, added onto the states of the `kept` nodes, or of all."""

    def __init__(
        self,
        layer: Any,
        tree: TreeAttention,
        rotations: tuple[Rotation, Rotation],
        kept: Tensor | None,
        gradients: Gradients,
        learning: bool,
    ) -> None:
        heads = layer.self_attn
        self._number, self._width = heads.layer_idx, heads.head_dim
        self._tree, self._kept, self._learning = tree, kept, learning
        self._norm, self._output = Norm(layer.input_layernorm), Linear(heads.o_proj, gradients)
        self._inputs = [Linear(each, gradients) for each in (heads.q_proj, heads.k_proj, heads.v_proj)]
        norms = [Norm(heads.q_norm), Norm(heads.k_norm)] if hasattr(heads, "q_norm") else []
        self._head_parts: list[tuple[int, Norm | Rotation]] = [*enumerate(norms), *enumerate(rotations)]
        """In order, each with what it acts on: 0 for the queries, 1 for the keys."""

    def forward(self, states: Tensor) -> Tensor:
        normed = self._norm.forward(states)
        heads = [linear.forward(normed).unflatten(1, (-1, self._width)) for linear in self._inputs]
        for which, part in self._head_parts:
            heads[which] = part.forward(heads[which])
        self._heads = heads
        # Attention has several kernels, so autograd does follow this part.
        with torch.set_grad_enabled(self._learning):
            query, key, value = (each.requires_grad_(self._learning).transpose(0, 1) for each in heads)
            mixed = self._tree.attend(self._number, query, key, value, 1.0).flatten(1)
            self._mixed = mixed if self._kept is None else mixed.index_select(0, self._kept)
        return self._output.forward(self._mixed, states if self._kept is None else states.index_select(0, self._kept))

    def backward(self, gradient: Tensor) -> Tensor:
        heads = list(torch.autograd.grad(self._mixed, self._heads, self._output.backward(gradient, self._mixed)))
        for which, part in reversed(self._head_parts):
            heads[which] = part.backward(heads[which])
        normed, total = self._norm.output(), None
        for linear, each in zip(self._inputs, heads, strict=True):
            total = linear.backward(each.flatten(1), normed, total)
        assert total is not None
        if self._kept is None:
            return self._norm.backward(total, gradient)
        return self._norm.backward(total).index_add_(0, self._kept, gradient)


class _Mlp:
    """The second half of a layer, SwiGLU, added onto the states."""

    def __init__(self, layer: Any, gradients: Gradients) -> None:
        self._norm, mlp = Norm(layer.post_attention_layernorm), layer.mlp
        self._gate, self._up, self._down = (
            Linear(each, gradients) for each in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        )

    def forward(self, states: Tensor) -> Tensor:
        normed = self._norm.forward(states)
        gate, up = self._wide = self._gate.forward(normed), self._up.forward(normed)
        return self._down.forward(silu(gate).mul_(up), states)

    def backward(self, gradient: Tensor) -> Tensor:
        gate, up = self._wide
        opened = silu(gate)
        wide = self._down.backward(gradient, opened * up)
        of_gate = torch.ops.aten.silu_backward.grad_input(up.mul_(wide), gate, grad_input=up)
        normed = self._norm.output()
        total = self._up.backward(opened.mul_(wide), normed, self._gate.backward(of_gate, normed))
        return self._norm.backward(total, gradient)
